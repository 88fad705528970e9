//! The design's invariants, checked against what really happened and not against what the agent believes.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use lb_core::{
    balance::Rebalance,
    frontends::vip::PASS_LIFETIME,
    model::{Dataplane, Time},
    node::Input,
};

use crate::{Condition, ENDPOINT, Machine, ResetCause, SERVICE, client::Connection, secs};

const EXPIRY: Duration = secs(5);
/// The agent's evidence of a fault, or of a better place, may be this old when it resets a connection.
const EVIDENCE_AGE: Duration = secs(16);
/// When nothing has changed for this long, every failover has had its time. The slowest is that of a second apiserver,
/// which fails along with another and so gets the benefit of the doubt for 30 s.
const SETTLED: Duration = secs(40);
/// A backend that has flapped may be held out for nearly this long.
const RECOVERED: Duration = secs(340);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invariant {
    /// What has another path is left alone soon after the agent has gone.
    InterceptionExpires,
    /// A VIP that eBPF has served goes on being served without an agent.
    VipOutlivesAgent,
    /// No client waits on a failed backend while another place would serve it.
    NobodyIsLeftWaiting,
    /// A connection is reset only for a fault or an order, and only while there is a better place.
    ResetsOnlyHelp,
    /// A connection goes through a balancer, where no drain or failover can find it, only if no apiserver will do.
    BalancerIsALastResort,
    /// Ready means that a connect went through lately, and that a backend serves.
    ReadyIsTrue,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub invariant: Invariant,
    pub at: Time,
    pub what: String,
}

#[derive(Default)]
pub(crate) struct History {
    /// When an apiserver, the network or the agent last changed.
    disturbed_at: Time,
    /// When the agent ended or hung, and the VIPs that eBPF served then.
    agent_ended: Option<(Time, Vec<SocketAddr>)>,
    /// When each link was last seen to be anything but up, and last seen to serve an open connection.
    unwell_at: BTreeMap<SocketAddr, Time>,
    pub served_at: BTreeMap<SocketAddr, Time>,
    /// Every order to rebalance that the cluster has had.
    pub rebalances: Vec<Rebalance>,
    /// When a self-test last passed.
    pub passed: BTreeMap<(IpAddr, Dataplane), Time>,
}

impl Machine {
    fn require(&mut self, holds: bool, invariant: Invariant, what: impl FnOnce() -> String) {
        if !holds {
            self.violations.push(Violation { invariant, at: self.now, what: what() });
        }
    }

    pub(crate) fn note_disturbance(&mut self) {
        self.note_conditions();
        self.history.disturbed_at = self.now;
    }

    pub(crate) fn note_agent_ended(&mut self) {
        if self.is_running() {
            let is_on_ebpf = |&vip: &SocketAddr| {
                self.kernel
                    .dataplane_for(vip, true, self.now)
                    .is_some_and(|(dataplane, _)| dataplane != Dataplane::Proxy)
            };
            self.history.agent_ended =
                Some((self.now, self.config.local_vips.iter().copied().filter(is_on_ebpf).collect()));
        }
    }

    pub(crate) fn note_conditions(&mut self) {
        for (&address, link) in &self.links {
            if link.condition != Condition::Up {
                self.history.unwell_at.insert(address, self.now);
            }
            if link.condition.delay().is_some() && !matches!(link.condition, Condition::Closed | Condition::Broken) {
                self.history.served_at.insert(address, self.now);
            }
        }
    }

    fn is_settled(&self) -> bool {
        self.is_running() && self.now >= self.history.disturbed_at + SETTLED
    }

    /// An agent that cannot take over its predecessor's programs says so, and does no more than a dead one.
    fn is_in_charge(&self) -> bool {
        self.status().is_some_and(|status| status.ready || status.sees_every_connection)
    }

    /// The apiservers that this machine can reach, and that are up.
    fn well(&self) -> impl Iterator<Item = SocketAddr> {
        self.links
            .iter()
            .filter(|&(&address, link)| address != ENDPOINT && link.condition == Condition::Up)
            .map(|(&address, _)| address)
    }

