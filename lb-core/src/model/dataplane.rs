//! The dataplanes, and the states in which status shows a VIP. Their names are released.

use std::{fmt, net::SocketAddr};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dataplane {
    Socket,
    Packet,
    Proxy,
    /// Nothing forwards: the floating VIP's connections go straight to the holder's own apiserver.
    Local,
    /// It carries the `kubernetes` Service and some intercepted endpoints, but no VIP.
    Netfilter,
}

impl Dataplane {
    pub const EBPF: [Self; 2] = [Self::Socket, Self::Packet];

    /// The eBPF dataplane that serves a VIP wherever the kernel allows it.
    pub fn ebpf_for(vip: SocketAddr) -> Self {
        if vip.ip().is_loopback() { Self::Socket } else { Self::Packet }
    }

    /// Whether this dataplane can send connections for `vip` to `backend`.
    pub fn can_forward(self, vip: SocketAddr, backend: SocketAddr) -> bool {
        match self {
            Self::Proxy | Self::Local => true,
            // An IPv6 socket can connect to a v4-mapped address.
            Self::Socket if vip.is_ipv6() => true,
            // The kernel would drop a translated packet for loopback as a martian.
            Self::Packet if backend.ip().is_loopback() => false,
            Self::Socket | Self::Packet | Self::Netfilter => backend.is_ipv4() == vip.is_ipv4(),
        }
    }
}

impl fmt::Display for Dataplane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum VipState {
    /// A real connect has gone through it lately.
    Serving,
    /// No connect has gone through it lately.
    Unproven,
    /// Another process listens on it, and gets its connections.
    Shadowed,
    /// It is left to this node's own apiserver or, if nobody has named it, to any other program.
    Yielded,
    Unserved,
    /// No agent answers. The kernel forwards by the last plan.
    Unattended,
}

impl VipState {
    /// The states that a running agent can report.
    pub const OF_AN_AGENT: [Self; 5] = [Self::Serving, Self::Unproven, Self::Shadowed, Self::Yielded, Self::Unserved];
}

impl fmt::Display for VipState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Who else has put a floating VIP's address on this node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressOwner {
    /// A Service shares the address, and kube-proxy's IPVS mode has put it on every node. No node holds it by that.
    Service,
    Unknown,
}
