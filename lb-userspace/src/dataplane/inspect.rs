//! What the dataplanes hold, for the status, the metrics and the health check. Nothing here changes them.

use std::{collections::BTreeMap, net::SocketAddr, path::Path, time::Duration};

use anyhow::Result;

use super::{
    Dataplanes,
    ebpf::{self, Ebpf, maps::Maps},
    vip::Proof,
};
use crate::{
    config::DataplaneChoice,
    pool::Entry,
    report::{self, CounterRow, Dataplane, Flow, Kernel, LinkRow, TableUse},
    sys::{diag, filter::Filter, monotonic_ns, network},
};

/// The maps, the attachments and the counters of the eBPF dataplanes.
pub fn kernel_report<'a>(all: impl IntoIterator<Item = &'a Maps>, pins: &Path) -> Result<Kernel> {
    let mut report = Kernel::default();
    for maps in all {
        let dataplane = maps.kind;
        report.maps.extend(maps.rows()?);
        report.counters.extend(counters(maps));
        let mut links = ebpf::links::inspect(&ebpf::maps::pin_dir(pins, dataplane));
        if dataplane == Dataplane::Packet {
            for interface in network::interfaces()? {
                for (ingress, hook) in [(true, "ingress"), (false, "egress")] {
                    let exists = Filter { ifindex: interface.index, ingress }.exists();
                    links.extend(exists.then(|| (format!("tc filter, {} {hook}", interface.name), true)));
                }
            }
        }
        report.links.extend(links.into_iter().map(|(name, attached)| LinkRow { dataplane, name, attached }));
    }
    Ok(report)
}

fn counters(maps: &Maps) -> impl Iterator<Item = CounterRow> {
    maps.counters().into_iter().map(|(name, count)| CounterRow { dataplane: maps.kind, name: name.into(), count })
}

impl Dataplanes {
    fn ebpf(&self) -> impl Iterator<Item = &Ebpf> {
        self.slots.iter().filter_map(|slot| slot.ebpf.as_ref())
    }

    pub fn vips(&self) -> Vec<report::Vip> {
        self.vips.iter().map(super::vip::Vip::report).collect()
    }

    /// Every VIP has proved its path, and has a backend that works.
    pub fn is_ready(&self, plan: &[Entry]) -> bool {
        self.vips
            .iter()
            .all(|vip| vip.is_ready() && plan.iter().any(|e| e.works() && vip.can_use(vip.dataplane, e.address)))
    }

    /// The addresses on which the proxy listens.
    pub fn listening(&self) -> Vec<SocketAddr> {
        let all = self.proxy.iter().flat_map(|proxy| proxy.shared.table().listening.clone());
        all.filter(|(_, state)| state.is_ok()).map(|(address, _)| address).collect()
    }

    pub fn is_testing(&self) -> bool {
        self.vips.iter().any(|vip| matches!(vip.proof, Proof::Running(_)))
    }

    pub fn warnings(&self) -> Vec<String> {
        let unnamed = self.vips.iter().filter(|vip| vip.unnamed && !vip.yielded).map(|vip| {
            let ip = vip.address.ip();
            format!("the apiservers' certificates do not name {ip}, so clients will reject it: add {ip} to apiServer.certSANs")
        });
        let unpinned =
            self.pins.is_none() && self.config.dataplane != DataplaneChoice::Proxy && self.ebpf().next().is_some();
        let unpinned = unpinned.then(|| {
            let dir = self.config.dirs.pins.display();
            format!("nothing can be pinned in {dir}, so forwarding will end with this process: mount a bpffs there")
        });
        unnamed.chain(unpinned).collect()
    }

    pub fn connections(&self) -> BTreeMap<SocketAddr, u64> {
        let proxied = self.proxy.iter().flat_map(|proxy| proxy.shared.table().counts.clone());
        let mut total = BTreeMap::new();
        for (backend, count) in self.ebpf().flat_map(|ebpf| ebpf.maps.connections().unwrap_or_default()).chain(proxied)
        {
            *total.entry(backend).or_default() += count;
        }
        total
    }

    pub fn flows(&self) -> Result<Vec<Flow>> {
        let mut flows = self.proxy.as_ref().map(|proxy| proxy.shared.table().flows()).unwrap_or_default();
        for ebpf in self.ebpf() {
            flows.extend(ebpf.maps.flows()?);
        }
        Ok(flows)
    }

    pub fn kernel(&self) -> Result<Kernel> {
        kernel_report(self.ebpf().map(|ebpf| &ebpf.maps), &self.config.dirs.pins)
    }

    pub fn counters(&self) -> Vec<CounterRow> {
        let proxied = self.proxy.iter().flat_map(|proxy| {
            let table = proxy.shared.table();
            [("table_full", table.refused_at_limit), ("no_backend", table.no_backend), ("steered", table.steered)]
        });
        let proxied = proxied.map(|(name, count)| CounterRow { dataplane: Dataplane::Proxy, name: name.into(), count });
        self.ebpf().flat_map(|ebpf| counters(&ebpf.maps)).chain(proxied).collect()
    }

    pub fn table_use(&self) -> Vec<TableUse> {
        let proxied = self.proxy.iter().map(|proxy| TableUse {
            dataplane: Dataplane::Proxy,
            used: proxy.shared.table().connections.len() as u64,
            capacity: proxy.shared.limit,
        });
        self.ebpf().filter_map(|ebpf| ebpf.maps.table_use().ok()).chain(proxied).collect()
    }

    /// Whether any connection of this node, or of a pod through a packet VIP, has had a segment from a backend lately.
    pub fn heard(&self, backend: SocketAddr, within: Duration) -> bool {
        let since = monotonic_ns().saturating_sub(within.as_nanos() as u64);
        // A pending connect has heard nothing, whatever its timestamps say.
        let sockets = diag::connected_to(backend).unwrap_or_default();
        sockets.iter().any(|socket| !socket.connecting && socket.quiet < within)
            || self.ebpf().any(|ebpf| ebpf.heard_at(backend) > since)
    }
}
