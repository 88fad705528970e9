//! A VIP's path breaks while the agent runs, and is later mended.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use lb_lab::{Agent, Dataplane, Host, Lab, PACKET_VIP, PACKET_VIP6, StandIn, eventually, in_parallel, require};
use nix::sys::signal::Signal;

use crate::common::*;

crate::scenarios![
    a_vip_moves_to_the_proxy_and_back_without_cutting_a_working_connection,
    connections_that_are_stuck_on_a_broken_path_are_reset,
    more_connections_than_can_have_a_rule_each_survive_the_move,
    two_vips_on_one_address_each_have_their_own_fate,
    each_change_of_the_network_is_followed_by_a_self_test_that_no_apiserver_sees,
    an_adopted_dataplane_must_fail_two_self_tests_and_a_new_one_only_one,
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

fn a_vip_moves_to_the_proxy_and_back_without_cutting_a_working_connection(lab: &Lab) -> Result<()> {
    let server = stand_ins(lab, 1)?.remove(0);
    let round_trip = |&vip: &SocketAddr| {
        let agent = agent_for(lab, &server, vip)?.started()?;
        let (node, pod) = (&agent.host, lab.pod(&agent.host, &[])?);
        let before = settled_snapshot(node)?;
        let (mut on_host, mut on_pod) = (vec![agent.connect()?], vec![lab.connect(&pod, vip)?]);

        block(node, vip, ONLY_NEW)?;
        provoke_self_test(node)?;
        has(&agent.wait_vip("proxy", "serving")?, "look for a firewall rule")?;
        on_host.push(agent.connect()?);
        check_all(on_host.iter_mut().chain(&mut on_pod))?;
        eventually("only the new one to be on the proxy", || same(carriers(&agent)?, ["packet", "packet", "proxy"]))?;

        // The pods follow once none of them has a connection to lose.
        on_pod.clear();
        eventually("the pods to be sent to the proxy", || {
            require!(
                node.sh("ip rule show pref 7; ip -6 rule show pref 7")?.lines().all(|r| !r.contains("iif")),
                "not yet"
            )
        })?;
        on_pod.push(lab.connect(&pod, vip)?);
        eventually("the pod to be on the proxy", || same(carriers(&agent)?, ["packet", "proxy", "proxy"]))?;

        unblock(node)?;
        same(agent.wait_vip("packet", "serving")?, "")?;
        on_host.push(agent.connect()?);
        on_pod.push(lab.connect(&pod, vip)?);
        check_all(on_host.iter_mut().chain(&mut on_pod))?;
        eventually("the new ones to be on eBPF", || {
            same(carriers(&agent)?, ["packet", "packet", "packet", "proxy", "proxy"])
        })?;

        drop((on_host, on_pod));
        eventually("the rules to go with the proxy's connections", || same(node.snapshot()?, before.as_str()))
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

fn more_connections_than_can_have_a_rule_each_survive_the_move(lab: &Lab) -> Result<()> {
    let server = stand_ins(lab, 1)?.remove(0);
    let agent = agent_for(lab, &server, PACKET_VIP)?.started()?;
    let mut held = lab.connect_many(&agent.host, PACKET_VIP, 300)?;
    block(&agent.host, PACKET_VIP, ONLY_NEW)?;
    provoke_self_test(&agent.host)?;
    agent.wait_vip("proxy", "serving")?;
    held.push(agent.connect()?);
    check_all(&mut held)?;
    let rules = || anyhow::Ok(agent.host.sh("ip rule show pref 6")?.lines().count());
    ensure!(rules()? < 10, "each connection has a rule");
    held.truncate(20);
    eventually("a rule for each of the rest", || require!(rules()? > 20, "they share one"))?;
    check_all(&mut held)
}

fn two_vips_on_one_address_each_have_their_own_fate(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    let vips = [PACKET_VIP, SocketAddr::new(PACKET_VIP.ip(), 8443)];
    block(&node, vips[0], "")?;
    let agent = lab.agent(&node, &vips, &[server.host.address()])?.started()?;
    agent.wait_vip("socket", "serving")?;
    same(&agent.json("status")?["vips"][1]["dataplane"], "packet")?;
    let mut held = [lab.connect(&node, vips[0])?, lab.connect(&node, vips[1])?];
    eventually("one on each", || same(carriers(&agent)?, ["packet", "socket"]))?;
    unblock(&node)?;
    agent.wait_vip("packet", "serving")?;
    check_all(&mut held)
}

fn self_tests(agent: &Agent, outcome: &str) -> usize {
    agent.log().lines().filter(|line| line.contains("DEBUG self-test") && line.contains(outcome)).count()
}

fn each_change_of_the_network_is_followed_by_a_self_test_that_no_apiserver_sees(lab: &Lab) -> Result<()> {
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

fn an_adopted_dataplane_must_fail_two_self_tests_and_a_new_one_only_one(lab: &Lab) -> Result<()> {
    let server = stand_ins(lab, 1)?.remove(0);
    for (adopted, expected) in [(false, 1), (true, 2)] {
        let (mut agent, mut held) = (agent_for(lab, &server, PACKET_VIP)?.flag("--log-level=debug"), Vec::new());
        if adopted {
            agent.start()?;
            held.push(agent.connect()?);
            agent.stop(Signal::SIGKILL)?;
        }
        block(&agent.host, PACKET_VIP, ONLY_NEW)?;
        agent.start()?;
        let log = agent.log();
        let (before_leaving, _) = log.split_once("leaving eBPF").context("it never left eBPF")?;
        ensure!(before_leaving.matches("outcome=Broken").count() == expected, "{before_leaving}");
        check_all(&mut held)?;
    }
    Ok(())
}
