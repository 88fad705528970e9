//! Asking backends how they are.

pub mod sentinel;
pub mod tls;

use std::{io, net::SocketAddr, time::Duration};

use tokio::{net::TcpSocket, time::timeout};

/// Ends before the kernel would send the SYN again, so that an answer belongs to the time of the knock.
const KNOCK_TIMEOUT: Duration = Duration::from_millis(950);

pub fn socket_for(address: SocketAddr) -> io::Result<TcpSocket> {
    if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }
}

/// Sends one SYN, and says whether it was accepted or refused, or None for silence.
///
/// The handshake's last ACK is held back and a RST sent instead, so the apiserver never accepts the connection and
/// logs no TLS error.
pub async fn knock(address: SocketAddr) -> Option<bool> {
    let socket = socket_for(address).ok()?;
    let options = socket2::SockRef::from(&socket);
    options.set_tcp_quickack(false).and_then(|()| options.set_linger(Some(Duration::ZERO))).ok()?;
    match timeout(KNOCK_TIMEOUT, socket.connect(address)).await.ok()? {
        Ok(_) => Some(true),
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Some(false),
        Err(_) => None,
    }
}
