//! What clients see when an apiserver fails. Each fault hits every contestant at once.

use std::{
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use lb_lab::{Cluster, Connection, Dataplane, FROM_ETCD, Informers, KubectlProxy, Lab, Load, in_parallel};
use nix::sys::signal::Signal;

use super::{
    contestant::Contestant,
    health::{self, Fault},
    pods,
    table::Table,
    timeline,
};

/// What has not happened by then is reported as never.
pub const WINDOW: Duration = Duration::from_secs(50);

/// A live migration or a snapshot can silence a machine for this long.
const STALL: Duration = Duration::from_secs(3);

pub struct Run<'a> {
    pub lab: &'a Lab,
    pub cluster: Cluster<'a>,
    pub table: Table,
}

pub fn run(lab: &Lab, rounds: usize, leader_rounds: usize, pod_rounds: usize) -> Result<()> {
    let mut run = Run { lab, cluster: Cluster::start(lab, 3, &[])?, table: Table::default() };
    for _ in 0..rounds {
        run.silence()?;
        run.stall()?;
        run.stop(Signal::SIGKILL)?;
        run.stop(Signal::SIGTERM)?;
        run.stop_with_the_agent_dead()?;
        health::hang(&mut run, Fault::Frozen)?;
        health::hang(&mut run, Fault::CutFromEtcd)?;
        health::fail_new_connections(&mut run)?;
    }
    health::leaders(&mut run, leader_rounds)?;
    if pod_rounds > 0 {
        println!("\n{}", pods::failover(&mut run.cluster, pod_rounds)?);
    }
    if rounds > 0 {
        run.rolling_restart()?;
        std::fs::write(crate::shell::root().join("docs/failover.svg"), timeline::draw(&run.table))?;
    }
    println!("\n{}", run.table);
    Ok(())
}

pub fn seconds(from: Instant, to: Option<Instant>) -> f64 {
    to.map_or(f64::INFINITY, |to| to.saturating_duration_since(from).as_secs_f64())
}

/// Who is on a node when its backend goes silent. Each gets nodes of its own, or one would warn the others.
enum Clients {
    Sending(&'static str, KubectlProxy, Option<Box<Informers>>),
    Watching(Informers),
    Connecting,
}

impl<'a> Run<'a> {
    fn contestants(&self) -> Result<Vec<Contestant<'a>>> {
        Contestant::watching(&self.cluster)
    }

    pub fn record(&mut self, row: &str, all: &[Contestant], values: impl IntoIterator<Item = f64>) {
        all.iter().zip(values).for_each(|(contestant, value)| self.table.add(row, &contestant.name, value));
    }

    fn silence(&mut self) -> Result<()> {
        let (lab, victim, backends) = (self.lab, self.cluster.servers[0].host.clone(), self.cluster.addresses());
        let sender = |c: &Contestant| KubectlProxy::start(lab, &c.host, c.address);
        let informers = |c: &Contestant| Informers::start(lab, &c.host, c.address);
        let prepare = |all: Vec<Contestant<'a>>, clients: &(dyn Fn(&Contestant) -> Result<Clients> + Sync)| {
            let started = in_parallel(&all, |c| Ok((c.lean_on(lab, &victim)?, clients(c)?)))?;
            anyhow::Ok(all.into_iter().zip(started).collect::<Vec<_>>())
        };
        let hasty = Dataplane::ALL.iter().map(|&on| Contestant::on(lab, on, &backends, &["--dead-after=300ms"]));
        let (usual, quick) = ("Silent while sending: a request succeeds, s", "The same with `--dead-after 300ms`, s");
        let mut nodes =
            prepare(self.contestants()?, &|c| Ok(Clients::Sending(usual, sender(c)?, Some(informers(c)?.into()))))?;
        nodes.extend(prepare(hasty.collect::<Result<_>>()?, &|c| Ok(Clients::Sending(quick, sender(c)?, None)))?);
        nodes.extend(prepare(self.contestants()?, &|c| informers(c).map(Clients::Watching))?);
        nodes.extend(prepare(self.contestants()?, &|_| Ok(Clients::Connecting))?);
        sleep(Duration::from_secs(3));

