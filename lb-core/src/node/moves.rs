//! The healthy connections that a node moves at an operator's word: for a drain, or for a rebalance.

use std::{collections::BTreeMap, net::SocketAddr};

use super::{Effect, Node};
use crate::{
    backends::{membership, pool::Sample},
    balance::{Choice, Load},
    frontends::{netfilter::START_PATIENCE, service::PodsState},
    moves::{DisconnectAction, RebalanceAction},
};

impl Node {
    /// How the node ranks each backend, apart from any rebalance that is under way.
    pub(super) fn choices(&self) -> BTreeMap<SocketAddr, Choice> {
        let plan = self.pool.plan(self.now);
        let serves_the_lan = !self.config.floating_vips.is_empty() && !self.seen.is_floating_held_elsewhere;
        plan.iter().map(|entry| (entry.address, Choice::of(entry, &plan, serves_the_lan))).collect()
    }

    pub(super) fn handle_counts(&mut self, counts: Option<BTreeMap<SocketAddr, u64>>) {
        // Before the dataplanes have started, the connections that they will adopt cannot be seen.
        let mut counts = counts.filter(|_| self.lifecycle.has_taken_over());
        counts.iter_mut().for_each(|counts| counts.retain(|_, count| *count > 0));
        self.tell_membership(membership::Event::Counted(counts.as_ref().map(|all| all.keys().copied().collect())));
        let load = counts.map(|counts| {
            let with_count = |(backend, choice)| (backend, (choice, counts.get(&backend).copied().unwrap_or(0)));
            Load { backends: self.choices().into_iter().map(with_count).collect(), seed: self.rebalances.seed }
        });
        if let Some(order) = self.rebalances.handle_load(load, self.now) {
            self.tell_membership(membership::Event::Rebalanced(order.id, order.until));
        }
    }

    pub(super) fn handle_samples(&mut self, backend: SocketAddr, samples: Option<Vec<Sample>>) {
        let plan = if self.lifecycle.has_stale_plan() { &[] } else { &self.plan[..] };
        self.rebalances.handle_list(backend, samples.as_deref(), plan, self.now);
        match self.disconnects.handle_list(backend, samples, self.now) {
            Some(DisconnectAction::Reset(ids)) => self.outbox.push(Effect::Disconnect(backend, ids)),
            Some(DisconnectAction::Finish { id, moved, stuck }) => {
                self.journal.record_moves(backend, moved, stuck, "at an operator's word");
                self.tell_membership(membership::Event::Disconnected(id));
            }
            None => {}
        }
    }

    pub(super) fn advance_moves(&mut self) {
        // Until the dataplanes have been loaded, the connections that they will adopt cannot be seen.
        let is_finding_pods =
            self.now < START_PATIENCE && self.service.status(&self.netfilter, self.now).state == PodsState::Unproven;
        let is_able = self.lifecycle.has_taken_over() && !is_finding_pods;
        // By a stale plan, a client that is reset could come back to the same backend.
        let plan = if is_able && !self.lifecycle.has_stale_plan() { &self.plan[..] } else { &[] };
        let due = self.disconnects.poll(&self.membership.disconnects(), plan, self.now);
        self.outbox.effects.extend(due.into_iter().map(Effect::Sample));

        let (begun, since_1970) = (&self.membership.cache().rebalanced, self.membership.unix_time(self.now));
        for action in self.rebalances.poll(if is_able { &self.plan } else { &[] }, begun, since_1970, self.now) {
            match action {
                RebalanceAction::Count => self.outbox.push(Effect::CountConnections),
                RebalanceAction::Sample(backend) => self.outbox.push(Effect::Sample(backend)),
                RebalanceAction::Reset(backend, ids) => self.outbox.push(Effect::Rebalance(backend, ids)),
                RebalanceAction::Finish { from, to, moved } => {
                    self.journal.record_moves(from, moved, 0, &format!("to give {to} its share"));
                }
            }
        }
    }
}
