//! What is slow, and must not be taken for a fault. Each lasts a set time, because the point is what does not happen.

use std::{
    net::TcpListener,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use lb_lab::{Agent, Cluster, Dataplane, Etcd, FROM_ETCD, Lab, StandIn, User, eventually, in_parallel};
use serde_json::json;

use crate::common::*;

crate::scenarios![
    a_slow_webhook_a_long_list_and_a_client_that_stops_reading,
    a_starved_apiserver_a_slow_etcd_and_an_election,
];

/// This is longer than any grace that a backend without signs of life gets.
const LONG_ENOUGH: Duration = Duration::from_secs(14);

fn nothing_was_reset(agents: &[Agent]) -> Result<()> {
    each(agents, |agent| same(agent.metric("resets_total")?, 0.0)).map(drop)
}

fn takes_at_least(time: Duration, request: impl FnOnce() -> Result<Vec<u8>>) -> Result<()> {
    let started = Instant::now();
    request()?;
    lb_lab::require!(started.elapsed() >= time, "it took only {:?}", started.elapsed())
}

fn a_slow_webhook_a_long_list_and_a_client_that_stops_reading(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 2, &[])?;
    let (agents, first) = (nodes(&cluster, &Dataplane::ALL, Some(User::Agent))?, cluster.address(0));
    // The webhook never answers, and is given up after 10 s. The list comes from an aggregated API.
    let webhook = lab.switch.enter(|| Ok(TcpListener::bind((lab.switch.v4, 0))?))?;
    let aggregated = StandIn::start(lab, &lab.host("aggregated", 10)?)?;
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["secrets"]});
    cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": [
        {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration", "metadata": {"name": "slow"},
         "webhooks": [{"name": "slow.lab.invalid", "clientConfig": {"url": format!("https://{}", webhook.local_addr()?)}, "rules": [rule],
            "timeoutSeconds": 10, "failurePolicy": "Ignore", "sideEffects": "None", "admissionReviewVersions": ["v1"]}]},
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "aggregated"},
         "spec": {"type": "ExternalName", "externalName": aggregated.host.v4}},
        {"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": {"name": "v1.lab.invalid"},
         "spec": {"group": "lab.invalid", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1, "insecureSkipTLSVerify": true,
            "service": {"namespace": "default", "name": "aggregated", "port": lb_lab::PORT}}},
    ]}))?;
    let mut direct = lab.connect(&lab.switch, first)?;
    let large = json!({"metadata": {"generateName": "large-"}, "data": {"text": "x".repeat(1_000_000)}}).to_string();
    (0..8).try_for_each(|_| direct.request("POST", CONFIG_MAPS, large.as_bytes()).map(drop))?;
    eventually("the aggregated API", || direct.get("/apis/lab.invalid/v1/quick"))?;

    each(&agents, |agent| {
        let clients = agent.steered(first, || Ok([agent.connect()?, agent.connect()?, agent.connect()?]))?;
        let [mut writer, mut lister, mut sleeper] = clients;
        sleeper.begin("GET", CONFIG_MAPS, 0)?;
        thread::scope(|scope| {
            let list = scope.spawn(|| takes_at_least(StandIn::SLOW_ANSWER, || lister.get("/apis/lab.invalid/v1/slow")));
            let secret = br#"{"metadata": {"generateName": "checked-"}}"#;
            takes_at_least(Duration::from_secs(10), || {
                writer.request("POST", "/api/v1/namespaces/default/secrets", secret)
            })?;
            lb_lab::join(list)
        })?;
        ensure!(sleeper.finish(b"")?.len() > 8_000_000, "the list is not whole");
        Ok(())
    })?;
    nothing_was_reset(&agents)
}

fn a_starved_apiserver_a_slow_etcd_and_an_election(lab: &Lab) -> Result<()> {
    lab.prioritize()?;
    let mut cluster = Cluster::prepare_on(Etcd::start(lab, 3)?, lab, 2, &[])?.started()?;
    let (agents, all) = (nodes(&cluster, &Dataplane::ALL, Some(User::Agent))?, cluster.addresses());
    // Each apiserver has a busy client on each node. A request may fail with an error from etcd, but never be cut.
    let under_load = |what: &str, fault: &mut (dyn FnMut() -> Result<()> + Send)| {
        let clients = each(&agents, |agent| {
            all.iter().map(|&to| agent.steered(to, || agent.connect())).collect::<Result<Vec<_>>>()
        })?;
        let until = Instant::now() + LONG_ENOUGH;
        thread::scope(|scope| {
            for mut client in clients.into_iter().flatten() {
                scope.spawn(move || {
                    while Instant::now() < until {
                        drop(client.get(FROM_ETCD));
                        sleep(Duration::from_millis(300));
                    }
                });
            }
            fault()
        })?;
        nothing_was_reset(&agents).context(what.to_owned())
    };
    under_load("an election", &mut || cluster.etcd.kill_leader())?;
    let server = cluster.servers[0].process.as_ref().context("it has ended")?;
    under_load("a starved apiserver", &mut || server.starve(Duration::from_millis(1500), LONG_ENOUGH))?;
    under_load("a slow etcd", &mut || {
        in_parallel(&cluster.etcd.processes(), |member| member.starve(Duration::from_millis(2500), LONG_ENOUGH))
            .map(drop)
    })
}
