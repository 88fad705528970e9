//! The VIP lifecycle decides which dataplane serves each VIP, proves that path again and again, and moves a VIP whose
//! path has broken.
//!
//! Each VIP is in one [`state::Mode`], from which follows what it asks of each dataplane. Together those requests are
//! the dataplane's [`Layout`]. A VIP takes its next step only when the dataplanes have confirmed the last one, so it
//! always has its new path before it loses the old.

mod clients;
mod connect_hook;
mod dataplane_state;
mod event;
mod fallback;
mod input;
mod layout;
mod retired;
mod self_test;
mod serving;
mod state;
mod status;

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use self::{
    connect_hook::ConnectHook,
    dataplane_state::{DataplaneState, DataplaneStates},
    event::Outbox,
    retired::RetiredVip,
    self_test::SelfTestState,
    state::{Context, Fallback, Mode, NextTry, Vip},
};
use crate::model::{Dataplane, HookState, Interception, PlanEntry, Time, VipState, back_off};

pub use self::{
    clients::ClientFailure,
    event::{Action, ActionId, Depth, Event, SelfTest, SelfTestOutcome},
    input::{CiliumNeeds, DataplaneChoice, HostView, Inheritance, VipKind},
    layout::{Applied, Failure, FailureKind, Layout, LayoutEntry, Problem, ROOT, Role, UserId},
    self_test::PASS_LIFETIME,
    state::Cause,
    status::{VipReason, VipStatus},
};

const DATAPLANES: [Dataplane; 3] = [Dataplane::Proxy, Dataplane::Socket, Dataplane::Packet];
const FIRST_RESET_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RESET_RETRY: Duration = Duration::from_secs(30);

pub struct Lifecycle {
    vips: Vec<Vip>,
    retired: Vec<RetiredVip>,
    hooks: Vec<ConnectHook>,
    shared: Shared,
    /// Nothing is touched until [`Lifecycle::start`].
    started: bool,
    floating_reset: FloatingReset,
    outbox: Outbox,
}

/// What all VIPs have in common.
struct Shared {
    choice: DataplaneChoice,
    plan: Vec<PlanEntry>,
    host: HostView,
    dataplanes: DataplaneStates,
}

impl Shared {
    fn context(&self) -> Context<'_> {
        Context { choice: self.choice, plan: &self.plan, host: &self.host, dataplanes: &self.dataplanes }
    }
}

/// A former holder resets its clients. Their next segments would be reset by the new one, but an idle client sends none.
#[derive(Clone, Copy)]
enum FloatingReset {
    NotNeeded,
    Due { at: Time, failures: u32 },
    Issued { failures: u32 },
}

fn dataplanes(inheritance: impl Fn(Dataplane) -> Inheritance) -> DataplaneStates {
    let state = |dataplane| DataplaneState::new(dataplane, inheritance(dataplane));
    DataplaneStates {
        socket: state(Dataplane::Socket),
        packet: state(Dataplane::Packet),
        proxy: state(Dataplane::Proxy),
    }
}

/// The intercepted endpoints' hooks, and those of the VIPs that tc cannot serve.
fn all_hooks<'a>(hooks: &'a mut [ConnectHook], vips: &'a mut [Vip]) -> impl Iterator<Item = &'a mut ConnectHook> {
    hooks.iter_mut().chain(vips.iter_mut().filter_map(|vip| vip.hook.as_mut()))
}

impl Lifecycle {
    pub fn new(vips: &[(SocketAddr, VipKind)], choice: DataplaneChoice, seed: u64) -> Self {
        let dataplanes = dataplanes(|_| Inheritance::Nothing);
        Self {
            vips: vips.iter().map(|&(address, kind)| Vip::new(address, kind, choice)).collect(),
            retired: Vec::new(),
            hooks: Vec::new(),
            shared: Shared { choice, plan: Vec::new(), host: HostView::default(), dataplanes },
            started: false,
            floating_reset: FloatingReset::NotNeeded,
            outbox: Outbox::new(seed),
        }
    }

    /// Call this once the plan is good enough to replace the one that an earlier agent left.
    pub fn start(&mut self, inheritance: impl Fn(Dataplane) -> Inheritance) {
        (self.shared.dataplanes, self.started) = (dataplanes(inheritance), true);
    }

    /// Whether nothing that an earlier agent left is still waiting to be adopted.
    pub fn has_taken_over(&self) -> bool {
        let states = Dataplane::EBPF.map(|dataplane| self.shared.dataplanes.get(dataplane));
        self.started && states.iter().all(|state| state.is_hidden() || !state.awaits_takeover())
    }

    /// Whether every connection can be counted. Those of an earlier agent's programs cannot, until they are adopted.
    pub fn sees_every_connection(&self) -> bool {
        self.started
            && !Dataplane::EBPF.into_iter().any(|dataplane| self.shared.dataplanes.get(dataplane).awaits_takeover())
    }

