//! What goes into membership, and what it asks to be done.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use super::cache::Cache;
use crate::model::{Drain, UnixTime};

/// Where backends come from, apart from the seeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendSource {
    /// The operator wants the seeds alone.
    Off,
    /// The agent has no credentials, but may have had some when it wrote the cache.
    CacheOnly,
    Api,
}

/// How this node reaches an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Locality {
    /// It is one of the node's own addresses.
    Local,
    Routed,
    NoRoute,
}

#[derive(Clone, Debug)]
pub enum Event {
    /// A seed now stands for these addresses. None means that its name has not yet resolved.
    Seed { name: String, addresses: Option<Vec<SocketAddr>> },
    /// The settings no longer have this seed.
    SeedRemoved { name: String },
    /// The settings now have these VIPs.
    Vips(Vec<SocketAddr>),
    /// These are the drains that are recorded in the cluster.
    ClusterDrains(BTreeMap<SocketAddr, Drain>),
    /// Of the drains that an earlier release recorded in the cluster, those of these backends are still there.
    FormerDrains(BTreeSet<SocketAddr>),
    /// The order to disconnect that has this id has been carried out.
    Disconnected(u32),
    /// The order to rebalance that has this id and this end has been begun.
    Rebalanced(u32, UnixTime),
    /// These are the addresses that `--intercept` stands for.
    Endpoints(Vec<SocketAddr>),
    /// The cluster lists these apiservers.
    Listed(BTreeSet<SocketAddr>),
    /// The last list can no longer be taken as current.
    ListLost,
    /// An earlier agent left a plan with these backends in the kernel, and connections to those.
    Inherited { planned: Vec<SocketAddr>, connected: Vec<SocketAddr> },
    /// A new look at the node. An address that is missing could not be looked up, and `listeners` is None if the
    /// sockets could not be listed. Those of our own proxy are not among them.
    Host { localities: BTreeMap<IpAddr, Locality>, listeners: Option<Vec<SocketAddr>> },
    /// The result of [`Action::CountConnections`]: the backends that have any, or None if that could not be read.
    Counted(Option<BTreeSet<SocketAddr>>),
    /// The result of [`Action::Save`].
    Saved { ok: bool },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Save(Cache),
    CountConnections,
}

/// What became of the cluster's last list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listing {
    Accepted,
    /// The list before it stands, because the last apiserver to stop removes itself too.
    Empty,
    /// This many were listed, of which only some are used.
    TooLong(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NotABackend;
