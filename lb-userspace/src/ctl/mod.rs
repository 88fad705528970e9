//! `lbctl`: the command line, and what each command prints.

mod api;
mod calico;
mod cleanup;
mod doctor;
mod handover;
mod node;
mod show;

use std::{
    io::{self, Write},
    net::SocketAddr,
    process::ExitCode,
};

use anyhow::{Result, bail};
use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use serde::Serialize;
use serde_json::json;

use crate::{
    config::{Config, DirFlags, Dirs, Flags, Seed, values},
    control::{
        client,
        schema::{Change, Floating, Request, Status},
    },
    host::resolver,
    process::{block_on, usage_error},
};

const EXAMPLES: &str = "\
Examples:
  lbctl status                          is this node's path to the apiserver working?
  lbctl backends -o json                the same table of backends, for a script
  lbctl drain 192.0.2.11                before maintenance on that machine
  lbctl doctor --backend 192.0.2.11     will it work here? Run it before installing

Exit codes: 0 fine, 1 failed or unhealthy, 2 bad usage.";

/// Inspect and control apiserver-lb on this node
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
    /// The agent, its VIPs and its backends. Exits 1 unless the agent is ready
    Status,
    /// Each backend's state and connections
    Backends,
    /// Each connection through a VIP
    Flows,
    /// The kernel's maps, links and counters
    Maps,
    /// Print changes of state as they happen
    Watch,
    /// Send a backend no new connections, until `undrain`. It survives restarts
    Drain {
        #[arg(value_name = "HOST[:PORT]", value_parser = values::seed)]
        backend: Seed,
    },
    /// Use a drained backend again
    Undrain {
        #[arg(value_name = "HOST[:PORT]", value_parser = values::seed)]
        backend: Seed,
    },
    /// Give the floating VIP to another node, as before a reboot, and say to which
    Handover,
    /// Say whether this node will work, and what to do if not. Takes the agent's flags
    Doctor(Box<Flags>),
    /// Write Calico's kubernetes-services-endpoint ConfigMap once, or undo that
    #[command(subcommand)]
    Calico(calico::Command),
    /// Remove everything that the agent left on this node. Forwarding stops
    Cleanup,
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

impl Output {
    fn print(self, value: &impl Serialize, text: &str) -> Result<()> {
        match self {
            Self::Table => write!(io::stdout(), "{}", show::coloured(text))?,
            Self::Json => writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)?,
        }
        Ok(())
    }
}

pub fn main() -> ExitCode {
    let Cli { dirs, output, command } = Cli::parse();
    let result = match command {
        Command::Doctor(flags) => match Config::load(*flags, dirs) {
            Ok(config) => block_on(doctor::run(config))
                .and_then(|report| output.print(&report, &report.to_string()).map(|()| report.ok)),
            Err(error) => return usage_error(&error),
        },
        command => run(command, &dirs.into(), output),
    };
    match result {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        // As in `lbctl flows | head`.
        Err(error) if error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Returns whether all is well.
fn run(command: Command, dirs: &Dirs, output: Output) -> Result<bool> {
    match command {
        Command::Status => {
            let status = node::status(dirs)?;
            output.print(&status, &show::status(&status))?;
            return Ok(status.ready);
        }
        Command::Backends => {
            let backends = node::status(dirs)?.backends;
            output.print(&json!({ "backends": backends }), &show::backends(&backends))
        }
        Command::Flows => {
            let flows = node::flows(dirs)?;
            output.print(&json!({ "flows": flows }), &show::flows(&flows))
        }
        Command::Maps => node::kernel(dirs).and_then(|kernel| output.print(&kernel, &show::kernel(&kernel))),
        Command::Watch => watch(dirs, output),
        Command::Drain { backend } => drain(dirs, &backend, true, output),
        Command::Undrain { backend } => drain(dirs, &backend, false, output),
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
        Output::Json => Ok(writeln!(io::stdout(), "{}", json!(change))?),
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

fn drain(dirs: &Dirs, seed: &Seed, drain: bool, output: Output) -> Result<()> {
    let status: Status = client::request(&dirs.state, &Request::Status)?;
    let named = block_on(async {
        resolver::resolve(seed).await.map_err(|error| anyhow::anyhow!("cannot resolve {seed}: {error}"))
    })?;
    let known: Vec<SocketAddr> =
        named.iter().copied().filter(|&a| status.backends.iter().any(|b| b.address == a)).collect();
    for &backend in if known.is_empty() { &named } else { &known } {
        client::request::<()>(&dirs.state, &Request::Drain { backend, drain })?;
    }
    run(Command::Backends, dirs, output).map(drop)
}
