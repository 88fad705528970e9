//! Opening the TCP connection to a router, and finding out what this node is on it.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use lb_floating::bgp::{Identity, Problem, router_id_for};
use secrecy::ExposeSecret;
use socket2::SockRef;
use tokio::{
    net::{TcpSocket, TcpStream},
    time::timeout,
};

use super::{Neighbour, password};
use crate::sys::{address::NodeAddress, direct, network, raw};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// This is the class for network control, which switches drop last.
const TRAFFIC_CLASS: u32 = 0xc0;

pub fn new_socket(neighbour: &Neighbour) -> Result<TcpSocket, String> {
    let peer = &neighbour.peer;
    let open = || {
        let socket = direct::ordinary_socket(peer.address)?;
        let (options, hops) = (SockRef::from(&socket), if neighbour.must_be_adjacent() { 1 } else { 255 });
        options.set_tcp_nodelay(true)?;
        if peer.address.is_ipv4() {
            options.set_ttl_v4(hops).and(options.set_tos_v4(TRAFFIC_CLASS))?;
        } else {
            options.set_unicast_hops_v6(hops).and(options.set_tclass_v6(TRAFFIC_CLASS))?;
        }
        io::Result::Ok(socket)
    };
    let socket = open().map_err(|error| format!("cannot open a socket: {error}"))?;
    if let Some(source) = peer.source {
        socket
            .bind(SocketAddr::new(source, 0))
            .map_err(|error| format!("cannot use {source} as the source: {error}"))?;
    }
    // It is read for each attempt, so that a corrected file needs no restart.
    if let Some(path) = &peer.password_file {
        raw::set_md5_key(&socket, peer.address, password::read(path)?.expose_secret())
            .map_err(|error| format!("the kernel does not sign TCP with MD5: {error}"))?;
    }
    Ok(socket)
}

pub fn identify(own: IpAddr, router_id: Option<Ipv4Addr>) -> io::Result<Identity> {
    let mut addresses = NodeAddress::all()?;
    let ifindex = addresses.iter().find(|address| address.ip == own).map(|address| address.ifindex);
    addresses.sort_by_key(|address| (address.ip != own, Some(address.ifindex) != ifindex, !address.has_subnet));
    let beside = addresses.iter().filter(|address| Some(address.ifindex) == ifindex).map(|address| address.ip);
    let next_hops = std::iter::once(own).chain(beside).collect();
    let router_id = router_id.unwrap_or_else(|| router_id_for(own));
    Ok(Identity { router_id, next_hops })
}

pub async fn connect(socket: TcpSocket, neighbour: Neighbour) -> Result<(TcpStream, Identity), Problem> {
    let peer = &neighbour.peer;
    let is_too_far = || neighbour.must_be_adjacent() && network::is_behind_gateway(peer.address.ip()).unwrap_or(false);
    let stream = match timeout(CONNECT_TIMEOUT, socket.connect(peer.address)).await {
        Ok(Ok(stream)) => stream,
        Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => return Err(Problem::Refused),
        _ if is_too_far() => return Err(Problem::NotAdjacent),
        Ok(Err(error)) => return Err(Problem::CannotConnect(format!("cannot connect: {error}"))),
        Err(_) => return Err(Problem::NoAnswer { has_password: peer.password_file.is_some() }),
    };
    match stream.local_addr().and_then(|own| identify(own.ip(), neighbour.router_id)) {
        Ok(identity) => Ok((stream, identity)),
        Err(error) => Err(Problem::CannotConnect(format!("cannot list the node's addresses: {error}"))),
    }
}
