//! The pool decides who gets new connections and whose are reset. It has no socket and no clock: events and the time
//! go in, and a plan, actions and the next deadline come out.

mod backend;
mod check;
mod event;
#[cfg(test)]
mod fleet;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod world;

use std::{net::SocketAddr, time::Duration};

use backend::{Backend, CHECK_GAP, Health, RETRY};
use check::{Check, Step};
pub use event::{Action, Entry, Event, Identity, Member, Outcome, State, Time};

const READY_INTERVAL: Duration = Duration::from_secs(5);
/// Added while discovery polls, so that probes and polls together stay within one request per 5 s.
const POLLING_ALLOWANCE: Duration = Duration::from_millis(1500);
const UNREADY_GRACE: Duration = Duration::from_secs(10);
/// Backends that were all down together are probably returning together.
const CALM: Duration = Duration::from_secs(10);
/// A pass older than this does not show that a backend is a better place now.
const FRESH: Duration = Duration::from_secs(2);
const WITNESSES: usize = 2;

pub struct Pool {
    backends: Vec<Backend>,
    dead_after: Duration,
    polling: bool,
    /// No reset before this.
    calm_at: Time,
    rng: fastrand::Rng,
    actions: Vec<(SocketAddr, Action)>,
}

impl Pool {
    pub fn new(dead_after: Duration, seed: u64) -> Self {
        let rng = fastrand::Rng::with_seed(seed);
        Self { backends: Vec::new(), dead_after, polling: false, calm_at: Time::ZERO, rng, actions: Vec::new() }
    }

    pub fn set_members(&mut self, members: &[Member], now: Time) {
        self.note_outage(now);
        let mut known = std::mem::take(&mut self.backends);
        for &member in members {
            let mut backend = match known.iter().position(|backend| backend.member.address == member.address) {
                Some(index) => known.swap_remove(index),
                None => Backend::new(member, now),
            };
            if backend.member.unlisted != member.unlisted {
                backend.probe_soon(now);
            }
            backend.member = member;
            self.backends.push(backend);
        }
    }

    pub fn set_polling(&mut self, polling: bool) {
        self.polling = polling;
    }

    /// New credentials may change what every probe says.
    pub fn probe_all(&mut self, now: Time) {
        self.backends.iter_mut().for_each(|backend| backend.probe_soon(now));
    }

    pub fn observe(&mut self, address: SocketAddr, event: Event, now: Time) {
        self.note_outage(now);
        let Some(index) = self.backends.iter().position(|backend| backend.member.address == address) else { return };
        if let Event::Knocked { sent, accepted: true } = event {
            let Backend { member, passed_at, .. } = self.backends[index];
            for other in 0..self.backends.len() {
                // This node's own apiserver answers with the link down too, but does not then pass a new probe.
                if self.is_better(index, other)
                    && let Some(check) = &mut self.backends[other].check
                    && (!member.own || passed_at >= check.started)
                {
                    check.witness(sent);
                }
            }
        }
        let distrust = self.knows_cluster();
        let was_unready = matches!(self.backends[index].health, Health::Unready(_));
        let finishes_probe =
            matches!(event, Event::Probed { started, .. } if self.backends[index].probing == Some(started));
        if finishes_probe {
            self.backends[index].probe_at = Time::MAX;
        }
        let mut actions = Vec::new();
        self.backends[index].observe(event, now, distrust, &mut actions);
        self.actions.extend(actions.into_iter().map(|action| (address, action)));
        if finishes_probe {
            self.schedule_probe(index, now);
        }
        if !was_unready && matches!(self.backends[index].health, Health::Unready(_)) {
            // If etcd is the cause, the others are unready too.
            self.backends
                .iter_mut()
                .filter(|other| other.health == Health::Ready)
                .for_each(|other| other.probe_soon(now));
        }
        if !distrust && self.knows_cluster() {
            self.backends.iter_mut().for_each(|backend| backend.disown(now));
        }
        self.note_outage(now);
    }

    fn schedule_probe(&mut self, index: usize, now: Time) {
        let backend = &mut self.backends[index];
        let at = if backend.health == Health::Ready && !backend.is_held(now) {
            let allowance = if self.polling { POLLING_ALLOWANCE } else { Duration::ZERO };
            now + READY_INTERVAL + allowance + Duration::from_millis(self.rng.u64(..1000))
        } else {
            backend.last_probe.unwrap_or(now) + RETRY - Duration::from_millis(self.rng.u64(..400))
        };
        backend.probe_at = backend.probe_at.min(at);
    }

    /// With no backend verified, it is our CA that is likely to be wrong, and certificates count against nobody.
    fn knows_cluster(&self) -> bool {
        self.backends.iter().any(|backend| backend.identity == Identity::Ours)
    }

    fn note_outage(&mut self, now: Time) {
        if !self.backends.is_empty() && self.backends.iter().all(Backend::is_down) {
            self.calm_at = now + CALM;
        }
    }

    /// Whether the clients of `than` would be better off at `candidate`. They may be bound to their address family.
    fn is_better(&self, candidate: usize, than: usize) -> bool {
        let (a, b) = (&self.backends[candidate], &self.backends[than]);
        candidate != than && a.health == Health::Ready && a.member.address.is_ipv4() == b.member.address.is_ipv4()
    }

