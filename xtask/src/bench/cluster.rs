//! How long `lbctl --cluster` takes. The apiserver and twenty agents are real, and stand-ins play 500 kubelets.

use std::time::Instant;

use anyhow::{Result, ensure};
use lb_lab::{Cluster, Dataplane, Lab, Registry, User, eventually, in_parallel, same};

use super::table::Table;

const NODES: usize = 500;
const ROUNDS: usize = 5;
const COLUMN: &str = "s";

fn drains(cluster: &Cluster, table: &mut Table) -> Result<String> {
    let start = |&user: &User| {
        let agent = cluster.lab.agent_on(Dataplane::Proxy, &cluster.addresses())?.flag("--calico-configmap=never");
        let agent = agent.user(user)?.started()?;
        eventually("its watch", || same(agent.json("status")?["agent"]["watches_drains"].as_bool(), Some(true)))?;
        anyhow::Ok(agent)
    };
    let agents = [User::Agent, User::Kubelet].repeat(10).iter().map(start).collect::<Result<Vec<_>>>()?;
    let backend = cluster.address(0);
    for _ in 0..ROUNDS {
        let started = Instant::now();
        cluster.lbctl(&format!("drain {backend}"))?;
        in_parallel(&agents, |agent| eventually("the drain", || same(agent.metric("backend_drained")?, 1.0)))?;
        table.add("From typing `drain --cluster` until 20 agents have it", COLUMN, started.elapsed().as_secs_f64());
        cluster.lbctl(&format!("undrain {backend}"))?;
        in_parallel(&agents, |agent| agent.wait_state(backend, "ready"))?;
    }
    Ok(agents[0].http("/summary")?.1)
}

pub fn run(lab: &Lab) -> Result<()> {
    let (cluster, mut table) = (Cluster::start(lab, 2, &[])?, Table::default());
    cluster.grant_discovery()?;
    let summary = drains(&cluster, &mut table)?;
    let (mut registry, hosts) = (Registry::new(&cluster)?, [lab.node("most")?, lab.node("some")?]);
    for host in &hosts {
        let summary = summary.clone();
        lab.stand_in_kubelet(host, move |_| Ok(summary.clone()))?;
    }
    for number in 0..NODES {
        let name = format!("node{number}");
        registry.add_node(&name, &hosts[usize::from(number % 10 == 0)])?;
        registry.add_pod(&name, "apiserver-lb")?;
    }
    let mut faults = Vec::new();
    let cases = [
        ("`status --cluster` of 500 nodes", None, NODES),
        ("The same with 50 switched off", Some(1), 450),
        ("The same with all switched off", Some(0), 0),
    ];
    for (row, silenced, expected) in cases {
        faults.extend(silenced.map(|index| lab.silence(&hosts[index])).transpose()?);
        for _ in 0..ROUNDS {
            let (started, status) = (Instant::now(), cluster.status()?);
            table.add(row, COLUMN, started.elapsed().as_secs_f64());
            let answered =
                status["nodes"].as_array().into_iter().flatten().filter(|node| node["reason"].is_null()).count();
            ensure!(answered == expected, "{answered} nodes answered, and not {expected}: {}", status["nodes"][0]);
        }
    }
    println!("\n{table}");
    Ok(())
}
