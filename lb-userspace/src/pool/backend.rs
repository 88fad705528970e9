//! What is known about one backend, and how each observation changes it.

use std::time::Duration;

use lb_common::{FULL_WEIGHT, Tier};

use super::{Action, Entry, Event, Identity, Member, Outcome, State, Time, check::Check};

/// However many events arrive, probes and checks of one backend start no closer together than this.
pub const PROBE_GAP: Duration = Duration::from_millis(500);
pub const CHECK_GAP: Duration = Duration::from_millis(200);
/// Between probes, and between checks, of a backend that is not ready.
pub const RETRY: Duration = Duration::from_secs(2);
/// A starting apiserver denies probes before it is ready.
const DENIED_HOLD: Duration = Duration::from_secs(5);
/// A restarted apiserver lists itself only after it is ready, and a poll sees that up to 25 s later.
const RELIST_GRACE: Duration = Duration::from_secs(30);
const RAMP_STEP: Duration = Duration::from_secs(3);
const RAMP_STEPS: u32 = 10;
const FIRST_FLAP_HOLD: Duration = Duration::from_secs(10);
const LONGEST_FLAP_HOLD: Duration = Duration::from_secs(300);
const FLAP_MEMORY: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Unprobed,
    Ready,
    /// Something happened that only the next probe can explain.
    Doubtful,
    Stopping,
    Unready(String),
    Refusing,
    Dead,
}

#[derive(Clone, Debug)]
pub struct Backend {
    pub member: Member,
    pub health: Health,
    /// When `health` last changed in kind.
    pub since: Time,
    pub identity: Identity,
    /// Trouble was reported, and no SYN has been accepted since.
    pub suspect: bool,
    reached: bool,
    /// It was down, and has not been ready since.
    returning: bool,
    broken: bool,
    denied: bool,

    pub probe_at: Time,
    pub probing: Option<Time>,
    pub last_probe: Option<Time>,
    /// When the last probe that passed was issued.
    pub passed_at: Time,
    /// When a probe last had an answer from the apiserver itself.
    answered_at: Option<Time>,
    pub check_at: Option<Time>,
    pub check: Option<Check>,
    pub last_check: Option<Time>,

    returned_at: Option<Time>,
    held_until: Time,
    /// It was ready at some time since its last reset.
    served: bool,
    strikes: u32,
    last_strike: Time,
    /// Its connections have been reset, and it has had no new ones since.
    pub emptied: bool,
}

impl Backend {
    pub fn new(member: Member, now: Time) -> Self {
        Self {
            member,
            health: Health::Unprobed,
            since: now,
            identity: Identity::Unknown,
            suspect: false,
            reached: false,
            returning: false,
            broken: false,
            denied: false,
            probe_at: now,
            probing: None,
            last_probe: None,
            passed_at: now,
            answered_at: None,
            check_at: None,
            check: None,
            last_check: None,
            returned_at: None,
            held_until: now,
            served: false,
            strikes: 0,
            last_strike: now,
            emptied: false,
        }
    }

    pub fn is_down(&self) -> bool {
        matches!(self.health, Health::Dead | Health::Refusing | Health::Unready(_))
    }

    pub fn answers(&self) -> bool {
        !matches!(self.health, Health::Dead | Health::Refusing | Health::Unprobed)
    }

    pub fn probe_soon(&mut self, now: Time) {
        self.probe_at = self.probe_at.min(self.last_probe.map_or(now, |last| now.max(last + PROBE_GAP)));
    }

    pub fn check_after(&mut self, now: Time, gap: Duration) {
        if self.check.as_ref().is_none_or(|check| check.silent) {
            let at = self.last_check.map_or(now, |last| now.max(last + gap));
            self.check_at = Some(self.check_at.map_or(at, |planned| planned.min(at)));
        }
    }

    fn set(&mut self, health: Health, now: Time) {
        if std::mem::discriminant(&health) != std::mem::discriminant(&self.health) {
            self.since = now;
        }
        self.health = health;
        self.returning |= self.is_down();
    }

    /// Whatever the sentinel is still waiting for is out of date.
    fn lose(&mut self, health: Health, now: Time, actions: &mut Vec<Action>) {
        if self.health != health {
            self.set(health, now);
            self.probing = None;
            self.probe_at = now + RETRY;
            actions.push(Action::HangUp);
        }
        self.suspect = false;
        self.check_at = None;
    }

