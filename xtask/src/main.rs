//! `cargo xtask`: set-up, builds, tests and benchmarks.

mod bench;
mod demo;
mod ebpf;
mod setup;
mod shell;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::{
    setup::Need,
    shell::{cargo, run},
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
        Task::Lint => lint(),
    }
}

fn test(filter: Option<String>) -> Result<()> {
    setup::ensure(&[Need::Lab, Need::Scenarios])?;
    if filter.is_none() {
        run(cargo().args(["test", "--locked", "--workspace", "--lib", "--bins"]))?;
    }
    let runner = format!("target.'cfg(all())'.runner={:?}", shell::as_root(&shell::build_product()?));
    // Scenarios mostly wait, so a few more than there are cores can run at once.
    let threads = std::thread::available_parallelism()?.get() + 2;
    let mut command = cargo();
    command.args(["test", "--locked", "--workspace", "--test", "scenarios", "--config", &runner, "--"]);
    run(command.arg(format!("--test-threads={}", threads.min(8))).args(filter))
}

fn lint() -> Result<()> {
    setup::ensure(&[Need::Ebpf])?;
    run(cargo().args(["fmt", "--all", "--check"]))?;
    run(cargo().args(["clippy", "--locked", "--workspace", "--all-targets", "--", "-Dwarnings"]))?;
    run(ebpf::cargo("clippy")?.args(["--", "-Dwarnings"]))
}
