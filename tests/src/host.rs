//! A network namespace. It has no name on the machine, so it ends with the last process and descriptor that hold it.

use std::{
    fs::File,
    net::{IpAddr, SocketAddr},
    os::{fd::AsRawFd, unix::process::CommandExt},
    path::PathBuf,
    process::Command,
    sync::Arc,
    thread::{self, JoinHandle},
};

use anyhow::{Result, anyhow};
use nix::sched::{CloneFlags, setns, unshare};

use crate::{Lab, PORT, output};

#[derive(Clone)]
pub struct Host {
    pub name: String,
    /// The last part of both of its addresses.
    pub number: u8,
    pub v4: IpAddr,
    pub v6: IpAddr,
    namespace: Arc<File>,
    /// The commands that it runs join this cgroup.
    cgroup: Option<PathBuf>,
}

impl Host {
    /// It has only its loopback interface.
    pub fn new(name: &str, number: u8, v4: &str, v6: &str) -> Result<Self> {
        let create = || {
            unshare(CloneFlags::CLONE_NEWNET)?;
            anyhow::Ok(File::open("/proc/thread-self/ns/net")?)
        };
        let namespace = thread::spawn(create).join().map_err(|_| anyhow!("cannot create a namespace"))??;
        let host = Self {
            name: name.into(),
            number,
            v4: v4.parse()?,
            v6: v6.parse()?,
            namespace: Arc::new(namespace),
            cgroup: None,
        };
        // A namespace inherits these from the machine.
        host.sysctl("net/ipv4/ip_forward", "0")?;
        host.sysctl("net/ipv4/conf/all/rp_filter", "1")?;
        host.sysctl("net/ipv6/conf/default/accept_dad", "0")?;
        host.sh("ip link set lo up")?;
        Ok(host)
    }

    /// The same host, whose commands run in a cgroup of this name, as a systemd unit's do.
    pub fn unit(&self, lab: &Lab, name: &str) -> Result<Self> {
        let cgroup = lab.cgroup.join(&self.name).join(name);
        std::fs::create_dir_all(&cgroup)?;
        Ok(Self { cgroup: Some(cgroup), ..self.clone() })
    }

    /// Where an apiserver on this host listens.
    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.v4, PORT)
    }

    pub fn address6(&self) -> SocketAddr {
        SocketAddr::new(self.v6, PORT)
    }

    /// A path by which other programs can enter the namespace.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.namespace.as_raw_fd())
    }

    #[expect(unsafe_code, reason = "entering a namespace between fork and exec has no safe form")]
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = match &self.cgroup {
            Some(cgroup) => {
                let mut shell = Command::new("sh");
                shell.args(["-ec", r#"echo 0 > "$0/cgroup.procs"; exec "$@""#]).arg(cgroup).arg(program);
                shell
            }
            None => Command::new(program),
        };
        let namespace = self.namespace.clone();
        // SAFETY: `setns` is one system call, and allocates nothing.
        unsafe { command.pre_exec(move || Ok(setns(&*namespace, CloneFlags::CLONE_NEWNET)?)) };
        for proxy in ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "KUBECONFIG"] {
            command.env_remove(proxy);
        }
        command
    }

    pub fn sh(&self, script: &str) -> Result<String> {
        output(self.command("sh").args(["-ec", script]))
    }

    /// Sets one of this namespace's own sysctls, which are all under `net/`.
    pub fn sysctl(&self, name: &str, value: &str) -> Result<()> {
        anyhow::ensure!(name.starts_with("net/"), "{name} is machine-wide");
        self.enter(|| Ok(std::fs::write(format!("/proc/sys/{name}"), value)?))
    }

    /// Runs `work` on a thread inside the namespace. Sockets made there stay in it.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let inside = || {
            setns(&*self.namespace, CloneFlags::CLONE_NEWNET)?;
            work()
        };
        thread::scope(|scope| crate::join(scope.spawn(inside)))
    }

    pub fn spawn<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>> {
        self.enter(|| Ok(thread::spawn(work)))
    }

    /// Everything about the namespace's network that an agent might change.
    pub fn snapshot(&self) -> Result<String> {
        self.sh(
            "ip -d link; ip addr; ip route show table all; ip -6 route show table all; ip neigh show nud permanent; \
                 ip rule; ip -6 rule; \
                 tc qdisc; bpftool net show",
        )
    }
}
