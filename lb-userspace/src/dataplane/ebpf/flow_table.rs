//! A dataplane's flows, in this release's layout or in one that an earlier release has left pinned.

use std::io;

use aya::{
    Pod,
    maps::{HashMap, MapData},
};
use lb_common::{FlowEntry, PacketFlow, SocketEntry, SocketFlow};

use crate::sys::{bpf::entries, monotonic_ns};

/// An entry of the present layout, which starts with all that version 1 held.
pub trait Entry: Pod + Default {
    type Flow: Pod + Default;
    fn flow(&self) -> Self::Flow;
    fn opened_at(&self) -> u64;
}

impl Entry for FlowEntry {
    type Flow = PacketFlow;

    fn flow(&self) -> PacketFlow {
        self.flow
    }

    fn opened_at(&self) -> u64 {
        self.opened_at
    }
}

impl Entry for SocketEntry {
    type Flow = SocketFlow;

    fn flow(&self) -> SocketFlow {
        self.flow
    }

    fn opened_at(&self) -> u64 {
        self.opened_at
    }
}

/// A flow, with its key and its age in seconds where that is known.
pub type Aged<K, E> = (K, <E as Entry>::Flow, Option<u64>);

pub enum FlowTable<K, E: Entry> {
    Current(HashMap<MapData, K, E>),
    Version1(HashMap<MapData, K, E::Flow>),
}

impl<K: Pod + Default, E: Entry> FlowTable<K, E> {
    pub fn get(&self, key: &K) -> Option<E::Flow> {
        match self {
            Self::Current(map) => map.get(key, 0).ok().map(|entry| entry.flow()),
            Self::Version1(map) => map.get(key, 0).ok(),
        }
    }

    /// Returns whether the flow was there.
    pub fn remove(&mut self, key: &K) -> bool {
        match self {
            Self::Current(map) => map.remove(key).is_ok(),
            Self::Version1(map) => map.remove(key).is_ok(),
        }
    }

    pub fn list(&self) -> io::Result<Vec<(K, E::Flow)>> {
        match self {
            Self::Current(map) => Ok(entries(map)?.into_iter().map(|(key, entry)| (key, entry.flow())).collect()),
            Self::Version1(map) => entries(map),
        }
    }

    pub fn list_with_ages(&self) -> io::Result<Vec<Aged<K, E>>> {
        let now = monotonic_ns();
        let age = |opened_at| (opened_at != 0).then(|| now.saturating_sub(opened_at) / 1_000_000_000);
        Ok(match self {
            Self::Current(map) => {
                entries(map)?.into_iter().map(|(key, entry)| (key, entry.flow(), age(entry.opened_at()))).collect()
            }
            Self::Version1(map) => entries(map)?.into_iter().map(|(key, flow)| (key, flow, None)).collect(),
        })
    }
}
