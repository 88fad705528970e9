//! What a VIP asks of each dataplane at present, and the self-tests of the one that serves it.

use std::net::{Ipv4Addr, SocketAddr};

use super::{
    connect_hook::ConnectHook,
    event::{ActionId, Outbox, SelfTestOutcome},
    layout::{LayoutEntry, Role},
    self_test::SelfTestState,
    state::{Cause, Context, Fallback, Mode, NextTry, Vip},
};
use crate::model::{Dataplane, Interception, Time};

impl Vip {
    fn role_on(&self, dataplane: Dataplane, context: &Context) -> Role {
        if self.is_yielded_on(dataplane, context) { Role::Yield } else { Role::Serve }
    }

    /// The VIP's own entry in the proxy's layout.
    pub fn proxy_entry(&self, context: &Context) -> Option<LayoutEntry> {
        let entry = LayoutEntry::new(self.address, self.role_on(Dataplane::Proxy, context));
        (self.dataplane(context) == Dataplane::Proxy).then_some(LayoutEntry { adds_address: self.is_routed(), ..entry })
    }

    /// The VIP's entries in its eBPF dataplane's layout, apart from the spare port of an ordinary self-test.
    fn ebpf_entries(&self, context: &Context) -> Vec<LayoutEntry> {
        let listener = self.listener(context).filter(|_| self.ebpf() == Dataplane::Socket);
        let serve = LayoutEntry { listener, ..LayoutEntry::new(self.address, self.role_on(self.ebpf(), context)) };
        let fallback = match &self.mode {
            Mode::Ebpf { .. } => return vec![serve],
            Mode::Chosen { .. } => return Vec::new(),
            Mode::Fallback(fallback) => fallback,
        };
        let has_vip = !fallback.handed_over || matches!(fallback.next_try, NextTry::Loading | NextTry::Recounting(_));
        let mut entries = Vec::from_iter(has_vip.then_some(serve));
        if let NextTry::Testing { port, .. } = fallback.next_try {
            entries.push(LayoutEntry::new(SocketAddr::new(self.address.ip(), port), Role::Spare));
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
        let is_wanted = match &self.mode {
            Mode::Fallback(Fallback { cause: Cause::NoBackendOfFamily { .. } | Cause::HiddenPins, .. }) => false,
            Mode::Fallback(_) => self.is_routed(),
            // After a return, the host's clients stay clear of tc until that is seen to work.
            Mode::Ebpf { .. } => self.hook.is_some() && !self.test.is_passing(),
            Mode::Chosen { .. } => false,
        };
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
        match &self.mode {
            Mode::Ebpf { .. } => false,
            Mode::Chosen { handed_over } => !handed_over,
            Mode::Fallback(Fallback { handed_over, next_try, .. }) => {
                !handed_over && matches!(next_try, NextTry::At(_) | NextTry::Counting(_))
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
            // eBPF can take long to load when it is tried again, and must not let the proxy's pass expire.
            Dataplane::Proxy => !self.test.has_ever_passed && self.ebpf_state(context).is_busy(),
            _ => {
                let proxy = &context.dataplanes.proxy;
                proxy.is_busy() || proxy.has(|entry| entry.adds_address && entry.address.ip() == target.ip())
            }
        };
        if !other_is_busy && context.dataplanes.get(self.test.dataplane).has(|entry| entry.address == target) {
            self.test.start(self.test.backends(self.address, context.plan), now, outbox);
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
        if let Mode::Fallback(Fallback { next_try: NextTry::Testing { port, test }, .. }) = &mut self.mode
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
