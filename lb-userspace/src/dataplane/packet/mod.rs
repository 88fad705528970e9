//! The packet dataplane: a route leads a VIP to tc egress, which translates it, and tc ingress or XDP undoes that.

mod clients;
mod floating;
mod flows;
mod hooks;
mod paths;
mod routes;
mod survey;
mod sweep;

use std::net::SocketAddr;

use anyhow::{Context, Result};
use lb_core::{
    frontends::vip::{self, Applied, Layout, Problem, Role},
    model::{Dataplane, PlanEntry},
};
use tracing::{info, warn};

use self::{clients::Clients, hooks::Hooks, paths::Paths, survey::Survey, sweep::Sweeper};
use super::{
    ebpf::{
        failure::{During, Failure, Step},
        instance::Instance,
        load::Object,
        maps::Maps,
        pins,
        plan::Update,
    },
    environment::Environment,
    inject,
    worker::{DataplaneReport, Driver, FlowSelector, ResetOutcome, Scope},
};
use crate::{config::IngressHook, sys::other_ports};

pub use self::flows::samples;

/// A node without a floating VIP is spared the time that loading the program for one takes.
fn ingress_program(floating: bool) -> &'static str {
    if floating { "lb_floating" } else { "lb_ingress" }
}

/// Whether a program on a tc hook is one of ours, by its name.
pub fn is_tc_program(name: &str) -> bool {
    [ingress_program(false), ingress_program(true), "lb_egress"].contains(&name) || hooks::BARE_PROGRAMS.contains(&name)
}

pub fn object(floating: bool, xdp: bool) -> Object {
    let programs =
        [ingress_program(floating), "lb_egress"].into_iter().chain(xdp.then_some(hooks::xdp_program())).collect();
    Object { dataplane: Dataplane::Packet, bytes: aya::include_bytes_aligned!("../../../ebpf/packet.o"), programs }
}

struct Loaded {
    instance: Instance,
    hooks: Hooks,
    sweeper: Sweeper,
    clients: Clients,
    survey: Option<Survey>,
    /// This was applied last, and so has had its leftovers removed.
    applied: Option<Paths>,
    /// These VIPs take new connections, and have a route.
    served: Vec<SocketAddr>,
    /// These are the VIPs that the flows were last compared with. All flows to other VIPs have been reset.
    checked_vips: Option<Vec<SocketAddr>>,
}

const HOOK_ATTEMPTS: u32 = 3;

pub struct PacketDriver {
    environment: Environment,
    loaded: Option<Loaded>,
}

impl PacketDriver {
    pub fn new(environment: Environment) -> Self {
        Self { environment, loaded: None }
    }

    fn load(&self) -> Result<Loaded, Failure> {
        let config = &self.environment.config;
        let floating = !config.floating.masqueraded().is_empty();
        let hooks = Hooks::new(config.ingress_hook, ingress_program(floating)).during(Step::Attach)?;
        let mut instance =
            Instance::load(&object(floating, config.ingress_hook != IngressHook::Tc), &self.environment)?;
        let clients = Clients::new(&mut instance.programs).during(Step::MapCreation)?;
        let (sweeper, served) = (Sweeper::new(), Vec::new());
        Ok(Loaded { instance, hooks, sweeper, clients, survey: None, applied: None, served, checked_vips: None })
    }

