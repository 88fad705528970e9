//! Clients of the `kubernetes` Service get failover and drains, beside a real kube-proxy.

use std::{collections::BTreeSet, net::SocketAddr};

use anyhow::{Context, Result};
use lb_lab::{
    Agent, Cluster, Connection, Host, Informers, LOOPBACK_VIP, LOOPBACK_VIP6, Lab, Process, Restriction, SERVICE,
    SERVICE6, User, eventually, in_parallel,
};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::{cni::add_pods, common::*};

crate::scenarios![
    a_leader_in_a_pod_keeps_its_lease_through_each_fault,
    every_kind_of_pod_leaves_a_dead_apiserver_and_keeps_its_source,
    they_do_in_ipv6_too,
    in_vm_they_do_beside_ipvs_too,
    pods_leave_their_own_nodes_frozen_apiserver,
    a_drain_counts_and_moves_pods_that_are_older_than_the_agent,
];

/// A node with kube-proxy and an agent that has the default settings.
pub struct Worker<'a> {
    pub agent: Agent<'a>,
    pub kube_proxy: Process,
}

impl<'a> Worker<'a> {
    pub fn prepare(
        cluster: &Cluster<'a>,
        node: &Host,
        service: SocketAddr,
        mode: &str,
        flags: &[&str],
    ) -> Result<Self> {
        let kube_proxy = cluster.kube_proxy(node, service, mode, flags)?;
        let (vip, seed) = (if service.is_ipv4() { LOOPBACK_VIP } else { LOOPBACK_VIP6 }, backend(cluster, 0, service));
        let agent = cluster.lab.agent(node, &[vip], &[seed])?.flag("--calico-configmap=never").user(User::Kubelet)?;
        Ok(Self { agent, kube_proxy })
    }

    pub fn start(cluster: &Cluster<'a>, mode: &str) -> Result<Self> {
        Self::prepare(cluster, &cluster.lab.node(mode)?, SERVICE, mode, &[])?.started(cluster, SERVICE)
    }

    pub fn started(mut self, cluster: &Cluster, service: SocketAddr) -> Result<Self> {
        self.agent.start()?;
        (0..cluster.servers.len())
            .try_for_each(|index| self.agent.wait_state(backend(cluster, index, service), "ready"))?;
        self.agent.wait_pods("protected").map(|_| self)
    }
}

fn backend(cluster: &Cluster, index: usize, service: SocketAddr) -> SocketAddr {
    let host = &cluster.servers[index].host;
    if service.is_ipv4() { host.address() } else { host.address6() }
}

/// Waits until the agent steers new connections to exactly these backends.
pub fn wait_steered(agent: &Agent, to: &[SocketAddr]) -> Result<()> {
    eventually("the steering", || same(agent.json("status")?["pods"]["steered_to"].take(), serde_json::json!(to)))
}

/// The backends that a client reaches through the Service in twenty tries, by number.
pub fn reached(lab: &Lab, client: &Host, service: SocketAddr) -> Result<Vec<u8>> {
    let numbers = (0..20).map(|_| Ok(lab.connect(client, service)?.backend)).collect::<Result<BTreeSet<_>>>()?;
    Ok(numbers.into_iter().collect())
}

/// The connection's row of `lbctl flows`, which must show the client's own address.
fn flow_of(agent: &Agent, connection: &Connection) -> Result<Value> {
    let (client, service) =
        (connection.socket().local_addr()?.to_string(), connection.socket().peer_addr()?.to_string());
    eventually("the flow to be listed", || {
        let flows = agent.json("flows")?;
        let is_it =
            |flow: &&Value| flow["client"] == client && flow["vip"] == service && flow["dataplane"] == "netfilter";
        rows(&flows["flows"]).iter().find(is_it).cloned().with_context(|| format!("{client} is not in {flows}"))
    })
}

/// The client's address as the apiserver's own kernel has it.
fn seen_as(agent: &Agent, server: &Host, connection: &Connection) -> Result<std::net::IpAddr> {
    eventually("the apiserver to have the flow's source", || {
        let source: SocketAddr = flow_of(agent, connection)?["source"].as_str().unwrap_or_default().parse()?;

        let sockets = server.sh(&format!("ss -Htn state established sport 6443 dport {}", source.port()))?;
        has(&sockets, &source.ip().to_string()).map(|()| source.ip())
    })
}

