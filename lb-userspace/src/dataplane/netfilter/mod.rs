//! The netfilter dataplane. It serves the `kubernetes` Service beside kube-proxy, and intercepted endpoints where the
//! connect hook cannot. What it should do is decided in `lb_core::frontends::netfilter`.

mod rules;
mod segments;
mod table;
mod trial;
mod views;
mod watch;

use std::{collections::BTreeMap, io, net::SocketAddr, sync::mpsc, thread, time::Duration};

use anyhow::{Context, Result};
use lb_core::{
    frontends::netfilter::{Apply, Event, Failure, Plan, Target, Watching},
    model::Time,
};
use tracing::{debug, warn};

use self::{rules::Section, table::Written, trial::Trial};
pub use self::{table::Untracked, watch::SharedWatch};
use super::worker::{DataplaneReport, Job, Reporter};
use crate::sys::{monotonic_ns, nflog::Log, nftables::Family};

fn now() -> Time {
    Duration::from_nanos(monotonic_ns())
}

pub fn spawn(watch: SharedWatch, report: Reporter) -> io::Result<mpsc::Sender<Job>> {
    let (sender, jobs) = mpsc::channel();
    let tables = Family::ALL.map(|family| (family, None)).into();
    let worker = Worker { watch, report, trial: None, has_log: false, tables, bypassed_by: None };
    thread::Builder::new().name("netfilter-worker".into()).spawn(move || worker.run(jobs))?;
    Ok(sender)
}

/// Removes our tables, and returns whether there was one.
pub fn remove_tables() -> Result<bool> {
    let present: Vec<_> = Family::ALL
        .into_iter()
        .flat_map(|family| [rules::table(family), Untracked::table(family)])
        .filter(|&it| table::exists(it))
        .collect();
    present.iter().copied().try_for_each(table::remove).map(|()| !present.is_empty())
}

fn refusal(error: anyhow::Error) -> Failure {
    Failure::Kernel(format!("{error:#}"))
}

struct Worker {
    watch: SharedWatch,
    report: Reporter,
    trial: Option<Trial>,
    /// A thread reads the log. The table belongs to the process that does.
    has_log: bool,
    /// The families that may have a table. With None it is an earlier agent's, or in an unknown state.
    tables: BTreeMap<Family, Option<Written>>,
    bypassed_by: Option<&'static str>,
}

impl Worker {
    fn run(mut self, jobs: mpsc::Receiver<Job>) {
        for job in jobs {
            match job {
                Job::Netfilter(apply) => {
                    let results = self.apply(&apply);
                    (self.report)(DataplaneReport::Netfilter(Event::Applied(results)));
                }
                Job::Reset { selector, reply } => drop(reply.send(self.watch.reset(&selector))),
                Job::SendKeepalives(backend) => {
                    if let Err(error) = self.watch.send_keepalives(backend) {
                        debug!(%backend, "cannot send keepalives on the netfilter dataplane: {error:#}");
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

    fn apply(&mut self, Apply { plans, check }: &Apply) -> Vec<(SocketAddr, Result<Watching, Failure>)> {
        self.watch.keep_only(plans);
        let mut failures = BTreeMap::new();
        for plan in plans.iter().filter(|plan| plan.target == Target::Service) {
            if check.contains(&plan.address) || !self.watch.has(plan.address) {
                let checked = self.check_service(plan).unwrap_or_else(|error| Some(refusal(error)));
                failures.extend(checked.map(|failure| (plan.address, failure)));
            }
        }
        // An address that is followed stays in the table when its check fails.
        let served: Vec<_> =
            plans.iter().filter(|plan| self.watch.has(plan.address) || !failures.contains_key(&plan.address)).collect();
        for family in Family::ALL {
            let is_of_family = |plan: &&Plan| Family::of(plan.address) == family;
            let served: Vec<_> = served.iter().copied().filter(is_of_family).collect();
            if !plans.iter().any(|plan| is_of_family(&plan)) {
                self.remove(family);
            } else if !served.is_empty()
                && let Err(failure) = self.serve(family, &served).map_err(refusal)
            {
                failures.extend(served.iter().map(|plan| (plan.address, failure.clone())));
            }
        }
        let mut result = |plan: &Plan| {
            failures.remove(&plan.address).map_or(Ok(()), Err)?;
            if plan.target == Target::Endpoint && check.contains(&plan.address) {
                self.trial().and_then(|trial| trial.check_endpoint(plan)).map_err(refusal)?;
            }
            let bypassed_by = self.bypassed_by.filter(|_| plan.target == Target::Service);
            Ok(Watching { is_complete: self.watch.advance(plan.address), bypassed_by })
        };
        plans.iter().map(|plan| (plan.address, result(plan))).collect()
    }

    fn trial(&mut self) -> Result<&mut Trial> {
        let trial = self.trial.take().map_or_else(Trial::new, Ok)?;
        Ok(self.trial.insert(trial))
    }

    fn check_service(&mut self, plan: &Plan) -> Result<Option<Failure>> {
        self.bypassed_by = trial::translating_cni()?;
        let is_translated = self.trial()?.is_translated(plan)?;
        Ok((!is_translated).then(|| self.bypassed_by.map_or(Failure::NotTranslated, Failure::TranslatedBy)))
    }

    fn remove(&mut self, family: Family) {
        let is_ours = || self.has_log || Log::bind(rules::LOG_GROUP).is_ok();
        if self.tables.remove(&family).is_some()
            && table::exists(rules::table(family))
            && is_ours()
            && let Err(error) = table::remove(rules::table(family))
        {
            warn!("{error:#}");
        }
    }

    fn serve(&mut self, family: Family, plans: &[&Plan]) -> Result<()> {
        if !self.has_log {
            let what = || {
                format!(
                    "cannot read netfilter's log group {}, which needs the capability NET_ADMIN, the module nfnetlink_log and no other reader",
                    rules::LOG_GROUP
                )
            };
            let (log, watch) = (Log::bind(rules::LOG_GROUP).with_context(what)?, self.watch.clone());
            thread::Builder::new().name("netfilter-log".into()).spawn(move || watch.read(&log))?;
            self.has_log = true;
        }
        let sections = plans.iter().map(|plan| self.section(plan)).collect::<Result<_>>()?;
        let (before, watch) = (self.tables.insert(family, None).flatten(), self.watch.clone());
        let Trial { injector, nftables, .. } = self.trial()?;
        let written = table::update(family, sections, before, nftables, injector, &watch)?;
        self.tables.insert(family, Some(written));
        Ok(())
    }

    fn section(&mut self, plan: &Plan) -> Result<Section> {
        let (watch, address) = (self.watch.clone(), plan.address);
        watch.follow(plan, &self.report)?;
        if plan.avoided().next().is_none() {
            return Ok(Section::new(plan, BTreeMap::new()));
        }
        for client in watch.with(address, |watch| watch.connections.clients.start_trials(now())).unwrap_or_default() {
            let is_masqueraded = self.trial()?.is_masqueraded(client, plan);
            watch.with(address, |watch| watch.connections.clients.record(client, is_masqueraded, now()));
        }
        Ok(Section::new(plan, watch.with(address, |watch| watch.connections.clients.known()).unwrap_or_default()))
    }
}
