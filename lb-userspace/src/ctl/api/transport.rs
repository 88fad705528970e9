//! Connecting to a kubeconfig's server as kubectl does: by its name, through the connect hook, and through any proxy.

use std::{
    env,
    net::{IpAddr, Ipv4Addr},
    process::{Command, Stdio},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use hyper::Uri;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::client::{
    legacy::connect::{
        HttpConnector,
        proxy::{SocksV5, Tunnel},
    },
    proxy::matcher::{Intercept, Matcher},
};
use kube::{
    client::ConfigExt,
    config::{ExecConfig, Kubeconfig},
};
use serde_json::{Value, json};
use tower::{BoxError, ServiceExt};

use crate::kube::{
    access::{explain, with_timeout},
    credentials::{Credentials, client_over},
    tls::client_certificate,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

fn bare_host(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

pub fn host_of(proxy: &Intercept) -> Option<String> {
    (proxy.uri().scheme_str() == Some("https")).then(|| bare_host(proxy.uri()).into())
}

/// The cluster's `proxy-url`, or else the environment's proxy, which Go never uses for loopback.
pub fn proxy_for(chosen: &Kubeconfig) -> Result<Option<Intercept>> {
    let cluster = chosen.clusters.first().and_then(|named| named.cluster.as_ref()).context("there is no cluster")?;
    let text = cluster.server.as_deref().unwrap_or_default();
    let server = text.parse::<Uri>().ok().filter(|server| matches!(server.scheme_str(), Some("https" | "http")));
    let server =
        server.with_context(|| format!("the kubeconfig's server is '{text}': expected https://HOST[:PORT]"))?;
    if let Some(url) = cluster.proxy_url.as_ref().filter(|url| !url.is_empty()) {
        // The URL may have a password in it, and so is not quoted.
        let proxy = Matcher::builder().all(url).build().intercept(&server);
        return proxy.map(Some).context("the kubeconfig's proxy-url is not a URL of http, https or socks5");
    }
    let variable = |name: &str| {
        let values = [name.to_owned(), name.to_lowercase()].map(|name| env::var(name).unwrap_or_default());
        values.into_iter().find(|value| !value.is_empty()).unwrap_or_default()
    };
    let host = bare_host(&server);
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let matcher =
        Matcher::builder().https(variable("HTTPS_PROXY")).http(variable("HTTP_PROXY")).no(variable("NO_PROXY"));
    Ok(matcher.build().intercept(&server).filter(|_| !is_loopback))
}

pub fn client(credentials: &Credentials, proxy: Option<Intercept>) -> Result<kube::Client> {
    let (config, mut settings) = (credentials.config.clone(), credentials.tls.clone());
    let auth = config.auth_layer()?;
    // kube has run the program, but passes on only a token.
    if let Some(program) = config.auth_info.exec.as_ref().filter(|_| auth.is_none()) {
        settings.client_certificate = Some(Arc::new(certificate_from(program)?));
    }
    // The certificate must have one of the kubeconfig's names, whichever address that leads to.
    let tls = settings.config_for(Ipv4Addr::UNSPECIFIED.into())?;
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let to_proxy = HttpsConnectorBuilder::new().with_tls_config(tls.clone()).https_or_http().enable_http1();
    let to_proxy = to_proxy.wrap_connector(tcp.clone());
    let dial = tower::service_fn(move |server: Uri| {
        let (tcp, to_proxy, proxy) = (tcp.clone(), to_proxy.clone(), proxy.clone());
        Box::pin(async move {
            let stream = match proxy {
                None => MaybeHttpsStream::Http(tcp.oneshot(server).await?),
                Some(proxy) if proxy.uri().scheme_str().is_some_and(|scheme| scheme.starts_with("socks")) => {
                    let mut socks = SocksV5::new(proxy.uri().clone(), tcp);
                    if let Some((user, password)) = proxy.raw_auth() {
                        socks = socks.with_auth(user.into(), password.into());
                    }
                    MaybeHttpsStream::Http(socks.oneshot(server).await?)
                }
                Some(proxy) => {
                    let mut tunnel = Tunnel::new(proxy.uri().clone(), to_proxy);
                    if let Some(authorization) = proxy.basic_auth() {
                        tunnel = tunnel.with_auth(authorization.clone());
                    }
                    tunnel.oneshot(server).await?
                }
            };
            Ok::<_, BoxError>(stream)
        })
    });
    let name = config.tls_server_name.clone().unwrap_or_else(|| bare_host(&config.cluster_url).into());
    let connector = HttpsConnectorBuilder::new()
        .with_tls_config(tls)
        .https_or_http()
        .with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?))
        .enable_http1()
        .wrap_connector(dial);
    client_over(connector, auth, config)
}

/// Any answer will do, since a denial is explained better by the request that needs the right.
pub async fn check(client: &kube::Client) -> Result<()> {
    let request = hyper::Request::get("/version").body(Vec::new().into())?;
    with_timeout(client.send(request)).await.map(drop).map_err(|error| anyhow!(explain(&error)))
}

fn certificate_from(program: &ExecConfig) -> Result<rustls::sign::CertifiedKey> {
    let name = program.command.as_deref().unwrap_or_default();
    let variables = program.env.iter().flatten().filter_map(|entry| entry.get("name").zip(entry.get("value")));
    let spec = json!({"interactive": false, "cluster": program.cluster});
    let request = json!({"apiVersion": program.api_version, "kind": "ExecCredential", "spec": spec});
    let mut command = Command::new(name);
    command.args(program.args.iter().flatten()).envs(variables).env("KUBERNETES_EXEC_INFO", request.to_string());
    let output = command.stderr(Stdio::inherit()).output().with_context(|| format!("cannot run {name}"))?;
    ensure!(output.status.success(), "{name} ended with {}", output.status);
    let answer: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    let [certificate, key] = ["clientCertificateData", "clientKeyData"].map(|field| answer["status"][field].as_str());
    let (certificate, key) =
        certificate.zip(key).with_context(|| format!("{name} gave no token and no certificate"))?;
    client_certificate::load(certificate.as_bytes(), key.as_bytes())
}
