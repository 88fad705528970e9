//! `cargo xtask vm`: the dataplane and reset scenarios on Debian's kernels, under emulation.
//!
//! The machine has no disk and no network. Its initramfs holds this machine's own tools, the product and the scenarios.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::Path,
    process::Stdio,
};

use anyhow::{Context, Result, ensure};

use crate::shell::{command, run, test_program, tools};

pub const KERNELS: [&str; 2] = ["6.1", "6.12"];

/// These must pass without conntrack or IPVS ever being loaded.
const WITHOUT_CONNTRACK: &str = "packets:: resets::a_pending restarts::cleanup cni_hooks::what_is_deleted \
    fallback::four_capabilities proxy::bytes floating::it_moves vlans::";
/// These need conntrack for the lab's own masquerading.
const WITH_CONNTRACK: &str = "resets::every_kind translation::backends_behind networks:: cni::in_vm pods::in_vm";

const FETCH: &str = r#"
    package=$(apt-cache search --names-only "^linux-image-$2\.[0-9].*[0-9]-cloud-amd64-unsigned$" | cut -d' ' -f1 | sort -V | tail -n 1)
    [ -n "$package" ] || { echo "apt knows no cloud kernel $2; this needs Debian 12's sources" >&2; exit 1; }
    echo "Unpacking $package into $1"
    rm -rf "$1.partial"; mkdir -p "$1.partial"; cd "$1.partial"
    apt-get -qq download "$package" 2> /dev/null
    dpkg-deb -x ./*.deb .
    rm ./*.deb; mv "$1.partial" "$1""#;

/// Its arguments are the root to fill, the kernel, the product's directory and the scenarios.
const ASSEMBLE: &str = r#"
    cd "$1"; mkdir -p bin sbin tools proc sys dev tmp run lb
    cp /bin/busybox bin/; for name in $(busybox --list); do [ -e "bin/$name" ] || ln -s busybox "bin/$name"; done
    ln -s ../bin/busybox sbin/modprobe
    for tool in ip tc ss nft bpftool ethtool setpriv unshare pgrep pkill wg ipset etcd kube-apiserver kube-proxy kubectl; do
        cp "$(command -v $tool)" tools/
    done
    cp "$(command -v xtables-nft-multi)" tools/
    for tool in iptables ip6tables; do for part in "" -save -restore; do ln -s xtables-nft-multi tools/$tool$part; done; done
    cp -L --parents -r /usr/lib/*/xtables /usr/lib/cni/bridge /usr/lib/cni/ptp /usr/lib/cni/host-local /etc/protocols .
    cp /bin/dash tools/sh
    cp "$3/apiserver-lb" "$3/lbctl" lb/; cp "$4" lb/scenarios
    strip lb/scenarios
    ldd tools/* lb/scenarios usr/lib/cni/* usr/lib/*/xtables/* 2> /dev/null | grep '^\s' | grep -o '/[^ ]*\.so[^ ]*' | sort -u | xargs cp --parents -t .
    modules=$(echo "$2"/lib/modules/* "$2"/usr/lib/modules/* | tr ' ' '\n' | grep -v '\*'); to=lib/modules/${modules##*/}
    mkdir -p "$to"; cp "$modules/modules.builtin" "$to/"
    wanted='/(lib|crypto|net/(sched|bridge|llc|802|8021q|netfilter|ipv[46]|tls|bonding|vxlan|wireguard))/'
    wanted="$wanted|/(veth|vrf|tun|dummy)[.]|crc32c"
    (cd "$modules"; find . -name '*.ko*' | grep -E "$wanted") |
        while read -r module; do cp "$modules/$module" "$to/"; done
    find "$to" -name '*.xz' -exec busybox unxz {} ';'
    busybox depmod -b . "${modules##*/}"
    chmod +x init; find . | busybox cpio -o -H newc > ../initramfs 2> /dev/null"#;

const PASSED: &str = "every scenario passed";

fn init(filter: Option<&str>) -> String {
    let all = format!(
        "scenarios {WITHOUT_CONNTRACK} && ! grep -E 'conntrack|ip_vs' /proc/modules && scenarios {WITH_CONNTRACK}"
    );
    let chosen = filter.map_or(all, |filter| format!("scenarios {filter}"));
    format!(
        r#"#!/bin/sh
export PATH=/tools:/bin:/sbin LB_BIN_DIR=/lb LB_IN_VM=yes
mount -t proc none /proc; mount -t sysfs none /sys; mount -t devtmpfs none /dev; mount -t cgroup2 none /sys/fs/cgroup
modprobe tun
uname -r
scenarios() {{ for name in "$@"; do /lb/scenarios --color=never --test-threads=1 "$name" > /tmp/out 2>&1; grep . /tmp/out; grep -q 'result: ok. [1-9]' /tmp/out || return; done; }}
{chosen} && echo {PASSED}
poweroff -f
"#
    )
}

pub fn test(version: &str, filter: Option<&str>, bin_dir: &Path) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "the virtual machine runs this machine's programs, which must be x86_64");
    let (kernel, dir) = (tools().join(format!("linux-{version}")), tempfile::tempdir()?);
    if !kernel.exists() {
        run(command("sh").args(["-ec", FETCH, "sh"]).arg(&kernel).arg(version))?;
    }
    let root = dir.path().join("root");
    fs::create_dir(&root)?;
    fs::write(root.join("init"), init(filter))?;
    run(command("sh").args(["-ec", ASSEMBLE, "sh"]).args([&root, &kernel, bin_dir, &test_program("scenarios")?]))?;
    let files = fs::read_dir(kernel.join("boot"))?.flatten().map(|file| file.path());
    let image = files.max().context("the package has no kernel")?;

    let mut qemu = command("timeout");
    qemu.args("2400 qemu-system-x86_64 -accel tcg -smp 2 -m 4G -nic none -nographic -no-reboot -kernel".split(' '))
        .arg(image);
    qemu.arg("-initrd")
        .arg(dir.path().join("initramfs"))
        .args(["-append", "console=ttyS0 quiet panic=-1 mitigations=off"]);
    let mut qemu = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut passed = false;
    for line in BufReader::new(qemu.stdout.take().context("qemu has no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        passed |= line == PASSED;
        // The firmware's lines would clear the terminal.
        if !line.contains('\x1b') && !line.is_empty() {
            println!("[Linux {version}] {line}");
        }
    }
    ensure!(qemu.wait()?.success() && passed, "the scenarios failed on Linux {version}");
    Ok(())
}
