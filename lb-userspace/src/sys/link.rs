//! The node's interfaces.

use std::io;

use aya::util::KernelVersion;
use lb_core::frontends::interfaces::{Framing, Kind};
use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    link::{InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage},
};
use netlink_sys::protocols::NETLINK_ROUTE;

use super::netlink::{execute, request};

pub use lb_core::frontends::interfaces::Interface;

/// The names of the interfaces that the agent makes start with this.
const OWN_PREFIX: &str = "apiserver-lb";

pub fn interfaces() -> io::Result<Vec<Interface>> {
    links(LinkMessage::default(), NLM_F_DUMP)
}

pub fn interface(index: u32) -> io::Result<Interface> {
    let mut message = LinkMessage::default();
    message.header.index = index;
    links(message, 0)?.pop().ok_or_else(|| io::Error::from_raw_os_error(libc::ENODEV))
}

/// Unlike `if_nametoindex`, this does not make the kernel look for a module of that name.
pub fn exists(name: &str) -> io::Result<bool> {
    let mut message = LinkMessage::default();
    message.attributes.push(LinkAttribute::IfName(name.into()));
    match links(message, 0) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(false),
        result => result.map(|_| true),
    }
}

pub fn set_up(index: u32) -> io::Result<()> {
    let mut message = LinkMessage::default();
    (message.header.index, message.header.flags, message.header.change_mask) = (index, LinkFlags::Up, LinkFlags::Up);
    execute(Message::SetLink(message), 0)
}

fn links(message: LinkMessage, flags: u16) -> io::Result<Vec<Interface>> {
    let mut all = Vec::new();
    request(NETLINK_ROUTE, Message::GetLink(message), flags, |reply| {
        if let Message::NewLink(link) = reply {
            all.push(parse(&link));
        }
    })?;
    Ok(all)
}

fn kind_of(info: &LinkInfo) -> Option<Kind> {
    let LinkInfo::Kind(kind) = info else { return None };
    Some(match kind {
        InfoKind::Veth | InfoKind::Netkit => Kind::Veth,
        InfoKind::Bridge => Kind::Bridge,
        InfoKind::Vrf => Kind::Vrf,
        InfoKind::Dummy | InfoKind::Ifb => Kind::Internal,
        _ => Kind::Other,
    })
}

pub fn parse(link: &LinkMessage) -> Interface {
    use LinkLayerType::{Ether, Ppp, Rawip, Sit, Tunnel, Tunnel6};
    let framing = match link.header.link_layer_type {
        Ether => Framing::Ethernet,
        LinkLayerType::None | Rawip | Ppp => Framing::Bare,
        // An ingress hook sees the tunnel's own headers on GRE, and before Linux 5.14 on these too.
        Tunnel | Tunnel6 | Sit if KernelVersion::current().is_ok_and(|own| own >= KernelVersion::new(5, 14, 0)) => {
            Framing::Bare
        }
        _ => Framing::Other,
    };
    let (index, flags) = (link.header.index, link.header.flags);
    let (up, running) = (flags.contains(LinkFlags::Up), flags.contains(LinkFlags::Running));
    let mut interface = Interface { index, framing, up, running, ..Interface::default() };
    for attribute in &link.attributes {
        match attribute {
            LinkAttribute::IfName(name) => interface.name.clone_from(name),
            LinkAttribute::Mtu(mtu) => interface.mtu = *mtu,
            LinkAttribute::Controller(index) => interface.controller = Some(*index),
            LinkAttribute::LinkInfo(infos) => interface.kind = infos.iter().find_map(kind_of).unwrap_or_default(),
            LinkAttribute::Address(mac) if framing == Framing::Ethernet => interface.mac = mac[..].try_into().ok(),
            _ => {}
        }
    }
    if flags.contains(LinkFlags::Loopback) || interface.name.starts_with(OWN_PREFIX) {
        interface.kind = Kind::Internal;
    }
    interface
}
