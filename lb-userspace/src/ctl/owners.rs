//! Whose a connection is: which process has its socket, and which pod that process belongs to.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    fs::{self, File},
    net::SocketAddr,
    os::unix::fs::DirEntryExt,
    path::Path,
    thread,
};

use lb_core::model::Dataplane;
use nix::sched::{CloneFlags, setns};
use serde::Serialize;

use super::processes;
use crate::{
    control::schema::Flow,
    sys::{
        conntrack,
        diag::{self, TcpSocket},
    },
};

/// kubelet keeps a directory here for each pod, named `NAMESPACE_NAME_UID`.
const POD_LOGS: &str = "/var/log/pods";
/// Where the host's cgroups are in the agent's container, and on the host itself.
const CGROUP_ROOTS: [&str; 4] = ["/host/cgroup/unified", "/host/cgroup", "/sys/fs/cgroup/unified", "/sys/fs/cgroup"];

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

/// A cgroup's id is the inode of its directory.
fn add_cgroup_names(dir: &Path, names: &mut BTreeMap<u64, String>) {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
        names.insert(entry.ino(), entry.file_name().to_string_lossy().into_owned());
        add_cgroup_names(&entry.path(), names);
    }
}

fn cgroup_names() -> BTreeMap<u64, String> {
    let mut names = BTreeMap::new();
    if let Some(root) = CGROUP_ROOTS.iter().map(Path::new).find(|root| root.join("cgroup.controllers").exists()) {
        add_cgroup_names(root, &mut names);
    }
    names
}

pub fn of_sockets(sockets: &[Option<&TcpSocket>]) -> Vec<Owner> {
    let holders = processes::holders(&sockets.iter().flatten().map(|socket| socket.inode).collect());
    let (pods, cgroups) = (pods(), std::cell::LazyCell::new(cgroup_names));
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
    // The connect hook leaves a socket connected to the backend, and the other dataplanes leave it at the VIP.
    let remote = |flow: &Flow| flow.vip.filter(|_| flow.dataplane != Dataplane::Socket).unwrap_or(flow.backend);
    let mut ends: Vec<_> = flows.iter().map(|flow| (flow.client, remote(flow))).collect();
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
