//! Writing a layout and a plan into an eBPF dataplane's maps.

use std::{collections::BTreeMap, net::SocketAddr};

use anyhow::Result;
use lb_common::{
    BACKEND_SLOTS, BackendInfo, Control, Home, IpPort, MAX_BACKENDS, PLAN_SLOTS, Plan, PlannedBackend, PlannedVip,
    Stats,
};
use lb_core::{
    frontends::vip::{Layout, LayoutEntry, Role},
    model::{Dataplane, Interception, PlanEntry},
};

use super::maps::Maps;
use crate::sys::{monotonic_ns, network::Path};

/// If the agent dies during a migration, the programs stop waiting for it after this long.
const MIGRATION_LIMIT_NS: u64 = 5_000_000_000;

/// Everything that the programs are told.
pub struct Update<'a> {
    pub layout: &'a Layout,
    pub plan: &'a [PlanEntry],
    /// These are the backends from [`Maps::backends_to_keep`].
    pub backends: &'a [SocketAddr],
    pub routing: Routing,
}

/// What only the packet dataplane needs to know.
#[derive(Default)]
pub struct Routing {
    pub paths: BTreeMap<SocketAddr, Path>,
    /// These are for IPv4 and then IPv6.
    pub homes: [Option<Home>; 2],
    pub floating: Vec<SocketAddr>,
    /// The floating VIP's clients arrive on this interface, as in [`Control::lan`].
    pub lan: u32,
}

impl Maps {
    /// The plan's backends, best first, and then those that left it but still have connections.
    pub fn backends_to_keep(&mut self, plan: &[PlanEntry]) -> Result<Vec<SocketAddr>> {
        let mut ranked: Vec<_> = plan.iter().collect();
        ranked.sort_by_key(|entry| entry.tier);
        self.forget_unused_backends(ranked.iter().map(|entry| entry.address).collect())
    }

    /// Removes the records of the backends that nothing can use any more, and adds the others to `kept`.
    pub fn forget_unused_backends(&mut self, mut kept: Vec<SocketAddr>) -> Result<Vec<SocketAddr>> {
        let in_force = self.plan()?;
        for (backend, connections) in self.connections()? {
            if kept.contains(&backend) {
                continue;
            }
            let may_be_chosen = in_force.backends().iter().any(|planned| planned.address == backend.into());
            if may_be_chosen || (connections > 0 && kept.len() < BACKEND_SLOTS as usize - 2 * MAX_BACKENDS) {
                kept.push(backend);
            } else {
                self.backend_info.remove(&backend.into()).ok();
                self.stats.remove(&backend.into()).ok();
            }
        }
        Ok(kept)
    }

    pub fn write(&mut self, update: &Update, is_migrating: bool) -> Result<()> {
        let before = self.control.get(&0, 0)?;
        let mut control = Control::EMPTY;
        if is_migrating {
            control.migrating_until = monotonic_ns() + MIGRATION_LIMIT_NS;
        }
        control.lan = update.routing.lan;
        for &vip in &update.routing.floating {
            control.add_floating(vip.into());
        }
        // While the link is down the last homes stay, as the hooks do.
        control.homes = std::array::from_fn(|family| update.routing.homes[family].unwrap_or(before.homes[family]));
        for &backend in update.backends {
            self.write_backend(backend.into(), update.routing.paths.get(&backend))?;
        }
        let vips = update.layout.iter().filter(|entry| entry.role != Role::Yield).map(|entry| entry.address);
        for address in vips.chain(update.backends.iter().copied()) {
            control.add_port(IpPort::from(address).port);
        }
        let plan = self.kernel_plan(update);
        control.slot = before.slot;
        if self.plan()? != plan {
            control.slot = (before.slot + 1) % PLAN_SLOTS;
            self.plans.set(control.slot, plan, 0)?;
        }
        if control != before {
            self.control.set(0, control, 0)?;
        }
        Ok(())
    }

    fn write_backend(&mut self, backend: IpPort, path: Option<&Path>) -> Result<()> {
        if self.stats.get(&backend, 0).is_err() {
            self.stats.insert(backend, Stats::default(), 0)?;
        }
        let old = self.backend_info.get(&backend, 0).ok();
        let mut info = old.unwrap_or_default();
        if let Some(path) = path {
            info = BackendInfo { ifindex: path.ifindex, local: path.local.into(), source: path.source.into(), ..info };
        }
        if old != Some(info) {
            self.backend_info.insert(backend, info, 0)?;
        }
        Ok(())
    }

    fn kernel_plan(&self, update: &Update) -> Plan {
        let mut plan = Plan::default();
        // These are the endpoints' bits, each with the places of the backends that may get its connections.
        let mut endpoints: Vec<(u8, u32)> = Vec::new();
        let planned = |entry: &LayoutEntry| match entry.role {
            Role::Serve | Role::Spare => {
                Some(PlannedVip { address: entry.address.into(), spare: (entry.role == Role::Spare).into() })
            }
            Role::Intercept { backends, has_moved, outlives_agent } => {
                let bit = 1u8.checked_shl(endpoints.len() as u32)?;
                endpoints.push((bit, backends));
                let flags = if has_moved { PlannedVip::HAS_MOVED } else { 0 }
                    | if outlives_agent { PlannedVip::OUTLIVES_AGENT } else { 0 };
                Some(PlannedVip::intercepted(entry.address.into(), bit, flags))
            }
            Role::Yield | Role::Retire => None,
        };
        for (slot, vip) in plan.vips.iter_mut().zip(update.layout.iter().filter_map(planned)) {
            *slot = vip;
            plan.vip_count += 1;
        }
        for (place, (slot, entry)) in plan.backends.iter_mut().zip(update.plan).enumerate() {
            let (tier, state) = (entry.tier as u8, entry.state as u8);
            let is_unreachable = self.dataplane == Dataplane::Packet && entry.address.ip().is_loopback();
            let weight = if is_unreachable { 0 } else { entry.weight };
            let endpoints = endpoints.iter().filter(|(_, places)| places >> place & 1 != 0).map(|(bit, _)| bit).sum();
            *slot = PlannedBackend { address: entry.address.into(), tier, weight, state, endpoints };
            plan.backend_count += 1;
        }
        plan
    }

    /// The endpoints that the plan in force intercepts.
    pub fn interceptions(&self) -> Result<Vec<Interception>> {
        let plan = self.plan()?;
        let interception = |vip: &PlannedVip| {
            let backends = plan.backends().iter().filter(|backend| backend.endpoints & vip.endpoint_bit() != 0);
            let backends = backends.map(|backend| backend.address.into()).collect();
            Interception {
                address: vip.address.into(),
                backends,
                has_moved: vip.has_moved(),
                outlives_agent: vip.outlives_agent(),
            }
        };
        Ok(plan.vips().iter().filter(|vip| vip.endpoint_bit() != 0).map(interception).collect())
    }

    pub fn clear_pass_over(&mut self, backend: SocketAddr) -> Result<()> {
        self.change_backend_info(&backend.into(), |info| info.cleared_at = monotonic_ns())
    }

    /// Counts a flow that the agent removed, and that the kernel therefore never sees closed.
    pub fn count_reaped(&mut self, backend: &IpPort) -> Result<()> {
        self.change_backend_info(backend, |info| info.reaped += 1)
    }

    fn change_backend_info(&mut self, backend: &IpPort, change: impl FnOnce(&mut BackendInfo)) -> Result<()> {
        if let Ok(mut info) = self.backend_info.get(backend, 0) {
            change(&mut info);
            self.backend_info.insert(backend, info, 0)?;
        }
        Ok(())
    }
}
