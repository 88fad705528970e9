//! Real client-go clients.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use crate::{DEADLINE, FROM_ETCD, Host, Lab, Process, User, client::http_get_within, eventually};

/// `kubectl proxy`: one long-lived HTTP/2 connection, as kubelet has.
pub struct KubectlProxy {
    host: Host,
    pub address: SocketAddr,
    _process: Process,
}

impl KubectlProxy {
    pub fn start(lab: &Lab, host: &Host, server: SocketAddr) -> Result<Self> {
        let process =
            lab.spawn(&format!("kubectl-{}", host.name), lab.kubectl(host, server)?.args(["proxy", "--port=0"]))?;
        let port = eventually("kubectl proxy to listen", || {
            Ok(process
                .log()
                .split_once("127.0.0.1:")
                .map(|(_, rest)| rest.trim().parse::<u16>())
                .ok_or(std::fmt::Error)??)
        })?;
        let proxy = Self { host: host.clone(), address: (Ipv4Addr::LOCALHOST, port).into(), _process: process };
        proxy.until_success().map(|_| proxy)
    }

    /// Asks, one request at a time, until one succeeds, and gives the time at which it did.
    pub fn until_success(&self) -> Result<Instant> {
        self.succeeds_within(DEADLINE)?.with_context(|| format!("no request succeeded on {}", self.host.name))
    }

    pub fn succeeds_within(&self, limit: Duration) -> Result<Option<Instant>> {
        self.host.enter(|| {
            let started = Instant::now();
            while let Some(left) = limit.checked_sub(started.elapsed()) {
                if matches!(http_get_within(self.address, FROM_ETCD, left), Ok((200, _))) {
                    return Ok(Some(Instant::now()));
                }
                std::thread::sleep(Duration::from_millis(10));
            }
            Ok(None)
        })
    }
}

/// kube-scheduler's informers, which hold idle watches and log each list and watch.
pub struct Informers {
    process: Process,
    lists: usize,
    /// How many watches it holds.
    watches: usize,
}

impl Informers {
    pub fn start(lab: &Lab, host: &Host, server: SocketAddr) -> Result<Self> {
        Self::start_with(&["--leader-elect=false"], lab, host, server)
    }

    /// It listens on kubelet's port, by which the agent takes it for kubelet.
    pub fn start_as_kubelet(lab: &Lab, host: &Host, server: SocketAddr) -> Result<Self> {
        Self::start_with(&["--leader-elect=false", "--secure-port=10250"], lab, host, server)
    }

    /// A scheduler with the default leader election, on a Lease of its own.
    pub fn start_leading(lab: &Lab, host: &Host, server: SocketAddr) -> Result<Self> {
        let lease = format!("--leader-elect-resource-name=scheduler-{:08x}", fastrand::u32(..));
        let mut scheduler = Self::start_with(&[&lease], lab, host, server)?;
        ensure!(scheduler.keeps_lease()?, "the scheduler ended at once");
        Ok(scheduler)
    }

    /// Waits until it has renewed its Lease twice more, or has ended for want of it.
    pub fn keeps_lease(&mut self) -> Result<bool> {
        let is_renewal = |line: &&str| ["PUT", "/leases/", "200 OK"].iter().all(|part| line.contains(part));
        let renewals = |process: &Process| process.log().lines().filter(is_renewal).count();
        let goal = renewals(&self.process) + 2;
        eventually("the Lease to be renewed or lost", || {
            let is_running = self.process.is_running();
            ensure!(!is_running || renewals(&self.process) >= goal, "it is neither");
            Ok(is_running)
        })
    }

    fn start_with(flags: &[&str], lab: &Lab, host: &Host, server: SocketAddr) -> Result<Self> {
        let mut command = host.command("kube-scheduler");
        command
            .arg("--secure-port=0")
            .args(flags)
            .args(["-v=6", "--kubeconfig"])
            .arg(lab.kubeconfig(User::Admin, server)?);
        let mut informers =
            Self { process: lab.spawn(&format!("informers-{}", host.name), &mut command)?, lists: 0, watches: 0 };
        informers.process.wait_for_log("Handlers synced")?;
        eventually("each informer to watch", || {
            crate::require!(informers.count_watches() >= informers.count_lists(), "some do not")
        })?;
        // client-go takes a watch that ends within a second for a failure, and lists again whatever ended it.
        std::thread::sleep(Duration::from_millis(1500));
        (informers.lists, informers.watches) = (informers.count_lists(), informers.count_watches());
        ensure!(informers.lists > 10, "the scheduler's log shows only {} lists", informers.lists);
        Ok(informers)
    }

    fn count_lists(&self) -> usize {
        self.process.log().matches("Listing and watching").count()
    }

    fn count_watches(&self) -> usize {
        self.process.log().lines().filter(|line| line.contains("watch=true") && line.contains("200 OK")).count()
    }

    /// Waits until every watch has been opened a second time, and gives the time at which that was seen.
    pub fn until_rewatched(&self) -> Result<Instant> {
        let some = || format!("{} of {} watches resumed", self.count_watches() - self.watches, self.watches);
        self.rewatches_within(DEADLINE).with_context(some)
    }

    pub fn rewatches_within(&self, limit: Duration) -> Option<Instant> {
        let started = Instant::now();
        while self.count_watches() < 2 * self.watches {
            if started.elapsed() > limit {
                return None;
            }
            std::thread::sleep(Duration::from_millis(25));
        }
        Some(Instant::now())
    }

    pub fn relists(&self) -> usize {
        self.count_lists() - self.lists
    }
}
