//! When a VIP leaves eBPF, what that costs its clients, and when it returns.

use std::net::SocketAddr;

use lb_core::{
    frontends::vip::{Action, Cause, ClientFailure, DataplaneChoice, Event, FailureKind, VipReason},
    model::Dataplane::{self, *},
    node::Input,
};
use lb_sim::{Cluster, LOOPBACK_VIP, ROUTED_VIP, Workload, ms, secs};

use crate::{
    ready_on, resets,
    vips::{actions, self_tests, started},
};

fn carriers(cluster: &Cluster) -> Vec<Option<Dataplane>> {
    cluster.machines[0].clients.iter().map(|client| client.dataplane()).collect()
}

fn reasons(cluster: &Cluster) -> Vec<VipReason> {
    cluster.machines[0].status().into_iter().flat_map(|status| status.vips[0].reasons.clone()).collect()
}

fn was_removed(cluster: &Cluster, wanted: Dataplane) -> bool {
    actions(&cluster.machines[0])
        .any(|action| matches!(action, Action::Remove { dataplane, .. } if *dataplane == wanted))
}

fn restart(cluster: &mut Cluster) {
    cluster.machines[0].effects.clear();
    cluster.machines[0].start_agent();
}

#[test]
fn a_routed_vip_that_leaves_resets_its_clients_once_and_returns_when_no_pod_would_be_cut() {
    let mut cluster = started(&[ROUTED_VIP], |_| ());
    [false, true].into_iter().for_each(|is_pod| _ = cluster.machines[0].add_client(ROUTED_VIP, Workload::Idle, is_pod));
    cluster.machines[0].kernel.blocked.insert((ROUTED_VIP, Packet));
    cluster.run(secs(30));
    assert_eq!((ready_on(&cluster.machines[0]), carriers(&cluster)[1]), (vec![Some(Socket)], Some(Proxy)));
    cluster.machines[0].kernel.blocked.clear();
    cluster.run(secs(600));
    assert_eq!((ready_on(&cluster.machines[0]), resets(&cluster)), (vec![Some(Socket)], 2));
    cluster.machines[0].end_clients();
    cluster.run(secs(10));
    let machine = &cluster.machines[0];
    assert_eq!(
        (ready_on(machine), machine.kernel.has(Proxy), machine.kernel.has(Socket)),
        (vec![Some(Packet)], false, false)
    );
}

#[test]
fn a_pod_that_connects_while_ebpf_loads_keeps_its_connection() {
    let mut cluster = started(&[ROUTED_VIP], |machine| _ = machine.kernel.blocked.insert((ROUTED_VIP, Packet)));
    cluster.machines[0].kernel.blocked.clear();
    cluster.machines[0].effects.clear();
    while !actions(&cluster.machines[0]).any(|action| matches!(action, Action::CountConnections { .. })) {
        cluster.run(ms(1));
    }
    cluster.machines[0].add_client(ROUTED_VIP, Workload::Idle, true);
    cluster.run(secs(60));
    assert_eq!((carriers(&cluster), resets(&cluster)), (vec![Some(Proxy)], 0));
}

#[test]
fn a_shortage_under_a_running_agent_resets_nothing() {
    let mut cluster = started(&[ROUTED_VIP], |_| ());
    cluster.machines[0].add_client(ROUTED_VIP, Workload::Idle, true);
    cluster.machines[0].kernel.refused.insert(Packet, FailureKind::Temporary);
    cluster.machines[0].tell(Input::NetworkChanged);
    cluster.run(secs(120));
    cluster.machines[0].kernel.refused.clear();
    cluster.run(secs(60));
    assert_eq!((ready_on(&cluster.machines[0]), resets(&cluster)), (vec![Some(Packet)], 0));
}

#[test]
fn while_tc_stays_broken_it_is_tried_rarely_and_the_host_does_not_notice() {
    let mut cluster = started(&[ROUTED_VIP], |machine| _ = machine.kernel.blocked.insert((ROUTED_VIP, Packet)));
    cluster.machines[0].add_client(ROUTED_VIP, Workload::Connects(ms(200)), false);
    cluster.run(secs(3600));
    let machine = &cluster.machines[0];
    let attempts = self_tests(machine).filter(|test| test.dataplane == Packet).count();
    assert!((10..=20).contains(&attempts), "{attempts}");
    assert_eq!((machine.clients[0].failed_connects, resets(&cluster)), (0, 0));
}

