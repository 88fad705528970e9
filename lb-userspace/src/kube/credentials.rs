//! Credentials, which may appear late and rotate at any time.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use hyper::header::HeaderValue;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo},
};
use kube::{
    client::ConfigExt,
    config::{AuthInfo, KubeConfigOptions, Kubeconfig},
};
use rustls::{
    pki_types::{CertificateDer, pem::PemObject},
    sign::CertifiedKey,
};
use secrecy::ExposeSecret;
use tokio::{sync::watch, time::timeout};
use tower::{BoxError, ServiceBuilder};
use tracing::{info, warn};

use super::{
    access::changed,
    tls::{self, Authority, CLUSTER_NAME, client_certificate},
};
use crate::{
    config::{Seed, values},
    sys::{direct, read_small},
};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// Credentials are replaced long before they expire, so only the first are awaited eagerly.
const POLL_INTERVAL: Duration = Duration::from_secs(15);
const POLL_INTERVAL_UNTIL_FOUND: Duration = Duration::from_secs(2);

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub type CurrentCredentials = watch::Receiver<Option<Arc<Credentials>>>;

/// Credentials hold their keys in memory, so a file that is being rewritten cannot spoil them.
pub struct Credentials {
    config: kube::Config,
    /// This tells the cluster's backends from others, and is None when the kubeconfig names no CA.
    pub authority: Option<Arc<Authority>>,
    /// A connection that carries the credentials uses this. With no CA named, it trusts the system's.
    pub tls: tls::Settings,
    pub bearer: Option<HeaderValue>,
    /// This is the kubeconfig's server.
    pub server: Option<Seed>,
}

impl Credentials {
    /// A client that goes straight to one apiserver: through no VIP, and no proxy from the environment.
    pub fn client(&self, backend: SocketAddr) -> Result<kube::Client> {
        let mut config = self.config.clone();
        config.cluster_url = format!("https://{backend}").parse()?;
        self.client_with(config, CLUSTER_NAME.into(), backend)
    }

    /// The name that kubectl would ask for in its TLS handshake.
    pub fn server_name(&self) -> String {
        let host = self.server.as_ref().map(|server| server.host.clone());
        self.config.tls_server_name.clone().or(host).unwrap_or(CLUSTER_NAME.into())
    }

    /// A client that keeps the kubeconfig's name and path, by which a gateway at `address` may choose the cluster.
    pub fn client_by_name(&self, address: SocketAddr) -> Result<kube::Client> {
        self.client_with(self.config.clone(), self.server_name(), address)
    }

    fn client_with(&self, config: kube::Config, name: String, backend: SocketAddr) -> Result<kube::Client> {
        let tcp = tower::service_fn(move |_| {
            Box::pin(async move {
                Ok::<_, BoxError>(TokioIo::new(timeout(CONNECT_TIMEOUT, direct::connect(backend)).await??))
            })
        });
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(self.tls.config_for(backend.ip())?)
            .https_only()
            .with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?))
            .enable_http1()
            .wrap_connector(tcp);
        let service = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .option_layer(config.auth_layer()?)
            .layer(config.extra_headers_layer()?)
            .map_err(BoxError::from)
            .service(Client::builder(TokioExecutor::new()).build(connector));
        Ok(kube::Client::new(service, config.default_namespace))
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
    /// An apiserver's certificate may name any of these hosts instead of its own address.
    known_hosts: Vec<String>,
    may_run_programs: bool,
    /// Each file that the last attempt depended on, and what it held just before.
    files: Vec<(PathBuf, Option<Vec<u8>>)>,
}

impl CredentialSource {
    /// Returns None when there is neither a kubeconfig nor a service account.
    pub fn find(kubeconfig: Option<&Path>) -> Option<Self> {
        let in_cluster = || Path::new(SERVICE_ACCOUNT).join("token").exists();
        (kubeconfig.is_some() || in_cluster()).then(|| Self {
            kubeconfig: kubeconfig.map(Into::into),
            known_hosts: Vec::new(),
            may_run_programs: false,
            files: Vec::new(),
        })
    }

    pub fn with_known_hosts(self, known_hosts: Vec<String>) -> Self {
        Self { known_hosts, ..self }
    }

