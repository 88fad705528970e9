//! The socket on which the election is held.

use std::{
    io::{self, Read},
    net::IpAddr,
};

use lb_core::election::Mac;
use socket2::{Domain, SockFilter, Socket, Type};
use tokio::io::{Interest, unix::AsyncFd};

use super::frames::{self, Incoming, Outgoing};
use crate::sys::{address::Lan, network, raw};

pub struct LanSocket {
    pub lan: Lan,
    vip: IpAddr,
    socket: AsyncFd<Socket>,
    /// A node with two interfaces on the LAN answers its own probes from the other.
    own_macs: Vec<Mac>,
    /// This keeps the NIC, and switches that snoop MLD, passing us clients' solicitations.
    _membership: Option<Socket>,
}

/// Lets the kernel drop frames for other machines and about other addresses, of which a LAN has many.
fn filter(vip: IpAddr) -> Vec<SockFilter> {
    const LOAD_WORD: u16 = 0x20;
    const JUMP_IF_EQUAL: u16 = 0x15;
    const RETURN: u16 = 0x06;
    const PACKET_TYPE: u32 = 0xffff_f004;
    // ARP's sender and target, or the end of NDP's target.
    let (offsets, word) = match vip {
        IpAddr::V4(ip) => ([28, 38], ip.to_bits()),
        IpAddr::V6(ip) => ([74, 74], ip.to_bits() as u32),
    };
    vec![
        SockFilter::new(LOAD_WORD, 0, 0, PACKET_TYPE),
        SockFilter::new(JUMP_IF_EQUAL, 4, 0, libc::PACKET_OTHERHOST.into()),
        SockFilter::new(LOAD_WORD, 0, 0, offsets[0]),
        SockFilter::new(JUMP_IF_EQUAL, 3, 0, word),
        SockFilter::new(LOAD_WORD, 0, 0, offsets[1]),
        SockFilter::new(JUMP_IF_EQUAL, 1, 0, word),
        SockFilter::new(RETURN, 0, 0, 0),
        SockFilter::new(RETURN, 0, 0, u32::MAX),
    ]
}

impl LanSocket {
    pub fn open(vip: IpAddr, lan: Lan) -> Result<Self, String> {
        let name = lan.name.clone();
        Self::try_open(vip, lan)
            .map_err(|error| format!("cannot listen on {name}, which needs the capability NET_RAW: {error}"))
    }

    fn try_open(vip: IpAddr, lan: Lan) -> io::Result<Self> {
        let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?;
        socket.attach_filter(&filter(vip))?;
        let ethertype = if vip.is_ipv4() { libc::ETH_P_ARP } else { libc::ETH_P_IPV6 };
        raw::bind_to_link(&socket, lan.ifindex, ethertype as u16)?;
        let mut membership = None;
        if let IpAddr::V6(ip) = vip {
            let member = membership.insert(Socket::new(Domain::IPV6, Type::DGRAM, None)?);
            member.join_multicast_v6(&frames::solicited_node(ip), lan.ifindex)?;
        }
        let own_macs = network::interfaces()?.into_iter().filter_map(|interface| interface.mac).collect();
        Ok(Self { lan, vip, socket: raw::register(socket, Interest::READABLE)?, own_macs, _membership: membership })
    }

    pub fn send(&self, message: Outgoing) -> io::Result<()> {
        let frame =
            frames::build(message, self.vip, self.lan.mac, self.lan.source).ok_or(io::ErrorKind::InvalidInput)?;
        self.socket.get_ref().send(&frame).map(drop)
    }

    /// Sending succeeds without a carrier too, so it cannot tell.
    pub fn check_carrier(&self) -> io::Result<()> {
        if network::interface(self.lan.ifindex)?.running { Ok(()) } else { Err(io::ErrorKind::NetworkDown.into()) }
    }

    pub async fn recv(&self) -> Incoming {
        let mut frame = [0; 512];
        loop {
            // An error only says that the link went down, and the socket works again once it is up.
            let Ok(len) = self.socket.async_io(Interest::READABLE, |mut socket| socket.read(&mut frame)).await else {
                tokio::time::sleep(std::time::Duration::from_millis(50)).await;
                continue;
            };
            match frames::parse(&frame[..len], self.vip) {
                Some(Incoming::Held(mac)) if self.own_macs.contains(&mac) => {}
                Some(message) => return message,
                None => {}
            }
        }
    }
}
