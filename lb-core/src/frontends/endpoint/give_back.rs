//! Giving intercepted clients back to the endpoint, when it works and no backend does.
//!
//! The pool resets a connection only while another backend is better. A firewall may admit nothing but the balancer to
//! the apiservers, however, and then the endpoint is the better place.

use std::{net::SocketAddr, time::Duration};

use super::event::Action;
use crate::model::{BackendState, PlanEntry, STALL_FACTOR, Time, back_off};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_PROBE_INTERVAL: Duration = Duration::from_secs(8);
/// After an outage of this node's link or of etcd, the pool may find a backend well this much later than the endpoint.
const POOL_DELAY: Duration = Duration::from_secs(4);

#[derive(Debug, Default)]
pub struct GiveBack {
    /// These backends are down, while none works.
    failed: Vec<SocketAddr>,
    probe: Probe,
    /// The endpoint has passed every probe since then, and the same backends have been down throughout.
    passing_since: Option<Time>,
    failures: u32,
}

#[derive(Debug, Default)]
enum Probe {
    #[default]
    NotNeeded,
    Due(Time),
    InFlight,
}

impl GiveBack {
    pub fn poll(&mut self, address: SocketAddr, plan: &[PlanEntry], now: Time) -> Option<Action> {
        let none_works = !plan.iter().any(PlanEntry::works);
        let failed = plan.iter().filter(|entry| none_works && entry.state.is_down()).map(|entry| entry.address);
        let failed: Vec<_> = failed.collect();
        if failed != self.failed {
            (self.failed, self.passing_since, self.failures) = (failed, None, 0);
            if !matches!(self.probe, Probe::InFlight) {
                self.probe = Probe::Due(now);
            }
        }
        self.deadline().filter(|&at| at <= now)?;
        self.probe = if self.failed.is_empty() { Probe::NotNeeded } else { Probe::InFlight };
        (!self.failed.is_empty()).then_some(Action::ProbeEndpoint { address })
    }

    /// Returns the resets that the result calls for. As in the pool, clients that wait for a silent backend go first.
    pub fn handle_probe(
        &mut self,
        address: SocketAddr,
        has_passed: bool,
        plan: &[PlanEntry],
        dead_after: Duration,
        now: Time,
    ) -> Vec<Action> {
        if !has_passed {
            (self.passing_since, self.failures) = (None, self.failures + 1);
            self.probe = Probe::Due(now + back_off(self.failures, PROBE_INTERVAL, LONGEST_PROBE_INTERVAL));
            return Vec::new();
        }
        let passing_for = now - *self.passing_since.get_or_insert(now);
        let only_waiting = passing_for < POOL_DELAY.max(dead_after * (STALL_FACTOR - 1));
        self.probe = if only_waiting { Probe::Due(now + PROBE_INTERVAL) } else { Probe::NotNeeded };
        let is_due = |entry: &&PlanEntry| match only_waiting {
            true => entry.state == BackendState::Dead && passing_for >= PROBE_INTERVAL,
            false => entry.state.is_down(),
        };
        let due = plan.iter().filter(|entry| self.failed.contains(&entry.address)).filter(is_due);
        due.map(|entry| Action::GiveBack { address, backend: entry.address, state: entry.state, only_waiting })
            .collect()
    }

    pub fn deadline(&self) -> Option<Time> {
        if let Probe::Due(at) = self.probe { Some(at) } else { None }
    }
}
