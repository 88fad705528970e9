//! The unit and the static pod under enforcing SELinux and under AppArmor, on pure cgroup v2.

use std::{fs, time::Duration};

use anyhow::Result;
use lb_lab::{
    Cluster, Console, Guest, LOOPBACK_VIP, Lab,
    SecurityModule::{AppArmor, SeLinux},
    User, eventually, has, manual, output, require, same, within,
};
use serde_json::{Value, json};

use crate::say;

const PAGE: &str = "docs/install.md";
const MANIFEST: &str = "/etc/kubernetes/manifests/apiserver-lb.yaml";
const EMULATED: Duration = Duration::from_secs(400);

/// Waits for an agent with this security label to serve the VIP, and gives its status.
fn serves(guest: &Guest, label: &str, dataplane: &str) -> Result<Value> {
    within(EMULATED, &format!("an agent that runs as {label}"), || {
        std::thread::sleep(Duration::from_secs(2));
        has(&guest.sh("cat /proc/$(pidof apiserver-lb)/attr/current")?, label)
    })?;
    let status = guest.wait_ready_on(dataplane)?;
    same(guest.sh("curl -fsk https://127.0.0.1:6443/readyz")?, "ok")?;
    eventually("it to use kubelet's credentials", || {
        require!(guest.lbctl("status")?["agent"]["discovery"].is_string(), "it does not")
    })?;
    same(&status["warnings"], &json!([])).map(|()| status)
}

/// kubelet's only way to the API is the VIP.
fn kubelet_works(cluster: &Cluster) -> Result<()> {
    let renewal = || cluster.kubectl("-n kube-node-lease get lease node -o jsonpath={.spec.renewTime}");
    let before = within(EMULATED, "the node's Lease", renewal)?;
    within(EMULATED, "a renewal", || require!(renewal()? != before, "there is none"))
}

pub fn run(lab: &Lab) -> Result<()> {
    let ([unit], [static_pod]) = (manual::blocks(PAGE, "systemd unit")?, manual::blocks(PAGE, "Static pod")?);
    let [remove_unit] = manual::blocks(PAGE, "Uninstall")?;
    let cluster = Cluster::start(lab, 1, &[])?;
    let (kubeconfig, config) = (lab.dir.join("kubelet.conf"), lab.dir.join("config.yaml"));
    let mut flatten = lab.switch.command("kubectl");
    flatten.args(["config", "view", "--flatten", "--kubeconfig"]).arg(lab.kubeconfig(User::Kubelet, LOOPBACK_VIP)?);
    fs::write(&kubeconfig, output(&mut flatten)?)?;
    let settings = json!({"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "staticPodPath": "/etc/kubernetes/manifests", "cgroupDriver": "systemd"});
    fs::write(&config, settings.to_string())?;

    say("booting with SELinux");
    let guest = Guest::boot(lab, SeLinux, &[&kubeconfig, &config, &lab.kubeadm_image("pause", "3.10.1")?])?;
    let is_enforcing =
        |guest: &Guest| same(guest.sh("getenforce; stat -fc %T /sys/fs/cgroup")?, "Enforcing\ncgroup2fs\n");
    is_enforcing(&guest)?;
    guest.sh(
        "cp kubelet.conf /etc/kubernetes; cp config.yaml /var/lib/kubelet; ctr -n k8s.io images import pause.tar",
    )?;
    guest.install_programs()?;

    say("the unit, across a reboot");
    guest.sh(&unit)?;
    serves(&guest, ":initrc_t:", "socket")?;
    let guest = guest.reboot(SeLinux)?;
    is_enforcing(&guest)?;
    serves(&guest, ":initrc_t:", "socket")?;
    guest.sh(&remove_unit)?;

    say("the static pod as container_t");
    guest.sh(&format!("{static_pod}sed -i s/spc_t/container_t/ {MANIFEST}; systemctl enable --now kubelet"))?;
    let reason = serves(&guest, ":container_t:", "proxy")?["vips"][0]["reason"].to_string();
    has(&reason, "map creation failed with EACCES")?;
    has(&reason, "run with the SELinux type spc_t")?;
    has(&guest.sh("grep 'denied.*map_create.*permissive=0' /var/log/audit/audit.log")?, ":container_t:")?;
    kubelet_works(&cluster)?;

    say("the static pod as it is shipped, across a reboot");
    guest.sh(&static_pod)?;
    serves(&guest, ":spc_t:", "socket")?;
    let guest = guest.reboot(SeLinux)?;
    is_enforcing(&guest)?;
    serves(&guest, ":spc_t:", "socket")?;
    kubelet_works(&cluster)?;

    say("the static pod under AppArmor");
    let guest = guest.reboot(AppArmor)?;
    serves(&guest, "cri-containerd.apparmor.d (enforce)", "socket")?;
    has(&guest.sh("ls /sys/fs/bpf/apiserver-lb/socket")?, "link_lb_connect4")?;
    kubelet_works(&cluster)
}
