//! The chart's dashboard and alerts, under a real Prometheus that scrapes the lab through an outage.

use std::{
    fs,
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use lb_lab::{Cluster, Dataplane, FLOATING_VIP, Lab, StandIn, User, eventually, output};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::common::*;

crate::scenarios![every_panel_shows_an_outage_that_prometheus_has_scraped];

fn render(lab: &Lab, values: &str) -> Result<String> {
    let mut helm = lab.switch.command("helm");
    helm.env("HOME", &lab.dir).args(["template", "lb", "--set=backends={192.0.2.11}"]).arg(source("deploy/chart"));
    output(helm.args(["--show-only=templates/monitoring.yaml", "--set", values]))
}

/// Has a real apiserver parse the chart's objects, and returns the rules and the dashboard.
fn installed(cluster: &Cluster) -> Result<(Value, Value)> {
    let all =
        "monitoring.podMonitor.enabled=true,monitoring.prometheusRule.enabled=true,monitoring.dashboard.enabled=true";
    has(&error_of(render(cluster.lab, all))?, "set healthAddress=0.0.0.0:6480")?;
    let file = cluster.lab.dir.join("monitoring.yaml");
    fs::write(&file, render(cluster.lab, &format!("{all},healthAddress=0.0.0.0:6480"))?)?;
    for kind in ["PodMonitor", "PrometheusRule"] {
        let (plural, schema) =
            (kind.to_lowercase() + "s", json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}));
        cluster.apply(&json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.monitoring.coreos.com")},
            "spec": {"group": "monitoring.coreos.com", "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}]}}))?;
    }
    eventually("the objects", || cluster.kubectl(&format!("apply --validate=false -f {}", file.display())))?;
    let get = |object| anyhow::Ok(serde_json::from_str::<Value>(&cluster.kubectl(&format!("get {object} -o json"))?)?);
    let dashboard = get("configmap/lb-dashboard")?["data"]["apiserver-lb.json"].take();
    Ok((get("prometheusrule/lb")?["spec"].take(), serde_json::from_str(dashboard.as_str().context("no dashboard")?)?))
}

/// Every value that the query has had in the last five minutes.
fn history(lab: &Lab, query: &str) -> Result<Vec<f64>> {
    let query = query.replace("$node", ".*").replace("$__rate_interval", "1m");
    let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs();
    let mut curl = lab.switch.command("curl");
    curl.args([
        "-sS",
        "--noproxy",
        "*",
        "http://127.0.0.1:9090/api/v1/query_range",
        "--data-urlencode",
        &format!("query={query}"),
    ]);
    let answer: Value =
        serde_json::from_str(&output(curl.args(["-d", &format!("start={}&end={now}&step=1", now - 300)]))?)?;
    ensure!(answer["status"] == "success", "{query}: {answer}");
    let points = rows(&answer["data"]["result"]).iter().flat_map(|series| rows(&series["values"]));
    Ok(points.filter_map(|point| point[1].as_str()?.parse().ok()).collect())
}

fn reaches(lab: &Lab, query: &str, least: f64) -> Result<()> {
    eventually(&format!("{query} to reach {least}"), || {
        let values = history(lab, query)?;
        lb_lab::require!(values.iter().any(|&value| value >= least), "it has been {values:?}")
    })
}

fn every_panel_shows_an_outage_that_prometheus_has_scraped(lab: &Lab) -> Result<()> {
    let (cluster, victim) = (Cluster::start(lab, 1, &[])?, StandIn::start(lab, &lab.host("cp2", 12)?)?);
    let (seeds, (rules, dashboard)) = ([cluster.address(0), victim.host.address()], installed(&cluster)?);
    let scraped = "--health-addr=0.0.0.0:6480";
    let mut agents = nodes_of(lab, &seeds, &[Dataplane::Socket, Dataplane::Proxy], |agent| Ok(agent.flag(scraped)))?;
    let holder = lab.agent(&cluster.servers[0].host, &[], &seeds[..1])?.flag(&format!("--floating-vip={FLOATING_VIP}"));
    agents.push(holder.flag(scraped).flag("--calico-configmap=never").user(User::Admin)?.started()?);
    agents.push(lab.agent_on(Dataplane::Packet, &seeds[1..])?.flag(scraped).started()?);

    let targets: Vec<_> = agents.iter().map(|agent| format!("{}:6480", agent.host.v4)).collect();
    let config = json!({"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "rule_files": ["rules.json"],
        "scrape_configs": [{"job_name": "nodes", "static_configs": [{"targets": targets}]}]});
    fs::write(lab.dir.join("rules.json"), rules.to_string())?;
    fs::write(lab.dir.join("prometheus.json"), config.to_string())?;
    let mut prometheus = lab.switch.command("prometheus");
    prometheus.args([
        "--config.file=prometheus.json",
        "--storage.tsdb.path=tsdb",
        "--web.listen-address=127.0.0.1:9090",
    ]);
    let _prometheus = lab.spawn("prometheus", prometheus.current_dir(&lab.dir))?;
    let mut held = agents[0].steered(seeds[1], || agents[0].connect())?;
    reaches(lab, "min(count_over_time(apiserver_lb_ready[1m])) and count(apiserver_lb_ready) == 4", 3.0)?;

    let _fault = lab.silence(&victim.host)?;
    was_reset(&mut held)?;
    agents[0].lbctl(&format!("drain {}", seeds[1]))?;
    agents[1].stop(Signal::SIGKILL)?;
    for panel in rows(&dashboard["panels"]) {
        // These are ratios and times. Every other panel counts something that has happened at least once.
        let least = if panel["fieldConfig"]["defaults"]["unit"] == "none" { 1.0 } else { 0.0 };
        ensure!(!rows(&panel["targets"]).is_empty(), "{panel} has no query");
        for target in rows(&panel["targets"]) {
            reaches(lab, target["expr"].as_str().context("a target has no query")?, least)?;
        }
    }
    reaches(lab, "count(count by (instance) (apiserver_lb_build_info))", 4.0)?;
    for alert in ["AgentDown", "DrainForgotten", "NotReady", "BackendDown"] {
        reaches(lab, &format!("ALERTS{{alertname=\"ApiserverLb{alert}\"}}"), 1.0)?;
    }
    Ok(())
}
