//! The pool decides which backends get new connections, and whose connections are reset.

mod backend;
mod comparison;
mod event;
mod evidence;
mod grace;
mod preference;
mod resets;
mod traffic;
mod witnesses;

use std::{net::SocketAddr, time::Duration};

use lb_common::Tier;
use tracing::{debug, trace};

use self::backend::{Backend, Health, RETRY_INTERVAL};
use crate::model::{DiscoveryMethod, Member, MemberStatus, PlanEntry, Time};

pub use self::{
    event::{Action, Event, Identity, NewConnectionOutcome, ProbeOutcome, Wait},
    preference::Preference,
    traffic::{PendingConnects, Sample, TrafficWatch},
};

/// The time between probes of a ready backend, while a watch of the cluster's list tells us of any shutdown.
const WATCHED_PROBE_INTERVAL: Duration = Duration::from_secs(15);
/// The same while only a probe can find a shutdown.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// This is added while discovery polls, so that probes and polls together stay within one request per 5 s.
const POLLING_ALLOWANCE: Duration = Duration::from_millis(1500);
/// The time between probes of an apiserver that routers send clients to. No dataplane sees those clients wait.
const ANNOUNCED_PROBE_INTERVAL: Duration = Duration::from_millis(500);

pub struct Pool {
    backends: Vec<Backend>,
    dead_after: Duration,
    /// This is None while the cluster's list is not being followed.
    discovery: Option<DiscoveryMethod>,
    preference: Preference,
    /// Routers send clients straight to this node's own apiserver.
    own_is_announced: bool,
    witness_offset: usize,
    resets_paused_until: Time,
    rng: fastrand::Rng,
}

impl Pool {
    pub fn new(dead_after: Duration, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let witness_offset = rng.usize(..);
        Self {
            backends: Vec::new(),
            dead_after,
            discovery: None,
            preference: Preference::default(),
            own_is_announced: false,
            witness_offset,
            resets_paused_until: Time::ZERO,
            rng,
        }
    }

    pub fn set_members(&mut self, members: &[Member], now: Time) {
        self.pause_resets_if_all_are_down(now);
        let mut known = std::mem::take(&mut self.backends);
        for &member in members {
            let mut backend = match known.iter().position(|backend| backend.member.address == member.address) {
                Some(index) => known.swap_remove(index),
                None => Backend::new(member, self.rng.u64(..), now),
            };
            // A fleet hears of a listing in one moment, and has no need to ask a backend that it knows to be ready.
            let is_confirmation = member.status == MemberStatus::Current && backend.health == Health::Ready;
            if backend.member.status != member.status && !is_confirmation {
                backend.probes.soon(now);
            }
            backend.member = member;
            self.backends.push(backend);
        }
    }

    pub fn set_dead_after(&mut self, dead_after: Duration) {
        self.dead_after = dead_after;
    }

    pub fn set_discovery(&mut self, discovery: Option<DiscoveryMethod>) {
        self.discovery = discovery;
    }

    pub fn set_own_is_announced(&mut self, is_announced: bool, now: Time) {
        if !std::mem::replace(&mut self.own_is_announced, is_announced) && is_announced {
            self.backends.iter_mut().filter(|backend| backend.member.own).for_each(|own| own.probes.soon(now));
        }
    }

    /// No dataplane sees the clients that routers bring, so they are taken to be waiting whenever a probe is.
    fn has_unseen_clients(&self, index: usize) -> bool {
        self.own_is_announced && self.backends[index].member.own
    }

    /// Probes every backend soon. New credentials may change what each probe says.
    pub fn probe_all(&mut self, now: Time) {
        for backend in &mut self.backends {
            backend.probes.soon(now);
        }
    }

