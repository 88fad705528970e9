//! A kubeadm cluster behind haproxy goes to the next release of Kubernetes, by kubeadm's usual steps and with a reboot of
//! each machine. A second worker has no agent, and so shows what the same upgrade costs without one.

use std::{fs, net::SocketAddr};

use anyhow::{Context, Result, ensure};
use lb_lab::{Console, Incumbent, Lab, PORT, eventually, has, in_parallel, require, same};

use crate::{
    adopt::{CONFIGURATION, ENDPOINT},
    cluster::{COMPONENTS, Cluster, VERSIONS, WORKER},
    say,
    witnesses::{self, Suffering},
};

const BARE: usize = WORKER + 1;
const NEW: &str = VERSIONS[1];
const PROGRAMS: [&str; 3] = ["kubeadm", "kubelet", "kubectl"];
const VALUES: &str = "
drainOnCordon: true
affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [
  {matchExpressions: [{key: kubernetes.io/hostname, operator: NotIn, values: [worker-bare]}]}]}}}";
/// The lab has no CoreDNS.
const APPLY: &str = "apply --yes --ignore-preflight-errors=CoreDNSUnsupportedPlugins,CoreDNSMigration";

fn boot_with_older_release<'a>(lab: &'a Lab) -> Result<(Cluster<'a>, String)> {
    let dir = lab.older_kubernetes()?;
    let old = format!("v{}", dir.file_name().context("it has no version")?.display());
    let mut cluster = Cluster::boot_with(lab, &[("worker-bare", 22)], NEW.into())?;
    COMPONENTS.into_iter().try_for_each(|name| cluster.import(name, &lab.older_kubeadm_image(name, &old)?))?;
    in_parallel(&cluster.machines, |machine| {
        machine
            .sh("echo 192.0.2.100 api.lab.test >> /etc/hosts; ctr -n k8s.io images tag localhost/pause:3.10{.1,}")?;
        PROGRAMS.into_iter().try_for_each(|program| {
            machine.sh(&format!("mv /usr/bin/{program} /opt/"))?;
            fs::copy(dir.join("bin").join(program), machine.path(&format!("/usr/bin/{program}"))?)?;
            anyhow::Ok(())
        })
    })?;
    cluster.version.clone_from(&old);
    Ok((cluster, old))
}

fn upgrade(cluster: &mut Cluster, index: usize) -> Result<()> {
    let (machine, name) = (&cluster.machines[index], cluster.machines[index].name.clone());
    say(&format!("kubeadm upgrade on {name}"));
    let command = if index == 0 { format!("{APPLY} {NEW}") } else { "node".into() };
    machine.sh(&format!("mv /opt/kubeadm /usr/bin/; kubeadm upgrade {command}"))?;
    cluster.ask_another_than(index);
    eventually("kubectl drain", || {
        cluster.kubectl(&format!("drain {name} --ignore-daemonsets --force --grace-period=1"))
    })?;
    cluster.machines[index]
        .sh("mv /opt/kubelet /opt/kubectl /usr/bin/; systemctl daemon-reload; systemctl restart kubelet")?;
    cluster.wait_until_whole()?;
    say(&format!("rebooting {name}"));
    cluster.machines[index].reboot()?;
    cluster.wait_until_whole()?;
    eventually("kubectl uncordon", || cluster.kubectl(&format!("uncordon {name}"))).map(drop)
}

/// Each apiserver's connections. Every node rounds its own part, and so may add or take one.
fn wait_until_even(cluster: &Cluster) -> Result<Vec<u64>> {
    eventually("the load to be even", || {
        let status = cluster.machines[0].lbctl("status --cluster")?;
        let rows = status["apiservers"].as_array().into_iter().flatten();
        let counts: Vec<_> = rows.filter_map(|row| row["connections"].as_u64()).collect();
        let (share, agents) = (counts.iter().sum::<u64>() / 3, BARE as u64);
        let is_even = counts.len() == 3 && counts.iter().all(|count| count.abs_diff(share) <= agents);
        require!(is_even && status["drains"][0].is_null(), "it is {counts:?}, with the drains {}", status["drains"])?;
        Ok(counts)
    })
}

fn print_table(with: &Suffering, without: &Suffering, load: &[u64]) {
    println!("\n|  | With the agent | Without |\n| --- | --- | --- |");
    for (ours, theirs) in with.calls.iter().zip(&without.calls) {
        let [one, other] =
            [ours, theirs].map(|it| format!("{:.1} s, {} of {} failed", it.disrupted_seconds, it.failed, it.made));
        println!("| {} | {one} | {other} |", ours.name);
    }
    println!(
        "| Leases lost | {} | {} |\n\nThe apiservers have {load:?} connections.\n",
        with.lost_leases, without.lost_leases
    );
}

pub fn run(lab: &Lab) -> Result<()> {
    let balancer = lab.host("balancer", 100)?;
    let backends = [11, 12, 13].map(|number| SocketAddr::from(([192, 0, 2, number], PORT)));
    let (mut cluster, old) = boot_with_older_release(lab)?;
    let _haproxy = Incumbent::Haproxy.start_on(balancer.address(), lab, &balancer, &backends)?;
    cluster.create(CONFIGURATION, "kubeadm init --config kubeadm.yaml --upload-certs")?;
    has(&cluster.kubectl("get --raw /version")?, &old)?;

    say("helm install");
    fs::write(cluster.machines[0].path("/root/work/values.yaml")?, VALUES)?;
    cluster.machines[0]
        .sh("helm install apiserver-lb deploy/chart --namespace kube-system --wait --values values.yaml")?;
    cluster.wait_until_intercepted(&[0, 1, 2, WORKER], ENDPOINT)?;
    cluster.kubectl("create clusterrolebinding leader --clusterrole=cluster-admin --serviceaccount=default:default")?;
    in_parallel(&cluster.machines[WORKER..], |worker| witnesses::start(&cluster, worker, &old))?;
    let (readiness, lists) = (cluster.readiness()?, witnesses::suffering(&cluster, &cluster.machines[WORKER])?.lists);

    (0..WORKER).try_for_each(|index| upgrade(&mut cluster, index))?;
    cluster.machines[0].sh("kubectl -n kube-system rollout status daemonset/kube-proxy --timeout=3m")?;
    // The last rebalance counts towards the disruption too.
    let load = wait_until_even(&cluster);
    cluster.machines[WORKER..].iter().try_for_each(witnesses::stop_calling)?;
    let [with, without] = [WORKER, BARE].map(|index| witnesses::suffering(&cluster, &cluster.machines[index]));
    let (with, without) = (with?, without?);
    print_table(&with, &without, load.as_deref().unwrap_or_default());
    println!("{}", cluster.machines[0].sh("lbctl events --cluster | grep -v 'suspect\\| vip \\| endpoint '")?);
    load?;
    ensure!(with.calls.iter().all(|calls| calls.failed == 0 || calls.name.ends_with("lasting")), "{with:?}");
    same((with.lost_leases, with.lists, cluster.readiness()?), (0, lists, readiness))?;
    has(&cluster.kubectl("-n kube-system events --for service/apiserver-lb")?, "ApiserverBack")?;

    [WORKER, BARE].into_iter().try_for_each(|index| upgrade(&mut cluster, index))?;
    eventually("every kubelet to be new", || {
        same(cluster.kubectl("get nodes -o jsonpath={..kubeletVersion}")?.matches(NEW).count(), 5)
    })?;
    has(&cluster.kubectl("get --raw /version")?, NEW)?;
    cluster.wait_until_intercepted(&[0, 1, 2, WORKER], ENDPOINT)
}
