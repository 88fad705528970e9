//! The orders to rebalance, which are annotations beside the drains.

use std::{collections::BTreeMap, net::SocketAddr};

use anyhow::{Result, ensure};
use lb_common::MAX_BACKENDS;
use lb_core::balance::Rebalance;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::drains::{self, Annotations};
use crate::text::since_1970;

/// A person's order has this name, and so replaces the last one. An uncordon's has its backend added.
pub const PREFIX: &str = "apiserver-lb/rebalance";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    rebalance: Rebalance,
    by: Option<String>,
}

pub fn parse(value: &str) -> Result<Rebalance> {
    let Record { version, rebalance, .. } = serde_json::from_str(value)?;
    ensure!(version == VERSION, "it is of version {version}, and this release reads version {VERSION}");
    ensure!(rebalance.from.len().max(rebalance.to.len()) <= MAX_BACKENDS, "it names over {MAX_BACKENDS} backends");
    Ok(rebalance)
}

pub fn annotation(refilled: Option<SocketAddr>, rebalance: Rebalance, by: Option<&str>) -> (String, Option<String>) {
    let name = refilled.map_or(PREFIX.into(), |backend| drains::key(&format!("{PREFIX}-"), backend));
    (name, Some(json!(Record { version: VERSION, rebalance, by: by.map(String::from) }).to_string()))
}

/// The change that removes those which have expired.
pub fn without_expired(stored: &BTreeMap<String, Rebalance>) -> Annotations {
    let expired = stored.iter().filter(|(_, order)| order.until <= since_1970().as_secs());
    expired.map(|(name, _)| (name.clone(), None)).collect()
}

#[test]
fn version_1_is_read_and_no_mutation_of_it_panics() {
    // Agents of every release must read this, so never edit it.
    let stored = r#"{"version":1,"rebalance":{"id":7,"until":9,"spread_seconds":2,"from":{"192.0.2.11:6443":1000},"to":{"192.0.2.12:6443":1000}},"by":null}"#;
    let [from, to] = [11, 12].map(|host| SocketAddr::from(([192, 0, 2, host], 6443)));
    let backends = [(from, 4), (to, 0)].map(|(backend, count)| (backend, (lb_core::balance::Choice::First, count)));
    let load = lb_core::balance::Load { backends: backends.into(), seed: 1 };
    assert_eq!(parse(stored).unwrap().moves(&load), [((from, to), 2)].into());
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let order = parse(&String::from_utf8_lossy(&crate::mutation::mutated(stored.as_bytes(), &mut rng)));
        assert!(order.iter().flat_map(|order| order.moves(&load).into_values()).sum::<usize>() <= 2);
    }
}
