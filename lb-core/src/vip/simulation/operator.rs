//! The rules for what an operator does to a running agent: reloading its VIPs, and moving its connections.

use super::{
    node::{address, ms},
    rules::{ROUTED, node, started},
};
use crate::{
    model::{Dataplane::*, PlanEntry},
    vip::*,
};

#[test]
fn connections_are_unseen_until_an_earlier_agents_programs_are_adopted() {
    let mut node = node(&[ROUTED], DataplaneChoice::Auto);
    node.inherit(&[address(ROUTED)]);
    node.refused.insert(Packet, FailureKind::Temporary);
    let mut node = started(node);
    node.run(ms(20_000));
    assert!(!node.lifecycle.sees_every_connection());
    node.refused.clear();
    node.run(ms(120_000));
    assert!(node.lifecycle.sees_every_connection());
}

#[test]
fn a_plan_is_stale_while_the_serving_dataplane_refuses_it() {
    let mut node = started(node(&[ROUTED], DataplaneChoice::Auto));
    node.refused.insert(Packet, FailureKind::LinkDown);
    node.lifecycle.set_plan(&[PlanEntry::ready(address("192.0.2.12:6443"))]);
    node.run(ms(5000));
    assert!(node.lifecycle.has_stale_plan());
    node.refused.clear();
    node.run(ms(60_000));
    assert!(!node.lifecycle.has_stale_plan());
}

#[test]
fn the_proxys_plan_is_not_stale_on_a_node_without_ebpf() {
    let mut node = node(&[ROUTED], DataplaneChoice::Auto);
    node.refused.extend([(Socket, FailureKind::Lasting), (Packet, FailureKind::Lasting)]);
    let node = started(node);
    assert!(node.lifecycle.sees_every_connection() && !node.lifecycle.has_stale_plan());
}

#[test]
fn a_vip_that_is_removed_and_added_again_keeps_its_connections() {
    let vip = address(ROUTED);
    for (choice, has_ebpf) in
        [(DataplaneChoice::Auto, true), (DataplaneChoice::Auto, false), (DataplaneChoice::Proxy, true)]
    {
        let mut node = node(&[ROUTED], choice);
        if !has_ebpf {
            node.refused.insert(Packet, FailureKind::Lasting);
        }
        let mut node = started(node);
        let before = node.ready_on();
        node.connect(vip, true);
        for vips in [&[][..], &[vip]] {
            node.lifecycle.set_local_vips(vips, VipKind::NodeLocal, node.now);
            node.run(ms(20_000));
        }
        assert_eq!((node.ready_on(), node.connections.len()), (before, 1), "{choice:?}, {has_ebpf}");
    }
}
