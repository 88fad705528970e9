//! `--drain-on-cordon`, on kubelet's credentials and the rights that the manual adds.

use anyhow::{Context, Result, ensure};
use lb_lab::{Agent, Cluster, Dataplane, FLOATING_VIP, Floaters, LOOPBACK_VIP, Lab, Registry, User, eventually};
use nix::sys::signal::Signal;

use crate::common::*;

crate::scenarios![
    a_cordon_moves_the_clients_and_the_floating_vip_and_an_uncordon_brings_clients_back,
    an_agent_that_hears_of_the_drain_before_the_cordon_does_not_end_it,
];

/// Gives each apiserver's host a control-plane Node.
fn register(cluster: &Cluster) -> Result<()> {
    let mut registry = Registry::new(cluster)?;
    cluster.hosts().iter().try_for_each(|host| registry.add_node(&host.name, host))?;
    cluster.kubectl("label nodes --all node-role.kubernetes.io/control-plane=").map(drop)
}

/// Waits until the agents miss their rights, grants those, and waits until the agents have seen the Nodes.
fn grant_rights(cluster: &Cluster, agents: &[Agent]) -> Result<()> {
    let wait_for_warning = |text: &str, expected: bool| {
        each(agents, |agent| {
            eventually("the warning", || same(agent.json("status")?["warnings"].to_string().contains(text), expected))
        })
    };
    wait_for_warning("cordon-rights", true)?;
    cluster.kubectl(&format!("apply -f {}", source("deploy/cordon-rights.yaml").display()))?;
    cluster.kubectl("set subject clusterrolebinding apiserver-lb-nodes-cordon --user=system:node:node")?;
    wait_for_warning("--drain-on-cordon", false).map(drop)
}

fn orders(cluster: &Cluster) -> Result<String> {
    cluster.kubectl("-n kube-system get service apiserver-lb -o jsonpath={.metadata.annotations}")
}

fn a_cordon_moves_the_clients_and_the_floating_vip_and_an_uncordon_brings_clients_back(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::start(lab, 2, &[])?;
    register(&cluster)?;
    let hosts = cluster.hosts();
    let mut floaters =
        Floaters::launch(lab, &hosts, FLOATING_VIP, |it| it.flag("--drain-on-cordon").user(User::Kubelet))?;
    grant_rights(&cluster, &floaters.agents)?;
    let first = floaters.settle()?;
    let (second, [name, other]) = (1 - first, [first, 1 - first].map(|index| hosts[index].name.clone()));
    let worker = nodes(&cluster, &[Dataplane::Socket], Some(User::Agent))?.remove(0);

    let mut moved = worker.steered(cluster.address(first), || worker.connect())?;
    cluster.kubectl(&format!("cordon {name}"))?;
    was_reset(&mut moved)?;
    has(&worker.lbctl("backends")?, &format!("the Node {name} is cordoned"))?;
    eventually("the address to be handed over", || same(floaters.holders()?, [second]))?;

    // The machine is uncordoned while its apiserver is down and its agent is stopped.
    floaters.agents[first].stop(Signal::SIGKILL)?;
    cluster.servers[first].stop(Signal::SIGKILL)?;
    floaters.agents[second].wait_state(cluster.address(first), "refusing")?;
    cluster.kubectl(&format!("uncordon {name}"))?;
    let mut held = lab.connect_many(&worker.host, worker.vip(), 4)?;
    check_all(&mut held)?;
    has(&orders(&cluster)?, "apiserver-lb/drain-")?;
    cluster.restart(first)?;
    let refilled = format!("2 connections, to give {} its share", cluster.address(first));
    eventually("the rebalance", || has(&worker.lbctl("events")?, &refilled))?;
    same(held.iter_mut().filter_map(|connection| connection.check().ok()).count(), 2)?;
    // A stall of the lab's etcd makes true Events too, so only those of this outage are counted.
    let [down, back] = ["refusing", "back"].map(|state| format!("{} is {state}", cluster.address(first)));
    let events = eventually("the Events", || {
        let events = cluster.kubectl("-n kube-system events --for service/apiserver-lb")?;
        let (_, later) = events.split_once(&down).with_context(|| events.clone())?;
        has(later, &back).map(|()| events)
    })?;
    same(events.matches(&down).count(), 1)?;
    has(&events, "ApiserverDown").and_then(|()| has(&events, "ApiserverBack"))?;

    cluster.kubectl(&format!("cordon {other}"))?;
    worker.wait_state(cluster.address(second), "draining")?;
    cluster.kubectl(&format!("delete node {other}"))?;
    worker.wait_state(cluster.address(second), "ready")?;
    ensure!(!orders(&cluster)?.contains(&other), "{}", orders(&cluster)?);
    Ok(())
}

/// An agent has one watch for the Nodes and one for the orders. If it is stopped while both get news, it reads them in
/// either order.
fn an_agent_that_hears_of_the_drain_before_the_cordon_does_not_end_it(lab: &Lab) -> Result<()> {
    const CORDONS: usize = 25;
    let cluster = Cluster::start(lab, 2, &[])?;
    register(&cluster)?;
    let agents = lb_lab::in_parallel(&cluster.hosts(), |host| {
        let agent = lab.agent(host, &[LOOPBACK_VIP], &cluster.addresses())?.flag("--calico-configmap=never");
        agent.flag("--drain-on-cordon").user(User::Kubelet)?.started()
    })?;
    grant_rights(&cluster, &agents)?;
    let (backend, late) = (cluster.address(0), &agents[1]);
    for _ in 0..CORDONS {
        late.process()?.signal(Signal::SIGSTOP)?;
        cluster.kubectl("cordon cp1")?;
        agents[0].wait_state(backend, "draining")?;
        late.process()?.signal(Signal::SIGCONT)?;
        late.wait_state(backend, "draining")?;
        has(&orders(&cluster)?, "apiserver-lb/drain-")?;
        cluster.kubectl("uncordon cp1")?;
        each(&agents, |agent| agent.wait_state(backend, "ready"))?;
    }
    eventually("one rebalance for each uncordon", || {
        same(agents.iter().map(|agent| agent.log().matches("ordered a rebalance").count()).sum::<usize>(), CORDONS)
    })
}
