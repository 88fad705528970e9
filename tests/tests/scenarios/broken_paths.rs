//! A VIP's path breaks while the agent runs, and is later mended.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use lb_lab::{
    Agent, Dataplane, Host, Lab, PACKET_VIP, PACKET_VIP6, Restriction, StandIn, eventually, in_parallel, require,
};
use nix::sys::signal::Signal;

use crate::common::*;

crate::scenarios![
    a_vip_leaves_for_the_proxy_with_a_reset_and_returns_without_one,
    connections_that_are_stuck_on_a_broken_path_are_reset,
    a_proxy_that_cannot_listen_takes_nothing_from_ebpf,
    vips_on_one_address_leave_and_return_together,
    a_change_of_the_network_brings_a_self_test_that_no_apiserver_sees,
];

const ONLY_NEW: &str = "tcp flags == syn";

/// Drops the host's own packets to a VIP on their way to the packet dataplane. Those to the proxy do not leave by eth0.
pub fn block(host: &Host, vip: SocketAddr, condition: &str) -> Result<()> {
    let (family, ip, port) = (if vip.is_ipv4() { "ip" } else { "ip6" }, vip.ip(), vip.port());
    let rule = format!("oifname eth0 {family} daddr {ip} tcp dport {port} {condition} drop");
    host.sh(&format!("nft 'table inet wall {{ chain out {{ type filter hook output priority 0; {rule}; }}; }}'"))
        .map(drop)
}

pub fn unblock(host: &Host) -> Result<()> {
    host.sh("nft delete table inet wall").map(drop)
}

/// The agent has no cgroup to hook, so that only the proxy can take over.
fn agent_for<'a>(lab: &'a Lab, server: &StandIn, vip: SocketAddr) -> Result<Agent<'a>> {
    let backend = if vip.is_ipv4() { server.host.address() } else { server.host.address6() };
    let agent = lab.agent(&lab.node(&format!("node{:x}", fastrand::u16(..)))?, &[vip], &[backend])?;
    Ok(Agent { cgroup: lab.dir.clone(), ..agent })
}

/// The dataplane of each connection through a VIP, sorted.
pub fn carriers(agent: &Agent) -> Result<Vec<String>> {
    let flows = agent.json("flows")?;
    let through_vip = rows(&flows["flows"]).iter().filter(|flow| !flow["vip"].is_null());
    let mut dataplanes: Vec<_> = through_vip.filter_map(|flow| Some(flow["dataplane"].as_str()?.to_owned())).collect();
    dataplanes.sort();
    Ok(dataplanes)
}

fn a_vip_leaves_for_the_proxy_with_a_reset_and_returns_without_one(lab: &Lab) -> Result<()> {
    let server = stand_ins(lab, 1)?.remove(0);
    let round_trip = |&vip: &SocketAddr| {
        let agent = agent_for(lab, &server, vip)?.flag("--log-level=debug").started()?;
        let (node, pod) = (&agent.host, lab.pod(&agent.host, &[])?);
        let before = settled_snapshot(node)?;
        let connect = || anyhow::Ok([agent.connect()?, lab.connect(&pod, vip)?]);
        let mut held = connect()?;

        block(node, vip, ONLY_NEW)?;
        provoke_self_test(node)?;
        has(&agent.wait_vip("proxy", "serving")?, "look for a firewall rule")?;
        held.iter_mut().try_for_each(was_reset)?;
        held = connect()?;
        eventually("both to be on the proxy", || same(carriers(&agent)?, ["proxy", "proxy"]))?;

        unblock(node)?;
        agent.process()?.wait_for_log("step=Counting")?;
        check_all(&mut held)?;
        drop(held);
        same(agent.wait_vip("packet", "serving")?, "")?;
        held = connect()?;
        eventually("both to be on eBPF", || same(carriers(&agent)?, ["packet", "packet"]))?;
        check_all(&mut held)?;
        eventually("the node to be as before", || same(node.snapshot()?, before.as_str()))
    };
    in_parallel(&[PACKET_VIP, PACKET_VIP6], |vip| round_trip(vip).with_context(|| vip.to_string())).map(drop)
}

