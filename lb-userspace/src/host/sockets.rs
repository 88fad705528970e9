//! The host's sockets at one moment, and whose they are.
//!
//! From its pod the agent sees no other process, but it sees every socket's cgroup. So it knows a component's connections by
//! the cgroup of the socket on which that component listens.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use anyhow::{Context, Result};
use lb_core::{coverage::Role, journal::MOST_NAMED};

use super::{cgroup, own};
use crate::sys::diag::{self, TcpSocket};

const KUBELET_PORT: u16 = 10_250;
const COMPONENTS: [(u16, &str, Role); 4] = [
    (KUBELET_PORT, "kubelet", Role::Kubelet),
    (10_256, "kube-proxy", Role::KubeProxy),
    (10_257, "kube-controller-manager", Role::Other),
    (10_259, "kube-scheduler", Role::Other),
];

/// Without cgroup v2 all of a user's sockets look alike.
pub fn is_anyones(socket: &TcpSocket) -> bool {
    socket.cgroup_id.is_none_or(|id| id == 1)
}

#[derive(Default)]
pub struct Sockets {
    listeners: Vec<TcpSocket>,
    pub outgoing: Vec<TcpSocket>,
}

impl Sockets {
    pub fn read() -> Result<Self> {
        let listeners = diag::listeners().context("cannot list sockets, which needs the module tcp_diag")?;
        let (listening, mut outgoing) =
            (BTreeSet::from_iter(listeners.iter().map(|it| it.local.port())), diag::established()?);
        outgoing.retain(|it| it.inode != 0 && !listening.contains(&it.local.port()));
        Ok(Self { listeners, outgoing })
    }

    /// The same without the agent's own, which takes much longer.
    pub fn read_others() -> Result<Self> {
        let (own_before, mut sockets) = (own::socket_inodes()?, Self::read()?);
        let own: BTreeSet<_> = own_before.into_iter().chain(own::socket_inodes()?).collect();
        sockets.listeners.retain(|it| !own.contains(&it.inode));
        sockets.outgoing.retain(|it| !own.contains(&it.inode));
        Ok(sockets)
    }

    pub fn has_kubelet(&self) -> bool {
        self.listeners.iter().any(|it| (it.local.port(), it.uid) == (KUBELET_PORT, 0))
    }

    /// Whether the socket's owner also listens on a port. nginx listens as root, and connects as another user.
    pub fn owner_listens_on(&self, socket: &TcpSocket, port: u16) -> bool {
        let is_owners = |it: &TcpSocket| it.cgroup_id == socket.cgroup_id && (it.uid == socket.uid || !is_anyones(it));
        self.listeners.iter().any(|it| it.local.port() == port && is_owners(it))
    }

    pub fn component(&self, socket: &TcpSocket) -> Option<(&'static str, Role)> {
        // Any user could listen on a component's port while that is free.
        let is_it = |&(port, _, role): &(_, _, Role)| {
            (socket.uid == 0 || role == Role::Other) && self.owner_listens_on(socket, port)
        };
        COMPONENTS.into_iter().find(is_it).map(|(_, name, role)| (name, role))
    }

    /// `cgroups` gives the cgroups' names, which takes a walk of their tree.
    pub fn owner(&self, socket: &TcpSocket, cgroups: &LazyCell<BTreeMap<u64, String>>) -> String {
        match self.component(socket) {
            _ if is_anyones(socket) => format!("a process of user {}", socket.uid),
            Some((name, _)) => name.into(),
            None => socket.cgroup_id.and_then(|id| cgroups.get(&id).cloned()).unwrap_or("another process".into()),
        }
    }

    /// Names some of the clients that have these addresses. A pod or another machine is named by its address.
    pub fn name_clients(&self, clients: &[SocketAddr]) -> Vec<String> {
        let sockets: BTreeMap<_, _> = self.outgoing.iter().map(|socket| (socket.local, socket)).collect();
        let cgroups: LazyCell<_> = LazyCell::new(cgroup::names);
        let name = |client: &SocketAddr| match sockets.get(client) {
            Some(socket) => (self.component(socket).is_none(), self.owner(socket, &cgroups)),
            None => (true, client.ip().to_string()),
        };
        let components_first: BTreeSet<_> = clients.iter().map(name).collect();
        components_first.into_iter().take(MOST_NAMED).map(|(_, name)| name).collect()
    }
}
