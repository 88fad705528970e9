//! A new agent meets what an earlier one left, and something is in the way.

use std::{
    fs,
    io::{self, Write},
    net::TcpStream,
};

use anyhow::{Context, Result, ensure};
use lb_lab::{
    Agent, Cluster, Connection, Dataplane, LOOPBACK_VIP, Lab, LoadStall, PACKET_VIP, Restriction, StandIn, User,
    eventually, in_parallel,
};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::common::*;

crate::scenarios![
    with_a_full_disk_the_pinned_plan_still_names_the_backends,
    whoever_takes_a_packet_vip_away_resets_its_connections,
    pins_under_a_second_bpffs_are_reported_and_adopted_once_it_is_gone,
    a_shortage_at_a_restart_leaves_the_pinned_dataplanes_working,
    an_array_map_is_migrated_whole,
    a_demoted_node_that_starts_before_its_network_stays_demoted,
];

const FOUR_CAPABILITIES: Restriction = Restriction::Capabilities(&["bpf", "net_admin", "perfmon", "net_raw"]);

/// An agent on both eBPF dataplanes, with a connection through each to the first backend.
fn on_both<'a>(lab: &'a Lab, servers: &[StandIn]) -> Result<(Agent<'a>, Vec<Connection>)> {
    let (node, vips, seeds) = (lab.node("node")?, [LOOPBACK_VIP, PACKET_VIP], addresses(servers));
    let agent = lab.agent(&node, &vips, &seeds)?.started()?;
    let held = agent.steered(seeds[0], || vips.iter().map(|&vip| lab.connect(&node, vip)).collect())?;
    Ok((agent, held))
}

fn dataplanes(agent: &Agent) -> Result<Vec<String>> {
    Ok(rows(&agent.json("status")?["vips"]).iter().filter_map(|vip| Some(vip["dataplane"].as_str()?.into())).collect())
}

fn one_program_on_each_hook(agent: &Agent) -> Result<()> {
    same((cgroup_programs(agent.lab)?.len(), tc_programs(&agent.host, "eth0")?), (5, [1, 1]))
}

fn with_a_full_disk_the_pinned_plan_still_names_the_backends(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::start(lab, 2, &[BY_HAND])?;
    let all = cluster.addresses();
    cluster.list(&all)?;
    let mut agents = in_parallel(&Dataplane::EBPF, |&dataplane| {
        let agent = lab.agent_on(dataplane, &all[..1])?.user(User::Admin)?;
        let dir = agent.state_dir.display();
        lab.switch
            .sh(&format!("mkdir {dir}; mount -t tmpfs -o size=4k none {dir}; head -c 4096 /dev/zero > {dir}/filler"))?;
        let agent = agent.started()?;
        agent.wait_all_ready(&all)?;
        agent.process()?.wait_for_log("No space left on device").map(|()| agent)
    })?;
    cluster.servers[0].stop(Signal::SIGKILL)?;
    for agent in &mut agents {
        agent.stop(Signal::SIGKILL)?;
        agent.start()?;
        same(used(agent)?, [12])?;
        // The cache is written as soon as there is room.
        fs::remove_file(agent.state_dir.join("filler"))?;
    }
    each(&agents, |agent| {
        eventually("the cache", || has(&fs::read_to_string(agent.state_dir.join("cache.json"))?, &all[1].to_string()))
    })
    .map(drop)
}

fn whoever_takes_a_packet_vip_away_resets_its_connections(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 1)?;
    let other_vip = "198.51.100.2:6443".parse()?;
    for way in ["proxy", "denied", "another packet VIP", "a loopback VIP", "cleanup"] {
        let node = lab.node(&way.replace(' ', "-"))?;
        let pod = lab.pod(&node, &[])?;
        let mut agent = lab.agent(&node, &[PACKET_VIP], &addresses(&servers))?.started()?;
        let mut idle = vec![agent.connect()?];
        // Without bpf(2) nothing can find a pod's connections.
        if way != "denied" {
            idle.push(lab.connect(&pod, PACKET_VIP)?);
        }
        let mut stream = node.enter(|| Ok(TcpStream::connect(PACKET_VIP)?))?;
        stream.set_read_timeout(Some(lb_lab::DEADLINE))?;
        stream.write_all(&[StandIn::FLOOD])?;
        let reader = std::thread::spawn(move || io::copy(&mut stream, &mut io::sink()).map_err(|error| error.kind()));
        agent.stop(Signal::SIGTERM)?;
        match way {
            "proxy" => agent.flags.push("--dataplane=proxy".into()),
            "denied" => agent.restriction = Some(Restriction::DenyBpf(libc::EPERM)),
            "another packet VIP" => agent.vips = vec![other_vip],
            _ => agent.vips = vec![LOOPBACK_VIP],
        }
        if way == "cleanup" { agent.lbctl("cleanup").map(drop) } else { agent.start() }?;
        idle.iter_mut().try_for_each(was_reset).context(way)?;
        same(reader.join().ok(), Some(Err(io::ErrorKind::ConnectionReset))).context(way)?;
    }
    Ok(())
}

