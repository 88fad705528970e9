//! The failover times that the manual promises, on every path.

use std::time::Duration;

use lb_sim::{Cluster, Condition, Workload, ms, secs};

use crate::{Path, busy_cluster};

const BUSY: Workload = Workload::Requests(ms(50));
/// A leader renews its lease this often, and loses it after 10 s.
const LEADER: Workload = Workload::Requests(secs(2));

/// Fails the first apiserver, and checks that its clients have all left within `limit`, with no relist.
fn check_failover(condition: Condition, workload: Workload, limit: Duration, adjust: impl Fn(&mut Cluster)) {
    for seed in 0..60 {
        let mut cluster = busy_cluster(2 + seed as usize % 2, &[workload], seed);
        adjust(&mut cluster);
        let failed_at = cluster.now;
        cluster.set(0, condition);
        cluster.run(secs(50));
        for (machine, path) in cluster.machines.iter().zip(Path::ALL) {
            let case = format!("{condition:?}, {workload:?}, {path:?}, seed {seed}");
            let [reset] = machine.resets[..] else { panic!("{case}: {:?}", machine.resets) };
            let client = &machine.clients[reset.client];
            let outage = client.longest_wait.max(reset.at - failed_at);
            assert!(outage <= limit, "{case}: it moved after {outage:?}");
            assert!(client.relists == 0 && client.apiserver() > Some(0), "{case}");
        }
        assert_eq!(cluster.violations(), []);
    }
}

#[test]
fn a_busy_client_leaves_a_silent_apiserver_within_1_5_s() {
    check_failover(Condition::Silent, BUSY, ms(1500), |_| ());
}

#[test]
fn an_idle_client_leaves_a_silent_apiserver_within_8_s() {
    check_failover(Condition::Silent, Workload::Idle, secs(8), |_| ());
}

#[test]
fn a_busy_client_leaves_a_frozen_apiserver_or_one_without_etcd_within_6_s() {
    check_failover(Condition::Hung, BUSY, secs(6), |_| ());
    check_failover(Condition::Unready, BUSY, secs(6), |_| ());
}

#[test]
fn an_idle_client_leaves_those_within_25_s() {
    check_failover(Condition::Hung, Workload::Idle, secs(25), |_| ());
    check_failover(Condition::Unready, Workload::Idle, secs(25), |_| ());
}

#[test]
fn a_leader_keeps_its_lease_through_each_fault() {
    for condition in [Condition::Silent, Condition::Hung, Condition::Unready] {
        check_failover(condition, LEADER, secs(8), |_| ());
    }
}

#[test]
fn a_reloaded_dead_after_takes_effect() {
    check_failover(Condition::Silent, BUSY, ms(700), |cluster| {
        for machine in &mut cluster.machines {
            machine.config.dead_after = ms(300);
            machine.tell(lb_core::node::Input::Reloaded(machine.config.clone().into()));
        }
    });
}

#[test]
fn a_silence_of_3_s_moves_the_client_that_waits_and_no_other() {
    for seed in 0..100 {
        let mut cluster = busy_cluster(3, &[Workload::Idle, BUSY], seed);
        cluster.set(0, Condition::Silent);
        cluster.run(secs(3));
        cluster.set(0, Condition::Up);
        cluster.run(secs(30));
        for machine in &cluster.machines {
            let moved: Vec<_> = machine.resets.iter().map(|reset| machine.clients[reset.client].workload).collect();
            assert_eq!(moved, [BUSY], "seed {seed}");
        }
    }
}

#[test]
fn a_rolling_restart_fails_no_connect_and_resets_nothing() {
    for seed in 0..30 {
        let mut cluster = busy_cluster(3, &[Workload::Connects(ms(100))], seed);
        for index in 0..3 {
            cluster.set(index, Condition::Stopping);
            cluster.set_listed(index, false);
            for (seconds, next) in [(8, Condition::Closed), (10, Condition::Up)] {
                cluster.run(secs(seconds));
                cluster.set(index, next);
            }
            cluster.set_listed(index, true);
            cluster.run(secs(10));
        }
        let failed: u32 = cluster.machines.iter().flat_map(|it| &it.clients).map(|client| client.failed_connects).sum();
        assert_eq!((failed, crate::resets(&cluster)), (0, 0), "seed {seed}");
    }
}
