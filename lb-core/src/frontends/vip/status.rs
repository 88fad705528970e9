//! What is said about a VIP, and whether it is ready.

use std::{fmt, net::SocketAddr};

use super::{
    input::VipKind,
    layout::{Failure, Problem, ROOT, UserId},
    self_test::LastResult,
    state::{Cause, Context, Mode, Vip},
};
use crate::model::{AddressOwner, Dataplane, HookState, VipState};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VipStatus {
    pub address: SocketAddr,
    pub dataplane: Dataplane,
    pub state: VipState,
    pub reasons: Vec<VipReason>,
    /// Its dataplane has taken it. Until then, the node must not draw a floating VIP's clients.
    pub installed: bool,
    /// A connect went through its dataplane lately, and that has a backend which works.
    pub ready: bool,
    /// No client is meant to use it.
    pub is_optional: bool,
    /// Another program has put its address on the node.
    pub other_owner: Option<AddressOwner>,
}

impl VipStatus {
    /// All of the reasons, in words.
    pub fn reason(&self) -> Option<String> {
        (!self.reasons.is_empty()).then(|| self.reasons.iter().map(ToString::to_string).collect::<Vec<_>>().join("; "))
    }
}

/// Why a VIP is not simply being served by the dataplane that was asked for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VipReason {
    NoBackend,
    /// eBPF cannot serve it, and the operator has ruled the proxy out.
    NeedsProxy(Cause),
    DataplaneFailed(Failure),
    Problem(Problem),
    NoLocalApiserver {
        port: u16,
    },
    AddressTaken,
    Yielded,
    PortLeftFree,
    UnprivilegedListener(UserId),
    SelfTestFailed(String),
    TableFull,
    ProxyCannotSharePort,
    /// Why it is not on its own eBPF dataplane, or would not be if it could leave.
    Fallback(Cause),
    /// An earlier agent's programs still carry some of its connections.
    EarlierProgramsRemain,
    /// The connect hook has the host's connections only.
    PodsUseProxy,
}

impl fmt::Display for VipReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoBackend => f.write_str("no backend is known"),
            Self::NeedsProxy(cause @ Cause::NoBackendOfFamily { .. }) => {
                write!(f, "{cause}, and only the proxy can change the family")
            }
            Self::NeedsProxy(cause) | Self::Fallback(cause) => cause.fmt(f),
            Self::DataplaneFailed(failure) => f.write_str(&failure.message),
            Self::Problem(problem) => problem.fmt(f),
            Self::NoLocalApiserver { port } => write!(f, "no apiserver here listens on port {port} of every address"),
            Self::AddressTaken => f.write_str("another program has put the address on this node"),
            Self::Yielded => f.write_str("this node's own apiserver has the port"),
            Self::PortLeftFree => f.write_str("its port is left to other programs, since --vip does not name it"),
            Self::UnprivilegedListener(user) => {
                write!(f, "a process of user {user} listens on it, and gets only that user's connections")
            }
            Self::SelfTestFailed(why) => f.write_str(why),
            Self::TableFull => f.write_str("the flow table is full, so new connections are refused; see `lbctl flows`"),
            Self::ProxyCannotSharePort => {
                f.write_str("the proxy cannot share the apiserver's port, so it forwards as with --forward local")
            }
            Self::PodsUseProxy => f.write_str("pods reach it through the proxy"),
            Self::EarlierProgramsRemain => {
                f.write_str("the earlier agent's programs go on forwarding by its last plan")
            }
        }
    }
}

impl Vip {
    /// Why nothing that this agent controls serves the VIP just now.
    pub fn obstacle(&self, context: &Context) -> Option<VipReason> {
        let dataplane = self.dataplane(context);
        if context.plan.is_empty() {
            return Some(VipReason::NoBackend);
        }
        if dataplane == Dataplane::Local {
            // Where sockets cannot be listed, an apiserver that answers is taken to listen as kubeadm's does.
            let own = context.host.own_apiserver.map(|own| own.address);
            let own_answers = context.plan.iter().any(|entry| Some(entry.address) == own && entry.answers());
            let is_listened_to = context.host.has_listener_on(self.address).unwrap_or(own_answers);
            return (!is_listened_to).then_some(VipReason::NoLocalApiserver { port: self.address.port() });
        }
        if dataplane == self.ebpf() {
            if let Some(cause) = self.ebpf_blocker(context) {
                return Some(VipReason::NeedsProxy(cause));
            }
            if context.host.address_owners.get(&self.address.ip()) == Some(&AddressOwner::Unknown) {
                return Some(VipReason::AddressTaken);
            }
        }
        let serving = context.dataplanes.get(dataplane);
        if let Some(failure) = serving.failure() {
            return Some(VipReason::DataplaneFailed(failure.clone()));
        }
        serving.problem(self.address).filter(|problem| **problem != Problem::PortTaken).cloned().map(VipReason::Problem)
    }

