//! What membership remembers across restarts and reboots.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use lb_common::MAX_BACKENDS;
use serde::{Deserialize, Serialize};

use crate::model::{Binding, Drain, UnixTime};

const FORGET_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);

/// The fields are those of `cache.json`, version 1. A release ignores those that it does not know.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cache {
    /// Addresses that the cluster has listed, and for how many seconds of a working API each has been unlisted.
    pub backends: BTreeMap<SocketAddr, u64>,
    pub own_apiserver: Binding,
    /// These drains were given on this node.
    pub drain_terms: BTreeMap<SocketAddr, Drain>,
    /// The cluster's drains as they were last seen, so that they hold from the moment of a restart.
    #[serde(rename = "ordered_drains")]
    pub cluster_drains: BTreeMap<SocketAddr, Drain>,
    /// The same as a release that read them from the Service `default/kubernetes` left them. They hold until they are
    /// migrated, or end.
    #[serde(rename = "cluster_drains")]
    pub former_drains: BTreeMap<SocketAddr, Drain>,
    /// The ids of the orders to disconnect that this node has carried out.
    pub disconnected: BTreeSet<u32>,
    /// The ids of the orders to rebalance that it has begun, and when each expires.
    pub rebalanced: BTreeMap<u32, UnixTime>,
}

impl Cache {
    /// The cached backends, with those that were listed most lately first.
    pub(super) fn by_recency(&self) -> Vec<SocketAddr> {
        let mut cached: Vec<_> = self.backends.keys().copied().collect();
        cached.sort_by_key(|address| self.backends[address]);
        cached
    }

    /// Every drain, with those of this node last.
    pub(super) fn all_drains(&self) -> impl Iterator<Item = (&SocketAddr, &Drain)> {
        self.former_drains.iter().chain(&self.cluster_drains).chain(&self.drain_terms)
    }

    pub(super) fn record_listing(&mut self, listed: &BTreeSet<SocketAddr>) {
        for unlisted_for in self.backends.values_mut() {
            *unlisted_for = (*unlisted_for).max(1);
        }
        self.backends.extend(listed.iter().map(|&address| (address, 0)));
        for oldest in self.by_recency().into_iter().skip(MAX_BACKENDS) {
            self.backends.remove(&oldest);
        }
    }

    /// Counts time during which the API answered against the addresses that it does not list.
    pub(super) fn age(&mut self, listed: &BTreeSet<SocketAddr>, seconds: u64) {
        self.backends.retain(|address, unlisted_for| {
            if !listed.contains(address) {
                *unlisted_for = unlisted_for.saturating_add(seconds);
            }
            *unlisted_for < FORGET_AFTER.as_secs()
        });
    }

    /// Whether the two differ in nothing but how long addresses have been unlisted.
    pub(super) fn same_apart_from_ages(&self, other: &Self) -> bool {
        self.backends.keys().eq(other.backends.keys())
            && self.own_apiserver == other.own_apiserver
            && (&self.drain_terms, &self.cluster_drains) == (&other.drain_terms, &other.cluster_drains)
            && (&self.former_drains, &self.disconnected) == (&other.former_drains, &other.disconnected)
            && self.rebalanced == other.rebalanced
    }
}
