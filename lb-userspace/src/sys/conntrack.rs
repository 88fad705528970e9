//! Netfilter's record of a connection, which knows the addresses that it had before any NAT.

use std::{fs, io, net::SocketAddr};

use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
    conntrack::{ConntrackAttribute, ConntrackMessage, IPTuple, ProtoTuple, Protocol, Tuple},
};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::netlink;

fn tuple(source: SocketAddr, destination: SocketAddr) -> Vec<Tuple> {
    vec![
        Tuple::Ip(vec![IPTuple::SourceAddress(source.ip()), IPTuple::DestinationAddress(destination.ip())]),
        Tuple::Proto(vec![
            ProtoTuple::Protocol(Protocol::Tcp),
            ProtoTuple::SourcePort(source.port()),
            ProtoTuple::DestinationPort(destination.port()),
        ]),
    ]
}

fn ends(tuple: &[Tuple]) -> Option<(SocketAddr, SocketAddr)> {
    let [Tuple::Ip(ips), Tuple::Proto(ports), ..] = tuple else { return None };
    let [IPTuple::SourceAddress(source), IPTuple::DestinationAddress(destination)] = ips[..] else { return None };
    let [_, ProtoTuple::SourcePort(from), ProtoTuple::DestinationPort(to)] = ports[..] else { return None };
    Some(((source, from).into(), (destination, to).into()))
}

/// Takes the source and destination of a TCP connection as they leave netfilter, and returns them as they entered it.
pub fn before_nat(source: SocketAddr, destination: SocketAddr) -> io::Result<Option<(SocketAddr, SocketAddr)>> {
    // Asking would load the kernel's module on a node that does without it.
    if fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count").unwrap_or("0".into()).trim() == "0" {
        return Ok(None);
    }
    let family = if source.is_ipv4() { NetfilterProtoFamily::IPv4 } else { NetfilterProtoFamily::IPv6 };
    let query = ConntrackMessage::Get(vec![ConntrackAttribute::CtaTupleReply(tuple(destination, source))]);
    let mut found = None;
    netlink::request(
        NETLINK_NETFILTER,
        NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), query),
        0,
        |reply| {
            if let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) = reply.inner
                && let Some(ConntrackAttribute::CtaTupleOrig(original)) = attributes.first()
            {
                found = ends(original);
            }
        },
    )?;
    Ok(found)
}
