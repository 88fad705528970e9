//! Bringing a VIP's connections to the proxy, by putting its address on the node.

use std::{io, net::IpAddr};

use crate::{
    dataplane::inject::{Injector, Segment},
    sys::{address::VipAddress, diag, network},
};

pub fn add(ip: IpAddr) -> io::Result<()> {
    if !network::is_local(ip)? {
        VipAddress { ip }.add(None)?;
        wake_host_clients(ip);
    }
    Ok(())
}

/// The packet dataplane resets its own connections, unless its flow table cannot be read. A client answers a stray ACK,
/// however, and now that the address is on the node, the kernel answers that with a RST.
fn wake_host_clients(vip: IpAddr) {
    let mut injector = Injector::default();
    for socket in diag::connections_of(vip).unwrap_or_default().iter().filter(|socket| socket.local.ip() != vip) {
        let _ = injector.send(socket.remote, socket.local, Segment::Keepalive { seq: 0, ack: 0 });
    }
}
