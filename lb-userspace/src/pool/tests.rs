//! The pool's rules, on a virtual clock.

use std::time::Duration;

use lb_common::{FULL_WEIGHT, Tier};

use super::{
    Action, Event, State, Time,
    world::{Condition, Condition::*, World, ms},
};

fn settled(backends: usize, seed: u64) -> World {
    let mut world = World::new(backends, ms(1000), seed);
    world.run(ms(20_000));
    world.actions.clear();
    world
}

fn resets(world: &World) -> Vec<(Time, usize, State)> {
    let reset = |&(at, index, action)| if let Action::Reset(state) = action { Some((at, index, state)) } else { None };
    world.actions.iter().filter_map(reset).collect()
}

/// How long it takes until the first backend is in a state.
fn until(world: &mut World, state: State) -> Duration {
    let started = world.now;
    while world.plan()[0].state != state {
        assert!(world.now - started < ms(400_000), "it stays {:?}", world.plan()[0]);
        world.run(ms(10));
    }
    world.now - started
}

#[test]
fn each_condition_leads_to_its_state_and_only_two_to_a_reset() {
    for (condition, state, reset) in [
        (Silent, State::Dead, true),
        (Closed, State::Refusing, false),
        (Unready, State::Unready, true),
        (Hung, State::Unready, true),
        (Stopping, State::Draining, false),
        (Overloaded, State::Suspect, false),
    ] {
        for seed in 0..50 {
            let mut world = settled(3, seed);
            world.set(0, condition);
            if condition == Overloaded {
                world.report(0, ms(0), Event::Trouble);
            }
            assert!(until(&mut world, state) <= ms(12_000), "{condition:?}");
            world.run(ms(13_000));
            assert_eq!(
                resets(&world).iter().map(|reset| (reset.1, reset.2)).collect::<Vec<_>>(),
                Vec::from_iter(reset.then_some((0, state)))
            );
            world.run(ms(60_000));
            assert_eq!((resets(&world).len(), world.plan()[0].state), (reset.into(), state), "{condition:?}");
            world.set(0, Up);
            assert!(
                until(&mut world, State::Ready) <= if condition == Hung { ms(5100) } else { ms(3000) },
                "{condition:?}"
            );
        }
    }
}

#[test]
fn dead_after_counts_from_the_kernels_report_and_takes_six_syns() {
    for dead_after in [ms(300), ms(1000)] {
        let mut world = World::new(3, dead_after, 1);
        world.run(ms(20_000));
        world.actions.clear();
        world.set(0, Silent);
        world.report(0, ms(1), Event::Trouble);
        world.run(dead_after + ms(5));
        assert_eq!(resets(&world), [(ms(20_001) + dead_after, 0, State::Dead)]);
        assert!(world.actions.iter().filter(|action| (action.1, action.2) == (0, Action::Knock)).count() >= 6);
    }
}

#[test]
fn a_returning_backend_ramps_up_and_a_flapping_one_waits_longer_each_time() {
    let mut world = settled(3, 1);
    let mut waits = Vec::new();
    for _ in 0..8 {
        world.set(0, Silent);
        until(&mut world, State::Dead);
        world.run(ms(3000));
        world.set(0, Up);
        waits.push(until(&mut world, State::Ready).as_secs() / 10 * 10);
    }
    assert_eq!(waits, [0, 10, 20, 40, 80, 160, 300, 300]);
    let weights: Vec<_> = (0..11).map(|_| (world.plan()[0].weight, world.run(ms(3000))).0).collect();
    assert_eq!(weights, [10, 20, 30, 40, 50, 60, 70, 80, 90, FULL_WEIGHT, FULL_WEIGHT]);
}

#[test]
fn a_burst_of_events_causes_a_bounded_number_of_probes() {
    for condition in [Up, Overloaded, Closed, Silent] {
        let mut world = settled(3, 1);
        world.set(0, condition);
        for step in 0..10_000 {
            world.report(0, ms(step), if step % 2 == 0 { Event::Trouble } else { Event::Closed });
        }
        world.run(ms(10_000));
        let count = |wanted| world.actions.iter().filter(|action| (action.1, action.2) == (0, wanted)).count();
        assert!(
            count(Action::Probe) <= 21 && count(Action::Knock) <= 90,
            "{condition:?}: {:?}",
            [Action::Probe, Action::Knock].map(count)
        );
    }
}