    /// `distrust` is whether a foreign certificate counts against a backend.
    pub fn observe(&mut self, event: Event, now: Time, distrust: bool, actions: &mut Vec<Action>) {
        match event {
            Event::Probed { started, outcome, identity } if self.probing == Some(started) => {
                self.probing = None;
                if !matches!(outcome, Outcome::Refused | Outcome::Unreachable) {
                    self.reached = true;
                }
                if identity != Identity::Unknown || matches!(outcome, Outcome::Ready | Outcome::Denied) {
                    self.identity = identity;
                }
                let serves = matches!(outcome, Outcome::Ready | Outcome::Denied | Outcome::ShuttingDown);
                self.answered_at = serves.then_some(now).or(self.answered_at);
                let outcome = self.foreign().filter(|_| distrust && serves).map_or(outcome, Outcome::Unready);
                self.probed(started, outcome, now, actions);
            }
            Event::Probed { .. } => {}
            // An answer from before the port closed says nothing about now.
            Event::Knocked { sent, .. } if self.health == Health::Refusing && sent <= self.since => {}
            Event::Knocked { accepted: false, .. } => {
                self.check = None;
                self.lose(Health::Refusing, now, actions);
            }
            Event::Knocked { sent, accepted: true } => {
                if self.check.as_ref().is_some_and(|check| sent >= check.started) || self.health == Health::Dead {
                    self.check = None;
                    self.suspect = self.check_at.is_some() && self.health != Health::Dead;
                    actions.push(Action::Clear);
                }
                self.revive(now);
            }
            Event::Audited { heard } if self.check.as_ref().is_some_and(|check| check.next_at.is_none()) => {
                // The audit finds nothing on a kernel without sock_diag.
                if heard || self.answered_at > self.check.as_ref().map(|check| check.started) {
                    // Overloaded: it drops SYNs but serves the clients that it has.
                    self.check = None;
                    self.revive(now);
                    self.suspect = true;
                    self.check_at = Some(now + RETRY);
                } else {
                    self.check.iter_mut().for_each(|check| check.silent = true);
                    self.lose(Health::Dead, now, actions);
                }
            }
            Event::Audited { .. } => {}
            Event::Trouble => self.trouble(now),
            Event::Closed => {
                if self.health == Health::Ready {
                    self.set(Health::Doubtful, now);
                }
                self.probe_soon(now);
            }
        }
    }

    fn foreign(&self) -> Option<String> {
        let Identity::Foreign(why) = &self.identity else { return None };
        Some(format!("its certificate is not this cluster's: {why}"))
    }

    /// Another backend has just shown that our CA is the right one.
    pub fn disown(&mut self, now: Time) {
        if let Some(why) = self.foreign().filter(|_| self.answers()) {
            self.set(Health::Unready(why), now);
        }
    }

    fn trouble(&mut self, now: Time) {
        if self.health != Health::Dead {
            self.suspect = true;
            self.check_after(now, if self.health == Health::Refusing { RETRY } else { CHECK_GAP });
        }
    }

    fn revive(&mut self, now: Time) {
        if matches!(self.health, Health::Dead | Health::Refusing) {
            self.set(Health::Doubtful, now);
            self.probe_soon(now);
        }
    }

    fn probed(&mut self, started: Time, outcome: Outcome, now: Time, actions: &mut Vec<Action>) {
        let was_broken = std::mem::replace(&mut self.broken, matches!(outcome, Outcome::Broken(_)));
        if self.health == Health::Dead && outcome != Outcome::Unreachable {
            (self.check, self.check_at) = (None, None);
        }
        match outcome {
            Outcome::Ready | Outcome::Denied => {
                self.denied = outcome == Outcome::Denied;
                if std::mem::take(&mut self.returning) {
                    self.held_until = now + self.flap_hold(now);
                    self.returned_at = Some(now);
                    actions.push(Action::Clear);
                }
                let starting = self.returned_at.map_or(Time::ZERO, |at| at + DENIED_HOLD);
                if self.denied && self.returned_at == Some(now) {
                    self.held_until = self.held_until.max(starting);
                } else if !self.denied && self.held_until <= starting {
                    self.held_until = self.held_until.min(now);
                }
                self.set(Health::Ready, now);
                (self.passed_at, self.served, self.emptied) = (started, true, false);
            }
            Outcome::ShuttingDown => self.set(Health::Stopping, now),
            Outcome::Broken(_) if !was_broken && !matches!(self.health, Health::Unready(_)) => {
                if self.health != Health::Stopping {
                    self.returning |= self.health == Health::Unprobed;
                    self.set(Health::Doubtful, now);
                }
                self.probe_soon(now);
            }
            Outcome::Unready(why) | Outcome::Broken(why) => self.set(Health::Unready(why), now),
            Outcome::Refused => {
                self.check = None;
                self.lose(Health::Refusing, now, actions);
            }
            Outcome::Unreachable => self.trouble(now),
        }
    }

