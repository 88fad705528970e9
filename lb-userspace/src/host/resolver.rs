//! Resolves the names of seeds and endpoints, and follows their changes.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use lb_core::model::Seed;
use tokio::time::timeout;

use crate::sys::thread::blocking;

const RESOLVE_INTERVAL: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// Many networks never answer such a question, and the agent is not ready until it has been settled.
const REVERSE_LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);

pub async fn resolve(seed: &Seed) -> std::io::Result<Vec<SocketAddr>> {
    let found = tokio::net::lookup_host((seed.host.as_str(), seed.port)).await?;
    let mut addresses: Vec<_> = found.map(|address| SocketAddr::new(address.ip().to_canonical(), seed.port)).collect();
    addresses.sort();
    addresses.dedup();
    Ok(addresses)
}

/// The names under which this node knows an address: all of those in its hosts file, and the one that DNS gives.
pub async fn names_of(ip: IpAddr) -> BTreeSet<String> {
    let hosts = blocking(|| Ok(std::fs::read_to_string("/etc/hosts")?)).await.unwrap_or_default();
    let from_dns = timeout(REVERSE_LOOKUP_TIMEOUT, blocking(move || Ok(dns_lookup::lookup_addr(&ip)?))).await;
    let mut names = BTreeSet::from_iter(from_dns.into_iter().flatten());
    for line in hosts.lines() {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        if words.next().is_some_and(|address| address.parse() == Ok(ip)) {
            names.extend(words.map(String::from));
        }
    }
    names
}

/// Reports a name's addresses whenever they change, and the first of each run of failures.
pub async fn follow(seed: Seed, report: impl Fn(std::io::Result<Vec<SocketAddr>>)) {
    let (mut last, mut failing) = (None, false);
    loop {
        match resolve(&seed).await {
            Ok(addresses) => {
                failing = false;
                if last.replace(addresses.clone()).as_ref() != Some(&addresses) {
                    report(Ok(addresses));
                }
            }
            Err(error) if !std::mem::replace(&mut failing, true) => report(Err(error)),
            Err(_) => {}
        }
        tokio::time::sleep(if last.is_none() { RETRY_INTERVAL } else { RESOLVE_INTERVAL }).await;
    }
}
