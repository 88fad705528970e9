//! The types that the kernel programs and the agent exchange through maps, each defined once.
//!
//! Every type is `repr(C)` with explicit padding. Changing one changes what is pinned on users' nodes, so raise the
//! map's version in the agent's table of maps. Entries are carried over as they are if the key stays the same and the
//! value only gains fields at its end, for which zero is right; any other change needs a conversion of its own.

#![no_std]

mod address;
mod choice;
mod flow;
mod plan;
mod report;
mod share;

pub use address::{Be16, Ip, IpPort, Tuple};
pub use choice::{FULL_WEIGHT, PASS_OVER_NS, Tier, choice_key, key_after_failure, tier_from_lan};
pub use flow::{
    Exchange, FlowEntry, FlowKind, FlowRoute, PACKET_FLOWS, PacketFlow, SHORT_CONNECTION, SOCKET_FLOWS, SocketEntry,
    SocketFlow, SocketStage, TLS_ALERT, VipClient,
};
pub use plan::{
    BACKEND_SLOTS, BackendInfo, Control, DIRECT_PRIORITY, HEARTBEAT_LIFETIME_NS, Home, MAX_BACKENDS, MAX_ENDPOINTS,
    MAX_VIPS, PLAN_SLOTS, Plan, PlannedBackend, PlannedVip, TCP_PING,
};
pub use report::{Counter, CounterKind, Event, Stats, TroubleKind};
pub use share::{HOST_SHARE, LAN_SHARE, SHARES, may_open, share_of_pod};

/// Checks each type's size, and lets aya read and write it.
macro_rules! map_types {
    ($($name:ty = $size:expr),* $(,)?) => {$(
        const _: () = assert!(size_of::<$name>() == $size);
        #[cfg(feature = "user")]
        #[expect(unsafe_code, reason = "aya's marker trait for plain data is unsafe")]
        // SAFETY: the type holds only integers and has no implicit padding, so any bytes are a valid value.
        unsafe impl aya::Pod for $name {}
    )*};
}

map_types! {
    IpPort = 20,
    Tuple = 40,
    Plan = 8 + 24 * MAX_VIPS + 24 * MAX_BACKENDS,
    Control = 40 + 2 * 28 + 8192,
    BackendInfo = 40,
    Stats = 40,
    Counter = 16,
    Event = 24,
    SocketFlow = 72,
    SocketEntry = 80,
    PacketFlow = 72,
    FlowEntry = 112,
    VipClient = 40,
}
