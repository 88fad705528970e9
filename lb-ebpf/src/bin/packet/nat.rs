//! Decides what happens to each packet.

use aya_ebpf::{bindings::__sk_buff, macros::map, maps::LruHashMap};
use lb_common::{Control, CounterKind, FlowKind, Ip, KNOCK, PacketFlow, TroubleKind};
use lb_ebpf::{Families, MILLISECOND, backend_info, choose, control, count, is_vip, now, random, report};

use crate::{
    flows,
    frame::{Frame, Skb},
    parse::{self, ETHERNET, FIN, Header, Kind, RST},
    rewrite,
};

/// One of the constants, or else the index of the interface to send the packet out of. It fits in a register.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Verdict(pub u32);

impl Verdict {
    pub const DROP: Self = Self(0);
    pub const PASS: Self = Self(u32::MAX);
    /// The packet now comes from a VIP and is for this node, or for a pod behind it.
    pub const TO_NODE: Self = Self(u32::MAX - 1);
    /// It is for a client of the floating VIP, and goes back the way that the client's packets come.
    pub const TO_CLIENT: Self = Self(u32::MAX - 2);
    pub const TO_CLIENT_BY_ROUTE: Self = Self(u32::MAX - 3);
}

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

/// Exported, so that the verifier checks it once.
#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn lb_leaving(skb: *mut __sk_buff, header: *const Header) -> u32 {
    // SAFETY: the pointer comes from a reference.
    let Some(header) = (unsafe { header.as_ref() }) else { return Verdict::PASS.0 };
    control().map_or(Verdict::PASS, |control| leaving(Skb(skb), header, control)).0
}

