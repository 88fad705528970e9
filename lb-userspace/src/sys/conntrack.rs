//! Netfilter's record of a connection, which knows its addresses both before and after any NAT.

use std::{fs, io, net::SocketAddr};

use netlink_packet_core::{DefaultNla, Emitable, NLA_F_NESTED, NLM_F_DUMP, Nla};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner,
    conntrack::{
        ConntrackAttribute, ConntrackMessage, ConntrackMessageType, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple,
        Protocol, Tuple,
    },
};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::{netlink::Connection, nftables::Family, tolerate};

/// How many entries there are, or None if the kernel's module is not loaded. Asking by netlink would load it.
pub fn count() -> Option<u64> {
    fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count").ok()?.trim().parse().ok()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Connecting,
    Open,
    Ended,
}

/// One TCP connection.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub client: SocketAddr,
    /// The client dialled this.
    pub dialled: SocketAddr,
    /// These are the same two ends after NAT.
    pub source: SocketAddr,
    pub server: SocketAddr,
    pub phase: Phase,
}

impl Entry {
    fn parse(message: NetfilterMessage) -> Option<Self> {
        let NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) = message.inner else { return None };
        let (mut original, mut reply, mut phase) = (None, None, Phase::Ended);
        for attribute in &attributes {
            match attribute {
                ConntrackAttribute::CtaTupleOrig(tuple) => original = ends(tuple),
                ConntrackAttribute::CtaTupleReply(tuple) => reply = ends(tuple),
                ConntrackAttribute::CtaProtoInfo(infos) => phase = phase_of(infos),
                _ => {}
            }
        }
        let ((client, dialled), (server, source)) = original.zip(reply)?;
        Some(Self { client, dialled, source, server, phase })
    }

    /// Conntrack takes whichever end it hears first for the client. If the connection is older than the node's first rule,
    /// or than a flush of the table, that may be the server. A lookup finds such an entry all the same.
    fn reversed(self) -> Self {
        Self { client: self.server, dialled: self.source, source: self.dialled, server: self.client, phase: self.phase }
    }
}

fn phase_of(infos: &[ProtoInfo]) -> Phase {
    let [ProtoInfo::TCP(tcp), ..] = infos else { return Phase::Ended };
    // These are SYN_SENT and SYN_RECV, and then ESTABLISHED, FIN_WAIT and CLOSE_WAIT.
    match tcp.first() {
        Some(ProtoInfoTCP::State(1..=2)) => Phase::Connecting,
        Some(ProtoInfoTCP::State(3..=5)) => Phase::Open,
        _ => Phase::Ended,
    }
}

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
    let [ProtoTuple::Protocol(Protocol::Tcp), ProtoTuple::SourcePort(from), ProtoTuple::DestinationPort(to)] =
        ports[..]
    else {
        return None;
    };
    Some(((source, from).into(), (destination, to).into()))
}

fn message(address: SocketAddr, message: ConntrackMessage) -> NetfilterMessage {
    NetfilterMessage::new(NetfilterHeader::new(Family::of(address).into(), 0, 0), message)
}

/// Has the kernel list only the connections to one port, and in IPv4 to one address. Some kernels invert the comparison of
/// IPv6 addresses, and those before 5.8 ignore the filter.
fn filtered_query(dialled: SocketAddr) -> ConntrackMessage {
    const CTA_TUPLE_ORIG: u16 = 1;
    const CTA_FILTER: u16 = 25;
    const CTA_FILTER_ORIG_FLAGS: u16 = 1;
    const ADDRESS: u32 = 1 << 1;
    const PROTOCOL_AND_PORT: u32 = 1 << 3 | 1 << 5;
    let flags = PROTOCOL_AND_PORT | if dialled.is_ipv4() { ADDRESS } else { 0 };
    let flags = DefaultNla::new(CTA_FILTER_ORIG_FLAGS, flags.to_ne_bytes().into());
    // As a `Get`, the netlink crate would not mark the filter as nested.
    let attributes = vec![nest(CTA_TUPLE_ORIG, &tuple(dialled, dialled)), nest(CTA_FILTER, &[flags])];
    ConntrackMessage::Other { message_type: ConntrackMessageType::Get.into(), attributes }
}

fn nest(kind: u16, attributes: &[impl Nla]) -> DefaultNla {
    let mut bytes = vec![0; attributes.buffer_len()];
    attributes.emit(&mut bytes);
    DefaultNla::new(kind | NLA_F_NESTED, bytes)
}

pub struct Conntrack(Connection);

impl Conntrack {
    pub fn open() -> io::Result<Self> {
        Connection::open(NETLINK_NETFILTER).map(Self)
    }

    /// Finds the connection in which `client` sends to `dialled`, whichever end opened it.
    pub fn get(&self, client: SocketAddr, dialled: SocketAddr) -> io::Result<Option<Entry>> {
        let query = ConntrackMessage::Get(vec![ConntrackAttribute::CtaTupleOrig(tuple(client, dialled))]);
        let mut found = None;
        let result = self.0.request(message(dialled, query), 0, |reply| found = Entry::parse(reply));
        tolerate(result, &[libc::ENOENT])?;
        Ok(found.map(|entry| if entry.client == client { entry } else { entry.reversed() }))
    }

    pub fn delete(&self, client: SocketAddr, dialled: SocketAddr) -> io::Result<()> {
        let delete = ConntrackMessage::Delete(vec![ConntrackAttribute::CtaTupleOrig(tuple(client, dialled))]);
        tolerate(self.0.request(message(dialled, delete), 0, drop), &[libc::ENOENT])
    }

    /// The kernel walks its whole table for this.
    pub fn list(&self, dialled: SocketAddr) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        self.0.request(message(dialled, filtered_query(dialled)), NLM_F_DUMP, |reply| {
            entries.extend(Entry::parse(reply).filter(|entry| entry.dialled == dialled));
        })?;
        Ok(entries)
    }
}

/// Takes the source and destination of a TCP connection as they leave netfilter, and returns them as they entered it.
pub fn before_nat(source: SocketAddr, destination: SocketAddr) -> io::Result<Option<(SocketAddr, SocketAddr)>> {
    // The answers arrive for the translated addresses, and leave netfilter for the original ones.
    Ok(after_nat(destination, source)?.map(|(dialled, client)| (client, dialled)))
}

/// The reverse of [`before_nat`].
pub fn after_nat(client: SocketAddr, dialled: SocketAddr) -> io::Result<Option<(SocketAddr, SocketAddr)>> {
    if count().is_none() {
        return Ok(None);
    }
    Ok(Conntrack::open()?.get(client, dialled)?.map(|entry| (entry.source, entry.server)))
}
