//! `--drain-on-cordon`: which drains the control-plane Nodes call for.
//!
//! Every control-plane agent decides this for every such Node, since the one that is cordoned is about to be switched off.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use crate::model::{BackendState, Drain, PlanEntry};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ControlPlane {
    pub name: String,
    pub is_cordoned: bool,
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    /// Drain the apiserver of this Node, and move its clients.
    Drain(String),
    /// End the drain, and give the apiserver its share again.
    Refill,
    /// End the drain and move nothing, since the apiserver or its Node is gone, or every control plane is cordoned.
    Forget,
}

#[derive(Default)]
pub struct Cordons {
    /// These Nodes were seen schedulable, and have not been drained since. Some clusters keep their control planes cordoned
    /// for good, so only a change means that work is planned.
    armed: BTreeSet<String>,
}

impl Cordons {
    /// `drains` are the cluster's that are in force.
    pub fn decide(
        &mut self,
        nodes: &[ControlPlane],
        plan: &[PlanEntry],
        drains: &BTreeMap<SocketAddr, Drain>,
    ) -> BTreeMap<SocketAddr, Decision> {
        let are_all_cordoned = nodes.iter().all(|node| node.is_cordoned);
        let is_drained = |node: &ControlPlane| drains.values().any(|drain| drain.cordoned.as_ref() == Some(&node.name));
        let stays_armed =
            |node: &ControlPlane| self.armed.contains(&node.name) && !is_drained(node) && !are_all_cordoned;
        self.armed =
            nodes.iter().filter(|node| !node.is_cordoned || stays_armed(node)).map(|node| node.name.clone()).collect();

        let mut decisions = BTreeMap::new();
        for (&backend, name) in drains.iter().filter_map(|(backend, drain)| Some((backend, drain.cordoned.as_ref()?))) {
            let entry = plan.iter().find(|entry| entry.address == backend);
            match (nodes.iter().find(|node| node.name == *name), entry) {
                (Some(node), _) if node.is_cordoned && !are_all_cordoned => {}
                (Some(node), _) if node.is_cordoned => drop(decisions.insert(backend, Decision::Forget)),
                (None, _) | (_, None) => drop(decisions.insert(backend, Decision::Forget)),
                (_, Some(entry)) => decisions.extend(entry.is_only_drained().then_some((backend, Decision::Refill))),
            }
        }
        for node in nodes.iter().filter(|node| node.is_cordoned && self.armed.contains(&node.name)) {
            let (own, others): (Vec<_>, Vec<_>) =
                plan.iter().partition(|entry| node.addresses.contains(&entry.address.ip()));
            let is_free =
                |entry: &&PlanEntry| !drains.contains_key(&entry.address) && !decisions.contains_key(&entry.address);
            if others.into_iter().filter(is_free).any(|entry| entry.state == BackendState::Ready && entry.weight > 0) {
                let due: Vec<_> = own.into_iter().filter(is_free).collect();
                decisions.extend(due.into_iter().map(|entry| (entry.address, Decision::Drain(node.name.clone()))));
            }
        }
        decisions
    }
}

#[cfg(test)]
mod tests {
    use lb_common::Tier;

    use super::*;
    use crate::model::BackendReason;

    /// Three control planes, with an agent whose decisions are carried out at once.
    struct World {
        cordons: Cordons,
        nodes: Vec<ControlPlane>,
        down: Vec<u8>,
        drains: BTreeMap<SocketAddr, Drain>,
        refilled: Vec<SocketAddr>,
    }

    const NONE: [u8; 0] = [];

    fn at(host: u8) -> SocketAddr {
        ([192, 0, 2, host], 6443).into()
    }

    impl World {
        fn new(cordoned: &[u8]) -> Self {
            let node =
                |host| ControlPlane { name: format!("cp{host}"), is_cordoned: false, addresses: vec![at(host).ip()] };
            let (cordons, nodes) = (Cordons::default(), (1..=3).map(node).collect());
            let mut world = Self { cordons, nodes, down: Vec::new(), drains: BTreeMap::new(), refilled: Vec::new() };
            assert_eq!(world.cordon(cordoned), NONE);
            world
        }

        /// Cordons exactly these, and returns those that are then drained.
        fn cordon(&mut self, hosts: &[u8]) -> Vec<u8> {
            for node in &mut self.nodes {
                node.is_cordoned = hosts.iter().any(|host| node.name == format!("cp{host}"));
            }
            for _ in 0..3 {
                let entry = |host| {
                    let (state, tier, reason) = match (self.down.contains(&host), self.drains.contains_key(&at(host))) {
                        (true, _) => (BackendState::Dead, Tier::LastResort, Some(BackendReason::Silent)),
                        (_, true) => (BackendState::Draining, Tier::Backup, Some(BackendReason::Drained)),
                        _ => (BackendState::Ready, Tier::Ready, None),
                    };
                    PlanEntry { state, tier, reason, ..PlanEntry::ready(at(host)) }
                };
                for (backend, decision) in self.cordons.decide(&self.nodes, &[1, 2, 3].map(entry), &self.drains) {
                    self.refilled.extend((decision == Decision::Refill).then_some(backend));
                    self.drains.remove(&backend);
                    if let Decision::Drain(name) = decision {
                        self.drains.insert(backend, Drain { cordoned: Some(name), ..Drain::default() });
                    }
                }
            }
            (1..=3).filter(|&host| self.drains.contains_key(&at(host))).collect()
        }
    }

    #[test]
    fn a_drain_lasts_until_its_node_is_uncordoned_and_its_apiserver_is_ready() {
        let mut world = World::new(&[]);
        assert_eq!(world.cordon(&[1]), [1]);
        (world.cordons, world.down) = (Cordons::default(), vec![1]);
        assert_eq!([world.cordon(&[1]), world.cordon(&[])], [[1], [1]]);
        world.down.clear();
        assert_eq!((world.cordon(&[]), world.refilled), (vec![], vec![at(1)]));
    }

    #[test]
    fn the_last_ready_apiserver_is_drained_only_once_another_is_ready() {
        let mut world = World::new(&[]);
        world.down = vec![3];
        assert_eq!(world.cordon(&[1, 2]), [1]);
        world.down.clear();
        assert_eq!(world.cordon(&[1, 2]), [1, 2]);
    }

    #[test]
    fn a_cordon_for_good_drains_nothing() {
        let mut world = World::new(&[2]);
        assert_eq!(world.cordon(&[1, 2]), [1]);
        assert_eq!((world.cordon(&[1, 2, 3]), world.refilled.len()), (vec![], 0));
        assert_eq!(world.cordon(&[1, 3]), NONE);
        assert_eq!(World::new(&[1, 2, 3]).cordon(&[1, 2]), NONE);
    }

    #[test]
    fn a_persons_drain_and_undrain_stand() {
        let mut world = World::new(&[]);
        world.drains.insert(at(1), Drain::default());
        assert_eq!([world.cordon(&[1]), world.cordon(&[])], [[1], [1]]);
        assert_eq!((world.cordon(&[2]), &world.drains[&at(1)]), (vec![1, 2], &Drain::default()));
        world.drains.clear();
        assert_eq!(world.cordon(&[2]), NONE);
    }

    #[test]
    fn a_deleted_node_leaves_no_drain_and_gets_no_connections() {
        let mut world = World::new(&[]);
        assert_eq!(world.cordon(&[1]), [1]);
        world.nodes.remove(0);
        assert_eq!((world.cordon(&[]), world.refilled), (vec![], vec![]));
    }
}
