//! The clients that stay on a worker through an upgrade of the control plane, and what they suffer.

use anyhow::{Context, Result};
use lb_lab::{Console, SystemdMachine, eventually, has, require};

use crate::{adopt::ENDPOINT, cluster::Cluster};

const CALLERS: [&str; 4] = ["host-new", "host-lasting", "pod-new", "pod-lasting"];
const PER_SECOND: u32 = 4;
/// The apiserver's cache answers it, so an election in etcd does not count against anyone.
const PATH: &str = "/api/v1/namespaces/default/services/kubernetes?resourceVersion=0";
const CERTIFICATE: &str = "--cert /var/lib/kubelet/pki/kubelet-client-current.pem";
/// These stand for the rest of a node's lasting connections.
const WATCHES: usize = 24;

#[derive(Debug)]
pub struct Calls {
    pub name: &'static str,
    pub made: usize,
    pub failed: usize,
    /// This is the time spent on requests that failed or took over a second, and until the next after a failure.
    pub disrupted_seconds: f64,
}

#[derive(Debug)]
pub struct Suffering {
    pub calls: Vec<Calls>,
    pub lost_leases: usize,
    /// A leader that has lost its lease starts again, so this counts only since then. It leaves out the lists that an
    /// apiserver asks for, because it started after the place from which a watch would resume.
    pub lists: usize,
}

/// The lasting connections are client-go's, in `kubectl proxy`. Those of the pod are made in its network namespace.
pub fn start(cluster: &Cluster, worker: &SystemdMachine, version: &str) -> Result<()> {
    let (name, scheduler) = (&worker.name, format!("kube-scheduler:{version}"));
    let run = |pod: &str, image: &str, arguments: &str| {
        let place = format!(r#"--overrides={{"spec":{{"nodeName":"{name}"}}}}"#);
        cluster.kubectl(format!("run {pod}-{name} --image=localhost/{image} {place} {arguments}").trim_end())
    };
    run("leader", &scheduler, &format!("-- --secure-port=0 --leader-elect-resource-name={name} -v=4"))?;
    run("client", "pause:3.10.1", "")?;
    eventually("it to lead", || has(&leaders_log(worker)?, "uccessfully acquired lease"))?;
    let namespace = eventually("the pod's network", || {
        let address = cluster.kubectl(&format!("get pod client-{name} -o jsonpath={{.status.podIP}}"))?;
        worker.sh(&format!(
            "for it in /run/netns/*; do nsenter --net=$it ip -o address | grep -qF ' {address}/' && echo $it && exit; done; false"
        ))
    })?;

    for (place, enter, server) in
        [("host", String::new(), ENDPOINT), ("pod", format!("nsenter --net={}", namespace.trim()), "10.96.0.1")]
    {
        let call = |kind: &str, target: &str| {
            format!(
                "systemd-run --quiet --unit lab-{place}-{kind} --property StandardError=file:/run/{place}-{kind} {enter} \
                 curl -fsk --max-time 60 --rate {PER_SECOND}/s --output /dev/null \
                 --write-out '%{{stderr}}%{{exitcode}} %{{time_total}} %{{http_code}}\\n' {target}{PATH}&call=[1-100000]'"
            )
        };
        worker.sh(&format!(
            "cp /usr/bin/kubectl /run/kubectl-{place}
            systemd-run --quiet --unit lab-{place}-proxy {enter} /run/kubectl-{place} --kubeconfig /etc/kubernetes/kubelet.conf \
             --server https://{server} proxy"
        ))?;
        eventually("kubectl proxy", || worker.sh(&format!("{enter} curl -fs 'http://127.0.0.1:8001{PATH}'")))?;
        worker.sh(&call("new", &format!("{CERTIFICATE} --http1.1 -H 'Connection: close' 'https://{server}")))?;
        worker.sh(&call("lasting", "'http://127.0.0.1:8001"))?;
    }
    let watch = format!("curl -skN {CERTIFICATE} --output /dev/null 'https://{ENDPOINT}/api/v1/services?watch=true'");
    let again = "--property Restart=always --property RestartSec=1 --property StartLimitIntervalSec=0";
    worker.sh(&format!(
        "for it in $(seq {WATCHES}); do systemd-run --quiet --unit lab-watch-$it {again} {watch}; done"
    ))?;
    eventually("every caller's first answers", || {
        let calls = suffering(cluster, worker)?.calls;
        require!(calls.iter().all(|it| it.made > it.failed), "{calls:?}")
    })
}

fn leaders_log(worker: &SystemdMachine) -> Result<String> {
    worker.sh("cat $(ls -t /var/log/pods/default_leader-*/*/*.log | head -n 1)")
}

/// The watches stay.
pub fn stop_calling(worker: &SystemdMachine) -> Result<()> {
    CALLERS
        .iter()
        .try_for_each(|name| worker.sh(&format!("systemctl is-active lab-{name}; systemctl stop lab-{name}")).map(drop))
}

pub fn suffering(cluster: &Cluster, worker: &SystemdMachine) -> Result<Suffering> {
    let count = |name: &'static str| {
        let mut calls = Calls { name, made: 0, failed: 0, disrupted_seconds: 0.0 };
        for line in worker.sh(&format!("cat /run/{name}"))?.split_inclusive('\n').filter(|line| line.ends_with('\n')) {
            let seconds: f64 = line.split(' ').nth(1).context("curl has printed no time")?.parse()?;
            let has_failed = !line.starts_with("0 ");
            (calls.made, calls.failed) = (calls.made + 1, calls.failed + usize::from(has_failed));
            if has_failed {
                eprint!("{name} on {}: curl's exit code, time and HTTP status were {line}", worker.name);
            }
            if has_failed || seconds > 1.0 {
                calls.disrupted_seconds += seconds.max(1.0 / f64::from(PER_SECOND));
            }
        }
        anyhow::Ok(calls)
    };
    let restarts = format!("get pod leader-{} -o jsonpath={{.status.containerStatuses[0].restartCount}}", worker.name);
    let log = leaders_log(worker)?;
    Ok(Suffering {
        calls: CALLERS.into_iter().map(count).collect::<Result<_>>()?,
        lost_leases: cluster.kubectl(&restarts)?.trim().parse()?,
        lists: log
            .matches("Listing and watching")
            .count()
            .saturating_sub(log.matches("too old resource version").count()),
    })
}
