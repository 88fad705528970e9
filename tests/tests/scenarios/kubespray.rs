//! The Ansible role, run against machines with real kubelets. The tests lay out what kubespray would have left there.

use std::fs;

use anyhow::{Context, Result, ensure};
use lb_lab::{Ansible, Cluster, FLOATING_VIP, LOOPBACK_VIP, Lab, Load, Machine, built, eventually, merged};
use serde_json::{Value, json};

use crate::{calico, common::*};

crate::scenarios![
    a_migration_from_nginx_goes_back_by_itself_then_succeeds_and_is_undone,
    a_fresh_install_cures_calico_with_bpf_denied_and_a_worker_is_promoted,
    a_bgp_password_goes_to_a_file_and_never_to_the_output,
];

const NGINX: &str = "/etc/kubernetes/manifests/nginx-proxy.yml";

/// It stands for kube-vip: it has kube-vip's settings, and holds the address while it runs.
const KUBE_VIP: &str = r#"
apiVersion: v1
kind: Pod
metadata: {name: kube-vip, namespace: kube-system}
spec:
  hostNetwork: true
  containers:
  - name: kube-vip
    image: localhost/busybox:lab
    securityContext: {capabilities: {add: [NET_ADMIN]}}
    command: [busybox, sh, -c, "trap 'busybox ip address del $address/32 dev eth0; exit' TERM; busybox ip address add $address/32 dev eth0; while busybox sleep 0.2; do :; done"]
    env:
    - name: port
      value: "6443"
    - name: cp_enable
      value: "true"
    - name: address
      value: "192.0.2.250"
"#;

/// Runs a playbook, with the first `control_planes` machines as the control plane.
fn play(
    ansible: &Ansible,
    playbook: &str,
    machines: &[Machine],
    control_planes: usize,
    variables: &Value,
) -> Result<String> {
    let group = |machines: &[Machine]| {
        let host = |machine: &Machine| {
            (machine.host.name.clone(), merged(ansible.enter(machine), &json!({"ip": machine.host.v4})))
        };
        json!({"hosts": machines.iter().map(host).collect::<serde_json::Map<_, _>>()})
    };
    let (control_plane, workers) = machines.split_at(control_planes);
    let groups = json!({"kube_control_plane": group(control_plane), "kube_node": group(workers)});
    ansible.write("hosts.json", &json!({"all": {"children": groups}}))?;
    let ours = json!({"loadbalancer_apiserver_type": "apiserver-lb", "apiserver_lb_tarball": built(TARBALL)?, "apiserver_lb_image_archive": built(IMAGE)?});
    ansible.write("group_vars/k8s_cluster/settings.json", &merged(ours, variables))?;
    ansible.play(playbook, &[])
}

/// Makes a directory that stands for a checkout of kubespray, whose playbooks each run `script` on `hosts`.
pub fn stand_in_for_kubespray(ansible: &Ansible, hosts: &str, script: &str) -> Result<()> {
    fs::create_dir_all(ansible.work_dir.join("playbooks"))?;
    let play = json!([{"hosts": hosts, "gather_facts": false, "tasks": [{"ansible.builtin.shell": script}]}]);
    ["playbooks/boilerplate", "playbooks/facts", "cluster", "scale", "upgrade-cluster", "remove-node", "reset"]
        .iter()
        .try_for_each(|name| Ok(fs::write(ansible.work_dir.join(format!("{name}.yml")), play.to_string())?))
}

pub fn control_plane<'a>(cluster: &Cluster<'a>) -> Result<Machine<'a>> {
    let machine = Machine::new(cluster.lab, cluster.servers[0].host.clone(), "127.0.0.1:6443")?;
    machine.sh("ln -sf \"$(command -v kubectl)\" /run/kubectl; mv /run/kubectl /usr/local/bin/")?;
    Ok(machine)
}

pub fn point_kube_proxy_at(cluster: &Cluster, server: &str) -> Result<()> {
    let data = json!({"kubeconfig.conf": format!("clusters:\n- cluster:\n    server: https://{server}\n")});
    cluster.apply(&json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "kube-proxy", "namespace": "kube-system"}, "data": data}))
}

/// The host's own nginx as a static pod, since the lab has no image of it.
fn install_nginx(machine: &Machine) -> Result<()> {
    let config =
        "load_module /usr/lib/nginx/modules/ngx_stream_module.so; daemon off; user root root; pid /nginx.pid; events {}
        stream { server { listen 127.0.0.1:6443; proxy_pass 192.0.2.11:6443; } }";
    machine.write("/etc/nginx-proxy.conf", config)?;
    let paths = ["/usr", "/lib", "/lib64", "/etc/passwd", "/etc/group", "/etc/nginx-proxy.conf"];
    let paths = paths.into_iter().filter(|path| machine.path(path).exists()).enumerate();
    let (mounts, volumes): (Vec<_>, Vec<_>) = paths
        .map(|(n, path)| {
            (
                json!({"name": format!("v{n}"), "mountPath": path, "readOnly": true}),
                json!({"name": format!("v{n}"), "hostPath": {"path": path}}),
            )
        })
        .unzip();
    let command = ["/usr/sbin/nginx", "-e", "stderr", "-c", "/etc/nginx-proxy.conf"];
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "nginx-proxy", "namespace": "kube-system"},
        "spec": {"hostNetwork": true, "volumes": volumes, "containers": [{"name": "nginx", "image": "localhost/busybox:lab", "command": command, "volumeMounts": mounts}]}});
    machine.write(NGINX, pod.to_string())
}

