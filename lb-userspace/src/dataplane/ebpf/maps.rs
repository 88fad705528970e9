//! One eBPF dataplane's maps: their pins and versions, and reading them. `lbctl` uses this with the agent dead.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use aya::maps::{Array, HashMap, Map, MapData, MapInfo};
use lb_common::{
    Control, Counter, Endpoint, Note, PACKET_FLOWS, PacketFlow, Plan, Rare, SOCKET_FLOWS, SocketFlow, SocketStage,
    Stats, Tuple,
};

use crate::{
    report::{Dataplane, Flow, MapRow, TableUse},
    sys::bpf::entries,
};

/// Each pinned map, and the version of its layout. A pin's name ends in that version, so a release never reads
/// bytes that it does not understand.
pub fn pinned_maps(kind: Dataplane) -> &'static [(&'static str, u32)] {
    const ALL: [(&str, u32); 9] = [
        ("lb_control", 1),
        ("lb_plans", 1),
        ("lb_notes", 1),
        ("lb_stats", 1),
        ("lb_counters", 1),
        ("lb_events", 1),
        ("lb_flows", 1),
        ("lb_replies", 1),
        ("lb_fragments", 1),
    ];
    if kind == Dataplane::Packet { &ALL } else { &ALL[..7] }
}

pub fn pin_dir(root: &Path, kind: Dataplane) -> PathBuf {
    root.join(kind.to_string())
}

pub fn pin_name(name: &str, version: u32) -> String {
    format!("{name}_v{version}")
}

pub enum Flows {
    Socket(HashMap<MapData, u64, SocketFlow>),
    Packet { flows: HashMap<MapData, Tuple, PacketFlow>, replies: HashMap<MapData, Tuple, Tuple> },
}

pub struct Maps {
    pub kind: Dataplane,
    pub control: Array<MapData, Control>,
    pub plans: Array<MapData, Plan>,
    pub notes: HashMap<MapData, Endpoint, Note>,
    pub stats: HashMap<MapData, Endpoint, Stats>,
    counters: Array<MapData, Counter>,
    pub flows: Flows,
    rows: Vec<MapRow>,
}

