//! Whether a backend takes new connections. The probe connection cannot say, since it was opened long ago.

use std::time::Duration;

use super::{RETRY_INTERVAL, probe_schedule::ProbeSchedule};
use crate::{
    backends::pool::event::Action,
    model::{Time, back_off},
};

/// With no sign of trouble, a backend's certificate is still checked at least this often.
const HANDSHAKE_INTERVAL: Duration = Duration::from_secs(300);
/// A mere hint leads to a handshake at most this often.
const MIN_HINT_GAP: Duration = Duration::from_secs(15);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(2400);
const FIRST_HOLD: Duration = Duration::from_secs(1);
const LONGEST_HOLD: Duration = Duration::from_secs(30);
const FAILURE_MEMORY: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Admission {
    Working,
    /// A client's connection failed. Only a probe that starts at this time or later can clear the backend.
    InDoubt {
        until: Time,
    },
    Failing(String),
}

#[derive(Clone, Debug)]
pub struct NewConnections {
    pub admission: Admission,
    probes: ProbeSchedule,
    /// A client's new connection hangs, and no probe has been started for it yet.
    has_hung: bool,
    last_handshake: Time,
    /// When a client's connection last failed.
    failed_at: Option<Time>,
    /// How often a client's connection failed soon after a probe had cleared the backend.
    relapses: u32,
    cleared_at: Option<Time>,
    rng: fastrand::Rng,
}

impl NewConnections {
    /// The probe connection is about to be opened, and so is the first new connection.
    pub fn new(seed: u64, now: Time) -> Self {
        let mut new = Self {
            admission: Admission::Working,
            probes: ProbeSchedule::new(Time::MAX),
            has_hung: false,
            last_handshake: now,
            failed_at: None,
            relapses: 0,
            cleared_at: None,
            rng: fastrand::Rng::with_seed(seed),
        };
        new.schedule_probe(HANDSHAKE_INTERVAL, now);
        new
    }

    /// The backend is down, and only a new probe connection will bring it back.
    pub fn start_over(&mut self, now: Time) {
        *self = Self::new(self.rng.u64(..), now);
    }

    /// The probe comes at a random time in the second half of `pause`, which keeps a fleet out of step.
    fn schedule_probe(&mut self, pause: Duration, now: Time) {
        self.probes.no_later_than(now + pause.mul_f64(0.5 + self.rng.f64() / 2.0));
    }

    pub fn has_failed_lately(&self, now: Time) -> bool {
        self.failed_at.is_some_and(|at| now < at + FAILURE_MEMORY)
    }

    /// A backend that fails clients in a way that probes do not meet is kept out for longer each time. Where other
    /// backends fail them too, it is more likely to be the client's fault.
    pub fn handle_failure(&mut self, is_alone: bool, now: Time) {
        self.failed_at = Some(now);
        if self.admission != Admission::Working {
            return;
        }
        let is_relapse = is_alone && self.cleared_at.is_some_and(|at| now < at + FAILURE_MEMORY);
        self.relapses = if is_relapse { self.relapses + 1 } else { 0 };
        let until = if is_relapse { now + back_off(self.relapses, FIRST_HOLD, LONGEST_HOLD) } else { now };
        self.admission = Admission::InDoubt { until };
        self.probes.soon(until);
    }

    pub fn handle_hang(&mut self, now: Time) {
        if self.admission == Admission::Working && self.probes.in_flight().is_none() {
            self.has_hung = true;
            self.probes.no_later_than(self.probes.last_started().map_or(now, |last| last + RETRY_INTERVAL));
        }
    }

    /// Many healthy requests are slow, so this counts as a mere hint.
    pub fn handle_long_wait(&mut self, now: Time) {
        if now >= self.last_handshake + MIN_HINT_GAP {
            self.handle_hang(now);
        }
    }

    /// Something suggests that the certificate may have changed.
    pub fn handle_hint(&mut self, now: Time) {
        if now >= self.last_handshake + MIN_HINT_GAP {
            self.probes.soon(now);
        }
    }

    pub fn poll(&mut self, now: Time) -> Option<Action> {
        if !self.probes.start_if_due(now) {
            return None;
        }
        self.last_handshake = now;
        let with_request = std::mem::take(&mut self.has_hung) || self.admission != Admission::Working;
        Some(Action::ProbeNewConnection { with_request })
    }

    /// Returns true if the probe issued at `started` is the one in flight. One of the `record` functions must follow.
    pub fn finish(&mut self, started: Time) -> bool {
        self.probes.finish(started)
    }

    /// Returns true if that clears the backend.
    pub fn record_success(&mut self, started: Time, now: Time) -> bool {
        if let Admission::InDoubt { until } = self.admission
            && started < until
        {
            self.probes.soon(until);
            return false;
        }
        self.schedule_probe(HANDSHAKE_INTERVAL, now);
        let is_cleared = std::mem::replace(&mut self.admission, Admission::Working) != Admission::Working;
        if is_cleared {
            self.cleared_at = Some(now);
        }
        is_cleared
    }

    pub fn record_failure(&mut self, why: String, now: Time) {
        self.admission = Admission::Failing(why);
        self.schedule_probe(PAUSE_AFTER_FAILURE, now);
    }

    pub fn record_not_tried(&mut self, now: Time) {
        self.schedule_probe(PAUSE_AFTER_FAILURE, now);
    }

    pub fn deadline(&self) -> Option<Time> {
        self.probes.deadline()
    }
}
