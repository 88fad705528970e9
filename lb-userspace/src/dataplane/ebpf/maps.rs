//! Opening and reading one eBPF dataplane's maps. `lbctl` uses this with the agent dead.

use std::{
    collections::BTreeMap,
    fs,
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result};
use aya::{
    Pod,
    maps::{Array, HashMap, Map, MapData, MapError, RingBuf},
};
use lb_common::{
    BackendInfo, Control, Counter, CounterKind, FlowEntry, IpPort, PACKET_FLOWS, PacketFlow, Plan, SOCKET_FLOWS,
    SocketEntry, SocketFlow, SocketStage, Stats, Tuple,
};
use lb_core::model::Dataplane;

use super::{
    failure,
    flow_table::{Entry, FlowTable},
    pins,
};
use crate::{
    control::schema::{CounterRow, Flow, MapRow, TableUse},
    sys::bpf::entries,
};

/// The version of a map's layout, by the size of its values. It is zero for one that this release does not know.
pub fn version_of(dataplane: Dataplane, (name, current): (&str, u32), map: &MapData) -> Result<u32> {
    let size = map.info()?.value_size() as usize;
    let expected = match name {
        "lb_control" => size_of::<Control>(),
        "lb_plans" => size_of::<Plan>(),
        "lb_notes" => size_of::<BackendInfo>(),
        "lb_stats" => size_of::<Stats>(),
        "lb_counters" => size_of::<Counter>(),
        "lb_flows" => {
            let (first, present) = match dataplane {
                Dataplane::Socket => (size_of::<SocketFlow>(), size_of::<SocketEntry>()),
                _ => (size_of::<PacketFlow>(), size_of::<FlowEntry>()),
            };
            if size == first {
                return Ok(1);
            }
            present
        }
        "lb_replies" => size_of::<Tuple>(),
        _ => size,
    };
    Ok(if size == expected { current } else { 0 })
}

pub enum Flows {
    Socket(FlowTable<u64, SocketEntry>),
    Packet { flows: FlowTable<Tuple, FlowEntry>, replies: HashMap<MapData, Tuple, Tuple> },
}

type ByName = BTreeMap<&'static str, MapData>;

pub struct Maps {
    pub dataplane: Dataplane,
    pub control: Array<MapData, Control>,
    pub plans: Array<MapData, Plan>,
    pub backend_info: HashMap<MapData, IpPort, BackendInfo>,
    pub stats: HashMap<MapData, IpPort, Stats>,
    counters: Array<MapData, Counter>,
    pub flows: Flows,
    /// This has every pinned map, including those that the agent never reads.
    all: Arc<ByName>,
}

fn typed<T: TryFrom<Map, Error = MapError>>(all: &ByName, name: &str) -> Result<T> {
    let data = all.get(name).with_context(|| format!("the map {name} is missing"))?;
    let map = Map::from_map_data(MapData::from_fd(data.fd().as_fd().try_clone_to_owned()?)?)?;
    map.try_into().with_context(|| format!("the map {name} has another layout than its version promises"))
}

fn flow_table<K: Pod, E: Entry>(all: &ByName) -> Result<FlowTable<K, E>> {
    let earlier = |error| typed(all, "lb_flows").map(FlowTable::Version1).map_err(|_| error);
    typed(all, "lb_flows").map(FlowTable::Current).or_else(earlier)
}

/// What the kernel charges for a map. Only `/proc` tells, and only through a descriptor.
fn memory(data: &MapData) -> Option<u64> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", data.fd().as_fd().as_raw_fd())).ok()?;
    info.lines().find_map(|line| line.strip_prefix("memlock:")?.trim().parse().ok())
}

impl Maps {
    pub fn new(dataplane: Dataplane, all: impl Into<Arc<ByName>>) -> Result<Self> {
        let all = all.into();
        Ok(Self {
            dataplane,
            control: typed(&all, "lb_control")?,
            plans: typed(&all, "lb_plans")?,
            backend_info: typed(&all, "lb_notes")?,
            stats: typed(&all, "lb_stats")?,
            counters: typed(&all, "lb_counters")?,
            flows: match dataplane {
                Dataplane::Packet => Flows::Packet { flows: flow_table(&all)?, replies: typed(&all, "lb_replies")? },
                _ => Flows::Socket(flow_table(&all)?),
            },
            all,
        })
    }

    /// Returns new descriptors for the same maps.
    pub fn try_clone(&self) -> Result<Self> {
        Self::new(self.dataplane, self.all.clone())
    }

    pub fn open_events(&self) -> Result<RingBuf<MapData>> {
        typed(&self.all, "lb_events")
    }

    /// Returns None if the dataplane has no pins under `root`.
    pub fn open_pinned(root: &Path, dataplane: Dataplane) -> Result<Option<Self>> {
        let dir = pins::dir(root, dataplane);
        if !dir.try_exists().with_context(|| format!("cannot look in {}; run as root", root.display()))? {
            return Ok(None);
        }
        let mut all = BTreeMap::new();
        for &(name, version) in pins::versions(dataplane) {
            let path_of = |version| dir.join(pins::file_name(name, version));
            let path = (1..=version).rev().map(path_of).find(|path| path.exists()).unwrap_or_else(|| path_of(version));
            all.insert(
                name,
                MapData::from_pin(&path).with_context(|| format!("cannot open the pinned map {}", path.display()))?,
            );
        }
        Self::new(dataplane, all).map(Some)
    }

