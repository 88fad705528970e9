//! Feeds [`Connections`] from the log and from conntrack, and carries out what it asks for.

use std::{
    collections::BTreeMap,
    io,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow};
use lb_core::{
    backends::pool::Sample,
    frontends::service::{
        Event, ServicePlan,
        connections::{Action, Connection, Connections, Injection, MOST_CONNECTIONS, Translation},
    },
    model::{Dataplane, Time},
};
use tracing::debug;

use super::{now, rules, segments};
use crate::{
    control::schema::{Flow, TableUse},
    dataplane::{
        inject::{Injector, Segment},
        worker::{Candidate, DataplaneReport, FlowKey, FlowSelector, Reporter, ResetOutcome, sample_id},
    },
    sys::{
        conntrack::{Conntrack, Entry, Phase},
        nflog::{Log, Logged},
        thread::cpu_time,
    },
};

/// Reading the log takes at most one part in this many of a core, whatever the pods send.
const CPU_SHARE: u32 = 10;
const CPU_BETWEEN_RESTS: Duration = Duration::from_millis(10);
const LONGEST_WAIT: Duration = Duration::from_secs(1);

pub(super) struct Watch {
    pub connections: Connections,
    /// When the log last showed that the table is in place.
    pub heartbeat_at: Option<Time>,
    conntrack: Conntrack,
    injector: Injector,
    report: Reporter,
}

/// This holds None while no table is in place.
#[derive(Clone, Default)]
pub struct SharedWatch(Arc<Mutex<Option<Watch>>>);

fn translation(entry: Entry) -> Option<Translation> {
    let Entry { source, server: backend, dialled, phase, .. } = entry;
    (phase != Phase::Ended && backend != dialled).then_some(Translation {
        backend,
        source,
        is_connecting: phase == Phase::Connecting,
    })
}

impl Watch {
    pub fn new(plan: ServicePlan, report: Reporter) -> io::Result<Self> {
        let (conntrack, injector) = (Conntrack::open()?, Injector::default());
        Ok(Self { connections: Connections::new(plan), heartbeat_at: None, conntrack, injector, report })
    }

    fn handle_logged(&mut self, Logged { prefix, headers }: &Logged, now: Time) {
        if prefix == rules::HEARTBEAT.as_bytes() {
            self.heartbeat_at = Some(now);
        } else if let Some(segment) = segments::parse(headers, prefix == rules::FROM_CLIENT.as_bytes()) {
            self.connections.handle_segment(&segment, now);
        }
    }

    fn perform(&mut self, action: Action, shared: &SharedWatch) -> Result<()> {
        let service = self.connections.plan.address;
        match action {
            Action::List => {
                let shared = shared.clone();
                let listing = thread::Builder::new().name("conntrack".into()).spawn(move || shared.list(service));
                listing.inspect_err(|_| self.connections.handle_gap())?;
            }
            Action::LookUp(client) => {
                let entry = self.conntrack.get(client, service)?;
                self.connections.handle_lookup(client, entry.and_then(translation), now());
            }
            Action::Inject(client, Injection::Reset { seq }) => {
                self.injector.send(service, client, Segment::Reset { seq })?
            }
            Action::Inject(client, Injection::Keepalive { seq, ack }) => {
                self.injector.send(service, client, Segment::Keepalive { seq, ack })?
            }
            Action::Untranslate(client) => self.conntrack.delete(client, service)?,
            Action::Report(backend, event) => (self.report)(DataplaneReport::Evidence(backend, event)),
            Action::ReportNewClient => (self.report)(DataplaneReport::Service(Event::NewClient)),
        }
        Ok(())
    }

    /// Goes on after an error, and returns the first.
    fn perform_all(&mut self, actions: Vec<Action>, shared: &SharedWatch) -> Result<()> {
        let results: Vec<_> = actions.into_iter().map(|action| self.perform(action, shared)).collect();
        results.into_iter().collect()
    }
}

