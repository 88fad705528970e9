//! Protects the clients of the `kubernetes` Service, which are mostly pods.
//!
//! kube-proxy keeps the Service while every apiserver is well. The netfilter dataplane only watches its
//! [`connections`], and steers new ones while the [`ServicePlan`] avoids a backend.

pub mod clients;
pub mod connections;
mod plan;
mod status;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

pub use self::{
    plan::ServicePlan,
    status::{Obstacle, PodsState, PodsStatus},
};
use crate::model::{PlanEntry, Time, back_off};

/// Steering ends this long after the last [`Action::Apply`].
pub const STEERING_LIFETIME: Duration = Duration::from_secs(5);
const APPLY_INTERVAL: Duration = Duration::from_secs(1);
/// Each new client costs a change of the ruleset, which makes a concurrent `iptables-restore` start over.
const NEW_CLIENT_DELAY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(8);
const CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// kube-proxy may go on choosing a backend for this long after we have seen it leave the list.
const KUBE_PROXY_LAG: Duration = Duration::from_secs(60);
/// An answer of the API or of the dataplane that takes longer than this counts as missing.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Bring the kernel in line with the plan, and renew the steering's lifetime.
    Apply {
        plan: ServicePlan,
        /// Find out afresh what translates the Service.
        check: bool,
    },
    /// Remove our table, which an earlier agent may have left.
    Remove,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// The Service's address, or why it cannot be read.
    Found(Result<SocketAddr, String>),
    /// The result of [`Action::Apply`].
    Applied(Outcome),
    /// A client has appeared that the rules do not know, and so cannot steer.
    NewClient,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Watching {
        /// The rules have been seen to work, and no connection has been missed since the last listing.
        is_complete: bool,
        /// This CNI translates Services for pods before netfilter sees them.
        bypassed_by: Option<&'static str>,
    },
    /// No table is in place.
    Impossible(Obstacle),
}

/// Whether the settings allow protection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mode {
    Auto,
    Off,
    Prevented(Obstacle),
}

pub struct ServiceGuard {
    mode: Mode,
    address: Option<Result<SocketAddr, String>>,
    listed: BTreeSet<SocketAddr>,
    /// When each backend that has lately left the list did so.
    delisted: BTreeMap<SocketAddr, Time>,
    /// The dataplane was last given this. It is None until the first action, and Some(None) after a removal.
    given: Option<Option<ServicePlan>>,
    /// This is None while a result is awaited.
    apply_at: Option<Time>,
    check_at: Time,
    outcome: Option<(Time, Outcome)>,
    failures: u32,
}

impl ServiceGuard {
    pub fn new(mode: Mode) -> Self {
        Self {
            mode,
            address: None,
            listed: BTreeSet::new(),
            delisted: BTreeMap::new(),
            given: None,
            apply_at: None,
            check_at: Time::ZERO,
            outcome: None,
            failures: 0,
        }
    }

    /// The last apiserver to stop empties the list, which says nothing about where the Service will lead next.
    pub fn handle_list(&mut self, listed: &BTreeSet<SocketAddr>, now: Time) {
        if !listed.is_empty() {
            self.delisted.extend(self.listed.difference(listed).map(|&backend| (backend, now)));
            self.delisted.retain(|backend, _| !listed.contains(backend));
            self.listed.clone_from(listed);
        }
    }

    pub fn handle_event(&mut self, event: Event, now: Time) {
        match event {
            // An address that is known stays good while the API is away.
            Event::Found(Err(_)) if self.address().is_some() => {}
            Event::Found(result) => self.address = Some(result),
            Event::Applied(outcome) => {
                self.failures = if let Outcome::Impossible(_) = outcome { self.failures.saturating_add(1) } else { 0 };
                self.apply_no_later_than(now + back_off(self.failures, APPLY_INTERVAL, LONGEST_RETRY));
                self.outcome = Some((now, outcome));
            }
            Event::NewClient => self.apply_no_later_than(now + NEW_CLIENT_DELAY),
        }
    }

