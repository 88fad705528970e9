//! A real connect through a VIP. Only that, and not an attached program, makes a VIP ready.

use std::{io, net::SocketAddr, time::Duration};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};
use tokio_rustls::client::TlsStream;

use crate::probe::{
    knock,
    tls::{self, Chain},
};

/// Enough independent SYNs that loss is not taken for a broken path, and soon enough to fall back within 2 s.
const CONNECTS: u32 = 6;
const SPACING: Duration = Duration::from_millis(200);

pub enum Verdict {
    /// The connection is still open, so that the dataplane can say whether it is the one that carries it.
    Connected { client: SocketAddr, chain: Chain, _open: Box<TlsStream<TcpStream>> },
    /// No connect went through the VIP, although a backend accepts them directly.
    Broken(io::Error),
    /// The backends or the network may be at fault.
    Inconclusive,
}

pub async fn run(vip: SocketAddr, backends: Vec<SocketAddr>) -> Verdict {
    let all_accept =
        || async { join_all(backends.iter().copied().map(knock)).await.iter().all(|&answer| answer == Some(true)) };
    // The backends must accept both during the failure and after it, or it may have been theirs.
    let during = async {
        sleep(SPACING).await;
        Ok(all_accept().await)
    };
    // A success ends the join at once.
    let failure = async { connect(vip).await.map_or_else(Ok, Err) };
    match tokio::try_join!(failure, during) {
        Err(stream) => match (stream.local_addr(), tls::certificates(stream).await) {
            (Ok(client), Ok((open, chain))) => Verdict::Connected { client, chain, _open: Box::new(open) },
            _ => Verdict::Inconclusive,
        },
        Ok((error, true)) if all_accept().await => Verdict::Broken(error),
        Ok(_) => Verdict::Inconclusive,
    }
}

async fn connect(vip: SocketAddr) -> io::Result<TcpStream> {
    let attempt = |index| async move {
        sleep(SPACING * index).await;
        TcpStream::connect(vip).await
    };
    let mut attempts: FuturesUnordered<_> = (0..CONNECTS).map(attempt).collect();
    let mut last = io::Error::from_raw_os_error(libc::ETIMEDOUT);
    let first = async {
        while let Some(result) = attempts.next().await {
            match result {
                Ok(stream) => return Some(stream),
                Err(error) => last = error,
            }
        }
        None
    };
    timeout(SPACING * CONNECTS, first).await.ok().flatten().ok_or(last)
}
