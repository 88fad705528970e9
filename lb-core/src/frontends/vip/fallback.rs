//! When a VIP leaves eBPF for the proxy, and when it returns.
//!
//! A loopback VIP's connections are ordinary ones, and outlive either move. Any other VIP leaves by having its address
//! put on the node, which resets its connections on the packet dataplane. It returns once that would reset none.

use std::{net::SocketAddr, time::Duration};

use tracing::debug;

use super::{
    clients::{ClientFailure, FailingClients},
    event::{Action, ActionId, Outbox},
    input::DataplaneChoice,
    layout::{FailureKind, Problem, Role},
    self_test::{LastResult, SelfTestState},
    state::{Cause, Context, Fallback, Mode, NextTry, Vip},
};
use crate::model::{Dataplane, PlanEntry, Time, back_off};

const FIRST_RETRY: Duration = Duration::from_secs(5);
/// A try on a spare port disturbs nobody, so it can be frequent.
const LONGEST_HARMLESS_RETRY: Duration = Duration::from_secs(30);
const FIRST_RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(30);
const LONGEST_RETRY: Duration = Duration::from_secs(300);
/// No self-test shows whether a client would still fail, so each return may cost it some seconds.
const FIRST_RETRY_AFTER_CLIENT: Duration = Duration::from_secs(300);
const LONGEST_RETRY_AFTER_CLIENT: Duration = Duration::from_secs(3600);
const COUNT_INTERVAL: Duration = Duration::from_secs(5);
/// After this long on eBPF, a VIP's earlier failures no longer make it wait longer.
const FAILURE_MEMORY: Duration = Duration::from_secs(300);

impl Vip {
    /// Why the VIP cannot stay on eBPF.
    fn ebpf_fault(&self, context: &Context) -> Option<Cause> {
        let ebpf = self.ebpf_state(context);
        if let Some(failure) = ebpf.final_failure() {
            return Some(Cause::Failed(failure.clone()));
        }
        if let LastResult::Broken { why, in_a_row } = &self.test.last_result {
            // A path that may be carrying connections is not given up on the word of one test.
            let needed = if self.test.has_ever_passed || ebpf.is_adopted() { 2 } else { 1 };
            if *in_a_row >= needed {
                return Some(self.broken_path(why));
            }
        }
        // The floating VIP has more to lose by leaving than one client has to gain.
        let failing = self.failing_clients.confirmed().filter(|_| !self.is_floating());
        self.ebpf_blocker(context).or(failing.cloned().map(Cause::ClientFails))
    }

    fn broken_path(&self, why: &str) -> Cause {
        Cause::PathBroken { dataplane: self.ebpf(), why: format!("eBPF {why}") }
    }

    pub fn handle_client_failure(&mut self, failure: ClientFailure, now: Time) {
        if matches!(self.mode, Mode::Ebpf { .. }) {
            self.failing_clients.handle_report(failure, &self.test.last_result, now);
            self.test.request(now);
        }
    }

    /// With `--dataplane ebpf`, the reason for which the agent must exit. It never does once the dataplane has worked.
    pub fn fatal_fault(&self, context: &Context) -> Option<Cause> {
        let ebpf = self.ebpf_state(context);
        let must_work = context.choice == DataplaneChoice::Ebpf && !self.is_reloaded;
        if !must_work || !matches!(self.mode, Mode::Ebpf { .. }) || ebpf.is_proven() {
            return None;
        }
        self.ebpf_fault(context).filter(|cause| match cause {
            Cause::Failed(failure) => failure.kind == FailureKind::Lasting || !ebpf.is_adopted(),
            _ => matches!(cause, Cause::PathBroken { .. } | Cause::HiddenPins),
        })
    }

    /// Whether the VIP has its address on the node for a reason of its own.
    pub fn displaces_others(&self) -> bool {
        self.is_routed()
            && matches!(&self.mode, Mode::Fallback(fallback) if fallback.cause != Cause::SharedWithFallback)
    }

