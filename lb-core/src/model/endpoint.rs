//! The cluster's existing endpoint, whose connections the connect hook can take.

use std::{fmt, net::SocketAddr};

use serde::{Deserialize, Serialize};

/// One address of an endpoint that should be intercepted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interception {
    pub address: SocketAddr,
    /// Only these may get its connections.
    pub backends: Vec<SocketAddr>,
    /// The connections that are older than the hook have been moved. This is pinned, so that no later agent does it again.
    pub has_moved: bool,
    /// This is so for a VIP, which has no other path. The hook serves an endpoint only while the agent's heartbeat lasts.
    pub outlives_agent: bool,
}

/// How the connect hook stands for an [`Interception`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HookState {
    Unproven,
    /// A real connect has lately been redirected.
    Proven,
    /// The text says why it cannot be had.
    Unavailable(String),
    /// An earlier agent's hook is in its place. The text says why that cannot be taken over.
    Unattended(String),
}

/// The states in which status shows an endpoint. Their names are released.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EndpointState {
    /// A real connect to it has lately gone straight to a backend.
    Intercepted,
    /// It is being looked up, checked or tested.
    Unproven,
    /// This node serves it: it is one of its VIPs, its own apiserver, or a balancer that runs here.
    Yielded,
    /// It serves its connections as it would without us.
    Untouched,
    /// No agent has the hook in hand, so within seconds the kernel leaves new connections to the endpoint.
    Unattended,
}

impl EndpointState {
    pub const ALL: [Self; 5] = [Self::Intercepted, Self::Unproven, Self::Yielded, Self::Untouched, Self::Unattended];
}

impl fmt::Display for EndpointState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
