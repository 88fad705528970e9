//! The failover benchmark's apiservers that look well and serve badly.

use std::{
    fmt,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use lb_lab::{
    Cluster, FROM_ETCD, Informers, KubectlProxy, Lab, NewConnectionFault, eventually, in_parallel, join, require,
};
use nix::sys::signal::Signal;

use super::{
    contestant::Contestant,
    failover::{Run, WINDOW, seconds},
};

/// What happens to the first apiserver.
#[derive(Clone, Copy)]
pub enum Fault {
    Frozen,
    CutFromEtcd,
    Silent,
    Killed,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Frozen => "SIGSTOP",
            Self::CutFromEtcd => "Cut off from etcd",
            Self::Silent => "Silent",
            Self::Killed => "SIGKILL",
        })
    }
}

impl Fault {
    /// Runs `watch` while the fault lasts, and returns when the apiserver is ready and listed again.
    pub fn during<T>(self, cluster: &mut Cluster, watch: impl FnOnce(Instant) -> Result<T>) -> Result<T> {
        let (lab, server) = (cluster.lab, &mut cluster.servers[0]);
        let dropped_frames = match self {
            Self::Frozen => server.signal(Signal::SIGSTOP).map(|()| None)?,
            Self::CutFromEtcd => Some(lab.cut_from_etcd(&server.host)?),
            Self::Silent => Some(lab.silence(&server.host)?),
            Self::Killed => server.stop(Signal::SIGKILL).map(|()| None)?,
        };
        let result = watch(Instant::now())?;
        drop(dropped_frames);
        // A restart is the quickest way back, as TCP has backed off on the connections to etcd.
        server.process = None;
        cluster.restart(0)?;
        let address = cluster.address(0).ip().to_string();
        eventually("it to be listed", || {
            require!(cluster.kubectl("get endpointslices")?.contains(&address), "it is not")
        })?;
        Ok(result)
    }
}

/// Starts five new connections a second for `duration`. Gives the time at which each that failed was started.
fn failed_connections(lab: &Lab, contestant: &Contestant, duration: Duration) -> Vec<Instant> {
    let attempt = || {
        let started = Instant::now();
        let connection = lab.connect_within(&contestant.host, contestant.address, Duration::from_millis(1500));
        connection.and_then(|mut connection| connection.get(FROM_ETCD)).err().map(|_| started)
    };
    let (started, mut failures) = (Instant::now(), Vec::new());
    thread::scope(|scope| {
        let mut attempts = Vec::new();
        while started.elapsed() < duration {
            attempts.push(scope.spawn(attempt));
            sleep(Duration::from_millis(200));
        }
        failures.extend(attempts.into_iter().filter_map(join));
    });
    failures
}

/// How long after `at` the last of them was started. It is never, if they went on to near the end of `duration`.
fn last_failure(failures: &[Instant], at: Instant, duration: Duration) -> f64 {
    seconds(
        at,
        Some(failures.last().copied().unwrap_or(at)).filter(|&last| last < at + duration - Duration::from_secs(3)),
    )
}

