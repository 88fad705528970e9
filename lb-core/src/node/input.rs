//! Everything that a node can be told.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use super::NodeConfig;
use crate::{
    backends::{
        membership::Locality,
        pool::{self, Sample},
    },
    balance::Rebalance,
    coverage::{Survey, finder::Shown},
    frontends::{
        endpoint, netfilter,
        vip::{self, Inheritance, UserId},
    },
    journal::Reset,
    model::{AddressOwner, BackendState, DiscoveryMethod, Drain, Interception, Seed},
    status::SeenCertificate,
};

#[derive(Debug)]
pub enum Input {
    Timeout,
    /// Of these settings, the local VIPs, the seeds, `dead_after` and the preference take effect.
    Reloaded(Box<NodeConfig>),
    /// The credentials have been looked for, or have changed. This is the kubeconfig's server.
    Credentials(Option<Seed>),
    /// These replace the earlier warnings on a topic.
    Warnings(Topic, Vec<String>),

    Resolved(Seed, Vec<SocketAddr>),
    /// The cluster lists these apiservers.
    Listed(DiscoveryMethod, BTreeSet<SocketAddr>),
    /// The last list can no longer be taken as current.
    ListLost,
    Drains(DrainsReport),
    /// The same for the place where an earlier release stored them.
    FormerDrains(DrainsReport),
    /// These are all of the cluster's orders to rebalance.
    ClusterRebalances(Vec<Rebalance>),
    /// This one is for this node alone.
    Rebalance(Rebalance),

    Inventory(Inventory),
    Host(HostState),
    /// Links, addresses, routes or rules have changed.
    NetworkChanged,
    /// Something that a dataplane put in place may have been deleted.
    SomethingDeleted,
    /// A process has begun to listen on a VIP's port.
    ListenerStarted,

    /// What a probe or a client's connection shows about a backend.
    Backend(SocketAddr, pool::Event),
    Certificate(SocketAddr, SeenCertificate),
    Dataplane(vip::Event),
    Endpoint(endpoint::Event),
    Netfilter(netfilter::Event),
    /// The result of a survey, or why there is none.
    Surveyed(Result<Survey, String>),
    Identified(SocketAddr, Option<Shown>),
    /// The address of the `kubernetes` Service, or why it cannot be read.
    Service(Result<SocketAddr, String>),
    Floating(FloatingEvent),

    /// The result of a reset that was ordered because the backend is in `state`.
    ResetFinished {
        backend: SocketAddr,
        state: BackendState,
        reset: Reset,
    },
    /// A drain or a rebalance has reset the connections of these clients.
    Moved(SocketAddr, Vec<String>),
    /// The results of the effects with the like names. Each is None if the effect failed.
    Sampled(SocketAddr, Option<Vec<Sample>>),
    Counted(Option<BTreeMap<SocketAddr, u64>>),
    CacheSaved {
        ok: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    /// The agent's own TLS with this backend.
    Tls(SocketAddr),
    Floating,
    Settings,
    Drains,
    Cordon,
}

#[derive(Debug)]
pub enum DrainsReport {
    Watching(BTreeMap<SocketAddr, Drain>),
    /// The last report stands, but may be out of date.
    Interrupted,
    /// An undrain could never reach this agent, so it must keep no drain.
    Denied,
}

/// What an earlier agent has left in the kernel.
#[derive(Clone, Debug, Default)]
pub struct Inventory {
    pub socket: Inheritance,
    pub packet: Inheritance,
    /// The backends of the pinned plans.
    pub planned: Vec<SocketAddr>,
    /// The backends that have connections through the pinned dataplanes.
    pub connected: Vec<SocketAddr>,
    pub intercepted: Vec<Interception>,
    /// This is the pin directory, if nothing can be pinned there.
    pub unpinnable_dir: Option<PathBuf>,
}

/// A snapshot of the rest of the machine.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostState {
    /// The backends that were looked up.
    pub backends: BTreeSet<IpAddr>,
    /// A backend is missing here if the kernel could not be asked about it.
    pub localities: BTreeMap<IpAddr, Locality>,
    /// Where other processes listen, or None if the sockets could not be listed.
    pub listeners: Option<Vec<SocketAddr>>,
    /// The owners of those that belong neither to root nor to the agent's user.
    pub listener_users: BTreeMap<SocketAddr, UserId>,
    /// These addresses of the endpoints are on this node, and are not its floating VIP.
    pub local_endpoints: BTreeSet<IpAddr>,
    pub cilium: vip::CiliumNeeds,
    /// Another program has put these addresses of the floating VIP on the node.
    pub address_owners: BTreeMap<IpAddr, AddressOwner>,
}

/// All that the main path needs to know of a floating VIP's announcer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FloatingEvent {
    Standing {
        is_ready: bool,
        is_held_elsewhere: bool,
    },
    /// Whether routers send clients straight to this node's own apiserver.
    OwnApiserverAnnounced(bool),
    /// The holder has stopped answering, and its apiserver has probably gone with it.
    HolderSilent,
}