    pub fn handle_event(&mut self, address: SocketAddr, event: Event, now: Time) {
        self.pause_resets_if_all_are_down(now);
        let Some(index) = self.backends.iter().position(|backend| backend.member.address == address) else { return };
        if matches!(event, Event::ClientAnswered | Event::ShortConnection | Event::RoundTrip(_)) {
            trace!(backend = %address, ?event, "evidence");
        } else {
            debug!(backend = %address, ?event, "evidence");
        }
        self.backends[index].evidence.record(&event, now);
        match event {
            Event::RoundTrip(time) => self.backends[index].round_trip = Some(time),
            Event::Probed { started, outcome, identity } => self.handle_probe(index, started, outcome, identity, now),
            Event::SynAnswered { sent, accepted } => {
                if accepted {
                    self.record_witness(index, sent);
                }
                self.backends[index].handle_syn_answer(sent, accepted, now);
            }
            Event::NewConnectionProbed { started, outcome } => {
                self.backends[index].handle_new_connection_probe(started, outcome, now);
            }
            Event::Acknowledged { ago } => {
                self.record_witness(index, now.saturating_sub(ago));
                self.backends[index].handle_acknowledgement(now.saturating_sub(ago));
            }
            Event::ConnectionFailed => {
                let mut others = self.backends.iter().filter(|other| other.member.address != address);
                let is_alone = !others.any(|other| other.new_connections.has_failed_lately(now));
                self.backends[index].handle_connection_failure(is_alone, now);
            }
            Event::ShortConnection => self.backends[index].new_connections.handle_hint(now),
            Event::ClientAnswered => self.backends[index].readiness.client_answered_at = Some(now),
            Event::ClientsWaiting(wait) => self.backends[index].handle_clients_waiting(wait, now),
            Event::RecentTraffic { found } => self.backends[index].handle_recent_traffic(found, now),
            Event::ResetFailed => self.handle_reset_failure(index, now),
            Event::ConnectionTrouble => self.backends[index].handle_connection_trouble(now),
            Event::ProbeConnectionClosed => self.backends[index].handle_probe_connection_closed(now),
        }
        self.pause_resets_if_all_are_down(now);
    }

    fn handle_probe(&mut self, index: usize, started: Time, outcome: ProbeOutcome, identity: Identity, now: Time) {
        let (ca_was_confirmed, was_unready) = (self.ca_is_confirmed(), self.backends[index].is_unready());
        if !self.backends[index].probes.finish(started) {
            return;
        }
        let was_due = self.backends[index].health == Health::Ready && started >= self.backends[index].timer_at;
        self.backends[index].handle_probe(started, outcome, identity, ca_was_confirmed, now);
        self.schedule_probe(index, was_due, now);
        if !was_unready && self.backends[index].is_unready() {
            // If etcd is the cause, the others are unready too.
            for other in self.backends.iter_mut().filter(|other| other.health == Health::Ready) {
                other.probes.soon(now);
            }
        }
        if !ca_was_confirmed && self.ca_is_confirmed() {
            for backend in &mut self.backends {
                backend.handle_ca_confirmed(now);
            }
        }
    }

    /// `was_due` is whether the probe that has just ended was the timer's, of a backend that was ready already.
    fn schedule_probe(&mut self, index: usize, was_due: bool, now: Time) {
        let backend = &mut self.backends[index];
        let started = backend.probes.last_started().unwrap_or(now);
        if backend.health != Health::Ready || backend.recovery.hold(now).is_some() {
            return backend.probes.no_later_than(started + RETRY_INTERVAL - Duration::from_millis(self.rng.u64(..400)));
        }
        if self.own_is_announced && backend.member.own {
            backend.new_connections.handle_hint(now);
            return backend.probes.no_later_than(now + ANNOUNCED_PROBE_INTERVAL);
        }
        // Without a probe connection there are no keepalives either, so only probes can find a backend silent.
        let (interval, jitter) = match self.discovery {
            Some(method) if method.is_watch() && backend.has_probe_connection() => {
                (WATCHED_PROBE_INTERVAL, Duration::from_millis(300))
            }
            Some(DiscoveryMethod::PollEndpoints) => (PROBE_INTERVAL + POLLING_ALLOWANCE, Duration::from_secs(1)),
            _ => (PROBE_INTERVAL, Duration::from_secs(1)),
        };
        // An event makes a whole fleet probe at once, and it must not then stay in step.
        let shortest = if was_due { interval } else { Duration::from_secs(1) };
        let pause = shortest + (interval + jitter - shortest).mul_f64(self.rng.f64());
        backend.timer_at = now + pause;
        backend.probes.no_later_than(backend.readiness.next_probe(started, now).unwrap_or(Time::MAX).min(now + pause));
    }

