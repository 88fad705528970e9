//! Machines and an inventory for a checkout of kubespray, which can download nothing here.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use lb_lab::{Ansible, Console, Lab, SystemdMachine, built, in_parallel, manual, merged, output};
use serde_json::{Map, Value, json};

use crate::{cluster::VERSIONS, say};

const PAGE: &str = "docs/kubespray.md";
const SKIPPED_TAGS: &str = "system-packages,etcdctl,etcdutl";
const ETCD: &str = "3.5.16";
const COREDNS: &str = "v1.12.1";

/// These keep kubespray from a registry, and the machines from the kernel that they share.
fn for_the_lab() -> Value {
    json!({
        "kube_version": VERSIONS[0][1..], "skip_downloads": true, "deploy_container_engine": false,
        "kube_image_repo": "localhost", "etcd_image_repo": "localhost/etcd", "coredns_image_repo": "localhost/coredns",
        "coredns_image_tag": COREDNS, "nginx_image_repo": "localhost/nginx", "nginx_image_tag": "lab",
        "etcd_deployment_type": "kubeadm", "etcd_version": ETCD, "kube_network_plugin": "none",
        "kube_proxy_mode": "iptables", "kube_proxy_conntrack_max_per_core": 0, "kube_proxy_oom_score_adj": 0,
        "dns_mode": "none", "kubeadm_scale_down_coredns_enabled": false, "enable_nodelocaldns": false,
        "resolvconf_mode": "none", "override_system_hostname": false, "kubelet_fail_swap_on": false,
        "kubelet_swap_behavior": "NoSwap",
        "kubelet_config_extra_args": {"oomScoreAdj": 0, "imageGCHighThresholdPercent": 100},
        "eviction_hard": {"memory.available": "0%", "nodefs.available": "0%", "nodefs.inodesFree": "0%", "imagefs.available": "0%"},
        "eviction_hard_control_plane": "{{ eviction_hard }}",
        "kubeadm_ignore_preflight_errors": ["ImagePull", "CoreDNSUnsupportedPlugins", "CoreDNSMigration", "CreateJob"],
    })
}

fn given(variable: &str) -> Result<PathBuf> {
    Ok(env::var_os(variable).context("run this through `cargo xtask e2e kubespray --checkout DIR`")?.into())
}

pub struct Site<'a> {
    lab: &'a Lab,
    pub ansible: Ansible<'a>,
    pub machines: Vec<SystemdMachine<'a>>,
    hosts: Vec<Value>,
}

impl<'a> Site<'a> {
    /// Those whose names start with `cp` are the control plane.
    pub fn boot(lab: &'a Lab, names: &[(&str, u8)]) -> Result<Self> {
        say(&format!("booting {} machines", names.len()));
        let mut ansible = Ansible::new(lab)?;
        (ansible.work_dir, ansible.bin_dir) = (given("LB_KUBESPRAY")?, given("LB_KUBESPRAY_BIN")?);
        output(Command::new("cp").arg("-rLT").arg(ansible.work_dir.join("inventory/sample")).arg(&ansible.inventory))?;
        ansible.write("group_vars/k8s_cluster/zz-lab.json", &for_the_lab())?;

        let ([old, new], etcd) = (VERSIONS, format!("v{ETCD}"));
        let on_workers = [("pause", "3.10.1"), ("nginx", "lab"), ("kube-proxy", old)];
        let others =
            [("etcd", &*etcd), ("kube-apiserver", old), ("kube-controller-manager", old), ("kube-scheduler", old)];
        let images = [&on_workers[..], &others].concat();
        let archives = in_parallel(&images, |(name, tag)| lab.kubeadm_image(name, tag))?;
        let booted = in_parallel(names, |&(name, number)| {
            let machine = SystemdMachine::boot(lab, name, number)?;
            let count = if name.starts_with("cp") { images.len() } else { on_workers.len() };
            for ((image, tag), archive) in images.iter().zip(&archives).take(count) {
                machine.import(archive)?;
                if *tag == old {
                    machine.sh(&format!("ctr -n k8s.io images tag localhost/{image}:{old} localhost/{image}:{new}"))?;
                }
            }
            let crictl = Path::new(env!("CARGO_MANIFEST_DIR")).join("machines/crictl.sh");
            fs::copy(crictl, machine.path("/usr/local/bin/crictl")?)?;
            // kubeadm's upgrade looks for an image of CoreDNS, and never runs it. The skipped downloads would bring kubeadm.
            machine.sh(&format!(
                "ctr -n k8s.io images tag localhost/pause:3.10.1 localhost/coredns:{COREDNS}
                systemctl disable --now kubelet; rm /etc/systemd/system/kubelet.service; systemctl daemon-reload
                cp /usr/bin/kubeadm /usr/local/bin/; mkdir -p /tmp/releases
                for name in kubeadm kubelet kubectl; do for version in {} {}; do
                    ln -s /usr/bin/$name /tmp/releases/$name-$version-$(dpkg --print-architecture)
                done; done",
                &old[1..],
                &new[1..]
            ))?;
            ansible.admit(&machine).map(|host| (machine, host))
        })?;
        let (machines, hosts) = booted.into_iter().unzip();
        Ok(Self { lab, ansible, machines, hosts })
    }

