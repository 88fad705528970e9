//! Operators' drains: those given on this node, and those recorded in the cluster. Either is enough.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use super::{Membership, event::NotABackend};
use crate::model::{Disconnect, Drain, DrainScope, MemberStatus, PlanEntry, Time, UnixTime};

/// Whether draining `backend` would take away the last backend that is ready.
pub fn is_last_ready(backend: SocketAddr, plan: &[PlanEntry]) -> bool {
    let (drained, others): (Vec<_>, Vec<_>) = plan.iter().partition(|entry| entry.address == backend);
    drained.iter().any(|entry| entry.works()) && !others.iter().any(|entry| entry.takes_clients())
}

impl Membership {
    /// Drains expire by the wall clock, which may be stepped at any time.
    pub fn set_wall_clock(&mut self, since_1970: Duration, now: Time) {
        self.started_at = since_1970.saturating_sub(now);
    }

    pub fn unix_time(&self, now: Time) -> UnixTime {
        (self.started_at + now).as_secs()
    }

    /// Drains a backend on this node, or with None ends that. The next [`super::Action::Save`] holds the change.
    pub fn set_drain(&mut self, backend: SocketAddr, drain: Option<Drain>, now: Time) -> Result<(), NotABackend> {
        let member = self.members.iter().find(|m| m.address == backend && m.status != MemberStatus::Removed).copied();
        let was_drained = self.cache.drain_terms.remove(&backend).is_some();
        if !was_drained && member.is_none() {
            return Err(NotABackend);
        }
        let is_for_good = drain.as_ref().is_some_and(|drain| drain.until.is_none());
        if let Some(drain) = drain {
            self.cache.drain_terms.insert(backend, drain);
        }
        if member.is_some_and(|member| member.own) {
            // An apiserver whose drain expires is expected back.
            self.handle_own_drain(backend, is_for_good);
        }
        self.storage.forced_at = Some(now);
        self.update_members(now);
        Ok(())
    }

    pub fn drains(&self, backend: SocketAddr) -> Vec<(DrainScope, Drain)> {
        let of_node = self.cache.drain_terms.get(&backend).map(|drain| (DrainScope::Node, drain.clone()));
        let of_cluster = self.cache.cluster_drains.get(&backend).or(self.cache.former_drains.get(&backend));
        let of_cluster = of_cluster.map(|drain| (DrainScope::Cluster, drain.clone()));
        of_node.into_iter().chain(of_cluster).collect()
    }

    /// The orders to disconnect that have yet to be carried out.
    pub fn disconnects(&self) -> BTreeMap<SocketAddr, Disconnect> {
        let orders = self.cache.all_drains().filter_map(|(&backend, drain)| Some((backend, drain.disconnect?)));
        orders.filter(|(_, order)| !self.cache.disconnected.contains(&order.id)).collect()
    }

    pub(super) fn forget_ended_drains(&mut self, now: Time) {
        let (now, cache) = (self.unix_time(now), &mut self.cache);
        for drains in [&mut cache.drain_terms, &mut cache.cluster_drains, &mut cache.former_drains] {
            drains.retain(|_, drain| !drain.has_expired(now));
        }
        let in_force: Vec<_> = cache.all_drains().filter_map(|(_, drain)| Some(drain.disconnect?.id)).collect();
        cache.disconnected.retain(|id| in_force.contains(id));
        cache.rebalanced.retain(|_, until| now < *until);
    }

    pub(super) fn next_expiry(&self) -> Option<Time> {
        let ends = self.cache.all_drains().filter_map(|(_, drain)| drain.until);
        ends.min().map(|until| Duration::from_secs(until).saturating_sub(self.started_at))
    }
}

#[cfg(test)]
mod tests {
    use lb_common::Tier;

    use super::*;
    use crate::{
        backends::membership::{BackendSource, Cache, Event},
        model::BackendState,
    };

    const NOON: u64 = 1_800_000_000;

    fn at(host: u8) -> SocketAddr {
        ([192, 0, 2, host], 6443).into()
    }

    fn started(discovery: BackendSource, cache: Cache, clock: u64) -> Membership {
        let mut membership = Membership::new(Vec::new(), discovery, cache);
        membership.set_wall_clock(Duration::from_secs(clock), Time::ZERO);
        membership.handle_event(Event::Seed { name: "seed".into(), addresses: Some(vec![at(1), at(2)]) }, Time::ZERO);
        membership
    }

