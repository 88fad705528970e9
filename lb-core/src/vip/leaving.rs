//! When a VIP leaves eBPF, and what becomes of the connections that it has there.

use std::time::Duration;

use tracing::debug;

use super::{
    clients::{ClientFailure, FailingClients},
    event::{Action, ActionId, Leftovers, Outbox},
    input::DataplaneChoice,
    layout::{FailureKind, Problem},
    phase::{CaptureMethod, Cause, Context, EbpfDuty, Fallback, LeftoverCheck, Phase, Retry, Vip},
    returning::FIRST_RETRY,
    self_test::LastResult,
};
use crate::model::{Dataplane, Time};

const LEFTOVER_CHECK_INTERVAL: Duration = Duration::from_secs(15);
/// After this long on eBPF, a VIP's earlier failures no longer make it wait longer.
const FAILURE_MEMORY: Duration = Duration::from_secs(300);

impl Vip {
    /// Why the VIP cannot stay on eBPF.
    pub fn ebpf_fault(&self, context: &Context) -> Option<Cause> {
        let ebpf = self.ebpf_state(context);
        if let Some(failure) = ebpf.final_failure() {
            return Some(Cause::Failed(failure.clone()));
        }
        if let LastResult::Broken { why, in_a_row } = &self.test.last_result {
            // A path that may be carrying connections is not given up on the word of one test.
            let needed = if self.test.has_ever_passed || ebpf.is_adopted() { 2 } else { 1 };
            if *in_a_row >= needed {
                return Some(Cause::PathBroken { dataplane: self.ebpf(), why: format!("eBPF {why}") });
            }
        }
        // The floating VIP has more to lose by leaving than one client has to gain.
        let failing = self.failing_clients.confirmed().filter(|_| !self.is_floating());
        self.ebpf_blocker(context).or(failing.cloned().map(Cause::ClientFails))
    }

    pub fn handle_client_failure(&mut self, failure: ClientFailure, now: Time) {
        if matches!(self.phase, Phase::Ebpf { .. }) {
            self.failing_clients.handle_report(failure, &self.test.last_result, now);
            self.test.request(now);
        }
    }

    /// With `--dataplane ebpf`, the reason for which the agent must exit. It never does once the dataplane has worked.
    pub fn fatal_fault(&self, context: &Context) -> Option<Cause> {
        let ebpf = self.ebpf_state(context);
        let must_work = context.choice == DataplaneChoice::Ebpf && !self.is_reloaded;
        if !must_work || !matches!(self.phase, Phase::Ebpf { .. }) || ebpf.is_proven() {
            return None;
        }
        self.ebpf_fault(context).filter(|cause| match cause {
            Cause::Failed(failure) => failure.kind == FailureKind::Lasting || !ebpf.is_adopted(),
            Cause::PathBroken { .. } | Cause::HiddenPins => true,
            Cause::ClientFails(_) | Cause::NoBackendOfFamily { .. } | Cause::Cilium | Cause::SharedWithService => false,
        })
    }

    pub fn leave_ebpf_if_it_fails(&mut self, context: &Context, now: Time) {
        let Phase::Ebpf { since } = self.phase else { return };
        self.failing_clients.expire(now);
        let Some(cause) = self.ebpf_fault(context).filter(|_| context.choice == DataplaneChoice::Auto) else { return };
        if self.is_better_kept(&cause, context) {
            return;
        }
        if since + FAILURE_MEMORY <= now {
            self.recent_failures = 0;
        }
        let method = match cause {
            _ if self.needs_no_capture() => CaptureMethod::None,
            // In these cases eBPF has no connections to keep, and is not expected back soon.
            Cause::NoBackendOfFamily { .. } => CaptureMethod::Address,
            _ if cause.is_lasting() && !self.ebpf_state(context).is_proven() => CaptureMethod::Address,
            _ => CaptureMethod::Rules,
        };
        debug!(vip = %self.address, from = %self.ebpf(), %cause, ?method, "leaving eBPF");
        let retry = self.wait_to_retry(&cause, now);
        self.failing_clients = FailingClients::default();
        self.phase = Phase::Fallback(Fallback { cause, method, ebpf_duty: EbpfDuty::HandingOver, retry });
    }

    /// A shortage is waited out if the only fallback is the address, which would cut what the programs still carry.
    fn is_better_kept(&self, cause: &Cause, context: &Context) -> bool {
        let ebpf = self.ebpf_state(context);
        let is_shortage = matches!(cause, Cause::Failed(_)) && !cause.is_lasting();
        let port_is_taken =
            self.is_yielded_on(Dataplane::Proxy, context) || context.host.has_listener_on(self.address) == Some(true);
        is_shortage && (ebpf.is_adopted() || ebpf.is_proven()) && !self.needs_no_capture() && port_is_taken
    }

