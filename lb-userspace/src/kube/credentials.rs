//! Credentials, which may appear late and rotate at any time.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use hyper::header::HeaderValue;
use kube::{
    client::ConfigExt,
    config::{KubeConfigOptions, Kubeconfig},
};
use secrecy::ExposeSecret;
use tokio::sync::watch;
use tracing::{info, warn};

use super::tls::{Authority, CLUSTER_NAME};
use crate::{
    config::{Seed, values},
    sys::read_small,
};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// Credentials are replaced long before they expire, so only the first are awaited eagerly.
const POLL_INTERVAL: Duration = Duration::from_secs(15);
const POLL_INTERVAL_UNTIL_FOUND: Duration = Duration::from_secs(2);

pub type CurrentCredentials = watch::Receiver<Option<Arc<Credentials>>>;

pub struct Credentials {
    config: kube::Config,
    /// This is None when the kubeconfig names no CA.
    pub authority: Option<Authority>,
    /// A probe that must authenticate uses this.
    pub tls: Arc<rustls::ClientConfig>,
    pub bearer: Option<HeaderValue>,
    /// This is the kubeconfig's server.
    pub server: Option<Seed>,
}

impl Credentials {
    /// A client that goes straight to one apiserver: through no VIP, and no proxy from the environment.
    pub fn client(&self, backend: SocketAddr) -> Result<kube::Client> {
        let mut config = self.config.clone();
        config.cluster_url = format!("https://{backend}").parse()?;
        Ok(config.try_into()?)
    }
}

/// The `kubernetes` Service's address, as kubelet tells it to a pod.
pub fn service_address() -> Option<SocketAddr> {
    let variable = |name| std::env::var(name).ok();
    Some(SocketAddr::new(
        variable("KUBERNETES_SERVICE_HOST")?.parse().ok()?,
        variable("KUBERNETES_SERVICE_PORT")?.parse().ok()?,
    ))
}

pub struct CredentialSource {
    kubeconfig: Option<PathBuf>,
    /// Each file that the last attempt depended on, and what it held just before.
    files: Vec<(PathBuf, Option<Vec<u8>>)>,
}

impl CredentialSource {
    /// Returns None when there is neither a kubeconfig nor a service account.
    pub fn find(kubeconfig: Option<&Path>) -> Option<Self> {
        let in_cluster = || Path::new(SERVICE_ACCOUNT).join("token").exists();
        (kubeconfig.is_some() || in_cluster())
            .then(|| Self { kubeconfig: kubeconfig.map(Into::into), files: Vec::new() })
    }

    fn name(&self) -> String {
        self.kubeconfig.as_deref().unwrap_or(Path::new(SERVICE_ACCOUNT)).display().to_string()
    }

    fn read(&mut self, path: &Path) -> Result<Vec<u8>> {
        let bytes = read_small(path);
        self.files.push((path.into(), bytes.as_ref().ok().cloned()));
        bytes.with_context(|| format!("cannot read {}", path.display()))
    }

    pub async fn load(&mut self) -> Result<Credentials> {
        self.files.clear();
        let (mut config, server) = match self.kubeconfig.clone() {
            Some(path) => {
                self.read(&path)?;
                self.kubeconfig(&path).await.with_context(|| format!("cannot use {}", path.display()))?
            }
            None => (self.service_account()?, None),
        };
        let auth = &mut config.auth_info;
        ensure!(
            auth.exec.is_none() && auth.auth_provider.is_none(),
            "{} gets its credentials by running a program, which apiserver-lb never does; use a certificate or a token",
            self.name()
        );
        for path in [&auth.client_certificate, &auth.client_key].into_iter().flatten() {
            self.read(Path::new(path))?;
        }
        if let Some(path) = auth.token_file.take() {
            auth.token = Some(String::from_utf8(self.read(Path::new(&path))?)?.trim().into());
        }
        let bearer =
            auth.token.as_ref().map(|token| HeaderValue::from_str(&format!("Bearer {}", token.expose_secret())));
        config.proxy_url = None;
        config.tls_server_name = Some(CLUSTER_NAME.into());
        config.connect_timeout = Some(Duration::from_secs(5));
        config.default_retry = false;
        let mut tls =
            config.rustls_client_config().with_context(|| format!("cannot use the keys of {}", self.name()))?;
        tls.resumption = rustls::client::Resumption::disabled();
        Ok(Credentials {
            authority: config.root_cert.as_deref().map(Authority::new).transpose()?,
            tls: Arc::new(tls),
            bearer: bearer.transpose().context("the token is not valid in an HTTP header")?,
            server,
            config,
        })
    }

    async fn kubeconfig(&mut self, path: &Path) -> Result<(kube::Config, Option<Seed>)> {
        let file = Kubeconfig::read_from(path)?;
        for ca in file.clusters.iter().filter_map(|named| named.cluster.as_ref()?.certificate_authority.as_ref()) {
            // Only noted here. If it is the one in use and is missing, the next step says so.
            let _ = self.read(Path::new(ca));
        }
        let config = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
        let url = &config.cluster_url;
        let server =
            url.host().and_then(|host| values::seed(&format!("{host}:{}", url.port_u16().unwrap_or(443))).ok());
        Ok((config, server))
    }

    fn service_account(&mut self) -> Result<kube::Config> {
        use rustls::pki_types::{CertificateDer, pem::PemObject};
        let mut config = kube::Config::new(format!("https://{CLUSTER_NAME}").parse()?);
        let pem = self.read(&Path::new(SERVICE_ACCOUNT).join("ca.crt"))?;
        let roots = CertificateDer::pem_slice_iter(&pem).map(|der| der.map(|der| der.to_vec()));
        config.root_cert = Some(roots.collect::<Result<_, _>>().context("the service account's ca.crt is not PEM")?);
        config.auth_info.token_file = Some(format!("{SERVICE_ACCOUNT}/token"));
        Ok(config)
    }

    /// Loads the credentials. If they cannot be used, the ones from before stand.
    pub async fn refresh(&mut self, current: &watch::Sender<Option<Arc<Credentials>>>) {
        match self.load().await {
            Ok(credentials) => {
                if current.send_replace(Some(Arc::new(credentials))).is_none() {
                    info!("using the credentials in {}", self.name());
                }
            }
            Err(error) => warn!("{error:#}; forwarding needs no credentials, and they are read again when they change"),
        }
    }

    pub async fn follow(mut self, current: watch::Sender<Option<Arc<Credentials>>>) {
        loop {
            let pause = if current.borrow().is_some() { POLL_INTERVAL } else { POLL_INTERVAL_UNTIL_FOUND };
            tokio::time::sleep(pause).await;
            if self.files.iter().any(|(path, before)| read_small(path).ok() != *before) {
                self.refresh(&current).await;
            }
        }
    }
}
