//! The way back to each of the floating VIP's clients: the interface and the neighbour that its packets come from.
//!
//! The node need have no route that leads there. The map is not pinned, and without an entry a reply follows the routes.

use aya_ebpf::{bindings::__sk_buff, macros::map, maps::LruHashMap};
use lb_common::{IpPort, PACKET_FLOWS};

use crate::{
    frame::{Frame, Skb},
    parse::{ETHERNET, Header, parse},
};

#[repr(C)]
#[derive(Clone, Copy)]
struct Hop {
    ifindex: u32,
    /// These are the destination and the source of the client's last frame.
    macs: [u32; 3],
}

#[map(name = "lb_hops")]
static HOPS: LruHashMap<IpPort, Hop> = LruHashMap::with_max_entries(PACKET_FLOWS, 0);

#[inline(never)]
pub fn remember(skb: Skb, client: &IpPort) {
    let Some(macs) = skb.load::<[u32; 3]>(0) else { return };
    let ifindex = skb.ifindex();
    // SAFETY: a map value stays allocated until the program returns.
    let is_known = unsafe { HOPS.get(client) }.is_some_and(|known| {
        (known.ifindex ^ ifindex) | (known.macs[0] ^ macs[0]) | (known.macs[1] ^ macs[1]) | (known.macs[2] ^ macs[2])
            == 0
    });
    if !is_known {
        // On failure, replies follow the routes.
        let _ = HOPS.insert(client, &Hop { ifindex, macs }, 0);
    }
}

/// Addresses a frame to the neighbour that its destination was last heard from. Returns the interface, or zero.
#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn lb_address_to_hop(skb: *mut __sk_buff) -> u32 {
    let (skb, mut header) = (Skb(skb), Header::after(ETHERNET));
    if !parse::<ETHERNET>(skb, &mut header) {
        return 0;
    }
    // SAFETY: a map value stays allocated until the program returns.
    let Some(&Hop { ifindex, macs }) = (unsafe { HOPS.get(&header.tuple.dst) }) else { return 0 };
    skb.store_neutral(0, &swapped(macs));
    ifindex
}

/// Two Ethernet addresses in the other order. Each takes a word and a half, and BPF targets are little-endian here.
#[inline(always)]
pub fn swapped([a, b, c]: [u32; 3]) -> [u32; 3] {
    [b >> 16 | c << 16, c >> 16 | a << 16, a >> 16 | b << 16]
}
