//! A tenth of the fleet that `cargo xtask bench fleet` runs.

use lb_core::model::DiscoveryMethod;
use lb_sim::fleet::{crashes_and_restarts, disconnect, rebalances};

const NODES: usize = 500;

fn check_fleet(discovery: DiscoveryMethod, steady_probes: u64) {
    let phases = crashes_and_restarts(NODES, discovery);
    let [steady, crashed, _, restarted, ..] = &phases[..] else { panic!("{phases:?}") };
    let is_even = |counts: &[usize]| counts.iter().all(|one| counts.iter().all(|other| one * 100 <= other * 110));
    assert!(
        is_even(&steady.connections) && steady.mean_probes <= steady_probes && steady.survivors_syns == 0,
        "{steady:?}"
    );
    assert!(crashed.connections[0] == 0 && is_even(&crashed.connections[1..]), "{crashed:?}");
    assert!(is_even(&restarted.connections[..2]), "{restarted:?}");
    for phase in &phases {
        assert!(phase.survivors_probes <= 125 && phase.survivors_syns <= 300, "{phase:?}");
    }
}

#[test]
fn a_fleet_that_watches_spreads_its_connections_and_spares_the_survivors() {
    check_fleet(DiscoveryMethod::WatchEndpointslices, NODES as u64 / 15);
}

#[test]
fn a_fleet_that_polls_does_the_same() {
    check_fleet(DiscoveryMethod::PollEndpoints, NODES as u64 * 2 / 13);
}

#[test]
fn a_fleet_that_disconnects_spreads_its_handshakes() {
    let [paced, at_once] = [NODES, 0].map(|paced_for| disconnect(NODES, paced_for));
    assert!(paced.left == 0 && paced.peak <= 60 && at_once.peak > 300, "{paced:?}, {at_once:?}");
}

#[test]
fn a_fleet_ends_even_by_few_moves_after_a_rolling_restart_and_after_an_uncordon() {
    for result in rebalances(NODES) {
        let even = result.after.iter().sum::<usize>() / 3;
        assert!(
            result.before.contains(&0) && result.after.iter().all(|count| count.abs_diff(even) <= even / 10),
            "{result:?}"
        );
        assert!(result.moved * 10 <= result.fewest * 13 && result.most_often == 1, "{result:?}");
    }
}
