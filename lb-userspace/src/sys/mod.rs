//! Thin wrappers of the kernel's interfaces. All of the agent's `unsafe` is in `bpf` and `raw`.

pub mod address;
pub mod bpf;
pub mod conntrack;
pub mod diag;
pub mod direct;
pub mod filter;
pub mod link;
pub mod netlink;
pub mod network;
pub mod nflog;
pub mod nftables;
pub mod other_ports;
pub mod raw;
pub mod rules;
pub mod tables;
pub mod thread;
pub mod tun;

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use nix::time::{ClockId, clock_gettime};

/// Reads the clock that the kernel programs use, in nanoseconds.
pub fn monotonic_ns() -> u64 {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(0, |now| std::time::Duration::from(now).as_nanos() as u64)
}

/// Reads a file that should be small. One that is not is an error, and is not read to its end.
pub fn read_small(path: &Path) -> io::Result<Vec<u8>> {
    const LIMIT: u64 = 1_000_000;
    let mut bytes = Vec::new();
    File::open(path)?.take(LIMIT + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > LIMIT {
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, "the file is larger than the limit of 1 MB"));
    }
    Ok(bytes)
}

/// Treats the listed errnos as success: the thing already exists, or is already gone.
pub fn tolerate(result: io::Result<()>, errnos: &[i32]) -> io::Result<()> {
    match result {
        Err(error) if error.raw_os_error().is_some_and(|errno| errnos.contains(&errno)) => Ok(()),
        other => other,
    }
}

/// Whether the node was short of memory, descriptors or threads, so that another try may work.
pub fn is_shortage(error: &io::Error) -> bool {
    use libc::{EAGAIN, EINTR, EMFILE, ENFILE, ENOBUFS, ENOMEM};
    matches!(error.raw_os_error(), Some(ENOMEM | ENOBUFS | EMFILE | ENFILE | EAGAIN | EINTR))
}
