//! The host's clients that go straight to an apiserver, and so are not moved when it fails.

use std::collections::BTreeSet;

use anyhow::Result;

use super::{CheckResult, Findings};
use crate::{
    config::Dirs,
    control::schema::Status,
    ctl::{node, owners},
    sys::{diag, network},
};

const CHECK: &str = "clients";
const MOST_NAMED: usize = 8;

fn bypassing(dirs: &Dirs, status: &Status) -> Result<BTreeSet<String>> {
    let list = || {
        // A control-plane node's own controllers are meant to use its own apiserver.
        let remote = status.backends.iter().filter(|backend| !network::is_local(backend.address.ip()).unwrap_or(false));
        remote.map(|backend| diag::connected_to(backend.address)).collect::<Result<Vec<_>, _>>()
    };
    // A connection that opens or closes meanwhile may be missing from the flows, so only one in both lists counts.
    let (before, flows, after) = (list()?, node::flows(dirs)?, list()?);
    let lasting: BTreeSet<_> = before.iter().flatten().map(|socket| socket.cookie).collect();
    let through_vip: BTreeSet<_> = flows.iter().filter(|f| f.vip.is_some()).map(|f| (f.source, f.backend)).collect();
    let direct: Vec<_> = (after.iter().flatten())
        .filter(|socket| socket.inode != 0 && lasting.contains(&socket.cookie))
        .filter(|socket| !through_vip.contains(&(socket.local, socket.remote)))
        .collect();
    let owners = owners::of_sockets(&direct.iter().copied().map(Some).collect::<Vec<_>>());
    let others = owners
        .iter()
        .zip(direct)
        .filter(|(owner, _)| !matches!(owner.process.as_deref(), Some("apiserver-lb" | "lbctl")));
    Ok(others.map(|(owner, socket)| format!("{owner} to {}", socket.remote)).collect())
}

pub fn check(dirs: &Dirs, status: &Status, findings: &mut Findings) {
    match bypassing(dirs, status) {
        Err(error) => findings.add(CheckResult::Skip, CHECK, format!("{error:#}")),
        Ok(clients) if clients.is_empty() => findings.add(CheckResult::Ok, CHECK, "none on the host bypasses the VIP"),
        Ok(clients) => {
            let mut named: Vec<_> = clients.iter().take(MOST_NAMED).cloned().collect();
            if clients.len() > MOST_NAMED {
                named.push(format!("and {} more", clients.len() - MOST_NAMED));
            }
            let detail = format!("these bypass the VIP and have no failover; point them at it: {}", named.join(", "));
            findings.add(CheckResult::Warn, CHECK, detail);
        }
    }
}
