//! The rules for a VIP that tc cannot serve, or cannot serve to some client.

use super::{
    node::{Node, address, ms},
    rules::{ROUTED, node, started},
};
use crate::{model::Dataplane::*, vip::*};

fn with_hook(choice: DataplaneChoice) -> Node {
    let mut node = node(&[ROUTED], choice);
    node.blocked.clear();
    node
}

fn client_fails_for(node: &mut Node, seconds: u64) -> VipReason {
    let failure = ClientFailure::Handshakes { client: [10, 0, 0, 2].into(), interface: None };
    for _ in 0..seconds / 4 {
        node.send(Event::ClientFails { vip: address(ROUTED), failure: failure.clone() });
        node.run(ms(4000));
    }
    VipReason::Fallback(Cause::ClientFails(failure))
}

#[test]
fn the_hook_takes_the_host_and_the_proxy_the_pods_until_tc_can() {
    let (mut node, vip) = (with_hook(DataplaneChoice::Auto), address(ROUTED));
    node.refused.insert(Packet, FailureKind::Lasting);
    let mut node = started(node);
    assert_eq!([false, true].map(|from_pod| node.clients_route(vip, from_pod)), [Some(Socket), Some(Proxy)]);
    assert_eq!(node.ready_on(), [Some(Socket)]);
    node.connect(vip, false);
    node.refused.clear();
    node.run(ms(60_000));
    assert_eq!((node.ready_on(), node.installed.len(), &node.cut), (vec![Some(Packet)], 1, &vec![]));
}

#[test]
fn a_failing_client_moves_the_vip_for_minutes() {
    let mut node = started(with_hook(DataplaneChoice::Auto));
    let reason = client_fails_for(&mut node, 12);
    node.run(ms(240_000));
    assert_eq!(node.ready_on(), [Some(Socket)]);
    assert!(node.lifecycle.status()[0].reasons.contains(&reason));
    node.run(ms(120_000));
    assert_eq!(node.ready_on(), [Some(Packet)]);
}

#[test]
fn a_client_that_fails_while_nothing_is_known_to_work_moves_nothing() {
    let mut node = started(with_hook(DataplaneChoice::Auto));
    node.is_unjudgeable = true;
    client_fails_for(&mut node, 120);
    assert_eq!(node.lifecycle.status()[0].dataplane, Packet);
}

#[test]
fn with_the_proxy_ruled_out_a_failing_client_shows_in_the_status_while_it_fails() {
    let mut node = started(with_hook(DataplaneChoice::Ebpf));
    let reason = client_fails_for(&mut node, 120);
    assert_eq!((node.ready_on(), &node.lifecycle.status()[0].reasons), (vec![Some(Packet)], &vec![reason]));
    node.run(ms(65_000));
    assert_eq!((node.lifecycle.status()[0].reasons.len(), node.lifecycle.fatal_fault()), (0, None));
}
