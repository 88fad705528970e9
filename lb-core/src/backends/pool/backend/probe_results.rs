//! How the result of each kind of probe changes a backend's health.

use super::{
    Backend, Health, RETRY_INTERVAL, ResetState,
    new_connections::Admission,
    readiness::FailureKind,
    silence::{MIN_CHECK_GAP, Stage},
};
use crate::{
    backends::pool::event::{Action, Identity, NewConnectionOutcome, ProbeOutcome},
    model::{BackendReason, Time},
};

impl Backend {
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
            // The first probe also waits for the node's own link and for ARP, so its time says nothing of the backend.
            self.readiness.record_pass(if self.health == Health::Unprobed { now } else { started }, now);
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
