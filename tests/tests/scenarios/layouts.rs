//! The chart's defaults on each distribution's layout. The apiservers and client-go are real, and nginx or haproxy stands
//! where the distribution has its own balancer.

use std::{collections::BTreeSet, net::SocketAddr, thread::sleep, time::Duration};

use anyhow::{Context, Result};
use lb_lab::{
    Agent, Cluster, Host, Incumbent, Informers, KubectlProxy, Lab, Process, StandIn, eventually, in_parallel,
};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::{
    common::*,
    intercept::{ENDPOINT, balancer},
};

crate::scenarios![kubelet_is_protected_behind_each_distributions_balancer];

/// Each has its name, where its balancer listens, and whether that shares kubelet's cgroup.
const LAYOUTS: [(&str, &str, bool); 7] = [
    ("kubespray", "127.0.0.1:6443", false),
    ("k3s", "127.0.0.1:6444", true),
    ("rke2", "127.0.0.1:6443", true),
    ("k0s", "[::1]:7443", false),
    ("talos", "127.0.0.1:7445", false),
    ("microk8s", "0.0.0.0:16443", false),
    ("external", "192.0.2.250:6443", false),
];
const SUPERVISOR: &str = "192.0.2.11:9345";
/// client-go lists again if a watch ends within a second.
const SHORTEST_WATCH: Duration = Duration::from_secs(2);

struct Node<'a> {
    agent: Agent<'a>,
    kubelet: Informers,
    dialled: SocketAddr,
    /// This is where the balancer runs and listens.
    balancer: Option<(Host, SocketAddr, Process)>,
    _tunnel: Option<KubectlProxy>,
}

fn start_node<'a>(cluster: &Cluster<'a>, (name, listens, is_kubelets): (&str, &str, bool)) -> Result<Node<'a>> {
    let (lab, node, listens) = (cluster.lab, cluster.lab.node(name)?, listens.parse::<SocketAddr>()?);
    let dialled = if listens.ip().is_unspecified() { ([127, 0, 0, 1], listens.port()).into() } else { listens };
    let (of_kubelet, of_balancer) =
        (node.unit(lab, "kubelet.service")?, node.unit(lab, if is_kubelets { "kubelet.service" } else { "balancer" })?);
    let start = || {
        Incumbent::Nginx
            .start_on(listens, lab, &of_balancer, &cluster.addresses())
            .map(|process| (of_balancer.clone(), listens, process))
    };
    let balancer = (dialled != ENDPOINT).then(start).transpose()?;
    // k3s's agent keeps a tunnel to each server's own address, and RKE2's to its supervisor.
    let tunnel_to = match name {
        "k3s" => Some(cluster.address(1)),
        "rke2" => Some(SUPERVISOR.parse()?),
        _ => None,
    };
    let _tunnel = tunnel_to.map(|to| KubectlProxy::start(lab, &of_kubelet, to)).transpose()?;
    let kubelet = Informers::start_as_kubelet(lab, &of_kubelet, dialled)?;
    let agent = lab.agent(&node, &[], &cluster.addresses())?.as_in_the_chart().started()?;
    Ok(Node { agent, kubelet, dialled, balancer, _tunnel })
}

fn is_protected(Node { agent, dialled, .. }: &Node) -> Result<()> {
    agent.wait_kubelet("protected")?;
    eventually("only its endpoint to be intercepted", || {
        let status = agent.json("status")?;
        let endpoints: Vec<_> =
            rows(&status["endpoints"]).iter().map(|row| json!([row["address"], row["state"]])).collect();
        same(endpoints, [json!([dialled, "intercepted"])])?;
        same(
            [&status["ready"], &status["warnings"], &status["clients"]["unprotected"]],
            [&json!(true), &json!([]), &json!([])],
        )
    })?;
    // Not even for a moment may an apiserver's own address, as `cluster-info` names it, be taken for kubelet's endpoint.
    let log = agent.log();
    let taken = log.lines().filter_map(|line| Some(line.split_once(": intercepted address=")?.1));
    same(BTreeSet::from_iter(taken.map(String::from)), BTreeSet::from([dialled.to_string()]))
}

