//! Which of the Service's backends should get new connections.

use std::{collections::BTreeSet, net::SocketAddr};

use lb_common::Tier;

use crate::model::{BackendReason, BackendState, PlanEntry};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServicePlan {
    /// This is the ClusterIP and its port.
    pub address: SocketAddr,
    /// The best of the backends that the Service lists. It is empty if none of them works.
    pub good: Vec<SocketAddr>,
    /// kube-proxy may choose these, and they are worse than the good ones.
    pub avoided: Vec<SocketAddr>,
    /// This node's own apiserver.
    pub own: Option<SocketAddr>,
}

/// A doubt that no probe has confirmed is over in milliseconds, and any pod can raise one. So it changes no rule.
fn tier(entry: &PlanEntry) -> Tier {
    let is_unconfirmed =
        matches!(entry.reason, Some(BackendReason::ConnectionTrouble | BackendReason::ConnectionFailed));
    let is_well = entry.state == BackendState::Ready || (is_unconfirmed && entry.takes_clients());
    if is_well && entry.weight > 0 { Tier::Ready } else { entry.tier }
}

impl ServicePlan {
    /// Only listed backends can be good, since a NetworkPolicy or a firewall may bar pods from any other address.
    /// Returns None if the Service lists none that the agent judges.
    pub fn new(
        address: SocketAddr,
        backends: &[PlanEntry],
        listed: &BTreeSet<SocketAddr>,
        delisted: impl Iterator<Item = SocketAddr>,
        own: Option<SocketAddr>,
    ) -> Option<Self> {
        let is_of_family = |backend: &SocketAddr| backend.is_ipv4() == address.is_ipv4();
        let judged = || backends.iter().filter(|entry| listed.contains(&entry.address) && is_of_family(&entry.address));
        let best = judged().map(tier).min()?;
        let mut plan = Self { address, good: Vec::new(), avoided: Vec::new(), own };
        if best <= Tier::Backup {
            for entry in judged() {
                if tier(entry) == best { &mut plan.good } else { &mut plan.avoided }.push(entry.address);
            }
            plan.avoided.extend(delisted.filter(is_of_family).take(lb_common::MAX_BACKENDS));
        }
        Some(plan)
    }

    pub fn steers(&self) -> bool {
        !self.avoided.is_empty()
    }

    /// Whether a client of this backend would find a better one if it were reset.
    pub fn has_better_than(&self, backend: SocketAddr) -> bool {
        !self.good.is_empty() && !self.good.contains(&backend)
    }
}
