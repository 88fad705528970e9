//! Reading what the dataplanes hold, from any thread. Nothing here changes them.
//!
//! Apart from the lookups that a self-test makes, these calls walk tables, and must not be made on the agent's loop.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::Result;
use lb_core::model::Dataplane;

use super::{
    ebpf::{links, maps::Maps, pins},
    netfilter::SharedWatch,
    proxy::table::Shared,
    socket::Bypassed,
};
use crate::{
    control::schema::{CounterRow, CoveredCgroup, Flow, KernelReport, LinkRow, TableUse},
    sys::{diag, filter::Filter, monotonic_ns, network},
};

/// The maps, the attachments and the counters of the eBPF dataplanes.
pub fn kernel_report<'a>(all: impl IntoIterator<Item = &'a Maps>, pin_root: &Path) -> Result<KernelReport> {
    let mut report = KernelReport::default();
    for maps in all {
        let dataplane = maps.dataplane;
        report.maps.extend(maps.rows()?);
        report.counters.extend(maps.counters());
        let mut links = links::inspect(&pins::dir(pin_root, dataplane));
        if dataplane == Dataplane::Packet {
            for interface in network::interfaces()? {
                for (ingress, hook) in [(true, "ingress"), (false, "egress")] {
                    if (Filter { ifindex: interface.index, ingress }).exists() {
                        links.push((format!("tc filter, {} {hook}", interface.name), true));
                    }
                }
            }
        }
        report.links.extend(links.into_iter().map(|(name, attached)| LinkRow { dataplane, name, attached }));
    }
    Ok(report)
}

#[derive(Clone, Default)]
pub struct Inspector(Arc<Mutex<Views>>);

/// Each dataplane's worker keeps its own part of this current.
#[derive(Default)]
pub(super) struct Views {
    pub maps: BTreeMap<Dataplane, Arc<Maps>>,
    /// The socket dataplane no longer uses these, but they still describe connections.
    pub former_maps: Vec<Arc<Maps>>,
    pub proxy: Option<Arc<Shared>>,
    pub netfilter: SharedWatch,
    pub cgroup: Option<CoveredCgroup>,
    pub bypassed: Option<Arc<Bypassed>>,
}

impl Inspector {
    pub(super) fn views(&self) -> MutexGuard<'_, Views> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn maps(&self, dataplane: Dataplane) -> Option<Arc<Maps>> {
        self.views().maps.get(&dataplane).cloned()
    }

    /// The dataplane's present and former maps, where they describe any connection.
    pub(super) fn maps_with_connections(&self, dataplane: Dataplane) -> Vec<Arc<Maps>> {
        let mut all = self.views().former_maps.clone();
        all.extend(self.maps(dataplane));
        // The counts are much quicker to read than the table.
        let is_used = |maps: &Maps| maps.connections().is_ok_and(|counts| counts.iter().any(|&(_, count)| count > 0));
        all.retain(|maps| maps.dataplane == dataplane && is_used(maps));
        all
    }

    fn all_maps(&self) -> Vec<Arc<Maps>> {
        self.views().maps.values().cloned().collect()
    }

    fn present_and_former_maps(&self) -> Vec<Arc<Maps>> {
        let views = self.views();
        views.maps.values().chain(&views.former_maps).cloned().collect()
    }

    pub(super) fn proxy(&self) -> Option<Arc<Shared>> {
        self.views().proxy.clone()
    }

    pub(super) fn netfilter(&self) -> SharedWatch {
        self.views().netfilter.clone()
    }

    pub fn covered_cgroup(&self) -> Option<CoveredCgroup> {
        self.views().cgroup.clone()
    }

    pub fn connections(&self) -> Result<BTreeMap<SocketAddr, u64>> {
        let mut counts = Vec::from_iter(self.netfilter().backends().into_iter().map(|backend| (backend, 1)));
        if let Some(proxy) = self.proxy() {
            counts.extend(proxy.table().counts.clone());
        }
        for maps in self.present_and_former_maps() {
            counts.extend(maps.connections()?);
        }
        let mut total = BTreeMap::new();
        counts.into_iter().for_each(|(backend, count)| *total.entry(backend).or_default() += count);
        Ok(total)
    }

    pub fn flows(&self) -> Result<Vec<Flow>> {
        let mut flows = self.proxy().map(|proxy| proxy.table().flows()).unwrap_or_default();
        flows.extend(self.netfilter().flows());
        for maps in self.present_and_former_maps() {
            flows.extend(maps.flows()?);
        }
        Ok(flows)
    }

    pub fn kernel(&self, pin_root: &Path) -> Result<KernelReport> {
        kernel_report(self.all_maps().iter().map(|maps| &**maps), pin_root)
    }

    pub fn counters(&self) -> Vec<CounterRow> {
        let mut rows: Vec<_> = self.all_maps().iter().flat_map(|maps| maps.counters()).collect();
        if let Some(proxy) = self.proxy() {
            rows.extend(proxy.table().counters());
        }
        rows
    }

    pub fn table_use(&self) -> Vec<TableUse> {
        let mut tables: Vec<_> = self.all_maps().iter().filter_map(|maps| maps.table_use().ok()).collect();
        tables.extend(self.netfilter().table_use());
        if let Some(proxy) = self.proxy() {
            let used = proxy.table().connections.len() as u64;
            tables.push(TableUse { dataplane: Dataplane::Proxy, used, capacity: proxy.limit });
        }
        tables
    }

    /// Whether any connection of this node, or of a pod that we follow, has lately had new data or an acknowledgement
    /// from a backend. A retransmission does not count, since a backend that cannot hear us sends those too.
    pub fn has_recent_traffic(&self, backend: SocketAddr, within: Duration) -> bool {
        let since = monotonic_ns().saturating_sub(within.as_nanos() as u64);
        // A pending connect has heard nothing, whatever its timestamps say.
        let sockets = diag::connected_to(backend).unwrap_or_default();
        let was_acknowledged = |socket: &diag::TcpSocket| {
            socket.sent_ago < within && socket.acked_ago < within && !socket.is_retransmitting
        };
        sockets.iter().any(|socket| !socket.connecting && (socket.received_ago < within || was_acknowledged(socket)))
            || self.all_maps().iter().any(|maps| maps.heard_at(backend) > since)
            || self.netfilter().heard_at(backend) > Some(Duration::from_nanos(since))
    }
}
