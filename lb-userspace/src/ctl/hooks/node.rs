//! What `helm test` and `helm uninstall` do on each node.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use lb_core::{
    calico::{self, NAME},
    model::{Dataplane, VipState},
};
use tokio::time::{Instant, sleep};

use super::Release;
use crate::{
    config::Dirs,
    ctl::{cleanup, node},
    dataplane::ebpf::pins,
    kube::calico::config_map,
    state::lock::Lock,
};

/// A new agent moves a connection that is never quiet only after a minute.
const PROTECTION_TIMEOUT: Duration = Duration::from_secs(90);
/// kubelet gives a pod this long to stop.
const AGENT_STOP_TIMEOUT: Duration = Duration::from_secs(40);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(200);

pub async fn test(dirs: &Dirs) -> Result<String> {
    let look = || {
        let status = node::status(dirs)?;
        let kubelet = status
            .clients
            .as_ref()
            .map(|clients| format!("kubelet is {}", clients.of_kubelet()))
            .context("no agent answers")?;
        ensure!(!status.summary().lacks_protection(), "{kubelet}");
        ensure!(status.ready, "the agent is not ready, and `lbctl status` says why");
        Ok(kubelet)
    };
    let started = Instant::now();
    loop {
        match look() {
            Err(_) if started.elapsed() < PROTECTION_TIMEOUT => sleep(Duration::from_secs(1)).await,
            result => return result,
        }
    }
}

pub async fn check(release: &mut Release, dirs: &Dirs) -> Result<String> {
    let has_pins = Dataplane::EBPF.into_iter().any(|dataplane| pins::exist(&dirs.pins, dataplane));
    if !has_pins && !Lock::is_held(dirs) {
        return Ok("this node serves no VIP".into());
    }
    let (status, flows) = (node::status(dirs)?, node::flows(dirs)?);
    // Another program has the other VIPs' ports, and goes on serving them.
    let served = status.vips.iter().filter(|vip| !matches!(vip.state, VipState::Yielded | VipState::Shadowed));
    let served: Vec<SocketAddr> = served.map(|vip| vip.address).collect();
    let mut dependents = Vec::new();
    for &vip in &served {
        if let count @ 1.. = flows.iter().filter(|flow| flow.vip == Some(vip)).count() {
            dependents.push(format!("{count} connections use the VIP {vip}, and `lbctl flows` shows whose"));
        }
    }
    if let Some(floating) = &status.floating {
        dependents.push(format!("it serves the floating VIP {}, whose clients cannot be counted", floating.address));
    }
    let map = release.request(async |client| config_map::read(client, config_map::detect(client).await?).await).await?;
    if let Some(vip) = served.iter().find(|&&vip| map.iter().any(|map| calico::names(&config_map::contents(map), vip)))
    {
        dependents
            .push(format!("Calico's ConfigMap {NAME} names the VIP {vip}, and `lbctl calico restore` undoes that"));
    }
    if !dependents.is_empty() {
        bail!("{}", dependents.join("; "));
    }
    Ok("no client of this node depends on a VIP".into())
}

/// Waits for that, and returns false if an agent goes on running.
pub async fn agent_has_stopped(dirs: &Dirs) -> bool {
    let started = Instant::now();
    while Lock::is_held(dirs) {
        if started.elapsed() > AGENT_STOP_TIMEOUT {
            return false;
        }
        sleep(LOCK_POLL_INTERVAL).await;
    }
    true
}

pub fn clean(dirs: &Dirs) -> Result<String> {
    let removed = cleanup::run(dirs)?;
    Ok(if removed.is_empty() { "nothing to remove".into() } else { format!("removed {}", removed.join(", ")) })
}
