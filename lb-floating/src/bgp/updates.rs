//! The UPDATE messages that announce and withdraw one address.

use std::net::IpAddr;

use rustbgpd_wire::{
    Afi, AsPath, AsPathSegment, EncodeError, Ipv4NlriEntry, Ipv4Prefix, Ipv4UnicastMode, Ipv6Prefix, MpReachNlri,
    MpUnreachNlri, NlriEntry, Origin, PathAttribute, Prefix, Safi, UpdateMessage,
};

use super::Settings;
use crate::Announcement;

/// A last resort's AS path is this long, so that it also loses to a path from the far side of a data centre.
const LAST_RESORT_PATH_LENGTH: usize = 8;
const LOCAL_PREFERENCE: u32 = 100;
const LAST_RESORT_LOCAL_PREFERENCE: u32 = 10;

pub fn family(ip: IpAddr) -> (Afi, Safi) {
    (if ip.is_ipv4() { Afi::Ipv4 } else { Afi::Ipv6 }, Safi::Unicast)
}

fn path_attributes(settings: &Settings, announcement: Announcement) -> Vec<PathAttribute> {
    let (length, preference) = match announcement {
        Announcement::LastResort => (LAST_RESORT_PATH_LENGTH, LAST_RESORT_LOCAL_PREFERENCE),
        _ => (1, LOCAL_PREFERENCE),
    };
    let mut attributes = vec![PathAttribute::Origin(Origin::Igp)];
    if settings.own_asn == settings.peer_asn {
        attributes.push(PathAttribute::AsPath(AsPath { segments: Vec::new() }));
        attributes.push(PathAttribute::LocalPref(preference));
    } else {
        let segments = vec![AsPathSegment::AsSequence(vec![settings.own_asn; length])];
        attributes.push(PathAttribute::AsPath(AsPath { segments }));
    }
    attributes
}

/// `next_hop` has the family of `address`.
pub fn build(
    settings: &Settings,
    (address, next_hop): (IpAddr, IpAddr),
    announcement: Announcement,
    has_four_byte_asns: bool,
) -> Result<UpdateMessage, EncodeError> {
    let is_withdrawn = announcement == Announcement::Withdrawn;
    let mut attributes = if is_withdrawn { Vec::new() } else { path_attributes(settings, announcement) };
    let (mut announced, mut withdrawn) = (Vec::new(), Vec::new());
    match address {
        IpAddr::V4(address) => {
            let entry = Ipv4NlriEntry { path_id: 0, prefix: Ipv4Prefix::new(address, 32) };
            match next_hop {
                IpAddr::V4(next_hop) if !is_withdrawn => {
                    // Attributes go in the order of their type codes.
                    attributes.insert(2, PathAttribute::NextHop(next_hop));
                    announced.push(entry);
                }
                _ => withdrawn.push(entry),
            }
        }
        IpAddr::V6(address) => {
            let entries = vec![NlriEntry { path_id: 0, prefix: Prefix::V6(Ipv6Prefix::new(address, 128)) }];
            attributes.push(if is_withdrawn { unreachable(entries) } else { reachable(entries, next_hop) });
        }
    }
    UpdateMessage::try_build(&announced, &withdrawn, &attributes, has_four_byte_asns, false, Ipv4UnicastMode::Body)
}

fn reachable(announced: Vec<NlriEntry>, next_hop: IpAddr) -> PathAttribute {
    PathAttribute::MpReachNlri(Box::new(MpReachNlri {
        afi: Afi::Ipv6,
        safi: Safi::Unicast,
        next_hop,
        link_local_next_hop: None,
        announced,
        flowspec_announced: Vec::new(),
        evpn_announced: Vec::new(),
        bgpls_announced: Vec::new(),
        vpn_announced: Vec::new(),
        labeled_announced: Vec::new(),
        rtc_announced: Vec::new(),
    }))
}

fn unreachable(withdrawn: Vec<NlriEntry>) -> PathAttribute {
    PathAttribute::MpUnreachNlri(Box::new(MpUnreachNlri {
        afi: Afi::Ipv6,
        safi: Safi::Unicast,
        withdrawn,
        flowspec_withdrawn: Vec::new(),
        evpn_withdrawn: Vec::new(),
        bgpls_withdrawn: Vec::new(),
        vpn_withdrawn: Vec::new(),
        labeled_withdrawn: Vec::new(),
        rtc_withdrawn: Vec::new(),
    }))
}
