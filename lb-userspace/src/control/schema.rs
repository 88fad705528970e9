//! What the agent tells `lbctl`, and `lbctl` prints as JSON. Fields may be added, but never renamed or removed.

use std::{
    collections::BTreeMap,
    fmt,
    net::SocketAddr,
    path::PathBuf,
    time::{Duration, UNIX_EPOCH},
};

use lb_core::{
    balance::{Choice, Rebalance},
    fleet::{BackendView, NodeView},
    frontends::{endpoint::EndpointStatus, service::PodsState, vip::VipStatus},
    journal,
    model::{
        BackendReason, BackendState, Dataplane, DiscoveryMethod, Drain, DrainScope, EndpointState, MemberStatus,
        PlanEntry, VipState, timestamp,
    },
    status::BackendStatus,
};
use serde::{Deserialize, Serialize};

pub use super::{
    clients::{Clients, Pods, Unprotected},
    floating::{BgpSession, Floating, Route},
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    /// This is None when no agent answers, and the rest then comes from the pinned maps.
    pub agent: Option<Agent>,
    /// An agent is running, but does not answer.
    pub unresponsive: bool,
    pub ready: bool,
    pub vips: Vec<Vip>,
    pub endpoints: Vec<Endpoint>,
    /// These two are None when no agent answers.
    pub pods: Option<Pods>,
    pub clients: Option<Clients>,
    pub backends: Vec<Backend>,
    /// The backends may have more connections than are shown.
    pub counts_incomplete: bool,
    pub floating: Option<Floating>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Agent {
    pub version: String,
    pub uptime_seconds: u64,
    /// This is None while the API is not being followed.
    pub discovery: Option<DiscoveryMethod>,
    /// How long ago the list of backends was last known to be current.
    pub sync_age_seconds: Option<u64>,
    pub calico: Option<String>,
    /// Whether `lbctl drain --cluster` reaches this agent at present.
    pub watches_drains: bool,
    /// Why the settings file is not wholly in force.
    pub settings_problem: Option<String>,
    pub kubeconfig: Option<PathBuf>,
    /// This is `--cgroup` as it was given.
    pub cgroup: Option<PathBuf>,
    /// This is None while the socket dataplane is not in use.
    pub covered_cgroup: Option<CoveredCgroup>,
    /// By this, `lbctl rebalance` foresees how the agent rounds fractions of a connection.
    pub rounding_seed: u32,
}

/// The cgroup whose processes can use a loopback VIP on the socket dataplane.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CoveredCgroup {
    /// This is the path as the agent sees it, which in a container is not the host's.
    pub path: PathBuf,
    /// This is its inode number, which is the same everywhere.
    pub id: u64,
    pub is_host_root: bool,
}

impl fmt::Display for CoveredCgroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let covered = match self.is_host_root {
            true => "the host's root, which covers every process",
            false => "not the host's root, so only the processes inside it can use a loopback VIP",
        };
        write!(f, "{} ({covered})", self.path.display())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vip {
    pub address: SocketAddr,
    pub dataplane: Dataplane,
    pub state: VipState,
    /// Why it is on the proxy, or is not simply being served.
    pub reason: Option<String>,
    /// It is a default VIP beside `--intercept`, which no client is meant to use.
    pub optional: bool,
    /// When this agent saw the state begin. Like every time here, it is in RFC 3339.
    pub since: Option<String>,
}

impl From<&VipStatus> for Vip {
    fn from(status: &VipStatus) -> Self {
        Self {
            address: status.address,
            dataplane: status.dataplane,
            state: status.state,
            reason: status.reason(),
            optional: status.is_optional,
            since: None,
        }
    }
}

/// One address of an endpoint that `--intercept` names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Endpoint {
    pub endpoint: String,
    /// This is None while the endpoint has none.
    pub address: Option<SocketAddr>,
    pub state: EndpointState,
    /// Why it is left alone.
    pub reason: Option<String>,
    /// How many connections from before the hook have not been moved. It is None until they have been counted.
    pub older_connections: Option<u64>,
    pub since: Option<String>,
}

