//! Membership decides which addresses are backends. It merges the seeds, the cluster's list, the cache and drains.

mod cache;
mod drains;
mod event;
mod own_apiserver;
mod removed;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use lb_common::MAX_BACKENDS;
use tracing::{debug, warn};

use self::removed::RemovedBackends;
use crate::model::{
    BackendState, Member, MemberStatus, PlanEntry, Time,
    address::{is_localhost, is_unicast},
    back_off,
};

pub use self::{
    cache::Cache,
    drains::is_last_ready,
    event::{Action, BackendSource, Event, Listing, Locality, NotABackend},
};

/// The name of the seed that comes from the credentials, and not from the operator.
pub const KUBECONFIG_SEED: &str = "the kubeconfig's server";
const AGING_INTERVAL: Duration = Duration::from_secs(60);
/// Counting unlisted time does not call for a write more often than this.
const SAVE_AGES_INTERVAL: Duration = Duration::from_secs(3600);
const FIRST_SAVE_RETRY: Duration = Duration::from_secs(2);
const LONGEST_SAVE_RETRY: Duration = Duration::from_secs(60);

pub struct Membership {
    /// The VIPs are never backends.
    vips: Vec<SocketAddr>,
    discovery: BackendSource,
    seeds: BTreeMap<String, Option<Vec<SocketAddr>>>,
    /// An intercepted endpoint is no seed merely for being the kubeconfig's server.
    endpoints: Vec<SocketAddr>,
    /// This is None until the API has answered.
    listed: Option<BTreeSet<SocketAddr>>,
    listing: Listing,
    /// While the list is current, this is the time up to which unlisted addresses have been aged.
    aged_until: Option<Time>,
    inherited: Vec<SocketAddr>,
    /// New seeds may be mistyped, so those that they replace stay until another backend is ready.
    former_seeds: BTreeSet<SocketAddr>,
    /// What the wall clock would have shown when the agent started.
    started_at: Duration,
    removed: RemovedBackends,
    cache: Cache,
    storage: Storage,
    localities: BTreeMap<IpAddr, Locality>,
    listeners: Option<Vec<SocketAddr>>,
    states: BTreeMap<SocketAddr, BackendState>,
    members: Vec<Member>,
}

/// What the disk is thought to hold.
struct Storage {
    saved: Cache,
    saved_at: Time,
    failures: u32,
    /// When the cache is written whether or not it has changed.
    forced_at: Option<Time>,
}

impl Membership {
    pub fn new(vips: Vec<SocketAddr>, discovery: BackendSource, mut cache: Cache) -> Self {
        if discovery == BackendSource::Off {
            cache.backends.clear();
        }
        let mut membership = Self {
            vips,
            discovery,
            seeds: BTreeMap::new(),
            endpoints: Vec::new(),
            listed: None,
            listing: Listing::Accepted,
            aged_until: None,
            inherited: Vec::new(),
            former_seeds: BTreeSet::new(),
            started_at: Duration::ZERO,
            removed: RemovedBackends::default(),
            storage: Storage { saved: cache.clone(), saved_at: Time::ZERO, failures: 0, forced_at: None },
            cache,
            localities: BTreeMap::new(),
            listeners: None,
            states: BTreeMap::new(),
            members: Vec::new(),
        };
        membership.update_members(Time::ZERO);
        membership
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }

    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    pub fn has_unsaved_changes(&self) -> bool {
        self.cache != self.storage.saved || self.storage.forced_at.is_some()
    }

