//! A machine on this kernel: systemd as the first process of its own namespaces, with its own cgroup root and bpffs.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use nix::mount::{MntFlags, MsFlags, mount, umount2};

use super::{Console, WORK_DIR, made, stage_work_dir};
use crate::{Host, Lab, Process, eventually, output, require};

/// With these a machine could change the kernel for all the others.
const DENIED_CAPABILITIES: &str = "-audit_control,-mac_admin,-sys_module,-sys_rawio,-sys_time,-syslog,-wake_alarm";

/// Its arguments are the machine's cgroup and that cgroup's path below the root of each hierarchy.
const CUT_POWER: &str = r#"
    echo 1 > "$1/cgroup.kill"
    grep -q 'populated 0' "$1/cgroup.events"
    for dir in /sys/fs/cgroup/*/"$2" "$1"; do [ ! -d "$dir" ] || find "$dir" -depth -type d -exec rmdir {} +; done"#;

pub struct SystemdMachine<'a> {
    lab: &'a Lab,
    pub name: String,
    /// The last part of its address.
    pub number: u8,
    disk: PathBuf,
    running: Option<Running>,
}

struct Running {
    host: Host,
    /// This is systemd's process id as we see it.
    init: String,
    _parent: Process,
}

impl<'a> SystemdMachine<'a> {
    pub fn boot(lab: &'a Lab, name: &str, number: u8) -> Result<Self> {
        let disk = lab.dir.join(format!("{name}-disk"));
        fs::create_dir(&disk)?;
        mount(Some("disk"), &disk, Some("tmpfs"), MsFlags::empty(), None::<&str>)?;
        let mut machine = Self { lab, name: name.into(), number, disk, running: None };
        machine.power_on()?;
        stage_work_dir(&machine.path(WORK_DIR)?)?;
        Ok(machine)
    }

    fn cgroup(&self) -> PathBuf {
        self.lab.cgroup.join(&self.name)
    }

    /// Returns once systemd has finished the boot.
    pub fn power_on(&mut self) -> Result<()> {
        let host = self.lab.host(&self.name, self.number)?;
        host.sysctl("net/ipv4/ip_forward", "1")?;
        host.sh("ip route add default via 192.0.2.1")?;
        let mut boot = host.command("unshare");
        boot.args(["--mount", "--uts", "--ipc", "--pid", "--kill-child"])
            .env("DENIED_CAPABILITIES", DENIED_CAPABILITIES);
        boot.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("machines/boot.sh"));
        boot.args([&made("LB_MACHINE_DIR")?.join("root"), &self.disk, &self.cgroup()]);
        let mut parent = self.lab.spawn(&format!("boot-{}", self.name), &mut boot)?;
        // Until then the process still has this machine's root, in which no command may be run.
        let init = eventually("systemd to start", || {
            let init = fs::read_to_string(format!("/proc/{0}/task/{0}/children", parent.id()))?.trim().to_owned();
            let is_systemd = fs::read_to_string(format!("/proc/{init}/comm")).is_ok_and(|name| name == "systemd\n");
            ensure!(is_systemd || !parent.is_running(), "it has not");
            Ok(is_systemd.then_some(init))
        })?;
        let init = init.with_context(|| format!("{} did not boot: {}", self.name, parent.log()))?;
        self.running = Some(Running { host, init, _parent: parent });
        eventually(&format!("{} to boot", self.name), || {
            let state = self.sh("systemctl is-system-running || true")?;
            require!(["running", "degraded"].contains(&state.trim()), "{state}")
        })
    }

    /// Nothing is heard of it afterwards, and all that was in its memory is lost.
    pub fn cut_power(&mut self) -> Result<()> {
        let running = self.running.take().context("the machine is off")?;
        self.lab.switch.sh(&format!("ip link del port{}", running.host.number))?;
        let below_root = Path::new(self.lab.cgroup.file_name().unwrap_or_default()).join(&self.name);
        eventually("its processes to end", || {
            output(Command::new("sh").args(["-ec", CUT_POWER, "sh"]).args([&self.cgroup(), &below_root])).map(drop)
        })
    }

    pub fn reboot(&mut self) -> Result<()> {
        self.cut_power()?;
        self.power_on()
    }

    fn running(&self) -> Result<&Running> {
        self.running.as_ref().with_context(|| format!("{} is off", self.name))
    }

    /// One of the machine's files, as this process reaches it.
    pub fn path(&self, path: &str) -> Result<PathBuf> {
        Ok(format!("/proc/{}/root{path}", self.running()?.init).into())
    }

    fn command(&self, script: &str) -> Result<Command> {
        let (Running { host, init, .. }, login) = (self.running()?, self.cgroup().join("login"));
        let mut command = host.command("sh");
        command.args(["-ec", r#"mkdir -p "$1"; echo 0 > "$1/cgroup.procs"; shift; exec "$@""#, "sh"]).arg(login);
        command.args(["nsenter", "--target", init, "--mount", "--uts", "--ipc", "--pid", "--cgroup"]);
        command.args(["/usr/bin/env", "-i", "HOME=/root", "PATH=/usr/local/bin:/usr/sbin:/usr/bin"]);
        command.args(["KUBECONFIG=/etc/kubernetes/admin.conf", "setpriv", "--bounding-set", DENIED_CAPABILITIES]);
        command.args(["bash", "-eo", "pipefail", "-c", &format!("mkdir -p {WORK_DIR}; cd {WORK_DIR}\n{script}")]);
        Ok(command)
    }

    pub fn import(&self, archive: &Path) -> Result<()> {
        output(self.command("ctr --namespace k8s.io images import -")?.stdin(File::open(archive)?)).map(drop)
    }
}

impl Console for SystemdMachine<'_> {
    fn sh(&self, script: &str) -> Result<String> {
        let result = self.command(script)?.output()?;
        let [out, err] = [&result.stdout, &result.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
        ensure!(
            result.status.success(),
            "on {}, `{}` ended with {}: {out}{err}",
            self.name,
            script.trim(),
            result.status
        );
        Ok(out)
    }
}

impl Drop for SystemdMachine<'_> {
    /// The agent's log is kept for a failure's report.
    fn drop(&mut self) {
        if let Ok(log) = self.sh("journalctl -qu apiserver-lb; cat /var/log/pods/*_apiserver-lb*/*/*.log || true") {
            let _ = fs::write(self.lab.dir.join(format!("agent-{}.log", self.name)), log);
        }
        let _ = self.cut_power();
        let _ = umount2(&self.disk, MntFlags::MNT_DETACH);
    }
}
