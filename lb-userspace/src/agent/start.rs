//! `apiserver-lb`: the command line, and starting and stopping the agent.

use std::{
    collections::HashMap, fs::DirBuilder, io::Write, os::unix::fs::DirBuilderExt, path::PathBuf, process::ExitCode,
    sync::Arc, time::Duration,
};

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep},
};
use tracing::{Level, error, info, warn};
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use super::{Agent, Inbox, Message, control, health, metrics::Metrics, roster::Roster, status::Journal};
use crate::{
    calico::Keeper,
    config::{CalicoMode, Config, DataplaneChoice, Discovery, LogFormat, Settings},
    dataplane::{Dataplanes, Surroundings, ebpf::load::prepare_pins},
    discovery::{api::Access, cache, credentials::Source, endpoints},
    floating::{Candidate, Stance},
    lock::Lock,
    manifest,
    pool::Pool,
};

const EXAMPLES: &str = "\
Examples:
  Serve 127.0.0.1:6443 from three seeds, and follow the cluster with kubelet's credentials:
    apiserver-lb run --backend 192.0.2.11,192.0.2.12,192.0.2.13 --kubeconfig /etc/kubernetes/kubelet.conf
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
    let (Settings { flags, dirs }, form) = match Cli::parse().command {
        Command::Run(settings) => (settings, None),
        Command::Manifest { form, settings } => (settings, Some(form)),
    };
    let config = match Config::load(flags, dirs).and_then(has_a_start) {
        Ok(config) => config,
        Err(error) => return crate::usage_error(&error),
    };
    if let Some(form) = form {
        let printed = form.render(&config).and_then(|text| Ok(std::io::stdout().write_all(text.as_bytes())?));
        return printed.map_or_else(|error| crate::usage_error(&error), |()| ExitCode::SUCCESS);
    }
    start_log(config.log_format);
    match crate::block_on(run(config)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn has_a_start(config: Config) -> Result<Config> {
    let cached = || cache::read(&config.dirs.state).is_ok_and(|cache| !cache.backends.is_empty());
    let discoverable = config.discovery == Discovery::Auto && (Source::find(None).is_some() || cached());
    ensure!(
        !config.seeds.is_empty() || config.kubeconfig.is_some() || discoverable,
        "no backend to start from: expected --backend HOST[:PORT] or --kubeconfig FILE"
    );
    Ok(config)
}

fn start_log(format: LogFormat) {
    // The libraries' own lines would repeat ours, less clearly.
    let ours = Targets::new().with_targets([("lb_userspace", Level::INFO), ("lb_ebpf", Level::INFO)]);
    let registry = tracing_subscriber::registry().with(ours);
    let layer =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    match format {
        LogFormat::Text => registry.with(layer).init(),
        LogFormat::Json => registry.with(layer.json().flatten_event(true)).init(),
    }
}

async fn run(config: Config) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut stop = std::pin::pin!(async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    });
    let dirs = config.dirs.clone();
    let (_lock, pins) = tokio::select! {
        lock = wait_for_turn(&config) => lock,
        () = &mut stop => return Ok(()),
    };
    info!("apiserver-lb {} is starting", env!("CARGO_PKG_VERSION"));
    let (sender, messages) = mpsc::unbounded_channel();
    let (mut agent, mut election) = assemble(config, pins, Inbox(sender)).await?;
    let result = tokio::select! {
        result = agent.run(messages) => result,
        () = stop => Ok(()),
    };
    election.shutdown().await;
    agent.roster.flush();
    agent.dataplanes.stop();
    // Either may be absent, and the pin directory stays while it holds anything.
    let _ = std::fs::remove_file(dirs.state.join(control::SOCKET));
    let _ = std::fs::remove_dir(&dirs.pins);
    result.inspect(|()| info!("stopped"))
}

/// Gives the node's lock, and the pin directory if there can be one.
async fn wait_for_turn(config: &Config) -> (Lock, Option<PathBuf>) {
    let dirs = &config.dirs;
    let mut waiting = false;
    loop {
        // If this fails, so does binding the control socket, which says so.
        let _ = DirBuilder::new().recursive(true).mode(0o700).create(&dirs.state);
        let can_pin = config.dataplane != DataplaneChoice::Proxy && prepare_pins(&dirs.pins).is_ok();
        if let Some(lock) = Lock::take(&[&dirs.state, &dirs.pins]) {
            return (lock, can_pin.then(|| dirs.pins.clone()));
        }
        if !std::mem::replace(&mut waiting, true) {
            info!("another agent runs on this node; waiting for it to stop");
        }
        sleep(Duration::from_millis(50)).await;
    }
}

/// Gives the agent, and the task that stands for the floating VIP.
async fn assemble(config: Config, pins: Option<PathBuf>, inbox: Inbox) -> Result<(Agent, JoinSet<()>)> {
    let journal = Journal::new();
    match control::bind(&config.dirs.state) {
        Ok(listener) => drop(tokio::spawn(control::serve(listener, inbox.clone(), journal.changes.clone()))),
        Err(error) => {
            warn!("cannot write in {}: {error}; lbctl will see only the pinned maps", config.dirs.state.display())
        }
    }
    tokio::spawn(health::serve(config.health_addr, inbox.clone()));

    let (current, credentials) = watch::channel(None);
    let (plan, offer) = (watch::Sender::new(Vec::new()), watch::Sender::new(None));
    let source = Source::find(config.kubeconfig.as_deref());
    let discovers = source.is_some() && config.discovery == Discovery::Auto;
    let (stance, mut election) = (watch::Sender::new(Stance::default()), JoinSet::new());
    let access = Access { credentials: credentials.clone(), plan: plan.subscribe() };
    if let Some(vip) = config.floating_vip {
        let (inbox, api) = (inbox.clone(), source.is_some().then(|| access.clone()));
        let tell = move |news| inbox.send(Message::Floating(news));
        election.spawn_local(Candidate::new(vip, config.interface.clone(), stance.subscribe(), api, tell).run());
    }
    if let Some(mut source) = source {
        // Before the first probe, so that no backend is trusted for want of the CA.
        source.refresh(&current).await;
        tokio::spawn(source.follow(current));
        if discovers {
            let inbox = inbox.clone();
            tokio::task::spawn_local(endpoints::follow(access.clone(), move |report| {
                inbox.send(Message::Discovered(report))
            }));
        }
        if config.calico != CalicoMode::Never {
            let inbox = inbox.clone();
            let tell = move |summary| inbox.send(Message::Calico(summary));
            tokio::task::spawn_local(
                Keeper::new(access, offer.subscribe(), config.calico == CalicoMode::Always, tell).run(),
            );
        }
    }
    let signals = inbox.clone();
    let agent = Agent {
        started: Instant::now(),
        roster: Roster::new(&config, inbox.clone())?,
        pool: Pool::new(config.dead_after, fastrand::u64(..)),
        sentinels: HashMap::new(),
        dataplanes: Dataplanes::new(&config, pins, Arc::new(move |signal| signals.send(Message::Dataplane(signal)))),
        around: Surroundings::default(),
        serving: false,
        stale: false,
        calico: None,
        metrics: Metrics::new()?,
        config,
        inbox,
        credentials,
        plan,
        offer,
        discovers,
        journal,
        stance,
        floating: None,
        floated_away: false,
    };
    Ok((agent, election))
}
