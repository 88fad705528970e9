//! What the socket dataplane's connections have sent and received. The table says which they are, and TCP the rest.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use anyhow::Result;
use lb_common::{Exchange, SocketFlow, SocketStage};
use lb_core::{backends::pool::Sample, model::Dataplane};

use crate::{
    dataplane::{
        ebpf::maps::{Flows, Maps},
        worker::{FlowKey, sample_id},
    },
    sys::diag::{self, TcpSocket},
};

/// Up to this many sockets are quicker to look up one by one than to list.
const FEW: usize = 100;

fn flows_at(stage: SocketStage, maps: &Maps) -> Result<BTreeMap<u64, SocketFlow>> {
    let Flows::Socket(flows) = &maps.flows else { return Ok(BTreeMap::new()) };
    Ok(flows.list()?.into_iter().filter(|(_, flow)| flow.stage == stage as u32).collect())
}

/// The cookie and the backend of each connect that has had no answer yet.
pub fn pending_connects(maps: &Maps) -> Result<Vec<(u64, SocketAddr)>> {
    Ok(flows_at(SocketStage::Connecting, maps)?
        .into_iter()
        .map(|(cookie, flow)| (cookie, flow.backend.into()))
        .collect())
}

/// Samples every connection, or only those that are named.
pub fn samples(maps: &Maps, only: Option<&[FlowKey]>) -> Result<Vec<(FlowKey, Sample)>> {
    let Flows::Socket(table) = &maps.flows else { return Ok(Vec::new()) };
    let find =
        |key: &FlowKey| if let FlowKey::Cookie(cookie) = key { Some((*cookie, table.get(cookie)?)) } else { None };
    let flows = match only {
        Some(keys) => keys.iter().filter_map(find).collect(),
        None => flows_at(SocketStage::Established, maps)?,
    };
    let mut sockets = Vec::new();
    if flows.len() <= FEW {
        for flow in flows.values() {
            sockets.extend(diag::find(flow.client.into(), flow.backend.into())?);
        }
    } else {
        for backend in flows.values().map(|flow| SocketAddr::from(flow.backend)).collect::<BTreeSet<_>>() {
            sockets.extend(diag::connected_to(backend)?);
        }
    }
    sockets.retain(|socket| flows.contains_key(&socket.cookie));
    Ok(sockets.iter().map(|socket| (FlowKey::Cookie(socket.cookie), sample(socket))).collect())
}

pub fn sample(socket: &TcpSocket) -> Sample {
    Sample {
        id: sample_id(Dataplane::Socket, socket.cookie),
        backend: socket.remote,
        sent: socket.bytes_sent as u32,
        received: socket.bytes_received as u32,
        unacknowledged: socket.send_queue,
        exchange: exchange(socket),
    }
}

fn exchange(socket: &TcpSocket) -> Exchange {
    if socket.bytes_received == 0 {
        return if socket.bytes_sent == 0 { Exchange::Unused } else { Exchange::Greeting };
    }
    let client_sent_last = match socket.sent_ago.cmp(&socket.received_ago) {
        // The kernel's clock ticks every few milliseconds. An answer acknowledges its request, but a request that
        // follows an answer is acknowledged later.
        Ordering::Equal => socket.has_unacked || socket.acked_ago < socket.received_ago,
        order => order.is_lt(),
    };
    if client_sent_last { Exchange::ClientSentLast } else { Exchange::BackendSentLast }
}