    fn try_apply(&mut self, layout: &Layout, plan: &[PlanEntry]) -> Result<Applied, Failure> {
        let loaded = match self.loaded.take() {
            Some(loaded) => loaded,
            None => self.load()?,
        };
        let Loaded { instance, hooks, clients, survey, applied, served, checked_vips, .. } = self.loaded.insert(loaded);
        let vips: Vec<_> = layout.iter().map(|entry| entry.address).collect();
        let former_vips = FlowSelector::OtherVipsThan(vips.clone());
        let in_force = instance.maps.plan().during(Step::MapCreation)?;
        if in_force.vips().iter().any(|planned| !vips.contains(&planned.address.into())) {
            // While a VIP is still in the plan, the programs answer a client whose RST misses with an exact one.
            reset_former_vips(&mut instance.maps, &former_vips);
        }
        let backends = instance.maps.backends_to_keep(plan).during(Step::MapCreation)?;
        let Environment { config, scope, .. } = &self.environment;
        let known = survey.take().filter(|survey| survey.covers(&backends));
        let survey = survey.insert(known.map_or_else(|| Survey::take(&backends), Ok).during(Step::Attach)?);
        let find_paths = || Paths::find(config, layout, &backends, survey).during(Step::Attach);
        let update = |paths: &Paths| Update { layout, plan, backends: &backends, routing: paths.routing() };
        let (mut paths, mut path_changed, was_in_place) = (find_paths()?, false, applied.is_some());
        // Attaching a hook is slow, and the network may change meanwhile. A VIP's route on an interface that has just lost
        // its address would give masqueraded pods another source address, and so end their connections.
        for attempt in 1..=HOOK_ATTEMPTS {
            instance.write(&update(&paths))?;
            let attached = hooks.apply(&paths, survey, &mut instance.programs, &mut instance.links);
            path_changed |= attached.during(Step::Attach)?;
            let present = find_paths()?;
            if present == paths || attempt == HOOK_ATTEMPTS {
                break;
            }
            paths = present;
        }
        path_changed |= routes::add(&paths).during(Step::Attach)?;
        if path_changed || applied.as_ref() != Some(&paths) {
            routes::remove_leftovers(&paths, scope).during(Step::Attach)?;
            survey.check_routes_again();
        }
        // An earlier agent may have had a floating VIP, where this one has none.
        if !was_in_place || !config.floating.vips.is_empty() {
            let routed = floating::route_other_ports(config, layout, &backends, scope);
            path_changed |= routed.context("cannot add the floating VIP's routing rules").during(Step::Attach)?;
        }
        if path_changed && was_in_place {
            info!("the packet dataplane's hooks or routes changed, and were put in place again");
        }
        instance.finish_migration(&update(&paths))?;
        if !was_in_place {
            clients.recount_shares(&instance.maps).during(Step::MapCreation)?;
        }
        if checked_vips.as_ref() != Some(&vips) {
            *checked_vips = reset_former_vips(&mut instance.maps, &former_vips).then_some(vips);
        }
        let serving = layout.iter().filter(|entry| entry.role == Role::Serve).map(|entry| entry.address);
        let unrouted: Vec<_>;
        (*served, unrouted) = serving.partition(|vip| paths.has_route(vip.ip()));
        *applied = Some(paths);
        Ok(Applied { path_changed, problems: unrouted.into_iter().map(|vip| (vip, Problem::NoRoute)).collect() })
    }

    /// This agent's maps, or else those that an earlier one left.
    fn open_maps(&self) -> Result<Option<Maps>> {
        match (&self.loaded, self.environment.pinning.readable()) {
            (Some(loaded), _) => loaded.instance.maps.try_clone().map(Some),
            (None, Some(root)) => Maps::open_pinned_if_readable(root, Dataplane::Packet),
            (None, None) => Ok(None),
        }
    }
}

/// Returns false if it should be tried again.
fn reset_former_vips(maps: &mut Maps, selector: &FlowSelector) -> bool {
    let ResetOutcome { clients, error } = flows::reset(maps, selector);
    if !clients.is_empty() {
        info!("reset {} connections to VIPs that the packet dataplane no longer serves", clients.len());
    }
    if let Some(error) = &error {
        warn!("some connections to former VIPs were not reset: {error:#}");
    }
    error.is_none_or(|error| inject::is_forbidden(&error))
}

