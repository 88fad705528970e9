//! Backends that look well and serve badly, on all three dataplanes at once.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use lb_lab::{Agent, Cluster, Connection, Dataplane, Informers, Lab, NewConnectionFault, StandIn, User, eventually};
use nix::sys::signal::Signal;
use socket2::{Domain, Socket, Type};

use crate::common::*;

crate::scenarios![
    a_leading_scheduler_keeps_its_lease_through_each_fault,
    a_backend_that_fails_new_connections_gets_no_more_and_keeps_its_own,
    a_backend_that_can_send_but_not_receive_is_dead,
    idle_clients_learn_of_a_quick_reboot,
    a_pending_connect_is_noticed_before_its_syn_is_sent_again,
];

fn a_leading_scheduler_keeps_its_lease_through_each_fault(lab: &Lab) -> Result<()> {
    lab.prioritize()?;
    let mut cluster = Cluster::start(lab, 2, &[])?;
    let (agents, all) = (nodes(&cluster, &Dataplane::ALL, Some(User::Agent))?, cluster.addresses());
    let mut schedulers =
        each(&agents, |agent| agent.steered(all[0], || Informers::start_leading(lab, &agent.host, agent.vip())))?;
    // Each fault moves the schedulers to the other apiserver, which then gets the next one.
    let mut survive = |fault: &str| {
        schedulers.iter_mut().zip(&agents).try_for_each(|(scheduler, agent)| {
            ensure!(scheduler.keeps_lease()?, "{fault}: the scheduler on {} lost its lease", agent.host.name);
            same(scheduler.relists(), 0).with_context(|| format!("{fault} on {}", agent.host.name))
        })
    };
    // Trouble on two backends within ten seconds is taken for trouble that they share.
    let recover = || each(&agents, |agent| agent.wait_all_ready(&all)).map(|_| sleep(Duration::from_secs(10)));

    // Starting three schedulers can itself make probes slow.
    recover()?;
    cluster.servers[0].signal(Signal::SIGSTOP)?;
    survive("frozen")?;
    cluster.servers[0].signal(Signal::SIGCONT)?;
    recover()?;
    lab.cut_from_etcd(&cluster.servers[1].host).and_then(|_fault| survive("cut off from etcd"))?;
    recover()?;
    lab.silence(&cluster.servers[0].host).and_then(|_fault| survive("silent"))?;
    recover()?;
    cluster.servers[1].stop(Signal::SIGKILL)?;
    survive("killed")?;
    each(&agents, |agent| {
        same(
            [agent.metric("resets_total{reason=\"unready\"")?, agent.metric("resets_total{reason=\"dead\"")?],
            [2.0, 1.0],
        )
    })
    .map(drop)
}

fn reason(agent: &Agent, backend: SocketAddr) -> Result<String> {
    Ok(agent.backends()?[&backend]["reason"].to_string())
}

/// A new connection whose first request needs full-sized packets, as Go's ClientHello does.
fn large_request(agent: &Agent) -> Result<u8> {
    let mut connection = agent.lab.connect_within(&agent.host, agent.vip(), Duration::from_secs(3))?;
    connection.get(&format!("/version?padding={}", "0".repeat(2000))).map(|_| connection.backend)
}

/// Makes new connections until status says why the first backend fails them, and gives the number that failed.
fn failures_until(agent: &Agent, backend: SocketAddr, why: &str) -> Result<usize> {
    let mut failures = 0;
    eventually(&format!("status to say {why:?}"), || {
        failures += usize::from(large_request(agent).is_err());
        has(&reason(agent, backend)?, why)
    })?;
    (0..8).try_for_each(|_| same(large_request(agent)?, 12))?;
    Ok(failures)
}

