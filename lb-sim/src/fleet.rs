//! Thousands of nodes through crashes, a rolling restart and a disconnect, and what the apiservers get from them.

use std::collections::BTreeMap;

use lb_core::{
    backends::pool::Action,
    balance::Rebalance,
    model::{Disconnect, DiscoveryMethod, Drain, PlanEntry, spread_seconds},
    node::Effect,
};

use crate::{Cluster, Condition, LOOPBACK_VIP, ResetCause, Workload, apiserver, ms, secs};

/// A node's lasting connections are those of kubelet, kube-proxy and two of the CNI.
const CLIENTS: usize = 4;
const APISERVERS: usize = 3;

#[derive(Clone, Copy)]
enum Change {
    Becomes(Condition),
    Listed(bool),
    /// Every client of it sends a request at this moment.
    ClientsSend,
}

/// What happens to which apiserver, and for how many seconds before the next thing does.
type Step = (usize, Change, u64);

fn rolling_restart() -> Vec<Step> {
    use Change::*;
    use Condition::*;
    let restart = |index| {
        let stop = [(Becomes(Stopping), 0), (Listed(false), 10), (Becomes(Closed), 10)];
        stop.into_iter().chain([(Becomes(Up), 3), (Listed(true), 37)]).map(move |(change, time)| (index, change, time))
    };
    (0..APISERVERS).flat_map(restart).collect()
}

