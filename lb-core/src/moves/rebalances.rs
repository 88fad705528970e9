//! Carries out this node's part of a [`Rebalance`]. While connections leave one backend, all new ones go to the backend
//! that they are meant for.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use lb_common::Tier;

use super::{Mover, Timing};
use crate::{
    backends::pool::Sample,
    balance::{Load, Moves, Rebalance},
    model::{BackendReason, BackendState, PlanEntry, Time, UnixTime},
};

/// client-go pauses for up to 1.6 s before it watches again.
const RECONNECT_TIME: Duration = Duration::from_secs(3);
const COUNT_RETRY: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RebalanceAction {
    Count,

    Sample(SocketAddr),
    /// Reset the connections whose samples have these ids.
    Reset(SocketAddr, Vec<u64>),
    Finish {
        from: SocketAddr,
        to: SocketAddr,
        moved: usize,
    },
}

pub struct Rebalances {
    pub of_cluster: Vec<Rebalance>,
    pub of_node: Option<Rebalance>,
    pub seed: u32,
    run: Option<Run>,
    actions: Vec<RebalanceAction>,
    rng: fastrand::Rng,
}

struct Run {
    order: Rebalance,
    left: Moves,
    step: Step,
}

enum Step {
    CountAt(Time),
    Counting,
    Moving(Box<Transfer>),
    /// The clients that were reset have until then to connect to this backend.
    Settling(Option<SocketAddr>, Time),
}

struct Transfer {
    from: SocketAddr,
    to: SocketAddr,
    count: usize,
    mover: Mover,
    /// These were there at the first look. A later connection may be a moved client's, so it is left alone.
    original: Option<BTreeSet<u64>>,
    chosen: BTreeSet<u64>,
}

impl Transfer {
    fn finish(&self) -> RebalanceAction {
        RebalanceAction::Finish { from: self.from, to: self.to, moved: self.chosen.len() }
    }
}

fn is_ready(backend: SocketAddr, plan: &[PlanEntry]) -> bool {
    plan.iter().any(|entry| entry.address == backend && entry.state == BackendState::Ready && entry.weight > 0)
}

