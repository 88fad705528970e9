//! The lifecycle's invariants in random histories in which any action may fail.

use std::net::SocketAddr;

use super::node::{Node, address, ms};
use crate::{
    model::{Dataplane, PlanEntry},
    vip::{self_test::PASS_LIFETIME, *},
};

fn vips() -> [SocketAddr; 4] {
    ["127.0.0.1:6443", "127.0.0.1:8443", "198.51.100.1:6443", "198.51.100.2:6443"].map(address)
}

fn disturb(node: &mut Node) {
    let vip = node.rng.choice(vips()).unwrap();
    let ebpf = Dataplane::ebpf_for(vip);
    match node.rng.u8(..12) {
        0 | 1 => drop(node.blocked.insert((vip, ebpf))),
        2 => drop(node.blocked.insert((vip, Dataplane::Proxy))),
        3 | 4 => node.blocked.retain(|blocked| blocked.0 != vip),
        5 => drop(node.refused.insert(ebpf, FailureKind::Temporary)),
        6 => node.refused.clear(),
        7 => node.send(Event::NetworkChanged),
        8 => {
            let weight = node.rng.u8(1..);
            node.lifecycle.set_plan(&[PlanEntry { weight, ..PlanEntry::ready(address("192.0.2.11:6443")) }]);
        }
        9 => {
            let cilium_needs_cgroup_hooks = node.rng.bool();
            node.lifecycle.set_host(HostView { cilium_needs_cgroup_hooks, ..HostView::default() });
        }
        10 => node.connections.retain(|connection| connection.vip != vip),
        _ => {}
    }
    if !node.is_busy() {
        let from_pod = ebpf == Dataplane::Packet && node.rng.bool();
        node.connect(vip, from_pod);
    }
}

#[test]
fn the_invariants_hold_in_any_history() {
    let (mut fallbacks, mut coexisted) = (0, 0);
    for seed in 0..500 {
        let mut node = Node::new(&vips().map(|vip| (vip, VipKind::NodeLocal)), DataplaneChoice::Auto, seed);
        if seed % 2 == 0 {
            node.inherit(&vips());
        }
        node.start();
        node.failures = [0.0, 0.1, 0.4][seed as usize % 3];
        let mut had_path = [false; 4];
        let mut check = |node: &Node| {
            assert_eq!(node.cut, [], "seed {seed}: a working connection was cut at {:?}", node.now);
            for (status, had_path) in node.lifecycle.status().iter().zip(&mut had_path) {
                let is_fresh = |(&(target, dataplane), &at): (&(SocketAddr, Dataplane), _)| {
                    target.ip() == status.address.ip()
                        && dataplane == status.dataplane
                        && node.now <= at + PASS_LIFETIME
                };
                assert!(!status.ready || node.passed.iter().any(is_fresh), "seed {seed}: no proof of {status:?}");
                let pods_have_path =
                    status.address.ip().is_loopback() || node.route(status.address, true, None).is_some();
                let has_path = node.route(status.address, false, None).is_some() && pods_have_path;
                assert!(has_path || !*had_path, "seed {seed}: {status:?} lost its path at {:?}", node.now);
                *had_path = has_path;
            }
        };
        for _ in 0..60 {
            disturb(&mut node);
            let longest = if node.rng.bool() { 500 } else { 20_000 };
            let pause = ms(node.rng.u64(..longest));
            node.run_checking(pause, &mut check);
            fallbacks += usize::from(node.ready_on().contains(&Some(Dataplane::Proxy)));
            let is_left_behind = |vip, on| node.route(vip, false, None) != Some(on);
            coexisted += node.connections.iter().filter(|c| is_left_behind(c.vip, c.dataplane)).count();
        }
        node.failures = 0.0;
        node.blocked.clear();
        node.refused.clear();
        node.lifecycle.set_host(HostView::default());
        node.run_checking(ms(120_000), &mut check);
        assert_eq!(node.ready_on(), vips().map(|vip| Some(Dataplane::ebpf_for(vip))), "seed {seed}");
        assert!(!node.installed.contains_key(&Dataplane::Proxy), "seed {seed}: the proxy stays");
    }
    assert!(fallbacks > 1000 && coexisted > 1000, "{fallbacks} fallbacks, and {coexisted} connections beside them");
}

#[test]
fn a_broken_path_is_never_called_ready_for_more_than_thirty_seconds() {
    for seed in 0..300 {
        let vip = vips()[seed as usize % 4];
        let mut node = Node::new(&[(vip, VipKind::NodeLocal)], DataplaneChoice::Auto, seed);
        node.start();
        node.run(ms(1000 + 97 * seed));
        node.failures = [0.0, 0.5, 1.0][seed as usize % 3];
        node.blocked.extend([(vip, Dataplane::ebpf_for(vip)), (vip, Dataplane::Proxy)]);
        node.run(ms(30_000));
        assert_eq!(node.ready_on(), [None], "seed {seed}");
    }
}
