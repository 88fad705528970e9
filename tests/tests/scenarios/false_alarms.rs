//! Trouble in which a balancer must do nothing. Each fault lasts a set time, because the point is what does not happen.
//! That time only has to outlast the agent's timers, since the pool's simulation runs the same faults for far longer.

use std::{net::TcpStream, thread::sleep, time::Duration};

use anyhow::{Context, Result, ensure};
use lb_lab::{Agent, Cluster, Connection, Dataplane, Lab, Load, Tally, User, eventually, require};
use nix::sys::signal::Signal;

use crate::common::*;

crate::scenarios![
    packet_loss_on_every_link_and_on_one,
    etcd_frozen_for_longer_than_any_timer,
    the_nodes_own_link_down_and_back,
    a_lone_backend_whatever_its_health,
    an_idle_agent_is_quiet,
    anonymous_access_switched_off,
    a_full_accept_queue,
    a_backend_drained_or_unlisted_while_it_serves,
];

fn seconds(count: u64) {
    sleep(Duration::from_secs(count));
}

/// Held connections to every backend, and a trickle of new ones, on each node.
struct Clients<'a> {
    agents: &'a [Agent<'a>],
    held: Vec<Connection>,
    loads: Vec<Load>,
}

impl<'a> Clients<'a> {
    fn start(agents: &'a [Agent]) -> Result<Self> {
        let held = each(agents, |agent| agent.lab.connect_many(&agent.host, agent.vip(), 6))?;
        let mut clients = Self {
            agents,
            held: held.into_iter().flatten().collect(),
            loads: each(agents, |agent| Load::requests(agent.lab, &agent.host, agent.vip(), 4))?,
        };
        clients.check().map(|()| clients)
    }

    /// An apiserver closes a connection that has been idle for 90 s, so long scenarios call this on the way.
    fn check(&mut self) -> Result<()> {
        check_all(&mut self.held)
    }

    /// Fails on any reset or refusal.
    fn finish(mut self) -> Result<Vec<Tally>> {
        self.check()?;
        let tallies: Vec<_> = self.loads.into_iter().map(Load::finish).collect();
        for (agent, tally) in self.agents.iter().zip(&tallies) {
            ensure!(tally.refused == 0 && tally.connected > 0, "{}: {tally:?}", agent.host.name);
            same(agent.metric("resets_total")?, 0.0).with_context(|| agent.host.name.clone())?;
        }
        Ok(tallies)
    }

    fn finish_flawless(self) -> Result<()> {
        self.finish()?.iter().try_for_each(Tally::ensure_flawless)
    }
}

fn packet_loss_on_every_link_and_on_one(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 3, &[])?;
    let agents = nodes(&cluster, &Dataplane::ALL, None)?;
    let hosts: Vec<_> =
        cluster.servers.iter().map(|server| &server.host).chain(agents.iter().map(|agent| &agent.host)).collect();
    let (started, mut clients) = (std::time::Instant::now(), Clients::start(&agents)?);
    for lossy in [&hosts[..], &hosts[..1]] {
        let _fault = lab.lose(lossy, 5)?;
        let until = std::time::Instant::now() + Duration::from_secs(20);
        while std::time::Instant::now() < until {
            clients.check()?;
            seconds(1);
        }
    }
    clients.finish()?;
    // Hundreds of retransmissions were reported, and probes of one backend still start half a second apart at least.
    each(&agents, |agent| {
        let probes = agent.metric(&format!("probe_duration_seconds_count{{backend=\"{}\"", cluster.address(0)))?;
        require!(probes <= 2.0 * started.elapsed().as_secs_f64(), "{probes} probes")
    })
    .map(drop)
}

