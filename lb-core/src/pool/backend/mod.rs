//! What is known about one backend, and how each observation changes its health.

mod probe_schedule;
mod ranking;
mod recovery;
pub mod silence;

use std::time::Duration;

use tracing::debug;

use self::{
    probe_schedule::ProbeSchedule,
    recovery::Recovery,
    silence::{MIN_CHECK_GAP, SilenceChecks, Stage},
};
use super::event::{Action, Identity, ProbeOutcome};
use crate::model::{BackendReason, Member, MemberStatus, Time};

/// The time between probes, and between silence checks, of a backend that is not ready.
pub const RETRY_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Unprobed,
    Ready,
    /// Something happened that only the next probe can explain.
    Doubtful,
    Stopping,
    Unready(BackendReason),
    Refusing,
    Dead,
}

/// How far the reset of a failed backend's connections has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResetState {
    NotIssued,
    /// The backend has had no new connections since. `failures` counts the earlier attempts.
    Issued {
        failures: u32,
    },
    Failed {
        failures: u32,
        retry_at: Time,
    },
}

#[derive(Clone, Debug)]
pub struct Backend {
    pub member: Member,
    pub health: Health,
    /// When `health` last changed in kind.
    pub health_since: Time,
    pub identity: Identity,
    /// A connection met trouble, and no SYN has been accepted since.
    pub suspect: bool,
    /// When the last probe that passed was issued.
    pub passed_at: Time,
    pub probes: ProbeSchedule,
    pub silence: SilenceChecks,
    pub recovery: Recovery,
    pub reset: ResetState,
    /// The pool collects these.
    pub actions: Vec<Action>,
    ever_connected: bool,
    last_probe_broke: bool,
    /// The outcome of the last probe that passed or was denied.
    last_pass: Option<ProbeOutcome>,
    /// When a probe last had an answer from the apiserver itself.
    answered_at: Option<Time>,
}

impl Backend {
    pub fn new(member: Member, now: Time) -> Self {
        Self {
            member,
            health: Health::Unprobed,
            health_since: now,
            identity: Identity::Unknown,
            suspect: false,
            passed_at: now,
            probes: ProbeSchedule::new(now),
            silence: SilenceChecks::default(),
            recovery: Recovery::default(),
            reset: ResetState::NotIssued,
            actions: Vec::new(),
            ever_connected: false,
            last_probe_broke: false,
            last_pass: None,
            answered_at: None,
        }
    }

    pub fn is_down(&self) -> bool {
        matches!(self.health, Health::Dead | Health::Refusing | Health::Unready(_))
    }

    pub fn is_unready(&self) -> bool {
        matches!(self.health, Health::Unready(_))
    }

    pub fn is_removed(&self) -> bool {
        self.member.status == MemberStatus::Removed
    }

    pub fn answers(&self) -> bool {
        !matches!(self.health, Health::Dead | Health::Refusing | Health::Unprobed)
    }

    fn set_health(&mut self, health: Health, now: Time) {
        if std::mem::discriminant(&health) != std::mem::discriminant(&self.health) {
            debug!(backend = %self.member.address, from = ?self.health, to = ?health, "health changed");
            self.health_since = now;
        }
        self.health = health;
        self.recovery.returning |= self.is_down();
    }

    /// Marks the backend dead or refusing. Whatever its probe connection still waits for is out of date.
    fn set_unreachable(&mut self, health: Health, now: Time) {
        if self.health != health {
            self.set_health(health, now);
            self.probes.restart_at(now + RETRY_INTERVAL);
            self.actions.push(Action::CloseProbeConnection);
        }
        self.suspect = false;
        self.silence.next_at = None;
    }

    fn set_refusing(&mut self, now: Time) {
        self.silence.current = None;
        self.set_unreachable(Health::Refusing, now);
    }

    /// The backend has shown a sign of life, so only a probe can say how it is.
    fn revive(&mut self, now: Time) {
        if matches!(self.health, Health::Dead | Health::Refusing) {
            self.set_health(Health::Doubtful, now);
            self.probes.soon(now);
        }
    }

