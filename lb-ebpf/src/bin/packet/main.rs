//! The packet dataplane: tc egress sends a VIP's packets to a backend, and tc ingress or XDP undoes that on replies.
#![no_std]
#![no_main]
#![expect(clippy::needless_borrows_for_generic_args, reason = "by value, a map's keys would be copied on the stack")]
#![expect(unsafe_code, reason = "program contexts and kernel helpers are reached through raw pointers")]

mod flows;
mod frame;
mod hops;
mod nat;
mod parse;
mod rewrite;

use aya_ebpf::{
    bindings::{BPF_F_INGRESS, TC_ACT_SHOT, TC_ACT_UNSPEC, xdp_action::XDP_PASS},
    helpers::{bpf_redirect, bpf_redirect_neigh},
    macros::{classifier, xdp},
    programs::{TcContext, XdpContext},
};
use frame::{Frame, Skb, XdpFrame};
use lb_common::{Control, DIRECT_PRIORITY};
use lb_ebpf::control;
use nat::Verdict;
use parse::{Header, Kind, is_foreign, parse};

/// `bpf_redirect_neigh` runs tc egress a second time. This `tc_index` tells a packet that we have just translated from
/// a direct connection with the same tuple. Unlike `mark` it plays no part in routing, and it survives a wait for ARP.
const TRANSLATED: u32 = 0x6400;

#[classifier]
fn lb_egress(ctx: TcContext) -> i32 {
    let skb = Skb(ctx.skb.skb);
    if skb.tc_index() == TRANSLATED {
        skb.set_tc_index(0);
        return TC_ACT_UNSPEC;
    }
    let Some(control) = concerns_us(skb) else { return TC_ACT_UNSPEC };
    let mut header = Header::default();
    if skb.has_vlan() || !parse(skb, &mut header) {
        return TC_ACT_UNSPEC;
    }
    let verdict = Verdict(nat::lb_leaving(skb.0, &header));
    // What the agent sends to a client in the floating VIP's name must take the way that the replies took.
    if verdict == Verdict::PASS && skb.priority() == DIRECT_PRIORITY && control.is_floating(&header.tuple.src.ip) {
        skb.clear_priority();
        return to_last_hop(skb).unwrap_or(TC_ACT_UNSPEC);
    }
    carry_out(verdict, skb, &header, control)
}

/// Takes the place of [`lb_ingress`] on a node with a floating VIP. Other nodes are spared its loading time.
#[classifier]
fn lb_floating(ctx: TcContext) -> i32 {
    ingress::<true>(Skb(ctx.skb.skb))
}

#[classifier]
fn lb_ingress(ctx: TcContext) -> i32 {
    ingress::<false>(Skb(ctx.skb.skb))
}

#[inline(always)]
fn ingress<const FLOATING: bool>(skb: Skb) -> i32 {
    let Some(control) = concerns_us(skb) else { return TC_ACT_UNSPEC };
    let mut header = Header::default();
    if skb.has_vlan() || !parse(skb, &mut header) {
        return TC_ACT_UNSPEC;
    }
    let to = &header.tuple.dst;
    let verdict = if FLOATING
        && control.is_floating(&to.ip)
        && (to.port == control.floating.port || header.kind != Kind::Segment)
        && (skb.ifindex() == control.lan || control.lan == Control::ANY_INTERFACE)
        && skb.is_for_us()
    {
        header.from_lan = true;
        if header.kind == Kind::Segment {
            hops::lb_remember_hop(skb.0, &header.tuple.src);
        }
        Verdict(nat::lb_leaving(skb.0, &header))
    } else {
        nat::arriving(skb, &header)
    };
    if verdict == Verdict::TO_NODE && skb.ifindex() == control.home(header.v4).ifindex {
        return TC_ACT_UNSPEC;
    }
    carry_out(verdict, skb, &header, control)
}

#[inline(always)]
fn carry_out(verdict: Verdict, skb: Skb, header: &Header, control: &Control) -> i32 {
    match verdict {
        Verdict::PASS => TC_ACT_UNSPEC,
        Verdict::DROP => TC_ACT_SHOT,
        Verdict::TO_NODE => deliver(skb, header, control),
        Verdict::TO_CLIENT => to_last_hop(skb).unwrap_or_else(|| route(skb, control.toward_clients(header.v4))),
        Verdict::TO_CLIENT_BY_ROUTE => route(skb, control.toward_clients(header.v4)),
        Verdict(ifindex) => route(skb, ifindex),
    }
}

#[inline(always)]
fn route(skb: Skb, ifindex: u32) -> i32 {
    skb.set_tc_index(TRANSLATED);
    // SAFETY: a null next hop asks the kernel to look it up.
    unsafe { bpf_redirect_neigh(ifindex, core::ptr::null_mut(), 0, 0) as i32 }
}

#[inline(always)]
fn to_last_hop(skb: Skb) -> Option<i32> {
    let ifindex = hops::lb_address_to_hop(skb.0);
    if ifindex == 0 {
        return None;
    }
    skb.set_tc_index(TRANSLATED);
    // SAFETY: the helper takes no pointers.
    Some(unsafe { bpf_redirect(ifindex, 0) as i32 })
}

/// Runs only on the interface of the VIP's route, where a reply needs no redirect.
#[xdp(frags)]
fn lb_xdp(ctx: XdpContext) -> u32 {
    let frame = XdpFrame(ctx.ctx);
    if concerns_us(frame).is_some() {
        let mut header = Header::default();
        if parse(frame, &mut header) {
            nat::arriving(frame, &header);
        }
    }
    XDP_PASS
}

#[inline(always)]
fn concerns_us(frame: impl Frame) -> Option<&'static Control> {
    control().filter(|control| !is_foreign(frame, control))
}

/// Hands a packet to the node as if it had arrived on the interface of the VIP's route.
#[inline(always)]
fn deliver(skb: Skb, header: &Header, control: &Control) -> i32 {
    let home = control.home(header.v4);
    skb.store(0, &home.mac);
    // SAFETY: the helper takes no pointers.
    unsafe { bpf_redirect(home.ifindex, BPF_F_INGRESS.into()) as i32 }
}
