//! Reading and resetting the packet dataplane's flows.

use std::net::SocketAddr;

use anyhow::Result;
use lb_common::{Exchange, PacketFlow, Tuple};
use lb_core::{backends::pool::Sample, model::Dataplane};

use crate::{
    dataplane::{
        ebpf::maps::{Flows, Maps},
        inject::{self, Injector, Segment},
        worker::{Candidate, FlowKey, FlowSelector, ResetOutcome, sample_id},
    },
    sys::conntrack,
};

pub fn list(maps: &Maps) -> Result<Vec<(Tuple, PacketFlow)>> {
    let Flows::Packet { flows, .. } = &maps.flows else { return Ok(Vec::new()) };
    Ok(flows.list()?)
}

fn id_of(key: &Tuple, flow: &PacketFlow) -> u64 {
    sample_id(Dataplane::Packet, u64::from(flow.isn) << 16 | u64::from(key.src.port.get()))
}

/// Samples every connection, or only those that are named.
pub fn samples(maps: &Maps, only: Option<&[FlowKey]>) -> Result<Vec<(FlowKey, Sample)>> {
    let Flows::Packet { flows, .. } = &maps.flows else { return Ok(Vec::new()) };
    let find = |key: &FlowKey| if let FlowKey::Tuple(key) = key { Some((*key, flows.get(key)?)) } else { None };
    let mut chosen = match only {
        Some(keys) => keys.iter().filter_map(find).collect(),
        None => flows.list()?,
    };
    chosen.retain(|(_, flow)| flow.is_translated() && flow.is_established());
    let sample = |key: &Tuple, flow: &PacketFlow| Sample {
        id: id_of(key, flow),
        backend: flow.wire.dst.into(),
        sent: flow.client_end,
        received: flow.client_ack,
        unacknowledged: flow.client_end.wrapping_sub(flow.backend_ack).cast_signed().max(0).cast_unsigned(),
        exchange: Exchange::from_stored(flow.answered),
    };
    Ok(chosen.iter().map(|(key, flow)| (FlowKey::Tuple(*key), sample(key, flow))).collect())
}

/// The flow as it is now, unless it has ended or its tuple has been reused since it was `seen`.
pub fn reread(maps: &Maps, key: &Tuple, seen: &PacketFlow) -> Option<PacketFlow> {
    let Flows::Packet { flows, .. } = &maps.flows else { return None };
    flows.get(key).filter(|flow| flow.isn == seen.isn && flow.wire == seen.wire)
}

/// Removes a flow, and returns it as it last was. The programs answer its client's next segment with an exact RST.
pub fn reap(maps: &mut Maps, key: &Tuple, seen: &PacketFlow) -> Result<Option<PacketFlow>> {
    let last = reread(maps, key, seen);
    let Flows::Packet { flows, replies } = &mut maps.flows else { return Ok(None) };
    if last.is_none() || !flows.remove(key) {
        return Ok(None);
    }
    replies.remove(&seen.wire.reversed()).ok();
    if seen.is_translated() {
        maps.count_reaped(&seen.wire.dst)?;
    }
    Ok(last)
}

/// A client that still has the connection answers this with an ACK, and one that has forgotten it with a RST.
pub fn send_keepalive(injector: &mut Injector, key: &Tuple, flow: &PacketFlow) -> Result<()> {
    injector.send(key.dst.into(), key.src.into(), Segment::Keepalive { seq: flow.client_ack, ack: flow.backend_ack })
}

pub fn send_keepalives(maps: &Maps, backend: SocketAddr) -> Result<()> {
    let mut injector = Injector::default();
    for (key, flow) in list(maps)? {
        if flow.is_established() && selects(&FlowSelector::Backend(backend), &key, &flow) {
            send_keepalive(&mut injector, &key, &flow)?;
        }
    }
    Ok(())
}

fn selects(selector: &FlowSelector, key: &Tuple, flow: &PacketFlow) -> bool {
    let to = SocketAddr::from(key.dst);
    flow.is_translated()
        && match selector {
            FlowSelector::Floating => flow.is_floating(),
            FlowSelector::OtherVipsThan(kept) => !kept.contains(&to),
            _ => selector.has_connection(&Candidate {
                vip: to,
                backend: flow.wire.dst.into(),
                id: id_of(key, flow),
                is_connecting: flow.is_connecting(),
            }),
        }
}

const MOST_LOOKED_UP: usize = 64;

pub fn reset(maps: &mut Maps, selector: &FlowSelector) -> ResetOutcome {
    let (mut outcome, mut vips) = (ResetOutcome::default(), Vec::new());
    if let Err(error) = reset_each(maps, selector, &mut outcome, &mut vips) {
        outcome.error = Some(error);
    }
    // A masqueraded pod's connection has the node's address by the time that we see it.
    for (client, vip) in outcome.clients.iter_mut().zip(vips).take(MOST_LOOKED_UP) {
        *client = conntrack::before_nat(*client, vip).ok().flatten().map_or(*client, |(pod, _)| pod);
    }
    outcome
}

fn reset_each(
    maps: &mut Maps,
    selector: &FlowSelector,
    outcome: &mut ResetOutcome,
    vips: &mut Vec<SocketAddr>,
) -> Result<()> {
    let mut injector = Injector::default();
    for (key, seen) in list(maps)?.into_iter().filter(|(key, flow)| selects(selector, key, flow)) {
        let (vip, client) = (key.dst.into(), key.src.into());
        // A pending connect is not refused, because its next SYN goes to another backend.
        if seen.is_connecting() {
            reap(maps, &key, &seen)?;
            continue;
        }
        match injector.send(vip, client, Segment::Reset { seq: seen.backend_end }) {
            Ok(()) => {
                outcome.clients.push(client);
                vips.push(vip);
            }
            // No later attempt would do better, and without its flow the client is at least reset when it next sends.
            Err(error) if inject::is_forbidden(&error) => outcome.error = Some(error),
            // The flow stays, so that the next attempt finds it.
            Err(error) => return Err(error),
        }
        // The RST misses if the client has had more than we thought, or less.
        let Some(last) = reap(maps, &key, &seen)? else { continue };
        if outcome.error.is_none() && (last.backend_end != seen.backend_end || last.client_ack != last.backend_end) {
            injector.send(vip, client, Segment::Reset { seq: last.backend_end })?;
            injector.send(vip, client, Segment::Reset { seq: last.client_ack })?;
            send_keepalive(&mut injector, &key, &last)?;
        }
    }
    Ok(())
}
