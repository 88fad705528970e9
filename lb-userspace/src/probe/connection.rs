//! One HTTPS connection to a backend, for probes.

use std::{error::Error, io, net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, LengthLimitError, Limited};
use hyper::{Request, StatusCode, client::conn::http1, header};
use hyper_util::rt::TokioIo;
use lb_core::backends::pool::Identity;
use socket2::{SockRef, Socket};
use tokio::{net::TcpStream, task::JoinSet, time::timeout};

use super::{ProbeReport, Reporter};
use crate::{
    kube::{
        credentials::Credentials,
        tls::{self, CLUSTER_NAME, Chain, Rejection},
    },
    sys::{direct, raw::tcp_info},
};

const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
pub const BODY_LIMIT: usize = 64 << 10;

pub enum Failure {
    Connect(io::Error),
    /// It is a working TLS server, but our TLS cannot talk to it.
    Incompatible(&'static str),
    Broken(String),
    ReplyTooLong,
}

impl Failure {
    pub fn of(error: impl Error + 'static) -> Self {
        tls::incompatibility(&error).map_or_else(|| Self::Broken(error.to_string()), Self::Incompatible)
    }
}

pub async fn connect(address: SocketAddr) -> Result<TcpStream, Failure> {
    let timed_out = |_| Err(io::Error::new(io::ErrorKind::TimedOut, "no SYN is answered"));
    timeout(CONNECT_TIMEOUT, direct::connect(address)).await.unwrap_or_else(timed_out).map_err(Failure::Connect)
}

pub struct Reply {
    pub status: StatusCode,
    pub body: Bytes,
    pub keeps_connection: bool,
}

pub struct Connection {
    address: SocketAddr,
    sender: http1::SendRequest<Empty<Bytes>>,
    chain: Chain,
    socket: Socket,
    /// The credentials that it carries.
    pub credentials: Option<Arc<Credentials>>,
    /// The credentials whose CA has accepted its certificate.
    verified_by: Option<Arc<Credentials>>,
    /// The first of these to end does so when the connection does. Dropping them closes the connection.
    pub tasks: JoinSet<()>,
}

impl Connection {
    pub async fn open(
        stream: TcpStream,
        credentials: Option<&Arc<Credentials>>,
        report: &Reporter,
    ) -> Result<Self, Failure> {
        let address = stream.peer_addr().map_err(Failure::of)?;
        let socket = SockRef::from(&stream).try_clone().map_err(Failure::of)?;
        let settings = credentials.map(|credentials| credentials.tls.clone()).unwrap_or_default();
        let (stream, chain) = tls::handshake(stream, &settings).await.map_err(Failure::of)?;
        let handshake = http1::Builder::new().max_buf_size(BODY_LIMIT).handshake(TokioIo::new(stream));
        let (sender, driver) = handshake.await.map_err(Failure::of)?;
        report(ProbeReport::Certificates(chain.clone()));
        let mut tasks = JoinSet::new();
        tasks.spawn(async move { drop(driver.await) });
        Ok(Self { address, sender, chain, socket, credentials: credentials.cloned(), verified_by: None, tasks })
    }

    /// A certificate is accepted for as long as the connection and the CA last. A rejection may be the clock's fault.
    /// The error says why the certificate cannot be judged.
    pub fn identity(&mut self, credentials: Option<&Arc<Credentials>>) -> Result<Identity, String> {
        let Some((credentials, authority)) = credentials.and_then(|c| Some((c, c.authority.as_ref()?))) else {
            return Ok(Identity::Unknown);
        };
        if !self.verified_by.as_ref().is_some_and(|earlier| Arc::ptr_eq(earlier, credentials)) {
            match authority.verify(&self.chain, self.address.ip()) {
                Ok(()) => self.verified_by = Some(credentials.clone()),
                Err(Rejection::Foreign(why)) => return Ok(Identity::Foreign(why)),
                Err(unsupported) => return Err(unsupported.to_string()),
            }
        }
        Ok(Identity::Ours)
    }

    /// Whether an earlier CA accepted its certificate and the present one does not. The backend may have a new one too.
    pub fn is_outdated(&mut self, credentials: Option<&Arc<Credentials>>) -> bool {
        self.verified_by.is_some() && matches!(self.identity(credentials), Ok(Identity::Foreign(_)))
    }

    /// The shortest round trip of the last five minutes, which a busy apiserver does not lengthen.
    pub fn round_trip(&self) -> Option<Duration> {
        let microseconds = tcp_info(&self.socket).ok()?.tcpi_min_rtt;
        (microseconds != u32::MAX).then(|| Duration::from_micros(microseconds.into()))
    }

    /// `padding` is how many bytes of no meaning the request carries.
    pub async fn get(&mut self, path: &str, padding: usize) -> Result<Reply, Failure> {
        let agent = concat!("apiserver-lb/", env!("CARGO_PKG_VERSION"));
        let mut request = Request::get(path).header(header::HOST, CLUSTER_NAME).header(header::USER_AGENT, agent);
        if let Some(bearer) = self.credentials.as_ref().and_then(|credentials| credentials.bearer.as_ref()) {
            request = request.header(header::AUTHORIZATION, bearer);
        }
        if padding > 0 {
            request = request.header("padding", "0".repeat(padding));
        }
        self.sender.ready().await.map_err(Failure::of)?;
        let request = request.body(Empty::new()).map_err(Failure::of)?;
        let (head, body) = self.sender.send_request(request).await.map_err(Failure::of)?.into_parts();
        let body = Limited::new(body, BODY_LIMIT).collect().await.map_err(|error| {
            if error.is::<LengthLimitError>() { Failure::ReplyTooLong } else { Failure::Broken(error.to_string()) }
        })?;
        let keeps_connection = head.headers.get(header::CONNECTION).is_none_or(|value| value != "close");
        Ok(Reply { status: head.status, body: body.to_bytes(), keeps_connection })
    }
}
