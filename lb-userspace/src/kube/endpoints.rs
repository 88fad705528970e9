//! Follows `default/kubernetes` by the best means that our rights allow.

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use anyhow::Result;
use k8s_openapi::api::{core::v1::Endpoints, discovery::v1::EndpointSlice};
use kube::{
    api::{Api, GetParams, ListParams},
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
    let mut backoff = Backoff::new();
    loop {
        let (started, mut listed) = (Instant::now(), false);
        let on_list = |method, addresses| {
            listed = true;
            report(Input::Listed(method, addresses));
        };
        let outcome = access.session(async |client| run_best_allowed(client, on_list).await).await;
        let was_brief = started.elapsed() < Duration::from_secs(1);
        if listed && !was_brief {
            backoff.reset();
        }
        let Some(Err(error)) = outcome else {
            if outcome.is_none() {
                report(Input::ListLost);
            }
            if was_brief {
                Backoff::new().wait().await;
            }
            continue;
        };
        debug!(error = explain(&error), "cannot follow the cluster's endpoints");
        report(Input::ListLost);
        // One failure is an apiserver restarting, which the pool reports.
        if backoff.failures() == 2 {
            warn!("cannot read the cluster's endpoints: {}; the known backends stay", explain(&error));
        }
        if backoff.failures() >= 6 && matches!(status_of(&error), Some(401 | 403)) {
            // New credentials end the wait.
            access.pause(backoff.pause_when_denied(POLL_INTERVAL * 4)).await;
        }
        backoff.wait().await;
    }
}

/// Every try uses the same connection, since a handshake costs an apiserver more than several requests.
async fn run_best_allowed(client: kube::Client, mut report: impl FnMut(Method, BTreeSet<SocketAddr>)) -> Result<()> {
    let mut attempt = async |method, selector| run(client.clone(), method, selector, |all| report(method, all)).await;
    let is_denied =
        |result: &Result<()>| result.as_ref().is_err_and(|error| matches!(status_of(error), Some(403 | 404)));
    loop {
        for selector in [Selector::Label, Selector::Name] {
            let result = attempt(Method::WatchEndpointslices, selector).await;
            if !is_denied(&result) {
                return result;
            }
        }
        let lesser = async {
            let result = attempt(Method::WatchEndpoints, Selector::Name).await;
            if is_denied(&result) { attempt(Method::PollEndpoints, Selector::Name).await } else { result }
        };
        if let Ok(result) = timeout(UPGRADE_INTERVAL, lesser).await {
            return result;
        }
    }
}

/// Returns only on an error, or when a new list is needed.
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
            report(read(&client, &GetParams::any()).await?);
            sleep(POLL_INTERVAL + Duration::from_millis(fastrand::u64(..2000))).await;
        },
    }
}

/// Makes the one request that even kubelet's credentials allow.
pub async fn get(client: &kube::Client) -> Result<BTreeSet<SocketAddr>> {
    read(client, &GetParams::default()).await
}

/// With [`GetParams::any`] the apiserver's cache answers, which spares etcd.
async fn read(client: &kube::Client, version: &GetParams) -> Result<BTreeSet<SocketAddr>> {
    match with_timeout(Api::<Endpoints>::namespaced(client.clone(), "default").get_with("kubernetes", version)).await {
        Err(error) if status_of(&error) == Some(404) => Ok(BTreeSet::new()),
        result => Ok(of_endpoints(&result?).into_iter().collect()),
    }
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