#[test]
fn a_loopback_vip_leaves_and_returns_without_a_reset_or_a_failed_connect() {
    let mut cluster = started(&[LOOPBACK_VIP], |machine| _ = machine.kernel.blocked.insert((LOOPBACK_VIP, Socket)));
    for workload in [Workload::Idle, Workload::Connects(ms(50))] {
        cluster.machines[0].add_client(LOOPBACK_VIP, workload, false);
    }
    cluster.machines[0].kernel.blocked.clear();
    cluster.run(secs(40));
    assert_eq!(
        (ready_on(&cluster.machines[0]), carriers(&cluster)),
        (vec![Some(Socket)], vec![Some(Proxy), Some(Socket)])
    );
    assert_eq!((cluster.machines[0].clients[1].failed_connects, resets(&cluster)), (0, 0));
}

#[test]
fn vips_on_one_address_leave_and_return_together() {
    let vips = [ROUTED_VIP, SocketAddr::new(ROUTED_VIP.ip(), 8443)];
    for broken in [&vips[..1], &vips[1..], &vips[..]] {
        let mut cluster =
            started(&vips, |machine| machine.kernel.blocked.extend(broken.iter().map(|&vip| (vip, Packet))));
        assert_eq!(ready_on(&cluster.machines[0]), [Some(Socket); 2], "{broken:?}");
        cluster.machines[0].kernel.blocked.clear();
        cluster.run(secs(40));
        assert_eq!(ready_on(&cluster.machines[0]), [Some(Packet); 2], "{broken:?}");
    }
}

#[test]
fn an_adopted_dataplane_must_fail_twice_and_a_new_one_once() {
    for (first_vip, expected) in [(LOOPBACK_VIP, 1), (ROUTED_VIP, 2)] {
        let mut cluster = started(&[first_vip], |_| ());
        cluster.machines[0].config.local_vips = vec![ROUTED_VIP];
        cluster.machines[0].kernel.blocked.insert((ROUTED_VIP, Packet));
        restart(&mut cluster);
        cluster.run(secs(6));
        assert_eq!(self_tests(&cluster.machines[0]).filter(|test| test.dataplane == Packet).count(), expected);
        assert_eq!(ready_on(&cluster.machines[0]), [Some(Socket)]);
    }
}

#[test]
fn a_shortage_at_a_restart_leaves_the_pinned_dataplane_in_place() {
    for (vip, choice, meanwhile) in [
        (LOOPBACK_VIP, DataplaneChoice::Auto, Some(Proxy)),
        (ROUTED_VIP, DataplaneChoice::Auto, None),
        (ROUTED_VIP, DataplaneChoice::Ebpf, None),
    ] {
        let (mut cluster, ebpf) =
            (started(&[vip], |machine| machine.config.dataplane = choice), Dataplane::ebpf_for(vip));
        cluster.machines[0].add_client(vip, Workload::Idle, false);
        cluster.machines[0].kernel.refused.insert(ebpf, FailureKind::Temporary);
        restart(&mut cluster);
        cluster.run(secs(600));
        assert!(
            ready_on(&cluster.machines[0]) == [meanwhile]
                && reasons(&cluster).contains(&VipReason::EarlierProgramsRemain)
        );
        assert!(cluster.machines[0].status().is_some_and(|status| !status.sees_every_connection));
        cluster.machines[0].kernel.refused.clear();
        cluster.run(secs(65));
        assert_eq!(
            (ready_on(&cluster.machines[0]), was_removed(&cluster, ebpf), resets(&cluster)),
            (vec![Some(ebpf)], false, 0)
        );
    }
}

#[test]
fn a_refusal_at_a_restart_removes_the_pinned_dataplane_only_behind_a_listening_proxy() {
    let mut cluster = started(&[LOOPBACK_VIP], |_| ());
    cluster.machines[0].kernel.refused.extend([(Socket, FailureKind::Lasting), (Proxy, FailureKind::Temporary)]);
    restart(&mut cluster);
    cluster.run(secs(3));
    assert!(!was_removed(&cluster, Socket));
    cluster.machines[0].kernel.refused.remove(&Proxy);
    cluster.run(secs(10));
    assert_eq!((ready_on(&cluster.machines[0]), was_removed(&cluster, Socket)), (vec![Some(Proxy)], true));
}

#[test]
fn hidden_programs_are_neither_doubled_nor_removed() {
    let mut cluster = started(&[LOOPBACK_VIP, ROUTED_VIP], |_| ());
    cluster.machines[0].kernel.hides_pins = true;
    restart(&mut cluster);
    cluster.run(secs(600));
    assert_eq!(ready_on(&cluster.machines[0]), [Some(Proxy); 2]);
    let is_for_ebpf = |action: &Action| matches!(action, Action::Apply { dataplane, .. } | Action::Remove { dataplane, .. } if *dataplane != Proxy);
    assert!(!actions(&cluster.machines[0]).any(is_for_ebpf));
}

