//! Whether this node should hold the floating VIP, given what it can serve.

use std::net::SocketAddr;

use lb_core::model::{BackendState, Dataplane, PlanEntry, VipState};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Eligibility {
    /// It has a working backend for the address's clients.
    Eligible,
    /// It has none, as during `kubeadm init` or an outage of etcd, or it is cordoned. It has the address only while no node is eligible.
    LastResort,
    /// It does not claim the address, but keeps it for a while.
    KeepOnly,
    #[default]
    Ineligible,
}

impl Eligibility {
    /// `dataplane` and `state` are the floating VIP's, and `own` is this node's own apiserver.
    pub fn of(dataplane: Dataplane, state: VipState, plan: &[PlanEntry], own: Option<SocketAddr>) -> Self {
        let is_served = !matches!(state, VipState::Unserved | VipState::Shadowed);
        if dataplane != Dataplane::Local {
            return match (is_served, plan.iter().any(PlanEntry::works)) {
                (true, true) => Self::Eligible,
                (true, false) => Self::LastResort,
                (false, _) => Self::Ineligible,
            };
        }
        let another_is_ready =
            plan.iter().any(|entry| Some(entry.address) != own && entry.state == BackendState::Ready);
        match plan.iter().find(|entry| Some(entry.address) == own) {
            Some(own) if is_served && own.works() && own.state != BackendState::Draining => Self::Eligible,
            _ if !another_is_ready => Self::LastResort,
            Some(own) if is_served && matches!(own.state, BackendState::Unready | BackendState::Suspect) => {
                Self::KeepOnly
            }
            _ => Self::Ineligible,
        }
    }

    /// One node holds both addresses of a pair. Where no node can serve both, one that serves either still must.
    pub fn with(self, other: Self) -> Self {
        match (self, other) {
            _ if self == other => self,
            (Self::Eligible | Self::LastResort, _) | (_, Self::Eligible | Self::LastResort) => Self::LastResort,
            _ => Self::KeepOnly,
        }
    }
}

#[test]
fn a_node_that_serves_half_of_a_pair_holds_it_only_while_none_serves_both() {
    use Eligibility::*;
    for (one, other, both) in [
        (Eligible, Eligible, Eligible),
        (Eligible, Ineligible, LastResort),
        (Eligible, KeepOnly, LastResort),
        (LastResort, Ineligible, LastResort),
        (KeepOnly, Ineligible, KeepOnly),
        (Ineligible, Ineligible, Ineligible),
    ] {
        assert_eq!([one.with(other), other.with(one)], [both; 2]);
    }
}
