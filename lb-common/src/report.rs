//! What the kernel writes and the agent reads. Times are `CLOCK_MONOTONIC` in nanoseconds.

use crate::{BackendInfo, IpPort, PASS_OVER_NS};

/// The kernel's half of a backend's record.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    pub opened: u64,
    pub closed: u64,
    /// The last failed connection or retransmission.
    pub marked_at: u64,
    /// The last event sent to the agent.
    pub reported_at: u64,
    /// The last segment from the backend that was no retransmission (packet dataplane only).
    pub heard_at: u64,
}

impl Stats {
    #[inline(always)]
    pub fn connections(&self, info: &BackendInfo) -> u64 {
        self.opened.saturating_sub(self.closed.wrapping_add(info.reaped))
    }

    #[inline(always)]
    pub fn passed_over(&self, info: &BackendInfo, now: u64) -> bool {
        self.marked_at > info.cleared_at && now < self.marked_at.wrapping_add(PASS_OVER_NS)
    }
}

/// A sign of trouble that the kernel saw on a client's connection. The value is sent to the agent, so only append.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TroubleKind {
    Refusal = 1,
    Retransmission = 2,
    /// A connect failed in another way, or the connection ended before the backend had sent anything.
    Failure = 3,
    /// A connection ended as early as one does whose client rejects the certificate. Many healthy ones do too.
    ShortConnection = 4,
    /// A connect has begun, and the agent should see whether it ends.
    Connect = 5,
    /// A SYN had to be sent again.
    UnansweredSyn = 6,
    /// A process has begun to listen on a VIP's port. This event names no backend.
    Listen = 7,
}

impl TroubleKind {
    pub const ALL: [Self; 7] = [
        Self::Refusal,
        Self::Retransmission,
        Self::Failure,
        Self::ShortConnection,
        Self::Connect,
        Self::UnansweredSyn,
        Self::Listen,
    ];
    /// These bits of [`Stats::reported_at`] hold the severity of that report.
    pub const SEVERITY_BITS: u64 = 3;

    /// Reports are rate-limited, but one never holds back a more severe one.
    #[inline(always)]
    pub fn severity(self) -> u64 {
        match self {
            Self::Connect | Self::Listen => 0,
            Self::ShortConnection => 1,
            Self::Retransmission | Self::UnansweredSyn => 2,
            Self::Refusal | Self::Failure => 3,
        }
    }

    /// Whether the backend did not take a new connection.
    #[inline(always)]
    pub fn is_failed_connect(self) -> bool {
        matches!(self, Self::Refusal | Self::Failure | Self::UnansweredSyn)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Event {
    pub backend: IpPort,
    /// A [`TroubleKind`].
    pub sign: u32,
}

/// Things that the data path counts. The value is the index in the counters map, so only append.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CounterKind {
    TableFull,
    NoBackend,
    Shadowed,
    UnknownFlow,
    PortRewritten,
    Steered,
    OverShare,
}

impl CounterKind {
    pub const SLOTS: u32 = 16;
    pub const ALL: [(Self, &str); 7] = [
        (Self::TableFull, "table_full"),
        (Self::NoBackend, "no_backend"),
        (Self::Shadowed, "shadowed"),
        (Self::UnknownFlow, "unknown_flow"),
        (Self::PortRewritten, "port_rewritten"),
        (Self::Steered, "steered"),
        (Self::OverShare, "over_share"),
    ];
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Counter {
    pub count: u64,
    pub logged_at: u64,
}