/// The first of two apiservers dies under each kind of pod on each worker, and under the worker's own host.
fn leave_a_dead_apiserver(cluster: &Cluster, workers: &[Worker], service: SocketAddr) -> Result<()> {
    let (lab, hosts) = (cluster.lab, cluster.hosts());
    let mut clients = Vec::new();
    for Worker { agent, .. } in workers {
        let mut all = add_pods(lab, &agent.host, &hosts)?;
        all.push(("the host".into(), agent.host.clone()));
        for (name, client) in all {
            let name = format!("{name} on {}", agent.host.name);
            let held = cluster.connect_to_each(&client, service).context(name.clone())?;
            let source = seen_as(agent, &hosts[1], &held[1]).context(name.clone())?;
            let direct = lab.connect_until(&client, backend(cluster, 0, service), &hosts[0])?;
            clients.push((name, agent, client, held, source, direct));
        }
    }
    for Worker { agent, .. } in workers {
        let on_first = format!("backend_connections{{backend=\"{}\"", backend(cluster, 0, service));
        eventually("five to be counted", || same(agent.metric(&on_first)?, 5.0))?;
    }

    let fault = lab.silence(&hosts[0])?;
    for (name, agent, client, held, source, _) in &mut clients {
        let mut moves = || {
            was_reset(&mut held[0])?;
            held[1].check()?;
            same(reached(lab, client, service)?, [12])?;
            same(seen_as(agent, &hosts[1], &lab.connect(client, service)?)?, *source)
        };
        moves().context(name.clone())?;
    }
    workers.iter().try_for_each(|Worker { agent, .. }| same(agent.metric("resets_total")?, 5.0))?;

    drop(fault);
    for (name, _, client, .., direct) in &mut clients {
        direct.check().and_then(|()| lab.connect_until(client, service, &hosts[0])).context(name.clone())?;
    }
    Ok(())
}

/// kube-proxy then goes on choosing a dead apiserver for as long as a scenario takes.
pub fn always_listed<'a>(lab: &'a Lab, count: u8) -> Result<Cluster<'a>> {
    let cluster = Cluster::start(lab, count, &[BY_HAND])?;
    cluster.list(&cluster.addresses())?;
    let ports = serde_json::json!([{"name": "https", "port": lb_lab::PORT}]);
    let addresses: Vec<_> = cluster.addresses().iter().map(|address| serde_json::json!({"ip": address.ip()})).collect();
    // kubelet's credentials can read only these.
    cluster.apply(&serde_json::json!({"apiVersion": "v1", "kind": "Endpoints", "metadata": {"name": "kubernetes"},
    "subsets": [{"addresses": addresses, "ports": ports}]}))?;
    Ok(cluster)
}

fn every_kind_of_pod_leaves_a_dead_apiserver_and_keeps_its_source(lab: &Lab) -> Result<()> {
    let cluster = always_listed(lab, 2)?;
    let kinds = [("iptables", false), ("nftables", false), ("iptables", true), ("nftables", true)];
    let workers = in_parallel(&kinds, |&(mode, masquerade_all)| {
        let (node, flag) =
            (lab.node(&format!("{mode}-{masquerade_all}"))?, format!("--masquerade-all={masquerade_all}"));
        let mut worker = Worker::prepare(&cluster, &node, SERVICE, mode, &[&flag])?;
        worker.agent.restriction = Some(match masquerade_all {
            true => Restriction::DenyBpf(libc::EPERM),
            false => Restriction::Capabilities(&["bpf", "net_admin", "net_raw", "perfmon"]),
        });
        worker.started(&cluster, SERVICE)
    })?;
    leave_a_dead_apiserver(&cluster, &workers, SERVICE)
}

fn they_do_in_ipv6_too(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start_in_ipv6(lab, 2)?;
    let start =
        |mode: &&str| Worker::prepare(&cluster, &lab.node(mode)?, SERVICE6, mode, &[])?.started(&cluster, SERVICE6);
    leave_a_dead_apiserver(&cluster, &in_parallel(&["iptables", "nftables"], start)?, SERVICE6)
}

fn in_vm_they_do_beside_ipvs_too(lab: &Lab) -> Result<()> {
    let cluster = always_listed(lab, 2)?;
    leave_a_dead_apiserver(&cluster, &[Worker::start(&cluster, "ipvs")?], SERVICE)
}

