//! The control socket, on which `lbctl` asks the agent for what the maps do not hold.

pub mod client;
mod clients;
mod floating;
pub mod schema;

use std::{
    fs::File,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    time::Duration,
};

pub const SOCKET: &str = "control.sock";
/// How long either side waits for the other.
pub const IO_TIMEOUT: Duration = Duration::from_secs(5);

/// A socket's path holds about 100 bytes. Going through the directory's descriptor lifts that limit.
pub fn with_socket_path<T>(dir: &Path, act: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let path = dir.join(SOCKET);
    if path.as_os_str().len() < 100 {
        return act(path);
    }
    let dir = File::open(dir)?;
    act(format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()).into())
}
