//! Moves healthy connections by resetting them: paced, each at a quiet moment, and each at most three times.
//!
//! A drain with `--disconnect` does that to a backend's connections, a rebalance to some of them, and interception to those
//! of the endpoint.

mod disconnects;
mod rebalances;

use std::{collections::BTreeMap, time::Duration};

pub use self::{
    disconnects::{DisconnectAction, Disconnects},
    rebalances::{RebalanceAction, Rebalances},
};
use crate::{
    backends::pool::{Sample, TrafficWatch},
    model::Time,
};

/// The time between two looks at the connections, and so between two resets.
const PACE: Duration = Duration::from_millis(250);
/// The pace once no connection has been quiet for minutes, or the connections cannot be listed.
const SLOW_PACE: Duration = Duration::from_secs(2);
/// The pace while there is nothing to move.
const IDLE_PACE: Duration = Duration::from_secs(30);
/// A node with many connections resets one in this many at each look.
const LOOKS_FOR_ALL: usize = 100;
/// client-go lists everything again if a watch ends within a second of its start.
const MIN_AGE: Duration = Duration::from_secs(2);
const QUIET: Duration = Duration::from_millis(500);
/// After this long, a connection that is never quiet is moved at any look that finds no request waiting on it.
const BUSY_TIMEOUT: Duration = Duration::from_secs(60);
const ATTEMPTS: u32 = 3;
/// The kernel answers an unexpected segment at most twice a second.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// When a connection may be reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    AtOnce,
    WhenQuiet,
    NotYet,
    Never,
}

#[derive(Default)]
pub struct Mover {
    step: Step,
    traffic: TrafficWatch,
    /// This is None until the first list.
    connections: Option<BTreeMap<u64, Tracked>>,
    per_look: usize,
    moved: usize,
    has_settled: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Step {
    #[default]
    Paused,
    LookAt(Time),
    Listing,
}

struct Tracked {
    first_seen: Time,
    counts: (u32, u32),
    quiet_since: Time,
    attempts: u32,
    not_before: Time,
}

impl Mover {
    pub fn pause(&mut self) {
        self.step = Step::Paused;
    }

    /// Ends a pause, after a delay that is drawn only then.
    pub fn resume(&mut self, delay: impl FnOnce() -> Duration, now: Time) {
        if self.step == Step::Paused {
            self.step = Step::LookAt(now + delay());
        }
    }

    /// Returns true if the connections should be listed now.
    pub fn poll(&mut self, now: Time) -> bool {
        let is_due = self.deadline().is_some_and(|at| at <= now);
        if is_due {
            self.step = Step::Listing;
        }
        is_due
    }

    pub fn deadline(&self) -> Option<Time> {
        if let Step::LookAt(at) = self.step { Some(at) } else { None }
    }

    /// Takes the list, which is None if it could not be had, and returns the ids of the connections to reset now.
    pub fn handle_list(&mut self, list: Option<Vec<(Sample, Timing)>>, now: Time) -> Vec<u64> {
        if self.step != Step::Listing {
            return Vec::new();
        }
        self.step = Step::LookAt(now + SLOW_PACE);
        let Some(list) = list else { return Vec::new() };
        self.traffic.observe(&Vec::from_iter(list.iter().map(|(sample, _)| *sample)), now);
        self.per_look = self.per_look.max(list.len().div_ceil(LOOKS_FOR_ALL));
        let (mut before, mut connections) = (self.connections.take().unwrap_or_default(), BTreeMap::new());
        let (mut chosen, mut newest_to_move) = (Vec::new(), None);
        for (sample, timing) in list {
            let mut tracked = before.remove(&sample.id).unwrap_or_else(|| Tracked::new(now));
            tracked.observe(&sample, now);
            if timing != Timing::Never && tracked.attempts < ATTEMPTS {
                newest_to_move = newest_to_move.max(Some(tracked.first_seen));
                let is_quiet = tracked.is_quiet(now) && !self.traffic.is_waiting(sample.id);
                let is_due = timing == Timing::AtOnce || (timing == Timing::WhenQuiet && is_quiet);
                if is_due && now >= tracked.not_before && chosen.len() < self.per_look {
                    (tracked.attempts, tracked.not_before) = (tracked.attempts + 1, now + RETRY_INTERVAL);
                    chosen.push(sample.id);
                }
            }
            connections.insert(sample.id, tracked);
        }
        self.moved += before.values().filter(|ended| ended.attempts > 0).count();
        (self.connections, self.has_settled) = (Some(connections), newest_to_move.is_none());
        match newest_to_move {
            None => self.step = Step::LookAt(now + IDLE_PACE),
            Some(first_seen) if now < first_seen + 2 * BUSY_TIMEOUT => self.step = Step::LookAt(now + PACE),
            Some(_) => {}
        }
        chosen
    }

    /// Whether the last list had no connection that may still be moved.
    pub fn has_settled(&self) -> bool {
        self.has_settled
    }

    /// How many connections the last list had, or None until there has been one.
    pub fn remaining(&self) -> Option<usize> {
        self.connections.as_ref().map(BTreeMap::len)
    }
}

impl Tracked {
    fn new(now: Time) -> Self {
        Self { first_seen: now, counts: (0, 0), quiet_since: now, attempts: 0, not_before: now + MIN_AGE }
    }

    fn observe(&mut self, sample: &Sample, now: Time) {
        if std::mem::replace(&mut self.counts, (sample.sent, sample.received)) != self.counts {
            self.quiet_since = now;
        }
    }

    fn is_quiet(&self, now: Time) -> bool {
        now >= self.quiet_since + QUIET || now >= self.first_seen + BUSY_TIMEOUT
    }
}