fn pods_leave_their_own_nodes_frozen_apiserver(lab: &Lab) -> Result<()> {
    let cluster = always_listed(lab, 3)?;
    let hosts = cluster.hosts();
    let start = |&(index, mode): &(usize, &str)| {
        let worker = Worker::prepare(&cluster, &hosts[index], SERVICE, mode, &["--masquerade-all"])?;
        worker.started(&cluster, SERVICE)
    };
    for (index, Worker { agent, .. }) in in_parallel(&[(0, "iptables"), (1, "nftables")], start)?.iter().enumerate() {
        agent.wait_all_ready(&cluster.addresses())?;
        // Nothing routes to this pod, and its one connection does not show that it needs masquerading.
        let pod = lab.pod(&agent.host, &[&lab.switch])?;
        let mut held = in_parallel(&[&pod, &agent.host], |client| lab.connect_until(client, SERVICE, &agent.host))?;
        cluster.servers[index].signal(Signal::SIGSTOP)?;
        held[0].begin("GET", "/version", 0)?;
        held.iter_mut().try_for_each(was_reset)?;
        for client in [&pod, &agent.host] {
            lb_lab::require!(!reached(lab, client, SERVICE)?.contains(&agent.host.number), "it is still used")?;
        }
        cluster.servers[index].signal(Signal::SIGCONT)?;
    }
    Ok(())
}

fn a_leader_in_a_pod_keeps_its_lease_through_each_fault(lab: &Lab) -> Result<()> {
    lab.prioritize()?;
    let cluster = always_listed(lab, 4)?;
    let workers = in_parallel(&["iptables", "nftables"], |mode| Worker::start(&cluster, mode))?;
    let pods = workers.iter().map(|it| Ok((&it.agent, lab.pod(&it.agent.host, &[])?))).collect::<Result<Vec<_>>>()?;
    for (index, victim) in cluster.servers.iter().enumerate().take(3) {
        let mut leaders = in_parallel(&pods, |(agent, pod)| {
            agent.steered(cluster.address(index), || Informers::start_leading(lab, pod, SERVICE))
        })?;
        let _fault = match index {
            0 => Some(lab.silence(&victim.host)?),
            1 => Some(lab.cut_from_etcd(&victim.host)?),
            _ => victim.signal(Signal::SIGSTOP).map(|()| None)?,
        };
        for leader in &mut leaders {
            leader.until_rewatched()?;
            same((leader.keeps_lease()?, leader.relists()), (true, 0)).with_context(|| format!("fault {index}"))?;
        }
    }
    Ok(())
}

fn a_drain_counts_and_moves_pods_that_are_older_than_the_agent(lab: &Lab) -> Result<()> {
    let cluster = always_listed(lab, 2)?;
    let (node, drained) = (lab.node("node")?, cluster.address(0));
    let (pod, before) = (lab.pod(&node, &[])?, Worker::prepare(&cluster, &node, SERVICE, "iptables", &[])?);
    let mut held = cluster.connect_to_each(&pod, SERVICE)?;
    held.extend(cluster.connect_to_each(&node, SERVICE)?);
    let Worker { mut agent, kube_proxy: _running } = before.started(&cluster, SERVICE)?;
    same(flow_of(&agent, &held[0])?["backend"].as_str(), Some(drained.to_string().as_str()))?;
    has(&agent.lbctl("status")?, &format!("Pods       protected (Service {SERVICE})"))?;

    let mut waiting = lab.spawn("wait", &mut agent.lbctl_command(&format!("drain {drained} --wait"))?)?;
    waiting.wait_for_log("connections left: 2\n")?;
    same(reached(lab, &pod, SERVICE)?, [12])?;
    check_all(&mut held)?;
    lb_lab::require!(waiting.is_running(), "--wait has ended: {}", waiting.log())?;

    // The new agent has seen no segment of them, and so knows no sequence number.
    agent.stop(Signal::SIGTERM)?;
    agent.start()?;
    agent.lbctl(&format!("drain {drained} --disconnect --wait"))?;
    held.iter_mut().try_for_each(|it| if it.backend == 11 { was_reset(it) } else { it.check() })?;
    same(agent.metric("resets_total{reason=\"draining\"")?, 2.0)?;
    let pods_sockets = || cluster.servers[0].host.sh(&format!("ss -Htn state established dst {}", node.v4));
    agent.stop(Signal::SIGTERM)?;
    eventually("the apiserver to have been told too", || same(pods_sockets()?, ""))?;

    has(&agent.lbctl("cleanup")?, "the nftables table")?;
    lb_lab::require!(!node.sh("nft list tables")?.contains("apiserver-lb"), "the table is left")?;
    held[1].check()
}
