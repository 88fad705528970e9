//! What the agent tells `lbctl`, and `lbctl` prints as JSON. Fields may be added, but never renamed or removed.

use std::{fmt, net::SocketAddr, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{discovery::endpoints::Method, pool::State};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dataplane {
    Socket,
    Packet,
    Proxy,
    /// None: the floating VIP's connections go straight to the holder's own apiserver.
    Local,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum VipState {
    /// A real connect has gone through it.
    Serving,
    /// No connect has gone through it yet.
    Unproven,
    /// Another process listens on it, and gets its connections.
    Shadowed,
    /// It is left to this node's own apiserver.
    Yielded,
    Unserved,
    /// No agent runs. The kernel forwards by the last plan.
    Unattended,
}

impl VipState {
    pub const OF_AN_AGENT: [Self; 5] = [Self::Serving, Self::Unproven, Self::Shadowed, Self::Yielded, Self::Unserved];
}

impl fmt::Display for Dataplane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for VipState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// None when no agent answers, and the rest comes from the pinned maps.
    pub agent: Option<Agent>,
    pub ready: bool,
    pub vips: Vec<Vip>,
    pub backends: Vec<Backend>,
    pub floating: Option<Floating>,
    pub warnings: Vec<String>,
}

/// Who has the floating VIP. How it is forwarded is among the VIPs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Floating {
    pub address: SocketAddr,
    /// This node has it.
    pub held: bool,
    /// The MAC address that answers for it.
    pub holder: Option<String>,
    pub interface: Option<String>,
    /// Why this node cannot take part.
    pub problem: Option<String>,
}

impl Floating {
    pub fn role(&self) -> &'static str {
        if self.held { "held" } else { "standby" }
    }

    pub fn detail(&self) -> String {
        match (&self.problem, &self.interface, &self.holder) {
            (Some(problem), ..) => problem.clone(),
            (_, Some(interface), _) if self.held => format!("on {interface}"),
            (_, _, Some(holder)) => format!("{holder} has it"),
            _ => "nobody answers for it".into(),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Agent {
    pub version: String,
    pub uptime_seconds: u64,
    /// None while the API is not being followed.
    pub discovery: Option<Method>,
    /// How long ago the list of backends was last known to be current.
    pub sync_age_seconds: Option<u64>,
    pub calico: Option<String>,
    pub kubeconfig: Option<PathBuf>,
    pub cgroup: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vip {
    pub address: SocketAddr,
    pub dataplane: Dataplane,
    pub state: VipState,
    /// Why it is on the proxy, or is not simply being served.
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Backend {
    pub address: SocketAddr,
    pub state: State,
    pub connections: u64,
    pub weight: u8,
    pub reason: Option<String>,
    /// `seed`, `listed`, `cache`, or `removed` for one that only has connections left.
    pub sources: Vec<String>,
}

impl Backend {
    pub fn removed(address: SocketAddr, connections: u64) -> Self {
        let (reason, sources) = (Some("no longer in the pool".into()), vec!["removed".into()]);
        Self { address, state: State::Draining, connections, weight: 0, reason, sources }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Flow {
    pub dataplane: Dataplane,
    pub client: SocketAddr,
    /// None for a direct connection to a backend, which is tracked only to keep its ports from being taken.
    pub vip: Option<SocketAddr>,
    pub backend: SocketAddr,
    /// The client as the backend sees it.
    pub source: SocketAddr,
    pub state: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MapRow {
    pub dataplane: Dataplane,
    pub name: String,
    pub version: u32,
    pub id: u32,
    /// None for arrays and rings, whose entries always exist.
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
pub struct Kernel {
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

/// One line of `lbctl watch`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    pub time: String,
    /// `backend`, `vip` or `floating`.
    pub kind: String,
    pub address: SocketAddr,
    /// The new state, or `removed`, or `reset` when a backend's connections were reset.
    pub state: String,
    pub reason: Option<String>,
}

impl Change {
    pub fn now(kind: &str, address: SocketAddr, state: &dyn fmt::Display, reason: Option<String>) -> Self {
        let time = humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string();
        Self { time, kind: kind.into(), address, state: state.to_string(), reason }
    }
}

/// One line of JSON on the control socket. The answer is one line holding a `Result`, or a line per [`Change`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    Status,
    Flows,
    Maps,
    Watch,
    Drain { backend: SocketAddr, drain: bool },
}
