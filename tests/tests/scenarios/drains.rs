//! Drains for one node and for the whole cluster, and moving the connections that are already there.

use std::{thread::sleep, time::Duration};

use anyhow::{Result, ensure};
use lb_lab::{Agent, Cluster, Dataplane, Lab, User, eventually, output};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::common::*;

crate::scenarios![
    a_cluster_drain_reaches_every_agent_expires_and_fails_open,
    only_an_administrator_gives_an_order_and_it_names_them,
    disconnect_moves_each_connection_once_and_only_to_a_ready_backend,
];

fn a_cluster_drain_reaches_every_agent_expires_and_fails_open(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::start(lab, 2, &[])?;
    let [first, second] = [0, 1].map(|index| cluster.address(index));
    let mut agents = nodes(&cluster, &[Dataplane::Socket], Some(User::Agent))?;
    agents.extend(nodes(&cluster, &[Dataplane::Packet], Some(User::Kubelet))?);
    let all_use = |agents: &[Agent], numbers: &[u8]| {
        each(agents, |agent| eventually("the backends in use", || same(used(agent)?, numbers))).map(drop)
    };
    eventually("both to be listed", || {
        has(&error_of(cluster.lbctl("drain 192.0.2.99"))?, &format!("{first}, {second}"))
    })?;

    has(&cluster.lbctl(&format!("drain {first}"))?, "undrain")?;
    all_use(&agents, &[12])?;
    has(&error_of(cluster.lbctl(&format!("drain {second}")))?, "no ready apiserver")?;
    has(&error_of(agents[0].lbctl(&format!("drain {second}")))?, "no ready backend")?;
    agents.push(lab.agent_on(Dataplane::Proxy, &[first, second])?.user(User::Kubelet)?.started()?);
    agents[2].wait_state(first, "draining")?;
    same(agents[2].metric("backend_drained")?, 1.0)?;
    // An undrain on one node does not end what was ordered for all.
    has(&agents[0].lbctl(&format!("undrain {first}"))?, "cluster")?;

    cluster.servers[1].stop(Signal::SIGKILL)?;
    all_use(&agents, &[11])?;
    cluster.restart(1)?;
    all_use(&agents, &[12])?;
    cluster.lbctl(&format!("drain {second} --force"))?;
    each(&agents, |agent| agent.wait_state(second, "draining").and_then(|()| agent.connect()?.check()))?;
    for backend in [first, second] {
        cluster.lbctl(&format!("undrain {backend}"))?;
    }
    all_use(&agents, &[11, 12])?;

    let nonsense = "apiserver-lb/drain-192.0.2.12-6443={\"version\":\"\u{1b}[2J\"}";
    cluster.kubectl(&format!("-n kube-system annotate service apiserver-lb {nonsense}"))?;
    has(&cluster.lbctl(&format!("drain {first} --for 10s"))?, "is ignored")?;
    each(&agents, |agent| {
        eventually("the drain to come and go", || {
            let events = agent.lbctl("events")?;
            has(events.split_once(", until ").unwrap_or_default().1, "ended")
        })?;
        has(&agent.lbctl("status")?, "warning: the annotation apiserver-lb/drain-192.0.2.12-6443")
    })?;
    all_use(&agents, &[11, 12])?;
    let requests = [cluster.audit(0), cluster.audit(1)].concat();
    let write = requests.iter().find(|request| !["get", "list", "watch"].iter().any(|verb| request["verb"] == *verb));
    same(write, None)
}

