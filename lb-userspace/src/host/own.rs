//! The kernel objects that are this agent's, so that it does not mistake them for another program's.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use anyhow::{Context, Result};

use crate::sys::diag;

#[derive(Clone, Default)]
pub struct OwnObjects(Arc<Mutex<Ids>>);

#[derive(Default)]
pub struct Ids {
    /// The cookies of the proxy's listeners. Each is added before it listens, and removed after it is closed.
    pub listeners: BTreeSet<u64>,
    /// The programs that this agent, or the one before it, has on the cgroup's hooks.
    pub cgroup_programs: BTreeSet<u32>,
}

impl OwnObjects {
    pub fn lock(&self) -> MutexGuard<'_, Ids> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Where other processes listen, and the user of each.
    pub fn foreign_listeners(&self) -> io::Result<BTreeMap<SocketAddr, u32>> {
        // One of ours may be opened or closed during the dump.
        let mut ours = self.lock().listeners.clone();
        let all = diag::listeners()?;
        ours.extend(&self.lock().listeners);
        Ok(all
            .iter()
            .filter(|socket| !ours.contains(&socket.cookie))
            .map(|socket| (socket.local, socket.uid))
            .collect())
    }
}

pub fn socket_inodes() -> Result<BTreeSet<u32>> {
    let inode = |file: fs::DirEntry| {
        fs::read_link(file.path()).ok()?.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    };
    Ok(fs::read_dir("/proc/self/fd")
        .context("cannot list the agent's own sockets")?
        .flatten()
        .filter_map(inode)
        .collect())
}
