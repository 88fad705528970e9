//! The proxy's plan and connections, shared between the agent's thread and the proxy's.

use std::{
    collections::HashMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use lb_common::{PASS_OVER_NS, Tier, choice_key, tier_from_lan};
use tokio::task::AbortHandle;

use crate::{
    pool::Entry,
    report::{Dataplane, Flow},
};

pub struct Connection {
    pub client: SocketAddr,
    pub vip: SocketAddr,
    backend: Option<SocketAddr>,
    /// Our end of the connection to the backend, once it is established.
    pub source: Option<SocketAddr>,
    pub task: AbortHandle,
}

#[derive(Default)]
pub struct Table {
    pub plan: Vec<Entry>,
    pub connections: HashMap<u64, Connection>,
    pub counts: HashMap<SocketAddr, u64>,
    marks: HashMap<SocketAddr, Instant>,
    /// VIPs whose port is ours, or else why not.
    pub listening: HashMap<SocketAddr, Result<(), std::io::ErrorKind>>,
    pub refused_at_limit: u64,
    pub no_backend: u64,
    pub steered: u64,
}

impl Table {
    pub fn open(&mut self, id: u64, client: SocketAddr, vip: SocketAddr, task: AbortHandle) {
        self.connections.insert(id, Connection { client, vip, backend: None, source: None, task });
    }

    pub fn close(&mut self, id: u64) {
        self.assign(id, None);
        self.connections.remove(&id);
    }

    pub fn assign(&mut self, id: u64, backend: Option<SocketAddr>) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        if let Some(old) = std::mem::replace(&mut connection.backend, backend) {
            self.counts.entry(old).and_modify(|count| *count -= 1);
            self.counts.retain(|_, count| *count > 0);
        }
        if let Some(new) = backend {
            *self.counts.entry(new).or_default() += 1;
        }
    }

    /// The best backend that has not been tried. While a tried one may still answer, it is only raced by those that
    /// work: a slow start is better than an unready backend.
    pub fn choose(&self, tried: &[SocketAddr], racing: bool, from_lan: bool) -> Option<SocketAddr> {
        let worst = self
            .plan
            .iter()
            .map(|entry| entry.tier)
            .min()
            .filter(|_| racing)
            .map_or(Tier::LastResort, |best| best.max(Tier::Suspect));
        let candidates = self.plan.iter().filter(|e| e.weight > 0 && e.tier <= worst && !tried.contains(&e.address));
        let key = |entry: &&Entry| {
            let marked =
                self.marks.get(&entry.address).is_some_and(|at| at.elapsed() < Duration::from_nanos(PASS_OVER_NS));
            let connections = self.counts.get(&entry.address).copied().unwrap_or(0);
            let tier = if from_lan { tier_from_lan(entry.tier as u8) } else { entry.tier as u8 };
            choice_key(tier, marked, connections, entry.weight, fastrand::u32(..))
        };
        candidates.min_by_key(key).map(|entry| entry.address)
    }

    /// Passes over a backend, and says whether the agent should hear of it.
    pub fn mark(&mut self, backend: SocketAddr) -> bool {
        let is_news = self.marks.get(&backend).is_none_or(|at| at.elapsed() > Duration::from_millis(50));
        if is_news {
            self.marks.retain(|_, at| at.elapsed() < Duration::from_nanos(PASS_OVER_NS));
            self.marks.insert(backend, Instant::now());
        }
        is_news
    }

    pub fn clear(&mut self, backend: SocketAddr) {
        self.marks.remove(&backend);
    }

    /// The tasks of the established connections that are chosen by their VIP and backend.
    pub fn tasks(&self, chosen: impl Fn(SocketAddr, SocketAddr) -> bool) -> Vec<AbortHandle> {
        let established =
            self.connections.values().filter(|c| c.source.is_some() && c.backend.is_some_and(|b| chosen(c.vip, b)));
        established.map(|connection| connection.task.clone()).collect()
    }

    pub fn flows(&self) -> Vec<Flow> {
        let flow = |connection: &Connection| {
            Some(Flow {
                dataplane: Dataplane::Proxy,
                client: connection.client,
                vip: Some(connection.vip),
                backend: connection.backend?,
                source: connection.source.unwrap_or(connection.client),
                state: if connection.source.is_some() { "established" } else { "connecting" }.into(),
            })
        };
        self.connections.values().filter_map(flow).collect()
    }
}
