//! The connections to an intercepted endpoint that no hook saw begin: finding them, and resetting one. It all blocks.

use std::{
    io::Read,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};
use lb_common::Tuple;
use lb_core::{
    frontends::endpoint::{Connection, Progress},
    model::Dataplane,
};
use socket2::{Domain, SockFilter, Socket, Type};

use super::samples::sample;
use crate::{
    dataplane::{
        ebpf::maps::Flows,
        environment::Environment,
        inject::{Injector, Segment},
        netfilter::Untracked,
    },
    host::{cgroup::Cgroup, own},
    sys::{
        conntrack,
        diag::{self, TcpSocket},
        raw,
    },
};

const STUCK_AFTER: Duration = Duration::from_secs(3);
const ANSWER_TIMEOUT: Duration = Duration::from_millis(200);

/// Leaves out the agent's own connections, those that a dataplane carries, and those of clients that the hook misses.
pub fn list(endpoint: SocketAddr, environment: &Environment) -> Result<Vec<Connection>> {
    let sockets = diag::connected_to(endpoint).context("cannot list sockets, which needs the module tcp_diag")?;
    // Netfilter intercepts on nodes without cgroup v2 too.
    let cgroup = Cgroup::open(environment.config.cgroup.as_deref()).ok();
    let (own, covered, bypassed) = (
        own::socket_inodes()?,
        cgroup.as_ref().and_then(Cgroup::ids_below),
        environment.inspector.views().bypassed.clone(),
    );
    // What a person runs in a login session, such as `kubectl exec`, would not connect again.
    let of_people = cgroup.and_then(|cgroup| Cgroup::open(Some(&cgroup.path.join("user.slice"))).ok()?.ids_below());
    let is_exempt = |socket: &TcpSocket| {
        socket.mark != 0
            || bypassed.as_ref().is_some_and(|bypassed| bypassed.get(&socket.cookie, 0).is_ok())
            || of_people.as_ref().zip(socket.cgroup_id).is_some_and(|(of_people, id)| of_people.contains(&id))
    };
    let tables = Dataplane::EBPF.map(|dataplane| environment.inspector.maps_with_connections(dataplane)).concat();
    let is_carried = |socket: &TcpSocket| {
        environment.inspector.netfilter().carries(socket.local, endpoint)
            || tables.iter().any(|maps| match &maps.flows {
                Flows::Socket(flows) => flows.get(&socket.cookie).is_some(),
                Flows::Packet { flows, .. } => flows
                    .get(&Tuple { src: socket.local.into(), dst: endpoint.into() })
                    .is_some_and(|flow| flow.is_translated()),
            })
    };
    let is_preexisting = |socket: &&TcpSocket| {
        let is_covered = covered.as_ref().zip(socket.cgroup_id).is_none_or(|(covered, id)| covered.contains(&id));
        // A socket that its process has closed has no inode.
        socket.inode != 0 && !own.contains(&socket.inode) && is_covered && !is_carried(socket)
    };
    Ok(sockets.iter().filter(is_preexisting).map(|socket| describe(socket, is_exempt(socket))).collect())
}

fn describe(socket: &TcpSocket, is_exempt: bool) -> Connection {
    let progress = if socket.connecting {
        Progress::Connecting
    } else if socket.is_retransmitting && socket.acked_ago >= STUCK_AFTER {
        Progress::Stuck
    } else if socket.has_unacked {
        Progress::Sending
    } else {
        Progress::Acknowledged
    };
    Connection { sample: sample(socket), client: socket.local, progress, is_exempt }
}

/// Returns true if the connection has ended.
///
/// Conntrack can be in the way. Where the endpoint is a NAT on this node, it would translate our segments, and does
/// translate the answer. Elsewhere it may call the first segment invalid, which many firewalls drop. Getting past it takes a
/// change to nftables, so that is not tried first.
pub fn reset(endpoint: SocketAddr, client: SocketAddr) -> Result<bool> {
    let as_dialled = (client, endpoint);
    let Ok(Some(after_nat)) = conntrack::after_nat(client, endpoint) else {
        return ask_and_reset(endpoint, client, as_dialled);
    };
    if after_nat == as_dialled && ask_and_reset(endpoint, client, as_dialled)? {
        return Ok(true);
    }
    let _untracked = Untracked::new(endpoint)?;
    ask_and_reset(endpoint, client, after_nat)
}

/// A RST needs the exact sequence number, which no interface of the kernel tells. A client that gets a segment which it
/// did not expect says what it does expect, and a packet socket sees that answer leave, from `source` to `server`.
fn ask_and_reset(endpoint: SocketAddr, client: SocketAddr, (source, server): (SocketAddr, SocketAddr)) -> Result<bool> {
    let tap = open_tap(source).context("cannot open a packet socket, which needs the capability NET_RAW")?;
    let mut injector = Injector::default();
    injector.send(endpoint, client, Segment::Keepalive { seq: fastrand::u32(..), ack: fastrand::u32(..) })?;
    let (started, mut packet) = (Instant::now(), [0; 128]);
    while started.elapsed() < ANSWER_TIMEOUT {
        let Ok(len) = (&tap).read(&mut packet) else { continue };
        let Some(seq) = acknowledgement(&packet[..len], source, server) else { continue };
        injector.send(endpoint, client, Segment::Reset { seq })?;
        if diag::find(client, endpoint)?.is_none() {
            return Ok(true);
        }
    }
    Ok(diag::find(client, endpoint)?.is_none())
}

/// A socket that gets, from every interface, the packets that may be TCP from the client's port.
fn open_tap(client: SocketAddr) -> std::io::Result<Socket> {
    const LOAD_HEADER_LENGTH: u16 = 0xb1;
    const LOAD_CONSTANT: u16 = 0x01;
    const LOAD_HALF_WORD_AFTER: u16 = 0x48;
    const JUMP_IF_EQUAL: u16 = 0x15;
    const RETURN: u16 = 0x06;
    let (load, operand) = if client.is_ipv4() { (LOAD_HEADER_LENGTH, 0) } else { (LOAD_CONSTANT, 40) };
    let tap = Socket::new(Domain::PACKET, Type::DGRAM, None)?;
    tap.attach_filter(&[
        SockFilter::new(load, 0, 0, operand),
        SockFilter::new(LOAD_HALF_WORD_AFTER, 0, 0, 0),
        SockFilter::new(JUMP_IF_EQUAL, 0, 1, client.port().into()),
        SockFilter::new(RETURN, 0, 0, u32::MAX),
        SockFilter::new(RETURN, 0, 0, 0),
    ])?;
    tap.set_read_timeout(Some(ANSWER_TIMEOUT / 4))?;
    raw::bind_to_link(&tap, 0, libc::ETH_P_ALL as u16)?;
    Ok(tap)
}

/// The acknowledgement in a segment that the client sent. The node may have translated one of the two addresses.
fn acknowledgement(packet: &[u8], client: SocketAddr, endpoint: SocketAddr) -> Option<u32> {
    let packet = LaxSlicedPacket::from_ip(packet).ok()?;
    let (from, to): (IpAddr, IpAddr) = match packet.net? {
        LaxNetSlice::Ipv4(ip) => (ip.header().source_addr().into(), ip.header().destination_addr().into()),
        LaxNetSlice::Ipv6(ip) => (ip.header().source_addr().into(), ip.header().destination_addr().into()),
        _ => return None,
    };
    let TransportSlice::Tcp(tcp) = packet.transport? else { return None };
    let is_clients = tcp.source_port() == client.port() && (from == client.ip() || to == endpoint.ip());
    (is_clients && tcp.ack()).then(|| tcp.acknowledgment_number())
}
