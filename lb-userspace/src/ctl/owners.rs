//! Whose a connection is: which process has its socket, and which pod that process belongs to.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    fs::{self, File},
    net::SocketAddr,
    thread,
};

use nix::sched::{CloneFlags, setns};
use serde::Serialize;

use super::processes;
use crate::{
    control::schema::Flow,
    host::cgroup,
    sys::{
        conntrack,
        diag::{self, TcpSocket},
    },
};

/// kubelet keeps a directory here for each pod, named `NAMESPACE_NAME_UID`.
const POD_LOGS: &str = "/var/log/pods";
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Owner {
    pub pid: Option<u32>,
    pub process: Option<String>,
    /// This is `NAMESPACE/NAME`.
    pub pod: Option<String>,
    /// The socket's cgroup stands in for a process that cannot be seen, as from a container.
    pub cgroup: Option<String>,
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.process, self.pid, &self.cgroup) {
            (Some(name), Some(pid), _) => write!(f, "{name}[{pid}]")?,
            (_, _, Some(cgroup)) => f.write_str(cgroup)?,
            _ => f.write_str("-")?,
        }
        self.pod.iter().try_for_each(|pod| write!(f, " in {pod}"))
    }
}

/// Each pod's name and UID.
fn pods() -> Vec<(String, String)> {
    let pod = |entry: fs::DirEntry| {
        let directory = entry.file_name().into_string().ok()?;
        let (name, uid) = directory.rsplit_once('_').filter(|(_, uid)| !uid.is_empty())?;
        Some((name.replacen('_', "/", 1), uid.to_owned()))
    };
    fs::read_dir(POD_LOGS).into_iter().flatten().flatten().filter_map(pod).collect()
}

/// Under systemd, the UID in a cgroup's name has underscores for its dashes.
fn pod_of(cgroups: &str, pods: &[(String, String)]) -> Option<String> {
    let cgroups = cgroups.replace('_', "-");
    pods.iter().find(|(_, uid)| cgroups.contains(&format!("pod{uid}"))).map(|(name, _)| name.clone())
}

fn of_sockets(sockets: &[Option<&TcpSocket>]) -> Vec<Owner> {
    let holders = processes::holders(&sockets.iter().flatten().map(|socket| socket.inode).collect());
    let (pods, cgroups) = (pods(), std::cell::LazyCell::new(cgroup::names));
    let owner = |socket: &TcpSocket| match holders.get(&socket.inode) {
        Some(process) => {
            let pod = pod_of(&process.cgroups(), &pods);
            Owner { pid: Some(process.pid), process: Some(process.name()), pod, cgroup: None }
        }
        None => Owner { cgroup: socket.cgroup_id.and_then(|id| cgroups.get(&id).cloned()), ..Owner::default() },
    };
    sockets.iter().map(|socket| socket.map(owner).unwrap_or_default()).collect()
}

/// Sockets by their local and remote address.
type Sockets = BTreeMap<(SocketAddr, SocketAddr), TcpSocket>;

fn add_sockets(ports: &BTreeSet<u16>, sockets: &mut Sockets) {
    for socket in ports.iter().flat_map(|&port| diag::connected_to_port(port).unwrap_or_default()) {
        sockets.entry((socket.local, socket.remote)).or_insert(socket);
    }
}

/// Entering a namespace changes only the calling thread, so this takes a thread of its own.
fn add_pods_sockets(ports: &BTreeSet<u16>, sockets: &mut Sockets) {
    let namespaces = processes::other_network_namespaces();
    thread::scope(|scope| {
        scope.spawn(|| {
            for namespace in namespaces.iter().flat_map(File::open) {
                if setns(namespace, CloneFlags::CLONE_NEWNET).is_ok() {
                    add_sockets(ports, sockets);
                }
            }
        });
    });
}

pub fn of_flows(flows: &[Flow]) -> Vec<Owner> {
    of_connections(flows.iter().map(|flow| (flow.client, flow.peer())).collect())
}

/// Takes the local and the remote address of each socket.
pub fn of_connections(mut ends: Vec<(SocketAddr, SocketAddr)>) -> Vec<Owner> {
    let mut sockets = Sockets::new();
    add_sockets(&ends.iter().map(|(_, remote)| remote.port()).collect(), &mut sockets);
    let mut pods_ports = BTreeSet::new();
    for ends in ends.iter_mut().filter(|ends| !sockets.contains_key(ends)) {
        // A masqueraded pod's connection has the node's address by the time that we see it.
        *ends = conntrack::before_nat(ends.0, ends.1).ok().flatten().unwrap_or(*ends);
        pods_ports.insert(ends.1.port());
    }
    if !pods_ports.is_empty() {
        add_sockets(&pods_ports, &mut sockets);
        add_pods_sockets(&pods_ports, &mut sockets);
    }
    of_sockets(&ends.iter().map(|ends| sockets.get(ends)).collect::<Vec<_>>())
}

#[test]
fn a_pod_is_found_under_either_cgroup_driver() {
    let pods = [("default/other".into(), "9".into()), ("kube-system/dns".into(), "12ab-34cd".into())];
    for cgroups in ["0::/kubepods/burstable/pod12ab-34cd/f00", "0::/kubepods-pod12ab_34cd.slice/cri-f00.scope"] {
        assert_eq!(pod_of(cgroups, &pods).as_deref(), Some("kube-system/dns"));
    }
    assert_eq!(pod_of("0::/system.slice/kubelet.service", &pods), None);
}