impl SharedWatch {
    pub(super) fn lock(&self) -> MutexGuard<'_, Option<Watch>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn with<T>(&self, work: impl FnOnce(&mut Watch) -> T) -> Option<T> {
        self.lock().as_mut().map(work)
    }

    /// This runs for as long as the process does.
    pub(super) fn read(&self, log: &Log) {
        let (mut deadline, mut rested_at, mut cpu_before) = (Time::ZERO, now(), cpu_time());
        loop {
            let received = log.receive(deadline.saturating_sub(now()).min(LONGEST_WAIT));
            deadline = self
                .with(|watch| {
                    let now = now();
                    match received {
                        Ok(packets) => packets.iter().for_each(|logged| watch.handle_logged(logged, now)),
                        // The log has overflowed, which only our rules can make it do.
                        Err(_) => {
                            watch.heartbeat_at = Some(now);
                            watch.connections.handle_gap();
                        }
                    }
                    self.advance(watch)
                })
                .unwrap_or(Time::MAX);
            let used = cpu_time().saturating_sub(cpu_before);
            if used >= CPU_BETWEEN_RESTS {
                thread::sleep((rested_at + used * CPU_SHARE).saturating_sub(now()));
                (rested_at, cpu_before) = (now(), cpu_time());
            }
        }
    }

    /// Does everything that is due, and returns the next deadline.
    pub(super) fn advance(&self, watch: &mut Watch) -> Time {
        loop {
            let actions = watch.connections.poll(now());
            if actions.is_empty() {
                return watch.connections.deadline();
            }
            if let Err(error) = watch.perform_all(actions, self) {
                debug!("cannot follow a connection of the Service: {error:#}");
            }
        }
    }

    fn list(&self, service: SocketAddr) {
        let entries = Conntrack::open().and_then(|conntrack| conntrack.list(service));
        let entries = entries.inspect_err(|error| debug!("cannot list conntrack's table: {error}")).ok();
        let open = |entry: Entry| Some((entry.client, translation(entry)?));
        let listed = entries.map(|entries| entries.into_iter().filter_map(open).collect());
        self.with(|watch| watch.connections.handle_listing(listed, now()));
    }

    pub(super) fn reset(&self, selector: &FlowSelector) -> ResetOutcome {
        let reset = |watch: &mut Watch| {
            let (vip, connections) = (watch.connections.plan.address, &mut watch.connections);
            let is_chosen = |&(_, backend, it): &(_, _, &Connection)| {
                let id = sample_id(Dataplane::Netfilter, it.id);
                selector.has_connection(&Candidate { vip, backend, id, is_connecting: it.is_connecting() })
            };
            let chosen: Vec<_> = connections.iter().filter(is_chosen).map(|(client, ..)| client).collect();
            if !chosen.is_empty()
                && !selector.backend().is_some_and(|backend| connections.plan.has_better_than(backend))
            {
                return ResetOutcome { count: 0, error: Some(anyhow!("the Service lists no better backend")) };
            }
            let resets: Vec<_> = chosen.into_iter().map(|client| connections.reset(client, now())).collect();
            let count = resets.iter().filter(|actions| !actions.is_empty()).count() as u64;
            ResetOutcome { count, error: watch.perform_all(resets.concat(), self).err() }
        };
        self.with(reset).unwrap_or_default()
    }

    pub(super) fn send_keepalives(&self, backend: SocketAddr) -> Result<()> {
        self.with(|watch| watch.perform_all(watch.connections.keepalives(backend), self)).unwrap_or(Ok(()))
    }

    pub fn counts(&self) -> BTreeMap<SocketAddr, u64> {
        let mut counts = BTreeMap::new();
        self.with(|watch| {
            watch.connections.iter().for_each(|(_, backend, _)| *counts.entry(backend).or_default() += 1)
        });
        counts
    }

    pub fn table_use(&self) -> Option<TableUse> {
        let used = self.with(|watch| watch.connections.iter().count() as u64)?;
        Some(TableUse { dataplane: Dataplane::Netfilter, used, capacity: MOST_CONNECTIONS as u64 })
    }

    pub fn heard_at(&self, backend: SocketAddr) -> Option<Time> {
        self.with(|watch| watch.connections.heard_at(backend))?
    }

    pub fn flows(&self) -> Vec<Flow> {
        let flow = |service, (client, backend, it): (_, _, &Connection)| Flow {
            dataplane: Dataplane::Netfilter,
            client,
            vip: Some(service),
            backend,
            source: it.source.unwrap_or(client),
            state: if it.is_connecting() {
                "connecting"
            } else if it.is_closing() {
                "closing"
            } else {
                "established"
            }
            .into(),
            age_seconds: it.opened_at.map(|at| now().saturating_sub(at).as_secs()),
        };
        let all = |Watch { connections, .. }: &mut Watch| {
            connections.iter().map(|it| flow(connections.plan.address, it)).collect()
        };
        self.with(all).unwrap_or_default()
    }

    pub(in crate::dataplane) fn samples(&self, only: Option<&[FlowKey]>) -> Vec<(FlowKey, Sample)> {
        let sample = |(client, backend, it): (_, _, &Connection)| {
            let sample = Sample { id: sample_id(Dataplane::Netfilter, it.id), ..it.sample(backend) };
            (!it.is_connecting()).then_some((FlowKey::Client(client), sample))
        };
        let all = |Watch { connections, .. }: &mut Watch| {
            let find = |key: &FlowKey| if let FlowKey::Client(client) = key { connections.get(*client) } else { None };
            match only {
                Some(keys) => keys.iter().filter_map(find).filter_map(sample).collect(),
                None => connections.iter().filter_map(sample).collect(),
            }
        };
        self.with(all).unwrap_or_default()
    }
}
