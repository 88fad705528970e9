//! The packet dataplane: tc egress sends a VIP's packets to a backend, and tc ingress or XDP undoes that on replies.
#![no_std]
#![no_main]
#![expect(unsafe_code, reason = "program contexts and kernel helpers are reached through raw pointers")]

mod flows;
mod frame;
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
use lb_common::Control;
use lb_ebpf::control;
use nat::Verdict;
use parse::{Header, is_foreign, parse};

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
    if !parse(skb, &mut header) {
        return TC_ACT_UNSPEC;
    }
    match Verdict(nat::lb_leaving(skb.0, &header)) {
        Verdict::PASS => TC_ACT_UNSPEC,
        Verdict::DROP => TC_ACT_SHOT as i32,
        Verdict::TO_NODE => deliver(skb, &header, control),
        Verdict(ifindex) => {
            skb.set_tc_index(TRANSLATED);
            // SAFETY: a null next hop asks the kernel to look it up.
            unsafe { bpf_redirect_neigh(ifindex, core::ptr::null_mut(), 0, 0) as i32 }
        }
    }
}

#[classifier]
fn lb_ingress(ctx: TcContext) -> i32 {
    let skb = Skb(ctx.skb.skb);
    let Some(control) = concerns_us(skb) else { return TC_ACT_UNSPEC };
    let mut header = Header::default();
    if !parse(skb, &mut header) {
        return TC_ACT_UNSPEC;
    }
    if nat::arriving(skb, &header) == Verdict::TO_NODE && skb.ifindex() != control.home(header.v4).ifindex {
        return deliver(skb, &header, control);
    }
    TC_ACT_UNSPEC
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
