//! The node's processes, as far as `/proc` shows them.

use std::{fs, path::PathBuf};

/// Each process's id and directory.
fn all() -> impl Iterator<Item = (u32, PathBuf)> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
}

fn name_of(dir: &std::path::Path) -> String {
    fs::read_to_string(dir.join("comm")).unwrap_or_default().trim().to_owned()
}

/// The processes of a name in this network namespace.
pub fn named(name: &str) -> Vec<u32> {
    let ours = fs::read_link("/proc/self/ns/net").ok();
    // Where a process's namespace may not be read, it is taken to be ours.
    let is_here = |dir: &PathBuf| fs::read_link(dir.join("ns/net")).map_or(true, |theirs| Some(theirs) == ours);
    all().filter(|(_, dir)| name_of(dir) == name && is_here(dir)).map(|(pid, _)| pid).collect()
}

/// Describes the process that has a socket open.
pub fn owner_of_socket(inode: u32) -> String {
    let wanted = format!("socket:[{inode}]");
    let holds = |(_, dir): &(u32, PathBuf)| {
        let mut files = fs::read_dir(dir.join("fd")).into_iter().flatten().flatten();
        files.any(|file| fs::read_link(file.path()).is_ok_and(|target| target.as_os_str() == wanted.as_str()))
    };
    match all().find(holds) {
        Some((pid, dir)) => format!("{} (pid {pid})", name_of(&dir).escape_debug()),
        None => "a process that cannot be seen from here".into(),
    }
}
