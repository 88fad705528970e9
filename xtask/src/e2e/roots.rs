//! The disks that whole machines boot from. Each is made once, and again whenever its recipe changes.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use lb_lab::output;
use sha2::{Digest, Sha256};

use crate::{
    setup::KUBERNETES,
    shell::{as_root, command, root, run, tools},
};

const GUEST_PACKAGES: &str = "linux-image-cloud-amd64 udev selinux-policy-default policycoreutils auditd apparmor";

/// The directory of a systemd machine's root, and of its images' layers.
pub fn machine() -> Result<PathBuf> {
    let debian = cached("debian", &["debian.sh"], &[])?;
    cached("machine", &["machine.sh", "debian.sh", "unpack.sh", "files"], &[&debian.to_string_lossy()])
}

/// The same with containerd 2.
pub fn machine_with_containerd2() -> Result<PathBuf> {
    let recipe = ["containerd2.sh", "machine.sh", "debian.sh", "unpack.sh", "files"];
    cached("machine-containerd2", &recipe, &[&machine()?.to_string_lossy()])
}

/// The directory of the virtual machine's disk, kernel and initramfs.
pub fn guest() -> Result<PathBuf> {
    let debian = cached("debian-guest", &["debian.sh"], &[GUEST_PACKAGES])?;
    cached("guest", &["guest.sh", "debian.sh", "files", "containers.cil"], &[&debian.to_string_lossy()])
}

/// The directory of a kernel and its initramfs, for `cargo xtask vm`.
pub fn kernel(release: &str, architecture: &str) -> Result<PathBuf> {
    cached(&format!("kernel-{release}-{architecture}"), &["kernel.sh"], &[release, architecture])
}

/// Has the first of `recipe`'s files fill a directory, unless it was filled by the same recipe before.
fn cached(name: &str, recipe: &[&str], arguments: &[&str]) -> Result<PathBuf> {
    let (scripts, dir) = (root().join("tests/machines"), tools().join(name));
    let stamp = dir.with_extension("recipe");
    let files = output(command("find").current_dir(&scripts).args(recipe).args(["-type", "f"]))?;
    let mut files: Vec<_> = files.lines().collect();
    files.sort_unstable();
    let mut hash = Sha256::new_with_prefix(format!("{KUBERNETES} {arguments:?}"));
    for file in files {
        hash.update(fs::read(scripts.join(file))?);
    }
    let hash = format!("{:x}", hash.finalize());
    if fs::read_to_string(&stamp).is_ok_and(|stamped| stamped == hash) && dir.exists() {
        return Ok(dir);
    }
    println!("Making {}, which takes some minutes", dir.display());
    fs::create_dir_all(tools())?;
    fs::write(&stamp, "")?;
    let words = as_root(Path::new(""));
    let mut make = command(&words[0]);
    make.args(&words[1..]).args(["sh", "-ec", r#"rm -rf --one-file-system "$2"; mkdir "$2"; exec "$@""#, "sh"]);
    run(make.arg(scripts.join(recipe[0])).arg(&dir).args(arguments)).with_context(|| format!("cannot make {name}"))?;
    fs::write(stamp, hash)?;
    Ok(dir)
}