fn kubelets_backends(Node { agent, dialled, .. }: &Node) -> Result<Vec<String>> {
    let flows = agent.json(&format!("flows --vip {dialled} --process kube-scheduler"))?;
    Ok(rows(&flows["flows"]).iter().map(|flow| flow["backend"].as_str().unwrap_or_default().into()).collect())
}

fn kubelet_is_protected_behind_each_distributions_balancer(lab: &Lab) -> Result<()> {
    lab.prioritize()?;
    let cluster = Cluster::start(lab, 2, &["--anonymous-auth=false"])?;
    let reads = &["get", "list", "watch"][..];
    cluster.grant(&[("endpointslices.discovery.k8s.io", reads), ("services", reads), ("configmaps", reads)])?;
    let _external = balancer(lab, ENDPOINT, &cluster.addresses())?;
    let supervisor = StandIn::as_k3s_server(lab, &lab.host("supervisor", 9)?)?;
    let _port = Incumbent::Haproxy.start_on(
        SUPERVISOR.parse()?,
        lab,
        &cluster.servers[0].host,
        &[supervisor.host.address()],
    )?;

    // Only kubeadm writes cluster-info, and under kubespray it names the first control plane.
    let mut nodes = in_parallel(&LAYOUTS[1..], |&layout| start_node(&cluster, layout).context(layout.0))?;
    let kubeconfig =
        json!({"clusters": [{"name": "", "cluster": {"server": format!("https://{}", cluster.address(0))}}]});
    cluster.apply(&json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "cluster-info", "namespace": "kube-public"},
    "data": {"kubeconfig": kubeconfig.to_string()}}))?;
    nodes.push(start_node(&cluster, LAYOUTS[0])?);

    for node in &mut nodes {
        let name = node.agent.host.name.clone();
        let mut survives_restarts = || {
            is_protected(node)?;
            eventually("one move", || same(node.agent.metric("endpoint_moves_total")?, 1.0))?;
            let place = node.balancer.take().map(|(host, listens, _)| (host, listens));
            // Without its balancer, a new agent must neither take the port nor let go of kubelet.
            node.agent.stop(Signal::SIGKILL).and_then(|()| node.agent.start())?;
            lab.connect(&node.agent.host, node.dialled)?.check()?;
            if let Some((host, listens)) = place {
                node.balancer = Some((
                    host.clone(),
                    listens,
                    Incumbent::Nginx.start_on(listens, lab, &host, &cluster.addresses())?,
                ));
            }
            is_protected(node)?;
            same(node.agent.metric("endpoint_moves_total")?, 0.0)
        };
        survives_restarts().context(name)?;
    }

    sleep(SHORTEST_WATCH);
    in_parallel(&nodes, |node| {
        node.agent.lbctl(&format!("drain {} --disconnect --wait", cluster.address(1)))?;
        eventually("kubelet to be on the first", || same(kubelets_backends(node)?, [cluster.address(0).to_string()]))?;
        node.agent.lbctl(&format!("undrain {}", cluster.address(1)))
    })?;
    sleep(SHORTEST_WATCH);
    // Only a probe with credentials can see this fault.
    let fault = lab.cut_from_etcd(&cluster.servers[0].host)?;
    in_parallel(&nodes, |node| {
        eventually("kubelet to be moved", || same(kubelets_backends(node)?, [cluster.address(1).to_string()]))?;
        eventually("the reset to name it", || has(&node.agent.lbctl("events")?, "as it is unready: kubelet"))?;
        same(node.kubelet.relists(), 0).context(node.agent.host.name.clone())
    })?;
    drop(fault);

    for Node { agent, dialled, .. } in &mut nodes {
        let report = agent.doctor("table")?;
        lb_lab::require!(report.status.success(), "{}", String::from_utf8_lossy(&report.stdout))?;
        agent.stop(Signal::SIGKILL)?;
        let (host, dialled) = (&agent.host, *dialled);
        eventually("the balancer to serve again", || {
            let connection = lab.connect(host, dialled)?;
            has(&host.sh(&format!("ss -Htn dst {dialled}"))?, &connection.socket().local_addr()?.to_string())
        })?;
    }
    Ok(())
}