    fn drained(membership: &Membership) -> Vec<SocketAddr> {
        membership.members().iter().filter(|member| member.drained).map(|member| member.address).collect()
    }

    #[test]
    fn each_kind_of_drain_outlives_a_restart_and_ends_at_its_own_time() {
        let mut membership = started(BackendSource::Api, Cache::default(), NOON);
        let until = |seconds| Drain { until: Some(NOON + seconds), ..Drain::default() };
        membership.set_drain(at(1), Some(until(60)), Time::ZERO).unwrap();
        membership.handle_event(Event::ClusterDrains([(at(1), until(30)), (at(2), until(90))].into()), Time::ZERO);
        let mut membership = started(BackendSource::Api, membership.cache().clone(), NOON + 10);
        assert_eq!(drained(&membership), [at(1), at(2)]);
        for (seconds, left) in [(20, &[at(1), at(2)][..]), (50, &[at(2)]), (80, &[])] {
            assert_eq!(membership.deadline(), Some(Duration::from_secs(seconds)));
            membership.poll(Duration::from_secs(seconds));
            assert_eq!(drained(&membership), left);
        }
        assert_eq!(*membership.cache(), Cache::default());
    }

    #[test]
    fn an_order_to_disconnect_is_carried_out_once_even_across_a_restart() {
        let order = |id| {
            let drain = Drain { disconnect: Some(Disconnect::for_fleet(id, 1)), ..Drain::default() };
            Event::ClusterDrains([(at(1), drain)].into())
        };
        let mut membership = started(BackendSource::Api, Cache::default(), NOON);
        membership.handle_event(order(7), Time::ZERO);
        assert_eq!(membership.disconnects().len(), 1);
        membership.handle_event(Event::Disconnected(7), Time::ZERO);
        let mut membership = started(BackendSource::Api, membership.cache().clone(), NOON);
        membership.handle_event(order(7), Time::ZERO);
        assert_eq!(membership.disconnects().len(), 0);
        membership.handle_event(order(8), Time::ZERO);
        assert_eq!((membership.disconnects().len(), membership.cache().disconnected.len()), (1, 0));
    }

    #[test]
    fn an_earlier_releases_drain_holds_until_it_is_migrated_or_ended_and_no_other_joins_it() {
        let cache = || Cache { former_drains: [(at(1), Drain::default())].into(), ..Cache::default() };
        let mut membership = started(BackendSource::Api, cache(), NOON);
        membership.handle_event(Event::ClusterDrains([].into()), Time::ZERO);
        membership.handle_event(Event::FormerDrains([at(1), at(2)].into()), Time::ZERO);
        assert_eq!(drained(&membership), [at(1)]);
        membership.handle_event(Event::ClusterDrains([(at(1), Drain::default())].into()), Time::ZERO);
        assert_eq!(drained(&membership), [at(1)]);
        membership.handle_event(Event::ClusterDrains([].into()), Time::ZERO);
        assert_eq!(drained(&membership), []);

        let mut membership = started(BackendSource::Api, cache(), NOON);
        membership.handle_event(Event::FormerDrains([].into()), Time::ZERO);
        assert_eq!(drained(&membership), []);
    }

    #[test]
    fn a_removed_seed_goes_at_once_if_another_is_ready_and_otherwise_stays() {
        for (state, expected) in [(BackendState::Ready, 2), (BackendState::Dead, 3)] {
            let mut membership = started(BackendSource::Off, Cache::default(), NOON);
            membership.handle_event(Event::Seed { name: "old".into(), addresses: Some(vec![at(3)]) }, Time::ZERO);
            membership.handle_plan(&[PlanEntry { state, ..PlanEntry::ready(at(1)) }], Time::ZERO);
            membership.handle_event(Event::SeedRemoved { name: "old".into() }, Time::ZERO);
            assert_eq!(membership.members().iter().filter(|m| m.status != MemberStatus::Removed).count(), expected);
        }
    }

    #[test]
    fn only_a_backend_that_works_can_be_the_last_ready_one() {
        for (drained, other, is_last) in [
            (Tier::Ready, Tier::Suspect, false),
            (Tier::Ready, Tier::Backup, true),
            (Tier::Backup, Tier::Answering, true),
            (Tier::LastResort, Tier::LastResort, false),
        ] {
            let plan = [(1, drained), (2, other)].map(|(host, tier)| PlanEntry { tier, ..PlanEntry::ready(at(host)) });
            assert_eq!(is_last_ready(at(1), &plan), is_last, "{drained:?} beside {other:?}");
        }
    }
}
