//! A node with one way of reaching the backends.

use std::{net::SocketAddr, thread::sleep, time::Duration};

use anyhow::{Context, Result, ensure};
use lb_lab::{
    Agent, Cluster, Connection, Dataplane, FLOATING_VIP, Host, Incumbent, LOOPBACK_VIP, Lab, Process, User, eventually,
    require,
};

pub struct Contestant<'a> {
    pub name: String,
    pub host: Host,
    pub address: SocketAddr,
    pub agent: Option<Agent<'a>>,
    incumbent: Option<Process>,
}

impl<'a> Contestant<'a> {
    /// A new node that connects straight to `address`.
    pub fn plain(lab: &Lab, name: &str, address: SocketAddr) -> Result<Self> {
        Ok(Self::on_host(name, lab.node("node")?, address))
    }

    pub fn on_host(name: &str, host: Host, address: SocketAddr) -> Self {
        Self { name: name.into(), host, address, agent: None, incumbent: None }
    }

    pub fn ours(name: impl ToString, agent: Agent<'a>, backends: &[SocketAddr]) -> Result<Self> {
        let agent = agent.started()?;
        agent.wait_all_ready(backends)?;
        let (host, address) = (agent.host.clone(), agent.vip());
        Ok(Self { name: name.to_string(), host, address, agent: Some(agent), incumbent: None })
    }

    pub fn on(lab: &'a Lab, dataplane: Dataplane, backends: &[SocketAddr], flags: &[&str]) -> Result<Self> {
        Self::ours(dataplane, flags.iter().fold(lab.agent_on(dataplane, backends)?, |agent, f| agent.flag(f)), backends)
    }

    /// An agent without eBPF, which takes the connections to a balancer in its nftables table.
    pub fn netfilter(agent: Agent<'a>, backends: &[SocketAddr]) -> Result<Self> {
        let balancer =
            Incumbent::Nginx.start_on(FLOATING_VIP, agent.lab, &agent.lab.host("balancer", 250)?, backends)?;
        let agent = agent.flag("--calico-configmap=never").flag(&format!("--intercept={FLOATING_VIP}"));
        let mut contestant = Self::ours("netfilter", agent, backends)?;
        (contestant.address, contestant.incumbent) = (FLOATING_VIP, Some(balancer));
        let agent = contestant.agent.as_ref().context("it has no agent")?;
        eventually("netfilter to take the connections", || {
            let _held = agent.lab.connect(&agent.host, FLOATING_VIP)?;
            require!(agent.lbctl("flows")?.contains("netfilter"), "the balancer has this one")
        })?;
        Ok(contestant)
    }

    pub fn theirs(lab: &Lab, incumbent: Incumbent, backends: &[SocketAddr]) -> Result<Self> {
        let host = lab.node(&format!("{:x}", fastrand::u16(..)))?;
        let process = incumbent.start(lab, &host, backends)?;
        Ok(Self { name: incumbent.to_string(), host, address: LOOPBACK_VIP, agent: None, incumbent: Some(process) })
    }

    /// Our three dataplanes, nginx and haproxy, all new, so that none remembers an earlier fault.
    pub fn all(lab: &'a Lab, backends: &[SocketAddr]) -> Result<Vec<Self>> {
        Self::all_with(lab, backends, &[])
    }

    /// The same with agents that watch the cluster's list, and so probe least often.
    pub fn watching(cluster: &Cluster<'a>) -> Result<Vec<Self>> {
        let kubeconfig = format!("--kubeconfig={}", cluster.lab.kubeconfig(User::Admin, LOOPBACK_VIP)?.display());
        Self::all_with(cluster.lab, &cluster.addresses(), &[&kubeconfig, "--calico-configmap=never"])
    }

    fn all_with(lab: &'a Lab, backends: &[SocketAddr], flags: &[&str]) -> Result<Vec<Self>> {
        let ours = Dataplane::ALL.into_iter().map(|dataplane| Self::on(lab, dataplane, backends, flags));
        ours.chain(Incumbent::ALL.into_iter().map(|incumbent| Self::theirs(lab, incumbent, backends))).collect()
    }

    pub fn process(&self) -> Result<&Process> {
        self.agent.as_ref().map_or(self.incumbent.as_ref().context("nothing runs there"), Agent::process)
    }

    /// Holds connections to the other two backends, so that the next three go to `victim` under any of the balancers.
    pub fn lean_on(&self, lab: &Lab, victim: &Host) -> Result<Vec<Connection>> {
        let mut held = lab.connect_many(&self.host, self.address, 12)?;
        held.retain(|connection| connection.backend != victim.number);
        ensure!((7..=9).contains(&held.len()), "{} does not balance by fewest connections", self.name);
        // An apiserver closes a connection that has never sent a request after half a minute.
        held.iter_mut().try_for_each(Connection::check)?;
        sleep(Duration::from_millis(300));
        Ok(held)
    }
}

/// A cgroup's hook takes only 64 programs.
impl Drop for Contestant<'_> {
    fn drop(&mut self) {
        if let Some(agent) = &mut self.agent {
            agent.process = None;
            if let Err(error) = agent.lbctl("cleanup") {
                eprintln!("cannot clean up after {}: {error:#}", self.name);
            }
        }
    }
}
