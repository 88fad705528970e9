//! The part of the schema that says which of the node's clients are protected.

use std::{fmt, net::SocketAddr};

use lb_core::{
    coverage::{Coverage, KubeletState},
    frontends::service::{PodsState, PodsStatus},
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Clients {
    pub kubelet: KubeletState,
    /// Why kubelet is not protected.
    pub reason: Option<String>,
    pub is_control_plane: bool,
    /// How many connections have failover.
    pub protected: usize,
    pub unprotected: Vec<Unprotected>,
}

/// One connection that has no failover.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unprotected {
    /// This is its process or pod, or else its cgroup.
    pub client: String,
    pub address: SocketAddr,
    pub dials: SocketAddr,
    /// Why, and the remedy.
    pub reason: String,
}

impl From<Coverage> for Clients {
    fn from(Coverage { kubelet, reason, is_control_plane, protected, unprotected }: Coverage) -> Self {
        let unprotected = unprotected.into_iter().map(|(client, gap)| Unprotected {
            client: client.name,
            address: client.address,
            dials: client.dialled,
            reason: gap.to_string(),
        });
        Self { kubelet, reason, is_control_plane, protected, unprotected: unprotected.collect() }
    }
}

impl Clients {
    pub fn of_kubelet(&self) -> String {
        match (self.kubelet, &self.reason) {
            (KubeletState::Unprotected, Some(reason)) => format!("not protected: {reason}"),
            (state, Some(reason)) => format!("{state}: {reason}"),
            (state, None) => state.to_string(),
        }
    }
}

/// How the clients of the `kubernetes` Service stand.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pods {
    pub state: PodsState,
    pub service: Option<SocketAddr>,
    /// Why they are not protected.
    pub reason: Option<String>,
    /// New connections go to these backends. It is empty while kube-proxy decides.
    pub steered_to: Vec<SocketAddr>,
}

impl From<PodsStatus> for Pods {
    fn from(PodsStatus { state, service, obstacle, steered_to }: PodsStatus) -> Self {
        Self { state, service, reason: obstacle.map(|obstacle| obstacle.to_string()), steered_to }
    }
}

impl fmt::Display for Pods {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.reason, self.service) {
            (Some(reason), _) => write!(f, "not protected: {reason}")?,
            (None, Some(service)) => write!(f, "{} (Service {service})", self.state)?,
            (None, None) => self.state.fmt(f)?,
        }
        if !self.steered_to.is_empty() {
            write!(f, "; steered to {}", Vec::from_iter(self.steered_to.iter().map(ToString::to_string)).join(", "))?;
        }
        Ok(())
    }
}
