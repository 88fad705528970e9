//! One agent to a node. The lock is on the directories themselves, so it leaves no file and ends with its process.

use std::{
    fs::{File, TryLockError},
    path::Path,
};

pub struct Lock {
    _held: Vec<File>,
}

impl Lock {
    /// None while another process holds any of the directories. One that cannot be opened guards nothing.
    pub fn take(dirs: &[&Path]) -> Option<Self> {
        let mut held = Vec::new();
        for (index, dir) in dirs.iter().enumerate() {
            if let Some(file) = File::open(dir).ok().filter(|_| !dirs[..index].contains(dir)) {
                if let Err(TryLockError::WouldBlock) = file.try_lock() {
                    return None;
                }
                held.push(file);
            }
        }
        Some(Self { _held: held })
    }
}
