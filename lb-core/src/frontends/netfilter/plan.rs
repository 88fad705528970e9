//! Which backends should get the new connections to one address.

use std::{collections::BTreeSet, net::SocketAddr};

use lb_common::Tier;

use crate::model::{BackendReason, BackendState, Interception, PlanEntry};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// kube-proxy translates it for pods and the host, and we step in only to avoid a backend.
    Service,
    /// The host's connections to it always go straight to a backend.
    Endpoint,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub address: SocketAddr,
    pub target: Target,
    /// Every backend that the address may lead to.
    pub backends: Vec<SocketAddr>,
    /// The best of those. It is empty if none of them works.
    pub good: Vec<SocketAddr>,
    /// This node's own apiserver.
    pub own: Option<SocketAddr>,
}

/// A doubt that no probe has confirmed is over in milliseconds, and any pod can raise one. So it changes no rule.
fn tier(entry: &PlanEntry) -> Tier {
    let is_unconfirmed =
        matches!(entry.reason, Some(BackendReason::ConnectionTrouble | BackendReason::ConnectionFailed));
    let is_well = entry.state == BackendState::Ready || (is_unconfirmed && entry.takes_clients());
    let is_spared = entry.reason == Some(BackendReason::Rebalancing);
    if is_well && !is_spared && entry.weight > 0 { Tier::Ready } else { entry.tier }
}

impl Plan {
    /// Returns None if no entry is of the address's family.
    fn new<'a>(
        address: SocketAddr,
        target: Target,
        entries: impl Iterator<Item = &'a PlanEntry>,
        rank: fn(&PlanEntry) -> Tier,
    ) -> Option<Self> {
        let entries: Vec<_> = entries.filter(|entry| entry.address.is_ipv4() == address.is_ipv4()).collect();
        let best = entries.iter().copied().map(rank).min()?;
        let good =
            entries.iter().filter(|entry| rank(entry) == best && best <= Tier::Backup).map(|entry| entry.address);
        Some(Self {
            address,
            target,
            backends: entries.iter().map(|entry| entry.address).collect(),
            good: good.collect(),
            own: None,
        })
    }

    /// Only listed backends can be good, since a NetworkPolicy or a firewall may bar pods from any other address.
    pub fn for_service(
        address: SocketAddr,
        entries: &[PlanEntry],
        listed: &BTreeSet<SocketAddr>,
        delisted: impl Iterator<Item = SocketAddr>,
        own: Option<SocketAddr>,
    ) -> Option<Self> {
        let mut plan =
            Self::new(address, Target::Service, entries.iter().filter(|entry| listed.contains(&entry.address)), tier)?;
        plan.backends
            .extend(delisted.filter(|backend| backend.is_ipv4() == address.is_ipv4()).take(lb_common::MAX_BACKENDS));
        Some(Self { own, ..plan })
    }

    /// Unlike the Service, it follows the node's preferences. The kernel routes no packet from loopback to another machine.
    pub fn for_endpoint(Interception { address, backends, .. }: &Interception, entries: &[PlanEntry]) -> Option<Self> {
        let entries = entries.iter().filter(|entry| backends.contains(&entry.address) && !address.ip().is_loopback());
        Self::new(*address, Target::Endpoint, entries, |entry| {
            if entry.state == BackendState::Ready { entry.tier } else { tier(entry) }
        })
    }

    pub fn only_following(endpoint: SocketAddr) -> Self {
        Self { address: endpoint, target: Target::Endpoint, backends: Vec::new(), good: Vec::new(), own: None }
    }

    /// kube-proxy may choose these, and they are worse than the good ones.
    pub fn avoided(&self) -> impl Iterator<Item = SocketAddr> {
        self.backends.iter().copied().filter(|&backend| self.target == Target::Service && self.has_better_than(backend))
    }

    pub fn steers(&self) -> bool {
        self.target == Target::Endpoint || self.avoided().next().is_some()
    }

    /// Whether a client of this backend would find a better place if it were reset.
    pub fn has_better_than(&self, backend: SocketAddr) -> bool {
        !self.good.is_empty() && !self.good.contains(&backend)
    }
}
