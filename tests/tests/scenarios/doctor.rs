//! `lbctl doctor`.

use anyhow::{Result, ensure};
use lb_lab::{Agent, Cluster, Incumbent, LOOPBACK_VIP, Lab, PACKET_VIP, Restriction, User};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{calico::set_map, common::*};

crate::scenarios![it_tries_everything_and_leaves_no_trace, it_names_each_problem_and_its_remedy];

/// Checks the exit code, and that each expected check has that result and says that.
fn finds(agent: &Agent, code: i32, expected: &[(&str, &str, &str)]) -> Result<()> {
    let output = agent.doctor("json")?;
    let report: Value = serde_json::from_slice(&output.stdout)?;
    ensure!(output.status.code() == Some(code) && report["ok"] == (code == 0), "{}: {report:#}", output.status);
    for (check, result, detail) in expected {
        let matches = |row: &Value| {
            row["check"] == *check && row["result"] == *result && row["detail"].to_string().contains(detail)
        };
        ensure!(rows(&report["checks"]).iter().any(matches), "no {result} for {check} with {detail:?}: {report:#}");
    }
    Ok(())
}

fn it_tries_everything_and_leaves_no_trace(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::start(lab, 1, &[])?;
    cluster.grant_discovery()?;
    let node = lab.node("node")?;
    let before = settled_snapshot(&node)?;
    let mut agent = lab.agent(&node, &[LOOPBACK_VIP, PACKET_VIP], &cluster.addresses())?.user(User::Agent)?;
    let expected = [
        ("eBPF socket", "ok", "cgroup links work"),
        ("eBPF packet", "ok", "load"),
        ("eBPF XDP", "ok", "loads"),
        ("cgroup hooks", "ok", "no other program"),
        ("bpffs", "ok", ""),
        ("API rights", "ok", "may watch EndpointSlices"),
        ("backend 192.0.2.11:6443", "ok", "names each VIP"),
        ("connect to 127.0.0.1:6443", "ok", "socket dataplane"),
        ("connect to 198.51.100.1:6443", "ok", "packet dataplane"),
    ];
    finds(&agent, 0, &expected)?;
    same(
        (node.snapshot()?, cgroup_programs(lab)?.len(), agent.pin_dir.exists(), agent.state_dir.exists()),
        (before, 0, false, false),
    )?;
    let screen = String::from_utf8(agent.doctor("table")?.stdout)?;
    ensure!(screen.lines().count() <= 24 && screen.ends_with("This node will work.\n"), "{screen}");

    agent.start()?;
    finds(&agent, 0, &expected)?;
    cluster.servers[0].stop(Signal::SIGKILL)?;
    let expected = [
        ("eBPF socket", "ok", ""),
        ("API", "skip", "unchecked"),
        ("backend 192.0.2.11:6443", "warn", "its port is closed"),
    ];
    finds(&agent, 1, &expected)
}

fn it_names_each_problem_and_its_remedy(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::prepare(lab, 2, &[BY_HAND])?;
    cluster.use_stock_certificate(1)?;
    cluster.launch(1)?;
    cluster.restart(0)?;
    cluster.wait_ready(1)?;
    let (node, all) = (lab.node("node")?, cluster.addresses());
    let agent = || lab.agent(&node, &[LOOPBACK_VIP], &all[..1]);

    let fallback = ("connect to 127.0.0.1:6443", "warn", "the proxy dataplane worked");
    finds(&agent()?.restricted(Restriction::DenyBpf(libc::EPERM)), 0, &[("eBPF socket", "warn", "seccomp"), fallback])?;
    let powerless = agent()?.restricted(Restriction::Capabilities(&[])).flag("--dataplane=ebpf");
    finds(
        &powerless,
        1,
        &[("capabilities", "warn", "BPF, NET_ADMIN"), ("eBPF socket", "fail", "grant the capabilities")],
    )?;
    let mut misplaced = agent()?;
    (misplaced.pin_dir, misplaced.cgroup) = (lab.dir.join("plain"), lab.dir.clone());
    finds(&misplaced, 0, &[("bpffs", "warn", "mount -t bpf"), ("cgroup2", "warn", "--cgroup"), fallback])?;

    let stock = lab.agent(&node, &[LOOPBACK_VIP], &all[1..])?;
    finds(
        &stock,
        1,
        &[("backend 192.0.2.12:6443", "fail", "does not name 127.0.0.1: add that to apiServer.certSANs")],
    )?;
    set_map(&cluster, &json!({}))?;
    finds(
        &agent()?.user(User::Admin)?.flag("--calico-configmap=never"),
        1,
        &[("Calico ConfigMap", "fail", "lbctl calico publish")],
    )?;
    finds(
        &agent()?.user(User::Agent)?.flag("--backend=192.0.2.99"),
        0,
        &[("API rights", "warn", "grant list and watch"), ("backend 192.0.2.99:6443", "warn", "no answer")],
    )?;

    let _nginx = Incumbent::Nginx.start(lab, &node, &all)?;
    crate::neighbours::connect_hook(lab, false)?;
    finds(
        &agent()?,
        0,
        &[("port of 127.0.0.1:6443", "warn", "held by nginx"), ("cgroup hooks", "ok", "shared with cilconnect4")],
    )
}
