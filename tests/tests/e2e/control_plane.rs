//! The manual's recipe that protects a control plane's own kubelet, scheduler and controller-manager.

use std::time::Duration;

use anyhow::{Context, Result};
use lb_lab::{Console, eventually, has, in_parallel, manual, same};

use crate::{
    cluster::{Cluster, WORKER},
    say,
};

/// The node controller gives a kubelet 50 s, and a leader gives up after 10 s.
const FREEZE: Duration = Duration::from_secs(58);

pub fn protect_and_freeze(cluster: &mut Cluster) -> Result<()> {
    say("pointing the control planes' own clients at the endpoint");
    let [recipe] = manual::blocks("docs/distributions.md", "A control plane's own clients")?;
    in_parallel(&cluster.machines[..WORKER], |machine| {
        let named = machine.sh("lbctl status")?;
        ["kubelet[", "kube-scheduler[", "kube-controller[", "it dials this node's own apiserver"]
            .iter()
            .try_for_each(|part| has(&named, part))?;
        machine.sh(&recipe)?;
        eventually("all three to use their own apiserver through the hook", || {
            let (flows, own) = (machine.lbctl("flows")?["flows"].take(), format!("192.0.2.{}:6443", machine.number));
            for process in ["kubelet", "kube-scheduler", "kube-controller"] {
                let theirs: Vec<_> =
                    flows.as_array().into_iter().flatten().filter(|flow| flow["process"] == process).collect();
                lb_lab::require!(
                    !theirs.is_empty() && theirs.iter().all(|flow| flow["backend"] == own.as_str()),
                    "{process}: {flows}"
                )?;
            }
            has(&machine.sh("lbctl status")?, "Kubelet    protected")
        })
    })?;

    let leases = |cluster: &Cluster, field| {
        cluster.kubectl(&format!(
            "-n kube-system get lease kube-scheduler kube-controller-manager -o jsonpath={{..{field}}}"
        ))
    };
    let renewed = leases(cluster, "renewTime")?;
    eventually("both new leaders", || {
        lb_lab::require!(leases(cluster, "renewTime")?.split(' ').all(|time| !renewed.contains(time)), "there is none")
    })?;
    let holders = leases(cluster, "holderIdentity")?;
    let victim =
        cluster.machines.iter().position(|machine| holders.starts_with(&machine.name)).context(holders.clone())?;
    cluster.ask_another_than(victim);
    let machine = &cluster.machines[victim];
    let standing = || {
        let ready = r#"{.status.conditions[?(@.type=="Ready")]['status','lastTransitionTime']}"#;
        let ready = cluster.kubectl(&format!("get node {} -o jsonpath={ready}", machine.name))?;
        anyhow::Ok((
            ready,
            machine.sh("pgrep --oldest -x kube-scheduler; pgrep --oldest -x kube-controller")?,
            leases(cluster, "holderIdentity")?,
        ))
    };
    let before = eventually("its Node to be ready", || standing().and_then(|it| has(&it.0, "True").map(|()| it)))?;

    say(&format!("freezing the apiserver of {}, whose scheduler leads", machine.name));
    machine.sh("pkill -STOP -x kube-apiserver")?;
    std::thread::sleep(FREEZE);
    same(standing()?, before)?;
    machine.sh("pkill -CONT -x kube-apiserver")?;
    cluster.wait_until_whole()?;
    cluster.ask_another_than(WORKER - 1);
    Ok(())
}
