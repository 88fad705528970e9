//! The flow table: who holds which tuple on the wire.
//!
//! Nothing is ever evicted. A flow leaves when TCP ends it, when its client reuses its tuple, or by the agent's sweep.

use aya_ebpf::{
    bindings::{BPF_NOEXIST, BPF_TCP_LISTEN},
    macros::map,
    maps::HashMap,
};
use lb_common::{
    Be16, CounterKind, Exchange, FlowEntry, FlowKind, FlowRoute, Ip, IpPort, PACKET_FLOWS, PacketFlow, Tuple,
};
use lb_ebpf::{coarse_now, count, entry, increment, random, socket_state, stats};

use crate::{frame::Skb, parse::Header, shares, tcp};

#[map(name = "lb_flows")]
static FLOWS: HashMap<Tuple, FlowEntry> = HashMap::with_max_entries(PACKET_FLOWS, 0);
/// From the tuple of a backend's reply to the key of its flow. Holding an entry is what owns a tuple on the wire.
#[map(name = "lb_replies")]
static REPLIES: HashMap<Tuple, Tuple> = HashMap::with_max_entries(PACKET_FLOWS, 0);

const PORT_ATTEMPTS: u32 = 8;
const EEXIST: i32 = 17;

#[inline(always)]
pub fn get(key: &Tuple) -> Option<&'static mut FlowEntry> {
    entry(&FLOWS, key)
}

#[inline(always)]
pub fn key_of_reply(reply: &Tuple) -> Option<&'static Tuple> {
    entry(&REPLIES, reply).map(|key| &*key)
}

/// Starts a flow from `source` to `backend`, on the client's own port if that is free and on another if not.
#[inline(always)]
pub fn open(skb: Skb, header: &Header, source: &Ip, backend: &IpPort, kind: FlowKind) -> bool {
    let mut reply = Tuple { src: *backend, dst: IpPort::new(*source, header.tuple.src.port) };
    // Only a new connection can move to another port.
    let attempts = if header.opens() { PORT_ATTEMPTS } else { 1 };
    let share = shares::of(skb, header);
    shares::has_room(share)
        && claim(skb, &header.tuple, &mut reply, attempts, kind == FlowKind::Direct)
        && insert(header, &reply, kind, share)
}

/// Takes `reply` for the flow `key`, changing its port if need be.
#[inline(never)]
fn claim(skb: Skb, key: &Tuple, reply: &mut Tuple, attempts: u32, is_direct: bool) -> bool {
    for attempt in 0..attempts.min(PORT_ATTEMPTS) {
        // A socket that has been idle since before we attached has no flow, but it owns its tuple all the same.
        if (is_direct && attempt == 0) || !has_socket(skb, reply) {
            match REPLIES.insert(&*reply, key, BPF_NOEXIST.into()) {
                Ok(()) => {
                    if attempt > 0 {
                        count(CounterKind::PortRewritten);
                    }
                    return true;
                }
                Err(errno) if errno == -EEXIST => {}
                Err(_) => {
                    count(CounterKind::TableFull);
                    return false;
                }
            }
        }
        reply.dst.port = Be16::new((1024 + random() % 64_512) as u16);
    }
    false
}

#[inline(always)]
fn has_socket(skb: Skb, reply: &Tuple) -> bool {
    // SAFETY: `skb` is this program's context.
    let state = unsafe { socket_state(skb.0.cast(), &reply.src, &reply.dst) };
    state != 0 && state != BPF_TCP_LISTEN
}

#[inline(never)]
fn insert(header: &Header, reply: &Tuple, kind: FlowKind, share: u32) -> bool {
    let opened_at = if header.opens() { coarse_now() } else { 0 };
    let flow = PacketFlow {
        wire: Tuple::default(),
        isn: header.seq,
        client_end: header.seq,
        client_ack: header.ack,
        backend_end: header.ack,
        backend_ack: header.seq,
        kind: kind as u8,
        answered: if header.opens() { Exchange::Connecting } else { Exchange::Unknown } as u8,
        client_flags: 0,
        backend_fin: 0,
        seen_at: 0,
    };
    let mut entry = FlowEntry { flow, route: FlowRoute::default(), heard_tick: 0, share: share as u16, opened_at };
    // Filled in place, the tuple needs no second copy on the stack.
    entry.flow.wire.src = reply.dst;
    entry.flow.wire.dst = reply.src;
    if FLOWS.insert(&header.tuple, &entry, BPF_NOEXIST.into()).is_err() {
        let _ = REPLIES.remove(reply);
        return false;
    }
    shares::count(share, 1);
    if kind != FlowKind::Direct
        && let Some(stats) = stats(&reply.src)
    {
        increment(&mut stats.opened);
    }
    true
}

/// Frees a flow that TCP has ended.
#[inline(never)]
pub fn end(key: &Tuple, entry: &FlowEntry) {
    tcp::report_end(&entry.flow);
    close(key, entry);
}

/// Frees a flow. Both directions and the agent may try at once; whoever removes the first entry does the rest.
#[inline(always)]
pub fn close(key: &Tuple, entry: &FlowEntry) {
    let (reply, translated, share) = (entry.flow.wire.reversed(), entry.flow.is_translated(), entry.share);
    if FLOWS.remove(key).is_ok() {
        let _ = REPLIES.remove(&reply);
        shares::count(share.into(), -1);
        if translated && let Some(stats) = stats(&reply.src) {
            increment(&mut stats.closed);
        }
    }
}
