//! Our rights in the API, and Calico's ConfigMap.

use anyhow::Result;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use kube::{Api, Client, api::PostParams};
use lb_core::calico::{self as decision, Decision, Installation, NAME, Policy};

use super::{CheckResult, Findings};
use crate::{
    config::{CalicoMode, Config},
    kube::{
        access::{explain, with_timeout},
        calico::config_map,
        drains::ORDERS,
        lease,
    },
};

async fn may(client: &Client, verb: &str, resource: &str, namespace: &str, name: Option<&str>) -> Result<bool> {
    let (resource, group) = resource.split_once('.').unwrap_or((resource, ""));
    let text = |value: &str| Some(value.to_owned());
    let attributes = ResourceAttributes {
        verb: text(verb),
        group: text(group),
        resource: text(resource),
        namespace: text(namespace),
        name: name.and_then(text),
        ..ResourceAttributes::default()
    };
    let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
    let review = SelfSubjectAccessReview { spec, ..Default::default() };
    Ok(with_timeout(Api::all(client.clone()).create(&PostParams::default(), &review))
        .await?
        .status
        .is_some_and(|s| s.allowed))
}

pub async fn check(config: &Config, client: &Client, findings: &mut Findings) -> Result<()> {
    if may(client, "watch", "endpointslices.discovery.k8s.io", "default", Some("kubernetes")).await? {
        findings.add(CheckResult::Ok, "API rights", "may watch EndpointSlices");
    } else if may(client, "watch", "endpoints", "default", Some("kubernetes")).await? {
        findings.add(CheckResult::Ok, "API rights", "may watch Endpoints");
    } else if may(client, "get", "endpoints", "default", Some("kubernetes")).await? {
        findings.add(
            CheckResult::Ok,
            "API rights",
            "may get Endpoints, so changes are seen within 30 s; deploy/node-rights.yaml allows a watch",
        );
    } else {
        findings.add(
            CheckResult::Warn,
            "API rights",
            "no discovery: grant list and watch on EndpointSlices in the namespace default",
        );
    }
    if !may(client, "watch", "services", ORDERS.namespace, Some(ORDERS.name)).await? {
        let detail = format!("`lbctl drain --cluster` cannot reach this node: grant list and watch on {ORDERS}");
        findings.add(CheckResult::Warn, "cluster drains", detail);
    }
    if config.floating.has_election() {
        let name = lease::NAME;
        let may_keep =
            async |client| may(client, "update", "leases.coordination.k8s.io", lease::NAMESPACE, Some(name)).await;
        let as_user = lease::impersonating(client.clone());
        let (outcome, detail) = match may_keep(client).await? || may_keep(&as_user).await.unwrap_or(false) {
            true => (CheckResult::Ok, format!("may keep the Lease {name}")),
            false => (
                CheckResult::Warn,
                format!(
                    "MAC addresses break ties: grant get, create and update on the Lease {name}, or name this node in the binding of deploy/node-rights.yaml"
                ),
            ),
        };
        findings.add(outcome, "Lease", detail);
    }
    let calico = config_map::detect(client).await?;
    let map = match config_map::read(client, calico).await {
        Ok(map) => map.as_ref().map(config_map::contents),
        Err(_) if calico == Installation::Absent => None,
        Err(error) => {
            findings.add(CheckResult::Skip, "Calico ConfigMap", explain(&error));
            return Ok(());
        }
    };
    let always = config.calico == CalicoMode::Always;
    let vips = config.vips().into_iter().filter(|&vip| config.expects_clients_on(vip)).collect();
    let policy = Policy { vips, always, create: false, respect_restore: true };
    let writes = config.calico != CalicoMode::Never
        && may(client, "update", "configmaps", calico.namespace(), Some(NAME)).await?;
    let (outcome, detail) = match decision::decide(&policy, calico, map.as_ref()) {
        Decision::Fine(detail) => (CheckResult::Ok, detail),
        Decision::Report(detail) => (CheckResult::Warn, detail),
        Decision::Write(_) if writes => {
            (CheckResult::Warn, format!("{NAME} names no VIP yet; an agent with these credentials writes it"))
        }
        Decision::Write(_) if config.kubeconfig.is_none() => {
            (CheckResult::Warn, format!("{NAME} names no VIP yet; the chart's agent on a control-plane node writes it"))
        }
        Decision::Write(_) => (
            CheckResult::Fail,
            format!("{NAME} names no VIP, and this agent will not write it: run `lbctl calico publish`"),
        ),
    };
    findings.add(outcome, "Calico ConfigMap", detail);
    Ok(())
}
