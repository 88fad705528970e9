//! `--drain-on-cordon`: follows the control-plane Nodes, and writes the orders that [`Cordons`] decides on.

use std::time::Duration;

use anyhow::Result;
use kube::{
    Client, ResourceExt,
    api::{DynamicObject, ListParams},
    runtime::watcher,
};
use lb_common::Tier;
use lb_core::{
    balance::Rebalance,
    cordon::{ControlPlane, Cordons, Decision},
    model::{Disconnect, Drain, PlanEntry},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tracing::info;

use super::{
    access::{ApiAccess, changed, explain, status_of, with_timeout},
    drains::{self, ORDERS, Records},
    nodes, rebalances,
    watch::{Backoff, follow},
};
use crate::{sys::network, text::since_1970};

/// No kubelet can give its own Node this label.
const LABEL: &str = "node-role.kubernetes.io/control-plane";
const AUTHOR: Option<&str> = Some("apiserver-lb");
/// Orders expire with no event to say so.
const RECHECK_INTERVAL: Duration = Duration::from_secs(30);
const LONGEST_PAUSE_WHEN_DENIED: Duration = Duration::from_secs(120);

pub async fn keep(mut access: ApiAccess, warn: impl Fn(Vec<String>)) {
    let (mut cordons, mut backoff, plan) = (Cordons::default(), Backoff::new(), access.plan.clone());
    loop {
        let started = Instant::now();
        let outcome = access.session(async |client| run(client, &mut cordons, plan.clone(), &warn).await).await;
        if started.elapsed() > Duration::from_secs(10) {
            backoff.reset();
        }
        if let Some(Err(error)) = outcome.filter(|_| backoff.failures() >= 3) {
            let is_denied = matches!(status_of(&error), Some(401 | 403));
            let remedy = if is_denied { "; deploy/cordon-rights.yaml has the rights" } else { "" };
            warn(vec![format!("--drain-on-cordon does not work: {}{remedy}", explain(&error))]);
            if is_denied {
                access.pause(backoff.pause_when_denied(LONGEST_PAUSE_WHEN_DENIED)).await;
            }
        }
        backoff.wait().await;
    }
}

async fn run(
    client: Client,
    cordons: &mut Cordons,
    mut plan: watch::Receiver<Vec<PlanEntry>>,
    warn: &impl Fn(Vec<String>),
) -> Result<()> {
    let ((new_nodes, mut nodes), (new_orders, mut orders)) = (watch::channel(None), watch::channel(None));
    let watch_nodes = follow(nodes::api(client.clone()), watcher::Config::default().labels(LABEL), |all, _| {
        new_nodes.send_replace(Some(Vec::from_iter(all.into_iter().map(control_plane))));
    });
    let watch_orders = drains::watch(client.clone(), ORDERS, |records, version| {
        new_orders.send_replace(Some((records, version)));
    });
    let react = async {
        loop {
            let seen = nodes.borrow_and_update().clone().zip(orders.borrow_and_update().clone());
            let backends = plan.borrow_and_update().clone();
            if let Some((nodes, (records, version))) = seen {
                match reconcile(&client, cordons, nodes, &backends, records, version).await {
                    // Another agent wrote first, and the watch will bring that.
                    Err(error) if status_of(&error) == Some(409) => {}
                    result => result?,
                }
                warn(Vec::new());
            }
            tokio::select! {
                () = changed(&mut nodes) => {}
                () = changed(&mut orders) => {}
                () = changed(&mut plan) => {}
                () = sleep(RECHECK_INTERVAL) => {}
            }
        }
    };
    tokio::select! {
        result = watch_nodes => result,
        result = watch_orders => result,
        result = react => result,
    }
}

fn control_plane(node: &DynamicObject) -> ControlPlane {
    let is_cordoned = node.data["spec"]["unschedulable"] == true;
    ControlPlane { name: node.name_any(), is_cordoned, addresses: nodes::addresses(node) }
}

/// An apiserver may advertise another address than its Node has, and only that node's agent can tell.
fn with_own_apiserver(mut nodes: Vec<ControlPlane>, plan: &[PlanEntry]) -> Vec<ControlPlane> {
    let is_this = |node: &&mut ControlPlane| {
        node.is_cordoned && node.addresses.iter().any(|&ip| network::is_local(ip).unwrap_or(false))
    };
    for node in nodes.iter_mut().filter(is_this) {
        node.addresses.extend(plan.iter().filter(|entry| entry.tier == Tier::Own).map(|entry| entry.address.ip()));
    }
    nodes
}

async fn list_control_planes(client: &Client) -> Result<Vec<ControlPlane>> {
    let list = with_timeout(nodes::api(client.clone()).list(&ListParams::default().labels(LABEL))).await?;
    Ok(list.iter().map(control_plane).collect())
}

async fn reconcile(
    client: &Client,
    cordons: &mut Cordons,
    watched: Vec<ControlPlane>,
    plan: &[PlanEntry],
    mut records: Records,
    version: Option<String>,
) -> Result<()> {
    let now = since_1970().as_secs();
    records.drains.retain(|_, drain| !drain.has_expired(now));
    let mut decide = |nodes| cordons.decide(&with_own_apiserver(nodes, plan), plan, &records.drains);
    let mut decisions = decide(watched);
    if !decisions.is_empty() {
        // Another agent's drain can arrive before the cordon that it stands for, and would look as if that had ended. A
        // list is never older than the orders that we have already seen.
        decisions = decide(list_control_planes(client).await?);
    }
    let mut annotations = rebalances::without_expired(&records.rebalances);
    for (&backend, decision) in &decisions {
        let (id, fleet_size) = (fastrand::u32(..), nodes::count(client).await?);
        let drain = match decision {
            Decision::Drain(node) => Some(Drain {
                since: Some(now),
                until: None,
                disconnect: Some(Disconnect::for_fleet(id, fleet_size)),
                reason: Some(format!("the Node {node} is cordoned")),
                cordoned: Some(node.clone()),
            }),
            Decision::Refill => {
                let order = Rebalance::refill(backend, plan, id, fleet_size, now);
                annotations.extend([rebalances::annotation(Some(backend), order, AUTHOR)]);
                None
            }
            Decision::Forget => None,
        };
        annotations.extend(drains::annotations([(backend, drain)], AUTHOR));
    }
    if !annotations.is_empty() {
        drains::write(client, ORDERS, annotations, version.as_deref()).await?;
    }
    for (backend, decision) in decisions {
        match decision {
            Decision::Drain(node) => info!(%backend, "drained {backend} for the cluster, as {node} is cordoned"),
            Decision::Refill => info!(%backend, "ended the drain of {backend}, and ordered a rebalance"),
            Decision::Forget => info!(%backend, "ended the drain of {backend}, for which no cordon calls any more"),
        }
    }
    Ok(())
}
