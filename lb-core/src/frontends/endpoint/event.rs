//! What goes into the interceptor, and what it asks to be done.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use crate::{backends::pool::Sample, model::BackendState};

/// What one value of `--intercept` stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lookup {
    Pending,
    Failed(String),
    /// `host` is what clients dial, and so what a certificate must name.
    Found {
        host: String,
        port: u16,
        addresses: Vec<SocketAddr>,
        /// The operator or the node's kubeconfig names it. `cluster-info` may name what no client of this node dials.
        is_named: bool,
    },
}

/// What the node itself shows about its endpoints.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Evidence {
    /// `auto` stands for these too. The name that clients dial is None for an inherited one that has not answered yet.
    pub found: BTreeMap<SocketAddr, Option<String>>,
    pub kubelet_dials: BTreeSet<SocketAddr>,
    /// The cluster lists this address and no other.
    pub only_listed: Option<SocketAddr>,
    pub is_control_plane: bool,
}

/// What a server shows to a client that dials the endpoint's host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Handshake {
    Shown(Certificate),
    /// It is an endpoint, and does not lead a client that asks for this other name to an apiserver.
    RoutesByName(String),
    /// It speaks TLS, but not with us.
    Incompatible,
    NoAnswer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Certificate {
    pub fingerprint: u64,
    pub names_endpoint: bool,
    /// The cluster's CA signed it for the `kubernetes` Service, which no balancer has a reason to claim.
    pub names_kubernetes_service: bool,
    /// It is that of k3s's supervisor, which shares the apiserver's port.
    pub is_of_supervisor: bool,
}

/// A connection to an endpoint that does not go through us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    pub sample: Sample,
    pub client: SocketAddr,
    pub progress: Progress,
    /// It is counted, but never moved: the hook would not take it, or its client would not connect again.
    pub is_exempt: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Connecting,
    /// All that it has sent is acknowledged.
    Acknowledged,
    Sending,
    /// It has been retransmitting for seconds.
    Stuck,
}

/// An endpoint is known by its place among the values of `--intercept`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    LookedUp {
        endpoint: usize,
        lookup: Lookup,
    },
    /// The result of [`Action::Handshake`].
    HandshakeEnded {
        host: String,
        server: SocketAddr,
        result: Handshake,
    },
    /// A probe was shown another certificate than before.
    CertificateChanged(SocketAddr),
    /// The result of [`Action::ListConnections`], or None if they could not be listed.
    Listed {
        address: SocketAddr,
        connections: Option<Vec<Connection>>,
    },
    /// The result of [`Action::ProbeEndpoint`].
    EndpointProbed {
        address: SocketAddr,
        has_passed: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Read the certificate that a backend or the endpoint itself shows for `host`, without being intercepted.
    Handshake {
        host: String,
        server: SocketAddr,
        /// This is set for the endpoint itself, which must show the same as these backends for any other name too.
        backends: Option<Vec<SocketAddr>>,
    },
    /// Ask `/readyz` through the endpoint itself.
    ProbeEndpoint { address: SocketAddr },
    /// Reset the connections to `address` that the hook sent to `backend`, which is in this state.
    GiveBack { address: SocketAddr, backend: SocketAddr, state: BackendState, only_waiting: bool },
    /// List the connections to `address` whose clients the hook would catch if they connected again.
    ListConnections { address: SocketAddr },
    /// Reset those of these clients. The next list shows whether it worked.
    Move { address: SocketAddr, clients: Vec<SocketAddr> },
}
