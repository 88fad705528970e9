//! What the packet dataplane needs on the node for a floating VIP.

use std::{io, net::SocketAddr};

use lb_common::Control;
use lb_core::{
    frontends::vip::{Layout, Role},
    model::AddressOwner,
};

use crate::{
    config::{Announce, Config},
    dataplane::worker::Scope,
    sys::{
        address::{self, NodeAddress},
        network::{self, Interface, MAIN_TABLE},
        other_ports,
    },
};

/// Where the floating VIP's clients reach this node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Arrivals {
    pub vips: Vec<SocketAddr>,
    /// This is as in [`Control::lan`].
    pub lan: u32,
    /// These need hooks, whether or not they lead to a backend.
    pub interfaces: Vec<Interface>,
    /// This has the routes to `vips`.
    pub table: u32,
}

fn route_table(config: &Config) -> u32 {
    if config.floating.announce == Announce::Route { other_ports::PRIVATE_TABLE } else { MAIN_TABLE }
}

impl Arrivals {
    pub fn find(config: &Config, layout: &Layout) -> io::Result<Self> {
        let is_served = |vip: &SocketAddr| layout.iter().any(|entry| entry.address == *vip);
        let vips: Vec<_> = config.floating.masqueraded().iter().copied().filter(is_served).collect();
        let Some(first) = config.floating.vips.first().filter(|_| !vips.is_empty()) else { return Ok(Self::default()) };
        let table = route_table(config);
        if config.floating.announce != Announce::L2 {
            return Ok(Self { vips, lan: Control::ANY_INTERFACE, interfaces: ethernet_with_a_subnet()?, table });
        }
        Ok(match address::find_lan(first.ip(), config.interface.as_deref())? {
            Some(lan) => Self { vips, lan: lan.ifindex, interfaces: vec![network::interface(lan.ifindex)?], table },
            None => Self::default(),
        })
    }
}

/// No pod's own veth is among them.
fn ethernet_with_a_subnet() -> io::Result<Vec<Interface>> {
    let mut interfaces: Vec<Interface> = Vec::new();
    for address in NodeAddress::all()?.into_iter().filter(|address| address.has_subnet) {
        if interfaces.iter().any(|known| known.index == address.ifindex) {
            continue;
        }
        match network::interface(address.ifindex) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {}
            interface => interfaces.extend(Some(interface?).filter(|interface| interface.mac.is_some())),
        }
    }
    Ok(interfaces)
}

/// Routes the floating VIP's other ports to its holder, wherever the packet dataplane serves it. Returns true if anything
/// changed.
pub fn route_other_ports(config: &Config, layout: &Layout, backends: &[SocketAddr], scope: &Scope) -> io::Result<bool> {
    let mut vips = Vec::new();
    for &vip in config.floating.masqueraded() {
        let is_served = layout.iter().any(|entry| entry.address == vip && entry.role == Role::Serve);
        // The program that has put the address here must go on getting its packets.
        if is_served && address::other_owner(vip.ip())? != Some(AddressOwner::Unknown) {
            vips.push((vip, route_table(config)));
        }
    }
    match other_ports::reconcile(&vips, backends, |ip| scope.contains(ip)) {
        // Without policy routing, the VIP's own port still works.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EAFNOSUPPORT | libc::EOPNOTSUPP)) => Ok(false),
        result => Ok(result? > 0),
    }
}