    /// Takes the VIP's next step away from eBPF, or back to it.
    pub fn advance_fallback(&mut self, context: &Context, now: Time, outbox: &mut Outbox) {
        self.leave_ebpf_if_it_fails(context, now);
        self.finish_handover(context, now);
        self.advance_next_try(context, now, outbox);
    }

    fn leave_ebpf_if_it_fails(&mut self, context: &Context, now: Time) {
        let Mode::Ebpf { since } = self.mode else { return };
        self.failing_clients.expire(now);
        let Some(cause) = self.ebpf_fault(context).filter(|_| context.choice == DataplaneChoice::Auto) else { return };
        // A shortage is waited out. The programs that are in place still forward, and leaving would reset their clients.
        let ebpf = self.ebpf_state(context);
        let is_shortage = matches!(cause, Cause::Failed(_)) && !cause.is_lasting();
        // Programs that cannot be given a new plan would send the clients of a failed backend back to it.
        let is_good_enough = ebpf.is_proven() && context.plan.iter().all(PlanEntry::works);
        if is_shortage && self.is_routed() && (is_good_enough || ebpf.awaits_takeover()) {
            return;
        }
        if since + FAILURE_MEMORY <= now {
            self.recent_failures = 0;
        }
        debug!(vip = %self.address, from = %self.ebpf(), %cause, "leaving eBPF");
        let next_try = self.schedule_next_try(&cause, now);
        self.failing_clients = FailingClients::default();
        self.mode = Mode::Fallback(Fallback { cause, handed_over: false, next_try });
    }

    fn finish_handover(&mut self, context: &Context, now: Time) {
        let (ebpf, proxy, entry) = (self.ebpf_state(context), &context.dataplanes.proxy, self.proxy_entry(context));
        let proxy_serves = proxy.has(|has| Some(*has) == entry)
            && matches!(proxy.problem(self.address), None | Some(Problem::PortTaken));
        let is_in_place = proxy_serves || self.dataplane(context) == Dataplane::Local;
        match &mut self.mode {
            // The dataplane has loaded after all, so it is better used than taken away.
            Mode::Fallback(Fallback { cause: Cause::Failed(_), handed_over: false, .. })
                if ebpf.has(|entry| entry.address == self.address) =>
            {
                self.return_to_ebpf(now);
            }
            // An earlier agent's programs stay for as long as this one may yet take them over.
            Mode::Fallback(Fallback { cause: Cause::Failed(_) | Cause::HiddenPins, .. }) if ebpf.awaits_takeover() => {}
            Mode::Chosen { handed_over } | Mode::Fallback(Fallback { handed_over, .. }) => *handed_over |= is_in_place,
            Mode::Ebpf { .. } => {}
        }
    }

    pub fn schedule_next_try(&mut self, cause: &Cause, now: Time) -> NextTry {
        let (first, longest) = match cause {
            Cause::ClientFails(_) => (FIRST_RETRY_AFTER_CLIENT, LONGEST_RETRY_AFTER_CLIENT),
            Cause::Failed(_) if cause.is_lasting() => (FIRST_RETRY_AFTER_REFUSAL, LONGEST_RETRY),
            Cause::PathBroken { dataplane: Dataplane::Packet, .. } => (FIRST_RETRY, LONGEST_RETRY),
            Cause::Failed(_) | Cause::PathBroken { .. } => (FIRST_RETRY, LONGEST_HARMLESS_RETRY),
            // The other causes are seen to end, and nothing is tried until they have.
            _ => return NextTry::At(now),
        };
        self.recent_failures += 1;
        NextTry::At(now + back_off(self.recent_failures, first, longest))
    }