    pub(crate) fn check_connect(&mut self, target: SocketAddr, dataplane: Option<Dataplane>, peer: Option<SocketAddr>) {
        if let Some((ended_at, vips)) = self.history.agent_ended.clone().filter(|_| !self.is_running()) {
            let is_taken = (target == ENDPOINT && dataplane.is_some()) || self.steering(target).is_some();
            let has_expired = !is_taken || self.now < ended_at + EXPIRY;
            self.require(has_expired, Invariant::InterceptionExpires, || format!("the agent ended at {ended_at:?}"));
            let is_served = dataplane.is_some() || !vips.contains(&target);
            self.require(is_served, Invariant::VipOutlivesAgent, || format!("nothing serves {target}"));
        }
        if dataplane.is_some() && peer == Some(ENDPOINT) && self.is_settled() && self.is_in_charge() {
            let is_fit = |address: &SocketAddr| {
                self.history.unwell_at.get(address).is_none_or(|&at| self.now >= at + RECOVERED)
                    && self.control_plane.listed.contains(address)
                    && !self.control_plane.drains.contains_key(address)
            };
            let fit = self.well().find(is_fit);
            self.require(fit.is_none(), Invariant::BalancerIsALastResort, || format!("{fit:?} would have done"));
        }
    }

    pub(crate) fn check_reset(&mut self, cause: ResetCause, target: SocketAddr, connection: &Connection) {
        self.note_conditions();
        let is_recent = |at: &Time| self.now <= *at + EVIDENCE_AGE;
        let was_unwell = self.history.unwell_at.get(&connection.peer).is_some_and(is_recent);
        let served = |address| self.history.served_at.get(&address).is_some_and(is_recent);
        let has_other = self.links.keys().any(|&other| other != connection.peer && served(other));
        let is_justified = match cause {
            ResetCause::Failover => was_unwell && has_other,
            ResetCause::GiveBack => was_unwell && target == ENDPOINT && served(ENDPOINT),
            ResetCause::Drain => has_other && self.is_ordered_off(connection.peer),
            ResetCause::Rebalance => {
                let is_ordered = self.history.rebalances.iter().any(|order| order.from.contains_key(&connection.peer));
                has_other && is_ordered && self.own_apiserver != Some(connection.apiserver)
            }
            ResetCause::Adoption => target == ENDPOINT && connection.dataplane.is_none(),
            ResetCause::PathRemoved => true,
        };
        self.require(is_justified, Invariant::ResetsOnlyHelp, || {
            format!("{cause:?} of a connection to {}", connection.peer)
        });
    }

    /// An agent that cannot reach the API goes by the orders that it last read.
    fn is_ordered_off(&self, backend: SocketAddr) -> bool {
        let orders = [&self.control_plane.drains, &self.disk.cluster_drains, &self.disk.drain_terms];
        orders.iter().any(|drains| drains.get(&backend).is_some_and(|drain| drain.disconnect.is_some()))
    }

    pub(crate) fn check_waiting_clients(&mut self) {
        // Behind the balancer a client fares as it would without us, since nothing shows which apiserver it has.
        for (number, target, connection) in Vec::from_iter(self.carried().filter(|(.., it)| it.peer != ENDPOINT)) {
            let has_waited = connection.asked_at.is_some_and(|at| self.now >= at + SETTLED) && self.is_settled();
            let is_open_to_it = |other| target != SERVICE || self.is_known_to_be_listed(other);
            let has_better = self.well().any(|other| other != connection.peer && is_open_to_it(other))
                || (target == ENDPOINT && self.control_plane.serving().next().is_some() && self.is_cut_off_from_all());
            let is_stuck =
                has_waited && has_better && self.far_end(target, &connection).delay().is_none() && self.is_in_charge();
            let what = || format!("client {number} of {target} waits for {}", connection.peer);
            self.require(!is_stuck, Invariant::NobodyIsLeftWaiting, what);
        }
    }

    fn is_known_to_be_listed(&self, backend: SocketAddr) -> bool {
        self.config.has_credentials && self.control_plane.listed.contains(&backend)
    }

    fn is_cut_off_from_all(&self) -> bool {
        self.cut_off.len() == self.control_plane.conditions.len()
    }

    pub(crate) fn check_readiness(&mut self) {
        if !self.now.as_secs().is_multiple_of(5) || !self.is_running() {
            return;
        }
        self.tell(Input::Timeout);
        let Some(status) = self.status().filter(|status| status.ready) else { return };
        for vip in status.vips.iter().filter(|vip| vip.dataplane != Dataplane::Local) {
            let passed_at = self.history.passed.get(&(vip.address.ip(), vip.dataplane));
            let is_proven = passed_at.is_some_and(|&at| self.now <= at + PASS_LIFETIME);
            self.require(is_proven, Invariant::ReadyIsTrue, || format!("no connect has gone through {}", vip.address));
        }
        let is_backend = |address: &SocketAddr| status.backends.iter().any(|backend| backend.entry.address == *address);
        let has_backend = !self.is_settled()
            || self.links.iter().any(|(address, link)| is_backend(address) && link.condition.delay().is_some());
        self.require(has_backend, Invariant::ReadyIsTrue, || "no backend serves".into());
    }
}