    /// Whether a dataplane that takes new connections may be choosing their backends by an earlier plan.
    pub fn has_stale_plan(&self) -> bool {
        let (context, socket) = (self.shared.context(), &self.shared.dataplanes.socket);
        let has_hooks = !self.hooks.is_empty() || self.vips.iter().any(|vip| vip.hook.is_some());
        (has_hooks && socket.is_proven() && socket.failure().is_some())
            || self.vips.iter().any(|vip| context.dataplanes.get(vip.dataplane(&context)).failure().is_some())
    }

    /// The eBPF dataplanes that have the present plan, and so may be given a heartbeat.
    pub fn attended_dataplanes(&self) -> impl Iterator<Item = Dataplane> {
        Dataplane::EBPF.into_iter().filter(|&dataplane| {
            let state = self.shared.dataplanes.get(dataplane);
            state.is_active() && state.failure().is_none()
        })
    }

    /// Whether an eBPF dataplane has been loaded.
    pub fn uses_ebpf(&self) -> bool {
        Dataplane::EBPF.into_iter().any(|dataplane| self.shared.dataplanes.get(dataplane).has_loaded())
    }

    /// Whether a dataplane has yet to answer a change.
    pub fn is_busy(&self) -> bool {
        DATAPLANES.into_iter().any(|dataplane| self.shared.dataplanes.get(dataplane).is_busy())
    }

    pub fn set_plan(&mut self, plan: &[PlanEntry]) {
        if self.shared.plan != plan {
            self.shared.plan = plan.into();
            self.request_apply_everywhere();
        }
    }

    pub fn set_host(&mut self, host: HostView) {
        self.shared.host = host;
    }

    pub fn set_interceptions(&mut self, interceptions: &[Interception]) {
        let mut known = std::mem::take(&mut self.hooks);
        for interception in interceptions {
            let earlier = known.extract_if(.., |hook| hook.interception.address == interception.address).next();
            let mut hook = earlier.unwrap_or_else(|| ConnectHook::new(interception.clone()));
            hook.interception.clone_from(interception);
            self.hooks.push(hook);
        }
    }

    /// How the hook stands for each of the interceptions.
    pub fn hooks(&self) -> BTreeMap<SocketAddr, HookState> {
        self.hooks.iter().map(|hook| (hook.interception.address, hook.state(&self.shared.context()))).collect()
    }

    fn request_apply_everywhere(&mut self) {
        for dataplane in DATAPLANES {
            self.shared.dataplanes.get_mut(dataplane).request_apply();
        }
    }

    pub fn handle_event(&mut self, event: Event, now: Time) {
        let Self { vips, retired, hooks, shared, outbox, .. } = self;
        match event {
            Event::Applied { id, dataplane, result } => {
                if shared.dataplanes.get_mut(dataplane).handle_applied(id, result, now) {
                    let request = |test: &mut SelfTestState| {
                        if test.dataplane == dataplane {
                            test.request(now);
                        }
                    };
                    vips.iter_mut().for_each(|vip| request(&mut vip.test));
                    all_hooks(hooks, vips).for_each(|hook| request(&mut hook.test));
                }
            }
            Event::Removed { id, dataplane, ok } => shared.dataplanes.get_mut(dataplane).handle_removed(id, ok, now),
            Event::SelfTested { id, outcome } => {
                for vip in vips.iter_mut() {
                    if let Some(dataplane) = vip.handle_self_test(id, &outcome, &shared.context(), now, outbox) {
                        shared.dataplanes.get_mut(dataplane).mark_proven();
                    }
                }
                if all_hooks(hooks, vips).any(|hook| hook.handle_self_test(id, &outcome, now, outbox)) {
                    shared.dataplanes.socket.mark_proven();
                }
            }
            Event::Counted { id, result } => {
                vips.iter_mut().for_each(|vip| vip.handle_count(id, result, now));
                retired.retain_mut(|vip| vip.handle_count(id, result, now));
            }
            Event::ClientFails { vip: address, failure } => {
                if let Some(vip) = vips.iter_mut().find(|vip| vip.address == address) {
                    vip.handle_client_failure(failure, now);
                }
            }
            Event::NeedsApply(dataplane) => shared.dataplanes.get_mut(dataplane).request_apply(),
            Event::SomethingDeleted => self.request_apply_everywhere(),
            Event::NetworkChanged => {
                vips.iter_mut().for_each(|vip| vip.test.request(now));
                self.request_apply_everywhere();
            }
            Event::FloatingHeldElsewhere(false) => self.floating_reset = FloatingReset::NotNeeded,
            Event::FloatingHeldElsewhere(true) => {
                if let FloatingReset::NotNeeded = self.floating_reset {
                    self.floating_reset = FloatingReset::Due { at: now, failures: 0 };
                }
            }
            Event::FloatingResetFailed => {
                if let FloatingReset::Issued { failures } = self.floating_reset {
                    let at = now + back_off(failures + 1, FIRST_RESET_RETRY, LONGEST_RESET_RETRY);
                    self.floating_reset = FloatingReset::Due { at, failures: failures + 1 };
                }
            }
        }
    }

