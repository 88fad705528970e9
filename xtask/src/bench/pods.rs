//! Clients of the `kubernetes` Service, beside kube-proxy alone. No process on a contestant's host uses the apiserver that fails.

use std::{
    net::UdpSocket,
    thread::{self, sleep},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use lb_lab::{Agent, Cluster, Host, Informers, KubectlProxy, Lab, Process, SERVICE, User, in_parallel, join};
use nix::sys::signal::Signal;

use super::{
    failover::{WINDOW, seconds},
    health::Fault,
    table::Table,
};

/// A machine's default limit is little more than this.
const CROWD: u32 = 250_000;
const CROWDED: &str = "iptables, 250,000 conntrack entries";
const ALONE: &str = "kube-proxy alone";
const BUSY_ROUNDS: usize = 3;
const IDLE_WINDOW: Duration = Duration::from_secs(60);

pub struct Worker<'a> {
    pub name: &'static str,
    pub node: Host,
    pub pod: Host,
    pub agent: Option<Agent<'a>>,
    _kube_proxy: Process,
}

impl<'a> Worker<'a> {
    /// Its agent is not yet started.
    pub fn new(cluster: &Cluster<'a>, name: &'static str, mode: &str, has_agent: bool) -> Result<Self> {
        let (lab, node) = (cluster.lab, cluster.lab.node(&format!("worker{:x}", fastrand::u32(..)))?);
        let (pod, kube_proxy) = (lab.pod(&node, &[])?, cluster.kube_proxy(&node, SERVICE, mode, &[])?);
        let agent = || lab.agent(&node, &[], &cluster.addresses())?.flag("--calico-configmap=never").user(User::Admin);
        Ok(Self { name, agent: has_agent.then(agent).transpose()?, node, pod, _kube_proxy: kube_proxy })
    }

    /// A new agent remembers no earlier fault.
    pub fn restart_agent(&mut self, cluster: &Cluster) -> Result<()> {
        let Some(agent) = &mut self.agent else { return Ok(()) };
        if agent.process.is_some() {
            agent.stop(Signal::SIGTERM)?;
        }
        agent.start().and_then(|()| agent.wait_all_ready(&cluster.addresses()))?;
        agent.wait_pods("protected").map(drop)
    }

    /// Runs `open` while the Service leads only to `victim`.
    fn leaning_on<T>(&self, lab: &Lab, victim: &Host, open: impl FnOnce() -> Result<T>) -> Result<T> {
        lab.connect_until(&self.pod, SERVICE, victim)?;
        let rule = format!("ip daddr {} tcp dport 443 dnat to {}", SERVICE.ip(), victim.address());
        self.node.sh(&format!(
            "nft 'table ip lean {{ chain in {{ type nat hook prerouting priority -105; {rule}; }}; }}'"
        ))?;
        let opened = open();
        self.node.sh("nft delete table ip lean").and(opened)
    }

    fn fill_conntrack(&self) -> Result<()> {
        self.node.sysctl("net/netfilter/nf_conntrack_udp_timeout", "7200")?;
        self.node.enter(|| {
            for port in 0..(CROWD / 50_000) as u16 {
                let socket = UdpSocket::bind(("0.0.0.0", 1000 + port))?;
                (1..=50_000).try_for_each(|to| socket.send_to(&[], ("192.0.2.1", to)).map(drop))?;
            }
            let count: u32 = std::fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count")?.trim().parse()?;
            ensure!(count >= CROWD, "conntrack has only {count} entries");
            Ok(())
        })
    }
}

fn field<'a>(cluster: &Cluster<'a>) -> Result<Vec<Worker<'a>>> {
    let kinds = [("iptables", "iptables"), ("nftables", "nftables"), (CROWDED, "iptables"), (ALONE, "iptables")];
    let workers = in_parallel(&kinds, |&(name, mode)| Worker::new(cluster, name, mode, name != ALONE))?;
    workers[2].fill_conntrack().map(|()| workers)
}

