//! Installs what is missing: Debian's packages through apt, and the rest under `target/tools`.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use lb_lab::{join, output};
use sha2::{Digest, Sha256};

use crate::{
    e2e::roots,
    shell::{cargo, command, has, run, sudo, tools},
};

/// bpf-linker's LLVM must have the major version of rustc's.
pub const LLVM: &str = "/usr/lib/llvm-22";
pub const KUBERNETES: &str = "1.34.3";
/// `e2e upgrade` starts from this one.
const OLDER_KUBERNETES: &str = "1.33.4";
const KUBERNETES_PROGRAMS: [&str; 7] =
    ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy", "kubelet", "kubeadm", "kubectl"];
const HELM: &str = "3.19.0";
const ACTIONLINT: &str = "1.7.7";
const CARGO_DENY: &str = "0.19.0";
const ARCH: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Need {
    /// A control plane, and tools for network namespaces
    Lab,
    /// What tests and benchmarks run beside that
    Scenarios,
    /// The toolchain for the kernel programs
    Ebpf,
    /// An emulator for other kernels
    Vm,
    /// A cross compiler and an emulator for aarch64. It is installed only when it is named or needed
    Arm64,
    /// A Debian root with systemd, for whole machines
    Machines,
    /// Linters for the dependencies, and for what is not Rust
    Lint,
}

impl Need {
    pub const ALL: [Self; 6] = [Self::Lab, Self::Scenarios, Self::Ebpf, Self::Vm, Self::Machines, Self::Lint];

    /// A program or a file, and the Debian package that has it.
    fn packages(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Lab => &[
                ("ip", "iproute2"),
                ("nft", "nftables"),
                ("etcd", "etcd-server"),
                ("curl", "curl"),
                ("pgrep", "procps"),
            ],
            Self::Scenarios => &[
                ("ethtool", "ethtool"),
                ("openssl", "openssl"),
                ("bpftool", "bpftool"),
                ("nginx", "nginx-light"),
                ("/usr/lib/nginx/modules/ngx_stream_module.so", "libnginx-mod-stream"),
                ("haproxy", "haproxy"),
                ("containerd", "containerd"),
                ("runc", "runc"),
                ("/usr/share/doc/busybox-static/copyright", "busybox-static"),
                ("ansible-playbook", "ansible-core"),
                ("ssh-keygen", "openssh-client"),
                ("promtool", "prometheus"),
                ("systemd-analyze", "systemd"),
                ("ping", "iputils-ping"),
                ("bird", "bird2"),
                ("/usr/lib/frr/bgpd", "frr"),
                ("keepalived", "keepalived"),
                ("iptables", "iptables"),
                ("/usr/lib/cni/ptp", "containernetworking-plugins"),
            ],
            Self::Vm => &[("qemu-system-x86_64", "qemu-system-x86"), ("mmdebstrap", "mmdebstrap")],
            Self::Arm64 => &[
                ("qemu-system-aarch64", "qemu-system-arm"),
                ("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu"),
                ("/usr/aarch64-linux-gnu/lib/libc.a", "libc6-dev-arm64-cross"),
            ],
            Self::Machines => &[
                ("mmdebstrap", "mmdebstrap"),
                ("mke2fs", "e2fsprogs"),
                ("systemctl", "systemd"),
                ("ssh", "openssh-client"),
                ("nginx", "nginx-light"),
                ("/usr/lib/nginx/modules/ngx_stream_module.so", "libnginx-mod-stream"),
            ],
            Self::Lint => &[("shellcheck", "shellcheck"), ("ansible-lint", "ansible-lint")],
            Self::Ebpf => &[
                ("/usr/lib/llvm-22/include/llvm-c/Core.h", "llvm-22-dev"),
                ("/usr/lib/llvm-22/lib/libPolly.a", "libpolly-22-dev"),
                ("/usr/lib/llvm-22/bin/llvm-objcopy", "llvm-22"),
            ],
        }
    }
}

