//! What `lbctl` concludes from a whole cluster: which nodes are the odd ones, and whether a drain is safe.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::SocketAddr,
};

use serde::{Deserialize, Serialize};

use crate::{
    balance::{Choice, Load},
    coverage::KubeletState,
    frontends::service::PodsState,
    model::{BackendState, Dataplane, EndpointState},
};

/// What one agent says of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeView {
    pub version: String,
    pub ready: bool,
    pub dataplanes: BTreeSet<Dataplane>,
    pub pods: PodsState,
    pub kubelet: KubeletState,
    /// Why kubelet is not protected.
    pub kubelet_reason: Option<String>,
    pub is_control_plane: bool,
    /// These count the connections of the host's processes.
    pub protected_clients: usize,
    pub unprotected_clients: usize,
    pub endpoints: Vec<(String, EndpointState)>,
    pub backends: BTreeMap<SocketAddr, BackendView>,
    /// The backends may have more connections than it shows.
    pub counts_incomplete: bool,
    /// Its settings file has changed, and is not wholly in force.
    pub stale_settings: bool,
    pub rounding_seed: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackendView {
    pub state: BackendState,
    pub connections: u64,
    pub drained: bool,
    pub choice: Choice,
}

/// What sets a node apart. The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Oddity {
    Unknown,
    NotReady,
    Unprotected,
    Backends,
    Dataplane,
    Settings,
    Version,
}

impl fmt::Display for Oddity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unknown => "cannot be asked",
            Self::NotReady => "has no working path",
            Self::Unprotected => "its kubelet is not protected",
            Self::Backends => "uses other backends than most",
            Self::Dataplane => "has another dataplane than most",
            Self::Settings => "its settings file is not in force",
            Self::Version => "has another version than most",
        })
    }
}

impl NodeView {
    pub fn load(&self) -> Load {
        let backends = self.backends.iter().map(|(&address, view)| (address, (view.choice, view.connections)));
        Load { backends: backends.collect(), seed: self.rounding_seed }
    }

    /// A control plane's own kubelet is meant to use its own apiserver.
    pub fn lacks_protection(&self) -> bool {
        self.kubelet != KubeletState::Protected && !self.is_control_plane
    }

    /// A suspicion lasts only moments, and a retired apiserver is known only to the older nodes, so neither is odd.
    fn backends_in_use(&self) -> Vec<SocketAddr> {
        let is_used = |view: &BackendView| matches!(view.state, BackendState::Ready | BackendState::Suspect);
        self.backends.iter().filter(|(_, view)| is_used(view)).map(|(&address, _)| address).collect()
    }

    /// Control-plane nodes serve more VIPs than workers do, so only the fallback is compared.
    fn is_on_ebpf(&self) -> bool {
        !self.dataplanes.contains(&Dataplane::Proxy)
    }
}

/// Of equally common values, it returns the greatest.
fn most_common<T: Ord>(values: impl Iterator<Item = T>) -> Option<T> {
    let mut counts = BTreeMap::<T, usize>::new();
    for value in values {
        *counts.entry(value).or_default() += 1;
    }
    counts.into_iter().max_by_key(|&(_, count)| count).map(|(value, _)| value)
}

/// Returns what is odd about each node. A node that could not be asked is None.
pub fn oddities(nodes: &[Option<&NodeView>]) -> Vec<Vec<Oddity>> {
    let known = || nodes.iter().flatten();
    let backends = most_common(known().map(|node| node.backends_in_use()));
    let is_on_ebpf = most_common(known().map(|node| node.is_on_ebpf()));
    let version = most_common(known().map(|node| &node.version));
    let of_node = |node: &Option<&NodeView>| {
        let Some(node) = node else { return vec![Oddity::Unknown] };
        let findings = [
            (Oddity::NotReady, !node.ready),
            (Oddity::Unprotected, node.lacks_protection()),
            (Oddity::Backends, Some(node.backends_in_use()) != backends),
            (Oddity::Dataplane, Some(node.is_on_ebpf()) != is_on_ebpf),
            (Oddity::Settings, node.stale_settings),
            (Oddity::Version, Some(&node.version) != version),
        ];
        findings.into_iter().filter(|&(_, applies)| applies).map(|(oddity, _)| oddity).collect()
    };
    nodes.iter().map(of_node).collect()
}

/// What an apiserver that the cluster lists has answered the operator's machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    Ready,
    NotReady,
    Unreachable,
}

/// Whether a listed apiserver will be ready and undrained. An operator's machine may have no route to any of them, and
/// the list is then all that there is to go by.
pub fn leaves_one_ready(listed: &BTreeMap<SocketAddr, Readiness>, drained: &BTreeSet<SocketAddr>) -> bool {
    let has_no_route = listed.values().all(|&readiness| readiness == Readiness::Unreachable);
    listed
        .iter()
        .any(|(address, &readiness)| !drained.contains(address) && (has_no_route || readiness == Readiness::Ready))
}

/// How far a drain for the whole cluster has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DrainProgress {
    pub connections: u64,
    nodes_with_connections: usize,
    /// These may still open connections to it.
    undrained_nodes: usize,
    /// These cannot be asked, are not ready, or cannot count all of their connections.
    unknown_nodes: usize,
    /// These have no backend at the address. They may reach the same apiserver by another.
    unaware_nodes: usize,
    aware_nodes: usize,
    /// On these the agent can neither count nor move the pods' connections.
    nodes_with_hidden_pods: usize,
}

