//! Which dataplane a VIP starts on, and how its path is proved.

use std::net::SocketAddr;

use lb_core::{
    frontends::vip::{Action, CiliumNeeds, DataplaneChoice, Depth, FailureKind, SelfTest, VipKind},
    model::{Dataplane::*, Seed, VipState},
    node::{Effect, FloatingEvent, Input},
};
use lb_sim::{Cluster, Condition, LOOPBACK_VIP, Machine, ROUTED_VIP, Workload, ms, secs};

use crate::ready_on;

/// A cluster of one apiserver and one machine, whose agent has had time to start.
pub fn started(vips: &[SocketAddr], prepare: impl FnOnce(&mut Machine)) -> Cluster {
    let mut cluster = Cluster::new(1, 1);
    let machine = cluster.add(cluster.config());
    machine.config.local_vips = vips.into();
    prepare(machine);
    machine.start_agent();
    cluster.run(secs(4));
    cluster
}

pub fn actions(machine: &Machine) -> impl Iterator<Item = &Action> {
    machine
        .effects
        .iter()
        .filter_map(|(_, effect)| if let Effect::Dataplane(action) = effect { Some(action) } else { None })
}

pub fn self_tests(machine: &Machine) -> impl Iterator<Item = &SelfTest> {
    actions(machine).filter_map(|action| if let Action::SelfTest(test) = action { Some(test) } else { None })
}

fn state(cluster: &Cluster) -> Option<VipState> {
    Some(cluster.machines[0].status()?.vips[0].state)
}

#[test]
fn only_pairs_that_ebpf_cannot_join_go_to_the_proxy() {
    let (v4, v6) = ("192.0.2.11", "2001:db8::11");
    for (vip, backend, expected) in [
        ("127.0.0.1:6443", v4, Socket),
        ("[::1]:6443", v4, Socket),
        ("127.0.0.1:6443", v6, Proxy),
        ("198.51.100.1:6443", v4, Packet),
        ("198.51.100.1:6443", v6, Proxy),
        ("[2001:db8:1::1]:6443", v4, Proxy),
    ] {
        let [auto, ebpf] = [DataplaneChoice::Auto, DataplaneChoice::Ebpf].map(|choice| {
            started(&[vip.parse().unwrap()], |machine| {
                machine.config.seeds = vec![Seed { host: backend.into(), port: 6443 }];
                (machine.config.has_discovery, machine.config.dataplane) = (false, choice);
            })
        });
        assert_eq!(ready_on(&auto.machines[0]), [Some(expected)], "{vip} to {backend}");
        assert_eq!(state(&ebpf), Some(if expected == Proxy { VipState::Unserved } else { VipState::Serving }));
    }
}

fn control_plane_node(choice: DataplaneChoice, listener: Option<&str>) -> Cluster {
    started(&[LOOPBACK_VIP], |machine| {
        (machine.own_apiserver, machine.config.dataplane) = (Some(0), choice);
        machine.host.listeners = Some(listener.iter().map(|bound| bound.parse().unwrap()).collect());
    })
}

#[test]
fn in_doubt_about_its_own_apiserver_the_proxy_yields_and_the_hook_does_not() {
    let listeners = [None, Some("0.0.0.0:6443"), Some("192.0.2.11:6443")];
    let yields = |choice| listeners.map(|bound| state(&control_plane_node(choice, bound)) == Some(VipState::Yielded));
    assert_eq!(yields(DataplaneChoice::Proxy), [true, true, false]);
    assert_eq!(yields(DataplaneChoice::Auto), [false, true, false]);
}

#[test]
fn only_the_proxy_keeps_the_port_free_for_an_apiserver_that_has_long_been_down() {
    for (choice, expected) in [(DataplaneChoice::Proxy, VipState::Yielded), (DataplaneChoice::Auto, VipState::Serving)]
    {
        let mut cluster = Cluster::new(2, 1);
        let machine = cluster.add(cluster.config());
        machine.config.seeds.remove(0);
        (machine.own_apiserver, machine.config.dataplane) = (Some(0), choice);
        machine.host.listeners = Some(vec!["0.0.0.0:6443".parse().unwrap()]);
        machine.start_agent();
        cluster.run(secs(5));
        cluster.machines[0].host.listeners = Some(Vec::new());
        cluster.set(0, Condition::Closed);
        cluster.set_listed(0, false);
        cluster.run(secs(3600));
        assert_eq!(state(&cluster), Some(expected));
    }
}

#[test]
fn a_default_vip_leaves_its_port_to_a_service_for_good_and_to_a_person_for_a_while() {
    for (user, afterwards) in [(0, VipState::Yielded), (99, VipState::Yielded), (1000, VipState::Serving)] {
        let mut cluster = started(&[LOOPBACK_VIP], |machine| {
            (machine.config.dataplane, machine.config.local_vip_kind) = (DataplaneChoice::Proxy, VipKind::Unnamed);
            (machine.host.listeners, machine.host.listener_users) =
                (Some(vec![LOOPBACK_VIP]), [(LOOPBACK_VIP, user)].into());
        });
        cluster.machines[0].host.listeners = Some(Vec::new());
        cluster.machines[0].read_host();
        cluster.run(secs(30));
        assert_eq!(state(&cluster), Some(afterwards), "user {user}");
    }
}