fn only_an_administrator_gives_an_order_and_it_names_them(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 2, &[])?;
    let [first, second] = [0, 1].map(|index| cluster.address(index));
    let mut agent = nodes(&cluster, &[Dataplane::Socket], Some(User::Kubelet))?.remove(0);
    // No controller runs here to fill the stock role `edit` from these.
    for role in ["view", "edit"] {
        cluster.kubectl(&format!("create rolebinding {role} --clusterrole=system:aggregate-to-{role} --user=agent"))?;
    }
    let record = json!({"version": 1, "backend": second, "drain": {"since": 1}});
    let annotate = format!("--as=agent annotate service kubernetes apiserver-lb/drain-192.0.2.12-6443={record}");
    eventually("the editor's annotation", || cluster.kubectl(&annotate))?;

    let drains: Value = serde_json::from_str(&cluster.lbctl(&format!("drain {first} --force -o json"))?)?;
    same((&drains["drains"][0]["by"], drains["drains"][0]["since"].is_string()), (&json!("admin"), true))?;
    for user in [User::Agent, User::Kubelet] {
        let mut lbctl = cluster.lbctl_command(&format!("drain {second} --force"))?;
        has(&error_of(output(lbctl.env("KUBECONFIG", lab.kubeconfig(user, first)?)))?, "forbidden")?;
    }
    for _ in 0..2 {
        agent.wait_state(first, "draining")?;
        agent.wait_state(second, "ready")?;
        same(used(&agent)?, [12])?;
        agent.stop(Signal::SIGTERM)?;
        agent.start()?;
    }
    Ok(())
}

fn disconnect_moves_each_connection_once_and_only_to_a_ready_backend(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 2)?;
    let seeds = addresses(&servers);
    let mut agents = nodes_of(lab, &seeds, &Dataplane::ALL, Ok)?;
    let moved = |agent: &Agent| agent.metric("resets_total{reason=\"draining\"");
    let mut held = each(&agents, |agent| {
        let held = agent.steered(seeds[0], || lab.connect_many(&agent.host, agent.vip(), 3))?;
        agent.lbctl(&format!("drain {}", seeds[1]))?;
        agent.lbctl(&format!("drain {} --disconnect --force", seeds[0])).map(|_| held)
    })?;
    // With nowhere to go, they stay.
    sleep(Duration::from_secs(4));
    check_all(held.iter_mut().flatten())?;
    each(&agents, |agent| same(moved(agent)?, 0.0))?;

    each(&agents, |agent| {
        agent.lbctl(&format!("undrain {}", seeds[1]))?;
        agent.wait_state(seeds[1], "ready")?;
        let mut bystander = agent.connect()?;
        let output = agent.lbctl_command(&format!("drain {} --disconnect --wait", seeds[0]))?.output()?;
        let progress = String::from_utf8(output.stderr)?;
        ensure!(
            output.status.success() && progress.contains("connections left: 0; pods are not protected"),
            "{progress}"
        );
        eventually("the history", || has(&agent.lbctl("events")?, "3 connections, at an operator's word"))?;
        same(moved(agent)?, 3.0)?;
        bystander.check()
    })?;
    held.iter_mut().flatten().try_for_each(was_reset)?;

    // A connection that comes later, for want of a better backend, is not moved by the same order, even after a restart.
    let agent = &mut agents[0];
    agent.lbctl(&format!("drain {} --force", seeds[1]))?;
    let mut later = lab.connect_many(&agent.host, agent.vip(), 4)?;
    ensure!(later.iter().any(|connection| connection.backend == 11), "none went to the first backend");
    agent.lbctl(&format!("undrain {}", seeds[1]))?;
    agent.stop(Signal::SIGTERM)?;
    agent.start()?;
    same(&agent.backends()?[&seeds[0]]["drains"][0]["disconnect"], &json!(true))?;
    sleep(Duration::from_secs(4));
    check_all(&mut later)?;

    // `--wait` outlasts a restart of the agent.
    let waiting = lab.spawn("lbctl", &mut agent.lbctl_command(&format!("drain {} --wait", seeds[0]))?)?;
    waiting.wait_for_log("connections left")?;
    agent.stop(Signal::SIGKILL)?;
    sleep(Duration::from_secs(1));
    agent.start()?;
    drop(later);
    waiting.wait_for_log("connections left: 0")
}
