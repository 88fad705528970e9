//! Taking an apiserver out of service from one terminal, under a real kubelet and a leading kube-scheduler.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use lb_lab::{Cluster, Informers, LOOPBACK_VIP, Lab, eventually, require};
use serde_json::{Value, json};

use crate::{common::*, kubelet};

crate::scenarios![kubelet_and_a_leader_move_without_a_relist_or_a_lost_lease];

/// How often kubelet has asked an apiserver for this, on any resource.
fn kubelets_requests(cluster: &Cluster, index: usize, verb: &str) -> usize {
    let is_kubelets =
        |request: &Value| request["userAgent"].as_str().is_some_and(|agent| agent.starts_with("kubelet/"));
    cluster.audit(index).iter().filter(|request| is_kubelets(request) && request["verb"] == verb).count()
}

fn kubelet_and_a_leader_move_without_a_relist_or_a_lost_lease(lab: &Lab) -> Result<()> {
    lab.prioritize()?;
    let cluster = Cluster::start(lab, 2, &[])?;
    let machine = kubelet::on_the_static_pod(&cluster)?;
    eventually("the node to be asked through its kubelet", || has(&cluster.lbctl("status")?, "Nodes: 1 ready"))?;
    let backends_of = |filter: &str| {
        let flows = machine.lbctl(&format!("flows {filter}"))?;
        let backends = rows(&flows["flows"]).iter().map(|flow| flow["backend"].as_str()?.parse().ok());
        backends.collect::<Option<Vec<SocketAddr>>>().filter(|all| !all.is_empty()).context(flows.to_string())
    };
    let old = eventually("kubelet's connection", || backends_of("--process kubelet"))?[0];
    let new_index = usize::from(old == cluster.address(0));
    let new = cluster.address(new_index);
    machine.lbctl(&format!("drain {new}"))?;
    let mut scheduler = Informers::start_leading(lab, &machine.host, LOOPBACK_VIP)?;
    machine.lbctl(&format!("undrain {new}"))?;
    ensure!(backends_of("--process kube-scheduler")?.contains(&old), "the scheduler is not on {old}");
    let lists = kubelets_requests(&cluster, new_index, "list");

    cluster.lbctl(&format!("drain {old} --disconnect --wait"))?;
    scheduler.until_rewatched()?;
    same((scheduler.keeps_lease()?, scheduler.relists()), (true, 0))?;
    kubelet::renews_again(&cluster, new_index)?;
    eventually("kubelet to watch again", || {
        require!(kubelets_requests(&cluster, new_index, "watch") >= 4, "it does not")
    })?;
    same(kubelets_requests(&cluster, new_index, "list"), lists)?;
    ensure!(backends_of("--process kube")?.iter().all(|&backend| backend == new), "some are left on {old}");
    eventually("the shares", || same(&cluster.status()?["apiservers"][new_index]["share"], &json!(1.0)))?;

    let script = "while true; do busybox sleep 5 | busybox nc 127.0.0.1 6443; done";
    let container =
        json!({"name": "client", "image": "localhost/busybox:lab", "command": ["busybox", "sh", "-c", script]});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "client"}, "spec": {"hostNetwork": true, "containers": [container]}});
    machine.write("/etc/kubernetes/manifests/client.json", pod.to_string())?;
    same(eventually("the pod's connection", || backends_of("--pod default/client-node"))?, [new])?;

    // In its container lbctl sees none of the node's processes, and names their cgroups instead.
    let flows = cluster.kubectl("-n kube-system exec apiserver-lb-node -- lbctl flows -o json")?;
    has(&flows, "\"cgroup\": \"system\"")
}
