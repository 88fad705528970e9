//! Counts the SYNs that each client has had to repeat since it last finished a handshake.
//!
//! The agent can connect only from the host. This is how it learns that a pod cannot. The map is not pinned.

use aya_ebpf::{macros::map, maps::LruHashMap};
use lb_common::{DIRECT_PRIORITY, VipClient};

use crate::{frame::Skb, parse::Header};

#[map(name = "lb_stalls")]
static STALLS: LruHashMap<VipClient, u64> = LruHashMap::with_max_entries(1024, 0);

/// Takes a repeated SYN, or the segment that finishes a handshake.
#[inline(never)]
pub fn note_handshake(skb: Skb, header: &Header) {
    // The LAN's SYNs may be forged, and the agent judges its own connects.
    if header.from_lan || skb.priority() == DIRECT_PRIORITY {
        return;
    }
    let client = VipClient { vip: header.tuple.dst, ip: header.tuple.src.ip, ifindex: skb.ingress_ifindex() };
    // SAFETY: a map value stays allocated until the program returns.
    let repeats = unsafe { STALLS.get(&client) }.copied();
    // A failure of either call costs one observation of many.
    if header.opens() {
        let _ = STALLS.insert(&client, &(repeats.unwrap_or(0) + 1), 0);
    } else if repeats.is_some() {
        let _ = STALLS.remove(&client);
    }
}
