//! The pool decides which backends get new connections, and whose connections are reset.

mod backend;
mod event;
mod resets;
#[cfg(test)]
mod simulation;

use std::{net::SocketAddr, time::Duration};

use lb_common::Tier;
use tracing::debug;

use self::backend::{Backend, Health, RETRY_INTERVAL, silence::Step};
pub use self::event::{Action, Event, Identity, ProbeOutcome};
use crate::model::{Member, MemberStatus, PlanEntry, Time};

/// The time between probes of a ready backend.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// This is added while discovery polls, so that probes and polls together stay within one request per 5 s.
const POLLING_ALLOWANCE: Duration = Duration::from_millis(1500);
/// How many other backends are asked at once to witness a silence.
const WITNESSES: usize = 2;

pub struct Pool {
    backends: Vec<Backend>,
    dead_after: Duration,
    discovery_polls: bool,
    resets_paused_until: Time,
    rng: fastrand::Rng,
}

impl Pool {
    pub fn new(dead_after: Duration, seed: u64) -> Self {
        let rng = fastrand::Rng::with_seed(seed);
        Self { backends: Vec::new(), dead_after, discovery_polls: false, resets_paused_until: Time::ZERO, rng }
    }

    pub fn set_members(&mut self, members: &[Member], now: Time) {
        self.pause_resets_if_all_are_down(now);
        let mut known = std::mem::take(&mut self.backends);
        for &member in members {
            let mut backend = match known.iter().position(|backend| backend.member.address == member.address) {
                Some(index) => known.swap_remove(index),
                None => Backend::new(member, now),
            };
            if backend.member.status != member.status {
                backend.probes.soon(now);
            }
            backend.member = member;
            self.backends.push(backend);
        }
    }

    pub fn set_discovery_polls(&mut self, polls: bool) {
        self.discovery_polls = polls;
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
        debug!(backend = %address, ?event, "evidence");
        match event {
            Event::Probed { started, outcome, identity } => self.handle_probe(index, started, outcome, identity, now),
            Event::SynAnswered { sent, accepted } => {
                if accepted {
                    self.record_witness(index, sent);
                }
                self.backends[index].handle_syn_answer(sent, accepted, now);
            }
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
        self.backends[index].handle_probe(started, outcome, identity, ca_was_confirmed, now);
        self.schedule_probe(index, now);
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

    fn schedule_probe(&mut self, index: usize, now: Time) {
        let backend = &mut self.backends[index];
        let at = if backend.health == Health::Ready && backend.recovery.hold(now).is_none() {
            let allowance = if self.discovery_polls { POLLING_ALLOWANCE } else { Duration::ZERO };
            now + PROBE_INTERVAL + allowance + Duration::from_millis(self.rng.u64(..1000))
        } else {
            backend.probes.last_started().unwrap_or(now) + RETRY_INTERVAL - Duration::from_millis(self.rng.u64(..400))
        };
        backend.probes.no_later_than(at);
    }

    /// Credits the SYN that `witness` accepted to the silence checks of the backends that it could replace.
    fn record_witness(&mut self, witness: usize, sent: Time) {
        let Backend { member, passed_at, .. } = self.backends[witness];
        for other in 0..self.backends.len() {
            // This node's own apiserver answers with the link down too, but does not then pass a new probe.
            if self.is_better(witness, other)
                && let Some(check) = &mut self.backends[other].silence.current
                && (!member.own || passed_at >= check.started)
            {
                check.record_witness(sent);
            }
        }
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
        candidate != than && new.health == Health::Ready && !new.is_removed() && same_family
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
        let mut actions = Vec::new();
        for backend in &mut self.backends {
            if backend.probes.start_if_due(now) {
                backend.actions.push(Action::Probe);
            }
            actions.extend(backend.actions.drain(..).map(|action| (backend.member.address, action)));
        }
        actions
    }

    fn poll_silence_check(&mut self, index: usize, now: Time) {
        let backend = &mut self.backends[index];
        backend.silence.start_if_due(now, self.dead_after);
        let Some(check) = &mut backend.silence.current else { return };
        let started = check.started;
        match check.poll(now) {
            None => {}
            Some(Step::CheckRecentTraffic) => {
                debug!(backend = %backend.member.address, silent_for = ?now - started, "no SYN was answered");
                backend.actions.push(Action::CheckRecentTraffic { since: started });
            }
            Some(Step::SynProbe { and_readyz, and_witnesses }) => {
                backend.actions.push(Action::SynProbe);
                if and_readyz {
                    backend.probes.soon(now);
                }
                if and_witnesses {
                    self.ask_witnesses(index, started, now);
                }
            }
        }
    }

    fn ask_witnesses(&mut self, index: usize, check_started: Time, now: Time) {
        let mut better = self.better_than(index);
        self.rng.shuffle(&mut better);
        better.sort_by_key(|&witness| (self.backends[witness].member.own, self.backends[witness].suspect));
        for witness in better.into_iter().take(WITNESSES) {
            let witness = &mut self.backends[witness];
            if witness.member.own && witness.passed_at < check_started {
                witness.probes.soon(now);
            }
            witness.actions.push(Action::SynProbe);
        }
    }

    pub fn deadline(&self, now: Time) -> Option<Time> {
        let of_backend = |(index, backend): (usize, &Backend)| {
            let Backend { probes, silence, recovery, .. } = backend;
            [probes.deadline(), silence.deadline(), recovery.deadline(now), self.reset_deadline(index, now)]
        };
        self.backends.iter().enumerate().flat_map(of_backend).flatten().min()
    }

    pub fn plan(&self, now: Time) -> Vec<PlanEntry> {
        let ours_answers = self.in_plan().any(|backend| backend.identity == Identity::Ours && backend.answers());
        let entry = |backend: &Backend| {
            let mut entry = backend.plan_entry(now);
            if ours_answers && matches!(backend.identity, Identity::Foreign(_)) {
                (entry.tier, entry.weight) = (Tier::LastResort, 0);
            }
            entry
        };
        self.in_plan().map(entry).collect()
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
                && backend.member.status != MemberStatus::Inherited
                && !matches!(backend.identity, Identity::Foreign(_))
        };
        let all_probed = self.in_plan().next().is_some() && self.in_plan().all(|b| b.health != Health::Unprobed);
        all_probed || self.in_plan().any(is_usable)
    }
}
