//! Other programs on the node. Cilium and Calico are played by stand-ins that attach and delete as they do.

use anyhow::{Context, Result, ensure};
use aya::programs::CgroupSockAddr;
use lb_lab::{Incumbent, LOOPBACK_VIP, Lab, Load, PACKET_VIP, eventually};
use nix::sys::signal::Signal;

use crate::common::*;

crate::scenarios![
    cilium_without_its_socket_balancer_gets_the_hooks_to_itself,
    cilium_without_ipv6_finds_the_hooks_that_it_does_not_use_empty,
    an_exclusive_neighbour_sends_us_to_the_proxy,
    what_is_deleted_under_us_is_repaired,
    nginx_hands_over_and_takes_back_without_a_failed_connect,
];

/// A connect hook that does nothing, attached the old way, as Cilium's is. It ends with the lab's cgroup.
pub fn connect_hook(lab: &Lab, exclusive: bool) -> Result<()> {
    // Our own object serves, under another name and with an empty plan.
    let mut object = include_bytes!("../../../lb-userspace/ebpf/socket.o").to_vec();
    for at in 0..object.len() - 11 {
        if object[at..].starts_with(b"lb_connect4") {
            object[at..at + 3].copy_from_slice(b"cil");
        }
    }
    lb_lab::packet::allow_locked_memory()?;
    let mut ebpf = aya::Ebpf::load(&object)?;
    let program: &mut CgroupSockAddr = ebpf.program_mut("cilconnect4").context("no program")?.try_into()?;
    program.load()?;
    let (id, cgroup) = (program.info()?.id(), lab.cgroup.display());
    lab.switch
        .sh(&format!("bpftool cgroup attach {cgroup} connect4 id {id} {}", if exclusive { "" } else { "multi" }))
        .map(drop)
}

fn cilium_without_its_socket_balancer_gets_the_hooks_to_itself(lab: &Lab) -> Result<()> {
    let (servers, node) = (stand_ins(lab, 2)?, lab.node("node")?);
    let mut agent = lab.agent(&node, &[], &addresses(&servers))?.started()?;
    let mut held = agent.steered(servers[0].host.address(), || agent.connect())?;
    let load = Load::requests(lab, &node, LOOPBACK_VIP, 50)?;
    node.sh("ip link add cilium_host type veth peer name cilium_net")?;
    has(&agent.wait_vip("proxy", "serving")?, "Cilium")?;
    same(cgroup_programs(lab)?.len(), 0)?;
    held.check()?;
    load.finish().ensure_flawless()?;
    // A connection from before the move still fails over.
    let _fault = lab.silence(&servers[0].host)?;
    was_reset(&mut held)?;

    agent.stop(Signal::SIGTERM)?;
    let mut agent = agent.flag("--dataplane=ebpf").started()?;
    agent.wait_vip("socket", "serving")?;
    agent.stop(Signal::SIGTERM)?;
    agent.flags.pop();
    agent.start()?;
    agent.wait_vip("proxy", "serving")?;

    // With its socket balancer on, it shares the hooks.
    let load = Load::connects(&node, LOOPBACK_VIP, 200)?;
    connect_hook(lab, false)?;
    agent.wait_vip("socket", "serving")?;
    same(load.finish().refused, 0)?;
    agent.stop(Signal::SIGTERM)?;
    agent.lbctl("cleanup")?;
    same(cgroup_programs(lab)?, ["cilconnect4"])
}