    /// Lists the first `count` machines, in the groups of the sample inventory. kubespray wants an odd `etcd`.
    pub fn list(&self, count: usize) -> Result<()> {
        let group = |prefix: &str| {
            let listed = self.machines.iter().zip(&self.hosts).take(count);
            let members = listed.filter(|(machine, _)| machine.name.starts_with(prefix));
            json!({"hosts": members.map(|(machine, host)| (machine.name.clone(), host.clone())).collect::<Map<_, _>>()})
        };
        let groups = json!({"kube_control_plane": group("cp"), "etcd": group("cp1"), "kube_node": group("worker")});
        self.ansible.write("hosts.json", &json!({"all": {"children": groups}}))
    }

    /// Adds the manual's lines to the inventory, and more beside them.
    pub fn choose_us(&self, more: &Value) -> Result<()> {
        let [_, settings] = manual::blocks(PAGE, "Setting up")?;
        fs::write(self.ansible.inventory.join("group_vars/all/apiserver-lb.yml"), settings)?;
        self.set(&merged(json!({"apiserver_lb_tarball": built("release.tar.gz")?}), more))
    }

    pub fn set(&self, variables: &Value) -> Result<()> {
        self.ansible.write("group_vars/k8s_cluster/zzz-settings.json", variables)
    }

    /// Installs our collection from a built archive, as the manual does.
    pub fn install_collection(&self) -> Result<()> {
        let [commands, _] = manual::blocks(PAGE, "Setting up")?;
        let dir = self.lab.dir.join("source");
        fs::create_dir_all(&dir)?;
        output(Command::new("cp").arg("-rT").arg(Ansible::ours("..")).arg(dir.join("deploy")))?;
        let path = format!("{}:{}", self.ansible.bin_dir.display(), env::var("PATH")?);
        output(self.ansible.command("/bin/sh").current_dir(dir).env("PATH", path).args(["-ec", &commands])).map(drop)
    }

    /// Runs a playbook in the checkout, and gives what it printed.
    pub fn run(&self, playbook: &str, arguments: &[&str]) -> Result<String> {
        say(&format!("{playbook} {}", arguments.join(" ")));
        let log = self.lab.dir.join("ansible.log");
        let file = fs::File::create(&log)?;
        let mut command = self.ansible.playbook(playbook, arguments);
        command.args(["--become", "--skip-tags", SKIPPED_TAGS]).env("PYTHONDONTWRITEBYTECODE", "1");
        let status = command.stdin(std::process::Stdio::null()).stderr(file.try_clone()?).stdout(file).status()?;
        let printed = fs::read_to_string(log)?;
        let failures: Vec<_> =
            printed.lines().filter(|line| line.contains("FAILED!") || line.contains("ERROR")).collect();
        ensure!(status.success(), "{playbook} ended with {status}: {}", failures.join("\n"));
        Ok(printed)
    }

    /// Waits for the first `count` machines to be ready nodes, with a working kube-proxy.
    pub fn wait_until_ready(&self, count: usize) -> Result<()> {
        self.machines.iter().take(count).try_for_each(|machine| {
            lb_lab::within(lb_lab::DEADLINE * 3, &format!("{} to work", machine.name), || {
                machine.sh("curl -fs localhost:10256/healthz")?;
                self.machines[0].sh(&format!("kubectl wait --timeout=0 --for=condition=Ready node/{}", machine.name))
            })
            .map(drop)
        })
    }
}
