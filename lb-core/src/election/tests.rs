//! The election's rules, on a virtual LAN and clock.

use std::time::Duration;

use super::{Action, Election, Eligibility, Event, Mac};
use crate::model::Time;

const STEP: Duration = Duration::from_millis(5);

struct Node {
    election: Election,
    /// Nodes hear each other only within one side of a partition. None is a dead machine.
    side: Option<u8>,
    reads_lease: bool,
    inbox: Vec<Event>,
}

struct Lan {
    nodes: Vec<Node>,
    lease: Option<usize>,
    /// A machine that answers for the address whatever happens.
    stranger: bool,
    loss: f64,
    now: Time,
    claims: u32,
    /// Who announced last.
    announced: Option<usize>,
    rng: fastrand::Rng,
}

fn mac(index: usize) -> Mac {
    [2, 0, 0, 0, 0, index as u8]
}

impl Lan {
    fn new(count: usize, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let node = |index| {
            let election = Election::new(mac(index), Time::ZERO, rng.u64(..));
            Node { election, side: Some(0), reads_lease: true, inbox: vec![Event::Eligibility(Eligibility::Eligible)] }
        };
        let nodes = (0..count).map(node).collect();
        Self { nodes, lease: None, stranger: false, loss: 0.0, now: Time::ZERO, claims: 0, announced: None, rng }
    }

    fn settled(seed: u64) -> (Self, usize) {
        let mut lan = Self::new(3, seed);
        lan.run(4000);
        lan.claims = 0;
        let holder = lan.holder();
        (lan, holder)
    }

    fn holders(&self) -> Vec<usize> {
        (0..self.nodes.len()).filter(|&i| self.nodes[i].side.is_some() && self.nodes[i].election.holds()).collect()
    }

    #[track_caller]
    fn holder(&self) -> usize {
        assert_eq!(self.holders().len(), 1, "at {:?}", self.now);
        self.holders()[0]
    }

    fn run(&mut self, millis: u64) {
        let end = self.now + Duration::from_millis(millis);
        while self.now < end {
            self.now += STEP;
            // Everything takes a step to arrive, so that claims can cross.
            let inboxes: Vec<_> = self.nodes.iter_mut().map(|node| std::mem::take(&mut node.inbox)).collect();
            for (index, inbox) in inboxes.into_iter().enumerate() {
                let Node { election, side: Some(_), .. } = &mut self.nodes[index] else { continue };
                if inbox.is_empty() && election.deadline() > self.now {
                    continue;
                }
                let held = election.holds();
                inbox.into_iter().for_each(|event| election.handle_event(event, self.now));
                let actions = election.poll(self.now);
                assert!(election.deadline() > self.now);
                self.claims += u32::from(election.holds() && !held);
                actions.into_iter().for_each(|action| self.perform(index, action));
            }
        }
    }

    fn perform(&mut self, from: usize, action: Action) {
        match action {
            Action::ReadLease if self.nodes[from].reads_lease => {
                self.nodes[from].inbox.extend(self.lease.map(|index| Event::Lease(mac(index))));
            }
            Action::Probe if self.stranger => self.nodes[from].inbox.push(Event::Held([0xfe; 6])),
            Action::Announce => self.announced = Some(from),
            _ => {}
        }
        for to in (0..self.nodes.len()).filter(|&to| to != from) {
            if self.nodes[to].side != self.nodes[from].side || self.rng.f64() < self.loss {
                continue;
            }
            match action {
                Action::Probe if self.nodes[to].election.holds() => self.nodes[from].inbox.push(Event::Held(mac(to))),
                Action::Announce => self.nodes[to].inbox.push(Event::Held(mac(from))),
                Action::Resign => self.nodes[to].inbox.push(Event::Resigned),
                _ => {}
            }
        }
    }
}

