//! Where an eBPF dataplane is pinned, and the version of each map's layout.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use lb_core::model::Dataplane;
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use super::links::Links;
use crate::{state::lock::create_private_dir, sys::tolerate};

/// Each pinned map, and the version of its layout. A pin's name ends in that version, so a release never reads
/// bytes that it does not understand.
pub fn versions(dataplane: Dataplane) -> &'static [(&'static str, u32)] {
    const SOCKET: &[(&str, u32)] = &[
        ("lb_control", 1),
        ("lb_plans", 1),
        ("lb_notes", 1),
        ("lb_stats", 1),
        ("lb_counters", 1),
        ("lb_events", 1),
        ("lb_flows", 2),
    ];
    const PACKET: &[(&str, u32)] = &[
        ("lb_control", 1),
        ("lb_plans", 1),
        ("lb_notes", 1),
        ("lb_stats", 1),
        ("lb_counters", 1),
        ("lb_events", 1),
        ("lb_flows", 2),
        ("lb_replies", 1),
        ("lb_fragments", 1),
    ];
    if dataplane == Dataplane::Packet { PACKET } else { SOCKET }
}

pub fn dir(root: &Path, dataplane: Dataplane) -> PathBuf {
    root.join(dataplane.to_string())
}

pub fn file_name(map: &str, version: u32) -> String {
    format!("{map}_v{version}")
}

/// Whether anything of the dataplane is pinned.
pub fn exist(root: &Path, dataplane: Dataplane) -> bool {
    fs::read_dir(dir(root, dataplane)).is_ok_and(|mut files| files.next().is_some())
}

pub fn check_bpffs(root: &Path) -> Result<()> {
    let existing = root.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    ensure!(statfs(existing)?.filesystem_type() == BPF_FS_MAGIC, "{} is not on a bpffs", root.display());
    Ok(())
}

/// Makes a directory for pins, or says why nothing can be pinned there.
pub fn prepare(dir: &Path) -> Result<()> {
    check_bpffs(dir)?;
    create_private_dir(dir).with_context(|| format!("cannot create {}", dir.display()))
}

/// Detaches and unpins a dataplane, whichever agent put it there, and returns how many pins went. It needs no
/// `bpf(2)`, so it also works where that has since been denied.
pub fn remove(root: &Path, dataplane: Dataplane) -> Result<usize> {
    let dir = dir(root, dataplane);
    let unpin = || -> io::Result<usize> {
        let mut links = Links::new(Some(dir.clone()));
        let mut removed = links.names().len();
        links.retain(&[])?;
        for pin in fs::read_dir(&dir)?.flatten().filter(|file| file.file_name().to_string_lossy().starts_with("lb_")) {
            fs::remove_file(pin.path())?;
            removed += 1;
        }
        tolerate(fs::remove_dir(&dir), &[libc::ENOTEMPTY]).map(|()| removed)
    };
    if dir.exists() { unpin().with_context(|| format!("cannot remove the pins in {}", dir.display())) } else { Ok(0) }
}
