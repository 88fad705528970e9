//! `lbctl doctor`.

use std::fs;

use anyhow::{Result, ensure};
use lb_lab::{
    Agent, Cluster, FLOATING_VIP, Incumbent, LOOPBACK_VIP, Lab, LoadStall, PACKET_VIP, Restriction, User, built,
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{calico::set_map, common::*};

crate::scenarios![
    it_tries_everything_and_leaves_no_trace,
    it_names_each_problem_and_its_remedy,
    before_kubeadm_init_it_judges_settings_as_manifest_does,
    it_warns_when_kubelet_is_outside_the_covered_cgroup,
    an_agent_that_starts_during_its_trial_waits_and_loses_nothing,
];

/// Checks the exit code, and that each expected check has that result and says that.
pub fn finds(agent: &Agent, code: i32, expected: &[(&str, &str, &str)]) -> Result<()> {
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
    crate::cni_hooks::connect_hook(lab, false)?;
    finds(
        &agent()?,
        0,
        &[("port of 127.0.0.1:6443", "warn", "held by nginx"), ("cgroup hooks", "ok", "shared with cilconnect4")],
    )
}

fn before_kubeadm_init_it_judges_settings_as_manifest_does(lab: &Lab) -> Result<()> {
    let (first, floating) = (lab.host("cp1", 11)?, format!("--floating-vip={FLOATING_VIP}"));
    let kubeconfig = |path: std::path::PathBuf| format!("--kubeconfig={}", path.display());
    let (missing, on_vip) =
        (kubeconfig(lab.dir.join("kubelet.conf")), kubeconfig(lab.kubeconfig(User::Kubelet, LOOPBACK_VIP)?));
    let with = |flags: &[&str]| {
        Ok::<_, anyhow::Error>(flags.iter().fold(lab.agent(&first, &[], &[])?, |agent, flag| agent.flag(flag)))
    };
    let seeds = "--backend=192.0.2.11,192.0.2.12";
    finds(&with(&[seeds, &floating, &missing])?, 0, &[("backends", "warn", "as before `kubeadm init`")])?;
    // A node that is no backend needs one that works.
    finds(&with(&["--backend=192.0.2.12", &missing])?, 1, &[("backends", "fail", "none of them is ready")])?;
    finds(&with(&[&missing])?, 1, &[("backends", "fail", "none is known: give --backend\"")])?;
    for (flags, cure) in [
        (&[floating.as_str(), &missing][..], "give the apiservers' own addresses with --backend"),
        (&[on_vip.as_str()], "is a VIP, which needs a backend to lead to"),
        (&["--intercept=auto", "--discovery=off", &on_vip], "nothing says which apiservers are behind the endpoint"),
        (&[seeds, "--intercept=auto"], "`auto` needs credentials"),
    ] {
        let agent = with(flags)?;
        finds(&agent, 1, &[("settings", "fail", cure)])?;
        for form in ["static-pod", "systemd"] {
            let mut manifest = first.command(built("apiserver-lb")?);
            let refused =
                manifest.args(["manifest", form, "--state-dir"]).arg(&agent.state_dir).args(flags).output()?;
            same((refused.status.code(), refused.stdout.len()), (Some(2), 0))?;
            has(&String::from_utf8(refused.stderr)?, cure)?;
        }
    }
    Ok(())
}

fn it_warns_when_kubelet_is_outside_the_covered_cgroup(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    // As in a container, the root of the agent's cgroup namespace is the cgroup that it was started in.
    let private_root = lab.dir.join("private");
    fs::create_dir(&private_root)?;
    let container = format!(
        r#"set -- unshare --cgroup sh -ec 'mount -t cgroup2 none {}; exec "$@"' sh "$@""#,
        private_root.display()
    );
    let mut agent =
        lab.agent(&node, &[LOOPBACK_VIP], &[server.host.address()])?.restricted(Restriction::After(container));
    agent.cgroup = private_root.clone();
    agent.start()?;
    has(&agent.lbctl("status")?, &format!("Cgroup     {} (not the host's root", private_root.display()))?;

    // Only its name and its cgroup matter.
    fs::copy("/bin/sleep", lab.dir.join("kubelet"))?;
    let kubelet = lab.spawn("kubelet", node.command(lab.dir.join("kubelet")).arg("600"))?;
    (agent.restriction, agent.cgroup) = (None, lab.cgroup.clone());
    finds(&agent, 0, &[("cgroup2", "ok", "/lab, which is not the host's root")])?;
    fs::create_dir(lab.cgroup.join("system"))?;
    fs::write(lab.cgroup.join("system/cgroup.procs"), kubelet.id().to_string())?;
    finds(&agent, 0, &[("cgroup2", "warn", &format!("kubelet (pid {}) is outside", kubelet.id()))])
}

fn an_agent_that_starts_during_its_trial_waits_and_loses_nothing(lab: &Lab) -> Result<()> {
    let ((server, node), stall) = (stand_in(lab)?, LoadStall::new(lab)?);
    let new_agent = || lab.agent(&node, &[PACKET_VIP], &[server.host.address()]);
    let (examiner, mut agent) = (new_agent()?.restricted(stall.restriction()), new_agent()?);
    std::thread::scope(|scope| {
        let doctor = scope.spawn(|| finds(&examiner, 0, &[("connect to 198.51.100.1:6443", "ok", "packet dataplane")]));
        // The loads before the trial's are let through.
        let mut load = stall.catch()?;
        while !agent.state_dir.exists() {
            drop(load);
            load = stall.catch()?;
        }
        let waited = agent.launch().and_then(|()| agent.process()?.wait_for_log("waiting for it to stop"));
        drop(load);
        stall.lifted(|| lb_lab::join(doctor)).and(waited)
    })?;
    agent.wait_ready()?;
    agent.connect()?.check()?;
    ensure!(!agent.log().contains("put in place again"), "the agent had to repair something");
    Ok(())
}
