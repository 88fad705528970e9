//! The types that the state machines exchange with each other and with the agent.

pub mod address;
mod backend;
mod dataplane;
mod discovery;
mod drain;
mod endpoint;
mod reason;

use std::time::Duration;

pub use backend::{BackendState, Binding, Member, MemberStatus, OwnApiserver, PlanEntry};
pub use dataplane::{AddressOwner, Dataplane, VipState};
pub use discovery::{DiscoveryMethod, Seed};
pub use drain::{Disconnect, Drain, DrainScope, UnixTime, spread_seconds, timestamp};
pub use endpoint::{EndpointState, HookState, Interception};
pub use reason::BackendReason;

/// The time since the agent started.
pub type Time = Duration;

/// A live migration or a snapshot silences a machine for seconds, and an idle `exec` or `logs -f` would not come back
/// from a reset. So idle clients are moved only after a silence of this many times `--dead-after`.
pub const STALL_FACTOR: u32 = 5;

/// The pause after the given number of failures in a row. It starts at `first` and doubles up to `longest`.
pub fn back_off(failures: u32, first: Duration, longest: Duration) -> Duration {
    (first * (1 << failures.saturating_sub(1).min(16))).min(longest)
}
