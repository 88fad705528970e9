//! The floating VIP on links, nodes and fabrics that are unwell.

use std::{net::SocketAddr, thread::sleep, time::Duration};

use anyhow::{Result, ensure};
use lb_lab::{Connection, FLOATING_VIP, FLOATING_VIP6, Floaters, Host, Lab, eventually};
use nix::sys::signal::Signal;

use crate::{
    common::*,
    floating::{answers, hosts},
};

crate::scenarios![
    trouble_on_a_standby_cuts_nothing,
    a_holder_that_wakes_or_returns_leaves_its_successors_clients_alone,
    it_has_one_holder_where_the_fabric_drops_or_answers_arp,
    a_holder_without_a_backend_gives_way_and_a_handover_says_where_to,
    candidates_with_proxy_arp_elect_one_holder,
    an_interface_without_an_address_serves_it,
];

/// Each family runs with one of the two ways of forwarding.
const CASES: [(SocketAddr, &str); 2] = [(FLOATING_VIP, "--forward=masquerade"), (FLOATING_VIP6, "--forward=local")];

fn start<'a>(lab: &'a Lab, hosts: &[Host], vip: SocketAddr, forward: &str) -> Result<(Floaters<'a>, usize)> {
    let mut floaters = Floaters::launch(lab, hosts, vip, |agent| Ok(agent.flag(forward)))?;
    floaters.settle()?;
    // Two agents that start together may both claim it, and the loser may have drawn the last announcement.
    sleep(Duration::from_secs(3));
    floaters.holder().map(|holder| (floaters, holder))
}

/// How often an agent has claimed the address before the LAN.
fn claims(floaters: &Floaters, index: usize) -> usize {
    floaters.agents[index].log().matches("reason=\"on eth0\"").count()
}

/// Connections whose backend is the holder's own apiserver, and so is none that a fault on another node touches.
fn connections(lab: &Lab, client: &Host, floaters: &Floaters, holder: usize) -> Result<Vec<Connection>> {
    answers(lab, client, floaters.vip)?;
    let mut held = lab.connect_many(client, floaters.vip, 9)?;
    held.retain(|connection| connection.backend == floaters.agents[holder].host.number);
    ensure!(!held.is_empty(), "no connection went to the holder's own apiserver");
    Ok(held)
}

fn keep_busy(held: &mut [Connection], seconds: u32) -> Result<()> {
    (0..seconds * 20).try_for_each(|_| {
        sleep(Duration::from_millis(50));
        check_all(&mut *held)
    })
}

fn trouble_on_a_standby_cuts_nothing(lab: &Lab) -> Result<()> {
    lab.prioritize()?;
    let (servers, client) = (stand_ins(lab, 3)?, lab.node("client")?);
    // With `local` in IPv4 the kernel answers ARP too, and with two nodes the holder then hears no other agent.
    for ((vip, forward), count) in [(CASES[0], 3), (CASES[1], 3), ((FLOATING_VIP, "--forward=local"), 2)] {
        let (floaters, holder) = start(lab, &hosts(&servers[..count]), vip, forward)?;
        let (standby, mut held) = ((holder + 1) % count, connections(lab, &client, &floaters, holder)?);
        let (host, before) = (&servers[standby].host, claims(&floaters, standby));
        for (condition, seconds) in [("", 2), ("", 6), ("numgen random mod 10 < 6", 8)] {
            let fault = lab.drop_frames(&[host], condition)?;
            keep_busy(&mut held, seconds)?;
            drop(fault);
            keep_busy(&mut held, 1)?;
        }
        same((claims(&floaters, standby), floaters.holder()?), (before, holder))?;
        floaters.remove()?;
    }
    Ok(())
}

fn a_holder_that_wakes_or_returns_leaves_its_successors_clients_alone(lab: &Lab) -> Result<()> {
    lab.prioritize()?;
    let (servers, client) = (stand_ins(lab, 2)?, lab.node("client")?);
    for (vip, forward) in CASES {
        let (floaters, first) = start(lab, &hosts(&servers), vip, forward)?;
        let has_taken_over = |index: usize| {
            eventually("a takeover", || has(&floaters.agents[index].lbctl("status")?, "held: on eth0\n"))?;
            // Its predecessor is overdue with an announcement by the time that it is back.
            sleep(Duration::from_secs(10));
            connections(lab, &client, &floaters, index)
        };
        floaters.agents[first].process()?.signal(Signal::SIGSTOP)?;
        let mut held = has_taken_over(1 - first)?;
        floaters.agents[first].process()?.signal(Signal::SIGCONT)?;
        keep_busy(&mut held, 3)?;
        same(floaters.holder()?, 1 - first)?;

        let fault = lab.silence(&servers[1 - first].host)?;
        let mut held = has_taken_over(first)?;
        drop(fault);
        keep_busy(&mut held, 3)?;
        same(floaters.holder()?, first)?;
        floaters.remove()?;
    }
    Ok(())
}

