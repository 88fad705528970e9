//! For how long a backend's probes have failed or hung, and what its clients got meanwhile.

use std::time::Duration;

use crate::{
    backends::pool::{event::Wait, traffic::TrafficWatch},
    model::Time,
};

/// A probe that has not answered by then counts as failing until it passes.
pub const STALLED_PROBE: Duration = Duration::from_millis(400);
/// A probe that takes this long counts against the backend even if it passes.
pub const SLOW_PROBE: Duration = Duration::from_secs(1);
/// An apiserver checks etcd at most once a second, for up to 2 s, and gives the last result to whoever asks meanwhile.
/// So of two passes this far apart, the second rests on a check that began no sooner than a second before the first.
pub const CACHED_RESULT: Duration = Duration::from_millis(2100);
/// This long after a request, every cached result is from after it.
const CACHE_RENEWED: Duration = Duration::from_secs(3);
/// When a wait began is known only this well.
const WAIT_ERROR: Duration = Duration::from_millis(200);
/// Waits are reported twice a second while they last.
const WAIT_REPORT_LIFE: Duration = Duration::from_millis(1200);

/// An unbroken run of probes that did not pass.
#[derive(Clone, Copy, Debug)]
pub struct Failures {
    /// When the first of them was issued, and when the last ended.
    pub first: Time,
    pub last_ended: Time,
    /// This is the most telling way in which any of them failed.
    pub kind: FailureKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FailureKind {
    /// A backend that only takes no new connections does this too.
    HandshakeHung,
    Hung,
    /// The backend said that it is unready, or ended the connection.
    Definite,
}

#[derive(Clone, Copy, Debug)]
pub struct Waiting {
    pub since: Time,
    pub reported_at: Time,
    pub on_used_connection: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Readiness {
    pub failures: Option<Failures>,
    /// When a probe last failed or was slow.
    pub troubled_at: Option<Time>,
    /// When a probe last passed slowly, other than at the end of an outage.
    pub slow_pass_at: Option<Time>,
    /// When a client last received data.
    pub client_answered_at: Option<Time>,
    /// The last report of unanswered requests.
    pub waiting: Option<Waiting>,
    probe_until: Time,
}

impl Readiness {
    pub fn record_failure(&mut self, started: Time, kind: FailureKind, now: Time) {
        let (first, kind) = self.failures.map_or((started, kind), |run| (run.first, run.kind.max(kind)));
        self.failures = Some(Failures { first, last_ended: now, kind });
        self.troubled_at = Some(now);
    }

    pub fn record_pass(&mut self, started: Time, now: Time) {
        let ends_outage = self.failures.take().is_some();
        if now >= started + SLOW_PROBE {
            self.troubled_at = Some(now);
            if !ends_outage {
                self.slow_pass_at = Some(now);
            }
        }
    }

    pub fn record_wait(&mut self, wait: Wait, now: Time) {
        self.waiting = Some(Waiting {
            since: now.saturating_sub(wait.longest),
            reported_at: now,
            on_used_connection: wait.on_used_connection,
        });
        self.probe_until = self
            .probe_until
            .max(now.saturating_sub(wait.shortest) + CACHE_RENEWED + TrafficWatch::INTERVAL + WAIT_ERROR);
    }

    /// Since when a client has been waiting, if one still is.
    pub fn waiting_since(&self, now: Time) -> Option<Time> {
        self.waiting.filter(|waiting| now < waiting.reported_at + WAIT_REPORT_LIFE).map(|waiting| waiting.since)
    }

    /// Whether a probe that was issued at `started` can tell why a client has been waiting since `wait`.
    pub fn can_explain(started: Time, wait: Time) -> bool {
        started + WAIT_ERROR >= wait + CACHE_RENEWED
    }

    /// When unanswered requests call for the probe after the one issued at `last_probe`. A request gets one probe at
    /// once, and another when the apiserver's cached results have been renewed. What ended the wait by then may have
    /// been no answer, so that makes no difference.
    pub fn next_probe(&self, last_probe: Time, now: Time) -> Option<Time> {
        let wait = self.waiting?.since;
        let at = match last_probe + CACHED_RESULT {
            at if Self::can_explain(last_probe, wait) => at,
            at if last_probe < wait => at.min(wait + CACHE_RENEWED),
            _ => wait + CACHE_RENEWED,
        };
        Some(at.max(now)).filter(|&at| at <= self.probe_until)
    }

    pub fn has_recent_wait(&self, now: Time) -> bool {
        now < self.probe_until
    }

    pub fn deadline(&self, now: Time) -> Option<Time> {
        self.waiting.map(|waiting| waiting.reported_at + WAIT_REPORT_LIFE).filter(|&at| at > now)
    }
}
