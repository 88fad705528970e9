//! What the agent and `lbctl doctor` ask the outside about an endpoint: which it is, its addresses, and its certificates.

mod certificates;

use std::{cell::Cell, fmt, net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, config::Kubeconfig};
use lb_core::{frontends::endpoint::Lookup, model::Seed};
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::{
    config::values,
    host::resolver,
    kube::{
        access::{ApiAccess, changed, explain, status_of, with_timeout},
        watch::Backoff,
    },
};

pub use self::certificates::{handshake, identify};

const CLUSTER_INFO_INTERVAL: Duration = Duration::from_secs(600);
/// `auto` stays undecided for this long while there is no way to the API.
const API_PATIENCE: Duration = Duration::from_secs(20);
pub const NO_CREDENTIALS: &str = "`auto` needs credentials: give --kubeconfig FILE, or the endpoint's HOST:PORT";

pub fn lookup(endpoint: &Seed, is_named: bool, resolved: std::io::Result<Vec<SocketAddr>>) -> Lookup {
    match resolved {
        Ok(addresses) => Lookup::Found { host: endpoint.host.clone(), port: endpoint.port, addresses, is_named },
        Err(error) => Lookup::Failed(format!("{} does not resolve: {error}", endpoint.host)),
    }
}

/// Reports an endpoint's addresses for ever. While its name does not resolve, the last answer stands.
pub async fn follow(endpoint: Seed, is_named: bool, report: impl Fn(Lookup)) {
    let has_resolved = Cell::new(false);
    let report = |resolved: std::io::Result<_>| match resolved {
        Err(error) if has_resolved.get() => warn!("cannot resolve the endpoint {endpoint}: {error}"),
        resolved => {
            has_resolved.set(resolved.is_ok());
            report(lookup(&endpoint, is_named, resolved));
        }
    };
    resolver::follow(endpoint.clone(), report).await;
}

/// The same for the endpoint that `auto` takes from a kubeconfig or `cluster-info`.
/// Once it has stood for an endpoint, only another endpoint replaces that.
pub async fn follow_auto(mut access: ApiAccess, has_kubeconfig: bool, report: impl Fn(Lookup)) {
    let mut current = next_endpoint(&mut access, has_kubeconfig, None, &report).await;
    loop {
        current = tokio::select! {
            next = next_endpoint(&mut access, has_kubeconfig, Some(&current), &report) => next,
            () = follow(current.clone(), has_kubeconfig, &report) => return,
        };
    }
}

async fn next_endpoint(
    access: &mut ApiAccess,
    has_kubeconfig: bool,
    current: Option<&Seed>,
    report: impl Fn(Lookup),
) -> Seed {
    let mut backoff = Backoff::new();
    loop {
        let found = if has_kubeconfig {
            let server = access.credentials.borrow_and_update().as_ref().and_then(|loaded| loaded.server.clone());
            server.context("the kubeconfig cannot be used yet")
        } else {
            match timeout(API_PATIENCE, access.session(async |client| cluster_info(&client).await)).await {
                Ok(Some(result)) => result,
                Ok(None) => continue,
                Err(_) => Err(anyhow::anyhow!("cannot read kube-public/cluster-info: no apiserver answers")),
            }
        };
        let is_missing = found.as_ref().is_err_and(|error| error.is::<Missing>());
        match found {
            Ok(found) if Some(&found) != current => return found,
            Err(error) if current.is_none() => report(Lookup::Failed(format!("{error:#}"))),
            _ => {}
        }
        match (has_kubeconfig, current) {
            (true, _) => changed(&mut access.credentials).await,
            (false, Some(_)) => sleep(CLUSTER_INFO_INTERVAL).await,
            (false, None) if is_missing => sleep(CLUSTER_INFO_INTERVAL).await,
            (false, None) => {
                access.pause(backoff.pause_when_denied(CLUSTER_INFO_INTERVAL)).await;
                backoff.wait().await
            }
        }
    }
}

/// Only kubeadm writes `cluster-info`.
#[derive(Debug)]
struct Missing;

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("there is no kube-public/cluster-info, and kubelet has not been seen to dial an endpoint")
    }
}

impl std::error::Error for Missing {}

/// The endpoint that kubeadm publishes for joining nodes.
pub async fn cluster_info(client: &kube::Client) -> Result<Seed> {
    const INSTEAD: &str = "give the endpoint's HOST:PORT instead of `auto`";
    let map = match with_timeout(Api::<ConfigMap>::namespaced(client.clone(), "kube-public").get("cluster-info")).await
    {
        Ok(map) => map,
        Err(error) => {
            let cure = match status_of(&error) {
                Some(403) => format!("; grant get on it, or {INSTEAD}"),
                Some(404) => return Err(Missing.into()),
                _ => String::new(),
            };
            anyhow::bail!("cannot read kube-public/cluster-info: {}{cure}", explain(&error));
        }
    };
    let server = || {
        let file = Kubeconfig::from_yaml(map.data.as_ref()?.get("kubeconfig")?).ok()?;
        values::server(file.clusters.first()?.cluster.as_ref()?.server.as_ref()?)
    };
    server().with_context(|| format!("kube-public/cluster-info names no server; {INSTEAD}"))
}
