//! The decisions about the floating VIP, which is one address for clients off the cluster. They have no I/O.
//!
//! **This crate is internal.** The main path knows nothing of it. It reads a node's status, and answers with a few
//! [`lb_core::node::FloatingEvent`]s.
//!
//! | Module | Decides |
//! | --- | --- |
//! | [`Candidacy`] | what this node can offer, given its status |
//! | [`election`] | which node holds the address on a LAN |
//! | [`routing`] | whether this node announces a route to it |
//! | [`bgp`] | what to send to a router, and when to connect to it |
#![forbid(unsafe_code)]

mod announcement;
pub mod bgp;
mod candidacy;
pub mod election;
pub mod routing;

pub use announcement::Announcement;
pub use candidacy::{AddressState, Candidacy};
