//! The pool's rules, one at a time.

use std::time::Duration;

use lb_common::{FULL_WEIGHT, Tier};
use lb_core::{
    backends::pool::{Action, Event},
    model::{BackendReason, BackendState as State, MemberStatus},
};

use super::world::{Condition::*, World, ms};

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
fn each_condition_leads_to_its_state_and_only_some_to_a_reset() {
    for (condition, state, reset) in [
        (Silent, State::Dead, true),
        (Closed, State::Refusing, false),
        (Unready, State::Unready, true),
        (Hung, State::Unready, true),
        (Broken, State::Unready, true),
        (Foreign, State::Unready, true),
        (Stopping, State::Draining, false),
        (Overloaded, State::Suspect, false),
    ] {
        for seed in 0..50 {
            let mut world = World::settled(3, seed);
            world.set(0, condition);
            if condition == Overloaded {
                world.report(0, ms(0), Event::ConnectionTrouble);
            }
            assert!(until(&mut world, state) <= ms(12_000), "{condition:?}");
            world.run(ms(13_000));
            assert_eq!(
                world.resets().iter().map(|reset| (reset.1, reset.2)).collect::<Vec<_>>(),
                Vec::from_iter(reset.then_some((0, state)))
            );
            world.run(ms(60_000));
            assert_eq!((world.resets().len(), world.plan()[0].state), (reset.into(), state), "{condition:?}");
            world.set(0, Up);
            // A simulated probe that is in flight still fails, where a real one would get its answer.
            let limit = match condition {
                Hung => ms(5100),
                Unready | Overloaded => ms(4000),
                _ => ms(3000),
            };
            assert!(until(&mut world, State::Ready) <= limit, "{condition:?}");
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
        world.report(0, ms(1), Event::ConnectionTrouble);
        world.run(dead_after + ms(5));
        assert_eq!((world.waiting_resets(), world.resets()), (vec![(ms(20_001) + dead_after, 0)], vec![]));
        assert!(world.actions.iter().filter(|action| (action.1, action.2) == (0, Action::SynProbe)).count() >= 6);
        world.run(4 * dead_after);
        assert_eq!(world.resets(), [(ms(20_001) + 5 * dead_after, 0, State::Dead)]);
    }
}

#[test]
fn a_stall_moves_no_idle_client_and_a_death_moves_them_within_eight_seconds() {
    for seed in 0..200 {
        let mut world = World::watching(3, seed);
        world.set(0, Silent);
        if seed % 2 == 0 {
            world.report(0, ms(200), Event::ConnectionTrouble);
        }
        world.run(ms(1500 + seed * 15));
        world.set(0, Up);
        world.run(ms(60_000));
        assert_eq!(world.resets(), [], "seed {seed}");
        world.set(0, Silent);
        world.run(ms(8000));
        assert_eq!(world.resets().len(), 1, "seed {seed}");
    }
}

#[test]
fn a_client_that_begins_to_wait_during_a_stall_is_moved_at_once() {
    let mut world = World::settled(3, 1);
    world.set(0, Silent);
    world.report(0, ms(0), Event::ConnectionTrouble);
    world.report(0, ms(2500), Event::ConnectionTrouble);
    world.run(ms(3000));
    assert_eq!((world.waiting_resets().last(), world.resets()), (Some(&(ms(22_500), 0)), vec![]));
}

#[test]
fn a_returning_backend_ramps_up_and_a_flapping_one_waits_longer_each_time() {
    let mut world = World::settled(3, 1);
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
        let mut world = World::settled(3, 1);
        world.set(0, condition);
        for step in 0..10_000 {
            world.report(
                0,
                ms(step),
                if step % 2 == 0 { Event::ConnectionTrouble } else { Event::ProbeConnectionClosed },
            );
        }
        world.run(ms(10_000));
        let count = |wanted| world.actions.iter().filter(|action| (action.1, action.2) == (0, wanted)).count();
        assert!(
            count(Action::Probe) <= 21 && count(Action::SynProbe) <= 90,
            "{condition:?}: {:?}",
            [Action::Probe, Action::SynProbe].map(count)
        );
    }
}

#[test]
fn backends_that_go_down_together_and_return_a_moment_apart_are_not_reset() {
    for seed in 0..300 {
        let mut world = World::settled(3, seed);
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
        assert_eq!(world.resets(), [], "seed {seed}");
    }
}

#[test]
fn the_nodes_own_apiserver_vouches_for_its_link_only_by_being_ready() {
    for seed in 0..100 {
        for (own, expected) in [(Unready, 0), (Up, 2)] {
            let mut world = World::settled(3, seed);
            world.change_member(2, |member| member.own = true);
            [Silent, Silent, own].into_iter().enumerate().for_each(|(index, condition)| world.set(index, condition));
            world.run(ms(10_000));
            assert_eq!(world.resets().len(), expected, "seed {seed}");
        }
    }
}

#[test]
fn an_answered_probe_vetoes_a_verdict_where_sockets_cannot_be_listed() {
    let mut world = World::settled(3, 1);
    world.links.iter_mut().for_each(|link| link.has_sock_diag = false);
    world.set(0, Overloaded);
    world.report(0, ms(0), Event::ConnectionTrouble);
    world.run(ms(60_000));
    assert_eq!((world.resets(), world.plan()[0].state), (vec![], State::Suspect));
}

