//! A dataplane's attachments. A pinned link outlives the agent, and the next agent swaps its own program in under it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    os::fd::BorrowedFd,
    path::{Path, PathBuf},
};

use crate::sys::{
    bpf::{AttachType, Link},
    filter::Filter,
    tolerate,
};

const PREFIX: &str = "link_";

#[derive(Clone, Copy)]
pub struct Target {
    /// What `bpf(2)` attaches to: a cgroup's descriptor or an interface's index.
    pub handle: u32,
    /// What a link reports as its target: the cgroup's id or the interface's index.
    pub id: u64,
    pub hook: AttachType,
    pub flags: u32,
}

pub struct Links {
    /// This is None without a bpffs.
    dir: Option<PathBuf>,
    held: BTreeMap<String, Link>,
}

pub fn tc_name(filter: Filter) -> String {
    format!("lb_{}_{}", if filter.ingress { "ingress" } else { "egress" }, filter.ifindex)
}

pub fn xdp_name(ifindex: u32, is_generic: bool) -> String {
    format!("lb_xdp_{}{ifindex}", if is_generic { "generic_" } else { "" })
}

/// The interface that a link of either of those names is on.
pub fn ifindex_in(name: &str) -> Option<u32> {
    name.rsplit('_').next()?.parse().ok()
}

fn target_of(link: &Link) -> u64 {
    link.info().map_or(0, |info| info.target)
}

impl Links {
    pub fn new(dir: Option<PathBuf>) -> Self {
        Self { dir, held: BTreeMap::new() }
    }

    fn path(&self, name: &str) -> Option<PathBuf> {
        self.dir.as_ref().map(|dir| dir.join(format!("{PREFIX}{name}")))
    }

    pub fn open(&self, name: &str) -> Option<Link> {
        Link::open(&self.path(name)?).ok()
    }

    /// Pins a link, unless something of that name is pinned already.
    pub fn pin(&self, name: &str, link: &Link) -> io::Result<()> {
        self.path(name).filter(|path| !path.exists()).map_or(Ok(()), |path| link.pin(&path))
    }

    pub fn pin_all(&self) -> io::Result<()> {
        self.held.iter().try_for_each(|(name, link)| self.pin(name, link))
    }

    pub fn stop_pinning(&mut self) {
        self.dir = None;
    }

    /// Every link that this agent or an earlier one made.
    pub fn names(&self) -> BTreeSet<String> {
        let files = self.dir.iter().flat_map(fs::read_dir).flatten().flatten();
        let pinned = files.filter_map(|file| Some(file.file_name().to_str()?.strip_prefix(PREFIX)?.to_owned()));
        pinned.chain(self.held.keys().cloned()).collect()
    }

    /// Whether every link that this agent holds is still attached and pinned.
    pub fn are_all_attached(&self) -> bool {
        self.held.iter().all(|(name, link)| target_of(link) != 0 && self.path(name).is_none_or(|path| path.exists()))
    }

    /// Makes sure that `program` runs on `target`, and returns whether that took a new attachment.
    pub fn ensure(&mut self, name: &str, program: BorrowedFd<'_>, target: Target) -> io::Result<bool> {
        if let Some(link) = self.held.get(name).filter(|link| target_of(link) == target.id) {
            return self.pin(name, link).map(|()| false);
        }
        // If a pin exists and cannot be opened just now, a new link would replace one that may be working.
        let pinned = self.path(name).filter(|path| path.exists()).map(|path| Link::open(&path)).transpose()?;
        if let Some(link) = pinned.filter(|link| target_of(link) == target.id) {
            link.update(program)?;
            self.held.insert(name.into(), link);
            return Ok(false);
        }
        let link = Link::create(program, target.handle, target.hook, target.flags)?;
        self.remove(name)?;
        self.pin(name, &link)?;
        self.held.insert(name.into(), link);
        Ok(true)
    }

    pub fn remove(&mut self, name: &str) -> io::Result<()> {
        if let Some(link) = self.held.remove(name).or_else(|| self.open(name)) {
            // This takes effect at once. Where bpf(2) is denied, removing the pin detaches it a moment later.
            let _ = link.detach();
        }
        self.path(name).map_or(Ok(()), |path| tolerate(fs::remove_file(path), &[libc::ENOENT]))
    }

    pub fn retain(&mut self, wanted: &[String]) -> io::Result<()> {
        self.names().iter().filter(|name| !wanted.contains(name)).try_for_each(|name| self.remove(name))
    }
}

/// The links pinned in `dir`, and whether each is still attached.
pub fn inspect(dir: &Path) -> Vec<(String, bool)> {
    let links = Links::new(Some(dir.into()));
    let is_attached = |name: &str| links.open(name).is_some_and(|link| target_of(&link) != 0);
    links.names().into_iter().map(|name| (name.clone(), is_attached(&name))).collect()
}
