//! One dataplane as a whole: what it was asked to serve, what it has confirmed, and when to ask again.

use std::{net::SocketAddr, time::Duration};

use tracing::debug;

use super::{
    event::{Action, ActionId, Outbox},
    input::Inheritance,
    layout::{Applied, Failure, FailureKind, Layout, LayoutEntry, Problem},
};
use crate::model::{Dataplane, PlanEntry, Time, back_off};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// A dataplane that may be carrying connections gets this many tries before its VIPs leave it.
const ATTEMPTS: u32 = 3;

#[derive(Debug)]
pub struct DataplaneState {
    dataplane: Dataplane,
    state: State,
}

#[derive(Debug)]
enum State {
    /// This agent has not touched it, or has removed it.
    Idle(Inheritance),
    Active(Active),
    Removing {
        id: ActionId,
        failures: u32,
        retry_at: Option<Time>,
    },
}

#[derive(Debug)]
struct Active {
    layout: Layout,
    /// This is the first action that carried `layout`. The results of earlier ones are out of date.
    layout_since: ActionId,
    progress: Progress,
    /// The last success, which may be for an earlier layout.
    confirmed: Option<(Layout, Applied)>,
    needs_apply: bool,
    /// An earlier agent left it in the kernel.
    adopted: bool,
    /// A self-test has gone through it.
    proven: bool,
}

#[derive(Debug)]
enum Progress {
    Applying,
    Applied,
    Failed { failure: Failure, count: u32, retry_at: Option<Time> },
}

impl DataplaneState {
    pub fn new(dataplane: Dataplane, inheritance: Inheritance) -> Self {
        Self { dataplane, state: State::Idle(inheritance) }
    }

    fn active(&self) -> Option<&Active> {
        if let State::Active(active) = &self.state { Some(active) } else { None }
    }

    pub fn is_hidden(&self) -> bool {
        matches!(self.state, State::Idle(Inheritance::Hidden))
    }

    pub fn is_adopted(&self) -> bool {
        matches!(self.state, State::Idle(Inheritance::Pinned)) || self.active().is_some_and(|active| active.adopted)
    }

    pub fn is_proven(&self) -> bool {
        self.active().is_some_and(|active| active.proven)
    }

    pub fn is_active(&self) -> bool {
        self.active().is_some()
    }

    pub fn has_loaded(&self) -> bool {
        self.active().is_some_and(|active| active.confirmed.is_some())
    }

    /// Whether an earlier agent's programs are forwarding, and this agent may yet manage to take them over.
    pub fn awaits_takeover(&self) -> bool {
        let is_refused = self.failure().is_some_and(|failure| failure.kind == FailureKind::Lasting);
        self.is_hidden() || (self.is_adopted() && !is_refused && !self.has_loaded())
    }

    /// Whether a change of layout, or the removal, has been asked for and not yet answered.
    pub fn is_busy(&self) -> bool {
        match &self.state {
            State::Idle(_) => false,
            State::Active(active) => matches!(active.progress, Progress::Applying),
            State::Removing { failures, .. } => *failures == 0,
        }
    }

    /// Whether the dataplane has confirmed its present layout, and that has such an entry.
    pub fn has(&self, is_wanted: impl Fn(&LayoutEntry) -> bool) -> bool {
        self.active().is_some_and(|a| matches!(a.progress, Progress::Applied) && a.layout.iter().any(is_wanted))
    }

    /// Whether the last layout that the dataplane confirmed has the address.
    pub fn has_confirmed(&self, address: SocketAddr) -> bool {
        let confirmed = self.active().and_then(|active| active.confirmed.as_ref());
        confirmed.is_some_and(|(layout, _)| layout.iter().any(|entry| entry.address == address))
    }

    pub fn problem(&self, address: SocketAddr) -> Option<&Problem> {
        self.active()?.confirmed.as_ref()?.1.problems.get(&address)
    }

    pub fn failure(&self) -> Option<&Failure> {
        if let Progress::Failed { failure, .. } = &self.active()?.progress { Some(failure) } else { None }
    }

    /// The failure, once it is reason enough for the VIPs to leave.
    pub fn final_failure(&self) -> Option<&Failure> {
        let active = self.active()?;
        let Progress::Failed { failure, count, .. } = &active.progress else { return None };
        let is_final = match failure.kind {
            FailureKind::LinkDown => false,
            FailureKind::Temporary if active.adopted => *count >= ATTEMPTS,
            FailureKind::Temporary | FailureKind::Lasting => !active.proven || *count >= ATTEMPTS,
        };
        is_final.then_some(failure)
    }

    pub fn mark_proven(&mut self) {
        if let State::Active(active) = &mut self.state {
            active.proven = true;
        }
    }

    pub fn request_apply(&mut self) {
        if let State::Active(active) = &mut self.state {
            active.needs_apply = true;
        }
    }

