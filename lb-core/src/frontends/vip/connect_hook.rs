//! The place in the connect hook of an intercepted endpoint, or of a VIP that tc cannot serve.
//!
//! It needs no fallback: without the hook, the endpoint itself serves, or the proxy does.

use std::time::Duration;

use super::{
    event::{ActionId, Outbox, SelfTestOutcome},
    input::DataplaneChoice,
    layout::{LayoutEntry, Role},
    self_test::{LastResult, SelfTestState},
    state::{Cause, Context},
    status::VipReason,
};
use crate::model::{Dataplane, HookState, Interception, Time, back_off};

const FIRST_RETRY: Duration = Duration::from_secs(10);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

#[derive(Debug)]
pub struct ConnectHook {
    pub interception: Interception,
    pub test: SelfTestState,
    /// Why the hook has failed, and when it is tried again.
    failure: Option<(Cause, Option<Time>)>,
    failures: u32,
}

impl ConnectHook {
    pub fn new(interception: Interception) -> Self {
        Self { interception, test: SelfTestState::of_endpoint(), failure: None, failures: 0 }
    }

    /// A reason to keep off the hook that is known without trying it.
    fn blocker(&self, context: &Context) -> Option<String> {
        if context.choice == DataplaneChoice::Proxy {
            Some("--dataplane proxy rules out the connect hook".into())
        } else if context.dataplanes.socket.is_hidden() {
            Some(Cause::HiddenPins.to_string())
        } else {
            context.cilium_needs_hook_of(self.interception.address).then(|| Cause::Cilium.to_string())
        }
    }

    fn is_resting(&self) -> bool {
        matches!(self.failure, Some((_, Some(_))))
    }

    pub fn layout_entry(&self, context: &Context) -> Option<LayoutEntry> {
        let Interception { address, ref backends, has_moved, outlives_agent } = self.interception;
        let places = context.plan.iter().enumerate().filter(|(_, entry)| backends.contains(&entry.address));
        let backends = places.filter_map(|(place, _)| 1u32.checked_shl(place as u32)).sum();
        let entry = LayoutEntry::new(address, Role::Intercept { backends, has_moved, outlives_agent });
        (self.blocker(context).is_none() && !self.is_resting()).then_some(entry)
    }

    /// Leaves the hook when it has failed, and comes back after a pause.
    pub fn advance(&mut self, context: &Context, now: Time) {
        self.test.expire(now);
        if let Some((_, retry_at)) = &mut self.failure
            && retry_at.take_if(|at| *at <= now).is_some()
        {
            return;
        }
        if self.layout_entry(context).is_none() {
            self.test = SelfTestState::of_endpoint();
            return;
        }
        let cause = match (context.dataplanes.socket.final_failure(), &self.test.last_result) {
            (Some(failure), _) => Cause::Failed(failure.clone()),
            (None, LastResult::Broken { why, in_a_row: 2.. }) => {
                Cause::PathBroken { dataplane: Dataplane::Socket, why: format!("eBPF {why}") }
            }
            _ => return,
        };
        self.failures += 1;
        self.failure = Some((cause, Some(now + back_off(self.failures, FIRST_RETRY, LONGEST_RETRY))));
        self.test = SelfTestState::of_endpoint();
    }

    pub fn start_self_test(&mut self, context: &Context, now: Time, outbox: &mut Outbox) {
        let Interception { address, backends, .. } = &self.interception;
        let mut plan = context.plan.to_vec();
        plan.retain(|entry| backends.contains(&entry.address));
        let backends = self.test.backends(*address, &plan);
        let is_in_place = context.dataplanes.socket.has(|entry| entry.address == *address);
        if is_in_place && self.test.is_due(now) && !backends.is_empty() {
            self.test.prepare(*address);
            self.test.start(backends, now, outbox);
        }
    }

    /// Returns true if the result proves the dataplane.
    pub fn handle_self_test(
        &mut self,
        id: ActionId,
        outcome: &SelfTestOutcome,
        now: Time,
        outbox: &mut Outbox,
    ) -> bool {
        let has_passed = self.test.handle_outcome(self.interception.address, id, outcome, now, outbox)
            && *outcome == SelfTestOutcome::Passed;
        if has_passed {
            (self.failure, self.failures) = (None, 0);
        }
        has_passed
    }

    pub fn deadlines(&self) -> impl Iterator<Item = Option<Time>> {
        self.test.deadlines().into_iter().chain(self.failure.iter().map(|(_, retry_at)| *retry_at))
    }

    /// A failure stands until a later try has passed.
    pub fn state(&self, context: &Context) -> HookState {
        match self.blocker(context).or(self.failure.as_ref().map(|(cause, _)| cause.to_string())) {
            Some(why) if context.dataplanes.socket.awaits_takeover() => {
                HookState::Unattended(format!("{why}; {}", VipReason::EarlierProgramsRemain))
            }
            Some(why) => HookState::Unavailable(why),
            None if self.test.is_passing() => HookState::Proven,
            None => HookState::Unproven,
        }
    }
}
