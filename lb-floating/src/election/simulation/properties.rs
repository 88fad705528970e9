//! What the election promises.

use super::lan::{Fabric, Lan, Trouble};
use crate::election::{Eligibility, Event};

const FABRICS: [Fabric; 2] = [Fabric::Floods, Fabric::Answers];

fn settled(count: usize, seed: u64) -> (Lan, usize) {
    let mut lan = Lan::new(count, seed);
    lan.fabric = FABRICS[seed as usize % 2];
    let holder = lan.settle();
    (lan, holder)
}

#[test]
fn a_silent_holder_is_replaced_within_1_6_s_and_a_resigning_one_within_a_fifth_of_a_second() {
    for seed in 0..200 {
        let (mut lan, first) = settled(3, seed);
        lan.tell(first, Event::Eligibility(Eligibility::Ineligible));
        lan.run(200);
        assert!(lan.client_uses.is_some_and(|used| used != first), "seed {seed}");
        lan.run(3000 + seed * 5);
        let second = lan.holder();
        lan.nodes[second].trouble = Trouble::Dead;
        lan.run(1600 + 10);
        assert_eq!(lan.client_uses, Some(3 - first - second), "seed {seed}");
    }
}

#[test]
fn trouble_on_a_standby_alone_never_moves_the_address_or_draws_a_client() {
    for seed in 0..300 {
        let (mut lan, holder) = settled(2 + seed as usize / 2 % 3, seed);
        let standby = (holder + 1) % lan.nodes.len();
        lan.lease = Some(standby).filter(|_| seed % 3 == 0);
        for _ in 0..8 {
            let (trouble, duration) = (Trouble::any(&mut lan.rng), lan.rng.u64(100..12_000));
            lan.nodes[standby].trouble = trouble;
            lan.run(duration);
            assert!(!lan.nodes[standby].election.holds(), "seed {seed}: {trouble:?} for {duration} ms");
            lan.nodes[standby].trouble = Trouble::None;
            let pause = lan.rng.u64(..1500);
            lan.run(pause);
            assert_eq!((lan.claims, lan.client_moves), (0, 0), "seed {seed}: {trouble:?} for {duration} ms");
        }
        lan.run(3000);
        assert_eq!(lan.holder(), holder, "seed {seed}");
    }
}

#[test]
fn a_holder_that_was_stalled_or_cut_off_does_not_take_its_successors_clients() {
    for seed in 0..200 {
        let trouble =
            [Trouble::Stalled, Trouble::CUT_OFF, Trouble::Loss(0.0, 1.0), Trouble::NoCarrier][seed as usize % 4];
        let mut lan = Lan::new(2 + seed as usize / 4 % 2, seed);
        let first = lan.settle();
        // The Lease may not have caught up.
        lan.lease = Some(first);
        lan.nodes[first].trouble = trouble;
        lan.run(5000 + seed * 50);
        let successor = lan.client_uses;
        (lan.nodes[first].trouble, lan.client_moves) = (Trouble::None, 0);
        lan.run(15_000);
        assert_ne!(successor, Some(first), "seed {seed}");
        assert_eq!((Some(lan.holder()), lan.client_moves), (successor, 0), "seed {seed}: {trouble:?}");
    }
}

#[test]
fn the_answers_of_standbys_kernels_never_move_the_address() {
    for seed in 0..100 {
        let mut lan = Lan::new(2 + seed as usize % 3, seed);
        let holder = lan.settle();
        lan.let_kernels_answer();
        lan.run(30_000);
        assert_eq!((lan.holders(), lan.claims, lan.client_moves), (vec![holder], 0, 0), "seed {seed}");
    }
}

