//! Reads a segment's headers as the log has them.

use std::net::{IpAddr, SocketAddr};

use etherparse::{Ipv4HeaderSlice, Ipv6HeaderSlice, TcpHeaderSlice};
use lb_core::frontends::netfilter::connections::{Kind, Segment};

/// Returns the source, the destination, the length of the payload, and as much of that as there is.
fn parse_ip(headers: &[u8]) -> Option<(IpAddr, IpAddr, usize, &[u8])> {
    if let Ok(ip) = Ipv4HeaderSlice::from_slice(headers) {
        let len = usize::from(ip.total_len()).saturating_sub(ip.slice().len());
        return Some((ip.source_addr().into(), ip.destination_addr().into(), len, &headers[ip.slice().len()..]));
    }
    let ip = Ipv6HeaderSlice::from_slice(headers).ok().filter(|ip| ip.next_header() == etherparse::IpNumber::TCP)?;
    Some((
        ip.source_addr().into(),
        ip.destination_addr().into(),
        ip.payload_length().into(),
        &headers[ip.slice().len()..],
    ))
}

/// A segment above 64 kB gives no length, and counts as empty until it is acknowledged.
pub fn parse(headers: &[u8], is_from_client: bool) -> Option<Segment> {
    let (source, destination, len, rest) = parse_ip(headers)?;
    let tcp = TcpHeaderSlice::from_slice(rest).ok()?;
    let (source, destination) =
        (SocketAddr::new(source, tcp.source_port()), SocketAddr::new(destination, tcp.destination_port()));
    let (client, server) = if is_from_client { (source, destination) } else { (destination, source) };
    let flags = [(tcp.rst(), Kind::Rst), (tcp.syn(), Kind::Syn), (tcp.fin(), Kind::Fin)];
    Some(Segment {
        client,
        server,
        is_from_client,
        kind: flags.into_iter().find_map(|(is_set, kind)| is_set.then_some(kind)).unwrap_or(Kind::Plain),
        seq: tcp.sequence_number(),
        ack: tcp.ack().then(|| tcp.acknowledgment_number()),
        payload: len.saturating_sub(tcp.slice().len()) as u32,
    })
}

#[test]
fn a_cut_segment_gives_its_whole_length_or_nothing() {
    use etherparse::PacketBuilder;
    for ip in [PacketBuilder::ipv4([1; 4], [2; 4], 64), PacketBuilder::ipv6([1; 16], [2; 16], 64)] {
        let mut packet = Vec::new();
        ip.tcp(443, 50_000, 7, 1).fin().ack(9).write(&mut packet, &[0; 1000]).unwrap();
        let headers_len = packet.len() - 1000;
        for len in 0..120 {
            let found = parse(&packet[..len], false).map(|it| (it.client.port(), it.kind, it.seq, it.ack, it.payload));
            assert_eq!(found, (len >= headers_len).then_some((50_000, Kind::Fin, 7, Some(9), 1000)), "{len}");
        }
    }
}
