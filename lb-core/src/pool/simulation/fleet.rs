//! 5,000 nodes through a crash and a rolling restart, each with the real pool and the real choice of backend.
//!
//! `cargo xtask bench fleet` prints the table.

use std::time::Duration;

use lb_common::choice_key;

use super::world::{Condition, World, ms};
use crate::pool::Action;

const NODES: u64 = 5000;
/// Long-lived connections on a node: kubelet, kube-proxy and two of the CNI.
const CLIENTS: usize = 4;
const BACKENDS: usize = 3;

/// What happens to which backend, and for how many seconds before the next thing does.
type Step = (usize, Condition, u64);

fn phases() -> [(&'static str, Vec<Step>); 4] {
    let restart =
        |index| [(index, Condition::Stopping, 10), (index, Condition::Closed, 10), (index, Condition::Up, 40)];
    [
        ("steady", vec![(0, Condition::Up, 60)]),
        ("the first crashes", vec![(0, Condition::Silent, 30)]),
        ("it returns", vec![(0, Condition::Up, 60)]),
        ("rolling restart", (0..BACKENDS).flat_map(restart).collect()),
    ]
}

#[derive(Default)]
struct Totals {
    connections: [u64; BACKENDS],
    /// For each second of the phase.
    probes: Vec<[u64; BACKENDS]>,
    syns: Vec<[u64; BACKENDS]>,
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

fn simulate(seed: u64, totals: &mut [Totals]) {
    let (mut world, mut held) = (World::new(BACKENDS, ms(1000), seed), [0; BACKENDS]);
    // Nodes do not boot in the same second.
    world.run(ms(1000 + seed * 7919 % 30_000));
    connect(&mut world, &mut held);
    for ((_, steps), totals) in phases().into_iter().zip(totals) {
        let started = world.now;
        world.actions.clear();
        for (index, condition, seconds) in steps {
            world.set(index, condition);
            let seen = world.actions.len();
            // A client that was cut off has connected again within 5 s.
            world.run(ms(5000));
            if condition == Condition::Closed
                || world.actions[seen..].iter().any(|action| matches!(action.2, Action::Reset(_)))
            {
                held[index] = 0;
            }
            connect(&mut world, &mut held);
            world.run(Duration::from_secs(seconds - 5));
        }
        let seconds = (world.now - started).as_secs() as usize;
        for (counts, wanted) in [(&mut totals.probes, Action::Probe), (&mut totals.syns, Action::SynProbe)] {
            counts.resize(seconds, [0; BACKENDS]);
            for (at, index, _) in world.actions.iter().filter(|action| action.2 == wanted) {
                counts[((*at - started).as_secs() as usize).min(seconds - 1)][*index] += 1;
            }
        }
        totals.connections.iter_mut().zip(held).for_each(|(total, count)| *total += count as u64);
    }
}

#[test]
fn a_fleet_spreads_its_connections_and_its_probes() {
    let mut totals: [Totals; 4] = Default::default();
    (0..NODES).for_each(|seed| simulate(seed, &mut totals));
    let peak = |counts: &[[u64; BACKENDS]]| counts.iter().flatten().copied().max().unwrap();
    let mean = |counts: &[[u64; BACKENDS]]| {
        (0..BACKENDS)
            .map(|index| counts.iter().map(|second| second[index]).sum::<u64>() / counts.len() as u64)
            .max()
            .unwrap()
    };
    println!(
        "| Phase | Connections afterwards | Probes a second, mean | Probes, peak | Bare SYNs, peak |\n| --- | --- | --- | --- | --- |"
    );
    for ((name, _), Totals { connections, probes, syns }) in phases().iter().zip(&totals) {
        println!(
            "| {name} | {} | {} | {} | {} |",
            connections.map(|count| count.to_string()).join(" / "),
            mean(probes),
            peak(probes),
            peak(syns)
        );
    }
    let even = |counts: &[u64]| counts.iter().max().unwrap() * 100 <= counts.iter().min().unwrap() * 105;
    let [steady, crashed, _, restarted] = &totals;
    assert!(even(&steady.connections) && mean(&steady.probes) <= NODES / 5 && peak(&steady.syns) == 0);
    assert!(crashed.connections[0] == 0 && even(&crashed.connections[1..]));
    assert!(even(&restarted.connections[..2]));
    assert!(totals.iter().all(|phase| peak(&phase.probes) <= NODES * 3 / 2));
}
