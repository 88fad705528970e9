//! Evens out the apiservers' connections.
//!
//! A node has only a few connections, so it cannot tell its own unevenness from the fleet's. [`plan`] looks at all nodes, and
//! writes one short order. From that and its own counts, each node works out its part by [`Rebalance::moves`].

use std::{collections::BTreeMap, net::SocketAddr};

use lb_common::Tier;
use serde::{Deserialize, Serialize};

use crate::model::{BackendState, PlanEntry, UnixTime, spread_seconds};

/// Chance alone leaves a fleet about this uneven.
const TOLERATED_SKEW: f64 = 0.05;
/// An order lasts this long beyond its spread, so that a node can wait for a backend or for a quiet moment.
const LIFETIME_SECONDS: u64 = 300;
const ATTEMPTS: usize = 40;
/// One order moves no more than this to a backend on one node, whatever that node says it has.
const MOST_MOVES: u64 = 10_000;
const IN_FULL: u32 = 1000;

/// Whether a node sends new connections to a backend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Choice {
    /// It is the node's own apiserver, from which no connection is taken.
    Own,
    First,
    /// It is ready, but the node prefers another.
    Second,
    /// It is not ready, and takes no part.
    #[default]
    None,
}

impl Choice {
    /// To the clients of a floating VIP, the node's own apiserver is no nearer than the others.
    pub fn of(entry: &PlanEntry, plan: &[PlanEntry], serves_the_lan: bool) -> Self {
        let has_own = plan.iter().any(|other| other.tier == Tier::Own && is_same_family(other.address, entry.address));
        match entry.tier {
            _ if entry.state != BackendState::Ready || entry.weight == 0 => Self::None,
            Tier::Own => Self::Own,
            Tier::Ready if serves_the_lan || !has_own => Self::First,
            _ => Self::Second,
        }
    }

    fn takes(self) -> bool {
        matches!(self, Self::Own | Self::First)
    }
}

fn is_same_family(one: SocketAddr, other: SocketAddr) -> bool {
    one.is_ipv4() == other.is_ipv4()
}

/// One node's connections to each backend.
#[derive(Clone, Debug, Default)]
pub struct Load {
    pub backends: BTreeMap<SocketAddr, (Choice, u64)>,
    /// The node rounds by this seed, so that a plan can foresee what it will do.
    pub seed: u32,
}

impl Load {
    /// What a backend would have if the node's connections were spread evenly over those that it chooses.
    pub fn even_share(&self, backend: SocketAddr) -> f64 {
        if !self.backends.get(&backend).is_some_and(|(choice, _)| choice.takes()) {
            return 0.0;
        }
        let peers = || self.ready().filter(|&(other, ..)| is_same_family(other, backend));
        let takers = peers().filter(|(_, choice, _)| choice.takes()).count();
        peers().map(|(.., count)| count as f64).sum::<f64>() / takers as f64
    }

    fn ready(&self) -> impl Iterator<Item = (SocketAddr, Choice, u64)> {
        let all = self.backends.iter().map(|(&address, &(choice, count))| (address, choice, count));
        all.filter(|&(_, choice, _)| choice != Choice::None)
    }

    fn count(&self, backend: SocketAddr) -> u64 {
        self.backends.get(&backend).map_or(0, |&(_, count)| count)
    }

    fn lack(&self, backend: SocketAddr) -> f64 {
        (self.even_share(backend) - self.count(backend) as f64).max(0.0)
    }
}

/// The order to move connections. It is stored in the cluster, so only add fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rebalance {
    /// An agent carries each out once.
    pub id: u32,
    pub until: UnixTime,
    /// Each agent starts at a random moment within this time.
    pub spread_seconds: u16,
    /// Each of these is willing to give in so many thousandths of all cases.
    pub from: BTreeMap<SocketAddr, u32>,
    /// Each of these gets so many thousandths of what it lacks on a node.
    pub to: BTreeMap<SocketAddr, u32>,
}

/// How many connections go from one backend to another.
pub type Moves = BTreeMap<(SocketAddr, SocketAddr), usize>;

impl Rebalance {
    fn new(id: u32, nodes: usize, now: UnixTime) -> Self {
        let spread_seconds = spread_seconds(nodes);
        let until = now + u64::from(spread_seconds) + LIFETIME_SECONDS;
        Self { id, until, spread_seconds, from: BTreeMap::new(), to: BTreeMap::new() }
    }

