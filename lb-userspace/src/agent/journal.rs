//! One line in the log, and one for `lbctl watch`, for each change of state.

use std::{collections::BTreeMap, net::SocketAddr};

use lb_core::model::{BackendState, PlanEntry, VipState};
use tokio::sync::broadcast;
use tracing::{info, warn};

use super::metrics::Metrics;
use crate::{
    control::schema::{Change, Floating, Vip},
    dataplane::ResetOutcome,
};

/// It remembers what was last said, so that nothing is said twice.
pub struct Journal {
    pub changes: broadcast::Sender<Change>,
    backends: BTreeMap<SocketAddr, LoggedBackend>,
    vips: BTreeMap<SocketAddr, Vip>,
    warnings: Vec<String>,
    last_reset_error: Option<String>,
}

#[derive(Clone, Copy)]
struct LoggedBackend {
    state: BackendState,
    has_worked_since_failing: bool,
}

impl Journal {
    pub fn new() -> Self {
        let (changes, backends, vips) = (broadcast::Sender::new(256), BTreeMap::new(), BTreeMap::new());
        Self { changes, backends, vips, warnings: Vec::new(), last_reset_error: None }
    }

    fn record(&self, is_bad: bool, change: Change) {
        let Change { kind, address, state, reason, .. } = &change;
        match (kind == "backend", is_bad) {
            (true, true) => warn!(backend = %address, reason, "{kind} {address}: {state}"),
            (true, false) => info!(backend = %address, reason, "{kind} {address}: {state}"),
            (false, true) => warn!(vip = %address, reason, "{kind} {address}: {state}"),
            (false, false) => info!(vip = %address, reason, "{kind} {address}: {state}"),
        }
        // Usually nobody is watching.
        let _ = self.changes.send(change);
    }

    pub fn record_plan(&mut self, plan: &[PlanEntry], metrics: &Metrics) {
        // A new backend starts as a suspect, which is no news.
        const NEW: LoggedBackend = LoggedBackend { state: BackendState::Suspect, has_worked_since_failing: false };
        let mut before = std::mem::take(&mut self.backends);
        for PlanEntry { address, state, reason, .. } in plan {
            let logged = before.remove(address).unwrap_or(NEW);
            if logged.state != *state {
                self.record(
                    state.is_down(),
                    Change::now("backend", *address, state, reason.as_ref().map(ToString::to_string)),
                );
            }
            if state.is_down() && logged.has_worked_since_failing {
                metrics.count_failover(*state);
            }
            let has_worked = logged.has_worked_since_failing || *state == BackendState::Ready;
            self.backends.insert(
                *address,
                LoggedBackend { state: *state, has_worked_since_failing: has_worked && !state.is_down() },
            );
        }
        for address in before.into_keys() {
            self.record(false, Change::now("backend", address, &"removed", None));
        }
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

    pub fn record_warnings(&mut self, warnings: Vec<String>) {
        for warning in warnings.iter().filter(|warning| !self.warnings.contains(warning)) {
            warn!("{warning}");
        }
        self.warnings = warnings;
    }

    pub fn record_floating(&self, floating: &Floating) {
        let change = Change::now("floating", floating.address, &floating.role(), Some(floating.detail()));
        self.record(floating.problem.is_some(), change);
    }

    pub fn record_reset(&mut self, backend: SocketAddr, state: BackendState, outcome: &ResetOutcome) {
        if outcome.count > 0 {
            let reason = format!("{} connections, as it is {state}", outcome.count);
            self.record(true, Change::now("backend", backend, &"reset", Some(reason)));
        }
        let error = outcome.error.as_ref().map(|error| format!("{error:#}"));
        if let Some(error) = error.as_ref().filter(|_| error != self.last_reset_error) {
            warn!(%backend, "some connections to {backend} were not reset, and that is tried again: {error}");
        }
        self.last_reset_error = error;
    }
}
