//! The flow table: who holds which tuple on the wire, and when a connection has finished.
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
    Be16, CounterKind, Endpoint, Exchange, FlowKind, Ip, PACKET_FLOWS, PacketFlow, SHORT_CONNECTION, TLS_ALERT,
    TroubleKind, Tuple,
};
use lb_ebpf::{MILLISECOND, count, entry, increment, now, random, report, socket_state, stats};

use crate::{
    frame::Skb,
    parse::{ACK, FIN, Header, RST, SYN},
};

#[map(name = "lb_flows")]
static FLOWS: HashMap<Tuple, PacketFlow> = HashMap::with_max_entries(PACKET_FLOWS, 0);
/// From the tuple of a backend's reply to the key of its flow. Holding an entry is what owns a tuple on the wire.
#[map(name = "lb_replies")]
static REPLIES: HashMap<Tuple, Tuple> = HashMap::with_max_entries(PACKET_FLOWS, 0);

const PORT_ATTEMPTS: u32 = 8;
const EEXIST: i32 = 17;
/// A retransmission says nothing about a backend that was heard this recently.
const QUIET: u64 = 150 * MILLISECOND;

/// Linux 6.1 takes no key or value that an exported function reached through one of its arguments. The
/// functions that copy are kept apart, since a whole chain of calls has only 512 bytes of stack.
#[inline(always)]
pub fn on_stack<T: Copy>(value: &T) -> T {
    *value
}

#[inline(never)]
pub fn get(key: &Tuple) -> Option<&'static mut PacketFlow> {
    entry(&FLOWS, &on_stack(key))
}

#[inline(never)]
pub fn key_of_reply(reply: &Tuple) -> Option<&'static Tuple> {
    entry(&REPLIES, &on_stack(reply)).map(|key| &*key)
}

/// Whether `a` comes after `b` in sequence space.
#[inline(always)]
fn after(a: u32, b: u32) -> bool {
    (b.wrapping_sub(a) as i32) < 0
}

#[inline(always)]
fn advance(mark: &mut u32, to: u32) {
    if after(to, *mark) {
        *mark = to;
    }
}

#[inline(always)]
fn within(seq: u32, from: u32, to: u32) -> bool {
    seq.wrapping_sub(from) <= to.wrapping_sub(from)
}

/// Whether a segment from the backend has nothing that it has not sent before.
#[inline(always)]
pub fn is_sent_again(flow: &PacketFlow, header: &Header) -> bool {
    !flow.is_connecting() && !after(header.seq.wrapping_add(header.span), flow.backend_end)
}

