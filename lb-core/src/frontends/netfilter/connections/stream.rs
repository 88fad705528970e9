//! Follows one TCP connection by the headers of its segments.

use std::{net::SocketAddr, time::Duration};

use lb_common::Exchange;

use crate::model::Time;

/// TCP sends nothing again sooner than this. IPVS shows each segment twice at once.
pub const SHORTEST_RETRANSMISSION: Duration = Duration::from_millis(150);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Syn,
    /// It carries data, or only an acknowledgement.
    Plain,
    Fin,
    Rst,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub client: SocketAddr,
    /// This is the backend, or the Service where IPVS has yet to translate it.
    pub server: SocketAddr,
    pub is_from_client: bool,
    pub kind: Kind,
    pub seq: u32,
    pub ack: Option<u32>,
    pub payload: u32,
}

/// What a segment shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    Nothing,
    /// The backend has sent or acknowledged something new.
    BackendAlive,
    /// The client has had to send something again.
    Retransmission,
    Refused,
    /// The backend has ended the connection without ever answering its client's first words.
    TurnedDown,
    Ended,
}

/// One direction's sequence numbers. Each is None until a segment has shown it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Half {
    /// One past the highest that was sent.
    pub end: Option<u32>,
    pub acked: Option<u32>,
    /// How far `end` has moved. It wraps.
    pub bytes: u32,
    has_fin: bool,
}

fn is_after(a: u32, b: u32) -> bool {
    (b.wrapping_sub(a) as i32) < 0
}

impl Half {
    /// Returns true if that is progress.
    fn send_up_to(&mut self, to: u32) -> bool {
        let end = *self.end.get_or_insert(to);
        if is_after(to, end) {
            (self.end, self.bytes) = (Some(to), self.bytes.wrapping_add(to.wrapping_sub(end)));
        }
        is_after(to, end)
    }

    /// An acknowledgement also makes up for segments that we did not see.
    fn acknowledge(&mut self, to: u32) -> bool {
        self.send_up_to(to);
        let is_progress = self.acked.is_none_or(|acked| is_after(to, acked));
        if is_progress {
            self.acked = Some(to);
        }
        is_progress
    }

    pub fn unacknowledged(&self) -> u32 {
        self.end.zip(self.acked).map_or(0, |(end, acked)| end.wrapping_sub(acked))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Stream {
    pub exchange: Exchange,
    pub client: Half,
    pub backend: Half,
    /// Since then the backend has owed the client an acknowledgement, and has given none.
    owed_since: Time,
}

impl Stream {
    pub fn new(exchange: Exchange, now: Time) -> Self {
        Self { exchange, client: Half::default(), backend: Half::default(), owed_since: now }
    }

    pub fn is_connecting(&self) -> bool {
        self.exchange == Exchange::Connecting
    }

    pub fn is_closing(&self) -> bool {
        self.client.has_fin || self.backend.has_fin
    }

    /// Whether a client's SYN is this connection's own, sent again.
    pub fn began_with(&self, syn: &Segment) -> bool {
        self.is_connecting() && self.client.end.is_none_or(|end| end == syn.seq.wrapping_add(1))
    }

    pub fn follow(&mut self, segment: &Segment, now: Time) -> Sign {
        let sign =
            if segment.is_from_client { self.follow_client(segment, now) } else { self.follow_backend(segment, now) };
        if self.client.has_fin && self.backend.has_fin { Sign::Ended } else { sign }
    }

    fn follow_client(&mut self, segment: &Segment, now: Time) -> Sign {
        let &Segment { kind, seq, ack, payload, .. } = segment;
        if kind == Kind::Rst {
            // Before the handshake, a RST only clears the backend's TIME_WAIT, and the SYN comes again.
            return if self.is_connecting() { Sign::Nothing } else { Sign::Ended };
        }
        if self.client.acked.is_none() {
            self.client.acknowledge(seq);
        }
        if self.client.unacknowledged() == 0 {
            self.owed_since = now;
        }
        let span = payload + u32::from(kind != Kind::Plain);
        let is_new = self.client.send_up_to(seq.wrapping_add(span));
        ack.into_iter().for_each(|ack| _ = self.backend.acknowledge(ack));
        self.client.has_fin |= kind == Kind::Fin;
        if is_new && payload > 0 {
            let is_first = matches!(self.exchange, Exchange::Connecting | Exchange::Unused | Exchange::Greeting);
            self.exchange = if is_first { Exchange::Greeting } else { Exchange::ClientSentLast };
        }
        if span > 0 && !is_new && now >= self.owed_since + SHORTEST_RETRANSMISSION {
            Sign::Retransmission
        } else {
            Sign::Nothing
        }
    }

    fn follow_backend(&mut self, segment: &Segment, now: Time) -> Sign {
        let &Segment { kind, seq, ack, payload, .. } = segment;
        match (kind, self.exchange) {
            (Kind::Rst, Exchange::Connecting) => return Sign::Refused,
            (Kind::Rst, Exchange::Greeting) => return Sign::TurnedDown,
            (Kind::Rst, _) => return Sign::Ended,
            (Kind::Syn, Exchange::Connecting) => self.exchange = Exchange::Unused,
            // This comes from the TIME_WAIT of an earlier connection with the same ports.
            (_, Exchange::Connecting) => return Sign::Nothing,
            _ => {}
        }
        self.backend.end.get_or_insert(seq);
        let is_new = self.backend.send_up_to(seq.wrapping_add(payload + u32::from(kind != Kind::Plain)));
        let has_acknowledged = ack.is_some_and(|ack| self.client.acknowledge(ack));
        self.backend.has_fin |= kind == Kind::Fin;
        if has_acknowledged {
            self.owed_since = now;
        }
        if is_new && payload > 0 {
            self.exchange = Exchange::BackendSentLast;
        }
        if is_new || has_acknowledged { Sign::BackendAlive } else { Sign::Nothing }
    }
}
