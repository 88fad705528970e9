//! What a sign of trouble on a connection leads to. None of them is a verdict, and each asks for a probe or a check.

use std::time::Duration;

use super::{Backend, Health, RETRY_INTERVAL, ResetState, readiness::STALLED_PROBE, silence::MIN_CHECK_GAP};
use crate::{backends::pool::event::Wait, model::Time};

/// A request that has waited this long may be meeting something that the probe connection does not.
const LONG_WAIT: Duration = Duration::from_millis(1400);

impl Backend {
    /// `is_alone` is whether no other backend has lately failed a client's connection.
    pub fn handle_connection_failure(&mut self, is_alone: bool, now: Time) {
        if self.answers() {
            self.new_connections.handle_failure(is_alone, now);
        }
        self.handle_connection_trouble(now);
    }

    /// An unanswered request is only a reason to ask. A slow webhook looks the same.
    pub fn handle_clients_waiting(&mut self, wait: Wait, now: Time) {
        self.readiness.record_wait(wait, now);
        if let Some(at) = self.probes.last_started().and_then(|last| self.readiness.next_probe(last, now)) {
            self.probes.no_later_than(at);
        }
        // A path that drops large packets lets the probe's small ones through, and shows as retransmissions.
        let has_retransmitted = self.silence.last_started.is_some_and(|at| at + wait.longest + STALLED_PROBE >= now);
        if wait.on_new_connection || has_retransmitted {
            self.new_connections.handle_hang(now);
        } else if wait.longest >= LONG_WAIT {
            self.new_connections.handle_long_wait(now);
        }
    }

    pub fn handle_connection_trouble(&mut self, now: Time) {
        if let ResetState::WaitingOnly { is_needed_again, .. } = &mut self.reset {
            *is_needed_again = true;
        }
        if self.health != Health::Dead {
            self.suspect = true;
            self.silence.request(now, if self.health == Health::Refusing { RETRY_INTERVAL } else { MIN_CHECK_GAP });
        }
    }

    pub fn handle_probe_connection_closed(&mut self, now: Time) {
        if self.health == Health::Ready {
            self.set_health(Health::Doubtful, now);
        }
        self.probes.soon(now);
    }
}
