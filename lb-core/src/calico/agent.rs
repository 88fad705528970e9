//! What an agent that keeps the ConfigMap goes by, beyond what the map holds at present.

use std::net::SocketAddr;

use super::{ConfigMap, Decision, Installation, NAME, Policy, decide, is_published};
use crate::{frontends::vip::VipStatus, model::Dataplane};

/// The VIPs that clients are meant to use, and whether the proxy serves any of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProvenVips {
    pub vips: Vec<SocketAddr>,
    pub proxied: bool,
}

impl ProvenVips {
    /// Returns None unless every VIP is ready.
    pub fn of(vips: &[VipStatus]) -> Option<Self> {
        // Where the connect hook stands in for tc, pods still use the proxy.
        let is_stand_in = |vip: &VipStatus| vip.dataplane == Dataplane::Socket && !vip.address.ip().is_loopback();
        let for_clients = || vips.iter().filter(|vip| !vip.is_optional);
        vips.iter().all(|vip| vip.ready).then(|| Self {
            vips: for_clients().map(|vip| vip.address).collect(),
            proxied: for_clients().any(|vip| vip.dataplane == Dataplane::Proxy || is_stand_in(vip)),
        })
    }
}

#[derive(Default)]
pub struct Memory {
    /// The map was deleted by `lbctl calico restore`.
    was_restored: bool,
    /// Agents with different VIPs must not overwrite each other for ever.
    has_replaced_a_peer: bool,
}

impl Memory {
    pub fn handle_map(&mut self, exists: bool, was_deleted_by_restore: bool) {
        self.was_restored = !exists && (self.was_restored || was_deleted_by_restore);
    }

    pub fn handle_write(&mut self, replaced: Option<&ConfigMap>) {
        self.has_replaced_a_peer |= replaced.is_some_and(is_published);
    }

    pub fn decide(&self, proven: ProvenVips, always: bool, calico: Installation, map: Option<&ConfigMap>) -> Decision {
        let policy = Policy { vips: proven.vips, always, create: proven.proxied, respect_restore: true };
        match decide(&policy, calico, map) {
            Decision::Write(_) if self.was_restored => {
                Decision::Fine(format!("{NAME} was restored, and is left alone"))
            }
            Decision::Write(_) if self.has_replaced_a_peer && map.is_some_and(is_published) => {
                Decision::Report(format!("agents with other VIPs also write {NAME}"))
            }
            decision => decision,
        }
    }
}
