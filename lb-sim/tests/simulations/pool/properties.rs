//! The pool's invariants in random histories, checked against what really happened to the backends.

use lb_common::{FULL_WEIGHT, Tier};
use lb_core::{
    backends::pool::Event,
    model::{BackendReason, BackendState as State, MemberStatus, PlanEntry},
};

use super::world::{
    Condition::{self, *},
    World, ms,
};

const CONDITIONS: [Condition; 16] = [
    Up,
    Up,
    Up,
    Up,
    Denying,
    Incompatible,
    Foreign,
    Overloaded,
    OutOfDescriptors,
    Slow(3000),
    Broken,
    Stopping,
    Unready,
    Hung,
    Closed,
    Silent,
];

/// What the backends were during one step of 100 ms, and the pool's view at its end.
struct Step {
    conditions: Vec<Condition>,
    states: Vec<State>,
}

fn disturb(world: &mut World) {
    let index = world.rng.usize(..world.members.len());
    match world.rng.u16(..1000) {
        0..20 => {
            let condition = world.rng.choice(CONDITIONS).unwrap();
            world.set(index, condition);
        }
        20..80 => world.report(index, ms(0), Event::ConnectionTrouble),
        80..83 => world.change_member(index, |member| member.drained ^= true),
        83..88 => {
            let status =
                world.rng.choice([MemberStatus::Current, MemberStatus::Unlisted, MemberStatus::Inherited]).unwrap();
            world.change_member(index, |member| member.status = status);
        }
        88..120 => {
            let work = ms(world.rng.choice([1, 1, 10_000]).unwrap());
            world.request(index, work);
        }
        120..125 => world.report(index, ms(0), Event::ConnectionFailed),
        125..130 => world.report(index, ms(0), Event::ShortConnection),
        _ => {}
    }
}

fn check_plan(world: &World, plan: &[PlanEntry], seed: u64) {
    let answers = |entry: &PlanEntry| !matches!(entry.state, State::Dead | State::Refusing);
    let usable = || plan.iter().filter(|entry| entry.weight > 0);
    let best = usable().min_by_key(|entry| entry.tier).unwrap_or_else(|| panic!("seed {seed}: none can be tried"));
    assert_eq!(best.tier == Tier::Ready, usable().any(|entry| entry.state == State::Ready), "seed {seed}");
    assert!(answers(best) || !usable().any(answers), "seed {seed}: {plan:?}");
    for (entry, member) in plan.iter().zip(&world.members) {
        assert!(!member.drained || entry.tier >= Tier::Backup, "seed {seed}: a drained backend is preferred");
        let is_foreign = matches!(entry.reason, Some(BackendReason::ForeignCertificate(_)));
        assert!(!is_foreign || !entry.works(), "seed {seed}: another cluster's backend is used");
    }
}

fn check_reset(history: &[Step], index: usize, state: State, only_waiting: bool, seed: u64) {
    let last = |steps: usize| &history[history.len().saturating_sub(steps)..];
    let was = |steps, index: usize, conditions: &[Condition]| {
        last(steps).iter().filter(|step| conditions.contains(&step.conditions[index])).count()
    };
    let has_evidence = match state {
        // A client that retransmits is moved on the verdict of up to 4 s before.
        State::Dead if only_waiting => was(50, index, &[Silent]) >= 1,
        State::Dead => was(35, index, &[Silent]) >= 1,
        _ => was(160, index, &[Unready, Hung, Silent, Overloaded, OutOfDescriptors, Broken, Foreign]) >= 10,
    };
    assert!(has_evidence, "seed {seed}: backend {index} was reset as {state} at step {}", history.len());
    // While no certificate has been verified, another cluster's apiserver passes for one of ours.
    let window = if state == State::Dead { 120 } else { 40 };
    let has_better = (0..history[0].conditions.len()).any(|other| {
        other != index
            && was(window, other, &[Up, Denying, Incompatible, Overloaded, OutOfDescriptors, Slow(3000), Foreign]) > 0
    });
    assert!(has_better, "seed {seed}: there was nowhere better at step {}", history.len());
    let all_down = |step: &Step| step.states.iter().all(|state| state.is_down());
    assert!(!last(99).iter().any(all_down), "seed {seed}: a reset came soon after an outage");
}

#[test]
fn the_invariants_hold_in_any_history() {
    let mut resets = 0;
    for seed in 0..400 {
        let count = 1 + seed as usize % 4;
        let mut world = if seed % 8 < 4 { World::settled(count, seed) } else { World::watching(count, seed) };
        world.reset_failures = 0.3;
        let mut history = Vec::new();
        let mut was_foreign = vec![false; count];
        for _ in 0..1200 {
            disturb(&mut world);
            world.run(ms(100));
            let plan = world.plan();
            let conditions: Vec<_> = (0..count).map(|index| world.condition(index)).collect();
            for index in 0..count {
                was_foreign[index] |= conditions[index] == Foreign;
                assert!(plan[index].weight > 0 || was_foreign[index], "seed {seed}: a backend can never be tried");
            }
            history.push(Step { conditions, states: plan.iter().map(|entry| entry.state).collect() });
            check_plan(&world, &plan, seed);
            for (_, index) in world.waiting_resets() {
                check_reset(&history, index, State::Dead, true, seed);
            }
            for (_, index, state) in world.resets() {
                resets += 1;
                check_reset(&history, index, state, false, seed);
            }
            world.actions.clear();
        }
        for index in 0..count {
            world.set(index, Up);
            world.change_member(index, |member| (member.drained, member.status) = (false, MemberStatus::Current));
        }
        world.run(ms(340_000));
        let has_recovered = |entry: &PlanEntry| (entry.state, entry.weight) == (State::Ready, FULL_WEIGHT);
        assert!(world.plan().iter().all(has_recovered), "seed {seed}: {:?}", world.plan());
    }
    assert!(resets > 300, "only {resets} resets were checked");
}
