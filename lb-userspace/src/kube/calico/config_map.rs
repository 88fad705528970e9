//! Reading and writing the ConfigMap, for both the agent and `lbctl`.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail};
use k8s_openapi::{
    api::core::v1::{ConfigMap, Event, EventSource},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
    jiff::Timestamp,
};
use kube::{
    Api, Client, Resource,
    api::{DeleteParams, PostParams, Preconditions},
};
use lb_core::calico::{self as decision, Bootstrap, Installation, NAME};
use serde_json::Value;

use crate::kube::{
    access::{explain, status_of, with_timeout},
    tls::{self, Authority, Rejection},
};

/// The parts of the object that decisions are made on.
pub fn contents(map: &ConfigMap) -> decision::ConfigMap {
    let (data, annotations) = (map.data.clone(), map.metadata.annotations.clone());
    decision::ConfigMap { data: data.unwrap_or_default(), annotations: annotations.unwrap_or_default() }
}

/// The result keeps the resource version, so that of many writers only the first succeeds.
pub fn with_contents(map: Option<&ConfigMap>, contents: decision::ConfigMap) -> ConfigMap {
    let mut next = map.cloned().unwrap_or_default();
    next.metadata.name = Some(NAME.into());
    (next.data, next.metadata.annotations) = (Some(contents.data), Some(contents.annotations));
    next
}

/// An object, or None if it does not exist or we may not see it.
async fn get_if_visible(client: &Client, path: &str) -> Result<Option<Value>> {
    match with_timeout(client.request(hyper::Request::get(path).body(Vec::new())?)).await {
        Err(error) if matches!(status_of(&error), Some(403 | 404)) => Ok(None),
        result => result.map(Some),
    }
}

pub async fn detect(client: &Client) -> Result<Installation> {
    // Any authenticated client may see which API groups exist.
    if get_if_visible(client, "/apis/operator.tigera.io").await?.is_some() {
        return bootstrap(client).await.map(Installation::Operator);
    }
    for path in ["/apis/crd.projectcalico.org", "/apis/apps/v1/namespaces/kube-system/daemonsets/calico-node"] {
        if get_if_visible(client, path).await?.is_some() {
            return Ok(Installation::Manifests);
        }
    }
    Ok(Installation::Absent)
}

async fn bootstrap(client: &Client) -> Result<Bootstrap> {
    let request = hyper::Request::get("/apis/operator.tigera.io/v1/installations/default").body(Vec::new())?;
    match with_timeout(client.request::<Value>(request)).await {
        Ok(found) if found["spec"]["calicoNetwork"]["bpfNetworkBootstrap"] == "Enabled" => Ok(Bootstrap::Enabled),
        Ok(_) => Ok(Bootstrap::Disabled),
        Err(error) => match status_of(&error) {
            Some(403) => Ok(Bootstrap::Unknown),
            Some(404) => Ok(Bootstrap::Disabled),
            _ => Err(error),
        },
    }
}

pub fn api(client: &Client, calico: Installation) -> Api<ConfigMap> {
    Api::namespaced(client.clone(), calico.namespace())
}

pub async fn read(client: &Client, calico: Installation) -> Result<Option<ConfigMap>> {
    with_timeout(api(client, calico).get_opt(NAME)).await
}

/// The first VIP, as a host and port, that a TLS connection through it and every reachable backend's certificate
/// show to be usable.
pub async fn verify(
    vips: &[SocketAddr],
    backends: &[SocketAddr],
    authority: Option<&Authority>,
) -> Result<(String, u16)> {
    let authority = authority.context("the credentials name no certificate authority, so no VIP can be verified")?;
    let verified = async |address: SocketAddr| {
        let chain = tls::fetch(address).await?;
        authority.verify(&chain, address.ip())?;
        anyhow::Ok(chain)
    };
    // A backend whose certificate cannot be checked gets traffic, so its names count too.
    let in_use = async |address: SocketAddr| {
        let chain = tls::fetch(address).await.ok()?;
        (!matches!(authority.verify(&chain, address.ip()), Err(Rejection::Foreign(_)))).then_some(chain)
    };
    let direct = futures_util::future::join_all(backends.iter().copied().map(&in_use)).await;
    let direct: Vec<_> = direct.into_iter().flatten().collect();
    let mut problems = Vec::new();
    for &vip in vips {
        let ip = vip.ip();
        match verified(vip).await {
            Err(error) => problems.push(format!("this cluster does not answer at {vip}: {error}")),
            Ok(through) => {
                if let Some(host) =
                    through.hosts_for(ip).into_iter().find(|host| direct.iter().all(|chain| chain.names(host)))
                {
                    return Ok((host, vip.port()));
                }
                problems.push(format!("not every apiserver's certificate names {ip}: add it to apiServer.certSANs"));
            }
        }
    }
    bail!("{}", problems.join("; "))
}

