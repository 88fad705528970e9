//! `lbctl`: the command line, and what each command prints.

mod api;
mod calico;
mod cleanup;
mod clients;
mod doctor;
mod drain;
mod fleet;
mod flows;
mod handover;
mod hooks;
mod node;
mod owners;
mod processes;
mod rebalance;
mod show;

use std::{
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Result, bail};
use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use lb_core::model::Seed;
use serde::Serialize;
use serde_json::json;

use crate::{
    config::{Config, DirFlags, Dirs, Flags, values},
    control::{
        client,
        schema::{Change, Floating, Request, Status},
    },
    process::{block_on, usage_error},
    state::history,
    text::{printable, printable_lines},
};

const EXAMPLES: &str = "\
Examples:
  lbctl status                          is this node's path to the apiserver working?
  lbctl status --cluster                and every other node's?
  lbctl events                          what happened here earlier?
  lbctl flows --process kubelet         where are kubelet's connections?
  lbctl drain cp1 --cluster --for 2h --disconnect --wait
                                        before maintenance on that machine
  lbctl rebalance --cluster             and after it
  lbctl doctor --backend 192.0.2.11     will it work here? Run it before installing

Exit codes: 0 fine, 1 failed or unhealthy, 2 bad usage.";

/// Inspect and control apiserver-lb on this node, or with --cluster on all of them
#[derive(Parser)]
#[command(name = "lbctl", version, args_override_self = true, after_help = EXAMPLES)]
struct Cli {
    #[command(flatten)]
    dirs: DirFlags,
    /// The form of the output
    #[arg(short, long, global = true, ignore_case = true, default_value = "table")]
    output: Output,
    #[command(subcommand)]
    command: Command,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Output {
    Table,
    Json,
}

#[derive(Subcommand)]
enum Command {
    /// The agent, its clients and its backends. Exits 1 unless it is ready or, with --cluster, while a worker's kubelet is unprotected
    Status(fleet::ClusterFlags),
    /// Each backend's state and connections
    Backends,
    /// Each connection through a VIP, with its age and its process or pod
    Flows(flows::Filter),
    /// The kernel's maps, links and counters
    Maps,
    /// Print changes of state as they happen
    Watch,
    /// The last thousand changes of state, with their evidence. They outlive the agent
    Events {
        /// Only those of this last period, as in 30m or 2h [default: all, or with --cluster 1h]
        #[arg(long, value_name = "DURATION", value_parser = values::long_duration)]
        since: Option<Duration>,
        #[command(flatten)]
        scope: fleet::ClusterFlags,
    },
    /// Send a backend no new connections, until `undrain`. It survives restarts
    Drain {
        #[arg(value_name = "NODE|HOST[:PORT]", value_parser = values::seed)]
        backend: Seed,
        #[command(flatten)]
        terms: drain::Terms,
        #[command(flatten)]
        scope: fleet::ClusterFlags,
    },
    /// Use a drained backend again
    Undrain {
        #[arg(value_name = "NODE|HOST[:PORT]", value_parser = values::seed)]
        backend: Seed,
        #[command(flatten)]
        scope: fleet::ClusterFlags,
    },
    /// Move the excess connections to the apiservers that have too few. Each is reset once, as by `drain --disconnect`
    Rebalance {
        /// Only show the counts before and after
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        scope: fleet::ClusterFlags,
    },
    /// Move the cluster's drains from the Service default/kubernetes, where earlier releases stored them
    MigrateDrains(api::KubeconfigFlags),
    /// Give the floating VIP to another node, as before a reboot, and say to which
    Handover,
    /// Say whether this node will work, and what to do if not. Takes the agent's flags
    Doctor(Box<Flags>),
    /// Write Calico's kubernetes-services-endpoint ConfigMap once, or undo that
    #[command(subcommand)]
    Calico(calico::Command),
    /// Remove everything that the agent left on this node. Forwarding stops
    Cleanup,
    /// The steps that the chart runs during `helm test` and `helm uninstall`
    #[command(hide = true)]
    Hook(hooks::Step),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

impl Output {
    fn print(self, value: &impl Serialize, text: &str) -> Result<()> {
        match self {
            Self::Table => write!(io::stdout(), "{}", show::coloured(&printable_lines(text)))?,
            Self::Json => writeln!(io::stdout(), "{}", printable_lines(&serde_json::to_string_pretty(value)?))?,
        }
        Ok(())
    }

