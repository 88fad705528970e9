//! A host with a disk of its own, on which a real containerd and kubelet run.
//!
//! It is a mount namespace in which `/etc`, `/opt`, `/usr/local`, `/var/lib` and `/sys/fs/bpf` are the machine's own,
//! so the shipped manifests work with their usual paths and change nothing outside.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use serde_json::{Value, json};

use crate::{Host, Lab, Process, User, agent::deny, eventually, oci, output, require};

/// Its arguments are the disk, the host name and the cgroup.
const BOOT: &str = r#"
hostname "$2"
for dir in etc opt usr/local; do
    mkdir -p "$1/upper/$dir" "$1/work/$dir"
    mount -t overlay -o "lowerdir=/$dir,upperdir=$1/upper/$dir,workdir=$1/work/$dir" overlay "/$dir"
done
mkdir -p "$1/lib"
mount --bind "$1/lib" /var/lib
mount -t tmpfs none /run
mount -t tmpfs none /var/log
mount -t bpf bpf /sys/fs/bpf
mkdir -p /etc/kubernetes/manifests /etc/kubernetes/ssl /var/lib/kubelet/pki
# kubelet would write these machine-wide settings. It gets plain files that already hold what it wants.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" > "$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --make-rshared /
lab=${3%/*}
for controller in $(cat "$lab/cgroup.controllers"); do
    for dir in "$lab" "$3"; do echo "+$controller" > "$dir/cgroup.subtree_control"; done
done
for hierarchy in $(awk '$3 == "cgroup" { print $2 }' /proc/self/mounts); do
    for dir in "$hierarchy/${lab##*/}" "$hierarchy/${lab##*/}/$2"; do
        mkdir -p "$dir"
        for file in cpuset.cpus cpuset.mems; do [ ! -e "$dir/$file" ] || cat "$hierarchy/$file" > "$dir/$file"; done
    done
done
echo booted
exec sleep infinity
"#;

const CONTAINERD: &str = r#"
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/busybox:lab"
restrict_oom_score_adj = true
disable_apparmor = true
"#;

pub struct Machine<'a> {
    pub lab: &'a Lab,
    pub host: Host,
    /// Holds everything that runs on it.
    cgroup: PathBuf,
    /// Creating a map fails with EACCES in its containers, as it does under SELinux.
    pub denies_bpf: bool,
    disk: PathBuf,
    /// The first holds the namespaces.
    processes: Vec<Process>,
}

impl Lab {
    /// The paths and contents of the files that a node has once it has joined through `server`, and of `admin.conf`.
    pub fn node_credentials(&self, name: &str, server: &str) -> Result<[(&'static str, String); 4]> {
        let leaf = self.authority.issue(&format!("system:node:{name}"), "system:nodes", &[], false)?;
        let (ca, pem) = ("/etc/kubernetes/ssl/ca.crt", "/var/lib/kubelet/pki/kubelet-client-current.pem");
        let mut admin: Value = serde_json::from_slice(&fs::read(self.kubeconfig(User::Admin, crate::LOOPBACK_VIP)?)?)?;
        admin["clusters"][0]["cluster"] = json!({"server": format!("https://{server}"), "certificate-authority": ca});
        let mut kubelet = admin.clone();
        kubelet["users"][0]["user"] = json!({"client-certificate": pem, "client-key": pem});
        Ok([
            (ca, self.authority.pem()),
            (pem, leaf.certificate.pem() + &leaf.key.serialize_pem()),
            ("/etc/kubernetes/admin.conf", admin.to_string()),
            ("/etc/kubernetes/kubelet.conf", kubelet.to_string()),
        ])
    }
}

impl<'a> Machine<'a> {
    /// A machine that is on, with kubelet's credentials for `server`, and nothing running yet.
    pub fn new(lab: &'a Lab, host: Host, server: &str) -> Result<Self> {
        let (disk, cgroup) = (lab.dir.join(format!("{}-disk", host.name)), lab.cgroup.join(&host.name));
        fs::create_dir(&disk)?;
        mount(Some("disk"), &disk, Some("tmpfs"), MsFlags::empty(), None::<&str>)?;
        let mut machine = Self { lab, host, cgroup, denies_bpf: false, disk, processes: Vec::new() };
        machine.power_on()?;

        for (path, contents) in lab.node_credentials(&machine.host.name, server)? {
            machine.write(path, contents)?;
        }
        Ok(machine)
    }

    fn power_on(&mut self) -> Result<()> {
        fs::create_dir_all(self.cgroup.join("system"))?;
        let mut boot = self.host.command("unshare");
        boot.args(["--mount", "--uts", "sh", "-ec", BOOT, "sh"]).arg(&self.disk).arg(&self.host.name).arg(&self.cgroup);
        let mut init = self.lab.spawn(&format!("boot-{}", self.host.name), &mut boot)?;
        eventually("it to boot", || require!(init.log().contains("booted") || !init.is_running(), "it has not"))?;
        ensure!(init.is_running(), "{} did not boot: {}", self.host.name, init.log());
        let (procs, id) = (self.cgroup.join("system/cgroup.procs"), init.id());
        let script = format!("#!/bin/sh -e\necho $$ > {}\nexec nsenter -t {id} -m -n -u \"$@\"\n", procs.display());
        for (name, script) in [
            ("enter", script),
            ("ssh", format!("#!/bin/sh\nshift $(($# - 1))\nexec {} sh -c \"$1\"\n", self.script("enter").display())),
        ] {
            fs::write(self.script(name), script)?;
            fs::set_permissions(self.script(name), fs::Permissions::from_mode(0o755))?;
        }
        self.processes = vec![init];
        Ok(())
    }

