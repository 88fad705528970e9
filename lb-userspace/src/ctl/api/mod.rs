//! `lbctl`'s way to the API.

mod kubeconfig;
mod transport;

use std::{net::SocketAddr, path::Path, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use lb_core::model::Seed;

use crate::{
    host::resolver,
    kube::{
        credentials::{CredentialSource, Credentials, service_address},
        endpoints, tls,
    },
};

pub use self::kubeconfig::KubeconfigFlags;

pub struct Cluster {
    pub credentials: Arc<Credentials>,
    pub client: kube::Client,
    /// It is reached through a proxy, so on this machine's own network its apiservers' addresses may be another's.
    pub is_proxied: bool,
}

pub async fn resolve(seed: &Seed) -> Result<Vec<SocketAddr>> {
    resolver::resolve(seed).await.with_context(|| format!("cannot resolve {seed}"))
}

/// The credentials that an agent with this `--kubeconfig` would have.
pub fn credentials(kubeconfig: Option<&Path>, known_hosts: Vec<String>) -> Result<Arc<Credentials>> {
    let source = CredentialSource::find(kubeconfig).context("there are no credentials: give --kubeconfig FILE")?;
    source.with_known_hosts(known_hosts).load().map(Arc::new)
}

impl Cluster {
    /// Reaches the cluster that kubectl would. If its server does not answer, one of `backends` may stand in.
    pub async fn of_operator(flags: &KubeconfigFlags, backends: &[SocketAddr]) -> Result<Self> {
        let known_hosts: Vec<_> = backends.iter().map(|backend| backend.ip().to_string()).collect();
        let Some(chosen) = flags.choose()? else {
            return Self::connect(credentials(None, known_hosts)?, backends).await;
        };
        let proxy = transport::proxy_for(&chosen)?;
        let known_hosts = known_hosts.into_iter().chain(proxy.iter().flat_map(transport::host_of)).collect();
        let credentials = Arc::new(CredentialSource::of_operator(chosen).with_known_hosts(known_hosts).load()?);
        let is_proxied = proxy.is_some() || credentials.config.cluster_url.scheme_str() == Some("http");
        let client = transport::client(&credentials, proxy)?;
        let Err(error) = transport::check(&client).await else { return Ok(Self { credentials, client, is_proxied }) };
        let error =
            error.context(format!("the kubeconfig's server does not answer at {}", credentials.config.cluster_url));
        if backends.is_empty() || is_proxied {
            return Err(error);
        }
        Self::connect(credentials, backends).await.context(format!("{error:#}"))
    }

    /// Uses the first address that answers as this cluster: the kubeconfig's server, then `others`.
    pub async fn connect(credentials: Arc<Credentials>, others: &[SocketAddr]) -> Result<Self> {
        let mut addresses = match &credentials.server {
            Some(server) => resolver::resolve(server).await.unwrap_or_default(),
            None => Vec::new(),
        };
        // Without a CA, nothing shows that another address is the same cluster.
        addresses.extend(others.iter().copied().chain(service_address()).filter(|_| credentials.authority.is_some()));
        let answers = futures_util::future::join_all(addresses.iter().map(|&address| tls::fetch(address))).await;
        ensure!(!addresses.is_empty(), "the kubeconfig's server does not resolve");
        let mut problems = Vec::new();
        for (&address, answer) in addresses.iter().zip(answers) {
            let verdict = answer.map(|chain| credentials.authority.as_ref().map(|ca| ca.verify(&chain, address.ip())));
            match verdict {
                Ok(None | Some(Ok(()))) => {
                    return Ok(Self { client: credentials.client(address)?, credentials, is_proxied: false });
                }
                Ok(Some(Err(rejection))) => {
                    problems.push(format!("{address} (its certificate is rejected: {rejection})"))
                }
                Err(_) => problems.push(address.to_string()),
            }
        }
        bail!("this cluster does not answer at {}", problems.join(", "))
    }

    /// The apiservers that the cluster lists, where we may see that.
    pub async fn listed(&self) -> Vec<SocketAddr> {
        endpoints::get(&self.client).await.into_iter().flatten().take(lb_common::MAX_BACKENDS).collect()
    }
}
