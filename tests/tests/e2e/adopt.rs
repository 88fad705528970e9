//! One `helm install` on a kubeadm cluster behind haproxy, with stock certificates.

use std::net::SocketAddr;

use anyhow::Result;
use lb_lab::{Console, DEADLINE, Incumbent, Lab, PORT, eventually, has, in_parallel, manual, same, within};

use crate::{
    cluster::{Cluster, WORKER, is_clean},
    control_plane, leader, say,
    transcripts::Transcripts,
};

pub const PAGE: &str = "docs/helm.md";
pub const ENDPOINT: &str = "api.lab.test:6443";
pub const CONFIGURATION: &str = "apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
controlPlaneEndpoint: api.lab.test:6443
";

/// Kubernetes' own files and settings, and the processes that would have to restart to read new ones.
fn fingerprint(cluster: &Cluster) -> Result<Vec<String>> {
    // These are the oldest of their names, since each has its own name for a moment whenever it starts a child.
    let script = "pgrep --oldest --exact kubelet; pgrep --oldest --exact kube-proxy
        find /etc/kubernetes /etc/hosts /var/lib/kubelet/{config.yaml,kubeadm-flags.env} -type f | sort | xargs sha256sum";
    let mut all = in_parallel(&cluster.machines, |machine| machine.sh(script))?;
    all.push(cluster.kubectl("-n kube-system get configmap kube-proxy kubelet-config kubeadm-config -o yaml")?);
    Ok(all)
}

fn wait_until_both_use(cluster: &Cluster, is_right: impl Fn(&str) -> bool) -> Result<()> {
    ["kubelet", "kube-proxy"].into_iter().try_for_each(|program| {
        eventually(&format!("the worker's {program} to use the right address"), || {
            let peers = cluster.peers_of(program)?;
            lb_lab::require!(!peers.is_empty() && peers.iter().all(|peer| is_right(peer)), "it has {peers:?}")
        })
    })
}

/// The names of our objects, and our annotations on others.
fn our_objects(cluster: &Cluster) -> Result<Vec<String>> {
    let kinds = "daemonsets,jobs,pods,services,serviceaccounts,configmaps,secrets,leases,roles,rolebindings";
    let all = cluster.kubectl(&format!("get {kinds},clusterroles,clusterrolebindings --all-namespaces -o yaml"))?;
    Ok(all.lines().filter(|line| line.contains("apiserver-lb")).map(String::from).collect())
}

fn nothing_but_an_uninstall_cleans_up(cluster: &Cluster) -> Result<()> {
    // A map that had been removed and made again would have another ID.
    let pinned = || {
        cluster.machines[WORKER].sh("bpftool map show pinned /sys/fs/bpf/apiserver-lb/socket/lb_flows_v2 | sed -n 1p")
    };
    let (before, peers) = (pinned()?, cluster.peers_of("kubelet")?);
    has(&before, "lb_flows")?;
    for step in [
        "helm -n kube-system upgrade apiserver-lb deploy/chart --reuse-values --set 'extraArgs={--log-level=debug}'",
        "helm -n kube-system rollback apiserver-lb",
        "kubectl -n kube-system delete pods --selector app.kubernetes.io/instance=apiserver-lb",
    ] {
        say(step);
        cluster.machines[0].sh(&format!("{step}; kubectl -n kube-system rollout status daemonset/apiserver-lb"))?;
        cluster.wait_until_intercepted(&[WORKER], ENDPOINT)?;
        same((pinned()?, cluster.peers_of("kubelet")?), (before.clone(), peers.clone()))?;
    }
    cluster.machines[0].sh("kubectl -n kube-system rollout status daemonset/apiserver-lb-control-plane").map(drop)
}

fn uninstalling_is_refused_while_a_client_needs_a_vip(cluster: &Cluster, uninstall: &str) -> Result<()> {
    say("helm uninstall, while a client and Calico's ConfigMap depend on a VIP");
    let (worker, map) = (&cluster.machines[WORKER], "configmap kubernetes-services-endpoint -n kube-system");
    let address = "--from-literal=KUBERNETES_SERVICE_HOST=127.0.0.1 --from-literal=KUBERNETES_SERVICE_PORT=6443";
    cluster.kubectl(&format!("create {map} {address}"))?;
    let client = "curl -skN --cert /var/lib/kubelet/pki/kubelet-client-current.pem";
    worker.sh(&format!("systemd-run --unit=client {client} 'https://127.0.0.1:6443/api/v1/services?watch=true'"))?;
    eventually("the client to connect", || has(&worker.sh("lbctl flows")?, "127.0.0.1:6443"))?;
    let refusal = cluster.machines[0].sh(&format!("! {} 2>&1", uninstall.trim_end()))?;
    has(&refusal, "On worker: 1 connections use the VIP 127.0.0.1:6443")?;
    has(&refusal, "kubernetes-services-endpoint names the VIP")?;
    cluster.wait_until_intercepted(&[0, 1, 2, WORKER], ENDPOINT)?;
    worker.sh("systemctl stop client")?;
    cluster.kubectl(&format!("delete {map}")).map(drop)
}