    /// `enter` runs its arguments on the machine, and `ssh` its last argument, as ssh would for Ansible.
    pub fn script(&self, name: &str) -> PathBuf {
        self.disk.join(name)
    }

    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = self.host.command("sh");
        command.arg("-e").arg(self.script("enter")).arg(program);
        command
    }

    pub fn sh(&self, script: &str) -> Result<String> {
        output(self.command("sh").args(["-ec", script]))
    }

    /// One of the machine's files, as this process reaches it.
    pub fn path(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.processes[0].id()).into()
    }

    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        fs::write(self.path(path), contents).with_context(|| format!("cannot write {path} on {}", self.host.name))
    }

    pub fn import(&self, archive: &Path) -> Result<()> {
        output(self.command("ctr").args(["--namespace=k8s.io", "images", "import"]).arg(archive)).map(drop)
    }

    pub fn start_containerd(&mut self) -> Result<()> {
        self.write("/etc/containerd.toml", CONTAINERD)?;
        let mut containerd = self.command("containerd");
        if self.denies_bpf {
            const BPF_MAP_CREATE: u64 = 0;
            deny(&mut containerd, libc::SYS_bpf, Some(BPF_MAP_CREATE), libc::EACCES)?;
        }
        let containerd = self
            .lab
            .spawn(&format!("containerd-{}", self.host.name), containerd.arg("--config=/etc/containerd.toml"))?;
        containerd.wait_for_log("successfully booted")?;
        self.processes.push(containerd);
        let sandbox = self.disk.join("busybox.tar");
        fs::write(
            &sandbox,
            oci::image("localhost/busybox:lab", Path::new("/bin/busybox"), &[], &["sleep", "infinity"])?,
        )?;
        self.import(&sandbox)
    }

    pub fn start_kubelet(&mut self) -> Result<()> {
        let lab = self.lab.cgroup.file_name().unwrap_or_default().display();
        let thresholds = json!({"memory.available": "0%", "nodefs.available": "0%", "imagefs.available": "0%"});
        let config = json!({"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
            "staticPodPath": "/etc/kubernetes/manifests", "cgroupDriver": "cgroupfs", "cgroupRoot": format!("/{lab}/{}", self.host.name),
            "enforceNodeAllocatable": [], "evictionHard": thresholds, "imageGCHighThresholdPercent": 100, "failSwapOn": false,
            "failCgroupV1": false, "makeIPTablesUtilChains": false, "oomScoreAdj": 0, "volumePluginDir": "/var/lib/kubelet/volumes",
            "authentication": {"x509": {"clientCAFile": "/etc/kubernetes/ssl/ca.crt"}}});
        self.write("/etc/kubelet.json", config.to_string())?;
        let mut kubelet = self.command("kubelet");
        kubelet
            .args(["--config=/etc/kubelet.json", "--kubeconfig=/etc/kubernetes/kubelet.conf"])
            .arg(format!("--node-ip={}", self.host.v4));
        self.processes.push(self.lab.spawn(&format!("kubelet-{}", self.host.name), &mut kubelet)?);
        Ok(())
    }

    /// Pulls the plug, which takes its bpffs and all that was pinned there, and starts containerd again.
    pub fn reboot(&mut self) -> Result<()> {
        fs::write(self.cgroup.join("cgroup.kill"), "1")?;
        self.processes.clear();
        eventually("its kernel state to be gone", || {
            let programs = self.host.sh(&format!("bpftool cgroup show {}", self.lab.cgroup.display()))?;
            let events = fs::read_to_string(self.cgroup.join("cgroup.events"))?;
            require!(programs.trim().is_empty() && events.contains("populated 0"), "{programs}{events}")
        })?;
        self.power_on()?;
        self.start_containerd()
    }

    /// What `lbctl` prints as JSON on the machine, whatever its exit code.
    pub fn lbctl(&self, arguments: &str) -> Result<Value> {
        let mut lbctl = self.command(crate::built("lbctl")?);
        let output =
            lbctl.args(["--pin-dir=/sys/fs/bpf/apiserver-lb", "-o", "json"]).args(arguments.split(' ')).output()?;
        serde_json::from_slice(&output.stdout).with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())
    }

    /// Waits for its agent to be ready, with the first VIP on a dataplane and in a state.
    pub fn wait_vip(&self, dataplane: &str, state: &str) -> Result<Value> {
        eventually(&format!("the VIP on {} to be {state} on {dataplane}", self.host.name), || {
            let status = self.lbctl("status")?;
            let vip = &status["vips"][0];
            ensure!(status["ready"] == true && vip["dataplane"] == dataplane && vip["state"] == state, "{status}");
            Ok(status)
        })
    }
}
