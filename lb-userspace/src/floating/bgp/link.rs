//! Runs the session with one router on a TCP connection.

use std::{future::pending, io, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use lb_floating::bgp::{Action, Event, Identity, Problem, Session};
use socket2::SockRef;
use tokio::{
    net::TcpStream,
    time::{Instant, sleep_until},
};

use super::{
    Neighbour,
    connect::{connect, identify, new_socket},
};

/// A router that sends without end gets this much read after each pause, and so only a little of the processor.
const READ_SIZE: usize = 16 << 10;
const READ_PAUSE: Duration = Duration::from_millis(5);

enum Transport {
    Closed,
    Connecting(BoxFuture<'static, Result<(TcpStream, Identity), Problem>>),
    Open(TcpStream),
}

/// Dropping it withdraws the routes, and ends the session.
pub struct Link {
    pub neighbour: Neighbour,
    pub session: Session,
    transport: Transport,
    cookie: Option<u64>,
    started: Instant,
    read_at: Instant,
}

/// Our messages are so few that the kernel takes each whole, unless the router has long stopped reading.
fn send(stream: &TcpStream, bytes: &[u8]) -> io::Result<()> {
    match SockRef::from(stream).send_with_flags(bytes, libc::MSG_NOSIGNAL)? {
        sent if sent == bytes.len() => Ok(()),
        _ => Err(io::ErrorKind::WouldBlock.into()),
    }
}

impl Link {
    pub fn new(neighbour: Neighbour) -> Self {
        let session = Session::new(neighbour.settings.clone(), fastrand::u64(..));
        Self {
            neighbour,
            session,
            transport: Transport::Closed,
            cookie: None,
            started: Instant::now(),
            read_at: Instant::now(),
        }
    }

    /// The kernel's name for the session's socket.
    pub fn own_cookie(&self) -> Option<u64> {
        self.cookie
    }

    /// The interface may get its address of the other family after the session has come up, or get another.
    pub fn refresh_next_hops(&mut self) {
        let Transport::Open(stream) = &self.transport else { return };
        if let Ok(identity) = stream.local_addr().and_then(|own| identify(own.ip(), None)) {
            self.session.handle_event(Event::NextHops(identity.next_hops), self.started.elapsed());
        }
    }

    fn start_connecting(&mut self) {
        let socket = new_socket(&self.neighbour);
        self.cookie = socket.as_ref().ok().and_then(|socket| SockRef::from(socket).cookie().ok());
        let neighbour = self.neighbour.clone();
        self.transport =
            Transport::Connecting(async { connect(socket.map_err(Problem::CannotConnect)?, neighbour).await }.boxed());
    }

    /// Does whatever is due.
    pub fn advance(&mut self) {
        let (now, mut is_stuck) = (self.started.elapsed(), false);
        for action in self.session.poll(now) {
            match (action, &self.transport) {
                (Action::Connect, _) => self.start_connecting(),
                (Action::Close, _) => self.transport = Transport::Closed,
                // After any other error the next read finds the end, and first the router's reason for it.
                (Action::Send(bytes), Transport::Open(stream)) => {
                    is_stuck |= send(stream, &bytes).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
                }
                (Action::Send(_), _) => {}
            }
        }
        if is_stuck {
            self.session.handle_event(Event::Closed, now);
            self.advance();
        }
    }

    /// Waits for the router or for a timer. Nothing is lost if the future is dropped.
    pub async fn wait(&mut self) {
        let (started, deadline) = (self.started, self.session.deadline());
        tokio::select! {
            biased;
            () = self.next_event() => {}
            () = sleep_until(started + deadline.unwrap_or_default()), if deadline.is_some() => {}
        }
    }

    async fn next_event(&mut self) {
        let mut buffer = Vec::new();
        let event = match &mut self.transport {
            Transport::Closed => pending().await,
            Transport::Connecting(connecting) => match connecting.await {
                Ok((stream, identity)) => {
                    self.transport = Transport::Open(stream);
                    Event::Connected(identity)
                }
                Err(problem) => {
                    self.transport = Transport::Closed;
                    Event::ConnectFailed(problem)
                }
            },
            Transport::Open(stream) => {
                if Instant::now() < self.read_at {
                    sleep_until(self.read_at).await;
                }
                let _ = stream.readable().await;
                buffer.reserve_exact(READ_SIZE);
                match stream.try_read_buf(&mut buffer) {
                    Ok(1..) => {
                        self.read_at = Instant::now() + READ_PAUSE;
                        Event::Received(&buffer)
                    }
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                    Ok(0) | Err(_) => Event::Closed,
                }
            }
        };
        self.session.handle_event(event, self.started.elapsed());
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if let Transport::Open(stream) = &self.transport {
            // If this fails, the router withdraws the routes when the connection ends.
            let _ = send(stream, &self.session.stop(self.started.elapsed()));
        }
    }
}
