//! Clients of the `kubernetes` Service, on a node where nothing else uses the apiservers.

use std::time::Duration;

use lb_core::{
    frontends::{
        netfilter::Failure,
        service::{Obstacle, PodsState},
    },
    model::{Disconnect, Drain},
};
use lb_sim::{Cluster, Condition, Machine, SERVICE, Workload, apiserver, ms, secs};

/// Twenty pods, of which some have the first apiserver.
fn cluster_with_pods(workload: Workload, seed: u64) -> Cluster {
    let mut cluster = Cluster::new(3, seed);
    cluster.add(cluster.config()).start_agent().kernel.has_kube_proxy = true;
    cluster.run(secs(15));
    (0..20).for_each(|_| _ = cluster.machines[0].add_client(SERVICE, workload, true));
    cluster.run(ms(5000 + seed * 7919 % 15_000));
    assert!(on_first(&cluster.machines[0]) > 0 && cluster.machines[0].steering(SERVICE).is_none(), "seed {seed}");
    cluster
}

fn on_first(machine: &Machine) -> usize {
    machine.clients.iter().filter(|client| client.apiserver() == Some(0)).count()
}

fn standing(machine: &Machine) -> (PodsState, Option<Obstacle>) {
    let pods = machine.status().expect("a status").pods;
    (pods.state, pods.obstacle)
}

#[test]
fn busy_pods_move_as_fast_as_kubelet_and_only_once() {
    for (condition, limit) in [(Condition::Silent, ms(1500)), (Condition::Hung, secs(6))] {
        for seed in 0..20 {
            let mut cluster = cluster_with_pods(Workload::Requests(ms(100)), seed);
            let victims = on_first(&cluster.machines[0]);
            cluster.set(0, condition);
            cluster.run(secs(60));
            let machine = &cluster.machines[0];
            let longest = machine.clients.iter().map(|client| client.longest_wait).max().unwrap_or(Duration::MAX);
            assert!(longest <= limit, "{condition:?}, seed {seed}: {longest:?}");
            assert_eq!(
                (on_first(machine), machine.resets.len(), cluster.violations()),
                (0, victims, vec![]),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn idle_pods_sit_out_a_stall_and_leave_a_dead_apiserver_without_a_relist() {
    for seed in 0..20 {
        let mut cluster = cluster_with_pods(Workload::Idle, seed);
        cluster.set(0, Condition::Silent);
        cluster.run(secs(3));
        cluster.set(0, Condition::Up);
        cluster.run(secs(60));
        assert!(
            cluster.machines[0].resets.is_empty() && cluster.machines[0].steering(SERVICE).is_none(),
            "seed {seed}"
        );
        cluster.set(0, Condition::Silent);
        cluster.run(secs(8));
        assert_eq!(on_first(&cluster.machines[0]), 0, "seed {seed}");
    }
}

#[test]
fn a_drain_moves_pods_only_when_told_to() {
    let mut cluster = cluster_with_pods(Workload::Requests(secs(2)), 1);
    let before = on_first(&cluster.machines[0]);
    cluster.set_drain(0, Some(Drain::default()));
    cluster.run(secs(60));
    assert_eq!(on_first(&cluster.machines[0]), before);
    assert_eq!(cluster.machines[0].steering(SERVICE).map(|plan| plan.avoided().collect()), Some(vec![apiserver(0)]));
    cluster.set_drain(0, Some(Drain { disconnect: Some(Disconnect::for_fleet(1, 1)), ..Drain::default() }));
    cluster.run(secs(60));
    assert_eq!((on_first(&cluster.machines[0]), cluster.machines[0].resets.len()), (0, before));
}

#[test]
fn nothing_is_steered_with_no_good_backend_or_no_agent() {
    let mut cluster = cluster_with_pods(Workload::Requests(secs(1)), 2);
    (0..3).for_each(|index| cluster.set(index, Condition::Silent));
    cluster.run(secs(20));
    assert!(cluster.machines[0].steering(SERVICE).is_none() && cluster.machines[0].resets.is_empty());
    cluster.set(1, Condition::Up);
    cluster.run(secs(30));
    assert!(cluster.machines[0].steering(SERVICE).is_some());
    cluster.machines[0].hang_agent();
    cluster.run(secs(5));
    assert!(cluster.machines[0].steering(SERVICE).is_none());
}

#[test]
fn the_status_says_why_pods_are_not_protected_and_the_node_stays_ready() {
    let mut cluster = Cluster::new(3, 3);
    cluster.add(cluster.config()).start_agent();
    cluster.run(secs(5));
    assert_eq!(
        standing(&cluster.machines[0]),
        (PodsState::Unprotected, Some(Obstacle::Dataplane(Failure::NotTranslated)))
    );
    assert!(cluster.machines[0].status().is_some_and(|status| status.ready));
    cluster.machines[0].kernel.has_kube_proxy = true;
    cluster.run(secs(10));
    assert_eq!(standing(&cluster.machines[0]), (PodsState::Protected, None));

    for (protects_pods, has_credentials, expected) in
        [(false, true, (PodsState::Off, None)), (true, false, (PodsState::Unprotected, Some(Obstacle::NoCredentials)))]
    {
        let machine = &mut cluster.machines[0];
        (machine.config.protects_pods, machine.config.has_credentials) = (protects_pods, has_credentials);
        machine.start_agent();
        cluster.run(secs(2));
        assert_eq!(standing(&cluster.machines[0]), expected);
    }
}

#[test]
fn while_kube_proxy_restores_its_rules_no_count_is_trusted_and_pods_are_still_moved() {
    let mut cluster = cluster_with_pods(Workload::Idle, 4);
    cluster.machines[0].kernel.has_kube_proxy = false;
    cluster.run(secs(30));
    assert!(cluster.machines[0].status().is_some_and(|status| !status.trusts_counts(&Default::default())));
    cluster.set(0, Condition::Silent);
    cluster.run(secs(8));
    assert_eq!(on_first(&cluster.machines[0]), 0);
    cluster.run(secs(30));
    assert_eq!(standing(&cluster.machines[0]).0, PodsState::Unprotected);
}
