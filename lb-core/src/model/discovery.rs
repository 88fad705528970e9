//! Where the agent learns of backends.

use std::{fmt, net::SocketAddr};

use serde::{Deserialize, Serialize};

/// A backend given by the operator, by address or by name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seed {
    pub host: String,
    pub port: u16,
}

impl Seed {
    pub fn address(&self) -> Option<SocketAddr> {
        self.host.parse().ok().map(|ip| SocketAddr::new(ip, self.port))
    }
}

impl fmt::Display for Seed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address() {
            Some(address) => address.fmt(f),
            None => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// How the agent follows the cluster's list of apiservers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DiscoveryMethod {
    WatchEndpointslices,
    WatchEndpoints,
    PollEndpoints,
}

impl fmt::Display for DiscoveryMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl DiscoveryMethod {
    pub fn is_watch(self) -> bool {
        self != Self::PollEndpoints
    }
}
