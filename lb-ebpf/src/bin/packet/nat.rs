//! Decides what happens to each packet.

use aya_ebpf::{macros::map, maps::LruHashMap};
use lb_common::{Control, CounterKind, FlowEntry, FlowKind, Ip, PacketFlow, TCP_PING, TroubleKind, Tuple};
use lb_ebpf::{Families, MILLISECOND, backend_info, choose, count, is_vip, now, random, report};

use crate::{
    flows,
    frame::{Frame, Skb},
    parse::{self, ACK, FIN, Header, Kind, RST},
    rewrite, routes, stalls, tcp,
    verdict::Verdict,
};

#[repr(C)]
struct Datagram {
    src: Ip,
    dst: Ip,
    id: u32,
}

/// What was done to a datagram's first fragment, for the others to follow.
#[repr(C)]
struct Translation {
    src: Ip,
    dst: Ip,
    verdict: Verdict,
    _pad: u32,
    at: u64,
}

#[map(name = "lb_fragments")]
static FRAGMENTS: LruHashMap<Datagram, Translation> = LruHashMap::with_max_entries(1024, 0);

const FRAGMENT_LIFETIME: u64 = 2_000 * MILLISECOND;
/// A SYN that comes again sooner than this answers a TIME_WAIT at the backend, and is no timeout.
const SYN_TIMEOUT: u64 = 500 * MILLISECOND;
const QUIET_CLIENT: u64 = 300 * MILLISECOND;

#[inline(always)]
pub fn leaving(skb: Skb, header: &Header, control: &Control) -> Verdict {
    match header.kind {
        Kind::LaterFragment => later_fragment(skb, header),
        Kind::TooBig => too_big_for_backend(skb, header),
        Kind::Segment => {
            // This node's own apiserver replies to the VIP, so its replies leave instead of arriving.
            let may_be_reply = control.has_port(header.tuple.src.port) && skb.ingress_ifindex() == 0;
            let reply = if may_be_reply { from_backend(skb, header) } else { Verdict::PASS };
            if reply == Verdict::PASS && control.has_port(header.tuple.dst.port) {
                from_client(skb, header, control)
            } else {
                reply
            }
        }
    }
}

#[inline(always)]
pub fn arriving(frame: impl Frame, header: &Header) -> Verdict {
    match header.kind {
        Kind::LaterFragment => later_fragment(frame, header),
        Kind::TooBig => too_big_for_client(frame, header),
        Kind::Segment => from_backend(frame, header),
    }
}

#[inline(always)]
fn from_client(skb: Skb, header: &Header, control: &Control) -> Verdict {
    let entry = match flows::get(&header.tuple) {
        Some(entry) if !header.opens() || !close_for_new_syn(skb, header, entry) => entry,
        _ => {
            let verdict = admit(skb, header, control);
            let Some(entry) = flows::get(&header.tuple) else { return verdict };
            entry
        }
    };
    let flow = &mut entry.flow;
    if header.flags & (ACK | RST) & !flow.client_flags == ACK && flow.is_translated() {
        stalls::note_handshake(skb, header);
    }
    let seen_before = flow.seen_at;
    let ends = tcp::client_sent(flow, header);
    if is_rewritten(flow, &header.tuple) {
        rewrite::segment(skb, header, &flow.wire.src, &flow.wire.dst);
        if header.fragmented {
            remember_fragment(header, &flow.wire.src.ip, &flow.wire.dst.ip, by_agents_route(flow));
        }
    }
    let verdict = if flow.is_translated() {
        routes::toward_backend(skb, header, control, entry, seen_before)
    } else {
        Verdict::GO_ON
    };
    if ends {
        flows::end(&header.tuple, entry);
    }
    verdict
}

/// Whether a flow's tuple on the wire differs from its key. A direct one's can differ only in the client's port.
#[inline(always)]
fn is_rewritten(flow: &PacketFlow, key: &Tuple) -> bool {
    flow.is_translated() || flow.wire.src.port != key.src.port
}

/// Closes the flow that a SYN found, if it is a new connection on an old tuple, or one that its backend ignored.
#[inline(never)]
fn close_for_new_syn(skb: Skb, header: &Header, entry: &FlowEntry) -> bool {
    let flow = &entry.flow;
    if header.seq == flow.isn {
        if !flow.is_translated() || now() < flow.seen_at.wrapping_add(SYN_TIMEOUT) {
            return false;
        }
        stalls::note_handshake(skb, header);
        if !flow.is_connecting() {
            return false;
        }
        report(&flow.wire.dst, TroubleKind::UnansweredSyn);
        count(CounterKind::Steered);
    }
    flows::close(&header.tuple, entry);
    true
}

/// Opens a flow for a segment that has none. The verdict applies if there still is none afterwards.
#[inline(never)]
fn admit(skb: Skb, header: &Header, control: &Control) -> Verdict {
    let tuple = &header.tuple;
    let direct = !is_vip(control, &tuple.dst);
    if direct && backend_info(&tuple.dst).is_none() {
        return Verdict::PASS;
    }
    // Its flow may be about to arrive, and TCP sends a dropped segment again.
    if control.migrating_until != 0 && !header.opens() && now() < control.migrating_until {
        return Verdict::DROP;
    }
    if direct {
        // A FIN or a RST would leave a flow that nothing ends.
        if !header.has(FIN | RST) {
            flows::open(skb, header, &tuple.src.ip, &tuple.dst, FlowKind::Direct);
        }
        return Verdict::PASS;
    }
    if !header.opens() {
        if header.seq != TCP_PING {
            count(CounterKind::UnknownFlow);
        }
    } else if let Some(backend) = choose(control, if header.v4 { Families::V4 } else { Families::V6 }, header.from_lan)
        && let Some(info) = backend_info(backend)
    {
        let source = if info.local != 0 {
            // A packet from the node to itself would never come back to tc. One from the VIP does.
            &tuple.dst.ip
        } else if info.ifindex != 0 && routes::is_masqueraded(header, control) {
            &info.source
        } else {
            &tuple.src.ip
        };
        let kind = if header.from_lan { FlowKind::Floating } else { FlowKind::Translated };
        if flows::open(skb, header, source, backend, kind) {
            return Verdict::DROP;
        }
    } else {
        count(CounterKind::NoBackend);
    }
    if rewrite::into_reset(skb, header) { routes::back_to_sender(skb, header, control) } else { Verdict::DROP }
}

