//! The node's addresses. Those that we add carry a mark, and only marked ones are ever removed.

use std::{io, net::IpAddr, time::Duration};

use lb_core::model::{AddressOwner, address::common_prefix_len};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressFlags, AddressMessage, AddressScope, CacheInfo},
};

use super::{
    netlink::{execute, query},
    network::{self, ALREADY_GONE, LOOPBACK_INDEX, METRIC, family},
    tolerate,
};

/// A VIP on the loopback interface, where a process can listen on it. On another, kubelet or a CNI might take it for
/// the node's own address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VipAddress {
    pub ip: IpAddr,
}

impl VipAddress {
    fn message(self) -> AddressMessage {
        let mut message = AddressMessage::default();
        (message.header.family, message.header.prefix_len) = family(self.ip);
        message.header.index = LOOPBACK_INDEX;
        message.attributes = vec![AddressAttribute::Local(self.ip), AddressAttribute::Address(self.ip)];
        message
    }

    /// Adds the address for good, or else adds or renews it for a lifetime after which the kernel removes it.
    ///
    /// Host scope and a preferred lifetime of zero keep it from becoming the node's source address.
    pub fn add(self, lifetime: Option<Duration>) -> io::Result<()> {
        self.add_on(LOOPBACK_INDEX, lifetime)
    }

    /// The same on another interface, which then takes the address with it when it goes.
    pub fn add_on(self, ifindex: u32, lifetime: Option<Duration>) -> io::Result<()> {
        let mut message = self.message();
        message.header.index = ifindex;
        message.header.scope = AddressScope::Host;
        message.attributes.push(AddressAttribute::RoutePriority(METRIC));
        if self.ip.is_ipv6() || lifetime.is_some() {
            let mut lifetimes = CacheInfo::default();
            lifetimes.ifa_valid = lifetime.map_or(u32::MAX, |lifetime| lifetime.as_secs() as u32);
            message.attributes.push(AddressAttribute::CacheInfo(lifetimes));
        }
        if self.ip.is_ipv6() {
            message.attributes.push(AddressAttribute::Flags(AddressFlags::Nodad | AddressFlags::Noprefixroute));
        }
        let flags = NLM_F_CREATE | if lifetime.is_some() { NLM_F_REPLACE } else { NLM_F_EXCL };
        tolerate(execute(Message::NewAddress(message), flags), &[libc::EEXIST])
    }

    pub fn remove(self) -> io::Result<()> {
        tolerate(execute(Message::DelAddress(self.message()), 0), ALREADY_GONE)
    }

    /// Removes our addresses, except those to keep, and returns how many went.
    pub fn remove_all(keep: impl Fn(&Self) -> bool) -> io::Result<usize> {
        let stale: Vec<_> = Self::all()?.into_iter().filter(|address| !keep(address)).collect();
        stale.iter().try_for_each(|address| address.remove())?;
        Ok(stale.len())
    }

    pub fn all() -> io::Result<Vec<Self>> {
        let ours = addresses()?.into_iter().filter(|(_, message)| is_ours(message));
        Ok(ours.map(|(ip, _)| Self { ip }).collect())
    }
}

pub fn is_ours(message: &AddressMessage) -> bool {
    let is_private = message.header.index == LOOPBACK_INDEX || message.header.scope == AddressScope::Host;
    is_private && message.attributes.contains(&AddressAttribute::RoutePriority(METRIC))
}

/// The interface that holds one of this node's addresses.
pub fn interface_with(ip: IpAddr) -> io::Result<Option<u32>> {
    Ok(addresses()?.into_iter().find(|(held, _)| *held == ip).map(|(_, message)| message.header.index))
}

/// Who else has put an address on this node, if anyone has.
pub fn other_owner(ip: IpAddr) -> io::Result<Option<AddressOwner>> {
    const IPVS_INTERFACE: &str = "kube-ipvs0";
    let ipvs = nix::net::if_::if_nametoindex(IPVS_INTERFACE).ok();
    let mut others = addresses()?;
    others.retain(|(held, message)| *held == ip && !is_ours(message));
    let is_for_service = others.iter().all(|(_, message)| Some(message.header.index) == ipvs);
    Ok((!others.is_empty()).then_some(if is_for_service { AddressOwner::Service } else { AddressOwner::Unknown }))
}

/// An address that other machines can reach this node at.
pub struct NodeAddress {
    pub ip: IpAddr,
    pub ifindex: u32,
    /// Overlays and service proxies give their interfaces addresses without a subnet.
    pub has_subnet: bool,
}