    /// Why the try that is under way has failed.
    fn fault_of_try(&self, next_try: &NextTry, context: &Context) -> Option<Cause> {
        match next_try {
            NextTry::At(_) | NextTry::Counting(_) | NextTry::Recounting(_) => None,
            NextTry::Testing { test: SelfTestState { last_result: LastResult::Broken { why, .. }, .. }, .. } => {
                Some(self.broken_path(why))
            }
            NextTry::Testing { .. } | NextTry::Loading => {
                self.ebpf_state(context).final_failure().cloned().map(Cause::Failed)
            }
        }
    }

    fn advance_next_try(&mut self, context: &Context, now: Time, outbox: &mut Outbox) {
        let Mode::Fallback(fallback) = &self.mode else { return };
        let (vip, ebpf, handed_over) = (self.address, self.ebpf_state(context), fallback.handed_over);
        if let Some(cause) = self.ebpf_blocker(context).or_else(|| self.fault_of_try(&fallback.next_try, context)) {
            let next_try = self.schedule_next_try(&cause, now);
            self.mode = Mode::Fallback(Fallback { cause, handed_over, next_try });
            return;
        }
        let ebpf_has_vip = ebpf.has(|entry| entry.address == vip && matches!(entry.role, Role::Serve | Role::Yield));
        let next = match &fallback.next_try {
            NextTry::At(at) if *at <= now && vip.ip().is_loopback() => {
                NextTry::Testing { port: outbox.spare_port(), test: SelfTestState::new(self.ebpf()) }
            }
            // The VIP that displaced it has returned, and waits for the address to leave the node.
            NextTry::At(_) if fallback.cause == Cause::SharedWithFallback => NextTry::Loading,
            NextTry::At(at) if *at <= now => NextTry::Counting(outbox.push(|id| Action::CountConnections { id, vip })),
            NextTry::Testing { test, .. } if test.is_passing() => NextTry::Loading,
            NextTry::Loading if !ebpf_has_vip || ebpf.problem(vip).is_some() => return,
            NextTry::Loading if self.displaces_others() => {
                NextTry::Recounting(outbox.push(|id| Action::CountConnections { id, vip }))
            }
            NextTry::Loading => return self.return_to_ebpf(now),
            _ => return,
        };
        self.set_next_try(next);
        // eBPF may have kept the VIP throughout, and then no event would follow.
        self.advance_next_try(context, now, outbox);
    }

    fn set_next_try(&mut self, next: NextTry) {
        if let Mode::Fallback(fallback) = &mut self.mode {
            debug!(vip = %self.address, step = ?next, "trying eBPF again");
            fallback.next_try = next;
        }
    }

    pub fn handle_count(&mut self, id: ActionId, count: Option<usize>, now: Time) {
        let Mode::Fallback(Fallback { next_try, .. }) = &self.mode else { return };
        match *next_try {
            NextTry::Counting(asked) if asked == id && count == Some(0) => self.set_next_try(NextTry::Loading),
            NextTry::Recounting(asked) if asked == id && count == Some(0) => self.return_to_ebpf(now),
            NextTry::Counting(asked) | NextTry::Recounting(asked) if asked == id => {
                self.set_next_try(NextTry::At(now + COUNT_INTERVAL));
            }
            _ => {}
        }
    }

    fn return_to_ebpf(&mut self, now: Time) {
        debug!(vip = %self.address, to = %self.ebpf(), "returning to eBPF");
        (self.mode, self.test) = (Mode::Ebpf { since: now }, SelfTestState::new(self.ebpf()));
    }

    /// Runs the self-test on a spare port, once the dataplane has that port.
    pub fn start_spare_port_test(&mut self, context: &Context, now: Time, outbox: &mut Outbox) {
        let (vip, ebpf) = (self.address, self.ebpf_state(context));
        let Mode::Fallback(Fallback { next_try: NextTry::Testing { port, test }, .. }) = &mut self.mode else { return };
        let (target, backends) = (SocketAddr::new(vip.ip(), *port), test.backends(vip, context.plan));
        if test.is_due(now) && ebpf.has(|entry| entry.address == target) && !backends.is_empty() {
            test.prepare(target);
            test.start(backends, now, outbox);
        }
    }
}
