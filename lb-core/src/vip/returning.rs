//! How a VIP returns to eBPF without cutting a connection that its fallback carries.

use std::{net::SocketAddr, time::Duration};

use tracing::debug;

use super::{
    event::{Action, ActionId, Outbox},
    layout::Role,
    phase::{CaptureMethod, Cause, Context, Fallback, Phase, Retry, Vip},
    self_test::{LastResult, SelfTestState},
};
use crate::model::{Time, back_off};

pub const FIRST_RETRY: Duration = Duration::from_secs(5);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
const FIRST_RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(30);
const LONGEST_RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(300);
/// No trial shows whether a client would still fail, so each return may cost it some seconds.
const FIRST_RETRY_AFTER_CLIENT: Duration = Duration::from_secs(300);
const LONGEST_RETRY_AFTER_CLIENT: Duration = Duration::from_secs(3600);
/// Each pod's connection to the proxy keeps a routing rule of its own, and every route lookup walks those.
const MOST_POD_CONNECTIONS: usize = 256;

impl Retry {
    /// The long wait, for when another try is unlikely to work, or disturbs clients if it does not.
    pub fn after_refusal(failures: u32, now: Time) -> Self {
        let wait = back_off(failures, FIRST_RETRY_AFTER_REFUSAL, LONGEST_RETRY_AFTER_REFUSAL);
        Self::Waiting { since: now, until: now + wait }
    }
}

impl Vip {
    pub fn wait_to_retry(&mut self, cause: &Cause, now: Time) -> Retry {
        // These are seen to end, and nothing is tried until they have.
        if matches!(
            cause,
            Cause::NoBackendOfFamily { .. } | Cause::Cilium | Cause::HiddenPins | Cause::SharedWithService
        ) {
            return Retry::Waiting { since: now, until: now };
        }
        self.recent_failures += 1;
        if cause.is_lasting() {
            return Retry::after_refusal(self.recent_failures, now);
        }
        let (first, longest) = match cause {
            Cause::ClientFails(_) => (FIRST_RETRY_AFTER_CLIENT, LONGEST_RETRY_AFTER_CLIENT),
            _ => (FIRST_RETRY, LONGEST_RETRY),
        };
        Retry::Waiting { since: now, until: now + back_off(self.recent_failures, first, longest) }
    }

    /// A change of the network may have mended a broken path. That is worth finding out only where a trial is possible.
    pub fn retry_sooner(&mut self) {
        if let Phase::Fallback(Fallback { cause: Cause::PathBroken { .. }, method, retry, .. }) = &mut self.phase
            && *method != CaptureMethod::Address
            && let Retry::Waiting { since, until } = retry
        {
            *until = (*until).min(*since + FIRST_RETRY);
        }
    }

    /// Why the attempt to return that is under way has failed.
    fn retry_fault(&self, retry: &Retry, context: &Context) -> Option<Cause> {
        let ebpf = self.ebpf_state(context);
        match retry {
            Retry::Waiting { .. } | Retry::Counting(_) => None,
            Retry::Trial { test: SelfTestState { last_result: LastResult::Broken { why, .. }, .. }, .. } => {
                Some(Cause::PathBroken { dataplane: self.ebpf(), why: format!("eBPF {why}") })
            }
            Retry::Trial { .. } | Retry::Switching { .. } | Retry::Recounting(_) => {
                ebpf.final_failure().cloned().map(Cause::Failed)
            }
        }
    }

    pub fn advance_retry(&mut self, context: &Context, now: Time, outbox: &mut Outbox) {
        let Phase::Fallback(fallback) = &self.phase else { return };
        if let Some(cause) = self.ebpf_blocker(context).or_else(|| self.retry_fault(&fallback.retry, context)) {
            return self.stay_on_fallback(cause, now);
        }
        let (vip, ebpf) = (self.address, self.ebpf_state(context));
        let next = match &fallback.retry {
            Retry::Waiting { until, .. } if *until <= now && vip.ip().is_loopback() => self.new_trial(outbox),
            Retry::Waiting { until, .. } if *until <= now => {
                let from_pods_only = fallback.method == CaptureMethod::Rules;
                Retry::Counting(outbox.push(|id| Action::CountConnections { id, vip, from_pods_only }))
            }
            // A pass on a spare port is reason enough to switch, but does not make the VIP itself ready.
            Retry::Trial { test, .. } if test.is_passing() && vip.ip().is_loopback() => {
                Retry::Switching { test: SelfTestState::new(self.ebpf()) }
            }
            Retry::Trial { test, .. } if test.is_passing() => Retry::Switching { test: test.clone() },
            Retry::Switching { .. } => return self.switch_if_ready(context, now, outbox),
            Retry::Waiting { .. } | Retry::Counting(_) | Retry::Trial { .. } | Retry::Recounting(_) => return,
        };
        debug!(%vip, step = ?next, loaded = ebpf.is_active(), "trying eBPF again");
        if let Phase::Fallback(fallback) = &mut self.phase {
            fallback.retry = next;
        }
        self.switch_if_ready(context, now, outbox);
    }

