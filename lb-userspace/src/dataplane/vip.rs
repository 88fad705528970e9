//! Which dataplane serves a VIP, and what is known about its path. No I/O happens here.

use std::net::SocketAddr;

use crate::{
    config::{DataplaneChoice, Forward},
    discovery::cache::Binding,
    pool::Entry,
    report::{self, Dataplane, VipState},
};

/// This node's own apiserver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OwnApiserver {
    pub port: u16,
    pub binding: Binding,
    /// It is a seed, or was listed lately.
    pub expected: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Proof {
    Wanted,
    /// Connecting to this address: the VIP, or a spare port beside it.
    Running(SocketAddr),
    /// To be tried again at the next tick.
    Failed(Option<String>),
    Passed,
}

#[derive(Clone, Debug)]
pub struct Vip {
    pub address: SocketAddr,
    /// Set for the floating VIP.
    pub floating: Option<Forward>,
    pub dataplane: Dataplane,
    /// Why it is on the proxy.
    pub fallback: Option<String>,
    /// Why eBPF cannot serve it, for as long as this process lives.
    pub failure: Option<String>,
    /// Why nothing serves it just now.
    pub obstacle: Option<String>,
    pub yielded: bool,
    pub shadowed: bool,
    pub proof: Proof,
    /// Its last self-test found the path broken.
    pub failed_before: bool,
    /// The apiservers' certificates do not name it.
    pub unnamed: bool,
}

impl Vip {
    pub fn new(address: SocketAddr, floating: Option<Forward>) -> Self {
        let dataplane = Self::native(address);
        let (fallback, failure, obstacle) = (None, None, None);
        Self {
            address,
            floating,
            dataplane,
            fallback,
            failure,
            obstacle,
            yielded: false,
            shadowed: false,
            proof: Proof::Wanted,
            failed_before: false,
            unnamed: false,
        }
    }

    pub fn native(address: SocketAddr) -> Dataplane {
        if address.ip().is_loopback() { Dataplane::Socket } else { Dataplane::Packet }
    }

    /// Whether its dataplane can send it to a backend. Only the proxy, and an IPv6 socket, can change the family.
    pub fn can_use(&self, dataplane: Dataplane, backend: SocketAddr) -> bool {
        match dataplane {
            Dataplane::Proxy | Dataplane::Local => true,
            Dataplane::Socket if self.address.is_ipv6() => true,
            // A translated packet for loopback would be a martian.
            Dataplane::Packet if backend.ip().is_loopback() => false,
            _ => backend.is_ipv4() == self.address.is_ipv4(),
        }
    }

    /// `neighbour` is a reason to keep off the cgroup's hooks.
    pub fn assign(
        &mut self,
        choice: DataplaneChoice,
        plan: &[Entry],
        own: Option<OwnApiserver>,
        neighbour: Option<&str>,
    ) {
        let native = Self::native(self.address);
        let usable = || plan.iter().filter(|entry| self.can_use(native, entry.address));
        let others_work = plan.iter().any(Entry::works);
        let no_family =
            !plan.is_empty() && (usable().count() == 0 || (others_work && usable().all(|entry| !entry.plausible)));
        let family = no_family
            .then(|| format!("no backend is reachable over IPv{}", if self.address.is_ipv4() { 4 } else { 6 }));
        let neighbour = neighbour.filter(|_| native == Dataplane::Socket).map(String::from);
        let before = self.dataplane;
        (self.dataplane, self.fallback, self.obstacle) = match choice {
            DataplaneChoice::Proxy => (Dataplane::Proxy, None, None),
            DataplaneChoice::Ebpf => {
                (native, None, family.map(|why| format!("{why}, and only the proxy can change the family")))
            }
            DataplaneChoice::Auto => match self.failure.clone().or(family).or(neighbour) {
                Some(why) => (Dataplane::Proxy, Some(why), None),
                None => (native, None, None),
            },
        };
        // An apiserver that is yet to start here will want its port on every address.
        let port_is_taken = plan.iter().any(|entry| entry.address.port() == self.address.port())
            && own.is_none_or(|own| own.binding != Binding::Specific);
        if self.floating == Some(Forward::Local) {
            (self.dataplane, self.fallback, self.obstacle) = (Dataplane::Local, None, None);
        } else if self.floating.is_some() && self.dataplane == Dataplane::Proxy && port_is_taken {
            let why = "the proxy cannot share the apiserver's port, so it forwards as with --forward local";
            self.dataplane = Dataplane::Local;
            self.fallback = Some(self.fallback.take().map_or(why.into(), |cause| format!("{why}; {cause}")));
        }
        if plan.is_empty() {
            self.obstacle = Some("no backend is known".into());
        }
        if self.dataplane != before {
            self.proof = if self.dataplane == Dataplane::Local { Proof::Passed } else { Proof::Wanted };
            self.shadowed = false;
        }
        // A listener in the way would stop the apiserver from ever starting again, so the proxy yields even when in
        // doubt, and however long that apiserver has been down.
        self.yielded =
            own.filter(|own| own.port == self.address.port()).is_some_and(|own| match (self.dataplane, own.binding) {
                (Dataplane::Proxy, binding) => {
                    binding == Binding::Loopback || (binding == Binding::Unknown && own.expected)
                }
                (Dataplane::Socket, binding) => binding == Binding::Loopback && own.expected,
                (Dataplane::Packet | Dataplane::Local, _) => false,
            });
    }