impl NodeAddress {
    pub fn parse(message: &AddressMessage) -> Option<Self> {
        let ip = ip_of(message).filter(|_| message.header.scope == AddressScope::Universe && !is_ours(message))?;
        Some(Self { ip, ifindex: message.header.index, has_subnet: message.header.prefix_len < family(ip).1 })
    }

    pub fn all() -> io::Result<Vec<Self>> {
        Ok(addresses()?.iter().filter_map(|(_, message)| Self::parse(message)).collect())
    }
}

/// Where this node meets a floating VIP's clients.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lan {
    pub ifindex: u32,
    pub name: String,
    pub mac: [u8; 6],
    /// The node's own address there, which is unspecified if it has none.
    pub source: IpAddr,
}

/// The Ethernet interface that has a name, or else the one whose subnet fits the VIP most closely.
pub fn find_lan(vip: IpAddr, name: Option<&str>) -> io::Result<Option<Lan>> {
    let mut candidates = addresses()?;
    candidates.retain(|(ip, _)| ip.is_ipv4() == vip.is_ipv4() && *ip != vip);
    let fit = |(ip, message): &(IpAddr, AddressMessage)| {
        Some(message.header.prefix_len).filter(|&len| common_prefix_len(*ip, vip) >= Some(len.into()))
    };
    candidates.sort_by_key(|candidate| std::cmp::Reverse(fit(candidate)));
    let named = match name.map(nix::net::if_::if_nametoindex).transpose() {
        Err(nix::errno::Errno::ENODEV) => return Ok(None),
        named => named?,
    };
    let wanted = candidates.iter().filter(|c| named.map_or(fit(c).is_some(), |index| index == c.1.header.index));
    for (source, message) in wanted {
        let interface = match network::interface(message.header.index) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => continue,
            interface => interface?,
        };
        if let Some(mac) = interface.mac {
            return Ok(Some(Lan { ifindex: interface.index, mac, name: interface.name, source: *source }));
        }
    }
    // ARP needs no address of one's own. Neighbour discovery does, but an interface with IPv6 always has one.
    let Some(interface) = named.filter(|_| vip.is_ipv4()).map(network::interface).transpose()? else { return Ok(None) };
    let source = std::net::Ipv4Addr::UNSPECIFIED.into();
    Ok(interface.mac.map(|mac| Lan { ifindex: interface.index, mac, name: interface.name, source }))
}

/// As [`find_lan`], but with a message for the operator if there is none.
pub fn lan(vip: IpAddr, name: Option<&str>) -> Result<Lan, String> {
    let found = find_lan(vip, name).map_err(|error| format!("cannot list the node's addresses: {error}"))?;
    found.ok_or_else(|| match name {
        Some(name) if vip.is_ipv4() => format!("{name} is not an Ethernet interface"),
        Some(name) => format!("{name} is not an Ethernet interface with IPv6"),
        None => format!("{vip} is in the subnet of no Ethernet interface: name one with --interface"),
    })
}

/// The node's own end. `Address` is that only where there is no `Local`, and is otherwise the peer of a point-to-point link.
pub fn ip_of(message: &AddressMessage) -> Option<IpAddr> {
    let attributes = || message.attributes.iter();
    let local = attributes().find_map(|a| if let AddressAttribute::Local(ip) = a { Some(*ip) } else { None });
    local.or_else(|| attributes().find_map(|a| if let AddressAttribute::Address(ip) = a { Some(*ip) } else { None }))
}

fn addresses() -> io::Result<Vec<(IpAddr, AddressMessage)>> {
    let parse = |reply| if let Message::NewAddress(message) = reply { Some((ip_of(&message)?, message)) } else { None };
    Ok(query(Message::GetAddress(AddressMessage::default()), NLM_F_DUMP)?.into_iter().filter_map(parse).collect())
}

#[test]
fn the_peer_of_a_point_to_point_link_is_not_taken_for_the_node() {
    use AddressAttribute::{Address, Local};
    let [own, peer] = ["2001:db8::1", "2001:db8::2"].map(|ip| ip.parse().unwrap());
    // The kernel sends the first order for IPv4, and the second for IPv6.
    for attributes in [vec![Address(peer), Local(own)], vec![Local(own), Address(peer)], vec![Address(own)]] {
        let mut message = AddressMessage::default();
        message.attributes = attributes;
        assert_eq!(ip_of(&message), Some(own));
    }
}
