//! A real kubeadm cluster of three control planes and a worker, and what must stay true of it.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use lb_lab::{Console, Lab, SystemdMachine, eventually, has, in_parallel, output, require, same, within};

use crate::say;

pub const WORKER: usize = 3;
/// The lab has one release of Kubernetes. Its images also have the tag before, so that an upgrade replaces every pod.
pub const VERSIONS: [&str; 2] = ["v1.34.2", "v1.34.3"];
pub const COMPONENTS: [&str; 4] = ["kube-proxy", "kube-scheduler", "kube-apiserver", "kube-controller-manager"];
/// An idle kube-proxy is moved within 8 s, and then needs a moment. By itself it would wait for over 30 s.
const SERVICE_LIMIT: Duration = Duration::from_secs(12);
const SLOW_STEP: Duration = Duration::from_secs(240);

/// This continues a ClusterConfiguration. It keeps kubeadm from a registry, and the machines from the shared kernel.
const FOR_THE_LAB: &str = r#"
imageRepository: localhost
etcd: {local: {imageTag: 3.5.16-0}}
dns: {disabled: true}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
oomScoreAdj: 0
imageGCHighThresholdPercent: 100
failSwapOn: false
evictionHard: {memory.available: 0%, nodefs.available: 0%, nodefs.inodesFree: 0%, imagefs.available: 0%}
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
oomScoreAdj: 0
conntrack: {maxPerCore: 0}
"#;

pub struct Cluster<'a> {
    lab: &'a Lab,
    pub machines: Vec<SystemdMachine<'a>>,
    /// This control plane answers [`Cluster::kubectl`], directly.
    asked: usize,
    services: usize,
    /// The cluster is created with this version.
    pub version: String,
}

impl<'a> Cluster<'a> {
    /// Boots the machines, and gives them our programs and every image.
    pub fn boot(lab: &'a Lab) -> Result<Self> {
        let cluster = Self::boot_with(lab, &[], VERSIONS[0].into())?;
        let [old, new] = VERSIONS;
        let tag = format!(
            "for image in $(ctr -n k8s.io images ls -q | grep :{old}); do ctr -n k8s.io images tag $image ${{image%:*}}:{new}; done"
        );
        in_parallel(&cluster.machines, |machine| machine.sh(&tag))?;
        Ok(cluster)
    }

    /// The same with more workers. The images have only the tag `version`.
    pub fn boot_with(lab: &'a Lab, workers: &[(&str, u8)], version: String) -> Result<Self> {
        say("booting the machines");
        let names = [&[("cp1", 11), ("cp2", 12), ("cp3", 13), ("worker", 21)], workers].concat();
        let machines = in_parallel(&names, |&(name, number)| {
            let machine = SystemdMachine::boot(lab, name, number)?;
            machine.install_programs().map(|()| machine)
        })?;
        let cluster = Self { lab, machines, asked: 0, services: 0, version };
        let images = COMPONENTS.map(|name| (name, cluster.version.as_str()));
        for (name, tag) in images.into_iter().chain([("pause", "3.10.1"), ("etcd", "3.5.16-0")]) {
            cluster.import(name, &lab.kubeadm_image(name, tag)?)?;
        }
        Ok(cluster)
    }

    /// Gives an image to the machines that may run it.
    pub fn import(&self, name: &str, archive: &Path) -> Result<()> {
        let is_for_workers = ["pause", "kube-proxy", "kube-scheduler"].contains(&name);
        let machines = &self.machines[..if is_for_workers { self.machines.len() } else { WORKER }];
        in_parallel(machines, |machine| machine.import(archive)).map(drop)
    }

    /// `init` is a script that runs `kubeadm init` on `kubeadm.yaml`, which starts with `configuration`.
    pub fn create(&self, configuration: &str, init: &str) -> Result<()> {
        say("kubeadm init");
        let first = &self.machines[0];
        let configuration = format!("{configuration}kubernetesVersion: {}{FOR_THE_LAB}", self.version);
        fs::write(first.path("/root/work/kubeadm.yaml")?, configuration)?;
        let printed = first.sh(init)?.replace("\\\n", " ");
        fs::copy(first.path("/etc/kubernetes/admin.conf")?, self.lab.dir.join("admin.conf"))?;
        let joins: Vec<_> = printed.lines().filter(|line| line.trim_start().starts_with("kubeadm join")).collect();
        let [as_control_plane, as_worker] = joins[..] else { anyhow::bail!("kubeadm init printed: {printed}") };
        let workers = (WORKER..self.machines.len()).map(|index| (index, as_worker));
        for (index, join) in workers.chain([(1, as_control_plane), (2, as_control_plane)]) {
            say(&format!("kubeadm join on {}", self.machines[index].name));
            self.machines[index].sh(join)?;
        }
        self.wait_until_whole()
    }

    pub fn kubectl(&self, arguments: &str) -> Result<String> {
        let mut kubectl = self.lab.switch.command("kubectl");
        kubectl.current_dir(&self.lab.dir).args([
            "--kubeconfig=admin.conf",
            "--cache-dir=kubectl",
            "--request-timeout=5s",
        ]);
        output(
            kubectl
                .arg(format!("--server=https://192.0.2.{}:6443", self.machines[self.asked].number))
                .args(arguments.split(' ')),
        )
    }

