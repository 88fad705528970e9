//! Putting the packet dataplane in the path: hooks on the interfaces toward the backends, and a route for each VIP.
//!
//! [`Wiring::apply`] compares what is there with what is wanted, so running it again is also the repair.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{IpAddr, SocketAddr},
};

use anyhow::{Context, Result, bail};
use lb_common::Home;

use super::{
    links::{Links, Target},
    load::Programs,
};
use crate::{
    config::IngressHook,
    sys::{
        address,
        bpf::Hook,
        filter::Filter,
        network::{self, Interface, Path, VipNeighbour, VipRoute},
    },
};

/// How the node reaches the backends just now.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Survey {
    pub paths: BTreeMap<SocketAddr, Path>,
    interfaces: BTreeMap<u32, Interface>,
    routes: Vec<VipRoute>,
    /// The floating VIP, and the interface on which its clients arrive.
    pub floating: Option<(SocketAddr, u32)>,
}

impl Survey {
    /// `backends` come best first: a new route follows the first of them.
    pub fn take(
        vips: &[IpAddr],
        backends: &[SocketAddr],
        only: Option<&str>,
        floating: Option<(SocketAddr, u32)>,
    ) -> Result<Self> {
        let through = match only {
            Some(name) => match nix::net::if_::if_nametoindex(name) {
                Ok(index) => Some(index),
                // At boot it may not exist yet.
                Err(_) => return Ok(Self::default()),
            },
            None => None,
        };
        let mut survey = Self::default();
        let mut candidates = Vec::new();
        for &backend in
            backends.iter().filter(|b| !b.ip().is_loopback() && vips.iter().any(|vip| vip.is_ipv4() == b.is_ipv4()))
        {
            let direct = network::path(backend.ip(), None);
            let local = direct.as_ref().is_some_and(|path| path.local);
            let path = if local || through.is_none() { direct } else { network::path(backend.ip(), through) };
            let Some(path) = path else { continue };
            let first = if local { through.or_else(|| address::holder(backend.ip())) } else { Some(path.ifindex) };
            let others = if local || through.is_some() { Vec::new() } else { network::multipath(backend.ip()) };
            for index in first.into_iter().chain(others) {
                if !survey.interfaces.contains_key(&index)
                    && let Ok(interface) = network::interface(index)
                {
                    survey.interfaces.insert(index, interface);
                }
            }
            candidates.extend(first.map(|index| (local, index, path.source)));
            survey.paths.insert(backend, path);
        }
        // A WireGuard or tunnel device has no Ethernet header for the programs to work on.
        let unusable: Vec<_> =
            survey.interfaces.extract_if(.., |_, interface| interface.mac.is_none()).map(|(_, i)| i).collect();
        survey.paths.retain(|_, path| path.local || survey.interfaces.contains_key(&path.ifindex));
        candidates.retain(|(_, index, _)| survey.interfaces.contains_key(index));
        candidates.sort_by_key(|&(local, ..)| local);
        if let (Some(interface), true) = (unusable.first(), candidates.iter().all(|&(local, ..)| local))
            && (candidates.is_empty() || interface.name != "lo")
        {
            bail!("the route to the backends leads through {}, which is not an Ethernet interface", interface.name);
        }
        if let Some((_, lan)) = floating {
            survey.interfaces.insert(lan, network::interface(lan)?);
            survey.floating = floating;
        }
        let mtu = survey.interfaces.values().map(|interface| interface.mtu).min().unwrap_or_default();
        for v4 in [true, false] {
            let family = || vips.iter().copied().filter(|vip| vip.is_ipv4() == v4);
            let usable =
                || candidates.iter().map(|&(_, index, source)| (index, source)).filter(|(_, s)| s.is_ipv4() == v4);
            // Moving the route would change the source address of new connections for no reason.
            let current = family().find_map(VipRoute::of).map(|route| (route.ifindex, route.source));
            if let Some((ifindex, source)) = usable().find(|&home| Some(home) == current).or_else(|| usable().next()) {
                survey.routes.extend(family().map(|vip| VipRoute { vip, ifindex, source, mtu }));
            }
        }
        Ok(survey)
    }

    fn mac(&self, ifindex: u32) -> [u8; 6] {
        self.interfaces.get(&ifindex).and_then(|interface| interface.mac).unwrap_or_default()
    }

    pub fn homes(&self) -> [Home; 2] {
        [true, false].map(|v4| match self.routes.iter().find(|route| route.vip.is_ipv4() == v4) {
            Some(route) => {
                Home { ifindex: route.ifindex, source: route.source.into(), mac: self.mac(route.ifindex), _pad: 0 }
            }
            None => Home::NONE,
        })
    }

    pub fn leads(&self, vip: IpAddr) -> bool {
        self.routes.iter().any(|route| route.vip == vip)
    }

    /// The interface's own address: a packet that we do not take then goes no further than the switch.
    fn neighbour(&self, route: &VipRoute) -> VipNeighbour {
        VipNeighbour { vip: route.vip, ifindex: route.ifindex, mac: self.mac(route.ifindex) }
    }
}

pub struct Wiring {
    hook: IngressHook,
    ingress_program: &'static str,
    /// The classic filters that run this agent's programs.
    filters: BTreeSet<Filter>,
    /// What was last applied, and so has had its leftovers removed.
    applied: Option<(Vec<IpAddr>, Survey)>,
}

impl Wiring {
    pub fn new(hook: IngressHook, ingress_program: &'static str) -> Self {
        Self { hook, ingress_program, filters: BTreeSet::new(), applied: None }
    }

