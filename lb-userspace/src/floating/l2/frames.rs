//! The election's messages in ARP, in IPv6 neighbour discovery and in TCP. They are the ordinary ones, so any machine that
//! has the address answers a probe and a TCP ping, and any client understands an announcement.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use etherparse::{
    ArpHardwareId, ArpOperation, ArpPacket, EtherType, LinkSlice, NetSlice, PacketBuilder, SlicedPacket, TransportSlice,
};
use lb_common::TCP_PING;
use lb_floating::election::{Asker, Mac, Peer};

const BROADCAST: Mac = [0xff; 6];
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
/// This turns a probe into a resignation. It travels where others ignore it: in ARP's target MAC, or as NDP's nonce.
const RESIGNATION: [u8; 6] = *b"lbfree";
/// In the same place, these say what the agent which asks is. A holder that is not eligible asks as a client does.
const ASKERS: [([u8; 6], Asker); 3] = [
    (*b"lbable", Asker { is_eligible: true, is_standby: false }),
    (*b"lbwait", Asker { is_eligible: true, is_standby: true }),
    (*b"lbidle", Asker { is_eligible: false, is_standby: true }),
];
/// This is above the range from which the kernel gives out source ports by default.
const TCP_PING_PORT: u16 = 65_443;

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const SOURCE_MAC: u8 = 1;
const TARGET_MAC: u8 = 2;
const NONCE: u8 = 14;
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;
/// This proves that no router has forwarded the packet.
const HOP_LIMIT: u8 = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Incoming {
    Answered(Mac),
    Announced(Mac),
    Resigned(Mac),
    Asked {
        by: Peer,
        asker: Asker,
    },
    /// This machine has answered a TCP ping.
    Alive(Mac),
    /// This machine has answered for an address of its own.
    Witness(Mac),
}

