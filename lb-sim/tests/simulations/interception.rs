//! Interception when the agent ends, and when only the balancer can reach the apiservers.

use lb_core::model::Dataplane;
use lb_sim::{Cluster, Condition, ENDPOINT, ResetCause, Workload, ms, secs};

use crate::Path;

/// Its one client connected before the agent started.
fn adopted(seed: u64) -> Cluster {
    let mut cluster = Cluster::new(3, seed);
    let machine = cluster.add(Path::Intercepted.config(&cluster));
    machine.add_client(ENDPOINT, Workload::Requests(secs(2)), false);
    machine.start_agent();
    cluster.run(secs(12));
    cluster
}

fn causes(cluster: &Cluster) -> Vec<ResetCause> {
    cluster.machines[0].resets.iter().map(|reset| reset.cause).collect()
}

#[test]
fn a_client_of_the_endpoint_is_moved_once_within_12_s() {
    for seed in 0..100 {
        let mut cluster = adopted(seed);
        assert_eq!(cluster.machines[0].clients[0].dataplane(), Some(Dataplane::Socket), "seed {seed}");
        cluster.run(secs(120));
        assert_eq!(causes(&cluster), [ResetCause::Adoption], "seed {seed}");
    }
}

#[test]
fn a_restart_moves_nothing_and_counts_what_connected_meanwhile() {
    let mut cluster = adopted(1);
    cluster.machines[0].kill_agent();
    cluster.run(secs(5));
    let meanwhile = cluster.machines[0].add_client(ENDPOINT, Workload::Idle, false);
    cluster.machines[0].start_agent();
    cluster.run(secs(300));
    let machine = &cluster.machines[0];
    assert_eq!((causes(&cluster), machine.clients[meanwhile].dataplane()), (vec![ResetCause::Adoption], None));
    assert_eq!(machine.status().map(|status| status.endpoints[0].older_connections), Some(Some(1)));
}

#[test]
fn after_the_agents_end_no_connect_fails_that_the_balancer_would_serve() {
    for seed in 0..40 {
        let mut cluster = adopted(seed);
        cluster.run(ms(seed * 53));
        if seed % 2 == 0 {
            cluster.machines[0].kill_agent()
        } else {
            cluster.machines[0].hang_agent()
        }
        cluster.run(secs(5));
        cluster.set(0, Condition::Closed);
        let client = cluster.machines[0].add_client(ENDPOINT, Workload::Connects(secs(1)), false);
        cluster.run(secs(60));
        assert_eq!((cluster.machines[0].clients[client].failed_connects, cluster.violations()), (0, vec![]));
    }
}

#[test]
fn a_client_goes_back_when_only_the_balancer_is_admitted_and_returns_afterwards() {
    for seed in 0..40 {
        let mut cluster = adopted(seed);
        cluster.machines[0].set_cut_off(0..3);
        cluster.run(secs(40));
        let client = &cluster.machines[0].clients[0];
        assert!(
            client.dataplane().is_none() && client.longest_wait < secs(10),
            "seed {seed}: {:?}",
            client.longest_wait
        );
        cluster.machines[0].set_cut_off([]);
        cluster.run(secs(40));
        assert_eq!(causes(&cluster), [ResetCause::Adoption, ResetCause::GiveBack, ResetCause::Adoption], "seed {seed}");
    }
}
