//! The lab: network namespaces on one bridge, with etcd and real kube-apiservers in them. Tests, the demo and the
//! benchmarks all use it.
//!
//! ```text
//!  cp1  cp2  cp3      192.0.2.11 ...      2001:db8::11 ...
//!   └────┼────┘
//!      bridge         192.0.2.1, where etcd listens
//!        │
//!      node ── pod    192.0.2.21 ...      203.0.113.x
//! ```
//!
//! No route leaves the lab, and eBPF attaches only to its own cgroup and interfaces. A process holds one lab at a
//! time, because it moves itself into that cgroup; any number of processes can each hold one.

mod agent;
mod ansible;
mod client;
mod client_go;
mod cluster;
mod etcd;
mod fault;
mod floating;
mod host;
mod incumbent;
mod kube_proxy;
mod kubelet;
mod lab;
mod load;
mod machine;
pub mod manual;
pub mod oci;
pub mod packet;
mod pki;
mod process;
mod router;
pub mod soak;
mod stall;
mod stand_in;
mod tunnel;
mod whole;

use std::{
    fmt::Debug,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    time::{Duration, Instant},
};

pub use agent::{Agent, Dataplane, Restriction, built};
pub use ansible::{Ansible, merged};
use anyhow::{Result, bail, ensure};
pub use client::{Connection, http_get};
pub use client_go::{Informers, KubectlProxy};
pub use cluster::{ApiServer, BY_HAND, Cluster, User};
pub use etcd::Etcd;
pub use fault::{Fault, NewConnectionFault};
pub use floating::Floaters;
pub use host::Host;
pub use incumbent::Incumbent;
pub use kube_proxy::{SERVICE, SERVICE6};
pub use kubelet::Registry;
pub use lab::Lab;
pub use load::{Load, Tally};
pub use machine::Machine;
pub use process::{DescriptorShortage, Process, Usage, output};
pub use router::{Daemon, Neighbour, ROUTED_VIPS, Router, Speaker};
pub use stall::LoadStall;
pub use stand_in::{StandIn, fill};
pub use whole::{Caller, Calls, Console, Guest, SecurityModule, SystemdMachine};

pub const PORT: u16 = 6443;
/// A small object that an apiserver cannot serve without etcd.
pub const FROM_ETCD: &str = "/api/v1/namespaces/default";
pub const LOOPBACK_VIP: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), PORT);
pub const LOOPBACK_VIP6: SocketAddr = SocketAddr::new(std::net::IpAddr::V6(Ipv6Addr::LOCALHOST), PORT);
pub const PACKET_VIP: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::new(198, 51, 100, 1)), PORT);
pub const PACKET_VIP6: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0x100, 0, 0, 0, 0, 1)), PORT);

/// The certificates that name the VIPs have this name too. Nothing resolves it.
pub const ENDPOINT_NAME: &str = "api.lab.invalid";

/// On the bridge's own subnets.
pub const FLOATING_VIP: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::new(192, 0, 2, 250)), PORT);
pub const FLOATING_VIP6: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0x250)), PORT);

/// Like `ensure!`, but an expression: the verdict of a closure given to [`eventually`].
#[macro_export]
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if $condition { Ok(()) } else { Err(anyhow::anyhow!($($message)+)) }
    };
}

/// This is long enough for a loaded machine, so that a wait never fails for being slow.
pub const DEADLINE: Duration = Duration::from_secs(90);

/// Polls until `check` succeeds, and otherwise fails with its last error.
pub fn eventually<T>(what: &str, check: impl FnMut() -> Result<T>) -> Result<T> {
    within(DEADLINE, what, check)
}

pub fn within<T>(deadline: Duration, what: &str, mut check: impl FnMut() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        match check() {
            Ok(value) => return Ok(value),
            Err(error) if started.elapsed() > deadline => bail!("waited {deadline:?} for {what}: {error:#}"),
            Err(_) => {
                std::thread::sleep((started.elapsed() / 20).clamp(Duration::from_millis(5), Duration::from_millis(200)))
            }
        }
    }
}

#[track_caller]
pub fn same<T: PartialEq<U> + Debug, U: Debug>(got: T, expected: U) -> Result<()> {
    ensure!(got == expected, "{}: got {got:?}, expected {expected:?}", std::panic::Location::caller());
    Ok(())
}

#[track_caller]
pub fn has(text: &str, part: &str) -> Result<()> {
    ensure!(text.contains(part), "{}: no {part:?} in: {text}", std::panic::Location::caller());
    Ok(())
}

/// Waits for a thread, and passes its panic on.
pub fn join<T>(thread: std::thread::ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Runs `work` on each item at the same time.
pub fn in_parallel<I: Sync, T: Send>(items: &[I], work: impl Fn(&I) -> Result<T> + Sync) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(join).collect()
    })
}
