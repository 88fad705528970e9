//! `/healthz`, `/readyz`, `/metrics`, `/summary` and `/events`. Nothing that happens on this port affects forwarding.

use std::{collections::VecDeque, convert::Infallible, fmt::Display, net::SocketAddr, time::Duration};

use anyhow::anyhow;
use bytes::Bytes;
use http_body_util::Full;
use hyper::{Request, Response, StatusCode, body::Incoming, header, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::{
    net::TcpListener,
    task::AbortHandle,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::queries::Queries;
use crate::{
    control::schema::{Floating, Status},
    text::printable,
};

/// Past this many, the oldest client makes way, so that slow ones cannot lock kubelet's probe out.
const MOST_CLIENTS: usize = 64;
const IO_TIMEOUT: Duration = Duration::from_secs(5);
/// The chart names its DaemonSet in this.
const INSTANCE_VARIABLE: &str = "APISERVER_LB_INSTANCE";

pub async fn serve(address: SocketAddr, queries: Queries) {
    let mut failed = false;
    let listener = loop {
        match TcpListener::bind(address).await {
            Ok(listener) => break listener,
            Err(error) if !std::mem::replace(&mut failed, true) => {
                warn!("cannot serve /healthz on {address}: {error}; forwarding goes on, and this is tried again");
            }
            Err(_) => {}
        }
        sleep(Duration::from_millis(500)).await;
    };
    if failed {
        info!("serving /healthz on {address}");
    }
    let mut clients = VecDeque::<AbortHandle>::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        clients.retain(|client| !client.is_finished());
        if clients.len() >= MOST_CLIENTS
            && let Some(oldest) = clients.pop_front()
        {
            oldest.abort();
        }
        let queries = queries.clone();
        let service = service_fn(move |request| respond(request, peer, queries.clone()));
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(16 << 10)
            .serve_connection(TokioIo::new(stream), service);
        clients.push_back(tokio::spawn(timeout(IO_TIMEOUT, connection)).abort_handle());
    }
}

async fn respond(
    request: Request<Incoming>,
    peer: SocketAddr,
    queries: Queries,
) -> Result<Response<Full<Bytes>>, Infallible> {
    const PLAIN: &str = "text/plain; charset=utf-8";
    let (result, content_type) = match request.uri().path() {
        "/healthz" => (queries.ping().await.map(|()| (StatusCode::OK, "ok\n".into())), PLAIN),
        "/readyz" => (queries.quick_status().await.map(|status| readiness(&status)), PLAIN),
        // The probe of a pod whose agent waits for the node reaches the agent that has it.
        path if let Some(instance) = path.strip_prefix("/readyz/") => match std::env::var(INSTANCE_VARIABLE) {
            Ok(own) if own == instance => (queries.quick_status().await.map(|status| readiness(&status)), PLAIN),
            _ => (Err(anyhow!("another agent serves this node, and this pod's waits for it to stop")), PLAIN),
        },
        "/metrics" => (queries.metrics().await.map(|text| (StatusCode::OK, text)), prometheus::TEXT_FORMAT),
        "/summary" => (
            queries.status().await.map(|status| (StatusCode::OK, json!(status.summary()).to_string())),
            "application/json",
        ),
        // The history names clients, so it is not for whoever may scrape the metrics.
        path if let Some(Ok(seconds)) = path.strip_prefix("/events/").map(str::parse)
            && peer.ip().to_canonical().is_loopback() =>
        {
            let events = queries.events(Duration::from_secs(seconds)).await;
            (events.map(|events| (StatusCode::OK, json!(events).to_string())), "application/json")
        }
        _ => (Ok((StatusCode::NOT_FOUND, "there are /healthz, /readyz, /metrics and /summary\n".into())), PLAIN),
    };
    let (status, body) = result.unwrap_or_else(|error| (StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}\n")));
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(content_type));
    Ok(response)
}

fn readiness(status: &Status) -> (StatusCode, String) {
    if status.ready {
        return (StatusCode::OK, "ok\n".into());
    }
    let line = |address: &dyn Display, state: &dyn Display, reason: Option<&str>| {
        format!("{address} {state} {}\n", printable(reason.unwrap_or_default()))
    };
    let vips = status.vips.iter().map(|vip| line(&vip.address, &vip.state, vip.reason.as_deref()));
    let floating = status.floating.iter().flat_map(Floating::changes);
    let floating = floating.map(|(_, address, state, detail)| line(&address, &state, Some(&detail)));
    let backends =
        status.backends.iter().map(|backend| line(&backend.address, &backend.state, backend.reason.as_deref()));
    let endpoints = status.endpoints.iter().map(|each| line(&each.endpoint, &each.state, each.reason.as_deref()));
    (StatusCode::SERVICE_UNAVAILABLE, vips.chain(endpoints).chain(floating).chain(backends).collect())
}
