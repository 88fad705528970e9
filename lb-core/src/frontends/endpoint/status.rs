//! What is said about an endpoint.

use std::{fmt, net::SocketAddr};

use super::{Interceptor, Lookup, TrackedEndpoint, verdict::Verdict};
use crate::model::{EndpointState, HookState};

/// One address of an endpoint, or an endpoint that has none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EndpointStatus {
    /// This is `HOST:PORT`, or the value of `--intercept` while that is unknown.
    pub endpoint: String,
    pub address: Option<SocketAddr>,
    pub state: EndpointState,
    pub reason: Option<Reason>,
    /// How many connections from before the hook have not been moved. It is None until they have been counted.
    pub older_connections: Option<usize>,
}

/// Why an endpoint is left alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reason {
    NotFound(String),
    Vip,
    LoopbackOfControlPlane,
    NeverAnswered,
    OwnApiserver,
    ServedHere,
    OneOfSeveral,
    Supervisor,
    RoutesByName(String),
    TooMany { limit: usize },
    NoReadyBackend,
    NoBackendOfFamily,
    NotNamed { host: String },
    NoCertificate,
    TerminatesTls,
    NoHook(String),
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotFound(why) | Self::NoHook(why) => f.write_str(why),
            Self::Vip => f.write_str("it is one of this node's VIPs"),
            Self::LoopbackOfControlPlane => {
                f.write_str("on a control-plane node, loopback may lead to its own apiserver")
            }
            Self::NeverAnswered => f.write_str("no balancer has answered there"),
            Self::OwnApiserver => f.write_str("it is this node's own apiserver"),
            Self::ServedHere => f.write_str("this node serves it, and its own checks of it must be able to fail"),
            Self::OneOfSeveral => f.write_str(
                "it is one apiserver's own address, where some clients need that very one; if kubelet dials it, \
                 name it with --intercept",
            ),
            Self::Supervisor => f.write_str("it is one k3s server's own address, which the node's tunnel must reach"),
            Self::RoutesByName(name) => {
                write!(f, "it may serve more than this cluster: a client that asks for {name} reaches no apiserver")
            }
            Self::TooMany { limit } => write!(f, "beside these VIPs there is room for only {limit} addresses"),
            Self::NoReadyBackend => f.write_str("no backend is ready"),
            Self::NoBackendOfFamily => f.write_str("no ready backend is reachable over IPv4"),
            Self::NotNamed { host } => {
                write!(f, "no ready backend's certificate names {host}: add it to apiServer.certSANs")
            }
            Self::NoCertificate => f.write_str("no ready backend's certificate could be read"),
            Self::TerminatesTls => f.write_str(
                "it does not show an apiserver's certificate, so it terminates TLS or leads to another cluster, and \
                 its clients might reject the backends",
            ),
        }
    }
}

impl Interceptor {
    pub fn status(&self) -> Vec<EndpointStatus> {
        let mut rows = Vec::new();
        for TrackedEndpoint { given, lookup, .. } in self.endpoints.iter().filter(|it| !self.is_superseded(it)) {
            let (state, reason) = match lookup {
                Lookup::Pending => (EndpointState::Unproven, None),
                Lookup::Failed(why) => (EndpointState::Untouched, Some(Reason::NotFound(why.clone()))),
                Lookup::Found { host, port, addresses, .. } => {
                    let endpoint =
                        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
                    rows.extend(addresses.iter().map(|&address| self.status_of(endpoint.clone(), address)));
                    continue;
                }
            };
            rows.push(EndpointStatus {
                endpoint: given.clone().unwrap_or_default(),
                address: None,
                state,
                reason,
                older_connections: None,
            });
        }
        let inherited =
            self.interceptions.iter().map(|each| each.address).filter(|&address| self.having(address).next().is_none());
        rows.extend(inherited.map(|address| self.status_of(address.to_string(), address)));
        rows
    }

    fn status_of(&self, endpoint: String, address: SocketAddr) -> EndpointStatus {
        let (state, reason) = match (self.verdict(address), self.hooks.get(&address)) {
            (
                Verdict::Leave(
                    reason @ (Reason::Vip | Reason::OwnApiserver | Reason::LoopbackOfControlPlane | Reason::ServedHere),
                ),
                _,
            ) => (EndpointState::Yielded, Some(reason)),
            (Verdict::Leave(reason), _) => (EndpointState::Untouched, Some(reason)),
            (_, Some(HookState::Unavailable(why))) => (EndpointState::Untouched, Some(Reason::NoHook(why.clone()))),
            (_, Some(HookState::Unattended(why))) => (EndpointState::Unattended, Some(Reason::NoHook(why.clone()))),
            (_, Some(HookState::Proven)) => (EndpointState::Intercepted, None),
            (_, Some(HookState::Unproven) | None) => (EndpointState::Unproven, None),
        };
        let older_connections = self.adoptions.get(&address).and_then(|adoption| adoption.mover.remaining());
        EndpointStatus { endpoint, address: Some(address), state, reason, older_connections }
    }
}
