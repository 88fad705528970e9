//! The last release, for the tests to upgrade from. It is built from the history, once.

use std::{fs, os::unix::fs::symlink, path::Path};

use anyhow::{Context, Result};

use crate::{
    next::other_releases_target_dir,
    shell::{cargo, command, root, run},
};

const RELEASE: &str = "3346d01";

pub fn install(bin_dir: &Path) -> Result<()> {
    let dir = root().join("target/releases").join(RELEASE);
    let (source, bin) = (dir.join("source"), dir.join("bin"));
    if !bin.exists() {
        println!("Building release {RELEASE} into {}", bin.display());
        fs::create_dir_all(&source)?;
        let archive = dir.join("source.tar");
        run(command("git").args(["archive", RELEASE, "--output"]).arg(&archive))
            .with_context(|| format!("release {RELEASE} is not in this clone; `git fetch --unshallow` gets it"))?;
        run(command("tar").arg("-xf").arg(archive).arg("-C").arg(&source))?;
        let mut install = cargo();
        install
            .args(["install", "--quiet", "--debug", "--locked", "--force", "--path"])
            .arg(source.join("lb-userspace"));
        // The programs appear under their name only once both are there.
        run(install.arg("--root").arg(dir.join("partial")).arg("--target-dir").arg(other_releases_target_dir()?))?;
        fs::rename(dir.join("partial/bin"), &bin)?;
    }
    let link = bin_dir.join("previous");
    let _ = fs::remove_file(&link);
    Ok(symlink(bin, link)?)
}
