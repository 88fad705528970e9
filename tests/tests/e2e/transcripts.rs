//! The output that the manual shows. A page's block follows a line `<!-- output: NAME -->`.

use std::{collections::BTreeMap, env, fs};

use anyhow::{Context, Result};
use lb_lab::{Console, SystemdMachine, eventually, has, manual, require, same};

use crate::{
    cluster::{Cluster, WORKER},
    say,
};

/// Each is a command and what it printed, by the name that the manual gives it.
#[derive(Default)]
pub struct Transcripts(BTreeMap<&'static str, String>);

impl Transcripts {
    /// Runs `lbctl` until it prints `expected`.
    fn record(&mut self, name: &'static str, machine: &SystemdMachine, arguments: &str, expected: &str) -> Result<()> {
        let text = eventually(&format!("the transcript {name}"), || {
            let text = machine.sh(&format!("lbctl {arguments} 2>&1"))?;
            has(&text, expected).map(|()| text)
        })?;
        let sudo = if arguments.contains("--cluster") { "" } else { "sudo " };
        self.0.insert(name, format!("$ {sudo}lbctl {arguments}\n{text}"));
        Ok(())
    }

    /// For a moment the worker has a client that goes straight to one apiserver.
    pub fn record_at_rest(&mut self, cluster: &Cluster) -> Result<()> {
        let worker = &cluster.machines[WORKER];
        self.record("cluster", &cluster.machines[0], "status --cluster", "4 ready")?;
        self.record("flows", worker, "flows", "default/leader")?;
        self.record("maps", worker, "maps", "lb_flows")?;
        let client = "curl -skN --cert /var/lib/kubelet/pki/kubelet-client-current.pem";
        worker
            .sh(&format!("systemd-run --unit=backup {client} 'https://192.0.2.11:6443/api/v1/services?watch=true'"))?;
        self.record("status", worker, "status", "NO FAILOVER")?;
        worker.sh("systemctl stop backup").map(drop)
    }

    /// This follows a control plane's power cut.
    pub fn record_outage(&mut self, cluster: &Cluster, survivor: usize) -> Result<()> {
        const LINES: usize = 8;
        self.record("events", &cluster.machines[WORKER], "events", "as it is dead")?;
        self.record("timeline", &cluster.machines[survivor], "events --cluster", "as it is dead")?;
        for (_, text) in self.0.iter_mut().filter(|(name, _)| ["events", "timeline"].contains(name)) {
            // What comes before the outage is the installation.
            let outage: Vec<_> = text.lines().skip_while(|line| !line.contains(" dead ")).take(LINES).collect();
            *text = format!("{}\n...\n{}\n", text.lines().next().unwrap_or_default(), outage.join("\n"));
        }
        Ok(())
    }

    pub fn record_maintenance(&mut self, cluster: &Cluster) -> Result<()> {
        say("a drain of the apiserver that kube-proxy uses");
        let (operator, drained) = (&cluster.machines[0], &cluster.machines[cluster.used_by_kube_proxy()?]);
        let drain = format!("drain {} --cluster --for 2h --disconnect --wait --reason upgrade", drained.name);
        self.record("drain", operator, &drain, "DRAINED")?;
        require!(cluster.machines[cluster.used_by_kube_proxy()?].name != drained.name, "kube-proxy has not moved")?;
        operator.sh(&format!("lbctl undrain {} --cluster", drained.name))?;
        self.record("rebalance", operator, "rebalance --cluster --dry-run", "APISERVER")
    }

    /// Checks that the manual shows today's columns. Under `cargo xtask manual` it first writes them there.
    pub fn check_manual(&self) -> Result<()> {
        // Times, ports and counts differ from run to run.
        let headers = |text: &str| {
            let is_header = |line: &&str| line.starts_with(char::is_uppercase) && !line.contains(char::is_lowercase);
            text.lines().filter(is_header).map(|line| line.replace(' ', "")).collect::<Vec<_>>()
        };
        let mut all = String::new();
        for page in manual::pages()? {
            let text = fs::read_to_string(&page)?;
            let current = self.filled_into(&text)?;
            if env::var_os("LB_WRITE_MANUAL").is_some() {
                fs::write(&page, &current)?;
            } else {
                same(headers(&text), headers(&current)).context("run `cargo xtask manual`")?;
            }
            all += &text;
        }
        self.0.keys().try_for_each(|name| has(&all, &format!("<!-- output: {name} -->")))
    }

    fn filled_into(&self, page: &str) -> Result<String> {
        let (mut lines, mut text) = (page.lines(), String::new());
        while let Some(line) = lines.next() {
            text += &format!("{line}\n");
            if let Some(name) = line.strip_prefix("<!-- output: ").and_then(|rest| rest.strip_suffix(" -->")) {
                lines.find(|line| *line == "```").with_context(|| format!("no block follows {line}"))?;
                let transcript = self.0.get(name).with_context(|| format!("nothing records {name}"))?;
                text += &format!("```console\n{transcript}```\n");
            }
        }
        Ok(text)
    }
}
