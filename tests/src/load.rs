//! A steady stream of new connections, with a count of how they ended.

use std::{
    collections::BTreeMap,
    io,
    net::{SocketAddr, TcpStream},
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use crate::{Connection, Host, Lab, eventually};

/// A load that is never stopped ends by itself.
const LONGEST: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub connected: u64,
    pub refused: u64,
    /// Connects that failed in another way than a refusal.
    pub failed: Vec<String>,
    /// Connections that broke after the connect, as they do when their apiserver dies.
    pub broken: Vec<String>,
    /// Answered requests by [`Host::number`].
    pub answered: BTreeMap<u8, u64>,
}

impl Tally {
    pub fn attempts(&self) -> u64 {
        self.connected + self.refused + self.failed.len() as u64
    }

    pub fn ensure_all_connected(&self) -> Result<()> {
        ensure!(self.connected > 0 && self.connected == self.attempts(), "some connects failed: {self:?}");
        Ok(())
    }

    pub fn ensure_flawless(&self) -> Result<()> {
        ensure!(self.broken.is_empty(), "some connections broke: {self:?}");
        self.ensure_all_connected()
    }
}

pub struct Load {
    tally: Arc<Mutex<Tally>>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Load {
    /// Each connection does a TLS handshake and one request.
    pub fn requests(lab: &Lab, host: &Host, vip: SocketAddr, per_second: u32) -> Result<Self> {
        Self::asking("/version", lab, host, vip, per_second)
    }

    pub fn asking(path: &'static str, lab: &Lab, host: &Host, vip: SocketAddr, per_second: u32) -> Result<Self> {
        let config = lab.authority.client.clone();
        Self::start(host, vip, per_second, move |stream| {
            let mut connection = Connection::over(stream, config.clone())?;
            connection.get(path).map(|_| Some(connection.backend))
        })
    }

    /// Each connection is closed as soon as it is made.
    pub fn connects(host: &Host, vip: SocketAddr, per_second: u32) -> Result<Self> {
        Self::start(host, vip, per_second, |_| Ok(None))
    }

    fn start(
        host: &Host,
        vip: SocketAddr,
        per_second: u32,
        work: impl Fn(TcpStream) -> Result<Option<u8>> + Send + Sync + 'static,
    ) -> Result<Self> {
        let mut load = Self { tally: Arc::default(), stop: Arc::default(), thread: None };
        let (tally, stop) = (load.tally.clone(), load.stop.clone());
        let once = move || {
            let result = TcpStream::connect_timeout(&vip, Duration::from_secs(40)).map(&work);
            let mut tally = tally.lock().unwrap_or_else(PoisonError::into_inner);
            tally.connected += u64::from(result.is_ok());
            match result {
                Ok(Ok(backend)) => {
                    backend.into_iter().for_each(|backend| *tally.answered.entry(backend).or_default() += 1)
                }
                Ok(Err(error)) => tally.broken.push(format!("{error:#}")),
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => tally.refused += 1,
                Err(error) => tally.failed.push(error.to_string()),
            }
        };
        load.thread = Some(host.spawn(move || {
            let (started, gap) = (Instant::now(), Duration::from_secs(1) / per_second);
            let mut next = started;
            // A thread each, so that one which hangs does not hold up the rest.
            thread::scope(|scope| {
                while !stop.load(Ordering::Relaxed) && started.elapsed() < LONGEST {
                    scope.spawn(&once);
                    next = (next + gap).max(Instant::now());
                    thread::sleep(next.saturating_duration_since(Instant::now()));
                }
            });
        })?);
        Ok(load)
    }

    pub fn tally(&self) -> Tally {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Waits until this many more connects have been tried.
    pub fn wait_for(&self, more: u64) -> Result<()> {
        let goal = self.tally().attempts() + more;
        eventually("the load to go on", || crate::require!(self.tally().attempts() >= goal, "{:?}", self.tally()))
    }

    /// Waits for the connections under way.
    pub fn finish(mut self) -> Tally {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.take().map(JoinHandle::join);
        self.tally()
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}
