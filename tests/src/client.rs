//! A small HTTPS client that holds one connection, and knows which backend it reached.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpStream},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use socket2::{Domain, Socket, Type};

use crate::{DEADLINE, Host, Lab};

pub struct Connection {
    stream: BufReader<StreamOwned<ClientConnection, TcpStream>>,
    /// The [`Host::number`] of the backend.
    pub backend: u8,
}

impl Lab {
    pub fn connect(&self, host: &Host, address: SocketAddr) -> Result<Connection> {
        host.enter(|| self.handshake(TcpStream::connect_timeout(&address, Duration::from_secs(20))?))
    }

    /// A new connection on which no step may take longer than `limit`.
    pub fn connect_within(&self, host: &Host, address: SocketAddr, limit: Duration) -> Result<Connection> {
        host.enter(|| {
            let stream = TcpStream::connect_timeout(&address, limit)?;
            stream.set_read_timeout(Some(limit))?;
            self.handshake(stream)
        })
    }

    /// Connects from a given port, which other sockets may share.
    pub fn connect_from(&self, host: &Host, port: u16, address: SocketAddr) -> Result<Connection> {
        host.enter(|| {
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            socket.set_reuse_address(true)?;
            socket.bind(&SocketAddr::new(if address.is_ipv4() { host.v4 } else { host.v6 }, port).into())?;
            socket.connect_timeout(&address.into(), Duration::from_secs(20))?;
            self.handshake(socket.into())
        })
    }

    pub fn connect_many(&self, host: &Host, address: SocketAddr, count: usize) -> Result<Vec<Connection>> {
        (0..count).map(|_| self.connect(host, address)).collect()
    }

    pub fn handshake(&self, stream: TcpStream) -> Result<Connection> {
        Connection::over(stream, self.authority.client.clone())
    }
}

impl Connection {
    pub(crate) fn over(mut stream: TcpStream, config: Arc<ClientConfig>) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(stream.read_timeout()?.or(Some(DEADLINE)))?;
        stream.set_write_timeout(Some(DEADLINE))?;
        let mut tls = ClientConnection::new(config, "kubernetes.default.svc".try_into()?)?;
        while tls.is_handshaking() || tls.wants_write() {
            tls.complete_io(&mut stream)?;
        }
        let certificate =
            String::from_utf8_lossy(tls.peer_certificates().and_then(<[_]>::first).context("no certificate")?);
        let backend = certificate.split_once("backend<").and_then(|(_, rest)| rest.split_once('>')?.0.parse().ok());
        Ok(Self {
            backend: backend.context("not a lab certificate")?,
            stream: BufReader::new(StreamOwned::new(tls, stream)),
        })
    }

    pub fn socket(&self) -> &TcpStream {
        &self.stream.get_ref().sock
    }

    pub fn get(&mut self, path: &str) -> Result<Vec<u8>> {
        self.request("GET", path, b"")
    }

    pub fn request(&mut self, method: &str, path: &str, body: &[u8]) -> Result<Vec<u8>> {
        self.begin(method, path, body.len())?;
        self.finish(body)
    }

    /// Sends a request's head, which leaves the request in flight until [`Connection::finish`].
    pub fn begin(&mut self, method: &str, path: &str, length: usize) -> Result<()> {
        let head = format!(
            "{method} {path} HTTP/1.1\r\nHost: lab\r\nAuthorization: Bearer admin-token\r\n\
             Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n"
        );
        self.stream.get_mut().write_all(head.as_bytes())?;
        Ok(self.stream.get_mut().flush()?)
    }

    pub fn finish(&mut self, body: &[u8]) -> Result<Vec<u8>> {
        self.stream.get_mut().write_all(body)?;
        let (status, body) = read_response(&mut self.stream)?;
        ensure!(status < 300, "HTTP {status}: {}", String::from_utf8_lossy(&body));
        Ok(body)
    }

    /// Reads an answer that does not end, such as a watch, up to a line that holds `text`.
    pub fn read_until(&mut self, text: &str) -> Result<()> {
        let mut lines = (&mut self.stream).lines();
        let found = lines.find(|line| line.as_ref().map_or(true, |line| line.contains(text)));
        Ok(found.context("the connection was closed")?.map(drop)?)
    }

    /// Fails unless the connection still carries a request.
    pub fn check(&mut self) -> Result<()> {
        self.get("/version").map(drop).with_context(|| format!("on a held connection to backend {}", self.backend))
    }

    /// Waits, sending nothing, for the connection to end, and says how: None for a FIN.
    pub fn wait_for_end(&mut self) -> Option<io::ErrorKind> {
        io::copy(&mut self.socket(), &mut io::sink()).err().map(|error| error.kind())
    }
}

fn read_response(stream: &mut impl BufRead) -> Result<(u16, Vec<u8>)> {
    fn line(stream: &mut impl BufRead) -> Result<String> {
        let mut line = String::new();
        ensure!(stream.read_line(&mut line)? > 0, "the connection was closed");
        Ok(line.trim_end().to_ascii_lowercase())
    }
    let status = line(stream)?.split(' ').nth(1).context("no status")?.parse()?;
    let mut length = None;
    loop {
        match line(stream)?.as_str() {
            "" => break,
            header => length = length.or(header.strip_prefix("content-length: ").and_then(|n| n.parse::<u64>().ok())),
        }
    }
    let mut body = Vec::new();
    loop {
        let size = length.map_or_else(|| anyhow::Ok(u64::from_str_radix(&line(stream)?, 16)?), Ok)?;
        ensure!(stream.by_ref().take(size).read_to_end(&mut body)? as u64 == size, "the body was cut short");
        if length.is_none() {
            line(stream)?;
        }
        if length.is_some() || size == 0 {
            return Ok((status, body));
        }
    }
}

/// One plain HTTP request from the current thread's namespace.
pub fn http_get(address: SocketAddr, path: &str) -> Result<(u16, String)> {
    http_get_within(address, path, DEADLINE)
}

pub fn http_get_within(address: SocketAddr, path: &str, limit: Duration) -> Result<(u16, String)> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(limit))?;
    stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n").as_bytes())?;
    let (status, body) = read_response(&mut BufReader::new(stream))?;
    Ok((status, String::from_utf8_lossy(&body).into()))
}
