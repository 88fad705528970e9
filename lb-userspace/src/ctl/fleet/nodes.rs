//! The cluster's nodes, and for each a pod through which its agent can be asked.
//!
//! A port-forward to any pod on the host's network reaches the host's loopback, so an agent that runs under systemd is
//! reached through its neighbours, such as kube-proxy.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use futures_util::future::try_join_all;
use kube::{api::ListParams, core::Request};
use serde::{Deserialize, de::DeserializeOwned};

use crate::kube::access::{explain, status_of, with_timeout};

/// The chart's pods have the first label, and the static pod has the second.
const AGENTS: [&str; 2] = ["app.kubernetes.io/name=apiserver-lb", "k8s-app=apiserver-lb"];
const RUNNING: &str = "status.phase=Running";

pub struct Node {
    pub name: String,
    /// The error says why there is none.
    pub route: Result<Route, String>,
}

#[derive(Clone)]
pub struct Route {
    pub namespace: String,
    pub pod: String,
    pub port: u16,
}

/// These types hold only what is read. The API's own would add a megabyte to the program.
#[derive(Deserialize)]
struct List<T> {
    items: Option<Vec<T>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    name: String,
    namespace: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    host_network: bool,
    containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    liveness_probe: serde_json::Value,
}

async fn list<T: DeserializeOwned>(client: &kube::Client, request: hyper::Request<Vec<u8>>) -> Result<Vec<T>> {
    Ok(with_timeout(client.request::<List<T>>(request)).await?.items.unwrap_or_default())
}

/// The apiserver's cache answers such a list, so it costs etcd nothing.
fn cached() -> ListParams {
    ListParams::default().match_any()
}

pub async fn names(client: &kube::Client) -> Result<Vec<String>> {
    let nodes = list::<Object>(client, Request::new("/api/v1/nodes").list_metadata(&cached())?).await;
    let nodes = nodes.map_err(|error| anyhow!(explain(&error))).context("cannot list the nodes")?;
    Ok(nodes.into_iter().map(|node| node.metadata.name).collect())
}

async fn pods(client: &kube::Client, selector: ListParams) -> Result<Vec<Object>> {
    let within = async |path| list(client, Request::new(path).list(&selector)?).await;
    match within("/api/v1/pods").await {
        Err(error) if status_of(&error) == Some(403) => within("/api/v1/namespaces/kube-system/pods").await,
        result => result,
    }
}

async fn on_the_hosts_network(client: &kube::Client) -> Result<Vec<Object>> {
    match pods(client, cached().fields(&format!("{RUNNING},spec.hostNetwork=true"))).await {
        // Before Kubernetes 1.28, pods cannot be selected by that field.
        Err(error) if status_of(&error) == Some(400) => {
            pods(client, cached().fields(&format!("{RUNNING},metadata.namespace=kube-system"))).await
        }
        result => result,
    }
}

fn probed_port(pod: &Object) -> Option<u16> {
    pod.spec.containers.first()?.liveness_probe["httpGet"]["port"].as_u64()?.try_into().ok()
}

fn add_routes(routes: &mut BTreeMap<String, Route>, pods: Vec<Object>, port: impl Fn(&Object) -> u16) {
    for pod in pods.into_iter().filter(|pod| pod.spec.host_network) {
        let (port, Metadata { name, namespace }) = (port(&pod), pod.metadata);
        routes.entry(pod.spec.node_name).or_insert(Route { namespace, pod: name, port });
    }
}

pub async fn find(client: &kube::Client, health_port: u16) -> Result<Vec<Node>> {
    let cannot_list = |error| anyhow!("cannot list the pods: {}", explain(&error));
    let agents = try_join_all(AGENTS.map(|label| pods(client, cached().labels(label).fields(RUNNING))));
    let (names, agents) = tokio::join!(names(client), agents);
    let (names, mut routes) = (names?, BTreeMap::new());
    for pods in agents.map_err(cannot_list)? {
        add_routes(&mut routes, pods, |pod| probed_port(pod).unwrap_or(health_port));
    }
    if names.iter().any(|name| !routes.contains_key(name)) {
        add_routes(&mut routes, on_the_hosts_network(client).await.map_err(cannot_list)?, |_| health_port);
    }
    let node = |name: String| {
        let route = routes.remove(&name).ok_or_else(|| "it runs no pod on the host's network to ask through".into());
        Node { name, route }
    };
    Ok(names.into_iter().map(node).collect())
}
