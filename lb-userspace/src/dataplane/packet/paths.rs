//! How the node reaches the backends just now, and so where the hooks and each VIP's route belong.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    net::{IpAddr, SocketAddr},
};

use anyhow::{Result, bail};
use lb_common::Home;
use lb_core::vip::{Layout, Role};

use super::floating::Arrivals;
use crate::{
    dataplane::ebpf::plan::Routing,
    sys::{
        address,
        network::{self, Interface, MAIN_TABLE, Path, VipNeighbour, VipRoute},
    },
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Paths {
    /// These addresses should have a route, whether or not one can be had just now.
    pub vips: BTreeSet<IpAddr>,
    pub interfaces: BTreeMap<u32, Interface>,
    pub routes: Vec<VipRoute>,
    backends: BTreeMap<SocketAddr, Path>,
    floating: Arrivals,
}

/// An interface that a VIP's route could lead to.
#[derive(Clone, Copy)]
struct Exit {
    ifindex: u32,
    source: IpAddr,
    /// It was found by way of this node's own apiserver.
    is_local: bool,
}

impl Paths {
    /// `backends` come best first, and a new route follows the first of them. `only` names the one interface to use.
    pub fn find(layout: &Layout, backends: &[SocketAddr], only: Option<&str>, floating: Arrivals) -> Result<Self> {
        let routed = layout.iter().filter(|entry| entry.role != Role::Drain).map(|entry| entry.address.ip());
        let mut paths = Self { vips: routed.collect(), ..Self::default() };
        let through = match only.map(nix::net::if_::if_nametoindex).transpose() {
            Ok(index) => index,
            // At boot it may not exist yet.
            Err(_) => return Ok(paths),
        };
        let is_usable = |backend: &&SocketAddr| {
            !backend.ip().is_loopback() && layout.iter().any(|entry| entry.address.is_ipv4() == backend.is_ipv4())
        };
        let mut exits = Vec::new();
        for &backend in backends.iter().filter(is_usable) {
            exits.extend(paths.add_backend(backend, through)?);
        }
        paths.keep_only_ethernet(&mut exits)?;
        paths.interfaces.extend(floating.interfaces.iter().map(|interface| (interface.index, interface.clone())));
        paths.floating = floating;
        exits.sort_by_key(|exit| exit.is_local);
        for ipv4 in [true, false] {
            paths.choose_routes(ipv4, &exits)?;
        }
        Ok(paths)
    }

    fn add_backend(&mut self, backend: SocketAddr, through: Option<u32>) -> Result<Option<Exit>> {
        let ip = backend.ip();
        let direct = network::path(ip, None)?;
        let is_local = direct.as_ref().is_some_and(|path| path.local);
        let path = if is_local || through.is_none() { direct } else { network::path(ip, through)? };
        let Some(path) = path else { return Ok(None) };
        let (first, others) = match (is_local, through) {
            (true, None) => (address::interface_with(ip)?, Vec::new()),
            (true, Some(index)) => (Some(index), Vec::new()),
            (false, Some(_)) => (Some(path.ifindex), Vec::new()),
            (false, None) => (Some(path.ifindex), network::multipath(ip)?),
        };
        for index in first.into_iter().chain(others) {
            if let Entry::Vacant(vacant) = self.interfaces.entry(index) {
                vacant.insert(network::interface(index)?);
            }
        }
        let exit = first.map(|ifindex| Exit { ifindex, source: path.source, is_local });
        self.backends.insert(backend, path);
        Ok(exit)
    }

    /// A WireGuard or tunnel device has no Ethernet header for the programs to work on.
    fn keep_only_ethernet(&mut self, exits: &mut Vec<Exit>) -> Result<()> {
        let unusable: Vec<_> = self.interfaces.extract_if(.., |_, interface| interface.mac.is_none()).collect();
        self.backends.retain(|_, path| path.local || self.interfaces.contains_key(&path.ifindex));
        exits.retain(|exit| self.interfaces.contains_key(&exit.ifindex));
        if let Some((_, interface)) = unusable.first()
            && exits.iter().all(|exit| exit.is_local)
            && (exits.is_empty() || interface.name != "lo")
        {
            bail!("the route to the backends leads through {}, which is not an Ethernet interface", interface.name);
        }
        Ok(())
    }

    fn choose_routes(&mut self, ipv4: bool, exits: &[Exit]) -> Result<()> {
        let vips: Vec<_> = self.vips.iter().copied().filter(|vip| vip.is_ipv4() == ipv4).collect();
        let mut current = None;
        for &vip in &vips {
            current = current.or(VipRoute::of(vip)?.map(|route| (route.ifindex, route.source)));
        }
        let usable = || exits.iter().filter(|exit| exit.source.is_ipv4() == ipv4);
        // Moving the route would change the source address of new connections for no reason.
        let unmoved = usable().find(|exit| Some((exit.ifindex, exit.source)) == current);
        if let Some(&Exit { ifindex, source, .. }) = unmoved.or_else(|| usable().next()) {
            let mtu = self.interfaces.values().map(|interface| interface.mtu).min().unwrap_or_default();
            for vip in vips {
                let is_floating = self.floating.vips.iter().any(|floating| floating.ip() == vip);
                let table = if is_floating { self.floating.table } else { MAIN_TABLE };
                self.routes.push(VipRoute { vip, table, ifindex, source, mtu });
            }
        }
        Ok(())
    }

    pub fn has_interfaces(&self) -> bool {
        !self.interfaces.is_empty()
    }

    pub fn has_route(&self, vip: IpAddr) -> bool {
        self.routes.iter().any(|route| route.vip == vip)
    }

    fn mac(&self, ifindex: u32) -> [u8; 6] {
        self.interfaces.get(&ifindex).and_then(|interface| interface.mac).unwrap_or_default()
    }

    /// The entry has the interface's own address, so a packet that we do not take goes no further than the switch.
    pub fn neighbour(&self, route: &VipRoute) -> VipNeighbour {
        VipNeighbour { vip: route.vip, ifindex: route.ifindex, mac: self.mac(route.ifindex) }
    }

    pub fn routing(&self) -> Routing {
        let home = |ipv4| {
            let route = self.routes.iter().find(|route| route.vip.is_ipv4() == ipv4)?;
            Some(Home { ifindex: route.ifindex, source: route.source.into(), mac: self.mac(route.ifindex), _pad: 0 })
        };
        let (floating, lan) = (self.floating.vips.clone(), self.floating.lan);
        Routing { paths: self.backends.clone(), homes: [true, false].map(home), floating, lan }
    }
}
