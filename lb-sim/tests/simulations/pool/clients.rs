//! What the pool makes of what clients get.

use std::time::Duration;

use lb_common::Tier;
use lb_core::{
    backends::pool::{Action, Event, Wait},
    model::{BackendReason, BackendState as State, DiscoveryMethod},
};

use super::world::{Condition::*, World, ms};

/// Runs for `duration`, while a client of each backend sends a request every two seconds.
fn run_busy(world: &mut World, duration: Duration, work: Duration) {
    let end = world.now + duration;
    while world.now < end {
        (0..world.members.len()).for_each(|index| world.request(index, work));
        world.run(ms(2000).min(end - world.now));
    }
}

#[test]
fn a_busy_client_is_moved_within_6_s_of_its_request_and_an_idle_one_within_25_s() {
    for seed in 0..1000 {
        for (is_busy, limit) in [(true, ms(5700)), (false, ms(24_700))] {
            let condition = [Hung, Unready][seed as usize % 2];
            let mut world = World::watching(2 + seed as usize % 3, seed);
            world.set(0, condition);
            let from = world.now;
            if is_busy {
                world.request(0, ms(1));
            }
            world.run(ms(40_000));
            let [(at, 0, State::Unready)] = world.resets()[..] else { panic!("seed {seed}: {:?}", world.resets()) };
            assert!(at - from <= limit, "seed {seed}: {condition:?}, busy: {is_busy}, moved after {:?}", at - from);
        }
    }
}

#[test]
fn an_idle_agent_asks_once_in_15_s_where_it_watches_and_once_in_6_s_where_it_polls() {
    for (discovery, gap) in
        [(DiscoveryMethod::WatchEndpointslices, ms(15_000)), (DiscoveryMethod::PollEndpoints, ms(6500))]
    {
        let mut world = World::watching(3, 1);
        world.pool.set_discovery(Some(discovery));
        world.run(ms(3_600_000));
        let asks = |action| matches!(action, Action::Probe | Action::ProbeNewConnection { with_request: true });
        let times: Vec<_> =
            world.actions.iter().filter(|taken| taken.1 == 0 && asks(taken.2)).map(|taken| taken.0).collect();
        assert!(times.windows(2).all(|pair| (gap..=gap + ms(1100)).contains(&(pair[1] - pair[0]))), "{times:?}");
        assert!((12..=24).contains(&world.count(0, Action::ProbeNewConnection { with_request: false })));
    }
}

#[test]
fn slow_requests_and_a_slow_backend_reset_nothing() {
    for seed in 0..100 {
        for (conditions, work) in [
            ([Up; 3], ms(10_000)),
            ([Up; 3], ms(30_000)),
            ([Slow(1500), Up, Up], ms(1)),
            ([Slow(4000), Up, Up], ms(1)),
            ([Slow(4900); 3], ms(1)),
            ([Slow(9000); 3], ms(1)),
        ] {
            let mut world = World::watching(3, seed);
            conditions.into_iter().enumerate().for_each(|(index, condition)| world.set(index, condition));
            run_busy(&mut world, ms(120_000), work);
            assert_eq!(world.resets(), [], "seed {seed}: {conditions:?}, {work:?}");
            let probes = world.count(1, Action::Probe) + world.count(1, Action::QuickProbe);
            assert!(probes <= 120, "seed {seed}: {probes} probes");
        }
    }
}

#[test]
fn an_outage_of_etcd_of_any_length_resets_nothing_although_results_are_cached() {
    for seed in 0..3000 {
        let mut world = World::watching(2 + seed as usize % 2, seed);
        world.links.iter_mut().for_each(|link| link.is_rarely_probed = seed % 4 < 2);
        run_busy(&mut world, ms(seed % 2000), ms(1));
        for (condition, time) in [(Unready, 200 + seed * 4), (Up, 20_000)] {
            (0..world.members.len()).for_each(|index| world.set(index, condition));
            run_busy(&mut world, ms(time), ms(1));
        }
        assert_eq!(world.resets(), [], "seed {seed}");
    }
}

