//! Starting and stopping the agent.

use std::{fs, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Result;
use lb_core::{
    membership::{self, Cache, Membership},
    pool::{Disconnects, Pool},
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, oneshot, watch},
    task::spawn_local,
    time::{Instant, interval, sleep, timeout},
};
use tracing::{info, warn};

use super::{
    Agent, control_server,
    discovery::Sources,
    health_server,
    journal::Journal,
    message::{Inbox, Message},
    metrics::Metrics,
    probers::Probers,
    queries::Queries,
    reload, systemd,
};
use crate::{
    config::{CalicoMode, Config, DataplaneChoice, Discovery, Settings},
    control,
    dataplane::{Dataplanes, Environment, Inspector, Pinning, Scope, ebpf::pins, inventory::Inventory},
    floating::{self, Candidacy},
    host::{HostMonitor, own::OwnObjects},
    kube::{
        calico::keeper::Keeper,
        credentials::{CredentialSource, Credentials},
        drains, endpoints,
    },
    state::{
        cache, history,
        lock::{Lock, create_private_dir},
    },
    sys::{raw, thread::RuntimeThread},
    text::since_1970,
};

const RELEASE_MEMORY_INTERVAL: Duration = Duration::from_secs(30);
/// Forwarding needs no credentials, so the start waits no longer than this for their disk.
const FIRST_CREDENTIALS_TIMEOUT: Duration = Duration::from_secs(1);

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
    let current = watch::Sender::new(None);
    let source = CredentialSource::find(config.kubeconfig.as_deref());
    let source = source.map(|source| source.with_known_hosts(config.known_hosts()));
    let (mut agent, _host_thread) = new_agent(config, pinning, Inbox(sender), &current, source.is_some())?;
    agent.journal.record_agent("started", Some(format!("version {}", env!("CARGO_PKG_VERSION"))));
    start_servers(&agent);
    let announcer = start_announcer(&agent, source.is_some())?;
    let has_credentials = source.is_some();
    if let Some(source) = source {
        start_api_users(&agent, source, current).await;
    }
    agent.start_lookups(has_credentials);
    spawn_local(reload::follow(settings, hangups, agent.inbox.clone()));
    tokio::spawn(release_memory());
    let result = tokio::select! {
        result = agent.run(messages) => result,
        () = stop => Ok(()),
    };
    // The floating VIP is handed over first, while this node can still serve it.
    drop(announcer);
    agent.journal.record_agent("stopped", result.as_ref().err().map(|error| format!("{error:#}")));
    agent.stop(result.is_err()).await;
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
            systemd::set_status(status);
            // That may take for ever, and must not hold up the boot.
            systemd::report_started();
        }
        systemd::feed_watchdog();
        sleep(Duration::from_millis(50)).await;
    }
}

/// Returns the agent, and the thread on which it watches the host.
fn new_agent(
    config: Config,
    pinning: Pinning,
    inbox: Inbox,
    credentials: &watch::Sender<Option<Arc<Credentials>>>,
    has_credentials: bool,
) -> Result<(Agent, RuntimeThread)> {
    let environment = Environment {
        config: config.clone(),
        pinning,
        scope: Scope::Everything,
        own: OwnObjects::default(),
        inspector: Inspector::default(),
        report: Arc::new(inbox.reporter(Message::Dataplane)),
        runtime: tokio::runtime::Handle::current(),
    };
    let (for_inventory, report) = (environment.clone(), inbox.reporter(Message::Inventory));
    tokio::task::spawn_blocking(move || report(Inventory::take(&for_inventory)));

    let discovery = match config.discovery {
        Discovery::Off => membership::BackendSource::Off,
        Discovery::Auto if has_credentials => membership::BackendSource::Api,
        Discovery::Auto => membership::BackendSource::CacheOnly,
    };
    let cache = cache::read(&config.dirs.state).unwrap_or_else(|error| {
        warn!("{error:#}; starting from the seeds");
        Cache::default()
    });
    let (mut membership, mut sources) = (Membership::new(config.vips(), discovery, cache), Sources::new(inbox.clone()));
    membership.set_wall_clock(since_1970(), Duration::ZERO);
    if !has_credentials {
        membership.handle_event(membership::Event::ClusterDrains(Default::default()), Duration::ZERO);
        membership.handle_event(membership::Event::FormerDrains(Default::default()), Duration::ZERO);
    }
    for event in sources.set_seeds(&config.seeds) {
        membership.handle_event(event, Duration::ZERO);
    }
    let mut pool = Pool::new(config.dead_after, fastrand::u64(..));
    pool.set_preference(config.preference());
    let (host, host_thread) = HostMonitor::start(&config, environment.own.clone(), inbox.reporter(Message::Host))?;
    let agent = Agent {
        started: Instant::now(),
        membership,
        pool,
        lifecycle: config.lifecycle(),
        interceptor: config.interceptor(),
        disconnects: Disconnects::new(fastrand::u64(..)),
        credentials: credentials.subscribe(),
        follows_api: discovery == membership::BackendSource::Api,
        sources,
        probers: Probers::new(
            inbox.clone(),
            credentials.subscribe(),
            config.vips().iter().map(SocketAddr::ip).collect(),
        ),
        host,
        dataplanes: Dataplanes::start(environment.clone())?,
        environment,
        cache_writer: cache::Writer::start(config.dirs.state.clone())?,
        journal: Journal::new(history::Writer::start(config.dirs.state.clone())?),
        metrics: Metrics::new()?,
        members: Vec::new(),
        inventory: None,
        host_state: None,
        floating: None,
        calico_summary: None,
        watches_drains: false,
        drain_warnings: Vec::new(),
        settings_problem: None,
        drain_replies: Vec::new(),
        saves_in_flight: 0,
        unit_status: None,
        plan: watch::Sender::default(),
        endpoints: watch::Sender::default(),
        known_hosts: watch::Sender::new(config.known_hosts()),
        proven_vips: watch::Sender::default(),
        candidacy: watch::Sender::new(Candidacy::new(&config.floating)),
        config,
        inbox,
    };
    Ok((agent, host_thread))
}

