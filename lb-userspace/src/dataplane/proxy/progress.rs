//! What one of the proxy's connections has carried so far. Its task writes this, and the monitor reads it.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

use lb_common::{Exchange, SHORT_CONNECTION, TLS_ALERT};
use lb_core::backends::pool::Event;
use tokio::sync::Notify;

#[derive(Default)]
pub struct Progress {
    sent: AtomicU64,
    received: AtomicU64,
    client_sent_last: AtomicBool,
    /// How many bytes the backend had yet to acknowledge, when the socket was last asked.
    pub unacknowledged: AtomicU32,
    /// This is notified after each write to the backend.
    pub wrote: Notify,
    /// Notifying this has a keepalive sent to the backend.
    pub send_keepalive: Notify,
}

impl Progress {
    pub fn record_sent(&self, bytes: usize) {
        self.sent.fetch_add(bytes as u64, Relaxed);
        self.client_sent_last.store(true, Relaxed);
        self.wrote.notify_one();
    }

    pub fn record_received(&self, bytes: usize) {
        self.received.fetch_add(bytes as u64, Relaxed);
        self.client_sent_last.store(false, Relaxed);
    }

    /// The bytes sent to the backend, and those received from it.
    pub fn counts(&self) -> (u64, u64) {
        (self.sent.load(Relaxed), self.received.load(Relaxed))
    }

    pub fn exchange(&self) -> Exchange {
        match self.counts() {
            (0, 0) => Exchange::Unused,
            (_, 0) => Exchange::Greeting,
            _ if self.client_sent_last.load(Relaxed) => Exchange::ClientSentLast,
            _ => Exchange::BackendSentLast,
        }
    }

    /// Whether the backend has sent nothing, or only a TLS alert.
    pub fn is_unanswered(&self) -> bool {
        [0, TLS_ALERT.into()].contains(&self.counts().1)
    }

    /// What the connection says about its backend, now that it has ended.
    pub fn evidence(&self) -> Option<Event> {
        match self.counts() {
            (0, _) => None,
            _ if self.is_unanswered() => Some(Event::ConnectionFailed),
            (sent, _) => (sent < SHORT_CONNECTION.into()).then_some(Event::ShortConnection),
        }
    }
}