pub fn run(lab: &Lab) -> Result<()> {
    let ([install], [test, status]) = (manual::blocks(PAGE, "Install")?, manual::blocks(PAGE, "Verify")?);
    let [in_readme, _] = manual::blocks("README.md", "apiserver-lb")?;
    let [uninstall, _] = manual::blocks(PAGE, "Uninstall")?;
    same(in_readme, install.as_str())?;
    same(install.contains("--set"), false)?;

    let balancer = lab.host("balancer", 100)?;
    let backends = [11, 12, 13].map(|number| SocketAddr::from(([192, 0, 2, number], PORT)));
    let start_haproxy = || Incumbent::Haproxy.start_on(balancer.address(), lab, &balancer, &backends);
    let is_haproxy = |peer: &str| peer == balancer.v4.to_string();
    let mut cluster = Cluster::boot(lab)?;
    in_parallel(&cluster.machines, |machine| machine.sh("echo 192.0.2.100 api.lab.test >> /etc/hosts"))?;
    let haproxy = start_haproxy()?;
    cluster.create(CONFIGURATION, "kubeadm init --config kubeadm.yaml --upload-certs")?;
    wait_until_both_use(&cluster, is_haproxy)?;
    let (before, readiness) = (fingerprint(&cluster)?, cluster.readiness()?);

    say("helm install");
    cluster.machines[0].sh(&format!("CHART=deploy/chart\n{install}"))?;
    has(&cluster.machines[0].sh(&status)?, "api.lab.test:6443  192.0.2.100:6443  intercepted")?;
    cluster.wait_until_intercepted(&[0, 1, 2, WORKER], ENDPOINT)?;
    wait_until_both_use(&cluster, |peer| !is_haproxy(peer))?;
    eventually("haproxy to have no client", || same(balancer.sh("ss -Htn state established sport 6443")?, ""))?;
    same(fingerprint(&cluster)?, before)?;
    has(&cluster.machines[0].sh("lbctl status --cluster")?, "Workers whose kubelet is not protected: 0.")?;

    let victim = cluster.used_by_kube_proxy()?;
    leader::start(&cluster, victim)?;
    let lists = leader::lists(&cluster)?;
    let mut transcripts = Transcripts::default();
    transcripts.record_at_rest(&cluster)?;
    drop(haproxy);
    cluster.cut_power(victim)?;
    cluster.program_a_service_in_time()?;
    cluster.wait_until_missed(victim)?;
    leader::check_and_stop(&cluster, lists)?;
    cluster.wait_for_heartbeat()?;
    same(cluster.readiness()?, readiness.as_str())?;
    transcripts.record_outage(&cluster, (victim + 1) % WORKER)?;

    say("haproxy and the control plane return, and the worker reboots");
    let _haproxy = start_haproxy()?;
    cluster.machines[victim].power_on()?;
    cluster.machines[WORKER].reboot()?;
    cluster.wait_until_whole()?;
    cluster.wait_until_intercepted(&[victim, WORKER], ENDPOINT)?;
    wait_until_both_use(&cluster, |peer| !is_haproxy(peer))?;
    cluster.program_a_service()?;
    transcripts.record_maintenance(&cluster)?;
    transcripts.check_manual()?;
    // kubelet itself may report a moment of unreadiness as it starts.
    let readiness = cluster.readiness()?;
    control_plane::protect_and_freeze(&mut cluster)?;

    nothing_but_an_uninstall_cleans_up(&cluster)?;
    uninstalling_is_refused_while_a_client_needs_a_vip(&cluster, &uninstall)?;

    say("helm uninstall, with a control plane down and a drain in force");
    const DOWN: usize = 2;
    cluster.cut_power(DOWN)?;
    eventually("a drain", || cluster.machines[0].sh("lbctl drain 192.0.2.13 --cluster --force"))?;
    cluster.machines[0].sh(&uninstall)?;
    [0, 1, WORKER].into_iter().try_for_each(|index| is_clean(&cluster.machines[index]))?;
    say("that control plane returns");
    cluster.machines[DOWN].power_on()?;
    cluster.wait_until_whole()?;
    within(DEADLINE * 2, "nothing of ours to be left in the cluster", || same(our_objects(&cluster)?, [""; 0]))?;
    // kubelet may create the pod's empty directories before it learns that the pod is deleted.
    cluster.machines[DOWN]
        .sh("! pgrep apiserver-lb && rm -rf /var/lib/apiserver-lb && rm -df /sys/fs/bpf/apiserver-lb")?;
    is_clean(&cluster.machines[DOWN])?;
    cluster.program_a_service()?;
    cluster.machines[WORKER].sh("systemctl restart kubelet")?;
    eventually("kubelet to use haproxy again", || same(cluster.peers_of("kubelet")?, ["192.0.2.100"]))?;
    cluster.wait_for_heartbeat()?;
    same(cluster.readiness()?, readiness)?;

    say("helm install once more, and helm test");
    cluster.machines[0].sh(&format!("CHART=deploy/chart\n{install}{test}")).map(drop)
}
