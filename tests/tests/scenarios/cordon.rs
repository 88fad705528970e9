//! `--drain-on-cordon`, on kubelet's credentials and the rights that the manual adds.

use anyhow::{Result, ensure};
use lb_lab::{Cluster, Dataplane, FLOATING_VIP, Floaters, Lab, Registry, User, eventually};
use nix::sys::signal::Signal;

use crate::common::*;

crate::scenarios![a_cordon_moves_the_clients_and_the_floating_vip_and_an_uncordon_brings_clients_back];

fn a_cordon_moves_the_clients_and_the_floating_vip_and_an_uncordon_brings_clients_back(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::start(lab, 2, &[])?;
    let (hosts, mut registry) = (cluster.hosts(), Registry::new(&cluster)?);
    hosts.iter().try_for_each(|host| registry.add_node(&host.name, host))?;
    cluster.kubectl("label nodes cp1 cp2 node-role.kubernetes.io/control-plane=")?;
    let mut floaters =
        Floaters::launch(lab, &hosts, FLOATING_VIP, |it| it.flag("--drain-on-cordon").user(User::Kubelet))?;
    let warns = |expected| {
        each(&floaters.agents, |agent| {
            eventually("the warning", || {
                same(agent.json("status")?["warnings"].to_string().contains("cordon-rights"), expected)
            })
        })
    };
    warns(true)?;
    cluster.kubectl(&format!("apply -f {}", source("deploy/cordon-rights.yaml").display()))?;
    cluster.kubectl("set subject clusterrolebinding apiserver-lb-nodes-cordon --user=system:node:node")?;
    warns(false)?;
    let first = floaters.settle()?;
    let (second, [name, other]) = (1 - first, [first, 1 - first].map(|index| hosts[index].name.clone()));
    let worker = nodes(&cluster, &[Dataplane::Socket], Some(User::Agent))?.remove(0);
    let orders = |cluster: &Cluster| {
        cluster.kubectl("-n kube-system get service apiserver-lb -o jsonpath={.metadata.annotations}")
    };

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
    let events = eventually("the Events", || {
        let events = cluster.kubectl("-n kube-system events --for service/apiserver-lb")?;
        has(&events, &format!("{} is back", cluster.address(first))).map(|()| events)
    })?;
    same([events.matches("ApiserverDown").count(), events.matches("ApiserverBack").count()], [1, 1])?;

    cluster.kubectl(&format!("cordon {other}"))?;
    worker.wait_state(cluster.address(second), "draining")?;
    cluster.kubectl(&format!("delete node {other}"))?;
    worker.wait_state(cluster.address(second), "ready")?;
    ensure!(!orders(&cluster)?.contains(&other), "{}", orders(&cluster)?);
    Ok(())
}
