//! Tells the log, the history and `lbctl watch` of each change of state. The first two sum up mere flapping.

use std::{collections::BTreeMap, fmt::Display, net::SocketAddr};

use lb_core::{
    intercept::EndpointStatus,
    model::{BackendState, Drain, DrainScope, EndpointState, PlanEntry, Time, VipState},
    pool::Pool,
};
use tokio::sync::broadcast;
use tracing::{field::display, info, warn};

use super::{
    flaps::{Due, Flaps},
    metrics::Metrics,
};
use crate::{
    control::schema::{Change, Floating, Vip},
    dataplane::ResetOutcome,
    state::history,
    text::timestamp,
};

/// It remembers what was last said, so that nothing is said twice.
pub struct Journal {
    pub changes: broadcast::Sender<Change>,
    pub history: history::Writer,
    /// The present state of each backend, VIP and endpoint, and when that began.
    states: BTreeMap<(String, SocketAddr), (String, String)>,
    drains: Vec<(SocketAddr, DrainScope, Drain)>,
    backends: BTreeMap<SocketAddr, LoggedBackend>,
    vips: BTreeMap<SocketAddr, Vip>,
    endpoints: Vec<EndpointStatus>,
    warnings: Vec<String>,
    last_reset_error: Option<String>,
}

struct LoggedBackend {
    state: BackendState,
    reason: Option<String>,
    has_worked_since_failing: bool,
    flaps: Flaps,
}

impl LoggedBackend {
    /// A new backend starts as a suspect, which is no news.
    fn new() -> Self {
        Self { state: BackendState::Suspect, reason: None, has_worked_since_failing: false, flaps: Flaps::default() }
    }
}

impl Journal {
    pub fn new(history: history::Writer) -> Self {
        Self {
            changes: broadcast::Sender::new(256),
            history,
            states: BTreeMap::new(),
            drains: Vec::new(),
            backends: BTreeMap::new(),
            vips: BTreeMap::new(),
            endpoints: Vec::new(),
            warnings: Vec::new(),
            last_reset_error: None,
        }
    }

    /// When something entered the state, if that is the one last recorded.
    pub fn since(&self, kind: &str, address: SocketAddr, state: &dyn Display) -> Option<String> {
        let (recorded, time) = self.states.get(&(kind.into(), address))?;
        (*recorded == state.to_string()).then(|| time.clone())
    }

    /// Tells `lbctl watch`, and notes when the state began.
    fn publish(&mut self, change: Change) {
        let Change { kind, address: Some(address), state, time, .. } = change.clone() else { return };
        if state == "removed" {
            self.states.remove(&(kind, address));
        } else if state != "reset" && self.since(&kind, address, &state).is_none() {
            self.states.insert((kind, address), (state, time));
        }
        // Usually nobody is watching.
        let _ = self.changes.send(change);
    }

    pub fn record_agent(&self, what: &str, detail: Option<String>) {
        self.history.append(Change::now("agent", None, &what, detail));
    }

    fn record(&mut self, is_bad: bool, change: Change) {
        let Change { kind, address: Some(address), state, reason, .. } = &change else { return };
        match (kind.as_str(), is_bad) {
            ("backend", true) => warn!(backend = %address, reason, "{kind} {address}: {state}"),
            ("backend" | "drain", false) => info!(backend = %address, reason, "{kind} {address}: {state}"),
            ("peer", true) => warn!(peer = %address, reason, "{kind} {address}: {state}"),
            ("peer", false) => info!(peer = %address, reason, "{kind} {address}: {state}"),
            (_, true) => warn!(vip = %address, reason, "{kind} {address}: {state}"),
            (_, false) => info!(vip = %address, reason, "{kind} {address}: {state}"),
        }
        self.history.append(change.clone());
        self.publish(change);
    }

    pub fn record_plan(&mut self, plan: &[PlanEntry], pool: &Pool, metrics: &Metrics, now: Time) {
        let mut before = std::mem::take(&mut self.backends);
        for &PlanEntry { address, state, ref reason, .. } in plan {
            let mut logged = before.remove(&address).unwrap_or_else(LoggedBackend::new);
            logged.reason = reason.as_ref().map(ToString::to_string);
            if logged.state != state {
                let evidence = pool.evidence(address, now);
                let change = Change { evidence, ..Change::now("backend", address, &state, logged.reason.clone()) };
                let is_mild = |state| matches!(state, BackendState::Suspect | BackendState::Ready);
                if !(is_mild(state) && is_mild(logged.state) && logged.has_worked_since_failing) {
                    logged.flaps.record_other_change();
                    self.record(state.is_down(), change);
                } else if logged.flaps.record(state == BackendState::Suspect, now) {
                    self.record(false, change);
                } else {
                    self.publish(change);
                }
            }
            if state.is_down() && logged.has_worked_since_failing {
                metrics.count_failover(state);
            }
            let has_worked = logged.has_worked_since_failing || state == BackendState::Ready;
            (logged.state, logged.has_worked_since_failing) = (state, has_worked && !state.is_down());
            self.backends.insert(address, logged);
        }
        // The kubeconfig's server is a backend for a moment, until it is found to be an intercepted endpoint.
        before.retain(|_, logged| logged.state != BackendState::Suspect || logged.has_worked_since_failing);
        for address in before.into_keys() {
            self.record(false, Change::now("backend", address, &"removed", None));
        }
    }