    /// Returns true if the path through the dataplane has changed.
    pub fn handle_applied(&mut self, id: ActionId, result: Result<Applied, Failure>, now: Time) -> bool {
        let State::Active(active) = &mut self.state else { return false };
        let path_changed = result.as_ref().is_ok_and(|applied| applied.path_changed);
        if id < active.layout_since {
            return path_changed;
        }
        active.progress = match result {
            Ok(applied) => {
                active.confirmed = Some((active.layout.clone(), applied));
                Progress::Applied
            }
            Err(failure) => {
                debug!(dataplane = %self.dataplane, kind = ?failure.kind, error = failure.message, "apply failed");
                match active.progress {
                    // A change of the plan caused this attempt. A burst of those is no more evidence than one.
                    Progress::Failed { count, retry_at: Some(at), .. } => {
                        Progress::Failed { failure, count, retry_at: Some(at) }
                    }
                    Progress::Failed { count, .. } => Progress::failed(failure, count + 1, now),
                    Progress::Applying | Progress::Applied => Progress::failed(failure, 1, now),
                }
            }
        };
        path_changed
    }

    pub fn handle_removed(&mut self, answered: ActionId, ok: bool, now: Time) {
        match &mut self.state {
            State::Removing { id, .. } if *id == answered && ok => self.state = State::Idle(Inheritance::Nothing),
            State::Removing { id, failures, retry_at } if *id == answered => {
                *failures += 1;
                *retry_at = Some(now + back_off(*failures, FIRST_RETRY, LONGEST_RETRY));
            }
            _ => {}
        }
    }

    /// Asks for whatever brings the dataplane in line with `layout`. An empty layout removes it.
    pub fn reconcile(&mut self, layout: Layout, plan: &[PlanEntry], now: Time, outbox: &mut Outbox) {
        if layout.is_empty() {
            return self.remove(now, outbox);
        }
        let dataplane = self.dataplane;
        let mut apply = |layout: &Layout| {
            outbox.push(|id| Action::Apply { id, dataplane, layout: layout.clone(), plan: plan.into() })
        };
        match &mut self.state {
            State::Idle(Inheritance::Hidden) => {}
            // With nothing known, the plan that an earlier agent left is better than an empty one.
            State::Idle(Inheritance::Pinned) if plan.is_empty() => {}
            State::Idle(_) | State::Removing { .. } => {
                self.state = State::Active(Active {
                    layout_since: apply(&layout),
                    layout,
                    progress: Progress::Applying,
                    confirmed: None,
                    needs_apply: false,
                    adopted: self.is_adopted(),
                    proven: false,
                });
            }
            State::Active(active) => {
                let retry_is_due = match &mut active.progress {
                    Progress::Failed { retry_at, .. } => retry_at.take_if(|at| *at <= now).is_some(),
                    Progress::Applying | Progress::Applied => false,
                };
                if active.layout != layout {
                    (active.layout_since, active.layout) = (apply(&layout), layout);
                    // A failure stands until an attempt succeeds, so that its count and its back-off are kept.
                    if !matches!(active.progress, Progress::Failed { .. }) {
                        active.progress = Progress::Applying;
                    }
                } else if active.needs_apply || retry_is_due {
                    apply(&layout);
                }
                active.needs_apply = false;
            }
        }
    }

    fn remove(&mut self, now: Time, outbox: &mut Outbox) {
        let failures = match self.state {
            State::Idle(Inheritance::Nothing) => return,
            State::Removing { failures, retry_at: Some(at), .. } if at <= now => failures,
            State::Removing { .. } => return,
            State::Idle(_) | State::Active(_) => 0,
        };
        let id = outbox.push(|id| Action::Remove { id, dataplane: self.dataplane });
        self.state = State::Removing { id, failures, retry_at: None };
    }

    pub fn deadline(&self) -> Option<Time> {
        match &self.state {
            State::Active(Active { progress: Progress::Failed { retry_at, .. }, .. })
            | State::Removing { retry_at, .. } => *retry_at,
            State::Idle(_) | State::Active(_) => None,
        }
    }
}

impl Progress {
    fn failed(failure: Failure, count: u32, now: Time) -> Self {
        Self::Failed { failure, count, retry_at: Some(now + back_off(count, FIRST_RETRY, LONGEST_RETRY)) }
    }
}

/// The three dataplanes that can be installed.
#[derive(Debug)]
pub struct DataplaneStates {
    pub socket: DataplaneState,
    pub packet: DataplaneState,
    pub proxy: DataplaneState,
}

impl DataplaneStates {
    /// [`Dataplane::Local`] installs nothing. It is given the proxy's state, which then never has its VIP.
    pub fn get(&self, dataplane: Dataplane) -> &DataplaneState {
        match dataplane {
            Dataplane::Socket => &self.socket,
            Dataplane::Packet => &self.packet,
            Dataplane::Proxy | Dataplane::Local | Dataplane::Netfilter => &self.proxy,
        }
    }

    pub fn get_mut(&mut self, dataplane: Dataplane) -> &mut DataplaneState {
        match dataplane {
            Dataplane::Socket => &mut self.socket,
            Dataplane::Packet => &mut self.packet,
            Dataplane::Proxy | Dataplane::Local | Dataplane::Netfilter => &mut self.proxy,
        }
    }
}
