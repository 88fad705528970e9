//! Lists the host's clients of the API, and whether a dataplane carries each. It blocks.
//!
//! From its pod the agent sees no other process, but it sees every socket's cgroup. So it knows a component's connections by
//! the cgroup of the socket on which that component listens.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
};

use anyhow::{Context, Result};
use lb_core::coverage::{Client, Ports, Role, Survey};

use super::Inspector;
use crate::{
    host::{cgroup, own},
    sys::diag::{self, TcpSocket},
};

const KUBELET_PORT: u16 = 10_250;
const COMPONENTS: [(u16, &str, Role); 4] = [
    (KUBELET_PORT, "kubelet", Role::Kubelet),
    (10_256, "kube-proxy", Role::KubeProxy),
    (10_257, "kube-controller-manager", Role::Other),
    (10_259, "kube-scheduler", Role::Other),
];
/// An apiserver, or the balancer of kubespray, k3s, RKE2, k0s, Talos or MicroK8s, listens on one of these.
const SERVER_PORTS: [u16; 5] = [6443, 6444, 7443, 7445, 16_443];
const OTHER_ENDPOINT_PORTS: [u16; 2] = [443, 8443];

/// Without cgroup v2 all of root's sockets look alike.
fn is_anyones(socket: &TcpSocket) -> bool {
    socket.cgroup_id.is_none_or(|id| id == 1)
}

pub fn take(ports: &Ports, inspector: &Inspector) -> Result<Survey> {
    let listeners = diag::listeners().context("cannot list sockets, which needs the module tcp_diag")?;
    let (own_before, sockets) = (own::socket_inodes()?, diag::established()?);
    let own: BTreeSet<_> = own_before.into_iter().chain(own::socket_inodes()?).collect();
    let listening: BTreeSet<_> = listeners.iter().map(|listener| listener.local.port()).collect();
    let listens_on = |socket: &TcpSocket, port| {
        let mut others = listeners.iter().filter(|it| !own.contains(&it.inode));
        others.any(|it| (it.local.port(), it.cgroup_id, it.uid) == (port, socket.cgroup_id, socket.uid))
    };
    // Any user could listen on a component's port while that is free.
    let component = |socket: &TcpSocket| {
        COMPONENTS
            .into_iter()
            .find(|&(port, _, role)| (socket.uid == 0 || role == Role::Other) && listens_on(socket, port))
    };

    let flows: BTreeMap<_, _> = inspector
        .flows()?
        .into_iter()
        .filter_map(|flow| Some(((flow.client, flow.peer()), (flow.vip?, flow.backend))))
        .collect();
    let cgroups = LazyCell::new(cgroup::names);

    let client = |socket: &TcpSocket| {
        let (flow, component) = (flows.get(&(socket.local, socket.remote)), component(socket));
        let (port, role) = (socket.remote.port(), component.map_or(Role::Other, |(.., role)| role));
        let is_usual = SERVER_PORTS.contains(&port) || OTHER_ENDPOINT_PORTS.contains(&port);
        if !ports.contains(&port) && (role == Role::Other || (is_anyones(socket) && !is_usual)) {
            return None;
        }
        // One that has ended meanwhile is missing from the flows too.
        if flow.is_none() && !diag::find(socket.local, socket.remote).ok()?.is_some_and(|now| now.inode != 0) {
            return None;
        }
        let name = match component {
            _ if is_anyones(socket) => format!("a process of user {}", socket.uid),
            Some((_, name, _)) => name.into(),
            None if flow.is_some() => String::new(),
            None => {
                socket.cgroup_id.and_then(|id| cgroups.get(&id).cloned()).unwrap_or_else(|| "another process".into())
            }
        };
        Some(Client {
            name,
            role,
            address: socket.local,
            dialled: flow.map_or(socket.remote, |&(vip, _)| vip),
            carried_to: flow.map(|&(_, backend)| backend),
            is_server: SERVER_PORTS.into_iter().any(|port| listens_on(socket, port)),
        })
    };
    let is_outgoing = |socket: &&TcpSocket| {
        socket.inode != 0 && !own.contains(&socket.inode) && !listening.contains(&socket.local.port())
    };
    let has_kubelet = listeners.iter().any(|it| (it.local.port(), it.uid) == (KUBELET_PORT, 0));
    Ok(Survey { clients: sockets.iter().filter(is_outgoing).filter_map(client).collect(), has_kubelet })
}