fn cilium_without_ipv6_finds_the_hooks_that_it_does_not_use_empty(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    let agent = lab.agent(&node, &[], &[server.host.address()])?.started()?;
    let mut held = agent.connect()?;
    connect_hook(lab, false)?;
    node.sh("ip link add cilium_host type veth peer name cilium_net")?;
    eventually("the other hooks to be empty", || {
        same(cgroup_programs(lab)?, ["cilconnect4", "lb_connect4", "lb_sockops"])
    })?;
    eventually("the IPv6 VIP to move", || {
        let vips = agent.json("status")?["vips"].take();
        same(
            [0, 1].map(|index| format!("{} {}", vips[index]["dataplane"], vips[index]["state"]).replace('"', "")),
            ["socket serving", "proxy serving"],
        )
    })?;
    held.check()?;
    lab.connect(&node, lb_lab::LOOPBACK_VIP6)?.check()?;

    node.sh("ip link del cilium_host")?;
    eventually("every hook to be ours again", || same(cgroup_programs(lab)?.len(), 6))
}

fn an_exclusive_neighbour_sends_us_to_the_proxy(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    connect_hook(lab, true)?;
    let agent = lab.agent(&node, &[], &[server.host.address()])?.started()?;
    has(&agent.wait_vip("proxy", "serving")?, "holds the hook exclusively")?;
    agent.connect()?.check()?;
    same(cgroup_programs(lab)?, ["cilconnect4"])
}

fn what_is_deleted_under_us_is_repaired(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    let theirs = "tc qdisc replace dev eth0 clsact; tc filter add dev eth0 egress prio 7 bpf bytecode '1,6 0 0 0'";
    let mut agent = lab.agent(&node, &[PACKET_VIP], &[server.host.address()])?.started()?;
    let mut held = agent.connect()?;
    let unhook = format!(
        "tc qdisc del dev eth0 clsact || true; for link in {}/packet/link_*; do [ ! -e $link ] || bpftool link detach pinned $link; done",
        agent.pin_dir.display()
    );
    for damage in ["ip route del 198.51.100.1", "ip neigh del 198.51.100.1 dev eth0", &unhook, "ip link del eth0"] {
        node.sh(damage)?;
        if damage.contains("link del") {
            lab.plug(&node)?;
        }
        eventually(&format!("a repair after `{damage}`"), || {
            same(tc_programs(&node, "eth0")?, [1, 1])?;
            same(node.sh("ip route show proto 164; ip neigh show nud permanent")?.lines().count(), 2)
        })?;
        agent.connect()?.check()?;
        held.check()?;
    }
    node.sh(theirs)?;
    agent.stop(Signal::SIGTERM)?;
    agent.lbctl("cleanup")?;
    has(&node.sh("tc filter show dev eth0 egress")?, "pref 7")
}

fn nginx_hands_over_and_takes_back_without_a_failed_connect(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    let seeds = [server.host.address()];
    let mut nginx = Incumbent::Nginx.start(lab, &node, &seeds)?;
    let load = Load::connects(&node, LOOPBACK_VIP, 200)?;

    let mut wrong = lab.agent(&node, &[LOOPBACK_VIP], &["192.0.2.99:6443".parse()?])?;
    wrong.launch()?;
    wrong.wait_state("192.0.2.99:6443".parse()?, "dead")?;
    ensure!(
        wrong.http("/readyz")?.0 == 503 && wrong.connect().is_ok(),
        "it is ready on the strength of nginx's answers"
    );
    wrong.stop(Signal::SIGTERM)?;

    let mut agent = lab.agent(&node, &[LOOPBACK_VIP], &seeds)?.started()?;
    agent.wait_vip("socket", "shadowed")?;
    nginx.signal(Signal::SIGQUIT)?;
    nginx.wait()?;
    agent.wait_vip("socket", "serving")?;
    let mut held = agent.connect()?;
    load.wait_for(100)?;

    let _nginx = Incumbent::Nginx.start(lab, &node, &seeds)?;
    agent.stop(Signal::SIGTERM)?;
    agent.lbctl("cleanup")?;
    load.wait_for(100)?;
    held.check()?;
    // nginx resets what waits in its queue when it stops.
    let tally = load.finish();
    lb_lab::require!(tally.refused == 0 && tally.failed.iter().all(|error| error.contains("reset")), "{tally:?}")
}
