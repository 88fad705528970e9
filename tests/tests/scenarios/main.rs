//! The scenarios. Each runs in a process of its own, with a lab of its own.
//!
//! They need root and the lab's programs, so plain `cargo test` lists them as ignored, and `cargo xtask test` runs them.

mod bgp;
mod bgp_sessions;
mod broken_paths;
mod calico;
mod certificates;
mod chart;
mod cni;
mod cni_hooks;
mod common;
mod cordon;
mod coverage;
mod dead_agent;
mod discovery;
mod doctor;
mod drains;
mod failover;
mod fallback;
mod false_alarms;
mod fleet;
mod floating;
mod floating_address;
mod flow_tables;
mod forwarding;
mod health;
mod inspecting;
mod intercept;
mod intercept_limits;
mod intercept_netfilter;
mod inventories;
mod kernel_route;
mod kubeconfigs;
mod kubelet;
mod kubespray;
mod lan_faults;
mod last_release;
mod layouts;
mod maintenance;
mod monitoring;
mod networks;
mod next_release;
mod operating;
mod other_programs;
mod packet_fallback;
mod packets;
mod playbooks;
mod pods;
mod pods_limits;
mod proxy;
mod rebalance;
mod reload;
mod resets;
mod restarts;
mod shapes;
mod slow_backends;
mod stalls;
mod systemd;
mod takeover;
mod timeline;
mod translation;
mod usage;
mod vlans;

use std::process::{Command, ExitCode};

use anyhow::Result;
use lb_lab::Lab;
use libtest_mimic::{Arguments, Trial};

type Scenario = (&'static str, fn(&Lab) -> Result<()>);

/// Lists a module's scenarios under their own names.
macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {
        pub const ALL: &[crate::Scenario] = &[$((concat!(module_path!(), "::", stringify!($name)), $name)),*];
    };
}
use scenarios;

const CHILD: &str = "LB_SCENARIO";
const HOLD: &str = "hold";

fn main() -> ExitCode {
    // The longest come first, so that the run does not end with one of them alone.
    let all = [
        discovery::ALL,
        playbooks::ALL,
        kubespray::ALL,
        inventories::ALL,
        kubelet::ALL,
        maintenance::ALL,
        layouts::ALL,
        coverage::ALL,
        pods::ALL,
        pods_limits::ALL,
        drains::ALL,
        cordon::ALL,
        rebalance::ALL,
        timeline::ALL,
        translation::ALL,
        bgp::ALL,
        health::ALL,
        slow_backends::ALL,
        systemd::ALL,
        intercept::ALL,
        stalls::ALL,
        dead_agent::ALL,
        intercept_limits::ALL,
        intercept_netfilter::ALL,
        chart::ALL,
        other_programs::ALL,
        kubeconfigs::ALL,
        operating::ALL,
        false_alarms::ALL,
        floating::ALL,
        lan_faults::ALL,
        floating_address::ALL,
        bgp_sessions::ALL,
        kernel_route::ALL,
        failover::ALL,
        broken_paths::ALL,
        packet_fallback::ALL,
        cni::ALL,
        networks::ALL,
        monitoring::ALL,
        fleet::ALL,
        reload::ALL,
        inspecting::ALL,
        certificates::ALL,
        last_release::ALL,
        flow_tables::ALL,
        resets::ALL,
        forwarding::ALL,
        restarts::ALL,
        takeover::ALL,
        calico::ALL,
        next_release::ALL,
        doctor::ALL,
        usage::ALL,
        proxy::ALL,
        fallback::ALL,
        cni_hooks::ALL,
        packets::ALL,
        vlans::ALL,
    ]
    .concat();
    let all = all.into_iter().map(|(name, run)| (name.trim_start_matches("scenarios::"), run));
    if let Ok(wanted) = std::env::var(CHILD) {
        return all
            .chain([(HOLD, usage::hold as _)])
            .find(|(name, _)| *name == wanted)
            .map_or(ExitCode::FAILURE, |(_, run)| in_lab(run));
    }
    let has_lab = std::env::var_os("LB_BIN_DIR").is_some();
    let is_in_vm = std::env::var_os("LB_IN_VM").is_some();
    let trial = |(name, _): (&'static str, _)| {
        Trial::test(name, move || {
            // Many scenarios share few cores, and on one thread an apiserver starts for two thirds of the CPU.
            let output = Command::new(std::env::current_exe()?).env(CHILD, name).env("GOMAXPROCS", "1").output()?;
            if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
        })
        .with_ignored_flag(!has_lab || (name.contains("::in_vm_") && !is_in_vm))
    };
    libtest_mimic::run(&Arguments::from_args(), all.map(trial).collect()).exit_code()
}

fn in_lab(run: fn(&Lab) -> Result<()>) -> ExitCode {
    let result = Lab::new().and_then(|lab| run(&lab).map_err(|error| anyhow::anyhow!(lab.report(&error))));
    result.map_or_else(
        |error| {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
