//! Whether a backend takes new connections. The probe connection cannot say, since it was opened long ago.

use std::time::Duration;

use super::{RETRY_INTERVAL, probe_schedule::ProbeSchedule};
use crate::{
    model::{Time, back_off},
    pool::event::Action,
};

/// With no sign of trouble, a backend's certificate is still looked at this often.
const HANDSHAKE_INTERVAL: Duration = Duration::from_secs(300);
/// A mere hint leads to a handshake at most this often.
const MIN_HINT_GAP: Duration = Duration::from_secs(15);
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
    /// How often a client's connection failed soon after a probe had cleared the backend.
    relapses: u32,
    cleared_at: Option<Time>,
}

impl NewConnections {
    /// The probe connection is about to be opened, and so is the first new connection.
    pub fn new(now: Time) -> Self {
        let probes = ProbeSchedule::new(now + HANDSHAKE_INTERVAL);
        Self {
            admission: Admission::Working,
            probes,
            has_hung: false,
            last_handshake: now,
            relapses: 0,
            cleared_at: None,
        }
    }

    /// A backend that fails clients in a way that probes do not meet is kept out for longer each time.
    pub fn handle_failure(&mut self, now: Time) {
        if self.admission != Admission::Working {
            return;
        }
        let is_relapse = self.cleared_at.is_some_and(|at| now < at + FAILURE_MEMORY);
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
        self.probes.no_later_than(now + HANDSHAKE_INTERVAL);
        let is_cleared = std::mem::replace(&mut self.admission, Admission::Working) != Admission::Working;
        if is_cleared {
            self.cleared_at = Some(now);
        }
        is_cleared
    }

    pub fn record_failure(&mut self, why: String, started: Time) {
        self.admission = Admission::Failing(why);
        self.probes.no_later_than(started + RETRY_INTERVAL);
    }

    pub fn record_not_tried(&mut self, now: Time) {
        self.probes.no_later_than(now + RETRY_INTERVAL);
    }

    pub fn deadline(&self) -> Option<Time> {
        self.probes.deadline()
    }
}
