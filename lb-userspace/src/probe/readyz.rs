//! The probe connection, of which each backend has one. It carries `GET /readyz`, closes the moment the process dies, and
//! its keepalives notice a silent machine while the node is idle.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, LengthLimitError, Limited};
use hyper::{Request, StatusCode, client::conn::http1, header};
use hyper_util::rt::TokioIo;
use lb_core::{
    model::Time,
    pool::{Event, Identity, ProbeOutcome},
};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::TcpStream,
    sync::mpsc,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    kube::{
        credentials::{Credentials, CurrentCredentials},
        tls::{self, CLUSTER_NAME, Chain},
    },
    sys::raw::tcp_info,
};

const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
/// With etcd hung, an apiserver takes up to 4 s to say so.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const BODY_LIMIT: usize = 64 << 10;
const KEEPALIVE_AFTER: Duration = Duration::from_secs(2);
const KEEPALIVE_TIMEOUT: Duration = Duration::from_millis(300);

pub enum ProbeReport {
    Evidence(Event),
    /// A new connection was shown these certificates.
    Certificates(Chain),
}

type Reporter = Arc<dyn Fn(ProbeReport) + Send + Sync>;

pub struct Prober {
    address: SocketAddr,
    credentials: CurrentCredentials,
    report: Reporter,
    connection: Option<Connection>,
    /// The next probe sends credentials.
    authenticate: bool,
    last_was_denied: bool,
}

struct Connection {
    sender: http1::SendRequest<Empty<Bytes>>,
    chain: Chain,
    /// The credentials that it was opened with.
    credentials: Option<Arc<Credentials>>,
    /// The credentials whose CA has accepted its certificate.
    verified_by: Option<Arc<Credentials>>,
    /// This ends when the connection does. Dropping it closes the connection.
    driver: JoinSet<()>,
}

impl Prober {
    pub fn new(
        address: SocketAddr,
        credentials: CurrentCredentials,
        report: impl Fn(ProbeReport) + Send + Sync + 'static,
    ) -> Self {
        Self {
            address,
            credentials,
            report: Arc::new(report),
            connection: None,
            authenticate: false,
            last_was_denied: false,
        }
    }

    /// Probes once for each request.
    pub async fn run(mut self, mut requests: mpsc::UnboundedReceiver<Time>) {
        loop {
            let closed = async {
                match &mut self.connection {
                    Some(connection) => drop(connection.driver.join_next().await),
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                request = requests.recv() => {
                    let Some(started) = request else { return };
                    let (outcome, identity) = self.probe().await;
                    (self.report)(ProbeReport::Evidence(Event::Probed { started, outcome, identity }));
                }
                () = closed => {
                    self.connection = None;
                    (self.report)(ProbeReport::Evidence(Event::ProbeConnectionClosed));
                }
            }
        }
    }

    pub async fn probe(&mut self) -> (ProbeOutcome, Identity) {
        let credentials = self.credentials.borrow().clone();
        let (mut outcome, mut identity) = self.request(credentials.as_ref()).await;
        if outcome == ProbeOutcome::Denied && credentials.is_some() && !matches!(identity, Identity::Foreign(_)) {
            // Try the other way at once the first time. From then on take turns, at one request a probe.
            self.authenticate = !self.authenticate;
            if !self.last_was_denied {
                (outcome, identity) = self.request(credentials.as_ref()).await;
            }
        }
        if matches!(outcome, ProbeOutcome::Broken(_)) {
            // An authenticated handshake fails on a certificate that an anonymous one can explain.
            self.authenticate = false;
        }
        self.last_was_denied = outcome == ProbeOutcome::Denied;
        (outcome, identity)
    }

    async fn request(&mut self, credentials: Option<&Arc<Credentials>>) -> (ProbeOutcome, Identity) {
        let sending = credentials.filter(|_| self.authenticate);
        let same =
            |connection: &Connection| connection.credentials.as_ref().map(Arc::as_ptr) == sending.map(Arc::as_ptr);
        let mut identity = Identity::Unknown;
        let attempt = async {
            let mut connection = match self.connection.take().filter(same) {
                Some(connection) => connection,
                None => self.connect(sending).await?,
            };
            identity = connection.identity(self.address.ip(), credentials);
            let (outcome, keep) = connection.readyz().await?;
            self.connection = keep.then_some(connection);
            Ok(outcome)
        };
        let hung =
            |_| Err(ProbeOutcome::Unready(format!("/readyz did not answer within {} s", PROBE_TIMEOUT.as_secs())));
        let (Ok(outcome) | Err(outcome)) = timeout(PROBE_TIMEOUT, attempt).await.unwrap_or_else(hung);
        (outcome, identity)
    }

    async fn connect(&self, credentials: Option<&Arc<Credentials>>) -> Result<Connection, ProbeOutcome> {
        let stream = match timeout(CONNECT_TIMEOUT, TcpStream::connect(self.address)).await {
            Ok(Ok(stream)) => stream,
            Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => return Err(ProbeOutcome::Refused),
            Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionReset => return Err(broken(error)),
            _ => return Err(ProbeOutcome::Unreachable),
        };
        // The count is high because a miss only starts a confirmation; it must never end the connection.
        let keepalive =
            TcpKeepalive::new().with_time(KEEPALIVE_AFTER).with_interval(Duration::from_secs(1)).with_retries(120);
        let socket = SockRef::from(&stream);
        let socket = socket.set_tcp_keepalive(&keepalive).and_then(|()| socket.try_clone()).map_err(broken)?;
        let (stream, chain) =
            tls::handshake(stream, &credentials.map(|c| c.tls.clone()).unwrap_or_default()).await.map_err(broken)?;
        let (sender, connection) =
            http1::Builder::new().max_buf_size(BODY_LIMIT).handshake(TokioIo::new(stream)).await.map_err(broken)?;
        (self.report)(ProbeReport::Certificates(chain.clone()));
        let mut driver = JoinSet::new();
        let report = self.report.clone();
        driver.spawn(async move {
            tokio::select! {
                _ = connection => {}
                () = watch_keepalives(socket, report) => {}
            }
        });
        Ok(Connection { sender, chain, credentials: credentials.cloned(), verified_by: None, driver })
    }
}

impl Connection {
    /// A pass stands for as long as the connection and the CA do. A failure may be the clock's, and is tried again.
    fn identity(&mut self, ip: std::net::IpAddr, credentials: Option<&Arc<Credentials>>) -> Identity {
        let Some((credentials, authority)) = credentials.and_then(|c| Some((c, c.authority.as_ref()?))) else {
            return Identity::Unknown;
        };
        if !self.verified_by.as_ref().is_some_and(|earlier| Arc::ptr_eq(earlier, credentials)) {
            if let Err(why) = authority.verify(&self.chain, ip) {
                return Identity::Foreign(why.to_string());
            }
            self.verified_by = Some(credentials.clone());
        }
        Identity::Ours
    }

