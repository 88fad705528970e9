//! Where a packet goes next, and the redirects that take it there.

use aya_ebpf::{
    bindings::{__sk_buff, BPF_F_INGRESS, TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC},
    helpers::{bpf_redirect, bpf_redirect_neigh},
};
use lb_common::Control;

use crate::{
    frame::{Frame, Skb},
    hops,
    parse::Header,
};

/// A packet meets our programs again after a redirect, and on each device of a stack, such as a bridge and its port.
/// These values of `tc_index` tell one that we have dealt with from a direct connection's with the same tuple. Unlike
/// `mark` they play no part in routing, and they survive a wait for ARP.
pub const LEFT: u32 = 0x6400;
pub const ARRIVED: u32 = 0x6410;

/// One of the constants, or else the index of the interface to send the packet out of. It fits in a register.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Verdict(pub u32);

impl Verdict {
    pub const DROP: Self = Self(0);
    /// It is not ours.
    pub const PASS: Self = Self(u32::MAX);
    /// The packet now comes from a VIP and is for this node, or for a pod behind it.
    pub const TO_NODE: Self = Self(u32::MAX - 1);
    /// It is for a client of the floating VIP, and goes back the way that the client's packets come.
    pub const TO_CLIENT: Self = Self(u32::MAX - 2);
    pub const TO_CLIENT_BY_ROUTE: Self = Self(u32::MAX - 3);
    /// It is ours, and is already where it should be.
    pub const GO_ON: Self = Self(u32::MAX - 4);
    /// The kernel has been told where it goes.
    pub const REDIRECTED: Self = Self(u32::MAX - 5);

    /// `mark` is what a packet that goes on carries from this hook.
    #[inline(always)]
    pub fn carry_out(self, skb: Skb, header: &Header, control: &Control, mark: u32) -> i32 {
        let home = control.home(header.v4);
        match self {
            Self::PASS => TC_ACT_UNSPEC,
            Self::DROP => TC_ACT_SHOT,
            Self::REDIRECTED => TC_ACT_REDIRECT,
            _ if self == Self::GO_ON || (self == Self::TO_NODE && mark == ARRIVED && skb.ifindex() == home.ifindex) => {
                skb.set_tc_index(mark);
                TC_ACT_UNSPEC
            }
            Self::TO_NODE if deliver(skb, header, home.ifindex, &home.mac) == Self::DROP => TC_ACT_SHOT,
            Self::TO_NODE => TC_ACT_REDIRECT,
            _ if !skb.ensure_ethernet(header.link) => TC_ACT_SHOT,
            Self::TO_CLIENT => to_last_hop(skb).unwrap_or_else(|| route(skb, control.toward_clients(header.v4))),
            Self::TO_CLIENT_BY_ROUTE => route(skb, control.toward_clients(header.v4)),
            Self(ifindex) => route(skb, ifindex),
        }
    }
}

#[inline(always)]
fn route(skb: Skb, ifindex: u32) -> i32 {
    skb.set_tc_index(LEFT);
    // SAFETY: a null next hop asks the kernel to look it up.
    unsafe { bpf_redirect_neigh(ifindex, core::ptr::null_mut(), 0, 0) as i32 }
}

#[inline(always)]
pub fn to_last_hop(skb: Skb) -> Option<i32> {
    let ifindex = hops::lb_address_to_hop(skb.0);
    if ifindex == 0 {
        return None;
    }
    skb.set_tc_index(LEFT);
    // SAFETY: the helper takes no pointers.
    Some(unsafe { bpf_redirect(ifindex, 0) as i32 })
}

/// Hands a packet to the node as if it had arrived on an interface, which has the address `mac`.
#[inline(always)]
pub fn deliver(skb: Skb, header: &Header, ifindex: u32, mac: &[u8; 6]) -> Verdict {
    let [a, b, c, d, e, f] = *mac;
    Verdict(lb_deliver(skb.0, header.link, ifindex, u64::from_ne_bytes([a, b, c, d, e, f, 0, 0])))
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn lb_deliver(skb: *mut __sk_buff, link: u32, ifindex: u32, mac: u64) -> u32 {
    let (skb, [mac @ .., _, _]) = (Skb(skb), mac.to_ne_bytes());
    if !skb.ensure_ethernet(link) {
        return Verdict::DROP.0;
    }
    skb.store_neutral(0, &mac);
    skb.set_tc_index(ARRIVED);
    // SAFETY: the helper takes no pointers.
    unsafe { bpf_redirect(ifindex, BPF_F_INGRESS.into()) };
    Verdict::REDIRECTED.0
}
