//! The packet dataplane's flows, in this release's layout or in one that an earlier release has left pinned.

use std::io;

use aya::maps::{HashMap, MapData};
use lb_common::{FlowEntry, PacketFlow, Tuple};

use crate::sys::bpf::entries;

pub enum FlowTable {
    Current(HashMap<MapData, Tuple, FlowEntry>),
    Version1(HashMap<MapData, Tuple, PacketFlow>),
}

impl FlowTable {
    pub fn get(&self, key: &Tuple) -> Option<PacketFlow> {
        match self {
            Self::Current(map) => map.get(key, 0).ok().map(|entry| entry.flow),
            Self::Version1(map) => map.get(key, 0).ok(),
        }
    }

    /// Returns whether the flow was there.
    pub fn remove(&mut self, key: &Tuple) -> bool {
        match self {
            Self::Current(map) => map.remove(key).is_ok(),
            Self::Version1(map) => map.remove(key).is_ok(),
        }
    }

    pub fn list(&self) -> io::Result<Vec<(Tuple, PacketFlow)>> {
        match self {
            Self::Current(map) => Ok(entries(map)?.into_iter().map(|(key, entry)| (key, entry.flow)).collect()),
            Self::Version1(map) => entries(map),
        }
    }
}