#[test]
fn backends_that_go_down_together_and_return_a_moment_apart_are_not_reset() {
    for seed in 0..300 {
        let mut world = settled(3, seed);
        let condition = [Silent, Unready][seed as usize % 2];
        (0..3).for_each(|index| world.set(index, condition));
        world.run(ms(10_000 + 170 * seed));
        assert!(world.plan().iter().all(|entry| entry.weight > 0), "with none working, all are tried");
        for index in 0..3 {
            world.set(index, Up);
            let gap = world.rng.u64(..3000);
            world.run(ms(gap));
        }
        world.run(ms(30_000));
        assert_eq!(resets(&world), [], "seed {seed}");
    }
}

#[test]
fn the_nodes_own_apiserver_vouches_for_its_link_only_by_being_ready() {
    for seed in 0..100 {
        for (own, expected) in [(Unready, 0), (Up, 2)] {
            let mut world = settled(3, seed);
            world.make_own(2);
            [Silent, Silent, own].into_iter().enumerate().for_each(|(index, condition)| world.set(index, condition));
            world.run(ms(10_000));
            assert_eq!(resets(&world).len(), expected, "seed {seed}");
        }
    }
}

#[test]
fn an_answered_probe_vetoes_a_verdict_where_sockets_cannot_be_listed() {
    let mut world = settled(3, 1);
    world.has_sock_diag = false;
    world.set(0, Overloaded);
    world.report(0, ms(0), Event::Trouble);
    world.run(ms(60_000));
    assert_eq!((resets(&world), world.plan()[0].state), (vec![], State::Suspect));
}

#[test]
fn heavy_loss_resets_nothing() {
    for seed in 0..100 {
        let mut world = settled(3, seed);
        world.loss = 0.2;
        (0..600).for_each(|step| world.report(step as usize % 3, ms(step * 100), Event::Trouble));
        world.run(ms(60_000));
        assert_eq!(resets(&world), [], "seed {seed}");
    }
}

/// Random histories, checked against what really happened to the backends.
#[test]
fn the_invariants_hold_in_any_history() {
    const CONDITIONS: [Condition; 9] = [Up, Up, Up, Overloaded, Stopping, Unready, Hung, Closed, Silent];
    let mut total = 0;
    for seed in 0..400 {
        let count = 1 + seed as usize % 4;
        let mut world = settled(count, seed);
        // What the backends were during each step of 100 ms, and the pool's view at its end.
        let mut history: Vec<(Vec<Condition>, Vec<State>)> = Vec::new();
        for _ in 0..1200 {
            let index = world.rng.usize(..count);
            match world.rng.u8(..100) {
                0..2 => _ = world.rng.choice(CONDITIONS).map(|condition| world.set(index, condition)),
                2..8 => world.report(index, ms(0), Event::Trouble),
                _ => {}
            }
            world.run(ms(100));
            let plan = world.plan();
            history.push((
                (0..count).map(|index| world.condition(index)).collect(),
                plan.iter().map(|entry| entry.state).collect(),
            ));

            let best = plan.iter().min_by_key(|entry| entry.tier).unwrap();
            assert!(plan.iter().all(|entry| entry.weight > 0), "seed {seed}: a backend can never be tried");
            assert_eq!(best.tier == Tier::Ready, plan.iter().any(|entry| entry.state == State::Ready), "seed {seed}");
            let answers = |state| !matches!(state, State::Dead | State::Refusing);
            assert!(answers(best.state) || !plan.iter().any(|entry| answers(entry.state)), "seed {seed}: {plan:?}");

            for (_, index, state) in resets(&world) {
                total += 1;
                let last = |steps| &history[history.len().saturating_sub(steps)..];
                let was = |steps, index: usize, conditions: &[Condition]| {
                    last(steps).iter().filter(|step| conditions.contains(&step.0[index])).count()
                };
                let evidence = if state == State::Dead {
                    was(20, index, &[Silent]) >= 1
                } else {
                    was(160, index, &[Unready, Hung, Silent, Overloaded]) >= 20
                };
                assert!(evidence, "seed {seed}: backend {index} was reset as {state} at {:?}", world.now);
                let better = (0..count).any(|other| {
                    other != index && was(if state == State::Dead { 120 } else { 30 }, other, &[Up, Overloaded]) > 0
                });
                assert!(better, "seed {seed}: nowhere better at {:?}", world.now);
                let down = |state: &State| matches!(state, State::Dead | State::Refusing | State::Unready);
                assert!(
                    !last(99).iter().any(|step| step.1.iter().all(down)),
                    "seed {seed}: a reset soon after an outage"
                );
            }
            world.actions.clear();
        }
        (0..count).for_each(|index| world.set(index, Up));
        world.run(ms(340_000));
        assert!(
            world.plan().iter().all(|entry| (entry.state, entry.weight) == (State::Ready, FULL_WEIGHT)),
            "seed {seed}: {:?}",
            world.plan()
        );
    }
    assert!(total > 300, "only {total} resets were checked");
}
