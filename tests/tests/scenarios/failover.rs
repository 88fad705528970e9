//! Each way in which a real apiserver fails, on all three dataplanes at once. How fast is for the benchmark to say.

use anyhow::{Result, ensure};
use lb_lab::{Cluster, Dataplane, Informers, KubectlProxy, Lab, Load, User, eventually, require};
use nix::sys::signal::Signal;

use crate::common::*;

crate::scenarios![
    a_rolling_restart_cuts_no_request_and_fails_no_connect,
    clients_leave_a_frozen_apiserver_and_one_cut_off_from_etcd,
    client_go_leaves_a_silent_backend_without_a_relist,
    a_stopped_apiserver_costs_two_connects_and_is_used_again_once_ready,
    the_kernel_passes_over_a_stopped_apiserver_with_the_agent_dead,
    a_reset_that_fails_for_want_of_descriptors_is_tried_again,
];

fn client_go_leaves_a_silent_backend_without_a_relist(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 2, &[])?;
    let agents = nodes(&cluster, &Dataplane::ALL, None)?;
    for (victim, sending) in [(0, false), (1, true)] {
        let address = cluster.address(victim);
        let clients = each(&agents, |agent| {
            agent.steered(address, || {
                let sender = sending.then(|| KubectlProxy::start(lab, &agent.host, agent.vip())).transpose()?;
                Ok((Informers::start(lab, &agent.host, agent.vip())?, sender))
            })
        })?;
        let mut direct = each(&agents, |agent| lab.connect(&agent.host, address))?;
        let fault = lab.silence(&cluster.servers[victim].host)?;
        lb_lab::in_parallel(&clients, |(informers, sender)| {
            sender.as_ref().map(KubectlProxy::until_success).transpose()?;
            informers.until_rewatched()?;
            same(informers.relists(), 0)
        })?;
        // client-go would have given up by itself in the end, so these must show that we moved it.
        each(&agents, |agent| same(agent.metric("resets_total{reason=\"dead\"")?, if sending { 3.0 } else { 1.0 }))?;
        drop(fault);
        check_all(&mut direct)?;
    }
    Ok(())
}

fn a_stopped_apiserver_costs_two_connects_and_is_used_again_once_ready(lab: &Lab) -> Result<()> {
    // A starved etcd would fail `/readyz` too.
    lab.prioritize()?;
    let mut cluster = Cluster::start(lab, 2, &[])?;
    let agents = nodes(&cluster, &Dataplane::ALL, None)?;
    for (victim, signal) in [(0, Signal::SIGKILL), (1, Signal::SIGTERM)] {
        let loads = each(&agents, |agent| Load::connects(&agent.host, agent.vip(), 200))?;
        loads[0].wait_for(100)?;
        cluster.servers[victim].stop(signal)?;
        loads[0].wait_for(400)?;
        for tally in loads.into_iter().map(Load::finish) {
            // A connection that waited to be accepted is reset by the dying apiserver's own kernel.
            ensure!(
                tally.refused <= 2 && tally.failed.iter().all(|error| error.contains("reset")),
                "{signal}: {tally:?}"
            );
        }
        each(&agents, |agent| agent.wait_state(cluster.address(victim), "refusing"))?;

        // Had it been used before it was ready, one of these would have got its 500.
        let loads = each(&agents, |agent| Load::asking("/readyz", lab, &agent.host, agent.vip(), 20))?;
        cluster.restart(victim)?;
        for load in loads {
            eventually("it to be used again", || {
                require!(load.tally().answered.contains_key(&(11 + victim as u8)), "it is not")
            })?;
            load.finish().ensure_flawless()?;
        }
    }
    each(&agents, |agent| same((agent.metric("resets_total")?, agent.metric("failovers_total")?), (0.0, 2.0))).map(drop)
}

fn the_kernel_passes_over_a_stopped_apiserver_with_the_agent_dead(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::start(lab, 2, &[])?;
    let mut agents = nodes(&cluster, &Dataplane::EBPF, None)?;
    agents.iter_mut().try_for_each(|agent| agent.stop(Signal::SIGKILL))?;
    cluster.servers[0].stop(Signal::SIGKILL)?;
    each(&agents, |agent| {
        let load = Load::connects(&agent.host, agent.vip(), 200)?;
        load.wait_for(2000)?;
        let tally = load.finish();
        require!(tally.refused > 0 && tally.connected * 100 >= tally.attempts() * 99, "{tally:?}")
    })
    .map(drop)
}

fn a_rolling_restart_cuts_no_request_and_fails_no_connect(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::start(lab, 2, &["--shutdown-delay-duration=8s"])?;
    let agents = nodes(&cluster, &Dataplane::ALL, Some(User::Agent))?;
    let loads = each(&agents, |agent| Load::requests(lab, &agent.host, agent.vip(), 10))?;
    for index in 0..2 {
        let (address, body) = (cluster.address(index), br#"{"metadata": {"generateName": "slow-"}}"#);
        let in_flight = each(&agents, |agent| {
            let mut connection = agent.steered(address, || agent.connect())?;
            connection.begin("POST", CONFIG_MAPS, body.len()).map(|()| connection)
        })?;
        cluster.servers[index].signal(Signal::SIGTERM)?;
        each(&agents, |agent| agent.wait_state(address, "refusing"))?;
        // They are closed too, or they would be reset if the next process were slow to start.
        in_flight.into_iter().try_for_each(|mut connection| connection.finish(body).map(drop))?;
        cluster.servers[index].process.take().map(|mut process| process.wait()).transpose()?;
        cluster.restart(index)?;
        each(&agents, |agent| agent.wait_state(address, "ready"))?;
    }
    loads.into_iter().try_for_each(|load| load.finish().ensure_all_connected())?;
    each(&agents, |agent| same(agent.metric("resets_total")?, 0.0)).map(drop)
}

fn clients_leave_a_frozen_apiserver_and_one_cut_off_from_etcd(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 3, &[])?;
    let agents = nodes(&cluster, &Dataplane::ALL, None)?;
    let mut held = each(&agents, |agent| lab.connect_many(&agent.host, agent.vip(), 3))?;
    cluster.servers[0].signal(Signal::SIGSTOP)?;
    let _fault = lab.cut_from_etcd(&cluster.servers[1].host)?;
    for (agent, held) in agents.iter().zip(&mut held) {
        (0..2).try_for_each(|index| agent.wait_state(cluster.address(index), "unready"))?;
        same(used(agent)?, [13])?;
        held.iter_mut().try_for_each(|connection| {
            if connection.backend == 13 { connection.check() } else { was_reset(connection) }
        })?;
        same(agent.metric("resets_total{reason=\"unready\"")?, 2.0)?;
    }
    Ok(())
}

fn a_reset_that_fails_for_want_of_descriptors_is_tried_again(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 2, &[])?;
    let agents = nodes(&cluster, &Dataplane::EBPF, None)?;
    let mut held = each(&agents, |agent| agent.steered(cluster.address(0), || agent.connect()))?;
    // This fault is found on the probes' open connections, so the verdict needs no new descriptor.
    let shortages = each(&agents, |agent| agent.process()?.deny_new_descriptors())?;
    let _fault = lab.cut_from_etcd(&cluster.servers[0].host)?;
    each(&agents, |agent| agent.process()?.wait_for_log("were not reset, and that is tried again"))?;
    drop(shortages);
    held.iter_mut().try_for_each(was_reset)
}
