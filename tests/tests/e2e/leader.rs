//! A leader-elected controller in an ordinary pod on the worker, which knows only the `kubernetes` Service.

use anyhow::Result;
use lb_lab::{Console, eventually, has, require, same};

use crate::{
    cluster::{Cluster, VERSIONS, WORKER},
    say,
};

/// Starts it with its connections on one control plane.
pub fn start(cluster: &Cluster, control_plane: usize) -> Result<()> {
    say("starting a leader-elected pod");
    let (worker, address) =
        (&cluster.machines[WORKER], |index: usize| format!("192.0.2.{}", cluster.machines[index].number));
    eventually("pods to be protected", || has(&worker.sh("lbctl status")?, "Pods       protected"))?;
    let for_others = |verb: &str| {
        let mut others = (0..WORKER).filter(|&index| index != control_plane);
        others.try_for_each(|index| worker.sh(&format!("lbctl {verb} {}", address(index))).map(drop))
    };
    for_others("drain")?;
    cluster.kubectl("create clusterrolebinding leader --clusterrole=cluster-admin --serviceaccount=default:default")?;
    cluster.kubectl(&format!(
r#"run leader --image=localhost/kube-scheduler:{} --restart=Never --overrides={{"spec":{{"nodeName":"worker"}}}} -- {}"#,
VERSIONS[0], "--secure-port=0 --leader-elect-resource-name=leader -v=3"
))?;
    eventually("it to lead", || has(&log(cluster)?, "uccessfully acquired lease"))?;
    let flows = worker.sh("lbctl flows --pod default/leader")?;
    has(&flows, &format!("10.96.0.1:443  {}:6443", address(control_plane)))?;
    for_others("undrain")
}

fn log(cluster: &Cluster) -> Result<String> {
    cluster.machines[WORKER].sh("cat /var/log/pods/default_leader_*/leader/*.log")
}

pub fn lists(cluster: &Cluster) -> Result<usize> {
    Ok(log(cluster)?.matches("Listing and watching").count())
}

/// It exits when it loses its Lease, and is not restarted.
pub fn check_and_stop(cluster: &Cluster, lists_before: usize) -> Result<()> {
    let renewal = || cluster.kubectl("-n kube-system get lease leader -o jsonpath={.spec.renewTime}");
    let before = renewal()?;
    eventually("the pod to renew its Lease", || require!(renewal()? != before, "its log: {}", log(cluster)?))?;
    require!(lists_before > 10, "its log shows only {lists_before} lists")?;
    same(lists(cluster)?, lists_before)?;
    cluster.kubectl("delete pod/leader clusterrolebinding/leader --wait=false").map(drop)
}
