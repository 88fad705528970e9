//! When a failed backend's connections are reset. That needs evidence against it, and a better place for its clients.

use std::time::Duration;

use tracing::debug;

use super::{
    Pool,
    backend::{Health, RETRY_INTERVAL, ResetState, silence::MIN_CHECK_GAP},
    event::Action,
};
use crate::model::{BackendState, Time, back_off};

const UNREADY_GRACE: Duration = Duration::from_secs(10);
/// Backends that were all down together are probably returning together, so nothing is reset for this long.
const PAUSE_AFTER_OUTAGE: Duration = Duration::from_secs(10);
/// A pass older than this does not show that a backend is a better place now.
const FRESH_PASS: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

impl Pool {
    pub(super) fn pause_resets_if_all_are_down(&mut self, now: Time) {
        if self.in_plan().next().is_some() && self.in_plan().all(|backend| backend.is_down()) {
            self.resets_paused_until = now + PAUSE_AFTER_OUTAGE;
        }
    }

    /// When `index` will have been unready for long enough beside a backend that was ready all that time.
    fn unready_reset_at(&self, index: usize) -> Option<Time> {
        let backend = &self.backends[index];
        if !backend.is_unready() || matches!(backend.reset, ResetState::Issued { .. }) {
            return None;
        }
        let better_since = self.better_than(index).into_iter().map(|other| self.backends[other].health_since).min()?;
        Some((backend.health_since.max(better_since) + UNREADY_GRACE).max(self.resets_paused_until))
    }

    pub(super) fn poll_reset(&mut self, index: usize, now: Time) {
        let better = self.better_than(index);
        let backend = &mut self.backends[index];
        if better.is_empty() {
            // It may be getting connections again, as a last resort.
            backend.reset = ResetState::NotIssued;
            return;
        }
        let failures = match backend.reset {
            ResetState::NotIssued => 0,
            ResetState::Failed { failures, retry_at } if retry_at <= now => failures,
            ResetState::Failed { .. } | ResetState::Issued { .. } => return,
        };
        if now < self.resets_paused_until {
            return;
        }
        let state = if backend.health == Health::Dead {
            let is_confirmed = backend.silence.current.as_ref().is_some_and(|check| {
                let is_recent = check.last_step_at + RETRY_INTERVAL > now && check.started >= self.resets_paused_until;
                is_recent && check.confirms_death()
            });
            if !is_confirmed {
                return backend.silence.request(now, self.dead_after + MIN_CHECK_GAP);
            }
            backend.silence.next_at = None;
            BackendState::Dead
        } else if self.unready_reset_at(index).is_some_and(|at| at <= now) {
            if better.iter().all(|&other| self.backends[other].passed_at + FRESH_PASS < now) {
                for other in better {
                    self.backends[other].probes.soon(now);
                }
                return;
            }
            BackendState::Unready
        } else {
            return;
        };
        let better: Vec<_> = better.iter().map(|&other| self.backends[other].member.address).collect();
        let backend = &mut self.backends[index];
        let down_for = now.saturating_sub(backend.health_since);
        debug!(backend = %backend.member.address, %state, ?down_for, ?better, failures, "resetting its connections");
        backend.reset = ResetState::Issued { failures };
        backend.recovery.record_reset(now);
        backend.actions.push(Action::Reset(state));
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
            _ => None,
        };
        let times = [retry_at, self.unready_reset_at(index), Some(self.resets_paused_until)];
        times.into_iter().flatten().filter(|&at| at > now).min()
    }
}
