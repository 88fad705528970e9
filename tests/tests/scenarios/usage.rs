//! The two programs as a user meets them, and the lab's own promises.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use lb_lab::{Cluster, LOOPBACK_VIP, Lab, Restriction, eventually, require};
use nix::sys::signal::Signal;

use crate::common::*;

crate::scenarios![
    bad_usage_exits_2_and_says_what_was_expected,
    an_unwritable_state_directory_only_warns,
    labs_run_side_by_side_and_clean_up_however_they_end,
];

fn bad_usage_exits_2_and_says_what_was_expected(lab: &Lab) -> Result<()> {
    let node = lab.node("node")?;
    let file = lab.dir.join("config.yaml");
    fs::write(&file, "dead-aftr: 1s\n")?;
    let config = format!("--config={}", file.display());
    for (flag, expected) in [
        ("--vip=127.0.0.1", "invalid value '127.0.0.1' for '--vip <ADDR:PORT>': expected ADDR:PORT"),
        ("--backend=192.0.2.256", "invalid value '192.0.2.256' for '--backend <HOST[:PORT]>': expected HOST[:PORT]"),
        ("--backend=127.0.0.1", "invalid value '127.0.0.1:6443' for '--backend': expected an apiserver"),
        ("--dead-after=1", "invalid value '1' for '--dead-after <DURATION>': expected a duration with its unit"),
        ("--dataplane=xdp", "[possible values: auto, ebpf, proxy]"),
        ("--discovery=off", "no backend to start from: expected --backend"),
        ("--floating-vip=192.0.2.8:1,192.0.2.9:1", "expected one address of each family"),
        ("--announce=bgp", "--announce bgp needs --floating-vip"),
        ("--bgp-peer=192.0.2.1,asn=64500", "--bgp-peer need --announce bgp"),
        ("--bgp-peer=192.0.2.1,password=x", "invalid value for '--bgp-peer': expected password-file=FILE"),
        (&config, "config.yaml: unknown key 'dead-aftr': expected one of"),
    ] {
        let mut agent = lab.agent(&node, &[], &[])?.flag(flag);
        agent.launch()?;
        same(agent.process.as_mut().context("not started")?.wait()?.code(), Some(2))?;
        has(&agent.log(), expected)?;
    }
    let agent = lab.agent(&node, &[], &[])?;
    for (arguments, code, expected) in [
        ("drain a/b", 2, "expected HOST[:PORT]"),
        ("status -o xml", 2, "table, json"),
        ("status", 1, "no agent answers"),
    ] {
        let output = agent.lbctl_command(arguments)?.output()?;
        same(output.status.code(), Some(code))?;
        has(&String::from_utf8(output.stderr)?, expected)?;
    }
    Ok(())
}

fn an_unwritable_state_directory_only_warns(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 1, &[])?;
    let agent = lab.agent(&lab.node("node")?, &[], &cluster.addresses())?.user(lb_lab::User::Admin)?;
    fs::create_dir(&agent.state_dir)?;
    let read_only = format!("mount -t tmpfs -o ro none {}", agent.state_dir.display());
    let agent = agent.restricted(Restriction::After(read_only)).started()?;
    agent.process()?.wait_for_log("cache.json: Read-only file system")?;
    kubectl_works(lab, &agent.host, LOOPBACK_VIP)?;
    let doctor = agent.doctor("table")?;
    has(&String::from_utf8(doctor.stdout)?, "the agent has no control socket: make")?;
    same(doctor.status.code(), Some(0))?;
    same(agent.backends()?.len(), 1)
}

/// Not a scenario: a lab that stays up until it is ended from outside.
pub fn hold(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    let agent = lab.agent(&node, &[], &[server.host.address()])?.started()?;
    agent.connect()?.check()?;
    println!("{} {} {} up", lab.dir.display(), lab.cgroup.display(), agent.process()?.id());
    std::thread::sleep(lb_lab::DEADLINE);
    Ok(())
}

fn labs_run_side_by_side_and_clean_up_however_they_end(lab: &Lab) -> Result<()> {
    let start = |signal: &Signal| {
        // A shell's background job would inherit an ignored SIGINT.
        let mut command = Command::new("env");
        let process = lab.spawn(
            signal.as_str(),
            command.arg("--default-signal").arg(std::env::current_exe()?).env(crate::CHILD, crate::HOLD),
        )?;
        process.wait_for_log(" up\n").map(|()| (process, *signal))
    };
    for (mut process, signal) in lb_lab::in_parallel(&[Signal::SIGINT, Signal::SIGKILL], start)? {
        let log = process.log();
        let words: Vec<_> = log.split(' ').collect();
        let (paths, agent) = ([words[0], words[1]].map(Path::new), format!("/proc/{}/exe", words[2]));
        ensure!(paths.iter().all(|path| path.exists()) && fs::read_link(&agent).is_ok(), "the lab is not up: {log}");
        process.signal(signal)?;
        process.wait()?;
        eventually("the lab to be gone", || {
            require!(!paths.iter().any(|path| path.exists()) && fs::read_link(&agent).is_err(), "{log}")
        })?;
    }
    Ok(())
}
