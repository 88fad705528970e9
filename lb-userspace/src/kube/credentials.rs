//! Credentials, which may appear late and rotate at any time.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::FutureExt;
use hyper::header::HeaderValue;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::Connect},
    rt::{TokioExecutor, TokioIo},
};
use kube::{
    client::{ConfigExt, middleware::AuthLayer},
    config::{AuthInfo, KubeConfigOptions, Kubeconfig},
};
use lb_core::model::Seed;
use rustls::{
    pki_types::{CertificateDer, pem::PemObject},
    sign::CertifiedKey,
};
use secrecy::ExposeSecret;
use tokio::{
    sync::{oneshot, watch},
    time::timeout,
};
use tower::{BoxError, ServiceBuilder};
use tracing::{info, warn};

use super::{
    access::changed,
    tls::{self, Authority, CLUSTER_NAME, client_certificate},
};
use crate::{
    config::{SERVICE_ACCOUNT, has_service_account, values},
    sys::{direct, read_small, thread::blocking},
};

/// Credentials are replaced long before they expire, so only the first are awaited eagerly.
const POLL_INTERVAL: Duration = Duration::from_secs(15);
const POLL_INTERVAL_UNTIL_FOUND: Duration = Duration::from_secs(2);

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub type CurrentCredentials = watch::Receiver<Option<Arc<Credentials>>>;

/// Credentials hold their keys in memory, so a file that is being rewritten cannot spoil them.
pub struct Credentials {
    pub config: kube::Config,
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
        let tcp = tower::service_fn(move |_| {
            Box::pin(async move {
                Ok::<_, BoxError>(TokioIo::new(timeout(CONNECT_TIMEOUT, direct::connect(backend)).await??))
            })
        });
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(self.tls.config_for(backend.ip())?)
            .https_only()
            .with_server_name_resolver(FixedServerNameResolver::new(CLUSTER_NAME.try_into()?))
            .enable_http1()
            .wrap_connector(tcp);
        client_over(connector, config.auth_layer()?, config)
    }
}

pub fn client_over(
    connector: impl Connect + Clone + Send + Sync + 'static,
    auth: Option<AuthLayer>,
    config: kube::Config,
) -> Result<kube::Client> {
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(auth)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(Client::builder(TokioExecutor::new()).build(connector));
    Ok(kube::Client::new(service, config.default_namespace))
}

/// The `kubernetes` Service's address, as kubelet tells it to a pod.
pub fn service_address() -> Option<SocketAddr> {
    let variable = |name| std::env::var(name).ok();
    Some(SocketAddr::new(
        variable("KUBERNETES_SERVICE_HOST")?.parse().ok()?,
        variable("KUBERNETES_SERVICE_PORT")?.parse().ok()?,
    ))
}

#[derive(Clone)]
enum Origin {
    ServiceAccount,
    File(PathBuf),
    /// This is an operator's own, and may get its credentials from a program, as it does for kubectl.
    Chosen(Box<Kubeconfig>),
}

/// Loading reads files, and so blocks.
#[derive(Clone)]
pub struct CredentialSource {
    origin: Origin,
    /// An apiserver's certificate may name any of these hosts instead of its own address.
    known_hosts: Vec<String>,
    /// Each file that the last attempt depended on, and what it held just before.
    files: Vec<(PathBuf, Option<Vec<u8>>)>,
}

impl CredentialSource {
    /// Returns None when there is neither a kubeconfig nor a service account.
    pub fn find(kubeconfig: Option<&Path>) -> Option<Self> {
        let origin = kubeconfig.map(|path| Origin::File(path.into()));
        origin.or_else(|| has_service_account().then_some(Origin::ServiceAccount)).map(Self::new)
    }

    pub fn of_operator(kubeconfig: Kubeconfig) -> Self {
        Self::new(Origin::Chosen(kubeconfig.into()))
    }

    fn new(origin: Origin) -> Self {
        Self { origin, known_hosts: Vec::new(), files: Vec::new() }
    }

    pub fn with_known_hosts(self, known_hosts: Vec<String>) -> Self {
        Self { known_hosts, ..self }
    }

    fn name(&self) -> String {
        match &self.origin {
            Origin::ServiceAccount => SERVICE_ACCOUNT.into(),
            Origin::File(path) => path.display().to_string(),
            Origin::Chosen(chosen) => format!("the context {}", chosen.current_context.as_deref().unwrap_or_default()),
        }
    }

    fn read(&mut self, path: &Path) -> Result<Vec<u8>> {
        let bytes = read_small(path);
        self.files.push((path.into(), bytes.as_ref().ok().cloned()));
        bytes.with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn load(&mut self) -> Result<Credentials> {
        self.files.clear();
        let unusable = format!("cannot use {}", self.name());
        let (mut config, server) = match self.origin.clone() {
            Origin::ServiceAccount => (self.service_account()?, None),
            Origin::File(path) => {
                self.read(&path)?;
                Kubeconfig::read_from(path)
                    .map_err(Into::into)
                    .and_then(|file| self.kubeconfig(file))
                    .context(unusable)?
            }
            Origin::Chosen(chosen) => self.kubeconfig(*chosen).context(unusable)?,
        };
        let auth = &mut config.auth_info;
        ensure!(
            matches!(self.origin, Origin::Chosen(_)) || (auth.exec.is_none() && auth.auth_provider.is_none()),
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
            _ if config.accept_invalid_certs || config.cluster_url.scheme_str() == Some("http") => None,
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

    fn kubeconfig(&mut self, file: Kubeconfig) -> Result<(kube::Config, Option<Seed>)> {
        for ca in file.clusters.iter().filter_map(|named| named.cluster.as_ref()?.certificate_authority.as_ref()) {
            // Only noted here. If it is the one in use and is missing, the next step says so.
            let _ = self.read(Path::new(ca));
        }
        // Although it is async, this only reads files.
        let config = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).now_or_never();
        let config = config.context("loading it did not finish")??;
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
    fn refresh(&mut self, current: &watch::Sender<Option<Arc<Credentials>>>) {
        match self.load() {
            Ok(credentials) => {
                if current.send_replace(Some(Arc::new(credentials))).is_none() {
                    info!("using the credentials in {}", self.name());
                }
            }
            Err(error) => warn!("{error:#}; forwarding needs no credentials, and they are read again when they change"),
        }
    }

    /// Loads the credentials, and again whenever one of their files changes, or the known hosts do. `was_read` is
    /// dropped after the first time.
    pub async fn follow(
        mut self,
        current: watch::Sender<Option<Arc<Credentials>>>,
        mut known_hosts: watch::Receiver<Vec<String>>,
        was_read: oneshot::Sender<()>,
    ) {
        let (mut was_read, mut must_load) = (Some(was_read), true);
        loop {
            let (mut source, sender) = (self.clone(), current.clone());
            let refreshed = blocking(move || {
                if must_load || source.files.iter().any(|(path, before)| read_small(path).ok() != *before) {
                    source.refresh(&sender);
                }
                Ok(source)
            });
            self = refreshed.await.unwrap_or(self);
            drop(was_read.take());
            let pause = if current.borrow().is_some() { POLL_INTERVAL } else { POLL_INTERVAL_UNTIL_FOUND };
            must_load = timeout(pause, changed(&mut known_hosts)).await.is_ok();
            self.known_hosts.clone_from(&known_hosts.borrow_and_update());
        }
    }
}
