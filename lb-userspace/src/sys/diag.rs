//! The node's TCP sockets, as `sock_diag` lists them.

use std::{
    io,
    mem::offset_of,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_sock_diag::{
    SockDiagMessage,
    constants::{AF_INET, AF_INET6, IPPROTO_TCP, TCP_SYN_SENT},
    inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags, nlas::Nla},
};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;

use super::netlink;

pub struct TcpSocket {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub cookie: u64,
    pub inode: u32,
    pub uid: u32,
    pub mark: u32,
    /// This is None before Linux 5.8.
    pub cgroup_id: Option<u64>,
    pub connecting: bool,
    pub bytes_received: u64,
    /// This includes the SYN.
    pub bytes_acked: u64,
    /// Retransmitted bytes are counted once.
    pub bytes_sent: u64,
    pub has_unacked: bool,
    /// The bytes that its process has written and the peer has not acknowledged, whether or not they have been sent.
    pub send_queue: u32,
    /// A retransmission timeout has passed, and nothing new has been acknowledged since.
    pub is_retransmitting: bool,
    /// How long ago data was last sent, data last arrived, and an acknowledgement last arrived.
    pub sent_ago: Duration,
    pub received_ago: Duration,
    pub acked_ago: Duration,
}

fn cgroup_id(nla: &Nla) -> Option<u64> {
    use netlink_packet_core::Nla as _;
    const INET_DIAG_CGROUP_ID: u16 = 21;
    let mut id = [0; 8];
    (nla.kind() == INET_DIAG_CGROUP_ID && nla.value_len() == id.len()).then(|| {
        nla.emit_value(&mut id);
        u64::from_ne_bytes(id)
    })
}

impl From<&InetResponse> for TcpSocket {
    fn from(response: &InetResponse) -> Self {
        use libc::tcp_info;
        // `tcp_info` grows with each kernel, so the reply may be shorter or longer than libc's struct.
        let info = response.nlas.iter().find_map(|nla| if let Nla::TcpInfo(info) = nla { Some(info) } else { None });
        let field = |offset| info.and_then(|info| info.get(offset..));
        let word = |offset| field(offset).and_then(<[u8]>::first_chunk).map(|bytes| u32::from_ne_bytes(*bytes));
        let count = |offset| field(offset).and_then(<[u8]>::first_chunk).map_or(0, |bytes| u64::from_ne_bytes(*bytes));
        let age = |offset| Duration::from_millis(word(offset).unwrap_or(u32::MAX).into());
        let id = &response.header.socket_id;
        Self {
            local: SocketAddr::new(id.source_address.to_canonical(), id.source_port),
            remote: SocketAddr::new(id.destination_address.to_canonical(), id.destination_port),
            cookie: u64::from_ne_bytes(id.cookie),
            inode: response.header.inode,
            uid: response.header.uid,
            mark: response
                .nlas
                .iter()
                .find_map(|nla| if let Nla::Mark(mark) = nla { Some(*mark) } else { None })
                .unwrap_or(0),
            cgroup_id: response.nlas.iter().find_map(cgroup_id),
            connecting: response.header.state == TCP_SYN_SENT,
            bytes_received: count(offset_of!(tcp_info, tcpi_bytes_received)),
            bytes_acked: count(offset_of!(tcp_info, tcpi_bytes_acked)),
            bytes_sent: count(offset_of!(tcp_info, tcpi_bytes_sent))
                .saturating_sub(count(offset_of!(tcp_info, tcpi_bytes_retrans))),
            has_unacked: word(offset_of!(tcp_info, tcpi_unacked)) > Some(0),
            send_queue: response.header.send_queue,
            is_retransmitting: field(offset_of!(tcp_info, tcpi_retransmits)).and_then(<[u8]>::first) > Some(&0),
            sent_ago: age(offset_of!(tcp_info, tcpi_last_data_sent)),
            received_ago: age(offset_of!(tcp_info, tcpi_last_data_recv)),
            acked_ago: age(offset_of!(tcp_info, tcpi_last_ack_recv)),
        }
    }
}

/// One connection, if it is open. A list walks the kernel's whole table, and takes as long as a hundred of these.
pub fn find(local: SocketAddr, remote: SocketAddr) -> io::Result<Option<TcpSocket>> {
    const ANY_COOKIE: [u8; 8] = [0xff; 8];
    let socket_id = SocketId {
        source_address: local.ip(),
        source_port: local.port(),
        destination_address: remote.ip(),
        destination_port: remote.port(),
        interface_id: 0,
        cookie: ANY_COOKIE,
    };
    let (family, states) = (if remote.is_ipv4() { AF_INET } else { AF_INET6 }, StateFlags::all());
    let request = InetRequest { family, protocol: IPPROTO_TCP, extensions: ExtensionFlags::INFO, states, socket_id };
    let mut found = None;
    let result = netlink::request(NETLINK_SOCK_DIAG, SockDiagMessage::InetRequest(request), 0, |reply| {
        if let SockDiagMessage::InetResponse(response) = reply {
            found = Some(TcpSocket::from(&*response));
        }
    });
    super::tolerate(result, &[libc::ENOENT])?;
    Ok(found)
}

fn list(states: StateFlags, remote_port: u16) -> io::Result<Vec<TcpSocket>> {
    let mut sockets = Vec::new();
    for (family, mut socket_id) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
        socket_id.destination_port = remote_port;
        let extensions = if remote_port == 0 { ExtensionFlags::empty() } else { ExtensionFlags::INFO };
        let states = StateFlags::from_bits_retain(states.bits());
        let request = InetRequest { family, protocol: IPPROTO_TCP, extensions, states, socket_id };
        netlink::request(NETLINK_SOCK_DIAG, SockDiagMessage::InetRequest(request), NLM_F_DUMP, |reply| {
            if let SockDiagMessage::InetResponse(response) = reply {
                sockets.push(TcpSocket::from(&*response));
            }
        })?;
    }
    Ok(sockets)
}

pub fn listeners() -> io::Result<Vec<TcpSocket>> {
    list(StateFlags::LISTEN, 0)
}

pub fn established() -> io::Result<Vec<TcpSocket>> {
    list(StateFlags::ESTABLISHED, 0)
}

fn open_states() -> StateFlags {
    StateFlags::all() - StateFlags::LISTEN - StateFlags::TIME_WAIT - StateFlags::SYN_RECV - StateFlags::CLOSE
}

pub fn connected_to(remote: SocketAddr) -> io::Result<Vec<TcpSocket>> {
    let mut sockets = list(open_states(), remote.port())?;
    sockets.retain(|socket| socket.remote == remote);
    Ok(sockets)
}

pub fn connected_to_port(port: u16) -> io::Result<Vec<TcpSocket>> {
    list(open_states(), port)
}

/// The connections that have either end at `ip`.
pub fn connections_of(ip: IpAddr) -> io::Result<Vec<TcpSocket>> {
    let mut sockets = list(open_states(), 0)?;
    sockets.retain(|socket| socket.local.ip() == ip || socket.remote.ip() == ip);
    Ok(sockets)
}
