//! `--prefer` on a control plane that spans sites.

use std::time::Duration;

use lb_common::choice_key;
use lb_core::backends::pool::{Event, Preference};

use super::world::{Condition, World, ms};

/// The backends that a dataplane would choose among, while it passes over some on its own evidence.
fn used(world: &World, passed_over: &[usize]) -> Vec<usize> {
    let plan = world.plan();
    let key = |index: usize| choice_key(plan[index].tier as u8, passed_over.contains(&index), 0, 100, 0);
    (0..plan.len()).filter(|&index| Some(key(index)) == (0..plan.len()).map(key).min()).collect()
}

fn measure(world: &mut World, microseconds: [u64; 3]) {
    for (index, time) in microseconds.into_iter().enumerate() {
        world.report(index, ms(1), Event::RoundTrip(Duration::from_micros(time)));
    }
    world.run(ms(10));
}

#[test]
fn a_preferred_network_is_used_only_while_one_of_its_backends_is_ready() {
    let mut world = World::settled(3, 1);
    world.pool.set_preference(Preference { networks: vec![world.members[0].address.ip().into()], near: true });
    measure(&mut world, [30_000, 200, 9000]);
    assert_eq!((used(&world, &[]), used(&world, &[0])), (vec![0], vec![1, 2]));
    world.set(0, Condition::Silent);
    world.report(0, ms(1), Event::ConnectionTrouble);
    world.run(ms(2));
    assert_eq!(used(&world, &[]), [1]);
    world.set(0, Condition::Up);
    world.run(ms(10_000));
    assert_eq!(used(&world, &[]), [0]);
    world.change_member(0, |member| member.drained = true);
    world.run(ms(1));
    assert_eq!(used(&world, &[]), [1]);
}

#[test]
fn one_sites_backends_count_as_equal_and_a_borderline_one_does_not_flap() {
    let (mut world, mut rng) = (World::settled(3, 1), fastrand::Rng::with_seed(1));
    world.pool.set_preference(Preference { networks: Vec::new(), near: true });
    for (borderline, expected) in [(2500, &[0, 1, 2][..]), (4500, &[0, 1])] {
        measure(&mut world, [100, 100, borderline]);
        for _ in 0..200 {
            measure(&mut world, [rng.u64(50..200), rng.u64(50..1900), rng.u64(2400..3100)]);
            assert_eq!(used(&world, &[]), expected);
        }
    }
    measure(&mut world, [40_000, 55_000, 90_000]);
    assert_eq!(used(&world, &[]), [0, 1]);
}