    /// Returns the outcome, and whether the connection stays open.
    async fn readyz(&mut self) -> Result<(ProbeOutcome, bool), ProbeOutcome> {
        let agent = concat!("apiserver-lb/", env!("CARGO_PKG_VERSION"));
        let mut request = Request::get("/readyz").header(header::HOST, CLUSTER_NAME).header(header::USER_AGENT, agent);
        if let Some(bearer) = self.credentials.as_ref().and_then(|credentials| credentials.bearer.as_ref()) {
            request = request.header(header::AUTHORIZATION, bearer);
        }
        self.sender.ready().await.map_err(broken)?;
        let response = self.sender.send_request(request.body(Empty::new()).map_err(broken)?).await.map_err(broken)?;
        let status = response.status();
        let keep = response.headers().get(header::CONNECTION).is_none_or(|value| value != "close");
        let body = Limited::new(response.into_body(), BODY_LIMIT).collect().await.map_err(|error| {
            if error.is::<LengthLimitError>() {
                ProbeOutcome::Unready(format!(
                    "its reply to /readyz is longer than the limit of {} KiB",
                    BODY_LIMIT >> 10
                ))
            } else {
                broken(error)
            }
        })?;
        Ok((outcome_of(status, &String::from_utf8_lossy(&body.to_bytes())), keep))
    }
}

fn broken(error: impl std::fmt::Display) -> ProbeOutcome {
    ProbeOutcome::Broken(format!("the probe's connection failed: {error}"))
}

fn outcome_of(status: StatusCode, body: &str) -> ProbeOutcome {
    let failed = || body.lines().filter_map(|line| line.strip_prefix("[-]")?.split(' ').next());
    match status.as_u16() {
        200 => ProbeOutcome::Ready,
        // 429 is an overloaded apiserver declining to say. Moving its clients would overload the next one.
        401 | 403 | 429 => ProbeOutcome::Denied,
        _ if failed().any(|check| check == "shutdown") => ProbeOutcome::ShuttingDown,
        code => {
            let names: String = failed()
                .take(3)
                .flat_map(|check| " ".chars().chain(check.chars().filter(char::is_ascii_graphic).take(60)))
                .collect();
            ProbeOutcome::Unready(if names.is_empty() {
                format!("/readyz answers {code}")
            } else {
                format!("/readyz fails:{names}")
            })
        }
    }
}

/// Reports each time the backend's kernel owes us an acknowledgement for too long. Wakes once per keepalive.
async fn watch_keepalives(socket: socket2::Socket, report: Reporter) {
    let overdue = KEEPALIVE_AFTER + KEEPALIVE_TIMEOUT;
    while let Ok(info) = tcp_info(&socket) {
        let quiet = Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into());
        if quiet < overdue {
            sleep(overdue - quiet).await;
        } else if info.tcpi_probes > 0 || info.tcpi_unacked > 0 {
            report(ProbeReport::Evidence(Event::ConnectionTrouble));
            sleep(Duration::from_secs(1)).await;
        } else {
            sleep(KEEPALIVE_TIMEOUT).await;
        }
    }
    std::future::pending().await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shutdown_is_told_from_other_failures() {
        let failing = |body| outcome_of(StatusCode::INTERNAL_SERVER_ERROR, body);
        assert_eq!(failing("[+]ping ok\n[-]shutdown failed: reason withheld\n"), ProbeOutcome::ShuttingDown);
        assert_eq!(
            failing("[-]etcd failed: reason withheld\n[-]etcd-readiness failed: x\n[+]shutdown ok\n"),
            ProbeOutcome::Unready("/readyz fails: etcd etcd-readiness".into())
        );
        assert_eq!(outcome_of(StatusCode::NOT_FOUND, "\u{1b}[2J"), ProbeOutcome::Unready("/readyz answers 404".into()));
        assert_eq!(outcome_of(StatusCode::UNAUTHORIZED, ""), ProbeOutcome::Denied);
    }
}
