//! Drains, and moving the connections that a drained apiserver has.

use lb_core::{
    model::{BackendState, Disconnect, Drain},
    node::DrainRefusal,
};
use lb_sim::{Cluster, Condition, LOOPBACK_VIP, Workload, apiserver, ms, secs};

fn with_disconnect() -> Drain {
    Drain { disconnect: Some(Disconnect::for_fleet(1, 100)), ..Drain::default() }
}

/// All of its machine's clients are on the first of two apiservers.
fn on_the_first(workloads: &[Workload], seed: u64) -> Cluster {
    let mut cluster = Cluster::new(2, seed);
    cluster.set_drain(1, Some(Drain::default()));
    cluster.add(cluster.config()).start_agent();
    cluster.run(secs(5));
    workloads.iter().for_each(|&workload| _ = cluster.machines[0].add_client(LOOPBACK_VIP, workload, false));
    cluster.set_drain(1, None);
    cluster.run(secs(20));
    cluster
}

#[test]
fn a_quiet_connection_is_moved_within_seconds_and_one_that_streams_after_a_minute() {
    for seed in 0..50 {
        let mut cluster = on_the_first(&[Workload::Idle, Workload::Requests(secs(2)), Workload::Streaming], seed);
        let drained_at = cluster.now;
        cluster.set_drain(0, Some(with_disconnect()));
        cluster.run(secs(200));
        let mut moves: Vec<_> = cluster.machines[0].resets.iter().map(|it| (it.client, it.at - drained_at)).collect();
        moves.sort();
        let [(0, idle), (1, leader), (2, stream)] = moves[..] else { panic!("seed {seed}: {moves:?}") };
        assert!((secs(2)..secs(5)).contains(&idle) && leader < secs(8) && stream >= secs(60), "seed {seed}: {moves:?}");
    }
}

#[test]
fn a_connection_is_not_moved_while_it_waits_for_an_answer() {
    let mut cluster = on_the_first(&[Workload::Requests(ms(100))], 1);
    cluster.set(0, Condition::Slow(3000));
    cluster.run(secs(10));
    cluster.set_drain(0, Some(with_disconnect()));
    cluster.run(secs(100));
    assert_eq!(cluster.machines[0].resets, []);
}

#[test]
fn nothing_moves_while_no_other_apiserver_is_ready() {
    let mut cluster = on_the_first(&[Workload::Idle; 10], 1);
    cluster.set(1, Condition::Closed);
    cluster.run(secs(5));
    cluster.set_drain(0, Some(with_disconnect()));
    cluster.run(secs(100));
    assert_eq!(cluster.machines[0].resets, []);
    cluster.set(1, Condition::Up);
    cluster.run(secs(20));
    assert!(cluster.machines[0].clients.iter().all(|client| client.apiserver() == Some(1)));
}

#[test]
fn an_order_is_carried_out_once_even_if_clients_come_back_and_the_agent_restarts() {
    let mut cluster = on_the_first(&[Workload::Idle; 3], 1);
    cluster.set_drain(0, Some(with_disconnect()));
    for condition in [Condition::Closed, Condition::Up] {
        cluster.run(secs(20));
        cluster.set(1, condition);
    }
    cluster.machines[0].start_agent();
    cluster.run(secs(100));
    let machine = &cluster.machines[0];
    assert!(machine.resets.len() == 3 && machine.clients.iter().all(|client| client.apiserver() == Some(0)));
}

#[test]
fn a_nodes_own_drain_outlives_a_restart_and_ends_at_its_time() {
    let mut cluster = on_the_first(&[], 1);
    let machine = &mut cluster.machines[0];
    let drain = Some(Drain { until: Some(machine.unix_time() + 3600), ..Drain::default() });
    assert_eq!(machine.set_drain(apiserver(0), drain.clone()), Ok(()));
    assert_eq!(machine.set_drain(apiserver(1), drain.clone()), Err(DrainRefusal::LastReady(apiserver(1))));
    assert_eq!(machine.set_drain(apiserver(7), drain), Err(DrainRefusal::NotABackend(apiserver(7))));
    machine.start_agent();
    for (seconds, state) in [(3590, BackendState::Draining), (11, BackendState::Ready)] {
        cluster.run(secs(seconds));
        assert_eq!(cluster.machines[0].status().map(|status| status.backends[0].entry.state), Some(state));
    }
}
