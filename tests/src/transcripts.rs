//! The output that the manual shows. It is recorded from a small cluster that goes through an outage and a maintenance.

use std::{collections::BTreeMap, process::Command, thread::sleep, time::Duration};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use crate::{
    Agent, Cluster, FLOATING_VIP, Floaters, Informers, KubectlProxy, LOOPBACK_VIP, Lab, PACKET_VIP, Registry,
    Restriction, SERVICE, User, eventually, has,
};

/// Each is a command and what it printed, by the name that the manual gives it.
pub type Transcripts = BTreeMap<&'static str, String>;

struct Recorder<'a> {
    lab: &'a Lab,
    transcripts: Transcripts,
}

impl Recorder<'_> {
    /// Runs the command until it prints `expected`.
    fn record(
        &mut self,
        name: &'static str,
        shown: &str,
        expected: &str,
        command: impl Fn() -> Result<Command>,
    ) -> Result<()> {
        let text = eventually(&format!("the transcript {name}"), || {
            let output = command()?.output()?;
            let text = String::from_utf8([output.stderr, output.stdout].concat())?;
            has(&text, expected).map(|()| text)
        })?;
        // The lab's own paths differ from run to run.
        let text = text.replace(&self.lab.cgroup.display().to_string(), "/sys/fs/cgroup/lab");
        let text = text.replace(&self.lab.dir.display().to_string(), "/lab");
        self.transcripts.insert(name, format!("$ {shown}\n{text}"));
        Ok(())
    }

    fn on_node(&mut self, name: &'static str, agent: &Agent, args: &str, expected: &str) -> Result<()> {
        self.record(name, &format!("sudo lbctl {args}"), expected, || agent.lbctl_command(args))
    }

    fn on_cluster(&mut self, name: &'static str, cluster: &Cluster, args: &str, expected: &str) -> Result<()> {
        self.record(name, &format!("lbctl {args} --cluster"), expected, || cluster.lbctl_command(args))
    }
}

pub fn record(lab: &Lab) -> Result<Transcripts> {
    let mut recorder = Recorder { lab, transcripts: Transcripts::new() };
    let cluster = Cluster::start(lab, 3, &[])?;
    cluster.grant_discovery()?;
    let (backends, mut registry) = (cluster.addresses(), Registry::new(&cluster)?);
    let worker = |name, vips: &[_]| {
        lab.agent(&lab.node(name)?, vips, &backends)?.flag("--calico-configmap=never").user(User::Agent)
    };

    let mut workers = [
        worker("worker1", &[LOOPBACK_VIP, PACKET_VIP])?,
        worker("worker2", &[LOOPBACK_VIP])?.flag(&format!("--intercept={FLOATING_VIP}")),
        worker("worker3", &[LOOPBACK_VIP])?.restricted(Restriction::DenyBpf(libc::EPERM)),
        worker("worker4", &[LOOPBACK_VIP])?,
    ];
    let mut floaters = Floaters::launch(lab, &cluster.hosts(), FLOATING_VIP, Ok)?;
    let holder = floaters.settle()?;
    let (mut held, mut kube_proxies) = (Vec::new(), Vec::new());
    for agent in &mut workers {
        registry.add_agent(agent, "apiserver-lb")?;
        agent.start().and_then(|()| agent.wait_all_ready(&backends))?;
        kube_proxies.push(cluster.kube_proxy(
            &agent.host,
            SERVICE,
            "nftables",
            &["--master=https://127.0.0.1:6443"],
        )?);
        agent.wait_pods("protected")?;
    }
    let first = &workers[0];
    let pod = lab.pod(&first.host, &[])?;
    let _scheduler = first.steered(backends[0], || Informers::start(lab, &first.host, LOOPBACK_VIP))?;
    let _kubectl = KubectlProxy::start(lab, &pod, PACKET_VIP)?;
    let _in_pod = first.steered(backends[2], || KubectlProxy::start(lab, &pod, SERVICE))?;
    for agent in &workers[1..] {
        held.extend(lab.connect_many(&agent.host, LOOPBACK_VIP, 3)?);
    }
    held.iter_mut().try_for_each(crate::Connection::check)?;
    sleep(Duration::from_secs(2));
    let stray = KubectlProxy::start(lab, &first.host.unit(lab, "backup.service")?, backends[0])?;
    recorder.on_node("status", first, "status", "NO FAILOVER")?;
    drop(stray);
    recorder.on_node("flows", first, "flows --process kube", "kubectl")?;
    recorder.on_node("maps", first, "maps", "lb_flows")?;
    recorder.on_node("handover", &floaters.agents[holder], "handover", "is handed over")?;

    let fault = lab.silence(&cluster.servers[0].host)?;

    eventually("the reset", || has(&first.lbctl("events")?, "as it is dead"))?;
    drop(fault);
    workers.iter().try_for_each(|agent| agent.wait_all_ready(&backends))?;
    recorder.on_node("events", first, "events", "reset")?;

    recorder.on_cluster("timeline", &cluster, "events --since 1h", "as it is dead")?;
    for (_, text) in recorder.transcripts.iter_mut().filter(|(name, _)| ["events", "timeline"].contains(name)) {
        // What comes before the outage is only this recording's own preparation.
        let lines: Vec<_> = text.lines().collect();
        let start = lines.iter().position(|line| line.contains(" dead ")).unwrap_or(1);
        *text = format!("{}\n...\n{}\n", lines[0], lines[start..].join("\n"));
    }

    let drained = backends[1].ip();
    recorder.on_cluster(
        "drain",
        &cluster,
        &format!("drain {drained} --for 2h --disconnect --wait --reason upgrade"),
        "DRAINED",
    )?;
    cluster.lbctl(&format!("undrain {drained}"))?;
    workers.iter().try_for_each(|agent| agent.wait_all_ready(&backends))?;
    for agent in &workers[1..] {
        held.extend(agent.steered(backends[2], || lab.connect_many(&agent.host, LOOPBACK_VIP, 3))?);
    }
    recorder.on_cluster("rebalance", &cluster, "rebalance --dry-run", "This would move")?;
    workers[3].stop(Signal::SIGKILL)?;

    recorder.on_cluster("cluster", &cluster, "status", "3 ready, 0 not ready, 1 unknown")?;

    ensure!(
        !recorder.transcripts.values().any(|text| text.contains("lb-lab-")),
        "a transcript names the lab's directory"
    );
    Ok(recorder.transcripts)
}
