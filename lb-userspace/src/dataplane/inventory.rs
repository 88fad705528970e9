//! What earlier agents have left on the node: finding it when an agent starts, and removing it for `lbctl cleanup`.

use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use lb_core::{
    model::{Dataplane, Interception},
    vip::Inheritance,
};
use socket2::{Domain, Socket, Type};
use tracing::warn;

use super::{
    Environment, Scope,
    ebpf::{hidden, maps::Maps, pins},
    packet, socket,
};
use crate::{
    host::cgroup::{Cgroup, mount_points},
    probe::syn,
    sys::{
        address::VipAddress,
        bpf::{self, AttachType},
        filter::Filter,
        network::{self, VipRoute},
        rules,
        tables::TableRoute,
    },
};

pub struct Inventory {
    socket: Inheritance,
    packet: Inheritance,
    /// The backends of the pinned plans.
    pub planned: Vec<SocketAddr>,
    /// The backends that have connections through the pinned dataplanes.
    pub connected: Vec<SocketAddr>,
    pub intercepted: Vec<Interception>,
}

impl Inventory {
    /// Looks at the node, and recovers the pins of hidden programs where it may. It blocks.
    pub fn take(environment: &Environment) -> Self {
        // The proxy that these rules led to has ended with its agent. If they stay, the proxy's worker says why.
        let _ = rules::reconcile(&BTreeSet::new(), |_| true);
        let [socket, packet] = Dataplane::EBPF.map(|dataplane| match inheritance(dataplane, environment) {
            // The programs of an agent that pinned nothing outlive its lock by a moment.
            Inheritance::Hidden => {
                std::thread::sleep(Duration::from_millis(500));
                inheritance(dataplane, environment)
            }
            other => other,
        });
        let mut inventory =
            Self { socket, packet, planned: Vec::new(), connected: Vec::new(), intercepted: Vec::new() };
        let Some(root) = environment.pinning.readable() else { return inventory };
        environment.own.lock().cgroup_programs.extend(socket::pinned_programs(root));
        for maps in Dataplane::EBPF.into_iter().filter_map(|dataplane| Maps::open_pinned(root, dataplane).ok()?) {
            let planned = maps.plan().map(|plan| plan.backends().to_vec()).unwrap_or_default();
            inventory.planned.extend(planned.iter().map(|backend| SocketAddr::from(backend.address)));
            inventory.intercepted.extend(maps.interceptions().unwrap_or_default());
            let counts = maps.connections().unwrap_or_default();
            inventory.connected.extend(counts.into_iter().filter(|&(_, count)| count > 0).map(|(backend, _)| backend));
        }
        // The connect hook has a VIP that tc cannot serve in the same way as an endpoint.
        inventory.intercepted.retain(|each| !each.outlives_agent && !environment.config.vips().contains(&each.address));
        inventory
    }

    pub fn of(&self, dataplane: Dataplane) -> Inheritance {
        match dataplane {
            Dataplane::Socket => self.socket,
            Dataplane::Packet => self.packet,
            Dataplane::Proxy | Dataplane::Local => Inheritance::Remnants,
        }
    }
}

fn inheritance(dataplane: Dataplane, environment: &Environment) -> Inheritance {
    let Environment { config, pinning, .. } = environment;
    if pinning.readable().is_some_and(|root| pins::exist(root, dataplane)) {
        return Inheritance::Pinned;
    }
    let vips: Vec<_> = config.vips().into_iter().filter(|&vip| Dataplane::ebpf_for(vip) == dataplane).collect();
    let may_be_attached = match dataplane {
        Dataplane::Socket => Cgroup::open(config.cgroup.as_deref())
            .is_ok_and(|cgroup| has_programs(cgroup.fd(), AttachType::BPF_CGROUP_INET4_CONNECT)),
        // Without a bpffs, a classic filter outlives its agent as a matter of course, and is simply replaced.
        _ => VipRoute::all().unwrap_or_default().iter().any(|route| {
            has_programs(route.ifindex, AttachType::BPF_TCX_EGRESS)
                || (pinning.writable().is_some() && Filter { ifindex: route.ifindex, ingress: false }.exists())
        }),
    };
    if !may_be_attached {
        return Inheritance::Remnants;
    }
    let is_attached = match (hidden::find(dataplane), pinning.writable()) {
        (Ok(Some(found)), Some(root)) => match found.pin(root, config.ingress_hook) {
            Ok(()) => {
                warn!(
                    "the {dataplane} dataplane's pins were hidden, probably by a second bpffs, and are pinned afresh"
                );
                return Inheritance::Pinned;
            }
            Err(error) => {
                warn!("cannot pin the {dataplane} dataplane's hidden programs afresh: {error:#}");
                true
            }
        },
        (Ok(found), _) => found.is_some(),
        (Err(_), _) => vips.into_iter().any(is_forwarded),
    };
    if is_attached { Inheritance::Hidden } else { Inheritance::Remnants }
}