    /// The spare port on which it is proving its path.
    pub fn spare(&self) -> Option<SocketAddr> {
        if let Proof::Running(target) = self.proof {
            Some(target).filter(|&target| target != self.address)
        } else {
            None
        }
    }

    pub fn is_ready(&self) -> bool {
        self.proof == Proof::Passed && self.obstacle.is_none()
    }

    pub fn report(&self) -> report::Vip {
        let (state, detail) = match &self.proof {
            _ if self.obstacle.is_some() => (VipState::Unserved, self.obstacle.as_deref()),
            _ if self.yielded => (VipState::Yielded, Some("this node's own apiserver has the port")),
            _ if self.shadowed => (VipState::Shadowed, Some("another process listens on it")),
            Proof::Passed => (VipState::Serving, None),
            Proof::Failed(why) => (VipState::Unproven, why.as_deref()),
            Proof::Wanted | Proof::Running(_) => (VipState::Unproven, None),
        };
        let reasons: Vec<_> = detail.into_iter().chain(self.fallback.as_deref()).collect();
        let reason = (!reasons.is_empty()).then(|| reasons.join("; "));
        report::Vip { address: self.address, dataplane: self.dataplane, state, reason }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assigned(vip: &str, backend: &str, choice: DataplaneChoice, own: Option<Binding>) -> Vip {
        let mut vip = Vip::new(vip.parse().unwrap(), None);
        let own = own.map(|binding| OwnApiserver { port: 6443, binding, expected: true });
        vip.assign(choice, &[Entry::ready(backend.parse().unwrap())], own, None);
        vip
    }

    #[test]
    fn only_pairs_that_ebpf_cannot_join_go_to_the_proxy() {
        let (v4, v6) = ("192.0.2.11:6443", "[2001:db8::11]:6443");
        for (vip, backend, expected) in [
            ("127.0.0.1:6443", v4, Dataplane::Socket),
            ("[::1]:6443", v4, Dataplane::Socket),
            ("127.0.0.1:6443", v6, Dataplane::Proxy),
            ("198.51.100.1:6443", v4, Dataplane::Packet),
            ("198.51.100.1:6443", v6, Dataplane::Proxy),
            ("[2001:db8:1::1]:6443", v4, Dataplane::Proxy),
        ] {
            assert_eq!(assigned(vip, backend, DataplaneChoice::Auto, None).dataplane, expected, "{vip} to {backend}");
            let unserved = assigned(vip, backend, DataplaneChoice::Ebpf, None).report().state == VipState::Unserved;
            assert_eq!(unserved, expected == Dataplane::Proxy);
        }
    }

    #[test]
    fn in_doubt_the_proxy_yields_and_the_hook_does_not() {
        let yields = |choice, binding| assigned("127.0.0.1:6443", "192.0.2.11:6443", choice, Some(binding)).yielded;
        let bindings = [Binding::Unknown, Binding::Loopback, Binding::Specific];
        assert_eq!(bindings.map(|binding| yields(DataplaneChoice::Proxy, binding)), [true, true, false]);
        assert_eq!(bindings.map(|binding| yields(DataplaneChoice::Auto, binding)), [false, true, false]);
    }

    #[test]
    fn the_proxy_keeps_the_port_free_for_an_apiserver_that_has_long_been_down() {
        let plan = [Entry::ready("192.0.2.11:6443".parse().unwrap())];
        let own = OwnApiserver { port: 6443, binding: Binding::Loopback, expected: false };
        for (choice, expected) in [(DataplaneChoice::Proxy, true), (DataplaneChoice::Auto, false)] {
            let mut vip = Vip::new("127.0.0.1:6443".parse().unwrap(), None);
            vip.assign(choice, &plan, Some(own), None);
            assert_eq!(vip.yielded, expected);
        }
    }
}
