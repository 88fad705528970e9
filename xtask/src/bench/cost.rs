//! What idle agents cost a real apiserver, beside haproxy's checks.
//!
//! Each contestant has an apiserver to itself. One more has nobody, and what that uses is taken off the others.

use std::{net::SocketAddr, thread::sleep, time::Duration};

use anyhow::{Context, Result};
use lb_lab::{Cluster, Incumbent, Lab, User, eventually, in_parallel, require};

use super::table::Table;

const NODES: u16 = 200;
const WINDOW: Duration = Duration::from_secs(150);

struct Reading {
    cpu: Duration,
    /// This is the heap that was live at the last collection, and the goroutines' stacks.
    memory: f64,
    connections: f64,
}

fn read(cluster: &Cluster, index: usize) -> Result<Reading> {
    let server = &cluster.servers[index];
    let metrics = String::from_utf8(cluster.lab.connect(&server.host, server.host.address())?.get("/metrics")?)?;
    let metric = |name: &str| {
        let value = metrics.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<f64>().ok());
        value.with_context(|| format!("the apiserver has no metric {name}"))
    };
    Ok(Reading {
        cpu: server.process.as_ref().context("the apiserver is not running")?.usage()?.cpu,
        memory: metric("go_gc_heap_live_bytes ")? + metric("go_memory_classes_heap_stacks_bytes ")?,
        connections: metric("process_open_fds ")?,
    })
}

pub fn run(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::start(lab, 4, &["--endpoint-reconciler-type=none"])?;
    // With no list, each agent has only its seed. It still watches or polls, as a third of a real fleet does there.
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
    let _haproxy = Incumbent::Haproxy.start(lab, &lab.node("haproxy")?, &[all[3]; NODES as usize])?;
    sleep(Duration::from_secs(30));
    let indexes = [0, 1, 2, 3];
    let before = in_parallel(&indexes, |&index| read(&cluster, index))?;
    // Go collects at least every two minutes, so the second reading of the heap is from within the window.
    sleep(WINDOW);
    let after = in_parallel(&indexes, |&index| read(&cluster, index))?;
    cluster.servers.clear();

    let cpu = |index: usize| (after[index].cpu - before[index].cpu).div_duration_f64(WINDOW);
    let mut table = Table::default();
    for (index, name) in [(1, "watching"), (2, "polling"), (3, "haproxy")] {
        let each = |total: f64, baseline: f64| (total - baseline) / f64::from(NODES);
        table.add("CPU, µs a second", name, each(cpu(index), cpu(0)) * 1e6);
        table.add("Memory, kB", name, each(after[index].memory, after[0].memory) / 1e3);
        table.add("Open connections", name, each(after[index].connections, after[0].connections));
    }
    println!("\n{table}\nThe apiserver that had nobody used {:.1}% of a core.", cpu(0) * 100.0);
    Ok(())
}