#[inline(always)]
fn leaving(skb: Skb, header: &Header, control: &Control) -> Verdict {
    match header.kind {
        Kind::LaterFragment => later_fragment(skb, header),
        Kind::TooBig => too_big_for_backend(skb, header),
        Kind::Segment => {
            // This node's own apiserver replies to the VIP, so its replies leave instead of arriving.
            let reply = if control.has_port(header.tuple.src.port) { from_backend(skb, header) } else { Verdict::PASS };
            if reply == Verdict::PASS && control.has_port(header.tuple.dst.port) {
                from_client(skb, header)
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
fn from_client(skb: Skb, header: &Header) -> Verdict {
    let flow = match flows::get(&header.tuple) {
        Some(flow) if !header.opens() || !close_for_new_syn(header, flow) => flow,
        _ => {
            let verdict = Verdict(lb_admit(skb.0, header));
            let Some(flow) = flows::get(&header.tuple) else { return verdict };
            flow
        }
    };
    let ends = flows::lb_client_sent(flow, header) != 0;
    let verdict = toward_backend(flow);
    if flow.wire != header.tuple {
        rewrite::segment(skb, header, &flow.wire.src, &flow.wire.dst);
        if header.fragmented {
            remember_fragment(header, &flow.wire.src.ip, &flow.wire.dst.ip, verdict);
        }
    }
    if ends {
        flows::lb_close(&header.tuple, flow);
    }
    verdict
}

/// Closes the flow that a SYN found, if it is a new connection on an old tuple, or one that its backend ignored.
#[inline(never)]
fn close_for_new_syn(header: &Header, flow: &PacketFlow) -> bool {
    if header.seq == flow.isn {
        if !flow.is_connecting() || !flow.is_translated() || now() < flow.seen_at.wrapping_add(SYN_TIMEOUT) {
            return false;
        }
        report(&flow.wire.dst, TroubleKind::Retransmission);
        count(CounterKind::Steered);
    }
    flows::lb_close(&header.tuple, flow);
    true
}

/// Exported, so that the verifier checks it once.
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn lb_admit(skb: *mut __sk_buff, header: *const Header) -> u32 {
    // SAFETY: the pointer comes from a reference.
    let Some(header) = (unsafe { header.as_ref() }) else { return Verdict::PASS.0 };
    control().map_or(Verdict::PASS, |control| admit(Skb(skb), header, control)).0
}

/// Opens a flow for a segment that has none. The verdict applies if there still is none afterwards.
#[inline(always)]
fn admit(skb: Skb, header: &Header, control: &Control) -> Verdict {
    let tuple = &header.tuple;
    let direct = !is_vip(control, &tuple.dst);
    if direct && backend_info(&flows::on_stack(&tuple.dst)).is_none() {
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
        if header.seq != KNOCK {
            count(CounterKind::UnknownFlow);
        }
    } else if let Some(backend) = choose(control, if header.v4 { Families::V4 } else { Families::V6 }, header.from_lan)
        && let Some(info) = backend_info(backend)
    {
        let source = if info.local != 0 {
            // A packet from the node to itself would never come back to tc. One from the VIP does.
            &tuple.dst.ip
        } else if info.ifindex != 0 && is_masqueraded(header, control) {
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
    if rewrite::into_reset(skb, header) { toward_client(header.from_lan) } else { Verdict::DROP }
}

/// A routed client that arrives on an interface without our hook is forwarded here by the kernel, as a pod is.
#[inline(always)]
fn is_masqueraded(header: &Header, control: &Control) -> bool {
    header.from_lan
        || header.tuple.src.ip == control.home(header.v4).source
        || (control.lan == Control::ANY_INTERFACE && control.is_floating(&header.tuple.dst.ip))
}

#[inline(always)]
fn toward_client(on_lan: bool) -> Verdict {
    if on_lan { Verdict::TO_CLIENT } else { Verdict::TO_NODE }
}

#[inline(always)]
fn toward_backend(flow: &PacketFlow) -> Verdict {
    if !flow.is_translated() {
        return Verdict::PASS;
    }
    match backend_info(&flow.wire.dst) {
        Some(info) if info.local != 0 => Verdict::TO_NODE,
        // With no route the index is zero, which drops the packet.
        Some(info) => Verdict(info.ifindex),
        None => Verdict::DROP,
    }
}

#[inline(never)]
fn from_backend<F: Frame>(frame: F, header: &Header) -> Verdict {
    let Some(&key) = flows::key_of_reply(&header.tuple) else { return Verdict::PASS };
    let Some(flow) = flows::get(&key) else { return Verdict::PASS };
    if flow.wire.dst != header.tuple.src || flow.wire.src != header.tuple.dst {
        return Verdict::PASS;
    }
    let verdict = Verdict(lb_reply_verdict(flow, header));
    let ends = flows::lb_backend_sent(flow, header) != 0;
    if flow.wire != key {
        rewrite::segment(frame, header, &key.dst, &key.src);
        if header.fragmented {
            remember_fragment(header, &key.dst.ip, &key.src.ip, verdict);
        }
    }
    if ends {
        flows::lb_close(&key, flow);
    }
    verdict
}

/// Exported, so that the verifier checks it once.
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn lb_reply_verdict(flow: *const PacketFlow, header: *const Header) -> u32 {
    // SAFETY: both pointers come from references.
    let (Some(flow), Some(header)) = (unsafe { (flow.as_ref(), header.as_ref()) }) else { return Verdict::PASS.0 };
    if !flow.is_translated() {
        return Verdict::PASS.0;
    }
    // The router that a quiet client last came through may have failed. So half of what the backend sends again follows
    // the node's routes, and the client's acknowledgement then shows the new way.
    let may_be_stale =
        flow.is_floating() && flows::is_sent_again(flow, header) && now() > flow.seen_at.wrapping_add(QUIET_CLIENT);
    if may_be_stale && random() & 1 == 0 { Verdict::TO_CLIENT_BY_ROUTE } else { toward_client(flow.is_floating()) }.0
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
            frame.set_addresses(ETHERNET, header, &first.src, &first.dst);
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
        if flows::get(key).is_some_and(|flow| flow.is_floating()) {
            return toward_client(true);
        }
    }
    Verdict::PASS
}

/// A reply was too big for the way to a pod or to a client on the LAN. The error is addressed to the VIP, and the backend must get it.
#[inline(never)]
fn too_big_for_backend(skb: Skb, header: &Header) -> Verdict {
    let mut inner = Header::default();
    if parse::quoted(skb, header, &mut inner).is_some()
        && let Some(flow) = flows::get(&inner.tuple.reversed())
    {
        let verdict = toward_backend(flow);
        // The error's own source was chosen for the way to the VIP, and may not pass the backend's `rp_filter`.
        let sender = if flow.is_translated() { &flow.wire.src.ip } else { &header.tuple.src.ip };
        rewrite::too_big(skb, header, &inner, sender, &flow.wire.dst, &flow.wire.src);
        return verdict;
    }
    Verdict::PASS
}
