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
mod routes;
mod shares;
mod stalls;
mod tcp;
mod verdict;

use aya_ebpf::{
    bindings::{TC_ACT_UNSPEC, xdp_action::XDP_PASS},
    macros::{classifier, xdp},
    programs::{TcContext, XdpContext},
};
use frame::{Frame, Skb, XdpFrame};
use lb_common::{Control, DIRECT_PRIORITY};
use lb_ebpf::control;
use parse::{BARE, ETHERNET, Header, Kind, is_foreign, parse};
use verdict::{ARRIVED, LEFT, Verdict, to_last_hop};

#[classifier]
fn lb_egress(ctx: TcContext) -> i32 {
    egress::<ETHERNET>(Skb(ctx.skb.skb))
}

#[classifier]
fn lb_ingress(ctx: TcContext) -> i32 {
    ingress::<ETHERNET, false>(Skb(ctx.skb.skb))
}

/// Takes the place of [`lb_ingress`] on a node with a floating VIP. Other nodes are spared its loading time.
#[classifier]
fn lb_floating(ctx: TcContext) -> i32 {
    ingress::<ETHERNET, true>(Skb(ctx.skb.skb))
}

/// This and the next are for devices without an Ethernet header, and are loaded when the node has one.
#[classifier]
fn lb_egress_l3(ctx: TcContext) -> i32 {
    egress::<BARE>(Skb(ctx.skb.skb))
}

#[classifier]
fn lb_ingress_l3(ctx: TcContext) -> i32 {
    ingress::<BARE, false>(Skb(ctx.skb.skb))
}

#[inline(always)]
fn egress<const LINK: u32>(skb: Skb) -> i32 {
    let Some(control) = concerns_us::<LINK>(skb) else { return TC_ACT_UNSPEC };
    if matches!(skb.tc_index(), LEFT | ARRIVED) {
        // Beyond a veth, another node's programs must not take it for one that they have seen arrive.
        skb.set_tc_index(LEFT);
        return TC_ACT_UNSPEC;
    }
    let mut header = Header::after(LINK);
    if skb.has_vlan() || !parse::<LINK>(skb, &mut header) {
        return TC_ACT_UNSPEC;
    }
    let verdict = nat::leaving(skb, &header, control);
    // What the agent sends to a client in the floating VIP's name must take the way that the replies took.
    if verdict == Verdict::PASS
        && LINK == ETHERNET
        && skb.priority() == DIRECT_PRIORITY
        && control.is_floating(&header.tuple.src.ip)
    {
        skb.clear_priority();
        return to_last_hop(skb).unwrap_or(TC_ACT_UNSPEC);
    }
    verdict.carry_out(skb, &header, control, LEFT)
}

#[inline(always)]
fn ingress<const LINK: u32, const FLOATING: bool>(skb: Skb) -> i32 {
    let Some(control) = concerns_us::<LINK>(skb) else { return TC_ACT_UNSPEC };
    match skb.tc_index() {
        ARRIVED => return TC_ACT_UNSPEC,
        // It has come over a veth from another node's programs.
        LEFT => skb.set_tc_index(0),
        _ => {}
    }
    let mut header = Header::after(LINK);
    if skb.has_vlan() || !parse::<LINK>(skb, &mut header) {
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
            hops::remember(skb, &header.tuple.src);
        }
        nat::leaving(skb, &header, control)
    } else {
        nat::arriving(skb, &header)
    };
    verdict.carry_out(skb, &header, control, ARRIVED)
}

/// Runs only on the interface of the VIP's route, where a reply needs no redirect.
#[xdp(frags)]
fn lb_xdp(ctx: XdpContext) -> u32 {
    xdp(XdpFrame::<true>(ctx.ctx))
}

/// Takes its place before Linux 5.18, where a frame has only one buffer.
#[xdp]
fn lb_xdp_linear(ctx: XdpContext) -> u32 {
    xdp(XdpFrame::<false>(ctx.ctx))
}

#[inline(always)]
fn xdp(frame: impl Frame) -> u32 {
    if concerns_us::<ETHERNET>(frame).is_some() {
        let mut header = Header::after(ETHERNET);
        if parse::<ETHERNET>(frame, &mut header) {
            nat::arriving(frame, &header);
        }
    }
    XDP_PASS
}

#[inline(always)]
fn concerns_us<const LINK: u32>(frame: impl Frame) -> Option<&'static Control> {
    control().filter(|control| !is_foreign::<LINK>(frame, control))
}
