//! What is known about one backend.

mod new_connections;
mod probe_results;
mod probe_schedule;
mod ranking;
pub mod readiness;
mod recovery;
mod signs;
pub mod silence;

use std::time::Duration;

use tracing::debug;

use self::{
    new_connections::{Admission, NewConnections},
    probe_schedule::ProbeSchedule,
    readiness::{Readiness, STALLED_PROBE},
    recovery::Recovery,
    silence::SilenceChecks,
};
use super::{
    comparison::Comparison,
    event::{Action, Identity, ProbeOutcome},
    evidence::Evidence,
};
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
    /// The backend is dead, but may only have stalled, so idle clients keep their connections.
    WaitingOnly {
        last_at: Time,
        /// A connection has retransmitted since then, so another client may have begun to wait.
        is_needed_again: bool,
    },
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
    /// When the next probe is due if nothing brings it forward.
    pub timer_at: Time,
    pub readiness: Readiness,
    pub new_connections: NewConnections,
    pub silence: SilenceChecks,
    pub comparison: Option<Comparison>,
    pub recovery: Recovery,
    pub reset: ResetState,
    pub evidence: Evidence,
    pub round_trip: Option<Duration>,
    /// This is false while `--prefer` finds a better placed backend that is ready.
    pub is_preferred: bool,
    /// The pool collects these.
    pub actions: Vec<Action>,
    ever_connected: bool,
    last_probe_broke: bool,
    /// The outcome of the last probe that passed.
    last_pass: Option<ProbeOutcome>,
    /// When the probe connection last had an answer or an acknowledgement.
    answered_at: Option<Time>,
}

impl Backend {
    pub fn new(member: Member, seed: u64, now: Time) -> Self {
        Self {
            member,
            health: Health::Unprobed,
            health_since: now,
            identity: Identity::Unknown,
            suspect: false,
            passed_at: now,
            probes: ProbeSchedule::new(now),
            timer_at: now,
            readiness: Readiness::default(),
            new_connections: NewConnections::new(seed, now),
            silence: SilenceChecks::default(),
            comparison: None,
            recovery: Recovery::default(),
            reset: ResetState::NotIssued,
            evidence: Evidence::default(),
            round_trip: None,
            is_preferred: true,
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

    /// Whether the probe connection is open and has carried a pass, as far as the pool knows.
    pub fn has_probe_connection(&self) -> bool {
        self.health == Health::Ready && !matches!(self.last_pass, Some(ProbeOutcome::Incompatible(_)))
    }

    pub fn fails_new_connections(&self) -> bool {
        matches!(self.new_connections.admission, Admission::Failing(_))
    }

    /// Since when its probes have failed, counting one that is slow to answer.
    pub fn failing_since(&self, now: Time) -> Option<Time> {
        let slow = self.probes.in_flight().filter(|&started| now >= started + STALLED_PROBE);
        let is_reachable = !matches!(self.health, Health::Dead | Health::Refusing);
        self.readiness.failures.map(|failures| failures.first).or(slow).filter(|_| is_reachable)
    }

    /// A backend that is not ready gets no new connections anyway. A foreign one may be given a new certificate.
    fn needs_new_connection_probes(&self) -> bool {
        let is_foreign = matches!(self.health, Health::Unready(BackendReason::ForeignCertificate(_)));
        (self.health == Health::Ready || is_foreign) && !self.is_removed()
    }

    /// Starts the probes that are due.
    pub fn poll_probes(&mut self, now: Time) {
        if self.probes.start_if_due(now) {
            self.actions.push(if self.readiness.has_recent_wait(now) { Action::QuickProbe } else { Action::Probe });
        }
        if self.needs_new_connection_probes() {
            self.actions.extend(self.new_connections.poll(now));
        }
    }

    pub fn deadline(&self, now: Time) -> Option<Time> {
        let stalls_at = self.probes.in_flight().map(|started| started + STALLED_PROBE).filter(|&at| at > now);
        let new_connection = self.new_connections.deadline().filter(|_| self.needs_new_connection_probes());
        let Self { probes, silence, recovery, readiness, .. } = self;
        [
            probes.deadline(),
            stalls_at,
            new_connection,
            silence.deadline(),
            recovery.deadline(now),
            readiness.deadline(now),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    pub fn set_health(&mut self, health: Health, now: Time) {
        if std::mem::discriminant(&health) != std::mem::discriminant(&self.health) {
            debug!(backend = %self.member.address, from = ?self.health, to = ?health, "health changed");
            self.health_since = now;
            if let ResetState::WaitingOnly { .. } = self.reset {
                self.reset = ResetState::NotIssued;
            }
            // It may have rebooted too quickly to be found dead, and an idle client would never learn of that.
            if self.health != Health::Unprobed && matches!(health, Health::Doubtful | Health::Refusing | Health::Ready)
            {
                self.actions.push(Action::SendKeepalives);
            }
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
            self.readiness.failures = None;
        }
        self.new_connections.start_over(now);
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
}