    /// `ca_is_confirmed` is whether a foreign certificate counts against a backend.
    pub fn handle_probe(
        &mut self,
        started: Time,
        outcome: ProbeOutcome,
        id: Identity,
        ca_is_confirmed: bool,
        now: Time,
    ) {
        self.ever_connected |= outcome.connected();
        if id != Identity::Unknown || matches!(outcome, ProbeOutcome::Ready | ProbeOutcome::Denied) {
            self.identity = id;
        }
        let broke_before = std::mem::replace(&mut self.last_probe_broke, matches!(outcome, ProbeOutcome::Broken(_)));
        if self.health == Health::Dead && outcome != ProbeOutcome::Unreachable {
            (self.silence.current, self.silence.next_at) = (None, None);
        }
        if matches!(outcome, ProbeOutcome::Ready | ProbeOutcome::Denied | ProbeOutcome::ShuttingDown) {
            self.answered_at = Some(now);
            if ca_is_confirmed && let Some(reason) = self.foreign_reason() {
                return self.set_health(Health::Unready(reason), now);
            }
        }
        match outcome {
            ProbeOutcome::Ready | ProbeOutcome::Denied => {
                if self.recovery.record_pass(now, outcome == ProbeOutcome::Denied) {
                    self.actions.push(Action::ClearPassOver);
                }
                self.set_health(Health::Ready, now);
                (self.passed_at, self.last_pass, self.reset) = (started, Some(outcome), ResetState::NotIssued);
            }
            ProbeOutcome::ShuttingDown => self.set_health(Health::Stopping, now),
            // One broken connection may be a process that is dying, and the next probe will then be refused.
            ProbeOutcome::Broken(_) if !broke_before && !self.is_unready() => {
                if self.health != Health::Stopping {
                    self.recovery.returning |= self.health == Health::Unprobed;
                    self.set_health(Health::Doubtful, now);
                }
                self.probes.soon(now);
            }
            ProbeOutcome::Unready(why) | ProbeOutcome::Broken(why) => {
                self.set_health(Health::Unready(BackendReason::ProbeFailed(why)), now);
            }
            ProbeOutcome::Refused => self.set_refusing(now),
            ProbeOutcome::Unreachable => self.handle_connection_trouble(now),
        }
    }

    pub fn handle_syn_answer(&mut self, sent: Time, accepted: bool, now: Time) {
        // An answer from before the port closed says nothing about now.
        if self.health == Health::Refusing && sent <= self.health_since {
            return;
        }
        if !accepted {
            return self.set_refusing(now);
        }
        let ends_check = self.silence.current.as_ref().is_some_and(|check| sent >= check.started);
        if ends_check || self.health == Health::Dead {
            self.silence.current = None;
            self.suspect = self.silence.next_at.is_some() && self.health != Health::Dead;
            self.actions.push(Action::ClearPassOver);
        }
        self.revive(now);
    }

    pub fn handle_recent_traffic(&mut self, found: bool, now: Time) {
        let Some(check) = self.silence.current.as_mut().filter(|check| check.stage == Stage::CheckingTraffic) else {
            return;
        };
        // On a kernel without sock_diag no traffic is ever found, so an answered probe counts too.
        if found || self.answered_at > Some(check.started) {
            // It is overloaded: it drops SYNs, but serves the clients that it has.
            self.silence.current = None;
            self.revive(now);
            self.suspect = true;
            self.silence.next_at = Some(now + RETRY_INTERVAL);
        } else {
            check.stage = Stage::FoundSilent;
            self.set_unreachable(Health::Dead, now);
        }
    }

    pub fn handle_connection_trouble(&mut self, now: Time) {
        if self.health != Health::Dead {
            self.suspect = true;
            self.silence.request(now, if self.health == Health::Refusing { RETRY_INTERVAL } else { MIN_CHECK_GAP });
        }
    }

    pub fn handle_probe_connection_closed(&mut self, now: Time) {
        if self.health == Health::Ready {
            self.set_health(Health::Doubtful, now);
        }
        self.probes.soon(now);
    }

    /// Another backend has just shown that our CA is the right one.
    pub fn handle_ca_confirmed(&mut self, now: Time) {
        if self.answers()
            && let Some(reason) = self.foreign_reason()
        {
            self.set_health(Health::Unready(reason), now);
        }
    }

    fn foreign_reason(&self) -> Option<BackendReason> {
        let Identity::Foreign(why) = &self.identity else { return None };
        Some(BackendReason::ForeignCertificate(why.clone()))
    }
}