    /// Gives an apiserver that has been drained its share. That needs no look at the fleet, since it has nothing anywhere.
    pub fn refill(backend: SocketAddr, plan: &[PlanEntry], id: u32, nodes: usize, now: UnixTime) -> Self {
        let from = plan.iter().filter(|entry| entry.address != backend).map(|entry| (entry.address, IN_FULL)).collect();
        Self { from, to: [(backend, IN_FULL)].into(), ..Self::new(id, nodes, now) }
    }

    /// A node's part. Fractions of a connection are rounded at random, so that they add up over the fleet.
    pub fn moves(&self, load: &Load) -> Moves {
        let mut rng = fastrand::Rng::with_seed(u64::from(self.id) << 32 | u64::from(load.seed));
        let (mut load, mut moves) = (load.clone(), Moves::new());
        for (&to, &thousandths) in &self.to {
            let lack = load.lack(to);
            let wanted = (lack * f64::from(thousandths) / f64::from(IN_FULL) + rng.f64()).min(lack.ceil());
            for _ in 0..(wanted as u64).min(MOST_MOVES) {
                let lot = rng.u32(..IN_FULL);
                let can_give = |&(from, choice, count): &(SocketAddr, Choice, u64)| {
                    let kept = if choice == Choice::Second { 0 } else { load.count(to) };
                    let is_willing =
                        self.from.get(&from).is_some_and(|&share| lot < share) && !self.to.contains_key(&from);
                    is_willing && choice != Choice::Own && count > kept && is_same_family(from, to)
                };
                let rank = |&(_, choice, count): &(_, Choice, u64)| (choice == Choice::Second, count, rng.u32(..));
                let Some((from, ..)) = load.ready().filter(can_give).max_by_key(rank) else { continue };
                load.backends.entry(from).and_modify(|(_, count)| *count -= 1);
                load.backends.entry(to).and_modify(|(_, count)| *count += 1);
                *moves.entry((from, to)).or_default() += 1;
            }
        }
        moves
    }
}

/// The connections of a fleet's ready apiservers, each beside its even share.
#[derive(Clone, Debug, Default)]
pub struct Totals(pub BTreeMap<SocketAddr, (u64, f64)>);

impl Totals {
    pub fn of(nodes: &[Load]) -> Self {
        let mut totals = BTreeMap::<_, (u64, f64)>::new();
        for (node, (backend, _, count)) in nodes.iter().flat_map(|node| node.ready().map(move |it| (node, it))) {
            let total = totals.entry(backend).or_default();
            *total = (total.0 + count, total.1 + node.even_share(backend));
        }
        Self(totals)
    }

    /// How far the farthest apiserver is from its even share, as a part of that.
    pub fn skew(&self) -> f64 {
        let chosen = self.0.values().filter(|(_, even)| *even > 0.0);
        chosen.map(|&(count, even)| (count as f64 - even).abs() / even).fold(0.0, f64::max)
    }

    /// This is in hundredths of a connection, so that errors of rounding decide nothing.
    fn distance_from_even(&self) -> u64 {
        (self.0.values().map(|&(count, even)| (count as f64 - even).abs()).sum::<f64>() * 100.0).round() as u64
    }

    fn lack(&self, backend: SocketAddr) -> f64 {
        self.0.get(&backend).map_or(0.0, |&(count, even)| even - count as f64)
    }
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub order: Rebalance,
    pub after: Totals,
    pub moves: usize,
}

impl Plan {
    fn foresee(order: Rebalance, nodes: &[Load], before: &Totals) -> Self {
        let (mut after, mut moves) = (before.clone(), 0);
        for ((from, to), count) in nodes.iter().flat_map(|node| order.moves(node)) {
            after.0.entry(from).and_modify(|total| total.0 -= count as u64);
            after.0.entry(to).and_modify(|total| total.0 += count as u64);
            moves += count;
        }
        Self { order, after, moves }
    }
}

