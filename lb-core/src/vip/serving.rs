//! What a VIP asks of each dataplane in its present phase, and the self-tests of the one that serves it.

use std::net::{Ipv4Addr, SocketAddr};

use super::{
    event::{ActionId, Outbox, SelfTestOutcome},
    hook::ConnectHook,
    layout::{Capture, LayoutEntry, Role},
    phase::{CaptureMethod, Cause, Context, EbpfDuty, Fallback, Phase, Retry, Vip},
    self_test::SelfTestState,
};
use crate::model::{Dataplane, Interception, Time};

impl Vip {
    fn role_on(&self, dataplane: Dataplane, context: &Context) -> Role {
        if self.is_yielded_on(dataplane, context) { Role::Yield } else { Role::Serve }
    }

    /// The VIP's own entry in the proxy's layout.
    pub fn proxy_entry(&self, context: &Context) -> Option<LayoutEntry> {
        let capture = match &self.phase {
            _ if self.dataplane(context) != Dataplane::Proxy => return None,
            _ if self.needs_no_capture() => Capture::None,
            Phase::Fallback(Fallback { method: CaptureMethod::Rules, ebpf_duty, retry, .. }) => Capture::Rules {
                pods: matches!(ebpf_duty, EbpfDuty::Nothing | EbpfDuty::Connections { may_have_pods: false, .. }),
                bypass_ports: if let Retry::Trial { port, .. } = retry { Some(*port) } else { None },
            },
            _ => Capture::Address,
        };
        Some(LayoutEntry { capture, ..LayoutEntry::new(self.address, self.role_on(Dataplane::Proxy, context)) })
    }

    /// The VIP's entries in its eBPF dataplane's layout, apart from the spare port of an ordinary self-test.
    fn ebpf_entries(&self, context: &Context) -> Vec<LayoutEntry> {
        let listener = self.listener(context).filter(|_| self.ebpf() == Dataplane::Socket);
        let serve = LayoutEntry { listener, ..LayoutEntry::new(self.address, self.role_on(self.ebpf(), context)) };
        let Phase::Fallback(Fallback { ebpf_duty, retry, .. }) = &self.phase else {
            return if matches!(self.phase, Phase::Ebpf { .. }) { vec![serve] } else { Vec::new() };
        };
        let mut entries = match (ebpf_duty, retry) {
            (_, Retry::Switching { .. } | Retry::Recounting(_)) => vec![serve],
            (_, Retry::Trial { .. }) if self.ebpf() == Dataplane::Packet => vec![serve],
            (EbpfDuty::HandingOver, _) => vec![serve],
            // No rules keep new connections to a floating VIP away from the packet dataplane.
            (EbpfDuty::Connections { .. }, _) if self.is_floating() => {
                vec![LayoutEntry::new(self.address, Role::KeepFlows)]
            }
            (EbpfDuty::Connections { .. }, _) => vec![serve],
            (EbpfDuty::Nothing, _) => Vec::new(),
        };
        if let Retry::Trial { port, .. } = retry
            && self.ebpf() == Dataplane::Socket
        {
            entries.push(LayoutEntry::new(SocketAddr::new(self.address.ip(), *port), Role::Spare));
        }
        entries
    }

    pub fn layout_entries(&self, dataplane: Dataplane, context: &Context) -> Vec<LayoutEntry> {
        let mut entries = match dataplane {
            Dataplane::Proxy => Vec::from_iter(self.proxy_entry(context)),
            _ if dataplane == self.ebpf() => self.ebpf_entries(context),
            _ => Vec::new(),
        };
        if let Some(target) = self.test.target()
            && target != self.address
            && self.test.dataplane == dataplane
        {
            entries.push(LayoutEntry::new(target, Role::Spare));
        }
        entries
    }

    /// Gives the VIP the connect hook while tc cannot serve it. Pods pass no such hook, so the proxy is needed as well.
    pub fn update_hook(&mut self, context: &Context) {
        let is_wanted = matches!(
            self.phase,
            Phase::Fallback(Fallback {
                cause: Cause::Failed(_) | Cause::PathBroken { .. } | Cause::ClientFails(_),
                ..
            })
        ) && !self.needs_no_capture();
        let usable = context.plan.iter().filter(|entry| Dataplane::Socket.can_forward(self.address, entry.address));
        let backends = usable.map(|entry| entry.address).collect();
        let interception = Interception { address: self.address, backends, has_moved: true, outlives_agent: true };
        match &mut self.hook {
            _ if !is_wanted => self.hook = None,
            Some(hook) => hook.interception = interception,
            None => self.hook = Some(ConnectHook::new(interception)),
        }
    }