/// Takes the maps by name from a loaded object or from pins.
pub struct Opener(pub BTreeMap<&'static str, Map>);

impl Opener {
    pub fn take<T: TryFrom<Map, Error = aya::maps::MapError>>(&mut self, name: &str) -> Result<T> {
        let map = self.0.remove(name).with_context(|| format!("the map {name} is missing"))?;
        map.try_into().with_context(|| format!("the map {name} has another layout than its version promises"))
    }
}

fn describe(kind: Dataplane, name: &str, version: u32, map: &Map) -> Result<MapRow> {
    let (Map::Array(data) | Map::HashMap(data) | Map::LruHashMap(data) | Map::RingBuf(data)) = map else {
        anyhow::bail!("the map {name} has an unexpected type");
    };
    let info: MapInfo = data.info()?;
    Ok(MapRow {
        dataplane: kind,
        name: name.into(),
        version,
        id: info.id(),
        entries: None,
        capacity: info.max_entries(),
        bytes: None,
    })
}

/// What the kernel charges for a map. Only `/proc` tells, and only through a descriptor.
fn memory(map: &Map) -> Option<u64> {
    use std::os::fd::{AsFd, AsRawFd};
    let (Map::Array(data) | Map::HashMap(data) | Map::LruHashMap(data) | Map::RingBuf(data)) = map else { return None };
    let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", data.fd().as_fd().as_raw_fd())).ok()?;
    info.lines().find_map(|line| line.strip_prefix("memlock:")?.trim().parse().ok())
}

impl Maps {
    pub fn new(kind: Dataplane, maps: &mut Opener) -> Result<Self> {
        let mut rows = Vec::new();
        for &(name, version) in pinned_maps(kind) {
            if let Some(map) = maps.0.get(name) {
                rows.push(MapRow { bytes: memory(map), ..describe(kind, name, version, map)? });
            }
        }
        Ok(Self {
            kind,
            control: maps.take("lb_control")?,
            plans: maps.take("lb_plans")?,
            notes: maps.take("lb_notes")?,
            stats: maps.take("lb_stats")?,
            counters: maps.take("lb_counters")?,
            flows: match kind {
                Dataplane::Packet => Flows::Packet { flows: maps.take("lb_flows")?, replies: maps.take("lb_replies")? },
                _ => Flows::Socket(maps.take("lb_flows")?),
            },
            rows,
        })
    }

    /// The maps of each dataplane that has pins under `root`.
    pub fn pinned(root: &Path) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for kind in [Dataplane::Socket, Dataplane::Packet] {
            let dir = pin_dir(root, kind);
            if !dir.try_exists().with_context(|| format!("cannot look in {}; run as root", root.display()))? {
                continue;
            }
            let mut maps = Opener(BTreeMap::new());
            for &(name, version) in pinned_maps(kind) {
                let path = dir.join(pin_name(name, version));
                let map = MapData::from_pin(&path).and_then(Map::from_map_data);
                maps.0.insert(name, map.with_context(|| format!("cannot open the pinned map {}", path.display()))?);
            }
            all.push(Self::new(kind, &mut maps)?);
        }
        Ok(all)
    }

    pub fn plan(&self) -> Result<Plan> {
        Ok(self.plans.get(&self.control.get(&0, 0)?.slot, 0)?)
    }

    pub fn note(&self, backend: &Endpoint) -> Note {
        self.notes.get(backend, 0).unwrap_or_default()
    }

    /// Connections by backend, including backends that have left the plan.
    pub fn connections(&self) -> Result<Vec<(SocketAddr, u64)>> {
        let count = |(backend, stats): (Endpoint, Stats)| (backend.into(), stats.connections(&self.note(&backend)));
        Ok(entries(&self.stats)?.into_iter().map(count).collect())
    }

    pub fn count(&self, what: Rare) -> u64 {
        self.counters.get(&(what as u32), 0).map_or(0, |counter| counter.count)
    }

    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        Rare::ALL.iter().map(|&(rare, name)| (name, self.count(rare))).collect()
    }

    pub fn flows(&self) -> Result<Vec<Flow>> {
        let dataplane = self.kind;
        Ok(match &self.flows {
            Flows::Socket(flows) => (entries(flows)?.into_iter())
                .filter(|(_, flow)| flow.stage != SocketStage::Chosen as u32)
                .map(|(_, flow)| Flow {
                    dataplane,
                    client: flow.client.into(),
                    vip: Some(flow.vip.into()),
                    backend: flow.backend.into(),
                    source: flow.client.into(),
                    state: if flow.stage == SocketStage::Connecting as u32 { "connecting" } else { "established" }
                        .into(),
                })
                .collect(),
            Flows::Packet { flows, .. } => (entries(flows)?.into_iter())
                .map(|(key, flow)| Flow {
                    dataplane,
                    client: key.src.into(),
                    vip: flow.is_translated().then(|| key.dst.into()),
                    backend: flow.wire.dst.into(),
                    source: flow.wire.src.into(),
                    state: match (flow.answered, flow.is_closing()) {
                        (0, _) => "connecting",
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
            Flows::Socket(flows) => (entries(flows)?.len(), SOCKET_FLOWS),
            Flows::Packet { flows, .. } => (entries(flows)?.len(), PACKET_FLOWS),
        };
        Ok(TableUse { dataplane: self.kind, used: used as u64, capacity: capacity.into() })
    }

    pub fn rows(&self) -> Result<Vec<MapRow>> {
        let mut rows = self.rows.clone();
        for row in &mut rows {
            row.entries = match (row.name.as_str(), &self.flows) {
                ("lb_notes", _) => Some(entries(&self.notes)?.len() as u64),
                ("lb_stats", _) => Some(entries(&self.stats)?.len() as u64),
                ("lb_flows", _) => Some(self.table_use()?.used),
                ("lb_replies", Flows::Packet { replies, .. }) => Some(entries(replies)?.len() as u64),
                _ => None,
            };
        }
        Ok(rows)
    }
}