#[test]
fn two_holders_find_each_other_although_every_kernel_answers() {
    for seed in 0..200 {
        let mut lan = Lan::new(4, seed);
        (lan.nodes[2].side, lan.nodes[3].side) = (1, 1);
        lan.run(5000 + seed * 50);
        let both = lan.holders();
        assert_eq!(both.len(), 2, "seed {seed}");
        lan.lease = both.get(seed as usize % 3).copied();
        lan.let_kernels_answer();
        lan.nodes.iter_mut().for_each(|node| node.side = 0);
        lan.client_moves = 0;
        lan.run(15_000);
        assert!(lan.holders().len() == 1 && lan.client_uses == Some(lan.holder()), "seed {seed}: {:?}", lan.holders());
        // Holders that ignored each other's answers too would go on announcing in turn, and draw the client each time.
        assert!(lan.client_moves <= 3, "seed {seed}: the client moved {} times", lan.client_moves);
    }
}

#[test]
fn a_first_node_with_nobody_to_hear_serves_itself_and_announces_once_somebody_is_there() {
    let mut lan = Lan::new(1, 1);
    lan.has_router = false;
    lan.run(1500);
    assert_eq!((lan.holders(), lan.client_uses), (vec![0], None));
    lan.run(60_000);
    lan.has_router = true;
    lan.run(2500);
    assert_eq!(lan.client_uses, Some(0));
}

#[test]
fn the_survivor_of_two_takes_over_as_soon_as_it_has_any_witness() {
    for has_router in [true, false] {
        let (mut lan, first) = settled(2, 2);
        (lan.nodes[first].trouble, lan.has_router) = (Trouble::Dead, has_router);
        lan.run(10_000);
        assert_eq!(lan.holders().len(), usize::from(has_router));
        lan.has_router = true;
        lan.run(2500);
        assert_eq!((lan.holder(), lan.client_uses), (1 - first, Some(1 - first)));
    }
}

#[test]
fn a_firewall_that_begins_to_drop_tcp_pings_moves_nothing() {
    for seed in 0..50 {
        let mut lan = Lan::new(3, seed);
        let holder = lan.settle();
        lan.nodes.iter_mut().for_each(|node| node.ignores_tcp_pings = true);
        lan.run(30_000);
        assert_eq!((lan.holder(), lan.client_moves), (holder, 0), "seed {seed}");
    }
}

#[test]
fn neither_loss_nor_a_passing_doubt_nor_a_firewall_nor_the_lease_alone_moves_it() {
    for seed in 0..30 {
        let mut lan = Lan::new(3, seed);
        lan.nodes.iter_mut().for_each(|node| node.ignores_tcp_pings = seed % 2 == 0);
        let holder = lan.settle();
        lan.nodes[holder].trouble = Trouble::Loss(0.1, 0.1);
        lan.tell(holder, Event::Eligibility(Eligibility::KeepOnly));
        lan.tell(holder, Event::Lease([2, 0, 0, 0, 0, (holder as u8 + 1) % 3]));
        lan.run(7000);
        lan.tell(holder, Event::Eligibility(Eligibility::Eligible));
        lan.run(300_000);
        assert_eq!((lan.holder(), lan.client_moves), (holder, 0), "seed {seed}");
        lan.tell(holder, Event::Eligibility(Eligibility::KeepOnly));
        lan.run(14_000);
        assert_ne!(lan.holder(), holder, "seed {seed}");
    }
}

#[test]
fn a_holder_without_a_backend_gives_the_address_up_only_to_a_node_that_has_one() {
    for seed in 0..50 {
        let mut lan = Lan::new(3, seed);
        let first = lan.settle();
        (0..3).for_each(|index| lan.tell(index, Event::Eligibility(Eligibility::LastResort)));
        lan.run(60_000);
        assert_eq!((lan.holder(), lan.client_moves), (first, 0), "seed {seed}");
        // The others' apiservers may return a moment sooner.
        lan.tell((first + 1) % 3, Event::Eligibility(Eligibility::Eligible));
        lan.run(4000);
        assert_eq!(lan.client_moves, 0, "seed {seed}");
        lan.run(6000);
        assert_eq!((lan.holder(), lan.client_moves), ((first + 1) % 3, 1), "seed {seed}");
    }
}

