//! `lbctl status --cluster`, with real agents behind stand-in kubelets. The `kubelet` scenarios have a real one.

use anyhow::{Result, ensure};
use lb_lab::{Cluster, Dataplane, LOOPBACK_VIP, Lab, Registry, eventually};
use serde_json::{Value, json};

use crate::common::*;

crate::scenarios![the_odd_nodes_come_first_and_an_unknown_one_has_its_reason];

fn the_odd_nodes_come_first_and_an_unknown_one_has_its_reason(lab: &Lab) -> Result<()> {
    let (cluster, servers) = (Cluster::start(lab, 1, &[])?, [lab.host("cp2", 12)?]);
    let second = lb_lab::StandIn::start(lab, &servers[0])?;
    let (seeds, mut registry) = ([cluster.address(0), second.host.address()], Registry::new(&cluster)?);
    let agent = |name| lab.agent(&lab.node(name)?, &[LOOPBACK_VIP], &seeds);
    let agents = [
        agent("a-pod")?.started()?,
        agent("b-unit")?.started()?,
        agent("c-proxy")?.flag(&format!("--dataplane={}", Dataplane::Proxy)).started()?,
        agent("d-drained")?.started()?,
    ];
    for agent in &agents {
        agent.wait_all_ready(&seeds)?;
        registry.add_agent(agent, if agent.host.name == "b-unit" { "kube-proxy" } else { "apiserver-lb" })?;
    }
    agents[3].lbctl(&format!("drain {}", seeds[0]))?;
    // This process is the nodes' kubelet, and has no connection yet.
    let verdict = error_of(cluster.lbctl("status"))?;
    for part in [
        "Nodes: 4 ready",
        "Workers whose kubelet is not protected: 4.",
        "kubelet on a-pod and 3 more: it has no connection",
    ] {
        has(&verdict, part)?;
    }
    let _held = each(&agents, |agent| lab.connect_many(&agent.host, LOOPBACK_VIP, 2))?;
    eventually("every node to be ready", || has(&cluster.lbctl("status")?, "Nodes: 4 ready, 0 not ready, 0 unknown."))?;

    registry.add_agent(&agent("e-dead")?, "apiserver-lb")?;
    let [off, hostile] = [lab.node("off")?, lab.node("hostile")?];
    let _silence = lab.silence(&off)?;
    let mut summary: Value = serde_json::from_str(&agents[0].http("/summary")?.1)?;
    (summary["version"], summary["ready"], summary["backends"]) = (json!("\u{1b}[2J"), json!(false), json!({}));
    lab.stand_in_kubelet(&hostile, move |_| Ok(summary.to_string()))?;
    for (name, host) in [("f-off", &off), ("h-hostile", &hostile)] {
        registry.add_node(name, host).and_then(|()| registry.add_pod(name, "apiserver-lb"))?;
    }
    registry.add_node("g-empty", &off)?;
    eventually("the whole picture", || {
        let status = cluster.status()?;
        let column = |field: &str| Value::from_iter(rows(&status["nodes"]).iter().map(|node| node[field].clone()));
        same(
            column("name"),
            json!(["e-dead", "f-off", "g-empty", "h-hostile", "d-drained", "c-proxy", "a-pod", "b-unit"]),
        )?;
        same(&column("odd")[5], &json!(["dataplane"]))?;
        has(&column("reason")[0].to_string(), "no agent listens on port 6480")?;
        has(&column("reason")[2].to_string(), "no pod on the host's network")?;
        ensure!(column("reason")[1].is_string() && status["ready"] == false, "{status}");
        same([&status["apiservers"][0]["share"], &status["apiservers"][1]["share"]], [&json!(0.375), &json!(0.625)])
    })?;
    eventually("the table", || {
        let table = error_of(cluster.lbctl("status"))?;
        ensure!(!table.contains('\u{1b}'), "a node's text reached the terminal");
        has(&table, "\\u001b[2J")
    })?;
    // The verdict stands although nobody reads the table, as behind `head`.
    let (reader, writer) = std::io::pipe()?;
    drop(reader);
    same(agent("i-absent")?.lbctl_command("status")?.stdout(writer).status()?.code(), Some(1))?;
    // These agents have no credentials, so the drain never reaches them.
    has(&error_of(cluster.lbctl("drain 192.0.2.12 --force --wait"))?, "some nodes have not seen it")
}
