//! Routes and neighbours. What we add carries a mark, and only marked things are ever removed.

use std::{io, net::IpAddr};

use netlink_packet_core::{NLM_F_CREATE, NLM_F_DUMP, NLM_F_REPLACE};
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState},
    route::{
        RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteProtocol, RouteScope, RouteType,
    },
};

pub use super::link::{Interface, interface, interfaces, set_up};
use super::{
    netlink::{execute, query},
    tolerate,
};

/// The protocol number on our routes, rules and neighbour entries. No routing daemon has registered it.
pub const PROTOCOL: RouteProtocol = RouteProtocol::Other(164);
/// The metric on our routes and addresses.
pub(super) const METRIC: u32 = 6443;

pub const LOOPBACK_INDEX: u32 = 1;
pub const MAIN_TABLE: u32 = 254;

pub(super) const ALREADY_GONE: &[i32] = &[libc::ESRCH, libc::ENOENT, libc::ENODEV, libc::EADDRNOTAVAIL];

pub(super) fn family(ip: IpAddr) -> (AddressFamily, u8) {
    if ip.is_ipv4() { (AddressFamily::Inet, 32) } else { (AddressFamily::Inet6, 128) }
}

pub(super) fn route_ip(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(ip) => Some(ip.into()),
        RouteAddress::Inet6(ip) => Some(ip.into()),
        _ => None,
    }
}

/// The default route has no destination.
pub fn route_destination(route: &RouteMessage) -> Option<IpAddr> {
    route.attributes.iter().find_map(|a| if let RouteAttribute::Destination(ip) = a { route_ip(ip) } else { None })
}

pub fn has_ipv6() -> bool {
    std::net::UdpSocket::bind("[::1]:0").is_ok()
}

/// How this node reaches an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path {
    pub ifindex: u32,
    pub source: IpAddr,
    /// The address is this node's own.
    pub local: bool,
}

