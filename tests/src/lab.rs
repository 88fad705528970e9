//! What every lab has: a directory, a cgroup, a bpffs, a bridge, and a janitor that removes them whatever happens.

use std::{
    fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicUsize, Ordering},
};

use anyhow::{Context, Result, ensure};
use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, unshare},
    sys::resource::{Resource, getrlimit, setrlimit},
};

use crate::{Host, Process, pki::Authority};

/// Waits until the lab's process closes the pipe, which it does however it ends, even by SIGKILL. It kills only what
/// is in the lab's own cgroup.
const JANITOR: &str = r#"
trap '' INT TERM HUP
read -r _
for _ in $(seq 200); do
    [ -d "$1" ] || break
    echo 1 > "$1/cgroup.kill"
    find "$1" -depth -type d -exec rmdir {} + 2>/dev/null || sleep 0.05
done
# Beside cgroup v1, a kubelet has made the same cgroup in each hierarchy.
find /sys/fs/cgroup/*/"${1##*/}" -depth -type d -exec rmdir {} + 2>/dev/null
rm -rf "$2"
"#;

pub struct Lab {
    pub dir: PathBuf,
    pub cgroup: PathBuf,
    /// The namespace of the bridge.
    pub switch: Host,
    pub(crate) authority: Authority,
    janitor: Child,
    former_cgroup: PathBuf,
    next_node: AtomicUsize,
}

/// The root of the cgroup2 hierarchy, and this process's cgroup.
fn cgroups() -> Result<(PathBuf, PathBuf)> {
    let mounts = fs::read_to_string("/proc/self/mounts")?;
    let root =
        mounts.lines().map(|line| line.split(' ').collect::<Vec<_>>()).find(|fields| fields.get(2) == Some(&"cgroup2"));
    let own = fs::read_to_string("/proc/self/cgroup")?;
    let own = own.lines().find_map(|line| line.strip_prefix("0::/")).context("this process is in no cgroup2")?;
    let root = Path::new(root.context("the lab needs a cgroup2 mount")?[1]);
    Ok((root.into(), root.join(own)))
}

