//! The node's interfaces and source rules. Listing them is too slow for each change of the plan, so they are remembered
//! until the network changes.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use lb_core::frontends::{interfaces::NodeNetwork, vip::ClientFailure};

use crate::sys::{address::NodeAddress, network, rules};

pub struct Survey {
    pub node: NodeNetwork,
    /// Routing rules lead some clients to a backend by these interfaces.
    pub exits: BTreeSet<u32>,
    backends: BTreeSet<IpAddr>,
    /// These have a rule of their own, and a route to a backend. Each comes with the interface that it is behind.
    clients: Vec<(IpAddr, Option<u32>)>,
    stranded: Option<Vec<(SocketAddr, ClientFailure)>>,
}

/// An address that a client in a prefix could have. The first is commonly the gateway's.
fn member_of(prefix: IpAddr, length: u8) -> IpAddr {
    match prefix {
        IpAddr::V4(ip) if length <= 30 => Ipv4Addr::from_bits(ip.to_bits() | 2).into(),
        IpAddr::V6(ip) if length <= 126 => Ipv6Addr::from_bits(ip.to_bits() | 2).into(),
        one => one,
    }
}

impl Survey {
    pub fn take(backends: &[SocketAddr]) -> io::Result<Self> {
        let interfaces = network::interfaces()?.into_iter().map(|interface| (interface.index, interface)).collect();
        let with_subnet = NodeAddress::all()?.into_iter().filter(|a| a.has_subnet).map(|a| a.ifindex).collect();
        let backends: BTreeSet<_> = backends.iter().map(SocketAddr::ip).collect();
        let (mut exits, mut clients) = (BTreeSet::new(), Vec::new());
        for client in rules::source_prefixes()?.into_iter().map(|(prefix, length)| member_of(prefix, length)) {
            let Some(path) = network::path(client, None)? else { continue };
            let (entry, mut own_exits) = ((!path.local).then_some(path.ifindex), Vec::new());
            for &backend in backends.iter().filter(|backend| backend.is_ipv4() == client.is_ipv4()) {
                own_exits.extend(network::exit_for(client, entry, backend)?.filter(|&e| e != network::LOOPBACK_INDEX));
            }
            clients.extend((!own_exits.is_empty()).then_some((client, entry)));
            exits.extend(own_exits);
        }
        Ok(Self { node: NodeNetwork { interfaces, with_subnet }, exits, backends, clients, stranded: None })
    }

    pub fn covers(&self, backends: &[SocketAddr]) -> bool {
        backends.iter().all(|backend| self.backends.contains(&backend.ip()))
    }

    /// The clients whose rules lead to a backend, but not to a VIP. Their packets never reach our hooks.
    pub fn stranded(&mut self, vips: &[SocketAddr]) -> io::Result<Vec<(SocketAddr, ClientFailure)>> {
        if self.stranded.is_none() {
            let mut stranded = Vec::new();
            for &vip in vips {
                for &(client, entry) in self.clients.iter().filter(|(client, _)| client.is_ipv4() == vip.is_ipv4()) {
                    if network::exit_for(client, entry, vip.ip())?.is_none() {
                        stranded.push((vip, ClientFailure::NoRoute { client }));
                    }
                }
            }
            self.stranded = Some(stranded);
        }
        Ok(self.stranded.clone().unwrap_or_default())
    }

    /// Call this when a VIP's route has been added or moved.
    pub fn check_routes_again(&mut self) {
        self.stranded = None;
    }
}