/// Tries orders against the nodes' own rounding, and returns the one that ends most even by the fewest moves. Returns None
/// if none would help.
pub fn plan(nodes: &[Load], seed: u64, now: UnixTime) -> Option<Plan> {
    let (before, mut rng) = (Totals::of(nodes), fastrand::Rng::with_seed(seed));
    if before.skew() <= TOLERATED_SKEW {
        return None;
    }
    let mut order = Rebalance::new(0, nodes.len(), now);
    let greatest_excess = before.0.keys().map(|&backend| -before.lack(backend)).fold(0.0, f64::max);
    let scaled = |thousandths: u32, factor: f64| (f64::from(thousandths) * factor).ceil() as u32;
    for &backend in before.0.keys() {
        if before.lack(backend) > 0.0 {
            let part = before.lack(backend) / nodes.iter().map(|node| node.lack(backend)).sum::<f64>();
            order.to.insert(backend, scaled(IN_FULL, part));
        } else if before.lack(backend) < 0.0 {
            order.from.insert(backend, scaled(IN_FULL, -before.lack(backend) / greatest_excess));
        }
    }
    let attempt = |_| {
        order.id = rng.u32(..);
        let plan = Plan::foresee(order.clone(), nodes, &before);
        // Not every node can do what is asked of it, so the next order asks for more where this one fell short.
        for (&backend, thousandths) in order.to.iter_mut().chain(&mut order.from) {
            let achieved = (before.lack(backend) - plan.after.lack(backend)).abs();
            *thousandths = scaled(*thousandths, (before.lack(backend).abs() / achieved).clamp(0.8, 1.25));
        }
        plan
    };
    let best = (0..ATTEMPTS).map(attempt).min_by_key(|plan| (plan.after.distance_from_even(), plan.moves))?;
    (best.after.distance_from_even() < before.distance_from_even()).then_some(best)
}

#[cfg(test)]
mod tests {
    use super::{Choice::*, *};

    fn node(seed: u32, backends: [(Choice, u64); 3]) -> Load {
        Load { backends: (1..).map(|host| ([192, 0, 2, host], 6443).into()).zip(backends).collect(), seed }
    }

    fn outcome(nodes: &[Load]) -> Option<(Vec<u64>, usize)> {
        plan(nodes, 1, 0).map(|plan| (plan.after.0.values().map(|total| total.0).collect(), plan.moves))
    }

    #[test]
    fn nodes_that_are_uneven_in_different_ways_are_left_alone() {
        let nodes = [[4, 0, 0], [0, 4, 0], [0, 0, 4]].map(|counts| node(1, counts.map(|count| (First, count))));
        assert_eq!(outcome(&nodes), Option::None);
        assert_eq!(outcome(&[node(1, [(First, 2), (First, 1), (First, 1)])]), Option::None);
    }

    #[test]
    fn a_connection_goes_only_where_a_new_one_would() {
        assert_eq!(outcome(&[node(1, [(Own, 9), (Second, 0), (Second, 0)])]), Option::None);
        assert_eq!(outcome(&[node(1, [(Own, 9), (First, 0), (First, 0)])]), Option::None);
        assert_eq!(outcome(&[node(1, [(Own, 1), (Second, 2), (Second, 0)])]), Some((vec![3, 0, 0], 2)));
        assert_eq!(outcome(&[node(1, [(First, 8), (First, 0), (Second, 0)])]), Some((vec![4, 4, 0], 4)));
        assert_eq!(outcome(&[node(1, [(First, 8), (First, 0), (None, 3)])]), Some((vec![4, 4], 4)));
    }

    #[test]
    fn a_count_that_cannot_be_true_does_not_take_for_ever() {
        let moves = outcome(&[node(1, [(First, u32::MAX.into()), (First, 0), (None, 0)])]).map(|(_, moves)| moves);
        assert_eq!(moves, Some(10_000));
    }

    #[test]
    fn any_fleet_ends_near_even_by_few_moves() {
        for seed in 0..150 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (weights, most) = ([1 + rng.u32(..10), rng.u32(..10), rng.u32(..4)], rng.usize(1..12));
            let random_node = |seed| {
                let mut backends = [(First, 0); 3];
                for _ in 0..rng.usize(1..=most) {
                    let lot = rng.u32(..weights.iter().sum::<u32>());
                    backends[usize::from(lot >= weights[0]) + usize::from(lot >= weights[0] + weights[1])].1 += 1;
                }
                node(seed, backends)
            };
            let nodes: Vec<_> = (0..[1, 4, 200][seed as usize % 3]).map(random_node).collect();
            let before = Totals::of(&nodes);
            let (after, moves) = plan(&nodes, seed, 0).map_or((before.clone(), 0), |plan| (plan.after, plan.moves));
            let is_near = |&(count, even): &(u64, f64)| (count as f64 - even).abs() <= (even / 10.0).max(1.5);
            assert!(after.0.values().all(is_near), "seed {seed}: {before:?} became {after:?}");
            let fewest = (before.distance_from_even() as f64 / 200.0).ceil();
            assert!(moves as f64 <= 1.3 * fewest, "seed {seed}: {moves} moves for {before:?}");
        }
    }
}