/// Returns None when the kernel says that there is no route, and an error when it could not be asked.
fn lookup(to: IpAddr, selectors: Vec<RouteAttribute>, flags: RouteFlags) -> io::Result<Option<RouteMessage>> {
    // The first is `rp_filter`'s answer. The last three are those for a blackhole, a prohibited and a thrown route.
    const NO_ROUTE: [i32; 8] = [
        libc::EXDEV,
        libc::ENETUNREACH,
        libc::EHOSTUNREACH,
        libc::ENODEV,
        libc::EOPNOTSUPP,
        libc::EINVAL,
        libc::EACCES,
        libc::EAGAIN,
    ];
    let mut message = RouteMessage::default();
    (message.header.address_family, message.header.destination_prefix_length) = family(to);
    message.header.flags = flags;
    message.attributes.push(RouteAttribute::Destination(to.into()));
    if selectors.iter().any(|selector| matches!(selector, RouteAttribute::Source(_))) {
        message.header.source_prefix_length = family(to).1;
    }
    message.attributes.extend(selectors);
    match query(Message::GetRoute(message), 0).map(|mut replies| replies.pop()) {
        Ok(Some(Message::NewRoute(route))) => Ok(Some(route)),
        Ok(_) => Ok(None),
        Err(error) if error.raw_os_error().is_some_and(|errno| NO_ROUTE.contains(&errno)) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Returns None when there is no route.
pub fn path(to: IpAddr, through: Option<u32>) -> io::Result<Option<Path>> {
    let Some(route) = lookup(to, Vec::from_iter(through.map(RouteAttribute::Oif)), RouteFlags::empty())? else {
        return Ok(None);
    };
    let mut path = Path { ifindex: 0, source: to, local: route.header.kind == RouteType::Local };
    for attribute in &route.attributes {
        match attribute {
            RouteAttribute::Oif(index) => path.ifindex = *index,
            RouteAttribute::PrefSource(source) => path.source = route_ip(source).unwrap_or(to),
            _ => {}
        }
    }
    Ok((path.local || path.source != to).then_some(path))
}

/// The interface by which a packet from `from` to `to` would leave. `entry` is where it came in, unless it is the node's.
pub fn exit_for(from: IpAddr, entry: Option<u32>, to: IpAddr) -> io::Result<Option<u32>> {
    let selectors = [RouteAttribute::Source(from.into())].into_iter().chain(entry.map(RouteAttribute::Iif)).collect();
    let attributes = lookup(to, selectors, RouteFlags::empty())?.map(|route| route.attributes).unwrap_or_default();
    Ok(attributes.into_iter().find_map(|a| if let RouteAttribute::Oif(index) = a { Some(index) } else { None }))
}

pub fn is_local(ip: IpAddr) -> io::Result<bool> {
    Ok(path(ip, None)?.is_some_and(|path| path.local))
}

pub fn is_behind_gateway(ip: IpAddr) -> io::Result<bool> {
    let attributes = lookup(ip, Vec::new(), RouteFlags::empty())?.map(|route| route.attributes).unwrap_or_default();
    Ok(attributes.iter().any(|attribute| matches!(attribute, RouteAttribute::Gateway(_) | RouteAttribute::Via(_))))
}

/// The interfaces of the route to an address, where it has several: replies may come back by any of them.
pub fn multipath(to: IpAddr) -> io::Result<Vec<u32>> {
    let attributes = lookup(to, Vec::new(), RouteFlags::FibMatch)?.map(|route| route.attributes).unwrap_or_default();
    let hops = attributes.into_iter().filter_map(|a| if let RouteAttribute::MultiPath(h) = a { Some(h) } else { None });
    Ok(hops.flatten().map(|hop| hop.interface_index).collect())
}

/// The route that leads a packet VIP's traffic to our egress program.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VipRoute {
    pub vip: IpAddr,
    pub table: u32,
    pub ifindex: u32,
    pub source: IpAddr,
    pub mtu: u32,
}

impl VipRoute {
    fn message(&self) -> RouteMessage {
        let mut message = RouteMessage::default();
        (message.header.address_family, message.header.destination_prefix_length) = family(self.vip);
        message.header.protocol = PROTOCOL;
        message.header.kind = RouteType::Unicast;
        message.header.scope = if self.vip.is_ipv4() { RouteScope::Link } else { RouteScope::Universe };
        message.attributes = vec![
            RouteAttribute::Table(self.table),
            RouteAttribute::Destination(self.vip.into()),
            RouteAttribute::Oif(self.ifindex),
            RouteAttribute::Priority(METRIC),
        ];
        message
    }

    pub fn add(&self) -> io::Result<()> {
        let mut message = self.message();
        message.attributes.push(RouteAttribute::PrefSource(self.source.into()));
        message.attributes.push(RouteAttribute::Metrics(vec![RouteMetric::Mtu(self.mtu)]));
        execute(Message::NewRoute(message), NLM_F_CREATE | NLM_F_REPLACE)
    }

    pub fn remove(&self) -> io::Result<()> {
        tolerate(execute(Message::DelRoute(self.message()), 0), ALREADY_GONE)
    }

    fn parse(route: &RouteMessage) -> Option<Self> {
        let (mut vip, mut table, mut ifindex, mut source, mut mtu, mut metric) = (None, 0, 0, None, 0, 0);
        for attribute in &route.attributes {
            match attribute {
                RouteAttribute::Destination(address) => vip = route_ip(address),
                RouteAttribute::PrefSource(address) => source = route_ip(address),
                RouteAttribute::Oif(index) => ifindex = *index,
                RouteAttribute::Priority(value) => metric = *value,
                RouteAttribute::Table(value) => table = *value,
                RouteAttribute::Metrics(metrics) => {
                    mtu = metrics
                        .iter()
                        .find_map(|m| if let RouteMetric::Mtu(v) = m { Some(*v) } else { None })
                        .unwrap_or(0);
                }
                _ => {}
            }
        }
        let vip = vip.filter(|_| route.header.protocol == PROTOCOL && metric == METRIC)?;
        Some(Self { vip, table, ifindex, source: source.unwrap_or(vip), mtu })
    }

    /// Our route for one VIP, without a walk through a table that may hold a route for every node of the cluster.
    pub fn of(vip: IpAddr) -> io::Result<Option<Self>> {
        // IPv4 names the route's table only when it is asked to, and IPv6 refuses to be asked.
        let flags = RouteFlags::FibMatch | if vip.is_ipv4() { RouteFlags::LookupTable } else { RouteFlags::empty() };
        Ok(lookup(vip, Vec::new(), flags)?.as_ref().and_then(Self::parse))
    }

    pub fn all() -> io::Result<Vec<Self>> {
        let mut message = RouteMessage::default();
        message.header.protocol = PROTOCOL;
        let parse = |reply| if let Message::NewRoute(route) = reply { Self::parse(&route) } else { None };
        Ok(query(Message::GetRoute(message), NLM_F_DUMP)?.into_iter().filter_map(parse).collect())
    }
}

/// A permanent neighbour entry, so that packets for a VIP reach tc without anyone answering ARP for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VipNeighbour {
    pub vip: IpAddr,
    pub ifindex: u32,
    pub mac: [u8; 6],
}

