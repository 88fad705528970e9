//! Completes the agent's list of clients with what only `lbctl` can afford or see: the pods' connections, and the owners.

use std::collections::BTreeSet;

use lb_core::{coverage::Gap, model::Dataplane};

use super::{node, owners};
use crate::{
    config::Dirs,
    control::schema::{Status, Unprotected},
    sys::{
        conntrack::{self, Conntrack, Phase},
        network,
    },
};

const OF_AN_ENDPOINT: &str =
    "a pod's connection to the endpoint is not intercepted: let it use the `kubernetes` Service";

/// Pods' connections pass through the node, so conntrack has them. Listing those takes a walk of its whole table.
fn add_pods(dirs: &Dirs, status: &mut Status) -> anyhow::Result<()> {
    let flows = node::flows(dirs)?;
    let Some(clients) = status.clients.as_mut() else { return Ok(()) };
    let is_pods = |client: std::net::SocketAddr| !network::is_local(client.ip()).unwrap_or(true);
    clients.protected +=
        flows.iter().filter(|flow| flow.dataplane == Dataplane::Netfilter && is_pods(flow.client)).count();
    if conntrack::count().is_none() {
        return Ok(());
    }
    let unwatched = status.pods.iter().filter(|pods| pods.state.hides_clients()).filter_map(|pods| pods.service);
    let mut targets: Vec<_> = unwatched.map(|service| (service, Gap::Service.to_string())).collect();
    targets.extend(status.backends.iter().map(|backend| (backend.address, Gap::Direct.to_string())));
    targets.extend(status.endpoints.iter().filter_map(|endpoint| Some((endpoint.address?, OF_AN_ENDPOINT.into()))));
    let (conntrack, mut listed) = (Conntrack::open()?, BTreeSet::new());
    // What dials an address of this node may come from any machine.
    for (dials, reason) in targets.into_iter().filter(|&(address, _)| {
        listed.insert(address) && (is_pods(address) || status.pods.iter().any(|pods| pods.service == Some(address)))
    }) {
        let open =
            conntrack.list(dials)?.into_iter().filter(|entry| entry.phase == Phase::Open && is_pods(entry.client));
        clients.unprotected.extend(open.map(|entry| Unprotected {
            client: format!("the pod at {}", entry.client.ip()),
            address: entry.client,
            dials,
            reason: reason.clone(),
        }));
    }
    Ok(())
}

pub fn complete(dirs: &Dirs, status: &mut Status) {
    if status.clients.is_some()
        && let Err(error) = add_pods(dirs, status)
    {
        status.warnings.push(format!("cannot list the pods' connections: {error:#}"));
    }
    let Some(unprotected) =
        status.clients.as_mut().map(|clients| &mut clients.unprotected).filter(|all| !all.is_empty())
    else {
        return;
    };
    let owners = owners::of_connections(unprotected.iter().map(|each| (each.address, each.dials)).collect());
    for (each, owner) in unprotected.iter_mut().zip(owners).filter(|(_, owner)| owner.process.is_some()) {
        each.client = owner.to_string();
    }
}
