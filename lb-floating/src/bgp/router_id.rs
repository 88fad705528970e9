//! The BGP identifier of a node whose operator has given none.

use std::net::{IpAddr, Ipv4Addr};

/// These are the addresses from 1.0.0.0 to 126.255.255.255, all of which routers accept.
const DERIVED: std::ops::Range<u32> = 0x0100_0000..0x7f00_0000;

/// Only the session's own address is sure to differ from node to node. Another, such as that of `docker0`, may not.
pub fn router_id_for(session_address: IpAddr) -> Ipv4Addr {
    let bits = match session_address {
        IpAddr::V4(ip) if matches!(ip.octets()[0], 1..=126 | 128..=223) => return ip,
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    };
    // The prefix is scrambled, so that a rack's number cannot cancel a node's. Within a subnet the identifiers follow on.
    let (prefix, host) = ((bits >> 64) as u64, bits as u64);
    let offset = (prefix.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32).wrapping_add(host);
    (DERIVED.start + (offset % u64::from(DERIVED.end - DERIVED.start - 1)) as u32).into()
}

#[test]
fn identifiers_are_usable_and_distinct() {
    let racks = (0..32).flat_map(|rack| (1..=32).map(move |node| format!("2001:db8:0:{rack:x}::{node:x}")));
    let others = ["fd00::e001:da9", "ffff:ffff::", "240.0.0.1", "240.0.0.2", "192.0.2.11"].map(String::from);
    let ids: Vec<_> = racks.chain(others).map(|address| router_id_for(address.parse().unwrap())).collect();
    assert!(ids.iter().all(|id| matches!(id.octets()[0], 1..=126 | 128..=223)));
    assert_eq!(std::collections::BTreeSet::from_iter(&ids).len(), ids.len());
    assert_eq!(ids.last(), Some(&Ipv4Addr::new(192, 0, 2, 11)));
}
