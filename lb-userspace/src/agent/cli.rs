//! `apiserver-lb`'s command line.

use std::{io::Write, process::ExitCode};

use anyhow::Result;
use clap::{Parser, Subcommand};
use tracing::{Level, error};

use super::{log, reload, start};
use crate::{
    config::Settings,
    manifest,
    process::{block_on, usage_error},
    sys::raw,
};

const EXAMPLES: &str = "\
Examples:
  Serve 127.0.0.1:6443 from three seeds, and follow the cluster with kubelet's credentials:
    apiserver-lb run --backend 192.0.2.11,192.0.2.12,192.0.2.13 --kubeconfig /etc/kubernetes/kubelet.conf
  Send this node's connections to the cluster's endpoint straight to the apiservers:
    apiserver-lb run --intercept auto --kubeconfig /etc/kubernetes/kubelet.conf
  Serve pods too, at an address of your choice:
    apiserver-lb run --backend cp1.example.com --vip 127.0.0.1:6443 --vip 198.51.100.1:6443";

/// A node-local load balancer for the Kubernetes apiserver
#[derive(Parser)]
#[command(name = "apiserver-lb", version, args_override_self = true, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the agent
    #[command(after_help = EXAMPLES)]
    Run(Settings),
    /// Print a static pod or a systemd unit that runs the agent with these settings
    #[command(after_help = manifest::EXAMPLES)]
    Manifest {
        #[command(flatten)]
        form: manifest::Form,
        #[command(flatten)]
        settings: Settings,
    },
}

pub fn main() -> ExitCode {
    let settings = match Cli::parse().command {
        Command::Run(settings) => settings,
        Command::Manifest { form, settings } => {
            return print_manifest(&form, settings).map_or_else(|error| usage_error(&error), |()| ExitCode::SUCCESS);
        }
    };
    let config = match reload::load(settings.clone()) {
        Ok(config) => config,
        Err(error) => {
            eprint!("{}", log::priority_prefix(Level::ERROR));
            return usage_error(&error);
        }
    };
    // The log's thread must not get a heap of its own.
    raw::use_one_heap();
    if let Err(error) = log::init(config.log_format, config.log_level) {
        eprintln!("{}error: cannot start the log: {error}", log::priority_prefix(Level::ERROR));
        return ExitCode::FAILURE;
    }
    let result = block_on(start::run(config, settings)).inspect_err(|error| error!("{error:#}"));
    log::flush();
    if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn print_manifest(form: &manifest::Form, settings: Settings) -> Result<()> {
    let file = settings.file()?;
    let config = reload::load(settings)?;
    Ok(std::io::stdout().write_all(block_on(form.render(&config, file))?.as_bytes())?)
}
