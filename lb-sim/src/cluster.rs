//! The control plane, and the machines that use it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use lb_core::{
    backends::pool::Preference,
    balance::{self, Plan, Rebalance},
    frontends::vip::{DataplaneChoice, VipKind},
    model::{Drain, Time},
    node::NodeConfig,
};

use crate::{Condition, LOOPBACK_VIP, Machine, Violation, apiserver, machine::seed_of, secs};

/// What every machine shares. Only a test changes it, so the machines can run one after another.
#[derive(Clone, Default)]
pub struct ControlPlane {
    pub conditions: Vec<Condition>,
    pub listed: BTreeSet<SocketAddr>,
    pub drains: BTreeMap<SocketAddr, Drain>,
    pub rebalance: Option<Rebalance>,
}

impl ControlPlane {
    /// The apiservers that the balancer sends new connections to.
    pub fn serving(&self) -> impl Iterator<Item = usize> {
        (0..self.conditions.len()).filter(|&index| self.conditions[index].serves())
    }
}

pub struct Cluster {
    pub machines: Vec<Machine>,
    pub now: Time,
    pub rng: fastrand::Rng,
    control_plane: ControlPlane,
}

impl Cluster {
    pub fn new(apiservers: usize, seed: u64) -> Self {
        let (conditions, listed) = (vec![Condition::Up; apiservers], (0..apiservers).map(apiserver).collect());
        let control_plane = ControlPlane { conditions, listed, ..ControlPlane::default() };
        Self { machines: Vec::new(), now: Time::ZERO, rng: fastrand::Rng::with_seed(seed), control_plane }
    }

    /// The default settings, with credentials and every apiserver as a seed.
    pub fn config(&self) -> NodeConfig {
        NodeConfig {
            local_vips: vec![LOOPBACK_VIP],
            local_vip_kind: VipKind::NodeLocal,
            floating_vips: Vec::new(),
            floating_vip_kind: VipKind::FloatingAuto,
            endpoints: Vec::new(),
            dataplane: DataplaneChoice::Auto,
            seeds: (0..self.control_plane.conditions.len()).map(apiserver).map(seed_of).collect(),
            has_discovery: true,
            has_credentials: true,
            protects_pods: true,
            dead_after: secs(1),
            preference: Preference::default(),
        }
    }

    /// Adds a machine whose agent has not been started.
    pub fn add(&mut self, config: NodeConfig) -> &mut Machine {
        self.machines.push_mut(Machine::new(config, self.control_plane.clone(), self.rng.fork(), self.now))
    }

    pub fn condition(&self, index: usize) -> Condition {
        self.control_plane.conditions[index]
    }

    pub fn set(&mut self, index: usize, condition: Condition) {
        self.change(|control_plane| control_plane.conditions[index] = condition);
    }

    pub fn set_listed(&mut self, index: usize, is_listed: bool) {
        self.change(|control_plane| {
            control_plane.listed.remove(&apiserver(index));
            control_plane.listed.extend(is_listed.then_some(apiserver(index)));
        });
    }

    /// Drains an apiserver for the whole cluster, or with None ends that.
    pub fn set_drain(&mut self, index: usize, drain: Option<Drain>) {
        self.change(|control_plane| {
            control_plane.drains.remove(&apiserver(index));
            control_plane.drains.extend(drain.map(|drain| (apiserver(index), drain)));
        });
    }

    /// Does what `lbctl rebalance --cluster` does.
    pub fn rebalance(&mut self) -> Option<Plan> {
        let loads: Vec<_> = self.machines.iter().filter_map(Machine::load).collect();
        let plan = balance::plan(&loads, self.rng.u64(..), self.machines.first()?.unix_time())?;
        self.order(plan.order.clone());
        Some(plan)
    }

    pub fn order(&mut self, order: Rebalance) {
        self.machines.iter_mut().for_each(|machine| machine.history.rebalances.push(order.clone()));
        self.change(|control_plane| control_plane.rebalance = Some(order));
    }

    /// How many connections each apiserver has.
    pub fn connections(&self) -> Vec<usize> {
        let clients = || self.machines.iter().flat_map(|machine| &machine.clients);
        let count = |index| clients().filter(|client| client.apiserver() == Some(index)).count();
        (0..self.control_plane.conditions.len()).map(count).collect()
    }

    fn change(&mut self, change: impl FnOnce(&mut ControlPlane)) {
        change(&mut self.control_plane);
        self.machines.iter_mut().for_each(|machine| machine.set_control_plane(self.control_plane.clone()));
    }

    pub fn run(&mut self, duration: Duration) {
        self.now += duration;
        self.machines.iter_mut().for_each(|machine| machine.run_until(self.now));
    }

    pub fn violations(&self) -> Vec<Violation> {
        self.machines.iter().flat_map(|machine| machine.violations.clone()).collect()
    }
}
