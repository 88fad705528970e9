//! What `helm uninstall` asks of the cluster, and what it removes there that Helm did not create.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, PostParams},
};
use lb_core::calico::{self, NAME};
use serde_json::{Value, json};

use super::Release;
use crate::kube::{
    access::{status_of, with_timeout},
    calico::config_map,
    drains::{self, FORMER, ORDERS},
    lease,
};

/// An administrator sets this annotation of the orders' Service to `force`, to uninstall whoever depends on a VIP.
pub const FORCE: &str = "apiserver-lb/uninstall";
const LONGEST_UNINSTALL: Duration = Duration::from_secs(30 * 60);

pub async fn is_forced(client: &Client) -> Result<bool> {
    let service = with_timeout(drains::api(client.clone(), ORDERS).get_opt(ORDERS.name)).await?;
    Ok(service.is_some_and(|service| service.annotations().get(FORCE).is_some_and(|value| value == "force")))
}

async fn get(release: &mut Release, path: String) -> Result<Option<Value>> {
    let read = async |client: &Client| match with_timeout(client.request(hyper::Request::get(&path).body(Vec::new())?))
        .await
    {
        Err(error) if status_of(&error) == Some(404) => Ok(None),
        result => result.map(Some),
    };
    release.request(read).await
}

/// The hooks are also among what `helm template` prints, and an uninstall that is interrupted leaves them running.
pub async fn why_not_to_clean(release: &mut Release) -> Result<Option<&'static str>> {
    let agents = format!("/apis/apps/v1/namespaces/{}/daemonsets/{}", release.namespace, release.name);
    let hook = get(release, format!("{agents}-clean")).await?.unwrap_or_default();
    let created = hook["metadata"]["creationTimestamp"].as_str().and_then(|time| humantime::parse_rfc3339(time).ok());
    if get(release, agents).await?.is_some_and(|agents| agents["metadata"]["deletionTimestamp"].is_null()) {
        return Ok(Some("the release is installed"));
    }
    let is_over = created.is_none_or(|created| created.elapsed().is_ok_and(|age| age > LONGEST_UNINSTALL));
    Ok(is_over.then_some("no uninstall is under way"))
}

pub async fn has_agent_on(release: &mut Release, node: &str) -> Result<bool> {
    let labels = format!("app.kubernetes.io/name=apiserver-lb,app.kubernetes.io/instance={}", release.name);
    let query = format!("labelSelector={labels}&fieldSelector=spec.nodeName={node}");
    let pods = get(release, format!("/api/v1/namespaces/{}/pods?{query}", release.namespace)).await?;
    Ok(pods.is_some_and(|pods| pods["items"][0].is_object()))
}

/// The chart grants the right only to what this release may have written.
fn unless_absent_or_anothers(result: Result<()>) -> Result<()> {
    result.or_else(|error| if matches!(status_of(&error), Some(403 | 404)) { Ok(()) } else { Err(error) })
}

pub async fn clean(client: &Client) -> Result<()> {
    let leases = Api::<Lease>::namespaced(client.clone(), lease::NAMESPACE);
    unless_absent_or_anothers(with_timeout(leases.delete(lease::NAME, &DeleteParams::default())).await.map(drop))?;
    unless_absent_or_anothers(remove_former_drains(client).await)?;
    unless_absent_or_anothers(restore_calico(client).await)
}

async fn remove_former_drains(client: &Client) -> Result<()> {
    let api = drains::api(client.clone(), FORMER);
    let service = with_timeout(api.get(FORMER.name)).await?;
    let ours = service.annotations().keys().filter(|name| name.starts_with(drains::PREFIX));
    let removals: BTreeMap<_, _> = ours.map(|name| (name, Value::Null)).collect();
    if !removals.is_empty() {
        let patch = Patch::Merge(json!({"metadata": {"annotations": removals}}));
        with_timeout(api.patch(FORMER.name, &PatchParams::default(), &patch)).await?;
    }
    Ok(())
}

async fn restore_calico(client: &Client) -> Result<()> {
    let installation = config_map::detect(client).await?;
    let Some(map) = config_map::read(client, installation).await? else { return Ok(()) };
    let api = config_map::api(client, installation);
    match calico::uninstalled(&config_map::contents(&map)) {
        None => Ok(()),
        Some((_, true)) => with_timeout(api.delete(NAME, &DeleteParams::default())).await.map(drop),
        Some((before, false)) => {
            let before = config_map::with_contents(Some(&map), before);
            with_timeout(api.replace(NAME, &PostParams::default(), &before)).await.map(drop)
        }
    }
}