fn start_servers(agent: &Agent) {
    let Config { dirs, health_addr, .. } = &agent.config;
    let queries = Queries {
        inbox: agent.inbox.clone(),
        host: agent.host.clone(),
        inspector: agent.environment.inspector.clone(),
        metrics: agent.metrics.clone(),
        pin_root: dirs.pins.clone(),
    };
    match control_server::bind(&dirs.state) {
        Ok(listener) => {
            drop(tokio::spawn(control_server::serve(listener, queries.clone(), agent.journal.changes.clone())))
        }
        Err(error) => warn!("cannot write in {}: {error}; lbctl will see only the pinned maps", dirs.state.display()),
    }
    let pinged = queries.clone();
    spawn_local(systemd::keep_watchdog_fed(async move || pinged.ping().await.is_ok()));
    tokio::spawn(health_server::serve(*health_addr, queries));
}

fn start_announcer(agent: &Agent, has_credentials: bool) -> Result<Option<RuntimeThread>> {
    let (api, report) = (has_credentials.then(|| agent.api_access()), agent.inbox.reporter(Message::Floating));
    Ok(floating::start(&agent.config, agent.candidacy.subscribe(), api, report)?)
}

async fn start_api_users(agent: &Agent, source: CredentialSource, current: watch::Sender<Option<Arc<Credentials>>>) {
    // The credentials are read before the first probe, so that every certificate is checked against the CA.
    let (was_read, first_read) = oneshot::channel();
    tokio::spawn(source.follow(current, agent.known_hosts.subscribe(), was_read));
    let _ = timeout(FIRST_CREDENTIALS_TIMEOUT, first_read).await;
    spawn_local(drains::follow(agent.api_access(), drains::ORDERS, agent.inbox.reporter(Message::Drains)));
    let former_drains = agent.membership.cache().former_drains.clone();
    if !former_drains.is_empty() {
        spawn_local(drains::follow(agent.api_access(), drains::FORMER, agent.inbox.reporter(Message::FormerDrains)));
        spawn_local(drains::migrate_if_allowed(agent.api_access(), former_drains));
    }
    if agent.follows_api {
        spawn_local(endpoints::follow(agent.api_access(), agent.inbox.reporter(Message::Endpoints)));
    }
    if agent.config.calico != CalicoMode::Never {
        let (always, report) =
            (agent.config.calico == CalicoMode::Always, agent.inbox.reporter(Message::CalicoSummary));
        spawn_local(Keeper::new(agent.api_access(), agent.proven_vips.subscribe(), always, report).run());
    }
}

/// A burst of connections, or a dump of a flow table, leaves freed memory behind.
async fn release_memory() {
    let mut ticks = interval(RELEASE_MEMORY_INTERVAL);
    ticks.tick().await;
    loop {
        ticks.tick().await;
        let _ = tokio::task::spawn_blocking(raw::release_memory).await;
    }
}
