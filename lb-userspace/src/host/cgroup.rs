//! The cgroup whose sockets a loopback VIP covers.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    os::{
        fd::AsRawFd,
        unix::fs::{DirEntryExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, fstatfs};

pub struct Cgroup {
    pub path: PathBuf,
    pub id: u64,
    dir: File,
}

impl Cgroup {
    /// Opens the given cgroup, or else the root of the host's hierarchy.
    pub fn open(given: Option<&Path>) -> Result<Self> {
        let path = given.map_or_else(host_root, |path| Ok(path.into()))?;
        let dir = File::open(&path).with_context(|| format!("cannot open the cgroup {}", path.display()))?;
        let is_cgroup2 = fstatfs(&dir)?.filesystem_type() == CGROUP2_SUPER_MAGIC;
        ensure!(is_cgroup2, "{} is not a cgroup2 directory", path.display());
        Ok(Self { id: dir.metadata()?.ino(), dir, path })
    }

    /// Finds the cgroup with an id among those that this process can see.
    pub fn find(id: u64) -> Option<Self> {
        let mut all = mounts().ok()?.into_iter().flat_map(subtree);
        Self::open(Some(&all.find(|dir| fs::metadata(dir).is_ok_and(|dir| dir.ino() == id))?)).ok()
    }

    pub fn fd(&self) -> u32 {
        self.dir.as_raw_fd() as u32
    }

    pub fn is_host_root(&self) -> bool {
        is_kernels_root(&self.path)
            || host_root().and_then(|root| Ok(fs::metadata(root)?.ino())).is_ok_and(|id| id == self.id)
    }

    /// The ids of this cgroup and of those below it, or None if that is all of them.
    pub fn ids_below(&self) -> Option<BTreeSet<u64>> {
        let ids = || subtree(self.path.clone()).iter().filter_map(|dir| Some(fs::metadata(dir).ok()?.ino())).collect();
        (!is_kernels_root(&self.path)).then(ids)
    }

    /// Whether a process is in this cgroup, or in one below it.
    pub fn contains(&self, pid: u32) -> bool {
        let lists_it = |dir: &PathBuf| {
            let processes = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
            processes.lines().any(|line| line.parse() == Ok(pid))
        };
        is_kernels_root(&self.path) || subtree(self.path.clone()).iter().any(lists_it)
    }
}

/// A container's own "root" would take the programs and cover that container alone. Only the real one has no type.
fn is_kernels_root(dir: &Path) -> bool {
    !dir.join("cgroup.type").exists()
}

fn subtree(root: PathBuf) -> Vec<PathBuf> {
    let (mut all, mut visited) = (vec![root], 0);
    while let Some(dir) = all.get(visited) {
        let children = fs::read_dir(dir).into_iter().flatten().flatten();
        all.extend(
            children.filter(|child| child.file_type().is_ok_and(|kind| kind.is_dir())).map(|child| child.path()),
        );
        visited += 1;
    }
    all
}

/// Where a type of filesystem is mounted, including the places that a later mount has covered.
pub fn mount_points(filesystem: &str) -> Result<Vec<PathBuf>> {
    let mounts = fs::read_to_string("/proc/self/mounts").context("cannot read /proc/self/mounts")?;
    let lines = mounts.lines().map(|line| line.split(' ').collect::<Vec<_>>());
    Ok(lines.filter(|fields| fields.get(2) == Some(&filesystem)).map(|fields| fields[1].into()).collect())
}

fn mounts() -> Result<Vec<PathBuf>> {
    Ok(mount_points("cgroup2")?.into_iter().filter(|path| path.join("cgroup.procs").exists()).collect())
}

fn host_root() -> Result<PathBuf> {
    let mounted = mounts()?;
    let first = mounted.first().context("no cgroup2 hierarchy is mounted")?;
    // A node that is itself a container, as under kind or LXC, is told from a pod by the systemd that it runs.
    let is_machines_root = |path: &&PathBuf| path.join("init.scope").is_dir();
    let root = mounted.iter().find(|path| is_kernels_root(path)).or(mounted.iter().find(is_machines_root));
    root.cloned().with_context(|| format!("{} is a container's own cgroup, not the host's root", first.display()))
}

/// Where the host's cgroups are in the agent's container, and on the host itself.
const CGROUP_ROOTS: [&str; 4] = ["/host/cgroup/unified", "/host/cgroup", "/sys/fs/cgroup/unified", "/sys/fs/cgroup"];

/// A cgroup's id is the inode of its directory.
fn add_names(dir: &Path, names: &mut BTreeMap<u64, String>) {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
        names.insert(entry.ino(), entry.file_name().to_string_lossy().into_owned());
        add_names(&entry.path(), names);
    }
}

/// The last part of each cgroup's path, by its id.
pub fn names() -> BTreeMap<u64, String> {
    let mut names = BTreeMap::new();
    if let Some(root) = CGROUP_ROOTS.iter().map(Path::new).find(|root| root.join("cgroup.controllers").exists()) {
        add_names(root, &mut names);
    }
    names
}
