//! The agent may die, and `lbctl cleanup` removes what it leaves.

use anyhow::{Result, ensure};
use lb_lab::{Cluster, LOOPBACK_VIP, LOOPBACK_VIP6, Lab, Load, PACKET_VIP, PACKET_VIP6, eventually};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::common::*;

crate::scenarios![
    forwarding_outlives_the_agent_and_twenty_restarts,
    cleanup_leaves_the_node_as_it_was,
    a_second_agent_waits_its_turn
];

const SOCKET_PROGRAMS: [&str; 5] = ["lb_connect4", "lb_connect6", "lb_peername4", "lb_peername6", "lb_sockops"];

fn forwarding_outlives_the_agent_and_twenty_restarts(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 2, &[])?;
    let (node, vips) = (lab.node("node")?, [LOOPBACK_VIP, PACKET_VIP]);
    let mut agent = lab.agent(&node, &vips, &cluster.addresses())?.flag("--dataplane=ebpf").started()?;
    agent.wait_all_ready(&cluster.addresses())?;
    let mut held = [lab.connect(&node, vips[0])?, lab.connect(&node, vips[1])?];
    agent.stop(Signal::SIGKILL)?;
    check_all(&mut held)?;
    vips.iter().try_for_each(|&vip| kubectl_works(lab, &node, vip))?;

    let status = agent.json("status")?;
    same(
        (&status["agent"], &status["ready"], &status["vips"][1]["state"]),
        (&json!(null), &json!(false), &json!("unattended")),
    )?;
    eventually("kubectl's connections to end", || {
        same(agent.backends()?.values().filter_map(|b| b["connections"].as_u64()).sum::<u64>(), 2)
    })?;
    for (view, expected) in [
        ("status", "not running"),
        ("backends", "192.0.2.12:6443  ready"),
        ("flows", "198.51.100.1:6443"),
        ("maps", "lb_replies"),
    ] {
        has(&String::from_utf8(agent.lbctl_command(view)?.output()?.stdout)?, expected)?;
    }
    same(rows(&agent.json("maps")?["maps"]).len(), 16)?;

    let loads = [Load::requests(lab, &node, vips[0], 40)?, Load::requests(lab, &node, vips[1], 40)?];
    for round in 0..20 {
        // Every fourth is killed while it starts.
        if round % 4 == 3 {
            agent.launch()?;
            std::thread::sleep(std::time::Duration::from_millis(20 * round));
        } else {
            agent.start()?;
        }
        agent.stop(if round % 2 == 0 { Signal::SIGTERM } else { Signal::SIGKILL })?;
    }
    agent.start()?;
    loads.into_iter().try_for_each(|load| load.finish().ensure_flawless())?;
    check_all(&mut held)?;
    same(cgroup_programs(lab)?, SOCKET_PROGRAMS)?;
    same(tc_programs(&node, "eth0")?, [1, 1])
}

fn cleanup_leaves_the_node_as_it_was(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    let before = settled_snapshot(&node)?;
    let (vips, seeds) =
        ([LOOPBACK_VIP, LOOPBACK_VIP6, PACKET_VIP, PACKET_VIP6], [server.host.address(), server.host.address6()]);
    for flag in ["--ingress-hook=tc", "--ingress-hook=xdp-generic", "--dataplane=proxy"] {
        let mut agent = lab.agent(&node, &vips, &seeds)?.flag(flag).started()?;
        ensure!(node.snapshot()? != before, "the snapshot does not show the agent");
        agent.lbctl(&format!("drain {}", seeds[0]))?;
        has(&error_of(agent.lbctl("cleanup"))?, "an agent is running")?;
        vips.iter().try_for_each(|&vip| lab.connect(&node, vip)?.check())?;
        agent.stop(Signal::SIGKILL)?;
        let _api_down = lab.silence(&server.host)?;
        has(&agent.lbctl("cleanup")?, "removed")?;
        same(agent.json("cleanup")?, json!({"removed": []}))?;
        same(node.snapshot()?, before.as_str())?;
        same((cgroup_programs(lab)?.len(), tc_programs(&node, "eth0")?), (0, [0, 0]))?;
        ensure!(!agent.pin_dir.exists() && !agent.state_dir.exists(), "a directory is left");
    }
    Ok(())
}

fn a_second_agent_waits_its_turn(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    let mut first = lab.agent(&node, &[LOOPBACK_VIP], &[server.host.address()])?.started()?;
    let mut second = lab.agent(&node, &[PACKET_VIP], &[server.host.address()])?;
    second.launch()?;
    second.process()?.wait_for_log("waiting for it to stop")?;
    first.wait_vip("socket", "serving")?;
    same(tc_programs(&node, "eth0")?, [0, 0])?;
    first.stop(Signal::SIGTERM)?;
    second.wait_vip("packet", "serving")?;
    same(cgroup_programs(lab)?.len(), 0)
}
