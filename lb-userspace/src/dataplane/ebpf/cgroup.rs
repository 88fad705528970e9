//! Attaching the socket dataplane to a cgroup.

use std::{
    fs::{self, File},
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, fstatfs};

use super::{
    links::{Links, Target},
    load::Programs,
};
use crate::{
    dataplane::failure::{During, Failure, Step},
    sys::bpf::Hook,
};

/// The hooks that redirect come last, so that every redirected connection is watched.
pub const HOOKS: [(&str, Hook); 5] = [
    ("lb_sockops", Hook::SockOps),
    ("lb_peername4", Hook::PeerName4),
    ("lb_peername6", Hook::PeerName6),
    ("lb_connect4", Hook::Connect4),
    ("lb_connect6", Hook::Connect6),
];

pub struct Cgroup {
    pub path: PathBuf,
    dir: File,
    id: u64,
}

impl Cgroup {
    pub fn open(given: Option<&Path>) -> Result<Self, Failure> {
        Self::try_open(given).during(Step::Attach).map_err(|failure| {
            failure.with_remedy("mount the host's cgroup2 hierarchy, and name its root with --cgroup")
        })
    }

    fn try_open(given: Option<&Path>) -> Result<Self> {
        let path = given.map_or_else(host_root, |path| Ok(path.into()))?;
        let dir = File::open(&path).with_context(|| format!("cannot open the cgroup {}", path.display()))?;
        ensure!(
            fstatfs(&dir)?.filesystem_type() == CGROUP2_SUPER_MAGIC,
            "{} is not a cgroup2 directory",
            path.display()
        );
        Ok(Self { id: dir.metadata()?.ino(), dir, path })
    }

    pub fn handle(&self) -> u32 {
        self.dir.as_raw_fd() as u32
    }

    /// Says whether anything had to be attached afresh.
    pub fn attach(&self, programs: &Programs, links: &mut Links) -> Result<bool> {
        let mut attached = false;
        for (name, hook) in HOOKS {
            let target = Target { handle: self.handle(), id: self.id, hook, flags: 0 };
            let result = links.ensure(name, programs.fd(name)?, target);
            attached |= result.with_context(|| format!("cannot attach {name} to {}", self.path.display()))?;
        }
        Ok(attached)
    }
}

fn host_root() -> Result<PathBuf> {
    let mounts = fs::read_to_string("/proc/self/mounts").context("cannot read /proc/self/mounts")?;
    let mounted: Vec<PathBuf> = (mounts.lines().map(|line| line.split(' ').collect::<Vec<_>>()))
        .filter_map(|fields| (fields.get(2) == Some(&"cgroup2")).then(|| fields[1].into()))
        .filter(|path: &PathBuf| path.join("cgroup.procs").exists())
        .collect();
    ensure!(!mounted.is_empty(), "no cgroup2 hierarchy is mounted");
    // A container's own "root" would take the programs and cover that container alone. Only the real one has no type.
    let root = mounted.iter().find(|path| !path.join("cgroup.type").exists());
    root.cloned().with_context(|| format!("{} is a container's own cgroup, not the host's root", mounted[0].display()))
}
