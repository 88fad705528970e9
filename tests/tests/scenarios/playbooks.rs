//! The playbooks on a worker with systemd, while a client there calls the API: changes of form, and every way back.

use std::{fs, process::Command};

use anyhow::{Context, Result};
use lb_lab::{Ansible, Caller, Cluster, Console, Lab, Machine, SystemdMachine, built, eventually, merged, oci, output};
use serde_json::{Value, json};

use crate::{
    common::*,
    kubespray::{control_plane, stand_in_for_kubespray},
};

crate::scenarios![
    the_released_pod_becomes_a_unit_and_outlives_failed_runs,
    without_ebpf_a_new_form_a_failed_upgrade_and_the_way_back_cost_no_connect,
];

const KUBELET: &str = "apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
staticPodPath: /etc/kubernetes/manifests
cgroupDriver: systemd
oomScoreAdj: 0
imageGCHighThresholdPercent: 100
failSwapOn: false
evictionHard: {memory.available: 0%, nodefs.available: 0%, nodefs.inodesFree: 0%, imagefs.available: 0%}
";

/// A release that prints a unit for itself, and does not start.
const BROKEN_AGENT: &str = r#"#!/bin/sh
[ "$1" = manifest ] || exit 1
/usr/local/bin/apiserver-lb "$@" | sed "s,^ExecStart=[^ ]*,ExecStart=$0,"
"#;

struct Site<'a> {
    lab: &'a Lab,
    ansible: Ansible<'a>,
    cluster: Cluster<'a>,
    worker: SystemdMachine<'a>,
    _control_plane: Machine<'a>,
}

impl<'a> Site<'a> {
    /// The worker has joined through localhost, where nothing serves yet.
    fn start(lab: &'a Lab, variables: &Value) -> Result<Self> {
        let (cluster, ansible) = (Cluster::start(lab, 1, &[])?, Ansible::new(lab)?);
        let (first, worker) = (control_plane(&cluster)?, SystemdMachine::boot(lab, "worker", 21)?);
        worker.sh("mkdir -p /etc/kubernetes/ssl /var/lib/kubelet/pki")?;
        let config = ("/var/lib/kubelet/config.yaml", KUBELET.to_owned());
        for (path, contents) in lab.node_credentials("worker", "localhost:6443")?.into_iter().chain([config]) {
            fs::write(worker.path(path)?, contents)?;
        }
        worker.import(&lab.kubeadm_image("pause", "3.10.1")?)?;
        worker.import(&lab.kubeadm_image("nginx", "lab")?)?;
        worker.sh("systemctl restart kubelet")?;
        eventually("kubelet", || worker.sh("curl -fs localhost:10248/healthz"))?;

        let groups = json!({"kube_control_plane": {"hosts": {"cp1": merged(ansible.enter(&first), &json!({"ip": first.host.v4}))}},
            "kube_node": {"hosts": {"worker": ansible.admit(&worker)?}}});
        ansible.write("hosts.json", &json!({"all": {"children": groups}}))?;
        let ours = json!({"loadbalancer_apiserver_type": "apiserver-lb", "loadbalancer_apiserver_healthcheck_port": 8081,
            "apiserver_lb_tarball": built(TARBALL)?, "apiserver_lb_image_archive": built(IMAGE)?});
        ansible.write("group_vars/k8s_cluster/settings.json", &merged(ours, variables))?;
        Ok(Self { lab, ansible, cluster, worker, _control_plane: first })
    }

    fn play(&self, playbook: &str, arguments: &[&str]) -> Result<String> {
        self.ansible.play(playbook, &[&["--limit", "worker"], arguments].concat())
    }

    /// The last release's programs and static pod, as its role leaves them. The pod has today's image.
    fn lay_out_the_released_pod(&self, more: &[&str]) -> Result<()> {
        let flags = concat!(
            "manifest static-pod --vip=127.0.0.1:6443 --backend=192.0.2.11:6443 --calico-configmap=never \
            --kubeconfig=/etc/kubernetes/kubelet.conf --health-addr=127.0.0.1:8081 --image=localhost/apiserver-lb:",
            env!("CARGO_PKG_VERSION")
        );
        let pod = output(Command::new(built("previous/apiserver-lb")?).args(flags.split_whitespace()).args(more))?;
        for name in ["apiserver-lb", "lbctl"] {
            fs::copy(built("previous")?.join(name), self.worker.path("/usr/local/bin")?.join(name))?;
        }
        self.worker.import(&built(IMAGE)?)?;
        fs::write(self.worker.path("/etc/kubernetes/manifests/apiserver-lb.yml")?, pod)?;
        eventually("the worker to register", || self.cluster.kubectl("get node worker")).map(drop)
    }

    /// The checksum of each file that the role might write.
    fn files(&self) -> Result<String> {
        self.worker.sh("find /etc/kubernetes /etc/systemd/system /usr/local /root -path /root/work -prune \
            -o -xtype f -exec md5sum {} + | sort")
    }

