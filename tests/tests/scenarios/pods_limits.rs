//! What protecting pods must leave alone, and what the agent says where it cannot protect them.

use std::{
    net::{SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

use anyhow::Result;
use lb_lab::{Agent, Cluster, Lab, Restriction, SERVICE, User, eventually, in_parallel, require};
use nix::sys::{
    signal::Signal,
    socket::{getsockopt, sockopt::OriginalDst},
};

use crate::{
    common::*,
    pods::{Worker, always_listed, reached, wait_steered},
};

crate::scenarios![
    steering_passes_no_filter_and_takes_nothing_from_inside_a_pod,
    steering_ends_with_the_agent_and_outlasts_a_flush_of_the_ruleset,
    the_status_says_why_pods_are_not_protected,
];

const SHORT: Duration = Duration::from_millis(1500);

fn has_table(agent: &Agent) -> Result<bool> {
    Ok(agent.host.sh("nft list tables")?.contains("apiserver-lb"))
}

fn steering_passes_no_filter_and_takes_nothing_from_inside_a_pod(lab: &Lab) -> Result<()> {
    let cluster = always_listed(lab, 2)?;
    in_parallel(&["iptables", "nftables"], |mode| {
let Worker { agent, .. } = &Worker::start(&cluster, mode)?;
let (node, pod) = (&agent.host, lab.pod(&agent.host, &[])?);
same(node.sh("nft list chain ip apiserver-lb steer")?.contains("dnat"), false)?;
agent.lbctl(&format!("drain {}", cluster.address(0)))?;
same(reached(lab, &pod, SERVICE)?, [12])?;
lab.connect(&pod, cluster.address(0))?.check()?;

// A NetworkPolicy comes down to such a rule, which sees the backend's address.
node.sh(&format!(
"nft 'table ip rules {{ chain out {{ type filter hook forward priority 0; ip saddr {} ip daddr {} drop; }}; }}'",
pod.v4, cluster.address(1).ip()
))?;
has(&error_of(lab.connect_within(&pod, SERVICE, SHORT))?, "timed out")?;
node.sh("nft delete table ip rules")?;

// A sidecar redirects in the pod's own namespace, and so does the kube-proxy of a cluster that is nested there.
let sidecar = pod.enter(|| Ok(TcpListener::bind("127.0.0.1:15001")?))?;
pod.sh("nft 'table ip mesh { chain out { type nat hook output priority -100; tcp dport 443 redirect to 15001; }; }'")?;
let _client = pod.enter(|| Ok(TcpStream::connect(SERVICE)?))?;
let dialled = getsockopt(&sidecar.accept()?.0, OriginalDst)?;
same(SocketAddr::from((dialled.sin_addr.s_addr.to_ne_bytes(), u16::from_be(dialled.sin_port))), SERVICE)?;
pod.sh("nft delete table ip mesh")?;

// With no good backend, kube-proxy decides.
node.sh("nft 'table ip probes { chain out { type filter hook output priority 0; tcp dport 6443 drop; }; }'")?;
agent.wait_state(cluster.address(1), "dead")?;
wait_steered(agent, &[])?;
cluster.connect_to_each(&pod, SERVICE).map(drop)
}).map(drop)
}

fn steering_ends_with_the_agent_and_outlasts_a_flush_of_the_ruleset(lab: &Lab) -> Result<()> {
    let cluster = always_listed(lab, 2)?;
    let hosts = cluster.hosts();
    in_parallel(&["iptables", "nftables"], |mode| {
        let Worker { mut agent, kube_proxy } = Worker::start(&cluster, mode)?;
        let (node, pod) = (agent.host.clone(), lab.pod(&agent.host, &[&hosts[0], &hosts[1]])?);
        let mut held = cluster.connect_to_each(&pod, SERVICE)?;

        // A firewall manager may load what it once saved, or start afresh.
        let save = |name| {
            node.sh(&format!(
                "(echo delete table ip apiserver-lb; nft list table ip apiserver-lb) > {}/{mode}-{name}",
                lab.dir.display()
            ))
        };
        let load = |name| node.sh(&format!("nft -f {}/{mode}-{name}", lab.dir.display()));
        save("idle")?;
        agent.lbctl(&format!("drain {}", cluster.address(0)))?;
        same(reached(lab, &pod, SERVICE)?, [12])?;
        save("steering")?;
        agent.lbctl(&format!("undrain {}", cluster.address(0)))?;
        load("steering")?;
        lab.connect_until(&pod, SERVICE, &hosts[0])?;
        agent.lbctl(&format!("drain {}", cluster.address(0)))?;
        load("idle")?;
        eventually("the steering to be back", || same(reached(lab, &pod, SERVICE)?, [12]))?;
        node.sh("nft flush table ip apiserver-lb")?;
        eventually("the table to be filled again", || same(reached(lab, &pod, SERVICE)?, [12]))?;
        drop(kube_proxy);
        agent.lbctl(&format!("undrain {}", cluster.address(0)))?;
        node.sh("nft flush ruleset")?;
        let _kube_proxy = cluster.kube_proxy(&node, SERVICE, mode, &[])?;
        eventually("the table to be back", || same(has_table(&agent)?, true))?;
        agent.wait_pods("protected")?;

        agent.lbctl(&format!("drain {} --disconnect --wait", cluster.address(0)))?;
        was_reset(&mut held[0])?;

        for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
            eventually("the agent to steer", || same(reached(lab, &pod, SERVICE)?, [12]))?;
            agent.process()?.signal(signal)?;
            let attended = node.sh("nft -j list set ip apiserver-lb attended")?;
            has(&attended, "\"timeout\": 4")?;
            lab.connect_until(&pod, SERVICE, &hosts[0])?;
            agent.process()?.signal(Signal::SIGCONT)?;
        }
        agent.process = None;
        agent.flags.push("--pods=off".into());
        agent.start()?;
        agent.wait_pods("off")?;
        eventually("the table to go", || same(has_table(&agent)?, false))?;
        held[1].check()
    })
    .map(drop)
}

fn the_status_says_why_pods_are_not_protected(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 1, &[])?;
    let says = |agent: &Agent, why: &str| {
        eventually("the reason", || has(&agent.wait_pods("unprotected")?, why))?;
        has(&agent.lbctl("status")?, "Pods       not protected: ")?;
        same(agent.metric("pods_state{state=\"unprotected\"")?, 1.0)?;
        require!(agent.json("status")?["ready"] == true, "the agent is not ready")
    };
    let without_kube_proxy =
        |name| anyhow::Ok(lab.agent(&lab.node(name)?, &[], &cluster.addresses())?.flag("--calico-configmap=never"));
    says(&without_kube_proxy("anonymous")?.started()?, "no credentials")?;
    says(&without_kube_proxy("denied")?.user(User::Agent)?.started()?, "forbidden")?;
    let mut agent = without_kube_proxy("plain")?.user(User::Kubelet)?.started()?;
    says(&agent, "nothing in netfilter translates")?;
    // Now conntrack is in use, and still nothing translates.
    lab.pod(&agent.host, &[])?;

    agent.stop(Signal::SIGTERM).and_then(|()| agent.start())?;
    says(&agent, "nothing in netfilter translates")?;
    same(has_table(&agent)?, false)?;

    let Worker { mut agent, kube_proxy: _running } =
        Worker::prepare(&cluster, &lab.node("node")?, SERVICE, "nftables", &[])?;
    for (kept, why) in [(&["net_raw"], "NET_ADMIN"), (&["net_admin"], "NET_RAW")] {
        agent.restriction = Some(Restriction::Capabilities(kept));
        agent.start().and_then(|()| says(&agent, why))?;
        agent.stop(Signal::SIGTERM)?;
    }
    agent.restriction = None;
    for (interface, cni) in [("bpfin.cali", "Calico's eBPF mode"), ("ovn-k8s-mp0", "OVN"), ("cilium_host", "Cilium")] {
        agent.host.sh(&format!("ip link add {interface} type bridge"))?;
        agent.start().and_then(|()| says(&agent, cni))?;
        agent.stop(Signal::SIGTERM)?;
        agent.host.sh(&format!("ip link del {interface}"))?;
    }
    agent.start()?;
    agent.wait_pods("protected").map(drop)
}
