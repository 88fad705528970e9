//! What the lifecycle is told about the configuration and the node.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use super::layout::{ROOT, UserId};
use crate::model::{AddressOwner, OwnApiserver, address::covers};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataplaneChoice {
    /// Use eBPF wherever it works, and the proxy elsewhere.
    Auto,
    Ebpf,
    Proxy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VipKind {
    NodeLocal,
    /// A DaemonSet's default VIP. It replaces no balancer, so the proxy never takes a port that another program has had.
    Unnamed,
    /// A default VIP beside `--intercept`. No client is meant to use it, so it is served only where that takes no port.
    Optional,
    /// A floating VIP whose clients pass the holder's firewall, to its own apiserver or else to the proxy.
    FloatingAuto,
    /// A floating VIP whose holder spreads clients over all apiservers.
    FloatingMasquerade,
    /// A floating VIP whose holder leaves clients to its own apiserver.
    FloatingLocal,
}

/// What an earlier agent left of a dataplane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Inheritance {
    #[default]
    Nothing,
    /// Nothing forwards, but there may be routes, filters or addresses to remove.
    Remnants,
    /// It is pinned, and may be carrying connections.
    Pinned,
    /// Its programs forward, but their pins cannot be reached.
    Hidden,
}

/// Which cgroup hooks Cilium needs to find empty. Some of its versions do not start beside a program on such a hook.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CiliumNeeds {
    #[default]
    Nothing,
    /// It runs without its socket balancer.
    EveryHook,
    /// Its socket balancer leaves some unused.
    SomeHooks { ipv6_connect: bool, peer_names: [bool; 2] },
}

/// The rest of the node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostView {
    /// Where other processes listen, or None if that cannot be found out.
    pub listeners: Option<Vec<SocketAddr>>,
    /// The owners of those listeners that belong neither to root nor to the agent's own user.
    pub listener_users: BTreeMap<SocketAddr, UserId>,
    pub own_apiserver: Option<OwnApiserver>,
    pub cilium: CiliumNeeds,
    /// Another program has put these addresses of the floating VIP on this node.
    pub address_owners: BTreeMap<IpAddr, AddressOwner>,
}

impl HostView {
    pub(super) fn has_listener_on(&self, address: SocketAddr) -> Option<bool> {
        Some(self.listeners.as_ref()?.iter().any(|&bound| covers(bound, address)))
    }

    /// The owner of the listener that the kernel would give a connection to `address`.
    pub(super) fn user_listening_on(&self, address: SocketAddr) -> Option<UserId> {
        let covering = self.listeners.iter().flatten().filter(|&&bound| covers(bound, address));
        let closest = covering.min_by_key(|bound| (bound.ip().is_unspecified(), bound.is_ipv6()))?;
        Some(self.listener_users.get(closest).copied().unwrap_or(ROOT))
    }
}
