//! What the netfilter dataplane shows of its connections.

use std::net::SocketAddr;

use lb_core::{
    backends::pool::Sample,
    frontends::netfilter::connections::{Connection, MOST_CONNECTIONS},
    model::{Dataplane, Time},
};

use super::{SharedWatch, now};
use crate::{
    control::schema::{Flow, TableUse},
    dataplane::worker::{FlowKey, sample_id},
};

impl SharedWatch {
    /// The backend of each connection.
    pub fn backends(&self) -> Vec<SocketAddr> {
        self.lock().values().flat_map(|watch| watch.connections.iter()).map(|(_, backend, _)| backend).collect()
    }

    pub fn carries(&self, client: SocketAddr, dialled: SocketAddr) -> bool {
        self.with(dialled, |watch| watch.connections.get(client).is_some()).unwrap_or(false)
    }

    /// Each address has a table of its own, and this is the fullest.
    pub fn table_use(&self) -> Option<TableUse> {
        let used = self.lock().values().map(|watch| watch.connections.iter().count() as u64).max()?;
        Some(TableUse { dataplane: Dataplane::Netfilter, used, capacity: MOST_CONNECTIONS as u64 })
    }

    pub fn heard_at(&self, backend: SocketAddr) -> Option<Time> {
        self.lock().values().filter_map(|watch| watch.connections.heard_at(backend)).max()
    }

    pub fn flows(&self) -> Vec<Flow> {
        let flow = |dialled, (client, backend, it): (_, _, &Connection)| Flow {
            dataplane: Dataplane::Netfilter,
            client,
            vip: Some(dialled),
            backend,
            source: it.source.unwrap_or(client),
            state: if it.is_connecting() {
                "connecting"
            } else if it.is_closing() {
                "closing"
            } else {
                "established"
            }
            .into(),
            age_seconds: it.opened_at.map(|at| now().saturating_sub(at).as_secs()),
        };
        self.lock()
            .iter()
            .flat_map(|(&dialled, watch)| watch.connections.iter().map(move |it| flow(dialled, it)))
            .collect()
    }

    pub(in crate::dataplane) fn samples(&self, only: Option<&[FlowKey]>) -> Vec<(FlowKey, Sample)> {
        let sample = |(client, backend, it): (_, _, &Connection)| {
            let sample = Sample { id: sample_id(Dataplane::Netfilter, it.id), ..it.sample(backend) };
            (!it.is_connecting()).then_some((FlowKey::Client(client), sample))
        };
        let mut samples = Vec::new();
        for connections in self.lock().values().map(|watch| &watch.connections) {
            let find = |key: &FlowKey| if let FlowKey::Client(client) = key { connections.get(*client) } else { None };
            match only {
                Some(keys) => samples.extend(keys.iter().filter_map(find).filter_map(sample)),
                None => samples.extend(connections.iter().filter_map(sample)),
            }
        }
        samples
    }
}
