//! One agent to a node. The lock is on the directories themselves, so it leaves no file and ends with its process.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::Path,
};

use crate::config::Dirs;

pub struct Lock {
    _held: Vec<File>,
}

impl Lock {
    /// Returns None while another process holds either directory. One that cannot be opened guards nothing.
    pub fn take(dirs: &Dirs) -> Option<Self> {
        let mut held = Vec::new();
        for dir in [Some(&dirs.state), Some(&dirs.pins).filter(|&pins| *pins != dirs.state)].into_iter().flatten() {
            let Ok(file) = File::open(dir) else { continue };
            if let Err(TryLockError::WouldBlock) = file.try_lock() {
                return None;
            }
            // The former holder may have removed the directory after we opened it.
            if fs::metadata(dir).ok()?.ino() != file.metadata().ok()?.ino() {
                return None;
            }
            held.push(file);
        }
        Some(Self { _held: held })
    }

    /// Whether an agent is running, whether or not it answers.
    pub fn is_held(dirs: &Dirs) -> bool {
        let is_locked =
            |dir| File::open(dir).is_ok_and(|dir| matches!(dir.try_lock_shared(), Err(TryLockError::WouldBlock)));
        is_locked(&dirs.state) || is_locked(&dirs.pins)
    }
}

/// Creates a directory that only its owner can enter, with any parents that are missing.
pub fn create_private_dir(dir: &Path) -> std::io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)
}
