//! The lifecycle's rules, one at a time.

use std::net::SocketAddr;

use super::node::{Node, address, ms};
use crate::{
    model::{Binding, Dataplane, Dataplane::*, OwnApiserver, PlanEntry, VipState},
    vip::*,
};

const LOOPBACK: &str = "127.0.0.1:6443";
pub const ROUTED: &str = "198.51.100.1:6443";

/// The connect hook does not work for a routed VIP here, so that only the proxy can stand in for tc.
pub fn node(vips: &[&str], choice: DataplaneChoice) -> Node {
    let vips: Vec<_> = vips.iter().map(|vip| (address(vip), VipKind::NodeLocal)).collect();
    let mut node = Node::new(&vips, choice, 1);
    node.blocked.extend(vips.iter().filter(|(vip, _)| !vip.ip().is_loopback()).map(|&(vip, _)| (vip, Socket)));
    node
}

pub fn started(mut node: Node) -> Node {
    node.start();
    node.run(ms(3000));
    node
}

fn self_tests(node: &Node) -> Vec<&SelfTest> {
    let actions = node.actions.iter();
    actions.filter_map(|(_, action)| if let Action::SelfTest(test) = action { Some(test) } else { None }).collect()
}

fn was_removed(node: &Node, wanted: Dataplane) -> bool {
    node.actions.iter().any(|(_, action)| matches!(action, Action::Remove { dataplane, .. } if *dataplane == wanted))
}

#[test]
fn only_pairs_that_ebpf_cannot_join_go_to_the_proxy() {
    let (v4, v6) = ("192.0.2.11:6443", "[2001:db8::11]:6443");
    for (vip, backend, expected) in [
        (LOOPBACK, v4, Socket),
        ("[::1]:6443", v4, Socket),
        (LOOPBACK, v6, Proxy),
        (ROUTED, v4, Packet),
        (ROUTED, v6, Proxy),
        ("[2001:db8:1::1]:6443", v4, Proxy),
    ] {
        let [auto, ebpf] = [DataplaneChoice::Auto, DataplaneChoice::Ebpf].map(|choice| {
            let mut node = node(&[vip], choice);
            node.lifecycle.set_plan(&[PlanEntry::ready(address(backend))]);
            started(node)
        });
        assert_eq!(auto.ready_on(), [Some(expected)], "{vip} to {backend}");
        assert_eq!(ebpf.lifecycle.status()[0].state == VipState::Unserved, expected == Proxy);
        assert_eq!(ebpf.lifecycle.fatal_fault(), None);
    }
}

fn yields(choice: DataplaneChoice, binding: Binding, expected: bool) -> bool {
    let mut node = node(&[LOOPBACK], choice);
    let own_apiserver = Some(OwnApiserver { address: address("192.0.2.11:6443"), binding, expected });
    node.lifecycle.set_host(HostView { own_apiserver, ..HostView::default() });
    let node = started(node);
    let status = &node.lifecycle.status()[0];
    assert!(status.ready && node.route(status.address, false, None).is_none() == (status.state == VipState::Yielded));
    status.state == VipState::Yielded
}

#[test]
fn in_doubt_the_proxy_yields_and_the_hook_does_not() {
    let bindings = [Binding::Unknown, Binding::Loopback, Binding::Specific];
    assert_eq!(bindings.map(|binding| yields(DataplaneChoice::Proxy, binding, true)), [true, true, false]);
    assert_eq!(bindings.map(|binding| yields(DataplaneChoice::Auto, binding, true)), [false, true, false]);
}

#[test]
fn the_proxy_keeps_the_port_free_for_an_apiserver_that_has_long_been_down() {
    assert!(yields(DataplaneChoice::Proxy, Binding::Loopback, false));
    assert!(!yields(DataplaneChoice::Auto, Binding::Loopback, false));
}

#[test]
fn only_the_first_self_test_reaches_an_apiserver_and_a_change_brings_the_next_forward() {
    let mut node = started(node(&[ROUTED], DataplaneChoice::Auto));
    node.run_checking(ms(600_000), |node| assert_eq!(node.ready_on(), [Some(Packet)]));
    let depths: Vec<_> = self_tests(&node).iter().map(|test| test.depth).collect();
    assert!((30..=41).contains(&depths.len()), "{depths:?}");
    assert!(depths[0] == Depth::Tls && depths[1..].iter().all(|depth| *depth == Depth::Syn));

    node.actions.clear();
    for _ in 0..1000 {
        node.send(Event::NetworkChanged);
        node.run(ms(10));
    }
    assert!((9..=11).contains(&self_tests(&node).len()));
}

#[test]
fn each_vip_has_its_own_fate() {
    let mut node = node(&[ROUTED, "198.51.100.1:8443"], DataplaneChoice::Auto);
    node.blocked.insert((address(ROUTED), Packet));
    let mut node = started(node);
    assert_eq!(node.ready_on(), [Some(Proxy), Some(Packet)]);
    node.blocked = [(address("198.51.100.1:8443"), Packet)].into();
    node.run(ms(40_000));
    assert_eq!(node.ready_on(), [Some(Packet), Some(Socket)]);
}

