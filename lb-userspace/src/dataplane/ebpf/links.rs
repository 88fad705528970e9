//! A dataplane's attachments. A pinned link outlives the agent, and the next agent swaps its own program in under it.

use std::{
    collections::BTreeMap,
    fs, io,
    os::fd::BorrowedFd,
    path::{Path, PathBuf},
};

use crate::sys::{
    bpf::{Hook, Link},
    tolerate,
};

const PREFIX: &str = "link_";

#[derive(Clone, Copy)]
pub struct Target {
    /// What `bpf(2)` attaches to: a cgroup's descriptor or an interface's index.
    pub handle: u32,
    /// What a link reports as its target: the cgroup's id or the interface's index.
    pub id: u64,
    pub hook: Hook,
    pub flags: u32,
}

pub struct Links {
    /// None without a bpffs.
    dir: Option<PathBuf>,
    held: BTreeMap<String, Link>,
}

impl Links {
    pub fn new(dir: Option<PathBuf>) -> Self {
        Self { dir, held: BTreeMap::new() }
    }

    fn pin(&self, name: &str) -> Option<PathBuf> {
        self.dir.as_ref().map(|dir| dir.join(format!("{PREFIX}{name}")))
    }

    /// Every link that this agent or an earlier one made.
    pub fn names(&self) -> Vec<String> {
        let mut names: Vec<_> = self.dir.iter().flat_map(|dir| pinned(dir)).chain(self.held.keys().cloned()).collect();
        names.sort();
        names.dedup();
        names
    }

    /// Makes sure that `program` runs on `target`, and says whether that took a new attachment.
    pub fn ensure(&mut self, name: &str, program: BorrowedFd<'_>, target: Target) -> io::Result<bool> {
        let pin = self.pin(name);
        let is_attached = |link: &Link| link.target().is_ok_and(|id| id == target.id);
        if let Some(link) = self.held.get(name).filter(|link| is_attached(link)) {
            if let Some(pin) = pin.filter(|pin| !pin.exists()) {
                link.pin(&pin)?;
            }
            return Ok(false);
        }
        if let Some(link) = pin.as_deref().and_then(|pin| Link::open(pin).ok()).filter(is_attached) {
            link.update(program)?;
            self.held.insert(name.into(), link);
            return Ok(false);
        }
        let link = Link::create(program, target.handle, target.hook, target.flags)?;
        self.remove(name)?;
        pin.iter().try_for_each(|pin| link.pin(pin))?;
        self.held.insert(name.into(), link);
        Ok(true)
    }

    pub fn remove(&mut self, name: &str) -> io::Result<()> {
        let pin = self.pin(name);
        if let Some(link) = self.held.remove(name).or_else(|| Link::open(pin.as_deref()?).ok()) {
            // Takes effect at once. Where bpf(2) is denied, removing the pin detaches it a moment later.
            let _ = link.detach();
        }
        pin.iter().try_for_each(|pin| tolerate(fs::remove_file(pin), &[libc::ENOENT]))
    }

    pub fn retain(&mut self, wanted: &[String]) -> io::Result<()> {
        self.names().iter().filter(|name| !wanted.contains(name)).try_for_each(|name| self.remove(name))
    }
}

fn pinned(dir: &Path) -> Vec<String> {
    let files = fs::read_dir(dir).into_iter().flatten().flatten();
    files.filter_map(|file| Some(file.file_name().to_str()?.strip_prefix(PREFIX)?.to_owned())).collect()
}

/// The links pinned in `dir`, and whether each is still attached.
pub fn inspect(dir: &Path) -> Vec<(String, bool)> {
    let attached = |name: &str| {
        Link::open(&dir.join(format!("{PREFIX}{name}"))).and_then(|link| link.target()).is_ok_and(|id| id != 0)
    };
    let mut links: Vec<_> =
        pinned(dir).into_iter().map(|name| (attached(&name), name)).map(|(a, name)| (name, a)).collect();
    links.sort();
    links
}