fn is_on_nginx_alone(worker: &Machine) -> Result<()> {
    has(&worker.sh("ss -Hltnp sport 6443")?, "nginx")?;
    same(worker.sh("ls /etc/kubernetes/manifests")?, "nginx-proxy.yml\n")?;
    same(worker.sh(&format!("bpftool cgroup show {}", worker.lab.cgroup.display()))?.trim(), "")
}

fn a_migration_from_nginx_goes_back_by_itself_then_succeeds_and_is_undone(lab: &Lab) -> Result<()> {
    let (cluster, ansible) = (Cluster::start(lab, 1, &[])?, Ansible::new(lab)?);
    let mut machines = [control_plane(&cluster)?, Machine::new(lab, lab.node("worker")?, "localhost:6443")?];
    install_nginx(&machines[1])?;
    machines[0].write("/etc/kubernetes/manifests/kube-vip.yml", KUBE_VIP)?;
    machines.iter_mut().try_for_each(|machine| machine.start_containerd().and_then(|()| machine.start_kubelet()))?;
    let worker = &machines[1];
    eventually("the worker to register through nginx", || cluster.kubectl("get node worker"))?;
    let load = Load::connects(&worker.host, LOOPBACK_VIP, 20)?;

    let variables = json!({"kube_vip_address": FLOATING_VIP.ip(), "kube_vip_lb_enable": true, "kube_vip_lb_fwdmethod": "masquerade",
        "apiserver_lb_drain_on_cordon": true});
    // The last check fails, when nginx is already gone.
    let failure = error_of(play(
        &ansible,
        "install.yml",
        &machines,
        1,
        &merged(json!({"kube_cert_dir": "/nowhere"}), &variables),
    ))?;
    has(&failure, "as it was before, because a check failed. Call the API as kubelet does")?;
    is_on_nginx_alone(worker)?;
    same(
        machines[0].sh("ls /etc/kubernetes/manifests").context("the rollout went on after the canary")?,
        "kube-vip.yml\n",
    )?;

    play(&ansible, "install.yml", &machines, 1, &variables)?;
    worker.wait_vip("socket", "serving")?;
    same(machines[0].sh("ls /etc/kubernetes/manifests")?, "apiserver-lb.yml\n")?;
    has(&machines[0].sh("/usr/local/bin/lbctl status")?, "192.0.2.250:6443  packet")?;
    kubectl_works(lab, &worker.host, FLOATING_VIP)?;
    same(machines[0].sh("grep -c admin.conf /etc/kubernetes/manifests/apiserver-lb.yml || true")?, "0\n")?;
    eventually("the Lease", || {
        has(&cluster.kubectl("-n kube-system get lease apiserver-lb-floating-vip")?, "cp1_02:")
    })?;

    let drains_on_cordon =
        |machine: &Machine| machine.sh("grep -c drain-on-cordon /etc/kubernetes/manifests/apiserver-lb.yml || true");
    same([drains_on_cordon(&machines[0])?, drains_on_cordon(worker)?], ["1\n", "0\n"])?;
    has(&cluster.kubectl("get clusterrolebinding apiserver-lb-nodes-cordon -o wide")?, "system:node:cp1")?;

    has(
        &error_of(play(&ansible, "install.yml", &machines, 1, &json!({})))?,
        r#"apiserver_lb_drop_vips: [\"192.0.2.250:6443\"]"#,
    )?;
    has(&machines[0].sh("/usr/local/bin/lbctl status")?, "192.0.2.250:6443  packet")?;

    play(&ansible, "uninstall.yml", &machines, 1, &variables)?;
    is_on_nginx_alone(worker)?;
    same(machines[0].sh("ls /etc/kubernetes/manifests")?, "kube-vip.yml\n")?;
    has(&machines[0].sh("ip address show dev eth0")?, "192.0.2.250")?;
    same(cluster.kubectl("get roles,clusterroles --all-namespaces")?.contains("apiserver-lb"), false)?;
    for machine in &machines {
        same(machine.sh("ls /usr/local/bin /etc/kubernetes /var/lib | grep -e lbctl -e apiserver-lb || true")?, "")?;
    }
    // nginx resets what waits in its queue when it stops.
    let tally = load.finish();
    lb_lab::require!(tally.refused == 0 && tally.failed.iter().all(|error| error.contains("reset")), "{tally:?}")
}