    /// An operator's own kubeconfig may get its token from a program, as it does for kubectl.
    pub fn of_operator(self) -> Self {
        Self { may_run_programs: true, ..self }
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
            self.may_run_programs || (auth.exec.is_none() && auth.auth_provider.is_none()),
            "{} gets its credentials by running a program, which apiserver-lb never does; use a certificate or a token",
            self.name()
        );
        let client_certificate =
            self.client_certificate(auth).with_context(|| format!("cannot use the keys of {}", self.name()))?;
        if let Some(path) = auth.token_file.take() {
            let token = String::from_utf8(self.read(Path::new(&path))?)?;
            ensure!(!token.trim().is_empty(), "{path} is empty");
            auth.token = Some(token.trim().into());
        }
        let bearer =
            auth.token.as_ref().map(|token| HeaderValue::from_str(&format!("Bearer {}", token.expose_secret())));
        let server_names = server.iter().map(|server| server.host.clone()).chain(config.tls_server_name.clone());
        let server_names: Vec<_> = server_names.collect();
        let service_ip = service_address().map(|address| address.ip().to_string());
        let names = server_names.iter().chain(&self.known_hosts).cloned().chain(service_ip).collect();
        let authority = match config.root_cert.take() {
            Some(roots) => Some(Arc::new(Authority::new(roots.into_iter().map(Into::into).collect(), names)?)),
            None => None,
        };
        let trusted = match &authority {
            _ if config.accept_invalid_certs => None,
            Some(authority) => Some(authority.clone()),
            None => {
                let no_ca = || format!("{} names no CA, and the system has none", self.name());
                Some(Arc::new(Authority::of_system(server_names).ok().with_context(no_ca)?))
            }
        };
        Ok(Credentials {
            authority,
            tls: tls::Settings { authority: trusted, client_certificate },
            bearer: bearer.transpose().context("the token is not valid in an HTTP header")?,
            server,
            config,
        })
    }

    fn client_certificate(&mut self, auth: &AuthInfo) -> Result<Option<Arc<CertifiedKey>>> {
        let certificate = self.inline_or_file(auth.client_certificate_data.as_deref(), &auth.client_certificate);
        let key = self.inline_or_file(auth.client_key_data.as_ref().map(|key| key.expose_secret()), &auth.client_key);
        match (certificate?, key?) {
            (Some(certificate), Some(key)) => Ok(Some(Arc::new(client_certificate::load(&certificate, &key)?))),
            (None, None) => Ok(None),
            _ => bail!("a client certificate and its key must be given together"),
        }
    }

    fn inline_or_file(&mut self, base64: Option<&str>, path: &Option<String>) -> Result<Option<Vec<u8>>> {
        match base64.map(|text| text.split_whitespace().collect::<String>()).filter(|text| !text.is_empty()) {
            Some(text) => Ok(Some(BASE64_STANDARD.decode(text).context("its inline data is not base64")?)),
            None => path.as_ref().filter(|path| !path.is_empty()).map(|path| self.read(Path::new(path))).transpose(),
        }
    }

    async fn kubeconfig(&mut self, path: &Path) -> Result<(kube::Config, Option<Seed>)> {
        let file = Kubeconfig::read_from(path)?;
        for ca in file.clusters.iter().filter_map(|named| named.cluster.as_ref()?.certificate_authority.as_ref()) {
            // Only noted here. If it is the one in use and is missing, the next step says so.
            let _ = self.read(Path::new(ca));
        }
        let config = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
        let server = values::server(&config.cluster_url.to_string());
        Ok((config, server))
    }

    fn service_account(&mut self) -> Result<kube::Config> {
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

    /// Loads the credentials again whenever one of their files changes, or the known hosts do.
    pub async fn follow(
        mut self,
        current: watch::Sender<Option<Arc<Credentials>>>,
        mut known_hosts: watch::Receiver<Vec<String>>,
    ) {
        loop {
            let pause = if current.borrow().is_some() { POLL_INTERVAL } else { POLL_INTERVAL_UNTIL_FOUND };
            let has_new_hosts = timeout(pause, changed(&mut known_hosts)).await.is_ok();
            self.known_hosts.clone_from(&known_hosts.borrow_and_update());
            if has_new_hosts || self.files.iter().any(|(path, before)| read_small(path).ok() != *before) {
                self.refresh(&current).await;
            }
        }
    }
}
