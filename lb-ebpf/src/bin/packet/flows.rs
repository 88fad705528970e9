//! The flow table: who holds which tuple on the wire.
//!
//! Nothing is ever evicted. A flow leaves when TCP ends it, when its client reuses its tuple, or by the agent's sweep.
//!
//! The `lb_` functions are exported, so that the verifier checks each once and the agent starts quickly.

use aya_ebpf::{
    bindings::{__sk_buff, BPF_NOEXIST, BPF_TCP_LISTEN},
    macros::map,
    maps::HashMap,
};
use lb_common::{
    Be16, CounterKind, Exchange, FlowEntry, FlowKind, FlowRoute, Ip, IpPort, PACKET_FLOWS, PacketFlow, Tuple,
};
use lb_ebpf::{coarse_now, count, entry, increment, random, socket_state, stats};

use crate::{frame::Skb, parse::Header, shares};

#[map(name = "lb_flows")]
static FLOWS: HashMap<Tuple, FlowEntry> = HashMap::with_max_entries(PACKET_FLOWS, 0);
/// From the tuple of a backend's reply to the key of its flow. Holding an entry is what owns a tuple on the wire.
#[map(name = "lb_replies")]
static REPLIES: HashMap<Tuple, Tuple> = HashMap::with_max_entries(PACKET_FLOWS, 0);

const PORT_ATTEMPTS: u32 = 8;
const EEXIST: i32 = 17;

/// Linux 6.1 takes no key or value that an exported function reached through one of its arguments. The
/// functions that copy are kept apart, since a whole chain of calls has only 512 bytes of stack.
#[inline(always)]
pub fn on_stack<T: Copy>(value: &T) -> T {
    *value
}

#[inline(never)]
pub fn get(key: &Tuple) -> Option<&'static mut FlowEntry> {
    entry(&FLOWS, &on_stack(key))
}

#[inline(never)]
pub fn key_of_reply(reply: &Tuple) -> Option<&'static Tuple> {
    entry(&REPLIES, &on_stack(reply)).map(|key| &*key)
}

/// Starts a flow from `source` to `backend`, on the client's own port if that is free and on another if not.
#[inline(always)]
pub fn open(skb: Skb, header: &Header, source: &Ip, backend: &IpPort, kind: FlowKind) -> bool {
    let mut reply = Tuple { src: *backend, dst: IpPort::new(*source, header.tuple.src.port) };
    // Only a new connection can move to another port.
    let attempts = if header.opens() { PORT_ATTEMPTS } else { 1 };
    let share = shares::of(skb, header);
    shares::has_room(share)
        && lb_claim(skb.0, &header.tuple, &mut reply, attempts, (kind == FlowKind::Direct).into()) != 0
        && insert(header, &reply, kind, share)
}

/// Takes `reply` for the flow `key`, changing its port if need be.
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn lb_claim(skb: *mut __sk_buff, key: *const Tuple, reply: *mut Tuple, attempts: u32, direct: u32) -> u32 {
    // SAFETY: both pointers come from references.
    let (Some(key), Some(reply)) = (unsafe { (key.as_ref(), reply.as_mut()) }) else { return 0 };
    for attempt in 0..PORT_ATTEMPTS {
        if attempt >= attempts {
            break;
        }
        // A socket that has been idle since before we attached has no flow, but it owns its tuple all the same.
        if (direct != 0 && attempt == 0) || lb_has_socket(skb, reply) == 0 {
            let errno = lb_take(reply, key, attempt);
            if errno != -EEXIST {
                return (errno == 0).into();
            }
        }
        reply.dst.port = Be16::new((1024 + random() % 64_512) as u16);
    }
    0
}

/// Zero, or a negative errno.
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn lb_take(reply: *const Tuple, key: *const Tuple, attempt: u32) -> i32 {
    // SAFETY: both pointers come from references.
    let (Some(reply), Some(key)) = (unsafe { (reply.as_ref(), key.as_ref()) }) else { return -EEXIST };
    let errno = REPLIES.insert(&on_stack(reply), &on_stack(key), BPF_NOEXIST.into()).err().unwrap_or(0);
    if errno == 0 && attempt > 0 {
        count(CounterKind::PortRewritten);
    } else if errno != 0 && errno != -EEXIST {
        count(CounterKind::TableFull);
    }
    errno
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn lb_has_socket(skb: *mut __sk_buff, reply: *const Tuple) -> u32 {
    // SAFETY: `skb` is this program's context, and `reply` comes from a reference.
    let state = unsafe { reply.as_ref().map_or(0, |reply| socket_state(skb.cast(), &reply.src, &reply.dst)) };
    u32::from(state != 0 && state != BPF_TCP_LISTEN)
}

#[inline(never)]
fn insert(header: &Header, reply: &Tuple, kind: FlowKind, share: u32) -> bool {
    let opened_at = if header.opens() { coarse_now() } else { 0 };
    let flow = PacketFlow {
        wire: reply.reversed(),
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
    let entry = FlowEntry { flow, route: FlowRoute::default(), heard_tick: 0, share: share as u16, opened_at };
    if FLOWS.insert(&on_stack(&header.tuple), &entry, BPF_NOEXIST.into()).is_err() {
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

/// Frees a flow. Both directions and the agent may try at once; whoever removes the first entry does the rest.
#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn lb_close(key: *const Tuple, entry: *const FlowEntry) -> u32 {
    // SAFETY: both pointers come from references.
    let (Some(key), Some(entry)) = (unsafe { (key.as_ref(), entry.as_ref()) }) else { return 0 };
    let (reply, translated, share) = (entry.flow.wire.reversed(), entry.flow.is_translated(), entry.share);
    if FLOWS.remove(&on_stack(key)).is_ok() {
        let _ = REPLIES.remove(&reply);
        shares::count(share.into(), -1);
        if translated && let Some(stats) = stats(&reply.src) {
            increment(&mut stats.closed);
        }
    }
    0
}
