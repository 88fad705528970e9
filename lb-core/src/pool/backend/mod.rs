//! What is known about one backend, and how each observation changes its health.

mod new_connections;
mod probe_schedule;
mod ranking;
pub mod readiness;
mod recovery;
pub mod silence;

use std::time::Duration;

use tracing::debug;

use self::{
    new_connections::{Admission, NewConnections},
    probe_schedule::ProbeSchedule,
    readiness::{FailureKind, Readiness, STALLED_PROBE},
    recovery::Recovery,
    silence::{MIN_CHECK_GAP, SilenceChecks, Stage},
};
use super::{
    comparison::Comparison,
    event::{Action, Identity, NewConnectionOutcome, ProbeOutcome, Wait},
};
use crate::model::{BackendReason, Member, MemberStatus, Time};

/// The time between probes, and between silence checks, of a backend that is not ready.
pub const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// A request that has waited this long may be meeting something that the probe connection does not.
const LONG_WAIT: Duration = Duration::from_millis(1400);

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
    /// When the next probe is due if nothing brings it forward.
    pub timer_at: Time,
    pub readiness: Readiness,
    pub new_connections: NewConnections,
    pub silence: SilenceChecks,
    pub comparison: Option<Comparison>,
    pub recovery: Recovery,
    pub reset: ResetState,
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
        if id != Identity::Unknown || outcome.is_pass() {
            self.identity = id;
        }
        if matches!(self.identity, Identity::Foreign(_)) {
            // The probe connection would go on showing the certificate that it was opened with.
            self.new_connections.handle_hint(now);
        }
        let broke_before = std::mem::replace(&mut self.last_probe_broke, matches!(outcome, ProbeOutcome::Broken(_)));
        if self.health == Health::Dead && outcome != ProbeOutcome::Unreachable {
            (self.silence.current, self.silence.next_at) = (None, None);
        }
        if outcome.is_pass() || outcome == ProbeOutcome::ShuttingDown {
            self.answered_at = Some(now);
            if ca_is_confirmed && let Some(reason) = self.foreign_reason() {
                self.readiness.record_failure(started, FailureKind::Definite, now);
                return self.set_health(Health::Unready(reason), now);
            }
            self.readiness.record_pass(started, now);
        }
        match outcome {
            ProbeOutcome::Ready | ProbeOutcome::Denied | ProbeOutcome::Incompatible(_) => {
                if self.recovery.record_pass(now, outcome != ProbeOutcome::Ready) {
                    self.clear_pass_over();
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
                self.readiness.record_failure(started, FailureKind::Definite, now);
                self.set_health(Health::Unready(BackendReason::ProbeFailed(why)), now);
            }
            ProbeOutcome::Hung => {
                self.readiness.record_failure(started, FailureKind::Hung, now);
                self.set_health(Health::Unready(BackendReason::Hung), now);
            }
            ProbeOutcome::HandshakeHung => {
                self.readiness.record_failure(started, FailureKind::HandshakeHung, now);
                self.set_health(
                    Health::Unready(BackendReason::NewConnectionsFail("the TLS handshake hangs".into())),
                    now,
                );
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
            self.clear_pass_over();
        }
        self.revive(now);
    }

    fn clear_pass_over(&mut self) {
        if self.new_connections.admission == Admission::Working {
            self.actions.push(Action::ClearPassOver);
        }
    }

    pub fn handle_acknowledgement(&mut self, at: Time) {
        self.answered_at = self.answered_at.max(Some(at));
    }

    pub fn handle_new_connection_probe(&mut self, started: Time, outcome: NewConnectionOutcome, now: Time) {
        if !self.new_connections.finish(started) {
            return;
        }
        match outcome {
            NewConnectionOutcome::Worked(Identity::Foreign(why)) if self.identity == Identity::Ours => {
                self.new_connections.record_failure(BackendReason::ForeignCertificate(why).to_string(), now);
            }
            NewConnectionOutcome::Worked(identity) => {
                if self.new_connections.record_success(started, now) && !self.suspect {
                    self.clear_pass_over();
                }
                if identity == Identity::Ours && matches!(self.identity, Identity::Foreign(_)) {
                    self.actions.push(Action::CloseProbeConnection);
                    self.probes.restart_at(now);
                }
            }
            NewConnectionOutcome::Refused => self.set_refusing(now),
            NewConnectionOutcome::Failed(why) => self.new_connections.record_failure(why, now),
            NewConnectionOutcome::NotTried => self.new_connections.record_not_tried(now),
        }
    }

    /// `is_alone` is whether no other backend has lately failed a client's connection.
    pub fn handle_connection_failure(&mut self, is_alone: bool, now: Time) {
        if self.answers() {
            self.new_connections.handle_failure(is_alone, now);
        }
        self.handle_connection_trouble(now);
    }

    /// An unanswered request is only a reason to ask. A slow webhook looks the same.
    pub fn handle_clients_waiting(&mut self, wait: Wait, now: Time) {
        self.readiness.record_wait(wait, now);
        if let Some(at) = self.probes.last_started().and_then(|last| self.readiness.next_probe(last, now)) {
            self.probes.no_later_than(at);
        }
        // A path that drops large packets lets the probe's small ones through, and shows as retransmissions.
        let has_retransmitted = self.silence.last_started.is_some_and(|at| at + wait.longest + STALLED_PROBE >= now);
        if wait.on_new_connection || has_retransmitted {
            self.new_connections.handle_hang(now);
        } else if wait.longest >= LONG_WAIT {
            self.new_connections.handle_long_wait(now);
        }
    }

    pub fn handle_recent_traffic(&mut self, found: bool, now: Time) {
        let Some(check) = self.silence.current.as_mut().filter(|check| check.stage == Stage::CheckingTraffic) else {
            return;
        };
        // On a kernel without sock_diag no traffic is ever found, so an answered probe counts too.
        if found || self.answered_at > Some(check.started) {
            // It is overloaded or behind a firewall: it drops SYNs, but serves the clients that it has.
            self.new_connections.handle_hang(now);
            self.silence.current = None;
            self.revive(now);
            self.suspect = true;
            // A backend that can send but not receive leaves the probe unanswered, and soon has nothing new to send.
            let is_probe_pending = self.probes.in_flight().is_some() && self.readiness.failures.is_none();
            self.silence.next_at = Some(now + if is_probe_pending { MIN_CHECK_GAP } else { RETRY_INTERVAL });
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
            self.readiness.record_failure(now, FailureKind::Definite, now);
            self.set_health(Health::Unready(reason), now);
            self.probes.soon(now);
        }
    }

    fn foreign_reason(&self) -> Option<BackendReason> {
        let Identity::Foreign(why) = &self.identity else { return None };
        Some(BackendReason::ForeignCertificate(why.clone()))
    }
}