impl Rebalances {
    pub fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self { of_cluster: Vec::new(), of_node: None, seed: rng.u32(..), run: None, actions: Vec::new(), rng }
    }

    /// The other backends stay usable, should this one fail.
    pub fn steer(&self, plan: &mut [PlanEntry]) {
        let to = match self.run.as_ref().map(|run| &run.step) {
            Some(Step::Moving(transfer)) => Some(transfer.to),
            Some(Step::Settling(to, _)) => *to,
            _ => None,
        };
        let Some(to) = to.filter(|&to| is_ready(to, plan)) else { return };
        let is_rival = |entry: &&mut PlanEntry| {
            let is_of_family = entry.address.is_ipv4() == to.is_ipv4();
            entry.address != to && is_of_family && entry.state == BackendState::Ready
        };
        for entry in plan.iter_mut().filter(is_rival) {
            (entry.tier, entry.reason) = (Tier::Suspect, Some(BackendReason::Rebalancing));
        }
    }

    /// `begun` has the ids of the orders that this node has begun.
    pub fn poll(
        &mut self,
        plan: &[PlanEntry],
        begun: &BTreeMap<u32, UnixTime>,
        since_1970: UnixTime,
        now: Time,
    ) -> Vec<RebalanceAction> {
        let in_force = || self.of_node.iter().chain(&self.of_cluster).filter(|order| since_1970 < order.until);
        if let Some(Run { step: Step::Moving(transfer), .. }) =
            self.run.take_if(|run| !in_force().any(|order| *order == run.order))
        {
            self.actions.push(transfer.finish());
        }
        self.advance(plan, now);
        let can_begin = |order: &&Rebalance| {
            since_1970 < order.until && !begun.contains_key(&order.id) && order.to.keys().any(|&to| is_ready(to, plan))
        };
        if self.run.is_none()
            && let Some(order) = self.of_node.iter().chain(&self.of_cluster).find(can_begin)
        {
            let delay = Duration::from_secs(order.spread_seconds.into()).mul_f64(self.rng.f64());
            self.run = Some(Run { order: order.clone(), left: Moves::new(), step: Step::CountAt(now + delay) });
        }
        std::mem::take(&mut self.actions)
    }

    fn advance(&mut self, plan: &[PlanEntry], now: Time) {
        let Some(run) = &mut self.run else { return };
        match &mut run.step {
            // The backend has become doubtful during the delay, so the order waits for it again.
            Step::CountAt(at) if *at <= now && !run.order.to.keys().any(|&to| is_ready(to, plan)) => self.run = None,
            Step::CountAt(at) if *at <= now => {
                run.step = Step::Counting;
                self.actions.push(RebalanceAction::Count);
            }
            Step::Settling(_, until) if *until <= now => match run.left.pop_first() {
                Some(((from, to), count)) => {
                    let mut mover = Mover::default();
                    mover.resume(|| Duration::ZERO, now);
                    let transfer = Transfer { from, to, count, mover, original: None, chosen: BTreeSet::new() };
                    run.step = Step::Moving(transfer.into());
                }
                None => self.run = None,
            },
            Step::Moving(transfer) => {
                // A backend that is drained or has failed has its connections moved by other rules.
                let is_gone = |backend| !plan.iter().any(|entry| entry.address == backend && entry.takes_clients());
                if transfer.mover.has_settled() || is_gone(transfer.from) || is_gone(transfer.to) {
                    self.actions.push(transfer.finish());
                    run.step = Step::Settling(Some(transfer.to), now + RECONNECT_TIME);
                } else if transfer.mover.poll(now) {
                    self.actions.push(RebalanceAction::Sample(transfer.from));
                }
            }
            Step::CountAt(_) | Step::Counting | Step::Settling(..) => {}
        }
    }

    /// Takes the node's connections, which are None if they could not be counted. Returns the order that thereby begins.
    pub fn handle_load(&mut self, load: Option<Load>, now: Time) -> Option<Rebalance> {
        let run = self.run.as_mut().filter(|run| matches!(run.step, Step::Counting))?;
        run.step = Step::CountAt(now + COUNT_RETRY);
        (run.left, run.step) = (run.order.moves(&load?), Step::Settling(None, now));
        Some(run.order.clone())
    }

    /// Takes a backend's connections, which are None if they could not be listed.
    pub fn handle_list(&mut self, backend: SocketAddr, samples: Option<&[Sample]>, plan: &[PlanEntry], now: Time) {
        let Some(Run { step: Step::Moving(transfer), .. }) = &mut self.run else { return };
        let Transfer { from, to, count, mover, original, chosen } = &mut **transfer;
        if *from != backend {
            return;
        }
        let when = if is_ready(*to, plan) { Timing::WhenQuiet } else { Timing::NotYet };
        let list = samples.map(|samples| {
            let original = original.get_or_insert_with(|| samples.iter().map(|sample| sample.id).collect());
            let may_move = |id| chosen.contains(id) || (chosen.len() < *count && original.contains(id));
            samples.iter().map(|sample| (*sample, if may_move(&sample.id) { when } else { Timing::Never })).collect()
        });
        let mut ids = mover.handle_list(list, now);
        ids.retain(|&id| chosen.contains(&id) || (chosen.len() < *count && chosen.insert(id)));
        self.actions.extend((!ids.is_empty()).then_some(RebalanceAction::Reset(backend, ids)));
    }

    pub fn deadline(&self) -> Option<Time> {
        match &self.run.as_ref()?.step {
            Step::CountAt(at) | Step::Settling(_, at) => Some(*at),
            Step::Counting => None,
            Step::Moving(transfer) => transfer.mover.deadline(),
        }
    }
}