    /// Records that its clients were reset. Doing that again soon keeps it out for longer each time.
    pub fn strike(&mut self, now: Time) {
        self.emptied = true;
        if std::mem::take(&mut self.served) {
            self.strikes = if now > self.last_strike + FLAP_MEMORY { 1 } else { self.strikes + 1 };
            self.last_strike = now;
        }
    }

    fn flap_hold(&self, now: Time) -> Duration {
        match self.strikes.checked_sub(2) {
            Some(doublings) if !self.served && now <= self.last_strike + FLAP_MEMORY => {
                (FIRST_FLAP_HOLD * (1 << doublings.min(8))).min(LONGEST_FLAP_HOLD)
            }
            _ => Duration::ZERO,
        }
    }

    pub fn is_held(&self, now: Time) -> bool {
        now < self.held_until
    }

    fn ramp_step(&self, now: Time) -> u32 {
        let elapsed = now.saturating_sub(self.held_until).as_millis() / RAMP_STEP.as_millis();
        if self.returned_at.is_none() { RAMP_STEPS } else { (elapsed + 1).min(RAMP_STEPS.into()) as u32 }
    }

    /// When its line in the plan next changes with no event.
    pub fn next_change(&self, now: Time) -> Option<Time> {
        let step = self.ramp_step(now);
        let ramp = (step < RAMP_STEPS).then(|| self.held_until + RAMP_STEP * step);
        let grace = self.returned_at.map(|at| at + RELIST_GRACE);
        [Some(self.held_until), ramp, grace].into_iter().flatten().filter(|&at| at > now).min()
    }

    pub fn entry(&self, now: Time) -> Entry {
        let unlisted = self.member.unlisted && self.returned_at.is_none_or(|at| now >= at + RELIST_GRACE);
        let (state, tier, reason) = match &self.health {
            Health::Dead => (State::Dead, Tier::LastResort, "it does not answer"),
            Health::Refusing => (State::Refusing, Tier::LastResort, "its port is closed"),
            Health::Unready(why) => (State::Unready, Tier::Answering, why.as_str()),
            Health::Stopping => (State::Draining, Tier::Spared, "it is shutting down"),
            _ if self.member.drained => (State::Draining, Tier::Spared, "drained by an operator"),
            _ if unlisted => (State::Draining, Tier::Spared, "the cluster no longer lists it"),
            Health::Unprobed => (State::Suspect, Tier::LastResort, "no probe has reached it yet"),
            Health::Doubtful if self.returning => (State::Suspect, Tier::Answering, "it answers, but is not yet ready"),
            Health::Doubtful => (State::Suspect, Tier::Suspect, "it closed the probe's connection"),
            Health::Ready if self.is_held(now) && self.strikes < 2 => {
                (State::Suspect, Tier::Spared, "it may still be starting")
            }
            Health::Ready if self.is_held(now) => {
                (State::Suspect, Tier::Spared, "held out: it failed again soon after returning")
            }
            Health::Ready if self.suspect => (State::Suspect, Tier::Suspect, "a refusal or a retransmission"),
            Health::Ready => {
                let tier = if self.member.own { Tier::Own } else { Tier::Ready };
                (State::Ready, tier, if self.denied { "readiness unknown: /readyz is denied to us" } else { "" })
            }
        };
        Entry {
            address: self.member.address,
            state,
            reason: (!reason.is_empty()).then(|| reason.to_owned()),
            // Being drained or unlisted never lifts a backend above what its health allows.
            tier: match self.health {
                Health::Unprobed => Tier::LastResort,
                _ if self.returning => tier.max(Tier::Answering),
                _ => tier,
            },
            weight: (u32::from(FULL_WEIGHT) * self.ramp_step(now) / RAMP_STEPS) as u8,
            plausible: self.reached || self.health == Health::Unprobed,
        }
    }
}