    /// Returns everything that is due. Call it after each event, and at [`Lifecycle::deadline`].
    pub fn poll(&mut self, now: Time) -> Vec<Action> {
        if !self.started {
            return Vec::new();
        }
        let (context, outbox) = (self.shared.context(), &mut self.outbox);
        for index in 0..self.vips.len() {
            let ip = self.vips[index].address.ip();
            let first_to_fall = self.vips.iter().position(|vip| vip.address.ip() == ip && vip.displaces_others());
            let vip = &mut self.vips[index];
            vip.is_displaced = first_to_fall.is_some_and(|first| first != index);
            vip.note_port_taken(&context);
            vip.advance_fallback(&context, now, outbox);
            vip.prepare_self_test(&context, now, outbox);
            vip.update_hook(&context);
        }
        all_hooks(&mut self.hooks, &mut self.vips).for_each(|hook| hook.advance(&context, now));
        for dataplane in DATAPLANES {
            self.reconcile(dataplane, now);
        }
        let (context, outbox) = (self.shared.context(), &mut self.outbox);
        for vip in &mut self.vips {
            vip.start_self_test(&context, now, outbox);
            vip.start_spare_port_test(&context, now, outbox);
        }
        all_hooks(&mut self.hooks, &mut self.vips).for_each(|hook| hook.start_self_test(&context, now, outbox));
        self.retired.iter_mut().for_each(|vip| vip.count_if_due(now, outbox));
        if let FloatingReset::Due { at, failures } = self.floating_reset
            && at <= now
        {
            self.floating_reset = FloatingReset::Issued { failures };
            outbox.actions.push(Action::ResetFloating);
        }
        std::mem::take(&mut outbox.actions)
    }

    fn reconcile(&mut self, dataplane: Dataplane, now: Time) {
        let context = self.shared.context();
        let mut layout: Layout = self.vips.iter().flat_map(|vip| vip.layout_entries(dataplane, &context)).collect();
        layout.extend(self.retired.iter().filter_map(|vip| vip.layout_entry(dataplane)));
        if dataplane == Dataplane::Socket {
            let hooks = self.hooks.iter().chain(self.vips.iter().flat_map(|vip| &vip.hook));
            layout.extend(hooks.filter_map(|hook| hook.layout_entry(&context)));
        }
        let (handing_over, others): (Vec<_>, Vec<_>) =
            self.vips.iter().filter(|vip| vip.ebpf() == dataplane).partition(|vip| vip.is_handing_over());
        let is_wanted = others.iter().any(|vip| !vip.layout_entries(dataplane, &context).is_empty());
        // A handover neither loads a dataplane nor removes one that an earlier agent left.
        if handing_over.is_empty() || is_wanted || context.dataplanes.get(dataplane).is_active() {
            self.shared.dataplanes.get_mut(dataplane).reconcile(layout, &self.shared.plan, now, &mut self.outbox);
        }
    }

    /// The next time after `now` at which something is due. Whatever is overdue is waiting for an event.
    pub fn deadline(&self, now: Time) -> Option<Time> {
        let mut times = Vec::from(DATAPLANES.map(|dataplane| self.shared.dataplanes.get(dataplane).deadline()));
        if let FloatingReset::Due { at, .. } = self.floating_reset {
            times.push(Some(at));
        }
        times.extend(self.retired.iter().map(RetiredVip::deadline));
        times.extend(self.hooks.iter().flat_map(ConnectHook::deadlines));
        for vip in &self.vips {
            times.extend(vip.test.deadlines());
            times.extend(vip.hook.iter().flat_map(ConnectHook::deadlines));
            match &vip.mode {
                Mode::Fallback(Fallback { next_try: NextTry::At(at), .. }) => times.push(Some(*at)),
                Mode::Fallback(Fallback { next_try: NextTry::Testing { test, .. }, .. }) => {
                    times.extend(test.deadlines())
                }
                _ => {}
            }
        }
        times.into_iter().flatten().filter(|&at| at > now).min()
    }

    pub fn status(&self) -> Vec<VipStatus> {
        let status = |vip: &Vip| {
            let status = vip.status(&self.shared.context());
            if self.started {
                return status;
            }
            VipStatus { state: VipState::Unproven, reasons: Vec::new(), installed: false, ready: false, ..status }
        };
        self.vips.iter().map(status).collect()
    }

    /// With `--dataplane ebpf`, why the agent must exit.
    pub fn fatal_fault(&self) -> Option<Cause> {
        self.vips.iter().find_map(|vip| vip.fatal_fault(&self.shared.context())).filter(|_| self.started)
    }

    /// Whether this agent installed the dataplane from nothing. One that it adopted is not its to take away on failure.
    pub fn installed_afresh(&self, dataplane: Dataplane) -> bool {
        let state = self.shared.dataplanes.get(dataplane);
        state.is_active() && !state.is_adopted()
    }
}
