//! The shipped image, static pod and chart, under a real kubelet and containerd.

use std::{
    collections::BTreeSet,
    fs,
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use lb_lab::{
    Cluster, Daemon, FLOATING_VIP, LOOPBACK_VIP, Lab, Load, Machine, Neighbour, PACKET_VIP, Router, User, built,
    eventually, manual, output, require,
};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::{bgp::PASSWORD, calico, common::*};

crate::scenarios![
    the_static_pod_carries_kubelet_through_faults_and_reboots,
    the_chart_installs_updates_without_a_failed_connect_and_uninstalls,
    the_plain_manifest_cures_calico_where_only_a_worker_lacks_ebpf,
];

fn booted<'a>(lab: &'a Lab, name: &str, server: &str, denies_bpf: bool) -> Result<Machine<'a>> {
    let mut machine = Machine::new(lab, lab.node(name)?, server)?;
    machine.denies_bpf = denies_bpf;
    machine.start_containerd()?;
    machine.import(&built(IMAGE)?).map(|()| machine)
}

fn renewal(cluster: &Cluster, through: usize) -> Result<String> {
    let mut kubectl = cluster.lab.kubectl(&cluster.lab.switch, cluster.address(through))?;
    output(kubectl.args(["-n", "kube-node-lease", "get", "lease", "node", "-o", "jsonpath={.spec.renewTime}"]))
}

pub fn renews_again(cluster: &Cluster, through: usize) -> Result<()> {
    let before = eventually("the node's Lease", || renewal(cluster, through))?;
    eventually("a renewal", || require!(renewal(cluster, through)? != before, "there is none"))
}

/// A node whose kubelet reaches the cluster only through the static pod.
pub fn on_the_static_pod<'a>(cluster: &Cluster<'a>) -> Result<Machine<'a>> {
    let lab = cluster.lab;
    let mut machine = booted(lab, "node", "localhost:6443", false)?;
    let mut manifest = machine.command(built("apiserver-lb")?);
    manifest.args([
        "manifest",
        "static-pod",
        "--kubeconfig=/etc/kubernetes/kubelet.conf",
        "--pin-dir=/sys/fs/bpf/apiserver-lb",
    ]);
    manifest.arg("--cgroup").arg(&lab.cgroup).args(cluster.addresses().iter().map(|seed| format!("--backend={seed}")));
    machine.write("/etc/kubernetes/manifests/apiserver-lb.yaml", output(&mut manifest)?)?;
    machine.start_kubelet()?;
    same(&machine.wait_vip("socket", "serving")?["warnings"], &json!([]))?;
    eventually("its mirror pod to be ready", || {
        has(&cluster.kubectl("-n kube-system get pod apiserver-lb-node")?, "1/1")
    })?;
    Ok(machine)
}

fn the_static_pod_carries_kubelet_through_faults_and_reboots(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::start(lab, 3, &[])?;
    let mut machine = on_the_static_pod(&cluster)?;

    // Every backend that kubelet uses dies, but one must be left.
    let used = eventually("kubelet's connections", || {
        let flows = machine.lbctl("flows")?;
        let backends = rows(&flows["flows"]).iter().filter_map(|flow| flow["backend"].as_str()?.parse().ok());
        Some(backends.collect::<BTreeSet<SocketAddr>>())
            .filter(|used| (1..3).contains(&used.len()))
            .context(flows.to_string())
    })?;
    let (victims, survivors): (Vec<_>, Vec<_>) = (0..3).partition(|&index| used.contains(&cluster.address(index)));
    renews_again(&cluster, survivors[0])?;
    let died = Instant::now();
    let mut faults =
        victims.iter().map(|&index| lab.silence(&cluster.servers[index].host)).collect::<Result<Vec<_>>>()?;
    renews_again(&cluster, survivors[0])?;
    // This is the limit after which the node would be marked NotReady.
    ensure!(died.elapsed() < Duration::from_secs(40), "the Lease was renewed only after {:?}", died.elapsed());
    has(&machine.sh("cat /var/log/pods/*apiserver-lb*/*/0.log")?, ", as it is dead")?;
    same(fs::read_to_string(lab.dir.join("kubelet-node.log"))?.contains("Failed to update lease"), false)?;

    faults.truncate(1);
    let reboot = |machine: &mut Machine, cluster: &Cluster, through| {
        machine.reboot()?;
        ensure!(lab.connect(&machine.host, LOOPBACK_VIP).is_err(), "the VIP outlived the reboot");
        machine.start_kubelet()?;
        machine.wait_vip("socket", "serving")?;
        renews_again(cluster, through)
    };
    reboot(&mut machine, &cluster, survivors[0])?;

    for index in 3..6 {
        cluster.add(&[])?;
        cluster.launch(index)?;
    }
    eventually("the new machines to be cached", || {
        let cache = fs::read_to_string(machine.path("/var/lib/apiserver-lb/cache.json"))?;
        (3..6).try_for_each(|index| has(&cache, &cluster.address(index).to_string()))
    })?;
    (0..3).try_for_each(|index| cluster.servers[index].stop(Signal::SIGKILL))?;
    reboot(&mut machine, &cluster, 3)
}

