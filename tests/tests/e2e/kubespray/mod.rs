//! The playbooks of a real checkout of kubespray, with ours, on a copy of its sample inventory.

mod site;

use anyhow::{Context, Result};
use lb_lab::{Ansible, Caller, Console, FLOATING_VIP, Lab, SystemdMachine, eventually, has, manual, same};
use serde_json::json;

use self::site::Site;
use crate::{
    cluster::{VERSIONS, is_clean},
    say,
};

fn ours(playbook: &str) -> String {
    format!("apiserver_lb.kubespray.{playbook}")
}

fn count(caller: &mut Caller) -> Result<()> {
    caller.ensure_all_connected().map(|calls| say(&format!("the client's calls meanwhile: {calls:?}")))
}

fn is_served(machine: &SystemdMachine) -> Result<()> {
    let status = machine.wait_ready_on("socket")?;
    same(status["vips"][0]["address"].as_str(), Some("127.0.0.1:6443"))?;
    same(
        machine.sh("systemctl is-enabled apiserver-lb; ls /etc/kubernetes/manifests | grep .yml || true")?,
        "enabled\n",
    )
}

fn has_nothing_of_ours(machine: &SystemdMachine) -> Result<()> {
    is_clean(machine)?;
    let left = "find /etc /usr/local /opt /run -name '*apiserver-lb*' -o -name lbctl; pgrep -ax apiserver-lb || true
        systemctl list-units --all --no-legend 'apiserver-lb*'; ip address | grep 192.0.2.250 || true";
    same(machine.sh(left)?, "").with_context(|| format!("on {}", machine.name))
}

/// A stock cluster moves to us, grows, is upgraded, and goes back. The second worker never had nginx.
pub fn from_nginx(lab: &Lab) -> Result<()> {
    let site = Site::boot(lab, &[("cp1", 11), ("cp2", 12), ("worker1", 21), ("worker2", 22)])?;
    let [first, _, worker, new_worker] = &site.machines[..] else { anyhow::bail!("a machine is missing") };
    site.install_collection()?;
    site.list(3)?;
    site.run("cluster.yml", &[])?;
    site.wait_until_ready(3)?;
    has(&worker.sh("ss -Hltnp sport 6443")?, "nginx")?;
    let mut caller = Caller::start(worker, "localhost:6443", 10)?;

    site.choose_us(&json!({}))?;
    let plan = site.run(&ours("plan"), &[])?;
    has(&plan, "--backend=192.0.2.11:6443,192.0.2.12:6443")?;
    has(&plan, "nginx-proxy.yml")?;
    has(&site.run(&ours("install"), &["--check", "--diff"])?, "+Type=notify")?;
    site.machines.iter().try_for_each(has_nothing_of_ours)?;
    site.run(&ours("install"), &[])?;
    site.machines.iter().take(3).try_for_each(is_served)?;
    count(&mut caller)?;

    site.list(4)?;
    site.run(&ours("scale"), &["--limit", "worker2"])?;
    site.wait_until_ready(4)?;
    is_served(new_worker)?;
    count(&mut caller)?;
    let mut callers = [caller, Caller::start(new_worker, "localhost:6443", 10)?];

    site.run(&ours("upgrade_cluster"), &["-e", &format!("kube_version={}", &VERSIONS[1][1..])])?;
    site.wait_until_ready(4)?;
    eventually("every pod to be upgraded", || {
        let images = first.sh("kubectl -n kube-system get pods -o 'jsonpath={.items[*].spec.containers[*].image}'")?;
        same((images.matches(VERSIONS[0]).count(), images.matches(VERSIONS[1]).count()), (0, 2 * 3 + 4))
    })?;
    site.machines.iter().try_for_each(is_served)?;
    same(Ansible::changes(&site.run(&ours("install"), &[])?)?, 0)?;
    callers.iter_mut().try_for_each(count)?;

    site.set(&json!({"loadbalancer_apiserver_type": "nginx", "kube_version": VERSIONS[1][1..]}))?;
    site.run(&ours("revert"), &["--tags", "download,nginx"])?;
    site.wait_until_ready(4)?;
    site.machines.iter().try_for_each(has_nothing_of_ours)?;
    for machine in [worker, new_worker] {
        has(&machine.sh("curl -fs localhost:8081/healthz; ss -Hltnp sport 6443")?, "nginx")?;
    }
    let restarts = "kubectl -n kube-system get pods -l k8s-app=kube-nginx -o 'jsonpath={..restartCount}'";
    eventually("nginx never to have failed", || same(first.sh(restarts)?, "0 0"))?;
    callers.iter_mut().try_for_each(count)
}