#[test]
fn an_adopted_dataplane_must_fail_twice_and_a_new_one_once() {
    for (adopted, expected) in [(false, 1), (true, 2)] {
        let mut node = node(&[ROUTED], DataplaneChoice::Auto);
        if adopted {
            node.inherit(&[address(ROUTED)]);
        }
        node.blocked.insert((address(ROUTED), Packet));
        node.start();
        while node.ready_on() != [Some(Proxy)] {
            node.run(ms(100));
        }
        assert_eq!(self_tests(&node).iter().filter(|test| test.dataplane == Packet).count(), expected);
    }
}

#[test]
fn a_shortage_at_a_restart_leaves_the_pinned_dataplane_in_place() {
    for (vip, choice) in
        [(LOOPBACK, DataplaneChoice::Auto), (ROUTED, DataplaneChoice::Auto), (ROUTED, DataplaneChoice::Ebpf)]
    {
        let (mut node, ebpf) = (node(&[vip], choice), Dataplane::ebpf_for(address(vip)));
        node.inherit(&[address(vip)]);
        node.refused.insert(ebpf, FailureKind::Temporary);
        node.start();
        node.run(ms(600_000));
        let fallback = (choice == DataplaneChoice::Auto).then_some(Proxy);
        assert_eq!((node.ready_on(), node.lifecycle.fatal_fault()), (vec![fallback], None));
        assert!(node.lifecycle.status()[0].reasons.contains(&VipReason::EarlierProgramsRemain));
        node.refused.clear();
        node.run(ms(65_000));
        assert_eq!((node.ready_on(), was_removed(&node, ebpf)), (vec![Some(ebpf)], false));
    }
}

#[test]
fn a_refusal_at_a_restart_removes_the_pinned_dataplane_only_behind_a_listening_proxy() {
    let mut node = node(&[LOOPBACK], DataplaneChoice::Auto);
    node.inherit(&[address(LOOPBACK)]);
    node.refused.extend([(Socket, FailureKind::Lasting), (Proxy, FailureKind::Temporary)]);
    let mut node = started(node);
    assert!(!was_removed(&node, Socket));
    node.refused.remove(&Proxy);
    node.run(ms(10_000));
    assert_eq!((node.ready_on(), was_removed(&node, Socket)), (vec![Some(Proxy)], true));
}

#[test]
fn hidden_programs_are_neither_doubled_nor_removed() {
    let mut node = node(&[LOOPBACK, ROUTED], DataplaneChoice::Auto);
    node.inherit(&[address(LOOPBACK), address(ROUTED)]);
    node.connect(address(ROUTED), true);
    node.lifecycle.start(|dataplane| if dataplane == Proxy { Inheritance::Nothing } else { Inheritance::Hidden });
    node.run(ms(600_000));
    assert_eq!((node.ready_on(), &node.cut), (vec![Some(Proxy); 2], &vec![]));
    let touches_ebpf = |action: &Action| matches!(action, Action::Apply { dataplane, .. } | Action::Remove { dataplane, .. } if *dataplane != Proxy);
    assert!(!node.actions.iter().any(|(_, action)| touches_ebpf(action)));
}

#[test]
fn with_the_proxy_ruled_out_only_a_dataplane_that_never_worked_ends_the_agent() {
    let mut never = node(&[ROUTED], DataplaneChoice::Ebpf);
    never.blocked.insert((address(ROUTED), Packet));
    assert!(matches!(started(never).lifecycle.fatal_fault(), Some(Cause::PathBroken { .. })));

    let mut later = started(node(&[ROUTED], DataplaneChoice::Ebpf));
    later.blocked.insert((address(ROUTED), Packet));
    later.run(ms(60_000));
    assert_eq!((later.ready_on(), later.lifecycle.fatal_fault()), (vec![None], None));
    later.blocked.clear();
    later.run(ms(3000));
    assert_eq!(later.ready_on(), [Some(Packet)]);
}

#[test]
fn a_vip_whose_address_is_on_the_node_returns_only_when_it_has_no_connection() {
    let mut node = node(&[ROUTED], DataplaneChoice::Auto);
    node.refused.insert(Packet, FailureKind::Lasting);
    let mut node = started(node);
    node.connect(address(ROUTED), false);
    node.refused.clear();
    node.run(ms(600_000));
    assert_eq!(node.ready_on(), [Some(Proxy)]);
    node.connections.clear();
    node.run(ms(35_000));
    assert_eq!((node.ready_on(), &node.cut), (vec![Some(Packet)], &vec![]));
}

