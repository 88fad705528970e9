//! Resolves the seeds' names, and follows their changes.

use std::{net::SocketAddr, time::Duration};

use tracing::warn;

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

/// Reports a name's addresses whenever they change. While the name does not resolve, the last answer stands.
pub async fn follow(seed: Seed, report: impl Fn(Vec<SocketAddr>)) {
    let (mut last, mut failing) = (None, false);
    loop {
        match resolve(&seed).await {
            Ok(addresses) => {
                failing = false;
                if last.replace(addresses.clone()).as_ref() != Some(&addresses) {
                    report(addresses);
                }
            }
            Err(error) if !std::mem::replace(&mut failing, true) => warn!("cannot resolve the seed {seed}: {error}"),
            Err(_) => {}
        }
        tokio::time::sleep(if last.is_none() { RETRY_INTERVAL } else { RESOLVE_INTERVAL }).await;
    }
}