fn helm(cluster: &Cluster, arguments: &str) -> Result<String> {
    let mut helm = cluster.lab.switch.command("helm");
    helm.env("HOME", &cluster.lab.dir)
        .arg("--kubeconfig")
        .arg(cluster.lab.kubeconfig(User::Admin, cluster.address(0))?);
    output(helm.current_dir(source("deploy")).arg("--namespace=kube-system").args(arguments.split(' ')))
}

fn rolled_out(cluster: &Cluster, name: &str) -> Result<()> {
    // A rollout is several steps of the controller and of kubelet, each of which waits for its turn on a busy machine.
    lb_lab::within(lb_lab::DEADLINE * 3, "the DaemonSet to be ready", || {
        cluster.kubectl(&format!("-n kube-system rollout status daemonset/{name} --timeout=5s"))?;
        same(cluster.kubectl(&format!("-n kube-system get daemonset/{name} -o jsonpath={{.status.numberReady}}"))?, "1")
    })
    .map_err(|error| {
        let seen = cluster.kubectl("-n kube-system get daemonsets,pods,nodes --show-labels").unwrap_or_default();
        error.context(format!("{name}, in this cluster:\n{seen}"))
    })
}

/// The node plays the manual's third, which has settings of its own.
fn the_chart_announces_routes(cluster: &Cluster, machine: &Machine) -> Result<()> {
    let lab = cluster.lab;
    let router = Router::new(lab, &[])?;
    machine.host.sh("ip route add 203.0.113.0/24 via 192.0.2.1")?;
    let _speaker =
        router.speak(Daemon::Bird, &Neighbour::of(std::slice::from_ref(&machine.host), 64_502, Some(PASSWORD)), "")?;
    let ([values], file) = (manual::blocks("docs/bgp.md", "In the chart")?, lab.dir.join("values.yaml"));
    fs::write(&file, values.replace("cp3:", "node:").replace("203.0.113.1", "192.0.2.1"))?;
    cluster.kubectl(&format!("-n kube-system create secret generic bgp-passwords --from-literal=rack2={PASSWORD}"))?;
    let upgrade = format!("upgrade apiserver-lb ./chart --set host.cgroup={}", lab.cgroup.display());
    helm(cluster, &format!("{upgrade} --values {}", file.display()))?;
    eventually("the route", || same(router.next_hops(PACKET_VIP.ip())?, [machine.host.number]))?;
    lab.connect(&router.client, PACKET_VIP)?.check()?;

    helm(cluster, &format!("{upgrade} --set floatingVip.address={PACKET_VIP} --set floatingVip.announce=route"))?;
    eventually("the table", || has(&machine.host.sh("ip route show table 198")?, "198.51.100.1 dev apiserver-lb"))?;
    machine.host.sh("ip route del 203.0.113.0/24").map(drop)
}