#[test]
fn a_former_holder_resets_its_clients_once_and_again_if_that_fails() {
    let vip: SocketAddr = address("192.0.2.250:6443");
    let mut node = started(Node::new(&[(vip, VipKind::FloatingMasquerade)], DataplaneChoice::Auto, 1));
    let resets = |node: &Node| node.actions.iter().filter(|(_, action)| *action == Action::ResetFloating).count();
    node.failures = 1.0;
    node.send(Event::FloatingHeldElsewhere(true));
    node.run(ms(2000));
    assert_eq!(resets(&node), 3);
    node.failures = 0.0;
    node.send(Event::FloatingHeldElsewhere(true));
    node.run(ms(60_000));
    assert_eq!(resets(&node), 4);
}

#[test]
fn a_pinned_hook_is_removed_if_cilium_came_while_no_agent_ran() {
    let mut node = node(&[LOOPBACK], DataplaneChoice::Auto);
    node.inherit(&[address(LOOPBACK)]);
    node.lifecycle.set_host(HostView { cilium_needs_cgroup_hooks: true, ..HostView::default() });
    let node = started(node);
    assert_eq!((node.ready_on(), was_removed(&node, Socket)), (vec![Some(Proxy)], true));
}

/// A node whose own apiserver listens on the VIP's port of every address.
fn control_plane_node(vip: &str) -> Node {
    let mut node = node(&[vip], DataplaneChoice::Auto);
    let own = OwnApiserver { address: address("192.0.2.11:6443"), binding: Binding::Loopback, expected: true };
    node.lifecycle.set_host(HostView { own_apiserver: Some(own), ..HostView::default() });
    node
}

#[test]
fn a_shortage_cuts_nothing_on_a_node_whose_apiserver_has_the_port() {
    let mut node = control_plane_node(ROUTED);
    node.inherit(&[address(ROUTED)]);
    node.connect(address(ROUTED), true);
    node.refused.insert(Packet, FailureKind::Temporary);
    node.start();
    node.run(ms(600_000));
    node.refused.clear();
    node.run(ms(65_000));
    assert_eq!((node.ready_on(), &node.cut), (vec![Some(Packet)], &vec![]));
}

#[test]
fn a_return_that_cannot_be_tried_first_is_rare_while_the_path_stays_broken() {
    let mut node = control_plane_node(ROUTED);
    node.blocked.insert((address(ROUTED), Packet));
    node.start();
    for _ in 0..3600 {
        node.send(Event::NetworkChanged);
        node.run(ms(1000));
    }
    let attempts = self_tests(&node).iter().filter(|test| test.dataplane == Packet).count();
    assert!((10..=20).contains(&attempts), "{attempts}");
}

#[test]
fn a_client_that_connects_while_ebpf_loads_keeps_the_address_on_the_node() {
    let mut node = node(&[ROUTED], DataplaneChoice::Auto);
    node.refused.insert(Packet, FailureKind::Lasting);
    let mut node = started(node);
    node.refused.clear();
    node.actions.clear();
    while !node.actions.iter().any(|(_, action)| matches!(action, Action::Apply { dataplane: Packet, .. })) {
        node.run(ms(1));
    }
    node.connect(address(ROUTED), false);
    node.run(ms(120_000));
    assert_eq!((node.ready_on(), &node.cut), (vec![Some(Proxy)], &vec![]));
}

#[test]
fn a_spare_port_that_cannot_be_bound_is_tried_once_a_second() {
    let mut node = control_plane_node(LOOPBACK);
    node.refused.insert(Socket, FailureKind::Lasting);
    node.has_no_spare_port = true;
    node.start();
    node.run(ms(20_000));
    assert!(node.actions.len() < 50, "{} actions", node.actions.len());
    node.has_no_spare_port = false;
    node.run(ms(2000));
    assert_eq!(node.ready_on(), [Some(Proxy)]);
}

#[test]
fn the_status_says_while_pods_stay_on_a_path_that_failed_the_host() {
    let mut node = started(node(&[ROUTED], DataplaneChoice::Auto));
    let says_so = |node: &Node| node.lifecycle.status()[0].reasons.contains(&VipReason::PodsRemain);
    node.connect(address(ROUTED), true);
    node.blocked.insert((address(ROUTED), Packet));
    node.run(ms(60_000));
    assert_eq!((node.ready_on(), says_so(&node)), (vec![Some(Proxy)], true));
    node.connections.clear();
    node.run(ms(20_000));
    assert!(!says_so(&node));
}

#[test]
fn a_trial_that_cannot_be_judged_moves_to_another_port() {
    let mut node = node(&[LOOPBACK], DataplaneChoice::Auto);
    node.blocked.insert((address(LOOPBACK), Socket));
    let mut node = started(node);
    node.actions.clear();
    node.is_unjudgeable = true;
    node.run(ms(20_000));
    let mut targets: Vec<_> = self_tests(&node).iter().filter(|t| t.dataplane == Socket).map(|t| t.target).collect();
    targets.dedup();
    assert!(targets.len() > 3, "{targets:?}");
}
