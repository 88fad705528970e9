//! Interception where the connect hook cannot be used, and where conntrack has a say in an older connection.

use anyhow::{Context, Result};
use lb_lab::{FLOATING_VIP6, Lab, Restriction, StandIn, User, eventually, in_parallel};
use nix::sys::signal::Signal;

use crate::{common::*, intercept::*};

crate::scenarios![
    netfilter_stands_in_for_the_hook_and_expires_with_the_agent,
    its_clients_go_back_when_a_firewall_admits_only_the_balancer,
    older_connections_move_from_an_endpoint_that_is_a_nat_on_the_node,
    older_connections_move_whichever_end_conntrack_heard_first,
    older_connections_move_behind_a_firewall_that_drops_what_is_invalid,
];

fn netfilter_stands_in_for_the_hook_and_expires_with_the_agent(lab: &Lab) -> Result<()> {
    let (servers, behind) = (stand_ins(lab, 2)?, StandIn::start(lab, &lab.host("cp3", 13)?)?);
    // The agents do not know the balancer's one backend, so its number shows who went there.
    let (host, _nginx) = balancer(lab, ENDPOINT, &[behind.host.address()])?;
    let _haproxy = lb_lab::Incumbent::Haproxy.start_on(FLOATING_VIP6, lab, &host, &[behind.host.address()])?;
    let mut nodes = in_parallel(&["denied", "cilium", "ipv6"], |&name| {
        let (node, is_ipv6) = (lab.node(name)?, name == "ipv6");
        let endpoint = if is_ipv6 { FLOATING_VIP6 } else { ENDPOINT };
        let seeds: Vec<_> =
            servers.iter().map(|it| if is_ipv6 { it.host.address6() } else { it.host.address() }).collect();
        let mut agent =
            intercepting(lab, &node, &endpoint.to_string(), &seeds)?.user(lb_lab::User::Agent)?.flag("--discovery=off");
        match name {
            "cilium" => drop(node.sh("ip link add cilium_host type bridge")?),
            _ => agent.restriction = Some(Restriction::DenyBpf(libc::EPERM)),
        }
        let mut older = lab.connect(&node, endpoint)?;
        agent.start()?;
        wait_endpoint(&agent, "intercepted")?;
        was_reset(&mut older).and_then(|()| wait_moved(&agent))?;
        let held = agent.steered(seeds[0], || connect_through_hook(&agent, endpoint))?;
        has(&agent.lbctl("flows")?, "netfilter")?;
        same((held.backend, lab.connect(&lab.pod(&node, &[])?, endpoint)?.backend), (11, 13))?;
        agent.stop(Signal::SIGKILL).and_then(|()| agent.start())?;
        wait_moved(&agent).map(|()| (agent, endpoint, held))
    })?;
    same(cgroup_programs(lab)?, [""; 0])?;
    nodes.iter_mut().try_for_each(|(.., held)| held.check())?;

    let _fault = lab.silence(&servers[0].host)?;
    for (agent, endpoint, held) in &mut nodes {
        was_reset(held).context(agent.host.name.clone())?;
        let mut moved = lab.connect(&agent.host, *endpoint)?;
        same(moved.backend, 12)?;
        agent.process()?.signal(Signal::SIGSTOP)?;
        lab.connect_until(&agent.host, *endpoint, &behind.host)?;
        moved.check()?;
    }
    Ok(())
}

fn its_clients_go_back_when_a_firewall_admits_only_the_balancer(lab: &Lab) -> Result<()> {
    let (servers, node) = (stand_ins(lab, 2)?, lab.node("node")?);
    let _balancer = balancer(lab, ENDPOINT, &addresses(&servers))?;
    let agent =
        intercepting(lab, &node, &ENDPOINT.to_string(), &addresses(&servers))?.flag("--dataplane=proxy").started()?;
    wait_moved(&agent)?;
    let mut held = (0..4).map(|_| connect_through_hook(&agent, ENDPOINT)).collect::<Result<Vec<_>>>()?;
    let _firewall = lab.drop_frames(&[&servers[0].host, &servers[1].host], &format!("ip saddr {}", node.v4))?;
    held[..2].iter_mut().try_for_each(|waiting| waiting.begin("GET", "/version", 0))?;
    held.iter_mut().try_for_each(was_reset)?;
    lab.connect(&node, ENDPOINT)?.check()
}

fn older_connections_move_from_an_endpoint_that_is_a_nat_on_the_node(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 2)?;
    in_parallel(&["counter", "masquerade fully-random"], |afterwards| {
        let node = lab.node(&afterwards[..4])?;
        node.sh(&format!(
            "nft 'table ip lb {{ chain out {{ type nat hook output priority -100; ip daddr {} dnat to {}; }}
            chain post {{ type nat hook postrouting priority 100; ct status dnat {afterwards}; }}; }}'",
            ENDPOINT.ip(),
            servers[0].host.v4
        ))?;
        let mut older = lab.connect_many(&node, ENDPOINT, 4)?;
        let agent = intercepting(lab, &node, &ENDPOINT.to_string(), &addresses(&servers))?.started()?;
        older.iter_mut().try_for_each(was_reset)?;
        wait_moved(&agent)?;
        eventually("nothing to be left", || same(node.sh("nft list tables")?, "table ip lb\n"))
    })
    .map(drop)
}

/// At boot, kubelet connects before any rule turns conntrack on, and the next segment may be the server's.
fn older_connections_move_whichever_end_conntrack_heard_first(lab: &Lab) -> Result<()> {
    let (servers, node) = (stand_ins(lab, 2)?, lab.node("node")?);
    let _endpoint = StandIn::start(lab, &lab.host("balancer", 250)?)?;
    let mut older = lab.connect_many(&node, ENDPOINT, 2)?;
    let port = older[0].socket().local_addr()?.port();
    node.sh(&format!(
        "nft 'table ip firewall {{ chain in {{ type filter hook input priority 0; ct state established accept; }}; }}'
        nft 'table ip unheard {{ chain out {{ type filter hook output priority raw; tcp sport {port} notrack; }}; }}'"
    ))?;
    check_all(&mut older)?;
    node.sh("nft delete table ip unheard")?;
    check_all(&mut older)?;
    let agent = intercepting(lab, &node, &ENDPOINT.to_string(), &addresses(&servers))?.user(User::Agent)?.started()?;
    older.iter_mut().try_for_each(was_reset)?;
    wait_moved(&agent)
}

/// Newer kernels let some segments that are out of the window pass, so one connection might be moved by luck.
fn older_connections_move_behind_a_firewall_that_drops_what_is_invalid(lab: &Lab) -> Result<()> {
    let (servers, node) = (stand_ins(lab, 2)?, lab.node("node")?);
    let _endpoint = StandIn::start(lab, &lab.host("balancer", 250)?)?;
    node.sh("nft 'table inet strict { chain input { type filter hook input priority 0; ct state invalid drop; }; }'")?;
    let mut older = lab.connect_many(&node, ENDPOINT, 8)?;
    let agent = intercepting(lab, &node, &ENDPOINT.to_string(), &addresses(&servers))?.user(User::Agent)?.started()?;
    older.iter_mut().try_for_each(was_reset)?;
    wait_moved(&agent)?;
    eventually("nothing to be left", || same(node.sh("nft list tables")?, "table inet strict\n"))
}
