//! Hands a client a TCP segment as if its server had sent it.
//!
//! A real RST gives ECONNRESET, after which client-go resumes its watches. Destroying the socket instead gives
//! ECONNABORTED, after which every informer lists everything again.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr},
};

use anyhow::{Context, Result};
use etherparse::PacketBuilder;
use socket2::{Domain, Protocol, Socket, Type};

use crate::sys::{direct, tolerate};

#[derive(Clone, Copy)]
pub enum Segment {
    /// Ends an established connection whose next expected sequence number is exactly this.
    Reset { seq: u32 },
    /// Ends a pending connect that began with this sequence number.
    Refuse { isn: u32 },
    /// A live client answers with an ACK, and one that has forgotten the connection with a RST.
    Keepalive { seq: u32, ack: u32 },
    /// Begins a connection that no socket has.
    Syn,
}

#[derive(Debug)]
struct Dropped(SocketAddr);

impl fmt::Display for Dropped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot send to {}", self.0)
    }
}

#[derive(Default)]
pub struct Injector {
    sockets: [Option<Socket>; 2],
}

impl Injector {
    /// A client that cannot be reached any more counts as told.
    pub fn send(&mut self, server: SocketAddr, client: SocketAddr, segment: Segment) -> Result<()> {
        self.send_toward(client.ip(), server, client, segment)
    }

    /// The segment takes the route to `next_hop`, unless netfilter changes its destination.
    pub fn send_toward(&mut self, next_hop: IpAddr, from: SocketAddr, to: SocketAddr, segment: Segment) -> Result<()> {
        let ip = match (from.ip(), to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), 64),
            (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), 64),
            _ => anyhow::bail!("{from} and {to} are of different families"),
        };
        let (from_port, to_port) = (from.port(), to.port());
        let tcp = match segment {
            Segment::Reset { seq } => ip.tcp(from_port, to_port, seq, 0).rst(),
            Segment::Refuse { isn } => ip.tcp(from_port, to_port, 0, 0).rst().ack(isn.wrapping_add(1)),
            Segment::Keepalive { seq, ack } => ip.tcp(from_port, to_port, seq.wrapping_sub(1), 1).ack(ack),
            Segment::Syn => ip.tcp(from_port, to_port, fastrand::u32(..), 1).syn(),
        };
        let mut packet = Vec::with_capacity(60);
        tcp.write(&mut packet, &[])?;
        let socket = match &mut self.sockets[usize::from(to.is_ipv6())] {
            Some(socket) => socket,
            empty => {
                let kind = Type::RAW.nonblocking();
                match Socket::new(Domain::for_address(to), kind, Some(Protocol::from(libc::IPPROTO_RAW))) {
                    Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                        return Err(error).context("cannot send a RST, which needs the capability NET_RAW");
                    }
                    opened => {
                        let socket = opened.context("cannot open a raw socket")?;
                        // By this the packet dataplane knows it from the segments that it has translated.
                        direct::exempt(&socket);
                        empty.insert(socket)
                    }
                }
            }
        };
        let sent = socket.send_to(&packet, &SocketAddr::new(next_hop, 0).into()).map(drop);
        match tolerate(sent, &[libc::ENETUNREACH, libc::EHOSTUNREACH]) {
            Err(error) if error.raw_os_error() == Some(libc::EPERM) => Err(error).context(Dropped(to)),
            result => result.with_context(|| format!("cannot send to {to}")),
        }
    }
}

/// Whether a missing capability or a firewall stopped a segment, so that trying again would not help.
pub fn is_forbidden(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
}

/// Whether netfilter dropped the segment.
pub fn was_dropped(error: &anyhow::Error) -> bool {
    error.is::<Dropped>()
}
