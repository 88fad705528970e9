//! Our routes to floating VIPs in tables other than the packet dataplane's.

use std::{io, net::IpAddr};

use netlink_packet_core::{NLM_F_CREATE, NLM_F_DUMP};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    route::{RouteAttribute, RouteFlags, RouteMessage, RouteScope, RouteType},
};

use super::{
    netlink::{execute, query},
    network::{ALREADY_GONE, METRIC, PROTOCOL, family, route_destination, route_ip},
    tolerate,
};

/// The kernel keeps the node's own addresses in this one, and looks there first.
pub const LOCAL_TABLE: u32 = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// The lookup goes on with the next rule.
    Throw,
    /// The address is this node's own, for as long as this interface exists.
    Local(u32),
    Device(u32),
    Gateway {
        ip: IpAddr,
        ifindex: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableRoute {
    pub table: u32,
    pub vip: IpAddr,
    pub target: Target,
    pub metric: u32,
}

impl TableRoute {
    fn message(&self) -> RouteMessage {
        let mut message = RouteMessage::default();
        (message.header.address_family, message.header.destination_prefix_length) = family(self.vip);
        message.header.protocol = PROTOCOL;
        message.header.kind = RouteType::Unicast;
        message.attributes = vec![
            RouteAttribute::Table(self.table),
            RouteAttribute::Destination(self.vip.into()),
            RouteAttribute::Priority(self.metric),
        ];
        match self.target {
            Target::Throw => message.header.kind = RouteType::Throw,
            Target::Local(ifindex) => {
                (message.header.kind, message.header.scope) = (RouteType::Local, RouteScope::Host);
                message.attributes.push(RouteAttribute::Oif(ifindex));
            }
            Target::Device(ifindex) => message.attributes.push(RouteAttribute::Oif(ifindex)),
            Target::Gateway { ip, ifindex } => {
                // An interface that has IPv6 always has a route to its neighbours.
                message.header.flags.set(RouteFlags::Onlink, ip.is_ipv4());
                message.attributes.extend([RouteAttribute::Gateway(ip.into()), RouteAttribute::Oif(ifindex)]);
            }
        }
        message
    }

    fn parse(route: &RouteMessage) -> Option<Self> {
        let (mut table, mut metric, mut ifindex, mut gateway) = (0, 0, 0, None);
        for attribute in &route.attributes {
            match attribute {
                RouteAttribute::Table(value) => table = *value,
                RouteAttribute::Priority(value) => metric = *value,
                RouteAttribute::Oif(value) => ifindex = *value,
                RouteAttribute::Gateway(address) => gateway = route_ip(address),
                _ => {}
            }
        }
        let target = match (route.header.kind, gateway) {
            (RouteType::Throw, _) => Target::Throw,
            (RouteType::Local, _) => Target::Local(ifindex),
            (_, Some(ip)) => Target::Gateway { ip, ifindex },
            (_, None) => Target::Device(ifindex),
        };
        let is_ours = route.header.protocol == PROTOCOL && metric != METRIC;
        is_ours.then_some(Self { table, vip: route_destination(route)?, target, metric })
    }

    /// Lists those in one table, or in all.
    pub fn list(table: Option<u32>) -> io::Result<Vec<Self>> {
        let mut message = RouteMessage::default();
        message.header.protocol = PROTOCOL;
        message.attributes.extend(table.map(RouteAttribute::Table));
        let parse = |reply| if let Message::NewRoute(route) = reply { Self::parse(&route) } else { None };
        let routes = query(Message::GetRoute(message), NLM_F_DUMP)?.into_iter().filter_map(parse);
        Ok(routes.filter(|route| table.is_none_or(|table| table == route.table)).collect())
    }

    /// An IPv4 route goes ahead of any other with the same metric.
    pub fn add(&self) -> io::Result<()> {
        tolerate(execute(Message::NewRoute(self.message()), NLM_F_CREATE), &[libc::EEXIST])
    }

    pub fn remove(&self) -> io::Result<()> {
        tolerate(execute(Message::DelRoute(self.message()), 0), ALREADY_GONE)
    }

    /// Makes `wanted` our only route to `vip` in a table. One with another metric is added before the old one goes.
    pub fn set(table: u32, vip: IpAddr, wanted: Option<(Target, u32)>) -> io::Result<()> {
        let wanted = wanted.map(|(target, metric)| Self { table, vip, target, metric });
        let present: Vec<_> = Self::list(Some(table))?.into_iter().filter(|route| route.vip == vip).collect();
        let (in_the_way, others): (Vec<&Self>, Vec<&Self>) = (present.iter())
            .filter(|&&route| Some(route) != wanted)
            .partition(|route| wanted.is_some_and(|wanted| wanted.metric == route.metric));
        in_the_way.into_iter().try_for_each(Self::remove)?;
        if let Some(wanted) = wanted.filter(|wanted| !present.contains(wanted)) {
            wanted.add()?;
        }
        others.into_iter().try_for_each(Self::remove)
    }

    /// Removes them all, and returns how many went.
    pub fn remove_all() -> io::Result<usize> {
        let routes = Self::list(None)?;
        routes.iter().try_for_each(Self::remove).map(|()| routes.len())
    }
}
