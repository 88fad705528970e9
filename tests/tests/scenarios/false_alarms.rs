//! Trouble in which a balancer must do nothing, as the kernel and real apiservers show it. The simulations run these
//! faults and others for longer than any timer.

use std::{net::TcpStream, thread::sleep, time::Duration};

use anyhow::{Context, Result, ensure};
use lb_lab::{Agent, Cluster, Connection, Dataplane, Lab, Load, Tally, User, eventually};
use nix::sys::signal::Signal;

use crate::common::*;

crate::scenarios![
    packet_loss_on_every_link_and_on_one,
    the_nodes_own_link_down_and_back,
    an_idle_agent_is_quiet,
    anonymous_access_switched_off,
    a_full_accept_queue,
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
    let servers = stand_ins(lab, 3)?;
    let agents = nodes_of(lab, &addresses(&servers), &Dataplane::ALL, Ok)?;
    let hosts: Vec<_> =
        servers.iter().map(|server| &server.host).chain(agents.iter().map(|agent| &agent.host)).collect();
    let mut clients = Clients::start(&agents)?;
    for lossy in [&hosts[..], &hosts[..1]] {
        let _fault = lab.lose(lossy, 5)?;
        let until = std::time::Instant::now() + Duration::from_secs(6);
        while std::time::Instant::now() < until {
            clients.check()?;
            seconds(1);
        }
    }
    clients.finish().map(drop)
}

fn the_nodes_own_link_down_and_back(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 2)?;
    let seeds = addresses(&servers);
    let agents = nodes_of(lab, &seeds, &Dataplane::ALL, Ok)?;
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
        let from_nodes = |server: &lb_lab::StandIn| {
            lab.drop_frames(&[&server.host], "ether saddr 02:00:00:00:00:15-02:00:00:00:00:ff")
        };
        let faults = servers.iter().map(from_nodes).collect::<Result<Vec<_>>>()?;
        seconds(10);
        set("up")?;
        for fault in faults {
            drop(fault);
            seconds(2);
        }
        each(&agents, |agent| agent.wait_all_ready(&seeds))?;
        each(&agents, |agent| eventually("a new connection", || agent.connect()))?;
        clients.check()?;
    }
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