fn a_fresh_install_cures_calico_with_bpf_denied_and_a_worker_is_promoted(lab: &Lab) -> Result<()> {
    let (mut cluster, ansible) = (Cluster::prepare(lab, 1, &[])?, Ansible::new(lab)?);
    let mut machines = [control_plane(&cluster)?, Machine::new(lab, lab.node("worker")?, "localhost:8443")?];
    let variables = json!({"loadbalancer_apiserver_port": 8443, "apiserver_lb_image_archive": "", "apiserver_lb_image": "lab.invalid/apiserver-lb:0"});
    // Before kubespray: no runtime, no kubelet, no cluster and no credentials.
    machines
        .iter()
        .try_for_each(|machine| machine.sh("mkdir /run/later; mv /etc/kubernetes/*.conf /run/later").map(drop))?;
    machines[1].sh("rm /etc/os-release; echo ID=flatcar > /etc/os-release")?;
    play(&ansible, "install.yml", &machines, 1, &variables)?;
    machines[1].sh("test -x /opt/bin/lbctl -a ! -e /usr/local/bin/lbctl")?;

    cluster.restart(0)?;
    machines.iter().try_for_each(|machine| machine.sh("mv /run/later/* /etc/kubernetes").map(drop))?;
    // Only the worker joins.
    machines[0].sh("rm /etc/kubernetes/kubelet.conf")?;
    let worker = &mut machines[1];
    worker.denies_bpf = true;
    worker.start_containerd()?;
    worker.import(&built(IMAGE)?)?;
    worker.sh(concat!(
        "ctr -n k8s.io images tag localhost/apiserver-lb:",
        env!("CARGO_PKG_VERSION"),
        " lab.invalid/apiserver-lb:0"
    ))?;
    worker.start_kubelet()?;
    eventually("the worker to register", || cluster.kubectl("get node worker"))?;
    calico::install_calico(&cluster)?;
    point_kube_proxy_at(&cluster, "127.0.0.1:6443")?;
    calico::set_map(&cluster, &json!({}))?;
    let worker = &machines[1];
    ensure!(calico::installer(&cluster, &worker.host).is_err(), "Calico works with an empty map");
    // kubespray 2.29 empties the map at each run.
    let empty = r#"kubectl --kubeconfig /etc/kubernetes/admin.conf -n kube-system patch configmap kubernetes-services-endpoint -p '{"data": null}'"#;
    stand_in_for_kubespray(&ansible, "cp1", empty)?;
    play(&ansible, "playbooks/cluster.yml", &machines, 1, &variables)?;
    worker.wait_vip("proxy", "serving")?;
    calico::installer(&cluster, &worker.host)?;
    has(&cluster.kubectl("-n kube-system get daemonset calico-node -o yaml")?, "restartedAt")?;
    has(&error_of(play(&ansible, "uninstall.yml", &machines, 1, &variables))?, "no former proxy to go back to")?;

    play(&ansible, "install.yml", &machines, 2, &variables)?;
    let promoted = cluster.add_on(worker.host.clone(), &[])?;
    cluster.restart(promoted)?;
    same(lab.connect(&worker.host, LOOPBACK_VIP)?.backend, worker.host.number)?;
    cluster.servers[promoted].stop(nix::sys::signal::Signal::SIGTERM)?;
    play(&ansible, "install.yml", &machines, 1, &variables)?;
    same(lab.connect(&worker.host, LOOPBACK_VIP)?.backend, 11)
}

fn a_bgp_password_goes_to_a_file_and_never_to_the_output(lab: &Lab) -> Result<()> {
    let (ansible, machines) = (Ansible::new(lab)?, [Machine::new(lab, lab.host("cp1", 11)?, "localhost:6443")?]);
    machines[0].sh("rm /etc/kubernetes/*.conf")?;
    let variables = json!({"kube_vip_address": "198.51.100.1", "kube_vip_bgp_enabled": true, "kube_vip_bgppeers": ["192.0.2.1:64500:first-secret"],
        "apiserver_lb_image_archive": "", "apiserver_lb_image": "lab.invalid/apiserver-lb:0"});
    play(&ansible, "install.yml", &machines, 1, &variables)?;
    let changed = json!({"kube_vip_bgppeers": ["192.0.2.1:64500:second-secret"]});
    ansible.write("host_vars/cp1.json", &changed)?;
    same(ansible.play("install.yml", &["-v", "--diff"])?.contains("-secret"), false)?;
    let files = machines[0].sh("cd /etc/apiserver-lb/kube-vip; stat -c '%n %a' *; cat *")?;
    same(files, "peer-1 600\nsecond-secret\n")?;
    has(
        &machines[0].sh("cat /etc/kubernetes/manifests/apiserver-lb.yml")?,
        "password-file=/etc/apiserver-lb/kube-vip/peer-1",
    )
}