    fn fails_to_upgrade(&self, dataplane: &str) -> Result<()> {
        let files = ["apiserver-lb", "lbctl"].map(|name| (name.to_owned(), 0o755, BROKEN_AGENT.as_bytes().to_vec()));
        let tarball = self.lab.dir.join("broken.tar");
        fs::write(&tarball, oci::tar(&files)?)?;
        let agent = || self.worker.sh("cat /etc/systemd/system/apiserver-lb.service; readlink /usr/local/bin/lbctl");
        let before = agent()?;
        let upgrade = self.play("install.yml", &["-e", &format!("apiserver_lb_tarball={}", tarball.display())]);
        has(&error_of(upgrade)?, "as it was before, because a check failed. Start the unit")?;
        same(agent()?, before)?;
        self.worker.wait_ready_on(dataplane).map(drop)
    }

    /// Runs `revert.yml`, in which kubespray writes an nginx that has our health port and one backend.
    fn revert(&self, backend: &str) -> Result<String> {
        let config = format!(
            "events {{}} stream {{ server {{ listen 127.0.0.1:6443; proxy_pass {backend}; }} }} http {{ server {{ listen 8081; }} }}"
        );
        let container = json!({"name": "nginx", "image": "localhost/nginx:lab", "volumeMounts": [{"name": "etc", "mountPath": "/etc/nginx"}]});
        let pod = json!({"apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": "nginx-proxy", "namespace": "kube-system", "annotations": {"backend": backend}},
            "spec": {"hostNetwork": true, "volumes": [{"name": "etc", "hostPath": {"path": "/etc/nginx"}}], "containers": [container]}});
        self.worker.sh("mkdir -p /etc/nginx")?;
        fs::write(self.worker.path("/etc/nginx/nginx.conf")?, config)?;
        fs::write(self.worker.path("/run/nginx-proxy.yml")?, pod.to_string())?;
        stand_in_for_kubespray(&self.ansible, "worker", "cp /run/nginx-proxy.yml /etc/kubernetes/manifests/")?;
        self.play("playbooks/revert.yml", &["-e", "loadbalancer_apiserver_type=nginx"])
    }

    fn is_on_nginx_alone(&self) -> Result<()> {
        has(&self.worker.sh("curl -fsk https://localhost:6443/readyz; ss -Hltnp sport 6443")?, "nginx")?;
        let left = "find /etc /usr/local /var/lib /sys/fs/bpf -maxdepth 4 -name '*apiserver-lb*' -o -name lbctl
            iptables-save | grep REDIRECT || true";
        same(self.worker.sh(left)?, "")
    }
}

fn the_released_pod_becomes_a_unit_and_outlives_failed_runs(lab: &Lab) -> Result<()> {
    let site = Site::start(lab, &json!({}))?;
    let worker = &site.worker;
    site.lay_out_the_released_pod(&[])?;
    let mut caller = Caller::start(worker, "localhost:6443", 10)?;

    let before = site.files()?;
    let check = site.play("install.yml", &["--check", "--diff"])?;
    has(&check, "--- before: /etc/kubernetes/manifests/apiserver-lb.yml")?;
    same(check.contains("Type=notify"), false)?;
    same(site.files()?, before)?;

    site.play("install.yml", &["-e", "apiserver_lb_form=systemd"])?;
    same(worker.sh("ls /etc/kubernetes/manifests; systemctl is-enabled apiserver-lb")?, "enabled\n")?;
    same(worker.sh("pidof apiserver-lb")?, worker.sh("systemctl show apiserver-lb --value --property MainPID")?)?;
    same(Ansible::changes(&site.play("install.yml", &[])?)?, 0)?;
    site.fails_to_upgrade("socket")?;
    same(caller.ensure_all_connected()?.broken, 0)?;

    stand_in_for_kubespray(&site.ansible, "worker", "true")?;
    has(&error_of(site.play("playbooks/reset.yml", &["--tags", "apiserver-lb"]))?, "still in the cluster")?;
    has(&error_of(site.play("uninstall.yml", &[]))?, "run revert.yml")?;
    has(&error_of(site.revert("192.0.2.11:1"))?, "so this node keeps apiserver-lb")?;
    eventually("nginx to have gone", || worker.sh("curl -fsk https://localhost:6443/readyz"))?;
    worker.wait_ready_on("socket")?;
    site.revert("192.0.2.11:6443")?;
    site.is_on_nginx_alone()?;
    same(worker.sh("grep -r 'already in use' /var/log/pods/*nginx* || true")?, "")?;
    caller.ensure_all_connected().map(drop)
}

fn without_ebpf_a_new_form_a_failed_upgrade_and_the_way_back_cost_no_connect(lab: &Lab) -> Result<()> {
    let site = Site::start(lab, &json!({"apiserver_lb_extra_args": ["--dataplane=proxy"]}))?;
    site.lay_out_the_released_pod(&["--dataplane=proxy"])?;
    site.worker.wait_ready_on("proxy")?;
    let mut caller = Caller::start(&site.worker, "localhost:6443", 20)?;
    let changed = site.play("install.yml", &["-e", "apiserver_lb_form=systemd"])?;
    same(changed.contains("...ignoring"), false).context(changed)?;
    site.fails_to_upgrade("proxy")?;
    caller.ensure_all_connected()?;
    site.revert("192.0.2.11:6443")?;
    site.is_on_nginx_alone()?;
    caller.ensure_all_connected().map(drop)
}
