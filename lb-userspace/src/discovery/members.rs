//! Merges the seeds, the cluster's list and the cache into the pool's members. No I/O happens here.

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use lb_common::MAX_BACKENDS;

use super::cache::Cache;
use crate::{
    config::values::{is_localhost, is_unicast},
    pool::Member,
};

const FORGET_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);
/// Longer than kubelet's longest back-off, so an apiserver in a crash loop keeps its port.
const OWN_APISERVER_GRACE: Duration = Duration::from_secs(600);

pub struct Members {
    /// The VIPs, which are never backends.
    excluded: Vec<SocketAddr>,
    pub seeds: Vec<SocketAddr>,
    /// None until the API has answered.
    listed: Option<BTreeSet<SocketAddr>>,
    pub cache: Cache,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Listing {
    Accepted,
    /// The last list stands.
    Empty,
    /// This many were listed, of which only some are used.
    TooLong(usize),
}

impl Members {
    pub fn new(excluded: Vec<SocketAddr>, cache: Cache) -> Self {
        Self { excluded, seeds: Vec::new(), listed: None, cache }
    }

    fn is_backend(&self, address: SocketAddr) -> bool {
        // `localhost` resolves to both families, and means the VIP even if only one of them is served.
        let is_vip = |vip: &SocketAddr| {
            *vip == address || (vip.port() == address.port() && is_localhost(vip.ip()) && is_localhost(address.ip()))
        };
        is_unicast(address.ip()) && address.port() != 0 && !self.excluded.iter().any(is_vip)
    }

    pub fn list(&mut self, addresses: &BTreeSet<SocketAddr>) -> Listing {
        let mut listed: Vec<_> = addresses.iter().copied().filter(|&address| self.is_backend(address)).collect();
        let count = listed.len();
        if count == 0 {
            return Listing::Empty;
        }
        // A flood of new addresses must not push out those that are known to work.
        listed.sort_by_key(|address| (!self.seeds.contains(address), !self.cache.backends.contains_key(address)));
        listed.truncate(MAX_BACKENDS);
        for (address, unlisted_for) in &mut self.cache.backends {
            *unlisted_for = if listed.contains(address) { 0 } else { (*unlisted_for).max(1) };
        }
        self.cache.backends.extend(listed.iter().map(|&address| (address, 0)));
        let kept: BTreeSet<_> = self.by_recency().into_iter().take(MAX_BACKENDS).collect();
        self.cache.backends.retain(|address, _| kept.contains(address));
        self.listed = Some(listed.into_iter().collect());
        if count > MAX_BACKENDS { Listing::TooLong(count) } else { Listing::Accepted }
    }

    fn by_recency(&self) -> Vec<SocketAddr> {
        let mut cached: Vec<_> = self.cache.backends.keys().copied().collect();
        cached.sort_by_key(|address| self.cache.backends[address]);
        cached
    }

    /// Counts time during which the API answered against the addresses that it does not list.
    pub fn age(&mut self, elapsed: Duration) {
        let Some(listed) = &self.listed else { return };
        self.cache.backends.retain(|address, unlisted_for| {
            if !listed.contains(address) {
                *unlisted_for = unlisted_for.saturating_add(elapsed.as_secs());
            }
            *unlisted_for < FORGET_AFTER.as_secs()
        });
    }

    pub fn is_listed(&self, address: SocketAddr) -> bool {
        self.listed.as_ref().is_some_and(|listed| listed.contains(&address))
    }

    /// Whether an apiserver is still expected to run at this member's address.
    pub fn is_expected(&self, member: &Member) -> bool {
        let lately = self.cache.backends.get(&member.address).is_some_and(|&age| age < OWN_APISERVER_GRACE.as_secs());
        lately || self.seeds.contains(&member.address)
    }

    pub fn members(&self, is_own: impl Fn(SocketAddr) -> bool) -> Vec<Member> {
        let mut addresses = Vec::new();
        for address in self.seeds.iter().copied().chain(self.by_recency()) {
            if addresses.len() < MAX_BACKENDS && self.is_backend(address) && !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        addresses.sort();
        let member = |address| Member {
            address,
            own: is_own(address),
            unlisted: self.listed.is_some() && !self.is_listed(address) && self.cache.backends.contains_key(&address),
            drained: self.cache.drained.contains(&address),
        };
        addresses.into_iter().map(member).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(host: u16) -> SocketAddr {
        SocketAddr::from(([0x2001, 0xdb8, 0, 0, 0, 0, 0, host], 6443))
    }

    fn view(members: &Members) -> Vec<(SocketAddr, bool)> {
        members.members(|_| false).iter().map(|member| (member.address, member.unlisted)).collect()
    }

    #[test]
    fn an_empty_list_changes_nothing_and_a_vip_is_never_a_backend() {
        let mut members = Members::new(vec![at(9)], Cache::default());
        members.seeds = vec![at(1), at(9)];
        assert_eq!(members.list(&[at(2), at(9)].into()), Listing::Accepted);
        assert_eq!(members.list(&[].into()), Listing::Empty);
        // A seed that was never listed may be the only address by which this node reaches that apiserver.
        assert_eq!(view(&members), [(at(1), false), (at(2), false)]);
    }

    #[test]
    fn localhost_in_the_other_family_is_the_vip_too() {
        let mut members = Members::new(vec!["127.0.0.1:6443".parse().unwrap()], Cache::default());
        members.seeds = ["[::1]:6443", "127.0.0.1:6443", "[::1]:8443"].map(|seed| seed.parse().unwrap()).into();
        assert_eq!(view(&members), [(members.seeds[2], false)]);
    }

    #[test]
    fn an_unlisted_address_drains_and_leaves_after_a_week_of_a_working_api() {
        let cache = Cache { backends: [(at(1), 0), (at(2), 0)].into(), ..Cache::default() };
        let mut members = Members::new(vec![], cache);
        members.age(FORGET_AFTER * 2);
        assert_eq!(view(&members), [(at(1), false), (at(2), false)]);
        members.list(&[at(1)].into());
        members.age(FORGET_AFTER - Duration::from_secs(60));
        assert_eq!(view(&members), [(at(1), false), (at(2), true)]);
        members.age(Duration::from_secs(60));
        assert_eq!(view(&members), [(at(1), false)]);
    }

    #[test]
    fn a_flood_of_endpoints_keeps_the_known_ones() {
        let mut members = Members::new(vec![], Cache::default());
        members.list(&[at(999)].into());
        assert_eq!(members.list(&(1..=1000).map(at).collect()), Listing::TooLong(1000));
        assert_eq!((view(&members).len(), members.cache.backends.len()), (MAX_BACKENDS, MAX_BACKENDS));
        assert!(view(&members).contains(&(at(999), false)));
    }
}
