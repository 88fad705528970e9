//! Decides which changes of state are news, and logs them. Mere flapping is summed up.

mod flaps;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    net::SocketAddr,
};

use tracing::{field::display, info, warn};

use self::flaps::{Due, Flaps};
use crate::{
    backends::pool::Pool,
    frontends::{
        endpoint::EndpointStatus,
        service::{Obstacle, PodsState, PodsStatus},
        vip::VipStatus,
    },
    model::{BackendState, Dataplane, Drain, DrainScope, EndpointState, PlanEntry, Time, VipState, timestamp},
};

/// A reset names at most this many of its clients.
pub const MOST_NAMED: usize = 16;

/// What came of resetting connections.
#[derive(Clone, Debug, Default)]
pub struct Reset {
    pub count: u64,
    pub clients: Vec<String>,
    /// With this, some connections are left.
    pub error: Option<String>,
}

pub fn connections(count: u64) -> String {
    format!("{count} connection{}", if count == 1 { "" } else { "s" })
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    /// It is for the history and for `lbctl watch`.
    Change(Change),
    /// It is only for `lbctl watch`.
    Flap(Change),
    /// It is only for the history, and stands for the flaps that were left out of that.
    Summary(Change),
    /// A backend that had worked is now in this state.
    Failover(BackendState),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// `backend`, `vip`, `endpoint`, `pods` or `drain`.
    pub kind: &'static str,
    pub address: Option<SocketAddr>,
    pub state: String,
    pub reason: Option<String>,
    /// What had been observed just before.
    pub evidence: Vec<String>,
    /// Whose connections were reset.
    pub clients: Vec<String>,
}

impl Change {
    pub fn new(kind: &'static str, address: Option<SocketAddr>, state: impl Display, reason: Option<String>) -> Self {
        Self { kind, address, state: state.to_string(), reason, evidence: Vec::new(), clients: Vec::new() }
    }

    pub fn log(&self, is_bad: bool) {
        let Self { kind, address: Some(address), state, reason, .. } = self else { return };
        let clients = (!self.clients.is_empty()).then(|| self.clients.join(", "));
        match (*kind, is_bad) {
            ("backend" | "drain", true) => warn!(backend = %address, reason, clients, "{kind} {address}: {state}"),
            ("backend" | "drain", false) => info!(backend = %address, reason, clients, "{kind} {address}: {state}"),
            ("peer", true) => warn!(peer = %address, reason, "{kind} {address}: {state}"),
            ("peer", false) => info!(peer = %address, reason, "{kind} {address}: {state}"),
            (_, true) => warn!(vip = %address, reason, "{kind} {address}: {state}"),
            (_, false) => info!(vip = %address, reason, "{kind} {address}: {state}"),
        }
    }
}

/// It remembers what was last said, so that nothing is said twice.
#[derive(Default)]
pub struct Journal {
    records: Vec<Record>,
    outages: Vec<Change>,
    backends: BTreeMap<SocketAddr, LoggedBackend>,
    drains: Vec<(SocketAddr, DrainScope, Drain)>,
    vips: BTreeMap<SocketAddr, (Dataplane, VipState, Option<String>)>,
    endpoints: Vec<EndpointStatus>,
    warnings: Vec<String>,
    pods: Option<(PodsState, Option<Obstacle>)>,
    last_reset_error: Option<String>,
    /// The clients that a drain or a rebalance has reset since the last record of that.
    moved_clients: BTreeMap<SocketAddr, BTreeSet<String>>,
}

struct LoggedBackend {
    state: BackendState,
    reason: Option<String>,
    has_worked_since_failing: bool,
    has_failed: bool,
    flaps: Flaps,
}

impl LoggedBackend {
    /// A new backend starts as a suspect, which is no news.
    fn new() -> Self {
        Self {
            state: BackendState::Suspect,
            reason: None,
            has_worked_since_failing: false,
            has_failed: false,
            flaps: Flaps::default(),
        }
    }
}

impl Journal {
    fn record(&mut self, is_bad: bool, change: Change) {
        change.log(is_bad);
        self.records.push(Record::Change(change));
    }