fn workers_can_write_nothing(cluster: &Cluster) -> Result<()> {
    for namespace in ["kube-system", "default", "kube-public", "kube-node-lease"] {
        let rights = |account| {
            cluster
                .kubectl(&format!("auth can-i --list -n {namespace} --as=system:serviceaccount:kube-system:{account}"))
        };
        let (ours, anyones) = (rights("apiserver-lb")?, rights("no-such-account")?);
        let is_anyones =
            |right: &&str| anyones.lines().any(|line| line.split_whitespace().eq(right.split_whitespace()));
        for right in ours.lines().filter(|right| !is_anyones(right)) {
            let mut verbs = right.rsplit('[').next().unwrap_or_default().trim_end_matches(']').split(' ');
            ensure!(verbs.all(|verb| ["get", "list", "watch"].contains(&verb)), "in {namespace} it has {right}");
        }
    }
    Ok(())
}

fn the_chart_installs_updates_without_a_failed_connect_and_uninstalls(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::prepare(lab, 1, &[])?;
    cluster.use_stock_certificate(0)?;
    cluster.restart(0)?;
    let _controllers = cluster.controllers()?;
    let mut machine = booted(lab, "node", &cluster.address(0).to_string(), false)?;
    let before = settled_snapshot(&machine.host)?;
    machine.start_kubelet()?;

    let values = format!(
        "apiserver-lb ./chart --set host.cgroup={} --set vips={{127.0.0.1:6443,198.51.100.1:6443}}",
        lab.cgroup.display()
    );
    let notes = helm(&cluster, &format!("install {values}"))?;
    ["helm test apiserver-lb", "apiServer.certSANs", "After a reboot"].iter().try_for_each(|part| has(&notes, part))?;
    rolled_out(&cluster, "apiserver-lb")?;
    eventually("it to use its own rights", || {
        let status = machine.wait_vip("socket", "serving")?;
        same(&status["agent"]["watches_drains"], &json!(true))?;
        has(&status["warnings"].to_string(), "add 127.0.0.1 to apiServer.certSANs")?;
        same(
            [&status["agent"]["discovery"], &status["agent"]["calico"]],
            [&json!("watch-endpointslices"), &json!(null)],
        )
    })?;
    workers_can_write_nothing(&cluster)?;
    has(&cluster.kubectl("-n kube-system get daemonset/apiserver-lb -o yaml")?, "--backend=192.0.2.11:6443")?;
    // With a single apiserver there is nowhere to fail over to.
    has(
        &error_of(helm(&cluster, "test apiserver-lb"))?,
        "On node: kubelet is not protected: it is connected to 192.0.2.11:6443",
    )?;

    let mut held = lab.connect(&machine.host, LOOPBACK_VIP)?;
    held.check()?;
    let loads = [LOOPBACK_VIP, PACKET_VIP].map(|vip| Load::requests(lab, &machine.host, vip, 20));
    helm(&cluster, &format!("upgrade {values} --set nodeSelector.kubernetes\\.io/hostname=node"))?;
    rolled_out(&cluster, "apiserver-lb")?;
    same(cluster.kubectl("get roles,clusterroles --all-namespaces")?.contains("apiserver-lb-calico"), false)?;

    cluster.kubectl("label node node node-role.kubernetes.io/control-plane=")?;
    helm(&cluster, &format!("upgrade {values} --set floatingVip.address={FLOATING_VIP}"))?;
    rolled_out(&cluster, "apiserver-lb-control-plane")?;
    eventually("the Lease", || {
        has(&cluster.kubectl("-n kube-system get lease apiserver-lb-floating-vip")?, "node_02:")
    })?;
    lab.connect(&lab.node("client")?, FLOATING_VIP)?.check()?;
    same(&machine.lbctl("status")?["agent"]["calico"], &json!("Calico is not installed"))?;
    held.check()?;
    loads.into_iter().try_for_each(|load| load?.finish().ensure_flawless())?;

    the_chart_announces_routes(&cluster, &machine)?;
    has(&error_of(helm(&cluster, "uninstall apiserver-lb"))?, "On node: 1 connections use the VIP 127.0.0.1:6443")?;
    machine.wait_vip("socket", "serving")?;
    cluster.kubectl("-n kube-system annotate service apiserver-lb apiserver-lb/uninstall=force")?;
    helm(&cluster, "uninstall apiserver-lb")?;
    held.check()?;
    eventually("the cluster to be clean", || {
        let kinds = "daemonsets,jobs,pods,services,serviceaccounts,configmaps,leases,roles,rolebindings";
        let left =
            cluster.kubectl(&format!("get {kinds},clusterroles,clusterrolebindings --all-namespaces -o name"))?;
        same(Vec::from_iter(left.lines().filter(|name| name.contains("apiserver-lb"))), [""; 0])
    })?;
    is_clean(&machine, &before)
}

