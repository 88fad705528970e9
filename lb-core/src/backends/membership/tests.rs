//! Membership's rules, and its invariants in random histories in which any action may fail.

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use lb_common::MAX_BACKENDS;

use super::{Action, BackendSource, Cache, Event, Listing, Locality, Membership};
use crate::model::{BackendState, Binding, Drain, MemberStatus, MemberStatus::*, PlanEntry, Time};

const WEEK: u64 = 7 * 24 * 3600;

fn at(host: u16) -> SocketAddr {
    SocketAddr::from(([0x2001, 0xdb8, 0, 0, 0, 0, 0, host], 6443))
}

/// Membership with a disk and a set of backends that have connections.
struct World {
    membership: Membership,
    now: Time,
    disk: Cache,
    connected: BTreeSet<SocketAddr>,
    /// The share of actions that fail.
    failures: f64,
    rng: fastrand::Rng,
}

impl World {
    fn new(discovery: BackendSource, seeds: &[u16], disk: Cache) -> Self {
        let membership = Membership::new(vec![at(9)], discovery, disk.clone());
        let rng = fastrand::Rng::with_seed(1);
        let mut world = Self { membership, now: Time::ZERO, disk, connected: BTreeSet::new(), failures: 0.0, rng };
        world.resolve(seeds);
        world
    }

    fn send(&mut self, event: Event) {
        self.membership.handle_event(event, self.now);
        self.run(0);
    }

    fn resolve(&mut self, hosts: &[u16]) {
        self.send(Event::Seed { name: "seed".into(), addresses: Some(hosts.iter().copied().map(at).collect()) });
    }

    fn list(&mut self, hosts: impl IntoIterator<Item = u16>) -> Listing {
        self.send(Event::Listed(hosts.into_iter().map(at).collect()));
        self.membership.listing
    }

    fn host(&mut self, localities: &[(u16, Locality)], listeners: Option<&[SocketAddr]>) {
        let localities = localities.iter().map(|&(host, locality)| (at(host).ip(), locality)).collect();
        self.send(Event::Host { localities, listeners: listeners.map(Into::into) });
    }

    fn run(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        loop {
            let actions = self.membership.poll(self.now);
            let has_results = !actions.is_empty();
            for action in actions {
                let ok = self.rng.f64() >= self.failures;
                let result = match action {
                    Action::Save(cache) => {
                        if ok {
                            self.disk = cache;
                        }
                        Event::Saved { ok }
                    }
                    Action::CountConnections => Event::Counted(ok.then(|| self.connected.clone())),
                };
                self.membership.handle_event(result, self.now);
            }
            match self.membership.deadline() {
                _ if has_results => {}
                Some(next) if next <= end => {
                    assert!(next > self.now, "the deadline does not move on");
                    self.now = next;
                }
                _ => return self.now = end,
            }
        }
    }

    fn view(&self) -> Vec<(SocketAddr, MemberStatus)> {
        self.membership.members().iter().map(|member| (member.address, member.status)).collect()
    }
}

#[test]
fn an_empty_list_changes_nothing_and_a_vip_is_never_a_backend() {
    let mut world = World::new(BackendSource::Api, &[1, 9], Cache::default());
    assert_eq!(world.list([2, 9]), Listing::Accepted);
    assert_eq!(world.list([]), Listing::Empty);
    // A seed that was never listed may be the only address by which this node reaches that apiserver.
    assert_eq!(world.view(), [(at(1), Current), (at(2), Current)]);
}

#[test]
fn localhost_in_the_other_family_is_the_vip_too() {
    let mut membership = Membership::new(vec!["127.0.0.1:6443".parse().unwrap()], BackendSource::Api, Cache::default());
    let seeds = ["[::1]:6443", "127.0.0.1:6443", "[::1]:8443"].map(|seed| seed.parse().unwrap());
    membership.handle_event(Event::Seed { name: "localhost".into(), addresses: Some(seeds.into()) }, Time::ZERO);
    assert_eq!(membership.members().iter().map(|member| member.address).collect::<Vec<_>>(), [seeds[2]]);
}

#[test]
fn an_unlisted_address_drains_and_leaves_after_a_week_of_a_working_api() {
    let cache = Cache { backends: [(at(1), 0), (at(2), 0)].into(), ..Cache::default() };
    let mut world = World::new(BackendSource::Api, &[], cache);
    world.run(2 * WEEK);
    assert_eq!(world.view(), [(at(1), Current), (at(2), Current)]);
    world.list([1]);
    world.run(WEEK - 120);
    world.send(Event::ListLost);
    world.run(2 * WEEK);
    assert_eq!(world.view(), [(at(1), Current), (at(2), Unlisted)]);
    world.list([1]);
    world.run(180);
    assert_eq!((world.view(), world.disk.backends.len()), (vec![(at(1), Current)], 1));
}

#[test]
fn a_flood_of_endpoints_keeps_the_known_ones() {
    let mut world = World::new(BackendSource::Api, &[], Cache::default());
    world.list([999]);
    assert_eq!(world.list(10..1010), Listing::TooLong(1000));
    assert_eq!((world.view().len(), world.disk.backends.len()), (MAX_BACKENDS, MAX_BACKENDS));
    assert!(world.view().contains(&(at(999), Current)));
}

#[test]
fn a_backend_is_watched_for_as_long_as_it_has_connections() {
    let mut world = World::new(BackendSource::Off, &[1, 2], Cache::default());
    world.connected.insert(at(1));
    world.resolve(&[3]);
    world.run(600);
    assert_eq!(world.view(), [(at(1), Removed), (at(3), Current)]);
    world.connected.clear();
    world.run(11);
    assert_eq!(world.view(), [(at(3), Current)]);
}

