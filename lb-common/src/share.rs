//! How the packet dataplane's table is shared out, so that no pod and no LAN can fill it for everyone else.

use crate::{Ip, PACKET_FLOWS};

/// The number of counters. The one at [`HOST_SHARE`] is the sum of the others, since the host's flows are not counted.
pub const SHARES: u32 = 256;
pub const HOST_SHARE: u32 = 0;
/// Addresses on the LAN cost nothing to forge, so all of its clients count as one.
pub const LAN_SHARE: u32 = 1;

/// Pods and the LAN may take this many flows as they come.
const FOR_ANYONE: u32 = PACKET_FLOWS / 4 * 3;
/// From there up to this many, only those with few flows get more. The rest is the host's.
const FOR_THE_MODEST: u32 = PACKET_FLOWS / 8 * 7;
const FEW: u32 = 256;

#[inline(always)]
pub fn share_of_pod(ip: &Ip, ifindex: u32) -> u32 {
    let hash = (ip.0[2] ^ u32::from_be(ip.0[3]) ^ ifindex.rotate_left(16)).wrapping_mul(0x9e37_79b1) >> 16;
    LAN_SHARE + 1 + hash % (SHARES - LAN_SHARE - 1)
}

/// Whether a client other than the host may open a flow, given the flows of its share and those of all such clients.
/// A count may dip below zero while the agent corrects it.
#[inline(always)]
pub fn may_open(own: i64, all: i64) -> bool {
    all < FOR_ANYONE.into() || (own < FEW.into() && all < FOR_THE_MODEST.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greedy_client_leaves_room_for_modest_ones_and_all_of_them_for_the_host() {
        let greedy = (0..).find(|&flows| !may_open(flows, flows)).unwrap();
        assert_eq!(greedy, 15_360);
        assert_eq!((0..).find(|&flows| !may_open(flows, greedy + flows)), Some(256));
        assert_eq!((0..).find(|&all| !may_open(0, all)), Some(i64::from(PACKET_FLOWS) - 2_560));
    }

    #[test]
    fn pods_spread_over_the_shares_by_address_and_by_interface() {
        let by_address = |n: u32| share_of_pod(&Ip::v4((0x0a00_0000 + n).to_be()), 5);
        let by_interface = |n: u32| share_of_pod(&Ip::v4(0x0a00_0001_u32.to_be()), n);
        for share_of in [&by_address as &dyn Fn(u32) -> u32, &by_interface] {
            let mut pods = [0; SHARES as usize];
            (1..=110).for_each(|n| pods[share_of(n) as usize] += 1);
            assert_eq!(pods[..2], [0, 0]);
            assert!(pods.iter().all(|&count| count <= 4), "{pods:?}");
        }
    }
}
