//! Reads the address of the Service `default/kubernetes`. It hardly ever changes, and so is not worth a watch.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Service;
use kube::api::{Api, ListParams};

use super::{
    access::{ApiAccess, explain, status_of, with_timeout},
    watch::Backoff,
};

const INTERVAL: Duration = Duration::from_secs(600);

pub async fn follow(mut access: ApiAccess, report: impl Fn(Result<SocketAddr, String>)) {
    let mut backoff = Backoff::new();
    loop {
        match access.session(read).await {
            Some(Ok(address)) => {
                report(Ok(address));
                backoff.reset();
                tokio::time::sleep(INTERVAL.mul_f64(1.0 + fastrand::f64())).await;
            }
            Some(Err(error)) => {
                report(Err(explain(&error)));
                if matches!(status_of(&error), Some(401 | 403)) {
                    access.pause(backoff.pause_when_denied(INTERVAL)).await;
                }
            }
            None => {}
        }
        backoff.wait().await;
    }
}

/// Whoever may watch the Service may also list it, which is not so for a get.
async fn read(client: kube::Client) -> Result<SocketAddr> {
    let api = Api::<Service>::namespaced(client, "default");
    let services =
        with_timeout(api.list(&ListParams::default().fields("metadata.name=kubernetes").match_any())).await?;
    services.items.first().and_then(address).context("it does not exist, or has no ClusterIP")
}

fn address(service: &Service) -> Option<SocketAddr> {
    let spec = service.spec.as_ref()?;
    let port = spec.ports.iter().flatten().min_by_key(|port| port.name.as_deref() != Some("https"))?.port;
    Some(SocketAddr::new(spec.cluster_ip.as_ref()?.parse().ok()?, port.try_into().ok()?))
}