    pub fn record_plan(&mut self, plan: &[PlanEntry], pool: &Pool, now: Time) {
        let mut before = std::mem::take(&mut self.backends);
        for entry @ &PlanEntry { address, state, ref reason, .. } in plan {
            let mut logged = before.remove(&address).unwrap_or_else(LoggedBackend::new);
            logged.reason = reason.as_ref().map(ToString::to_string);
            if logged.state != state {
                let evidence = pool.evidence(address, now);
                let change = Change { evidence, ..Change::new("backend", Some(address), state, logged.reason.clone()) };
                let is_mild = |state| matches!(state, BackendState::Suspect | BackendState::Ready);
                if !(is_mild(state) && is_mild(logged.state) && logged.has_worked_since_failing) {
                    logged.flaps.record_other_change();
                    self.record(state.is_down(), change);
                } else if logged.flaps.record(state == BackendState::Suspect, now) {
                    self.record(false, change);
                } else {
                    self.records.push(Record::Flap(change));
                }
            }
            let fails = state.is_down() && logged.has_worked_since_failing;
            self.records.extend(fails.then_some(Record::Failover(state)));
            let is_back = state == BackendState::Ready || entry.is_only_drained();
            if (fails && !logged.has_failed) || (is_back && logged.has_failed) {
                logged.has_failed = fails;
                self.outages.push(Change::new("backend", Some(address), state, logged.reason.clone()));
            }
            let has_worked = logged.has_worked_since_failing || state == BackendState::Ready;
            (logged.state, logged.has_worked_since_failing) = (state, has_worked && !state.is_down());
            self.backends.insert(address, logged);
        }
        // The kubeconfig's server is a backend for a moment, until it is found to be an intercepted endpoint.
        before.retain(|_, logged| logged.state != BackendState::Suspect || logged.has_worked_since_failing);
        for address in before.into_keys() {
            self.record(false, Change::new("backend", Some(address), "removed", None));
        }
    }

    pub fn record_vips(&mut self, vips: &[VipStatus]) {
        let is_gone = |address: &SocketAddr, _: &mut _| vips.iter().all(|vip| vip.address != *address);
        for (address, _) in Vec::from_iter(self.vips.extract_if(.., is_gone)) {
            self.record(false, Change::new("vip", Some(address), "removed", None));
        }
        for vip in vips {
            let (dataplane, state, why) = (vip.dataplane, vip.state, vip.reason());
            // A self-test that is merely under way is no news, and neither is the state that it then confirms.
            let is_under_way = state == VipState::Unproven && why.is_none();
            if is_under_way || self.vips.get(&vip.address).is_some_and(|last| *last == (dataplane, state, why.clone()))
            {
                continue;
            }
            let reason =
                format!("{dataplane} dataplane{}", why.as_ref().map(|why| format!(": {why}")).unwrap_or_default());
            self.record(
                why.is_some() && state != VipState::Yielded,
                Change::new("vip", Some(vip.address), state, Some(reason)),
            );
            self.vips.insert(vip.address, (dataplane, state, why));
        }
    }

    pub fn record_endpoints(&mut self, mut endpoints: Vec<EndpointStatus>) {
        for status in &mut endpoints {
            let is_same = |last: &&EndpointStatus| (&last.endpoint, last.address) == (&status.endpoint, status.address);
            let last = self.endpoints.iter().find(is_same);
            // A check that is merely under way is no news.
            if status.state == EndpointState::Unproven {
                *status = last.unwrap_or(status).clone();
            } else if last.is_none_or(|last| (last.state, &last.reason) != (status.state, &status.reason)) {
                let EndpointStatus { endpoint, address, state, .. } = &*status;
                let (shown, reason) = (address.map(display), status.reason.as_ref().map(ToString::to_string));
                if matches!(state, EndpointState::Untouched | EndpointState::Unattended) {
                    warn!(address = shown, reason, "endpoint {endpoint}: {state}");
                } else {
                    info!(address = shown, reason, "endpoint {endpoint}: {state}");
                }
                self.records.push(Record::Change(Change::new("endpoint", *address, state, reason)));
            }
        }
        self.endpoints = endpoints;
    }

