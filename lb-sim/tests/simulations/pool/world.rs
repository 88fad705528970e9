//! One node's pool on a virtual clock, with backends that answer as real apiservers do.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use lb_common::Exchange;
use lb_core::{
    backends::pool::{Action, Event, Pool, Sample, TrafficWatch},
    model::{BackendState, DiscoveryMethod, Member, MemberStatus, PlanEntry, Time},
};
use lb_sim::Link;

pub use lb_sim::{Condition, ms};

/// A client of one backend. It has one request at a time.
#[derive(Clone, Copy, Default)]
struct Client {
    sent: u32,
    received: u32,
    /// When it was sent, and how long it takes a healthy backend.
    request: Option<(Time, Duration)>,
}

pub struct World {
    pub pool: Pool,
    pub now: Time,
    /// The share of resets that fail.
    pub reset_failures: f64,
    pub rng: fastrand::Rng,
    /// Every action so far, with its time and its backend.
    pub actions: Vec<(Time, usize, Action)>,
    pub members: Vec<Member>,
    pub links: Vec<Link>,
    clients: Vec<Client>,
    pending: BTreeMap<(Time, u64), (usize, Event)>,
    keepalive_at: Time,
    traffic: TrafficWatch,
    sample_at: Time,
}

fn address(index: usize) -> SocketAddr {
    ([192, 0, 2, index as u8], 6443).into()
}

impl World {
    pub fn new(backends: usize, dead_after: Duration, seed: u64) -> Self {
        let mut pool = Pool::new(dead_after, seed);
        let member =
            |index| Member { address: address(index), own: false, status: MemberStatus::Current, drained: false };
        let members: Vec<_> = (0..backends).map(member).collect();
        pool.set_members(&members, Time::ZERO);
        let mut rng = fastrand::Rng::with_seed(!seed);
        let keepalive_at = ms(rng.u64(..1000));
        let mut world = Self {
            pool,
            now: Time::ZERO,
            reset_failures: 0.0,
            rng,
            actions: Vec::new(),
            members,
            links: vec![Link::default(); backends],
            clients: vec![Client::default(); backends],
            pending: BTreeMap::new(),
            keepalive_at,
            traffic: TrafficWatch::default(),
            sample_at: Time::MAX,
        };
        world.sample_clients();
        world
    }

    /// A pool that has been running for a while with every backend up.
    pub fn settled(backends: usize, seed: u64) -> Self {
        let mut world = Self::new(backends, ms(1000), seed);
        world.run(ms(20_000));
        world.actions.clear();
        world
    }

    /// The same where the cluster's list is watched, at any point between two probes.
    pub fn watching(backends: usize, seed: u64) -> Self {
        let mut world = Self::new(backends, ms(1000), seed);
        world.pool.set_discovery(Some(DiscoveryMethod::WatchEndpointslices));
        world.run(ms(20_000 + seed * 7919 % 15_000));
        world.actions.clear();
        world
    }

    /// How often this action has been taken for a backend.
    pub fn count(&self, index: usize, action: Action) -> usize {
        self.actions.iter().filter(|taken| (taken.1, taken.2) == (index, action)).count()
    }

    pub fn change_member(&mut self, index: usize, change: impl FnOnce(&mut Member)) {
        change(&mut self.members[index]);
        self.pool.set_members(&self.members, self.now);
    }

    pub fn condition(&self, index: usize) -> Condition {
        self.links[index].condition
    }

    pub fn set(&mut self, index: usize, condition: Condition) {
        if self.links[index].set(condition, self.now) {
            self.report(index, ms(1), Event::ProbeConnectionClosed);
        }
    }

    /// A client sends a request that takes a healthy backend this long, unless it is still waiting for its last.
    pub fn request(&mut self, index: usize, work: Duration) {
        let client = &mut self.clients[index];
        if client.request.is_none() {
            (client.request, client.sent) = (Some((self.now, work)), client.sent + 600);
        }
        if self.sample_at == Time::MAX {
            self.sample_at = self.now + ms(self.rng.u64(..500));
        }
    }

    pub fn report(&mut self, index: usize, delay: Duration, event: Event) {
        self.pending.insert((self.now + delay, self.rng.u64(..)), (index, event));
    }

    pub fn plan(&self) -> Vec<PlanEntry> {
        self.pool.plan(self.now)
    }

    /// Each reset of all of a backend's connections so far, with its time, its backend and the state that caused it.
    pub fn resets(&self) -> Vec<(Time, usize, BackendState)> {
        let reset = |&(at, index, action)| match action {
            Action::Reset(state) => Some((at, index, state)),
            _ => None,
        };
        self.actions.iter().filter_map(reset).collect()
    }

    /// When the clients that wait for a backend were reset, and which backend that was.
    pub fn waiting_resets(&self) -> Vec<(Time, usize)> {
        self.actions.iter().filter(|taken| taken.2 == Action::ResetWaiting).map(|taken| (taken.0, taken.1)).collect()
    }

    pub fn run(&mut self, duration: Duration) {
        let end = self.now + duration;
        for _ in 0..1_000_000 {
            for (backend, action) in self.pool.poll(self.now) {
                let index = (0..self.links.len()).find(|&index| address(index) == backend).unwrap();
                self.actions.push((self.now, index, action));
                self.perform(index, action);
            }
            let event_at = self.pending.first_key_value().map(|((at, _), _)| *at);
            let next = self
                .pool
                .deadline(self.now)
                .into_iter()
                .chain(event_at)
                .fold(self.keepalive_at.min(self.sample_at), Time::min);
            self.now = self.now.max(next.min(end));
            if next > end {
                return;
            }
            if event_at == Some(next) {
                let (index, event) = self.pending.pop_first().unwrap().1;
                self.pool.handle_event(address(index), event, self.now);
            } else if next == self.sample_at {
                self.sample_clients();
            } else if next == self.keepalive_at {
                self.keepalive_at += ms(1000);
                for index in 0..self.links.len() {
                    if let Some((delay, event)) = self.links[index].send_keepalive(self.now, &mut self.rng) {
                        self.report(index, delay, event);
                    }
                }
            }
        }
        panic!("the pool's deadline does not move on from {:?}", self.now);
    }

    fn sample_clients(&mut self) {
        let sample = |(index, client): (usize, &mut Client)| {
            let delay = self.links[index].condition.delay();
            if client.request.take_if(|(at, work)| delay.is_some_and(|delay| self.now >= *at + *work + delay)).is_some()
            {
                client.received += 700;
            }
            let exchange = if client.request.is_some() { Exchange::ClientSentLast } else { Exchange::BackendSentLast };
            let Client { sent, received, .. } = *client;
            Sample { id: index as u64, backend: address(index), sent, received, unacknowledged: 0, exchange }
        };
        let samples: Vec<_> = self.clients.iter_mut().enumerate().map(sample).collect();
        for (backend, event) in self.traffic.observe(&samples, self.now) {
            self.pool.handle_event(backend, event, self.now);
        }
        // Looking at idle connections would only slow the simulation down.
        let is_busy = self.clients.iter().any(|client| client.request.is_some());
        self.sample_at = if is_busy { self.now + TrafficWatch::INTERVAL } else { Time::MAX };
    }

    fn perform(&mut self, index: usize, action: Action) {
        match action {
            Action::Reset(_) if self.rng.f64() < self.reset_failures => self.report(index, ms(1), Event::ResetFailed),
            Action::Reset(_) | Action::ResetWaiting => self.clients[index].request = None,
            _ => {
                for (delay, event) in self.links[index].answer(action, self.now, &mut self.rng) {
                    self.report(index, delay, event);
                }
            }
        }
    }
}
