//! What self-tests have shown about one path, and when the next one runs.

use std::{net::SocketAddr, time::Duration};

use lb_common::Tier;
use tracing::debug;

use super::event::{Action, ActionId, Depth, Outbox, SelfTest, SelfTestOutcome};
use crate::model::{BackendState, Dataplane, PlanEntry, Time};

/// A pass that is older than this proves nothing about the present.
pub const PASS_LIFETIME: Duration = Duration::from_secs(30);
/// The time between self-tests of a working path. It leaves room for several more tries before the pass expires.
const INTERVAL_MS: std::ops::Range<u64> = 15_000..20_000;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// However often the network changes, self-tests of one path start no closer together than this.
const MIN_GAP: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LastResult {
    /// No self-test has had a clear result lately.
    None,
    Passed {
        at: Time,
    },
    Broken {
        why: String,
        in_a_row: u32,
    },
    TableFull,
}

#[derive(Clone, Debug)]
enum Run {
    Due(Time),
    /// The dataplane is being given the target.
    Preparing {
        target: SocketAddr,
    },
    /// `outdated` means that the path has changed since it started.
    Running {
        id: ActionId,
        target: SocketAddr,
        outdated: bool,
    },
}

#[derive(Clone, Debug)]
pub struct SelfTestState {
    pub dataplane: Dataplane,
    pub last_result: LastResult,
    pub has_ever_passed: bool,
    is_of_endpoint: bool,
    run: Run,
    last_started: Option<Time>,
}

impl SelfTestState {
    pub fn new(dataplane: Dataplane) -> Self {
        let (last_result, run) = (LastResult::None, Run::Due(Time::ZERO));
        Self { dataplane, last_result, has_ever_passed: false, is_of_endpoint: false, run, last_started: None }
    }

    pub fn of_endpoint() -> Self {
        Self { is_of_endpoint: true, ..Self::new(Dataplane::Socket) }
    }

    pub fn is_passing(&self) -> bool {
        matches!(self.last_result, LastResult::Passed { .. })
    }

    /// The address that the dataplane must serve for the test that is under way.
    pub fn target(&self) -> Option<SocketAddr> {
        match self.run {
            Run::Due(_) => None,
            Run::Preparing { target } | Run::Running { target, .. } => Some(target),
        }
    }

    /// The target of a test that only waits for its dataplane.
    pub fn prepared_target(&self) -> Option<SocketAddr> {
        if let Run::Preparing { target } = self.run { Some(target) } else { None }
    }

    pub fn expire(&mut self, now: Time) {
        if matches!(self.last_result, LastResult::Passed { at } if at + PASS_LIFETIME <= now) {
            self.last_result = LastResult::None;
        }
    }

    pub fn is_due(&self, now: Time) -> bool {
        matches!(self.run, Run::Due(at) if at <= now)
    }

    pub fn prepare(&mut self, target: SocketAddr) {
        self.run = Run::Preparing { target };
    }

    /// Gives up on the test that is under way. Its result is ignored if it still comes.
    pub fn cancel(&mut self, now: Time) {
        self.run = Run::Due(self.earliest_start(now));
    }

    /// Gives up on a test that could not be set up, and leaves time for the reason to pass.
    pub fn postpone(&mut self, now: Time) {
        self.run = Run::Due(now + RETRY_INTERVAL);
    }

    fn earliest_start(&self, now: Time) -> Time {
        self.last_started.map_or(now, |last| now.max(last + MIN_GAP))
    }

    /// Has the path tested again soon, because it may have changed.
    pub fn request(&mut self, now: Time) {
        let earliest = self.earliest_start(now);
        match &mut self.run {
            Run::Due(at) => *at = (*at).min(earliest),
            Run::Preparing { .. } => {}
            Run::Running { outdated, .. } => *outdated = true,
        }
    }

    /// A path's first test goes through TLS. The later ones must cost an apiserver nothing.
    fn depth(&self) -> Depth {
        if self.has_ever_passed { Depth::Syn } else { Depth::Tls }
    }

    /// The backends among which the dataplane will choose. There are none while a test could not be judged.
    pub fn backends(&self, vip: SocketAddr, plan: &[PlanEntry]) -> Vec<SocketAddr> {
        let usable = || plan.iter().filter(|entry| entry.weight > 0 && self.dataplane.can_forward(vip, entry.address));
        let best = usable().map(|entry| entry.tier).min().unwrap_or(Tier::LastResort);
        let is_fit = |entry: &&PlanEntry| match self.depth() {
            Depth::Tls => entry.works() && entry.state != BackendState::Suspect,
            Depth::Syn => entry.answers(),
        };
        usable().filter(|entry| entry.tier == best).filter(is_fit).map(|entry| entry.address).collect()
    }

    pub fn start(&mut self, backends: Vec<SocketAddr>, now: Time, outbox: &mut Outbox) {
        let Run::Preparing { target } = self.run else { return };
        let (dataplane, depth, is_of_endpoint) = (self.dataplane, self.depth(), self.is_of_endpoint);
        let id =
            outbox.push(|id| Action::SelfTest(SelfTest { id, dataplane, target, is_of_endpoint, depth, backends }));
        (self.run, self.last_started) = (Run::Running { id, target, outdated: false }, Some(now));
    }

    /// Returns true if the result is that of the test under way.
    pub fn handle_outcome(
        &mut self,
        vip: SocketAddr,
        answered: ActionId,
        outcome: &SelfTestOutcome,
        now: Time,
        outbox: &mut Outbox,
    ) -> bool {
        let Run::Running { id, target, outdated } = self.run else { return false };
        if id != answered {
            return false;
        }
        debug!(%vip, dataplane = %self.dataplane, %target, depth = ?self.depth(), ?outcome, outdated, "self-test");
        let started = self.last_started.unwrap_or(now);
        self.run = Run::Due(now + RETRY_INTERVAL);
        match outcome {
            SelfTestOutcome::Passed => {
                (self.last_result, self.has_ever_passed) = (LastResult::Passed { at: started }, true);
                if !outdated {
                    self.run = Run::Due(started + Duration::from_millis(outbox.rng.u64(INTERVAL_MS)));
                }
            }
            SelfTestOutcome::Broken(why) => {
                let before = if let LastResult::Broken { in_a_row, .. } = self.last_result { in_a_row } else { 0 };
                self.last_result = LastResult::Broken { why: why.clone(), in_a_row: before + 1 };
            }
            SelfTestOutcome::TableFull => self.last_result = LastResult::TableFull,
            SelfTestOutcome::Inconclusive => {}
        }
        true
    }

    pub fn deadlines(&self) -> [Option<Time>; 2] {
        let due = if let Run::Due(at) = self.run { Some(at) } else { None };
        let expiry = if let LastResult::Passed { at } = self.last_result { Some(at + PASS_LIFETIME) } else { None };
        [due, expiry]
    }
}