    fn better(&self, than: usize) -> Vec<usize> {
        (0..self.backends.len()).filter(|&candidate| self.is_better(candidate, than)).collect()
    }

    /// Everything that is due. Call it after each event, and at [`Pool::deadline`].
    pub fn poll(&mut self, now: Time) -> Vec<(SocketAddr, Action)> {
        self.note_outage(now);
        for index in 0..self.backends.len() {
            self.consider_reset(index, now);
            self.advance_check(index, now);
        }
        for backend in &mut self.backends {
            if backend.probing.is_none() && backend.probe_at <= now {
                (backend.probing, backend.last_probe) = (Some(now), Some(now));
                self.actions.push((backend.member.address, Action::Probe));
            }
        }
        std::mem::take(&mut self.actions)
    }

    fn advance_check(&mut self, index: usize, now: Time) {
        let backend = &mut self.backends[index];
        if backend.check_at.take_if(|at| *at <= now).is_some() {
            backend.check = Some(Check::new(now, self.dead_after));
            backend.last_check = Some(now);
        }
        let address = backend.member.address;
        let Some(check) = &mut backend.check else { return };
        let started = check.started;
        match check.advance(now) {
            None => {}
            Some(Step::Audit) => self.actions.push((address, Action::Audit { since: started })),
            Some(Step::Knock { and_probe, and_witness }) => {
                self.actions.push((address, Action::Knock));
                if and_probe {
                    backend.probe_soon(now);
                }
                if and_witness {
                    let mut better = self.better(index);
                    self.rng.shuffle(&mut better);
                    better.sort_by_key(|&witness| (self.backends[witness].member.own, self.backends[witness].suspect));
                    for witness in better.into_iter().take(WITNESSES) {
                        let witness = &mut self.backends[witness];
                        if witness.member.own && witness.passed_at < started {
                            witness.probe_soon(now);
                        }
                        self.actions.push((witness.member.address, Action::Knock));
                    }
                }
            }
        }
    }

    /// When `index` will have been unready for long enough beside a backend that was ready all that time.
    fn unready_due(&self, index: usize) -> Option<Time> {
        let backend = &self.backends[index];
        if !matches!(backend.health, Health::Unready(_)) || backend.emptied {
            return None;
        }
        let better_since = self.better(index).into_iter().map(|other| self.backends[other].since).min()?;
        Some((backend.since.max(better_since) + UNREADY_GRACE).max(self.calm_at))
    }

    fn consider_reset(&mut self, index: usize, now: Time) {
        let better = self.better(index);
        let backend = &mut self.backends[index];
        if better.is_empty() {
            // It may be getting connections again, as a last resort.
            backend.emptied = false;
            return;
        }
        if backend.emptied || now < self.calm_at {
            return;
        }
        let state = if backend.health == Health::Dead {
            let recent = |check: &&Check| check.advanced + RETRY > now && check.started >= self.calm_at;
            let confirmed =
                backend.check.as_ref().filter(recent).is_some_and(|check| check.silent && check.witnessed());
            if !confirmed {
                return backend.check_after(now, self.dead_after + CHECK_GAP);
            }
            backend.check_at = None;
            State::Dead
        } else if self.unready_due(index).is_some_and(|due| due <= now) {
            if !better.iter().any(|&other| self.backends[other].passed_at + FRESH >= now) {
                return better.into_iter().for_each(|other| self.backends[other].probe_soon(now));
            }
            State::Unready
        } else {
            return;
        };
        self.backends[index].strike(now);
        self.actions.push((self.backends[index].member.address, Action::Reset(state)));
    }

    pub fn deadline(&self, now: Time) -> Option<Time> {
        let of_backend = |(index, backend): (usize, &Backend)| {
            [
                backend.probing.is_none().then_some(backend.probe_at),
                backend.check_at,
                backend.check.as_ref().and_then(|check| check.next_at),
                backend.next_change(now),
                self.unready_due(index).filter(|&due| due > now),
            ]
        };
        let calm = (self.calm_at > now).then_some(self.calm_at);
        self.backends.iter().enumerate().flat_map(of_backend).chain([calm]).flatten().min()
    }

    pub fn plan(&self, now: Time) -> Vec<Entry> {
        let ours_answers = self.backends.iter().any(|backend| backend.identity == Identity::Ours && backend.answers());
        let entry = |backend: &Backend| {
            let mut entry = backend.entry(now);
            if ours_answers && matches!(backend.identity, Identity::Foreign(_)) {
                (entry.tier, entry.weight) = (lb_common::Tier::LastResort, 0);
            }
            entry
        };
        self.backends.iter().map(entry).collect()
    }

    /// Whether enough is known to replace a plan that an earlier agent left in the kernel.
    pub fn is_settled(&self) -> bool {
        let usable = |backend: &Backend| {
            backend.health == Health::Ready
                && !backend.member.drained
                && !matches!(backend.identity, Identity::Foreign(_))
        };
        let all_probed = !self.backends.is_empty() && self.backends.iter().all(|b| b.health != Health::Unprobed);
        all_probed || self.backends.iter().any(usable)
    }
}
