//! What every dataplane is given when it starts.

use std::path::PathBuf;

use super::{
    inspect::Inspector,
    worker::{Reporter, Scope},
};
use crate::{config::Config, host::own::OwnObjects};

#[derive(Clone)]
pub struct Environment {
    pub config: Config,
    pub pinning: Pinning,
    pub scope: Scope,
    pub own: OwnObjects,
    pub inspector: Inspector,
    pub report: Reporter,
    /// The tasks that read the kernel's rings run here.
    pub runtime: tokio::runtime::Handle,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pinning {
    /// Links and maps are pinned under this directory, and outlive the process.
    Pinned(PathBuf),
    /// They end with the process. An earlier agent may still have left pins under this directory.
    Unpinned(Option<PathBuf>),
}

impl Pinning {
    /// Where new links and maps are pinned.
    pub fn writable(&self) -> Option<&PathBuf> {
        if let Self::Pinned(root) = self { Some(root) } else { None }
    }

    /// Where an earlier agent's pins may be.
    pub fn readable(&self) -> Option<&PathBuf> {
        match self {
            Self::Pinned(root) => Some(root),
            Self::Unpinned(root) => root.as_ref(),
        }
    }
}
