//! A probe that meets what a new client meets: the accept queue, TLS, the present certificate and full-sized packets.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use lb_core::backends::pool::{Identity, NewConnectionOutcome as Outcome};
use tokio::time::{Instant, timeout_at};

use super::{
    Reporter,
    connection::{self, Connection, Failure},
};
use crate::{kube::credentials::Credentials, sys};

const TIMEOUT: Duration = Duration::from_millis(2500);
/// The reply is long, and does not wait for etcd.
const PATH: &str = "/readyz?verbose&exclude=etcd&exclude=etcd-readiness";
/// This fills a jumbo frame.
const PADDING: usize = 9000;

pub async fn probe(
    address: SocketAddr,
    with_request: bool,
    credentials: Option<Arc<Credentials>>,
    report: Reporter,
) -> Outcome {
    let deadline = Instant::now() + TIMEOUT;
    let attempt = async {
        let stream = connection::connect(address).await?;
        let Ok(opened) = timeout_at(deadline, Connection::open(stream, None, &report)).await else {
            return Ok(Outcome::Failed("the TLS handshake hangs".into()));
        };
        let mut connection = opened?;
        let identity = connection.identity(credentials.as_ref()).unwrap_or_default();
        if with_request {
            let Ok(reply) = timeout_at(deadline, connection.get(PATH, PADDING)).await else {
                return Ok(Outcome::Failed("a large request gets no answer".into()));
            };
            reply?;
        }
        Ok(Outcome::Worked(identity))
    };
    attempt.await.unwrap_or_else(|failure| match failure {
        Failure::Connect(error) if error.kind() == io::ErrorKind::ConnectionRefused => Outcome::Refused,
        Failure::Connect(error) if sys::is_shortage(&error) => Outcome::NotTried,
        Failure::Connect(error) => Outcome::Failed(format!("cannot connect: {error}")),
        Failure::Broken(why) => Outcome::Failed(format!("the connection ends at once: {why}")),
        Failure::Incompatible(_) | Failure::ReplyTooLong => Outcome::Worked(Identity::Unknown),
    })
}