    pub fn record_pods(&mut self, PodsStatus { state, service, obstacle, .. }: PodsStatus) {
        let is_settled = matches!(state, PodsState::Protected | PodsState::Unprotected);
        let standing = Some((state, obstacle.clone()));
        if is_settled && self.pods != standing {
            self.pods = standing;
            let reason = obstacle.as_ref().map(ToString::to_string);
            info!(reason, "pods: {state}");
            // The history is about addresses, and there is none until the Service has been read.
            self.records.extend(service.map(|_| Record::Change(Change::new("pods", service, state, reason))));
        }
    }

    pub fn record_drains(&mut self, drains: Vec<(SocketAddr, DrainScope, Drain)>) {
        let before = std::mem::take(&mut self.drains);
        for &(backend, scope, _) in &before {
            if !drains.iter().any(|now| (now.0, now.1) == (backend, scope)) {
                self.record(false, Change::new("drain", Some(backend), "ended", Some(format!("for the {scope}"))));
            }
        }
        for (backend, scope, drain) in drains.iter().filter(|drain| !before.contains(drain)) {
            let until = drain.until.map(|until| format!(", until {}", timestamp(until))).unwrap_or_default();
            let disconnect = if drain.disconnect.is_some() { ", with --disconnect" } else { "" };
            let why = drain.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            let terms = format!("for the {scope}{until}{disconnect}{why}");
            self.record(false, Change::new("drain", Some(*backend), "in force", Some(terms)));
        }
        self.drains = drains;
    }

    pub fn note_moved(&mut self, backend: SocketAddr, clients: Vec<String>) {
        let known = self.moved_clients.entry(backend).or_default();
        known.extend(clients.into_iter().take(MOST_NAMED.saturating_sub(known.len())));
    }

    /// `why` continues the count of the connections.
    pub fn record_moves(&mut self, backend: SocketAddr, moved: usize, stuck: usize, why: &str) {
        let clients = self.moved_clients.remove(&backend).into_iter().flatten().collect();
        let left = if stuck > 0 { format!("; {stuck} more did not take their RST") } else { String::new() };
        if moved + stuck > 0 {
            let reason = format!("{}, {why}{left}", connections(moved as u64));
            self.record(stuck > 0, Change { clients, ..Change::new("backend", Some(backend), "reset", Some(reason)) });
        }
    }

    pub fn record_reset(
        &mut self,
        backend: SocketAddr,
        state: BackendState,
        Reset { count, clients, error }: Reset,
        evidence: Vec<String>,
    ) {
        if count > 0 {
            let reason = format!("{}, as it is {state}", connections(count));
            self.record(
                true,
                Change { evidence, clients, ..Change::new("backend", Some(backend), "reset", Some(reason)) },
            );
        }
        if let Some(error) = error.as_ref().filter(|_| error != self.last_reset_error) {
            warn!(%backend, "some connections to {backend} were not reset, and that is tried again: {error}");
        }
        self.last_reset_error = error;
    }

    pub fn record_warnings(&mut self, warnings: Vec<String>) {
        for warning in warnings.iter().filter(|warning| !self.warnings.contains(warning)) {
            warn!("{warning}");
        }
        self.warnings = warnings;
    }

    /// Returns the new records, with what has been held back of the changes between `suspect` and `ready`.
    pub fn poll(&mut self, now: Time) -> Vec<Record> {
        for (backend, LoggedBackend { state, reason, flaps, .. }) in &mut self.backends {
            let Some(due) = flaps.poll(now) else { continue };
            let mut change = Change::new("backend", Some(*backend), *state, reason.clone());
            match due {
                Due::LastingSuspicion => change.log(false),
                Due::Summary(count) => {
                    let summary = format!("{count} more changes between suspect and ready in a minute");
                    info!(%backend, reason, "backend {backend}: {summary}; now {state}");
                    change.evidence.push(summary);
                }
            }
            self.records.push(Record::Summary(change));
        }
        std::mem::take(&mut self.records)
    }

    /// Returns the new failures of backends that had worked, and their returns.
    pub fn take_outages(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.outages)
    }

    pub fn deadline(&self) -> Option<Time> {
        self.backends.values().filter_map(|logged| logged.flaps.deadline()).min()
    }
}