        let (_fault, at) = (lab.silence(&victim)?, Instant::now());
        let results = in_parallel(&nodes, |(c, (_, clients))| {
            let relists = |informers: &Informers| ("Informers that list again", informers.relists() as f64);
            Ok(match clients {
                Clients::Sending(row, sender, informers) => {
                    let mut rows = vec![(*row, seconds(at, Some(sender.until_success()?)))];
                    if let Some(informers) = informers {
                        informers.until_rewatched()?;
                        rows.push(relists(informers));
                    }
                    rows
                }
                Clients::Watching(informers) => {
                    let moved = seconds(at, Some(informers.until_rewatched()?));
                    vec![("Silent under idle watches: all resume, s", moved), relists(informers)]
                }
                Clients::Connecting => {
                    let failed = lab.connect_within(&c.host, c.address, WINDOW).is_err();
                    let ended = ("A connect pending to it ends, s", at.elapsed().as_secs_f64());
                    vec![ended, ("Such connects that fail, of 1", failed.into())]
                }
            })
        })?;
        for ((contestant, _), rows) in nodes.iter().zip(results) {
            rows.into_iter().for_each(|(row, value)| self.table.add(row, &contestant.name, value));
        }
        Ok(())
    }

    /// Each node also has a busy client, so the silence is noticed at once.
    fn stall(&mut self) -> Result<()> {
        self.cluster.wait_ready(0)?;
        let (lab, victim, all) = (self.lab, self.cluster.servers[0].host.clone(), self.contestants()?);
        let mut clients = in_parallel(&all, |c| {
            let ballast = c.lean_on(lab, &victim)?;
            let mut idle = lab.connect_many(&c.host, c.address, 2)?;
            let sender = KubectlProxy::start(lab, &c.host, c.address)?;
            ensure!(idle.iter().all(|idle| idle.backend == victim.number), "{} chose another backend", c.name);
            idle.iter_mut().try_for_each(Connection::check).map(|()| (idle, sender, ballast))
        })?;
        sleep(Duration::from_secs(3));

        let (fault, at) = (lab.silence(&victim)?, Instant::now());
        let served = thread::scope(|scope| {
            scope.spawn(|| {
                sleep(STALL);
                drop(fault);
            });
            in_parallel(&clients, |(_, sender, _)| Ok(seconds(at, Some(sender.until_success()?))))
        })?;
        self.record("Silent for only 3 s: a request succeeds, s", &all, served);
        sleep(STALL * 3);
        let cut =
            clients.iter_mut().map(|(idle, ..)| idle.iter_mut().filter_map(|idle| idle.check().err()).count() as f64);
        self.record("Idle connections that this cuts, of 2", &all, cut);
        Ok(())
    }

    fn stop(&mut self, signal: Signal) -> Result<()> {
        self.cluster.wait_ready(0)?;
        let (lab, all) = (self.lab, self.contestants()?);
        let loads = in_parallel(&all, |c| Load::connects(&c.host, c.address, 200))?;
        loads[0].wait_for(200)?;
        self.cluster.servers[0].stop(signal)?;
        loads[0].wait_for(1000)?;
        let refused = loads.into_iter().map(|load| load.finish().refused as f64);
        self.record(&format!("{signal} at 200 connects a second: refused"), &all, refused);

        // As on a real node, the other backends have connections.
        let _held = in_parallel(&all, |c| lab.connect_many(&c.host, c.address, 2))?;
        let loads = in_parallel(&all, |c| Load::asking("/readyz", lab, &c.host, c.address, 10))?;
        self.cluster.restart(0)?;
        let (ready, number) = (Instant::now(), self.cluster.servers[0].host.number);
        let used = in_parallel(&loads, |load| {
            let is_used = || lb_lab::require!(load.tally().answered.contains_key(&number), "it is not");
            Ok(seconds(ready, lb_lab::within(WINDOW, "it to be used", is_used).ok().map(|()| Instant::now())))
        })?;
        self.record("It returns: used after passing `/readyz`, s", &all, used);
        let early = loads.into_iter().map(|load| load.finish().broken.len() as f64);
        self.record("Requests that it got before passing", &all, early);
        Ok(())
    }

    fn stop_with_the_agent_dead(&mut self) -> Result<()> {
        let mut all = self.contestants()?;
        all.truncate(Dataplane::EBPF.len());
        all.iter_mut().flat_map(|c| &mut c.agent).try_for_each(|agent| agent.stop(Signal::SIGKILL))?;
        self.cluster.servers[0].stop(Signal::SIGKILL)?;
        let failed = in_parallel(&all, |c| {
            let load = Load::connects(&c.host, c.address, 200)?;
            load.wait_for(2400)?;
            let tally = load.finish();
            Ok(100.0 - 100.0 * tally.connected as f64 / tally.attempts() as f64)
        })?;
        self.record("SIGKILL with our agent dead: connects that fail, %", &all, failed);
        self.cluster.restart(0)
    }

    fn rolling_restart(&mut self) -> Result<()> {
        for index in 0..3 {
            self.cluster.servers[index].stop(Signal::SIGKILL)?;
            self.cluster.servers[index].flags.push("--shutdown-delay-duration=8s".into());
            self.cluster.restart(index)?;
        }
        let (lab, all) = (self.lab, self.contestants()?);
        let loads = in_parallel(&all, |c| Load::asking(FROM_ETCD, lab, &c.host, c.address, 20))?;
        for index in 0..3 {
            self.cluster.servers[index].stop(Signal::SIGTERM)?;
            self.cluster.restart(index)?;
            sleep(Duration::from_secs(5));
        }
        let tallies = loads.into_iter().map(Load::finish);
        let failed = tallies.map(|tally| (tally.attempts() - tally.answered.values().sum::<u64>()) as f64);
        self.record("Rolling restart with an 8 s shutdown delay: failed requests", &all, failed);
        Ok(())
    }
}
