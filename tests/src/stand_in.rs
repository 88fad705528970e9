//! A stand-in backend, for what a real apiserver cannot be made to do: half-close, stop accepting, reply without end,
//! and move bytes fast enough that a benchmark measures the balancer.
//!
//! A connection that starts with a TLS handshake gets 200 to every request, after 30 s if its path has `slow` in it. On any other, the first byte is a command.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Read, Write},
    net::{Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use crate::{DEADLINE, Host, Lab, PORT, pki::Leaf};

const BLOCK: usize = 32 << 10;

/// The bytes at `offset` of a stream in which no run repeats, so that a lost, doubled or moved byte shows.
pub fn fill(buffer: &mut [u8], offset: u64) {
    for (byte, position) in buffer.iter_mut().zip(offset..) {
        *byte = (position.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    }
}

/// When each path was asked for.
type Throttled = BTreeMap<String, Vec<Instant>>;

#[derive(Default)]
struct Switches {
    paused: AtomicBool,
    endless: AtomicBool,
    /// While this is set, requests to the API get 429, and their times are kept.
    throttled: Mutex<Option<Throttled>>,
}

impl Switches {
    fn throttled(&self) -> MutexGuard<'_, Option<Throttled>> {
        self.throttled.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct StandIn {
    pub host: Host,
    listener: TcpListener,
    switches: Arc<Switches>,
}

impl StandIn {
    /// Sends back what it gets, this byte included, and ends its side when the client has.
    pub const ECHO: u8 = b'e';
    /// Sends zeroes until the client closes.
    pub const FLOOD: u8 = b'f';
    /// Reads until the client's half-close, and only then sends the number of bytes that it got.
    pub const COUNT: u8 = b'c';
    pub const RETRY_AFTER: Duration = Duration::from_secs(3);
    pub const SLOW_ANSWER: Duration = Duration::from_secs(30);

    pub fn start(lab: &Lab, host: &Host) -> Result<Self> {
        Self::start_with(lab.authority.serving(host, true)?, host)
    }

    /// Its certificate names no VIP.
    pub fn with_stock_certificate(lab: &Lab, host: &Host) -> Result<Self> {
        Self::start_with(lab.authority.serving(host, false)?, host)
    }

    /// A balancer that terminates TLS, with a certificate that names only its own address.
    pub fn as_balancer(lab: &Lab, host: &Host) -> Result<Self> {
        let names = [host.v4.to_string()];
        Self::start_with(lab.authority.issue(&format!("backend<{}>", host.number), "balancer", &names, false)?, host)
    }

    /// Its certificate has the subject of a k3s server's, and names the first two control-plane hosts.
    pub fn as_k3s_server(lab: &Lab, host: &Host) -> Result<Self> {
        let names = ["kubernetes.default.svc", "192.0.2.11", "192.0.2.12"].map(String::from);
        Self::start_with(lab.authority.issue("k3s", &format!("backend<{}>", host.number), &names, false)?, host)
    }

    fn start_with(leaf: Leaf, host: &Host) -> Result<Self> {
        let config = leaf.server_config()?;
        let listener: TcpListener = host.enter(|| {
            let socket = Socket::new(Domain::IPV6, Type::STREAM, None)?;
            socket.set_reuse_address(true)?;
            socket.set_tcp_nodelay(true)?;
            socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, PORT)).into())?;
            socket.listen(4096)?;
            Ok(socket.into())
        })?;
        let stand_in = Self { host: host.clone(), listener: listener.try_clone()?, switches: Arc::default() };
        Arc::new(Acceptors { listener, config, switches: stand_in.switches.clone(), idle: AtomicUsize::new(0) }).add();
        Ok(stand_in)
    }

    /// A connection that has had one byte echoed, and so is established all the way.
    pub fn greeted(address: SocketAddr) -> io::Result<TcpStream> {
        let mut stream = TcpStream::connect(address)?;
        stream.set_read_timeout(Some(DEADLINE))?;
        stream.write_all(&[Self::ECHO])?;
        stream.read_exact(&mut [0]).map(|()| stream)
    }

    /// Sends `len` bytes on a new connection, and checks each as it comes back.
    pub fn echo(mut stream: &TcpStream, len: u64) -> Result<()> {
        stream.set_read_timeout(Some(DEADLINE))?;
        stream.set_write_timeout(Some(DEADLINE))?;
        stream.write_all(&[Self::ECHO])?;
        stream.read_exact(&mut [0])?;
        let blocks = move || {
            (0..len).step_by(BLOCK).map(|offset| {
                let mut block = vec![0; BLOCK];
                fill(&mut block, offset);
                (offset, block)
            })
        };
        thread::scope(|scope| {
            scope.spawn(move || blocks().try_for_each(|(_, block)| stream.write_all(&block)));
            let mut got = vec![0; BLOCK];
            let result = blocks().try_for_each(|(offset, block)| {
                stream.read_exact(&mut got)?;
                crate::require!(got == block, "the stream is wrong in the block at byte {offset}")
            });
            // That also ends the writer.
            result.inspect_err(|_| drop(stream.shutdown(Shutdown::Both)))
        })
    }

    /// Stops accepting after the next few connections, with room for only two more in the queue; or starts again.
    pub fn pause(&self, paused: bool) -> Result<()> {
        self.switches.paused.store(paused, Ordering::Relaxed);
        Ok(SockRef::from(&self.listener).listen(if paused { 1 } else { 4096 })?)
    }

    /// Stops accepting, and lets tens of thousands of connections wait in the queue, where they need no descriptor.
    pub fn queue_connections(&self) -> Result<()> {
        self.host.sysctl("net/core/somaxconn", "65535")?;
        self.switches.paused.store(true, Ordering::Relaxed);
        Ok(SockRef::from(&self.listener).listen(65_535)?)
    }

    /// Answers requests to the API with 429 from now on. Returns when each of those has come so far.
    pub fn throttle(&self) -> Throttled {
        self.switches.throttled().get_or_insert_default().clone()
    }

    /// The connections that it accepts from now on send a keepalive every second, and go on for two minutes unanswered.
    pub fn send_keepalives(&self) -> Result<()> {
        let second = Duration::from_secs(1);
        Ok(SockRef::from(&self.listener)
            .set_tcp_keepalive(&TcpKeepalive::new().with_time(second).with_interval(second).with_retries(120))?)
    }

    pub fn reply_without_end(&self) {
        self.switches.endless.store(true, Ordering::Relaxed);
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        self.switches.paused.store(false, Ordering::Relaxed);
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}

/// A thread for each connection, but a few wait for the next one: starting a thread takes as long as a connect.
struct Acceptors {
    listener: TcpListener,
    config: Arc<ServerConfig>,
    switches: Arc<Switches>,
    idle: AtomicUsize,
}

impl Acceptors {
    fn add(self: Arc<Self>) {
        self.idle.fetch_add(1, Ordering::Relaxed);
        drop(thread::Builder::new().stack_size(256 << 10).spawn(move || self.run()));
    }

    fn run(self: Arc<Self>) {
        loop {
            while self.switches.paused.load(Ordering::Relaxed) {
                thread::sleep(Duration::from_millis(10));
            }
            let Ok((stream, _)) = self.listener.accept() else { return };
            if self.idle.fetch_sub(1, Ordering::Relaxed) == 1 {
                self.clone().add();
            }
            drop(serve(stream, self.config.clone(), &self.switches));
            if self
                .idle
                .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |idle| (idle < 3).then_some(idle + 1))
                .is_err()
            {
                return;
            }
        }
    }
}

