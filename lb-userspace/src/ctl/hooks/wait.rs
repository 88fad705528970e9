//! Waiting until a hook's pods have run on every node that is up.

use std::time::Duration;

use anyhow::{Result, ensure};
use kube::{api::ListParams, core::Request};
use lb_core::hooks::{NodeResult, Survey};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    Release,
    cluster::{self, FORCE},
};
use crate::kube::{access::with_timeout, drains::ORDERS};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MOST_NODES_SHOWN: usize = 20;

pub async fn for_tests(release: &mut Release) -> Result<String> {
    let survey = follow(release, "test", false).await?;
    let mut failures = survey.failures();
    failures.extend(survey.silent_nodes().into_iter().map(|node| (node, "it is down, and cannot be tested")));
    ensure!(failures.is_empty(), "not every worker's kubelet is protected. {}", shown(failures));
    Ok("every worker's kubelet is protected".into())
}

pub async fn for_checks(release: &mut Release) -> Result<String> {
    if release.request(cluster::is_forced).await? {
        return Ok("the uninstall is forced".into());
    }
    let survey = follow(release, "check", false).await?;
    let (failures, namespace, name) = (shown(survey.failures()), ORDERS.namespace, ORDERS.name);
    ensure!(
        failures.is_empty(),
        "nothing was removed, since clients may depend on a VIP. {failures}. Point them elsewhere, or run \
         `kubectl --namespace {namespace} annotate service {name} {FORCE}=force`, and then uninstall again"
    );
    Ok(format!("no client depends on a VIP{}", note_on_silent_nodes(&survey)))
}

pub async fn for_cleanups(release: &mut Release) -> Result<String> {
    let survey = follow(release, "clean", true).await?;
    let failures = shown(survey.failures());
    ensure!(failures.is_empty(), "some nodes need `lbctl cleanup` by hand. {failures}");
    Ok(format!("the nodes are clean{}", note_on_silent_nodes(&survey)))
}

fn shown(failures: Vec<(&str, &str)>) -> String {
    let mut lines: Vec<_> =
        failures.iter().take(MOST_NODES_SHOWN).map(|(node, why)| format!("On {node}: {why}")).collect();
    if failures.len() > MOST_NODES_SHOWN {
        lines.push(format!("There are {} more", failures.len() - MOST_NODES_SHOWN));
    }
    lines.join(". ")
}

fn note_on_silent_nodes(survey: &Survey) -> String {
    let silent = survey.silent_nodes().join(", ");
    if silent.is_empty() { silent } else { format!("; these are down, and were left out: {silent}") }
}

/// With `is_retried`, a failure is waited out, since kubelet starts the container again.
async fn follow(release: &mut Release, step: &str, is_retried: bool) -> Result<Survey> {
    let selector =
        ListParams::default().labels(&format!("apiserver-lb/hook={step},app.kubernetes.io/instance={}", release.name));
    let paths = [("apis/apps/v1", "daemonsets"), ("api/v1", "pods")];
    let [daemon_sets, pods] = paths.map(|(group, kind)| format!("/{group}/namespaces/{}/{kind}", release.namespace));
    let read = async |client: &kube::Client| {
        let list = async |path: &str| {
            let mut list: Value = with_timeout(client.request(Request::new(path).list(&selector)?)).await?;
            anyhow::Ok(if let Value::Array(items) = list["items"].take() { items } else { Vec::new() })
        };
        Ok((list(&daemon_sets).await?, list(&pods).await?))
    };
    let (started, mut survey) = (Instant::now(), Survey::new(is_retried));
    loop {
        let (daemon_sets, pods) = release.request(&read).await?;
        // The pods of an earlier attempt may still be there.
        let is_current = |pod: &&Value| {
            daemon_sets.iter().any(|owner| pod["metadata"]["ownerReferences"][0]["uid"] == owner["metadata"]["uid"])
        };
        let expected = daemon_sets.iter().map(expected_pods).sum::<Option<u64>>().filter(|_| !daemon_sets.is_empty());
        if survey.update(expected, pods.iter().filter(is_current).map(result_of).collect(), started.elapsed()) {
            return Ok(survey);
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Returns None until the controller has seen the DaemonSet.
fn expected_pods(daemon_set: &Value) -> Option<u64> {
    daemon_set["status"]["observedGeneration"].as_u64().and(daemon_set["status"]["desiredNumberScheduled"].as_u64())
}

fn result_of(pod: &Value) -> (String, NodeResult) {
    let (status, container) = (&pod["status"], &pod["status"]["containerStatuses"][0]);
    let ended = [&container["state"]["terminated"], &container["lastState"]["terminated"]]
        .into_iter()
        .find(|end| end.is_object());
    let Some(node) = pod["spec"]["nodeName"].as_str() else {
        let name = pod["metadata"]["name"].as_str().unwrap_or_default();
        return (format!("the node of the pod {name}"), NodeResult::Starting("it was not scheduled".into()));
    };
    let result = match ended {
        Some(end) if end["exitCode"] == 0 => NodeResult::Passed,
        Some(end) => {
            let message = end["message"].as_str().or(end["reason"].as_str()).unwrap_or_default();
            NodeResult::Failed(message.trim().trim_start_matches("error: ").into())
        }
        None if status["startTime"].is_null() => NodeResult::Silent,
        None => {
            let state = container["state"]["waiting"]["reason"].as_str().unwrap_or("running");
            NodeResult::Starting(format!("its pod is still {state}"))
        }
    };
    (node.into(), result)
}
