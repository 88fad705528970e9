//! The proxy dataplane, for any VIP that the kernel will not let eBPF serve. It has a thread of its own, so that
//! neither a large transfer nor the agent's housekeeping holds up the other.

mod connection;
mod relay;
pub mod table;

use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::Duration,
};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};
use tokio::{
    io::Interest,
    runtime,
    sync::oneshot,
    task::{AbortHandle, JoinHandle},
    time::{Instant, sleep},
};
use tracing::warn;

use self::{connection::Registration, table::Table};
use super::{Signal, Signals, Whose};
use crate::sys::raw::register;

/// Sixteen times what a busy node holds.
const CONNECTION_LIMIT: u64 = 16_384;
/// Descriptors kept back for probes, pipes and the control socket.
const RESERVED_DESCRIPTORS: u64 = 256;
const BIND_EVERY: Duration = Duration::from_millis(25);

pub struct Shared {
    table: Mutex<Table>,
    floating: Option<SocketAddr>,
    signals: Signals,
    next_id: AtomicU64,
    pub limit: u64,
}

impl Shared {
    pub fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn trouble(&self, backend: SocketAddr) {
        if self.table().mark(backend) {
            (self.signals)(Signal::Trouble(backend));
        }
    }
}

pub struct Proxy {
    pub shared: Arc<Shared>,
    runtime: runtime::Handle,
    listeners: BTreeMap<SocketAddr, JoinHandle<()>>,
    thread: Option<(oneshot::Sender<()>, thread::JoinHandle<()>)>,
}

impl Proxy {
    pub fn start(signals: Signals, floating: Option<SocketAddr>) -> io::Result<Self> {
        let (_, descriptors) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, descriptors, descriptors)?;
        let limit = CONNECTION_LIMIT.min(descriptors.saturating_sub(RESERVED_DESCRIPTORS) / 2);
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new().name("proxy".into()).spawn(move || drop(runtime.block_on(stopped)))?;
        let shared = Arc::new(Shared { table: Mutex::default(), floating, signals, next_id: AtomicU64::new(0), limit });
        Ok(Self { shared, runtime: handle, listeners: BTreeMap::new(), thread: Some((stop, thread)) })
    }

    /// The port is bound before this returns, so that the caller may then take eBPF out of the path without a gap.
    pub fn listen(&mut self, vip: SocketAddr) {
        self.listeners.entry(vip).or_insert_with(|| {
            let first = bind(vip);
            self.shared.table().listening.insert(vip, first.as_ref().map(drop).map_err(io::Error::kind));
            self.runtime.spawn(listen(vip, first.ok(), self.shared.clone()))
        });
    }

    /// The ports are free when this returns. Connections that were accepted on them go on.
    pub fn close_others(&mut self, kept: &[SocketAddr]) {
        for (vip, listener) in self.listeners.extract_if(.., |vip, _| !kept.contains(vip)) {
            listener.abort();
            while !listener.is_finished() {
                thread::sleep(Duration::from_micros(100));
            }
            self.shared.table().listening.remove(&vip);
        }
    }

    /// Sends clients a RST, and says how many.
    pub fn reset(&self, whose: Whose) -> u64 {
        let tasks = self.shared.table().tasks(|vip, backend| match whose {
            Whose::Backend(failed) => backend == failed,
            Whose::Floating => Some(vip) == self.shared.floating,
        });
        tasks.iter().for_each(AbortHandle::abort);
        tasks.len() as u64
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

fn bind(vip: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(vip), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    // A floating VIP comes and goes under its listener.
    match vip.ip() {
        ip if ip.is_loopback() => {}
        IpAddr::V4(_) => socket.set_freebind_v4(true)?,
        IpAddr::V6(_) => socket.set_freebind_v6(true)?,
    }
    // Accepted sockets inherit these options.
    connection::configure(&socket)?;
    connection::keep_alive(&socket)?;
    socket.bind(&vip.into())?;
    socket.listen(4096)?;
    Ok(socket)
}

async fn listen(vip: SocketAddr, mut bound: Option<Socket>, shared: Arc<Shared>) {
    let listener = loop {
        if let Some(listener) = bound.and_then(|socket| register(socket, Interest::READABLE).ok()) {
            break listener;
        }
        sleep(BIND_EVERY).await;
        let result = bind(vip);
        let state = result.as_ref().map(drop).map_err(io::Error::kind);
        if shared.table().listening.insert(vip, state) != Some(state) {
            (shared.signals)(Signal::Changed);
        }
        bound = result.ok();
    };
    let mut warned: Option<Instant> = None;
    loop {
        let accept = |listener: &Socket| listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
        let Ok((socket, client)) = listener.async_io(Interest::READABLE, accept).await else {
            // Out of descriptors or memory. Connections that end will free some.
            sleep(Duration::from_millis(10)).await;
            continue;
        };
        let mut table = shared.table();
        if table.connections.len() as u64 >= shared.limit {
            table.refused_at_limit += 1;
            if warned.is_none_or(|at| at.elapsed() > Duration::from_secs(60)) {
                warned = Some(Instant::now());
                warn!("the proxy is at its limit of {} connections, and refuses more until some end", shared.limit);
            }
            continue;
        }
        let id = shared.next_id.fetch_add(1, Ordering::Relaxed);
        let task = tokio::spawn(connection::serve(
            socket,
            Registration { shared: shared.clone(), id, from_lan: shared.floating == Some(vip) },
        ));
        table.open(id, client.as_socket().unwrap_or(vip), vip, task.abort_handle());
    }
}
