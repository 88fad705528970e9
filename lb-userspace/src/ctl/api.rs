//! `lbctl`'s way to the API.

use std::{net::SocketAddr, path::Path, sync::Arc};

use anyhow::{Context, Result, bail};

use crate::{
    host::resolver,
    kube::{
        credentials::{CredentialSource, Credentials, service_address},
        endpoints, tls,
    },
};

pub struct Cluster {
    pub credentials: Arc<Credentials>,
    pub client: kube::Client,
}

pub async fn credentials(kubeconfig: Option<&Path>, known_hosts: Vec<String>) -> Result<Arc<Credentials>> {
    CredentialSource::find(kubeconfig)
        .context("there are no credentials: give --kubeconfig FILE")?
        .with_known_hosts(known_hosts)
        .load()
        .await
        .map(Arc::new)
}

impl Cluster {
    /// Uses the first address that answers as this cluster: the kubeconfig's server, then `others`.
    pub async fn connect(credentials: Arc<Credentials>, others: &[SocketAddr]) -> Result<Self> {
        let mut addresses = match &credentials.server {
            Some(server) => resolver::resolve(server).await.unwrap_or_default(),
            None => Vec::new(),
        };
        addresses.extend(others.iter().copied().chain(service_address()));
        let answers = futures_util::future::join_all(addresses.iter().map(|&address| tls::fetch(address))).await;
        let is_ours = |chain, ip| credentials.authority.as_ref().is_none_or(|ca| ca.verify(chain, ip).is_ok());
        match addresses
            .iter()
            .zip(&answers)
            .find(|(at, answer)| answer.as_ref().is_ok_and(|chain| is_ours(chain, at.ip())))
        {
            Some((&address, _)) => Ok(Self { client: credentials.client(address)?, credentials }),
            None if addresses.is_empty() => bail!("the kubeconfig's server does not resolve"),
            None => bail!(
                "this cluster does not answer at {}",
                addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
            ),
        }
    }

    /// The apiservers that the cluster lists, where we may see that.
    pub async fn listed(&self) -> Vec<SocketAddr> {
        endpoints::get(&self.client).await.into_iter().flatten().take(lb_common::MAX_BACKENDS).collect()
    }
}