#[test]
fn only_the_first_self_test_reaches_an_apiserver() {
    let mut cluster = started(&[ROUTED_VIP], |_| ());
    cluster.run(secs(600));
    let depths: Vec<_> = self_tests(&cluster.machines[0]).map(|test| test.depth).collect();
    assert!((30..=42).contains(&depths.len()), "{depths:?}");
    assert!(depths[0] == Depth::Tls && depths[1..].iter().all(|depth| *depth == Depth::Syn));
}

#[test]
fn changes_of_the_network_bring_a_self_test_each_second() {
    let mut cluster = started(&[ROUTED_VIP], |_| ());
    cluster.machines[0].effects.clear();
    for _ in 0..1000 {
        cluster.machines[0].tell(Input::NetworkChanged);
        cluster.run(ms(10));
    }
    assert!((9..=11).contains(&self_tests(&cluster.machines[0]).count()));
}

#[test]
fn a_broken_path_is_never_called_ready_for_more_than_30_s() {
    for step in 0..60 {
        let (vip, ebpf) = [(LOOPBACK_VIP, Socket), (ROUTED_VIP, Packet)][step % 2];
        let mut cluster = started(&[vip], |_| ());
        cluster.run(ms(397 * step as u64));
        let kernel = &mut cluster.machines[0].kernel;
        (kernel.failure_rate, kernel.blocked) = ([0.0, 0.5, 1.0][step % 3], [(vip, ebpf), (vip, Proxy)].into());
        cluster.run(secs(30));
        assert_eq!(ready_on(&cluster.machines[0]), [None], "step {step}");
    }
}

#[test]
fn a_spare_port_that_cannot_be_bound_is_tried_once_a_second() {
    let mut cluster = started(&[LOOPBACK_VIP], |machine| {
        (machine.own_apiserver, machine.kernel.has_no_spare_port) = (Some(0), true);
        machine.kernel.refused.insert(Socket, FailureKind::Lasting);
    });
    cluster.run(secs(16));
    assert!(actions(&cluster.machines[0]).count() < 60);
    cluster.machines[0].kernel.has_no_spare_port = false;
    cluster.run(secs(2));
    assert_eq!(ready_on(&cluster.machines[0]), [Some(Proxy)]);
}

#[test]
fn a_pinned_hook_is_removed_if_cilium_came_while_no_agent_ran() {
    let mut cluster = started(&[LOOPBACK_VIP], |_| ());
    cluster.machines[0].host.cilium = CiliumNeeds::EveryHook;
    cluster.machines[0].start_agent();
    cluster.run(secs(3));
    assert_eq!((ready_on(&cluster.machines[0]), cluster.machines[0].kernel.has(Socket)), (vec![Some(Proxy)], false));
}

#[test]
fn a_vip_that_is_removed_and_added_again_keeps_its_connections() {
    for (choice, has_ebpf) in
        [(DataplaneChoice::Auto, true), (DataplaneChoice::Auto, false), (DataplaneChoice::Proxy, true)]
    {
        let mut cluster = started(&[ROUTED_VIP], |machine| {
            machine.config.dataplane = choice;
            machine.kernel.refused.extend((!has_ebpf).then_some((Packet, FailureKind::Lasting)));
        });
        let before = ready_on(&cluster.machines[0]);
        cluster.machines[0].add_client(ROUTED_VIP, Workload::Idle, true);
        for vip in [LOOPBACK_VIP, ROUTED_VIP] {
            let machine = &mut cluster.machines[0];
            machine.config.local_vips = vec![vip];
            machine.tell(Input::Reloaded(machine.config.clone().into()));
            cluster.run(secs(20));
        }
        assert_eq!((ready_on(&cluster.machines[0]), crate::resets(&cluster)), (before, 0), "{choice:?}, {has_ebpf}");
    }
}

#[test]
fn a_former_holder_resets_its_clients_once_and_again_if_that_fails() {
    let mut cluster = started(&[LOOPBACK_VIP], |machine| machine.config.floating_vips = vec![ROUTED_VIP]);
    for (failure_rate, seconds, expected) in [(1.0, 2, 3), (0.0, 60, 4)] {
        cluster.machines[0].kernel.failure_rate = failure_rate;
        cluster.machines[0].tell(Input::Floating(FloatingEvent::Standing { is_ready: true, is_held_elsewhere: true }));
        cluster.run(secs(seconds));
        assert_eq!(actions(&cluster.machines[0]).filter(|action| **action == Action::ResetFloating).count(), expected);
    }
}