#[test]
fn a_silent_holder_is_replaced_within_two_seconds_and_a_resigning_one_within_a_quarter() {
    for seed in 0..200 {
        let (mut lan, first) = Lan::settled(seed);
        lan.nodes[first].inbox.push(Event::Eligibility(Eligibility::Ineligible));
        lan.run(250);
        assert!(!lan.holders().is_empty() && !lan.holders().contains(&first), "seed {seed}");
        lan.run(2000 + seed * 5);
        let second = lan.holder();
        lan.nodes[second].side = None;
        lan.run(2000);
        assert_eq!(lan.holder(), 3 - first - second, "seed {seed}");
    }
}

#[test]
fn neither_loss_nor_a_passing_doubt_nor_the_lease_alone_moves_it() {
    for seed in 0..30 {
        let (mut lan, holder) = Lan::settled(seed);
        lan.loss = 0.1;
        lan.nodes[holder]
            .inbox
            .extend([Event::Eligibility(Eligibility::KeepOnly), Event::Lease(mac((holder + 1) % 3))]);
        lan.run(7000);
        lan.nodes[holder].inbox.push(Event::Eligibility(Eligibility::Eligible));
        lan.run(300_000);
        assert_eq!((lan.holder(), lan.claims), (holder, 0), "seed {seed}");
        lan.nodes[holder].inbox.push(Event::Eligibility(Eligibility::KeepOnly));
        lan.run(12_000);
        assert_ne!(lan.holder(), holder, "seed {seed}");
    }
}

#[test]
fn after_a_partition_the_lease_says_who_stays_and_without_it_the_lower_mac() {
    for (seed, lease, readable, expected) in [(1, 2, true, 2), (2, 1, true, 1), (3, 2, false, 0)] {
        let mut lan = Lan::new(3, seed);
        (0..).zip(&mut lan.nodes).for_each(|(side, node)| (node.side, node.reads_lease) = (Some(side), readable));
        lan.run(3000);
        assert_eq!(lan.holders(), [0, 1, 2]);
        lan.lease = Some(lease);
        lan.nodes.iter_mut().for_each(|node| node.side = Some(0));
        lan.run(3000);
        assert_eq!((lan.holder(), lan.announced), (expected, Some(expected)));
    }
}

#[test]
fn an_address_that_a_stranger_answers_for_is_not_claimed_and_is_given_up() {
    let mut lan = Lan::new(3, 1);
    lan.stranger = true;
    lan.run(60_000);
    assert_eq!(lan.claims, 0);
    let (mut lan, _) = Lan::settled(1);
    lan.stranger = true;
    lan.run(6000);
    assert!(lan.holders().is_empty());
}

#[test]
fn any_history_ends_with_exactly_one_holder_which_then_stays() {
    for seed in 0..300 {
        let mut lan = Lan::new(2 + seed as usize % 4, seed);
        let count = lan.nodes.len();
        for _ in 0..25 {
            let (index, rng) = (lan.rng.usize(..count), &mut lan.rng);
            let node = &mut lan.nodes[index];
            match rng.u8(..7) {
                0 | 1 => node.side = Some(rng.u8(..3)),
                2 => node.side = None,
                3 => node.reads_lease = rng.bool(),
                4 => lan.lease = Some(index).filter(|_| rng.bool()),
                5 => lan.loss = rng.f64() * 0.6,
                _ => node.inbox.extend(
                    rng.choice([Eligibility::Eligible, Eligibility::KeepOnly, Eligibility::Ineligible])
                        .map(Event::Eligibility),
                ),
            }
            let pause = lan.rng.u64(..3000);
            lan.run(pause);
        }
        lan.loss = 0.0;
        for (index, node) in lan.nodes.iter_mut().enumerate() {
            node.side = Some(0);
            node.inbox.push(Event::Eligibility(if index == 1 {
                Eligibility::Ineligible
            } else {
                Eligibility::Eligible
            }));
        }
        lan.run(12_000);
        let (holder, claims) = (lan.holder(), lan.claims);
        lan.run(20_000);
        assert_ne!(holder, 1, "seed {seed}");
        assert_eq!((lan.holder(), lan.claims, lan.announced), (holder, claims, Some(holder)), "seed {seed}");
    }
}