fn it_has_one_holder_where_the_fabric_drops_or_answers_arp(lab: &Lab) -> Result<()> {
    lab.prioritize()?;
    let (servers, client) = (stand_ins(lab, 3)?, lab.node("client")?);
    let all = hosts(&servers);
    let is_steady = |floaters: &Floaters, holder: usize| {
        let mut held = connections(lab, &client, floaters, holder)?;
        keep_busy(&mut held, 4)?;
        same(floaters.holders()?, [holder])
    };
    // OpenStack's port security does this.
    let port_security = lab.drop_frames(&Vec::from_iter(&all), "arp saddr ip 0.0.0.0")?;
    let (floaters, holder) = start(lab, &all, FLOATING_VIP, "--forward=masquerade")?;
    is_steady(&floaters, holder)?;
    drop(port_security);
    floaters.remove()?;

    // This is how EVPN answers ARP and NDP from what it has learnt, also for a machine that has gone.
    lab.switch.sh(
        "for port in $(bridge link | grep -o 'port[0-9]*'); do bridge link set dev $port neigh_suppress on; done",
    )?;
    for (vip, forward) in CASES {
        let (mut floaters, holder) = start(lab, &all, vip, forward)?;
        let mac = format!("02:00:00:00:00:{:02x}", all[holder].number);
        lab.switch.sh(&format!("ip neigh replace {} lladdr {mac} dev br0 nud noarp extern_learn", vip.ip()))?;
        is_steady(&floaters, holder)?;
        let fault = lab.silence(&all[holder])?;
        floaters.agents[holder].process.take();
        let successor = floaters.holder()?;
        sleep(Duration::from_secs(3));
        lab.switch.sh(&format!("ip neigh del {} dev br0", vip.ip()))?;
        eventually("one holder to stay", || is_steady(&floaters, floaters.holder()?))?;
        ensure!(successor != holder, "a machine that has gone holds the address");
        drop(fault);
        floaters.remove()?;
    }
    Ok(())
}

fn a_holder_without_a_backend_gives_way_and_a_handover_says_where_to(lab: &Lab) -> Result<()> {
    let (server, client) = stand_in(lab)?;
    let start = |name| {
        let agent = lab.agent(&lab.node(name)?, &[], &[server.host.address()])?;
        agent.flag(&format!("--floating-vip={FLOATING_VIP}")).flag("--forward=masquerade").started()
    };
    let first = start("first")?;
    eventually("it to be held", || same(first.metric("floating_vip_held")?, 1.0))?;
    has(&error_of(first.lbctl("handover"))?, "no other node took 192.0.2.250:6443 over")?;
    answers(lab, &client, FLOATING_VIP)?.check()?;

    let second = start("second")?;
    eventually("it to name the holder", || has(&second.lbctl("status")?, &format!("standby: {} (02:", first.host.v4)))?;
    has(&second.lbctl("handover")?, "was not here")?;
    has(&first.lbctl("handover")?, &format!("192.0.2.250:6443 is handed over: {} (02:", second.host.v4))?;
    answers(lab, &client, FLOATING_VIP)?.check()?;

    server.host.sh(&format!("ip route add blackhole {}", second.host.v4))?;
    eventually("the address to move", || {
        same((first.metric("floating_vip_held")?, second.metric("floating_vip_held")?), (1.0, 0.0))
    })?;
    answers(lab, &client, FLOATING_VIP)?.check()
}

fn candidates_with_proxy_arp_elect_one_holder(lab: &Lab) -> Result<()> {
    lab.prioritize()?;
    let servers = stand_ins(lab, 2)?;
    let all = hosts(&servers);
    for setting in ["ip_forward", "conf/eth0/proxy_arp", "conf/eth0/proxy_arp_pvlan"] {
        all.iter().try_for_each(|host| host.sysctl(&format!("net/ipv4/{setting}"), "1"))?;
    }
    for forward in ["--forward=masquerade", "--forward=auto"] {
        let (mut floaters, holder) = start(lab, &all, FLOATING_VIP, forward)?;
        sleep(Duration::from_secs(4));
        same(floaters.holders()?, [holder])?;
        floaters.agents[holder].stop(Signal::SIGTERM)?;
        floaters.agents[holder].start()?;
        floaters.settle()?;
        floaters.remove()?;
    }
    Ok(())
}

fn an_interface_without_an_address_serves_it(lab: &Lab) -> Result<()> {
    const FORMER_HOLDER: &str = "02:00:00:00:00:63";
    let (server, client) = stand_in(lab)?;
    let (holder, vip) = (&server.host, lb_lab::PACKET_VIP);
    holder.sh(&format!(
        "ip link add lan type veth peer name lan netns {}; ip link set lan up; ip route add 198.51.100.0/24 dev lan",
        client.path()
    ))?;
    client.sh("ip addr add 198.51.100.3/24 dev lan; ip link set lan up")?;
    for forward in ["--forward=masquerade", "--forward=local"] {
        let agent =
            lab.agent(holder, &[], &[holder.address()])?.flag(&format!("--floating-vip={vip}")).flag("--interface=lan");
        // The client still knows a former holder, and will not ask for the address by itself.
        client.sh(&format!("ip neigh replace {} lladdr {FORMER_HOLDER} dev lan nud stale", vip.ip()))?;
        let mut agent = agent.flag(forward).started()?;
        eventually("an announcement", || same(client.sh("ip neigh")?.contains(FORMER_HOLDER), false))?;
        answers(lab, &client, vip)?.check()?;
        agent.stop(Signal::SIGTERM)?;
        agent.lbctl("cleanup")?;
    }
    Ok(())
}
