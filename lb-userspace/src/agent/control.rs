//! The control socket, on which `lbctl` asks for what the maps do not hold.

use std::{
    fs::{self, File, Permissions},
    io,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::{broadcast, oneshot},
    time::{sleep, timeout},
};

use super::{Inbox, Message};
use crate::{
    report::{Change, Request},
    sys::tolerate,
};

pub const SOCKET: &str = "control.sock";
const REQUEST_LIMIT: u64 = 4096;
const PATIENCE: Duration = Duration::from_secs(5);

/// A socket's path holds about 100 bytes. Going through the directory's descriptor lifts that limit.
pub fn with_path<T>(dir: &Path, act: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let path = dir.join(SOCKET);
    if path.as_os_str().len() < 100 {
        return act(path);
    }
    let dir = File::open(dir)?;
    act(format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()).into())
}

pub fn bind(dir: &Path) -> io::Result<UnixListener> {
    with_path(dir, |path| {
        tolerate(fs::remove_file(&path), &[libc::ENOENT])?;
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        Ok(listener)
    })
}

pub(super) async fn serve(listener: UnixListener, inbox: Inbox, changes: broadcast::Sender<Change>) {
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (inbox, changes) = (inbox.clone(), changes.clone());
        tokio::spawn(async move {
            if let Err(error) = answer(&mut stream, &inbox, &changes).await {
                // If this fails too, the client has gone.
                let _ = send(&mut stream, &Err::<(), _>(format!("{error:#}"))).await;
            }
        });
    }
}

async fn send(stream: &mut UnixStream, value: &impl Serialize) -> Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(timeout(PATIENCE, stream.write_all(&line)).await??)
}

async fn answer(stream: &mut UnixStream, inbox: &Inbox, changes: &broadcast::Sender<Change>) -> Result<()> {
    // An agent that runs without privileges also answers its own user, who could stop it anyway.
    let uid = stream.peer_cred()?.uid();
    ensure!(uid == 0 || uid == nix::unistd::geteuid().as_raw(), "only root may use the control socket");
    let mut line = Vec::new();
    let mut reader = BufReader::new((&mut *stream).take(REQUEST_LIMIT));
    timeout(PATIENCE, reader.read_until(b'\n', &mut line)).await.context("no request came within 5 s")??;
    ensure!((line.len() as u64) < REQUEST_LIMIT, "the request is longer than the limit of {REQUEST_LIMIT} bytes");
    let request = serde_json::from_slice(&line).context("the agent does not understand this request")?;
    let mut changes = matches!(request, Request::Watch).then(|| changes.subscribe());
    let (reply, replied) = oneshot::channel();
    inbox.send(Message::Request(request, reply));
    send(stream, &Ok::<_, ()>(replied.await??)).await?;
    while let Some(changes) = &mut changes {
        let change = tokio::select! {
            change = changes.recv() => change.context("changes came faster than they were read")?,
            _ = stream.read_u8() => break,
        };
        send(stream, &Ok::<_, ()>(change)).await?;
    }
    Ok(())
}
