//! `cargo xtask e2e`: the manual's recipes on whole machines, under the real kubeadm, kubespray, systemd and SELinux.

pub mod roots;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::{
    package,
    setup::{self, Need},
    shell::{Profile, Target, as_root, command, root, run, tools},
};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Name {
    /// One `helm install` on a kubeadm cluster behind haproxy
    Adopt,
    /// The same on containerd 2
    AdoptContainerd2,
    /// That cluster goes from Kubernetes 1.33 to 1.34, beside a worker that has no agent
    Upgrade,
    /// kubeadm's init, join, upgrade and reset on a floating VIP
    Kubeadm,
    /// kubeadm's init, join and reset on a VIP that BIRD routes
    Bgp,
    /// The same with FRR and `--forward local`
    BgpLocal,
    /// All of the next three
    Kubespray,
    /// One `helm install` on kubespray's cluster with nginx
    KubesprayChart,
    /// kubespray's cluster with nginx moves to us, is scaled and upgraded, and goes back
    KubesprayNginx,
    /// kubespray's install in kube-vip's place, remove-node and reset
    KubesprayKubeVip,
    /// The unit and the static pod in a virtual machine, under SELinux and under AppArmor
    Selinux,
}

/// Tells a lab where the root of its whole machines is.
pub fn machine_variable() -> Result<String> {
    setup::ensure(&[Need::Lab, Need::Machines])?;
    Ok(format!("LB_MACHINE_DIR={}", roots::machine()?.display()))
}

/// Installs the Ansible that a checkout of kubespray asks for, and tells a lab where both are.
fn kubespray_variables(checkout: &Path) -> Result<[String; 2]> {
    ensure!(checkout.join("playbooks/cluster.yml").is_file(), "{} is not a checkout of kubespray", checkout.display());
    let (checkout, environment) = (checkout.canonicalize()?, tools().join("kubespray-python"));
    run(command("python3").args(["-m", "venv"]).arg(&environment)).context("Debian has venv in python3-venv")?;
    let bin = environment.join("bin");
    run(command(bin.join("pip")).args(["install", "--quiet", "--requirement"]).arg(checkout.join("requirements.txt")))?;
    Ok([format!("LB_KUBESPRAY={}", checkout.display()), format!("LB_KUBESPRAY_BIN={}", bin.display())])
}

/// Each of `variables` is `NAME=VALUE`.
pub fn run_all(names: &[Name], checkout: Option<PathBuf>, profile: Profile, variables: &[&str]) -> Result<()> {
    const KUBESPRAY: [Name; 3] = [Name::KubesprayChart, Name::KubesprayNginx, Name::KubesprayKubeVip];
    let parts = |&name: &Name| if name == Name::Kubespray { KUBESPRAY.to_vec() } else { vec![name] };
    let names: Vec<_> = names.iter().flat_map(parts).collect();
    let mut words = as_root(&profile.bin_dir());
    if names.iter().any(|name| KUBESPRAY.contains(name)) {
        words.extend(kubespray_variables(&checkout.context("give a checkout of kubespray with --checkout DIR")?)?);
    }
    setup::ensure(&[Need::Lab, Need::Scenarios])?;
    words.push(machine_variable()?);
    if names.contains(&Name::Upgrade) {
        words.push(format!("LB_OLDER_KUBERNETES={}", setup::older_kubernetes()?.display()));
    }
    if names.contains(&Name::Selinux) {
        setup::ensure(&[Need::Vm])?;
        words.push(format!("LB_GUEST_DIR={}", roots::guest()?.display()));
    }
    package::build(&Target::Host.build_product(profile)?)?;
    let program = Target::Host.test_program("e2e")?;
    for name in names {
        let mut runner = command(&words[0]);
        runner.current_dir(root().join("tests")).args(&words[1..]).args(variables);
        if name == Name::AdoptContainerd2 {
            runner.arg(format!("LB_MACHINE_DIR={}", roots::machine_with_containerd2()?.display()));
        }
        let name = name.to_possible_value().context("the run has no name")?;
        run(runner.arg(&program).args(["--nocapture", "--exact", name.get_name()]))?;
    }
    Ok(())
}
