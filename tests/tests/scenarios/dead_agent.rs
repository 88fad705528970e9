//! What the kernel goes on doing once no agent keeps its plan current.

use std::{thread::sleep, time::Duration};

use anyhow::{Result, ensure};
use lb_lab::{Dataplane, LOOPBACK_VIP, Lab, eventually};
use nix::sys::signal::Signal;

use crate::{common::*, intercept::*};

crate::scenarios![
    interception_expires_however_the_agent_ends_and_the_vip_does_not,
    a_vip_stops_preferring_a_backend_that_has_failed,
];

/// The manual promises that the hook lets go within this.
const EXPIRY: Duration = Duration::from_secs(5);

fn interception_expires_however_the_agent_ends_and_the_vip_does_not(lab: &Lab) -> Result<()> {
    let (servers, node) = (stand_ins(lab, 2)?, lab.node("node")?);
    let (_host, _nginx) = balancer(lab, ENDPOINT, &addresses(&servers))?;
    let agent = intercepting(lab, &node, &ENDPOINT.to_string(), &addresses(&servers))?;
    let mut agent = agent.flag(&format!("--vip={LOOPBACK_VIP}")).started()?;
    wait_moved(&agent)?;
    let mut held = vec![agent.connect()?];
    for signal in [Signal::SIGTERM, Signal::SIGKILL, Signal::SIGSTOP] {
        held.push(connect_through_hook(&agent, ENDPOINT)?);
        if signal == Signal::SIGSTOP { agent.process()?.signal(signal) } else { agent.stop(signal) }?;
        sleep(EXPIRY);
        ensure!(reaches(&node, ENDPOINT)?, "the hook still takes the endpoint after {signal}");
        held.extend([agent.connect()?, lab.connect(&node, ENDPOINT)?]);
        if signal == Signal::SIGSTOP { agent.process()?.signal(Signal::SIGCONT) } else { agent.start() }?;
        wait_endpoint(&agent, "intercepted")?;
        check_all(&mut held)?;
    }
    connect_through_hook(&agent, ENDPOINT)?.check()
}

fn a_vip_stops_preferring_a_backend_that_has_failed(lab: &Lab) -> Result<()> {
    let mut servers = stand_ins(lab, 2)?;
    let seeds = addresses(&servers);
    let mut agents = nodes_of(lab, &seeds, &Dataplane::EBPF, Ok)?;
    // The first backend is the less loaded, and so the one that the plan prefers.
    let _held = each(&agents, |agent| agent.steered(seeds[1], || lab.connect_many(&agent.host, agent.vip(), 4)))?;
    each(&agents, |agent| agent.wait_all_ready(&seeds))?;
    agents.iter_mut().try_for_each(|agent| agent.stop(Signal::SIGKILL))?;
    sleep(EXPIRY);
    let first = servers.remove(0).host.clone();
    each(&agents, |agent| {
        eventually("a connect to be refused", || error_of(agent.connect()))?;
        // These come further apart than a backend is passed over while an agent runs.
        (0..3).try_for_each(|_| {
            sleep(Duration::from_nanos(lb_common::PASS_OVER_NS) + Duration::from_millis(500));
            same(agent.connect()?.backend, 12)
        })
    })?;

    // It is still tried when nothing else is left.
    let _first = lb_lab::StandIn::start(lab, &first)?;
    drop(servers);
    each(&agents, |agent| eventually("the first to be used again", || same(agent.connect()?.backend, 11))).map(drop)
}