    /// Maps that this process will never be able to open count as absent. Only a passing shortage is an error.
    pub fn open_pinned_if_readable(root: &Path, dataplane: Dataplane) -> Result<Option<Self>> {
        match Self::open_pinned(root, dataplane) {
            Err(error) if !failure::is_caused_by_shortage(&error) => Ok(None),
            result => result,
        }
    }

    pub fn is_pinned_in(&self, dir: &Path) -> bool {
        pins::versions(self.dataplane).iter().all(|&(name, version)| dir.join(pins::file_name(name, version)).exists())
    }

    /// Pins whichever maps are not pinned in `dir`.
    pub fn pin(&self, dir: &Path) -> Result<()> {
        for &(name, version) in pins::versions(self.dataplane) {
            let path = dir.join(pins::file_name(name, version));
            if let Some(data) = self.all.get(name).filter(|_| !path.exists()) {
                data.pin(path)?;
            }
        }
        Ok(())
    }

    pub fn plan(&self) -> Result<Plan> {
        Ok(self.plans.get(&self.control.get(&0, 0)?.slot, 0)?)
    }

    /// Connections by backend, including backends that have left the plan.
    pub fn connections(&self) -> Result<Vec<(SocketAddr, u64)>> {
        let count = |(backend, stats): (IpPort, Stats)| {
            (backend.into(), stats.connections(&self.backend_info.get(&backend, 0).unwrap_or_default()))
        };
        Ok(entries(&self.stats)?.into_iter().map(count).collect())
    }

    /// When the programs last saw a segment from a backend, on the kernel's clock.
    pub fn heard_at(&self, backend: SocketAddr) -> u64 {
        self.stats.get(&backend.into(), 0).map_or(0, |stats| stats.heard_at)
    }

    pub fn count(&self, kind: CounterKind) -> u64 {
        self.counters.get(&(kind as u32), 0).map_or(0, |counter| counter.count)
    }

    pub fn counters(&self) -> Vec<CounterRow> {
        let row = |(kind, name): (_, &str)| CounterRow {
            dataplane: self.dataplane,
            name: name.into(),
            count: self.count(kind),
        };
        CounterKind::ALL.map(row).into()
    }

    pub fn flows(&self) -> Result<Vec<Flow>> {
        let dataplane = self.dataplane;
        Ok(match &self.flows {
            Flows::Socket(flows) => (flows.list_with_ages()?.into_iter())
                .filter(|(_, flow, _)| flow.stage != SocketStage::Chosen as u32)
                .map(|(_, flow, age_seconds)| Flow {
                    age_seconds,
                    dataplane,
                    client: flow.client.into(),
                    vip: Some(flow.vip.into()),
                    backend: flow.backend.into(),
                    source: flow.client.into(),
                    state: if flow.stage == SocketStage::Connecting as u32 { "connecting" } else { "established" }
                        .into(),
                })
                .collect(),
            Flows::Packet { flows, .. } => (flows.list_with_ages()?.into_iter())
                .map(|(key, flow, age_seconds)| Flow {
                    age_seconds,
                    dataplane,
                    client: key.src.into(),
                    vip: flow.is_translated().then(|| key.dst.into()),
                    backend: flow.wire.dst.into(),
                    source: flow.wire.src.into(),
                    state: match (flow.is_connecting(), flow.is_closing()) {
                        (true, _) => "connecting",
                        (_, false) => "established",
                        _ => "closing",
                    }
                    .into(),
                })
                .collect(),
        })
    }

    pub fn table_use(&self) -> Result<TableUse> {
        let (used, capacity) = match &self.flows {
            Flows::Socket(flows) => (flows.list()?.len(), SOCKET_FLOWS),
            Flows::Packet { flows, .. } => (flows.list()?.len(), PACKET_FLOWS),
        };
        Ok(TableUse { dataplane: self.dataplane, used: used as u64, capacity: capacity.into() })
    }

    pub fn rows(&self) -> Result<Vec<MapRow>> {
        let mut rows = Vec::new();
        for &(name, version) in pins::versions(self.dataplane) {
            let Some(data) = self.all.get(name) else { continue };
            let entries = match (name, &self.flows) {
                ("lb_notes", _) => Some(entries(&self.backend_info)?.len() as u64),
                ("lb_stats", _) => Some(entries(&self.stats)?.len() as u64),
                ("lb_flows", _) => Some(self.table_use()?.used),
                ("lb_replies", Flows::Packet { replies, .. }) => Some(entries(replies)?.len() as u64),
                _ => None,
            };
            let (info, dataplane, bytes) = (data.info()?, self.dataplane, memory(data));
            rows.push(MapRow {
                dataplane,
                name: name.into(),
                version: version_of(dataplane, (name, version), data)?,
                id: info.id(),
                entries,
                capacity: info.max_entries(),
                bytes,
            });
        }
        Ok(rows)
    }
}
