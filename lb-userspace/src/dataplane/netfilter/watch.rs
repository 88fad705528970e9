//! Feeds each address's [`Connections`] from the log and from conntrack, and carries out what they ask for.

use std::{
    collections::{BTreeMap, btree_map},
    io,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow};
use lb_core::{
    frontends::netfilter::{
        Event, Plan, Target,
        connections::{Action, Connection, Connections, Injection, Translation},
    },
    model::{Dataplane, Time},
};
use tracing::debug;

use super::{now, rules, segments};
use crate::{
    dataplane::{
        inject::{Injector, Segment},
        worker::{Candidate, DataplaneReport, FlowSelector, Reporter, ResetOutcome, sample_id},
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
    /// When the log last showed that the address's rules are in place.
    pub heartbeat_at: Option<Time>,
    conntrack: Conntrack,
    report: Reporter,
}

/// The watches by the address that their clients dial.
#[derive(Clone, Default)]
pub struct SharedWatch(Arc<Mutex<BTreeMap<SocketAddr, Watch>>>);

fn translation(entry: Entry) -> Option<Translation> {
    let Entry { source, server: backend, dialled, phase, .. } = entry;
    (phase != Phase::Ended && backend != dialled).then_some(Translation {
        backend,
        source,
        is_connecting: phase == Phase::Connecting,
    })
}

impl Watch {
    /// The rules have only now come into force.
    pub fn restart(&mut self) {
        self.heartbeat_at = None;
        self.connections.handle_gap();
    }

    fn perform(&mut self, action: Action, injector: &mut Injector, shared: &SharedWatch) -> Result<()> {
        let dialled = self.connections.plan.address;
        match action {
            Action::List => {
                let shared = shared.clone();
                let listing = thread::Builder::new().name("conntrack".into()).spawn(move || shared.list(dialled));
                listing.inspect_err(|_| self.connections.handle_gap())?;
            }
            Action::LookUp(client) => {
                let entry = self.conntrack.get(client, dialled)?;
                self.connections.handle_lookup(client, entry.and_then(translation), now());
            }
            Action::Inject(client, Injection::Reset { seq }) => {
                injector.send(dialled, client, Segment::Reset { seq })?
            }
            Action::Inject(client, Injection::Keepalive { seq, ack }) => {
                injector.send(dialled, client, Segment::Keepalive { seq, ack })?
            }
            Action::Untranslate(client) => self.conntrack.delete(client, dialled)?,
            Action::Report(backend, event) => (self.report)(DataplaneReport::Evidence(backend, event)),
            Action::ReportNewClient => (self.report)(DataplaneReport::Netfilter(Event::NewClient)),
        }
        Ok(())
    }

    /// Goes on after an error, and returns the first.
    fn perform_all(&mut self, actions: Vec<Action>, shared: &SharedWatch) -> Result<()> {
        let mut injector = Injector::default();
        let results: Vec<_> = actions.into_iter().map(|action| self.perform(action, &mut injector, shared)).collect();
        results.into_iter().collect()
    }

    /// Does everything that is due, and returns the next deadline.
    fn advance(&mut self, shared: &SharedWatch) -> Time {
        // A listing must not come before the rules do, or it would miss what begins in between.
        while self.heartbeat_at.is_some() {
            let actions = self.connections.poll(now());
            if actions.is_empty() {
                return self.connections.deadline();
            }
            if let Err(error) = self.perform_all(actions, shared) {
                debug!("cannot follow a connection to {}: {error:#}", self.connections.plan.address);
            }
        }
        Time::MAX
    }

    fn reset(&mut self, selector: &FlowSelector, shared: &SharedWatch) -> ResetOutcome {
        let (plan, connections) = (self.connections.plan.clone(), &mut self.connections);
        let is_chosen = |&(_, backend, it): &(_, _, &Connection)| {
            let id = sample_id(Dataplane::Netfilter, it.id);
            selector.has_connection(&Candidate { vip: plan.address, backend, id, is_connecting: it.is_connecting() })
        };
        let chosen: Vec<_> = connections.iter().filter(is_chosen).map(|(client, ..)| client).collect();
        let has_better =
            plan.target == Target::Endpoint || selector.backend().is_some_and(|backend| plan.has_better_than(backend));
        if !chosen.is_empty() && !has_better {
            return ResetOutcome { clients: Vec::new(), error: Some(anyhow!("the Service lists no better backend")) };
        }
        let resets: Vec<_> = chosen.iter().map(|&client| connections.reset(client, now())).collect();
        let were_reset = chosen.into_iter().zip(&resets).filter(|(_, actions)| !actions.is_empty());
        ResetOutcome {
            clients: were_reset.map(|(client, _)| client).collect(),
            error: self.perform_all(resets.concat(), shared).err(),
        }
    }
}

impl SharedWatch {
    pub(super) fn lock(&self) -> MutexGuard<'_, BTreeMap<SocketAddr, Watch>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn with<T>(&self, address: SocketAddr, work: impl FnOnce(&mut Watch) -> T) -> Option<T> {
        self.lock().get_mut(&address).map(work)
    }

    pub(super) fn has(&self, address: SocketAddr) -> bool {
        self.lock().contains_key(&address)
    }

    pub(super) fn keep_only(&self, plans: &[Plan]) {
        self.lock().retain(|&address, _| plans.iter().any(|plan| plan.address == address));
    }

    pub(super) fn follow(&self, plan: &Plan, report: &Reporter) -> io::Result<()> {
        match self.lock().entry(plan.address) {
            btree_map::Entry::Occupied(watch) => watch.into_mut().connections.plan.clone_from(plan),
            btree_map::Entry::Vacant(place) => {
                let (connections, conntrack) =
                    (Connections::new(plan.clone(), fastrand::u64(..1 << 60)), Conntrack::open()?);
                place.insert(Watch { connections, heartbeat_at: None, conntrack, report: report.clone() });
            }
        }
        Ok(())
    }

    /// Does what is due for an address, and returns whether all of its connections are known.
    pub(super) fn advance(&self, address: SocketAddr) -> bool {
        let is_complete = |watch: &mut Watch| {
            watch.advance(self);
            watch.heartbeat_at.is_some() && watch.connections.is_complete()
        };
        self.with(address, is_complete).unwrap_or(false)
    }

    fn handle_logged(&self, Logged { prefix, headers }: &Logged) -> Option<()> {
        let (word, address) = prefix.split_once(' ')?;
        self.with(address.parse().ok()?, |watch| match segments::parse(headers, word == rules::FROM_CLIENT) {
            _ if word == rules::HEARTBEAT => watch.heartbeat_at = Some(now()),
            Some(segment) => watch.connections.handle_segment(&segment, now()),
            None => {}
        })
    }

    /// This runs for as long as the process does.
    pub(super) fn read(&self, log: &Log) {
        let (mut wait, mut rested_at, mut cpu_before) = (LONGEST_WAIT, now(), cpu_time());
        loop {
            match log.receive(wait) {
                Ok(packets) => packets.iter().for_each(|logged| _ = self.handle_logged(logged)),
                // The log has overflowed, which only our rules can make it do.
                Err(_) => self.lock().values_mut().for_each(|watch| {
                    watch.heartbeat_at = Some(now());
                    watch.connections.handle_gap();
                }),
            }
            let deadline = self.lock().values_mut().map(|watch| watch.advance(self)).min();
            let used = cpu_time().saturating_sub(cpu_before);
            if used >= CPU_BETWEEN_RESTS {
                thread::sleep((rested_at + used * CPU_SHARE).saturating_sub(now()));
                (rested_at, cpu_before) = (now(), cpu_time());
            }
            wait = deadline.map_or(LONGEST_WAIT, |at| at.saturating_sub(now()).min(LONGEST_WAIT));
        }
    }

    fn list(&self, dialled: SocketAddr) {
        let entries = Conntrack::open().and_then(|conntrack| conntrack.list(dialled));
        let entries = entries.inspect_err(|error| debug!("cannot list conntrack's table: {error}")).ok();
        let open = |entry: Entry| Some((entry.client, translation(entry)?));
        let listed = entries.map(|entries| entries.into_iter().filter_map(open).collect());
        self.with(dialled, |watch| watch.connections.handle_listing(listed, now()));
    }

    pub(super) fn reset(&self, selector: &FlowSelector) -> ResetOutcome {
        let mut total = ResetOutcome::default();
        self.lock().values_mut().for_each(|watch| total.merge(watch.reset(selector, self)));
        total
    }

    pub(super) fn send_keepalives(&self, backend: SocketAddr) -> Result<()> {
        self.lock().values_mut().try_for_each(|watch| watch.perform_all(watch.connections.keepalives(backend), self))
    }
}
