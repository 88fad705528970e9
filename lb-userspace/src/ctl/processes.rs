//! The node's processes, as far as `/proc` shows them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, fs,
    path::PathBuf,
};

#[derive(Clone, Copy)]
pub struct Process {
    pub pid: u32,
}

impl Process {
    fn path(self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid).into()
    }

    fn read(self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).trim_end_matches('\n').to_owned()
    }

    pub fn name(self) -> String {
        self.read("comm")
    }

    /// Its cgroup in each hierarchy, one to a line.
    pub fn cgroups(self) -> String {
        self.read("cgroup")
    }

    fn network_namespace(self) -> Option<PathBuf> {
        fs::read_link(self.path("ns/net")).ok()
    }

    /// The inodes of the sockets that it has open.
    fn sockets(self) -> impl Iterator<Item = u32> {
        let files = fs::read_dir(self.path("fd")).into_iter().flatten().flatten();
        files.filter_map(|file| {
            let target = fs::read_link(file.path()).ok()?;
            target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
        })
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.name(), self.pid)
    }
}

fn all() -> impl Iterator<Item = Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Some(Process { pid: entry.file_name().to_str()?.parse().ok()? }))
}

fn own_network_namespace() -> Option<PathBuf> {
    fs::read_link("/proc/self/ns/net").ok()
}

/// The processes of a name in this network namespace.
pub fn named(name: &str) -> Vec<u32> {
    let ours = own_network_namespace();
    // Where a process's namespace may not be read, it is taken to be ours.
    let is_here = |process: &Process| process.network_namespace().is_none_or(|theirs| Some(theirs) == ours);
    all().filter(|process| process.name() == name && is_here(process)).map(|process| process.pid).collect()
}

/// A path to each network namespace but this one, which on a node means the pods'.
pub fn other_network_namespaces() -> Vec<PathBuf> {
    let mut seen = BTreeSet::from([None, own_network_namespace()]);
    all().filter(|process| seen.insert(process.network_namespace())).map(|process| process.path("ns/net")).collect()
}

/// For each of these inodes, the first process that has the socket open.
pub fn holders(inodes: &BTreeSet<u32>) -> BTreeMap<u32, Process> {
    let mut found = BTreeMap::new();
    for process in all() {
        if found.len() == inodes.len() {
            break;
        }
        for inode in process.sockets().filter(|inode| inodes.contains(inode)) {
            found.entry(inode).or_insert(process);
        }
    }
    found
}

/// Describes the process that has a socket open.
pub fn owner_of_socket(inode: u32) -> String {
    holders(&[inode].into()).get(&inode).map_or("a process that cannot be seen from here".into(), Process::to_string)
}
