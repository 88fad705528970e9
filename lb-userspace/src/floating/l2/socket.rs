//! The sockets on which the election is held.

use std::{
    io::{self, Read},
    net::{IpAddr, SocketAddr},
};

use lb_common::TCP_PING;
use lb_floating::election::{Mac, Peer};
use socket2::{Domain, SockFilter, Socket, Type};
use tokio::io::{Interest, unix::AsyncFd};

use super::frames::{self, Incoming, Outgoing};
use crate::sys::{address::Lan, network, raw};

pub struct LanSocket {
    pub lan: Lan,
    pub vip: SocketAddr,
    /// This carries ARP or neighbour discovery.
    questions: AsyncFd<Socket>,
    tcp_pings: AsyncFd<Socket>,
    /// A node with two interfaces on the LAN answers its own probes from the other.
    own_macs: Vec<Mac>,
    /// This keeps the NIC, and switches that snoop MLD, passing us clients' solicitations.
    _membership: Option<Socket>,
}

const LOAD_WORD: u16 = 0x20;
const LOAD_BYTE: u16 = 0x30;
const JUMP_IF_EQUAL: u16 = 0x15;
const RETURN: u16 = 0x06;

/// Lets the kernel drop all but the frames about the address, and the answers that are addressed to this node.
fn question_filter(vip: IpAddr) -> Vec<SockFilter> {
    const PACKET_TYPE: u32 = 0xffff_f004;
    // These are ARP's sender and target or the end of NDP's target, and then the byte that makes a frame an answer.
    let (offsets, word, (kind_offset, answer)) = match vip {
        IpAddr::V4(ip) => ([28, 38], ip.to_bits(), (21, 2)),
        IpAddr::V6(ip) => ([74, 74], ip.to_bits() as u32, (54, 136)),
    };
    let only_icmp = [
        SockFilter::new(LOAD_BYTE, 0, 0, 20),
        SockFilter::new(JUMP_IF_EQUAL, 1, 0, libc::IPPROTO_ICMPV6 as u32),
        SockFilter::new(RETURN, 0, 0, 0),
    ];
    let wanted = [
        SockFilter::new(LOAD_WORD, 0, 0, PACKET_TYPE),
        SockFilter::new(JUMP_IF_EQUAL, 7, 0, libc::PACKET_OTHERHOST.into()),
        SockFilter::new(JUMP_IF_EQUAL, 0, 2, libc::PACKET_HOST.into()),
        SockFilter::new(LOAD_BYTE, 0, 0, kind_offset),
        SockFilter::new(JUMP_IF_EQUAL, 5, 0, answer),
        SockFilter::new(LOAD_WORD, 0, 0, offsets[0]),
        SockFilter::new(JUMP_IF_EQUAL, 3, 0, word),
        SockFilter::new(LOAD_WORD, 0, 0, offsets[1]),
        SockFilter::new(JUMP_IF_EQUAL, 1, 0, word),
        SockFilter::new(RETURN, 0, 0, 0),
        SockFilter::new(RETURN, 0, 0, u32::MAX),
    ];
    only_icmp.into_iter().filter(|_| vip.is_ipv6()).chain(wanted).collect()
}

/// Passes what has a TCP ping's number where TCP has its sequence number.
fn tcp_ping_filter(vip: IpAddr) -> Vec<SockFilter> {
    vec![
        SockFilter::new(LOAD_WORD, 0, 0, if vip.is_ipv4() { 38 } else { 58 }),
        SockFilter::new(JUMP_IF_EQUAL, 1, 0, TCP_PING),
        SockFilter::new(RETURN, 0, 0, 0),
        SockFilter::new(RETURN, 0, 0, u32::MAX),
    ]
}

fn open(lan: &Lan, ethertype: i32, filter: &[SockFilter]) -> io::Result<AsyncFd<Socket>> {
    let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?;
    socket.attach_filter(filter)?;
    raw::bind_to_link(&socket, lan.ifindex, ethertype as u16)?;
    raw::register(socket, Interest::READABLE)
}

async fn recv(socket: &AsyncFd<Socket>, vip: IpAddr) -> Incoming {
    let mut frame = [0; 512];
    loop {
        // An error only says that the link went down, and the socket works again once it is up.
        let Ok(len) = socket.async_io(Interest::READABLE, |mut socket| socket.read(&mut frame)).await else {
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
            continue;
        };
        if let Some(message) = frames::parse(&frame[..len], vip) {
            return message;
        }
    }
}

impl LanSocket {
    pub fn open(vip: SocketAddr, lan: Lan) -> Result<Self, String> {
        let name = lan.name.clone();
        Self::try_open(vip, lan)
            .map_err(|error| format!("cannot listen on {name}, which needs the capability NET_RAW: {error}"))
    }

    fn try_open(vip: SocketAddr, lan: Lan) -> io::Result<Self> {
        let (for_questions, for_tcp_pings) =
            if vip.is_ipv4() { (libc::ETH_P_ARP, libc::ETH_P_IP) } else { (libc::ETH_P_IPV6, libc::ETH_P_IPV6) };
        let questions = open(&lan, for_questions, &question_filter(vip.ip()))?;
        let tcp_pings = open(&lan, for_tcp_pings, &tcp_ping_filter(vip.ip()))?;
        // This node's own packet dataplane would answer a TCP ping that passed tc.
        raw::bypass_qdisc(tcp_pings.get_ref())?;
        let mut membership = None;
        if let IpAddr::V6(ip) = vip.ip() {
            let member = membership.insert(Socket::new(Domain::IPV6, Type::DGRAM, None)?);
            member.join_multicast_v6(&frames::solicited_node(ip), lan.ifindex)?;
        }
        let own_macs = network::interfaces()?.into_iter().filter_map(|interface| interface.mac).collect();
        Ok(Self { lan, vip, questions, tcp_pings, own_macs, _membership: membership })
    }

    fn own(&self) -> Peer {
        Peer { mac: self.lan.mac, ip: self.lan.source }
    }

    pub fn send(&self, message: Outgoing) -> io::Result<()> {
        let frame = frames::build(message, self.vip.ip(), self.own()).ok_or(io::ErrorKind::InvalidInput)?;
        self.questions.get_ref().send(&frame).map(drop)
    }

    /// A node without an address on the LAN cannot ping, and takes every answer at its word.
    pub fn send_tcp_ping(&self, to: Mac) -> io::Result<()> {
        frames::build_tcp_ping(self.vip, self.own(), to)
            .map_or(Ok(()), |frame| self.tcp_pings.get_ref().send(&frame).map(drop))
    }

    /// Sending succeeds without a carrier too, so it cannot tell.
    pub fn check_carrier(&self) -> io::Result<()> {
        if network::interface(self.lan.ifindex)?.running { Ok(()) } else { Err(io::ErrorKind::NetworkDown.into()) }
    }

    /// Leaves out what comes from this node, or in its name.
    pub async fn recv(&self) -> Incoming {
        loop {
            let message = tokio::select! {
                message = recv(&self.questions, self.vip.ip()) => message,
                message = recv(&self.tcp_pings, self.vip.ip()) => message,
            };
            if !self.own_macs.contains(&message.sender()) {
                return message;
            }
        }
    }
}
