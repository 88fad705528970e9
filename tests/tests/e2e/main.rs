//! The manual's recipes on whole machines. They take minutes each, and `cargo xtask e2e NAME` runs one.

mod adopt;
mod bgp;
mod cluster;
mod control_plane;
mod kubeadm;
mod kubespray;
mod leader;
mod selinux;
mod transcripts;
mod upgrade;
mod witnesses;

use std::{process::ExitCode, sync::LazyLock, time::Instant};

use anyhow::Result;
use lb_lab::{Daemon, Lab};
use libtest_mimic::{Arguments, Trial};

static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);

fn say(step: &str) {
    println!("[{:3} s] {step}", STARTED.elapsed().as_secs());
}

fn main() -> ExitCode {
    let trial = |name: &str, run: fn(&Lab) -> Result<()>| {
        let in_lab = move || {
            let lab = Lab::new()?;
            run(&lab).map_err(|error| lab.report(&error).into())
        };
        Trial::test(name, in_lab).with_ignored_flag(std::env::var_os("LB_MACHINE_DIR").is_none())
    };
    // A process holds one lab at a time.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let trials = vec![
        trial("adopt", adopt::run),
        trial("adopt-containerd2", adopt::run),
        trial("upgrade", upgrade::run),
        trial("kubeadm", kubeadm::run),
        trial("bgp", |lab| bgp::run(lab, Daemon::Bird, "masquerade")),
        trial("bgp-local", |lab| bgp::run(lab, Daemon::Frr, "local")),
        trial("kubespray-chart", kubespray::with_the_chart),
        trial("kubespray-nginx", kubespray::from_nginx),
        trial("kubespray-kube-vip", kubespray::for_kube_vip),
        trial("selinux", selinux::run),
    ];
    libtest_mimic::run(&arguments, trials).exit_code()
}
