//! `lbctl drain` and `undrain` on one node, and what they share with the same for a whole cluster.

use std::{net::SocketAddr, thread::sleep, time::Duration};

use anyhow::{Result, ensure};
use clap::Args;
use lb_core::model::{BackendState, Disconnect, Drain};

use super::api;
use crate::{
    config::{Dirs, Seed, values},
    control::{
        client,
        schema::{Request, Status},
    },
    process::block_on,
    text::since_1970,
};

const WAIT_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Args)]
pub struct Terms {
    /// End the drain by itself after this long, as in 30m or 2h
    #[arg(long = "for", value_name = "DURATION", value_parser = values::long_duration)]
    duration: Option<Duration>,
    /// Also move the connections that it has, by resetting each once at a quiet moment. Watches resume, but this can
    /// fail a slow write, cut `kubectl logs -f`, `exec` and `port-forward`, and end `kubectl get -w` without an error
    #[arg(long)]
    pub disconnect: bool,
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
        }
    }
}

/// Prints a line to standard error each time that it differs from the last.
#[derive(Default)]
pub struct Progress(String);

impl Progress {
    pub fn show(&mut self, line: String) {
        if line != self.0 {
            eprintln!("{line}");
            self.0 = line;
        }
    }
}

/// Of a name's addresses, those that the agent knows. If it knows none, the agent gets to say so.
fn backends_named(dirs: &Dirs, seed: &Seed) -> Result<Vec<SocketAddr>> {
    let status: Status = client::request(&dirs.state, &Request::Status)?;
    let named = block_on(api::resolve(seed))?;
    let known: Vec<_> = status.backends.iter().map(|backend| backend.address).filter(|a| named.contains(a)).collect();
    Ok(if known.is_empty() { named } else { known })
}

pub fn drain(dirs: &Dirs, seed: &Seed, terms: &Terms) -> Result<()> {
    let (backends, force) = (backends_named(dirs, seed)?, terms.force);
    for &backend in &backends {
        // An agent of the first release understands only the plain request.
        let request = match terms.drain(0) {
            Drain { until: None, disconnect: None, .. } => Request::Drain { backend, drain: true, force },
            terms => Request::DrainOnTerms { backend, terms, force },
        };
        client::request::<()>(&dirs.state, &request)?;
    }
    if terms.wait { wait(dirs, &backends) } else { Ok(()) }
}

pub fn undrain(dirs: &Dirs, seed: &Seed) -> Result<()> {
    let request = |backend| client::request(&dirs.state, &Request::Drain { backend, drain: false, force: false });
    backends_named(dirs, seed)?.into_iter().try_for_each(request)
}

fn wait(dirs: &Dirs, drained: &[SocketAddr]) -> Result<()> {
    let mut progress = Progress::default();
    loop {
        let mut backends = client::request::<Status>(&dirs.state, &Request::Status)?.backends;
        backends.retain(|backend| drained.contains(&backend.address));
        let left: u64 = backends.iter().map(|backend| backend.connections).sum();
        progress.show(format!("connections left: {left}"));
        if left == 0 {
            return Ok(());
        }
        let is_drained = backends.iter().any(|b| !b.drains.is_empty() || b.state == BackendState::Draining);
        ensure!(is_drained, "the drain has ended, with connections left");
        sleep(WAIT_INTERVAL);
    }
}
