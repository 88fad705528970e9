//! The product, run on a lab host and always confined to the lab's cgroup, bpffs and directory.

use std::{
    collections::BTreeMap,
    fmt,
    net::SocketAddr,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Command, Output},
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};
use serde_json::Value;

use crate::{Host, LOOPBACK_VIP, Lab, PACKET_VIP, Process, User, eventually, http_get};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dataplane {
    Socket,
    Packet,
    Proxy,
}

impl Dataplane {
    pub const ALL: [Self; 3] = [Self::Socket, Self::Packet, Self::Proxy];
    pub const EBPF: [Self; 2] = [Self::Socket, Self::Packet];

    pub fn vip(self) -> SocketAddr {
        if self == Self::Packet { PACKET_VIP } else { LOOPBACK_VIP }
    }
}

impl fmt::Display for Dataplane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug)]
pub enum Restriction {
    /// seccomp answers `bpf(2)` with this errno.
    DenyBpf(i32),
    /// The same only for loading BTF.
    DenyBtf(i32),
    /// Only these capabilities, by the names that `setpriv` uses.
    Capabilities(&'static [&'static str]),
    /// A shell command that runs first, in a mount namespace of the agent's own.
    After(String),
    /// The same, and the agent cannot install a seccomp filter of its own.
    WithoutSeccompAfter(String),
}

/// Makes a system call fail in a command and all that it starts: each time, or when its first argument is `first`.
#[expect(unsafe_code, reason = "a seccomp filter must be installed between fork and exec")]
pub(crate) fn deny(command: &mut Command, call: libc::c_long, first: Option<u64>, errno: i32) -> Result<()> {
    let rule =
        |value| SeccompRule::new(vec![SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value)?]);
    let rules = Vec::from_iter(first.map(rule).transpose()?);
    let (rules, arch) = ([(call, rules)].into(), std::env::consts::ARCH.try_into()?);
    let filter: BpfProgram =
        SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Errno(errno as u32), arch)?.try_into()?;
    // SAFETY: applying a compiled filter makes two system calls, and allocates nothing.
    unsafe {
        command.pre_exec(move || seccompiler::apply_filter(&filter).map_err(|_| std::io::Error::last_os_error()))
    };
    Ok(())
}

/// Where `cargo xtask` has put the product and its packages.
pub fn built(name: &str) -> Result<PathBuf> {
    let dir = std::env::var_os("LB_BIN_DIR").context("LB_BIN_DIR is not set; run this through `cargo xtask`")?;
    Ok(PathBuf::from(dir).join(name))
}

pub struct Agent<'a> {
    pub lab: &'a Lab,
    pub host: Host,
    pub vips: Vec<SocketAddr>,
    pub flags: Vec<String>,
    pub restriction: Option<Restriction>,
    pub cgroup: PathBuf,
    pub pin_dir: PathBuf,
    pub state_dir: PathBuf,
    /// Where the two programs are.
    pub bin_dir: PathBuf,
    pub process: Option<Process>,
}

impl Lab {
    /// An agent that is not yet started. With no VIPs it serves the default ones.
    pub fn agent(&self, host: &Host, vips: &[SocketAddr], seeds: &[SocketAddr]) -> Result<Agent<'_>> {
        Ok(Agent {
            lab: self,
            host: host.clone(),
            vips: vips.into(),
            flags: seeds.iter().map(|seed| format!("--backend={seed}")).collect(),
            restriction: None,
            cgroup: self.cgroup.clone(),
            pin_dir: self.dir.join("bpf").join(&host.name),
            state_dir: self.dir.join(format!("{}-state", host.name)),
            bin_dir: built("")?,
            process: None,
        })
    }

    /// An agent on a new node, held to one dataplane.
    pub fn agent_on(&self, dataplane: Dataplane, seeds: &[SocketAddr]) -> Result<Agent<'_>> {
        let agent =
            self.agent(&self.node(&format!("{dataplane}{:x}", fastrand::u16(..)))?, &[dataplane.vip()], seeds)?;
        Ok(agent.flag(if dataplane == Dataplane::Proxy { "--dataplane=proxy" } else { "--dataplane=ebpf" }))
    }
}

