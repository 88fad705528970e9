//! The last few things that were observed of a backend, in words, for the history to show beside a verdict.

use std::{collections::VecDeque, time::Duration};

use super::event::{Event, NewConnectionOutcome, ProbeOutcome};
use crate::model::Time;

const KEPT: usize = 4;
/// Anything older has had no part in a verdict.
const MAX_AGE: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, Default)]
pub struct Evidence(VecDeque<(Time, String)>);

impl Evidence {
    pub fn record(&mut self, event: &Event, now: Time) {
        let Some(text) = describe(event) else { return };
        self.0.retain(|(_, earlier)| *earlier != text);
        if self.0.len() == KEPT {
            self.0.pop_front();
        }
        self.0.push_back((now, text));
    }

    /// The oldest comes first.
    pub fn lines(&self, now: Time) -> Vec<String> {
        let recent = self.0.iter().filter(|(at, _)| now <= *at + MAX_AGE);
        recent.map(|(at, text)| format!("{:.1} s before: {text}", now.saturating_sub(*at).as_secs_f64())).collect()
    }
}

/// Returns None for what happens all the time.
fn describe(event: &Event) -> Option<String> {
    let text = match event {
        Event::Probed { outcome, .. } => match outcome {
            ProbeOutcome::Ready => "/readyz passed",
            ProbeOutcome::Denied => "/readyz was denied",
            ProbeOutcome::ShuttingDown => "/readyz said that it is shutting down",
            ProbeOutcome::Incompatible(why) | ProbeOutcome::Unready(why) | ProbeOutcome::Broken(why) => why,
            ProbeOutcome::Hung => "/readyz did not answer in time",
            ProbeOutcome::HandshakeHung => "a probe's TLS handshake did not finish",
            ProbeOutcome::Refused => "a probe's connect was refused",
            ProbeOutcome::Unreachable => "a probe's connect got no answer",
        },
        Event::NewConnectionProbed { outcome, .. } => match outcome {
            NewConnectionOutcome::Worked(_) => "a new connection worked",
            NewConnectionOutcome::Refused => "a new connection was refused",
            NewConnectionOutcome::Failed(why) => return Some(format!("a new connection failed: {why}")),
            NewConnectionOutcome::NotTried => return None,
        },
        Event::SynAnswered { accepted: true, .. } => "it accepted a SYN",
        Event::SynAnswered { accepted: false, .. } => "it refused a SYN",
        Event::RecentTraffic { found: true } => "it answered no SYN, but still sent data to a client",
        Event::RecentTraffic { found: false } => "it answered no SYN, and no connection heard from it",
        Event::ConnectionTrouble => "a connection met a retransmission or a missed keepalive",
        Event::ConnectionFailed => "a client's new connection failed",
        Event::ClientsWaiting(_) => "a client was waiting for an answer",
        Event::ProbeConnectionClosed => "it closed the probe's connection",
        Event::Acknowledged { .. }
        | Event::RoundTrip(_)
        | Event::ResetFailed
        | Event::ShortConnection
        | Event::ClientAnswered => return None,
    };
    Some(text.into())
}
