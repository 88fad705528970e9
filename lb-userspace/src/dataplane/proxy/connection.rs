//! One client's connection: finding it a backend, relaying, and noticing when that backend falls silent.

use std::{
    convert::Infallible,
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use lb_core::backends::pool::Event;
use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::Notify,
    time::{Instant, sleep},
};

use super::{
    progress::Progress,
    relay::{relay, release_pipes},
    table::Shared,
};
use crate::sys::{
    self,
    raw::{register, tcp_info},
};

/// How long a connect has before the next backend is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
const BOTH_WAYS: Interest = Interest::READABLE.add(Interest::WRITABLE);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// Every socket ends with a RST unless both directions finish cleanly, so that neither side takes a failure, a reset
/// or a stop of the agent for the end of the stream.
pub fn configure(socket: &Socket) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    socket.set_linger(Some(Duration::ZERO))
}

/// Keepalives find a vanished peer; they end no idle connection.
pub fn keep_alive(socket: &Socket) -> io::Result<()> {
    let (after, every) = (Duration::from_secs(60), Duration::from_secs(30));
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(after).with_interval(every).with_retries(30))
}

/// Takes the connection out of the table however its task ends.
pub struct Registration {
    pub shared: Arc<Shared>,
    pub id: u64,
    pub from_lan: bool,
    pub progress: Arc<Progress>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut table = self.shared.table();
        table.close(self.id);
        if table.connections.is_empty() {
            release_pipes();
        }
    }
}

pub async fn serve(client: Socket, registration: Registration) -> io::Result<()> {
    // The client is registered first, so that one wait brings both its first bytes and the backend's answer.
    let client = register(client, BOTH_WAYS)?;
    // The future is boxed, so that the task of an established connection does not keep the room that connecting needs.
    let (backend, upstream) = Box::pin(connect(&registration)).await?;
    let Registration { shared, progress, .. } = &registration;
    let client_has_finished = AtomicBool::new(false);
    let from_backend = async {
        let result = relay(&upstream, &client, |bytes| progress.record_received(bytes)).await;
        // The backend has ended the connection first. The client may keep its own side open for a long time.
        if progress.is_unanswered() && !client_has_finished.load(Relaxed) {
            shared.report(backend, Event::ConnectionFailed);
        }
        result
    };
    let from_client = async {
        let result = relay(&client, &upstream, |bytes| progress.record_sent(bytes)).await;
        client_has_finished.store(true, Relaxed);
        result
    };
    let result = tokio::select! {
        biased;
        result = async { tokio::try_join!(biased; from_backend, from_client) } => result.map(drop),
        Err(error) = watch_retransmissions(shared, backend, upstream.get_ref(), progress) => Err(error),
        Err(error) = send_keepalives(upstream.get_ref(), &progress.send_keepalive) => Err(error),
    };
    if let Some(evidence) = progress.evidence() {
        shared.report(backend, evidence);
    }
    result?;
    client.get_ref().set_linger(None)?;
    upstream.get_ref().set_linger(None)
}

async fn dial(backend: SocketAddr) -> io::Result<AsyncFd<Socket>> {
    let socket = Socket::new(Domain::for_address(backend), Type::STREAM.nonblocking(), None)?;
    sys::direct::exempt(&socket);
    let started = socket.connect(&backend.into());
    sys::tolerate(started, &[libc::EINPROGRESS])?;
    configure(&socket)?;
    let socket = register(socket, BOTH_WAYS)?;
    if socket.writable().await?.ready().is_write_closed() {
        return Err(socket.get_ref().take_error()?.unwrap_or(io::ErrorKind::ConnectionReset.into()));
    }
    Ok(socket)
}

async fn connect(registration: &Registration) -> io::Result<(SocketAddr, AsyncFd<Socket>)> {
    let Registration { shared, id, from_lan, .. } = registration;
    let give_up = Instant::now() + CONNECT_TIMEOUT;
    let (mut tried, mut attempts) = (Vec::new(), FuturesUnordered::new());
    while Instant::now() < give_up {
        let next = {
            let mut table = shared.table();
            let next = table.choose(&tried, !attempts.is_empty(), *from_lan);
            if next.is_some() {
                table.assign(*id, next);
                table.steered += u64::from(!tried.is_empty());
            }
            next
        };
        if let Some(backend) = next {
            tried.push(backend);
            attempts.push(async move { (backend, dial(backend).await) });
        }
        match tokio::time::timeout(HEAD_START, attempts.next()).await {
            Ok(Some((backend, Ok(socket)))) => {
                let source = socket.get_ref().local_addr()?.as_socket();
                let mut table = shared.table();
                table.assign(*id, Some(backend));
                table.connections.entry(*id).and_modify(|connection| connection.source = source);
                return Ok((backend, socket));
            }
            // Running out of descriptors is our trouble, not the backend's.
            Ok(Some((_, Err(error)))) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                return Err(error);
            }
            Ok(Some((backend, Err(_)))) => shared.report(backend, Event::ConnectionFailed),
            Ok(None) => break,
            Err(_) => {
                if let Some(slow) = next {
                    shared.report(slow, Event::ConnectionTrouble);
                }
            }
        }
    }
    shared.table().no_backend += 1;
    Err(io::ErrorKind::ConnectionRefused.into())
}

async fn send_keepalives(socket: &Socket, asked: &Notify) -> io::Result<Infallible> {
    const SHORTEST_IDLE_TIME: Duration = Duration::from_secs(1);
    loop {
        asked.notified().await;
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(SHORTEST_IDLE_TIME))?;
        sleep(2 * SHORTEST_IDLE_TIME).await;
        keep_alive(socket)?;
    }
}

/// Does for the proxy what `sockops` does for the socket dataplane: reports a retransmission to a quiet backend. It
/// looks only while bytes are unacknowledged, so an idle connection costs nothing.
async fn watch_retransmissions(
    shared: &Shared,
    backend: SocketAddr,
    socket: &Socket,
    progress: &Progress,
) -> io::Result<Infallible> {
    let (mut reported, mut kept_alive) = (0, false);
    loop {
        progress.wrote.notified().await;
        let mut pause = Duration::from_millis(150);
        loop {
            sleep(pause).await;
            // It takes four system calls, which are kept out of the way of the first request.
            if !std::mem::replace(&mut kept_alive, true) {
                keep_alive(socket)?;
            }
            let info = tcp_info(socket)?;
            let resent = std::mem::replace(&mut reported, info.tcpi_total_retrans) != info.tcpi_total_retrans;
            // The acknowledgements include the SYN.
            let unacknowledged = (progress.counts().0 + 1).saturating_sub(info.tcpi_bytes_acked);
            progress.unacknowledged.store(unacknowledged.try_into().unwrap_or(u32::MAX), Relaxed);
            if info.tcpi_unacked == 0 {
                break;
            }
            if resent && info.tcpi_last_ack_recv >= 100 {
                shared.report(backend, Event::ConnectionTrouble);
            }
            pause = Duration::from_millis(if info.tcpi_retransmits > 0 { 500 } else { 15 });
        }
    }
}
