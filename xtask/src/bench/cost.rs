//! What idle agents cost a real apiserver, beside haproxy's checks.
//!
//! Each contestant has an apiserver to itself. One more has nobody, and its CPU time is taken off the others.

use std::{net::SocketAddr, thread::sleep, time::Duration};

use anyhow::{Context, Result};
use lb_lab::{BY_HAND, Cluster, Incumbent, Lab, User, eventually, in_parallel, require};

use super::table::Table;

const NODES: u16 = 200;
const WINDOW: Duration = Duration::from_secs(120);

/// The apiserver's live heap and its goroutines' stacks, in bytes.
fn memory(cluster: &Cluster, index: usize) -> Result<(f64, f64)> {
    let host = &cluster.servers[index].host;
    let mut connection = cluster.lab.connect(host, host.address())?;
    // Go's pools of buffers outlive one collection.
    (0..3).try_for_each(|_| connection.get("/debug/pprof/heap?gc=1").map(drop))?;
    let metrics = String::from_utf8(connection.get("/metrics")?)?;
    let metric = |name: &str| {
        let value = metrics.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<f64>().ok());
        value.with_context(|| format!("the apiserver has no metric {name}"))
    };
    Ok((metric("go_gc_heap_live_bytes ")?, metric("go_memory_classes_heap_stacks_bytes ")?))
}

fn cpu_time(cluster: &Cluster, index: usize) -> Result<Duration> {
    Ok(cluster.servers[index].process.as_ref().context("the apiserver is not running")?.usage()?.cpu)
}

pub fn run(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 4, &[BY_HAND, "--profiling=true"])?;
    // With no list, each agent has only its seed, which therefore gets its watch or all of its polls too.
    cluster.grant_discovery()?;
    let (all, host) = (cluster.addresses(), lab.node("fleet")?);
    let mut agents = Vec::new();
    for (index, user) in [(1, User::Agent), (2, User::Kubelet)] {
        for node in 0..NODES {
            let port = 10_000 + index as u16 * 1000 + node;
            let agent = lab.agent(&host, &[SocketAddr::from(([127, 0, 0, 1], port))], &[all[index]])?;
            let mut agent = agent.flag("--dataplane=proxy").flag("--calico-configmap=never").user(user)?;
            agent = agent.flag(&format!("--health-addr=127.0.0.2:{port}"));
            (agent.state_dir, agent.pin_dir) =
                (lab.dir.join(format!("state-{port}")), agent.pin_dir.join(port.to_string()));
            agent.launch()?;
            eventually("its state", || require!(agent.state_dir.exists(), "it has not started"))?;
            agents.push(agent);
        }
    }
    let haproxy = Incumbent::Haproxy.start(lab, &lab.node("haproxy")?, &[all[3]; NODES as usize])?;
    sleep(Duration::from_secs(30));
    let indexes = [0, 1, 2, 3];
    let before = in_parallel(&indexes, |&index| cpu_time(&cluster, index))?;
    sleep(WINDOW);
    let after = in_parallel(&indexes, |&index| cpu_time(&cluster, index))?;
    let with = in_parallel(&indexes, |&index| memory(&cluster, index))?;
    drop((agents, haproxy));
    sleep(Duration::from_secs(5));
    let without = in_parallel(&indexes, |&index| memory(&cluster, index))?;

    let cpu = |index: usize| (after[index] - before[index]).div_duration_f64(WINDOW);
    let mut table = Table::default();
    for (index, name) in [(1, "watching"), (2, "polling"), (3, "haproxy")] {
        table.add("CPU, µs a second", name, (cpu(index) - cpu(0)) / f64::from(NODES) * 1e6);
        let (heap, stacks) = (with[index].0 - without[index].0, with[index].1 - without[index].1);
        table.add("Memory, kB", name, (heap + stacks) / f64::from(NODES) / 1e3);
        table.add("Of that, goroutines' stacks", name, stacks / f64::from(NODES) / 1e3);
    }
    println!("\n{table}\nThe apiserver that had nobody used {:.1}% of a core.", cpu(0) * 100.0);
    Ok(())
}
