//! One record per connection. Sequence numbers are in host byte order.

use crate::{Ip, IpPort, Tuple};

/// Capacity of the socket dataplane's table. Entries are allocated as they are used.
pub const SOCKET_FLOWS: u32 = 32_768;
/// Capacity of the packet dataplane's table, which is allocated whole and fits in 8 MiB.
pub const PACKET_FLOWS: u32 = 20_480;

#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketStage {
    /// The hook chose a backend, but TCP has not started. It never does when there is no route.
    Chosen,
    Connecting,
    Established,
}

/// How far a connection has come, and which side last sent data.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exchange {
    Connecting,
    /// It is established, and was not watched from its start.
    Unknown,
    /// It is established, and has carried no data.
    Unused,
    /// The client has sent data, and has never received any.
    Greeting,
    ClientSentLast,
    BackendSentLast,
}

impl Exchange {
    const ALL: [Self; 6] =
        [Self::Connecting, Self::Unknown, Self::Unused, Self::Greeting, Self::ClientSentLast, Self::BackendSentLast];

    pub fn from_stored(value: u8) -> Self {
        Self::ALL.get(usize::from(value)).copied().unwrap_or(Self::Unknown)
    }
}

/// The length of a TLS alert. A backend that sends only this has turned the connection down.
pub const TLS_ALERT: u32 = 7;
/// A client that rejects a certificate has sent less than this when it closes.
pub const SHORT_CONNECTION: u32 = 2048;

/// A socket whose `connect` was redirected, keyed by its cookie.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SocketFlow {
    pub vip: IpPort,
    pub backend: IpPort,
    pub client: IpPort,
    /// A [`SocketStage`].
    pub stage: u32,
    /// The client's initial sequence number: a RST must acknowledge it to end a pending connect.
    pub isn: u32,
    /// Adding the socket's `bytes_received` gives the sequence number that a RST must carry.
    pub receive_base: u32,
}

/// An entry of the socket dataplane's table. Version 1 of the map held only `flow`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SocketEntry {
    pub flow: SocketFlow,
    /// When the client connected (`CLOCK_MONOTONIC`, ns), or zero if that is not known.
    pub opened_at: u64,
}

#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlowKind {
    /// A connection straight to a backend, tracked only so that no translated flow takes its ports.
    Direct,
    Translated,
    /// From a client on the LAN to the floating VIP. Its source is translated too.
    Floating,
}

/// A connection through the packet dataplane, keyed by the tuple that the client sent.
///
/// The two directions run on different CPUs, so each writes its own fields. Both write `answered`, for which either
/// value will do when they cross.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PacketFlow {
    /// The tuple as it goes to the backend.
    pub wire: Tuple,
    pub isn: u32,
    /// One past the highest sequence number that the client sent.
    pub client_end: u32,
    /// The client's highest acknowledgement.
    pub client_ack: u32,
    pub backend_end: u32,
    pub backend_ack: u32,
    /// A [`FlowKind`].
    pub kind: u8,
    /// An [`Exchange`]. Version 1 of the map promises only that it is not zero once the backend has accepted.
    pub answered: u8,
    /// Every TCP flag that the client has sent.
    pub client_flags: u8,
    /// TCP's FIN flag, once the backend has sent it.
    pub backend_fin: u8,
    /// When the client last sent (`CLOCK_MONOTONIC`, ns).
    pub seen_at: u64,
}

impl PacketFlow {
    #[inline(always)]
    pub fn is_translated(&self) -> bool {
        self.kind != FlowKind::Direct as u8
    }

    #[inline(always)]
    pub fn is_floating(&self) -> bool {
        self.kind == FlowKind::Floating as u8
    }

    #[inline(always)]
    pub fn is_connecting(&self) -> bool {
        self.answered == Exchange::Connecting as u8
    }

    /// The client has finished the handshake, which one with a forged address cannot.
    pub fn is_established(&self) -> bool {
        const ACK: u8 = 0x10;
        !self.is_connecting() && self.client_flags & ACK != 0
    }

    pub fn is_closing(&self) -> bool {
        const FIN: u8 = 0x01;
        (self.client_flags | self.backend_fin) & FIN != 0
    }
}

/// An entry of the packet dataplane's table. Version 1 of the map held only `flow`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct FlowEntry {
    pub flow: PacketFlow,
    pub route: FlowRoute,
    /// When the backend's [`crate::Stats::heard_at`] was last written for this flow, in the kernel's timer ticks.
    pub heard_tick: u16,
    /// The part of the table that the flow counts against: see [`crate::may_open`].
    pub share: u16,
    /// As [`SocketEntry::opened_at`].
    pub opened_at: u64,
}

/// How a flow's segments leave the node and how its replies enter. The client's segments keep it current.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct FlowRoute {
    /// What the last look at the routes decided for the client's segments, or zero to look again.
    pub exit: u32,
    /// The destination and the source of a frame to the next hop, if `has_macs` is not zero.
    pub macs: [u32; 3],
    /// The interface by which the client's routing rules lead to the VIP, or zero if it uses the VIP's own route.
    pub home: u32,
    pub home_mac: [u8; 6],
    pub has_macs: u16,
}

/// A client as the programs see it, which for a masqueraded pod is by the node's address and the pod's interface.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct VipClient {
    pub vip: IpPort,
    pub ip: Ip,
    /// Where its packets enter the node; zero for the host's own.
    pub ifindex: u32,
}
