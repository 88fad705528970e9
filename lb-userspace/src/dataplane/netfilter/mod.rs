//! The netfilter dataplane, which serves the `kubernetes` Service beside kube-proxy. What it should do is decided in
//! `lb_core::frontends::service`.

mod rules;
mod segments;
mod trial;
mod watch;

use std::{io, net::SocketAddr, sync::mpsc, thread, time::Duration};

use anyhow::{Context, Result};
use lb_core::{
    frontends::service::{Action, Event, Obstacle, Outcome, ServicePlan},
    model::Time,
};
use netlink_sys::protocols::NETLINK_NETFILTER;
use tracing::{debug, info, warn};

pub use self::watch::SharedWatch;
use self::{rules::Steering, trial::Trial, watch::Watch};
use super::{
    inject::{self, Segment},
    worker::{DataplaneReport, Job, Reporter},
};
use crate::sys::{conntrack, monotonic_ns, netlink::Connection, nflog::Log, nftables::Family};

/// A table whose heartbeats have not shown in the log for this long is replaced.
const HEARTBEAT_PATIENCE: Duration = Duration::from_secs(3);

fn now() -> Time {
    Duration::from_nanos(monotonic_ns())
}

pub fn spawn(watch: SharedWatch, report: Reporter) -> io::Result<mpsc::Sender<Job>> {
    let (sender, jobs) = mpsc::channel();
    let worker = Worker {
        watch,
        report,
        sockets: None,
        has_log: false,
        installed: None,
        bypassed_by: None,
        may_have_table: true,
    };
    thread::Builder::new().name("netfilter-worker".into()).spawn(move || worker.run(jobs))?;
    Ok(sender)
}

/// Removes our table of either family, and returns whether there was one.
pub fn remove_tables() -> Result<bool> {
    let families = families_with_table();
    for &family in &families {
        let mut change = rules::table(family).change();
        change.delete_table();
        change
            .commit(&Connection::open(NETLINK_NETFILTER)?)
            .context("cannot remove the nftables table apiserver-lb")?;
    }
    Ok(!families.is_empty())
}

fn families_with_table() -> Vec<Family> {
    // Our table keeps conntrack's module loaded. Without that, asking would only load the module of nftables.
    let Some(netfilter) = conntrack::count().and_then(|_| Connection::open(NETLINK_NETFILTER).ok()) else {
        return Vec::new();
    };
    [Family::Ipv4, Family::Ipv6].into_iter().filter(|&family| rules::table(family).exists(&netfilter)).collect()
}

struct Sockets {
    nftables: Connection,
    trial: Trial,
}

struct Installed {
    service: SocketAddr,
    steering: Steering,
    at: Time,
}

struct Worker {
    watch: SharedWatch,
    report: Reporter,
    sockets: Option<Sockets>,
    /// A thread reads the log. The table belongs to the process that does.
    has_log: bool,
    installed: Option<Installed>,
    /// An earlier agent may have left one.
    may_have_table: bool,
    bypassed_by: Option<&'static str>,
}

impl Worker {
    fn run(mut self, jobs: mpsc::Receiver<Job>) {
        for job in jobs {
            match job {
                Job::Service(Action::Apply { plan, check }) => {
                    let outcome = self
                        .apply(&plan, check)
                        .unwrap_or_else(|error| Outcome::Impossible(Obstacle::Kernel(format!("{error:#}"))));
                    if let Outcome::Impossible(_) = outcome {
                        self.remove();
                    }
                    (self.report)(DataplaneReport::Service(Event::Applied(outcome)));
                }
                Job::Service(Action::Remove) => self.remove(),
                Job::Reset { selector, reply } => drop(reply.send(self.watch.reset(&selector))),
                Job::SendKeepalives(backend) => {
                    if let Err(error) = self.watch.send_keepalives(backend) {
                        debug!(%backend, "cannot send keepalives to the Service's clients: {error:#}");
                    }
                }
                // The table stays at a stop, so that steering lasts through a restart.
                Job::Flush(reply) | Job::Stop { reply, .. } => drop(reply.send(())),
                Job::Apply { .. }
                | Job::Remove { .. }
                | Job::ClearPassOver(_)
                | Job::ForgetNetwork
                | Job::Heartbeat => {}
            }
        }
    }

    fn remove(&mut self) {
        (*self.watch.lock(), self.installed) = (None, None);
        let is_ours = || self.has_log || Log::bind(rules::LOG_GROUP).is_ok();
        if std::mem::take(&mut self.may_have_table)
            && !families_with_table().is_empty()
            && is_ours()
            && let Err(error) = remove_tables()
        {
            warn!("{error:#}");
        }
    }

