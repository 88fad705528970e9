//! Starting and stopping the agent.

use std::{fs, sync::Arc, time::Duration};

use anyhow::Result;
use lb_core::{
    backends::membership::Cache,
    node::{Input, Node, NodeConfig, Now},
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    task::spawn_local,
    time::{Instant, interval, sleep, timeout},
};
use tracing::{info, warn};

use super::{
    Agent,
    api::ApiLinks,
    control_server, health_server,
    message::{Inbox, Message},
    metrics::Metrics,
    probers::Probers,
    queries::Queries,
    recorder::Recorder,
    reload,
    resolvers::Resolvers,
    systemd,
};
use crate::{
    config::{Config, DataplaneChoice, Settings},
    control,
    dataplane::{Dataplanes, Environment, Inspector, Pinning, Scope, ebpf::pins, inventory},
    floating::FloatingVip,
    host::{HostMonitor, own::OwnObjects},
    kube::credentials::CredentialSource,
    state::{
        cache, history,
        lock::{Lock, create_private_dir},
    },
    sys::{raw, thread::RuntimeThread},
    text::since_1970,
};

/// By then a start is over.
const RELEASE_CODE_AFTER: Duration = Duration::from_secs(10);
const RELEASE_MEMORY_INTERVAL: Duration = Duration::from_secs(30);
/// At a stop, the disk gets this long to take the cache, and as long for the history.
const LAST_SAVE_TIMEOUT: Duration = Duration::from_secs(1);

pub async fn run(config: Config, settings: Settings) -> Result<()> {
    let hangups = signal(SignalKind::hangup())?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut stop = std::pin::pin!(async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        systemd::forget_failures();
    });
    let dirs = config.dirs.clone();
    let (_lock, pinning) = tokio::select! {
        lock = wait_for_lock(&config) => lock,
        () = &mut stop => return Ok(()),
    };
    info!("apiserver-lb {} is starting", env!("CARGO_PKG_VERSION"));
    let (sender, messages) = mpsc::unbounded_channel();
    let (mut agent, _host_thread) = new_agent(config, pinning, Inbox(sender))?;
    agent.recorder.record_agent("started", Some(format!("version {}", env!("CARGO_PKG_VERSION"))));
    start_servers(&agent);
    spawn_local(reload::follow(settings, hangups, agent.inbox.clone()));
    tokio::spawn(release_memory());
    let result = tokio::select! {
        result = agent.run(messages) => result,
        () = stop => Ok(()),
    };
    shut_down(agent, result.as_ref().err()).await;
    // Either may be absent, and the pin directory stays while it holds anything.
    let _ = fs::remove_file(dirs.state.join(control::SOCKET));
    let _ = fs::remove_dir(&dirs.pins);
    result.inspect(|()| info!("stopped"))
}

async fn wait_for_lock(config: &Config) -> (Lock, Pinning) {
    systemd::back_off_after_failures().await;
    let dirs = &config.dirs;
    let mut has_logged = false;
    loop {
        // If this fails, so does binding the control socket, which says so.
        let has_state_dir = create_private_dir(&dirs.state).is_ok();
        let can_pin = config.dataplane != DataplaneChoice::Proxy && pins::prepare(&dirs.pins).is_ok();
        // `lbctl doctor` removes the directories that it made, and a lock on a missing one would guard nothing.
        let still_exist = || (!has_state_dir || dirs.state.exists()) && (!can_pin || dirs.pins.exists());
        if let Some(lock) = Lock::take(dirs).filter(|_| still_exist()) {
            let root = dirs.pins.clone();
            return (lock, if can_pin { Pinning::Pinned(root) } else { Pinning::Unpinned(Some(root)) });
        }
        if !std::mem::replace(&mut has_logged, true) {
            let status = "another agent, or lbctl, is working on this node; waiting for it to stop";
            info!("{status}");
            // That may take for ever, and must not hold up the boot.
            systemd::report_running(status);
        }
        systemd::feed_watchdog();
        sleep(Duration::from_millis(50)).await;
    }
}

