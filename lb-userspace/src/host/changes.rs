//! Listens to the kernel's announcements about the network, and picks out those that concern a VIP.
//!
//! A node announces a link and a route for each pod in the cluster, and each of those must not cost a self-test.

use std::{collections::BTreeSet, io, net::IpAddr};

use lb_core::{frontends::interfaces::Kind, model::address::common_prefix_len};
use netlink_packet_core::NetlinkPayload;
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    address::AddressMessage,
    link::{LinkAttribute, LinkMessage},
    route::RouteMessage,
};
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};
use tokio::io::{Interest, unix::AsyncFd};

use crate::sys::{
    address, link, netlink,
    network::{PROTOCOL, VipNeighbour, route_destination},
    raw, rules,
};

/// The later variant calls for everything that the earlier one does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum HostChange {
    /// Something that a dataplane put in place may be gone.
    Deletion,
    /// The way to a VIP or to a backend may have changed.
    Network,
}

/// The parts of the network that matter.
#[derive(Default)]
pub struct Interests {
    pub vips: BTreeSet<IpAddr>,
    pub backends: BTreeSet<IpAddr>,
    /// It matters when one of these is put on the node, or taken off.
    pub endpoints: BTreeSet<IpAddr>,
    /// These are the interfaces on the way to the VIPs and the backends.
    pub interfaces: BTreeSet<u32>,
    /// Interfaces with these names matter even before they exist.
    pub interface_names: Vec<String>,
    /// The packet dataplane may be in use, and wants to hook each new interface.
    pub every_interface: bool,
}

impl Interests {
    fn is_affected_by_route(&self, route: &RouteMessage) -> bool {
        let Some(destination) = route_destination(route) else { return true };
        let length = Some(route.header.destination_prefix_length.into());
        self.vips.iter().chain(&self.backends).any(|&ip| common_prefix_len(ip, destination) >= length)
    }

    fn is_affected_by_link(&self, link: &LinkMessage) -> bool {
        let is_named = |name: &String| link.attributes.contains(&LinkAttribute::IfName(name.clone()));
        let may_need_hooks = || {
            // A bridge announces each change of a port's state in a family of its own.
            link.header.interface_family != AddressFamily::Bridge && {
                let interface = link::parse(link);
                interface.kind != Kind::Internal && !interface.is_probably_a_pods()
            }
        };
        self.interfaces.contains(&link.header.index)
            || self.interface_names.iter().any(is_named)
            || (self.every_interface && may_need_hooks())
    }

    fn is_affected_by_address(&self, message: &AddressMessage) -> bool {
        self.interfaces.contains(&message.header.index)
            || address::ip_of(message).is_some_and(|ip| self.vips.contains(&ip) || self.endpoints.contains(&ip))
            || (self.every_interface && address::NodeAddress::parse(message).is_some_and(|address| address.has_subnet))
    }

    fn classify(&self, message: &Message) -> Option<HostChange> {
        let is_vip = |entry| VipNeighbour::address_of(entry).is_some_and(|ip| self.vips.contains(&ip));
        let (applies, change) = match message {
            Message::NewRoute(route) if route.header.protocol == PROTOCOL => return None,
            Message::NewRule(rule) if rules::is_ours(rule) => return None,
            Message::NewAddress(address) if address::is_ours(address) => return None,
            Message::NewNeighbour(entry) if VipNeighbour::is_ours(entry) => return None,

            Message::DelRoute(route) if route.header.protocol == PROTOCOL => (true, HostChange::Deletion),
            Message::DelRule(rule) if rules::is_ours(rule) => (true, HostChange::Deletion),
            Message::DelAddress(address) if address::is_ours(address) => (true, HostChange::Deletion),
            Message::NewNeighbour(entry) | Message::DelNeighbour(entry) => (is_vip(entry), HostChange::Deletion),
            Message::DelTrafficFilter(tc) | Message::DelQueueDiscipline(tc) => {
                (self.interfaces.contains(&(tc.header.index as u32)), HostChange::Deletion)
            }

            Message::NewRoute(route) | Message::DelRoute(route) => {
                (self.is_affected_by_route(route), HostChange::Network)
            }
            Message::NewLink(link) | Message::DelLink(link) => (self.is_affected_by_link(link), HostChange::Network),
            Message::NewAddress(address) | Message::DelAddress(address) => {
                (self.is_affected_by_address(address), HostChange::Network)
            }
            Message::NewRule(_) | Message::DelRule(_) => (true, HostChange::Network),
            _ => return None,
        };
        applies.then_some(change)
    }
}

pub struct Subscription {
    socket: AsyncFd<Socket>,
    buffer: Vec<u8>,
}

impl Subscription {
    pub fn open() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.set_non_blocking(true)?;
        socket.bind_auto()?;
        for group in [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_NEIGH,
            libc::RTNLGRP_TC,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV6_RULE,
        ] {
            socket.add_membership(group)?;
        }
        Ok(Self { socket: raw::register(socket, Interest::READABLE)?, buffer: Vec::with_capacity(32 << 10) })
    }

    /// Waits for a change that matters. Nothing is lost if the future is dropped.
    pub async fn next(&mut self, interests: &Interests) -> HostChange {
        loop {
            self.buffer.clear();
            let interest = Interest::READABLE | Interest::ERROR;
            if self.socket.async_io(interest, |socket| socket.recv(&mut self.buffer, 0)).await.is_err() {
                // The kernel has dropped announcements that were not read in time, and any of them may have mattered.
                return HostChange::Network;
            }
            let classify = |payload| match payload {
                NetlinkPayload::InnerMessage(message) => interests.classify(&message),
                _ => None,
            };
            if let Some(change) = netlink::parse(&self.buffer).into_iter().filter_map(classify).max() {
                return change;
            }
        }
    }
}
