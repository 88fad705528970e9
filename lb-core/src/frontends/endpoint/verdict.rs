//! Whether one address is intercepted, and with which backends.

use std::net::SocketAddr;

use super::{
    AUTO, Interceptor, Reason, TrackedEndpoint, certificates::Balancer, host_of, is_ready, is_unprobed, may_be_ready,
};
use crate::model::Dataplane;

pub(super) enum Verdict {
    /// An answer that would decide it is on its way.
    Pending,
    Intercept(Vec<SocketAddr>),
    Leave(Reason),
}

impl Interceptor {
    fn is_one_of_several_apiservers(&self, address: SocketAddr) -> bool {
        self.plan.len() > 1
            && self.plan.iter().any(|entry| entry.address == address)
            && self.evidence.only_listed != Some(address)
    }

    /// A connection straight to an apiserver may be left from an earlier hook, so kubelet's word needs a second.
    fn is_named(&self, address: SocketAddr) -> bool {
        self.having(address).any(|endpoint| {
            endpoint.is_named() || (endpoint.given.is_some() && self.evidence.kubelet_dials == [address].into())
        })
    }

    /// Why an address is left alone, whatever the certificates say.
    pub(super) fn obstacle(&self, address: SocketAddr) -> Option<Reason> {
        if self.vips.contains(&address) {
            Some(Reason::Vip)
        } else if address.ip().is_loopback() && self.evidence.is_control_plane {
            Some(Reason::LoopbackOfControlPlane)
        } else if self.own_apiserver == Some(address) {
            // An apiserver that binds only this address calls itself there, and that must never reach a peer.
            Some(Reason::OwnApiserver)
        } else if self.served_here.contains(&address.ip()) && !address.ip().is_loopback() {
            Some(Reason::ServedHere)
        } else if self.is_one_of_several_apiservers(address) && !self.is_named(address) {
            Some(Reason::OneOfSeveral)
        } else if self.addresses().iter().skip(self.capacity()).any(|&late| late == address) {
            Some(Reason::TooMany { limit: self.capacity() })
        } else {
            let candidates = self.backends(may_be_ready);
            if candidates.is_empty() {
                return Some(Reason::NoReadyBackend);
            }
            let can_forward = candidates.into_iter().any(|backend| Dataplane::Socket.can_forward(address, backend));
            (!can_forward).then_some(Reason::NoBackendOfFamily)
        }
    }

    /// The hook cannot tell which name was dialled, so every endpoint that has the address must allow it.
    pub(super) fn verdict(&self, address: SocketAddr) -> Verdict {
        if let Some(reason) = self.obstacle(address) {
            return Verdict::Leave(reason);
        }
        let mut backends =
            self.backends(|entry| is_ready(entry) && Dataplane::Socket.can_forward(address, entry.address));
        // Where the apiservers advertise their balancer, that is no place to send its own clients.
        if self.evidence.only_listed == Some(address) && backends.iter().any(|&other| other != address) {
            backends.retain(|&other| other != address);
        }
        if self.having(address).next().is_none() {
            return Verdict::Pending;
        }
        for TrackedEndpoint { lookup, certificates, .. } in self.having(address) {
            let awaited = self.backends(|entry| entry.works() || is_unprobed(entry));
            let are_all_checked = awaited.into_iter().all(|backend| certificates.is_checked(backend));
            let has_read_any = backends.iter().any(|&backend| certificates.certificate(backend).is_some());
            backends.retain(|&backend| certificates.certificate(backend).is_some_and(|shown| shown.names_endpoint));
            let is_supervisor = certificates.certificate(address).is_some_and(|shown| shown.is_of_supervisor);
            let reason = match certificates.balancer(address) {
                Balancer::Unchecked => return Verdict::Pending,
                // A port of loopback that nothing has yet may be meant for this node's own apiserver.
                Balancer::Silent
                    if address.ip().is_loopback() && !self.interceptions.iter().any(|each| each.address == address) =>
                {
                    return Verdict::Leave(Reason::NeverAnswered);
                }
                Balancer::RoutesByName(name) => return Verdict::Leave(Reason::RoutesByName(name)),
                _ if is_supervisor && self.is_one_of_several_apiservers(address) => {
                    return Verdict::Leave(Reason::Supervisor);
                }
                Balancer::TerminatesTls if has_read_any => Reason::TerminatesTls,
                _ if !backends.is_empty() => continue,
                _ if !has_read_any => Reason::NoCertificate,
                _ => Reason::NotNamed { host: host_of(lookup).cloned().unwrap_or_default() },
            };
            return if are_all_checked { Verdict::Leave(reason) } else { Verdict::Pending };
        }
        Verdict::Intercept(backends)
    }

    /// Whether `auto` has found its endpoint by evidence, while `cluster-info` is missing or names one apiserver.
    pub(super) fn is_superseded(&self, endpoint: &TrackedEndpoint) -> bool {
        let is_no_endpoint =
            |&address: &SocketAddr| self.is_one_of_several_apiservers(address) && !self.is_named(address);
        endpoint.given.as_deref() == Some(AUTO)
            && !self.evidence.found.is_empty()
            && endpoint.addresses().iter().all(is_no_endpoint)
    }
}
