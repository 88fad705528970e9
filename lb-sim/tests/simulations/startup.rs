//! What a node waits for when it starts, and the order of its effects.

use lb_core::{
    backends::pool,
    frontends::vip,
    model::{BackendState, Dataplane},
    node::{Effect, Input, Node, Now},
};
use lb_sim::{Cluster, Condition, Workload, apiserver, ms, secs};

use crate::{busy_cluster, ready_on};

#[test]
fn nothing_is_probed_before_the_credentials_are_read_or_a_second_has_passed() {
    let at = |uptime| Now { uptime, since_1970: uptime };
    for (time, input) in [(ms(10), Input::Credentials(None)), (secs(1), Input::Timeout)] {
        let mut node = Node::new(Cluster::new(3, 1).config(), Default::default(), 1, at(ms(0)));
        let probes = |node: &mut Node| {
            std::iter::from_fn(|| node.poll_effect()).filter(|it| matches!(it, Effect::Backend(..))).count()
        };
        assert_eq!((probes(&mut node), node.poll_timeout()), (0, Some(secs(1))));
        node.handle(at(time), input);
        assert!(probes(&mut node) >= 3);
    }
}

#[test]
fn a_probe_counts_although_another_input_came_before_it_was_started() {
    let at = |uptime| Now { uptime, since_1970: uptime };
    let mut node = Node::new(Cluster::new(1, 1).config(), Default::default(), 1, at(ms(0)));
    node.handle(at(ms(10)), Input::Credentials(None));
    node.handle(at(ms(11)), Input::Timeout);
    for effect in Vec::from_iter(std::iter::from_fn(|| node.poll_effect())) {
        if let Effect::Backend(backend, pool::Action::Probe, started) = effect {
            let (outcome, identity) = (pool::ProbeOutcome::Ready, pool::Identity::Ours);
            node.handle(at(ms(20)), Input::Backend(backend, pool::Event::Probed { started, outcome, identity }));
        }
    }
    assert_eq!(node.status().backends[0].entry.state, BackendState::Ready);
}

#[test]
fn a_restart_does_not_put_a_dead_backend_back_among_the_ready_ones() {
    let mut cluster = busy_cluster(3, &[Workload::Connects(ms(20))], 1);
    cluster.set(0, Condition::Closed);
    cluster.run(secs(5));
    let failed = |cluster: &Cluster| cluster.machines[0].clients.iter().map(|it| it.failed_connects).sum::<u32>();
    let before = failed(&cluster);
    cluster.machines[0].start_agent();
    cluster.run(secs(5));
    assert_eq!((failed(&cluster), ready_on(&cluster.machines[0])), (before, vec![Some(Dataplane::Socket)]));
}

#[test]
fn a_node_without_an_apiserver_is_running_but_not_ready() {
    let mut cluster = Cluster::new(1, 1);
    cluster.set(0, Condition::Closed);
    cluster.add(cluster.config()).start_agent();
    cluster.run(secs(2));
    let has = |cluster: &Cluster, is_wanted: fn(&Effect) -> bool| {
        cluster.machines[0].effects.iter().any(|it| is_wanted(&it.1))
    };
    let is_proven = |effect: &Effect| matches!(effect, Effect::Proven(_));
    assert!(has(&cluster, |effect| matches!(effect, Effect::Running(_))) && !has(&cluster, is_proven));
    assert_eq!(ready_on(&cluster.machines[0]), [None]);
    cluster.set(0, Condition::Up);
    cluster.run(secs(5));
    assert!(has(&cluster, is_proven));
}

#[test]
fn the_dataplanes_are_given_the_new_plan_before_any_reset() {
    for condition in [Condition::Silent, Condition::Hung, Condition::Unready] {
        let mut cluster = busy_cluster(2, &[Workload::Requests(ms(100))], 1);
        cluster.set(0, condition);
        cluster.run(secs(30));
        for machine in &cluster.machines {
            let (mut planned, mut resets) = (BackendState::Ready, 0);
            for (_, effect) in &machine.effects {
                match effect {
                    Effect::Dataplane(vip::Action::Apply { plan, .. }) => planned = plan[0].state,
                    Effect::Backend(backend, pool::Action::Reset(_) | pool::Action::ResetWaiting, _) => {
                        assert!(*backend == apiserver(0) && planned.is_down(), "{condition:?}: {planned}");
                        resets += 1;
                    }
                    _ => {}
                }
            }
            assert!(resets > 0, "{condition:?}");
        }
    }
}
