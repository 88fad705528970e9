//! `cargo xtask`: set-up, builds, tests and benchmarks.

mod bench;
mod demo;
mod ebpf;
mod next;
mod package;
mod setup;
mod shell;
mod vm;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::{
    setup::Need,
    shell::{cargo, command, root, run},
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
        /// First fail if the committed ones are older than their sources
        #[arg(long)]
        check: bool,
    },
    /// Run kubectl through both kinds of VIP to three real apiservers, and stop one of them
    Demo {
        /// Leave the lab up, with a shell on its node
        #[arg(long)]
        keep: bool,
    },
    /// Run every test
    Test {
        /// Run only the lab's scenarios whose names contain this
        filter: Option<String>,
    },
    /// Measure, and print the tables that the docs hold
    Bench {
        #[command(subcommand)]
        which: Option<bench::Bench>,
    },
    /// Run the dataplane and reset scenarios on Debian's kernels, in a virtual machine
    Vm {
        #[arg(value_parser = vm::KERNELS, default_values = vm::KERNELS)]
        kernels: Vec<String>,
    },
    /// Make the OCI image and the release tarball, in target/dist
    Image,
    /// Write deploy/apiserver-lb.yaml from the chart
    Manifest,
    /// Run the formatters and linters, with warnings denied
    Lint,
}

fn main() -> Result<()> {
    match Cli::parse().task {
        Task::Setup { needs } => setup::ensure(if needs.is_empty() { &Need::ALL } else { &needs }),
        Task::Ebpf { check } => ebpf::build(check),
        Task::Demo { keep } => shell::in_lab(&[Need::Lab], |lab| demo::run(lab, keep)),
        Task::Test { filter } => test(filter),
        Task::Bench { which } => bench::bench(which.unwrap_or(bench::Bench::Speed)),
        Task::Vm { kernels } => {
            setup::ensure(&[Need::Lab, Need::Scenarios, Need::Vm])?;
            let bin_dir = shell::build_product()?;
            kernels.iter().try_for_each(|kernel| vm::test(kernel, &bin_dir))
        }
        Task::Image => package::dist(&shell::build_product()?),
        Task::Manifest => setup::ensure(&[Need::Lab]).and_then(|()| package::manifest(false)),
        Task::Lint => lint(),
    }
}

/// Builds everything that the scenarios use, and gives its directory.
fn under_test() -> Result<PathBuf> {
    // The release build ends on one core, which leaves the other free.
    std::thread::scope(|scope| {
        let next = scope.spawn(|| next::install(&shell::bin_dir()));
        let bin_dir = shell::build_product()?;
        package::build(&bin_dir)?;
        next.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map(|()| bin_dir)
    })
}

fn test(filter: Option<String>) -> Result<()> {
    setup::ensure(&[Need::Lab, Need::Scenarios, Need::Vm])?;
    if filter.is_none() {
        run(cargo().args(["test", "--locked", "--workspace", "--lib", "--bins"]))?;
        run(command("promtool").args(["test", "rules", "deploy/prometheus/alerts.test.yaml"]))?;
    }
    let bin_dir = under_test()?;
    let runner = format!("target.'cfg(all())'.runner={:?}", shell::as_root(&bin_dir));
    // Scenarios mostly wait, so a few more than there are cores can run at once.
    let threads = std::thread::available_parallelism()?.get() + 3;
    let mut command = cargo();
    command.args(["test", "--locked", "--workspace", "--test", "scenarios", "--config", &runner, "--"]);
    run(command.arg(format!("--test-threads={}", threads.min(8))).args(&filter))?;
    if filter.is_none() { vm::test(vm::KERNELS[0], &bin_dir) } else { Ok(()) }
}

fn lint() -> Result<()> {
    setup::ensure(&[Need::Lab, Need::Ebpf, Need::Lint])?;
    run(cargo().args(["fmt", "--all", "--check"]))?;
    run(cargo().args(["clippy", "--locked", "--workspace", "--all-targets", "--", "-Dwarnings"]))?;
    run(ebpf::cargo(root(), "clippy")?.args(["--features=kernel", "--", "-Dwarnings"]))?;
    run(command("shellcheck").arg(".ci/run"))?;
    run(command("ansible-lint").current_dir(root().join("deploy/ansible")).args(["--offline", "--strict", "-q"]))?;
    run(command("helm").args(["lint", "--quiet", "--strict", "deploy/chart", "--set", "backends={192.0.2.11}"]))?;
    run(&mut command("actionlint"))?;
    package::manifest(true)
}
