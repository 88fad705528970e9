//! The simulations. All but those in `pool` run whole nodes.
#![cfg(test)]

mod coverage;
mod drains;
mod failover;
mod false_alarms;
mod fleet;
mod interception;
mod pods;
mod pool;
mod random_faults;
mod rebalances;
mod startup;
mod vip_fallback;
mod vips;

use std::net::SocketAddr;

use lb_core::{frontends::vip::DataplaneChoice, model::Dataplane, node::NodeConfig};
use lb_sim::{Cluster, ENDPOINT, LOOPBACK_VIP, Machine, ROUTED_VIP, Workload, ms, secs};

/// How a client reaches the apiservers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Path {
    Socket,
    Packet,
    Proxy,
    Intercepted,
}

impl Path {
    const ALL: [Self; 4] = [Self::Socket, Self::Packet, Self::Proxy, Self::Intercepted];

    fn target(self) -> SocketAddr {
        match self {
            Self::Socket | Self::Proxy => LOOPBACK_VIP,
            Self::Packet => ROUTED_VIP,
            Self::Intercepted => ENDPOINT,
        }
    }

    fn config(self, cluster: &Cluster) -> NodeConfig {
        let mut config = cluster.config();
        match self {
            Self::Socket => {}
            Self::Packet => config.local_vips = vec![ROUTED_VIP],
            Self::Proxy => config.dataplane = DataplaneChoice::Proxy,
            Self::Intercepted => config.endpoints = vec!["auto".into()],
        }
        config
    }
}

/// One machine for each path, at any point between two probes. Each has one client of every workload on each apiserver.
fn busy_cluster(apiservers: usize, workloads: &[Workload], seed: u64) -> Cluster {
    let mut cluster = Cluster::new(apiservers, seed);
    Path::ALL.into_iter().for_each(|path| _ = cluster.add(path.config(&cluster)).start_agent());
    cluster.run(secs(15));
    for (machine, path) in cluster.machines.iter_mut().zip(Path::ALL) {
        for &workload in workloads {
            (0..apiservers).for_each(|_| _ = machine.add_client(path.target(), workload, false));
        }
    }
    cluster.run(ms(5000 + seed * 7919 % 15_000));
    cluster.machines.iter_mut().for_each(|machine| machine.effects.clear());
    cluster
}

/// The dataplane of each VIP that is ready.
fn ready_on(machine: &Machine) -> Vec<Option<Dataplane>> {
    machine.status().iter().flat_map(|status| &status.vips).map(|vip| vip.ready.then_some(vip.dataplane)).collect()
}

fn resets(cluster: &Cluster) -> usize {
    cluster.machines.iter().map(|machine| machine.resets.len()).sum()
}