fn restart_agents(cluster: &Cluster, workers: &mut [Worker]) -> Result<()> {
    thread::scope(|scope| {
        let restarts: Vec<_> = workers.iter_mut().map(|worker| scope.spawn(|| worker.restart_agent(cluster))).collect();
        restarts.into_iter().try_for_each(join)
    })
}

/// Each pod has a scheduler's idle informers.
fn idle_cost(cluster: &Cluster, workers: &mut [Worker], table: &mut Table) -> Result<()> {
    restart_agents(cluster, workers)?;
    let ours: Vec<_> = workers.iter().filter(|worker| worker.agent.is_some()).collect();
    let _informers = in_parallel(&ours, |worker| Informers::start(cluster.lab, &worker.pod, SERVICE))?;
    // The agents' probes are early after a start, and then settle to their usual interval.
    sleep(Duration::from_secs(15));
    let costs = in_parallel(&ours, |worker| {
        let agent = worker.agent.as_ref().context("no agent")?;
        let read = || anyhow::Ok((agent.process()?.usage()?.cpu, agent.metric("probe_duration_seconds_count")?));
        let before = read()?;
        sleep(IDLE_WINDOW);
        read().map(|(cpu, probes)| (100.0 * (cpu - before.0).div_duration_f64(IDLE_WINDOW), probes - before.1))
    })?;
    for (worker, (cpu, probes)) in ours.iter().zip(costs) {
        table.add("Idle: the agent's CPU, % of a core", worker.name, cpu);
        table.add("Idle: probes of each apiserver in a minute", worker.name, probes / cluster.servers.len() as f64);
    }
    Ok(())
}

pub fn failover(cluster: &mut Cluster, rounds: usize) -> Result<Table> {
    let (lab, victim, mut table) = (cluster.lab, cluster.servers[0].host.clone(), Table::default());
    // Each kind of client gets nodes of its own, or one would warn the others.
    let (mut leading, mut busy) = (field(cluster)?, field(cluster)?);
    idle_cost(cluster, &mut leading, &mut table)?;
    for fault in [Fault::Silent, Fault::Frozen, Fault::CutFromEtcd] {
        let (mut kept, mut relists) = ([0.0; 4], [0.0; 4]);
        for round in 0..rounds {
            let busy =
                if round < BUSY_ROUNDS && !matches!(fault, Fault::CutFromEtcd) { &mut busy[..] } else { &mut [] };
            restart_agents(cluster, &mut leading).and(restart_agents(cluster, busy))?;
            let mut leaders = in_parallel(&leading, |it| {
                it.leaning_on(lab, &victim, || Informers::start_leading(lab, &it.pod, SERVICE))
            })?;
            let senders =
                in_parallel(busy, |it| it.leaning_on(lab, &victim, || KubectlProxy::start(lab, &it.pod, SERVICE)))?;
            // The fault comes at any point between two renewals.
            sleep(Duration::from_millis(fastrand::u64(..2000)));
            let moved = fault.during(cluster, |at| {
                let moved = in_parallel(&senders, |sender| Ok(seconds(at, sender.succeeds_within(WINDOW)?)))?;
                for (index, leader) in leaders.iter_mut().enumerate() {
                    kept[index] += f64::from(leader.keeps_lease()?);
                    relists[index] += leader.relists() as f64;
                }
                Ok(moved)
            })?;
            eprintln!("{fault}, round {round}: kept {kept:?}, listed again {relists:?}");
            busy.iter()
                .zip(moved)
                .for_each(|(it, moved)| table.add(&format!("{fault}: a busy pod has moved, s"), it.name, moved));
        }
        for (index, worker) in leading.iter().enumerate() {
            table.add(&format!("{fault}: a pod keeps its lease, of {rounds}"), worker.name, kept[index]);
            table.add(&format!("{fault}: informers that list again in those"), worker.name, relists[index]);
        }
    }
    Ok(table)
}
