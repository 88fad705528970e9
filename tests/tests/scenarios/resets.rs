//! What happens to each kind of client when its backend goes silent. What the backend is plays no part.

use std::{
    io::ErrorKind,
    net::{SocketAddr, TcpStream},
};

use anyhow::{Context, Result, ensure};
use lb_lab::{Dataplane, LOOPBACK_VIP, LOOPBACK_VIP6, Lab, PACKET_VIP, PACKET_VIP6, eventually, require};
use socket2::{Domain, Socket, Type};

use crate::common::*;

crate::scenarios![
    every_kind_of_client_gets_a_real_reset,
    a_pending_connect_ends_or_goes_elsewhere,
    a_flapping_backend_is_held_out,
];

fn every_kind_of_client_gets_a_real_reset(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 2)?;
    let hosts: Vec<_> = servers.iter().map(|server| &server.host).collect();
    let seeds: Vec<SocketAddr> = hosts.iter().flat_map(|host| [host.address(), host.address6()]).collect();
    let vips = [LOOPBACK_VIP, LOOPBACK_VIP6, PACKET_VIP, PACKET_VIP6];
    let (mut agents, mut held) = (Vec::new(), Vec::new());
    for (name, flag, routed_from) in [
        ("masquerading", "--dataplane=ebpf", &[][..]),
        ("routing", "--ingress-hook=xdp", &hosts),
        ("proxy", "--dataplane=proxy", &[]),
    ] {
        let node = lab.node(name)?;
        let pod = lab.pod(&node, routed_from)?;
        node.sh(
            "nft 'table inet strict { chain input { type filter hook input priority 0; ct state invalid drop; }; }'",
        )?;
        let agent = lab.agent(&node, &vips, &seeds)?.flag(flag).started()?;
        agent.wait_all_ready(&seeds)?;
        for (client, vip) in vips.iter().map(|vip| (&node, vip)).chain(vips[2..].iter().map(|vip| (&pod, vip))) {
            let mut connections = lab.connect_many(client, *vip, 8)?;
            check_all(&mut connections)?;
            ensure!(
                connections.iter().any(|connection| connection.backend == 11),
                "none of {vip} on {} is at stake",
                client.name
            );
            held.extend(
                connections.into_iter().map(|connection| (format!("{} through {vip}", client.name), connection)),
            );
        }
        agents.push((agent, pod));
    }
    let _fault = lab.silence(hosts[0])?;
    for (who, connection) in &mut held {
        if connection.backend == 11 { was_reset(connection) } else { connection.check() }.context(who.clone())?;
    }
    for (agent, _) in &agents {
        eventually("the counts to be zero", || {
            same(
                agent.backends()?.iter().filter(|(_, row)| row["state"] == "dead" && row["connections"] == 0).count(),
                2,
            )
        })?;
    }
    Ok(())
}

fn a_pending_connect_ends_or_goes_elsewhere(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 2)?;
    let seeds = addresses(&servers);
    let agents = nodes_of(lab, &seeds, &Dataplane::ALL, |agent| Ok(agent.flag("--dead-after=5s")))?;
    each(&agents, |agent| agent.lbctl(&format!("drain {}", seeds[1])))?;
    let _fault = lab.silence(&servers[0].host)?;
    let pending = each(&agents, |agent| {
        let socket = agent.host.enter(|| Ok(Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?))?;
        ensure!(socket.connect(&agent.vip().into()).is_err(), "the connect did not wait");
        eventually("it to be pending", || has(&agent.lbctl("flows")?, "connecting"))?;
        has(&agent.lbctl("flows")?, &seeds[0].to_string())?;
        agent.lbctl(&format!("undrain {}", seeds[1])).map(|_| socket)
    })?;
    for (dataplane, socket) in Dataplane::ALL.into_iter().zip(pending) {
        if dataplane == Dataplane::Socket {
            let error = eventually("the connect to end", || socket.take_error()?.context("it is still pending"))?;
            same(error.kind(), ErrorKind::ConnectionRefused)?;
        } else {
            socket.set_nonblocking(false)?;
            same(lab.handshake(TcpStream::from(socket))?.backend, 12)?;
        }
    }
    Ok(())
}

fn a_flapping_backend_is_held_out(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 2)?;
    let seeds = addresses(&servers);
    let agent = nodes_of(lab, &seeds, &[Dataplane::Socket], Ok)?.remove(0);
    for _ in 0..2 {
        let mut connection = agent.steered(seeds[0], || agent.connect())?;
        let _fault = lab.silence(&servers[0].host)?;
        was_reset(&mut connection)?;
    }
    eventually("it to be held out", || has(&agent.lbctl("backends")?, "held out"))?;
    agent.wait_state(seeds[0], "ready")?;
    let weight = || agent.backends()?[&seeds[0]]["weight"].as_u64().context("no weight");
    let first = weight()?;
    eventually("its weight to rise", || require!(weight()? > first, "it is still {first}"))
}