    /// Prints a report and returns its verdict, which stands even if the reader has left.
    fn print_verdict(self, value: &impl Serialize, text: &str, is_well: bool) -> Result<bool> {
        match self.print(value, text) {
            Err(error) if !is_broken_pipe(&error) => Err(error),
            _ => Ok(is_well),
        }
    }
}

/// As in `lbctl flows | head`.
fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

pub fn main() -> ExitCode {
    let Cli { dirs, output, command } = Cli::parse();
    let result = match command {
        Command::Doctor(flags) => match Config::load(*flags, dirs) {
            Ok(config) => block_on(doctor::run(config))
                .and_then(|report| output.print_verdict(&report, &report.to_string(), report.ok)),
            Err(error) => return usage_error(&error),
        },
        command => run(command, &dirs.into(), output),
    };
    match result {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) if is_broken_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

/// Returns whether all is well.
fn run(command: Command, dirs: &Dirs, output: Output) -> Result<bool> {
    match command {
        Command::Status(scope) if scope.cluster => {
            let report = block_on(fleet::status::run(&scope))?;
            return output.print_verdict(&report, &report.to_string(), report.ready && report.protected);
        }
        Command::Status(_) => {
            let mut status = node::status(dirs)?;
            clients::complete(dirs, &mut status);
            return output.print_verdict(&status, &show::status(&status), status.ready);
        }
        Command::Backends => {
            let backends = node::status(dirs)?.backends;
            output.print(&json!({ "backends": backends }), &show::backends(&backends))
        }
        Command::Flows(filter) => {
            let flows = flows::list(dirs, &filter)?;
            output.print(&json!({ "flows": flows }), &flows::show(&flows))
        }
        Command::Maps => node::kernel(dirs).and_then(|kernel| output.print(&kernel, &show::kernel(&kernel))),
        Command::Watch => watch(dirs, output),
        Command::Events { since, scope } if scope.cluster => {
            let timeline = block_on(fleet::events::run(&scope, since.unwrap_or(Duration::from_secs(3600))))?;
            output.print(&timeline, &timeline.to_string())
        }
        Command::Rebalance { dry_run, scope } => {
            let outcome = match scope.cluster {
                true => block_on(fleet::rebalance::run(&scope, dry_run))?,
                false => rebalance::run(dirs, dry_run)?,
            };
            output.print(&outcome, &outcome.to_string())
        }
        Command::Events { since, .. } => {
            let events = history::read_recent(&dirs.state, since.unwrap_or(Duration::MAX))?;
            output.print(&json!({ "events": events }), &show::events(&events))
        }
        Command::Drain { backend, terms, scope } if scope.cluster => {
            let drains = block_on(fleet::drain::drain(&scope, &backend, &terms))?;
            output.print(&drains, &drains.to_string())
        }
        Command::Undrain { backend, scope } if scope.cluster => {
            let drains = block_on(fleet::drain::undrain(&scope, &backend))?;
            output.print(&drains, &drains.to_string())
        }
        Command::MigrateDrains(flags) => {
            let drains = block_on(fleet::drain::migrate(&flags))?;
            output.print(&drains, &drains.to_string())
        }
        Command::Drain { backend, terms, .. } => {
            drain::drain(dirs, &backend, &terms)?;
            return run(Command::Backends, dirs, output);
        }
        Command::Undrain { backend, .. } => {
            drain::undrain(dirs, &backend)?;
            return run(Command::Backends, dirs, output);
        }
        Command::Handover => {
            let outcome = handover::run(dirs)?;
            let what = if outcome.moved { "is handed over" } else { "was not here" };
            output.print(
                &outcome,
                &format!("{} {what}: {}\n", outcome.floating.address, outcome.floating.holder_detail()),
            )
        }
        Command::Calico(command) => {
            let outcome = block_on(calico::run(command, dirs))?;
            output.print(&outcome, &format!("{}\n", outcome.message))
        }
        Command::Cleanup => {
            let removed = cleanup::run(dirs)?;
            let lines: String = removed.iter().map(|what| format!("removed {what}\n")).collect();
            output.print(&json!({ "removed": removed }), if lines.is_empty() { "nothing to remove\n" } else { &lines })
        }
        Command::Hook(step) => {
            let report = block_on(hooks::run(step, dirs))?;
            output.print(&json!({ "report": report }), &format!("{report}\n"))
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "lbctl", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
        Command::Doctor(_) => bail!("doctor needs the agent's configuration"),
    }
    .map(|()| true)
}

fn watch(dirs: &Dirs, output: Output) -> Result<()> {
    let print = |change: Change| match output {
        Output::Table => output.print(&change, &show::change(&change)),
        Output::Json => Ok(writeln!(io::stdout(), "{}", printable(&json!(change).to_string()))?),
    };
    let mut connection = client::Connection::open(&dirs.state, &Request::Watch)?;
    let status: Status = connection.recv()?;
    status.vips.into_iter().try_for_each(|vip| print(Change::now("vip", vip.address, &vip.state, vip.reason)))?;
    for endpoint in status.endpoints {
        let change = endpoint.address.map(|address| Change::now("endpoint", address, &endpoint.state, endpoint.reason));
        change.map_or(Ok(()), print)?;
    }
    status.backends.into_iter().try_for_each(|b| print(Change::now("backend", b.address, &b.state, b.reason)))?;
    for (kind, address, state, detail) in status.floating.iter().flat_map(Floating::changes) {
        print(Change::now(kind, address, &state, Some(detail)))?;
    }
    connection.disable_timeout()?;
    loop {
        print(connection.recv()?)?;
    }
}