    /// The released names of the places that an address came from.
    pub fn sources(&self, address: SocketAddr) -> Vec<&'static str> {
        let listed = self.is_listed(address);
        let cached = !listed && self.cache.backends.contains_key(&address);
        let pinned = self.inherited.contains(&address) && !cached && !self.is_seed(address);
        let sources = [("seed", self.is_seed(address)), ("listed", listed), ("cache", cached), ("pinned", pinned)];
        sources.into_iter().filter(|&(_, applies)| applies).map(|(name, _)| name).collect()
    }

    pub fn handle_event(&mut self, event: Event, now: Time) {
        self.age_cache(now);
        match event {
            Event::Seed { name, addresses } => drop(self.seeds.insert(name, addresses)),
            Event::SeedRemoved { name } => {
                self.former_seeds.extend(self.seeds.remove(&name).into_iter().flatten().flatten())
            }
            Event::Vips(vips) => self.vips = vips,
            Event::ClusterDrains(drains) => {
                self.cache.former_drains.retain(|backend, _| !drains.contains_key(backend));
                self.cache.cluster_drains = drains;
            }
            // Others than administrators may write there, so a drain that was not in force already is never taken up.
            Event::FormerDrains(stored) => self.cache.former_drains.retain(|backend, _| stored.contains(backend)),
            Event::Disconnected(id) => drop(self.cache.disconnected.insert(id)),
            Event::Rebalanced(id, until) => drop(self.cache.rebalanced.insert(id, until)),
            Event::Endpoints(addresses) => self.endpoints = addresses,
            Event::Listed(addresses) => self.handle_list(addresses, now),
            Event::ListLost => self.aged_until = None,
            Event::Inherited { planned, connected } => {
                if self.discovery != BackendSource::Off && self.listed.is_none() {
                    self.inherited = planned;
                }
                for address in connected {
                    self.removed.add(address, now);
                }
            }
            Event::Host { localities, listeners } => {
                self.localities.retain(|ip, _| self.members.iter().any(|member| member.address.ip() == *ip));
                self.localities.extend(localities);
                self.listeners = listeners;
            }
            Event::Counted(connected) => self.removed.handle_count(connected.as_ref(), now),
            Event::Saved { ok: true } => self.storage.failures = 0,
            Event::Saved { ok: false } => {
                self.storage.failures += 1;
                let pause = back_off(self.storage.failures, FIRST_SAVE_RETRY, LONGEST_SAVE_RETRY);
                self.storage.forced_at.get_or_insert(now + pause);
            }
        }
        self.update_members(now);
    }

    /// Takes note of the pool's view of the members.
    pub fn handle_plan(&mut self, plan: &[PlanEntry], now: Time) {
        self.states = plan.iter().map(|entry| (entry.address, entry.state)).collect();
        // No list will ever confirm the inherited backends, so they are kept only until another one works.
        if self.discovery == BackendSource::CacheOnly && plan.iter().any(|entry| entry.state == BackendState::Ready) {
            self.inherited.clear();
        }
        self.update_members(now);
    }

    fn handle_list(&mut self, addresses: BTreeSet<SocketAddr>, now: Time) {
        let mut listed: Vec<_> = addresses.into_iter().filter(|&address| self.can_be_backend(address)).collect();
        let listing = match listed.len() {
            0 => Listing::Empty,
            count if count > MAX_BACKENDS => Listing::TooLong(count),
            _ => Listing::Accepted,
        };
        match listing {
            _ if std::mem::replace(&mut self.listing, listing) == listing => {}
            Listing::Accepted => {}
            Listing::Empty => warn!("the cluster lists no apiserver; the known backends stay"),
            Listing::TooLong(count) => warn!("the cluster lists {count} apiservers; the limit is {MAX_BACKENDS}"),
        }
        if listing == Listing::Empty {
            self.aged_until = None;
            return;
        }
        // A flood of new addresses must not push out those that are known to work.
        listed.sort_by_key(|&address| (!self.is_seed(address), !self.cache.backends.contains_key(&address)));
        let listed = listed.into_iter().take(MAX_BACKENDS).collect();
        self.cache.record_listing(&listed);
        self.listed = Some(listed);
        self.aged_until.get_or_insert(now);
        self.inherited.clear();
    }

    fn age_cache(&mut self, now: Time) {
        if let (Some(listed), Some(aged_until)) = (&self.listed, &mut self.aged_until) {
            let seconds = now.saturating_sub(*aged_until).as_secs();
            *aged_until += Duration::from_secs(seconds);
            self.cache.age(listed, seconds);
        }
    }

    fn can_be_backend(&self, address: SocketAddr) -> bool {
        // `localhost` resolves to both families, and means the VIP even if only one of them is served.
        let is_vip = |vip: &SocketAddr| {
            *vip == address || (vip.port() == address.port() && is_localhost(vip.ip()) && is_localhost(address.ip()))
        };
        is_unicast(address.ip()) && address.port() != 0 && !self.vips.iter().any(is_vip)
    }

    fn seed_addresses(&self) -> BTreeSet<SocketAddr> {
        let mut all = BTreeSet::new();
        for (name, addresses) in &self.seeds {
            let is_seed = |address: &&SocketAddr| name != KUBECONFIG_SEED || !self.endpoints.contains(address);
            all.extend(addresses.iter().flatten().filter(is_seed));
        }
        all
    }

    fn is_seed(&self, address: SocketAddr) -> bool {
        self.seed_addresses().contains(&address)
    }

    /// Whether an address is a seed only for being the kubeconfig's server, while the apiservers are known otherwise.
    fn may_be_a_balancer(&self, address: SocketAddr) -> bool {
        let given: Vec<_> = self.seeds.iter().filter(|(name, _)| *name != KUBECONFIG_SEED).collect();
        let is_given = given.iter().any(|(_, addresses)| addresses.iter().flatten().any(|&seed| seed == address));
        self.is_seed(address) && !is_given && !(given.is_empty() && self.cache.backends.is_empty())
    }

    fn is_listed(&self, address: SocketAddr) -> bool {
        self.listed.as_ref().is_some_and(|listed| listed.contains(&address))
    }

    fn status(&self, address: SocketAddr) -> MemberStatus {
        let is_cached = self.cache.backends.contains_key(&address);
        if is_cached && self.listed.is_some() && !self.is_listed(address) {
            MemberStatus::Unlisted
        } else if !is_cached && self.may_be_a_balancer(address) {
            MemberStatus::KubeconfigServer
        } else if is_cached || self.is_seed(address) {
            MemberStatus::Current
        } else if self.former_seeds.contains(&address) {
            MemberStatus::FormerSeed
        } else {
            MemberStatus::Inherited
        }
    }

    fn update_members(&mut self, now: Time) {
        self.forget_ended_drains(now);
        let is_successor =
            |(&address, &state)| state == BackendState::Ready && self.status(address) == MemberStatus::Current;
        if self.states.iter().any(is_successor) {
            self.former_seeds.clear();
        }
        let mut standings = BTreeMap::new();
        let stand_ins: Vec<_> = self.inherited.iter().chain(&self.former_seeds).copied().collect();
        for address in self.seed_addresses().into_iter().chain(self.cache.by_recency()).chain(stand_ins) {
            if standings.len() < MAX_BACKENDS && self.can_be_backend(address) {
                standings.insert(address, self.status(address));
                self.removed.forget(address);
            }
        }
        for member in &self.members {
            if member.status != MemberStatus::Removed && !standings.contains_key(&member.address) {
                self.removed.add(member.address, now);
            }
        }
        standings.extend(self.removed.addresses().map(|address| (address, MemberStatus::Removed)));
        let member = |(address, status): (SocketAddr, MemberStatus)| Member {
            address,
            status,
            own: self.localities.get(&address.ip()) == Some(&Locality::Local),
            drained: !self.drains(address).is_empty(),
        };
        let members: Vec<_> = standings.into_iter().map(member).collect();
        for Member { address, own, status, drained } in members.iter().filter(|new| !self.members.contains(new)) {
            debug!(backend = %address, ?status, own, drained, sources = ?self.sources(*address), "member");
        }
        self.members = members;
        self.update_binding();
    }

    /// Returns everything that is due. Call it after each event, and at [`Membership::deadline`].
    pub fn poll(&mut self, now: Time) -> Vec<Action> {
        if self.aged_until.is_some_and(|until| until + AGING_INTERVAL <= now) {
            self.age_cache(now);
            self.update_members(now);
        }
        if self.next_expiry().is_some_and(|at| at <= now) {
            self.update_members(now);
        }
        let mut actions = Vec::new();
        let Storage { saved, saved_at, forced_at, .. } = &mut self.storage;
        let ages_are_due = self.cache != *saved && *saved_at + SAVE_AGES_INTERVAL <= now;
        if !self.cache.same_apart_from_ages(saved) || ages_are_due || forced_at.is_some_and(|at| at <= now) {
            (*saved, *saved_at, *forced_at) = (self.cache.clone(), now, None);
            actions.push(Action::Save(self.cache.clone()));
        }
        if self.removed.start_count_if_due(now) {
            actions.push(Action::CountConnections);
        }
        actions
    }

    pub fn deadline(&self) -> Option<Time> {
        let aging = self.aged_until.map(|until| until + AGING_INTERVAL);
        [aging, self.storage.forced_at, self.removed.deadline(), self.next_expiry()].into_iter().flatten().min()
    }
}
