//! One VIP: which dataplane serves it, and why.
//!
//! ```text
//!            load fails, path breaks, no backend of its family, Cilium
//!   Ebpf ──────────────────────────────────────────────────────────────► Fallback
//!     ▲                                                                     │
//!     └────────────── eBPF is tried again, and takes the VIP ◄──────────────┘
//! ```

use std::{fmt, net::SocketAddr};

use super::{
    clients::{ClientFailure, FailingClients},
    connect_hook::ConnectHook,
    dataplane_state::{DataplaneState, DataplaneStates},
    event::ActionId,
    input::{CiliumNeeds, DataplaneChoice, HostView, VipKind},
    layout::{Failure, FailureKind, Problem, ROOT, UserId},
    self_test::SelfTestState,
};
use crate::model::{AddressOwner, Binding, Dataplane, PlanEntry, Time};

/// A listener of one of these users is a person's, such as `ssh -L`, and not a balancer that will come back.
const LOGIN_USERS: std::ops::RangeInclusive<UserId> = 1000..=60_000;

/// Everything that a VIP's decisions depend on, apart from its own state.
pub struct Context<'a> {
    pub choice: DataplaneChoice,
    pub plan: &'a [PlanEntry],
    pub host: &'a HostView,
    pub dataplanes: &'a DataplaneStates,
}

impl Context<'_> {
    /// Whether the connect hook for an address must be left to Cilium.
    pub fn cilium_needs_hook_of(&self, address: SocketAddr) -> bool {
        match self.host.cilium {
            CiliumNeeds::Nothing => false,
            CiliumNeeds::EveryHook => self.choice == DataplaneChoice::Auto,
            CiliumNeeds::SomeHooks { ipv6_connect, .. } => ipv6_connect && address.is_ipv6(),
        }
    }
}

#[derive(Debug)]
pub struct Vip {
    pub address: SocketAddr,
    pub kind: VipKind,
    pub mode: Mode,
    /// This is about the dataplane that serves the VIP now.
    pub test: SelfTestState,
    /// How often eBPF has failed this VIP, with no long good spell in between.
    pub recent_failures: u32,
    pub failing_clients: FailingClients,
    /// While tc cannot serve the VIP, the connect hook takes the host's connections ahead of the proxy.
    pub hook: Option<ConnectHook>,
    /// It was added while the agent ran, so its failure must not end the agent.
    pub is_reloaded: bool,
    /// The proxy has found another program on its port, which may want the port back after a restart.
    pub has_found_port_taken: bool,
    /// Another VIP on the same address has fallen back, and the address on the node takes every port.
    pub is_displaced: bool,
}

#[derive(Debug)]
pub enum Mode {
    Ebpf {
        since: Time,
    },
    /// The operator wants the proxy, or a floating VIP is not masqueraded.
    Chosen {
        handed_over: bool,
    },
    Fallback(Fallback),
}

/// eBPF cannot serve the VIP for now.
#[derive(Debug)]
pub struct Fallback {
    pub cause: Cause,
    /// eBPF keeps the VIP until the fallback is in place.
    pub handed_over: bool,
    pub next_try: NextTry,
}

/// The steps back to eBPF. The fallback goes on serving during all of them.
#[derive(Debug)]
pub enum NextTry {
    At(Time),
    /// A loopback VIP's path is tested on a spare port.
    Testing {
        port: u16,
        test: SelfTestState,
    },
    /// Any other VIP cannot be tested while its address is on the node, so it waits until nobody uses the fallback.
    Counting(ActionId),
    /// eBPF is being given the VIP.
    Loading,
    /// Loading takes time, in which the fallback may have been given a connection.
    Recounting(ActionId),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    Failed(Failure),
    PathBroken { dataplane: Dataplane, why: String },
    ClientFails(ClientFailure),
    NoBackendOfFamily { ipv4: bool },
    Cilium,
    HiddenPins,
    SharedWithService,
    SharedWithFallback,
}