impl DrainProgress {
    pub fn of(drained: &[SocketAddr], nodes: &[Option<&NodeView>]) -> Self {
        let mut progress = Self::default();
        for node in nodes {
            progress.unknown_nodes += usize::from(!node.is_some_and(|node| node.ready && !node.counts_incomplete));
            let Some(node) = node else { continue };
            let views = || drained.iter().filter_map(|address| node.backends.get(address));
            let connections: u64 = views().map(|view| view.connections).sum();
            progress.connections += connections;
            progress.nodes_with_hidden_pods += usize::from(node.pods.hides_clients());
            progress.nodes_with_connections += usize::from(connections > 0);
            progress.undrained_nodes += usize::from(views().any(|view| !view.drained));
            progress.unaware_nodes += usize::from(views().next().is_none());
            progress.aware_nodes += usize::from(views().next().is_some());
        }
        progress
    }

    /// Why the count of connections cannot be relied on, if it cannot.
    pub fn doubt(&self) -> Option<&'static str> {
        if self.undrained_nodes > 0 {
            Some("some nodes have not seen it")
        } else if self.aware_nodes == 0 {
            Some("no node that answers has such a backend")
        } else if self.unknown_nodes > 0 && self.connections == 0 {
            Some("not every node could be asked")
        } else if self.unaware_nodes > 0 && self.connections == 0 {
            Some("some nodes do not know this address, and may reach that apiserver by another")
        } else {
            None
        }
    }
}

impl fmt::Display for DrainProgress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "connections left: {}; nodes that have them: {}", self.connections, self.nodes_with_connections)?;
        if self.undrained_nodes > 0 {
            write!(f, "; nodes that have not seen the drain: {}", self.undrained_nodes)?;
        }
        if self.unaware_nodes > 0 {
            write!(f, "; nodes that do not know this address: {}", self.unaware_nodes)?;
        }
        if self.unknown_nodes > 0 {
            write!(f, "; nodes that are not ready or cannot say: {}", self.unknown_nodes)?;
        }
        if self.nodes_with_hidden_pods > 0 {
            write!(f, "; nodes whose pods are not protected, and so not counted: {}", self.nodes_with_hidden_pods)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(host: u8) -> SocketAddr {
        ([192, 0, 2, host], 6443).into()
    }

    fn node(version: &str, dataplanes: &[Dataplane], states: &[BackendState]) -> NodeView {
        let backends = (1..).zip(states).map(|(host, &state)| {
            (at(host), BackendView { state, connections: 1, drained: false, choice: Choice::First })
        });
        let (version, dataplanes) = (version.into(), dataplanes.iter().copied().collect());
        NodeView {
            version,
            ready: true,
            kubelet: KubeletState::Protected,
            dataplanes,
            backends: backends.collect(),
            ..NodeView::default()
        }
    }

    #[test]
    fn only_a_difference_that_matters_makes_a_node_odd() {
        use BackendState::*;
        use Dataplane::*;
        let nodes = [
            node("2", &[Socket], &[Ready, Ready]),
            node("2", &[Socket, Packet], &[Ready, Suspect, Dead]),
            node("1", &[Proxy], &[Ready, Ready]),
            NodeView { ready: false, ..node("2", &[Socket], &[Dead, Dead]) },
            NodeView { kubelet: KubeletState::Unknown, ..node("2", &[Socket], &[Ready, Ready]) },
            NodeView {
                kubelet: KubeletState::Unprotected,
                is_control_plane: true,
                ..node("2", &[Socket], &[Ready, Ready])
            },
        ];
        let views: Vec<_> = nodes.iter().map(Some).chain([None]).collect();
        let expected: [&[_]; 7] = [
            &[],
            &[],
            &[Oddity::Dataplane, Oddity::Version],
            &[Oddity::NotReady, Oddity::Backends],
            &[Oddity::Unprotected],
            &[],
            &[Oddity::Unknown],
        ];
        assert_eq!(oddities(&views), expected);
    }

    #[test]
    fn no_connections_is_not_done_while_a_node_may_still_connect_or_cannot_tell() {
        let node = |ready, drained| {
            let backends =
                [(at(1), BackendView { state: BackendState::Ready, connections: 0, drained, choice: Choice::First })]
                    .into();
            NodeView { backends, ready, ..NodeView::default() }
        };
        let is_done = |host, other: Option<NodeView>| {
            DrainProgress::of(&[at(host)], &[Some(&node(true, true)), other.as_ref()]).doubt().is_none()
        };
        assert!(is_done(1, Some(node(true, true))));
        for (host, other) in [
            (1, Some(node(true, false))),
            (1, Some(node(false, true))),
            (1, Some(NodeView { counts_incomplete: true, ..node(true, true) })),
            (1, Some(NodeView { backends: BTreeMap::new(), ..node(true, true) })),
            (1, None),
            (2, Some(node(true, true))),
        ] {
            assert!(!is_done(host, other.clone()), "{host} {other:?}");
        }
    }

    #[test]
    fn an_unreachable_apiserver_counts_as_ready_only_where_none_can_be_reached() {
        use Readiness::*;
        for (first, second, expected) in [
            (NotReady, Ready, true),
            (Ready, NotReady, false),
            (Ready, Unreachable, false),
            (Unreachable, Unreachable, true),
        ] {
            let listed = [(at(1), first), (at(2), second)].into();
            assert_eq!(leaves_one_ready(&listed, &[at(1)].into()), expected, "{listed:?}");
            assert!(!leaves_one_ready(&listed, &[at(1), at(2)].into()));
        }
    }
}
