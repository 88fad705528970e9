//! Lists the host's clients of the API, and whether a dataplane carries each. It blocks.

use std::{cell::LazyCell, collections::BTreeMap};

use anyhow::Result;
use lb_core::{
    coverage::{Client, Ports, Role, Survey},
    model::Dataplane,
};

use super::{Environment, ebpf::maps::Maps};
use crate::{
    control::schema::Flow,
    host::{
        cgroup,
        sockets::{Sockets, is_anyones},
    },
    sys::diag::{self, TcpSocket},
};

/// An apiserver, or the balancer of kubespray, k3s, RKE2, k0s, Talos or MicroK8s, listens on one of these.
const SERVER_PORTS: [u16; 5] = [6443, 6444, 7443, 7445, 16_443];
const OTHER_ENDPOINT_PORTS: [u16; 2] = [443, 8443];

pub fn take(ports: &Ports, environment: &Environment) -> Result<Survey> {
    let sockets = Sockets::read_others()?;
    let flows: BTreeMap<_, _> = flows(environment)?
        .into_iter()
        .filter_map(|flow| Some(((flow.client, flow.peer()), (flow.vip?, flow.backend))))
        .collect();
    let cgroups: LazyCell<_> = LazyCell::new(cgroup::names);
    let client = |socket: &TcpSocket| {
        let flow = flows.get(&(socket.local, socket.remote));
        let (port, role) = (socket.remote.port(), sockets.component(socket).map_or(Role::Other, |(_, role)| role));
        let is_usual = SERVER_PORTS.contains(&port) || OTHER_ENDPOINT_PORTS.contains(&port);
        if !ports.contains(&port) && (role == Role::Other || (is_anyones(socket) && !is_usual)) {
            return None;
        }
        // One that has ended meanwhile is missing from the flows too.
        if flow.is_none() && diag::find(socket.local, socket.remote).ok()?.is_none_or(|now| now.inode == 0) {
            return None;
        }
        Some(Client {
            // Nobody asks for the name of a protected client.
            name: if flow.is_some() && role == Role::Other { String::new() } else { sockets.owner(socket, &cgroups) },
            role,
            address: socket.local,
            dialled: flow.map_or(socket.remote, |&(vip, _)| vip),
            carried_to: flow.map(|&(_, backend)| backend),
            is_server: SERVER_PORTS.into_iter().any(|port| sockets.owner_listens_on(socket, port)),
        })
    };
    Ok(Survey { clients: sockets.outgoing.iter().filter_map(client).collect(), has_kubelet: sockets.has_kubelet() })
}

/// Until this agent has loaded the connect hook, only an earlier agent's table tells what the hook's clients dialled.
/// Without it they would seem to have dialled their apiserver.
fn flows(Environment { pinning, inspector, .. }: &Environment) -> Result<Vec<Flow>> {
    let root = pinning.readable().filter(|_| inspector.maps(Dataplane::Socket).is_none());
    let inherited = root.map(|root| Maps::open_pinned_if_readable(root, Dataplane::Socket)).transpose()?.flatten();
    let mut flows = inherited.map(|maps| maps.flows()).transpose()?.unwrap_or_default();
    flows.extend(inspector.flows()?);
    Ok(flows)
}