#[test]
fn heavy_loss_resets_nothing() {
    for seed in 0..100 {
        let mut world = World::settled(3, seed);
        world.links.iter_mut().for_each(|link| link.loss = 0.2);
        (0..600).for_each(|step| world.report(step as usize % 3, ms(step * 100), Event::ConnectionTrouble));
        world.run(ms(60_000));
        assert_eq!(world.resets(), [], "seed {seed}");
    }
}

#[test]
fn a_reset_that_fails_is_tried_again_less_and_less_often_until_it_works() {
    for condition in [Silent, Hung] {
        let mut world = World::settled(3, 1);
        world.reset_failures = 1.0;
        world.set(0, condition);
        world.run(ms(120_000));
        let attempts = world.resets().len();
        assert!((5..12).contains(&attempts), "{condition:?}: {attempts} attempts");
        world.reset_failures = 0.0;
        world.run(ms(120_000));
        assert_eq!(world.resets().len(), attempts + 1, "{condition:?}");
        // All of those attempts are one failure of the backend, so it is not held out as a flapping one.
        world.set(0, Up);
        assert!(until(&mut world, State::Ready) <= ms(5100));
    }
}

#[test]
fn a_removed_backend_is_watched_but_is_neither_in_the_plan_nor_a_better_place() {
    let mut world = World::settled(2, 1);
    world.change_member(0, |member| member.status = MemberStatus::Removed);
    assert_eq!((world.plan().len(), world.pool.removed(world.now)[0].weight), (1, 0));
    world.set(1, Silent);
    world.run(ms(30_000));
    assert_eq!(world.resets(), []);
    world.set(1, Up);
    world.run(ms(30_000));
    world.set(0, Silent);
    world.run(ms(8000));
    assert_eq!(world.resets().iter().map(|reset| (reset.1, reset.2)).collect::<Vec<_>>(), [(0, State::Dead)]);
}

#[test]
fn a_backend_that_denies_probes_is_ready_but_waits_after_a_restart() {
    let mut world = World::settled(2, 1);
    world.set(0, Denying);
    world.run(ms(60_000));
    assert_eq!((world.plan()[0].state, &world.plan()[0].reason), (State::Ready, &Some(BackendReason::ReadinessDenied)));
    world.set(0, Closed);
    until(&mut world, State::Refusing);
    world.set(0, Denying);
    assert!(until(&mut world, State::Ready) >= ms(5000));
}

#[test]
fn a_drained_backend_that_denies_probes_after_a_restart_is_not_yet_back() {
    let mut world = World::settled(2, 1);
    world.change_member(0, |member| member.drained = true);
    world.set(0, Closed);
    until(&mut world, State::Refusing);
    world.set(0, Denying);
    until(&mut world, State::Draining);
    world.run(ms(4000));
    assert!(!world.plan()[0].is_only_drained());
    world.run(ms(2000));
    assert!(world.plan()[0].is_only_drained());
}

#[test]
fn drained_unlisted_and_inherited_backends_are_spared_and_never_reset() {
    let mut world = World::settled(4, 1);
    world.change_member(0, |member| member.drained = true);
    world.change_member(1, |member| member.status = MemberStatus::Unlisted);
    world.change_member(2, |member| member.status = MemberStatus::Inherited);
    world.run(ms(600_000));
    let tiers: Vec<_> = world.plan().iter().map(|entry| entry.tier).collect();
    assert_eq!((tiers, world.resets()), (vec![Tier::Backup, Tier::Backup, Tier::Backup, Tier::Ready], vec![]));
}

#[test]
fn an_outage_of_etcd_resets_nothing_however_long_it_lasts() {
    for seed in 0..20 {
        let mut world = World::settled(3, seed);
        (0..3).for_each(|index| world.set(index, Unready));
        world.run(ms(600_000));
        (0..3).for_each(|index| world.set(index, Up));
        world.run(ms(30_000));
        assert_eq!(world.resets(), [], "seed {seed}");
    }
}

#[test]
fn an_announced_apiserver_is_judged_as_if_clients_were_waiting_but_not_for_etcd() {
    let announced = |seed| {
        let mut world = World::watching(3, seed);
        world.change_member(0, |member| member.own = true);
        world.pool.set_own_is_announced(true, world.now);
        world.run(ms(15_000 + seed * 37));
        world
    };
    for seed in 0..30 {
        for condition in [Unready, Hung] {
            let mut world = announced(seed);
            world.set(0, condition);
            // An apiserver that has lost etcd may go on passing for 2 s.
            world.run(if condition == Hung { ms(5500) } else { ms(7000) });
            assert_eq!(world.resets().len(), 1, "{condition:?}, seed {seed}");

            let mut world = announced(seed);
            (0..3).for_each(|index| world.set(index, condition));
            world.run(ms(2000 + seed * 500));
            (0..3).for_each(|index| world.set(index, Up));
            world.run(ms(30_000));
            assert_eq!(world.resets(), [], "{condition:?}, seed {seed}");
        }
        let mut world = announced(seed);
        world.set(0, OutOfDescriptors);
        assert!(until(&mut world, State::Suspect) < ms(19_000), "seed {seed}");
    }
}
