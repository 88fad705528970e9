//! Follows `default/kubernetes` by the best means that our rights allow.

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use anyhow::Result;
use k8s_openapi::api::{core::v1::Endpoints, discovery::v1::EndpointSlice};
use kube::api::{Api, ListParams};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use super::api::{self, Access};

const POLL_EVERY: Duration = Duration::from_secs(24);
/// How often a lesser method gives way to a try at the best one.
const ASK_AGAIN: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    WatchEndpointslices,
    WatchEndpoints,
    PollEndpoints,
}

impl std::fmt::Display for Method {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

pub enum Report {
    Listed(Method, BTreeSet<SocketAddr>),
    /// The last list can no longer be taken as current.
    Lost,
}

pub async fn follow(mut access: Access, report: impl Fn(Report)) {
    let mut method = Method::WatchEndpointslices;
    let mut ask_again_at = Instant::now() + ASK_AGAIN;
    let mut failures = 0;
    loop {
        let started = Instant::now();
        let mut listed = false;
        let outcome = access
            .session(async |client| {
                let work = run(client, method, |addresses| {
                    listed = true;
                    report(Report::Listed(method, addresses));
                });
                if method == Method::WatchEndpointslices {
                    work.await
                } else {
                    timeout(ask_again_at.saturating_duration_since(started), work).await.unwrap_or(Ok(()))
                }
            })
            .await;
        let Some(Err(error)) = outcome else {
            if outcome.is_none() || Instant::now() >= ask_again_at {
                (method, ask_again_at) = (Method::WatchEndpointslices, Instant::now() + ASK_AGAIN);
            }
            if outcome.is_none() {
                report(Report::Lost);
            }
            if started.elapsed() < Duration::from_secs(1) {
                api::back_off(0).await;
            }
            continue;
        };
        method = match (api::status_of(&error), method) {
            (Some(403 | 404), Method::WatchEndpointslices) => {
                ask_again_at = Instant::now() + ASK_AGAIN;
                Method::WatchEndpoints
            }
            (Some(403), Method::WatchEndpoints) => Method::PollEndpoints,
            _ => {
                report(Report::Lost);
                failures = if listed && started.elapsed() > Duration::from_secs(1) { 1 } else { failures + 1 };
                // One failure is an apiserver restarting, which the pool reports.
                if failures == 3 {
                    warn!("cannot read the cluster's endpoints: {}; the known backends stay", api::explain(&error));
                }
                if failures > 6 && matches!(api::status_of(&error), Some(401 | 403)) {
                    // Being denied is unlikely to pass soon. New credentials end the wait.
                    access.pause(POLL_EVERY * 4).await;
                }
                api::back_off(failures - 1).await;
                if api::status_of(&error) == Some(403) { Method::WatchEndpointslices } else { method }
            }
        };
    }
}

async fn run(client: kube::Client, method: Method, mut report: impl FnMut(BTreeSet<SocketAddr>)) -> Result<()> {
    match method {
        Method::WatchEndpointslices => {
            let params = ListParams::default().labels("kubernetes.io/service-name=kubernetes");
            let api = Api::<EndpointSlice>::namespaced(client, "default");
            api::follow(&api, &params, |slices, _| report(slices.into_iter().flat_map(of_slice).collect())).await
        }
        Method::WatchEndpoints => {
            let params = ListParams::default().fields("metadata.name=kubernetes");
            let api = Api::<Endpoints>::namespaced(client, "default");
            api::follow(&api, &params, |all, _| report(all.into_iter().flat_map(of_endpoints).collect())).await
        }
        Method::PollEndpoints => loop {
            report(get(&client).await?);
            sleep(POLL_EVERY + Duration::from_millis(fastrand::u64(..2000))).await;
        },
    }
}

/// The one request that even kubelet's credentials allow.
pub async fn get(client: &kube::Client) -> Result<BTreeSet<SocketAddr>> {
    let api = Api::<Endpoints>::namespaced(client.clone(), "default");
    Ok(api::bounded(api.get_opt("kubernetes")).await?.iter().flat_map(of_endpoints).collect())
}

fn address(ip: &str, port: Option<i32>) -> Option<SocketAddr> {
    Some(SocketAddr::new(ip.parse::<std::net::IpAddr>().ok()?.to_canonical(), port?.try_into().ok()?))
}

fn of_slice(slice: &EndpointSlice) -> Vec<SocketAddr> {
    let port =
        slice.ports.iter().flatten().min_by_key(|port| port.name.as_deref() != Some("https")).and_then(|p| p.port);
    let ready = slice.endpoints.iter().filter(|e| e.conditions.as_ref().and_then(|c| c.ready) != Some(false));
    ready.flat_map(|endpoint| &endpoint.addresses).filter_map(|ip| address(ip, port)).collect()
}

fn of_endpoints(endpoints: &Endpoints) -> Vec<SocketAddr> {
    let mut addresses = Vec::new();
    for subset in endpoints.subsets.iter().flatten() {
        let port =
            subset.ports.iter().flatten().min_by_key(|port| port.name.as_deref() != Some("https")).map(|p| p.port);
        addresses.extend(subset.addresses.iter().flatten().filter_map(|entry| address(&entry.ip, port)));
    }
    addresses
}
