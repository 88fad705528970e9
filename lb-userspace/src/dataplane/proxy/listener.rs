//! One of the proxy's ports.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use lb_core::{
    frontends::vip::{Depth, Event},
    model::Dataplane,
};
use socket2::{Domain, Socket, Type};
use tokio::{
    io::Interest,
    runtime,
    sync::oneshot,
    task::yield_now,
    time::{Instant, sleep},
};
use tracing::warn;

use super::{
    connection::{self, Registration},
    table::Shared,
};
use crate::{dataplane::worker::DataplaneReport, host::own::OwnObjects, sys::raw::register};

const BIND_RETRY_INTERVAL: Duration = Duration::from_millis(25);
/// Tokio wakes its own thread, by a system call, for each new timer that ends before all others. While connections
/// arrive, one of this length is kept ahead of theirs.
const FIRST_TIMER: Duration = Duration::from_millis(100);
const LIMIT_WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// Dropping it frees the port, and blocks until then. The connections that were accepted on it go on.
pub struct Listener {
    running: Option<(oneshot::Sender<()>, oneshot::Receiver<()>)>,
}

impl Listener {
    /// The first attempt to bind is made before this returns. If it fails, more follow in the background.
    pub fn start(vip: SocketAddr, shared: Arc<Shared>, own: OwnObjects, runtime: &runtime::Handle) -> Self {
        let ((stop, stopped), (done, finished)) = (oneshot::channel(), oneshot::channel());
        let mut port = Port { vip, shared, own, cookie: None, warned_at: None };
        let first = port.bind();
        port.record(&first);
        runtime.spawn(async move {
            port.run(first, stopped).await;
            drop(port);
            let _ = done.send(());
        });
        Self { running: Some((stop, finished)) }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some((stop, finished)) = self.running.take() {
            drop(stop);
            let _ = finished.blocking_recv();
        }
    }
}

struct Port {
    vip: SocketAddr,
    shared: Arc<Shared>,
    own: OwnObjects,
    cookie: Option<u64>,
    warned_at: Option<Instant>,
}

impl Drop for Port {
    fn drop(&mut self) {
        self.shared.table().bind_errors.remove(&self.vip);
        self.set_cookie(None);
    }
}

impl Port {
    fn set_cookie(&mut self, cookie: Option<u64>) {
        let listeners = &mut self.own.lock().listeners;
        if let Some(former) = std::mem::replace(&mut self.cookie, cookie) {
            listeners.remove(&former);
        }
        listeners.extend(cookie);
    }

    fn bind(&mut self) -> io::Result<Socket> {
        let socket = Socket::new(Domain::for_address(self.vip), Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        // The address need not be on the node: a floating VIP comes and goes, and any other is added afterwards.
        match self.vip.ip() {
            ip if ip.is_loopback() => {}
            IpAddr::V4(_) => socket.set_freebind_v4(true)?,
            IpAddr::V6(_) => socket.set_freebind_v6(true)?,
        }
        // Accepted sockets inherit these options.
        connection::configure(&socket)?;
        connection::keep_alive(&socket)?;
        socket.bind(&self.vip.into())?;
        self.set_cookie(socket.cookie().ok());
        socket.listen(4096)?;
        Ok(socket)
    }

    /// Returns true if the result differs from the last one.
    fn record(&self, result: &io::Result<Socket>) -> bool {
        let (errors, error) = (&mut self.shared.table().bind_errors, result.as_ref().err().map(io::Error::kind));
        let before = match error {
            Some(error) => errors.insert(self.vip, error),
            None => errors.remove(&self.vip),
        };
        before != error
    }

    async fn run(&mut self, mut bound: io::Result<Socket>, mut stopped: oneshot::Receiver<()>) {
        let listener = loop {
            if let Ok(listener) = bound.and_then(|socket| register(socket, Interest::READABLE)) {
                break listener;
            }
            tokio::select! {
                () = sleep(BIND_RETRY_INTERVAL) => bound = self.bind(),
                _ = &mut stopped => return,
            }
            if self.record(&bound) {
                (self.shared.reporter)(DataplaneReport::Lifecycle(Event::NeedsApply(Dataplane::Proxy)));
            }
        };
        let accept = |listener: &Socket| listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
        let mut first_timer = std::pin::pin!(sleep(Duration::ZERO));
        loop {
            tokio::select! {
                biased;
                _ = &mut stopped => break,
                accepted = listener.async_io(Interest::READABLE, accept) => match accepted {
                    Ok((socket, client)) => {
                        if first_timer.deadline() <= Instant::now() {
                            first_timer.as_mut().reset(Instant::now() + FIRST_TIMER);
                        }
                        self.serve(socket, client.as_socket().unwrap_or(self.vip));
                        // An accept that finds nothing still makes a socket, so this client's dial goes first.
                        yield_now().await;
                    }
                    // The node is out of descriptors or memory. Connections that end will free some.
                    Err(_) => sleep(Duration::from_millis(10)).await,
                },
            }
        }
        // Closing the listener would reset whatever waits in its queue.
        while let Ok((socket, client)) = accept(listener.get_ref()) {
            self.serve(socket, client.as_socket().unwrap_or(self.vip));
        }
    }

    fn serve(&mut self, socket: Socket, client: SocketAddr) {
        let mut table = self.shared.table();
        if table.connections.len() as u64 >= self.shared.limit {
            table.refused_at_limit += 1;
            if self.warned_at.is_none_or(|at| at.elapsed() > LIMIT_WARNING_INTERVAL) {
                self.warned_at = Some(Instant::now());
                warn!(
                    "the proxy is at its limit of {} connections, and refuses more until some end",
                    self.shared.limit
                );
            }
            return;
        }
        if table.confirm_self_test(client, self.vip) == Some(Depth::Syn) {
            // A RST could reach the test before it has seen its connect succeed.
            let _ = socket.set_linger(None);
            return;
        }
        let id = table.next_id();
        let from_lan = self.shared.floating.contains(&self.vip);
        let registration = Registration { shared: self.shared.clone(), id, from_lan, progress: Arc::default() };
        let progress = registration.progress.clone();
        let task = tokio::spawn(connection::serve(socket, registration));
        table.open(id, client, self.vip, task.abort_handle(), progress);
    }
}