    /// While no backend is verified, it is our CA that is likely to be wrong, and certificates count against nobody.
    fn ca_is_confirmed(&self) -> bool {
        self.backends.iter().any(|backend| backend.identity == Identity::Ours)
    }

    fn in_plan(&self) -> impl Iterator<Item = &Backend> {
        self.backends.iter().filter(|backend| !backend.is_removed())
    }

    /// Whether the clients of `than` would be better off at `candidate`. They may be bound to their address family.
    fn is_better(&self, candidate: usize, than: usize) -> bool {
        let (new, old) = (&self.backends[candidate], &self.backends[than]);
        let same_family = new.member.address.is_ipv4() == old.member.address.is_ipv4();
        let takes_clients = new.health == Health::Ready && !new.is_removed() && !new.fails_new_connections();
        candidate != than && takes_clients && same_family
    }

    fn better_than(&self, index: usize) -> Vec<usize> {
        (0..self.backends.len()).filter(|&candidate| self.is_better(candidate, index)).collect()
    }

    /// Returns everything that is due. Call it after each event, and at [`Pool::deadline`].
    pub fn poll(&mut self, now: Time) -> Vec<(SocketAddr, Action)> {
        self.pause_resets_if_all_are_down(now);
        for index in 0..self.backends.len() {
            self.poll_reset(index, now);
            self.poll_silence_check(index, now);
        }
        self.update_preference(now);
        let mut actions = Vec::new();
        for backend in &mut self.backends {
            backend.poll_probes(now);
            actions.extend(backend.actions.drain(..).map(|action| (backend.member.address, action)));
        }
        actions
    }

    pub fn deadline(&self, now: Time) -> Option<Time> {
        let of_backend = |(index, backend): (usize, &Backend)| [backend.deadline(now), self.reset_deadline(index, now)];
        self.backends.iter().enumerate().flat_map(of_backend).flatten().min()
    }

    pub fn plan(&self, now: Time) -> Vec<PlanEntry> {
        let ours_answers = self.in_plan().any(|backend| backend.identity == Identity::Ours && backend.answers());
        let entry = |backend: &Backend| {
            let mut entry = backend.plan_entry(now);
            if !backend.is_preferred {
                preference::demote(&mut entry);
            }
            if ours_answers && matches!(backend.identity, Identity::Foreign(_)) {
                (entry.tier, entry.weight) = (Tier::LastResort, 0);
            }
            entry
        };
        self.in_plan().map(entry).collect()
    }

    /// What has lately been observed of a backend, in words.
    pub fn evidence(&self, address: SocketAddr, now: Time) -> Vec<String> {
        let backend = self.backends.iter().find(|backend| backend.member.address == address);
        backend.map(|backend| backend.evidence.lines(now)).unwrap_or_default()
    }

    /// The backends that have left the plan, and are watched only for the connections that they still have.
    pub fn removed(&self, now: Time) -> Vec<PlanEntry> {
        self.backends.iter().filter(|backend| backend.is_removed()).map(|backend| backend.plan_entry(now)).collect()
    }

    /// Whether enough is known to replace a plan that an earlier agent left in the kernel.
    pub fn is_settled(&self) -> bool {
        let is_usable = |backend: &Backend| {
            backend.health == Health::Ready
                && !backend.member.drained
                && !matches!(backend.member.status, MemberStatus::Inherited | MemberStatus::KubeconfigServer)
                && !matches!(backend.identity, Identity::Foreign(_))
        };
        let all_probed = self.in_plan().next().is_some() && self.in_plan().all(|b| b.health != Health::Unprobed);
        all_probed || self.in_plan().any(is_usable)
    }
}
