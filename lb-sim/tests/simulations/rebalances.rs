//! `lbctl rebalance`, and the Events that a control plane's agent publishes.

use lb_core::{model::Drain, node::Effect};
use lb_sim::{Cluster, Condition, Machine, SERVICE, Workload, apiserver, ms, secs};

use crate::{Path, resets};

/// Each machine has six clients, and all are on the first of three apiservers.
fn skewed(seed: u64, workload: Workload, in_pods: bool, adjust: impl Fn(&mut Machine)) -> Cluster {
    let mut cluster = Cluster::new(3, seed);
    [1, 2].into_iter().for_each(|index| cluster.set_drain(index, Some(Drain::default())));
    for path in Path::ALL {
        let machine = cluster.add(path.config(&cluster));
        machine.kernel.has_kube_proxy = in_pods;
        adjust(machine);
        machine.start_agent();
    }
    cluster.run(secs(15));
    for (machine, path) in cluster.machines.iter_mut().zip(Path::ALL) {
        (0..6).for_each(|_| _ = machine.add_client(if in_pods { SERVICE } else { path.target() }, workload, in_pods));
    }
    [1, 2].into_iter().for_each(|index| cluster.set_drain(index, None));
    cluster.run(secs(120));
    assert_eq!((&cluster.connections()[1..], resets(&cluster)), (&[0, 0][..], 0));
    cluster
}

#[test]
fn only_the_excess_moves_on_every_path_and_only_once() {
    for seed in 0..10 {
        let mut cluster = skewed(seed, Workload::Requests(secs(2)), seed % 2 == 1, |_| {});
        assert_eq!(cluster.rebalance().map(|plan| plan.moves), Some(16));
        cluster.run(secs(30));
        assert_eq!((cluster.connections(), resets(&cluster)), (vec![8; 3], 16), "seed {seed}");
        assert!(cluster.rebalance().is_none() && cluster.machines.iter().all(|it| it.steering(SERVICE).is_none()));
        assert_eq!(cluster.violations(), []);
    }
}

#[test]
fn an_order_is_not_carried_out_again_by_the_next_agent() {
    let mut cluster = skewed(1, Workload::Idle, false, |_| {});
    cluster.rebalance();
    for condition in [Condition::Closed, Condition::Up] {
        cluster.run(secs(20));
        [1, 2].into_iter().for_each(|index| cluster.set(index, condition));
    }
    cluster.machines[0].resets.clear();
    cluster.machines[0].start_agent();
    cluster.run(secs(100));
    assert_eq!((cluster.connections(), cluster.machines[0].resets.len()), (vec![24, 0, 0], 0));
}

#[test]
fn nothing_moves_to_an_apiserver_that_has_failed_or_from_a_client_that_waits() {
    let mut cluster = skewed(1, Workload::Idle, false, |_| {});
    cluster.rebalance();
    cluster.run(ms(1500));
    [1, 2].into_iter().for_each(|index| cluster.set(index, Condition::Closed));
    cluster.run(secs(100));
    assert_eq!(resets(&cluster), 0);

    let mut cluster = skewed(1, Workload::Requests(ms(100)), false, |_| {});
    cluster.set(0, Condition::Slow(3000));
    cluster.run(secs(10));
    cluster.rebalance();
    cluster.run(secs(50));
    assert_eq!(resets(&cluster), 0);
}

#[test]
fn a_nodes_own_apiserver_and_its_preference_are_respected() {
    assert!(skewed(1, Workload::Idle, false, |machine| machine.own_apiserver = Some(0)).rebalance().is_none());
    let mut cluster = skewed(1, Workload::Idle, false, |machine| {
        machine.config.preference.networks = [0, 2].map(|index| apiserver(index).ip().into()).into();
    });
    cluster.rebalance();
    cluster.run(secs(30));
    assert_eq!(cluster.connections(), [12, 0, 12]);
}

#[test]
fn only_a_control_plane_publishes_a_failure_and_a_return() {
    let mut cluster = Cluster::new(3, 1);
    for own_apiserver in [Some(0), None] {
        let machine = cluster.add(cluster.config());
        machine.own_apiserver = own_apiserver;
        machine.start_agent();
    }
    for condition in [Condition::Up, Condition::Silent, Condition::Closed, Condition::Unready, Condition::Up] {
        cluster.set(1, condition);
        cluster.run(secs(30));
    }
    let published = |machine: &Machine| -> Vec<_> {
        let state =
            |effect: &Effect| if let Effect::Publish(change) = effect { Some(change.state.clone()) } else { None };
        machine.effects.iter().filter_map(|(_, effect)| state(effect)).collect()
    };
    assert_eq!(Vec::from_iter(cluster.machines.iter().map(published)), [&["dead", "ready"][..], &[]]);
}
