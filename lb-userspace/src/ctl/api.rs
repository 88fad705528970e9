//! `lbctl`'s way to the API.

use std::{
    env,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    config::Seed,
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

pub async fn resolve(seed: &Seed) -> Result<Vec<SocketAddr>> {
    resolver::resolve(seed).await.with_context(|| format!("cannot resolve {seed}"))
}

/// The first file in `KUBECONFIG` that exists, or else the one in the home directory.
fn default_kubeconfig() -> Option<PathBuf> {
    let listed = env::var_os("KUBECONFIG").unwrap_or_default();
    env::split_paths(&listed).chain(env::home_dir().map(|home| home.join(".kube/config"))).find(|path| path.is_file())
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
    /// Reaches the cluster as kubectl would, from any machine.
    pub async fn of_operator(kubeconfig: Option<PathBuf>) -> Result<Self> {
        let source = CredentialSource::find(kubeconfig.or_else(default_kubeconfig).as_deref());
        let mut source = source.context("there are no credentials: give --kubeconfig FILE")?.of_operator();
        let credentials = Arc::new(source.load().await?);
        let Some(server) = &credentials.server else { return Self::connect(credentials, &[]).await };
        let mut problems = Vec::new();
        for address in resolve(server).await? {
            match tls::fetch_as(&credentials.server_name(), address).await {
                Ok(_) => return Ok(Self { client: credentials.client_by_name(address)?, credentials }),
                Err(error) => problems.push(format!("{address} ({error})")),
            }
        }
        bail!("the kubeconfig's server does not answer at {}", problems.join(", "))
    }

    /// Uses the first address that answers as this cluster: the kubeconfig's server, then `others`.
    pub async fn connect(credentials: Arc<Credentials>, others: &[SocketAddr]) -> Result<Self> {
        let mut addresses = match &credentials.server {
            Some(server) => resolver::resolve(server).await.unwrap_or_default(),
            None => Vec::new(),
        };
        addresses.extend(others.iter().copied().chain(service_address()));
        let answers = futures_util::future::join_all(addresses.iter().map(|&address| tls::fetch(address))).await;
        ensure!(!addresses.is_empty(), "the kubeconfig's server does not resolve");
        let mut problems = Vec::new();
        for (&address, answer) in addresses.iter().zip(answers) {
            let verdict = answer.map(|chain| credentials.authority.as_ref().map(|ca| ca.verify(&chain, address.ip())));
            match verdict {
                Ok(None | Some(Ok(()))) => return Ok(Self { client: credentials.client(address)?, credentials }),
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
