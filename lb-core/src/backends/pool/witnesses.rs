//! Drives each backend's silence check, and asks other backends to witness it.

use tracing::debug;

use super::{
    Pool,
    backend::{
        Backend, Health, ResetState,
        readiness::CACHED_RESULT,
        silence::{Step, WitnessRequest},
    },
    event::Action,
};
use crate::model::Time;

impl Pool {
    /// The two backends that are best placed to show that the trouble with `index` is its own.
    pub(super) fn witnesses_for(&self, index: usize) -> Vec<usize> {
        let mut better = self.better_than(index);
        // Each node starts elsewhere in the list, so that a fleet's questions are spread out.
        let start = self.witness_offset.checked_rem(better.len()).unwrap_or(0);
        better.rotate_left(start);
        better.sort_by_key(|&witness| (self.backends[witness].member.own, self.backends[witness].suspect));
        better.truncate(2);
        better
    }

    /// Credits a sign of life from `witness` to the silence checks of the backends that it could replace.
    pub(super) fn record_witness(&mut self, witness: usize, at: Time) {
        let Backend { member, passed_at, .. } = self.backends[witness];
        for other in 0..self.backends.len() {
            // This node's own apiserver answers with the link down too. It does not then pass a new probe, once the
            // result that it has cached is out of date.
            let backend = &self.backends[other];
            let is_past_cache = backend.health == Health::Dead && passed_at >= backend.health_since + CACHED_RESULT;
            if self.is_better(witness, other)
                && let Some(check) = &mut self.backends[other].silence.current
                && (!member.own || (passed_at >= check.started && is_past_cache))
            {
                check.record_witness(at);
            }
        }
    }

    pub(super) fn poll_silence_check(&mut self, index: usize, now: Time) {
        let backend = &mut self.backends[index];
        backend.silence.start_if_due(now, self.dead_after);
        let Some(check) = &mut backend.silence.current else { return };
        let started = check.started;
        match check.poll(now) {
            None => {}
            Some(Step::CheckRecentTraffic) => {
                debug!(backend = %backend.member.address, silent_for = ?now - started, "no SYN was answered");
                backend.actions.push(Action::CheckRecentTraffic { since: started });
            }
            Some(Step::SynProbe { and, witnesses }) => {
                backend.actions.push(Action::SynProbe);
                match and {
                    Some(Action::Probe) => backend.probes.soon(now),
                    other => backend.actions.extend(other),
                }
                if let Some(request) = witnesses {
                    self.ask_witnesses(index, request, started, now);
                }
            }
        }
    }

    fn ask_witnesses(&mut self, index: usize, request: WitnessRequest, check_started: Time, now: Time) {
        let Backend { health, reset, .. } = &self.backends[index];
        let lacked_witness = *health == Health::Dead && !matches!(reset, ResetState::WaitingOnly { .. });
        let (action, count) = match request {
            // An earlier check found no witness, so this one spares no effort.
            _ if lacked_witness => (Action::SynProbe, 2),
            WitnessRequest::AckFromOne => (Action::AskForAck, 1),
            WitnessRequest::AckFromTwo => (Action::AskForAck, 2),
            WitnessRequest::Syn => (Action::SynProbe, 1),
        };
        for witness in self.witnesses_for(index).into_iter().take(count) {
            let witness = &mut self.backends[witness];
            if witness.member.own && witness.passed_at < check_started {
                witness.probes.soon(now);
            }
            witness.actions.push(action);
        }
    }
}