#[test]
fn a_handover_moves_it_and_is_taken_back_if_nobody_takes_over() {
    for seed in 0..50 {
        let (mut lan, first) = settled(2, seed);
        lan.tell(first, Event::HandOver);
        lan.run(30_000);
        assert_eq!((lan.holder(), lan.client_moves), (1 - first, 1), "seed {seed}");
        lan.tell(first, Event::Eligibility(Eligibility::Ineligible));
        lan.tell(1 - first, Event::HandOver);
        lan.run(5000);
        assert_eq!(lan.holder(), 1 - first, "seed {seed}");
    }
}

#[test]
fn after_a_partition_the_lease_says_who_stays_and_without_it_the_lower_mac() {
    for (seed, lease, readable, expected) in [(1, 2, true, 2), (2, 0, true, 0), (3, 2, false, 0)] {
        let mut lan = Lan::new(4, seed);
        // Each side has a second node, which is a witness to the first and never a holder.
        for (index, node) in lan.nodes.iter_mut().enumerate() {
            (node.side, node.reads_lease) = (index as u8 / 2, readable);
            node.inbox.extend((index % 2 == 1).then_some(Event::Eligibility(Eligibility::Ineligible)));
        }
        lan.run(3000);
        assert_eq!(lan.holders(), [0, 2]);
        lan.lease = Some(lease);
        lan.nodes.iter_mut().for_each(|node| node.side = 0);
        lan.run(3000);
        assert_eq!((lan.holder(), lan.client_uses), (expected, Some(expected)));
    }
}

#[test]
fn an_address_that_a_stranger_answers_for_is_not_claimed_and_is_given_up() {
    let mut lan = Lan::new(3, 1);
    lan.has_stranger = true;
    lan.run(60_000);
    assert_eq!((lan.claims, lan.holders()), (0, vec![]));
    let (mut lan, _) = settled(3, 2);
    lan.has_stranger = true;
    lan.run(6000);
    assert!(lan.holders().is_empty());
}

#[test]
fn after_any_history_three_good_seconds_leave_exactly_one_holder_which_then_stays() {
    for seed in 0..600 {
        let mut lan = Lan::new(2 + seed as usize / 2 % 4, seed);
        lan.fabric = FABRICS[seed as usize % 2];
        let count = lan.nodes.len();
        for _ in 0..25 {
            let (index, rng) = (lan.rng.usize(..count), &mut lan.rng);
            let node = &mut lan.nodes[index];
            match rng.u8(..8) {
                0 => node.side = rng.u8(..3),
                1 => node.trouble = Trouble::Dead,
                2 => node.reads_lease = rng.bool(),
                3 => lan.lease = Some(index).filter(|_| rng.bool()),
                4 | 5 => node.trouble = Trouble::any(rng),
                _ => (node.trouble, node.side) = (Trouble::None, 0),
            }
            let pause = lan.rng.u64(..3000);
            lan.run(pause);
        }
        lan.nodes.iter_mut().for_each(|node| (node.trouble, node.side) = (Trouble::None, 0));
        lan.run(3000);
        assert_eq!(lan.holders().len(), 1, "seed {seed}");
        let holder = lan.holder();
        lan.run(20_000);
        assert_eq!((lan.holders(), lan.client_uses), (vec![holder], Some(holder)), "seed {seed}");
    }
}

#[test]
fn nodes_with_proxy_arp_elect_one_holder_and_keep_it() {
    for seed in 0..200 {
        let mut lan = Lan::new(2 + seed as usize % 3, seed);
        lan.kernels_answer = true;
        lan.run(3000);
        let first = lan.settle();
        lan.run(30_000);
        assert_eq!((lan.holder(), lan.claims), (first, 0), "seed {seed}");
        lan.nodes[first].trouble = Trouble::Dead;
        assert_ne!(lan.settle(), first, "seed {seed}");
    }
}

#[test]
fn a_lone_node_without_an_address_announces_although_it_hears_nobody() {
    for (has_address, client_uses) in [(true, None), (false, Some(0))] {
        let mut lan = Lan::new(1, 1);
        lan.has_router = false;
        lan.tell(0, Event::HasAddress(has_address));
        lan.settle();
        assert_eq!(lan.client_uses, client_uses);
    }
}