/// Resets the dataplane's connections, and removes its routes and classic filters. Returns how many of those went.
pub fn take_out_of_path(maps: Option<Maps>, scope: &Scope) -> Result<usize> {
    let every_vip = FlowSelector::OtherVipsThan(Vec::new());
    let Some(mut maps) = maps else { return remove_from_network(scope) };
    anyhow::ensure!(reset_former_vips(&mut maps, &every_vip), "cannot reset its connections");
    let removed = remove_from_network(scope)?;
    // The clients that were reset may have connected again before the route went.
    reset_former_vips(&mut maps, &every_vip);
    Ok(removed)
}

/// Removes our routes, rules, neighbour entries and classic filters, and returns how many went.
fn remove_from_network(scope: &Scope) -> Result<usize> {
    let routes = routes::remove(&[], |vip, _| !scope.contains(vip)).context("cannot remove a VIP's route")?;
    let rules = other_ports::reconcile(&[], &[], |vip| scope.contains(vip)).context("cannot remove a routing rule")?;
    Ok(routes + rules + hooks::remove_filters().context("cannot remove a tc filter")?)
}

impl Driver for PacketDriver {
    fn apply(&mut self, layout: &Layout, plan: &[PlanEntry]) -> Result<Applied, vip::Failure> {
        Ok(self.try_apply(layout, plan)?)
    }

    fn remove(&mut self) -> Result<()> {
        // The routes go before the programs do, so that no packet for a VIP leaves the node as it is.
        take_out_of_path(self.open_maps()?, &self.environment.scope)?;
        if let Some(loaded) = &mut self.loaded {
            loaded.instance.links.retain(&[])?;
        }
        if let Some(root) = self.environment.pinning.readable() {
            pins::remove(root, Dataplane::Packet)?;
        }
        self.loaded = None;
        self.environment.inspector.views().maps.remove(&Dataplane::Packet);
        Ok(())
    }

    fn reset(&mut self, selector: &FlowSelector) -> ResetOutcome {
        let outcome = match self.open_maps() {
            Ok(Some(mut maps)) => flows::reset(&mut maps, selector),
            Ok(None) => ResetOutcome::default(),
            Err(error) => ResetOutcome { clients: Vec::new(), error: Some(error) },
        };
        if let Some(Loaded { instance, clients, .. }) = self.loaded.as_mut().filter(|_| !outcome.clients.is_empty()) {
            // The next sweep counts again.
            let _ = clients.recount_shares(&instance.maps);
        }
        outcome
    }

    fn clear_pass_over(&mut self, backend: SocketAddr) -> Result<()> {
        self.loaded.as_mut().map_or(Ok(()), |loaded| loaded.instance.maps.clear_pass_over(backend))
    }

    fn send_keepalives(&mut self, backend: SocketAddr) -> Result<()> {
        self.loaded.as_ref().map_or(Ok(()), |loaded| flows::send_keepalives(&loaded.instance.maps, backend))
    }

    fn renew_heartbeat(&mut self) -> Result<()> {
        self.loaded.as_mut().map_or(Ok(()), |loaded| loaded.instance.renew_heartbeat())
    }

    fn forget_network(&mut self) {
        if let Some(loaded) = &mut self.loaded {
            loaded.survey = None;
        }
    }

    fn maintain(&mut self) -> Result<bool> {
        let Some(Loaded { instance, sweeper, clients, survey, served, checked_vips, .. }) = &mut self.loaded else {
            return Ok(false);
        };
        if sweeper.sweep_if_due(&mut instance.maps)? {
            clients.recount_shares(&instance.maps)?;
        }
        let stranded = survey.as_mut().map(|survey| survey.stranded(served)).transpose()?;
        for (vip, failure) in clients.stalled()?.into_iter().chain(stranded.unwrap_or_default()) {
            (self.environment.report)(DataplaneReport::Lifecycle(vip::Event::ClientFails { vip, failure }));
        }
        Ok(instance.maintain()? || checked_vips.is_none())
    }

    fn stop(&mut self) -> Result<()> {
        // Programs that are not pinned end with the process, and must not leave a route or a filter behind.
        if self.loaded.is_some() && self.environment.pinning.writable().is_none() {
            return self.remove();
        }
        Ok(())
    }
}