fn a_backend_that_fails_new_connections_gets_no_more_and_keeps_its_own(lab: &Lab) -> Result<()> {
    use NewConnectionFault::*;
    let cluster = Cluster::start(lab, 2, &[])?;
    let (agents, all, server) =
        (nodes(&cluster, &Dataplane::ALL, Some(User::Agent))?, cluster.addresses(), &cluster.servers[0]);
    // The first backend has the fewest connections, and so would get every new one.
    let held = each(&agents, |agent| {
        agent.host.delay_receiving()?;
        let mut held = vec![agent.steered(all[0], || agent.connect())?];
        held.extend(agent.steered(all[1], || lab.connect_many(&agent.host, agent.vip(), 8))?);
        Ok(held)
    })?;
    let mut held: Vec<Connection> = held.into_iter().flatten().collect();
    let mut check = |why: &str, most_failures: usize| {
        check_all(&mut held)?;
        let failures = each(&agents, |agent| failures_until(agent, all[0], why))?;
        ensure!(failures.iter().all(|&count| count <= most_failures), "{why}: {failures:?} connections failed");
        check_all(&mut held)
    };
    let recover = || each(&agents, |agent| agent.wait_all_ready(&all));

    // How many connections hang is a matter of time, which the benchmark measures.
    for (fault, why, most_failures) in [
        (IcmpError, "new connections fail: cannot connect: No route to host", 2),
        (ResetAfterAccept, "new connections fail: the connection ends at once", 2),
        (DropSyn, "new connections fail: cannot connect: no SYN is answered", usize::MAX),
        (DropLargePackets, "new connections fail: a large request gets no answer", usize::MAX),
    ] {
        server
            .host
            .fail_new_connections(fault)
            .and_then(|_fault| check(why, most_failures))
            .with_context(|| format!("{fault:?}"))?;
        recover()?;
    }
    let shortage = server.process.as_ref().context("it has ended")?.deny_new_descriptors()?;
    check("new connections fail: the TLS handshake hangs", usize::MAX)?;
    drop(shortage);
    recover()?;
    // The kernel cannot tell a client that rejects a certificate from one that needs little.
    cluster.use_new_certificate(0, false)?;
    check("new connections fail: its certificate is not this cluster's", usize::MAX)?;
    cluster.use_new_certificate(0, true)?;
    recover()?;
    each(&agents, |agent| same(agent.metric("resets_total")?, 0.0)).map(drop)
}

fn greeted(agent: &Agent, backend: SocketAddr) -> Result<TcpStream> {
    agent.steered(backend, || agent.host.enter(|| Ok(StandIn::greeted(agent.vip())?)))
}

fn a_backend_that_can_send_but_not_receive_is_dead(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 2)?;
    servers[0].send_keepalives()?;
    let seeds = addresses(&servers);
    let agents = nodes_of(lab, &seeds, &Dataplane::ALL, Ok)?;
    let held = each(&agents, |agent| (0..4).map(|_| greeted(agent, seeds[0])).collect::<Result<Vec<_>>>())?;
    let _fault = lab.drop_frames(&[&servers[0].host], "tcp dport 6443")?;
    held.iter().flatten().try_for_each(stream_was_reset)?;
    each(&agents, |agent| eventually("the count", || same(agent.metric("resets_total{reason=\"dead\"")?, 4.0)))
        .map(drop)
}

fn idle_clients_learn_of_a_quick_reboot(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 2)?;
    let seeds = addresses(&servers);
    let agents = nodes_of(lab, &seeds, &Dataplane::ALL, |agent| Ok(agent.flag("--dead-after=30s")))?;
    let held = each(&agents, |agent| {
        agent.host.sh(
            "nft 'table inet strict { chain input { type filter hook input priority 0; ct state invalid drop; }; }'",
        )?;
        Ok([greeted(agent, seeds[0])?, greeted(agent, seeds[1])?])
    })?;
    // Its kernel forgets every connection, and tells nobody.
    lab.silence(&servers[0].host).and_then(|_fault| servers[0].host.sh("ss -HK state established > /dev/null"))?;
    for [lost, kept] in &held {
        // The proxy's own keepalives would find it after a minute.
        lost.set_read_timeout(Some(Duration::from_secs(45)))?;
        stream_was_reset(lost)?;
        (&*kept).write_all(b"x").and_then(|()| (&*kept).read_exact(&mut [0]))?;
    }
    each(&agents, |agent| same(agent.metric("resets_total")?, 0.0)).map(drop)
}

fn a_pending_connect_is_noticed_before_its_syn_is_sent_again(lab: &Lab) -> Result<()> {
    const FIRST_RETRANSMISSION: Duration = Duration::from_secs(1);
    let (server, _) = stand_in(lab)?;
    let backend = server.host.address();
    let agent = nodes_of(lab, &[backend], &[Dataplane::Socket], Ok)?.remove(0);
    // A busy machine may be too slow in any one attempt.
    eventually("an attempt in which it is", || {
        agent.wait_state(backend, "ready")?;
        let _fault = server.host.fail_new_connections(NewConnectionFault::DropSyn)?;
        let socket = agent.host.enter(|| Ok(Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?))?;
        let started = Instant::now();
        ensure!(socket.connect(&agent.vip().into()).is_err(), "the connect did not wait");
        sleep(FIRST_RETRANSMISSION / 2);
        has(&reason(&agent, backend)?, "a slow connect")?;
        lb_lab::require!(started.elapsed() < FIRST_RETRANSMISSION, "it was seen after {:?}", started.elapsed())
    })
}