/// Writes the map, and returns a message that says which pods need a restart. It fails with 409 if someone else wrote first.
pub async fn publish(
    client: &Client,
    calico: Installation,
    map: Option<&ConfigMap>,
    host: &str,
    port: u16,
) -> Result<String> {
    let next = with_contents(map, decision::published(map.map(contents).as_ref(), host, port));
    let (api, params) = (api(client, calico), PostParams::default());
    let written = match map {
        Some(_) => with_timeout(api.replace(NAME, &params, &next)).await?,
        None => with_timeout(api.create(&params, &next)).await?,
    };
    let message = format!(
        "{}/{NAME} now names {host}, port {port}; {}",
        calico.namespace(),
        restart_advice(client, calico).await
    );
    Ok(record_event(client, calico, &written, "Published", message).await)
}

/// Carries out [`decision::restored`].
pub async fn restore(
    client: &Client,
    calico: Installation,
    map: &ConfigMap,
    before: decision::ConfigMap,
    delete: bool,
) -> Result<String> {
    let (api, before) = (api(client, calico), &with_contents(Some(map), before));
    // It is written even before a delete, because the mark is how running agents learn not to create it again.
    let written = with_timeout(api.replace(NAME, &PostParams::default(), before)).await?;
    if delete {
        let unchanged = Preconditions { resource_version: written.metadata.resource_version.clone(), uid: None };
        with_timeout(api.delete(NAME, &DeleteParams::default().preconditions(unchanged))).await?;
    }
    let what = if delete { "is deleted, as it did not exist before" } else { "is as it was before" };
    let message = format!("{}/{NAME} {what}; {}", calico.namespace(), restart_advice(client, calico).await);
    Ok(record_event(client, calico, &written, "Restored", message).await)
}

async fn restart_advice(client: &Client, calico: Installation) -> String {
    if calico.is_operator() {
        return "the Tigera operator restarts calico-node by itself".into();
    }
    let mut readers = Vec::new();
    for (kind, name) in
        [("daemonset", "calico-node"), ("deployment", "calico-typha"), ("deployment", "calico-kube-controllers")]
    {
        let workload = get_if_visible(client, &format!("/apis/apps/v1/namespaces/kube-system/{kind}s/{name}")).await;
        if workload.is_ok_and(|found| found.is_some_and(|object| object["spec"].to_string().contains(NAME))) {
            readers.push(format!("{kind}/{name}"));
        }
    }
    let readers = if readers.is_empty() { "daemonset/calico-node".into() } else { readers.join(" ") };
    format!(
        "pods read it only when they start, so running ones need `kubectl -n kube-system rollout restart {readers}`"
    )
}

async fn record_event(client: &Client, calico: Installation, map: &ConfigMap, reason: &str, message: String) -> String {
    let event = Event {
        metadata: ObjectMeta { generate_name: Some(format!("{NAME}.")), ..ObjectMeta::default() },
        involved_object: map.object_ref(&()),
        type_: Some("Normal".into()),
        reason: Some(reason.into()),
        message: Some(message.clone()),
        source: Some(EventSource { component: Some("apiserver-lb".into()), host: None }),
        first_timestamp: Some(Time(Timestamp::now())),
        last_timestamp: Some(Time(Timestamp::now())),
        count: Some(1),
        ..Event::default()
    };
    match with_timeout(Api::namespaced(client.clone(), calico.namespace()).create(&PostParams::default(), &event)).await
    {
        Ok(_) => message,
        Err(error) => format!("{message} (no Event was recorded: {})", explain(&error)),
    }
}
