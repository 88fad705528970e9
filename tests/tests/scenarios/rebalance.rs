//! `lbctl rebalance`, and drains by a Node's name, with only the rights of the chart's ClusterRole.

use std::fs;

use anyhow::Result;
use lb_lab::{Cluster, Connection, Dataplane, Lab, Registry, SERVICE, User, eventually, output};
use serde_json::{Value, json};

use crate::{
    common::*,
    pods::{Worker, wait_steered},
};

crate::scenarios![
    an_operator_drains_by_name_and_then_moves_only_the_excess,
    pods_are_moved_to_the_apiserver_that_has_too_few
];

fn column(outcome: &str, name: &str) -> Result<Value> {
    let outcome: Value = serde_json::from_str(outcome)?;
    Ok(rows(&outcome["apiservers"]).iter().map(|row| row[name].clone()).collect())
}

fn still_open(held: &mut [Connection]) -> usize {
    held.iter_mut().filter_map(|connection| connection.check().ok()).count()
}

fn an_operator_drains_by_name_and_then_moves_only_the_excess(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 2, &[])?;
    let (agents, mut registry) = (nodes(&cluster, &Dataplane::ALL, Some(User::Kubelet))?, Registry::new(&cluster)?);
    agents.iter().try_for_each(|agent| registry.add_agent(agent, "apiserver-lb"))?;
    registry.add_node("second", &cluster.servers[1].host)?;
    let (mut helm, file) = (lab.switch.command("helm"), lab.dir.join("operator.yaml"));
    helm.env("HOME", &lab.dir).args([
        "template",
        "lb",
        "--show-only=templates/operator.yaml",
        "--show-only=templates/orders.yaml",
    ]);
    fs::write(&file, output(helm.arg(source("deploy/chart")))?)?;
    cluster.kubectl(&format!("apply -f {}", file.display()))?;
    cluster.kubectl("create clusterrolebinding operator --clusterrole=lb-operator --user=agent")?;
    let kubeconfig = lab.kubeconfig(User::Agent, cluster.address(0))?;
    let lbctl = |arguments: &str| output(cluster.lbctl_command(arguments)?.env("KUBECONFIG", &kubeconfig));

    has(&eventually("a drain", || lbctl("drain second --reason=new-disk"))?, "agent  new-disk")?;
    has(&error_of(lbctl("drain third"))?, "no Node has that name")?;
    let mut held = each(&agents, |agent| {
        eventually("the drain", || has(&agent.lbctl("backends")?, "new-disk"))?;
        let mut held = lab.connect_many(&agent.host, agent.vip(), 4)?;
        check_all(&mut held).map(|()| held)
    })?;
    lbctl("undrain second")?;
    each(&agents, |agent| agent.wait_all_ready(&cluster.addresses()))?;

    eventually("the skew", || {
        has(&error_of(lbctl("status"))?, "100% from its even share, and `lbctl rebalance --cluster` would move 6")
    })?;
    same(agents[0].metric("backend_even_connections")?, 4.0)?;
    let dry_run = lbctl("rebalance --dry-run -o json")?;
    same([column(&dry_run, "before")?, column(&dry_run, "after")?], [json!([12, 0]), json!([6, 6])])?;
    same(cluster.kubectl("-n kube-system get service apiserver-lb -o yaml")?.contains("rebalance"), false)?;

    has(&lbctl("rebalance")?, "Moving 6 connections")?;
    let folded = format!("6 connections, to give {} its share", cluster.address(1));
    eventually("the timeline", || has(&lbctl("events")?, &folded))?;
    same(Vec::from_iter(held.iter_mut().map(|held| still_open(held))), [2; 3])?;
    each(&agents, |agent| same(agent.metric("resets_total{reason=\"rebalance\"")?, 2.0))?;

    // On one node, a Node's name needs a kubeconfig too.
    let drained = output(agents[0].lbctl_command("drain second --reason=here")?.env("KUBECONFIG", &kubeconfig))?;
    has(&drained, "drained by an operator").and_then(|()| has(&drained, "here"))
}

fn pods_are_moved_to_the_apiserver_that_has_too_few(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 2, &[])?;
    let Worker { agent, kube_proxy: _kube_proxy } = &Worker::start(&cluster, "nftables")?;
    let pod = lab.pod(&agent.host, &[])?;
    let connect = |_| lab.connect_until(&pod, SERVICE, &cluster.servers[0].host);
    let mut held = (0..6).map(connect).collect::<Result<Vec<_>>>()?;
    eventually("the six", || same(column(&agent.lbctl("rebalance --dry-run -o json")?, "before")?, json!([6, 0])))?;
    has(&agent.lbctl("rebalance")?, "Moving 3 connections")?;
    wait_steered(agent, &[cluster.address(1)])?;
    let moved = format!("3 connections, to give {} its share: {}", cluster.address(1), pod.v4);
    eventually("them to have moved", || has(&agent.lbctl("events")?, &moved))?;
    wait_steered(agent, &[])?;
    same(still_open(&mut held), 3)
}
