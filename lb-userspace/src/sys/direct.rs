//! The agent's own connections. They reach the address that they dial, also where the connect hook intercepts it.

use std::{io, net::SocketAddr};

use lb_common::DIRECT_PRIORITY;
use socket2::{SockRef, Socket};
use tokio::net::{TcpSocket, TcpStream};

/// This needs the capability NET_ADMIN, and a process without that has put nothing on the hook.
pub fn exempt(socket: &Socket) {
    let _ = socket.set_priority(DIRECT_PRIORITY);
}

/// A socket like any client's, which the hook may take.
pub fn ordinary_socket(address: SocketAddr) -> io::Result<TcpSocket> {
    if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }
}

pub fn socket(address: SocketAddr) -> io::Result<TcpSocket> {
    ordinary_socket(address).inspect(|socket| exempt(&SockRef::from(socket)))
}

pub async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    socket(address)?.connect(address).await
}