    /// Waits for every machine to run a ready kubelet and kube-proxy, and every control plane a ready apiserver.
    pub fn wait_until_whole(&self) -> Result<()> {
        in_parallel(&self.machines, |machine| {
            let apiserver =
                if machine.name.starts_with("worker") { "true" } else { "curl -fsk https://localhost:6443/readyz" };
            within(SLOW_STEP, &format!("{} to work", machine.name), || {
                machine.sh(&format!("{apiserver}; curl -fs localhost:10256/healthz"))?;
                self.kubectl(&format!("wait --timeout=0 --for=condition=Ready node/{}", machine.name))
            })
        })
        .map(drop)
    }

    /// The addresses that a program on the worker is connected to on the apiservers' port.
    pub fn peers_of(&self, program: &str) -> Result<Vec<String>> {
        let sockets = self.machines[WORKER].sh("ss -Htnp state established dport 6443")?;
        let theirs = sockets.lines().filter(|line| line.contains(&format!("\"{program}\"")));
        Ok(theirs.filter_map(|line| Some(line.split_whitespace().nth(3)?.trim_end_matches(":6443").into())).collect())
    }

    /// The control plane that the worker's kube-proxy is connected to.
    pub fn used_by_kube_proxy(&self) -> Result<usize> {
        eventually("kube-proxy to be connected to an apiserver", || {
            let peers = self.peers_of("kube-proxy")?;
            let is_used = |machine: &SystemdMachine| peers.contains(&format!("192.0.2.{}", machine.number));
            self.machines.iter().position(is_used).with_context(|| format!("it has {peers:?}"))
        })
    }

    /// Waits until each of `nodes` intercepts the endpoint, and has moved all of its older connections.
    pub fn wait_until_intercepted(&self, nodes: &[usize], endpoint: &str) -> Result<()> {
        in_parallel(nodes, |&index| {
            let machine = &self.machines[index];
            within(SLOW_STEP, &format!("{} to intercept {endpoint}", machine.name), || {
                let status = machine.lbctl("status")?;
                let row = &status["endpoints"][0];
                ensure!(
                    row["endpoint"] == endpoint && row["state"] == "intercepted" && row["older_connections"] == 0,
                    "{status}"
                );
                ensure!(status["ready"] == true && status["warnings"][0].is_null(), "{status}");
                let backends = status["backends"].as_array().into_iter().flatten();
                same(backends.filter(|backend| backend["state"] == "ready").count(), 3)
            })
        })
        .map(drop)
    }

    pub fn cut_power(&mut self, index: usize) -> Result<()> {
        say(&format!("cutting the power of {}", self.machines[index].name));
        self.ask_another_than(index);
        self.machines[index].cut_power()
    }

    pub fn ask_another_than(&mut self, index: usize) {
        self.asked = (index + 1) % WORKER;
    }

    /// Creates a Service, and gives the time that the worker's kube-proxy then takes to program it.
    pub fn program_a_service(&mut self) -> Result<Duration> {
        // A request that fails while etcd elects a leader may still have been carried out, so each has a new name.
        let name = eventually("the API to accept a Service", || {
            self.services += 1;
            let name = format!("service-{}", self.services);
            self.kubectl(&format!("create service clusterip {name} --tcp=80")).map(|_| name)
        })?;
        let accepted = Instant::now();
        eventually("kube-proxy to program it", || {
            has(&self.machines[WORKER].sh("iptables-save")?, &format!("default/{name}:"))
        })?;
        Ok(accepted.elapsed())
    }

    pub fn program_a_service_in_time(&mut self) -> Result<()> {
        let took = self.program_a_service()?;
        say(&format!("kube-proxy programmed a new Service {:.1} s after the API accepted it", took.as_secs_f32()));
        require!(took <= SERVICE_LIMIT, "that is over the limit of {SERVICE_LIMIT:?}")
    }

    /// Waits for the worker's kubelet to renew its Lease.
    pub fn wait_for_heartbeat(&self) -> Result<()> {
        let renewal = || self.kubectl("-n kube-node-lease get lease worker -o jsonpath={.spec.renewTime}");
        let before = eventually("the worker's Lease", renewal)?;
        eventually("a renewal", || require!(renewal()? != before, "there is none"))
    }

    /// The worker's readiness, with the time at which it last changed.
    pub fn readiness(&self) -> Result<String> {
        let ready = r#"{.status.conditions[?(@.type=="Ready")]['status','lastTransitionTime']}"#;
        let readiness =
            eventually("the worker's Node", || self.kubectl(&format!("get node worker -o jsonpath={ready}")))?;
        has(&readiness, "True").map(|()| readiness)
    }

    /// Waits until the node controller has noticed a machine without power, as it would have noticed the worker.
    pub fn wait_until_missed(&self, index: usize) -> Result<()> {
        let name = &self.machines[index].name;
        within(SLOW_STEP, &format!("{name} to be missed"), || {
            std::thread::sleep(Duration::from_secs(1));
            self.kubectl(&format!("wait --timeout=0 --for=condition=Ready=Unknown node/{name}")).map(drop)
        })
    }
}

/// Fails if anything of ours is left in a machine's kernel or on its disk.
pub fn is_clean(machine: &SystemdMachine) -> Result<()> {
    let left = "ls /sys/fs/bpf /var/lib; ip route show table all; ip rule; bpftool net show; nft list tables
        for root in /sys/fs/cgroup /sys/fs/cgroup/unified; do bpftool cgroup show $root 2>&1 || true; done";
    let left = machine.sh(left)?;
    require!(
        !["apiserver-lb", "lb_", "proto 164"].iter().any(|ours| left.contains(ours)),
        "{} has: {left}",
        machine.name
    )
}