fn is_clean(machine: &Machine, before: &str) -> Result<()> {
    let lab = machine.lab;
    same(machine.host.snapshot()?, before)?;
    same(
        machine
            .sh(&format!(
                "ls /sys/fs/bpf /var/lib | grep apiserver-lb || bpftool cgroup show {}",
                lab.cgroup.display()
            ))?
            .trim(),
        "",
    )
}

fn apply_file(cluster: &Cluster, path: &str, replacements: &[(&str, &str)]) -> Result<()> {
    let (mut text, copy) = (fs::read_to_string(source(path))?, cluster.lab.dir.join("applied.yaml"));
    for (from, to) in replacements {
        has(&text, from)?;
        text = text.replace(from, to);
    }
    fs::write(&copy, text)?;
    cluster.kubectl(&format!("apply -f {}", copy.display())).map(drop)
}

fn the_plain_manifest_cures_calico_where_only_a_worker_lacks_ebpf(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 1, &[])?;
    let _controllers = cluster.controllers()?;
    let mut worker = booted(lab, "node", &cluster.address(0).to_string(), true)?;
    let mut control_plane = booted(lab, "control-plane", &cluster.address(0).to_string(), false)?;
    let before = settled_snapshot(&control_plane.host)?;
    [&mut worker, &mut control_plane].into_iter().try_for_each(Machine::start_kubelet)?;
    eventually("its Node", || cluster.kubectl("label node control-plane node-role.kubernetes.io/control-plane="))?;
    calico::install_calico(&cluster)?;
    calico::set_map(&cluster, &json!({}))?;
    has(&error_of(calico::installer(&cluster, &worker.host))?, &lb_lab::SERVICE.ip().to_string())?;

    let cgroup = format!("{{path: {},", lab.cgroup.display());
    let confined =
        [("{path: \"/sys/fs/cgroup\",", cgroup.as_str()), ("- run\n", "- run\n            - --cgroup=/host/cgroup\n")];
    apply_file(&cluster, "deploy/apiserver-lb.yaml", &[&[("<apiservers>", "192.0.2.11")], &confined[..]].concat())?;
    ["apiserver-lb", "apiserver-lb-control-plane"].iter().try_for_each(|name| rolled_out(&cluster, name))?;
    has(&worker.wait_vip("proxy", "serving")?["vips"].to_string(), "map creation failed with EACCES")?;
    control_plane.wait_vip("socket", "serving")?;
    eventually("Calico's installer to succeed", || calico::installer(&cluster, &worker.host))?;
    eventually("the Event", || {
        has(&cluster.kubectl("-n kube-system get events")?, "rollout restart daemonset/calico-node")
    })?;
    worker.lbctl("calico restore --kubeconfig=/etc/kubernetes/admin.conf")?;
    same(calico::map(&cluster)?, json!(null))?;

    cluster.kubectl(&format!("delete -f {}", source("deploy/apiserver-lb.yaml").display()))?;
    eventually("the agent to stop", || same(&control_plane.lbctl("status")?["agent"], &json!(null)))?;
    apply_file(&cluster, "deploy/cleanup.yaml", &[("NODE_NAME", "control-plane")])?;
    eventually("the one-shot to end", || {
        has(&cluster.kubectl("-n kube-system get pod apiserver-lb-cleanup-control-plane")?, "Completed")
    })?;
    is_clean(&control_plane, &before)
}