#[test]
fn the_pinned_plans_backends_stand_in_until_something_better_is_known() {
    for (discovery, inherits) in
        [(BackendSource::Api, true), (BackendSource::CacheOnly, true), (BackendSource::Off, false)]
    {
        let mut world = World::new(discovery, &[1], Cache::default());
        world.send(Event::Inherited { planned: vec![at(1), at(2)], connected: vec![] });
        world.run(600);
        assert_eq!(world.view().contains(&(at(2), Inherited)), inherits, "{discovery:?}");
        world.membership.handle_plan(&[PlanEntry::ready(at(1))], world.now);
        assert_eq!(world.view().contains(&(at(2), Inherited)), discovery == BackendSource::Api);
        world.list([1]);
        world.run(2);
        assert_eq!(world.view(), [(at(1), Current)]);
    }
}

#[test]
fn a_demoted_node_stays_demoted_before_it_has_an_address_and_when_netlink_fails() {
    let disk = Cache {
        drain_terms: [(at(1), Default::default())].into(),
        own_apiserver: Binding::Removed,
        ..Cache::default()
    };
    let mut world = World::new(BackendSource::CacheOnly, &[1, 2], disk);
    world.host(&[], None);
    world.host(&[(1, Locality::NoRoute), (2, Locality::NoRoute)], Some(&[]));
    world.host(&[(1, Locality::Routed), (2, Locality::Routed)], Some(&[]));
    world.host(&[(1, Locality::Local), (2, Locality::Routed)], Some(&[]));
    world.host(&[], None);
    assert!(world.membership.members()[0].own);
    assert_eq!((world.membership.own_apiserver(), world.disk.own_apiserver), (None, Binding::Removed));
    // Once the operator has taken it out of the seeds, a later promotion starts afresh.
    world.resolve(&[2]);
    world.run(2);
    assert_eq!(world.disk.own_apiserver, Binding::Unknown);
}

#[test]
fn only_a_drain_while_it_is_known_to_be_stopped_removes_the_own_apiserver() {
    let wildcard = ["[::]:6443".parse().unwrap()];
    for (listeners, state, removed) in [
        (Some(&wildcard[..]), BackendState::Ready, false),
        (Some(&[]), BackendState::Refusing, true),
        (None, BackendState::Ready, false),
        (None, BackendState::Refusing, true),
    ] {
        let mut world = World::new(BackendSource::Off, &[1], Cache::default());
        world.host(&[(1, Locality::Local)], listeners);
        world.membership.handle_plan(&[PlanEntry { state, ..PlanEntry::ready(at(1)) }], world.now);
        world.membership.set_drain(at(1), Some(Drain::default()), world.now).unwrap();
        assert_eq!(world.membership.own_apiserver().is_none(), removed, "{listeners:?} {state}");
    }
}

#[test]
fn the_invariants_hold_in_any_history() {
    let mut watched = 0;
    for seed in 0..100 {
        let mut world = World::new(BackendSource::Api, &[], Cache::default());
        (world.rng, world.failures) = (fastrand::Rng::with_seed(seed), 0.3);
        let (mut seeds, mut drained) = (Vec::new(), BTreeSet::new());
        for _ in 0..100 {
            let before = world.view();
            let most = if world.rng.u8(..10) == 0 { 60 } else { 4 };
            let hosts: Vec<_> = (0..world.rng.usize(..most)).map(|_| world.rng.u16(1..70)).collect();
            let some_member = world.rng.choice(&before).map(|&(address, status)| (address, status != Removed));
            match (world.rng.u8(..8), some_member) {
                (0, _) => {
                    seeds = hosts.iter().copied().take(8).collect();
                    world.resolve(&seeds);
                }
                (1 | 2, _) if world.list(hosts.clone()) == Listing::Empty => {
                    assert_eq!(world.view(), before, "seed {seed}")
                }
                (3, _) => world.send(Event::ListLost),
                (4, Some((address, true))) => drop(world.connected.insert(address)),
                (5, Some((address, _))) => drop(world.connected.remove(&address)),
                (6, Some((address, true))) => {
                    let drain = !drained.remove(&address) && drained.insert(address);
                    world.membership.set_drain(address, drain.then(Drain::default), world.now).unwrap();
                }
                _ => {}
            }
            let pause = world.rng.u64(..20);
            world.run(pause);

            let in_plan: Vec<_> = world.view().into_iter().filter(|member| member.1 != Removed).map(|m| m.0).collect();
            assert!(in_plan.len() <= MAX_BACKENDS && !in_plan.contains(&at(9)), "seed {seed}");
            assert!(seeds.iter().all(|&host| host == 9 || in_plan.contains(&at(host))), "seed {seed}: a seed is lost");
            let is_watched = |address: &SocketAddr| world.view().iter().any(|member| member.0 == *address);
            assert!(world.connected.iter().all(is_watched), "seed {seed}: a backend with connections is forgotten");
            watched += world.connected.iter().filter(|address| !in_plan.contains(address)).count();
            let members = world.membership.members();
            assert!(members.iter().all(|member| member.drained == drained.contains(&member.address)), "seed {seed}");
        }
        world.failures = 0.0;
        world.connected.clear();
        world.run(120);
        assert!(world.view().iter().all(|member| member.1 != Removed), "seed {seed}");
        assert!(world.disk.same_apart_from_ages(&world.membership.cache), "seed {seed}: the disk is behind");
        assert_eq!(BTreeSet::from_iter(world.disk.drain_terms.keys().copied()), drained, "seed {seed}");
    }
    assert!(watched > 100, "only {watched} removed backends had connections");
}