impl Incoming {
    pub fn sender(self) -> Mac {
        match self {
            Self::Answered(mac)
            | Self::Announced(mac)
            | Self::Resigned(mac)
            | Self::Alive(mac)
            | Self::Witness(mac) => mac,
            Self::Asked { by, .. } => by.mac,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Outgoing {
    Probe(Asker),
    Announce,
    Resign,
    Answer(Peer),
    AskWitness(Peer),
}

/// The multicast group in which clients ask for an address.
pub fn solicited_node(ip: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::from_bits(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0).to_bits() | ip.to_bits() & 0xff_ffff)
}

fn marker_of(asker: Asker) -> Option<[u8; 6]> {
    ASKERS.into_iter().find(|&(_, marked)| marked == asker).map(|(marker, _)| marker)
}

fn asker_of(marker: &[u8]) -> Asker {
    ASKERS.into_iter().find(|(known, _)| known == marker).map(|(_, asker)| asker).unwrap_or_default()
}

fn v6(ip: IpAddr) -> Ipv6Addr {
    if let IpAddr::V6(ip) = ip { ip } else { Ipv6Addr::UNSPECIFIED }
}

fn v4(ip: IpAddr) -> Ipv4Addr {
    if let IpAddr::V4(ip) = ip { ip } else { Ipv4Addr::UNSPECIFIED }
}

/// `own` is this node. Its questions come from its own address, since some fabrics drop those that come from none.
pub fn build(message: Outgoing, vip: IpAddr, own: Peer) -> Option<Vec<u8>> {
    match vip {
        IpAddr::V4(vip) => build_arp(message, vip, own),
        IpAddr::V6(vip) => build_ndp(message, vip, own),
    }
}

fn build_arp(message: Outgoing, vip: Ipv4Addr, own: Peer) -> Option<Vec<u8>> {
    let (source, mut frame) = (v4(own.ip), Vec::new());
    let (to, operation, sender, target_mac, target) = match message {
        Outgoing::Probe(asker) => (BROADCAST, ArpOperation::REQUEST, source, marker_of(asker).unwrap_or_default(), vip),
        Outgoing::Resign => (BROADCAST, ArpOperation::REQUEST, source, RESIGNATION, vip),
        Outgoing::Announce => (BROADCAST, ArpOperation::REQUEST, vip, [0; 6], vip),
        Outgoing::Answer(asker) => (asker.mac, ArpOperation::REPLY, vip, asker.mac, v4(asker.ip)),
        Outgoing::AskWitness(witness) => (witness.mac, ArpOperation::REQUEST, source, [0; 6], v4(witness.ip)),
    };
    let (sender, target) = (sender.octets(), target.octets());
    let arp =
        ArpPacket::new(ArpHardwareId::ETHERNET, EtherType::IPV4, operation, &own.mac, &sender, &target_mac, &target);
    PacketBuilder::ethernet2(own.mac, to).arp(arp.ok()?).write(&mut frame).ok().map(|()| frame)
}

fn build_ndp(message: Outgoing, vip: Ipv6Addr, own: Peer) -> Option<Vec<u8>> {
    let (source, mut frame) = (v6(own.ip), Vec::new());
    let option = |kind: u8, value: [u8; 6]| [&[kind, 1][..], &value].concat();
    let (from, to, kind, flags, target, options) = match message {
        Outgoing::Probe(asker) => {
            let marker = marker_of(asker).map(|marker| option(NONCE, marker)).unwrap_or_default();
            (source, solicited_node(vip), SOLICITATION, 0, vip, [option(SOURCE_MAC, own.mac), marker].concat())
        }
        Outgoing::Resign => (source, ALL_NODES, SOLICITATION, 0, vip, option(NONCE, RESIGNATION)),
        Outgoing::Answer(asker) if !asker.ip.is_unspecified() => {
            (vip, v6(asker.ip), ADVERTISEMENT, SOLICITED | OVERRIDE, vip, option(TARGET_MAC, own.mac))
        }
        Outgoing::Announce | Outgoing::Answer(_) => {
            (vip, ALL_NODES, ADVERTISEMENT, OVERRIDE, vip, option(TARGET_MAC, own.mac))
        }
        Outgoing::AskWitness(witness) => {
            (source, v6(witness.ip), SOLICITATION, 0, v6(witness.ip), option(SOURCE_MAC, own.mac))
        }
    };
    let to_mac = match (message, to.octets()) {
        (Outgoing::Answer(peer) | Outgoing::AskWitness(peer), _) if !to.is_multicast() => peer.mac,
        (_, [.., a, b, c, d]) => [0x33, 0x33, a, b, c, d],
    };
    let packet = PacketBuilder::ethernet2(own.mac, to_mac).ipv6(from.octets(), to.octets(), HOP_LIMIT);
    packet
        .icmpv6_raw(kind, 0, [flags, 0, 0, 0])
        .write(&mut frame, &[&target.octets()[..], &options].concat())
        .ok()
        .map(|()| frame)
}

/// A segment of no connection, which a kernel that has the address, and our own programs, answer with a RST. Unlike a SYN
/// it needs no backend to be up, and leaves no state.
pub fn build_tcp_ping(vip: SocketAddr, own: Peer, to: Mac) -> Option<Vec<u8>> {
    let (ethernet, mut frame) = (PacketBuilder::ethernet2(own.mac, to), Vec::new());
    let ip = match (own.ip, vip.ip()) {
        _ if own.ip.is_unspecified() => return None,
        (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
        (from, to) => ethernet.ipv6(v6(from).octets(), v6(to).octets(), 64),
    };
    ip.tcp(TCP_PING_PORT, vip.port(), TCP_PING, 0).ack(TCP_PING).write(&mut frame, &[]).ok().map(|()| frame)
}

/// Returns None for whatever is malformed, or is about another address and answers no question of ours.
pub fn parse(frame: &[u8], vip: IpAddr) -> Option<Incoming> {
    let packet = SlicedPacket::from_ethernet(frame).ok()?;
    let LinkSlice::Ethernet2(ethernet) = packet.link? else { return None };
    let asked = |by: Peer, marker: &[u8]| match marker {
        _ if marker == RESIGNATION => Incoming::Resigned(by.mac),
        _ => Incoming::Asked { by, asker: asker_of(marker) },
    };
    match (packet.net?, packet.transport) {
        (NetSlice::Arp(arp), _) => {
            let ip = |bytes: &[u8]| <[u8; 4]>::try_from(bytes).ok().map(IpAddr::from);
            let sender = Peer { mac: arp.sender_hw_addr().try_into().ok()?, ip: ip(arp.sender_protocol_addr())? };
            match (arp.operation(), sender.ip == vip) {
                (ArpOperation::REPLY, true) => Some(Incoming::Answered(sender.mac)),
                (ArpOperation::REPLY, false) => Some(Incoming::Witness(sender.mac)),
                (_, true) => Some(Incoming::Announced(sender.mac)),
                (_, false) => (ip(arp.target_protocol_addr())? == vip).then(|| asked(sender, arp.target_hw_addr())),
            }
        }
        (NetSlice::Ipv6(ip), Some(TransportSlice::Icmpv6(icmp))) if ip.header().hop_limit() == HOP_LIMIT => {
            let (target, options) = icmp.payload().split_first_chunk::<16>()?;
            let option = |kind| options.as_chunks::<8>().0.iter().find_map(|option| option.strip_prefix(&[kind, 1]));
            let mac = option(TARGET_MAC).map_or(Some(ethernet.source()), |mac| mac.try_into().ok())?;
            match (icmp.type_u8(), IpAddr::from(*target) == vip, icmp.bytes5to8()[0] & SOLICITED != 0) {
                (ADVERTISEMENT, true, true) => Some(Incoming::Answered(mac)),
                (ADVERTISEMENT, true, false) => Some(Incoming::Announced(mac)),
                (ADVERTISEMENT, false, true) => Some(Incoming::Witness(mac)),
                (SOLICITATION, true, _) => {
                    Some(asked(Peer { mac, ip: ip.header().source_addr().into() }, option(NONCE).unwrap_or_default()))
                }
                _ => None,
            }
        }
        (net, Some(TransportSlice::Tcp(tcp))) => {
            let is_answer = tcp.rst() && tcp.sequence_number() == TCP_PING && tcp.destination_port() == TCP_PING_PORT;
            (is_answer && source_of(&net)? == vip).then(|| Incoming::Alive(ethernet.source()))
        }
        _ => None,
    }
}

fn source_of(packet: &NetSlice) -> Option<IpAddr> {
    match packet {
        NetSlice::Ipv4(ip) => Some(ip.header().source_addr().into()),
        NetSlice::Ipv6(ip) => Some(ip.header().source_addr().into()),
        _ => None,
    }
}

#[test]
fn each_message_is_understood_and_no_mutation_panics() {
    let (mac, mut rng) = ([2, 0, 0, 0, 0, 11], fastrand::Rng::with_seed(1));
    for ips in [["192.0.2.250", "192.0.2.11", "192.0.2.9"], ["2001:db8::250", "2001:db8::11", "2001:db8::9"]] {
        let [vip, ip, other] = ips.map(|ip| ip.parse::<IpAddr>().unwrap());
        let own = Peer { mac, ip };
        let askers = ASKERS.map(|(_, asker)| asker).into_iter().chain([Asker::default()]);
        for (message, received) in
            askers.map(|asker| (Outgoing::Probe(asker), Incoming::Asked { by: own, asker })).chain([
                (Outgoing::Announce, Incoming::Announced(mac)),
                (Outgoing::Answer(own), Incoming::Answered(mac)),
                (Outgoing::Resign, Incoming::Resigned(mac)),
            ])
        {
            let frame = build(message, vip, own).unwrap();
            assert_eq!(parse(&frame, vip), Some(received));
            assert_eq!(parse(&frame, other), matches!(message, Outgoing::Answer(_)).then_some(Incoming::Witness(mac)));
            assert!((0..frame.len()).all(|len| parse(&frame[..len], vip).is_none()));
            assert!(
                (0..2000).filter(|_| parse(&crate::mutation::mutated(&frame, &mut rng), vip).is_none()).count() > 0
            );
        }
    }
}