impl Cause {
    /// Whether eBPF is unlikely to work until an operator changes something.
    pub fn is_lasting(&self) -> bool {
        matches!(self, Self::Failed(Failure { kind: FailureKind::Lasting, .. }))
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed(failure) => f.write_str(&failure.message),
            Self::PathBroken { dataplane: Dataplane::Socket, why } => {
                write!(f, "{why}; --cgroup must name the host's root cgroup, which holds this process too")
            }
            Self::PathBroken { why, .. } => {
                write!(
                    f,
                    "{why}; look for a firewall rule, a routing rule or another program that takes the VIP's packets"
                )
            }
            Self::ClientFails(failure) => failure.fmt(f),
            Self::NoBackendOfFamily { ipv4 } => {
                write!(f, "no backend is reachable over IPv{}", if *ipv4 { 4 } else { 6 })
            }
            Self::Cilium => f.write_str(
                "Cilium is here without a socket balancer for this family, and may not start beside a connect hook",
            ),
            Self::SharedWithService => f.write_str(
                "kube-proxy has put this IPv6 address on the node for a Service, where eBPF cannot serve it",
            ),
            Self::SharedWithFallback => f.write_str("another VIP on the same address cannot use eBPF"),
            Self::HiddenPins => f.write_str(
                "an earlier agent's eBPF programs are still attached, but their pins are hidden, probably by a second \
                 bpffs mounted over the first; unmount that and restart the agent, or reboot",
            ),
        }
    }
}

impl Vip {
    pub fn new(address: SocketAddr, kind: VipKind, choice: DataplaneChoice) -> Self {
        let (mode, dataplane) = match (kind, choice) {
            (VipKind::FloatingLocal, _) => (Mode::Chosen { handed_over: false }, Dataplane::Local),
            (VipKind::FloatingAuto, _) | (_, DataplaneChoice::Proxy) => {
                (Mode::Chosen { handed_over: false }, Dataplane::Proxy)
            }
            _ => (Mode::Ebpf { since: Time::ZERO }, Dataplane::ebpf_for(address)),
        };
        let (test, failing_clients) = (SelfTestState::new(dataplane), FailingClients::default());
        Self {
            address,
            kind,
            mode,
            test,
            recent_failures: 0,
            failing_clients,
            hook: None,
            is_reloaded: false,
            has_found_port_taken: false,
            is_displaced: false,
        }
    }

    pub fn ebpf(&self) -> Dataplane {
        Dataplane::ebpf_for(self.address)
    }

