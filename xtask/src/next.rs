//! A next release for the tests to upgrade to: this one, with one more field in each flow record.
//!
//! It is installed as a user would install it, by `cargo install --git` with no LLVM in reach.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use sha2::Digest;

use crate::{
    ebpf,
    shell::{cargo, command, root, run, search_path},
};

const CHANGES: [(&str, &str, &str); 6] = [
    ("lb-common/src/flow.rs", "pub opened_at: u64,", "pub opened_at: u64, pub added: u64,"),
    ("lb-common/src/lib.rs", "SocketEntry = 80", "SocketEntry = 88"),
    ("lb-common/src/lib.rs", "FlowEntry = 112", "FlowEntry = 120"),
    ("lb-ebpf/src/bin/socket.rs", "opened_at: coarse_now()", "opened_at: coarse_now(), added: 1"),
    ("lb-ebpf/src/bin/packet/flows.rs", "heard_tick: 0,", "heard_tick: 0, added: 1,"),
    ("lb-userspace/src/dataplane/ebpf/pins.rs", "(\"lb_flows\", 2)", "(\"lb_flows\", 3)"),
];

const COPY: &str = r#"
    rm -rf "$1"; mkdir -p "$2" "$1/no-llvm"
    cp -r Cargo.* lb-* tests xtask "$2"
    for tool in bpf-linker clang llc llvm-config llvm-objcopy; do ln -s /bin/false "$1/no-llvm/$tool"; done"#;
/// Cargo names its clone after this directory, and the clone is removed from the user's cargo home afterwards.
const REPOSITORY: &str = "apiserver-lb-next-release";
const REMOVE_CLONE: &str = r#"cd "${CARGO_HOME:-$HOME/.cargo}/git"; rm -rf db/"$1"-* checkouts/"$1"-*"#;
const PREPARE_TARGET_DIR: &str = r#"
    if [ ! -d "$1/debug" ] && [ -d target/debug/deps ]; then
        mkdir -p "$1/debug"; cp -a target/debug/.fingerprint target/debug/build target/debug/deps "$1/debug"
    fi
    # Cargo would take the build of another copy of our own crates for this one's.
    rm -rf "$1"/debug/.fingerprint/lb-*"#;
const COMMIT: &str = "git init -q; git add .; git -c user.name=next -c user.email=next@example.com commit -qm next";

/// Where the next release and the previous one are built. It starts as a copy of the tests' own build, since all three
/// have nearly the same dependencies.
pub fn other_releases_target_dir() -> Result<PathBuf> {
    let dir = root().join("target/next-build");
    run(command("sh").args(["-ec", PREPARE_TARGET_DIR, "sh"]).arg(&dir)).map(|()| dir)
}

pub fn install(bin_dir: &Path) -> Result<()> {
    let sources = ebpf::hash_sources(&[
        "Cargo.toml",
        "Cargo.lock",
        "lb-common",
        "lb-core",
        "lb-ebpf",
        "lb-floating",
        "lb-userspace",
        file!(),
    ])?;
    let (stamp, sources) = (bin_dir.join("next/sources.sha256"), format!("{:x}", sources.finalize()));
    if fs::read_to_string(&stamp).is_ok_and(|installed| installed == sources) {
        return Ok(());
    }
    let (dir, source) = (root().join("target/next"), root().join("target/next").join(REPOSITORY));
    run(command("sh").args(["-ec", COPY, "sh"]).args([&dir, &source]))?;
    for (file, from, to) in CHANGES {
        let text = fs::read_to_string(source.join(file))?;
        ensure!(text.contains(from), "{file} no longer has `{from}`: bring {} up to date", file!());
        fs::write(source.join(file), text.replace(from, to))?;
    }
    ebpf::replace_objects(&source)?;
    run(command("sh").current_dir(&source).args(["-ec", COMMIT]))?;
    let mut install = cargo();
    install.env("PATH", format!("{}/no-llvm:{}", dir.display(), search_path()));
    install
        .args(["install", "--quiet", "--debug", "--locked", "--force", "lb-userspace", "--git"])
        .arg(format!("file://{}", source.display()));
    let installed =
        run(install.arg("--root").arg(bin_dir.join("next")).arg("--target-dir").arg(other_releases_target_dir()?));
    installed.and(run(command("sh").args(["-ec", REMOVE_CLONE, "sh", REPOSITORY])))?;
    Ok(fs::write(stamp, sources)?)
}
