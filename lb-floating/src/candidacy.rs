//! What this node can offer the floating VIP's clients, as its status shows.

use std::net::SocketAddr;

use lb_core::{
    frontends::vip::{VipReason, VipStatus},
    model::{AddressOwner, Dataplane, MemberStatus, VipState},
    node::FloatingEvent,
    status::Status,
};

use crate::{
    Announcement,
    election::Eligibility,
    routing::{Path, Route, Situation},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidacy {
    /// These are in the order of `--floating-vip`.
    pub addresses: Vec<AddressState>,
    /// How often an operator has asked for a handover.
    pub handovers: u32,
    /// Routers bring the clients, and there is no election.
    is_routed: bool,
    own_apiserver_resets: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressState {
    pub vip: SocketAddr,
    pub dataplane: Dataplane,
    /// Pinned programs and an apiserver go on serving without the agent. Nothing else does.
    pub ends_with_agent: bool,
    pub other_owner: Option<AddressOwner>,
    /// An election goes by the first of these, and the other announcers by the second.
    pub eligibility: Eligibility,
    pub route: Route,
}

fn path_of(vip: &VipStatus) -> Path {
    match vip.state {
        VipState::Unserved | VipState::Shadowed => Path::Unserved,
        _ if !vip.installed => Path::Changing,
        VipState::Serving | VipState::Yielded => Path::Working,
        _ if vip.reasons.iter().any(|reason| matches!(reason, VipReason::SelfTestFailed(_) | VipReason::TableFull)) => {
            Path::FailsSelfTest
        }
        VipState::Unproven | VipState::Unattended => Path::Untested,
    }
}

impl Candidacy {
    pub fn new(vips: &[SocketAddr], is_routed: bool) -> Self {
        let address = |&vip| AddressState {
            vip,
            dataplane: Dataplane::Local,
            ends_with_agent: false,
            other_owner: None,
            eligibility: Eligibility::Ineligible,
            route: Route::default(),
        };
        Self { addresses: vips.iter().map(address).collect(), handovers: 0, is_routed, own_apiserver_resets: 0 }
    }

    /// Returns what the node must be told, if anything.
    pub fn update(&mut self, status: &Status) -> Option<FloatingEvent> {
        let in_plan = || status.backends.iter().filter(|backend| backend.member.status != MemberStatus::Removed);
        let plan: Vec<_> = in_plan().map(|backend| backend.entry.clone()).collect();
        let own: Vec<_> = in_plan().filter(|backend| backend.member.own).map(|own| own.entry.address).collect();
        let mut own_drains = in_plan().filter(|backend| backend.member.own).flat_map(|own| &own.drains);
        let is_cordoned = own_drains.any(|(_, drain)| drain.cordoned.is_some());
        let was_announced = self.announces_own_apiserver();
        let was_reset =
            std::mem::replace(&mut self.own_apiserver_resets, status.own_apiserver_resets) != self.own_apiserver_resets;
        for address in &mut self.addresses {
            let Some(vip) = status.vips.iter().find(|vip| vip.address == address.vip) else { continue };
            let dataplane = vip.dataplane;
            address.other_owner = vip.other_owner;
            address.ends_with_agent =
                dataplane != Dataplane::Local && !(dataplane == Dataplane::Packet && status.can_pin);
            // While its dataplane is being loaded or changed, the node's part stays as it is.
            if vip.installed || vip.state == VipState::Unserved {
                address.dataplane = dataplane;
                address.eligibility = Eligibility::of(dataplane, vip.state, &plan, own.first().copied());
                if is_cordoned && address.eligibility == Eligibility::Eligible {
                    address.eligibility = Eligibility::LastResort;
                }
            }
            if self.is_routed {
                address.route.update(&Situation {
                    vip: vip.address,
                    dataplane,
                    path: path_of(vip),
                    plan: &plan,
                    own: &own,
                    is_cordoned,
                });
                if was_reset {
                    address.route.handle_own_apiserver_reset(address.dataplane);
                }
            }
        }
        let is_announced = self.announces_own_apiserver();
        (is_announced != was_announced).then_some(FloatingEvent::OwnApiserverAnnounced(is_announced))
    }

    fn announces_own_apiserver(&self) -> bool {
        let mut local = self.addresses.iter().filter(|address| address.dataplane == Dataplane::Local);
        local.any(|address| address.route.announcement != Announcement::Withdrawn)
    }
}