fn the_nodes_own_link_down_and_back(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 3, &[])?;
    let agents = nodes(&cluster, &Dataplane::ALL, None)?;
    let mut clients = Clients::start(&agents)?;
    // First the cable is pulled, and then the interface itself goes down, which takes its routes along.
    for at_the_switch in [true, false] {
        let set = |state| {
            each(&agents, |agent| match at_the_switch {
                true => lab.switch.sh(&format!("ip link set port{} {state}", agent.host.number)),
                false => agent.host.sh(&format!("ip link set eth0 {state}")),
            })
        };
        set("down")?;
        let from_nodes = |server: &lb_lab::ApiServer| {
            lab.drop_frames(&[&server.host], "ether saddr 02:00:00:00:00:15-02:00:00:00:00:ff")
        };
        let faults = cluster.servers.iter().map(from_nodes).collect::<Result<Vec<_>>>()?;
        seconds(10);
        set("up")?;
        for fault in faults {
            drop(fault);
            seconds(2);
        }
        each(&agents, |agent| agent.wait_all_ready(&cluster.addresses()))?;
        each(&agents, |agent| eventually("a new connection", || agent.connect()))?;
        clients.check()?;
    }
    clients.finish().map(drop)
}

fn etcd_frozen_for_longer_than_any_timer(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 3, &[])?;
    let agents = nodes(&cluster, &Dataplane::ALL, Some(User::Agent))?;
    let mut clients = Clients::start(&agents)?;
    cluster.etcd.signal(Signal::SIGSTOP)?;
    each(&agents, |agent| {
        cluster.addresses().into_iter().try_for_each(|backend| agent.wait_state(backend, "unready"))?;
        // An unready backend's clients would be reset within 8 s.
        seconds(15);
        same((agent.http("/healthz")?.0, agent.http("/readyz")?.0), (200, 503))
    })?;
    clients.check()?;
    cluster.etcd.signal(Signal::SIGCONT)?;
    each(&agents, |agent| agent.wait_all_ready(&cluster.addresses()))?;
    clients.finish_flawless()
}

fn a_lone_backend_whatever_its_health(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 1, &[])?;
    let (server, agents) = (&cluster.servers[0], nodes(&cluster, &Dataplane::ALL, None)?);
    let mut clients = Clients::start(&agents)?;
    let stays =
        |state, time| each(&agents, |agent| agent.wait_state(server.host.address(), state)).map(|_| seconds(time));
    lab.silence(&server.host).and_then(|_fault| stays("dead", 5))?;
    stays("ready", 0)?;
    clients.check()?;
    server.signal(Signal::SIGSTOP)?;
    stays("unready", 15)?;
    server.signal(Signal::SIGCONT)?;
    stays("ready", 0)?;
    clients.finish().map(drop)
}

/// A real apiserver cannot be made to stop accepting while it serves the clients that it has.
fn a_full_accept_queue(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 2)?;
    let seeds = addresses(&servers);
    let agents = nodes_of(lab, &seeds, &Dataplane::ALL, Ok)?;
    let clients = Clients::start(&agents)?;
    servers[0].pause(true)?;
    let mut queued = Vec::new();
    while let Ok(stream) = lab.switch.enter(|| Ok(TcpStream::connect_timeout(&seeds[0], Duration::from_secs(2))?)) {
        queued.push(stream);
        ensure!(queued.len() < 20, "the queue does not fill");
    }
    each(&agents, |agent| agent.wait_state(seeds[0], "suspect"))?;
    seconds(15);
    servers[0].pause(false)?;
    each(&agents, |agent| agent.wait_all_ready(&seeds))?;
    each(&agents, |agent| same(agent.metric("failovers_total")?, 0.0))?;
    clients.finish_flawless()
}

fn anonymous_access_switched_off(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::start(lab, 2, &["--anonymous-auth=false"])?;
    let mut agents = Vec::new();
    for user in [Some(User::Kubelet), Some(User::ExpiredCertificate), Some(User::BadToken), None] {
        agents.extend(nodes(&cluster, &Dataplane::ALL, user)?);
    }
    let clients = Clients::start(&agents)?;
    seconds(15);
    for (index, agent) in agents.iter().enumerate() {
        // On a busy machine a backend can be suspect for a moment, and then shows that reason instead.
        eventually(&format!("agent {index} to say what it knows"), || {
            let unknown = agent.lbctl("backends")?.matches("readiness unknown").count();
            same(unknown, if index < Dataplane::ALL.len() { 0 } else { 2 })
        })?;
    }
    clients.finish_flawless()?;

    // A starting apiserver gives the same answer as a ready one.
    cluster.servers[0].stop(Signal::SIGKILL)?;
    each(&agents, |agent| agent.wait_state(cluster.address(0), "refusing"))?;
    cluster.launch(0)?;
    eventually("it to be held back", || has(&agents[agents.len() - 1].lbctl("backends")?, "it may still be starting"))?;
    each(&agents, |agent| agent.wait_all_ready(&cluster.addresses())).map(drop)
}

