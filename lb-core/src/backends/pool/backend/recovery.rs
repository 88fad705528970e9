//! How a backend comes back: how long it is held out, and how its weight then ramps up.

use std::time::Duration;

use lb_common::FULL_WEIGHT;

use crate::model::{BackendReason, Time, back_off};

/// A starting apiserver denies probes before it is ready.
const DENIED_HOLD: Duration = Duration::from_secs(5);
/// A restarted apiserver lists itself only after it is ready, and a poll sees that up to 25 s later.
const RELIST_GRACE: Duration = Duration::from_secs(30);
const RAMP_STEP: Duration = Duration::from_secs(3);
const RAMP_STEPS: u32 = 10;
const FIRST_FLAP_HOLD: Duration = Duration::from_secs(10);
const LONGEST_FLAP_HOLD: Duration = Duration::from_secs(300);
const FLAP_MEMORY: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Default)]
pub struct Recovery {
    /// The backend was down, and has not been ready since.
    pub returning: bool,
    returned_at: Option<Time>,
    held_until: Time,
    ready_since_last_reset: bool,
    /// How often its clients were reset, with no long pause in between.
    recent_resets: u32,
    last_reset_at: Time,
}

impl Recovery {
    /// Records a probe that passed or was denied. Returns true if that ends an outage.
    pub fn record_pass(&mut self, now: Time, denied: bool) -> bool {
        let has_returned = std::mem::take(&mut self.returning);
        if has_returned {
            self.held_until = now + self.flap_hold(now);
            self.returned_at = Some(now);
        }
        let started_by = self.returned_at.map_or(Time::ZERO, |at| at + DENIED_HOLD);
        if denied && has_returned {
            self.held_until = self.held_until.max(started_by);
        } else if !denied && self.held_until <= started_by {
            self.held_until = self.held_until.min(now);
        }
        self.ready_since_last_reset = true;
        has_returned
    }

    /// Records that its clients were reset. Doing that again soon keeps it out for longer each time.
    pub fn record_reset(&mut self, now: Time) {
        if std::mem::take(&mut self.ready_since_last_reset) {
            self.recent_resets = if now > self.last_reset_at + FLAP_MEMORY { 1 } else { self.recent_resets + 1 };
            self.last_reset_at = now;
        }
    }

    fn flap_hold(&self, now: Time) -> Duration {
        let is_flapping =
            self.recent_resets >= 2 && !self.ready_since_last_reset && now <= self.last_reset_at + FLAP_MEMORY;
        if is_flapping { back_off(self.recent_resets - 1, FIRST_FLAP_HOLD, LONGEST_FLAP_HOLD) } else { Duration::ZERO }
    }

    /// Why the backend is held out, while it is.
    pub fn hold(&self, now: Time) -> Option<BackendReason> {
        let reason = if self.recent_resets < 2 { BackendReason::MayBeStarting } else { BackendReason::Flapping };
        (now < self.held_until).then_some(reason)
    }

    /// Whether it returned so lately that the cluster's list may not show it yet.
    pub fn may_be_listed_soon(&self, now: Time) -> bool {
        self.returned_at.is_some_and(|at| now < at + RELIST_GRACE)
    }

    fn ramp_step(&self, now: Time) -> u32 {
        let steps_taken = now.saturating_sub(self.held_until).as_millis() / RAMP_STEP.as_millis();
        if self.returned_at.is_none() { RAMP_STEPS } else { (steps_taken + 1).min(RAMP_STEPS.into()) as u32 }
    }

    pub fn weight(&self, now: Time) -> u8 {
        (u32::from(FULL_WEIGHT) * self.ramp_step(now) / RAMP_STEPS) as u8
    }

    /// When the hold, the weight or the wait for the cluster's list next changes by itself.
    pub fn deadline(&self, now: Time) -> Option<Time> {
        let step = self.ramp_step(now);
        let ramp = (step < RAMP_STEPS).then(|| self.held_until + RAMP_STEP * step);
        let grace = self.returned_at.map(|at| at + RELIST_GRACE);
        [Some(self.held_until), ramp, grace].into_iter().flatten().filter(|&at| at > now).min()
    }
}