    fn apply(&mut self, plan: &ServicePlan, check: bool) -> Result<Outcome> {
        if self.installed.as_ref().is_some_and(|installed| installed.service != plan.address) {
            self.remove();
        }
        let mut sockets = match self.sockets.take() {
            Some(sockets) => sockets,
            None => Sockets { trial: Trial::new()?, nftables: Connection::open(NETLINK_NETFILTER)? },
        };
        let outcome = self.apply_with(&mut sockets, plan, check)?;
        self.sockets = Some(sockets);
        Ok(outcome)
    }

    fn apply_with(&mut self, sockets: &mut Sockets, plan: &ServicePlan, check: bool) -> Result<Outcome> {
        if check || self.installed.is_none() {
            self.bypassed_by = trial::translating_cni()?;
            if !sockets.trial.is_translated(plan)? {
                return Ok(Outcome::Impossible(
                    self.bypassed_by.map_or(Obstacle::NotTranslated, Obstacle::TranslatedBy),
                ));
            }
            self.start_watching(plan)?;
        }
        self.watch.with(|watch| watch.connections.plan.clone_from(plan));
        let steering = if plan.steers() { self.steering(&mut sockets.trial, plan)? } else { Steering::default() };

        if self.installed.is_some() && !self.is_table_alive(sockets, plan.address)? {
            info!("the nftables table apiserver-lb has been removed or changed, and is put back");
            self.installed = None;
        }
        self.write(sockets, plan.address, steering)?;
        let is_complete = self.watch.with(|watch| {
            self.watch.advance(watch);
            watch.heartbeat_at.is_some() && watch.connections.is_complete()
        });
        Ok(Outcome::Watching { is_complete: is_complete == Some(true), bypassed_by: self.bypassed_by })
    }

    fn start_watching(&mut self, plan: &ServicePlan) -> Result<()> {
        if !self.has_log {
            let what = || {
                format!(
                    "cannot read netfilter's log group {}, which needs the module nfnetlink_log and no other reader",
                    rules::LOG_GROUP
                )
            };
            let (log, watch) = (Log::bind(rules::LOG_GROUP).with_context(what)?, self.watch.clone());
            thread::Builder::new().name("netfilter-log".into()).spawn(move || watch.read(&log))?;
            self.has_log = true;
        }
        if self.installed.is_none() {
            *self.watch.lock() = Some(Watch::new(plan.clone(), self.report.clone())?);
        }
        Ok(())
    }

    fn steering(&self, trial: &mut Trial, plan: &ServicePlan) -> Result<Steering> {
        for client in self.watch.with(|watch| watch.connections.clients.unknown()).unwrap_or_default() {
            let is_masqueraded = trial.is_masqueraded(client, plan)?;
            self.watch.with(|watch| watch.connections.clients.record(client, is_masqueraded, now()));
        }
        Ok(Steering::new(plan, self.watch.with(|watch| watch.connections.clients.known()).unwrap_or_default()))
    }

    /// Sends a heartbeat. Our rule drops it, but so might another's, and so it must show in the log too.
    fn is_table_alive(&self, sockets: &mut Sockets, service: SocketAddr) -> Result<bool> {
        let seen_at = self.watch.with(|watch| watch.heartbeat_at).flatten().or(self.installed.as_ref().map(|it| it.at));
        Ok(send_heartbeat(sockets, service)? && seen_at.is_some_and(|at| now() < at + HEARTBEAT_PATIENCE))
    }

    fn write(&mut self, sockets: &mut Sockets, service: SocketAddr, steering: Steering) -> Result<()> {
        if self.installed.as_ref().is_some_and(|installed| installed.steering == steering) {
            return Ok(());
        }
        let mut change = rules::table(Family::of(service)).change();
        if self.installed.is_none() {
            rules::install(&mut change, service);
        }
        steering.write(&mut change, Family::of(service));
        self.may_have_table = true;
        change.commit(&sockets.nftables).context(
"cannot write the nftables table apiserver-lb, which needs the modules nf_tables, nft_chain_nat, nft_ct, nft_log, \
 nft_masq, nft_nat and nft_numgen",
)?;
        if self.installed.is_none() {
            self.watch.with(|watch| {
                watch.heartbeat_at = None;
                watch.connections.handle_gap();
            });
            send_heartbeat(sockets, service)?;
        }
        self.installed = Some(Installed { service, steering, at: now() });
        Ok(())
    }
}

/// Returns whether netfilter dropped it.
fn send_heartbeat(sockets: &mut Sockets, service: SocketAddr) -> Result<bool> {
    match sockets.trial.injector.send(service, rules::heartbeat_address(service), Segment::Reset { seq: 0 }) {
        Err(error) if inject::was_dropped(&error) => Ok(true),
        result => result.map(|()| false),
    }
}
