//! Follows each connection's TCP state: how far it has come, what that says of its backend, and when it has finished.

use aya_ebpf::helpers::bpf_jiffies64;
use lb_common::{Exchange, FlowEntry, PacketFlow, SHORT_CONNECTION, TLS_ALERT, TroubleKind};
use lb_ebpf::{MILLISECOND, coarse_now, report, stats};

use crate::parse::{ACK, FIN, Header, RST, SYN};

/// A retransmission says nothing about a backend that was heard this recently.
const QUIET: u64 = 150 * MILLISECOND;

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
        report(&flow.wire.dst, sign);
    }
}

/// Reports what the way in which a flow ended says of its backend.
#[inline(always)]
pub fn report_end(flow: &PacketFlow) {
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
#[inline(always)]
pub fn client_sent(flow: &mut PacketFlow, header: &Header) -> bool {
    let now = coarse_now();
    flow.seen_at = now;
    if header.has(RST) {
        // Before the handshake, a RST only clears the backend's TIME_WAIT, and the SYN comes again.
        return !flow.is_connecting() && within(header.seq, flow.backend_ack, flow.client_end);
    }
    let end = header.seq.wrapping_add(header.span);
    let repeated = header.span > 0 && !after(end, flow.client_end) && after(end, flow.backend_ack);
    if repeated
        && !flow.is_connecting()
        && stats(&flow.wire.dst).is_some_and(|stats| now > stats.heard_at.wrapping_add(QUIET))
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
#[inline(always)]
pub fn backend_sent(entry: &mut FlowEntry, header: &Header) -> bool {
    note_life(entry, header);
    follow_backend(&mut entry.flow, header)
}

#[inline(always)]
fn note_life(FlowEntry { flow, heard_tick, .. }: &mut FlowEntry, header: &Header) {
    // SAFETY: the helper takes no arguments. The kernel turns it into a plain load.
    let tick = unsafe { bpf_jiffies64() } as u16;
    // A backend that cannot hear us still retransmits, and still sends keepalives.
    if tick != *heard_tick
        && (!is_sent_again(flow, header) || header.seq == flow.backend_end)
        && let Some(stats) = stats(&flow.wire.dst)
    {
        *heard_tick = tick;
        let now = coarse_now();
        // Written seldom, so that CPUs do not fight over the cache line.
        if now > stats.heard_at {
            stats.heard_at = now;
        }
    }
}

#[inline(always)]
fn follow_backend(flow: &mut PacketFlow, header: &Header) -> bool {
    let end = header.seq.wrapping_add(header.span);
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
