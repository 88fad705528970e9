//! How long a backend may fail or hang before its connections are reset.

use std::time::Duration;

use super::{
    Pool,
    backend::readiness::{FailureKind, SLOW_PROBE},
};
use crate::model::Time;

/// With no client waiting, a backend must have said for this long that it is unready, or have hung for this long.
const UNREADY_GRACE: Duration = Duration::from_secs(6);
const HUNG_GRACE: Duration = Duration::from_secs(8);
/// With a client waiting, one that only hangs must have done so for this long.
const URGENT_GRACE: Duration = Duration::from_millis(3500);
/// One that hangs, but has lately answered a probe slowly or still answers clients, is overloaded and not frozen.
const OVERLOAD_GRACE: Duration = Duration::from_secs(30);
/// One that only takes no new connections keeps those that it answers on. client-go pings an idle one every 30 s.
const HANDSHAKE_GRACE: Duration = Duration::from_secs(60);
/// A client that waited this shortly before the probes began to fail was waiting for the same reason.
const WAIT_MEMORY: Duration = Duration::from_secs(4);
/// Another backend's trouble may have the same cause if it was seen this lately, unless it is much older.
const SHARED_TROUBLE: Duration = Duration::from_secs(10);
const UNRELATED_TROUBLE: Duration = Duration::from_secs(30);

impl Pool {
    /// Whether the backend will have failed for long enough by `then`, on what is known now.
    pub(super) fn grace_is_over(&self, index: usize, then: Time, now: Time) -> bool {
        let backend = &self.backends[index];
        let readiness = &backend.readiness;
        let better_since = self.better_since(index);
        let (Some(failing_since), Some(better_since)) = (backend.failing_since(now), better_since) else {
            return false;
        };
        let since = failing_since.max(better_since);
        let pending_kind = if backend.has_probe_connection() { FailureKind::Hung } else { FailureKind::HandshakeHung };
        let kind = readiness.failures.map_or(pending_kind, |failures| failures.kind);
        let used_connection_waits =
            readiness.waiting.is_some_and(|waiting| waiting.on_used_connection && waiting.reported_at > since);
        // Clients are looked at twice a second, so an answer that is reported at once may be from before the hang.
        let answered_at = readiness.client_answered_at.filter(|&at| at > failing_since + SLOW_PROBE);
        let slow_pass_at = readiness.slow_pass_at.filter(|&at| at + SHARED_TROUBLE > failing_since);
        let end = match (kind, self.is_urgent(index, now), answered_at.max(slow_pass_at)) {
            (FailureKind::Definite, true, _) => since,
            (FailureKind::Definite, false, _) => since + UNREADY_GRACE,
            (FailureKind::HandshakeHung, ..) if !used_connection_waits => {
                since.max(answered_at.unwrap_or(since)) + HANDSHAKE_GRACE
            }
            (_, _, Some(sign_of_life)) => since.max(sign_of_life) + OVERLOAD_GRACE,
            (_, true, None) => since + URGENT_GRACE,
            (_, false, None) => since + HUNG_GRACE,
        };
        then >= end.max(self.resets_paused_until)
    }

    fn better_since(&self, index: usize) -> Option<Time> {
        self.better_than(index).into_iter().map(|other| self.backends[other].health_since).min()
    }

    /// Whether a client is waiting for a backend that is alone in its trouble.
    pub(super) fn is_urgent(&self, index: usize, now: Time) -> bool {
        let backend = &self.backends[index];
        let Some(failing_since) = backend.failing_since(now) else { return false };
        let has_waited = backend.readiness.waiting.is_some_and(|wait| wait.reported_at + WAIT_MEMORY >= failing_since);
        (has_waited || self.has_unseen_clients(index))
            && self.better_since(index).is_some_and(|since| since < failing_since)
            && !self.may_share_its_trouble(index, now)
    }

    /// Whether another backend is slow or failing too, as when etcd is, or when the whole control plane is overloaded.
    fn may_share_its_trouble(&self, index: usize, now: Time) -> bool {
        self.backends.iter().enumerate().filter(|&(other, _)| other != index).any(|(_, other)| {
            match other.failing_since(now).filter(|&since| other.is_unready() || now >= since + SLOW_PROBE) {
                Some(since) => now < since + UNRELATED_TROUBLE,
                None => other.readiness.troubled_at.is_some_and(|at| now < at + SHARED_TROUBLE),
            }
        })
    }
}