/// Nothing announces a change of the firewall, so only the regular self-test can find it.
fn connections_that_are_stuck_on_a_broken_path_are_reset(lab: &Lab) -> Result<()> {
    let server = stand_ins(lab, 1)?.remove(0);
    let outage = |&(vip, signal): &(SocketAddr, Signal)| {
        let mut agent = agent_for(lab, &server, vip)?;
        let before = settled_snapshot(&agent.host)?;
        agent.start()?;
        let mut held = agent.connect()?;
        block(&agent.host, vip, "")?;
        agent.process()?.wait_for_log(&format!("vip {vip}: unproven"))?;
        agent.wait_vip("proxy", "serving")?;
        was_reset(&mut held)?;
        agent.connect()?.check()?;
        agent.stop(signal)?;
        agent.lbctl("cleanup")?;
        same(agent.host.snapshot()?, before)
    };
    let without_proxy = || {
        let mut agent = agent_for(lab, &server, PACKET_VIP)?.flag("--dataplane=ebpf").started()?;
        let mut held = agent.connect()?;
        block(&agent.host, PACKET_VIP, "")?;
        has(&agent.wait_vip("packet", "unproven")?, "self-test failed")?;
        same((agent.http("/readyz")?.0, agent.metric("ready")?), (503, 0.0))?;
        unblock(&agent.host)?;
        agent.wait_ready()?;
        held.check()
    };
    std::thread::scope(|scope| {
        let without_proxy = scope.spawn(without_proxy);
        in_parallel(&[(PACKET_VIP, Signal::SIGTERM), (PACKET_VIP6, Signal::SIGKILL)], outage)?;
        lb_lab::join(without_proxy)
    })
}

fn a_proxy_that_cannot_listen_takes_nothing_from_ebpf(lab: &Lab) -> Result<()> {
    let (server, vip) = (stand_ins(lab, 1)?.remove(0), SocketAddr::new(PACKET_VIP.ip(), 443));
    let no_low_ports = Restriction::Capabilities(&["bpf", "net_admin", "perfmon", "net_raw"]);
    let agent = agent_for(lab, &server, vip)?.restricted(no_low_ports).started()?;
    let mut held = agent.connect()?;
    block(&agent.host, vip, ONLY_NEW)?;
    provoke_self_test(&agent.host)?;
    has(&agent.wait_vip("proxy", "unserved")?, "NET_BIND_SERVICE")?;
    held.check()?;
    unblock(&agent.host)?;
    agent.connect()?.check()
}

fn vips_on_one_address_leave_and_return_together(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    let vips = [PACKET_VIP, SocketAddr::new(PACKET_VIP.ip(), 8443)];
    block(&node, vips[0], "")?;
    let agent = lab.agent(&node, &vips, &[server.host.address()])?.started()?;
    let both_serve_on = |dataplane: &str| {
        eventually(&format!("both to be on {dataplane}"), || {
            let status = agent.json("status")?;
            (0..2).try_for_each(|index| same(&status["vips"][index]["dataplane"], dataplane))?;
            same(&status["ready"], true)
        })?;
        vips.iter().map(|&vip| lab.connect(&node, vip)).collect::<Result<Vec<_>>>()
    };
    let mut held = both_serve_on("socket")?;
    unblock(&node)?;
    held.extend(both_serve_on("packet")?);
    check_all(&mut held)
}

fn self_tests(agent: &Agent, outcome: &str) -> usize {
    agent.log().lines().filter(|line| line.contains("DEBUG self-test") && line.contains(outcome)).count()
}

fn a_change_of_the_network_brings_a_self_test_that_no_apiserver_sees(lab: &Lab) -> Result<()> {
    const CHANGES: [&str; 3] = [
        "ip route add 192.0.2.8/29 dev eth0; ip route del 192.0.2.8/29",
        "ip rule add pref 999 to 192.0.2.99 prohibit; ip rule del pref 999",
        "ip link set eth0 promisc on; ip link set eth0 promisc off",
    ];
    let servers = stand_ins(lab, 1)?;
    let agents = nodes_of(lab, &addresses(&servers), &Dataplane::ALL, |agent| Ok(agent.flag("--log-level=debug")))?;
    let accepted = || servers[0].host.sh("nstat -asz TcpPassiveOpens | awk '/Tcp/ { print $2 }'");
    let before = accepted()?;
    each(&agents, |agent| {
        for change in CHANGES {
            // The regular self-tests alone would take more than the deadline to reach this number.
            let wanted = self_tests(agent, "Passed") + 7;
            eventually(&format!("self-tests after `{change}`"), || {
                agent.host.sh(change)?;
                std::thread::sleep(std::time::Duration::from_millis(500));
                require!(self_tests(agent, "Passed") >= wanted, "there are too few")
            })?;
        }
        Ok(())
    })?;
    same(accepted()?, before)
}
