//! When one backend is next probed.

use std::time::Duration;

use crate::model::Time;

/// However many events arrive, probes of one backend start no closer together than this.
const MIN_GAP: Duration = Duration::from_millis(500);

#[derive(Clone, Debug)]
pub struct ProbeSchedule {
    next_at: Time,
    in_flight: Option<Time>,
    last_started: Option<Time>,
}

impl ProbeSchedule {
    pub fn new(now: Time) -> Self {
        Self { next_at: now, in_flight: None, last_started: None }
    }

    pub fn last_started(&self) -> Option<Time> {
        self.last_started
    }

    /// When the probe that has not yet answered was issued.
    pub fn in_flight(&self) -> Option<Time> {
        self.in_flight
    }

    pub fn soon(&mut self, now: Time) {
        self.no_later_than(self.last_started.map_or(now, |last| now.max(last + MIN_GAP)));
    }

    pub fn no_later_than(&mut self, at: Time) {
        self.next_at = self.next_at.min(at);
    }

    /// Returns true if a probe is due, and then counts it as issued.
    pub fn start_if_due(&mut self, now: Time) -> bool {
        let is_due = self.in_flight.is_none() && self.next_at <= now;
        if is_due {
            (self.in_flight, self.last_started) = (Some(now), Some(now));
        }
        is_due
    }

    /// Returns true if the probe issued at `started` is the one in flight. The caller then schedules the next.
    pub fn finish(&mut self, started: Time) -> bool {
        let is_current = self.in_flight == Some(started);
        if is_current {
            (self.in_flight, self.next_at) = (None, Time::MAX);
        }
        is_current
    }

    /// Gives up on the probe in flight, whose answer would be out of date.
    pub fn restart_at(&mut self, at: Time) {
        (self.in_flight, self.next_at) = (None, at);
    }

    pub fn deadline(&self) -> Option<Time> {
        self.in_flight.is_none().then_some(self.next_at)
    }
}
