//! What the agent does to flows: resets those of a failed backend, and sweeps away those that TCP never ended.

use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use lb_common::{Endpoint, PacketFlow, Rare, SocketStage, Tuple};

use super::{
    inject::{Injector, Segment},
    maps::{Flows, Maps},
};
use crate::{
    dataplane::Whose,
    sys::{bpf::entries, diag, monotonic_ns},
};

/// A later SYN simply opens a new flow.
const UNANSWERED: Duration = Duration::from_secs(10);
/// Quiet flows are never timed out. Their clients are asked whether they still exist.
const ASK_AFTER: Duration = Duration::from_secs(300);
/// A client that has ignored every question for this long is gone.
const GIVE_UP: Duration = Duration::from_secs(600);
const NO_RAW_SOCKET: &str = "cannot send a RST; it needs the capability NET_RAW";

/// What earlier sweeps have seen.
#[derive(Default)]
pub struct Sweeper {
    /// How often the table had overflowed.
    pub overflows: u64,
    orphans: BTreeSet<u64>,
    /// When each quiet client was first asked.
    asked: HashMap<(SocketAddr, SocketAddr), Instant>,
    half_entries: BTreeSet<(SocketAddr, SocketAddr)>,
}

fn ends(tuple: &Tuple) -> (SocketAddr, SocketAddr) {
    (tuple.src.into(), tuple.dst.into())
}

impl Maps {
    /// Says how many were reset.
    pub fn reset(&mut self, whose: Whose) -> Result<u64> {
        let mut injector = Injector::default();
        let mut failure = None;
        let mut send =
            |server, client, segment| injector.send(server, client, segment).map_err(|e| failure = Some(e)).is_ok();
        let mut reset = BTreeSet::new();
        let mut count = 0;
        match (&self.flows, whose) {
            (Flows::Socket(_), Whose::Floating) => {}
            (Flows::Socket(flows), Whose::Backend(backend)) => {
                // Data that arrives between reading the sequence number and sending makes the RST miss.
                for _ in 0..4 {
                    let sockets = diag::connected_to(backend).context("cannot list sockets; is tcp_diag loaded?")?;
                    let ours: Vec<_> =
                        sockets.iter().filter_map(|s| Some((s, flows.get(&s.cookie, 0).ok()?))).collect();
                    for (socket, flow) in &ours {
                        let segment = if socket.connecting {
                            Segment::Refuse { isn: flow.isn }
                        } else {
                            Segment::Reset { seq: flow.receive_base.wrapping_add(socket.bytes_received as u32) }
                        };
                        count += u64::from(send(backend, socket.local, segment) && reset.insert(socket.cookie));
                    }
                    if ours.is_empty() {
                        break;
                    }
                }
            }
            (Flows::Packet { flows, .. }, _) => {
                let ours = |flow: &PacketFlow| match whose {
                    Whose::Backend(backend) => flow.is_translated() && flow.wire.dst == backend.into(),
                    Whose::Floating => flow.is_floating(),
                };
                for (key, flow) in entries(flows)?.into_iter().filter(|(_, flow)| ours(flow)) {
                    // If this RST misses, the client's next segment finds no flow and gets an exact one from the
                    // kernel. A pending connect is not refused: its next SYN goes to another backend.
                    self.reap_packet_flow(&key, &flow)?;
                    if flow.answered != 0 {
                        send(key.dst.into(), key.src.into(), Segment::Reset { seq: flow.backend_end });
                        count += 1;
                    }
                }
            }
        }
        match failure {
            Some(error) if error.raw_os_error() == Some(libc::EPERM) => Err(error).context(NO_RAW_SOCKET),
            _ => Ok(count),
        }
    }

    fn count_reaped(&mut self, backend: &Endpoint) -> Result<()> {
        if let Ok(mut note) = self.notes.get(backend, 0) {
            note.reaped += 1;
            self.notes.insert(backend, note, 0)?;
        }
        Ok(())
    }

    fn reap_packet_flow(&mut self, key: &Tuple, seen: &PacketFlow) -> Result<()> {
        let Flows::Packet { flows, replies } = &mut self.flows else { return Ok(()) };
        let is_same = flows.get(key, 0).is_ok_and(|flow| flow.isn == seen.isn && flow.wire == seen.wire);
        if is_same && flows.remove(key).is_ok() {
            replies.remove(&seen.wire.reversed()).ok();
            if seen.is_translated() {
                self.count_reaped(&seen.wire.dst)?;
            }
        }
        Ok(())
    }

    pub fn sweep(&mut self, sweeper: &mut Sweeper) -> Result<()> {
        sweeper.overflows = self.count(Rare::TableFull);
        match self.flows {
            Flows::Socket(_) => self.sweep_sockets(sweeper),
            Flows::Packet { .. } => self.sweep_packets(sweeper),
        }
    }

    /// Removes records whose socket was missing in two sweeps running.
    fn sweep_sockets(&mut self, sweeper: &mut Sweeper) -> Result<()> {
        let Flows::Socket(flows) = &mut self.flows else { return Ok(()) };
        let mut missing = entries(flows)?;
        for backend in missing.iter().map(|(_, flow)| SocketAddr::from(flow.backend)).collect::<BTreeSet<_>>() {
            let alive: BTreeSet<_> = diag::connected_to(backend)?.iter().map(|socket| socket.cookie).collect();
            missing.retain(|(cookie, _)| !alive.contains(cookie));
        }
        let before = std::mem::replace(&mut sweeper.orphans, missing.iter().map(|(cookie, _)| *cookie).collect());
        missing.retain(|(cookie, flow)| {
            before.contains(cookie) && flows.remove(cookie).is_ok() && flow.stage != SocketStage::Chosen as u32
        });
        missing.iter().try_for_each(|(_, flow)| self.count_reaped(&flow.backend))
    }

    fn sweep_packets(&mut self, sweeper: &mut Sweeper) -> Result<()> {
        let Flows::Packet { flows, replies } = &mut self.flows else { return Ok(()) };
        // An agent killed between its two deletes leaves half a flow.
        let before = std::mem::take(&mut sweeper.half_entries);
        for (reply, key) in entries(replies)? {
            if !flows.get(&key, 0).is_ok_and(|flow| flow.wire == reply.reversed()) {
                if before.contains(&ends(&reply)) {
                    replies.remove(&reply).ok();
                } else {
                    sweeper.half_entries.insert(ends(&reply));
                }
            }
        }
        let asked = std::mem::take(&mut sweeper.asked);
        let (now, mut injector) = (monotonic_ns(), Injector::default());
        for (key, flow) in entries(flows)?.into_iter().filter(|(_, flow)| flow.seen_at != 0) {
            let quiet = Duration::from_nanos(now.saturating_sub(flow.seen_at));
            let first_asked = asked.get(&ends(&key)).copied().unwrap_or_else(Instant::now);
            if quiet < if flow.is_established() { ASK_AFTER } else { UNANSWERED } {
                continue;
            }
            // A direct flow on its own port is tracked again with its next segment.
            if !flow.is_established() || flow.wire == key || first_asked.elapsed() > GIVE_UP {
                self.reap_packet_flow(&key, &flow)?;
                continue;
            }
            let keepalive = Segment::Keepalive { seq: flow.client_ack, ack: flow.backend_ack };
            let sent = injector.send(key.dst.into(), key.src.into(), keepalive);
            // A client that we were not allowed to ask has not failed to answer.
            let denied = sent.is_err_and(|error| error.raw_os_error() == Some(libc::EPERM));
            sweeper.asked.extend((!denied).then(|| (ends(&key), first_asked)));
        }
        Ok(())
    }
}