    fn stay_on_fallback(&mut self, cause: Cause, now: Time) {
        let retry = self.wait_to_retry(&cause, now);
        if let Phase::Fallback(fallback) = &mut self.phase {
            if !matches!(fallback.retry, Retry::Waiting { .. }) {
                debug!(vip = %self.address, %cause, "eBPF still cannot serve it");
            }
            (fallback.cause, fallback.retry) = (cause, retry);
        }
    }

    fn switch_if_ready(&mut self, context: &Context, now: Time, outbox: &mut Outbox) {
        let (vip, ebpf) = (self.address, self.ebpf_state(context));
        let Phase::Fallback(Fallback { retry, method, .. }) = &mut self.phase else { return };
        let Retry::Switching { test } = retry else { return };
        let has_vip = ebpf.has(|entry| entry.address == vip && matches!(entry.role, Role::Serve | Role::Yield));
        if !has_vip || ebpf.problem(vip).is_some() {
            return;
        }
        if *method == CaptureMethod::Address {
            *retry = Retry::Recounting(outbox.push(|id| Action::CountConnections { id, vip, from_pods_only: false }));
        } else {
            let test = test.clone();
            self.return_to_ebpf(test, now);
        }
    }

    pub fn handle_recount(&mut self, id: ActionId, count: Option<usize>, now: Time) {
        let Phase::Fallback(Fallback { retry, .. }) = &mut self.phase else { return };
        if !matches!(*retry, Retry::Recounting(expected) if expected == id) {
            return;
        }
        if count == Some(0) {
            self.return_to_ebpf(SelfTestState::new(self.ebpf()), now);
        } else {
            debug!(vip = %self.address, connections = ?count, "its fallback is in use again");
            *retry = Retry::Waiting { since: now, until: now + LONGEST_RETRY };
        }
    }

    fn return_to_ebpf(&mut self, test: SelfTestState, now: Time) {
        debug!(vip = %self.address, to = %self.ebpf(), "returning to eBPF");
        self.test = test;
        self.test.request(now);
        self.phase = Phase::Ebpf { since: now };
    }

    fn new_trial(&self, outbox: &mut Outbox) -> Retry {
        let port = outbox.spare_port();
        Retry::Trial { port, test: SelfTestState::new(self.ebpf()) }
    }

    pub fn handle_count(&mut self, id: ActionId, count: Option<usize>, now: Time, outbox: &mut Outbox) {
        let Phase::Fallback(Fallback { retry: Retry::Counting(expected), method, .. }) = self.phase else { return };
        if id != expected {
            return;
        }
        let next = match (method, count) {
            (CaptureMethod::Rules, Some(0..=MOST_POD_CONNECTIONS)) => self.new_trial(outbox),
            // While the address is on the node, eBPF can neither be tested nor share the VIP.
            (_, Some(0)) => Retry::Switching { test: SelfTestState::new(self.ebpf()) },
            _ => Retry::Waiting { since: now, until: now + LONGEST_RETRY },
        };
        debug!(vip = %self.address, connections = ?count, step = ?next, "counted its fallback's connections");
        if let Phase::Fallback(fallback) = &mut self.phase {
            fallback.retry = next;
        }
    }

    /// Runs the self-test of a trial, once both dataplanes are set up for it.
    pub fn start_trial_test(&mut self, context: &Context, now: Time, outbox: &mut Outbox) {
        let (vip, ebpf, proxy_entry) = (self.address, self.ebpf_state(context), self.proxy_entry(context));
        let Phase::Fallback(Fallback { retry: Retry::Trial { port, test }, .. }) = &mut self.phase else { return };
        let on_loopback = vip.ip().is_loopback();
        let target = if on_loopback { SocketAddr::new(vip.ip(), *port) } else { vip };
        let is_set_up = ebpf.has(|entry| entry.address == target)
            && ebpf.problem(target).is_none()
            && (on_loopback || context.dataplanes.proxy.has(|entry| Some(*entry) == proxy_entry));
        let backends = test.backends(vip, context.plan);
        if test.is_due(now) && is_set_up && !backends.is_empty() {
            test.prepare(target);
            test.start(backends, (!on_loopback).then_some(*port), now, outbox);
        }
    }
}
