//! Backends, as membership describes them and as the pool ranks them.

use std::{fmt, net::SocketAddr};

use lb_common::{FULL_WEIGHT, Tier};
use serde::{Deserialize, Serialize};

use super::BackendReason;

/// An address that membership has put in the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Member {
    pub address: SocketAddr,
    /// It is this node's own apiserver.
    pub own: bool,
    pub status: MemberStatus,
    /// An operator has drained it.
    pub drained: bool,
}

/// Why an address is in the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemberStatus {
    /// It is a seed, or the cluster lists it, or the cluster did when it was last asked.
    Current,
    /// The cluster listed it once, and no longer does.
    Unlisted,
    /// Only the kubeconfig names it, while other backends are known. It may be a balancer in front of those.
    KubeconfigServer,
    /// Only the plan that an earlier agent left in the kernel names it.
    Inherited,
    /// It was a seed until the settings were reloaded, and no other backend has been ready since.
    FormerSeed,
    /// It gets no new connections. It is watched for the sake of those that it still has.
    Removed,
}

/// The variants are in order of precedence. Their values are stored in the pinned plan, so only append.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendState {
    Dead,
    Refusing,
    Unready,
    Draining,
    Suspect,
    Ready,
}

impl BackendState {
    pub const ALL: [Self; 6] = [Self::Dead, Self::Refusing, Self::Unready, Self::Draining, Self::Suspect, Self::Ready];

    pub fn is_down(self) -> bool {
        matches!(self, Self::Dead | Self::Refusing | Self::Unready)
    }
}

impl fmt::Display for BackendState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One backend's line in the plan, which is the list by which every dataplane chooses a backend.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlanEntry {
    pub address: SocketAddr,
    pub state: BackendState,
    pub reason: Option<BackendReason>,
    pub tier: Tier,
    /// Zero keeps every connection away, whatever the tier.
    pub weight: u8,
    /// A probe has reached it at some time, or none has yet had the chance.
    pub may_be_reachable: bool,
}

impl PlanEntry {
    pub fn ready(address: SocketAddr) -> Self {
        let (state, tier) = (BackendState::Ready, Tier::Ready);
        Self { address, state, reason: None, tier, weight: FULL_WEIGHT, may_be_reachable: true }
    }

    /// Whether it gets new connections for being well, and not for want of a better backend.
    pub fn takes_clients(&self) -> bool {
        self.tier <= Tier::Suspect
    }

    /// Whether it serves requests, as far as we know.
    pub fn works(&self) -> bool {
        self.tier <= Tier::Backup
    }

    /// Whether it would be ready if it were not drained.
    pub fn is_only_drained(&self) -> bool {
        self.tier == Tier::Backup && self.reason == Some(BackendReason::Drained)
    }

    /// Whether it accepts connections, as far as we know.
    pub fn answers(&self) -> bool {
        self.tier <= Tier::Answering
    }
}

/// How this node's own apiserver was last seen to listen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Binding {
    #[default]
    Unknown,
    /// It listens on the wildcard or on loopback, where it takes a loopback VIP's connections itself.
    Loopback,
    /// It listens on the node's own address alone.
    Specific,
    /// It was drained while it did not run, which is how an operator says that it is not coming back.
    Removed,
}

/// The apiserver that runs on this node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OwnApiserver {
    pub address: SocketAddr,
    pub binding: Binding,
    /// It is a seed, or was listed lately.
    pub expected: bool,
}
