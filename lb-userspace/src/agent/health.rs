//! `/healthz`, `/readyz` and `/metrics`. Nothing that happens on this port affects forwarding.

use std::{collections::VecDeque, convert::Infallible, net::SocketAddr, time::Duration};

use bytes::Bytes;
use http_body_util::Full;
use hyper::{Request, Response, StatusCode, body::Incoming, header, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpListener,
    sync::oneshot,
    task::AbortHandle,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::{Inbox, Message};

/// Past this many, the oldest client makes way, so that slow ones cannot lock kubelet's probe out.
const CLIENTS: usize = 64;
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub enum Page {
    Health,
    Readiness,
    Metrics,
}

pub async fn serve(address: SocketAddr, inbox: Inbox) {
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
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        clients.retain(|client| !client.is_finished());
        if clients.len() >= CLIENTS
            && let Some(oldest) = clients.pop_front()
        {
            oldest.abort();
        }
        let inbox = inbox.clone();
        let service = service_fn(move |request| respond(request, inbox.clone()));
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(16 << 10)
            .serve_connection(TokioIo::new(stream), service);
        clients.push_back(tokio::spawn(timeout(PATIENCE, connection)).abort_handle());
    }
}

async fn respond(request: Request<Incoming>, inbox: Inbox) -> Result<Response<Full<Bytes>>, Infallible> {
    let page = match request.uri().path() {
        "/healthz" => Some(Page::Health),
        "/readyz" => Some(Page::Readiness),
        "/metrics" => Some(Page::Metrics),
        _ => None,
    };
    // Even /healthz goes through the agent's loop: an answer shows that the loop runs.
    let (reply, replied) = oneshot::channel();
    page.into_iter().zip([reply]).for_each(|(page, reply)| inbox.send(Message::Page(page, reply)));
    let (status, body) = match replied.await {
        Ok(Ok(body)) => (StatusCode::OK, body),
        Ok(Err(body)) => (StatusCode::SERVICE_UNAVAILABLE, body),
        Err(_) => (StatusCode::NOT_FOUND, "there are /healthz, /readyz and /metrics\n".into()),
    };
    let kind = match page {
        Some(Page::Metrics) => prometheus::TEXT_FORMAT,
        _ => "text/plain; charset=utf-8",
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(kind));
    Ok(response)
}
