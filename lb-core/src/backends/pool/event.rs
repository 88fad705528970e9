//! What goes into the pool, and what it asks to be done.

use std::time::Duration;

use crate::model::{BackendState, Time};

/// The result of one `GET /readyz`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProbeOutcome {
    Ready,
    /// It answers, but will not tell us whether it is ready.
    Denied,
    /// It answers, but our TLS cannot talk to it.
    Incompatible(String),
    ShuttingDown,
    /// It says that it fails its checks.
    Unready(String),
    /// No answer came in time.
    Hung,
    /// There was no probe connection, and a new one did not get through TLS in time.
    HandshakeHung,
    /// The connection ended without an answer, as it does while a process dies.
    Broken(String),
    Refused,
    /// The TCP handshake did not finish.
    Unreachable,
}

impl ProbeOutcome {
    /// Whether the probe got as far as a TCP connection.
    pub fn connected(&self) -> bool {
        !matches!(self, Self::Refused | Self::Unreachable)
    }

    /// Whether the backend is ready, or may be for all that it tells us.
    pub fn is_pass(&self) -> bool {
        matches!(self, Self::Ready | Self::Denied | Self::Incompatible(_))
    }
}

/// What a connection that was opened only to meet what a new client meets came to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NewConnectionOutcome {
    Worked(Identity),
    Refused,
    Failed(String),
    /// This node was short of descriptors or memory.
    NotTried,
}

/// The requests that a backend's clients are waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    /// The oldest has been unanswered for at least this long.
    pub longest: Duration,
    /// The newest was sent this long ago.
    pub shortest: Duration,
    /// One of them is on a connection that has never received anything.
    pub on_new_connection: bool,
    /// One of them is on a connection that has.
    pub on_used_connection: bool,
}

/// Whether a backend's certificate comes from this cluster's CA.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Identity {
    #[default]
    Unknown,
    Ours,
    Foreign(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// The result of the [`Action::Probe`] that was issued at `started`.
    Probed { started: Time, outcome: ProbeOutcome, identity: Identity },
    /// The result of the [`Action::SynProbe`] that was issued at `sent`. One that meets silence has no event.
    SynAnswered { sent: Time, accepted: bool },
    /// The result of the [`Action::ProbeNewConnection`] that was issued at `started`.
    NewConnectionProbed { started: Time, outcome: NewConnectionOutcome },
    /// A result of [`Action::AskForAck`]: the backend's kernel acknowledged something this long ago.
    Acknowledged { ago: Duration },
    /// The result of [`Action::CheckRecentTraffic`].
    RecentTraffic { found: bool },
    /// An [`Action::Reset`] left some connections as they were.
    ResetFailed,
    /// A connection met a retransmission or a missed keepalive, or its connect is slow.
    ConnectionTrouble,
    /// A client's connect failed, or its connection ended having received nothing.
    ConnectionFailed,
    /// A client's connection ended as early as one does whose client rejects the certificate.
    ShortConnection,
    /// A client has just received data.
    ClientAnswered,
    /// This is repeated for as long as it holds.
    ClientsWaiting(Wait),
    /// The shortest round trip that TCP has lately measured on the probe connection.
    RoundTrip(Duration),
    /// The backend closed the connection that carries our probes.
    ProbeConnectionClosed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Send `GET /readyz`.
    Probe,
    /// The same without the second of its two checks of etcd, each of which can take 2 s to fail.
    QuickProbe,
    /// Open a new connection, go through TLS, and close it. `with_request` adds an exchange of full-sized packets.
    ProbeNewConnection { with_request: bool },
    /// Find out when the probe connection was last acknowledged, and send its next keepalive early.
    AskForAck,
    /// Have each client's connection send an empty segment, which a backend that has rebooted answers with a RST.
    SendKeepalives,
    /// Close the connection that carries our probes, and abandon any probe in flight on it.
    CloseProbeConnection,
    /// Send one SYN, and never finish the handshake.
    SynProbe,
    /// Find out whether any connection has had a segment from the backend since then.
    CheckRecentTraffic { since: Time },
    /// Tell the dataplanes to stop passing over the backend, because their evidence against it is disproved.
    ClearPassOver,
    /// End those of the connections that we sent to the backend whose clients wait for it, because it is silent.
    ResetWaiting,
    /// End the connections that we sent to the backend, because it is in this state.
    Reset(BackendState),
}
