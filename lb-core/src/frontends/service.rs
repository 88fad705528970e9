//! Protects the clients of the `kubernetes` Service, which are mostly pods.
//!
//! kube-proxy keeps the Service while every apiserver is well. The [`Netfilter`] dataplane only watches its connections,
//! and steers new ones while the [`Plan`] avoids a backend.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::SocketAddr,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::netfilter::{Failure, Netfilter, Plan, START_PATIENCE};
use crate::model::{PlanEntry, Time};

/// kube-proxy may go on choosing a backend for this long after we have seen it leave the list.
const KUBE_PROXY_LAG: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodsStatus {
    pub state: PodsState,
    pub service: Option<SocketAddr>,
    pub obstacle: Option<Obstacle>,
    /// This is empty while kube-proxy decides.
    pub steered_to: Vec<SocketAddr>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PodsState {
    Protected,
    /// The agent is starting or repairing its rules, or may have missed a connection.
    Unproven,
    #[default]
    Unprotected,
    Off,
}

impl PodsState {
    pub const ALL: [Self; 4] = [Self::Protected, Self::Unproven, Self::Unprotected, Self::Off];

    /// Whether a backend may have clients in pods that the agent will never count.
    pub fn hides_clients(self) -> bool {
        matches!(self, Self::Unprotected | Self::Off)
    }
}

impl fmt::Display for PodsState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    NoCredentials,
    DiscoveryOff,
    NoAnswerFromApi,
    /// The text is the API's answer.
    ServiceUnreadable(String),
    NoBackend,
    Dataplane(Failure),
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoCredentials => f.write_str("the agent has no credentials with which to read the Service"),
            Self::DiscoveryOff => f.write_str("with --discovery off, the Service's backends are not known"),
            Self::NoAnswerFromApi => f.write_str("the API has not told the Service's address and backends"),
            Self::ServiceUnreadable(why) => write!(f, "cannot read the Service default/kubernetes: {why}"),
            Self::NoBackend => f.write_str("the Service leads to none of the agent's backends"),
            Self::Dataplane(failure) => failure.fmt(f),
        }
    }
}

/// Whether the settings allow protection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mode {
    Auto,
    Off,
    Prevented(Obstacle),
}

pub struct Service {
    mode: Mode,
    address: Option<Result<SocketAddr, String>>,
    pub listed: BTreeSet<SocketAddr>,
    /// When each backend that has lately left the list did so.
    delisted: BTreeMap<SocketAddr, Time>,
    plan: Option<Plan>,
}

impl Service {
    pub fn new(mode: Mode) -> Self {
        Self { mode, address: None, listed: BTreeSet::new(), delisted: BTreeMap::new(), plan: None }
    }

    /// The last apiserver to stop empties the list, which says nothing about where the Service will lead next.
    pub fn handle_list(&mut self, listed: &BTreeSet<SocketAddr>, now: Time) {
        if !listed.is_empty() {
            self.delisted.extend(self.listed.difference(listed).map(|&backend| (backend, now)));
            self.delisted.retain(|backend, _| !listed.contains(backend));
            self.listed.clone_from(listed);
        }
    }

    /// An address that is known stays good while the API is away.
    pub fn handle_address(&mut self, result: Result<SocketAddr, String>) {
        if result.is_ok() || self.address().is_none() {
            self.address = Some(result);
        }
    }

    pub fn address(&self) -> Option<SocketAddr> {
        self.address.as_ref()?.as_ref().ok().copied()
    }

    /// `own` is this node's own apiserver.
    pub fn update_plan(&mut self, backends: &[PlanEntry], own: Option<SocketAddr>, now: Time) -> Option<Plan> {
        self.delisted.retain(|_, at| now < *at + KUBE_PROXY_LAG);
        let address = self.address().filter(|_| self.mode == Mode::Auto);
        self.plan = address
            .and_then(|address| Plan::for_service(address, backends, &self.listed, self.delisted.keys().copied(), own));
        self.plan.clone()
    }

    pub fn status(&self, netfilter: &Netfilter, now: Time) -> PodsStatus {
        let (state, obstacle) = match self.standing(netfilter, now) {
            Ok(state) => (state, None),
            Err(obstacle) => (PodsState::Unprotected, Some(obstacle)),
        };
        let steered_to = self.address().map(|address| netfilter.steered_to(address)).unwrap_or_default();
        PodsStatus { state, service: self.address(), obstacle, steered_to }
    }

    fn standing(&self, netfilter: &Netfilter, now: Time) -> Result<PodsState, Obstacle> {
        match (&self.mode, &self.plan, &self.address) {
            (Mode::Off, ..) => Ok(PodsState::Off),
            (Mode::Prevented(obstacle), ..) => Err(obstacle.clone()),
            (Mode::Auto, Some(plan), _) => {
                let is_proven = netfilter.standing(plan.address, now).map_err(Obstacle::Dataplane)?;
                Ok(if is_proven { PodsState::Protected } else { PodsState::Unproven })
            }
            // The first requests of a new agent may go to an apiserver that is stopping.
            _ if now < START_PATIENCE => Ok(PodsState::Unproven),
            (Mode::Auto, None, Some(Err(why))) => Err(Obstacle::ServiceUnreadable(why.clone())),
            (Mode::Auto, None, Some(Ok(_))) if !self.listed.is_empty() => Err(Obstacle::NoBackend),
            (Mode::Auto, None, _) => Err(Obstacle::NoAnswerFromApi),
        }
    }
}