impl Lab {
    /// Call it before starting threads: only threads started afterwards see the lab's bpffs.
    pub fn new() -> Result<Self> {
        ensure!(nix::unistd::geteuid().is_root(), "the lab needs root; `cargo xtask` uses sudo for it");
        let (_, descriptors) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, descriptors, descriptors)?;
        let name = format!("lb-lab-{}-{:04x}", std::process::id(), fastrand::u16(..));
        let (dir, (root, former_cgroup)) = (std::env::temp_dir().join(&name), cgroups()?);
        // A kubelet needs controllers, which only a child of the root with no process of its own is sure to get.
        let cgroup = root.join(&name);
        let mut janitor = Command::new("sh");
        janitor.args(["-c", JANITOR, "janitor"]).args([&cgroup, &dir]).process_group(0);
        let janitor = janitor.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        fs::create_dir_all(cgroup.join("lab"))
            .with_context(|| format!("cannot create the cgroup {}", cgroup.display()))?;
        fs::write(cgroup.join("lab/cgroup.procs"), "0")?;
        fs::create_dir(&dir)?;
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o711))?;
        fs::create_dir(dir.join("bpf"))?;

        // The bpffs exists only in this mount namespace, so its pins end with the lab's processes.
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)?;
        mount(Some("bpf"), &dir.join("bpf"), Some("bpf"), MsFlags::empty(), Some("mode=711"))?;

        let switch = Host::new("switch", 1, "192.0.2.1", "2001:db8::1")?;
        switch.sh("ip link add br0 type bridge mcast_snooping 0; ip link set br0 address 02:00:00:00:00:01 up
                   ip addr add 192.0.2.1/24 dev br0; ip addr add 2001:db8::1/64 dev br0 nodad")?;
        let authority = Authority::new()?;
        fs::write(dir.join("ca.crt"), authority.pem())?;
        Ok(Self { dir, cgroup, switch, authority, janitor, former_cgroup, next_node: AtomicUsize::new(0) })
    }

    /// A machine on the bridge, at 192.0.2.`number` and 2001:db8::`number`.
    pub fn host(&self, name: &str, number: u8) -> Result<Host> {
        let host = Host::new(name, number, &format!("192.0.2.{number}"), &format!("2001:db8::{number}"))?;
        self.plug(&host)?;
        Ok(host)
    }

    /// Gives a host its `eth0`.
    pub fn plug(&self, host: &Host) -> Result<()> {
        let port = format!("port{}", host.number);
        let mac = format!("02:00:00:00:00:{:02x}", host.number);
        self.switch.sh(&format!(
            "ip link add {port} type veth peer name eth0 address {mac} netns {}; ip link set {port} master br0 up",
            host.path()
        ))?;
        host.sysctl("net/ipv6/conf/eth0/keep_addr_on_down", "1")?;
        host.sh(&format!(
            "ip addr add {}/24 dev eth0; ip addr add {}/64 dev eth0 nodad; ip link set eth0 up",
            host.v4, host.v6
        ))?;
        Ok(())
    }

    /// Numbers are used again, so this fails only if the node from 229 nodes ago is still there.
    pub fn node(&self, name: &str) -> Result<Host> {
        let number = 21 + self.next_node.fetch_add(1, Ordering::Relaxed) % 229;
        self.host(name, number as u8).context("cannot add a node to the lab's network")
    }

    /// A pod behind a node. The node masquerades it, unless `routed_from` names hosts that get a route to it instead.
    pub fn pod(&self, node: &Host, routed_from: &[&Host]) -> Result<Host> {
        let number = node.number;
        let pod = Host::new(
            &format!("{}-pod", node.name),
            number,
            &format!("203.0.113.{number}"),
            &format!("2001:db8:200::{number}"),
        )?;
        let (v4, v6) = (pod.v4, pod.v6);
        node.sysctl("net/ipv4/ip_forward", "1")?;
        node.sysctl("net/ipv6/conf/all/forwarding", "1")?;
        node.sh(&format!(
            "ip link add pod0 type veth peer name eth0 netns {}; ip addr add 203.0.113.254/32 dev pod0
             ip addr add fe80::1/64 dev pod0 nodad; ip link set pod0 up; ip route add {v4} dev pod0; ip route add {v6} dev pod0",
            pod.path()
        ))?;
        pod.sh(&format!(
            "ip addr add {v4}/32 dev eth0; ip addr add {v6}/128 dev eth0 nodad; ip link set eth0 up
             ip route add default via 203.0.113.254 dev eth0 onlink; ip -6 route add default via fe80::1 dev eth0"
        ))?;
        for host in routed_from {
            host.sh(&format!("ip route add {v4} via {}; ip route add {v6} via {}", node.v4, node.v6))?;
        }
        if routed_from.is_empty() {
            // With the rule that kube-proxy adds, which drops whatever conntrack finds out of place.
            node.sh("nft 'table inet cni {
                chain masq { type nat hook postrouting priority srcnat; iifname pod0 masquerade; }
                chain valid { type filter hook forward priority filter; ct state invalid drop; }
            }'")?;
        }
        Ok(pod)
    }

    /// Puts this thread, and whatever it starts from now on, ahead of other labs. It is for scenarios in which real
    /// programs have deadlines of their own.
    pub fn prioritize(&self) -> Result<()> {
        crate::output(Command::new("renice").args(["-n", "-15", "-p", &nix::unistd::gettid().to_string()])).map(drop)
    }

    pub fn spawn(&self, name: &str, command: &mut Command) -> Result<Process> {
        Process::spawn(command, &self.dir.join(format!("{name}.log")))
    }

    /// The cause comes last, since the end of a long output is what people and CI systems show.
    pub fn report(&self, error: &anyhow::Error) -> String {
        format!("{}--- the cause\n{error:#}", self.logs())
    }

    /// The end of each log.
    pub fn logs(&self) -> String {
        let mut paths: Vec<_> =
            fs::read_dir(&self.dir).into_iter().flatten().flatten().map(|file| file.path()).collect();
        paths
            .retain(|path| path.extension().is_some_and(|extension| extension == "log") && !path.ends_with("etcd.log"));
        paths.sort();
        let tail = |path: &PathBuf| {
            let text = String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
            let (lines, name) =
                (text.lines().collect::<Vec<_>>(), path.file_name().unwrap_or_default().to_string_lossy());
            let keep = if name.starts_with("agent") { 20 } else { 1 };
            let lines =
                lines[lines.len().saturating_sub(keep)..].iter().map(|line| line.chars().take(400).collect::<String>());
            format!("--- {name}\n{}\n", lines.collect::<Vec<_>>().join("\n"))
        };
        paths.iter().map(tail).collect()
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        let _ = umount2(&self.dir.join("bpf"), MntFlags::MNT_DETACH);
        // If this process cannot leave the cgroup, the janitor's turn comes when it exits.
        if fs::write(self.former_cgroup.join("cgroup.procs"), "0").is_ok() {
            let _ = self.janitor.wait();
        } else {
            std::mem::forget(self.janitor.stdin.take());
        }
    }
}
