//! When a failed backend's connections are reset. That needs evidence against it, and a better place for its clients.

use std::time::Duration;

use tracing::debug;

use super::{
    Pool,
    backend::{Health, RETRY_INTERVAL, ResetState, silence::MIN_CHECK_GAP},
    comparison::{self, Comparison},
    event::Action,
};
use crate::model::{BackendReason, BackendState, STALL_FACTOR, Time, back_off};

/// Backends that were all down together are probably returning together, so nothing is reset for this long.
const PAUSE_AFTER_OUTAGE: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// Each reset of waiting clients walks the dataplanes' tables, so they come no closer together than this.
const WAITING_RESET_GAP: Duration = Duration::from_millis(200);

impl Pool {
    pub(super) fn pause_resets_if_all_are_down(&mut self, now: Time) {
        if self.in_plan().next().is_some() && self.in_plan().all(|backend| backend.is_down()) {
            self.resets_paused_until = now + PAUSE_AFTER_OUTAGE;
        }
    }

    pub(super) fn poll_reset(&mut self, index: usize, now: Time) {
        let better = self.better_than(index);
        let backend = &mut self.backends[index];
        if better.is_empty() {
            // It may be getting connections again, as a last resort.
            (backend.reset, backend.comparison) = (ResetState::NotIssued, None);
            return;
        }
        let failures = match backend.reset {
            ResetState::NotIssued | ResetState::WaitingOnly { .. } => 0,
            ResetState::Failed { failures, retry_at } if retry_at <= now => failures,
            ResetState::Failed { .. } | ResetState::Issued { .. } => return,
        };
        let state = if backend.health == Health::Dead {
            backend.comparison = None;
            if !self.poll_dead_backend(index, now) {
                return;
            }
            BackendState::Dead
        } else if self.poll_comparison(index, now) {
            if !self.backends[index].is_unready() {
                self.backends[index].set_health(Health::Unready(BackendReason::Hung), now);
            }
            BackendState::Unready
        } else {
            return;
        };
        let better: Vec<_> = better.iter().map(|&other| self.backends[other].member.address).collect();
        let backend = &mut self.backends[index];
        let down_for = now.saturating_sub(backend.health_since);
        debug!(backend = %backend.member.address, %state, ?down_for, ?better, failures, "resetting its connections");
        (backend.reset, backend.comparison) = (ResetState::Issued { failures }, None);
        backend.recovery.record_reset(now);
        backend.actions.push(Action::Reset(state));
    }

    /// Moves the clients that wait for a dead backend. Returns true once it has been silent for so long that this is no
    /// mere stall, and its idle clients should be moved too.
    fn poll_dead_backend(&mut self, index: usize, now: Time) -> bool {
        if now < self.resets_paused_until {
            return false;
        }
        let backend = &mut self.backends[index];
        // One check has passed before the verdict, and the last one takes as long again.
        let last_check_at = backend.health_since + self.dead_after * (STALL_FACTOR - 2);
        let confirmed = backend.silence.current.as_ref().filter(|check| {
            let is_recent = check.last_step_at + RETRY_INTERVAL > now && check.started >= self.resets_paused_until;
            is_recent && check.confirms_death()
        });
        if confirmed.is_some_and(|check| check.started >= last_check_at) {
            backend.silence.next_at = None;
            return true;
        }
        let moves_waiting_clients = match backend.reset {
            ResetState::WaitingOnly { last_at, is_needed_again } => {
                // The verdict stands until the last check should have ended.
                is_needed_again && (last_at + WAITING_RESET_GAP..last_check_at + self.dead_after).contains(&now)
            }
            _ => confirmed.is_some(),
        };
        if moves_waiting_clients {
            debug!(backend = %backend.member.address, "resetting the connections whose clients wait for it");
            backend.reset = ResetState::WaitingOnly { last_at: now, is_needed_again: false };
            backend.silence.next_at = None;
            backend.recovery.record_reset(now);
            backend.actions.push(Action::ResetWaiting);
        }
        let check_at = if let ResetState::WaitingOnly { .. } = backend.reset { now.max(last_check_at) } else { now };
        backend.silence.request(check_at, self.dead_after + MIN_CHECK_GAP);
        false
    }

    pub(super) fn handle_reset_failure(&mut self, index: usize, now: Time) {
        let reset = &mut self.backends[index].reset;
        if let ResetState::Issued { failures } = *reset {
            let failures = failures + 1;
            *reset = ResetState::Failed { failures, retry_at: now + back_off(failures, FIRST_RETRY, LONGEST_RETRY) };
        }
    }

    pub(super) fn reset_deadline(&self, index: usize, now: Time) -> Option<Time> {
        let retry_at = match self.backends[index].reset {
            ResetState::Failed { retry_at, .. } => Some(retry_at),
            ResetState::WaitingOnly { last_at, is_needed_again: true } => Some(last_at + WAITING_RESET_GAP),
            _ => None,
        };
        let backend = &self.backends[index];
        let is_turning_slow = backend.health == Health::Ready && backend.failing_since(now).is_some();
        let is_comparing = is_turning_slow || !matches!(backend.comparison, None | Some(Comparison::Explained { .. }));
        let times = [retry_at, is_comparing.then_some(now + comparison::TICK), Some(self.resets_paused_until)];
        times.into_iter().flatten().filter(|&at| at > now).min()
    }
}