fn pins_under_a_second_bpffs_are_reported_and_adopted_once_it_is_gone(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 2)?;
    let (mut agent, mut held) = on_both(lab, &servers)?;
    let hide_pins = || lab.switch.sh(&format!("mount -t bpf bpf {}/bpf", lab.dir.display()));

    // A running agent pins its programs afresh, which takes no further capability.
    agent.stop(Signal::SIGTERM)?;
    agent.restriction = Some(FOUR_CAPABILITIES);
    agent.start()?;
    hide_pins()?;
    eventually("new pins", || same(agent.log().matches("were deleted or mounted over").count(), 2))?;
    agent.stop(Signal::SIGKILL)?;
    agent.start()?;
    same(dataplanes(&agent)?, ["socket", "packet"])?;

    // One that starts over hidden pins cannot reach their programs, and leaves them alone.
    agent.stop(Signal::SIGKILL)?;
    hide_pins()?;
    agent.start()?;
    same(dataplanes(&agent)?, ["proxy", "proxy"])?;
    same(agent.lbctl("status")?.matches("a second bpffs").count(), 2)?;
    agent.vips.iter().try_for_each(|&vip| lab.connect(&agent.host, vip)?.check())?;
    one_program_on_each_hook(&agent)?;
    // It cannot see their connections either, so it must not say that a drained backend has none.
    let backend = servers[0].host.address();
    has(&error_of(agent.lbctl(&format!("drain {backend} --force --wait")))?, "cannot count every connection")?;
    agent.lbctl(&format!("undrain {backend}"))?;
    same(agent.metric("counts_incomplete")?, 1.0)?;
    // A loopback VIP's connection is an ordinary one, whereas the other's needs the program that is now bypassed.
    held.truncate(1);
    check_all(&mut held)?;
    agent.stop(Signal::SIGTERM)?;
    has(&error_of(agent.lbctl("cleanup"))?, "unmount that, or reboot")?;

    lab.switch.sh(&format!("umount {}/bpf", lab.dir.display()))?;
    agent.start()?;
    eventually("eBPF", || same(dataplanes(&agent)?, ["socket", "packet"]))?;
    one_program_on_each_hook(&agent)?;
    lab.connect(&agent.host, PACKET_VIP)?.check()?;
    check_all(&mut held)?;
    let _fault = lab.silence(&servers[0].host)?;
    held.iter_mut().try_for_each(was_reset)
}

fn a_shortage_at_a_restart_leaves_the_pinned_dataplanes_working(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 1)?;
    let (mut agent, mut held) = on_both(lab, &servers)?;
    let map_ids = |agent: &Agent| {
        anyhow::Ok(rows(&agent.json("maps")?["maps"]).iter().map(|map| map["id"].clone()).collect::<Vec<_>>())
    };
    let before = map_ids(&agent)?;

    // For as long as it lasts, the loopback VIP is on the proxy and the other stays with the earlier programs.
    for restriction in [Restriction::DenyBpf(libc::ENOMEM), Restriction::DenyBtf(libc::EMFILE)] {
        agent.stop(Signal::SIGTERM)?;
        agent.restriction = Some(restriction);
        agent.launch()?;
        eventually("it to say so, and not to be ready", || {
            let status = error_of(agent.lbctl("status"))?;
            same(status.matches("the earlier agent's programs go on forwarding").count(), 2)
        })?;
        agent.vips.iter().try_for_each(|&vip| lab.connect(&agent.host, vip)?.check())?;
        one_program_on_each_hook(&agent)?;
        check_all(&mut held)?;
    }

    // When it ends, loading is tried again.
    agent.stop(Signal::SIGTERM)?;
    let stall = LoadStall::new(lab)?;
    agent.restriction = Some(stall.restriction());
    agent.launch()?;
    let load = stall.catch()?;
    let shortage = agent.process()?.deny_new_descriptors()?;
    drop(load);
    agent.process()?.wait_for_log("EMFILE")?;
    drop(shortage);
    stall
        .lifted(|| eventually("eBPF", || same(dataplanes(&agent)?, ["socket", "packet"]).and(agent.lbctl("status"))))?;
    same(map_ids(&agent)?, before)?;
    one_program_on_each_hook(&agent)?;
    check_all(&mut held)
}

fn an_array_map_is_migrated_whole(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 1)?;
    let mut agent = lab.agent_on(Dataplane::Socket, &addresses(&servers))?.started()?;
    agent.stop(Signal::SIGTERM)?;
    // An older layout, in which each counter has only its count.
    agent.host.sh(&format!(
        "cd {}/socket; rm lb_counters_v1; bpftool map create $PWD/lb_counters_v0 type array key 4 value 8 entries 16 name old
         for n in 0 1 2 3 4 5 6; do bpftool map update pinned $PWD/lb_counters_v0 key $n 0 0 0 value 1$n 0 0 0 0 0 0 0; done",
        agent.pin_dir.display()
    ))?;
    agent.start()?;
    let counts: Vec<_> = rows(&agent.json("maps")?["counters"]).iter().map(|row| row["count"].clone()).collect();
    same(json!(counts), json!([10, 11, 12, 13, 14, 15, 16]))?;
    ensure!(!agent.pin_dir.join("socket/lb_counters_v0").exists(), "the former map is still pinned");
    Ok(())
}

fn a_demoted_node_that_starts_before_its_network_stays_demoted(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    let seeds = [server.host.address(), node.address()];
    let mut agent = lab.agent(&node, &[LOOPBACK_VIP], &seeds)?.flag("--dataplane=proxy").started()?;
    agent.wait_vip("proxy", "yielded")?;
    agent.lbctl(&format!("drain {}", seeds[1]))?;
    agent.wait_vip("proxy", "serving")?;
    agent.stop(Signal::SIGTERM)?;

    node.sh("ip -4 addr flush dev eth0")?;
    agent.launch()?;
    seeds.iter().try_for_each(|&seed| agent.wait_state(seed, "dead"))?;
    node.sh(&format!("ip addr add {}/24 dev eth0", node.v4))?;
    agent.wait_state(seeds[1], "refusing")?;
    agent.wait_vip("proxy", "serving")?;
    same(used(&agent)?, [11])?;
    has(&fs::read_to_string(agent.state_dir.join("cache.json"))?, "\"removed\"")
}