    fn apply_no_later_than(&mut self, at: Time) {
        self.apply_at = Some(self.apply_at.map_or(at, |planned| planned.min(at)));
    }

    fn address(&self) -> Option<SocketAddr> {
        self.address.as_ref()?.as_ref().ok().copied()
    }

    fn plan(&self) -> Option<&ServicePlan> {
        self.given.as_ref()?.as_ref()
    }

    /// `own` is this node's own apiserver.
    pub fn poll(&mut self, backends: &[PlanEntry], own: Option<SocketAddr>, now: Time) -> Option<Action> {
        self.delisted.retain(|_, at| now < *at + KUBE_PROXY_LAG);
        let address = self.address().filter(|_| self.mode == Mode::Auto);
        let plan = address
            .and_then(|address| ServicePlan::new(address, backends, &self.listed, self.delisted.keys().copied(), own));
        let is_due = self.apply_at.take_if(|at| *at <= now).is_some();
        let Some(plan) = plan else {
            // Until the API has answered, an earlier agent's steering is left to run out.
            let needs_removal = self.plan().is_some() || (self.given.is_none() && self.mode != Mode::Auto);
            (self.outcome, self.apply_at) = (None, None);
            return needs_removal.then(|| {
                self.given = Some(None);
                Action::Remove
            });
        };
        if self.plan() == Some(&plan) && !is_due {
            return None;
        }
        // With no backend that accepts a connection, the check would fail for the wrong reason.
        let check = self.check_at <= now && !plan.good.is_empty();
        if check {
            self.check_at = now + CHECK_INTERVAL;
        }
        (self.given, self.apply_at) = (Some(Some(plan.clone())), None);
        Some(Action::Apply { plan, check })
    }

    pub fn deadline(&self) -> Option<Time> {
        self.apply_at
    }

    /// Whether a new agent has yet to find the Service's connections.
    pub fn is_starting(&self, now: Time) -> bool {
        now < PATIENCE && self.status(now).state == PodsState::Unproven
    }

    pub fn status(&self, now: Time) -> PodsStatus {
        let (state, obstacle) = match self.standing(now) {
            Ok(state) => (state, None),
            Err(obstacle) => (PodsState::Unprotected, Some(obstacle)),
        };
        let is_watching = matches!(self.outcome, Some((_, Outcome::Watching { .. })));
        let steering = self.plan().filter(|plan| is_watching && plan.steers());
        let steered_to = steering.map(|plan| plan.good.clone()).unwrap_or_default();
        PodsStatus { state, service: self.address(), obstacle, steered_to }
    }

    fn standing(&self, now: Time) -> Result<PodsState, Obstacle> {
        match (&self.mode, &self.address) {
            (Mode::Off, _) => return Ok(PodsState::Off),
            (Mode::Prevented(obstacle), _) => return Err(obstacle.clone()),
            (Mode::Auto, Some(Err(why))) => return Err(Obstacle::ServiceUnreadable(why.clone())),
            (Mode::Auto, None) => {}
            (Mode::Auto, Some(Ok(_))) if self.listed.is_empty() => {}
            (Mode::Auto, Some(Ok(_))) if self.plan().is_none() => return Err(Obstacle::NoBackend),
            (Mode::Auto, Some(Ok(_))) => return self.standing_of_dataplane(now),
        }
        if now < PATIENCE { Ok(PodsState::Unproven) } else { Err(Obstacle::NoAnswerFromApi) }
    }

    fn standing_of_dataplane(&self, now: Time) -> Result<PodsState, Obstacle> {
        match &self.outcome {
            Some((_, Outcome::Impossible(obstacle))) => Err(obstacle.clone()),
            Some((_, Outcome::Watching { bypassed_by: Some(cni), .. })) => Err(Obstacle::TranslatedBy(cni)),
            Some((at, Outcome::Watching { is_complete: true, .. })) if now < *at + STEERING_LIFETIME => {
                Ok(PodsState::Protected)
            }
            _ => Ok(PodsState::Unproven),
        }
    }
}
