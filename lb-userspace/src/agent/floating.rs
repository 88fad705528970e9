//! Tells the floating VIP's announcer what this node can serve, and hears what has become of that.

use std::net::SocketAddr;

use lb_core::{
    election::Eligibility,
    model::{Announcement, Dataplane, MemberStatus, Time, VipState},
    pool,
    routing::{Path, Situation},
    vip::{self, VipReason, VipStatus},
};

use super::Agent;
use crate::{config::Announce, floating::FloatingReport};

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

impl Agent {
    fn own_apiservers(&self) -> impl Iterator<Item = SocketAddr> {
        let own = self.members.iter().filter(|member| member.own && member.status != MemberStatus::Removed);
        own.map(|member| member.address)
    }

    pub(super) fn update_candidacy(&mut self, vips: &[VipStatus], now: Time) {
        let (mut candidacy, own) = (self.candidacy.borrow().clone(), Vec::from_iter(self.own_apiservers()));
        for address in &mut candidacy.addresses {
            let Some(vip) = vips.iter().find(|vip| vip.address == address.vip) else { continue };
            let (plan, dataplane) = (&self.plan.borrow(), vip.dataplane);
            address.other_owner =
                self.host_state.as_ref().and_then(|host| host.address_owners.get(&vip.address.ip())).copied();
            let is_pinned = dataplane == Dataplane::Packet && self.environment.pinning.writable().is_some();
            address.ends_with_agent = dataplane != Dataplane::Local && !is_pinned;
            // While its dataplane is being loaded or changed, the node's part stays as it is.
            if vip.installed || vip.state == VipState::Unserved {
                (address.dataplane, address.eligibility) =
                    (dataplane, Eligibility::of(dataplane, vip.state, plan, own.first().copied()));
            }
            if self.config.floating.announce != Announce::L2 {
                address.route.update(&Situation { vip: vip.address, dataplane, path: path_of(vip), plan, own: &own });
            }
        }
        let mut local = candidacy.addresses.iter().filter(|address| address.dataplane == Dataplane::Local);
        self.pool.set_own_is_announced(local.any(|address| address.route.announcement != Announcement::Withdrawn), now);
        self.candidacy.send_if_modified(|current| std::mem::replace(current, candidacy.clone()) != candidacy);
    }

    /// The pool has decided that a backend's clients are better off elsewhere.
    pub(super) fn withdraw_if_own(&mut self, backend: SocketAddr) {
        if self.config.floating.announce != Announce::L2 && self.own_apiservers().any(|own| own == backend) {
            self.candidacy.send_modify(|candidacy| {
                for address in &mut candidacy.addresses {
                    address.route.handle_own_apiserver_reset(address.dataplane);
                }
            });
        }
    }

    pub(super) fn handle_floating_report(&mut self, report: FloatingReport, now: Time) {
        match report {
            FloatingReport::Status(status) => {
                // A session that is down may be back before any client has sent a segment, so that resets nobody.
                let was_held = self.floating.as_ref().is_some_and(|before| before.held);
                let is_withdrawn = status.announce != Announce::L2 && was_held && status.problem.is_none();
                let is_elsewhere = !status.held && (status.holder.is_some() || is_withdrawn);
                self.lifecycle.handle_event(vip::Event::FloatingHeldElsewhere(is_elsewhere), now);
                self.journal.record_floating(self.floating.as_ref(), &status);
                self.floating = Some(*status);
            }
            FloatingReport::HolderSilent => {
                for member in self.members.iter().filter(|member| !member.own) {
                    self.pool.handle_event(member.address, pool::Event::ConnectionTrouble, now);
                }
            }
        }
    }
}
