//! `--prefer`: which of the ready backends get new connections first. It only ever chooses among ready ones.

use std::time::Duration;

use ipnet::IpNet;
use lb_common::Tier;

use super::Pool;
use crate::model::{BackendReason, BackendState, PlanEntry, Time};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Preference {
    pub networks: Vec<IpNet>,
    /// Of the backends that `networks` leaves, prefer those with the shortest round trips.
    pub near: bool,
}

/// The gap between the two limits keeps a backend from changing sides with each measurement.
fn is_near(round_trip: Duration, shortest: Duration, was_near: bool) -> bool {
    let (factor, slack) = if was_near { (2.0, 3) } else { (1.5, 2) };
    round_trip <= shortest.mul_f64(factor) + Duration::from_millis(slack)
}

impl Pool {
    pub fn set_preference(&mut self, preference: Preference) {
        if std::mem::replace(&mut self.preference, preference) != self.preference {
            self.backends.iter_mut().for_each(|backend| backend.is_preferred = true);
        }
    }

    /// Marks the backends that better placed ones make unnecessary. A VIP may be bound to one address family, so each
    /// family has a choice of its own.
    pub(super) fn update_preference(&mut self, now: Time) {
        let Preference { networks, near } = &self.preference;
        if networks.is_empty() && !near {
            return;
        }
        for is_ipv4 in [true, false] {
            let family = self.backends.iter_mut().filter(|backend| backend.member.address.is_ipv4() == is_ipv4);
            let mut ready: Vec<_> =
                family.filter(|backend| backend.plan_entry(now).state == BackendState::Ready).collect();
            let is_inside = |ip| networks.iter().any(|network| network.contains(&ip));
            let any_is_inside = ready.iter().any(|backend| is_inside(backend.member.address.ip()));
            for outside in ready.extract_if(.., |backend| any_is_inside && !is_inside(backend.member.address.ip())) {
                outside.is_preferred = false;
            }
            let shortest = ready.iter().filter_map(|backend| backend.round_trip).min().filter(|_| *near);
            for backend in ready {
                let times = backend.round_trip.zip(shortest);
                backend.is_preferred = times.is_none_or(|(own, shortest)| is_near(own, shortest, backend.is_preferred));
            }
        }
    }
}

/// In this tier a backend still comes before a preferred one that a dataplane has just seen fail.
pub(super) fn demote(entry: &mut PlanEntry) {
    if entry.state == BackendState::Ready {
        entry.tier = Tier::Suspect;
        entry.reason.get_or_insert(BackendReason::NotPreferred);
    }
}
