//! The invariants under random faults of the apiservers, the network, the kernel and the agent itself.

use lb_core::{
    frontends::vip::{DataplaneChoice, FailureKind},
    model::{Dataplane, Disconnect, DiscoveryMethod, Drain},
    node::Input,
};
use lb_sim::{Cluster, Condition::*, ENDPOINT, Invariant, Machine, SERVICE, Sabotage, Violation, Workload, ms, secs};

use crate::{Path, ready_on};

const APISERVERS: usize = 3;
/// In these a backend fails while eBPF cannot be given a new plan, or an apiserver answers from its cache.
const RARE_HISTORIES: [u64; 5] = [136, 557, 647, 998, 1038];

fn disturb_machine(machine: &mut Machine, rng: &mut fastrand::Rng) {
    let vip = machine.config.local_vips[0];
    match rng.u8(..12) {
        0 => machine.kill_agent(),
        1 => machine.hang_agent(),
        2..=4 => _ = machine.start_agent(),
        5 => machine.set_cut_off(0..APISERVERS),
        6 => machine.set_cut_off(rng.bool().then(|| rng.usize(..APISERVERS))),
        7 => _ = machine.kernel.blocked.insert((vip, Dataplane::ebpf_for(vip))),
        8 => _ = machine.kernel.refused.insert(Dataplane::ebpf_for(vip), FailureKind::Temporary),
        _ => mend(machine),
    }
}

fn mend(machine: &mut Machine) {
    machine.set_cut_off([]);
    machine.kernel.blocked.clear();
    machine.kernel.refused.clear();
    machine.tell(Input::NetworkChanged);
}

fn disturb(cluster: &mut Cluster) {
    let (mut rng, index) = (cluster.rng.fork(), cluster.rng.usize(..APISERVERS));
    match rng.u8(..11) {
        0..=1 => cluster.set(index, Up),
        10 => _ = cluster.rebalance(),
        2..=3 => cluster.set(index, [Silent, Silent, Hung, Unready, Closed, Stopping, Slow(2000)][rng.usize(..7)]),
        4 => cluster.set_listed(index, rng.u8(..3) > 0),
        5 => {
            let drain = Drain { disconnect: Some(Disconnect::for_fleet(rng.u32(..), 1)), ..Drain::default() };
            cluster.set_drain(index, (rng.u8(..3) == 0).then_some(drain));
        }
        _ => cluster.machines.iter_mut().for_each(|machine| disturb_machine(machine, &mut rng)),
    }
}

/// Returns what was violated, and how many connections were reset.
fn history(seed: u64, sabotage: Option<Sabotage>) -> (Vec<Violation>, usize) {
    let mut cluster = Cluster::new(APISERVERS, seed);
    for path in Path::ALL {
        let has_credentials = seed % 5 != 4;
        let machine = cluster.add(path.config(&cluster));
        (machine.sabotage, machine.config.has_credentials) = (sabotage, has_credentials);
        machine.kubeconfig_server = Some(ENDPOINT);
        machine.kernel.has_kube_proxy = seed.is_multiple_of(3);
        if seed % 4 == 3 && path == Path::Intercepted {
            (machine.config.dataplane, machine.kernel.has_nftables) = (DataplaneChoice::Proxy, true);
        }
        machine.discovery = [DiscoveryMethod::WatchEndpointslices, DiscoveryMethod::PollEndpoints][seed as usize % 2];
        machine.start_agent();
        for workload in [Workload::Idle, Workload::Requests(secs(2)), Workload::Connects(secs(3))] {
            machine.add_client(path.target(), workload, false);
            if machine.kernel.has_kube_proxy {
                machine.add_client(SERVICE, workload, true);
            }
        }
    }
    for _ in 0..25 {
        let longest = if cluster.rng.bool() { 3000 } else { 60_000 };
        let pause = ms(cluster.rng.u64(..longest));
        cluster.run(pause);
        disturb(&mut cluster);
        cluster.machines.iter_mut().for_each(|machine| machine.effects.clear());
    }
    for index in 0..APISERVERS {
        cluster.set(index, Up);
        cluster.set_listed(index, true);
        cluster.set_drain(index, None);
    }
    for machine in &mut cluster.machines {
        mend(machine);
        if !machine.is_running() {
            machine.start_agent();
        }
    }
    cluster.run(secs(90));
    for machine in &cluster.machines {
        let is_served = machine.clients.iter().all(|client| client.waiting_since.is_none());
        assert!(ready_on(machine)[0].is_some() && is_served, "seed {seed}: {:?}", machine.status());
    }
    (cluster.violations(), crate::resets(&cluster))
}

#[test]
fn the_invariants_hold_in_any_history() {
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(Ok(80), |count| count.parse()).expect("a number of seeds");
    let mut resets = 0;
    for seed in RARE_HISTORIES.into_iter().chain(0..seeds) {
        let (violations, count) = history(seed, None);
        assert_eq!(violations.first(), None, "seed {seed}");
        resets += count;
    }
    assert!(resets as u64 > 10 * seeds, "only {resets} resets were checked");
}

#[test]
fn the_same_seed_gives_the_same_history() {
    assert_eq!(
        history(7, Some(Sabotage::InterceptionNeverExpires)),
        history(7, Some(Sabotage::InterceptionNeverExpires))
    );
}

#[test]
fn each_safeguard_that_is_taken_out_breaks_its_invariant() {
    for (sabotage, invariant) in [
        (Sabotage::InterceptionNeverExpires, Invariant::InterceptionExpires),
        (Sabotage::NoClientIsGivenBack, Invariant::NobodyIsLeftWaiting),
        (Sabotage::BalancerCountsAsAnApiserver, Invariant::BalancerIsALastResort),
    ] {
        let mut broken = (0..80).flat_map(|seed| history(seed, Some(sabotage)).0).map(|violation| violation.invariant);
        assert_eq!(broken.next(), Some(invariant), "{sabotage:?}");
    }
}