/// The way to a flow's backend for the rare packets that are not whole segments.
#[inline(never)]
fn by_agents_route(flow: &PacketFlow) -> Verdict {
    if !flow.is_translated() {
        return Verdict::GO_ON;
    }
    match backend_info(&flow.wire.dst) {
        Some(info) if info.local != 0 => Verdict::TO_NODE,
        // With no route the index is zero, which drops the packet.
        Some(info) => Verdict(info.ifindex),
        None => Verdict::DROP,
    }
}

#[inline(always)]
fn from_backend<F: Frame>(frame: F, header: &Header) -> Verdict {
    let Some(&key) = flows::key_of_reply(&header.tuple) else { return Verdict::PASS };
    let Some(entry) = flows::get(&key) else { return Verdict::PASS };
    let flow = &entry.flow;
    if flow.wire.dst != header.tuple.src || flow.wire.src != header.tuple.dst {
        return Verdict::PASS;
    }
    let mut verdict =
        if flow.kind == FlowKind::Translated as u8 { Verdict::TO_NODE } else { reply_verdict(flow, header) };
    if is_rewritten(flow, &key) {
        rewrite::segment(frame, header, &key.dst, &key.src);
        if header.fragmented {
            remember_fragment(header, &key.dst.ip, &key.src.ip, verdict);
        }
    }
    if entry.route.home != 0
        && let Some(skb) = frame.skb()
    {
        verdict = routes::toward_own_home(skb, header, entry);
    }
    if tcp::backend_sent(entry, header) {
        flows::end(&key, entry);
    }
    verdict
}

#[inline(always)]
fn reply_verdict(flow: &PacketFlow, header: &Header) -> Verdict {
    if !flow.is_floating() {
        return Verdict::GO_ON;
    }
    // The router that a quiet client last came through may have failed. So half of what the backend sends again follows
    // the node's routes, and the client's acknowledgement then shows the new way.
    let may_be_stale = tcp::is_sent_again(flow, header) && now() > flow.seen_at.wrapping_add(QUIET_CLIENT);
    if may_be_stale && random() & 1 == 0 { Verdict::TO_CLIENT_BY_ROUTE } else { Verdict::TO_CLIENT }
}

#[inline(always)]
fn datagram(header: &Header) -> Datagram {
    Datagram { src: header.tuple.src.ip, dst: header.tuple.dst.ip, id: header.fragment_id }
}

#[inline(never)]
fn remember_fragment(header: &Header, src: &Ip, dst: &Ip, verdict: Verdict) {
    // On failure the datagram is lost, and TCP sends it again.
    let _ = FRAGMENTS.insert(&datagram(header), &Translation { src: *src, dst: *dst, verdict, _pad: 0, at: now() }, 0);
}

#[inline(never)]
fn later_fragment<F: Frame>(frame: F, header: &Header) -> Verdict {
    // SAFETY: a map value stays allocated until the program returns.
    match unsafe { FRAGMENTS.get(&datagram(header)) } {
        Some(first) if now() < first.at.wrapping_add(FRAGMENT_LIFETIME) => {
            rewrite::addresses(frame, header.link, header, &first.src, &first.dst);
            first.verdict
        }
        _ => Verdict::PASS,
    }
}

/// A router found a translated packet too big. The client must learn that about the VIP.
#[inline(never)]
fn too_big_for_client<F: Frame>(frame: F, header: &Header) -> Verdict {
    let mut inner = Header::default();
    if parse::quoted(frame, header, &mut inner).is_some()
        && let Some(key) = flows::key_of_reply(&inner.tuple.reversed())
    {
        rewrite::too_big(frame, header, &inner, &header.tuple.src.ip, &key.src, &key.dst);
        let is_floating = flows::get(key).is_some_and(|entry| entry.flow.is_floating());
        return if is_floating { Verdict::TO_CLIENT } else { Verdict::GO_ON };
    }
    Verdict::PASS
}

/// A reply was too big for the way to a pod or to a client on the LAN. The error is addressed to the VIP, and the backend must get it.
#[inline(never)]
fn too_big_for_backend(skb: Skb, header: &Header) -> Verdict {
    let mut inner = Header::default();
    if parse::quoted(skb, header, &mut inner).is_some()
        && let Some(FlowEntry { flow, .. }) = flows::get(&inner.tuple.reversed())
    {
        let verdict = by_agents_route(flow);
        // The error's own source was chosen for the way to the VIP, and may not pass the backend's `rp_filter`.
        let sender = if flow.is_translated() { &flow.wire.src.ip } else { &header.tuple.src.ip };
        rewrite::too_big(skb, header, &inner, sender, &flow.wire.dst, &flow.wire.src);
        return verdict;
    }
    Verdict::PASS
}
