//! What earlier agents have left on the node: finding it when an agent starts, and removing it for `lbctl cleanup`.

use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use lb_core::{frontends::vip::Inheritance, model::Dataplane, node::Inventory};
use socket2::{Domain, Socket, Type};

use super::{
    Environment, Scope,
    ebpf::{maps::Maps, pins},
    netfilter, packet, socket,
};
use crate::{
    host::cgroup::{Cgroup, mount_points},
    probe::syn,
    sys::{
        address::VipAddress,
        bpf::{self, AttachType},
        filter::Filter,
        network::{self, VipRoute},
        tables::TableRoute,
    },
};

/// Looks at the node. It blocks.
pub fn take(environment: &Environment) -> Inventory {
    let [socket, packet] = Dataplane::EBPF.map(|dataplane| match inheritance(dataplane, environment) {
        // The programs of an agent that pinned nothing outlive its lock by a moment.
        Inheritance::Hidden => {
            std::thread::sleep(Duration::from_millis(500));
            inheritance(dataplane, environment)
        }
        other => other,
    });
    let unpinnable_dir = environment.pinning.writable().is_none().then(|| environment.config.dirs.pins.clone());
    let mut inventory = Inventory { socket, packet, unpinnable_dir, ..Inventory::default() };
    let Some(root) = environment.pinning.readable() else { return inventory };
    environment.own.lock().cgroup_programs.extend(socket::pinned_programs(root));
    for maps in Dataplane::EBPF.into_iter().filter_map(|dataplane| Maps::open_pinned(root, dataplane).ok()?) {
        let planned = maps.plan().map(|plan| plan.backends().to_vec()).unwrap_or_default();
        inventory.planned.extend(planned.iter().map(|backend| SocketAddr::from(backend.address)));
        inventory.intercepted.extend(maps.interceptions().unwrap_or_default());
        let counts = maps.connections().unwrap_or_default();
        inventory.connected.extend(counts.into_iter().filter(|&(_, count)| count > 0).map(|(backend, _)| backend));
    }
    inventory
}

fn inheritance(dataplane: Dataplane, environment: &Environment) -> Inheritance {
    let Environment { config, pinning, .. } = environment;
    if pinning.readable().is_some_and(|root| pins::exist(root, dataplane)) {
        return Inheritance::Pinned;
    }
    let is_attached = match dataplane {
        // Other programs use this hook too, so only a redirected connect shows that one of them is ours.
        Dataplane::Socket => {
            has_connect_hook(config.cgroup.as_deref())
                && config.vips().into_iter().any(|vip| vip.ip().is_loopback() && is_redirected(vip))
        }
        // Without a bpffs, a classic filter outlives its agent as a matter of course, and is simply replaced.
        _ => VipRoute::all().unwrap_or_default().iter().any(|route| {
            let has_filter = || Filter { ifindex: route.ifindex, ingress: false }.exists();
            (has_programs(route.ifindex, AttachType::BPF_TCX_EGRESS) || (pinning.writable().is_some() && has_filter()))
                && config.vips().into_iter().any(|vip| vip.ip() == route.vip && is_redirected(vip))
        }),
    };
    if is_attached { Inheritance::Hidden } else { Inheritance::Remnants }
}

fn has_programs(target: u32, hook: AttachType) -> bool {
    bpf::attached(target, hook).is_ok_and(|attached| !attached.ids.is_empty())
}

fn has_connect_hook(cgroup: Option<&Path>) -> bool {
    Cgroup::open(cgroup).is_ok_and(|cgroup| has_programs(cgroup.fd(), AttachType::BPF_CGROUP_INET4_CONNECT))
}

/// Whether something in the kernel is sending a VIP's connections elsewhere.
fn is_redirected(vip: SocketAddr) -> bool {
    let attempt = || {
        let socket = Socket::new(Domain::for_address(vip), Type::STREAM, None)?;
        syn::never_finish_handshake(&socket)?;
        socket.connect_timeout(&vip.into(), Duration::from_millis(150))?;
        socket.local_addr()
    };
    // A listener on this node would have been reached from loopback, or from the VIP itself.
    let left_the_node = |source: SocketAddr| {
        let source = source.ip().to_canonical();
        !source.is_loopback() && source != vip.ip()
    };
    // The kernel passes over a backend that has failed, so a few tries find one that works.
    (0..3).any(|_| attempt().is_ok_and(|source| source.as_socket().is_some_and(left_the_node)))
}

/// Takes every dataplane off the node, and returns a description of each thing that was there.
pub fn remove_everything(root: &Path) -> Result<Vec<String>> {
    let mut removed = Vec::new();
    for dataplane in Dataplane::EBPF {
        ensure!(
            pins::exist(root, dataplane) || !may_be_hidden(dataplane)?,
            "the {dataplane} dataplane may still be attached, but it is not pinned in {}, and a second bpffs may hide \
             its pins; unmount that, or reboot",
            root.display()
        );
        let mut count = 0;
        if dataplane == Dataplane::Packet {
            count += packet::take_out_of_path(Maps::open_pinned(root, dataplane).ok().flatten(), &Scope::Everything)?;
        }
        if count + pins::remove(root, dataplane)? > 0 {
            removed.push(format!("the {dataplane} dataplane"));
        }
    }
    if netfilter::remove_tables()? {
        removed.push("the nftables table".into());
    }
    if TableRoute::remove_all().context("cannot remove a route to the floating VIP")? > 0 {
        removed.push("the floating VIP's routes".into());
    }
    if VipAddress::remove_all(|_| false).context("cannot take a VIP off the node")? > 0 {
        removed.push("the VIPs' addresses".into());
    }
    Ok(removed)
}

/// Whether there are signs of programs that are not pinned. Listing programs would need the capability SYS_ADMIN.
fn may_be_hidden(dataplane: Dataplane) -> Result<bool> {
    let bpffs = mount_points("bpf")?;
    let is_stacked = bpffs.iter().collect::<BTreeSet<_>>().len() < bpffs.len();
    if dataplane == Dataplane::Packet {
        let is_hooked = |route: &VipRoute| has_programs(route.ifindex, AttachType::BPF_TCX_EGRESS);
        return Ok(is_stacked && VipRoute::all()?.iter().any(is_hooked));
    }
    let v6 = network::has_ipv6().then_some(SocketAddr::from((Ipv6Addr::LOCALHOST, 6443)));
    let is_hooked = [SocketAddr::from((Ipv4Addr::LOCALHOST, 6443))].into_iter().chain(v6).any(is_redirected);
    Ok(is_hooked || (is_stacked && has_connect_hook(None)))
}