/// Returns the agent, and the thread on which it watches the host.
fn new_agent(config: Config, pinning: Pinning, inbox: Inbox) -> Result<(Agent, RuntimeThread)> {
    let environment = Environment {
        config: config.clone(),
        pinning,
        scope: Scope::Everything,
        own: OwnObjects::default(),
        inspector: Inspector::default(),
        report: Arc::new(inbox.reporter(Message::Dataplane)),
        runtime: tokio::runtime::Handle::current(),
    };
    let (for_inventory, report) = (environment.clone(), inbox.reporter(Input::Inventory));
    tokio::task::spawn_blocking(move || report(inventory::take(&for_inventory)));

    let cache = cache::read(&config.dirs.state).unwrap_or_else(|error| {
        warn!("{error:#}; starting from the seeds");
        Cache::default()
    });
    let source = CredentialSource::find(config.kubeconfig.as_deref());
    let has_credentials = source.is_some();
    let now = Now { uptime: Duration::ZERO, since_1970: since_1970() };
    let node = Node::new(NodeConfig { has_credentials, ..config.for_node() }, cache, fastrand::u64(..), now);
    let (api, metrics) = (ApiLinks::start(&config, source, node.former_drains(), &inbox), Metrics::new()?);
    let (host, host_thread) = HostMonitor::start(&config, environment.own.clone(), inbox.reporter(Message::Input))?;
    let agent = Agent {
        node,
        started: Instant::now(),
        dataplanes: Dataplanes::start(environment)?,
        probers: Probers::new(inbox.clone(), api.credentials.clone(), metrics.clone(), config.vips()),
        resolvers: Resolvers::default(),
        host,
        floating: FloatingVip::start(
            &config,
            has_credentials.then(|| api.access()),
            inbox.reporter(Message::Floating),
        )?,
        api,
        recorder: Recorder::new(history::Writer::start(config.dirs.state.clone())?, metrics),
        cache_writer: cache::Writer::start(config.dirs.state.clone())?,
        drain_replies: Vec::new(),
        config,
        inbox,
    };
    Ok((agent, host_thread))
}

async fn shut_down(mut agent: Agent, error: Option<&anyhow::Error>) {
    // The floating VIP is handed over first, while this node can still serve it.
    agent.floating = None;
    agent.recorder.record_agent("stopped", error.map(|error| format!("{error:#}")));
    let shutdown = agent.node.shut_down();
    if let Some(cache) = shutdown.unsaved_cache {
        let _ = timeout(LAST_SAVE_TIMEOUT, agent.cache_writer.save(cache)).await;
    }
    let _ = timeout(LAST_SAVE_TIMEOUT, agent.recorder.history.flush()).await;
    agent.dataplanes.stop(|dataplane| shutdown.remove.contains(&dataplane)).await;
}

fn start_servers(agent: &Agent) {
    let Config { dirs, health_addr, .. } = &agent.config;
    let queries = Queries {
        inbox: agent.inbox.clone(),
        host: agent.host.clone(),
        inspector: agent.dataplanes.environment.inspector.clone(),
        metrics: agent.recorder.metrics.clone(),
        dirs: dirs.clone(),
    };
    match control_server::bind(&dirs.state) {
        Ok(listener) => {
            drop(tokio::spawn(control_server::serve(listener, queries.clone(), agent.recorder.watchers.clone())))
        }
        Err(error) => warn!("cannot write in {}: {error}; lbctl will see only the pinned maps", dirs.state.display()),
    }
    let pinged = queries.clone();
    spawn_local(systemd::keep_watchdog_fed(async move || pinged.ping().await.is_ok()));
    tokio::spawn(health_server::serve(*health_addr, queries));
}

/// The start leaves code mapped that never runs again. A burst of connections, or a dump of a flow table, leaves freed memory.
async fn release_memory() {
    sleep(RELEASE_CODE_AFTER).await;
    raw::release_code();
    let mut ticks = interval(RELEASE_MEMORY_INTERVAL);
    loop {
        ticks.tick().await;
        let _ = tokio::task::spawn_blocking(raw::release_memory).await;
    }
}
