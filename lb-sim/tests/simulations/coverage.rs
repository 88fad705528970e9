//! `auto` finds what kubelet dials, and the status says whether kubelet is protected.

use lb_core::{
    coverage::{Gap, KubeletState},
    frontends::vip::{DataplaneChoice, FailureKind},
    model::Dataplane,
};
use lb_sim::{Cluster, Condition, ENDPOINT, Machine, Workload, ms, secs};

use crate::Path;

fn kubelet(machine: &Machine) -> (KubeletState, Option<Gap>) {
    let clients = machine.status().expect("a status").clients;
    (clients.kubelet, clients.unprotected.into_iter().next().map(|(_, gap)| gap))
}

/// kubelet is on the endpoint before the agent starts, and nothing names that.
fn cluster(seed: u64, adjust: impl Fn(&mut Machine)) -> Cluster {
    let mut cluster = Cluster::new(3, seed);
    let machine = cluster.add(Path::Intercepted.config(&cluster));
    (machine.has_cluster_info, machine.kernel.has_nftables) = (false, true);
    adjust(machine);
    machine.add_client(ENDPOINT, Workload::Requests(secs(1)), false);
    machine.start_agent();
    cluster.run(secs(35));
    cluster
}

#[test]
fn kubelet_is_found_and_moved_once_with_or_without_the_connect_hook() {
    for seed in 0..20 {
        let dataplane = [Dataplane::Socket, Dataplane::Netfilter][seed as usize % 2];
        let mut cluster = cluster(seed, |machine| {
            machine
                .kernel
                .refused
                .extend((dataplane == Dataplane::Netfilter).then_some((Dataplane::Socket, FailureKind::Lasting)));
        });
        cluster.machines[0].start_agent();
        cluster.run(secs(35));
        let machine = &cluster.machines[0];
        assert_eq!((kubelet(machine), machine.resets.len()), ((KubeletState::Protected, None), 1), "seed {seed}");
        assert_eq!(machine.clients[0].dataplane(), Some(dataplane), "seed {seed}");

        cluster.set(machine.clients[0].apiserver().expect("a connection"), Condition::Silent);
        cluster.run(secs(10));
        assert!(cluster.machines[0].clients[0].longest_wait <= ms(1500), "seed {seed}");
        assert_eq!(cluster.violations(), [], "seed {seed}");
    }
}

#[test]
fn a_ready_node_says_why_its_kubelet_is_not_protected() {
    let without_intercept = cluster(1, |machine| machine.config.endpoints.clear());
    assert_eq!(kubelet(&without_intercept.machines[0]), (KubeletState::Unprotected, Some(Gap::NotIntercepted)));
    let without_means =
        cluster(1, |machine| (machine.config.dataplane, machine.kernel.has_nftables) = (DataplaneChoice::Proxy, false));
    assert!(matches!(kubelet(&without_means.machines[0]), (KubeletState::Unprotected, Some(Gap::LeftAlone(_)))));

    let mut idle = cluster(1, |_| {});
    idle.machines[0].end_clients();
    idle.run(secs(30));
    assert_eq!(kubelet(&idle.machines[0]), (KubeletState::Unknown, None));
    for cluster in [without_intercept, without_means, idle] {
        assert!(cluster.machines[0].status().is_some_and(|status| status.ready));
    }
}

#[test]
fn an_endpoint_that_nobody_dials_any_more_is_forgotten() {
    let mut cluster = cluster(2, |_| {});
    cluster.machines[0].end_clients();
    cluster.run(secs(700));
    cluster.machines[0].add_client(ENDPOINT, Workload::Idle, false);
    assert_eq!(cluster.machines[0].clients[0].dataplane(), None);
}

#[test]
fn one_apiserver_is_no_failover_and_a_listener_on_one_port_is_no_control_plane() {
    let mut cluster = Cluster::new(1, 1);
    let machine = cluster.add(Path::Intercepted.config(&cluster));
    machine.host.listeners = Some(vec![([127, 0, 0, 1], 10_259).into()]);
    machine.start_agent().add_client(ENDPOINT, Workload::Idle, false);
    cluster.run(secs(35));
    assert_eq!(kubelet(&cluster.machines[0]), (KubeletState::Unprotected, Some(Gap::NowhereElse)));
    assert!(cluster.machines[0].status().is_some_and(|status| !status.clients.is_control_plane));
}
