//! Confirming that a backend is silent, and that the silence is not our own.

use std::time::Duration;

use super::Time;

/// Independent SYNs per check. With a fifth of round trips lost, all eight fail about once in 400,000 checks.
const KNOCKS: u32 = 8;

/// One attempt to hear from a backend within `--dead-after`.
#[derive(Clone, Debug)]
pub struct Check {
    pub started: Time,
    /// When it last did something. A stalled agent takes longer than `--dead-after` over a check.
    pub advanced: Time,
    step: Duration,
    knocks: u32,
    /// None while the audit is out, and after it.
    pub next_at: Option<Time>,
    /// The audit found no segment from the backend.
    pub silent: bool,
    /// A better backend answered in the first half of the check, and in its last quarter. Together they show that
    /// this node's own link was up throughout.
    early_witness: bool,
    late_witness: bool,
}

pub enum Step {
    Knock { and_probe: bool, and_witness: bool },
    Audit,
}

impl Check {
    pub fn new(now: Time, dead_after: Duration) -> Self {
        let step = dead_after / KNOCKS;
        Self {
            started: now,
            advanced: now,
            step,
            knocks: 0,
            next_at: Some(now),
            silent: false,
            early_witness: false,
            late_witness: false,
        }
    }

    pub fn advance(&mut self, now: Time) -> Option<Step> {
        let due = self.next_at.filter(|&due| due <= now)?;
        let knock = self.knocks;
        self.advanced = now;
        if knock == KNOCKS {
            self.next_at = None;
            return Some(Step::Audit);
        }
        self.knocks += 1;
        // After a stall of our own, the remaining knocks are still spread out.
        self.next_at = Some((due + self.step).max(now + self.step / 2));
        // Most checks end at the first knock, and those cost the other backends nothing.
        let and_witness = ((1..=3).contains(&knock) && !self.early_witness) || (knock >= 6 && !self.late_witness);
        Some(Step::Knock { and_probe: knock == 1, and_witness })
    }

    /// A better backend accepted a knock that was sent at `sent`.
    pub fn witness(&mut self, sent: Time) {
        let Some(offset) = sent.checked_sub(self.started) else { return };
        self.early_witness |= offset <= self.step * 4;
        self.late_witness |= self.knocks > 6 && (self.step * 6..=self.step * (KNOCKS + 2)).contains(&offset);
    }

    pub fn witnessed(&self) -> bool {
        self.early_witness && self.late_witness
    }
}