fn has_programs(target: u32, hook: AttachType) -> bool {
    bpf::attached(target, hook).is_ok_and(|attached| !attached.ids.is_empty())
}

/// Whether something in the kernel is sending a VIP's connections elsewhere. Finding that out needs no capability.
fn is_forwarded(vip: SocketAddr) -> bool {
    let attempt = || {
        let socket = Socket::new(Domain::for_address(vip), Type::STREAM, None)?;
        syn::never_finish_handshake(&socket)?;
        socket.connect_timeout(&vip.into(), Duration::from_millis(150))?;
        socket.local_addr()
    };
    // A listener on this node would have been reached from loopback, or from the VIP itself.
    let is_redirected = |source: SocketAddr| {
        let source = source.ip().to_canonical();
        !source.is_loopback() && source != vip.ip()
    };
    let is_routed_to_us = vip.ip().is_loopback() || VipRoute::of(vip.ip()).is_ok_and(|route| route.is_some());
    // The kernel passes over a backend that has failed, so a few tries find one that works.
    is_routed_to_us && (0..3).any(|_| attempt().is_ok_and(|source| source.as_socket().is_some_and(is_redirected)))
}

/// Takes every dataplane off the node, and returns a description of each thing that was there.
pub fn remove_everything(root: &Path) -> Result<Vec<String>> {
    let mut removed = Vec::new();
    for dataplane in Dataplane::EBPF {
        let was_pinned = pins::exist(root, dataplane);
        if !was_pinned && hidden::find(dataplane).is_err() && may_be_hidden(dataplane)? {
            bail!(
                "the {dataplane} dataplane may still be attached, but it is not pinned in {}, and a second bpffs may \
                 hide its pins; unmount that, or run this with the capability SYS_ADMIN",
                root.display()
            );
        }
        let mut count =
            if was_pinned { remove(dataplane, Maps::open_pinned(root, dataplane).ok().flatten(), root)? } else { 0 };
        let mut last_found = None;
        while let Ok(Some(found)) = hidden::find(dataplane) {
            if last_found.replace(found.id()) == Some(found.id()) {
                bail!("cannot detach the {dataplane} dataplane's hidden programs");
            }
            count += 1 + remove(dataplane, found.maps().ok(), root)?;
            found.detach().with_context(|| format!("cannot detach the {dataplane} dataplane's hidden programs"))?;
        }
        if count + remove(dataplane, None, root)? > 0 {
            removed.push(format!("the {dataplane} dataplane"));
        }
    }
    if rules::reconcile(&BTreeSet::new(), |_| true).context("cannot remove a routing rule")? > 0 {
        removed.push("the VIPs' routing rules".into());
    }
    if TableRoute::remove_all().context("cannot remove a route to the floating VIP")? > 0 {
        removed.push("the floating VIP's routes".into());
    }
    if VipAddress::remove_all(|_| false).context("cannot take a VIP off the node")? > 0 {
        removed.push("the VIPs' addresses".into());
    }
    Ok(removed)
}

fn remove(dataplane: Dataplane, maps: Option<Maps>, root: &Path) -> Result<usize> {
    let unrouted = if dataplane == Dataplane::Packet { packet::take_out_of_path(maps, &Scope::Everything)? } else { 0 };
    Ok(unrouted + pins::remove(root, dataplane)?)
}

/// What can be told about hidden programs without the right to list them.
fn may_be_hidden(dataplane: Dataplane) -> Result<bool> {
    if dataplane == Dataplane::Packet {
        return Ok(VipRoute::all()?.iter().any(|route| has_programs(route.ifindex, AttachType::BPF_TCX_EGRESS)));
    }
    let bpffs = mount_points("bpf")?;
    let is_stacked = bpffs.iter().collect::<BTreeSet<_>>().len() < bpffs.len();
    let v6 = network::has_ipv6().then_some(SocketAddr::from((Ipv6Addr::LOCALHOST, 6443)));
    let is_hooked = [SocketAddr::from((Ipv4Addr::LOCALHOST, 6443))].into_iter().chain(v6).any(is_forwarded);
    let root_has_programs =
        Cgroup::open(None).is_ok_and(|root| has_programs(root.fd(), AttachType::BPF_CGROUP_INET4_CONNECT));
    Ok(is_hooked || (is_stacked && root_has_programs))
}
