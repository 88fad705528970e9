//! How the node reaches the backends just now, and so where the hooks and each VIP's route belong.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    net::{IpAddr, SocketAddr},
};

use anyhow::{Result, bail};
use aya::util::KernelVersion;
use lb_common::Home;
use lb_core::frontends::{
    interfaces::{Framing, Kind},
    vip::Layout,
};

use super::{floating::Arrivals, survey::Survey};
use crate::{
    config::{Config, DataplaneChoice},
    dataplane::ebpf::plan::Routing,
    sys::{
        address,
        network::{self, Interface, LOOPBACK_INDEX, MAIN_TABLE, Path, VipNeighbour, VipRoute},
    },
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Paths {
    /// These addresses should have a route, whether or not one can be had just now.
    pub vips: BTreeSet<IpAddr>,
    /// These are in use, and the dataplane cannot do without their hooks.
    pub interfaces: BTreeMap<u32, Interface>,
    /// The operator has ruled other interfaces out. The index is zero while this one does not exist.
    pub only: Option<u32>,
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
    /// `backends` come best first, and a new route follows the first of them.
    pub fn find(config: &Config, layout: &Layout, backends: &[SocketAddr], survey: &Survey) -> Result<Self> {
        let routed = layout.iter().map(|entry| entry.address.ip());
        // With an election, `--interface` names the LAN, which need not be the way to the backends.
        let name = config.interface.as_deref().filter(|_| !config.floating.has_election());
        let only = name.map(|name| nix::net::if_::if_nametoindex(name).unwrap_or(0));
        let mut paths = Self { vips: routed.collect(), only, ..Self::default() };
        // At boot it may not exist yet.
        if only == Some(0) {
            return Ok(paths);
        }
        let is_usable = |backend: &&SocketAddr| {
            !backend.ip().is_loopback() && layout.iter().any(|entry| entry.address.is_ipv4() == backend.is_ipv4())
        };
        let mut exits = Vec::new();
        for &backend in backends.iter().filter(is_usable) {
            exits.extend(paths.add_backend(backend, only)?);
        }
        paths.keep_only_hookable(&mut exits, config.dataplane == DataplaneChoice::Auto)?;
        let by_rules = survey.exits.iter().filter(|_| only.is_none()).filter_map(|i| survey.node.interfaces.get(i));
        let mtu = paths.interfaces.values().chain(by_rules).map(|interface| interface.mtu).min().unwrap_or_default();
        paths.floating = Arrivals::find(config, layout)?;
        paths.interfaces.extend(paths.floating.interfaces.iter().map(|interface| (interface.index, interface.clone())));
        // A tunnel is more likely to go away than what it runs over.
        exits.sort_by_key(|exit| (exit.is_local, paths.mac(exit.ifindex).is_none()));
        for ipv4 in [true, false] {
            paths.choose_routes(ipv4, &exits, mtu)?;
        }
        Ok(paths)
    }

    fn add_backend(&mut self, backend: SocketAddr, through: Option<u32>) -> Result<Vec<Exit>> {
        let ip = backend.ip();
        let direct = network::path(ip, None)?;
        let is_local = direct.as_ref().is_some_and(|path| path.local);
        let path = if is_local || through.is_none() { direct } else { network::path(ip, through)? };
        let Some(path) = path else { return Ok(Vec::new()) };
        let (first, others) = match (is_local, through) {
            (true, None) => (address::interface_with(ip)?, Vec::new()),
            (true, Some(index)) => (Some(index), Vec::new()),
            (false, Some(_)) => (Some(path.ifindex), Vec::new()),
            (false, None) => (Some(path.ifindex), network::multipath(ip)?),
        };
        for &index in first.iter().chain(&others) {
            if let Entry::Vacant(vacant) = self.interfaces.entry(index) {
                vacant.insert(network::interface(index)?);
            }
        }
        let mut exits = Vec::from_iter(first.map(|ifindex| Exit { ifindex, source: path.source, is_local }));
        for ifindex in others.into_iter().filter(|&index| Some(index) != first) {
            exits.extend(network::path(ip, Some(ifindex))?.map(|path| Exit { ifindex, source: path.source, is_local }));
        }
        self.backends.insert(backend, path);
        Ok(exits)
    }

    /// A backend that the programs cannot reach is reason enough to give up, if another dataplane may take over.
    fn keep_only_hookable(&mut self, exits: &mut Vec<Exit>, has_fallback: bool) -> Result<()> {
        let unusable: Vec<_> = self.interfaces.extract_if(.., |_, found| found.framing == Framing::Other).collect();
        self.backends.retain(|_, path| path.local || self.interfaces.contains_key(&path.ifindex));
        exits.retain(|exit| self.interfaces.contains_key(&exit.ifindex));
        let matters = |index| match index {
            LOOPBACK_INDEX => exits.is_empty(),
            _ => has_fallback || exits.iter().all(|exit| exit.is_local),
        };
        if let Some((_, Interface { name, .. })) = unusable.iter().find(|(index, _)| matters(*index)) {
            bail!("the route to a backend leads through {name}, where tc sees neither Ethernet nor plain IP");
        }
        Ok(())
    }

    fn choose_routes(&mut self, ipv4: bool, exits: &[Exit], mtu: u32) -> Result<()> {
        let vips: Vec<_> = self.vips.iter().copied().filter(|vip| vip.is_ipv4() == ipv4).collect();
        let exits = Vec::from_iter(exits.iter().copied().filter(|exit| exit.source.is_ipv4() == ipv4));
        let least_mtu = self.least_mtu_of_home(&exits);
        let Some(best) = exits.iter().find(|exit| self.mtu(exit.ifindex) >= least_mtu) else { return Ok(()) };
        let mut current = None;
        for &vip in &vips {
            current = current.or(VipRoute::of(vip)?);
        }
        let (ifindex, source) = match current {
            Some(route) if self.keep_home(&route, &exits, least_mtu)? => (route.ifindex, route.source),
            _ => (best.ifindex, best.source),
        };
        let mtu = self.interfaces.get(&ifindex).map_or(mtu, |home| mtu.min(home.mtu));
        for vip in vips {
            let is_floating = self.floating.vips.iter().any(|floating| floating.ip() == vip);
            let table = if is_floating { self.floating.table } else { MAIN_TABLE };
            self.routes.push(VipRoute { vip, table, ifindex, source, mtu });
        }
        Ok(())
    }

    /// Replies are redirected into the interface of the VIP's route. Before Linux 5.12 that drops any that exceeds its MTU,
    /// and a pod asks for segments as large as its own interface takes.
    fn least_mtu_of_home(&self, exits: &[Exit]) -> u32 {
        if KernelVersion::current().is_ok_and(|own| own >= KernelVersion::new(5, 12, 0)) {
            return 0;
        }
        exits.iter().filter(|exit| !exit.is_local).map(|exit| self.mtu(exit.ifindex)).max().unwrap_or(0)
    }

    /// Conntrack ends a masqueraded connection whose interface changes, so a route stays where it is for as long as it
    /// can, even when no backend is that way any more. Returns false if it cannot.
    fn keep_home(&mut self, route: &VipRoute, exits: &[Exit], least_mtu: u32) -> Result<bool> {
        if exits.iter().any(|exit| (exit.ifindex, exit.source) == (route.ifindex, route.source)) {
            return Ok(self.mtu(route.ifindex) >= least_mtu);
        }
        let home = network::interface(route.ifindex)?;
        let controller = home.controller.map(network::interface).transpose()?;
        let can_stay = self.only.is_none()
            && home.framing != Framing::Other
            && home.mtu >= least_mtu
            && controller.is_none_or(|controller| controller.kind == Kind::Vrf)
            && route.source != route.vip
            && network::is_local(route.source)?;
        self.interfaces.extend(can_stay.then_some((home.index, home)));
        Ok(can_stay)
    }

    pub fn has_route(&self, vip: IpAddr) -> bool {
        self.routes.iter().any(|route| route.vip == vip)
    }

    fn mtu(&self, ifindex: u32) -> u32 {
        self.interfaces.get(&ifindex).map_or(0, |interface| interface.mtu)
    }

    fn mac(&self, ifindex: u32) -> Option<[u8; 6]> {
        self.interfaces.get(&ifindex)?.mac
    }

    /// The entry has the interface's own address, so a packet that we do not take goes no further than the switch.
    /// Only Ethernet needs one.
    pub fn neighbour(&self, route: &VipRoute) -> Option<VipNeighbour> {
        Some(VipNeighbour { vip: route.vip, ifindex: route.ifindex, mac: self.mac(route.ifindex)? })
    }

    pub fn routing(&self) -> Routing {
        let home = |ipv4| {
            let route = self.routes.iter().find(|route| route.vip.is_ipv4() == ipv4)?;
            let (mac, is_only) = (self.mac(route.ifindex).unwrap_or_default(), self.only.is_some().into());
            Some(Home { ifindex: route.ifindex, source: route.source.into(), mac, is_only })
        };
        let (floating, lan) = (self.floating.vips.clone(), self.floating.lan);
        Routing { paths: self.backends.clone(), homes: [true, false].map(home), floating, lan }
    }
}
