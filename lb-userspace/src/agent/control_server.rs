//! The agent's end of the control socket.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use lb_core::node::Input;
use serde::Serialize;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::broadcast,
    time::{sleep, timeout},
};

use super::queries::Queries;
use crate::{
    control::{
        IO_TIMEOUT,
        schema::{Change, Request},
        with_socket_path,
    },
    sys::{thread::blocking, tolerate},
};

const REQUEST_LIMIT: u64 = 4096;

pub fn bind(dir: &Path) -> io::Result<UnixListener> {
    with_socket_path(dir, |path| {
        tolerate(fs::remove_file(&path), &[libc::ENOENT])?;
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        Ok(listener)
    })
}

pub async fn serve(listener: UnixListener, queries: Queries, changes: broadcast::Sender<Change>) {
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (queries, changes) = (queries.clone(), changes.clone());
        tokio::spawn(async move {
            if let Err(error) = answer(&mut stream, &queries, &changes).await {
                // If this fails too, the client has gone.
                let _ = send(&mut stream, Err::<(), _>(format!("{error:#}"))).await;
            }
        });
    }
}

async fn send<T: Serialize + Send + 'static>(stream: &mut UnixStream, answer: Result<T, String>) -> Result<()> {
    // A full flow table is megabytes of JSON.
    let mut line = blocking(move || Ok(serde_json::to_vec(&answer)?)).await?;
    line.push(b'\n');
    Ok(timeout(IO_TIMEOUT, stream.write_all(&line)).await??)
}

async fn read_request(stream: &mut UnixStream) -> Result<Request> {
    // An agent that runs without privileges also answers its own user, who could stop it anyway.
    let uid = stream.peer_cred()?.uid();
    ensure!(uid == 0 || uid == nix::unistd::geteuid().as_raw(), "only root may use the control socket");
    let mut line = Vec::new();
    let mut reader = BufReader::new(stream.take(REQUEST_LIMIT));
    timeout(IO_TIMEOUT, reader.read_until(b'\n', &mut line)).await.context("no request came within 5 s")??;
    ensure!((line.len() as u64) < REQUEST_LIMIT, "the request is longer than the limit of {REQUEST_LIMIT} bytes");
    serde_json::from_slice(&line).context("the agent does not understand this request")
}

async fn answer(stream: &mut UnixStream, queries: &Queries, changes: &broadcast::Sender<Change>) -> Result<()> {
    match read_request(stream).await? {
        Request::Status => send(stream, Ok(queries.status().await?)).await,
        Request::Flows => send(stream, Ok(queries.flows().await?)).await,
        Request::Maps => send(stream, Ok(queries.kernel().await?)).await,
        Request::Drain { backend, terms, force } => send(stream, Ok(queries.drain(backend, terms, force).await?)).await,
        Request::Handover => send(stream, Ok(queries.hand_over().await?)).await,
        Request::Rebalance(order) => {
            queries.inbox.send(Input::Rebalance(order));
            send(stream, Ok(queries.ping().await?)).await
        }
        Request::Watch => {
            let mut changes = changes.subscribe();
            send(stream, Ok(queries.status().await?)).await?;
            loop {
                let change = tokio::select! {
                    change = changes.recv() => change.context("changes came faster than they were read")?,
                    _ = stream.read_u8() => return Ok(()),
                };
                send(stream, Ok(change)).await?;
            }
        }
    }
}
