//! What the node's sockets show of its clients.

use std::{collections::BTreeSet, net::SocketAddr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Kubelet,
    KubeProxy,
    Other,
}

/// One open connection of a process on the host's network.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Client {
    pub name: String,
    pub role: Role,
    pub address: SocketAddr,
    pub dialled: SocketAddr,
    /// This is the backend, if one of our dataplanes carries it.
    pub carried_to: Option<SocketAddr>,
    /// Its process also serves the API on this node, as an apiserver or a distribution's balancer does.
    pub is_server: bool,
}

/// It has every connection of kubelet and kube-proxy, and those of others to the ports that were asked for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Survey {
    pub clients: Vec<Client>,
    pub has_kubelet: bool,
}

pub type Ports = BTreeSet<u16>;