    /// Whether another process listens on the VIP, and so gets its connections.
    pub fn is_shadowed(&self, context: &Context) -> bool {
        match self.dataplane(context) {
            Dataplane::Socket => {
                context.host.has_listener_on(self.address) == Some(true) && self.listener(context) == Some(ROOT)
            }
            Dataplane::Proxy => context.dataplanes.proxy.problem(self.address) == Some(&Problem::PortTaken),
            Dataplane::Packet | Dataplane::Local | Dataplane::Netfilter => false,
        }
    }

    fn is_proven(&self, context: &Context) -> bool {
        let dataplane = self.dataplane(context);
        dataplane == Dataplane::Local || (self.test.dataplane == dataplane && self.test.is_passing())
    }

    pub fn is_ready(&self, context: &Context) -> bool {
        let dataplane = self.dataplane(context);
        let has_backend = context.plan.iter().any(|e| e.works() && dataplane.can_forward(self.address, e.address));
        self.is_proven(context) && self.obstacle(context).is_none() && has_backend
    }

    pub fn status(&self, context: &Context) -> VipStatus {
        let dataplane = self.dataplane(context);
        let test_failure = match &self.test.last_result {
            LastResult::Broken { why, .. } => Some(VipReason::SelfTestFailed(why.clone())),
            LastResult::TableFull => Some(VipReason::TableFull),
            LastResult::None | LastResult::Passed { .. } => None,
        };
        let (state, mut reasons) = if let Some(obstacle) = self.obstacle(context) {
            (VipState::Unserved, vec![obstacle])
        } else if self.is_own_apiservers(dataplane, context) {
            (VipState::Yielded, vec![VipReason::Yielded])
        } else if self.leaves_port_free(dataplane) {
            (VipState::Yielded, vec![VipReason::PortLeftFree])
        } else if self.is_shadowed(context) {
            // A listener on a VIP that nobody has named is in nobody's way.
            let is_named = !matches!(self.kind, VipKind::Unnamed | VipKind::Optional);
            (
                if is_named { VipState::Shadowed } else { VipState::Yielded },
                vec![VipReason::Problem(Problem::PortTaken)],
            )
        } else if self.is_proven(context) {
            (VipState::Serving, Vec::new())
        } else {
            (VipState::Unproven, Vec::new())
        };
        if state != VipState::Unserved {
            reasons.extend(test_failure);
        }
        if dataplane == Dataplane::Socket && state == VipState::Serving {
            reasons.extend(self.listener(context).filter(|&user| user != ROOT).map(VipReason::UnprivilegedListener));
        }
        if dataplane == Dataplane::Local && self.kind == VipKind::FloatingMasquerade {
            reasons.push(VipReason::ProxyCannotSharePort);
        }
        reasons.extend(self.failing_clients.confirmed().cloned().map(Cause::ClientFails).map(VipReason::Fallback));
        let is_hooked = self.hook.as_ref().is_some_and(|hook| hook.state(context) == HookState::Proven);
        if let Mode::Fallback(fallback) = &self.mode {
            reasons.push(VipReason::Fallback(fallback.cause.clone()));
            reasons.extend(is_hooked.then_some(VipReason::PodsUseProxy));
        }
        let ebpf = self.ebpf_state(context);
        if ebpf.awaits_takeover() && (ebpf.is_hidden() || ebpf.failure().is_some()) {
            reasons.push(VipReason::EarlierProgramsRemain);
        }
        let installed = dataplane == Dataplane::Local || context.dataplanes.get(dataplane).has_confirmed(self.address);
        let dataplane = if is_hooked { Dataplane::Socket } else { dataplane };
        let (ready, is_optional) = (self.is_ready(context), self.kind == VipKind::Optional);
        let other_owner = context.host.address_owners.get(&self.address.ip()).copied();
        VipStatus { address: self.address, dataplane, state, reasons, installed, ready, is_optional, other_owner }
    }
}
