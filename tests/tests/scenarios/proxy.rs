//! What only the proxy dataplane does. The scenarios that it shares with eBPF are elsewhere.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
};

use anyhow::{Result, ensure};
use lb_lab::{
    Cluster, Dataplane, Informers, LOOPBACK_VIP, LOOPBACK_VIP6, Lab, Load, PACKET_VIP, PACKET_VIP6, Restriction,
    StandIn, eventually,
};
use nix::sys::signal::Signal;

use crate::common::*;

crate::scenarios![
    it_serves_loopback_without_capabilities_and_pods_across_families,
    a_restart_resumes_watches_without_a_relist,
    a_refused_or_slow_connect_moves_on_unseen,
    bytes_and_a_half_close_pass_through,
    it_waits_for_its_port_and_never_forwards_to_itself,
    past_its_limit_it_refuses_and_recovers,
];

fn it_serves_loopback_without_capabilities_and_pods_across_families(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 1, &[])?;
    let server = &cluster.servers[0].host;
    let agent =
        lab.agent_on(Dataplane::Proxy, &[server.address()])?.restricted(Restriction::Capabilities(&[])).started()?;
    kubectl_works(lab, &agent.host, LOOPBACK_VIP)?;
    ensure!(!agent.log().contains("WARN"), "{}", agent.log());
    for (name, backend, expected) in [
        ("v4", server.address(), ["socket", "socket", "packet", "proxy"]),
        ("v6", server.address6(), ["proxy", "socket", "proxy", "packet"]),
    ] {
        let (node, vips) = (lab.node(name)?, [LOOPBACK_VIP, LOOPBACK_VIP6, PACKET_VIP, PACKET_VIP6]);
        let pod = lab.pod(&node, &[])?;
        let agent = lab.agent(&node, &vips, &[backend])?.started()?;
        same(
            rows(&agent.json("status")?["vips"]).iter().map(|vip| vip["dataplane"].clone()).collect::<Vec<_>>(),
            expected,
        )?;
        vips.iter().try_for_each(|&vip| kubectl_works(lab, &node, vip))?;
        vips[2..].iter().try_for_each(|&vip| kubectl_works(lab, &pod, vip))?;
    }
    Ok(())
}

fn a_restart_resumes_watches_without_a_relist(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 1, &[])?;
    let mut agent = nodes(&cluster, &[Dataplane::Proxy], None)?.remove(0);
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let informers = Informers::start(lab, &agent.host, agent.vip())?;
        agent.stop(signal)?;
        agent.start()?;
        informers.until_rewatched()?;
        same(informers.relists(), 0)?;
    }
    Ok(())
}

fn a_refused_or_slow_connect_moves_on_unseen(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 3)?;
    let agent = nodes_of(lab, &addresses(&servers), &[Dataplane::Proxy], Ok)?.remove(0);
    // Only SYNs are affected, so the agent's own connections give it no warning.
    for (server, verdict) in servers.iter().zip(["reject with tcp reset", "drop"]) {
        server.host.sh(&format!("nft 'table inet fault {{ chain input {{ type filter hook input priority 0; tcp flags == syn {verdict}; }}; }}'"))?;
    }
    let load = Load::requests(lab, &agent.host, agent.vip(), 50)?;
    load.wait_for(100)?;
    load.finish().ensure_flawless()?;
    lb_lab::require!(
        agent.metric("dataplane_events_total{dataplane=\"proxy\",reason=\"steered\"")? >= 2.0,
        "no connect had to move on"
    )
}

fn bytes_and_a_half_close_pass_through(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 1)?;
    each(&nodes_of(lab, &addresses(&servers), &Dataplane::ALL, Ok)?, |agent| {
        let connect = || agent.host.enter(|| Ok(TcpStream::connect(agent.vip())?));
        StandIn::echo(&connect()?, 16 << 20)?;
        let (mut stream, mut count) = (connect()?, String::new());
        stream.write_all(&vec![StandIn::COUNT; 3_000_000])?;
        stream.shutdown(Shutdown::Write)?;
        stream.read_to_string(&mut count)?;
        same(count, "3000000")?;
        eventually("both to be forgotten", || same(agent.metric("backend_connections")?, 0.0))
    })
    .map(drop)
}

fn it_waits_for_its_port_and_never_forwards_to_itself(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 1)?;
    let mut agent = lab.agent_on(Dataplane::Proxy, &addresses(&servers))?.flag("--backend=localhost");
    let squatter = agent.host.enter(|| Ok(TcpListener::bind(LOOPBACK_VIP)?))?;
    // It is ready all the same, having proved its path on a spare port.
    agent.start()?;
    has(&agent.wait_vip("proxy", "shadowed")?, "another process listens on it")?;
    drop(squatter);
    agent.wait_vip("proxy", "serving")?;
    same(used(&agent)?, [11])?;
    same(agent.backends()?.contains_key(&LOOPBACK_VIP), false)
}

fn past_its_limit_it_refuses_and_recovers(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 1)?;
    let agent = lab
        .agent_on(Dataplane::Proxy, &addresses(&servers))?
        .restricted(Restriction::After("ulimit -n 456".into()))
        .started()?;
    eventually("the self-test's connection to end", || same(agent.metric("flows{")?, 0.0))?;
    let mut held = lab.connect_many(&agent.host, agent.vip(), 100)?;
    has(&error_of(agent.connect())?, "reset")?;
    agent.process()?.wait_for_log("at its limit of 100 connections")?;
    check_all(&mut held)?;
    held.pop();
    eventually("room for another", || agent.connect()?.check())
}
