//! Counts the flows of pods and of the LAN, which may not fill the table.
//!
//! The map is not pinned. The agent counts the table afresh when it starts, and whenever it has removed flows.

use aya_ebpf::{macros::map, maps::Array};
use lb_common::{CounterKind, HOST_SHARE, LAN_SHARE, SHARES, may_open, share_of_pod};
use lb_ebpf::add;

use crate::{frame::Skb, parse::Header};

#[map(name = "lb_shares")]
static COUNTS: Array<u64> = Array::with_max_entries(SHARES, 0);

#[inline(always)]
pub fn of(skb: Skb, header: &Header) -> u32 {
    match skb.ingress_ifindex() {
        _ if header.from_lan => LAN_SHARE,
        0 => HOST_SHARE,
        ifindex => share_of_pod(&header.tuple.src.ip, ifindex),
    }
}

#[inline(always)]
pub fn has_room(share: u32) -> bool {
    share == HOST_SHARE || lb_has_room(share) != 0
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn lb_has_room(share: u32) -> u32 {
    let flows = |share| COUNTS.get(share).map_or(0, |&count| count as i64);
    let has_room = may_open(flows(share), flows(HOST_SHARE));
    if !has_room {
        lb_ebpf::count(CounterKind::OverShare);
    }
    has_room.into()
}

#[inline(always)]
pub fn count(share: u32, change: i64) {
    if share != HOST_SHARE
        && let (Some(own), Some(all)) = (COUNTS.get_ptr_mut(share), COUNTS.get_ptr_mut(HOST_SHARE))
    {
        // SAFETY: an array's values live as long as the map, and these are two different ones.
        let (own, all) = unsafe { (&mut *own, &mut *all) };
        add(own, change);
        add(all, change);
    }
}