    /// Rules can lead only to our own listener, because another's cannot reply from an address that is not the node's.
    pub fn use_address_if_rules_cannot_work(&mut self, context: &Context, now: Time) {
        let cannot_work = self.is_yielded_on(Dataplane::Proxy, context)
            || matches!(
                context.dataplanes.proxy.problem(self.address),
                Some(Problem::PortTaken | Problem::CannotAddRules(_))
            );
        if let Phase::Fallback(fallback) = &mut self.phase
            && fallback.method == CaptureMethod::Rules
            && cannot_work
        {
            debug!(vip = %self.address, "routing rules cannot lead to the proxy, so the address goes on the node");
            (fallback.method, fallback.ebpf_duty) = (CaptureMethod::Address, EbpfDuty::HandingOver);
            fallback.retry = Retry::after_refusal(self.recent_failures, now);
        }
    }

    /// Whether the dataplane that replaces eBPF is taking the VIP's connections.
    fn replacement_is_in_place(&self, context: &Context) -> bool {
        let (proxy, entry) = (&context.dataplanes.proxy, self.proxy_entry(context));
        let can_serve = matches!(proxy.problem(self.address), None | Some(Problem::PortTaken));
        self.dataplane(context) == Dataplane::Local || (proxy.has(|has| Some(*has) == entry) && can_serve)
    }

    pub fn finish_handover(&mut self, context: &Context, now: Time) {
        let (ebpf, is_in_place) = (self.ebpf_state(context), self.replacement_is_in_place(context));
        let floats = self.is_floating();
        match &mut self.phase {
            Phase::Chosen { handed_over } => *handed_over |= is_in_place,
            // The dataplane has loaded after all, so it is better tried than taken away.
            Phase::Fallback(Fallback { cause: Cause::Failed(_), ebpf_duty: EbpfDuty::HandingOver, retry, method })
                if ebpf.has(|entry| entry.address == self.address) && *method != CaptureMethod::Address && !floats =>
            {
                if let Retry::Waiting { since, until } = retry {
                    *until = (*until).min(*since + FIRST_RETRY);
                }
            }
            // An earlier agent's programs stay for as long as this one may yet take them over.
            Phase::Fallback(Fallback { cause: Cause::Failed(_) | Cause::HiddenPins, .. }) if ebpf.awaits_takeover() => {
            }
            Phase::Fallback(fallback) if fallback.ebpf_duty == EbpfDuty::HandingOver && is_in_place => {
                let can_coexist = fallback.method == CaptureMethod::Rules || floats;
                fallback.ebpf_duty = if can_coexist && ebpf.has_confirmed(self.address) {
                    EbpfDuty::Connections { may_have_pods: true, check: LeftoverCheck::Due(now) }
                } else {
                    EbpfDuty::Nothing
                };
            }
            Phase::Fallback(_) | Phase::Ebpf { .. } => {}
        }
    }

    /// Stuck connections are reset only while the fallback is seen to work, so that their clients find a better path.
    pub fn check_leftovers_if_due(&mut self, context: &Context, now: Time, outbox: &mut Outbox) {
        let is_ready = self.is_ready(context) && self.replacement_is_in_place(context);
        if let Phase::Fallback(Fallback { ebpf_duty: EbpfDuty::Connections { check, .. }, .. }) = &mut self.phase
            && matches!(*check, LeftoverCheck::Due(at) if at <= now)
            && is_ready
        {
            *check = LeftoverCheck::Running(outbox.push(|id| Action::CheckLeftovers { id, vip: self.address }));
        }
    }

    pub fn handle_leftovers(&mut self, id: ActionId, result: Option<Leftovers>, now: Time) {
        let Phase::Fallback(Fallback { ebpf_duty, .. }) = &mut self.phase else { return };
        let EbpfDuty::Connections { may_have_pods, check } = *ebpf_duty else { return };
        if check != LeftoverCheck::Running(id) {
            return;
        }
        debug!(vip = %self.address, leftovers = ?result, "checked its connections on the packet dataplane");
        let check = LeftoverCheck::Due(now + LEFTOVER_CHECK_INTERVAL);
        *ebpf_duty = match result {
            // The pods must have their new path before they lose the old one.
            Some(Leftovers::None) if may_have_pods => {
                EbpfDuty::Connections { may_have_pods: false, check: LeftoverCheck::Due(now) }
            }
            Some(Leftovers::None) => EbpfDuty::Nothing,
            Some(Leftovers::HostOnly) => EbpfDuty::Connections { may_have_pods: false, check },
            // Pods that were once sent to the proxy are not sent back, which would cut them.
            Some(Leftovers::Forwarded) | None => EbpfDuty::Connections { may_have_pods, check },
        };
    }
}