    /// Whether the VIP only needs its eBPF dataplane to stay as it is, until the replacement is in place.
    pub fn is_handing_over(&self) -> bool {
        match &self.phase {
            Phase::Ebpf { .. } => false,
            Phase::Chosen { handed_over } => !handed_over,
            Phase::Fallback(Fallback { ebpf_duty, retry, .. }) => {
                *ebpf_duty == EbpfDuty::HandingOver && matches!(retry, Retry::Waiting { .. } | Retry::Counting(_))
            }
        }
    }

    /// Chooses the target of the next self-test when that is due.
    pub fn prepare_self_test(&mut self, context: &Context, now: Time, outbox: &mut Outbox) {
        let dataplane = self.dataplane(context);
        if self.test.dataplane != dataplane {
            self.test = SelfTestState::new(dataplane);
        }
        self.test.expire(now);
        let can_run = dataplane != Dataplane::Local
            && self.obstacle(context).is_none()
            && !self.test.backends(self.address, context.plan).is_empty();
        // The floating VIP is on another node most of the time.
        let may_be_elsewhere = self.is_floating() && dataplane == Dataplane::Proxy;
        let needs_spare = may_be_elsewhere || self.is_yielded_on(dataplane, context) || self.is_shadowed(context);
        if let Some(target) = self.test.target() {
            let tested = context.dataplanes.get(dataplane);
            if target != self.address && tested.problem(target).is_some() {
                self.test.postpone(now);
            } else if (target == self.address && needs_spare) || (!can_run && self.test.prepared_target().is_some()) {
                self.test.cancel(now);
            }
        }
        if can_run && self.test.is_due(now) {
            let ip = if may_be_elsewhere { Ipv4Addr::LOCALHOST.into() } else { self.address.ip() };
            self.test.prepare(if needs_spare { SocketAddr::new(ip, outbox.spare_port()) } else { self.address });
        }
    }

    /// Starts a prepared self-test once the dataplanes have done what the VIP asks of them.
    pub fn start_self_test(&mut self, context: &Context, now: Time, outbox: &mut Outbox) {
        let Some(target) = self.test.prepared_target() else { return };
        let other_is_busy = match self.test.dataplane {
            // A trial of eBPF can take long to load, and must not let the proxy's pass expire.
            Dataplane::Proxy => !self.test.has_ever_passed && self.ebpf_state(context).is_busy(),
            _ => context.dataplanes.proxy.is_busy(),
        };
        if !other_is_busy && context.dataplanes.get(self.test.dataplane).has(|entry| entry.address == target) {
            self.test.start(self.test.backends(self.address, context.plan), None, now, outbox);
        }
    }

    /// Returns the dataplane that the result proves, if it proves one.
    pub fn handle_self_test(
        &mut self,
        id: ActionId,
        outcome: &SelfTestOutcome,
        context: &Context,
        now: Time,
        outbox: &mut Outbox,
    ) -> Option<Dataplane> {
        // A connect that fails while there is no route, for example, says nothing about the dataplane.
        let is_excused = self.obstacle(context).is_some() && *outcome != SelfTestOutcome::Passed;
        let outcome = if is_excused { &SelfTestOutcome::Inconclusive } else { outcome };
        let passed = *outcome == SelfTestOutcome::Passed;
        if self.test.handle_outcome(self.address, id, outcome, now, outbox) {
            return passed.then_some(self.test.dataplane);
        }
        if let Phase::Fallback(Fallback { retry: Retry::Trial { port, test }, .. }) = &mut self.phase
            && test.handle_outcome(self.address, id, outcome, now, outbox)
        {
            if *outcome == SelfTestOutcome::Inconclusive {
                // Another socket may have the port, and may keep it for good.
                *port = outbox.spare_port();
            }
            return passed.then_some(test.dataplane);
        }
        None
    }
}
