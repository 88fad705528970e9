//! The floating VIP, as a client elsewhere on the LAN sees it.

use std::{
    net::{SocketAddr, TcpStream},
    sync::mpsc,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_lab::{Cluster, FLOATING_VIP, FLOATING_VIP6, Floaters, Host, Lab, Load, User};
use nix::sys::signal::Signal;

use super::{
    contestant::Contestant,
    speed::{BULK, Field, bulk, stand_in},
    table::Table,
};

const ROUNDS: usize = 3;

pub fn run(lab: &Lab) -> Result<()> {
    let mut table = Table::default();
    let (mut cluster, client) = (Cluster::start(lab, 3, &[])?, lab.node("client")?);
    for (family, vip) in [("IPv4", FLOATING_VIP), ("IPv6", FLOATING_VIP6)] {
        for forward in ["masquerade", "local"] {
            let mut add = |row: &str, value| table.add(row, format!("{forward}, {family}"), value);
            let hosts = cluster.hosts();
            let start = || {
                Floaters::launch(lab, &hosts, vip, |agent| {
                    agent.flag(&format!("--forward={forward}")).user(User::Admin)
                })
            };
            for frozen in [false, true].repeat(ROUNDS) {
                // New agents each time, or a backend that keeps failing would be held out.
                let mut floaters = start()?;
                let holder = floaters.settle()?;
                if !frozen {
                    let stop =
                        || floaters.agents[holder].stop(Signal::SIGTERM).and_then(|()| lab.silence(&hosts[holder]));
                    add("The holder stops cleanly, and then powers off, s", outage(lab, &client, vip, stop)?);
                    floaters.agents[holder].launch()?;
                }
                let holder = floaters.settle()?;
                cluster.etcd.signal(if frozen { Signal::SIGSTOP } else { Signal::SIGCONT })?;
                sleep(Duration::from_millis(fastrand::u64(1000..1500)));
                let row = if frozen { "The same with etcd frozen, s" } else { "The holder dies silently, s" };
                add(row, outage(lab, &client, vip, || lab.silence(&hosts[holder]))?);
                cluster.etcd.signal(Signal::SIGCONT)?;
                floaters.remove()?;
            }

            let mut floaters = start()?;
            let holder = floaters.settle()?;
            let claims = |floaters: &Floaters| {
                floaters.agents.iter().map(|a| a.log().matches(": held").count()).sum::<usize>() as f64
            };
            let (before, load) = (claims(&floaters), Load::requests(lab, &client, vip, 20)?);
            cluster.etcd.signal(Signal::SIGSTOP)?;
            sleep(Duration::from_secs(60));
            cluster.etcd.signal(Signal::SIGCONT)?;
            floaters.settle()?;
            let tally = load.finish();
            add("etcd frozen for a minute: failed connects", (tally.attempts() - tally.connected) as f64);
            if forward == "masquerade" {
                let load = Load::connects(&client, vip, 200)?;
                load.wait_for(200)?;
                cluster.servers[holder].stop(Signal::SIGKILL)?;
                load.wait_for(1000)?;
                add("Its apiserver is killed at 200 connects a second: refused", load.finish().refused as f64);
                cluster.restart(holder)?;
            }
            add("Times that the address moved in those", claims(&floaters) - before);
            floaters.remove()?;
        }
    }
    println!("\n{table}");
    drop(cluster);
    throughput(lab)
}

/// Seconds from the start of a fault until a connection that began after it has finished its TLS handshake. It
/// gives up after 20 s.
pub fn outage<T>(lab: &Lab, client: &Host, vip: SocketAddr, fault: impl FnOnce() -> Result<T>) -> Result<f64> {
    lb_lab::eventually("the VIP to answer", || lab.connect_within(client, vip, Duration::from_secs(1)))?;
    let started = Instant::now();
    let _fault = fault()?;
    let (sender, successes) = mpsc::channel();
    let attempt = || {
        let stream = TcpStream::connect_timeout(&vip, Duration::from_secs(2))?;
        stream.set_read_timeout(Some(Duration::from_secs(2)))?;
        lab.handshake(stream).and_then(|_| Ok(sender.send(started.elapsed())?))
    };
    client.enter(move || {
        thread::scope(|scope| {
            let mut tries =
                (0..1000).map(|_| (scope.spawn(attempt), successes.recv_timeout(Duration::from_millis(20))));
            Ok(tries.find_map(|(_, result)| result.ok()).map_or(f64::INFINITY, |took| took.as_secs_f64()))
        })
    })
}

fn throughput(lab: &Lab) -> Result<()> {
    let server = stand_in(lab, &lab.host("stand-in", 10)?)?;
    for (family, vip, backend) in
        [("ip", FLOATING_VIP, server.host.address()), ("ip6", FLOATING_VIP6, server.host.address6())]
    {
        let (router, holder) = (lab.node("router")?, lab.node(family)?);
        let address = if vip.is_ipv4() { router.address() } else { router.address6() };
        router.sysctl("net/ipv4/ip_forward", "1")?;
        router.sysctl("net/ipv6/conf/all/forwarding", "1")?;
        router.sh(&format!(
            "nft 'table {family} lb {{
                chain arriving {{ type nat hook prerouting priority -100; tcp dport 6443 dnat to {backend}; }}
                chain leaving {{ type nat hook postrouting priority 100; ct status dnat masquerade; }}
            }}'"
        ))?;
        let _agent = lab
            .agent(&holder, &[], &[backend])?
            .flag(&format!("--floating-vip={vip}"))
            .flag("--forward=masquerade")
            .started()?;
        let contestants =
            [("nftables DNAT with masquerade", address), ("nftables again", address), ("masquerade", vip)];
        let client = |(name, address)| Ok((Contestant::plain(lab, name, address)?, lab.cgroup.join("lab")));
        let field = Field(contestants.into_iter().map(client).collect::<Result<_>>()?);
        println!("{vip}");
        field.print(&field.measure(BULK, 301, |contestant| bulk(lab, contestant))?);
    }
    Ok(())
}
