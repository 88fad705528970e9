//! Runs real [`lb_core::node::Node`]s against a model of their kernels, the network and the apiservers, on a virtual clock.
//!
//! A seed decides everything that is random, so a failure can be replayed. While it runs, each machine checks the design's
//! invariants against what really happened, and keeps any [`Violation`].
//!
//! The model takes from the real thing its delays, its function for choosing a backend, and the lifetime of a heartbeat.
//! The scenarios in the lab show that the kernel and client-go behave as it assumes.

mod client;
mod cluster;
mod effects;
pub mod fleet;
mod invariants;
mod kernel;
mod link;
mod machine;
mod netfilter;

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

pub use client::{Client, Reset, ResetCause, Workload};
pub use cluster::Cluster;
pub use invariants::{Invariant, Violation};
pub use kernel::Kernel;
pub use link::{Condition, Link};
pub use machine::{Machine, Sabotage};

/// The cluster's own balancer, which checks the apiservers' health and moves no connection.
pub const ENDPOINT: SocketAddr = address(100);
pub const LOOPBACK_VIP: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 6443);
pub const ROUTED_VIP: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(198, 51, 100, 1)), 6443);

/// The `kubernetes` Service.
pub const SERVICE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 96, 0, 1)), 443);

const fn address(host: u8) -> SocketAddr {
    SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, host)), 6443)
}

pub const fn apiserver(index: usize) -> SocketAddr {
    address(11 + index as u8)
}

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}
