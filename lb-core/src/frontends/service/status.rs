//! Whether the Service's clients are protected, and if not, why.

use std::{fmt, net::SocketAddr};

use serde::{Deserialize, Serialize};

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
    NotTranslated,
    /// This is the name of a CNI.
    TranslatedBy(&'static str),
    /// The text says what the kernel refused, and what that needs.
    Kernel(String),
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoCredentials => f.write_str("the agent has no credentials with which to read the Service"),
            Self::DiscoveryOff => f.write_str("with --discovery off, the Service's backends are not known"),
            Self::NoAnswerFromApi => f.write_str("the API has not told the Service's address and backends"),
            Self::ServiceUnreadable(why) => write!(f, "cannot read the Service default/kubernetes: {why}"),
            Self::NoBackend => f.write_str("the Service leads to none of the agent's backends"),
            Self::NotTranslated => f.write_str("nothing in netfilter translates the Service, as kube-proxy would"),
            Self::TranslatedBy(cni) => write!(f, "{cni} translates Services for pods itself, outside netfilter"),
            Self::Kernel(why) => f.write_str(why),
        }
    }
}
