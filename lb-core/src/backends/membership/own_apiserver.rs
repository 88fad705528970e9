//! Learns how this node's own apiserver listens while it does, and remembers that for while it restarts.

use std::{net::SocketAddr, time::Duration};

use tracing::debug;

use super::{Membership, event::Locality};
use crate::model::{BackendState, Binding, MemberStatus, OwnApiserver, address::covers};

/// This is longer than kubelet's longest back-off, so an apiserver in a crash loop keeps its port.
const EXPECTED_FOR: Duration = Duration::from_secs(600);

impl Membership {
    /// The apiserver on this node, unless there is none or an operator has said that it is not coming back.
    pub fn own_apiserver(&self) -> Option<OwnApiserver> {
        let (address, binding) = (self.own_address()?, self.cache.own_apiserver);
        (binding != Binding::Removed).then(|| OwnApiserver { address, binding, expected: self.is_expected(address) })
    }

    fn own_address(&self) -> Option<SocketAddr> {
        let own = self.members.iter().filter(|member| member.own && member.status != MemberStatus::Removed);
        own.map(|member| member.address).max_by_key(|&address| self.is_expected(address))
    }

    fn is_expected(&self, address: SocketAddr) -> bool {
        let lately_listed = self.cache.backends.get(&address).is_some_and(|&age| age < EXPECTED_FOR.as_secs());
        lately_listed || self.is_seed(address)
    }

    pub(super) fn update_binding(&mut self) {
        let binding = match self.own_address() {
            Some(own) => self.observed_binding(own).unwrap_or(self.cache.own_apiserver),
            None if self.surely_has_no_apiserver() => Binding::Unknown,
            None => self.cache.own_apiserver,
        };
        if std::mem::replace(&mut self.cache.own_apiserver, binding) != binding {
            debug!(backend = ?self.own_address(), ?binding, "learnt how this node's apiserver listens");
        }
    }

    fn observed_binding(&self, own: SocketAddr) -> Option<Binding> {
        let listeners = self.listeners.as_ref()?;
        match listeners.iter().find(|&&bound| covers(bound, own)) {
            Some(bound) if bound.ip().is_unspecified() => Some(Binding::Loopback),
            Some(_) => Some(Binding::Specific),
            None => {
                // The cluster lists this apiserver, so it is running, but its listed address refuses connections.
                let is_elsewhere = self.is_listed(own) && self.states.get(&own) == Some(&BackendState::Refusing);
                let on_loopback = listeners.iter().any(|bound| bound.port() == own.port() && bound.ip().is_loopback());
                (self.cache.own_apiserver == Binding::Unknown && is_elsewhere && on_loopback)
                    .then_some(Binding::Loopback)
            }
        }
    }

    /// A node that has no address yet, or whose routes cannot be read, also seems to have no apiserver of its own.
    fn surely_has_no_apiserver(&self) -> bool {
        let is_routed = |address: SocketAddr| self.localities.get(&address.ip()) == Some(&Locality::Routed);
        let knows_everyone = !self.members.is_empty() && self.seeds.values().all(Option::is_some);
        // With two interfaces, a default route can arrive before the address that the drained apiserver had.
        let may_be_drained =
            self.cache.own_apiserver == Binding::Removed && self.members.iter().any(|member| member.drained);
        knows_everyone && !may_be_drained && self.members.iter().all(|member| is_routed(member.address))
    }

    /// Draining this node's apiserver while it does not run says that it is not coming back.
    pub(super) fn handle_own_drain(&mut self, own: SocketAddr, drain: bool) {
        let is_stopped = match &self.listeners {
            Some(listeners) => !listeners.iter().any(|&bound| covers(bound, own)),
            None => self.states.get(&own) == Some(&BackendState::Refusing),
        };
        if drain && is_stopped {
            self.cache.own_apiserver = Binding::Removed;
        } else if !drain && self.cache.own_apiserver == Binding::Removed {
            self.cache.own_apiserver = Binding::Unknown;
        }
    }
}
