//! Trouble in which a balancer must do nothing, for longer than any of its timers.

use lb_core::{
    backends::pool::{Action, Event},
    journal::Record,
    model::{BackendState, Drain},
    node::{Effect, Input},
};
use lb_sim::{Cluster, Condition, Workload, apiserver, ms, secs};

use crate::{busy_cluster, resets};

const CLIENTS: [Workload; 2] = [Workload::Idle, Workload::Requests(secs(1))];

fn states(cluster: &Cluster, index: usize) -> Vec<BackendState> {
    let statuses = cluster.machines.iter().filter_map(|machine| machine.status());
    statuses.map(|status| status.backends[index].entry.state).collect()
}

fn probes_the_first(effect: &Effect) -> bool {
    matches!(*effect, Effect::Backend(backend, Action::Probe, _) if backend == apiserver(0))
}

fn readiness(cluster: &Cluster) -> Vec<bool> {
    cluster.machines.iter().filter_map(|machine| Some(machine.status()?.ready)).collect()
}

#[test]
fn an_outage_of_etcd_makes_every_node_unready_and_resets_nothing() {
    for seed in 0..20 {
        let mut cluster = busy_cluster(3, &CLIENTS, seed);
        for (condition, is_ready) in [(Condition::Unready, false), (Condition::Up, true)] {
            (0..3).for_each(|index| cluster.set(index, condition));
            cluster.run(secs(40));
            assert_eq!(readiness(&cluster), [is_ready; 4], "seed {seed}");
        }
        assert_eq!(resets(&cluster), 0, "seed {seed}");
    }
}

#[test]
fn a_network_that_returns_one_apiserver_at_a_time_resets_nothing() {
    for seed in 0..20 {
        let mut cluster = busy_cluster(3, &CLIENTS, seed);
        for (condition, pauses) in [(Condition::Silent, [0, 0, 10]), (Condition::Up, [2, 2, 60])] {
            for (index, pause) in pauses.into_iter().enumerate() {
                cluster.set(index, condition);
                cluster.run(secs(pause));
            }
        }
        assert_eq!((resets(&cluster), readiness(&cluster)), (0, vec![true; 4]), "seed {seed}");
    }
}

#[test]
fn a_lone_apiserver_keeps_its_clients_whatever_its_health() {
    for seed in 0..10 {
        let mut cluster = busy_cluster(1, &CLIENTS, seed);
        for (condition, state) in [(Condition::Silent, BackendState::Dead), (Condition::Hung, BackendState::Unready)] {
            for (condition, state) in [(condition, state), (Condition::Up, BackendState::Ready)] {
                cluster.set(0, condition);
                cluster.run(secs(40));
                assert_eq!(states(&cluster, 0), [state; 4], "seed {seed}");
            }
        }
        assert_eq!(resets(&cluster), 0, "seed {seed}");
    }
}

#[test]
fn a_drained_or_unlisted_apiserver_keeps_its_clients_and_gets_no_new_one() {
    let mut cluster = busy_cluster(3, &CLIENTS, 1);
    cluster.set_listed(0, false);
    cluster.set_drain(1, Some(Drain::default()));
    for _ in 0..2 {
        cluster.run(secs(600));
        assert_eq!([states(&cluster, 0), states(&cluster, 1)], [[BackendState::Draining; 4]; 2]);
        for machine in &mut cluster.machines {
            let client = machine.add_client(machine.clients[0].target, Workload::Idle, false);
            assert_eq!(machine.clients[client].apiserver(), Some(2));
        }
    }
    assert_eq!(resets(&cluster), 0);
}

#[test]
fn a_slow_or_overloaded_apiserver_keeps_its_clients() {
    for (seed, condition) in (0..).zip([Condition::Slow(1500), Condition::Slow(4000), Condition::Overloaded]) {
        let mut cluster = busy_cluster(2, &CLIENTS, seed);
        cluster.set(0, condition);
        cluster.run(secs(300));
        assert_eq!(resets(&cluster), 0, "{condition:?}");
    }
}

#[test]
fn a_lossy_link_resets_nothing_and_is_probed_at_most_twice_a_second() {
    let mut cluster = busy_cluster(3, &CLIENTS, 1);
    cluster.machines.iter_mut().for_each(|machine| machine.set_loss(0.1));
    for _ in 0..3000 {
        cluster.machines.iter_mut().for_each(|it| it.tell(Input::Backend(apiserver(0), Event::ConnectionTrouble)));
        cluster.run(ms(100));
    }
    assert_eq!(resets(&cluster), 0);
    for machine in &cluster.machines {
        assert!(machine.effects.iter().filter(|(_, effect)| probes_the_first(effect)).count() <= 600);
    }
}

#[test]
fn flapping_reaches_the_history_as_a_summary_each_minute() {
    let mut cluster = busy_cluster(2, &[], 1);
    for _ in 0..90 {
        cluster.machines[0].tell(Input::Backend(apiserver(0), Event::ConnectionTrouble));
        cluster.run(secs(2));
    }
    let mut counts = [0; 3];
    for (_, effect) in &cluster.machines[0].effects {
        match effect {
            Effect::Record(Record::Change(_)) => counts[0] += 1,
            Effect::Record(Record::Summary(_)) => counts[1] += 1,
            Effect::Record(Record::Flap(_)) => counts[2] += 1,
            _ => {}
        }
    }
    assert_eq!(counts, [2, 3, 178]);
}

#[test]
fn an_idle_node_probes_four_times_a_minute_and_writes_nothing() {
    let mut cluster = busy_cluster(3, &[Workload::Idle], 1);
    cluster.run(secs(60));
    cluster.machines.iter_mut().for_each(|machine| machine.effects.clear());
    cluster.run(secs(1800));
    for machine in &cluster.machines {
        let effects = || machine.effects.iter().map(|(_, effect)| effect);
        let probes = effects().filter(|effect| probes_the_first(effect)).count();
        assert!((110..=120).contains(&probes), "{probes} probes");
        assert_eq!(effects().find(|effect| matches!(effect, Effect::Record(_) | Effect::SaveCache(_))), None);
    }
}
