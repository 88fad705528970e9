//! The agent's own way to the API: straight to a working backend, and on to another when that one fails.

use std::{collections::BTreeMap, fmt::Debug, future::pending, net::SocketAddr, time::Duration};

use anyhow::{Context, Result, bail};
use futures_util::TryStreamExt;
use kube::{
    Resource, ResourceExt,
    api::{Api, ListParams, WatchEvent, WatchParams},
};
use serde::de::DeserializeOwned;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::credentials::{self, Current};
use crate::pool::Entry;

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Access {
    pub credentials: Current,
    pub plan: watch::Receiver<Vec<Entry>>,
}

impl Access {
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

    /// Runs `work` with a client. Gives None if it was cut short because its backend or credentials changed.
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
            result = async { work(credentials.client(backend)?).await } => Some(result),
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

pub async fn bounded<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    Ok(timeout(REQUEST_TIMEOUT, request).await.context("the apiserver did not answer in time")??)
}

/// Grows from a quarter of a second to eight, with jitter, so that a fleet does not retry in step.
pub async fn back_off(failures: u32) {
    sleep(Duration::from_millis(250 << failures.min(5)).mul_f64(0.5 + fastrand::f64() / 2.0)).await;
}

/// Lists, then watches until the apiserver ends the watch a few minutes later. `report` gets the whole set each time,
/// and any object that was just deleted.
pub async fn follow<K>(api: &Api<K>, params: &ListParams, mut report: impl FnMut(Vec<&K>, Option<&K>)) -> Result<()>
where
    K: Resource + Clone + Debug + DeserializeOwned,
{
    let list = bounded(api.list(params)).await?;
    let version = list.metadata.resource_version.unwrap_or_default();
    let mut objects: BTreeMap<_, _> = list.items.into_iter().map(|object| (object.name_any(), object)).collect();
    let seconds = fastrand::u32(200..290);
    let watch_params = WatchParams {
        label_selector: params.label_selector.clone(),
        field_selector: params.field_selector.clone(),
        ..WatchParams::default().timeout(seconds)
    };
    report(objects.values().collect(), None);
    let mut events = std::pin::pin!(bounded(api.watch(&watch_params, &version)).await?);
    let watch = async {
        while let Some(event) = events.try_next().await? {
            let deleted = match event {
                WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                    objects.insert(object.name_any(), object);
                    None
                }
                WatchEvent::Deleted(object) => objects.remove(&object.name_any()).map(|_| object),
                WatchEvent::Bookmark(_) => continue,
                WatchEvent::Error(status) if status.code == 410 => break,
                WatchEvent::Error(status) => bail!(kube::Error::Api(status)),
            };
            report(objects.values().collect(), deleted.as_ref());
        }
        Ok(())
    };
    timeout(Duration::from_secs(seconds.into()) + REQUEST_TIMEOUT, watch).await.unwrap_or(Ok(()))
}
