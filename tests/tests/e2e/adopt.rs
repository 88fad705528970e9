//! One `helm install` on a kubeadm cluster behind haproxy, with stock certificates.

use std::net::SocketAddr;

use anyhow::Result;
use lb_lab::{Console, Incumbent, Lab, PORT, eventually, has, in_parallel, manual, same};

use crate::{
    cluster::{Cluster, WORKER, is_clean},
    say,
};

const ENDPOINT: &str = "api.lab.test:6443";
const CONFIGURATION: &str = "apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
controlPlaneEndpoint: api.lab.test:6443
";

/// Kubernetes' own files and settings, and the processes that would have to restart to read new ones.
fn fingerprint(cluster: &Cluster) -> Result<Vec<String>> {
    let script = "pidof kubelet kube-proxy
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

pub fn run(lab: &Lab) -> Result<()> {
    let [install, status] = manual::blocks("docs/intercept.md", "Adopting a cluster")?;
    let [in_readme, _] = manual::blocks("README.md", "apiserver-lb")?;
    let [_, uninstall] = manual::blocks("docs/install.md", "Uninstalling")?;
    same(in_readme, install.as_str())?;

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

    let victim = cluster.used_by_kube_proxy()?;
    drop(haproxy);
    cluster.cut_power(victim)?;
    cluster.program_a_service_in_time()?;
    cluster.wait_until_missed(victim)?;
    cluster.wait_for_heartbeat()?;
    same(cluster.readiness()?, readiness.as_str())?;

    say("haproxy and the control plane return, and the worker reboots");
    let _haproxy = start_haproxy()?;
    cluster.machines[victim].power_on()?;
    cluster.machines[WORKER].reboot()?;
    cluster.wait_until_whole()?;
    cluster.wait_until_intercepted(&[victim, WORKER], ENDPOINT)?;
    wait_until_both_use(&cluster, |peer| !is_haproxy(peer))?;
    cluster.program_a_service()?;
    // kubelet itself may report a moment of unreadiness as it starts.
    let readiness = cluster.readiness()?;

    say("helm uninstall, and cleaning up");
    cluster.machines[0].sh(&uninstall)?;
    cluster.machines.iter().try_for_each(is_clean)?;
    cluster.program_a_service()?;
    cluster.machines[WORKER].sh("systemctl restart kubelet")?;
    eventually("kubelet to use haproxy again", || same(cluster.peers_of("kubelet")?, ["192.0.2.100"]))?;
    cluster.wait_for_heartbeat()?;
    same(cluster.readiness()?, readiness)
}