pub fn ensure(needs: &[Need]) -> Result<()> {
    let wanted = needs.iter().flat_map(|need| need.packages());
    apt(&wanted.filter(|(program, _)| !has(program)).map(|&(_, package)| package).collect::<Vec<_>>())?;
    if needs.contains(&Need::Lab) && !(KUBERNETES_PROGRAMS.into_iter().all(has) && has("helm")) {
        kubernetes()?;
    }
    if needs.contains(&Need::Lint) && !has("actionlint") {
        actionlint()?;
    }
    if needs.contains(&Need::Lint) && !has("cargo-deny") {
        cargo_deny()?;
    }
    if needs.contains(&Need::Arm64) {
        rust_source()?;
    }
    // Making the root mostly waits for the network and the disk, and building the linker for the processor.
    thread::scope(|scope| {
        let machine = scope.spawn(|| if needs.contains(&Need::Machines) { roots::machine().map(drop) } else { Ok(()) });
        if needs.contains(&Need::Ebpf) {
            bpf_toolchain()?;
        }
        join(machine)
    })
}

fn bpf_toolchain() -> Result<()> {
    rust_source()?;
    if has("bpf-linker") {
        return Ok(());
    }
    println!("Building bpf-linker into {}", tools().display());
    let flags = "install bpf-linker --version 0.13.0 --locked --no-default-features --features llvm-22 --root";
    // LLVM does its work, so optimising it would only cost minutes.
    let unoptimised = [("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0"), ("CARGO_PROFILE_RELEASE_DEBUG", "false")];
    run(cargo().envs(unoptimised).args(flags.split(' ')).arg(tools()))
}

fn apt(packages: &[&str]) -> Result<()> {
    // The policy file keeps Debian from starting the servers. One that the machine already has is left as it is.
    const INSTALL: &str = r#"
        policy=/usr/sbin/policy-rc.d
        if [ ! -e $policy ]; then
            trap 'rm -f $policy' EXIT; trap 'exit 1' INT TERM
            printf '#!/bin/sh\nexit 101\n' > $policy; chmod +x $policy
        fi
        before=$(ls /etc/systemd/system/multi-user.target.wants 2>/dev/null || true)
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" > /dev/null
        for unit in etcd nginx haproxy containerd prometheus bird frr keepalived; do
            echo "$before" | grep -qx $unit.service || rm -f /etc/systemd/system/multi-user.target.wants/$unit.service
        done"#;
    if packages.is_empty() {
        return Ok(());
    }
    let list = packages.join(" ");
    ensure!(has("apt-get"), "there is no apt-get here; install your system's counterparts of: {list}");
    println!("Installing with apt, without starting any service: {list}");
    let words: Vec<_> = sudo().into_iter().chain(["sh", "-ec", INSTALL, "sh"].map(String::from)).collect();
    run(command(&words[0]).args(&words[1..]).args(packages))
}

fn conda(prefix: &str, arguments: &[String]) -> Result<PathBuf> {
    let prefix = tools().join(prefix);
    println!("Installing from conda-forge into {}: {}", prefix.display(), arguments.join(" "));
    run(command("micromamba").args(["create", "-qy", "-c", "conda-forge", "-p"]).arg(&prefix).args(arguments))?;
    Ok(prefix)
}

fn conda_packages(version: &str) -> [String; 3] {
    ["server", "node", "client"].map(|part| format!("kubernetes-{part}={version}"))
}

fn download_kubernetes(version: &str, bin: &Path) -> Result<()> {
    fs::create_dir_all(bin)?;
    KUBERNETES_PROGRAMS.into_iter().try_for_each(|program| {
        let url = format!("https://dl.k8s.io/release/v{version}/bin/linux/{ARCH}/{program}");
        download(&url, &format!("{url}.sha256"), &bin.join(program))
    })
}

/// Returns the directory whose `bin` has the programs. It is below the tools, so that it is not on the `PATH`.
pub fn older_kubernetes() -> Result<PathBuf> {
    let name = format!("kubernetes/{OLDER_KUBERNETES}");
    let dir = tools().join(&name);
    if KUBERNETES_PROGRAMS.iter().all(|program| dir.join("bin").join(program).exists()) {
        Ok(dir)
    } else if has("micromamba") {
        conda(&name, &conda_packages(OLDER_KUBERNETES))
    } else {
        download_kubernetes(OLDER_KUBERNETES, &dir.join("bin")).map(|()| dir)
    }
}