/// Each kind of client gets nodes of its own, or one would warn the others.
pub fn hang(run: &mut Run, fault: Fault) -> Result<()> {
    let (lab, victim) = (run.lab, run.cluster.servers[0].host.clone());
    let [busy, idle, connecting] = [(); 3].map(|()| Contestant::watching(&run.cluster));
    let (busy, idle, connecting) = (busy?, idle?, connecting?);
    let senders =
        in_parallel(&busy, |c| Ok((c.lean_on(lab, &victim)?, KubectlProxy::start(lab, &c.host, c.address)?)))?;
    let watchers = in_parallel(&idle, |c| Ok((c.lean_on(lab, &victim)?, Informers::start(lab, &c.host, c.address)?)))?;
    let _held = in_parallel(&connecting, |c| c.lean_on(lab, &victim))?;
    // The agents' probes are early after a start, and then settle to their usual interval.
    sleep(Duration::from_secs(15));
    let [moved, resumed, spared] = fault.during(&mut run.cluster, |at| {
        thread::scope(|scope| {
            let moved =
                scope.spawn(|| in_parallel(&senders, |(_, client)| Ok(seconds(at, client.succeeds_within(WINDOW)?))));
            let resumed =
                scope.spawn(|| in_parallel(&watchers, |(_, client)| Ok(seconds(at, client.rewatches_within(WINDOW)))));
            let spared =
                in_parallel(&connecting, |c| Ok(last_failure(&failed_connections(lab, c, WINDOW), at, WINDOW)));
            Ok([join(moved)?, join(resumed)?, spared?])
        })
    })?;
    run.record(&format!("{fault}: a busy client has moved, s"), &busy, moved);
    run.record(&format!("{fault}: idle watches have resumed, s"), &idle, resumed);
    run.record(&format!("{fault}: its last new connection, s"), &connecting, spared);
    Ok(())
}

pub fn fail_new_connections(run: &mut Run) -> Result<()> {
    const DURATION: Duration = Duration::from_secs(10);
    for (row, fault) in [
        ("ICMP errors for SYNs: connections that fail, of 50", Some(NewConnectionFault::IcmpError)),
        ("It accepts and resets: connections that fail, of 50", Some(NewConnectionFault::ResetAfterAccept)),
        ("Out of descriptors: its last new connection, s", None),
    ] {
        let (lab, all, server) = (run.lab, Contestant::watching(&run.cluster)?, &run.cluster.servers[0]);
        let _held = in_parallel(&all, |c| c.host.delay_receiving().and_then(|()| c.lean_on(lab, &server.host)))?;
        let firewall = fault.map(|fault| server.host.fail_new_connections(fault)).transpose()?;
        let process = server.process.as_ref().context("the apiserver is not running")?;
        let shortage = fault.is_none().then(|| process.deny_new_descriptors()).transpose()?;
        let at = Instant::now();
        let failures = in_parallel(&all, |c| Ok(failed_connections(lab, c, DURATION)))?;
        drop((firewall, shortage));
        let value = |failures: &Vec<_>| {
            if fault.is_some() { failures.len() as f64 } else { last_failure(failures, at, DURATION) }
        };
        run.record(row, &all, failures.iter().map(value));
        run.cluster.wait_ready(0)?;
    }
    Ok(())
}

/// Each contestant has a kube-scheduler that leads, through the first apiserver.
pub fn leaders(run: &mut Run, rounds: usize) -> Result<()> {
    let (lab, victim) = (run.lab, run.cluster.servers[0].host.clone());
    for fault in [Fault::Frozen, Fault::CutFromEtcd, Fault::Silent, Fault::Killed] {
        let (mut kept, mut relists) = ([0.0; 5], [0.0; 5]);
        for round in 1..=rounds {
            let all = Contestant::watching(&run.cluster)?;
            let mut leaders = in_parallel(&all, |c| {
                Ok((c.lean_on(lab, &victim)?, Informers::start_leading(lab, &c.host, c.address)?))
            })?;
            // The fault comes at any point between two renewals.
            sleep(Duration::from_millis(fastrand::u64(..2000)));
            fault.during(&mut run.cluster, |_| {
                for (index, (_, leader)) in leaders.iter_mut().enumerate() {
                    kept[index] += f64::from(leader.keeps_lease()?);
                    relists[index] += leader.relists() as f64;
                }
                Ok(())
            })?;
            eprintln!("{fault}, round {round}: kept {kept:?}, listed again {relists:?}");
            if round == rounds {
                run.record(&format!("{fault}: a scheduler keeps its lease, of {rounds}"), &all, kept);
                run.record(&format!("{fault}: informers that list again in those"), &all, relists);
            }
        }
    }
    Ok(())
}
