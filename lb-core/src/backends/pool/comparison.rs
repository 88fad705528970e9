//! Confirming that a backend whose probes fail or hang is worse than another, so that its clients gain by moving.
//!
//! A witness must pass twice, because one pass may be a cached result from before an outage of etcd. The backend must
//! then fail once more, because one failure may be a cached result from before the end of that outage.

use std::{net::SocketAddr, time::Duration};

use super::{
    Pool,
    backend::readiness::{CACHED_RESULT, Readiness, SLOW_PROBE},
};
use crate::model::Time;

/// A comparison is looked at this often while it is under way.
pub const TICK: Duration = Duration::from_millis(50);
/// An apiserver's cached failure outlives its cause by up to a second.
const CACHED_FAILURE: Duration = Duration::from_millis(1100);
/// The last probe has failed if it has not answered by then.
const LAST_PROBE_LIMIT: Duration = Duration::from_millis(500);
/// A witness's pass that is older than this does not show that it is a better place now.
const PASS_LIFE: Duration = Duration::from_secs(4);
/// The steps that follow the witness's second probe take this long.
const LAST_STEPS: Duration = CACHED_FAILURE.saturating_add(LAST_PROBE_LIMIT);
/// A probe to a machine that has died hangs too, and the keepalives have found that by now.
const KEEPALIVE_DETECTION: Duration = Duration::from_millis(2500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    FirstAsked {
        at: Time,
    },
    FirstPassed {
        witness: SocketAddr,
        started: Time,
    },
    SecondAsked {
        witness: SocketAddr,
        at: Time,
    },
    SecondPassed {
        witness: SocketAddr,
        at: Time,
    },
    /// The backend passed while the client that has waited since then went on waiting.
    Explained {
        wait: Time,
    },
}

impl Pool {
    /// Moves the comparison of `index` on. Returns true once it shows that its clients should be reset.
    pub(super) fn poll_comparison(&mut self, index: usize, now: Time) -> bool {
        let next = match self.backends[index].comparison {
            None => self.open_comparison(index, None, now),
            Some(Comparison::Explained { wait }) => self.open_comparison(index, Some(wait), now),
            Some(Comparison::FirstAsked { at }) => self.await_first_pass(index, at, now),
            Some(Comparison::FirstPassed { witness, started }) => self.await_grace(index, witness, started, now),
            Some(Comparison::SecondAsked { witness, at }) => self.await_second_pass(index, witness, at, now),
            Some(Comparison::SecondPassed { witness, at }) => {
                if self.backends[index].failing_since(now).is_none_or(|since| since > at) {
                    None
                } else if self.witness_index(index, witness).is_none() || now > at + PASS_LIFE {
                    Some(Comparison::FirstAsked { at: now })
                } else {
                    return self.has_failed_again(index, at + CACHED_FAILURE, now)
                        && self.grace_is_over(index, now, now);
                }
            }
        };
        self.backends[index].comparison = next;
        if let Some(Comparison::FirstAsked { at } | Comparison::SecondAsked { at, .. }) = next {
            for witness in self.witnesses_for(index) {
                if self.backends[witness].passed_at < at {
                    self.backends[witness].probes.soon(now);
                }
            }
        }
        false
    }

    fn open_comparison(&self, index: usize, explained: Option<Time>, now: Time) -> Option<Comparison> {
        let backend = &self.backends[index];
        let waiting_since = backend.readiness.waiting_since(now);
        // The estimate of when a wait began moves a little from one report to the next.
        let is_unexplained = |since: Time| explained.is_none_or(|wait| since > wait + SLOW_PROBE);
        let has_waited = waiting_since.is_some_and(|since| now >= since + SLOW_PROBE && is_unexplained(since));
        // A silent backend is left to the silence check, which costs the others no request.
        let is_reachable = backend.answers() && backend.silence.current.is_none();
        let has_failed = backend.is_unready()
            || backend.failing_since(now).is_some_and(|since| {
                let is_waited_for = waiting_since.is_some() || self.has_unseen_clients(index);
                now >= since + if is_waited_for { SLOW_PROBE } else { KEEPALIVE_DETECTION }
            });
        if is_reachable && (has_waited || has_failed) {
            return Some(Comparison::FirstAsked { at: now });
        }
        waiting_since.and(explained).map(|wait| Comparison::Explained { wait })
    }

    fn witness_index(&self, index: usize, witness: SocketAddr) -> Option<usize> {
        self.better_than(index).into_iter().find(|&other| self.backends[other].member.address == witness)
    }

    fn await_first_pass(&self, index: usize, asked: Time, now: Time) -> Option<Comparison> {
        let backend = &self.backends[index];
        backend.failing_since(now).or(backend.readiness.waiting_since(now))?;
        let mut witnesses = self.witnesses_for(index).into_iter().map(|other| &self.backends[other]);
        Some(match witnesses.find(|witness| witness.passed_at >= asked) {
            Some(witness) => Comparison::FirstPassed { witness: witness.member.address, started: witness.passed_at },
            None => Comparison::FirstAsked { at: asked },
        })
    }

    fn await_grace(&self, index: usize, witness: SocketAddr, first_pass: Time, now: Time) -> Option<Comparison> {
        let backend = &self.backends[index];
        self.witness_index(index, witness)?;
        let unchanged = Some(Comparison::FirstPassed { witness, started: first_pass });
        if backend.failing_since(now).is_none() {
            if backend.probes.in_flight().is_some() {
                return unchanged;
            }
            let wait = backend.readiness.waiting_since(now)?;
            let is_explained = Readiness::can_explain(backend.passed_at, wait) || now > first_pass + PASS_LIFE;
            return if is_explained { Some(Comparison::Explained { wait }) } else { unchanged };
        }
        // A probe that has only just stalled is likely to come back with a failure, and the witness is asked meanwhile.
        let has_just_stalled = backend.failing_since(now).is_some_and(|since| now < since + CACHED_RESULT);
        let is_due = now >= first_pass + CACHED_RESULT
            && ((has_just_stalled && self.is_urgent(index, now)) || self.grace_is_over(index, now + LAST_STEPS, now));
        if is_due { Some(Comparison::SecondAsked { witness, at: now }) } else { unchanged }
    }

    fn await_second_pass(&mut self, index: usize, witness: SocketAddr, asked: Time, now: Time) -> Option<Comparison> {
        self.backends[index].failing_since(now)?;
        let witness_index = self.witness_index(index, witness)?;
        if self.backends[witness_index].passed_at >= asked {
            return Some(Comparison::SecondPassed { witness, at: now });
        }
        self.backends[witness_index].probes.soon(now);
        Some(Comparison::SecondAsked { witness, at: asked })
    }

    /// Whether a probe has failed or hung at `from` or later. It asks for one if need be.
    fn has_failed_again(&mut self, index: usize, from: Time, now: Time) -> bool {
        let backend = &mut self.backends[index];
        if backend.readiness.failures.is_some_and(|failures| failures.last_ended >= from) {
            return true;
        }
        backend.probes.no_later_than(from);
        backend.probes.in_flight().is_some_and(|started| now >= started.max(from) + LAST_PROBE_LIMIT)
    }
}
