//! Confirming that a backend is silent, and that the silence is not this node's own.
//!
//! A witness is another backend, a ready one, that is heard during the check. An acknowledgement on its probe
//! connection costs it less than a SYN, so that is tried first.

use std::time::Duration;

use crate::{backends::pool::event::Action, model::Time};

/// Independent SYNs per check. With a fifth of round trips lost, all eight fail about once in 400,000 checks.
const SYN_PROBES: u32 = 8;
/// However many events arrive, checks of one backend start no closer together than this.
pub const MIN_CHECK_GAP: Duration = Duration::from_millis(200);

/// One backend's checks: the present one, and when the next starts.
#[derive(Clone, Debug, Default)]
pub struct SilenceChecks {
    pub current: Option<SilenceCheck>,
    pub next_at: Option<Time>,
    pub last_started: Option<Time>,
}

impl SilenceChecks {
    /// Asks for a check at least `gap` after the start of the last one, unless one is under way.
    pub fn request(&mut self, now: Time, gap: Duration) {
        if self.current.as_ref().is_none_or(|check| check.stage == Stage::FoundSilent) {
            let at = self.last_started.map_or(now, |last| now.max(last + gap));
            self.next_at = Some(self.next_at.map_or(at, |planned| planned.min(at)));
        }
    }

    pub fn start_if_due(&mut self, now: Time, dead_after: Duration) {
        if self.next_at.take_if(|at| *at <= now).is_some() {
            self.current = Some(SilenceCheck::new(now, dead_after));
            self.last_started = Some(now);
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        let next_step = match self.current {
            Some(SilenceCheck { stage: Stage::Probing { next_at }, .. }) => Some(next_at),
            _ => None,
        };
        self.next_at.into_iter().chain(next_step).min()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Probing {
        next_at: Time,
    },
    /// No SYN was answered, and the node's other connections to the backend are being looked at.
    CheckingTraffic,
    FoundSilent,
}

/// One attempt to hear from a backend within `--dead-after`.
#[derive(Clone, Debug)]
pub struct SilenceCheck {
    pub started: Time,
    /// When it last did something. A stalled agent takes longer than `--dead-after` over a check.
    pub last_step_at: Time,
    pub stage: Stage,
    interval: Duration,
    syns_sent: u32,
    /// A witness answered in the first half of the check, and in its last quarter. Together they show that this node's
    /// own link was up throughout.
    early_witness: bool,
    late_witness: bool,
}

pub enum Step {
    SynProbe { and: Option<Action>, witnesses: Option<WitnessRequest> },
    CheckRecentTraffic,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WitnessRequest {
    /// A connection sends at most one keepalive a second, so the second witness is kept for the end of the check.
    AckFromOne,
    AckFromTwo,
    Syn,
}

impl SilenceCheck {
    fn new(now: Time, dead_after: Duration) -> Self {
        Self {
            started: now,
            last_step_at: now,
            stage: Stage::Probing { next_at: now },
            interval: dead_after / SYN_PROBES,
            syns_sent: 0,
            early_witness: false,
            late_witness: false,
        }
    }

    pub fn poll(&mut self, now: Time) -> Option<Step> {
        let due = match self.stage {
            Stage::Probing { next_at } if next_at <= now => next_at,
            _ => return None,
        };
        let sent_before = self.syns_sent;
        self.last_step_at = now;
        if sent_before == SYN_PROBES {
            self.stage = Stage::CheckingTraffic;
            return Some(Step::CheckRecentTraffic);
        }
        self.syns_sent += 1;
        // After a stall of our own, the remaining SYNs are still spread out.
        self.stage = Stage::Probing { next_at: (due + self.interval).max(now + self.interval / 2) };
        // Most checks end at the first SYN, and those cost the other backends nothing.
        let witnesses = match sent_before {
            1 if !self.early_witness => Some(WitnessRequest::AckFromOne),
            2 if !self.early_witness => Some(WitnessRequest::AckFromTwo),
            3 if !self.early_witness => Some(WitnessRequest::Syn),
            6 => Some(WitnessRequest::AckFromTwo),
            7 if !self.late_witness => Some(WitnessRequest::Syn),
            _ => None,
        };
        let and = match sent_before {
            1 => Some(Action::Probe),
            7 => Some(Action::AskForAck),
            _ => None,
        };
        Some(Step::SynProbe { and, witnesses })
    }

    /// Records that a witness was heard at `at`, or accepted a SYN that was sent then.
    pub fn record_witness(&mut self, at: Time) {
        let Some(offset) = at.checked_sub(self.started) else { return };
        let last_quarter = self.interval * 6..=self.interval * (SYN_PROBES + 2);
        self.early_witness |= offset <= self.interval * 4;
        self.late_witness |= self.syns_sent > 6 && last_quarter.contains(&offset);
    }

    /// Whether the backend was silent while this node could hear another.
    pub fn confirms_death(&self) -> bool {
        self.stage == Stage::FoundSilent && self.early_witness && self.late_witness
    }
}
