//! What a backend or an endpoint shows in a TLS handshake, for the endpoint's name and for others.

use std::{net::SocketAddr, time::Duration};

use futures_util::future::join_all;
use lb_core::{
    coverage::finder::Shown,
    frontends::endpoint::{Certificate, Handshake},
    model::Seed,
};
use rustls::pki_types::DnsName;
use tokio::time::timeout;

use crate::{
    host::resolver,
    kube::{
        credentials::Credentials,
        tls::{self, CLUSTER_NAME, Chain},
    },
};

/// A balancer that merely passes TCP through cannot tell this from the cluster's own name.
const UNRELATED_NAME: &str = "unrelated.apiserver-lb.invalid";
const MOST_OTHER_NAMES: usize = 8;
/// A balancer may give a connection to an apiserver that is down, so one failure says nothing about a name.
const MORE_TRIES: usize = 4;
const MOST_LOOKUPS: usize = 16;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// What `server` shows to a client that dials `host`. With `backends` it is the endpoint, and other names are tried too.
pub async fn handshake(
    host: &str,
    server: SocketAddr,
    backends: Option<&[SocketAddr]>,
    credentials: Option<&Credentials>,
) -> Handshake {
    let chain = match tls::fetch_as(host, server).await {
        Ok(chain) => chain,
        Err(error) if tls::incompatibility(&error).is_some() => return Handshake::Incompatible,
        Err(_) => return Handshake::NoAnswer,
    };
    let certificate = Certificate {
        fingerprint: chain.fingerprint(),
        names_endpoint: chain.names(host),
        names_kubernetes_service: names_kubernetes_service(&chain, server, credentials),
        is_of_supervisor: chain.has_subject("k3s"),
    };
    let Some(backends) = backends else { return Handshake::Shown(certificate) };
    let endpoint = NameCheck { address: server, fingerprint: certificate.fingerprint, backends, credentials };
    for name in other_names(host, server).await {
        if endpoint.treats_alike(&name).await {
            continue;
        }
        if !join_all((0..MORE_TRIES).map(|_| endpoint.treats_alike(&name))).await.contains(&true) {
            // The endpoint may have gone down meanwhile.
            let is_up = tls::fetch_as(host, server).await.is_ok();
            return if is_up { Handshake::RoutesByName(name) } else { Handshake::NoAnswer };
        }
    }
    Handshake::Shown(certificate)
}

/// Reads the certificate at an address, and finds the name in it by which clients dial that address.
pub async fn identify(address: SocketAddr, credentials: Option<&Credentials>) -> Option<Shown> {
    let chain = tls::fetch(address).await.ok()?;
    // No name of a stranger's choosing is looked up.
    if credentials.is_some_and(|it| {
        it.authority.as_ref().is_some_and(|authority| authority.verify(&chain, address.ip()).is_err())
    }) {
        return None;
    }
    let resolves_to_it = async |host: String| {
        let seed = Seed { host, port: address.port() };
        let addresses = timeout(LOOKUP_TIMEOUT, resolver::resolve(&seed)).await.ok()?.ok()?;
        addresses.contains(&address).then_some(seed.host)
    };
    let names =
        chain.dns_names().into_iter().filter(|name| !name.starts_with("kubernetes.default") && !name.starts_with('*'));
    let resolved = join_all(names.take(MOST_LOOKUPS).map(resolves_to_it)).await.into_iter().flatten();
    let candidates =
        resolver::names_of(address.ip()).await.into_iter().chain(resolved).chain([address.ip().to_string()]);
    // A client may also be told which name to expect, and that is then the Service's.
    let host = candidates.into_iter().find(|host| chain.names(host)).unwrap_or(CLUSTER_NAME.into());
    Some(Shown { fingerprint: chain.fingerprint(), host })
}

fn names_kubernetes_service(chain: &Chain, server: SocketAddr, credentials: Option<&Credentials>) -> bool {
    let authority = credentials.and_then(|credentials| credentials.authority.as_ref());
    authority.is_some_and(|authority| authority.verify(chain, server.ip()).is_ok()) && chain.names(CLUSTER_NAME)
}

/// The names by which a client of this node may ask the same address for something else.
async fn other_names(host: &str, endpoint: SocketAddr) -> Vec<String> {
    let known = resolver::names_of(endpoint.ip()).await.into_iter();
    let others = known.filter(|name| !name.eq_ignore_ascii_case(host) && DnsName::try_from(name.as_str()).is_ok());
    others.take(MOST_OTHER_NAMES).chain([UNRELATED_NAME.into()]).collect()
}

struct NameCheck<'a> {
    address: SocketAddr,
    /// This is of the certificate that it shows for its own name.
    fingerprint: u64,
    backends: &'a [SocketAddr],
    credentials: Option<&'a Credentials>,
}

impl NameCheck<'_> {
    /// Whether a client that asks for `name` reaches the same server as the cluster's clients do, or an apiserver.
    async fn treats_alike(&self, name: &str) -> bool {
        let Ok(chain) = tls::fetch_as(name, self.address).await else { return false };
        if chain.fingerprint() == self.fingerprint || names_kubernetes_service(&chain, self.address, self.credentials) {
            return true;
        }
        let direct = join_all(self.backends.iter().map(|&backend| tls::fetch_as(name, backend))).await;
        direct.iter().flatten().any(|theirs| theirs.fingerprint() == chain.fingerprint())
    }
}
