//! The route and the neighbour entry that lead each VIP's packets to our hooks.

use std::{io, net::IpAddr};

use anyhow::{Context, Result};

use super::paths::Paths;
use crate::{
    dataplane::worker::Scope,
    sys::network::{VipNeighbour, VipRoute},
};

/// Returns true if anything was missing.
pub fn add(paths: &Paths) -> Result<bool> {
    let mut changed = false;
    for route in &paths.routes {
        if let Some(neighbour) = paths.neighbour(route).filter(|neighbour| !neighbour.exists()) {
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

/// With no route to any backend just now, a VIP's route stays: the link may be back in a moment.
pub fn remove_leftovers(paths: &Paths, scope: &Scope) -> io::Result<usize> {
    remove(&paths.routes, |vip, ifindex| {
        let has_moved = paths.routes.iter().any(|route| route.vip == vip && route.ifindex != ifindex);
        !scope.contains(vip) || (paths.vips.contains(&vip) && !has_moved)
    })
}

/// Removes our routes and neighbour entries, except those to keep, and returns how many went. A route goes all the same
/// if `wanted` has it in another table.
pub fn remove(wanted: &[VipRoute], keep: impl Fn(IpAddr, u32) -> bool) -> io::Result<usize> {
    let is_misplaced = |route: &VipRoute| wanted.iter().any(|new| new.vip == route.vip && new.table != route.table);
    let mut routes = VipRoute::all()?;
    routes.retain(|route| !keep(route.vip, route.ifindex) || is_misplaced(route));
    routes.iter().try_for_each(VipRoute::remove)?;
    let neighbours: Vec<_> = VipNeighbour::all()?.into_iter().filter(|entry| !keep(entry.vip, entry.ifindex)).collect();
    neighbours.iter().try_for_each(VipNeighbour::remove)?;
    Ok(routes.len() + neighbours.len())
}