fn serve(mut stream: TcpStream, config: Arc<ServerConfig>, switches: &Switches) -> Result<()> {
    let mut command = [0];
    stream.peek(&mut command)?;
    match command[0] {
        StandIn::ECHO => {
            let mut buffer = [0; 16 << 10];
            while let read @ 1.. = stream.read(&mut buffer)? {
                stream.write_all(&buffer[..read])?;
            }
        }
        StandIn::FLOOD => {
            let zeroes = vec![0; 256 << 10];
            while stream.write_all(&zeroes).is_ok() {}
        }
        StandIn::COUNT => {
            let count = io::copy(&mut stream, &mut io::sink())?;
            write!(stream, "{count}")?;
        }
        _ => {
            let mut tls = BufReader::new(StreamOwned::new(ServerConnection::new(config)?, stream));
            let mut head = String::new();
            while tls.read_line(&mut head)? > 0 {
                if !head.ends_with("\r\n\r\n") {
                    continue;
                }
                let path = std::mem::take(&mut head).split(' ').nth(1).unwrap_or_default().to_owned();
                if let Some(times) = switches.throttled().as_mut().filter(|_| path.starts_with("/api")) {
                    times.entry(path.split('?').take(1).collect()).or_default().push(Instant::now());
                    let seconds = StandIn::RETRY_AFTER.as_secs();
                    let answer = format!(
                        "HTTP/1.1 429 Too Many Requests\r\nRetry-After: {seconds}\r\nContent-Length: 0\r\n\r\n"
                    );
                    tls.get_mut().write_all(answer.as_bytes())?;
                    continue;
                }
                if path.contains("slow") {
                    thread::sleep(StandIn::SLOW_ANSWER);
                }
                if switches.endless.load(Ordering::Relaxed) {
                    tls.get_mut().write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
                    io::copy(&mut io::repeat(b'x').take(1 << 32), tls.get_mut())?;
                }
                tls.get_mut().write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")?;
            }
        }
    }
    Ok(())
}
