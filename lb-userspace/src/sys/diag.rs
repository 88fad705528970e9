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
    pub connecting: bool,
    pub bytes_received: u64,
    /// How long ago the peer last sent data or an acknowledgement.
    pub quiet: Duration,
}

impl From<&InetResponse> for TcpSocket {
    fn from(response: &InetResponse) -> Self {
        // `tcp_info` grows with each kernel, so the reply may be shorter or longer than libc's struct.
        const LAST_DATA_RECV: usize = offset_of!(libc::tcp_info, tcpi_last_data_recv);
        const LAST_ACK_RECV: usize = offset_of!(libc::tcp_info, tcpi_last_ack_recv);
        const BYTES_RECEIVED: usize = offset_of!(libc::tcp_info, tcpi_bytes_received);
        let info = response.nlas.iter().find_map(|nla| if let Nla::TcpInfo(info) = nla { Some(info) } else { None });
        let field = |offset| info.and_then(|info| info.get(offset..));
        let millis = |offset| field(offset).and_then(<[u8]>::first_chunk).map_or(u32::MAX, |b| u32::from_ne_bytes(*b));
        let id = &response.header.socket_id;
        Self {
            local: SocketAddr::new(id.source_address.to_canonical(), id.source_port),
            remote: SocketAddr::new(id.destination_address.to_canonical(), id.destination_port),
            cookie: u64::from_ne_bytes(id.cookie),
            inode: response.header.inode,
            connecting: response.header.state == TCP_SYN_SENT,
            bytes_received: field(BYTES_RECEIVED).and_then(<[u8]>::first_chunk).map_or(0, |b| u64::from_ne_bytes(*b)),
            quiet: Duration::from_millis(millis(LAST_DATA_RECV).min(millis(LAST_ACK_RECV)).into()),
        }
    }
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

fn open_states() -> StateFlags {
    StateFlags::all() - StateFlags::LISTEN - StateFlags::TIME_WAIT - StateFlags::SYN_RECV - StateFlags::CLOSE
}

pub fn connected_to(remote: SocketAddr) -> io::Result<Vec<TcpSocket>> {
    let mut sockets = list(open_states(), remote.port())?;
    sockets.retain(|socket| socket.remote == remote);
    Ok(sockets)
}

/// The connections that have either end at `ip`.
pub fn connections_of(ip: IpAddr) -> io::Result<Vec<TcpSocket>> {
    let mut sockets = list(open_states(), 0)?;
    sockets.retain(|socket| socket.local.ip() == ip || socket.remote.ip() == ip);
    Ok(sockets)
}
