//! The types that the state machines exchange with each other and with the agent.

pub mod address;
mod announcement;
mod backend;
mod dataplane;
mod drain;
mod endpoint;
mod reason;

use std::time::Duration;

pub use announcement::Announcement;
pub use backend::{BackendState, Binding, Member, MemberStatus, OwnApiserver, PlanEntry};
pub use dataplane::{AddressOwner, Dataplane, VipState};
pub use drain::{Disconnect, Drain, DrainScope, UnixTime};
pub use endpoint::{EndpointState, HookState, Interception};
pub use reason::BackendReason;

/// The time since the agent started.
pub type Time = Duration;

/// The pause after the given number of failures in a row. It starts at `first` and doubles up to `longest`.
pub fn back_off(failures: u32, first: Duration, longest: Duration) -> Duration {
    (first * (1 << failures.saturating_sub(1).min(16))).min(longest)
}
