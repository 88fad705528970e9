//! Runs the real dataplanes for a moment, on spare ports and with nothing pinned, and then removes them.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, anyhow, bail};
use lb_core::{
    frontends::vip::{Inheritance, Lifecycle, VipReason, VipStatus},
    model::{Dataplane, PlanEntry, VipState},
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};

use crate::{
    config::{Config, Dirs},
    control::schema::Vip,
    dataplane::{DataplaneReport, Dataplanes, Environment, Inspector, Pinning, Scope, ebpf::pins},
    host::own::OwnObjects,
    state::lock::{Lock, create_private_dir},
};

/// This is long enough for a slow load, a failed self-test, and a self-test of the proxy.
const TIME_LIMIT: Duration = Duration::from_secs(30);

/// The node's lock, which keeps an agent from starting during the trial. It leaves no directory behind.
pub struct TrialLock {
    /// The deepest directories come first.
    created: Vec<PathBuf>,
    lock: Option<Lock>,
}

impl TrialLock {
    /// Returns None if an agent has the lock.
    pub fn take(dirs: &Dirs) -> Option<Self> {
        let missing =
            |dir: &Path| dir.ancestors().take_while(|dir| !dir.exists()).map(PathBuf::from).collect::<Vec<_>>();
        let created = [missing(&dirs.state), missing(&dirs.pins)].concat();
        // A directory that this user cannot make is one in which no agent of this user's can be starting.
        let _ = create_private_dir(&dirs.state);
        let _ = pins::prepare(&dirs.pins);
        Some(Self { lock: Some(Lock::take(dirs)?), created })
    }
}

impl Drop for TrialLock {
    fn drop(&mut self) {
        for dir in &self.created {
            let _ = fs::remove_dir(dir);
        }
        self.lock = None;
    }
}

fn on_spare_ports(config: &Config) -> Result<Config> {
    let vips = config.local_vips();
    let spares = vips.iter().map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).collect::<Result<Vec<_>, _>>()?;
    let moved = |(vip, spare): (&SocketAddr, &TcpListener)| Ok(SocketAddr::new(vip.ip(), spare.local_addr()?.port()));
    let given_vips = vips.iter().zip(&spares).map(moved).collect::<Result<_>>()?;
    // A trial would cut this node off from the floating VIP's real holder.
    Ok(Config { given_vips, floating: Config::default().floating, ..config.clone() })
}

/// Returns the node-local VIPs in their order, each as it ended.
pub async fn run(config: &Config, plan: &[PlanEntry], _lock: TrialLock) -> Result<Vec<Vip>> {
    let config = on_spare_ports(config)?;
    let mut lifecycle = config.for_node().lifecycle(fastrand::u64(..));
    lifecycle.set_plan(plan);
    lifecycle.start(|_| Inheritance::Nothing);
    let (sender, mut reports) = mpsc::unbounded_channel();
    let mut dataplanes = Dataplanes::start(Environment {
        scope: Scope::Only(config.given_vips.iter().map(SocketAddr::ip).collect()),
        config,
        pinning: Pinning::Unpinned(None),
        own: OwnObjects::default(),
        inspector: Inspector::default(),
        report: Arc::new(move |report| drop(sender.send(report))),
        runtime: tokio::runtime::Handle::current(),
    })?;
    let result = tokio::select! {
        result = drive(&mut lifecycle, &mut dataplanes, &mut reports) => result,
        _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
    };
    // An eBPF dataplane that is not pinned removes itself.
    dataplanes.stop(|dataplane| dataplane == Dataplane::Proxy).await;
    result
}

async fn drive(
    lifecycle: &mut Lifecycle,
    dataplanes: &mut Dataplanes,
    reports: &mut mpsc::UnboundedReceiver<DataplaneReport>,
) -> Result<Vec<Vip>> {
    let has_result = |vip: &VipStatus| {
        let has_failed = vip.reasons.iter().any(|reason| matches!(reason, VipReason::SelfTestFailed(_)));
        vip.state != VipState::Unproven || has_failed
    };
    let started = Instant::now();
    loop {
        let now = started.elapsed();
        for action in lifecycle.poll(now) {
            dataplanes.perform(action);
        }
        if let Some(cause) = lifecycle.fatal_fault() {
            bail!("{cause}");
        }
        let vips = lifecycle.status();
        if vips.iter().all(has_result) || now >= TIME_LIMIT {
            return Ok(vips.iter().map(Into::into).collect());
        }
        tokio::select! {
            Some(report) = reports.recv() => {
                if let DataplaneReport::Lifecycle(event) = report {
                    lifecycle.handle_event(event, started.elapsed());
                }
            }
            () = sleep_until(started + lifecycle.deadline(now).unwrap_or(TIME_LIMIT).min(TIME_LIMIT)) => {}
        }
    }
}
