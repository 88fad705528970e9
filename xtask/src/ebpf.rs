//! Builds the committed eBPF objects, and records which sources they came from.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

use crate::{
    setup::{self, Need},
    shell::{self, command, root, run},
    stack,
};

const OBJECTS: [&str; 2] = ["lb-userspace/ebpf/socket.o", "lb-userspace/ebpf/packet.o"];
const STAMP: &str = "lb-userspace/ebpf/sources.sha256";

/// Cargo for the kernel programs of a workspace.
pub fn cargo(workspace: &Path, subcommand: &str) -> Result<Command> {
    let home = env::var("CARGO_HOME").or_else(|_| env::var("HOME").map(|home| home + "/.cargo"))?;
    // With the linker's default way of copying, zeroing a struct becomes a call to a loop over its bytes.
    let mut flags: Vec<String> = [
        "-Cdebuginfo=2",
        "-Clink-arg=--btf",
        "-Clink-arg=--disable-expand-memcpy-in-order",
        "--cfg=bpf_target_arch=\"x86_64\"",
    ]
    .map(Into::into)
    .into();
    // BTF names source files, and must not name the machine that built it.
    let registries = fs::read_dir(format!("{home}/registry/src")).into_iter().flatten().flatten().map(|dir| dir.path());
    for from in [root().into(), setup::sysroot()?].into_iter().chain(registries) {
        flags.push(format!("--remap-path-prefix={}=.", from.display()));
    }
    let mut command = shell::cargo();
    command.env("RUSTC_BOOTSTRAP", "1").env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    command.args([subcommand, "--locked", "--package=lb-ebpf", "--profile=ebpf"]);
    command.args(["--target=bpfel-unknown-none", "-Zbuild-std=core", "--target-dir"]).arg(root().join("target/bpf"));
    command.current_dir(workspace);
    Ok(command)
}

pub fn build() -> Result<()> {
    replace_objects(root())?;
    Ok(fs::write(root().join(STAMP), stamp()?)?)
}

/// The committed objects are what ships, so they must be both what the sources give and what the tests then run.
pub fn check() -> Result<()> {
    ensure_fresh()?;
    ensure_identical(root(), &compile(root())?)
}

fn ensure_identical(workspace: &Path, built: &[Vec<u8>]) -> Result<()> {
    for (object, bytes) in OBJECTS.iter().zip(built) {
        let is_identical = fs::read(workspace.join(object))? == *bytes;
        ensure!(is_identical, "{object} is not what its sources give with this toolchain: run `cargo xtask ebpf`");
    }
    Ok(())
}

pub fn replace_objects(workspace: &Path) -> Result<()> {
    for (object, bytes) in OBJECTS.iter().zip(compile(workspace)?) {
        let path = workspace.join(object);
        let is_same = fs::read(&path).is_ok_and(|before| before == bytes);
        println!("{}: {} KiB, {}", path.display(), bytes.len() >> 10, if is_same { "unchanged" } else { "replaced" });
        if !is_same {
            fs::write(path, bytes)?;
        }
    }
    Ok(())
}

/// Returns the objects in the order of [`OBJECTS`].
fn compile(workspace: &Path) -> Result<Vec<Vec<u8>>> {
    setup::ensure(&[Need::Ebpf])?;
    // Copies of the workspace share the target directory, where cargo would take one's output for the other's.
    run(cargo(workspace, "clean")?.args(["--quiet", "--package=lb-common"]))?;
    run(cargo(workspace, "build")?.arg("--features=kernel"))?;
    let strip = |object: &&str| {
        let name = Path::new(object).file_stem().unwrap_or_default();
        let built = root().join("target/bpf/bpfel-unknown-none/ebpf").join(name);
        let stripped = built.with_extension("o");
        run(command("llvm-objcopy").args(["--strip-debug", "--remove-section=.rel.BTF*"]).arg(built).arg(&stripped))?;
        let bytes = fs::read(stripped)?;
        stack::ensure_fits(&bytes).map(|()| bytes)
    };
    OBJECTS.iter().map(strip).collect()
}

/// Hashes the Rust sources, the manifests and the objects under some paths of the workspace.
pub fn hash_sources(paths: &[&str]) -> Result<Sha256> {
    let mut pending: Vec<PathBuf> = paths.iter().map(|path| root().join(path)).collect();
    let mut files = Vec::new();
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(fs::read_dir(path)?.flatten().map(|entry| entry.path()));
        } else if path.extension().is_some_and(|found| ["rs", "toml", "lock", "o"].iter().any(|known| found == *known))
        {
            files.push(path);
        }
    }
    files.sort();
    let mut hash = Sha256::new();
    for file in files {
        hash.update(fs::read(file)?);
    }
    Ok(hash)
}

/// One hash over the objects, their sources and the locked versions of the libraries in them.
fn stamp() -> Result<String> {
    let mut hash = hash_sources(&["lb-common", "lb-ebpf", OBJECTS[0], OBJECTS[1]])?;
    let lock = fs::read_to_string(root().join("Cargo.lock"))?;
    let libraries = lock.split("\n\n").filter(|package| package.contains("name = \"aya-"));
    libraries.flat_map(|package| package.lines().take(3)).for_each(|line| hash.update(line));
    Ok(format!("{:x}\n", hash.finalize()))
}

fn ensure_fresh() -> Result<()> {
    let fresh = fs::read_to_string(root().join(STAMP))? == stamp()?;
    ensure!(fresh, "the committed eBPF objects are older than their sources: run `cargo xtask ebpf`");
    Ok(())
}

#[test]
fn the_committed_objects_are_as_new_as_their_sources() -> Result<()> {
    ensure_fresh()
}

#[test]
fn a_check_fails_on_one_differing_byte_and_replaces_nothing() -> Result<()> {
    let committed = OBJECTS.iter().map(|object| fs::read(root().join(object))).collect::<Result<Vec<_>, _>>()?;
    ensure_identical(root(), &committed)?;
    let mut built = committed.clone();
    built[1][1000] ^= 1;
    let error = ensure_identical(root(), &built).err().map(|error| error.to_string()).unwrap_or_default();
    ensure!(error.contains("packet.o is not what its sources give"), "{error:?}");
    ensure!(fs::read(root().join(OBJECTS[1]))? == committed[1], "the committed object was replaced");
    Ok(())
}
