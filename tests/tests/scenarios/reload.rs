//! New settings for an agent that runs, and `--prefer`.

use std::{fs, net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use lb_lab::{Agent, Dataplane, LOOPBACK_VIP, Lab, PACKET_VIP, StandIn, eventually};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::common::*;

crate::scenarios![
    new_settings_cut_no_connection_and_bad_ones_change_nothing,
    a_removed_vip_keeps_its_connections_to_the_nodes_own_apiserver,
    a_preferred_backend_is_used_alone_until_it_fails,
];

fn new_settings_cut_no_connection_and_bad_ones_change_nothing(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 2)?;
    let seeds = addresses(&servers);
    let cases = [
        ("ebpf", "127.0.0.1", "127.0.0.2"),
        ("ebpf", "198.51.100.1", "198.51.100.2"),
        ("proxy", "198.51.100.1", "127.0.0.1"),
    ];
    let check = |&(dataplane, old, new): &(&str, &str, &str)| {
        let name = format!("{dataplane}-{old}");
        let [old, new] = [old, new].map(|ip| format!("{ip}:6443").parse::<SocketAddr>());
        let (old, new, file) = (old?, new?, lab.dir.join(format!("{name}.yaml")));
        let write = |vip, seed, more| fs::write(&file, format!("vip: {vip}\nbackend: {seed}\n{more}"));
        write(old, seeds[0], "")?;
        let agent = lab.agent(&lab.node(&name)?, &[], &[])?.flag(&format!("--dataplane={dataplane}"));
        let agent = agent.flag(&format!("--config={}", file.display())).started()?;
        let mut held = lab.connect(&agent.host, old)?;
        let problem = |agent: &Agent| anyhow::Ok(agent.json("status")?["agent"]["settings_problem"].take());

        write(new, seeds[1], "dead-after: soon")?;
        agent.process()?.signal(Signal::SIGHUP)?;
        eventually("the file to be refused", || has(&agent.lbctl("status")?, "the old ones stay in force"))?;
        has(&problem(&agent)?.to_string(), "dead-after")?;
        same((agent.metric("settings_stale")?, lab.connect(&agent.host, old)?.backend), (1.0, 11))?;

        write(new, seeds[1], "dead-after: 300ms\nlog-level: debug")?;
        eventually("the new VIP and seed", || {
            same(lab.connect_within(&agent.host, new, Duration::from_secs(1))?.backend, 12)?;
            same((agent.http("/readyz")?.0, problem(&agent)?), (200, json!(null)))
        })?;
        agent.process()?.wait_for_log("DEBUG")?;
        has(&agent.lbctl("events")?, "dead-after")?;
        // This is long enough for a removed VIP to be looked at again.
        std::thread::sleep(Duration::from_secs(7));
        held.check()?;
        error_of(lab.connect_within(&agent.host, old, Duration::from_secs(1)))?;
        drop(held);
        eventually("the old VIP to leave no trace", || {
            same(&agent.json("status")?["warnings"].to_string().contains("no longer a VIP"), &false)?;
            same(agent.host.snapshot()?.contains("198.51.100.1 "), false)
        })?;

        write(new, seeds[1], "log-format: json")?;
        eventually("the warning", || has(&problem(&agent)?.to_string(), "need a restart: log-format"))
    };
    lb_lab::in_parallel(&cases, |case| check(case).with_context(|| format!("{case:?}"))).map(drop)
}

fn a_removed_vip_keeps_its_connections_to_the_nodes_own_apiserver(lab: &Lab) -> Result<()> {
    let (server, file) = (stand_ins(lab, 1)?.remove(0), lab.dir.join("settings.yaml"));
    fs::write(&file, format!("vip: {PACKET_VIP}"))?;
    let agent = lab.agent(&server.host, &[], &[server.host.address()])?.flag("--dataplane=proxy");
    let agent = agent.flag(&format!("--config={}", file.display())).started()?;
    let mut held = lab.connect(&agent.host, PACKET_VIP)?;
    fs::write(&file, format!("vip: {LOOPBACK_VIP}"))?;
    eventually("the VIP to be removed", || has(&agent.lbctl("status")?, "no longer a VIP"))?;
    // This is long enough for it to be looked at again.
    std::thread::sleep(Duration::from_secs(7));
    held.check()?;
    drop(held);
    eventually("its address to go", || same(agent.host.snapshot()?.contains("198.51.100.1 "), false))
}

fn a_preferred_backend_is_used_alone_until_it_fails(lab: &Lab) -> Result<()> {
    let (near, far) = (stand_ins(lab, 2)?, StandIn::start(lab, &lab.host("far", 13)?)?);
    // The second site is 20 ms away, each way.
    let remote: SocketAddr = "203.0.113.13:6443".parse()?;
    far.host.sh("ip addr add 203.0.113.13/32 dev lo")?;
    let seeds = [near[0].host.address(), near[1].host.address(), remote];
    let preferences = ["near", "192.0.2.0/24", "192.0.2.0/24,near"];
    let mut agents = Vec::new();
    for (dataplane, preference) in Dataplane::ALL.into_iter().zip(preferences) {
        let agent = lab.agent_on(dataplane, &seeds)?.flag(&format!("--prefer={preference}"));
        let (link, source) = (format!("wan{}", agent.host.number), format!("203.0.113.{}", agent.host.number));
        agent.host.slow_tunnel_to(&far.host, &link, Duration::from_millis(20))?;
        agent.host.sh(&format!("ip addr add {source} peer {} dev {link}; ip link set {link} up", remote.ip()))?;
        far.host.sh(&format!("ip link set {link} up; ip route add {source} dev {link}"))?;
        agents.push(agent.started()?);
    }
    let all_use = |numbers: &[u8]| {
        each(&agents, |agent| eventually("the backends in use", || same(used(agent)?, numbers))).map(drop)
    };
    each(&agents, |agent| agent.wait_all_ready(&seeds))?;
    all_use(&[11, 12])?;
    each(&agents, |agent| has(&agent.lbctl("backends")?, "prefer"))?;

    let faults = near.iter().map(|server| lab.silence(&server.host)).collect::<Result<Vec<_>>>()?;
    each(&agents, |agent| seeds[..2].iter().try_for_each(|&seed| agent.wait_state(seed, "dead")))?;
    let mut moved = each(&agents, |agent| agent.connect())?;
    same(moved.iter().map(|connection| connection.backend).collect::<Vec<_>>(), [13; 3])?;
    drop(faults);
    all_use(&[11, 12])?;
    check_all(&mut moved)
}