impl VipNeighbour {
    fn message(&self) -> NeighbourMessage {
        let mut message = NeighbourMessage::default();
        message.header.family = family(self.vip).0;
        message.header.ifindex = self.ifindex;
        message.attributes = vec![NeighbourAttribute::Destination(match self.vip {
            IpAddr::V4(ip) => NeighbourAddress::Inet(ip),
            IpAddr::V6(ip) => NeighbourAddress::Inet6(ip),
        })];
        message
    }

    pub fn add(&self) -> io::Result<()> {
        let mut message = self.message();
        message.header.state = NeighbourState::Permanent;
        message.attributes.push(NeighbourAttribute::LinkLayerAddress(self.mac.to_vec()));
        message.attributes.push(NeighbourAttribute::Protocol(PROTOCOL));
        execute(Message::NewNeighbour(message), NLM_F_CREATE | NLM_F_REPLACE)
    }

    pub fn remove(&self) -> io::Result<()> {
        tolerate(execute(Message::DelNeighbour(self.message()), 0), ALREADY_GONE)
    }

    /// The address that any neighbour entry is about.
    pub fn address_of(entry: &NeighbourMessage) -> Option<IpAddr> {
        entry.attributes.iter().find_map(|attribute| match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => Some(IpAddr::from(*ip)),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => Some(IpAddr::from(*ip)),
            _ => None,
        })
    }

    pub fn is_ours(entry: &NeighbourMessage) -> bool {
        entry.header.state == NeighbourState::Permanent
            && entry.attributes.contains(&NeighbourAttribute::Protocol(PROTOCOL))
    }

    fn parse(reply: Message) -> Option<Self> {
        let Message::NewNeighbour(entry) = reply else { return None };
        let mac = mac_of(&entry)?;
        Self::is_ours(&entry).then_some(Self { vip: Self::address_of(&entry)?, ifindex: entry.header.ifindex, mac })
    }

    pub fn exists(&self) -> bool {
        let replies = query(Message::GetNeighbour(self.message()), 0).unwrap_or_default();
        replies.into_iter().filter_map(Self::parse).any(|entry| entry == *self)
    }

    pub fn all() -> io::Result<Vec<Self>> {
        let replies = query(Message::GetNeighbour(NeighbourMessage::default()), NLM_F_DUMP)?;
        Ok(replies.into_iter().filter_map(Self::parse).collect())
    }
}

fn mac_of(entry: &NeighbourMessage) -> Option<[u8; 6]> {
    entry.attributes.iter().find_map(|attribute| match attribute {
        NeighbourAttribute::LinkLayerAddress(bytes) => bytes.as_slice().try_into().ok(),
        _ => None,
    })
}

/// The machines that the kernel has learnt of on an interface. Those that it has lately heard from come first.
pub fn neighbours(ifindex: u32) -> io::Result<Vec<(IpAddr, [u8; 6])>> {
    let replies = query(Message::GetNeighbour(NeighbourMessage::default()), NLM_F_DUMP)?;
    let entry = |reply| if let Message::NewNeighbour(entry) = reply { Some(entry) } else { None };
    let mut entries: Vec<_> = replies.into_iter().filter_map(entry).collect();
    entries.retain(|entry| {
        entry.header.ifindex == ifindex && entry.header.state != NeighbourState::Noarp && !VipNeighbour::is_ours(entry)
    });
    entries.sort_by_key(|entry| entry.header.state != NeighbourState::Reachable);
    Ok(entries.iter().filter_map(|entry| Some((VipNeighbour::address_of(entry)?, mac_of(entry)?))).collect())
}
