//! `cargo xtask vm`: the dataplane and reset scenarios on Debian's kernels, under emulation.
//!
//! The machine has no disk and no network. Its initramfs holds the lab's tools, the product and the scenarios.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::{
    e2e::roots,
    setup::{self, Need},
    shell::{Profile, Target, command, run},
};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Kernel {
    #[value(name = "5.10")]
    Linux5_10,
    #[value(name = "6.1")]
    Linux6_1,
    #[value(name = "6.12")]
    Linux6_12,
    /// Linux 6.1 on aarch64
    Arm64,
}

impl Kernel {
    fn debian_release(self) -> &'static str {
        match self {
            Self::Linux5_10 => "bullseye",
            Self::Linux6_1 | Self::Arm64 => "bookworm",
            Self::Linux6_12 => "trixie",
        }
    }
}

/// These must pass without conntrack or IPVS ever being loaded.
const WITHOUT_CONNTRACK: &str = "packets:: resets::a_pending restarts::cleanup cni_hooks::what_is_deleted \
    fallback::four_capabilities proxy::bytes floating::it_moves vlans::";
/// These need conntrack for the lab's own masquerading or firewall.
const WITH_CONNTRACK: &str =
    "resets::every_kind translation::backends_behind networks:: intercept_netfilter::older_connections";
/// These run this machine's Kubernetes, which the arm64 machine cannot.
const WITH_KUBERNETES: &str = "cni::in_vm pods::in_vm";

/// Its arguments are the directory that has `init`, the kernel's directory, the product's, the scenarios, and the names
/// of more programs. The kernel unpacks one archive after the other.
const ASSEMBLE: &str = r#"
    cd "$1"; kernel=$2; mkdir lb
    cp -a "$3/apiserver-lb" "$3/lbctl" lb/; cp "$4" lb/scenarios; chmod +x init
    shift 4; for name in "$@"; do cp "$(command -v "$name")" lb/; done
    find init lb | busybox cpio -o -H newc 2> /dev/null | cat "$kernel/initramfs" - > initramfs"#;

const PASSED: &str = "every scenario passed";

fn init(kernel: Kernel, filter: Option<&str>) -> String {
    let last = if kernel == Kernel::Arm64 { "" } else { WITH_KUBERNETES };
    let all = format!(
        "scenarios {WITHOUT_CONNTRACK}; grep -E 'conntrack|ip_vs' /proc/modules && failed=yes; scenarios {WITH_CONNTRACK} {last}"
    );
    let chosen = filter.map_or(all, |filter| format!("scenarios {filter}"));
    format!(
        r#"#!/bin/dash
export PATH=/lb:/usr/sbin:/usr/bin:/sbin:/bin:/busybox LB_BIN_DIR=/lb LB_IN_VM=yes
mount -t proc none /proc; mount -t sysfs none /sys; mount -t devtmpfs none /dev; mount -t cgroup2 none /sys/fs/cgroup
modprobe tun
# This is what the unit allows. The agent must raise the soft limit itself.
ulimit -H -l unlimited
uname -rm
scenarios() {{
    for name in "$@"; do
        /lb/scenarios --color=never --test-threads=1 "$name" 2>&1 | tee /tmp/out
        grep -q 'result: ok. [1-9]' /tmp/out || failed=yes
    done
}}
{chosen}
[ "$failed" ] || echo {PASSED}
poweroff -f
"#
    )
}

pub fn test(kernel: Kernel, filter: Option<&str>, profile: Profile) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "the virtual machines are made on an x86_64 machine");
    setup::ensure(&[Need::Lab, Need::Scenarios, Need::Vm])?;
    let (target, architecture, emulator, console, programs) = if kernel == Kernel::Arm64 {
        setup::ensure(&[Need::Arm64])?;
        (Target::Arm64, "arm64", "qemu-system-aarch64 -machine virt -cpu cortex-a72", "ttyAMA0", &[][..])
    } else {
        (Target::Host, "amd64", "qemu-system-x86_64", "ttyS0", &["kube-apiserver", "kube-proxy", "kubectl"][..])
    };
    let (files, dir) = (roots::kernel(kernel.debian_release(), architecture)?, tempfile::tempdir()?);
    let (bin_dir, scenarios) = (target.build_product(profile)?, target.test_program("scenarios")?);
    fs::write(dir.path().join("init"), init(kernel, filter))?;
    run(command("sh").args(["-ec", ASSEMBLE, "sh"]).args([dir.path(), &files, &bin_dir, &scenarios]).args(programs))?;

    let mut qemu = command("timeout");
    qemu.args(
        format!("--foreground 2400 {emulator} -accel tcg -smp 2 -m 4G -nic none -nographic -no-reboot").split(' '),
    );
    qemu.arg("-kernel").arg(files.join("vmlinuz")).arg("-initrd").arg(dir.path().join("initramfs"));
    qemu.arg("-append").arg(format!("console={console} quiet panic=-1 mitigations=off"));
    let mut qemu = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let name = kernel.to_possible_value().context("the kernel has no name")?.get_name().to_owned();
    let mut passed = false;
    for line in BufReader::new(qemu.stdout.take().context("qemu has no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        passed |= line == PASSED;
        // The firmware's lines would clear the terminal.
        if !line.contains('\x1b') && !line.is_empty() {
            println!("[{name}] {line}");
        }
    }
    ensure!(qemu.wait()?.success() && passed, "the scenarios failed on {name}");
    Ok(())
}
