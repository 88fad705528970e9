//! `cargo xtask`: set-up, builds, tests and benchmarks.

mod bench;
mod demo;
mod e2e;
mod ebpf;
#[cfg(test)]
mod imports;
#[cfg(test)]
mod manual;
mod next;
mod package;
mod previous;
mod setup;
mod shell;
mod stack;
mod test;
mod vm;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::{
    setup::Need,
    shell::{Profile, Target, cargo, command, root, run},
};

#[derive(Parser)]
#[command(name = "cargo xtask")]
struct Cli {
    #[command(subcommand)]
    task: Task,
}

#[derive(Subcommand)]
enum Task {
    /// Install whatever is missing. Every other task does this for what it needs
    Setup { needs: Vec<Need> },
    /// Rebuild the committed eBPF objects
    Ebpf {
        /// Change nothing, and fail unless the sources give exactly the committed objects
        #[arg(long)]
        check: bool,
    },
    /// Run kubectl through both kinds of VIP to three real apiservers, and stop one of them
    Demo {
        /// Leave the lab up, with a shell on its node
        #[arg(long)]
        keep: bool,
    },
    /// Run the unit tests, the simulations and the scenarios
    Test {
        /// Run only the lab's scenarios whose names contain this
        filter: Option<String>,
        /// Run the slow tier too: installers, other releases, the floating VIP and long loads
        #[arg(long)]
        all: bool,
        /// Leave out the scenarios whose names contain this
        #[arg(long, value_name = "FILTER")]
        skip: Vec<String>,
        /// Test the programs exactly as they ship, which takes minutes longer
        #[arg(long)]
        release: bool,
    },
    /// Follow the manual on whole machines, under the real kubeadm, kubespray, systemd and SELinux
    E2e {
        #[arg(required = true)]
        names: Vec<e2e::Name>,
        /// A checkout of kubespray, for the names that need one
        #[arg(long, value_name = "DIR")]
        checkout: Option<std::path::PathBuf>,
        /// Test the programs exactly as they ship
        #[arg(long)]
        release: bool,
    },
    /// Measure, and print the tables that the docs hold
    Bench {
        #[command(subcommand)]
        which: Option<bench::Bench>,
    },
    /// Run the dataplane and reset scenarios on Debian's kernels, in a virtual machine
    Vm {
        #[arg(default_values = ["5.10", "6.1", "6.12", "arm64"])]
        kernels: Vec<vm::Kernel>,
        /// Run the scenarios whose names contain one of these words, in place of the usual ones
        #[arg(long)]
        filter: Option<String>,
        /// Test the programs exactly as they ship
        #[arg(long)]
        release: bool,
    },
    /// Make the OCI image and the release tarball, in target/dist
    Image,
    /// Add the list of the crates in the programs to target/dist. It needs cargo-cyclonedx
    Sbom,
    /// Write deploy/apiserver-lb.yaml from the chart
    Manifest,
    /// Run `e2e adopt`, and write what lbctl prints there into the manual
    Manual,
    /// Run the formatters and linters, with warnings denied
    Lint,
}

fn main() -> ExitCode {
    match perform(Cli::parse().task) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // A backtrace of this program would push the failed command's own words off the screen.
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn perform(task: Task) -> Result<()> {
    let profile = |release| if release { Profile::Release } else { Profile::Quick };
    match task {
        Task::Setup { needs } => setup::ensure(if needs.is_empty() { &Need::ALL } else { &needs }),
        Task::Ebpf { check: true } => ebpf::check(),
        Task::Ebpf { check: false } => ebpf::build(),
        Task::Demo { keep } => shell::in_lab(&[Need::Lab], |lab| demo::run(lab, keep)),
        Task::Test { filter, all, skip, release } => test::run_all(filter, skip, all, profile(release)),
        Task::E2e { names, checkout, release } => e2e::run_all(&names, checkout, profile(release), &[]),
        Task::Bench { which } => bench::bench(which.unwrap_or(bench::Bench::Speed { only_pods: false })),
        Task::Vm { kernels, filter, release } => {
            kernels.into_iter().try_for_each(|kernel| vm::test(kernel, filter.as_deref(), profile(release)))
        }
        Task::Image => package::dist(&Target::Host.build_product(Profile::Release)?),
        Task::Sbom => package::sbom(),
        Task::Manifest => setup::ensure(&[Need::Lab]).and_then(|()| package::manifest(false)),
        Task::Manual => e2e::run_all(&[e2e::Name::Adopt], None, Profile::Quick, &["LB_WRITE_MANUAL=yes"]),
        Task::Lint => lint(),
    }
}

fn lint() -> Result<()> {
    setup::ensure(&[Need::Lab, Need::Ebpf, Need::Lint])?;
    run(cargo().args(["fmt", "--all", "--check"]))?;
    run(cargo().args(["clippy", "--locked", "--workspace", "--all-targets", "--", "-Dwarnings"]))?;
    run(ebpf::cargo(root(), "clippy")?.args(["--features=kernel", "--", "-Dwarnings"]))?;
    run(command("cargo-deny").args(["--locked", "--workspace", "check", "bans", "licenses", "sources"]))?;
    run(command("sh").args(["-c", "shellcheck .ci/* tests/machines/*.sh deploy/ansible/roles/*/files/*.sh"]))?;
    run(command("ansible-lint").current_dir(root().join("deploy/ansible")).args(["--offline", "--strict", "-q"]))?;
    run(command("helm").args(["lint", "--quiet", "--strict", "deploy/chart"]))?;
    run(&mut command("actionlint"))?;
    package::manifest(true)
}
