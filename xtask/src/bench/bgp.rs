//! How soon a router stops sending clients to a node.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use lb_lab::{Cluster, DEADLINE, Daemon, Floaters, Host, Lab, Neighbour, ROUTED_VIPS, Router};
use nix::sys::signal::Signal;

use super::table::Table;

const ROUNDS: usize = 3;
const ASN: u32 = 64_501;
const ALL_NODES: [u8; 3] = [11, 12, 13];

/// Seconds from the start of a fault until the router's kernel has dropped the first node, in both families.
fn withdrawal<T>(router: &Router, fault: impl FnOnce() -> Result<T>) -> Result<f64> {
    router.wait_for(&ALL_NODES)?;
    // A fault must not keep in step with the keepalives or the probes.
    sleep(Duration::from_millis(fastrand::u64(1000..2000)));
    let started = Instant::now();
    let _fault = fault()?;
    for vip in ROUTED_VIPS {
        while router.next_hops(vip.ip())?.contains(&ALL_NODES[0]) {
            ensure!(started.elapsed() < DEADLINE, "the route stays");
            sleep(Duration::from_millis(5));
        }
    }
    Ok(started.elapsed().as_secs_f64())
}

fn start<'a>(lab: &'a Lab, hosts: &[Host], forward: &str) -> Result<Floaters<'a>> {
    let flags = [Router::flags(ASN, ""), vec![format!("--forward={forward}")]].concat();
    let mut nodes = Floaters::launch_pair(lab, hosts, ROUTED_VIPS[0], &flags)?;
    nodes.wait_ready().map(|()| nodes)
}

pub fn run(lab: &Lab) -> Result<()> {
    let (mut table, mut cluster) = (Table::default(), Cluster::start(lab, 3, &[])?);
    let hosts = cluster.hosts();
    let router = Router::new(lab, &hosts)?;
    for (daemon, name) in [(Daemon::Bird, "BIRD"), (Daemon::Frr, "FRR")] {
        let _speaker = router.speak(daemon, &Neighbour::of(&hosts, ASN, None), "")?;
        for forward in ["masquerade", "local"].repeat(ROUNDS) {
            let mut add = |row: &str, value| table.add(row, format!("{name}, {forward}"), value);
            // New agents each time, or a backend that keeps failing would be held out.
            let mut nodes = start(lab, &hosts, forward)?;
            let first = &mut nodes.agents[0];
            for (signal, row) in [(Signal::SIGTERM, "The agent stops, s"), (Signal::SIGKILL, "The agent is killed, s")]
            {
                add(row, withdrawal(&router, || first.process()?.signal(signal))?);
                first.process.take().map(|mut process| process.wait()).transpose()?;
                first.start()?;
            }
            if forward == "local" {
                add("Its apiserver is killed, s", withdrawal(&router, || cluster.servers[0].signal(Signal::SIGKILL))?);
                cluster.servers[0].stop(Signal::SIGKILL)?;
                cluster.restart(0)?;
                nodes.wait_ready()?;
                add("Its apiserver is cut off from etcd, s", withdrawal(&router, || lab.cut_from_etcd(&hosts[0]))?);
            }
            add("The node dies silently, s", withdrawal(&router, || lab.silence(&hosts[0]))?);
            nodes.remove()?;
        }
    }
    println!("\n{table}");
    Ok(())
}
