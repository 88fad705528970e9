//! A real connect through a VIP, and the check that our own dataplane is what carried it.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use lb_common::{CounterKind, Tuple};
use lb_core::{
    frontends::vip::{Depth, SelfTest, SelfTestOutcome},
    model::{Dataplane, address::covers},
};
use nix::errno::Errno;
use socket2::SockRef;
use tokio::{
    net::{TcpSocket, TcpStream},
    time::{sleep, timeout},
};

use super::{ebpf::maps::Flows, inspect::Inspector};
use crate::{
    host::own::OwnObjects,
    kube::tls,
    probe::syn,
    sys::{direct, thread::blocking},
};

/// There are enough connects that loss is not taken for a broken path, and they end soon enough to fall back within 2 s.
const CONNECTS: u16 = 6;
const SPACING: Duration = Duration::from_millis(200);

enum ConnectFailure {
    /// No socket could be set up, which says nothing about the path.
    NoSocket,
    Failed(io::Error),
    /// The connect succeeded, but our dataplane has no record of it.
    NotOurs,
}

pub async fn run(test: &SelfTest, inspector: &Inspector, own: OwnObjects) -> SelfTestOutcome {
    let all_accept = || async {
        join_all(test.backends.iter().copied().map(syn::probe)).await.iter().all(|&answer| answer == Some(true))
    };
    // The backends must accept both during the failure and after it, or it may have been theirs.
    let accept_meanwhile = async {
        sleep(SPACING).await;
        Ok(all_accept().await)
    };
    let overflows_before = overflows(test.dataplane, inspector);
    // A success is turned into an error, because that ends the join at once.
    let failure = async { first_success(test, inspector).await.map_or_else(Ok, Err) };
    let (failure, accepted_meanwhile) = match tokio::try_join!(failure, accept_meanwhile) {
        Ok(both) => both,
        Err(_) if test.depth == Depth::Syn => return SelfTestOutcome::Passed,
        Err(stream) => {
            return match tls::certificates(stream).await {
                Err(error) if tls::incompatibility(&error).is_none() => SelfTestOutcome::Inconclusive,
                // A server that turns our TLS down has heard us through the path all the same.
                _ => SelfTestOutcome::Passed,
            };
        }
    };
    if test.dataplane != Dataplane::Socket && overflows(test.dataplane, inspector) > overflows_before {
        return SelfTestOutcome::TableFull;
    }
    let target = test.target;
    let why = match failure {
        ConnectFailure::NoSocket => return SelfTestOutcome::Inconclusive,
        ConnectFailure::NotOurs => format!("self-test failed: something else answered on {target}"),
        ConnectFailure::Failed(error) => {
            let errno = Errno::from_raw(error.raw_os_error().unwrap_or_default());
            format!("self-test failed with {errno:?}: cannot connect to {target}: {error}")
        }
    };
    // A listener that the lifecycle has not yet heard of wins a loopback VIP by design.
    let listeners = blocking(move || Ok(own.foreign_listeners()?)).await.unwrap_or_default();
    let is_shadowed = target.ip().is_loopback()
        && test.dataplane == Dataplane::Socket
        && listeners.keys().any(|&bound| covers(bound, target));
    if !is_shadowed && accepted_meanwhile && all_accept().await {
        SelfTestOutcome::Broken(why)
    } else {
        SelfTestOutcome::Inconclusive
    }
}

fn overflows(dataplane: Dataplane, inspector: &Inspector) -> u64 {
    match dataplane {
        Dataplane::Proxy => inspector.proxy().map_or(0, |proxy| proxy.table().refused_at_limit),
        _ => inspector.maps(dataplane).map_or(0, |maps| maps.count(CounterKind::TableFull)),
    }
}

async fn first_success(test: &SelfTest, inspector: &Inspector) -> Result<TcpStream, ConnectFailure> {
    let attempt = |index: u16| async move {
        sleep(SPACING * index.into()).await;
        connect(test, inspector).await
    };
    let mut attempts: FuturesUnordered<_> = (0..CONNECTS).map(attempt).collect();
    let mut failure = ConnectFailure::Failed(io::Error::from_raw_os_error(libc::ETIMEDOUT));
    let first = async {
        while let Some(result) = attempts.next().await {
            match result {
                Ok(stream) => return Some(stream),
                Err(ConnectFailure::NoSocket) => {
                    failure = ConnectFailure::NoSocket;
                    break;
                }
                Err(other) => failure = other,
            }
        }
        None
    };
    timeout(SPACING * CONNECTS.into(), first).await.ok().flatten().ok_or(failure)
}

fn new_socket(test: &SelfTest) -> io::Result<TcpSocket> {
    let socket = if test.is_of_endpoint { direct::ordinary_socket(test.target) } else { direct::socket(test.target) }?;
    // The proxy must accept a connection to know of it. It then tells the test, and connects to no backend.
    if test.depth == Depth::Syn && test.dataplane != Dataplane::Proxy {
        syn::never_finish_handshake(&SockRef::from(&socket))?;
    }
    if test.dataplane == Dataplane::Proxy {
        let any: IpAddr =
            if test.target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        socket.bind(SocketAddr::new(any, 0))?;
    }
    Ok(socket)
}

async fn connect(test: &SelfTest, inspector: &Inspector) -> Result<TcpStream, ConnectFailure> {
    let socket = new_socket(test).map_err(|_| ConnectFailure::NoSocket)?;
    if test.dataplane == Dataplane::Proxy {
        let port = socket.local_addr().map_err(|_| ConnectFailure::NoSocket)?.port();
        let accepted = inspector.proxy().ok_or(ConnectFailure::NoSocket)?.table().expect_self_test(port, test.depth);
        let stream = socket.connect(test.target).await.map_err(ConnectFailure::Failed)?;
        return timeout(SPACING * 2, accepted).await.map(|_| stream).map_err(|_| ConnectFailure::NotOurs);
    }
    let overflows_before = overflows(test.dataplane, inspector);
    let stream = socket.connect(test.target).await.map_err(ConnectFailure::Failed)?;
    let is_recorded = match inspector.maps(test.dataplane).as_ref().map(|maps| &maps.flows) {
        Some(Flows::Socket(flows)) => {
            // With its table full, the hook redirects a connect without recording it.
            SockRef::from(&stream).cookie().is_ok_and(|cookie| flows.get(&cookie).is_some())
                || overflows(test.dataplane, inspector) > overflows_before
        }
        Some(Flows::Packet { flows, .. }) => stream.local_addr().is_ok_and(|client| {
            flows.get(&Tuple { src: client.into(), dst: test.target.into() }).is_some_and(|flow| flow.is_translated())
        }),
        None => false,
    };
    if is_recorded { Ok(stream) } else { Err(ConnectFailure::NotOurs) }
}
