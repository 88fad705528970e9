//! The probe connection, of which each backend has one. It carries `GET /readyz`, closes the moment the process dies, and
//! its keepalives notice a silent machine while the node is idle.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use hyper::StatusCode;
use lb_core::{
    backends::pool::{Event, Identity, ProbeOutcome},
    model::Time,
};
use tokio::{
    sync::{Notify, mpsc},
    time::timeout,
};

use super::{
    ProbeReport, Reporter,
    connection::{self, BODY_LIMIT, Connection, Failure},
    keepalive::Keepalives,
};
use crate::kube::credentials::{Credentials, CurrentCredentials};

pub const FULL: &str = "/readyz";
pub const QUICK: &str = "/readyz?exclude=etcd-readiness";
/// With etcd hung, an apiserver takes up to 4 s to say so.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Prober {
    address: SocketAddr,
    credentials: CurrentCredentials,
    report: Reporter,
    /// Notifying this has the connection's last acknowledgement reported.
    pub ask_for_ack: Arc<Notify>,
    connection: Option<Connection>,
    /// The next probe sends credentials.
    authenticate: bool,
    last_outcome: Option<ProbeOutcome>,
    /// Why the last certificate that was seen could not be judged.
    pub unverifiable: Option<String>,
}

impl Prober {
    pub fn new(address: SocketAddr, credentials: CurrentCredentials, report: Reporter) -> Self {
        let ask_for_ack = Arc::default();
        Self {
            address,
            credentials,
            report,
            ask_for_ack,
            connection: None,
            authenticate: false,
            last_outcome: None,
            unverifiable: None,
        }
    }

    /// Probes once for each request, which is a path and the time.
    pub async fn run(mut self, mut requests: mpsc::UnboundedReceiver<(&str, Time)>) {
        loop {
            let closed = async {
                match &mut self.connection {
                    Some(connection) => drop(connection.tasks.join_next().await),
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                request = requests.recv() => {
                    let Some((path, started)) = request else { return };
                    let (outcome, identity) = self.probe(path).await;
                    (self.report)(ProbeReport::Evidence(Event::Probed { started, outcome, identity }));
                }
                () = closed => {
                    self.connection = None;
                    (self.report)(ProbeReport::Evidence(Event::ProbeConnectionClosed));
                }
            }
        }
    }

    pub async fn probe(&mut self, path: &str) -> (ProbeOutcome, Identity) {
        let credentials = self.credentials.borrow().clone();
        let (mut outcome, mut identity) = self.request(path, credentials.as_ref()).await;
        let was_turned_away = |outcome: &_| matches!(outcome, ProbeOutcome::Denied | ProbeOutcome::Incompatible(_));
        let may_be_trusted = !matches!(identity, Identity::Foreign(_)) && self.unverifiable.is_none();
        if was_turned_away(&outcome) && credentials.is_some() && may_be_trusted {
            // Try the other way at once the first time. From then on take turns, at one request a probe.
            self.authenticate = !self.authenticate;
            if !self.last_outcome.as_ref().is_some_and(was_turned_away) {
                (outcome, identity) = self.request(path, credentials.as_ref()).await;
            }
        }
        if matches!(outcome, ProbeOutcome::Broken(_)) {
            // An authenticated handshake fails on a certificate that an anonymous one can explain.
            self.authenticate = false;
        }
        self.report_tls_problem(&outcome);
        self.last_outcome = Some(outcome.clone());
        (outcome, identity)
    }

    fn report_tls_problem(&self, outcome: &ProbeOutcome) {
        let problem = match outcome {
            ProbeOutcome::Incompatible(why) => Some(format!("{why}, so its readiness is unknown")),
            // The two ways of asking may be taking turns.
            ProbeOutcome::Denied if matches!(self.last_outcome, Some(ProbeOutcome::Incompatible(_))) => return,
            ProbeOutcome::Ready | ProbeOutcome::Denied | ProbeOutcome::ShuttingDown | ProbeOutcome::Unready(_) => {
                self.unverifiable.clone()
            }
            _ => return,
        };
        (self.report)(ProbeReport::TlsProblem(problem));
    }

    async fn request(&mut self, path: &str, credentials: Option<&Arc<Credentials>>) -> (ProbeOutcome, Identity) {
        let sending = credentials.filter(|_| self.authenticate);
        let same =
            |connection: &Connection| connection.credentials.as_ref().map(Arc::as_ptr) == sending.map(Arc::as_ptr);
        self.connection.take_if(|connection| !same(connection) || connection.is_outdated(credentials));
        let (mut identity, mut hang) = (Identity::Unknown, ProbeOutcome::HandshakeHung);
        let attempt = async {
            let mut connection = match self.connection.take() {
                Some(connection) => connection,
                None => self.connect(sending).await?,
            };
            hang = ProbeOutcome::Hung;
            let judged = connection.identity(credentials);
            (self.unverifiable, identity) = (judged.clone().err(), judged.unwrap_or_default());
            let reply = connection.get(path, 0).await?;
            if let Some(time) = connection.round_trip() {
                (self.report)(ProbeReport::Evidence(Event::RoundTrip(time)));
            }
            self.connection = reply.keeps_connection.then_some(connection);
            Ok(outcome_of(reply.status, &String::from_utf8_lossy(&reply.body)))
        };
        let outcome = timeout(PROBE_TIMEOUT, attempt).await.unwrap_or(Ok(hang));
        (outcome.unwrap_or_else(outcome_of_failure), identity)
    }

    async fn connect(&self, credentials: Option<&Arc<Credentials>>) -> Result<Connection, Failure> {
        let stream = connection::connect(self.address).await?;
        let keepalives = Keepalives::start(&stream).map_err(Failure::of)?;
        let mut connection = Connection::open(stream, credentials, &self.report).await?;
        connection.tasks.spawn(keepalives.watch(self.ask_for_ack.clone(), self.report.clone()));
        Ok(connection)
    }
}

fn outcome_of_failure(failure: Failure) -> ProbeOutcome {
    let broken = |why| ProbeOutcome::Broken(format!("the probe's connection failed: {why}"));
    match failure {
        Failure::Connect(error) if error.kind() == io::ErrorKind::ConnectionRefused => ProbeOutcome::Refused,
        Failure::Connect(error) if error.kind() == io::ErrorKind::ConnectionReset => broken(error.to_string()),
        Failure::Connect(_) => ProbeOutcome::Unreachable,
        Failure::Incompatible(why) => ProbeOutcome::Incompatible(why.into()),
        Failure::Broken(why) => broken(why),
        Failure::ReplyTooLong => {
            ProbeOutcome::Unready(format!("its reply to /readyz is longer than the limit of {} KiB", BODY_LIMIT >> 10))
        }
    }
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