fn kubernetes() -> Result<()> {
    if has("micromamba") {
        return conda("conda", &[&conda_packages(KUBERNETES)[..], &["kubernetes-helm".into()]].concat()).map(drop);
    }
    let bin = tools().join("bin");
    println!("Downloading Kubernetes {KUBERNETES} and Helm {HELM} from their makers into {}", bin.display());
    download_kubernetes(KUBERNETES, &bin)?;
    let url = format!("https://get.helm.sh/helm-v{HELM}-linux-{ARCH}.tar.gz");
    unpack(&url, &format!("{url}.sha256sum"), &format!("linux-{ARCH}/helm"))
}

fn actionlint() -> Result<()> {
    if has("micromamba") {
        return conda("actionlint", &["actionlint".into()]).map(drop);
    }
    println!("Downloading actionlint {ACTIONLINT} from its maker into {}", tools().display());
    let stem = format!("https://github.com/rhysd/actionlint/releases/download/v{ACTIONLINT}/actionlint_{ACTIONLINT}");
    unpack(&format!("{stem}_linux_{ARCH}.tar.gz"), &format!("{stem}_checksums.txt"), "actionlint")
}

fn cargo_deny() -> Result<()> {
    if has("micromamba") {
        return conda("cargo-deny", &[format!("cargo-deny={CARGO_DENY}")]).map(drop);
    }
    println!("Downloading cargo-deny {CARGO_DENY} from its maker into {}", tools().display());
    let name = format!("cargo-deny-{CARGO_DENY}-{}-unknown-linux-musl", std::env::consts::ARCH);
    let url = format!("https://github.com/EmbarkStudios/cargo-deny/releases/download/{CARGO_DENY}/{name}.tar.gz");
    unpack(&url, &format!("{url}.sha256"), &format!("{name}/cargo-deny"))
}

/// Takes one program out of an archive.
fn unpack(url: &str, checksum_url: &str, member: &str) -> Result<()> {
    let (bin, archive) = (tools().join("bin"), tools().join("download.tar.gz"));
    fs::create_dir_all(&bin)?;
    download(url, checksum_url, &archive)?;
    run(command("tar").arg("-xf").arg(archive).arg("-C").arg(bin).args(["--transform=s,.*/,,", member]))
}

/// The file appears under its name only once it has matched its published checksum.
fn download(url: &str, checksum_url: &str, to: &Path) -> Result<()> {
    let partial = to.with_extension("partial");
    run(command("curl").args(["-fsSL", "--retry", "3", url, "-o"]).arg(&partial))?;
    let published = output(command("curl").args(["-fsSL", "--retry", "3", checksum_url]))?;
    let actual = format!("{:x}", Sha256::digest(fs::read(&partial)?));
    ensure!(published.split_whitespace().any(|word| word == actual), "{url} does not match its published checksum");
    fs::set_permissions(&partial, fs::Permissions::from_mode(0o755))?;
    Ok(fs::rename(partial, to)?)
}

pub fn sysroot() -> Result<PathBuf> {
    Ok(output(command("rustc").args(["--print", "sysroot"]))?.trim().into())
}

/// The BPF target has no prebuilt `core`.
fn rust_source() -> Result<()> {
    let source = sysroot()?.join("lib/rustlib/src");
    if source.join("rust/library").exists() || output(command("rustup").args(["component", "add", "rust-src"])).is_ok()
    {
        return Ok(());
    }
    ensure!(has("micromamba"), "cannot get Rust's source: `rustup component add rust-src` failed");
    let version = output(command("rustc").arg("--version"))?;
    let version = version.split(' ').nth(1).context("rustc has no version")?;
    let prefix = conda("rust-src", &["--no-deps".into(), format!("rust-src={version}")])?;
    if source.is_symlink() {
        fs::remove_file(&source)?;
    }
    symlink(prefix.join("lib/rustlib/src"), &source).with_context(|| format!("cannot link {}", source.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_download_is_kept_only_if_it_matches_its_checksum() {
        let dir = tempfile::tempdir().unwrap();
        let url = |name| format!("file://{}/{name}", dir.path().display());
        fs::write(dir.path().join("source"), "abc").unwrap();
        fs::write(
            dir.path().join("good"),
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad  source\n",
        )
        .unwrap();
        fs::write(dir.path().join("bad"), "0000\n").unwrap();
        let to = dir.path().join("program");
        assert!(download(&url("source"), &url("bad"), &to).is_err() && !to.exists());
        download(&url("source"), &url("good"), &to).unwrap();
        assert_eq!(fs::read(to).unwrap(), b"abc");
    }
}
