//! Resets a connection whose socket is in another network namespace, or in a virtual machine.
//!
//! A RST must carry exactly the sequence number that the client expects. Each attempt sends one with the best number that
//! is known, and then a keepalive. A client that has taken the RST answers that with a RST of its own, which also tells
//! the backend. One that has not answers with the number that it expects, and gets another attempt.

use std::time::Duration;

use super::{Injection, stream::Stream};
use crate::model::Time;

/// The kernel answers an unexpected segment at most twice a second.
const RETRY_INTERVAL: Duration = Duration::from_millis(550);
const SHORTEST_GAP: Duration = Duration::from_millis(20);
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
pub struct Reset {
    started: Time,
    last_at: Time,
    pub next_at: Time,
}

impl Reset {
    pub fn new(now: Time) -> Self {
        Self { started: now, last_at: now, next_at: now }
    }

    /// The client has shown that it is still there.
    pub fn handle_answer(&mut self) {
        self.next_at = self.next_at.min(self.last_at + SHORTEST_GAP);
    }

    pub fn has_failed(&self, now: Time) -> bool {
        now >= self.started + PATIENCE
    }

    pub fn attempt(&mut self, stream: &Stream, now: Time) -> Vec<Injection> {
        (self.last_at, self.next_at) = (now, now + RETRY_INTERVAL);
        // The client may or may not have received what it has not acknowledged.
        let mut numbers: Vec<_> = stream.backend.end.into_iter().chain(stream.backend.acked).collect();
        numbers.dedup();
        numbers.into_iter().map(|seq| Injection::Reset { seq }).chain([keepalive(stream)]).collect()
    }
}

/// Where a number is not known any will do, since a segment outside the window is answered too.
pub fn keepalive(stream: &Stream) -> Injection {
    let seq = stream.backend.acked.or(stream.backend.end).unwrap_or(0);
    Injection::Keepalive { seq, ack: stream.client.acked.unwrap_or(0) }
}
