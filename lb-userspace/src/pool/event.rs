//! What goes into the pool and what comes out.

use std::{fmt, net::SocketAddr, time::Duration};

use lb_common::Tier;
use serde::{Deserialize, Serialize};

/// Time since the agent started.
pub type Time = Duration;

/// An address that discovery has put in the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Member {
    pub address: SocketAddr,
    /// It is this node's own apiserver.
    pub own: bool,
    /// The cluster listed it once, and no longer does.
    pub unlisted: bool,
    pub drained: bool,
}

/// The result of one `GET /readyz`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Ready,
    /// It answers, but will not tell us whether it is ready.
    Denied,
    ShuttingDown,
    /// It fails its checks, or hangs.
    Unready(String),
    /// The connection ended without an answer, as it does while a process dies.
    Broken(String),
    Refused,
    /// No TCP handshake.
    Unreachable,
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
    /// Answers [`Action::Probe`], which was issued at `started`.
    Probed { started: Time, outcome: Outcome, identity: Identity },
    /// Answers [`Action::Knock`]. A knock that meets silence has no event.
    Knocked { sent: Time, accepted: bool },
    /// Answers [`Action::Audit`].
    Audited { heard: bool },
    /// A refusal, a retransmission or a missed keepalive.
    Trouble,
    /// The backend closed the sentinel.
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Probe,
    /// Drop the sentinel, and any probe in flight on it.
    HangUp,
    /// Send one SYN.
    Knock,
    /// Find out whether any connection has had a segment from the backend since then.
    Audit {
        since: Time,
    },
    /// The dataplanes' own evidence against the backend is disproved.
    Clear,
    /// End the connections that we sent to the backend.
    Reset(State),
}

/// In order of precedence. The values are stored in the pinned plan, so only append.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Dead,
    Refusing,
    Unready,
    Draining,
    Suspect,
    Ready,
}

impl State {
    pub const ALL: [Self; 6] = [Self::Dead, Self::Refusing, Self::Unready, Self::Draining, Self::Suspect, Self::Ready];
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One backend's line in the plan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub address: SocketAddr,
    pub state: State,
    pub reason: Option<String>,
    pub tier: Tier,
    /// Zero keeps every connection away, whatever the tier.
    pub weight: u8,
    /// A probe has reached it at some time, or none has yet had the chance.
    pub plausible: bool,
}

impl Entry {
    pub fn ready(address: SocketAddr) -> Self {
        let weight = lb_common::FULL_WEIGHT;
        Self { address, state: State::Ready, reason: None, tier: Tier::Ready, weight, plausible: true }
    }

    /// It serves requests, as far as we know.
    pub fn works(&self) -> bool {
        self.tier <= Tier::Spared
    }
}
