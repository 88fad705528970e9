//! `cargo xtask e2e`: the manual's recipes on whole machines, under the real kubeadm, systemd and SELinux.

pub mod roots;

use anyhow::Result;
use clap::ValueEnum;

use crate::{
    package,
    setup::{self, Need},
    shell::{Profile, as_root, build_product, command, root, run, test_program},
};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Name {
    /// One `helm install` on a kubeadm cluster behind haproxy
    Adopt,
    /// kubeadm's init, join, upgrade and reset on a floating VIP
    Kubeadm,
    /// kubeadm's init, join and reset on a VIP that BIRD routes
    Bgp,
    /// The same with FRR and `--forward local`
    BgpLocal,
    /// The unit and the static pod in a virtual machine, under SELinux and under AppArmor
    Selinux,
}

/// Tells a lab where the root of its whole machines is.
pub fn machine_variable() -> Result<String> {
    setup::ensure(&[Need::Lab, Need::Machines])?;
    Ok(format!("LB_MACHINE_DIR={}", roots::machine()?.display()))
}

pub fn run_all(names: &[Name], profile: Profile) -> Result<()> {
    setup::ensure(&[Need::Lab, Need::Scenarios])?;
    let mut words = as_root(&profile.bin_dir());
    words.push(machine_variable()?);
    if names.contains(&Name::Selinux) {
        setup::ensure(&[Need::Vm])?;
        words.push(format!("LB_GUEST_DIR={}", roots::guest()?.display()));
    }
    package::build(&build_product(profile)?)?;
    let program = test_program("e2e")?;
    for name in names.iter().filter_map(ValueEnum::to_possible_value) {
        let mut runner = command(&words[0]);
        runner.current_dir(root().join("tests")).args(&words[1..]).arg(&program);
        run(runner.args(["--nocapture", "--exact", name.get_name()]))?;
    }
    Ok(())
}