    /// Logs what has been held back of the changes between `suspect` and `ready`.
    pub fn poll(&mut self, now: Time) {
        for (backend, LoggedBackend { state, reason, flaps, .. }) in &mut self.backends {
            let Some(due) = flaps.poll(now) else { continue };
            let mut change = Change::now("backend", *backend, state, reason.clone());
            match due {
                Due::LastingSuspicion => info!(%backend, reason, "backend {backend}: {state}"),
                Due::Summary(count) => {
                    let summary = format!("{count} more changes between suspect and ready in a minute");
                    info!(%backend, reason, "backend {backend}: {summary}; now {state}");
                    change.evidence.push(summary);
                }
            }
            self.history.append(change);
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        self.backends.values().filter_map(|logged| logged.flaps.deadline()).min()
    }

    pub fn record_vip(&mut self, vip: Vip) {
        // A self-test that is merely under way is no news, and neither is the state that it then confirms.
        if (vip.state == VipState::Unproven && vip.reason.is_none()) || self.vips.get(&vip.address) == Some(&vip) {
            return;
        }
        let reason = match &vip.reason {
            Some(why) => format!("{} dataplane: {why}", vip.dataplane),
            None => format!("{} dataplane", vip.dataplane),
        };
        let is_bad = vip.reason.is_some() && vip.state != VipState::Yielded;
        self.record(is_bad, Change::now("vip", vip.address, &vip.state, Some(reason)));
        self.vips.insert(vip.address, vip);
    }

    pub fn retain_vips(&mut self, kept: &[SocketAddr]) {
        for (address, _) in Vec::from_iter(self.vips.extract_if(.., |address, _| !kept.contains(address))) {
            self.record(false, Change::now("vip", address, &"removed", None));
        }
    }

    pub fn record_drains(&mut self, drains: Vec<(SocketAddr, DrainScope, Drain)>) {
        let before = std::mem::take(&mut self.drains);
        for &(backend, scope, _) in &before {
            if !drains.iter().any(|now| (now.0, now.1) == (backend, scope)) {
                self.record(false, Change::now("drain", backend, &"ended", Some(format!("for the {scope}"))));
            }
        }
        for &(backend, scope, drain) in drains.iter().filter(|drain| !before.contains(drain)) {
            let until = drain.until.map(|until| format!(", until {}", timestamp(until))).unwrap_or_default();
            let disconnect = if drain.disconnect.is_some() { ", with --disconnect" } else { "" };
            let terms = format!("for the {scope}{until}{disconnect}");
            self.record(false, Change::now("drain", backend, &"in force", Some(terms)));
        }
        self.drains = drains;
    }

    pub fn record_disconnect(&mut self, backend: SocketAddr, moved: usize, stuck: usize) {
        let left = if stuck > 0 { format!("; {stuck} more did not take their RST") } else { String::new() };
        if moved + stuck > 0 {
            let reason = format!("{moved} connections, at an operator's word{left}");
            self.record(stuck > 0, Change::now("backend", backend, &"reset", Some(reason)));
        }
    }

    pub fn record_endpoints(&mut self, mut endpoints: Vec<EndpointStatus>) {
        let before = std::mem::take(&mut self.endpoints);
        for status in &mut endpoints {
            let last = before.iter().find(|last| (&last.endpoint, last.address) == (&status.endpoint, status.address));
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
                let change = Change::now("endpoint", *address, state, reason);
                self.history.append(change.clone());
                self.publish(change);
            }
        }
        self.endpoints = endpoints;
    }

    pub fn record_warnings(&mut self, warnings: Vec<String>) {
        for warning in warnings.iter().filter(|warning| !self.warnings.contains(warning)) {
            warn!("{warning}");
        }
        self.warnings = warnings;
    }

    pub fn record_floating(&mut self, before: Option<&Floating>, floating: &Floating) {
        let known = before.map(Floating::changes).unwrap_or_default();
        for (kind, address, state, detail) in floating.changes().into_iter().filter(|line| !known.contains(line)) {
            let has_problem = floating.sessions.iter().any(|each| each.peer == address && each.problem.is_some());
            // Every session is down for a moment at the start.
            let is_bad = has_problem
                || (kind != "peer" && floating.problem.is_some() && (before.is_some() || floating.sessions.is_empty()));
            self.record(is_bad, Change::now(kind, address, &state, Some(detail)));
        }
    }

    pub fn record_reset(
        &mut self,
        backend: SocketAddr,
        state: BackendState,
        outcome: &ResetOutcome,
        evidence: Vec<String>,
    ) {
        if outcome.count > 0 {
            let reason = format!("{} connections, as it is {state}", outcome.count);
            self.record(true, Change { evidence, ..Change::now("backend", backend, &"reset", Some(reason)) });
        }
        let error = outcome.error.as_ref().map(|error| format!("{error:#}"));
        if let Some(error) = error.as_ref().filter(|_| error != self.last_reset_error) {
            warn!(%backend, "some connections to {backend} were not reset, and that is tried again: {error}");
        }
        self.last_reset_error = error;
    }
}
