//! Asks one node's agent, through the apiserver and kubelet as `kubectl port-forward` does. So the node
//! needs no open port, and the agent writes nothing to the API.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{Request, client::conn::http1, header::HOST};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::Portforwarder};
use lb_common::MAX_BACKENDS;
use lb_core::fleet::NodeView;
use tokio::{io::DuplexStream, time::timeout};

use super::nodes::Route;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(4);
const BODY_LIMIT: usize = 2 << 20;
/// kubelet's reason for closing a stream comes on a channel of its own, a moment apart.
const REASON_TIMEOUT: Duration = Duration::from_millis(200);

/// A forwarder's task and its connection would outlive it.
struct Tunnel(Portforwarder);

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.0.abort();
    }
}

async fn get(stream: DuplexStream, path: &str) -> Result<Bytes> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let request = Request::get(path).header(HOST, "localhost").body(Empty::<Bytes>::new())?;
    let response = sender.send_request(request).await?;
    ensure!(response.status() != 404, "what answers is no agent, or one of an earlier release");
    ensure!(response.status().is_success(), "it answers {}", response.status());
    let body = Limited::new(response.into_body(), BODY_LIMIT).collect().await.map_err(|error| anyhow!(error))?;
    Ok(body.to_bytes())
}

/// Beside its plan, an agent shows the former backends that still have connections.
pub fn parse_summary(body: &[u8]) -> Option<NodeView> {
    let is_plausible = |view: &NodeView| {
        let counts_fit = view.backends.values().all(|backend| backend.connections <= u32::MAX.into());
        view.version.len() <= 40 && view.backends.len() <= 2 * MAX_BACKENDS && counts_fit
    };
    serde_json::from_slice(body).ok().filter(is_plausible)
}

async fn through(client: &kube::Client, Route { namespace, pod, port }: &Route, path: &str) -> Result<Bytes> {
    let mut tunnel = Tunnel(Api::<Pod>::namespaced(client.clone(), namespace).portforward(pod, &[*port]).await?);
    let (stream, reason) = tunnel.0.take_stream(*port).zip(tunnel.0.take_error(*port)).context("there is no stream")?;
    let why = match get(stream, path).await {
        Ok(body) => return Ok(body),
        Err(error) => timeout(REASON_TIMEOUT, reason).await.ok().flatten().unwrap_or_else(|| format!("{error:#}")),
    };
    // The container runtime's words for this fill several lines.
    ensure!(!why.contains("connection refused"), "no agent listens on port {port} of its loopback");
    Err(anyhow!("port {port}: {}", why.chars().take(200).collect::<String>()))
}

pub async fn ask<T>(client: &kube::Client, route: &Route, path: &str, parse: fn(&[u8]) -> Option<T>) -> Result<T> {
    let is_late = |_| anyhow!("no answer within {} s, from its kubelet or its agent", ANSWER_TIMEOUT.as_secs());
    let body = timeout(ANSWER_TIMEOUT, through(client, route, path)).await.map_err(is_late)??;
    parse(&body).with_context(|| format!("what answers on port {} is no agent", route.port))
}