#[test]
fn with_the_proxy_ruled_out_only_a_dataplane_that_never_worked_ends_the_agent() {
    let mut cluster = started(&[ROUTED_VIP], |machine| machine.config.dataplane = DataplaneChoice::Ebpf);
    cluster.machines[0].kernel.blocked.insert((ROUTED_VIP, Packet));
    cluster.run(secs(60));
    assert_eq!(ready_on(&cluster.machines[0]), [None]);
    restart(&mut cluster);
    cluster.run(secs(10));
    assert!(!cluster.machines[0].is_running());
}

fn client_fails_for(cluster: &mut Cluster, seconds: u64) -> VipReason {
    let failure = ClientFailure::Handshakes { client: [10, 0, 0, 2].into(), interface: None };
    for _ in 0..seconds / 4 {
        cluster.machines[0].tell(Input::Dataplane(Event::ClientFails { vip: ROUTED_VIP, failure: failure.clone() }));
        cluster.run(secs(4));
    }
    VipReason::Fallback(Cause::ClientFails(failure))
}

#[test]
fn a_failing_client_moves_the_vip_for_minutes() {
    let mut cluster = started(&[ROUTED_VIP], |_| ());
    let reason = client_fails_for(&mut cluster, 12);
    cluster.run(secs(240));
    assert!(ready_on(&cluster.machines[0]) == [Some(Socket)] && reasons(&cluster).contains(&reason));
    cluster.run(secs(120));
    assert_eq!(ready_on(&cluster.machines[0]), [Some(Packet)]);
}

#[test]
fn a_client_that_fails_while_nothing_is_known_to_work_moves_nothing() {
    let mut cluster = started(&[ROUTED_VIP], |_| ());
    cluster.set(0, lb_sim::Condition::Silent);
    client_fails_for(&mut cluster, 120);
    assert!(!cluster.machines[0].kernel.has(Proxy));
}

#[test]
fn with_the_proxy_ruled_out_a_failing_client_shows_in_the_status_while_it_fails() {
    let mut cluster = started(&[ROUTED_VIP], |machine| machine.config.dataplane = DataplaneChoice::Ebpf);
    let reason = client_fails_for(&mut cluster, 120);
    assert_eq!((ready_on(&cluster.machines[0]), reasons(&cluster)), (vec![Some(Packet)], vec![reason]));
    cluster.run(secs(65));
    assert_eq!((ready_on(&cluster.machines[0]), reasons(&cluster)), (vec![Some(Packet)], vec![]));
}

#[test]
fn whatever_fails_a_vip_never_loses_its_path_and_ends_on_ebpf() {
    let vips = [LOOPBACK_VIP, ROUTED_VIP];
    for seed in 0..60 {
        let (mut cluster, mut rng) = (started(&vips, |_| ()), fastrand::Rng::with_seed(seed));
        cluster.machines[0].kernel.failure_rate = [0.0, 0.1, 0.4][seed as usize % 3];
        for _ in 0..40 {
            let (machine, vip) = (&mut cluster.machines[0], vips[rng.usize(..2)]);
            match rng.u8(..6) {
                0 | 1 => _ = machine.kernel.blocked.insert((vip, Dataplane::ebpf_for(vip))),
                2 => machine.kernel.blocked.clear(),
                3 => _ = machine.kernel.refused.insert(Dataplane::ebpf_for(vip), FailureKind::Temporary),
                4 => machine.kernel.refused.clear(),
                _ => machine.tell(Input::NetworkChanged),
            }
            for _ in 0..rng.u8(..100) {
                cluster.run(ms(rng.u64(..200)));
                let has_path = |&vip| cluster.machines[0].kernel.dataplane_for(vip, true, cluster.now).is_some();
                assert!(vips.iter().all(has_path), "seed {seed}: a VIP has no path at {:?}", cluster.now);
            }
        }
        let kernel = &mut cluster.machines[0].kernel;
        (kernel.failure_rate, kernel.blocked, kernel.refused) = Default::default();
        cluster.run(secs(400));
        let machine = &cluster.machines[0];
        assert_eq!(
            (ready_on(machine), machine.kernel.has(Proxy)),
            (vec![Some(Socket), Some(Packet)], false),
            "seed {seed}"
        );
        assert_eq!(cluster.violations(), [], "seed {seed}");
    }
}
