//! What the agent writes and the kernel reads.

use crate::{Be16, Ip, IpPort};

pub const MAX_BACKENDS: usize = 32;
/// Room for eight VIPs and the spare port on which each proves its path.
pub const MAX_VIPS: usize = 16;
/// Each intercepted address takes one of the VIPs' places, and one bit of [`PlannedBackend::endpoints`].
pub const MAX_ENDPOINTS: usize = 8;
/// A socket with this `SO_PRIORITY` is never intercepted. Queueing disciplines treat it as they treat zero.
pub const DIRECT_PRIORITY: u32 = 0x6440;
/// The sequence and acknowledgement numbers of the stray segment by which a standby asks whether the holder is alive.
pub const TCP_PING: u32 = u32::from_be_bytes(*b"lbkn");
/// The programs take the agent for gone when its last heartbeat is this old. It beats once a second.
pub const HEARTBEAT_LIFETIME_NS: u64 = 4_000_000_000;
/// Plans are written round a ring and then selected in [`Control`], so no connect sees half of one.
pub const PLAN_SLOTS: u32 = 8;
/// Entries in the per-backend maps. A backend that left the plan keeps its entry while it has connections.
pub const BACKEND_SLOTS: u32 = 256;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub vip_count: u32,
    pub backend_count: u32,
    pub vips: [PlannedVip; MAX_VIPS],
    pub backends: [PlannedBackend; MAX_BACKENDS],
}

impl Plan {
    pub fn vips(&self) -> &[PlannedVip] {
        &self.vips[..MAX_VIPS.min(self.vip_count as usize)]
    }

    pub fn backends(&self) -> &[PlannedBackend] {
        &self.backends[..MAX_BACKENDS.min(self.backend_count as usize)]
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PlannedVip {
    pub address: IpPort,
    /// Zero for a VIP, and one for a spare port that exists only for the agent's self-test. For an intercepted
    /// address, the second byte is its bit in [`PlannedBackend::endpoints`], and the third has flags.
    pub spare: u32,
}

impl PlannedVip {
    /// The connections from before the hook have been moved.
    pub const HAS_MOVED: u32 = 1 << 16;
    /// The intercepted address is a VIP that tc cannot serve. It has no other path, so it needs no heartbeat.
    pub const OUTLIVES_AGENT: u32 = 1 << 17;

    pub fn intercepted(address: IpPort, bit: u8, flags: u32) -> Self {
        Self { address, spare: u32::from(bit) << 8 | flags }
    }

    /// Zero unless this is an intercepted address.
    #[inline(always)]
    pub fn endpoint_bit(&self) -> u8 {
        (self.spare >> 8) as u8
    }

    #[inline(always)]
    pub fn outlives_agent(&self) -> bool {
        self.spare & Self::OUTLIVES_AGENT != 0
    }

    pub fn has_moved(&self) -> bool {
        self.spare & Self::HAS_MOVED != 0
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PlannedBackend {
    pub address: IpPort,
    /// A [`crate::Tier`].
    pub tier: u8,
    /// Zero excludes the backend.
    pub weight: u8,
    /// The health state, kept only so that `lbctl` can show it with the agent dead.
    pub state: u8,
    /// One bit for each intercepted endpoint whose connections it may get.
    pub endpoints: u8,
}

/// The one entry that every packet and connect reads.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Control {
    /// Which slot of the ring holds the current plan.
    pub slot: u32,
    /// The interface on which clients reach the floating VIP, or [`Control::ANY_INTERFACE`]; zero when there is none.
    pub lan: u32,
    /// Until then (`CLOCK_MONOTONIC`, ns) flows are being carried over from a map of another layout.
    pub migrating_until: u64,
    pub floating: IpPort,
    /// The floating VIP's IPv4 address, or zero. Of a pair, `floating` has the IPv6 address and the port of both.
    floating_v4: u32,
    /// For IPv4, then IPv6.
    pub homes: [Home; 2],
    /// One bit for each port of a VIP or backend, so that other traffic leaves after one load.
    ports: [u8; 8192],
}

impl Control {
    pub const EMPTY: Self = Self {
        slot: 0,
        lan: 0,
        migrating_until: 0,
        floating: IpPort::new(Ip([0; 4]), Be16(0)),
        floating_v4: 0,
        homes: [Home::NONE; 2],
        ports: [0; 8192],
    };

    /// Routers bring the floating VIP's clients.
    pub const ANY_INTERFACE: u32 = u32::MAX;

    /// It takes one of each family.
    pub fn add_floating(&mut self, vip: IpPort) {
        if vip.ip.is_v4() {
            self.floating_v4 = vip.ip.0[3];
        }
        if !vip.ip.is_v4() || self.floating.port == Be16(0) {
            self.floating = vip;
        }
    }

    #[inline(always)]
    pub fn is_floating(&self, ip: &Ip) -> bool {
        self.lan != 0 && (*ip == self.floating.ip || (self.floating_v4 != 0 && *ip == Ip::v4(self.floating_v4)))
    }

    /// The interface through which a client of the floating VIP is reached, when nothing better is known.
    #[inline(always)]
    pub fn toward_clients(&self, v4: bool) -> u32 {
        if self.lan == Self::ANY_INTERFACE { self.home(v4).ifindex } else { self.lan }
    }

    pub fn add_port(&mut self, port: Be16) {
        self.ports[usize::from(port.0 >> 3)] |= 1 << (port.0 & 7);
    }

    #[inline(always)]
    pub fn has_port(&self, port: Be16) -> bool {
        self.ports[usize::from(port.0 >> 3)] >> (port.0 & 7) & 1 != 0
    }

    #[inline(always)]
    pub fn home(&self, v4: bool) -> &Home {
        if v4 { &self.homes[0] } else { &self.homes[1] }
    }
}

/// The interface that a packet VIP's route leads to. Replies must enter there to pass a strict `rp_filter`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Home {
    pub ifindex: u32,
    /// The source address that the route gives to the node's own connections.
    pub source: Ip,
    pub mac: [u8; 6],
    /// Not zero when the operator has named this interface as the only one to use.
    pub is_only: u16,
}

impl Home {
    pub const NONE: Self = Self { ifindex: 0, source: Ip([0; 4]), mac: [0; 6], is_only: 0 };
}

/// The agent's half of a backend's record. The kernel's half is [`crate::Stats`]: with one writer each, neither
/// overwrites the other.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BackendInfo {
    /// Evidence against the backend from before this time (`CLOCK_MONOTONIC`, ns) is void.
    pub cleared_at: u64,
    /// Flows that the agent removed, which the kernel therefore never counted as closed.
    pub reaped: u64,
    /// The interface toward the backend; zero when there is no route.
    pub ifindex: u32,
    /// Not zero when the backend is this node.
    pub local: u32,
    /// The node's source address toward the backend.
    pub source: Ip,
}
