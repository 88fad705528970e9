//! Moving a drained backend's connections at an operator's word, for as long as another backend is ready.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use super::{Mover, Timing};
use crate::{
    backends::pool::Sample,
    model::{BackendState, Disconnect, PlanEntry, Time},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DisconnectAction {
    /// Reset the connections whose samples have these ids.
    Reset(Vec<u64>),
    /// The order is carried out. `stuck` connections did not take their RST.
    Finish { id: u32, moved: usize, stuck: usize },
}

pub struct Disconnects {
    runs: BTreeMap<SocketAddr, Run>,
    rng: fastrand::Rng,
}

struct Run {
    order: Disconnect,
    mover: Mover,
    /// These were there at the first look. A later connection may be a moved client's, so it is left alone.
    original: Option<BTreeSet<u64>>,
}

/// A client may be bound to its address family.
fn has_replacement(backend: SocketAddr, plan: &[PlanEntry]) -> bool {
    let is_alternative = |entry: &&PlanEntry| entry.address != backend && entry.address.is_ipv4() == backend.is_ipv4();
    plan.iter().filter(is_alternative).any(|entry| entry.state == BackendState::Ready && entry.weight > 0)
}

impl Disconnects {
    pub fn new(seed: u64) -> Self {
        Self { runs: BTreeMap::new(), rng: fastrand::Rng::with_seed(seed) }
    }

    /// Follows the orders that are still to be carried out, and returns the backends whose connections should be listed.
    pub fn poll(
        &mut self,
        orders: &BTreeMap<SocketAddr, Disconnect>,
        plan: &[PlanEntry],
        now: Time,
    ) -> Vec<SocketAddr> {
        self.runs.retain(|backend, run| orders.get(backend) == Some(&run.order));
        let mut due = Vec::new();
        for (&backend, &order) in orders {
            let run =
                self.runs.entry(backend).or_insert_with(|| Run { order, mover: Mover::default(), original: None });
            if has_replacement(backend, plan) {
                // A whole fleet sees a backend return in the same moment, so the delay is drawn anew each time.
                run.mover.resume(|| Duration::from_secs(order.spread_seconds.into()).mul_f64(self.rng.f64()), now);
            } else {
                run.mover.pause();
            }
            due.extend(run.mover.poll(now).then_some(backend));
        }
        due
    }

    /// Takes a backend's connections, which are None if they could not be listed.
    pub fn handle_list(
        &mut self,
        backend: SocketAddr,
        samples: Option<Vec<Sample>>,
        now: Time,
    ) -> Option<DisconnectAction> {
        let Run { order, mover, original } = self.runs.get_mut(&backend)?;
        let list = samples.map(|mut samples| {
            let original = original.get_or_insert_with(|| samples.iter().map(|sample| sample.id).collect());
            samples.retain(|sample| original.contains(&sample.id));
            samples.into_iter().map(|sample| (sample, Timing::WhenQuiet)).collect()
        });
        let chosen = mover.handle_list(list, now);
        if mover.has_settled() {
            return Some(DisconnectAction::Finish { id: order.id, moved: mover.moved, stuck: mover.remaining()? });
        }
        (!chosen.is_empty()).then_some(DisconnectAction::Reset(chosen))
    }

    pub fn deadline(&self) -> Option<Time> {
        self.runs.values().filter_map(|run| run.mover.deadline()).min()
    }
}