/// Starts a flow from `source` to `backend`, on the client's own port if that is free and on another if not.
#[inline(always)]
pub fn open(skb: Skb, header: &Header, source: &Ip, backend: &Endpoint, kind: FlowKind) -> bool {
    let mut reply = Tuple { src: *backend, dst: Endpoint::new(*source, header.tuple.src.port) };
    // Only a new connection can move to another port.
    let attempts = if header.opens() { PORT_ATTEMPTS } else { 1 };
    lb_claim(skb.0, &header.tuple, &mut reply, attempts, (kind == FlowKind::Direct).into()) != 0
        && insert(header, &reply, kind)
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
fn insert(header: &Header, reply: &Tuple, kind: FlowKind) -> bool {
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
    if FLOWS.insert(&on_stack(&header.tuple), &flow, BPF_NOEXIST.into()).is_err() {
        let _ = REPLIES.remove(reply);
        return false;
    }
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
pub extern "C" fn lb_close(key: *const Tuple, flow: *const PacketFlow) -> u32 {
    // SAFETY: both pointers come from references.
    let (Some(key), Some(flow)) = (unsafe { (key.as_ref(), flow.as_ref()) }) else { return 0 };
    let (reply, translated) = (flow.wire.reversed(), flow.is_translated());
    if FLOWS.remove(&on_stack(key)).is_ok() {
        let _ = REPLIES.remove(&reply);
        if translated && let Some(stats) = stats(&reply.src) {
            increment(&mut stats.closed);
        }
    }
    0
}

/// Both sides have sent a FIN and had it acknowledged. One FIN alone is a half-close, which may last for ever.
#[inline(always)]
fn finished(flow: &PacketFlow) -> bool {
    flow.client_flags & flow.backend_fin != 0
        && !after(flow.client_end, flow.backend_ack)
        && !after(flow.backend_end, flow.client_ack)
}

#[inline(always)]
fn report_on(flow: &PacketFlow, sign: TroubleKind) {
    if flow.is_translated() {
        report(&on_stack(&flow.wire.dst), sign);
    }
}

#[inline(always)]
fn report_end(flow: &PacketFlow) {
    if flow.answered == Exchange::Greeting as u8 {
        report_on(flow, TroubleKind::Failure);
    } else if flow.answered > Exchange::Greeting as u8 && flow.client_end.wrapping_sub(flow.isn) < SHORT_CONNECTION {
        report_on(flow, TroubleKind::ShortConnection);
    }
}

#[inline(always)]
fn has_received_nothing(flow: &PacketFlow) -> bool {
    flow.answered == Exchange::Unused as u8 || flow.answered == Exchange::Greeting as u8
}

/// Follows a segment from the client, and says whether it ends the flow.
#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn lb_client_sent(flow: *mut PacketFlow, header: *const Header) -> u32 {
    // SAFETY: both pointers come from references.
    let (Some(flow), Some(header)) = (unsafe { (flow.as_mut(), header.as_ref()) }) else { return 0 };
    let has_ended = client_sent(flow, header);
    if has_ended {
        report_end(flow);
    }
    has_ended.into()
}

#[inline(always)]
fn client_sent(flow: &mut PacketFlow, header: &Header) -> bool {
    let now = now();
    flow.seen_at = now;
    if header.has(RST) {
        // Before the handshake, a RST only clears the backend's TIME_WAIT, and the SYN comes again.
        return !flow.is_connecting() && within(header.seq, flow.backend_ack, flow.client_end);
    }
    let end = header.seq.wrapping_add(header.span);
    let repeated = header.span > 0 && !after(end, flow.client_end) && after(end, flow.backend_ack);
    if repeated
        && !flow.is_connecting()
        && stats(&on_stack(&flow.wire.dst)).is_some_and(|stats| now > stats.heard_at.wrapping_add(QUIET))
    {
        report_on(flow, TroubleKind::Retransmission);
    }
    if header.payload() > 0 && after(end, flow.client_end) && !flow.is_connecting() {
        flow.answered = if has_received_nothing(flow) { Exchange::Greeting } else { Exchange::ClientSentLast } as u8;
    }
    advance(&mut flow.client_end, end);
    if header.has(ACK) {
        advance(&mut flow.client_ack, header.ack);
    }
    flow.client_flags |= header.flags;
    finished(flow)
}

/// Follows a segment from the backend, and says whether it ends the flow.
#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn lb_backend_sent(flow: *mut PacketFlow, header: *const Header) -> u32 {
    // SAFETY: both pointers come from references.
    let (Some(flow), Some(header)) = (unsafe { (flow.as_mut(), header.as_ref()) }) else { return 0 };
    let has_ended = backend_sent(flow, header);
    if has_ended {
        report_end(flow);
    }
    has_ended.into()
}

#[inline(always)]
fn backend_sent(flow: &mut PacketFlow, header: &Header) -> bool {
    let end = header.seq.wrapping_add(header.span);
    // A backend that cannot hear us still retransmits, and still sends keepalives.
    if (after(end, flow.backend_end) || flow.is_connecting() || header.seq == flow.backend_end)
        && let Some(stats) = stats(&on_stack(&flow.wire.dst))
    {
        let now = now();
        // Written seldom, so that CPUs do not fight over the cache line.
        if now > stats.heard_at.wrapping_add(10 * MILLISECOND) {
            stats.heard_at = now;
        }
    }
    if flow.is_connecting() {
        if !header.has(ACK) || !within(header.ack, flow.isn.wrapping_add(1), flow.client_end) {
            return false;
        }
        if header.has(RST) {
            report_on(flow, TroubleKind::Refusal);
            return true;
        }
        if !header.has(SYN) {
            return false;
        }
        (flow.answered, flow.backend_end, flow.client_ack) = (Exchange::Unused as u8, end, end);
    }
    // A RST that the client would not believe must not end the flow either.
    if header.has(RST) && !within(header.seq, flow.client_ack, flow.backend_end) {
        return false;
    }
    let payload = header.payload();
    let turns_down = payload == TLS_ALERT || (payload == 0 && header.has(FIN | RST) && flow.client_flags & FIN == 0);
    if turns_down && has_received_nothing(flow) {
        report_on(flow, TroubleKind::Failure);
    } else if payload > 0 && within(flow.client_ack, header.seq, end.wrapping_sub(1)) {
        // The client can read only the segment that it is waiting for, and nothing that comes after a gap.
        flow.answered = Exchange::BackendSentLast as u8;
    }
    if header.has(RST) {
        return true;
    }
    advance(&mut flow.backend_end, end);
    if header.has(ACK) {
        advance(&mut flow.backend_ack, header.ack);
    }
    flow.backend_fin |= header.flags & FIN;
    finished(flow)
}
