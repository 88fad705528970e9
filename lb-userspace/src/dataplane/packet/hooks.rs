//! Putting the packet dataplane in the path: hooks on the interfaces toward the backends, and a route for each VIP.

use std::{collections::BTreeSet, io, net::IpAddr};

use anyhow::{Context, Result};
use aya_obj::generated::{BPF_F_BEFORE, XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE};

use super::paths::Paths;
use crate::{
    config::IngressHook,
    dataplane::{
        ebpf::{
            links::{self, Links, Target},
            load::Programs,
        },
        worker::Scope,
    },
    sys::{
        bpf::Hook,
        filter::Filter,
        network::{self, Interface, VipNeighbour, VipRoute},
        other_ports,
    },
};

pub struct Hooks {
    ingress_hook: IngressHook,
    ingress_program: &'static str,
    scope: Scope,
    /// These classic filters run this agent's programs.
    filters: BTreeSet<Filter>,
    /// This was applied last, and so has had its leftovers removed.
    applied: Option<Paths>,
}

impl Hooks {
    pub fn new(ingress_hook: IngressHook, ingress_program: &'static str, scope: Scope) -> Self {
        Self { ingress_hook, ingress_program, scope, filters: BTreeSet::new(), applied: None }
    }

    pub fn is_in_place(&self) -> bool {
        self.applied.is_some()
    }

    /// Returns true if anything had to be attached or added.
    pub fn apply(&mut self, paths: &Paths, programs: &Programs, links: &mut Links) -> Result<bool> {
        let mut changed = false;
        let (mut names, mut filters) = (Vec::new(), Vec::new());
        // Egress goes first. During a migration it is what drops the RST that answers a reply with no flow yet.
        for ingress in [false, true] {
            for interface in paths.interfaces.values() {
                // XDP cannot hand a reply to another interface, so it serves only where every VIP's route leads.
                let has_every_route = paths.routes.iter().all(|route| route.ifindex == interface.index);
                if ingress && has_every_route && self.ingress_hook != IngressHook::Tc {
                    changed |= self.attach_xdp(interface, programs, links)?;
                    names.push(links::xdp_name(interface.index, self.ingress_hook == IngressHook::XdpGeneric));
                } else {
                    let filter = Filter { ifindex: interface.index, ingress };
                    let attached = self.attach_tc(filter, programs, links);
                    changed |= attached.with_context(|| format!("cannot attach to tc on {}", interface.name))?;
                    names.push(links::tc_name(filter));
                    filters.push(filter);
                }
            }
        }
        changed |= add_routes(paths)?;
        if changed || self.applied.as_ref() != Some(paths) {
            // With no route to any backend just now, the hooks stay: the link may be back in a moment.
            if paths.has_interfaces() {
                links.retain(&names)?;
                self.filters.retain(|filter| filters.contains(filter));
                remove_filters(|filter| self.filters.contains(&filter))?;
            }
            remove_routes(&paths.routes, |vip, ifindex| {
                let has_moved = paths.routes.iter().any(|route| route.vip == vip && route.ifindex != ifindex);
                !self.scope.contains(vip) || (paths.vips.contains(&vip) && !has_moved)
            })?;
        }
        self.applied = Some(paths.clone());
        Ok(changed)
    }

    fn attach_tc(&mut self, filter: Filter, programs: &Programs, links: &mut Links) -> Result<bool> {
        let (program, hook) = match filter.ingress {
            true => (self.ingress_program, Hook::BPF_TCX_INGRESS),
            false => ("lb_egress", Hook::BPF_TCX_EGRESS),
        };
        let program = programs.fd(program)?;
        if !self.filters.contains(&filter) {
            // Ours goes first: a CNI's program may end the chain, and should see replies as its clients know them.
            let target = Target { handle: filter.ifindex, id: filter.ifindex.into(), hook, flags: BPF_F_BEFORE };
            match links.ensure(&links::tc_name(filter), program, target) {
                // There is no tcx before Linux 6.6.
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {}
                result => return Ok(result?),
            }
        }
        let existed = filter.exists();
        if !existed || !self.filters.contains(&filter) {
            filter.add(program)?;
            self.filters.insert(filter);
        }
        Ok(!existed)
    }

    fn attach_xdp(&mut self, interface: &Interface, programs: &Programs, links: &mut Links) -> Result<bool> {
        let (index, is_generic) = (interface.index, self.ingress_hook == IngressHook::XdpGeneric);
        let other_mode = links::xdp_name(index, !is_generic);
        if links.names().contains(&other_mode) {
            // The two modes exclude each other, so tc takes the replies in between.
            self.attach_tc(Filter { ifindex: index, ingress: true }, programs, links)?;
            links.remove(&other_mode)?;
        }
        let flags = if is_generic { XDP_FLAGS_SKB_MODE } else { XDP_FLAGS_DRV_MODE };
        let target = Target { handle: index, id: index.into(), hook: Hook::BPF_XDP, flags };
        let attached = links.ensure(&links::xdp_name(index, is_generic), programs.fd("lb_xdp")?, target);
        attached.with_context(|| format!("cannot attach to XDP on {}", interface.name))
    }
}

/// Returns true if anything was missing.
fn add_routes(paths: &Paths) -> Result<bool> {
    let mut changed = false;
    for route in &paths.routes {
        let neighbour = paths.neighbour(route);
        if !neighbour.exists() {
            neighbour.add().with_context(|| format!("cannot add a neighbour entry for {}", route.vip))?;
            changed = true;
        }
        // The quick lookup misses our route while another one takes precedence.
        if VipRoute::of(route.vip)?.as_ref() != Some(route) && !VipRoute::all()?.contains(route) {
            route.add().with_context(|| format!("cannot add a route to {}", route.vip))?;
            changed = true;
        }
    }
    Ok(changed)
}

/// Removes our classic filters, except those to keep, and returns how many went.
fn remove_filters(keep: impl Fn(Filter) -> bool) -> io::Result<usize> {
    let mut removed = 0;
    for interface in network::interfaces()? {
        for filter in [true, false].map(|ingress| Filter { ifindex: interface.index, ingress }) {
            if !keep(filter) && filter.exists() && filter.remove()? {
                removed += 1;
            }
        }
    }
    Ok(removed)
}

/// Removes our routes and neighbour entries, except those to keep, and returns how many went. A route goes all the same
/// if `wanted` has it in another table.
fn remove_routes(wanted: &[VipRoute], keep: impl Fn(IpAddr, u32) -> bool) -> io::Result<usize> {
    let is_misplaced = |route: &VipRoute| wanted.iter().any(|new| new.vip == route.vip && new.table != route.table);
    let mut routes = VipRoute::all()?;
    routes.retain(|route| !keep(route.vip, route.ifindex) || is_misplaced(route));
    routes.iter().try_for_each(VipRoute::remove)?;
    let neighbours: Vec<_> = VipNeighbour::all()?.into_iter().filter(|entry| !keep(entry.vip, entry.ifindex)).collect();
    neighbours.iter().try_for_each(VipNeighbour::remove)?;
    Ok(routes.len() + neighbours.len())
}

/// Removes our routes, rules, neighbour entries and classic filters, and returns how many went.
pub fn remove_everything(scope: &Scope) -> Result<usize> {
    let routes = remove_routes(&[], |vip, _| !scope.contains(vip)).context("cannot remove a VIP's route")?;
    let rules = other_ports::reconcile(&[], &[], |vip| scope.contains(vip)).context("cannot remove a routing rule")?;
    Ok(routes + rules + remove_filters(|_| false).context("cannot remove a tc filter")?)
}
