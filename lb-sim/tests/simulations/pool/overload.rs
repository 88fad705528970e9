//! Many nodes that share three apiservers, each of which grows slower with the clients that it has.

use lb_common::choice_key;

use super::world::{Condition, World, ms};

const NODES: usize = 300;
const STEP_MS: u64 = 100;

/// An apiserver answers at once up to its capacity. Each further percent of load adds a fifth of a second.
fn condition(load: usize, capacity: usize) -> Condition {
    if load <= capacity { Condition::Up } else { Condition::Slow((load - capacity) as u64 * 20_000 / capacity as u64) }
}

/// Each node has one client, which sends a request every `period` steps. For the first `steps`, the first apiserver has
/// `extra` load from elsewhere. Returns how many clients were reset on each apiserver.
fn resets(capacity: usize, extra: usize, period: usize, steps: usize) -> [usize; 3] {
    let mut nodes: Vec<_> = (0..NODES).map(|node| (World::watching(3, node as u64), node % 3)).collect();
    let mut resets = [0; 3];
    for step in 0..steps + 600 {
        let mut loads = [if step < steps { extra } else { 0 }, 0, 0];
        nodes.iter().for_each(|&(_, backend)| loads[backend] += 1);
        for (node, (world, backend)) in nodes.iter_mut().enumerate() {
            (0..3).for_each(|index| world.set(index, condition(loads[index], capacity)));
            if (step + node / 3) % period == 0 {
                world.request(*backend, ms(1));
            }
            world.run(ms(STEP_MS));
            if world.resets().iter().any(|reset| reset.1 == *backend) {
                resets[*backend] += 1;
                let plan = world.plan();
                let key = |&index: &usize| {
                    choice_key(plan[index].tier as u8, false, 0, plan[index].weight, world.rng.u32(..))
                };
                *backend = (0..3).min_by_key(key).unwrap();
            }
            world.actions.clear();
        }
    }
    resets
}

#[test]
fn overload_on_one_apiserver_does_not_travel_round_the_others() {
    // No two apiservers can carry all 300 clients. In the last case the first is idle again just as the others overflow.
    for (capacity, extra, period, steps) in [(105, 80, 20, 1200), (120, 400, 100, 1200), (105, 400, 20, 100)] {
        let [first, second, third] = resets(capacity, extra, period, steps);
        let case = format!("capacity {capacity}, {extra} extra, period {period}: {first}, {second} and {third} resets");
        assert!((1..=NODES / 3).contains(&first) && second + third <= NODES / 100, "{case}");
    }
}
