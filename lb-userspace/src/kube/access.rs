//! The agent's own way to the API: straight to a working backend, and on to another when that one fails.

use std::{future::pending, net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use lb_core::model::PlanEntry;
use tokio::{sync::watch, time::timeout};

use super::{
    credentials::{self, CurrentCredentials},
    watch::guarded,
};

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct ApiAccess {
    pub credentials: CurrentCredentials,
    pub plan: watch::Receiver<Vec<PlanEntry>>,
}

impl ApiAccess {
    fn choose(&mut self) -> Option<SocketAddr> {
        let plan = self.plan.borrow_and_update();
        let Some(best) = plan.iter().filter(|entry| entry.works()).map(|entry| entry.tier).min() else {
            return credentials::service_address();
        };
        fastrand::choice(plan.iter().filter(|entry| entry.tier == best).map(|entry| entry.address).collect::<Vec<_>>())
    }

    /// Waits, but no longer than the credentials stay the same.
    pub async fn pause(&mut self, longest: Duration) {
        let _ = timeout(longest, changed(&mut self.credentials)).await;
    }

    /// Runs `work` with a client. Returns None if it was cut short because its backend or credentials changed.
    pub async fn session<T>(&mut self, work: impl AsyncFnOnce(kube::Client) -> Result<T>) -> Option<Result<T>> {
        let (credentials, backend) = loop {
            let credentials = self.credentials.borrow_and_update().clone();
            if let Some(both) = credentials.zip(self.choose()) {
                break both;
            }
            tokio::select! {
                () = changed(&mut self.credentials) => {}
                () = changed(&mut self.plan) => {}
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
        tokio::select! {
            result = async { work(guarded(credentials.client(backend)?)).await } => Some(result),
            () = failed => None,
            () = changed(&mut self.credentials) => None,
        }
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

pub async fn with_timeout<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    Ok(timeout(REQUEST_TIMEOUT, request).await.context("the apiserver did not answer in time")??)
}