fn phases() -> [(&'static str, Vec<Step>); 6] {
    use Change::*;
    use Condition::*;
    [
        ("steady", vec![(0, Listed(true), 60)]),
        ("the first crashes", vec![(0, Becomes(Silent), 15), (0, Listed(false), 15)]),
        ("it returns", vec![(0, Becomes(Up), 3), (0, Listed(true), 57)]),
        ("rolling restart", rolling_restart()),
        ("the second crashes as every node sends", vec![(1, Becomes(Silent), 0), (1, ClientsSend, 20)]),
        ("it returns", vec![(1, Becomes(Up), 3), (1, Listed(true), 17)]),
    ]
}

/// The rates are the most that one apiserver gets in any second.
#[derive(Debug, Default)]
pub struct Phase {
    pub name: &'static str,
    pub connections: Vec<usize>,
    pub mean_probes: u64,
    /// A survivor is up, and has been for the 3 s in which every node must find that it has returned.
    pub survivors_probes: u64,
    pub survivors_syns: u64,
    pub failed_ones_probes: u64,
}

/// The nodes do not boot in the same second.
fn booted(nodes: usize, discovery: DiscoveryMethod) -> Cluster {
    const WAVES: usize = 50;
    let mut cluster = Cluster::new(APISERVERS, 1);
    for wave in 1..=WAVES {
        while cluster.machines.len() < nodes * wave / WAVES {
            cluster.add(cluster.config()).start_agent().discovery = discovery;
        }
        cluster.run(ms(300));
    }
    cluster.run(secs(15));
    for machine in &mut cluster.machines {
        (0..CLIENTS).for_each(|_| _ = machine.add_client(LOOPBACK_VIP, Workload::Idle, false));
        machine.effects.clear();
    }
    cluster
}

fn apply(cluster: &mut Cluster, index: usize, change: Change) {
    match change {
        Change::Becomes(condition) => cluster.set(index, condition),
        Change::Listed(is_listed) => cluster.set_listed(index, is_listed),
        Change::ClientsSend => {
            cluster.machines.iter_mut().for_each(|machine| (0..CLIENTS).for_each(|client| machine.send_request(client)))
        }
    }
}

/// Returns the probes and the bare SYNs that each apiserver has had since the last call.
fn take_load(cluster: &mut Cluster) -> [(u64, u64); APISERVERS] {
    let mut load = [(0, 0); APISERVERS];
    for (_, effect) in cluster.machines.iter_mut().flat_map(|machine| machine.effects.drain(..)) {
        let Effect::Backend(backend, action, _) = effect else { continue };
        let Some(index) = (0..APISERVERS).find(|&index| apiserver(index) == backend) else { continue };
        load[index].0 +=
            u64::from(matches!(action, Action::Probe | Action::QuickProbe | Action::ProbeNewConnection { .. }));
        load[index].1 += u64::from(action == Action::SynProbe);
    }
    load
}

pub fn crashes_and_restarts(nodes: usize, discovery: DiscoveryMethod) -> Vec<Phase> {
    let mut cluster = booted(nodes, discovery);
    let run = |(name, steps): (_, Vec<Step>)| {
        let (mut phase, mut seconds) = (Phase { name, ..Phase::default() }, 0);
        for (index, change, duration) in steps {
            apply(&mut cluster, index, change);
            let is_returning = matches!(change, Change::Becomes(Condition::Up));
            for _ in 0..duration {
                cluster.run(secs(1));
                seconds += 1;
                for (other, (probes, syns)) in take_load(&mut cluster).into_iter().enumerate() {
                    phase.mean_probes += probes;
                    if cluster.condition(other) == Condition::Up && !(is_returning && other == index) {
                        phase.survivors_probes = phase.survivors_probes.max(probes);
                        phase.survivors_syns = phase.survivors_syns.max(syns);
                    } else {
                        phase.failed_ones_probes = phase.failed_ones_probes.max(probes);
                    }
                }
            }
        }
        phase.mean_probes /= seconds * APISERVERS as u64;
        phase.connections = cluster.connections();
        assert_eq!(cluster.violations(), []);
        phase
    };
    phases().into_iter().map(run).collect()
}

#[derive(Debug)]
pub struct Disconnected {
    pub moved: usize,
    pub left: usize,
    pub seconds: u64,
    /// This is the most new connections that one of the other apiservers gets in a second.
    pub peak: usize,
}

/// Drains the first apiserver with `--disconnect`, paced as for a fleet of `paced_for` nodes.
pub fn disconnect(nodes: usize, paced_for: usize) -> Disconnected {
    let mut cluster = booted(nodes, DiscoveryMethod::WatchEndpointslices);
    let (started, order) = (cluster.now, Disconnect::for_fleet(1, paced_for));
    cluster.set_drain(0, Some(Drain { disconnect: Some(order), ..Drain::default() }));
    cluster.run(secs(u64::from(order.spread_seconds) + 10));
    let mut arrivals = BTreeMap::<_, usize>::new();
    for machine in &cluster.machines {
        for reset in &machine.resets {
            *arrivals
                .entry(((reset.at - started).as_secs(), machine.clients[reset.client].apiserver()))
                .or_default() += 1;
        }
    }
    let clients = cluster.machines.iter().flat_map(|machine| &machine.clients);
    Disconnected {
        moved: arrivals.values().sum(),
        left: clients.filter(|client| client.apiserver() == Some(0)).count(),
        seconds: arrivals.last_key_value().map_or(0, |((second, _), _)| second + 1),
        peak: arrivals.values().copied().max().unwrap_or(0),
    }
}

#[derive(Debug)]
pub struct Rebalanced {
    pub before: Vec<usize>,
    pub after: Vec<usize>,
    pub moved: usize,
    /// With fewer moves than this, no outcome is even.
    pub fewest: usize,
    /// This is the most often that one client was moved.
    pub most_often: usize,
}

fn measure_rebalance(cluster: &mut Cluster, order: impl FnOnce(&mut Cluster)) -> Rebalanced {
    let before = cluster.connections();
    cluster.machines.iter_mut().for_each(|machine| machine.resets.clear());
    order(cluster);
    run_quietly(cluster, u64::from(spread_seconds(cluster.machines.len())) + 20);
    let moves = cluster.machines.iter().flat_map(|machine| {
        let is_move =
            |client| move |reset: &&crate::Reset| (reset.client, reset.cause) == (client, ResetCause::Rebalance);
        (0..CLIENTS).map(move |client| machine.resets.iter().filter(is_move(client)).count())
    });
    let (moves, even) = (Vec::from_iter(moves), before.iter().sum::<usize>() / APISERVERS);
    assert_eq!(cluster.violations(), []);
    Rebalanced {
        fewest: before.iter().map(|&count| even.saturating_sub(count)).sum(),
        before,
        after: cluster.connections(),
        moved: moves.iter().sum(),
        most_often: moves.into_iter().max().unwrap_or(0),
    }
}

/// Runs without keeping the effects, which would fill the memory.
fn run_quietly(cluster: &mut Cluster, seconds: u64) {
    cluster.run(secs(seconds));
    cluster.machines.iter_mut().for_each(|machine| machine.effects = Vec::new());
}

/// A rolling restart and `lbctl rebalance --cluster`, and then a cordon and an uncordon of the first apiserver.
pub fn rebalances(nodes: usize) -> [Rebalanced; 2] {
    let mut cluster = booted(nodes, DiscoveryMethod::WatchEndpointslices);
    for (index, change, seconds) in rolling_restart() {
        apply(&mut cluster, index, change);
        run_quietly(&mut cluster, seconds);
    }
    let by_command = measure_rebalance(&mut cluster, |cluster| _ = cluster.rebalance());

    cluster.set_drain(0, Some(Drain { disconnect: Some(Disconnect::for_fleet(1, nodes)), ..Drain::default() }));
    run_quietly(&mut cluster, u64::from(spread_seconds(nodes)) + 10);
    let by_uncordon = measure_rebalance(&mut cluster, |cluster| {
        let plan = Vec::from_iter((0..APISERVERS).map(apiserver).map(PlanEntry::ready));
        cluster.set_drain(0, None);
        cluster.order(Rebalance::refill(apiserver(0), &plan, 1, nodes, cluster.machines[0].unix_time()));
    });
    [by_command, by_uncordon]
}
