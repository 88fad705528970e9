//! The election's messages in ARP and in IPv6 neighbour discovery. They are the ordinary ones, so any machine that has the
//! address answers a probe, and any client understands an announcement.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::{
    ArpHardwareId, ArpOperation, ArpPacket, EtherType, LinkSlice, NetSlice, PacketBuilder, SlicedPacket, TransportSlice,
};
use lb_core::election::Mac;

const BROADCAST: Mac = [0xff; 6];
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
/// This turns a probe into a resignation. It travels where others ignore it: in ARP's target MAC, or as NDP's nonce.
const RESIGNATION: [u8; 6] = *b"lbfree";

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
    /// This machine answers for the address, or announces it.
    Held(Mac),
    Resigned,
    /// This machine asks who has the address.
    Asked(Mac, IpAddr),
}

#[derive(Clone, Copy, Debug)]
pub enum Outgoing {
    Probe,
    Announce,
    Resign,
    Answer(Mac, IpAddr),
}

/// The multicast group in which clients ask for an address.
pub fn solicited_node(ip: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::from_bits(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0).to_bits() | ip.to_bits() & 0xff_ffff)
}

fn v6(ip: IpAddr) -> Ipv6Addr {
    if let IpAddr::V6(ip) = ip { ip } else { Ipv6Addr::UNSPECIFIED }
}

/// `source` is the node's own address.
pub fn build(message: Outgoing, vip: IpAddr, own_mac: Mac, source: IpAddr) -> Option<Vec<u8>> {
    let mut frame = Vec::new();
    if let IpAddr::V4(vip) = vip {
        let nobody = Ipv4Addr::UNSPECIFIED;
        let (to, operation, sender, target_mac, target) = match message {
            Outgoing::Probe => (BROADCAST, ArpOperation::REQUEST, nobody, [0; 6], vip),
            Outgoing::Resign => (BROADCAST, ArpOperation::REQUEST, nobody, RESIGNATION, vip),
            Outgoing::Announce => (BROADCAST, ArpOperation::REQUEST, vip, [0; 6], vip),
            Outgoing::Answer(mac, IpAddr::V4(asker)) => (mac, ArpOperation::REPLY, vip, mac, asker),
            Outgoing::Answer(..) => return None,
        };
        let (sender, target) = (sender.octets(), target.octets());
        let arp = ArpPacket::new(
            ArpHardwareId::ETHERNET,
            EtherType::IPV4,
            operation,
            &own_mac,
            &sender,
            &target_mac,
            &target,
        );
        return PacketBuilder::ethernet2(own_mac, to).arp(arp.ok()?).write(&mut frame).ok().map(|()| frame);
    }
    let (vip, source) = (v6(vip), v6(source));
    let (from, to, kind, flags, option) = match message {
        Outgoing::Probe => (source, solicited_node(vip), SOLICITATION, 0, (SOURCE_MAC, own_mac)),
        Outgoing::Resign => (source, ALL_NODES, SOLICITATION, 0, (NONCE, RESIGNATION)),
        Outgoing::Answer(_, asker) if !asker.is_unspecified() => {
            (vip, v6(asker), ADVERTISEMENT, SOLICITED | OVERRIDE, (TARGET_MAC, own_mac))
        }
        Outgoing::Announce | Outgoing::Answer(..) => (vip, ALL_NODES, ADVERTISEMENT, OVERRIDE, (TARGET_MAC, own_mac)),
    };
    let to_mac = match (message, to.octets()) {
        (Outgoing::Answer(mac, _), _) if !to.is_multicast() => mac,
        (_, [.., a, b, c, d]) => [0x33, 0x33, a, b, c, d],
    };
    let body = [&vip.octets()[..], &[option.0, 1], &option.1].concat();
    let packet = PacketBuilder::ethernet2(own_mac, to_mac).ipv6(from.octets(), to.octets(), HOP_LIMIT);
    packet.icmpv6_raw(kind, 0, [flags, 0, 0, 0]).write(&mut frame, &body).ok().map(|()| frame)
}

/// Returns None for whatever is malformed or about another address.
pub fn parse(frame: &[u8], vip: IpAddr) -> Option<Incoming> {
    let packet = SlicedPacket::from_ethernet(frame).ok()?;
    let LinkSlice::Ethernet2(ethernet) = packet.link? else { return None };
    match (packet.net?, packet.transport) {
        (NetSlice::Arp(arp), _) => {
            let ip = |bytes: &[u8]| <[u8; 4]>::try_from(bytes).ok().map(IpAddr::from);
            let (mac, sender) = (arp.sender_hw_addr().try_into().ok()?, ip(arp.sender_protocol_addr())?);
            let asks = arp.operation() == ArpOperation::REQUEST && ip(arp.target_protocol_addr())? == vip;
            match arp.target_hw_addr() {
                _ if sender == vip => Some(Incoming::Held(mac)),
                target if target == RESIGNATION => asks.then_some(Incoming::Resigned),
                _ => asks.then_some(Incoming::Asked(mac, sender)),
            }
        }
        (NetSlice::Ipv6(ip), Some(TransportSlice::Icmpv6(icmp))) if ip.header().hop_limit() == HOP_LIMIT => {
            let (target, options) = icmp.payload().split_first_chunk::<16>()?;
            match (icmp.type_u8(), options) {
                _ if IpAddr::from(*target) != vip => None,
                (ADVERTISEMENT, _) => Some(Incoming::Held(ethernet.source())),
                (SOLICITATION, [NONCE, 1, nonce @ ..]) if nonce == RESIGNATION => Some(Incoming::Resigned),
                (SOLICITATION, _) => Some(Incoming::Asked(ethernet.source(), ip.header().source_addr().into())),
                _ => None,
            }
        }
        _ => None,
    }
}

#[test]
fn each_message_is_understood_and_no_mutation_panics() {
    let (own_mac, mut rng) = ([2, 0, 0, 0, 0, 11], fastrand::Rng::with_seed(1));
    for ips in [["192.0.2.250", "192.0.2.11", "0.0.0.0"], ["2001:db8::250", "2001:db8::11", "2001:db8::11"]] {
        let [vip, source, prober] = ips.map(|ip| ip.parse::<IpAddr>().unwrap());
        for (message, received) in [
            (Outgoing::Probe, Incoming::Asked(own_mac, prober)),
            (Outgoing::Announce, Incoming::Held(own_mac)),
            (Outgoing::Answer([2; 6], source), Incoming::Held(own_mac)),
            (Outgoing::Resign, Incoming::Resigned),
        ] {
            let frame = build(message, vip, own_mac, source).unwrap();
            assert_eq!(parse(&frame, vip), Some(received));
            assert_eq!(parse(&frame, source), None);
            assert!((0..frame.len()).all(|len| parse(&frame[..len], vip).is_none()));
            assert!(
                (0..2000).filter(|_| parse(&crate::mutation::mutated(&frame, &mut rng), vip).is_none()).count() > 0
            );
        }
    }
}
