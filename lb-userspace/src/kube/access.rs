//! The agent's own way to the API: straight to a working backend, and on to another when that one fails.

use std::{future::pending, net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use hyper::{HeaderMap, header::RETRY_AFTER};
use lb_core::model::{BackendState, PlanEntry};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout},
};

use super::{
    credentials::{self, CurrentCredentials},
    watch::guarded,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(600);

/// The time before which an overloaded apiserver has asked to hear nothing more. Its clones share that time.
#[derive(Clone, Default)]
pub struct RetryAfter(watch::Sender<Option<Instant>>);

impl RetryAfter {
    pub fn record(&self, headers: &HeaderMap) {
        let Some(seconds) = headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.trim().parse().ok()) else {
            return;
        };
        // A fleet that was turned away together must not come back together.
        let pause = Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER).mul_f64(1.0 + fastrand::f64() / 2.0);
        self.0.send_modify(|until| *until = (*until).max(Some(Instant::now() + pause)));
    }

    async fn wait(&self) {
        let until = *self.0.borrow();
        if let Some(until) = until {
            sleep_until(until).await;
        }
    }
}

#[derive(Clone)]
pub struct ApiAccess {
    pub credentials: CurrentCredentials,
    pub plan: watch::Receiver<Vec<PlanEntry>>,
    /// These are the intercepted endpoints' addresses, which may lead to apiservers that we do not know yet.
    endpoints: watch::Receiver<Vec<SocketAddr>>,
    retry_after: RetryAfter,
    last_backend: Option<SocketAddr>,
    /// The last session got no answer from its backend, as when our TLS cannot talk to that one.
    last_was_unanswered: bool,
}

impl ApiAccess {
    pub fn new(
        credentials: CurrentCredentials,
        plan: watch::Receiver<Vec<PlanEntry>>,
        endpoints: watch::Receiver<Vec<SocketAddr>>,
    ) -> Self {
        Self {
            credentials,
            plan,
            endpoints,
            retry_after: RetryAfter::default(),
            last_backend: None,
            last_was_unanswered: false,
        }
    }

    fn choose(&mut self) -> Option<SocketAddr> {
        let avoided = self.last_backend.filter(|_| self.last_was_unanswered);
        let rank = |entry: &&PlanEntry| (Some(entry.address) == avoided, entry.tier, fastrand::u32(..));
        let best = self.plan.borrow_and_update().iter().filter(|entry| entry.works()).min_by_key(rank).cloned();
        let mut others = self.endpoints.borrow_and_update().clone();
        others.extend(credentials::service_address());
        best.map(|entry| entry.address).or(fastrand::choice(others))
    }

    /// An apiserver that is shutting down sends `Retry-After` too, and that says nothing about the others.
    async fn obey_retry_after(&mut self) {
        let last = self.last_backend;
        let is_leaving = |entry: &PlanEntry| {
            Some(entry.address) == last && (entry.state.is_down() || entry.state == BackendState::Draining)
        };
        tokio::select! {
            () = self.retry_after.wait() => {}
            Ok(_) = self.plan.wait_for(|plan| plan.iter().any(is_leaving)) => {}
        }
        self.retry_after = RetryAfter::default();
    }

    /// Waits, but no longer than the credentials stay the same.
    pub async fn pause(&mut self, longest: Duration) {
        let _ = timeout(longest, changed(&mut self.credentials)).await;
    }

    /// Runs `work` with a client. Returns None if it was cut short because its backend or credentials changed.
    pub async fn session<T>(&mut self, work: impl AsyncFnOnce(kube::Client) -> Result<T>) -> Option<Result<T>> {
        self.obey_retry_after().await;
        let (credentials, backend) = loop {
            let credentials = self.credentials.borrow_and_update().clone();
            if let Some(both) = credentials.zip(self.choose()) {
                break both;
            }
            tokio::select! {
                () = changed(&mut self.credentials) => {}
                () = changed(&mut self.plan) => {}
                () = changed(&mut self.endpoints) => {}
            }
        };
        let failed = async {
            loop {
                changed(&mut self.plan).await;
                let plan = self.plan.borrow_and_update();
                let working: Vec<_> = plan.iter().filter(|entry| entry.works()).map(|entry| entry.address).collect();
                if !working.is_empty() && !working.contains(&backend) {
                    break;
                }
            }
        };
        let outcome = tokio::select! {
            result = async { work(guarded(credentials.client(backend)?, self.retry_after.clone())).await } => Some(result),
            () = failed => None,
            () = changed(&mut self.credentials) => None,
        };
        self.last_backend = Some(backend);
        self.last_was_unanswered = matches!(&outcome, Some(Err(error)) if status_of(error).is_none());
        outcome
    }
}

/// Waits for a new value, and for ever once there can be none.
pub async fn changed<T>(receiver: &mut watch::Receiver<T>) {
    if receiver.changed().await.is_err() {
        pending::<()>().await;
    }
}

/// The HTTP status with which the apiserver refused a request.
pub fn status_of(error: &anyhow::Error) -> Option<u16> {
    if let Some(kube::Error::Api(status)) = error.downcast_ref() { Some(status.code) } else { None }
}

/// The apiserver's own words, or else the deepest cause: kube's messages repeat their whole chain at each level.
pub fn explain(error: &anyhow::Error) -> String {
    match error.downcast_ref() {
        Some(kube::Error::Api(status)) => format!("{} ({})", status.message, status.code),
        Some(_) => error.root_cause().to_string(),
        None => format!("{error:#}"),
    }
}

pub async fn in_time<T>(answer: impl Future<Output = T>) -> Result<T> {
    timeout(REQUEST_TIMEOUT, answer).await.context("the apiserver did not answer in time")
}

pub async fn with_timeout<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    Ok(in_time(request).await??)
}
