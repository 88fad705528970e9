//! What goes into the pool, and what it asks to be done.

use crate::model::{BackendState, Time};

/// The result of one `GET /readyz`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProbeOutcome {
    Ready,
    /// It answers, but will not tell us whether it is ready.
    Denied,
    ShuttingDown,
    /// It fails its checks, or hangs.
    Unready(String),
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
    /// The result of [`Action::CheckRecentTraffic`].
    RecentTraffic { found: bool },
    /// An [`Action::Reset`] left some connections as they were.
    ResetFailed,
    /// A connection met a refusal, a retransmission or a missed keepalive.
    ConnectionTrouble,
    /// The backend closed the connection that carries our probes.
    ProbeConnectionClosed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Send `GET /readyz`.
    Probe,
    /// Close the connection that carries our probes, and abandon any probe in flight on it.
    CloseProbeConnection,
    /// Send one SYN, and never finish the handshake.
    SynProbe,
    /// Find out whether any connection has had a segment from the backend since then.
    CheckRecentTraffic { since: Time },
    /// Tell the dataplanes to stop passing over the backend, because their evidence against it is disproved.
    ClearPassOver,
    /// End the connections that we sent to the backend, because it is in this state.
    Reset(BackendState),
}
