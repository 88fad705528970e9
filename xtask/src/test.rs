//! `cargo xtask test`: builds what the chosen scenarios need, and nothing else, and runs them.

use std::{fs, path::Path, thread};

use anyhow::{Result, ensure};
use lb_lab::{join, output};

use crate::{
    e2e, next, package, previous,
    setup::{self, Need},
    shell::{Profile, Target, as_root, cargo, command, root, run},
};

/// The scenarios whose names start with one of these need something built beside the two programs.
const NEED_PACKAGES: [&str; 5] = ["kubelet::", "kubespray::", "maintenance::", "playbooks::", "systemd::"];
const NEED_MACHINES: [&str; 2] = ["playbooks::", "systemd::"];
const NEED_NEXT_RELEASE: [&str; 1] = ["next_release::"];
const NEED_LAST_RELEASE: [&str; 2] = ["last_release::", "playbooks::"];

/// The slow tier has the scenarios whose names contain one of these.
#[rustfmt::skip]
const SLOW: [&str; 30] = [
    // These run real installers and other releases.
    "inventories::", "kubelet::", "kubespray::", "last_release::", "maintenance::", "next_release::", "playbooks::",
    "systemd::", "monitoring::",
    // These need a LAN of control planes, or a router, for the floating VIP.
    "floating::", "floating_address::", "lan_faults::", "bgp::", "bgp_sessions::", "kernel_route::", "cordon::",
    // These keep up a load, or go through a long list of cases.
    "a_minute_of_the_soak", "flow_tables::", "slow_backends::", "churn_evicts_nothing", "twenty_restarts",
    "a_rolling_restart", "large_transfers", "a_leading_scheduler", "a_leader_in_a_pod", "layouts::", "anonymous_access", "every_kind_of_certificate",
    "an_idle_agent_is_quiet", "a_right_that_is_granted_later",
];

pub fn run_all(filter: Option<String>, mut skip: Vec<String>, all: bool, profile: Profile) -> Result<()> {
    if filter.is_none() && !all {
        println!("The slow tier is left out. `cargo xtask test --all` runs it too.");
        skip.extend(SLOW.map(String::from));
    }
    setup::ensure(&[Need::Lab, Need::Scenarios])?;
    if filter.is_none() {
        run(cargo().args(["test", "--locked", "--workspace", "--lib", "--bins", "--test=simulations"]))?;
        run(command("promtool").args(["test", "rules", "deploy/prometheus/alerts.test.yaml"]))?;
    }
    let scenarios = Target::Host.test_program("scenarios")?;
    let chosen: Vec<_> = skip.iter().map(|part| format!("--skip={part}")).chain(filter.clone()).collect();
    let listed = output(command(&scenarios).arg("--list").args(&chosen))?;
    let names: Vec<_> = listed.lines().filter_map(|line| line.strip_suffix(": test")).collect();
    ensure!(!names.is_empty(), "no scenario's name contains {:?}", filter.unwrap_or_default());
    build_for(&names, profile)?;

    let mut words = as_root(&profile.bin_dir());
    if names.iter().any(|name| NEED_MACHINES.iter().any(|prefix| name.starts_with(prefix))) {
        words.push(e2e::machine_variable()?);
    }
    // Scenarios mostly wait, so several more than there are cores can run at once. With many more, etcd misses its health checks.
    let threads = (thread::available_parallelism()?.get() + 4).min(12);
    let mut runner = command(&words[0]);
    runner.current_dir(root().join("tests")).args(&words[1..]).arg(scenarios);
    run(runner.arg(format!("--test-threads={threads}")).args(&chosen))
}

fn build_for(names: &[&str], profile: Profile) -> Result<()> {
    let needs = |prefixes: &[&str]| names.iter().any(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)));
    let other_releases = |bin_dir: &Path| {
        if needs(&NEED_NEXT_RELEASE) {
            next::install(bin_dir)?;
        }
        if needs(&NEED_LAST_RELEASE) { previous::install(bin_dir) } else { Ok(()) }
    };
    let bin_dir = profile.bin_dir();
    fs::create_dir_all(&bin_dir)?;
    // A release build ends on one core, which leaves the other free.
    thread::scope(|scope| {
        let others = scope.spawn(|| other_releases(&bin_dir));
        Target::Host.build_product(profile)?;
        if needs(&NEED_PACKAGES) {
            package::build(&bin_dir)?;
        }
        join(others)
    })
}
