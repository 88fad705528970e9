//! The socket dataplane's records: resetting the connections of a failed backend, and sweeping away stale records.

use std::{collections::BTreeSet, net::SocketAddr};

use anyhow::{Context, Result};
use lb_common::{SocketFlow, SocketStage};
use lb_core::model::Dataplane;

use crate::{
    dataplane::{
        ebpf::{
            instance::SweepTimer,
            maps::{Flows, Maps},
        },
        inject::{Injector, Segment},
        worker::{Candidate, FlowSelector, ResetOutcome, sample_id},
    },
    sys::diag,
};

/// Data that arrives between reading the sequence number and sending makes a RST miss, so it is sent this often.
const RESET_ATTEMPTS: usize = 4;

/// The sequence number that the client expects next.
fn next_expected(flow: &SocketFlow, socket: &diag::TcpSocket) -> u32 {
    flow.receive_base.wrapping_add(socket.bytes_received as u32)
}

pub struct FlowTable {
    pub maps: Maps,
    timer: SweepTimer,
    /// These are the cookies of the records whose sockets the last sweep did not find.
    orphans: BTreeSet<u64>,
}

impl FlowTable {
    pub fn new(maps: Maps) -> Self {
        Self { maps, timer: SweepTimer::new(), orphans: BTreeSet::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.maps.table_use().is_ok_and(|table| table.used == 0)
    }

    /// Resets those of the backend's connections that are chosen.
    pub fn reset(&self, backend: SocketAddr, selector: &FlowSelector) -> ResetOutcome {
        let mut clients = BTreeSet::new();
        let error = self.send_resets(backend, selector, &mut clients).err();
        ResetOutcome { clients: clients.into_iter().collect(), error }
    }

    fn send_resets(
        &self,
        backend: SocketAddr,
        selector: &FlowSelector,
        reset: &mut BTreeSet<SocketAddr>,
    ) -> Result<()> {
        let Flows::Socket(flows) = &self.maps.flows else { return Ok(()) };
        let mut injector = Injector::default();
        for attempt in 0..=RESET_ATTEMPTS {
            let sockets =
                diag::connected_to(backend).context("cannot list sockets, which needs the module tcp_diag")?;
            let mut ours: Vec<_> =
                sockets.iter().filter_map(|socket| Some((socket, flows.get(&socket.cookie)?))).collect();
            ours.retain(|(socket, flow)| {
                let (vip, id) = (flow.vip.into(), sample_id(Dataplane::Socket, socket.cookie));
                selector.has_connection(&Candidate { vip, backend, id, is_connecting: socket.connecting })
            });
            if ours.is_empty() {
                break;
            }
            anyhow::ensure!(attempt < RESET_ATTEMPTS, "{} connections did not take their RST", ours.len());
            for (socket, flow) in ours {
                let segment = if socket.connecting {
                    Segment::Refuse { isn: flow.isn }
                } else {
                    Segment::Reset { seq: next_expected(&flow, socket) }
                };
                injector.send(backend, socket.local, segment)?;
                reset.insert(socket.local);
            }
        }
        Ok(())
    }

    /// Each client is handed a keepalive, and sends its answer to the backend.
    pub fn send_keepalives(&self, backend: SocketAddr) -> Result<()> {
        let Flows::Socket(flows) = &self.maps.flows else { return Ok(()) };
        let mut injector = Injector::default();
        for socket in diag::connected_to(backend)?.iter().filter(|socket| !socket.connecting) {
            let Some(flow) = flows.get(&socket.cookie) else { continue };
            let seq = next_expected(&flow, socket);
            injector.send(
                backend,
                socket.local,
                Segment::Keepalive { seq, ack: flow.isn.wrapping_add(socket.bytes_acked as u32) },
            )?;
        }
        Ok(())
    }

    /// Removes the records whose sockets were missing in two sweeps running.
    pub fn sweep_if_due(&mut self) -> Result<()> {
        if !self.timer.start_if_due(&self.maps) {
            return Ok(());
        }
        let Flows::Socket(flows) = &mut self.maps.flows else { return Ok(()) };
        let mut missing = flows.list()?;
        for backend in missing.iter().map(|(_, flow)| SocketAddr::from(flow.backend)).collect::<BTreeSet<_>>() {
            let alive: BTreeSet<_> = diag::connected_to(backend)?.iter().map(|socket| socket.cookie).collect();
            missing.retain(|(cookie, _)| !alive.contains(cookie));
        }
        let missing_before = std::mem::replace(&mut self.orphans, missing.iter().map(|(cookie, _)| *cookie).collect());
        let mut reaped = Vec::new();
        for (cookie, flow) in missing.iter().filter(|(cookie, _)| missing_before.contains(cookie)) {
            // A connection is counted only once TCP has started on it.
            if flows.remove(cookie) && flow.stage != SocketStage::Chosen as u32 {
                reaped.push(flow.backend);
            }
        }
        reaped.iter().try_for_each(|backend| self.maps.count_reaped(backend))
    }
}
