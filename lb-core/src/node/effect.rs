//! Everything that a node asks to be done.

use std::{
    collections::{BTreeSet, VecDeque},
    net::{IpAddr, SocketAddr},
};

use crate::{
    backends::{membership::Cache, pool},
    calico::ProvenVips,
    coverage::Ports,
    frontends::{endpoint, netfilter, vip},
    journal::{Change, Record},
    model::{Dataplane, PlanEntry, Seed, Time},
};

/// The driver starts effects in the order in which they come, and each dataplane carries out its own in that order.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Probe a backend, or reset its connections. A probe's result must quote this time, at which it was asked for.
    Backend(SocketAddr, pool::Action, Time),
    /// A backend has left the pool, so its probe connection and its metrics can go.
    Forget(SocketAddr),
    Dataplane(vip::Action),
    Endpoint(endpoint::Action),
    Netfilter(netfilter::Apply),
    /// Tell an eBPF dataplane's programs that the agent runs, and that their plan is current.
    Heartbeat(Dataplane),

    Sample(SocketAddr),
    /// Reset the connections to a drained backend whose samples have these ids.
    Disconnect(SocketAddr, Vec<u64>),
    /// The same for a rebalance.
    Rebalance(SocketAddr, Vec<u64>),
    CountConnections,
    /// List the host's connections to these ports, and all of kubelet's and kube-proxy's.
    Survey(Ports),
    /// Read the certificate at an address that one of those two dials.
    Identify(SocketAddr),
    SaveCache(Cache),

    /// Resolve these names from now on, and no others.
    Resolve(BTreeSet<Seed>),
    WatchHost(HostInterest),
    ReadHostNow,
    /// The same in a moment, so that a burst of these leads to one reading.
    ReadHostSoon,

    /// The agent's own requests to the API go by this plan, and never to these endpoints.
    RouteApi {
        plan: Vec<PlanEntry>,
        endpoints: Vec<SocketAddr>,
    },
    /// Every VIP has been proved, so Calico's ConfigMap may name one.
    Proven(ProvenVips),
    /// The agent has started. This comes again whenever the summary of its VIPs changes.
    Running(String),
    Record(Record),
    /// Record a backend's failure or return as a Kubernetes Event.
    Publish(Change),
    /// `--dataplane ebpf` cannot be had, for this reason.
    Exit(String),
}

/// The addresses whose routes and owners matter.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostInterest {
    pub backends: BTreeSet<IpAddr>,
    pub endpoints: BTreeSet<IpAddr>,
    pub vips: BTreeSet<IpAddr>,
}

pub struct Shutdown {
    pub unsaved_cache: Option<Cache>,
    /// The other dataplanes go on forwarding, as far as they are pinned.
    pub remove: Vec<Dataplane>,
}

#[derive(Default)]
pub(super) struct Outbox {
    pub effects: VecDeque<Effect>,
    /// This has the last of each kind of effect that describes a state.
    standing: Vec<Effect>,
}

impl Outbox {
    pub fn push(&mut self, effect: Effect) {
        self.effects.push_back(effect);
    }

    /// For an effect that describes a state, which the driver needs only when it differs from the last of its kind.
    pub fn push_if_changed(&mut self, effect: Effect) {
        if !self.standing.contains(&effect) {
            self.standing.retain(|last| std::mem::discriminant(last) != std::mem::discriminant(&effect));
            self.standing.push(effect.clone());
            self.push(effect);
        }
    }

    pub fn has_sent(&self, is_of_kind: impl Fn(&Effect) -> bool) -> bool {
        self.standing.iter().any(is_of_kind)
    }
}