fn a_backend_drained_or_unlisted_while_it_serves(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 3, &[BY_HAND])?;
    let all = cluster.addresses();
    cluster.list(&all)?;
    let mut agents = nodes(&cluster, &Dataplane::ALL, Some(User::Agent))?;
    each(&agents, |agent| eventually("the list", || same(agent.lbctl("backends")?.matches("listed").count(), 3)))?;
    let clients = Clients::start(&agents)?;
    cluster.list(&all[1..])?;
    each(&agents, |agent| {
        agent.lbctl("drain 192.0.2.12")?;
        all[..2].iter().try_for_each(|&backend| agent.wait_state(backend, "draining"))?;
        same(used(agent)?, [13])
    })?;
    seconds(12);
    clients.finish_flawless()?;

    cluster.list(&all)?;
    for agent in &mut agents {
        agent.stop(Signal::SIGKILL)?;
        agent.start()?;
        eventually("only the drained one to be left out", || same(used(agent)?, [11, 13]))?;
        agent.wait_state(all[1], "draining")?;
        agent.lbctl("undrain 192.0.2.12")?;
        eventually("all to be used", || same(used(agent)?, [11, 12, 13]))?;
        has(&error_of(agent.lbctl("drain 192.0.2.99"))?, "192.0.2.99:6443 is not a backend")?;
    }
    Ok(())
}

fn an_idle_agent_is_quiet(lab: &Lab) -> Result<()> {
    lab.prioritize()?;
    let cluster = Cluster::start(lab, 2, &[])?;
    let polling = nodes(&cluster, &Dataplane::ALL, Some(User::Kubelet))?;
    let watching = nodes(&cluster, &Dataplane::ALL, Some(User::Agent))?;
    each(&polling, |agent| agent.process()?.wait_for_log("poll-endpoints"))?;
    // A client that only watches acknowledges events with window updates, which are no requests.
    let _watches = each(&watching, |agent| {
        agent.process()?.wait_for_log("watch-endpointslices")?;
        let mut kubectl = lab.kubectl(&agent.host, agent.vip())?;
        let watch = lab.spawn(
            &format!("kubectl-{}", agent.host.name),
            kubectl.args(["get", "--raw", &format!("{CONFIG_MAPS}?watch=true")]),
        )?;
        Ok(watch)
    })?;
    let mut writer = lab.connect(&lab.switch, cluster.address(0))?;
    let event =
        serde_json::json!({"metadata": {"generateName": "event-"}, "data": {"text": "x".repeat(3000)}}).to_string();
    let mut write_for = |time: u64| {
        (0..time / 2).try_for_each(|_| writer.request("POST", CONFIG_MAPS, event.as_bytes()).map(|_| seconds(2)))
    };
    // After a start or a client's first request, the next probe comes early.
    write_for(8)?;
    let requests = |agent: &Agent| {
        let is_agents = |event: &&serde_json::Value| event["sourceIPs"][0] == agent.host.v4.to_string();
        [0, 1].map(|index| cluster.audit(index).iter().filter(is_agents).count() as u64)
    };
    let groups = [(&polling, 3, 5), (&watching, 1, 15)];
    let before =
        groups.map(|(agents, ..)| agents.iter().map(|agent| (requests(agent), agent.log())).collect::<Vec<_>>());
    let started = std::time::Instant::now();
    write_for(32)?;
    for ((agents, fewest, gap), before) in groups.into_iter().zip(before) {
        for (agent, (before, log)) in agents.iter().zip(before) {
            for (count, before) in requests(agent).into_iter().zip(before) {
                let (count, time) = (count - before, started.elapsed());
                ensure!(
                    (fewest..=time.as_secs() / gap + 1).contains(&count),
                    "{}: {count} requests in {time:?}",
                    agent.host.name
                );
            }
            same(agent.log(), log)?;
        }
    }
    cluster
        .servers
        .iter()
        .try_for_each(|server| same(server.log().lines().find(|line| line.contains("TLS handshake error")), None))
}