    pub fn ebpf_state<'a>(&self, context: &Context<'a>) -> &'a DataplaneState {
        context.dataplanes.get(self.ebpf())
    }

    pub fn is_floating(&self) -> bool {
        matches!(self.kind, VipKind::FloatingAuto | VipKind::FloatingMasquerade | VipKind::FloatingLocal)
    }

    /// Whether the proxy must put the address on the node. A floating VIP's announcer does that itself.
    pub fn is_routed(&self) -> bool {
        !self.address.ip().is_loopback() && !self.is_floating()
    }

    /// The dataplane that gets the VIP's new connections.
    pub fn dataplane(&self, context: &Context) -> Dataplane {
        // An apiserver that is yet to start here will want its port on every address.
        let apiserver_has_port = context.plan.iter().any(|entry| entry.address.port() == self.address.port())
            && context.host.own_apiserver.is_none_or(|own| own.binding != Binding::Specific);
        match (&self.mode, self.kind) {
            (Mode::Ebpf { .. }, _) => self.ebpf(),
            (_, VipKind::FloatingLocal) => Dataplane::Local,
            (_, VipKind::FloatingMasquerade) if apiserver_has_port => Dataplane::Local,
            (_, VipKind::FloatingAuto) if self.own_apiserver_can_serve(context) => Dataplane::Local,
            _ => Dataplane::Proxy,
        }
    }

    /// Whether this node's own apiserver listens on the VIP's port of every address, or will once it has started.
    fn own_apiserver_can_serve(&self, context: &Context) -> bool {
        let port = self.address.port();
        match context.host.own_apiserver {
            Some(own) => own.address.port() == port && own.binding != Binding::Specific,
            // The backends may know it by an address that is not the node's, as behind a NAT.
            None => {
                context.plan.iter().any(|entry| entry.address.port() == port)
                    && context.host.has_listener_on(self.address) == Some(true)
            }
        }
    }

    /// Whose connections the socket dataplane leaves to a listener on the VIP.
    pub fn listener(&self, context: &Context) -> Option<UserId> {
        let any_listener_wins = self.kind == VipKind::Optional || context.host.listeners.is_none();
        if any_listener_wins { Some(ROOT) } else { context.host.user_listening_on(self.address) }
    }

    pub fn note_port_taken(&mut self, context: &Context) {
        let is_taken = context.dataplanes.proxy.problem(self.address) == Some(&Problem::PortTaken);
        let is_a_service = context.host.listeners.is_none()
            || context.host.user_listening_on(self.address).is_some_and(|user| !LOGIN_USERS.contains(&user));
        self.has_found_port_taken |= is_taken && is_a_service;
    }

    /// Whether `dataplane` leaves the VIP to another program, whether or not that is running.
    pub fn is_yielded_on(&self, dataplane: Dataplane, context: &Context) -> bool {
        self.leaves_port_free(dataplane) || self.is_own_apiservers(dataplane, context)
    }

    /// Whether the port stays unbound because nobody has named the VIP.
    pub fn leaves_port_free(&self, dataplane: Dataplane) -> bool {
        dataplane == Dataplane::Proxy
            && (self.kind == VipKind::Optional || (self.kind == VipKind::Unnamed && self.has_found_port_taken))
    }

    /// Whether `dataplane` leaves the VIP to this node's own apiserver.
    pub fn is_own_apiservers(&self, dataplane: Dataplane, context: &Context) -> bool {
        let Some(own) = context.host.own_apiserver.filter(|own| own.address.port() == self.address.port()) else {
            return false;
        };
        match dataplane {
            // A listener in the way would stop the apiserver from ever starting again, so the proxy yields even when
            // in doubt, and however long that apiserver has been down.
            Dataplane::Proxy => own.binding == Binding::Loopback || (own.binding == Binding::Unknown && own.expected),
            Dataplane::Socket => own.binding == Binding::Loopback && own.expected,
            Dataplane::Packet | Dataplane::Local | Dataplane::Netfilter => false,
        }
    }

    /// A reason to keep off eBPF that is known without trying it.
    pub fn ebpf_blocker(&self, context: &Context) -> Option<Cause> {
        let (ebpf, plan) = (self.ebpf(), context.plan);
        let usable = || plan.iter().filter(|entry| ebpf.can_forward(self.address, entry.address));
        let only_others_work = plan.iter().any(PlanEntry::works) && usable().all(|entry| !entry.may_be_reachable);
        let is_shared = context.host.address_owners.get(&self.address.ip()) == Some(&AddressOwner::Service);
        if self.ebpf_state(context).is_hidden() {
            Some(Cause::HiddenPins)
        } else if self.is_displaced {
            Some(Cause::SharedWithFallback)
        } else if is_shared && self.address.is_ipv6() {
            // Only IPv4 lets a route go ahead of the one that makes an address local.
            Some(Cause::SharedWithService)
        } else if !plan.is_empty() && (usable().count() == 0 || only_others_work) {
            Some(Cause::NoBackendOfFamily { ipv4: self.address.is_ipv4() })
        } else {
            (ebpf == Dataplane::Socket && context.cilium_needs_hook_of(self.address)).then_some(Cause::Cilium)
        }
    }
}
