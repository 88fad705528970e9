//! The manual's recipe for a new cluster: `init` on the floating VIP, both kinds of `join`, `upgrade` and `reset`.

use anyhow::{Context, Result, ensure};
use lb_lab::{Console, FLOATING_VIP, Lab, eventually, has, in_parallel, manual, same};

use crate::{
    cluster::{Cluster, VERSIONS, WORKER, is_clean},
    say,
};

const PAGE: &str = "docs/kubeadm.md";
const ALL: [usize; 4] = [0, 1, 2, WORKER];

fn holder(cluster: &Cluster) -> Result<usize> {
    eventually("a holder", || {
        let holds =
            |&index: &usize| cluster.machines[index].lbctl("status").is_ok_and(|s| s["floating"]["held"] == true);
        (0..WORKER).find(holds).context("there is none")
    })
}

fn has_least_privilege(cluster: &Cluster) -> Result<()> {
    for machine in &cluster.machines {
        same(machine.sh("ls -A /proc/$(pidof apiserver-lb)/root/etc/kubernetes")?, "kubelet.conf\n")?;
        // An agent that started before it had its rights asks for them again within two minutes.
        lb_lab::within(lb_lab::DEADLINE * 2, "a watch", || {
            let agent = &machine.lbctl("status")?["agent"];
            same(agent["discovery"].as_str(), Some("watch-endpointslices"))?;
            same(agent["calico"].as_str(), Some("Calico is not installed"))
        })?;
    }
    let name = &cluster.machines[holder(cluster)?].name;
    eventually("the Lease to name the holder", || {
        has(&cluster.kubectl("-n kube-system get lease apiserver-lb-floating-vip")?, &format!(" {name}_02:"))
    })?;
    let doctor = cluster.machines[0].sh("lbctl doctor")?;
    ["may watch EndpointSlices", "may keep the Lease", "it is intercepted"]
        .iter()
        .try_for_each(|part| has(&doctor, part))
}

/// The hardest case is a kube-proxy whose apiserver is on the holder too.
fn survives_the_holders_power_cut(cluster: &mut Cluster) -> Result<()> {
    let victim = holder(cluster)?;
    let (worker, others) = (&cluster.machines[WORKER], (0..WORKER).filter(|&index| index != victim));
    let to_others = |verb: &str| -> String {
        others.clone().map(|index| format!("lbctl {verb} 192.0.2.1{}\n", index + 1)).collect()
    };
    let restarted = worker.sh(&format!("{} pidof kube-proxy; pkill -x kube-proxy", to_others("drain")))?;
    eventually("kube-proxy to use the holder's apiserver", || {
        ensure!(!restarted.ends_with(&worker.sh("pidof kube-proxy")?), "it has not restarted");
        same(cluster.used_by_kube_proxy()?, victim)
    })?;
    worker.sh(&to_others("undrain"))?;
    cluster.program_a_service()?;

    let readiness = cluster.readiness()?;
    cluster.cut_power(victim)?;
    cluster.program_a_service_in_time()?;
    ensure!(holder(cluster)? != victim, "a machine without power holds the floating VIP");
    cluster.wait_until_missed(victim)?;
    same(cluster.readiness()?, readiness)?;
    cluster.machines[victim].power_on()?;
    cluster.wait_until_whole()
}

pub fn run(lab: &Lab) -> Result<()> {
    let ([on_control_plane], [on_worker]) =
        (manual::blocks(PAGE, "Control-plane nodes")?, manual::blocks(PAGE, "Workers")?);
    let [configuration, init] = manual::blocks(PAGE, "Creating the cluster")?;
    let [upgrade_first, upgrade_others] = manual::blocks(PAGE, "Upgrading the cluster")?;
    let [reset] = manual::blocks(PAGE, "Resetting a node")?;
    let endpoint = FLOATING_VIP.to_string();

    let mut cluster = Cluster::boot(lab)?;
    in_parallel(&ALL, |&index| {
        cluster.machines[index].sh(if index == WORKER { &on_worker } else { &on_control_plane })
    })?;
    cluster.create(&configuration, &init)?;
    cluster.wait_until_intercepted(&ALL, &endpoint)?;
    say("checking what the agents may see and do");
    has_least_privilege(&cluster)?;

    // The lab has no CoreDNS.
    let upgrade_first =
        format!("{} --ignore-preflight-errors=CoreDNSUnsupportedPlugins,CoreDNSMigration", upgrade_first.trim_end());
    for index in ALL {
        say(&format!("kubeadm upgrade on {}", cluster.machines[index].name));
        let script = if index == 0 { &upgrade_first } else { &upgrade_others };
        cluster.machines[index].sh(&format!("VERSION={}\n{script}", VERSIONS[1]))?;
    }
    cluster.machines[0].sh("kubectl -n kube-system rollout status daemonset/kube-proxy --timeout=3m")?;
    let images = cluster.kubectl("-n kube-system get pods -o jsonpath={.items[*].spec.containers[*].image}")?;
    same((images.matches(VERSIONS[0]).count(), images.matches(VERSIONS[1]).count()), (0, 3 * 3 + 4))?;
    cluster.wait_until_whole()?;
    cluster.wait_until_intercepted(&ALL, &endpoint)?;

    survives_the_holders_power_cut(&mut cluster)?;

    let leaving = holder(&cluster)?;
    cluster.ask_another_than(leaving);
    for index in [leaving, WORKER] {
        cluster.program_a_service()?;
        say(&format!("kubeadm reset on {}", cluster.machines[index].name));
        cluster.machines[index].sh(&reset)?;
        is_clean(&cluster.machines[index])?;
        // It reaches the cluster as any machine on the LAN does.
        eventually("the floating VIP to answer", || {
            cluster.machines[index].sh(&format!("curl -fskm 5 https://{endpoint}/readyz"))
        })?;
    }
    Ok(())
}