    pub fn leads(&self, vip: IpAddr) -> bool {
        self.applied.as_ref().is_some_and(|(_, survey)| survey.leads(vip))
    }

    /// Says whether anything had to be attached or added.
    pub fn apply(&mut self, vips: &[IpAddr], survey: Survey, programs: &Programs, links: &mut Links) -> Result<bool> {
        let mut changed = false;
        let (mut names, mut filters) = (Vec::new(), Vec::new());
        // Egress goes first. During a migration it is what drops the RST that answers a reply with no flow yet.
        for (ingress, interface) in
            [false, true].into_iter().flat_map(|i| survey.interfaces.values().map(move |v| (i, v)))
        {
            // XDP cannot hand a reply to another interface, which only the home of every VIP never has to.
            let is_home = survey.routes.iter().all(|route| route.ifindex == interface.index);
            if ingress && is_home && self.hook != IngressHook::Tc {
                let (name, attached) = self.xdp(interface, programs, links)?;
                names.push(name);
                changed |= attached;
            } else {
                let filter = Filter { ifindex: interface.index, ingress };
                let attached = self.tc(filter, programs, links);
                changed |= attached.with_context(|| format!("cannot attach to tc on {}", interface.name))?;
                names.push(link_name(filter));
                filters.push(filter);
            }
        }
        for route in &survey.routes {
            let neighbour = survey.neighbour(route);
            if !neighbour.exists() {
                neighbour.put().with_context(|| format!("cannot add a neighbour entry for {}", route.vip))?;
                changed = true;
            }
            if VipRoute::of(route.vip).as_ref() != Some(route) {
                route.put().with_context(|| format!("cannot add a route to {}", route.vip))?;
                changed = true;
            }
        }
        let now = (vips.to_vec(), survey);
        if changed || self.applied.as_ref() != Some(&now) {
            let survey = &now.1;
            // With no route to any backend just now, the hooks stay: the link may be back in a moment.
            if !survey.interfaces.is_empty() {
                links.retain(&names)?;
                self.filters.retain(|filter| filters.contains(filter));
                remove_filters(|filter| self.filters.contains(&filter))?;
            }
            remove_routes(|vip, ifindex| {
                vips.contains(&vip) && survey.routes.iter().all(|route| route.vip != vip || route.ifindex == ifindex)
            })?;
        }
        self.applied = Some(now);
        Ok(changed)
    }

    fn tc(&mut self, filter: Filter, programs: &Programs, links: &mut Links) -> Result<bool> {
        // First in line: a CNI's program may end the chain, and should see replies as its clients know them.
        const BEFORE_ALL: u32 = 1 << 3;
        let (program, hook) =
            if filter.ingress { (self.ingress_program, Hook::TcxIngress) } else { ("lb_egress", Hook::TcxEgress) };
        let program = programs.fd(program)?;
        if !self.filters.contains(&filter) {
            let target = Target { handle: filter.ifindex, id: filter.ifindex.into(), hook, flags: BEFORE_ALL };
            match links.ensure(&link_name(filter), program, target) {
                // No tcx before Linux 6.6.
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {}
                result => return Ok(result?),
            }
        }
        let existed = filter.exists();
        if !existed || !self.filters.contains(&filter) {
            filter.put(program)?;
            self.filters.insert(filter);
        }
        Ok(!existed)
    }

    fn xdp(&mut self, interface: &Interface, programs: &Programs, links: &mut Links) -> Result<(String, bool)> {
        const GENERIC: u32 = 1 << 1;
        const NATIVE: u32 = 1 << 2;
        let index = interface.index;
        let (native, generic) = (format!("lb_xdp_{index}"), format!("lb_xdp_generic_{index}"));
        let (name, other, flags) =
            if self.hook == IngressHook::Xdp { (native, generic, NATIVE) } else { (generic, native, GENERIC) };
        if links.names().contains(&other) {
            // The two modes exclude each other, so tc takes the replies in between.
            self.tc(Filter { ifindex: index, ingress: true }, programs, links)?;
            links.remove(&other)?;
        }
        let target = Target { handle: index, id: index.into(), hook: Hook::Xdp, flags };
        let attached = links.ensure(&name, programs.fd("lb_xdp")?, target);
        Ok((name, attached.with_context(|| format!("cannot attach to XDP on {}", interface.name))?))
    }
}

fn link_name(filter: Filter) -> String {
    format!("lb_{}_{}", if filter.ingress { "ingress" } else { "egress" }, filter.ifindex)
}

/// Removes our classic filters, except those to keep, and says how many went.
pub fn remove_filters(keep: impl Fn(Filter) -> bool) -> io::Result<usize> {
    let mut removed = 0;
    for interface in network::interfaces()? {
        for filter in [true, false].map(|ingress| Filter { ifindex: interface.index, ingress }) {
            removed += usize::from(!keep(filter) && filter.exists() && filter.remove()?);
        }
    }
    Ok(removed)
}

/// Removes our routes and neighbour entries, except those to keep, and says how many went.
pub fn remove_routes(keep: impl Fn(IpAddr, u32) -> bool) -> io::Result<usize> {
    let routes: Vec<_> = VipRoute::all()?.into_iter().filter(|route| !keep(route.vip, route.ifindex)).collect();
    routes.iter().try_for_each(VipRoute::remove)?;
    let neighbours: Vec<_> = VipNeighbour::all()?.into_iter().filter(|entry| !keep(entry.vip, entry.ifindex)).collect();
    neighbours.iter().try_for_each(VipNeighbour::remove)?;
    Ok(routes.len() + neighbours.len())
}