/// The README's command on a stock cluster, whose workers keep their nginx.
pub fn with_the_chart(lab: &Lab) -> Result<()> {
    let site = Site::boot(lab, &[("cp1", 11), ("cp2", 12), ("worker1", 21)])?;
    let [first, second, worker] = &site.machines[..] else { anyhow::bail!("a machine is missing") };
    site.list(3)?;
    site.run("cluster.yml", &[])?;
    site.wait_until_ready(3)?;
    let nginx_clients = || worker.sh("ss -Htnp state established dst 127.0.0.1:6443");
    has(&nginx_clients()?, "kubelet")?;

    say("helm install, and helm test");
    let ([install], [test, _]) =
        (manual::blocks(crate::adopt::PAGE, "Install")?, manual::blocks(crate::adopt::PAGE, "Verify")?);
    site.machines.iter().try_for_each(Console::install_programs)?;
    first.sh(&format!("CHART=deploy/chart\n{install}{test}"))?;
    eventually("nginx to have no client", || same(nginx_clients()?, ""))?;
    println!("{}{}", worker.sh("lbctl status")?, first.sh("lbctl status --cluster")?);

    say("kubelet's apiserver freezes");
    let kubelets_backends = || anyhow::Ok(worker.lbctl("flows --process kubelet")?["flows"].to_string());
    worker.sh("lbctl drain 192.0.2.11 --disconnect --wait; lbctl undrain 192.0.2.11")?;
    eventually("kubelet to be on the second", || has(&kubelets_backends()?, "192.0.2.12:6443"))?;
    second.sh("pkill -STOP -x kube-apiserver")?;
    eventually("kubelet to be moved", || has(&kubelets_backends()?, "192.0.2.11:6443"))?;
    second.sh("pkill -CONT -x kube-apiserver")?;

    say("nginx restarts, and helm uninstall");
    let listener = || worker.sh("ss -Hltnp sport 6443");
    let before = listener()?;
    worker.sh("pkill -x nginx")?;
    eventually("a new nginx", || {
        listener().and_then(|now| lb_lab::require!(now.contains("nginx") && now != before, "{now}"))
    })?;
    first.sh("helm uninstall apiserver-lb --namespace kube-system")?;
    site.machines.iter().try_for_each(is_clean)?;
    worker.sh("systemctl restart kubelet")?;
    eventually("kubelet to use nginx again", || has(&nginx_clients()?, "kubelet"))
}

/// A new cluster has the floating VIP in kube-vip's place, loses a node, and is reset.
pub fn for_kube_vip(lab: &Lab) -> Result<()> {
    let site = Site::boot(lab, &[("cp1", 11), ("cp2", 12), ("worker1", 21)])?;
    let [first, second, worker] = &site.machines[..] else { anyhow::bail!("a machine is missing") };
    site.install_collection()?;
    site.list(3)?;
    site.choose_us(&json!({"kube_vip_address": FLOATING_VIP.ip(), "kube_vip_arp_enabled": true,
        "kube_vip_controlplane_enabled": true, "loadbalancer_apiserver": {"address": "{{ kube_vip_address }}", "port": 6443}}))?;
    site.run(&ours("cluster"), &[])?;
    site.wait_until_ready(3)?;
    site.machines.iter().try_for_each(is_served)?;
    has(
        &first.sh("kubectl -n kube-system get configmap kubeadm-config -o yaml")?,
        "controlPlaneEndpoint: localhost:6443",
    )?;
    worker.sh(&format!("curl -fs --cacert /etc/kubernetes/ssl/ca.crt https://{FLOATING_VIP}/readyz"))?;
    let mut callers =
        [Caller::start(first, &FLOATING_VIP.to_string(), 5)?, Caller::start(second, &FLOATING_VIP.to_string(), 5)?];
    same(Ansible::changes(&site.run(&ours("install"), &[])?)?, 0)?;
    // An agent that started before it had its rights asks for them again within two minutes.
    lb_lab::within(lb_lab::DEADLINE * 2, "a watch", || {
        same(worker.lbctl("status")?["agent"]["discovery"].as_str(), Some("watch-endpointslices"))
    })?;

    site.run(&ours("remove_node"), &["-e", "node=worker1", "-e", "skip_confirmation=true"])?;
    has_nothing_of_ours(worker)?;
    same(first.sh("kubectl get nodes -o name")?, "node/cp1\nnode/cp2\n")?;
    callers.iter_mut().try_for_each(count)?;

    site.list(2)?;
    site.run(&ours("reset"), &["-e", "reset_confirmation=yes"])?;
    site.machines.iter().try_for_each(has_nothing_of_ours)
}
