//! 5,000 nodes through crashes and a rolling restart, each with the real pool and the real choice of backend.
//!
//! `cargo xtask bench fleet` prints the table.

use std::time::Duration;

use lb_common::choice_key;

use super::world::{Condition, World, ms};
use crate::{
    model::MemberStatus,
    pool::{Action, Event, ListUpdates},
};

const NODES: u64 = 5000;
/// Long-lived connections on a node: kubelet, kube-proxy and two of the CNI.
const CLIENTS: usize = 4;
const BACKENDS: usize = 3;

#[derive(Clone, Copy)]
enum Change {
    Becomes(Condition),
    Listed(bool),
    /// Every node has a client that is sending to it at this moment.
    ClientsSend,
}

/// What happens to which backend, and for how many seconds before the next thing does.
type Step = (usize, Change, u64);

fn phases() -> [(&'static str, Vec<Step>); 6] {
    use Change::*;
    use Condition::*;
    let restart = |index| {
        let stop = [(Becomes(Stopping), 0), (Listed(false), 10), (Becomes(Closed), 10)];
        stop.into_iter().chain([(Becomes(Up), 3), (Listed(true), 37)]).map(move |(change, time)| (index, change, time))
    };
    [
        ("steady", vec![(0, Listed(true), 60)]),
        ("the first crashes", vec![(0, Becomes(Silent), 15), (0, Listed(false), 15)]),
        ("it returns", vec![(0, Becomes(Up), 3), (0, Listed(true), 57)]),
        ("rolling restart", (0..BACKENDS).flat_map(restart).collect()),
        ("the second crashes as every node sends", vec![(1, Becomes(Silent), 0), (1, ClientsSend, 20)]),
        ("it returns", vec![(1, Becomes(Up), 3), (1, Listed(true), 17)]),
    ]
}

/// What one backend gets in one second.
#[derive(Clone, Copy, Default)]
struct Second {
    probes: u64,
    syns: u64,
    /// It is up, and has been for the 3 s in which every node must find that it has returned.
    is_survivor: bool,
}

#[derive(Default)]
struct Totals {
    connections: [u64; BACKENDS],
    seconds: Vec<[Second; BACKENDS]>,
}

impl Totals {
    fn peak(&self, of_survivors: bool, count: fn(&Second) -> u64) -> u64 {
        self.seconds.iter().flatten().filter(|second| second.is_survivor == of_survivors).map(count).max().unwrap_or(0)
    }
}

/// Gives each client that has no connection a new one.
fn connect(world: &mut World, held: &mut [usize; BACKENDS]) {
    let plan = world.plan();
    while held.iter().sum::<usize>() < CLIENTS {
        let key = |&index: &usize| {
            choice_key(plan[index].tier as u8, false, held[index] as u64, plan[index].weight, world.rng.u32(..))
        };
        held[(0..BACKENDS).min_by_key(key).unwrap()] += 1;
    }
}

fn apply(world: &mut World, index: usize, change: Change, discovery: ListUpdates) {
    match change {
        Change::Becomes(condition) => world.set(index, condition),
        Change::Listed(listed) if discovery == ListUpdates::Watching => {
            let status = if listed { MemberStatus::Current } else { MemberStatus::Unlisted };
            world.change_member(index, |member| member.status = status);
        }
        Change::Listed(_) => {}
        Change::ClientsSend => {
            world.request(index, ms(1));
            world.report(index, ms(200), Event::ConnectionTrouble);
        }
    }
}

fn simulate(seed: u64, discovery: ListUpdates, totals: &mut [Totals]) {
    let (mut world, mut held) = (World::new(BACKENDS, ms(1000), seed), [0; BACKENDS]);
    world.pool.set_discovery(discovery);
    // Nodes do not boot in the same second.
    world.run(ms(15_000 + seed * 7919 % 30_000));
    connect(&mut world, &mut held);
    for ((_, steps), totals) in phases().into_iter().zip(totals) {
        let mut second = 0;
        for (index, change, seconds) in steps {
            apply(&mut world, index, change, discovery);
            let is_returning = matches!(change, Change::Becomes(Condition::Up));
            for elapsed in 0..seconds {
                world.actions.clear();
                world.run(Duration::from_secs(1));
                if totals.seconds.len() == second {
                    totals.seconds.push(Default::default());
                }
                for (other, counts) in totals.seconds[second].iter_mut().enumerate() {
                    counts.is_survivor = world.condition(other) == Condition::Up && !(is_returning && other == index);
                }
                for &(_, other, action) in &world.actions {
                    let counts = &mut totals.seconds[second][other];
                    counts.probes += u64::from(matches!(
                        action,
                        Action::Probe | Action::QuickProbe | Action::ProbeNewConnection { .. }
                    ));
                    counts.syns += u64::from(action == Action::SynProbe);
                }
                if !world.resets().is_empty() || (world.condition(index) == Condition::Closed && elapsed == 0) {
                    held[index] = 0;
                    connect(&mut world, &mut held);
                }
                second += 1;
            }
        }
        totals.connections.iter_mut().zip(held).for_each(|(total, count)| *total += count as u64);
    }
}

fn check_fleet(discovery: ListUpdates, steady_probes: u64) {
    let mut totals: [Totals; 6] = Default::default();
    (0..NODES).for_each(|seed| simulate(seed, discovery, &mut totals));
    let mut table = format!(
        "| {discovery:?} | Connections afterwards | A survivor's probes | Its bare SYNs | The failed one's probes |\n{}|",
        "| --- ".repeat(5)
    );
    for ((name, _), phase) in phases().iter().zip(&totals) {
        let connections = phase.connections.map(|count| count.to_string()).join(" / ");
        let (probes, syns) = (phase.peak(true, |second| second.probes), phase.peak(true, |second| second.syns));
        table += &format!(
            "\n| {name} | {connections} | {probes} | {syns} | {} |",
            phase.peak(false, |second| second.probes)
        );
    }
    let [steady, crashed, _, restarted, ..] = &totals;
    let mean = steady.seconds.iter().map(|second| second[0].probes).sum::<u64>() / steady.seconds.len() as u64;
    println!("{table}\n\nThe steady mean is {mean} probes a second.\n");
    let even = |counts: &[u64]| counts.iter().max().unwrap() * 100 <= counts.iter().min().unwrap() * 105;
    assert!(even(&steady.connections) && mean <= steady_probes && steady.peak(true, |second| second.syns) == 0);
    assert!(crashed.connections[0] == 0 && even(&crashed.connections[1..]));
    assert!(even(&restarted.connections[..2]));
    for phase in &totals {
        assert!(phase.peak(true, |second| second.probes) <= 1000 && phase.peak(true, |second| second.syns) <= 3000);
    }
}

#[test]
fn a_fleet_that_watches_spreads_its_connections_and_spares_the_survivors() {
    check_fleet(ListUpdates::Watching, NODES / 15);
}

#[test]
fn a_fleet_that_polls_does_the_same() {
    check_fleet(ListUpdates::Polling, NODES * 2 / 13);
}
