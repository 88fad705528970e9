//! Follows `default/kubernetes` by the best means that our rights allow.

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use anyhow::Result;
use k8s_openapi::api::{core::v1::Endpoints, discovery::v1::EndpointSlice};
use kube::{
    api::{Api, ListParams},
    runtime::watcher,
};
use lb_core::{model::DiscoveryMethod as Method, node::Input};
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, warn};

use super::{
    access::{ApiAccess, explain, status_of, with_timeout},
    watch::{self, Backoff},
};

const SLICE_LABEL: &str = "kubernetes.io/service-name=kubernetes";
const POLL_INTERVAL: Duration = Duration::from_secs(24);
/// How often a lesser method gives way to a try at the best one.
const UPGRADE_INTERVAL: Duration = Duration::from_secs(120);

/// Which EndpointSlices are asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Selector {
    /// All of the Service's, which includes any that are kept by hand.
    Label,
    /// Only the one that the apiservers keep. A Role can be limited to that, but not to a label.
    Name,
}

pub async fn follow(mut access: ApiAccess, report: impl Fn(Input)) {
    let mut method = Method::WatchEndpointslices;
    let mut upgrade_at = Instant::now() + UPGRADE_INTERVAL;
    let (mut backoff, mut selector) = (Backoff::new(), Selector::Label);
    loop {
        let started = Instant::now();
        let mut listed = false;
        let outcome = access
            .session(async |client| {
                let work = run(client, method, selector, |addresses| {
                    listed = true;
                    report(Input::Listed(method, addresses));
                });
                if method == Method::WatchEndpointslices {
                    work.await
                } else {
                    timeout(upgrade_at.saturating_duration_since(started), work).await.unwrap_or(Ok(()))
                }
            })
            .await;
        let was_brief = started.elapsed() < Duration::from_secs(1);
        if listed && !was_brief {
            backoff.reset();
        }
        let Some(Err(error)) = outcome else {
            (method, upgrade_at) = (Method::WatchEndpointslices, Instant::now() + UPGRADE_INTERVAL);
            if outcome.is_none() {
                report(Input::ListLost);
            }
            if was_brief {
                Backoff::new().wait().await;
            }
            continue;
        };
        debug!(%method, error = explain(&error), "cannot follow the cluster's endpoints");
        method = match (status_of(&error), method) {
            (Some(403), Method::WatchEndpointslices) if selector == Selector::Label => {
                selector = Selector::Name;
                method
            }
            (Some(403 | 404), Method::WatchEndpointslices) => {
                selector = Selector::Label;
                upgrade_at = Instant::now() + UPGRADE_INTERVAL;
                Method::WatchEndpoints
            }
            (Some(403), Method::WatchEndpoints) => Method::PollEndpoints,
            (status, _) => {
                report(Input::ListLost);
                // One failure is an apiserver restarting, which the pool reports.
                if backoff.failures() == 2 {
                    warn!("cannot read the cluster's endpoints: {}; the known backends stay", explain(&error));
                }
                if backoff.failures() >= 6 && matches!(status, Some(401 | 403)) {
                    // New credentials end the wait.
                    access.pause(backoff.pause_when_denied(POLL_INTERVAL * 4)).await;
                }
                backoff.wait().await;
                if status == Some(403) { Method::WatchEndpointslices } else { method }
            }
        };
    }
}

/// Returns only on an error.
async fn run(
    client: kube::Client,
    method: Method,
    selector: Selector,
    mut report: impl FnMut(BTreeSet<SocketAddr>),
) -> Result<()> {
    match method {
        Method::WatchEndpointslices => {
            let selector = match selector {
                Selector::Label => watcher::Config::default().labels(SLICE_LABEL),
                Selector::Name => watcher::Config::default().fields("metadata.name=kubernetes"),
            };
            let api = Api::<EndpointSlice>::namespaced(client, "default");
            watch::follow(api, selector, |slices, _| report(slices.into_iter().flat_map(of_slice).collect())).await
        }
        Method::WatchEndpoints => {
            let selector = watcher::Config::default().fields("metadata.name=kubernetes");
            let api = Api::<Endpoints>::namespaced(client, "default");
            watch::follow(api, selector, |all, _| report(all.into_iter().flat_map(of_endpoints).collect())).await
        }
        Method::PollEndpoints => loop {
            report(get(&client).await?);
            sleep(POLL_INTERVAL + Duration::from_millis(fastrand::u64(..2000))).await;
        },
    }
}

/// Makes the one request that even kubelet's credentials allow.
pub async fn get(client: &kube::Client) -> Result<BTreeSet<SocketAddr>> {
    let api = Api::<Endpoints>::namespaced(client.clone(), "default");
    Ok(with_timeout(api.get_opt("kubernetes")).await?.iter().flat_map(of_endpoints).collect())
}

/// Reads the list once, by whichever kind of object we may read.
pub async fn list(client: &kube::Client) -> Result<BTreeSet<SocketAddr>> {
    let api = Api::<EndpointSlice>::namespaced(client.clone(), "default");
    match with_timeout(api.list(&ListParams::default().labels(SLICE_LABEL))).await {
        Ok(slices) if !slices.items.is_empty() => Ok(slices.iter().flat_map(of_slice).collect()),
        _ => get(client).await,
    }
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
