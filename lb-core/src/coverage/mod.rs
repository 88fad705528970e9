//! Which of the node's clients have failover, judged by their real connections. For each of the others it says why not.

pub mod finder;
mod survey;

use std::{fmt, net::SocketAddr};

use serde::{Deserialize, Serialize};

pub use self::survey::{Client, Ports, Role, Survey};
use crate::{
    frontends::endpoint::{EndpointStatus, Reason},
    model::{EndpointState, Member, MemberStatus},
};

/// A controller-manager and a scheduler listen on these. Both together, as root's, show a control-plane node.
pub const CONTROL_PLANE_PORTS: [u16; 2] = [10_257, 10_259];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KubeletState {
    Protected,
    Unprotected,
    /// No connection of kubelet's to an apiserver is seen.
    #[default]
    Unknown,
}

impl fmt::Display for KubeletState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Why a client has no failover.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gap {
    OwnApiserver,
    Direct,
    NotIntercepted,
    LeftAlone(Reason),
    NotYetMoved,
    Shadowed,
    Service,
    NowhereElse,
    BehindLastResort,
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
Self::OwnApiserver => f.write_str("it dials this node's own apiserver: point it at the cluster's endpoint"),
Self::Direct => f.write_str("it goes straight to one apiserver: point it at the endpoint or a VIP, or restart it if it is older than the agent"),
Self::NotIntercepted => f.write_str("the address is not intercepted: add it to --intercept, or give `auto`"),
Self::LeftAlone(reason) => write!(f, "the endpoint is left alone: {reason}"),
Self::NotYetMoved => f.write_str("its connection has not been moved from the endpoint: wait a minute, or restart it"),
Self::Shadowed => f.write_str("another process has the VIP: stop that, or intercept it in place of --vip"),
Self::Service => f.write_str("the Service is not protected here: see the line Pods"),
Self::NowhereElse => f.write_str("no other apiserver serves that address: add it to their certificates or, if it is a balancer, give them with --backend"),
Self::BehindLastResort => f.write_str("it is behind the kubeconfig's server: give the apiservers with --backend"),
}
    }
}

#[derive(Clone, Debug, Default)]
pub struct Coverage {
    pub kubelet: KubeletState,
    /// Why kubelet is not protected.
    pub reason: Option<String>,
    /// Its kubelet is not expected to be protected.
    pub is_control_plane: bool,
    pub protected: usize,
    pub unprotected: Vec<(Client, Gap)>,
}

/// Every address that is known to lead to the API, by what it is.
pub struct Addresses<'a> {
    pub members: &'a [Member],
    pub vips: &'a [SocketAddr],
    pub endpoints: &'a [EndpointStatus],
    /// In each of these, the second cannot serve the endpoint's address that is the first.
    pub unfit: Vec<(SocketAddr, SocketAddr)>,
    pub service: Option<SocketAddr>,
    /// kubelet or kube-proxy dials these.
    pub found: Vec<SocketAddr>,
    pub is_control_plane: bool,
}

impl Addresses<'_> {
    /// Returns None for a connection that is no client's of the API, and Some(None) for a protected one.
    fn judge(&self, client: &Client) -> Option<Option<Gap>> {
        let dialled = client.dialled;
        let member = |address| self.members.iter().find(|member| member.address == address);
        if let Some(backend) = client.carried_to {
            // One that is down or drained counts, since it is expected back.
            let can_serve = |member: &&Member| {
                let is_apiserver = !matches!(member.status, MemberStatus::Removed | MemberStatus::KubeconfigServer);
                is_apiserver && !self.unfit.contains(&(dialled, member.address))
            };
            return Some(match member(backend) {
                Some(Member { status: MemberStatus::KubeconfigServer, .. }) => Some(Gap::BehindLastResort),
                _ => (self.members.iter().filter(can_serve).count() < 2).then_some(Gap::NowhereElse),
            });
        }
        let endpoint = self.endpoints.iter().find(|endpoint| endpoint.address == Some(dialled));
        let is_known = endpoint.is_some() || self.vips.contains(&dialled) || self.found.contains(&dialled);
        let is_own = member(dialled).is_some_and(|member| member.own)
            || (is_known && self.is_control_plane && dialled.ip().is_loopback());
        let gap = match endpoint {
            // An apiserver calls itself, and a balancer calls its backends.
            _ if client.is_server && if is_own { client.role == Role::Other } else { member(dialled).is_some() } => {
                return None;
            }
            _ if is_own => Gap::OwnApiserver,
            _ if self.vips.contains(&dialled) => Gap::Shadowed,
            Some(EndpointStatus { state: EndpointState::Intercepted | EndpointState::Unproven, .. }) => {
                Gap::NotYetMoved
            }
            Some(EndpointStatus { reason: Some(reason), .. }) => Gap::LeftAlone(reason.clone()),
            _ if self.service == Some(dialled) => Gap::Service,
            _ if member(dialled).is_some_and(|member| member.status != MemberStatus::KubeconfigServer) => Gap::Direct,
            _ if is_known || member(dialled).is_some() => Gap::NotIntercepted,
            _ => return None,
        };
        Some(Some(gap))
    }

    pub fn coverage(&self, survey: &Result<Survey, String>) -> Coverage {
        let mut coverage = Coverage { is_control_plane: self.is_control_plane, ..Coverage::default() };
        let mut is_kubelet_seen = false;
        for client in survey.iter().flat_map(|survey| &survey.clients) {
            let Some(gap) = self.judge(client) else { continue };
            is_kubelet_seen |= client.role == Role::Kubelet;
            match gap {
                Some(gap) => coverage.unprotected.push((client.clone(), gap)),
                None => coverage.protected += 1,
            }
        }
        let of_kubelet = coverage.unprotected.iter().find(|(client, _)| client.role == Role::Kubelet);
        (coverage.kubelet, coverage.reason) = match (of_kubelet, survey) {
            (Some((client, gap)), _) => {
                (KubeletState::Unprotected, Some(format!("it is connected to {}, and {gap}", client.dialled)))
            }
            _ if is_kubelet_seen => (KubeletState::Protected, None),
            (_, Err(why)) => (KubeletState::Unknown, Some(why.clone())),
            (_, Ok(Survey { has_kubelet: false, .. })) => {
                (KubeletState::Unknown, Some("no kubelet listens on this node".into()))
            }
            (_, Ok(_)) => (KubeletState::Unknown, Some(NO_CONNECTION.into())),
        };
        coverage
    }
}

const NO_CONNECTION: &str =
    "it has no connection that is seen to reach an apiserver; its endpoint may be down, or terminate TLS";