impl Agent<'_> {
    pub fn flag(mut self, flag: &str) -> Self {
        self.flags.push(flag.into());
        self
    }

    /// Credentials whose server is the VIP, as a node's are.
    pub fn user(self, user: User) -> Result<Self> {
        let path = self.lab.kubeconfig(user, self.vip())?;
        Ok(self.flag(&format!("--kubeconfig={}", path.display())))
    }

    /// As the chart runs it with no values: with a service account, which has the rights of [`User::Agent`].
    pub fn as_in_the_chart(self) -> Self {
        let (account, dir) = ("/var/run/secrets/kubernetes.io/serviceaccount", self.lab.dir.display());
        let script = format!(
            "mount -t tmpfs none /run; mkdir -p {account}; cp {dir}/ca.crt {account}; echo agent-token > {account}/token; export APISERVER_LB_INSTANCE=apiserver-lb"
        );
        self.flag("--intercept=auto").flag("--calico-configmap=never").restricted(Restriction::After(script))
    }

    /// Waits for kubelet to be in a state, and gives the reason.
    pub fn wait_kubelet(&self, state: &str) -> Result<String> {
        eventually(&format!("the kubelet of {} to be {state}", self.host.name), || {
            let status = self.json("status")?;
            ensure!(status["clients"]["kubelet"] == state, "{} {}", status["clients"], status["endpoints"]);
            Ok(status["clients"]["reason"].as_str().unwrap_or_default().into())
        })
    }

    pub fn restricted(mut self, restriction: Restriction) -> Self {
        self.restriction = Some(restriction);
        self
    }

    pub fn vip(&self) -> SocketAddr {
        self.vips.first().copied().unwrap_or(LOOPBACK_VIP)
    }

    fn command(&self, program: &str, restriction: Option<&Restriction>) -> Result<Command> {
        let program = self.bin_dir.join(program);
        let mut command = match restriction {
            Some(Restriction::Capabilities(kept)) => {
                let set = kept.iter().fold("-all".to_owned(), |set, name| format!("{set},+{name}"));
                let mut command = self.host.command("setpriv");
                command.args(["--inh-caps=-all", &format!("--bounding-set={set}")]).arg(program);
                command
            }
            Some(Restriction::After(script) | Restriction::WithoutSeccompAfter(script)) => {
                let mut command = self.host.command("unshare");
                command.args(["--mount", "sh", "-ec", &format!("{script}; exec \"$@\""), "sh"]).arg(program);
                command
            }
            _ => self.host.command(program),
        };
        match restriction {
            Some(&Restriction::DenyBpf(errno)) => deny(&mut command, libc::SYS_bpf, None, errno)?,
            Some(&Restriction::DenyBtf(errno)) => {
                const BPF_BTF_LOAD: u64 = 18;
                deny(&mut command, libc::SYS_bpf, Some(BPF_BTF_LOAD), errno)?;
            }
            Some(Restriction::WithoutSeccompAfter(_)) => {
                deny(&mut command, libc::SYS_prctl, Some(libc::PR_SET_SECCOMP as u64), libc::EINVAL)?;
            }
            _ => {}
        }
        command.current_dir(&self.lab.dir);
        Ok(command)
    }

    fn dirs(&self) -> [String; 2] {
        [format!("--pin-dir={}", self.pin_dir.display()), format!("--state-dir={}", self.state_dir.display())]
    }

    fn settings(&self) -> Vec<String> {
        let vips = self.vips.iter().map(|vip| format!("--vip={vip}"));
        vips.chain([format!("--cgroup={}", self.cgroup.display())])
            .chain(self.dirs())
            .chain(self.flags.clone())
            .collect()
    }

    /// Starts the process, and waits for nothing.
    pub fn launch(&mut self) -> Result<()> {
        let mut command = self.command("apiserver-lb", self.restriction.as_ref())?;
        self.process =
            Some(self.lab.spawn(&format!("agent-{}", self.host.name), command.arg("run").args(self.settings()))?);
        Ok(())
    }

    pub fn start(&mut self) -> Result<()> {
        self.launch()?;
        self.wait_ready()
    }

    pub fn started(mut self) -> Result<Self> {
        self.start().map(|()| self)
    }

    pub fn wait_ready(&mut self) -> Result<()> {
        let running = eventually(&format!("the agent on {} to be ready", self.host.name), || {
            let running = self.process.as_mut().is_some_and(Process::is_running);
            let (status, body) = if running { self.http("/readyz")? } else { (200, String::new()) };
            ensure!(status == 200, "{body}");
            Ok(running)
        })?;
        ensure!(running, "the agent ended: {}", self.log());
        Ok(())
    }

    pub fn stop(&mut self, signal: Signal) -> Result<()> {
        let mut process = self.process.take().context("the agent is not running")?;
        process.signal(signal)?;
        let status = process.wait()?;
        ensure!(signal == Signal::SIGKILL || status.success(), "the agent ended with {status}");
        Ok(())
    }

    pub fn process(&self) -> Result<&Process> {
        self.process.as_ref().context("the agent is not running")
    }

    pub fn log(&self) -> String {
        self.process.as_ref().map(Process::log).unwrap_or_default()
    }

    pub fn http(&self, path: &str) -> Result<(u16, String)> {
        self.host.enter(|| http_get(([127, 0, 0, 1], 6480).into(), path))
    }

    /// The sum of the series that start with `prefix`, after `apiserver_lb_`.
    pub fn metric(&self, prefix: &str) -> Result<f64> {
        let (_, text) = self.http("/metrics")?;
        let lines: Vec<_> = text.lines().filter(|line| line.starts_with(&format!("apiserver_lb_{prefix}"))).collect();
        ensure!(!lines.is_empty(), "there is no metric {prefix}");
        lines.iter().map(|line| Ok(line.rsplit(' ').next().unwrap_or_default().parse::<f64>()?)).sum()
    }

    pub fn lbctl_command(&self, args: &str) -> Result<Command> {
        let mut command = self.command("lbctl", None)?;
        command.args(self.dirs()).args(args.split_whitespace());
        Ok(command)
    }

    /// `lbctl` under the agent's own restriction.
    pub fn restricted_lbctl_command(&self, args: &str) -> Result<Command> {
        let mut command = self.command("lbctl", self.restriction.as_ref())?;
        command.args(self.dirs()).args(args.split_whitespace());
        Ok(command)
    }

    /// Fails unless `lbctl` exits with 0.
    pub fn lbctl(&self, args: &str) -> Result<String> {
        crate::output(&mut self.lbctl_command(args)?)
    }

    /// What `lbctl` prints as JSON, whatever its exit code.
    pub fn json(&self, args: &str) -> Result<Value> {
        let output = self.lbctl_command(args)?.args(["-o", "json"]).output()?;
        serde_json::from_slice(&output.stdout).with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())
    }

    /// `lbctl doctor`, with the agent's own flags and restriction.
    pub fn doctor(&self, output: &str) -> Result<Output> {
        Ok(self
            .command("lbctl", self.restriction.as_ref())?
            .args(["doctor", "-o", output])
            .args(self.settings())
            .output()?)
    }

    /// Each backend's row of `lbctl backends`.
    pub fn backends(&self) -> Result<BTreeMap<SocketAddr, Value>> {
        let rows = self.json("backends")?["backends"].as_array().cloned().context("no backends")?;
        rows.into_iter().map(|row| Ok((row["address"].as_str().unwrap_or_default().parse()?, row))).collect()
    }

    pub fn wait_state(&self, backend: SocketAddr, state: &str) -> Result<()> {
        eventually(&format!("{backend} to be {state} on {}", self.host.name), || {
            let backends = self.backends()?;
            crate::require!(
                backends.get(&backend).is_some_and(|row| row["state"] == state),
                "{:?}",
                backends.get(&backend)
            )
        })
    }

    pub fn wait_all_ready(&self, backends: &[SocketAddr]) -> Result<()> {
        backends.iter().try_for_each(|&backend| self.wait_state(backend, "ready"))
    }

    /// Waits for the first VIP to be on a dataplane and in a state, and gives its reason.
    pub fn wait_vip(&self, dataplane: &str, state: &str) -> Result<String> {
        eventually(&format!("the VIP on {} to be {state} on {dataplane}", self.host.name), || {
            let vip = self.json("status")?["vips"][0].take();
            ensure!(vip["dataplane"] == dataplane && vip["state"] == state, "{vip}");
            Ok(vip["reason"].as_str().unwrap_or_default().into())
        })
    }

    /// Runs `open` while only one backend takes new connections.
    pub fn steered<T>(&self, to: SocketAddr, open: impl FnOnce() -> Result<T>) -> Result<T> {
        self.wait_state(to, "ready")?;
        let others: Vec<_> = self.backends()?.into_keys().filter(|&backend| backend != to).collect();
        others.iter().try_for_each(|other| self.lbctl(&format!("drain {other}")).map(drop))?;
        let result = open();
        others.iter().try_for_each(|other| self.lbctl(&format!("undrain {other}")).map(drop))?;
        result
    }

    pub fn connect(&self) -> Result<crate::Connection> {
        self.lab.connect(&self.host, self.vip())
    }

    /// How many of `count` connections, held at the same time, each backend gets, by [`Host::number`].
    pub fn spread(&self, count: usize) -> Result<BTreeMap<u8, usize>> {
        let mut spread = BTreeMap::new();
        self.lab
            .connect_many(&self.host, self.vip(), count)?
            .iter()
            .for_each(|c| *spread.entry(c.backend).or_default() += 1);
        Ok(spread)
    }
}
