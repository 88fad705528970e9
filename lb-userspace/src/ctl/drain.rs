//! `lbctl drain` and `undrain` on one node, and what they share with the same for a whole cluster.

use std::{
    net::SocketAddr,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use lb_core::model::{BackendState, Disconnect, Drain, Seed};

use super::api;
use crate::{
    config::{Dirs, values},
    control::{
        client,
        schema::{Request, Status},
    },
    kube::{access::explain, nodes},
    process::block_on,
    text::since_1970,
};

const WAIT_INTERVAL: Duration = Duration::from_millis(250);
/// This is long enough for an agent to restart, or to see a drain.
const DOUBT_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Args)]
pub struct Terms {
    /// End the drain by itself after this long, as in 30m or 2h
    #[arg(long = "for", value_name = "DURATION", value_parser = values::long_duration)]
    duration: Option<Duration>,
    /// Also move the connections that it has, by resetting each once at a quiet moment. Watches resume, but this can
    /// fail a slow write, cut `kubectl logs -f`, `exec` and `port-forward`, and end `kubectl get -w` without an error
    #[arg(long)]
    pub disconnect: bool,
    /// Why, for those who see the drain
    #[arg(long, value_name = "TEXT", value_parser = values::reason)]
    reason: Option<String>,
    /// Show progress until no connection is left
    #[arg(long)]
    pub wait: bool,
    /// Drain it even if no other backend is ready, or if the cluster does not list it
    #[arg(long)]
    pub force: bool,
}

impl Terms {
    /// The drain that starts now, for a fleet of this size.
    pub fn drain(&self, nodes: usize) -> Drain {
        let now = since_1970();
        Drain {
            since: Some(now.as_secs()),
            until: self.duration.map(|duration| (now + duration).as_secs_f64().ceil() as u64),
            disconnect: self.disconnect.then(|| Disconnect::for_fleet(fastrand::u32(..), nodes)),
            reason: self.reason.clone(),
            cordoned: None,
        }
    }
}

/// The state of `--wait`.
pub struct WaitState {
    last_line: String,
    last_without_doubt: Instant,
}

impl WaitState {
    pub fn new() -> Self {
        Self { last_line: String::new(), last_without_doubt: Instant::now() }
    }

    /// Prints a line to standard error, if it differs from the last.
    pub fn show(&mut self, line: String) {
        if line != self.last_line {
            eprintln!("{line}");
            self.last_line = line;
        }
    }

    /// `doubt` says why the count cannot be relied on.
    pub fn is_done(&mut self, connections: u64, doubt: Option<String>) -> Result<bool> {
        match doubt {
            Some(doubt) => self.tolerate(anyhow!(doubt)).map(|()| false),
            None => {
                self.last_without_doubt = Instant::now();
                Ok(connections == 0)
            }
        }
    }

    /// Returns the error only once there has been no reliable count for some time.
    pub fn tolerate(&self, error: anyhow::Error) -> Result<()> {
        if self.last_without_doubt.elapsed() < DOUBT_TIMEOUT { Ok(()) } else { Err(error) }
    }
}

/// Finds the backends that an address, a host's name or a Node's name stands for. If none of them is `known`, the caller
/// gets to say so. The API is asked only if DNS does not settle it.
pub async fn find_backends(
    seed: &Seed,
    known: &[SocketAddr],
    client: impl AsyncFnOnce() -> Result<kube::Client>,
) -> Result<Vec<SocketAddr>> {
    let resolved = api::resolve(seed).await;
    let mut found: Vec<_> = resolved.iter().flatten().copied().filter(|address| known.contains(address)).collect();
    if found.is_empty() && seed.address().is_none() {
        let of_node = async { nodes::addresses_of(&client().await?, &seed.host).await }.await;
        let why = of_node.as_ref().map_or_else(
            |error| format!("the Nodes cannot be read: {}", explain(error)),
            |_| "no Node has that name".into(),
        );
        let ips = of_node.unwrap_or_default();
        let Some(&first) = ips.first() else { return resolved.map_err(|error| anyhow!("{error:#}; and {why}")) };
        found.extend(known.iter().filter(|backend| ips.contains(&backend.ip())));
        found.extend(found.is_empty().then_some(SocketAddr::new(first, seed.port)));
    }
    if found.is_empty() { resolved } else { Ok(found) }
}

fn backends_named(dirs: &Dirs, seed: &Seed) -> Result<Vec<SocketAddr>> {
    let status: Status = client::request(&dirs.state, &Request::Status)?;
    let known: Vec<_> = status.backends.iter().map(|backend| backend.address).collect();
    let client = async || Ok(api::Cluster::of_operator(&Default::default(), &known).await?.client);
    block_on(find_backends(seed, &known, client))
}

pub fn drain(dirs: &Dirs, seed: &Seed, terms: &Terms) -> Result<()> {
    let (backends, force) = (backends_named(dirs, seed)?, terms.force);
    for &backend in &backends {
        client::request::<()>(&dirs.state, &Request::Drain { backend, terms: Some(terms.drain(0)), force })?;
    }
    if terms.wait { wait(dirs, &backends) } else { Ok(()) }
}

pub fn undrain(dirs: &Dirs, seed: &Seed) -> Result<()> {
    let request = |backend| client::request(&dirs.state, &Request::Drain { backend, terms: None, force: false });
    backends_named(dirs, seed)?.into_iter().try_for_each(request)
}

fn wait(dirs: &Dirs, drained: &[SocketAddr]) -> Result<()> {
    let mut progress = WaitState::new();
    loop {
        match client::request(&dirs.state, &Request::Status) {
            Ok(status) if has_none_left(&status, drained, &mut progress)? => return Ok(()),
            Ok(_) => {}
            Err(error) => progress.tolerate(error)?,
        }
        sleep(WAIT_INTERVAL);
    }
}

fn has_none_left(status: &Status, drained: &[SocketAddr], progress: &mut WaitState) -> Result<bool> {
    let backends = || status.backends.iter().filter(|backend| drained.contains(&backend.address));
    let left: u64 = backends().map(|backend| backend.connections).sum();
    let caveat = if status.pods_state().hides_clients() { "; pods are not protected, and so not counted" } else { "" };
    progress.show(format!("connections left: {left}{caveat}"));
    let is_drained = backends().any(|backend| !backend.drains.is_empty() || backend.state == BackendState::Draining);
    let doubt = if !status.ready {
        Some("the agent is not ready, so its count is not reliable")
    } else if status.counts_incomplete {
        Some("the agent cannot count every connection; see `lbctl status`")
    } else {
        ensure!(is_drained || left == 0, "the drain has ended, with connections left");
        None
    };
    progress.is_done(left, doubt.map(String::from))
}
