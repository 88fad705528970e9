//! `lbctl cleanup`: removes everything that an agent left on the node, and nothing else.

use std::{fs, io, path::Path};

use anyhow::{Context, Result};

use crate::{
    config::Dirs,
    control,
    dataplane::inventory,
    state::{cache, history, lock::Lock},
};

/// Returns a description of each thing that was removed.
pub fn run(dirs: &Dirs) -> Result<Vec<String>> {
    for dir in [&dirs.state, &dirs.pins] {
        if let Err(error) = fs::read_dir(dir)
            && error.kind() == io::ErrorKind::PermissionDenied
        {
            return Err(error).with_context(|| format!("cannot look in {}; run as root", dir.display()));
        }
    }
    let _lock = Lock::take(dirs).context("an agent is running; stop it first, or it would put everything back")?;
    let mut removed = inventory::remove_everything(&dirs.pins)?;
    let mut remove = |path: &Path, result: io::Result<()>| match result {
        Ok(()) => {
            removed.push(path.display().to_string());
            Ok(())
        }
        // A directory that holds other things, or is a mount point, is not only ours.
        Err(error)
            if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR | libc::ENOTEMPTY | libc::EBUSY)) =>
        {
            Ok(())
        }
        Err(_) if !path.exists() => Ok(()),
        Err(error) => Err(error).with_context(|| format!("cannot remove {}", path.display())),
    };
    for name in [cache::FILE, cache::TEMPORARY, history::FILE, history::TEMPORARY, control::SOCKET] {
        let path = dirs.state.join(name);
        remove(&path, fs::remove_file(&path))?;
    }
    [&dirs.state, &dirs.pins].into_iter().try_for_each(|dir| remove(dir, fs::remove_dir(dir)))?;
    Ok(removed)
}
