//! A probe that stops at the SYN-ACK.
//!
//! The handshake's last ACK is held back and a RST sent instead, so the apiserver never accepts the connection and logs
//! no TLS error. The kernel holds that ACK for 200 ms, so the socket must be closed sooner.

use std::{io, net::SocketAddr, time::Duration};

use socket2::{SockRef, Socket};
use tokio::time::timeout;

use crate::sys::direct;

/// This ends before the kernel would send the SYN again, so that an answer belongs to the time of the probe.
const TIMEOUT: Duration = Duration::from_millis(950);

pub fn never_finish_handshake(socket: &Socket) -> io::Result<()> {
    socket.set_tcp_quickack(false)?;
    socket.set_linger(Some(Duration::ZERO))
}

/// Sends one SYN. Returns whether it was accepted or refused, or None for silence.
pub async fn probe(address: SocketAddr) -> Option<bool> {
    let socket = direct::socket(address).ok()?;
    never_finish_handshake(&SockRef::from(&socket)).ok()?;
    match timeout(TIMEOUT, socket.connect(address)).await.ok()? {
        Ok(_) => Some(true),
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Some(false),
        Err(_) => None,
    }
}
