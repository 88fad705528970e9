//! Announcing the floating VIP on a layer 2 network, by ARP or IPv6 neighbour discovery.

mod frames;
mod peers;
mod socket;

use std::{net::SocketAddr, time::Duration};

use lb_core::election::Mac;
use tokio::time::timeout;

pub use self::{
    frames::{Incoming, Outgoing, Peer},
    peers::Peers,
    socket::LanSocket,
};
use crate::sys::address::Lan;

/// The MAC address that answers for `vip`, if any does within a second.
pub async fn who_has(vip: SocketAddr, lan: Lan) -> Result<Option<Mac>, String> {
    let socket = LanSocket::open(vip, lan)?;
    for _ in 0..5 {
        socket
            .send(Outgoing::Probe { as_eligible: false })
            .map_err(|error| format!("cannot send on {}: {error}", socket.lan.name))?;
        let answer = async {
            loop {
                if let Incoming::Answered(mac) | Incoming::Announced(mac) = socket.recv().await {
                    return mac;
                }
            }
        };
        if let Ok(mac) = timeout(Duration::from_millis(200), answer).await {
            return Ok(Some(mac));
        }
    }
    Ok(None)
}
