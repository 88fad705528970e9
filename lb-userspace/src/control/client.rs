//! `lbctl`'s end of the control socket.

use std::{
    io::{self, BufRead, BufReader, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;
use socket2::{Domain, SockAddr, Socket, Type};

use super::{IO_TIMEOUT, schema::Request, with_socket_path};

pub struct Connection(BufReader<UnixStream>);

/// The error of a request that got no answer in time.
#[derive(Debug)]
pub struct TimedOut;

impl std::fmt::Display for TimedOut {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the agent is running, but did not answer within {} s", IO_TIMEOUT.as_secs())
    }
}

impl std::error::Error for TimedOut {}

impl Connection {
    /// Connects to the agent in a state directory, and sends the request.
    pub fn open(dir: &Path, request: &Request) -> Result<Self> {
        let connect = |path| {
            // Once a stopped agent's queue is full, a connect would wait for ever.
            let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
            socket.set_write_timeout(Some(IO_TIMEOUT))?;
            socket.connect(&SockAddr::unix(path)?)?;
            Ok(UnixStream::from(OwnedFd::from(socket)))
        };
        let mut stream = with_socket_path(dir, connect).map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => anyhow!("only root may use the control socket in {}", dir.display()),
            io::ErrorKind::WouldBlock => TimedOut.into(),
            _ => anyhow!("no agent answers in {}", dir.display()),
        })?;
        stream.set_read_timeout(Some(IO_TIMEOUT))?;
        // An agent that will not listen has already said why, and closed.
        let _ = writeln!(stream, "{}", serde_json::to_string(request)?);
        Ok(Self(BufReader::new(stream)))
    }

    pub fn recv<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        match self.0.read_line(&mut line) {
            Ok(0) => bail!("the agent has stopped"),
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => bail!(TimedOut),
            Err(error) => return Err(error).context("cannot read the agent's answer"),
        }
        let answer: Result<T, String> = serde_json::from_str(&line)
            .context("cannot understand the agent, which may be of another release: restart it")?;
        answer.map_err(|why| anyhow!(why))
    }

    pub fn disable_timeout(&self) -> io::Result<()> {
        self.0.get_ref().set_read_timeout(None)
    }
}

pub fn request<T: DeserializeOwned>(dir: &Path, request: &Request) -> Result<T> {
    Connection::open(dir, request)?.recv()
}