#[test]
fn a_backend_that_fails_new_connections_gets_none_and_keeps_those_that_it_has() {
    let wait = Wait { longest: ms(500), shortest: ms(500), on_new_connection: true, on_used_connection: false };
    for (condition, sign) in [(OutOfDescriptors, Event::ClientsWaiting(wait)), (Overloaded, Event::ConnectionFailed)] {
        let mut world = World::watching(3, 1);
        world.set(0, condition);
        world.report(0, ms(0), sign);
        world.run(ms(2600));
        for _ in 0..1200 {
            let entry = world.plan().remove(0);
            assert!(
                entry.tier == Tier::Answering && matches!(entry.reason, Some(BackendReason::NewConnectionsFail(_)))
            );
            world.run(ms(100));
        }
        assert_eq!((world.resets(), world.count(0, Action::ClearPassOver)), (vec![], 0));
        world.set(0, Up);
        world.run(ms(3000));
        assert_eq!(world.plan()[0].state, State::Ready);
    }
}

#[test]
fn a_backend_that_fails_clients_but_not_probes_is_tried_less_and_less_often() {
    let (mut world, mut failures) = (World::watching(3, 1), 0);
    for _ in 0..12_000 {
        if world.plan()[0].state == State::Ready {
            world.report(0, ms(0), Event::ConnectionFailed);
            failures += 1;
        }
        world.run(ms(10));
    }
    assert!(failures <= 10, "{failures} connections failed in two minutes");
}

#[test]
fn a_client_that_fails_on_every_backend_holds_none_of_them_out() {
    let mut world = World::watching(3, 1);
    for step in 0..100 {
        world.report(step % 3, ms(0), Event::ConnectionFailed);
        world.run(ms(600));
        assert!(world.plan().iter().all(|entry| entry.state == State::Ready), "step {step}");
    }
}

#[test]
fn a_backend_that_takes_no_new_connections_is_no_better_place_and_keeps_its_clients_without_a_probe_connection() {
    let mut world = World::watching(2, 1);
    world.set(0, OutOfDescriptors);
    world.report(0, ms(0), Event::ConnectionFailed);
    world.run(ms(5000));
    world.set(1, Unready);
    world.run(ms(60_000));
    world.set(1, Up);
    world.links[0].has_probe_connection = false;
    world.report(0, ms(0), Event::ProbeConnectionClosed);
    for _ in 0..10 {
        world.request(0, ms(1));
        world.run(ms(30_000));
    }
    assert_eq!((world.resets(), world.plan()[0].state), (vec![], State::Unready));
}

#[test]
fn a_backend_that_our_tls_cannot_talk_to_is_used_and_still_fails_over() {
    let mut world = World::watching(2, 1);
    (0..2).for_each(|index| world.set(index, Incompatible));
    world.run(ms(60_000));
    assert!(matches!(world.plan()[0].reason, Some(BackendReason::TlsIncompatible(_))) && world.plan()[0].works());
    world.set(0, Silent);
    world.run(ms(10_000));
    assert!(matches!(world.resets()[..], [(_, 0, State::Dead)]));
}

#[test]
fn clients_send_keepalives_to_a_backend_that_may_have_rebooted() {
    let mut world = World::watching(2, 1);
    world.report(0, ms(0), Event::ProbeConnectionClosed);
    world.run(ms(60_000));
    assert_eq!([0, 1].map(|index| world.count(index, Action::SendKeepalives)), [2, 0]);
}

#[test]
fn a_first_probe_that_waited_for_the_nodes_own_link_does_not_delay_a_reset() {
    for seed in 0..100 {
        let mut world = World::new(2, ms(1000), seed);
        (0..2).for_each(|index| world.set(index, Slow(1030)));
        world.run(ms(100));
        (0..2).for_each(|index| world.set(index, Up));
        world.run(ms(7000));
        world.set(0, Hung);
        world.request(0, ms(1));
        world.run(ms(5700));
        assert_eq!(world.resets().len(), 1, "seed {seed}");
    }
}