impl From<&EndpointStatus> for Endpoint {
    fn from(status: &EndpointStatus) -> Self {
        Self {
            endpoint: status.endpoint.clone(),
            address: status.address,
            state: status.state,
            reason: status.reason.as_ref().map(ToString::to_string),
            older_connections: status.older_connections.map(|count| count as u64),
            since: None,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Backend {
    pub address: SocketAddr,
    pub state: BackendState,
    pub connections: u64,
    pub weight: u8,
    pub reason: Option<String>,
    /// `seed`, `listed`, `cache`, `pinned`, or `removed` for one that only has connections left.
    pub sources: Vec<String>,
    pub since: Option<String>,
    pub drains: Vec<BackendDrain>,
    /// Whether new connections go to it.
    pub choice: Choice,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BackendDrain {
    pub scope: DrainScope,
    pub since: Option<String>,
    pub until: Option<String>,
    pub disconnect: bool,
    pub reason: Option<String>,
}

impl From<(DrainScope, Drain)> for BackendDrain {
    fn from((scope, Drain { since, until, disconnect, reason, .. }): (DrainScope, Drain)) -> Self {
        Self {
            scope,
            since: since.map(timestamp),
            until: until.map(timestamp),
            disconnect: disconnect.is_some(),
            reason,
        }
    }
}

impl Backend {
    const REMOVED: &str = "removed";

    /// The connections are counted later, by [`Status::add_connections`].
    pub fn new(entry: &PlanEntry, sources: Vec<&str>) -> Self {
        let (reason, sources) = (entry.reason.as_ref().map(ToString::to_string), sources.into_iter().map(Into::into));
        let PlanEntry { address, state, weight, .. } = *entry;
        Self {
            address,
            state,
            connections: 0,
            weight,
            reason,
            sources: sources.collect(),
            since: None,
            drains: Vec::new(),
            choice: Choice::None,
        }
    }

    pub fn removed(entry: &PlanEntry) -> Self {
        Self::new(entry, vec![Self::REMOVED])
    }
}

impl From<&BackendStatus> for Backend {
    fn from(BackendStatus { entry, member, sources, drains, choice }: &BackendStatus) -> Self {
        let backend = if member.status == MemberStatus::Removed {
            Self::removed(entry)
        } else {
            Self::new(entry, sources.clone())
        };
        Self { drains: drains.iter().cloned().map(Into::into).collect(), choice: *choice, ..backend }
    }
}

impl Status {
    pub fn pods_state(&self) -> PodsState {
        self.pods.as_ref().map_or(PodsState::Unprotected, |pods| pods.state)
    }

    /// What `lbctl status --cluster` is told.
    pub fn summary(&self) -> NodeView {
        let view = |backend: &Backend| {
            let Backend { address, state, connections, choice, .. } = *backend;
            (address, BackendView { state, connections, drained: !backend.drains.is_empty(), choice })
        };
        let clients = self.clients.clone().unwrap_or_default();
        NodeView {
            version: env!("CARGO_PKG_VERSION").into(),
            ready: self.ready,
            dataplanes: self.vips.iter().map(|vip| vip.dataplane).collect(),
            pods: self.pods_state(),
            kubelet: clients.kubelet,
            kubelet_reason: clients.reason,
            is_control_plane: clients.is_control_plane,
            protected_clients: clients.protected,
            unprotected_clients: clients.unprotected.len(),
            endpoints: self.endpoints.iter().map(|each| (each.endpoint.clone(), each.state)).collect(),
            backends: self.backends.iter().map(view).collect(),
            counts_incomplete: self.counts_incomplete,
            stale_settings: self.agent.as_ref().is_some_and(|agent| agent.settings_problem.is_some()),
            rounding_seed: self.agent.as_ref().map_or(0, |agent| agent.rounding_seed),
        }
    }

    /// A backend that has left the pool is shown only while it has connections.
    pub fn add_connections(&mut self, counts: BTreeMap<SocketAddr, u64>) {
        for (address, connections) in counts {
            if let Some(backend) = self.backends.iter_mut().find(|backend| backend.address == address) {
                backend.connections = connections;
            } else {
                let (state, reason) = (BackendState::Draining, Some(BackendReason::Removed));
                let entry = PlanEntry { state, reason, weight: 0, ..PlanEntry::ready(address) };
                self.backends.push(Backend { connections, ..Backend::removed(&entry) });
            }
        }
        self.backends.retain(|backend| backend.connections > 0 || backend.sources != [Backend::REMOVED]);
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Flow {
    pub dataplane: Dataplane,
    pub client: SocketAddr,
    /// This is None for a direct connection to a backend, which is tracked only to keep its ports from being taken.
    pub vip: Option<SocketAddr>,
    pub backend: SocketAddr,
    /// The client as the backend sees it.
    pub source: SocketAddr,
    pub state: String,
    /// This is None for a connection whose start no dataplane of this release saw.
    pub age_seconds: Option<u64>,
}

impl Flow {
    /// The connect hook leaves a socket connected to the backend, and the other dataplanes leave it at the VIP.
    pub fn peer(&self) -> SocketAddr {
        self.vip.filter(|_| self.dataplane != Dataplane::Socket).unwrap_or(self.backend)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MapRow {
    pub dataplane: Dataplane,
    pub name: String,
    pub version: u32,
    pub id: u32,
    /// This is None for arrays and rings, whose entries always exist.
    pub entries: Option<u64>,
    pub capacity: u32,
    pub bytes: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LinkRow {
    pub dataplane: Dataplane,
    pub name: String,
    pub attached: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CounterRow {
    pub dataplane: Dataplane,
    pub name: String,
    pub count: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct KernelReport {
    pub maps: Vec<MapRow>,
    pub links: Vec<LinkRow>,
    pub counters: Vec<CounterRow>,
}

#[derive(Clone, Debug)]
pub struct TableUse {
    pub dataplane: Dataplane,
    pub used: u64,
    pub capacity: u64,
}

/// One line of `lbctl watch` or `lbctl events`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    pub time: String,
    /// `backend`, `vip`, `endpoint`, `pods`, `floating` or `peer`; in the history also `agent` and `drain`.
    pub kind: String,
    /// The agent has none, and nor has an endpoint whose name does not resolve. `lbctl watch` shows neither.
    pub address: Option<SocketAddr>,
    /// The new state, or `removed`, or `reset` when a backend's connections were reset.
    pub state: String,
    pub reason: Option<String>,
    /// What had been observed just before.
    pub evidence: Vec<String>,
    /// Some of the clients whose connections were reset.
    #[serde(default)]
    pub clients: Vec<String>,
}

impl Change {
    /// The time since 1970. One that cannot be read counts as the beginning.
    pub fn since_1970(&self) -> Duration {
        let time = humantime::parse_rfc3339(&self.time).unwrap_or(UNIX_EPOCH);
        time.duration_since(UNIX_EPOCH).unwrap_or_default()
    }

    pub fn now(
        kind: &'static str,
        address: impl Into<Option<SocketAddr>>,
        state: &dyn fmt::Display,
        reason: Option<String>,
    ) -> Self {
        journal::Change::new(kind, address.into(), state, reason).into()
    }
}

impl From<journal::Change> for Change {
    fn from(journal::Change { kind, address, state, reason, evidence, clients }: journal::Change) -> Self {
        let time = humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string();
        Self { time, kind: kind.into(), address, state, reason, evidence, clients }
    }
}

/// One line of JSON on the control socket. The answer is one line holding a `Result`, or a line per [`Change`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Request {
    Status,
    Flows,
    Maps,
    Watch,
    Handover,
    Rebalance(Rebalance),
    /// None ends a drain.
    Drain {
        backend: SocketAddr,
        terms: Option<Drain>,
        force: bool,
    },
}

#[test]
fn a_request_that_is_not_wholly_understood_is_refused() {
    let parse = |more| {
        serde_json::from_str::<Request>(&format!(r#"{{"drain":{{"backend":"192.0.2.11:6443","force":false{more}}}}}"#))
    };
    assert!(parse("").is_ok() && parse(r#","drain":true"#).is_err());
}
