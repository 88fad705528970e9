//! Resolves the names of seeds and endpoints, and follows their changes.

use std::{net::SocketAddr, time::Duration};

use crate::config::Seed;

const RESOLVE_INTERVAL: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

pub async fn resolve(seed: &Seed) -> std::io::Result<Vec<SocketAddr>> {
    let found = tokio::net::lookup_host((seed.host.as_str(), seed.port)).await?;
    let mut addresses: Vec<_> = found.map(|address| SocketAddr::new(address.ip().to_canonical(), seed.port)).collect();
    addresses.sort();
    addresses.dedup();
    Ok(addresses)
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
