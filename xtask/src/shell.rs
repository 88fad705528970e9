//! Running other programs, as this user or as root.

use std::{
    env,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use lb_lab::Lab;

use crate::setup::{self, Need};

/// The workspace.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap_or(Path::new("."))
}

/// Where `setup` puts what Debian does not package.
pub fn tools() -> PathBuf {
    root().join("target/tools")
}

/// Our own tools come first, so that kubectl matches the apiserver.
pub fn search_path() -> String {
    let (tools, inherited) = (tools().display().to_string(), env::var("PATH").unwrap_or_default());
    let ours = ["", "/conda", "/actionlint", "/cargo-deny"].map(|prefix| format!("{tools}{prefix}/bin")).join(":");
    format!("{ours}:{}/bin:{inherited}:/usr/sbin:/sbin", setup::LLVM)
}

pub fn has(program: &str) -> bool {
    env::split_paths(&search_path()).any(|dir| dir.join(program).is_file())
}

pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(root()).env("PATH", search_path());
    command
}

pub fn cargo() -> Command {
    let mut command = command(env::var_os("CARGO").unwrap_or("cargo".into()));
    // What cargo set for this program would make build scripts that read it run again.
    let about_xtask = |name: &String| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    env::vars().map(|(name, _)| name).filter(about_xtask).for_each(|name| _ = command.env_remove(name));
    command
}

pub fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command.status().with_context(|| format!("cannot run {program}"))?;
    ensure!(status.success(), "{program} ended with {status}");
    Ok(())
}

pub fn sudo() -> Option<String> {
    (!nix::unistd::geteuid().is_root()).then(|| "sudo".into())
}

/// The words to put before a program that uses the lab.
pub fn as_root(bin_dir: &Path) -> Vec<String> {
    let variables = [format!("PATH={}", search_path()), format!("LB_BIN_DIR={}", bin_dir.display())];
    sudo().into_iter().chain(["env".into()]).chain(variables).collect()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Profile {
    /// This is what ships.
    Release,
    /// This has no link-time optimisation, and so is rebuilt in seconds.
    Quick,
}

impl Profile {
    fn name(self) -> &'static str {
        if self == Self::Release { "release" } else { "quick" }
    }

    pub fn bin_dir(self) -> PathBuf {
        Target::Host.bin_dir(self)
    }
}

/// The machine that a build is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Host,
    /// This is cross-compiled, for a virtual machine.
    Arm64,
}

impl Target {
    fn triple(self) -> String {
        format!("{}-unknown-linux-gnu", if self == Self::Arm64 { "aarch64" } else { env::consts::ARCH })
    }

    /// A cross build has a directory of its own, or it would make the host's build start again from its macros.
    fn dir(self) -> PathBuf {
        root().join(if self == Self::Arm64 { "target/arm64" } else { "target" })
    }

    fn bin_dir(self, profile: Profile) -> PathBuf {
        self.dir().join(self.triple()).join(profile.name())
    }

    fn cargo(self, subcommand: &str) -> Command {
        let mut command = cargo();
        command.args([subcommand, "--locked", "--target-dir"]).arg(self.dir());
        if self == Self::Arm64 {
            // The standard library is built from the source that the eBPF programs need anyway.
            command.arg("-Zbuild-std=std,panic_abort").env("RUSTC_BOOTSTRAP", "1");
            command.env("CARGO_BUILD_TARGET", self.triple());
            command.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc");
        }
        command
    }

    /// Builds the two programs, statically linked, and returns their directory.
    pub fn build_product(self, profile: Profile) -> Result<PathBuf> {
        let mut command = self.cargo("build");
        command.args(["--package=lb-userspace", "--profile", profile.name()]);
        command.arg("--target").arg(self.triple()).env("RUSTFLAGS", "-Ctarget-feature=+crt-static");
        run(command.arg("--bin=apiserver-lb"))?;
        let (dir, link) = (self.bin_dir(profile), self.bin_dir(profile).join("lbctl"));
        // It is not there before the first build.
        let _ = fs::remove_file(&link);
        fs::hard_link(dir.join("apiserver-lb"), link)?;
        Ok(dir)
    }

    /// Builds one of the lab's test programs, and returns its path.
    pub fn test_program(self, name: &str) -> Result<PathBuf> {
        let flags = "--quiet --workspace --no-run --message-format=json-render-diagnostics --test";
        let built = self.cargo("test").args(flags.split(' ')).arg(name).stderr(Stdio::inherit()).output()?;
        ensure!(built.status.success(), "cargo ended with {}", built.status);
        let built = String::from_utf8_lossy(&built.stdout);
        let messages = built.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
        let mut ours = messages.filter(|message| message["target"]["name"] == name);
        ours.find_map(|message| message["executable"].as_str().map(Into::into))
            .with_context(|| format!("cargo built no {name}"))
    }
}

/// Sets up and builds as this user, then runs this same task again as root, where `work` gets a lab.
pub fn in_lab(needs: &[Need], work: impl FnOnce(&Lab) -> Result<()>) -> Result<()> {
    if env::var_os("LB_BIN_DIR").is_some() {
        let lab = Lab::new()?;
        return work(&lab).inspect_err(|_| eprintln!("{}", lab.logs()));
    }
    setup::ensure(needs)?;
    let words = as_root(&Target::Host.build_product(Profile::Release)?);
    run(command(&words[0]).args(&words[1..]).arg(env::current_exe()?).args(env::args_os().skip(1)))
}
