//! `lbctl events`, the owners in `lbctl flows`, and the clients that `lbctl doctor` finds beside the VIP.

use std::{fs, net::SocketAddr};

use anyhow::{Context, Result, ensure};
use lb_lab::{Dataplane, Host, LOOPBACK_VIP, Lab, PACKET_VIP, PACKET_VIP6, Process, eventually};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::common::*;

crate::scenarios![
    the_history_has_an_outage_with_its_evidence_and_outlives_the_agent,
    each_connection_is_shown_once_with_its_owner_and_its_age,
];

fn the_history_has_an_outage_with_its_evidence_and_outlives_the_agent(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 2)?;
    let seeds = addresses(&servers);
    let mut agent = nodes_of(lab, &seeds, &[Dataplane::Socket], Ok)?.remove(0);
    let mut held = agent.steered(seeds[0], || agent.connect())?;
    let fault = lab.silence(&servers[0].host)?;
    was_reset(&mut held)?;
    let died = eventually("the reset to be recorded", || {
        has(&agent.lbctl("events")?, "1 connection, as it is dead")?;
        Ok(agent.backends()?[&seeds[0]]["since"].clone())
    })?;
    has(&agent.lbctl("backends")?, "s ago")?;
    agent.stop(Signal::SIGKILL)?;
    let before = agent.json("events")?["events"].take();
    let death = rows(&before).iter().find(|event| event["state"] == "dead").context("no death is recorded")?;
    same([&death["address"], &death["time"]], [&json!(seeds[0]), &died])?;
    has(&death["evidence"].to_string(), "it answered no SYN")?;

    drop(fault);
    agent.start()?;
    eventually("the second start to follow the first", || {
        let after = agent.json("events")?["events"].take();
        ensure!(rows(&after).starts_with(rows(&before)), "{after}");
        same(rows(&after).iter().filter(|event| event["state"] == "started").count(), 2)
    })
}

/// A process of this name that holds one connection.
fn client(lab: &Lab, host: &Host, name: &str, to: SocketAddr) -> Result<Process> {
    let program = lab.dir.join(name);
    std::os::unix::fs::symlink(fs::canonicalize("/bin/bash")?, &program)?;
    let script =
        format!("exec 3<>/dev/tcp/{}/{}; printf e >&3; read -rn1 -u3; echo connected; read -ru3", to.ip(), to.port());
    let process = lab.spawn(&format!("client-{}", fastrand::u32(..)), host.command(program).args(["-ec", &script]))?;
    process.wait_for_log("connected").map(|()| process)
}

fn each_connection_is_shown_once_with_its_owner_and_its_age(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 1)?;
    let (backend, vips) = (servers[0].host.address(), [LOOPBACK_VIP, PACKET_VIP, PACKET_VIP6]);
    for (number, dataplane) in ["auto", "proxy"].into_iter().enumerate() {
        let (node, seeds) = (lab.node(dataplane)?, [backend, servers[0].host.address6()]);
        let pod = lab.pod(&node, &[])?;
        let agent = lab.agent(&node, &vips, &seeds)?.flag(&format!("--dataplane={dataplane}")).started()?;
        let places = [
            ("a\u{1b}[2J\n", &node, vips[0]),
            ("host", &node, vips[1]),
            ("pod", &pod, vips[1]),
            ("pod6", &pod, vips[2]),
        ];
        let mut clients = Vec::new();
        for (name, host, vip) in places {
            clients.push(client(lab, host, &format!("{name}{number}"), vip)?);
        }
        let flows = |filter: &str| anyhow::Ok(rows(&agent.json(&format!("flows {filter}"))?["flows"]).to_vec());
        for ((name, _, vip), client) in places.iter().zip(&clients) {
            let own: Vec<Value> = flows("")?.into_iter().filter(|flow| flow["pid"] == client.id()).collect();
            ensure!(own.len() == 1, "{name:?} is not there once:\n{}", agent.lbctl("flows")?);
            same([&own[0]["process"], &own[0]["vip"]], [&json!(format!("{name}{number}")), &json!(vip)])?;
            ensure!(own[0]["age_seconds"].as_u64().is_some_and(|age| age < 600), "{}", own[0]);
        }
        has(&agent.lbctl("flows")?, "a\\u001b[2J\\u000a")?;
        eventually("them to age", || same(flows("--process pod --older-than 2s")?.len(), 2))?;
        same(flows(&format!("--process pod --vip {PACKET_VIP6}"))?.len(), 1)?;
        same([flows("--older-than 1h --process pod")?.len(), flows("--backend 192.0.2.99")?.len()], [0, 0])?;

        let doctor = || anyhow::Ok(String::from_utf8(agent.doctor("table")?.stdout)?);
        has(&doctor()?, "none is without failover")?;
        let stray = client(lab, &node, &format!("stray{number}"), backend)?;
        has(&doctor()?, &format!("stray{number}[{}] to {backend} has no failover", stray.id()))?;
    }
    Ok(())
}
