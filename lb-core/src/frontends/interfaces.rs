//! Which interfaces the packet dataplane hooks.
//!
//! A reply can come back by any interface, and a routing rule can send a client's packets out of any. So all are hooked
//! before traffic needs them, except the pods' own: those are many, and no apiserver is behind one.

use std::collections::{BTreeMap, BTreeSet};

/// What comes before the IP header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Framing {
    Ethernet,
    /// Nothing does, as on WireGuard, tun and IPIP devices.
    Bare,
    #[default]
    Other,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// One end of a pair. It is mostly a pod's, but is the uplink of a node that is itself a container.
    Veth,
    Bridge,
    Vrf,
    /// No packet leaves or enters the node by it.
    Internal,
    #[default]
    Other,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    pub kind: Kind,
    pub framing: Framing,
    /// This is None unless the interface carries Ethernet frames.
    pub mac: Option<[u8; 6]>,
    pub mtu: u32,
    pub up: bool,
    /// It is up, and has a carrier.
    pub running: bool,
    /// The bridge, bond or VRF that it belongs to.
    pub controller: Option<u32>,
}

impl Interface {
    /// Whether its coming and going can be ignored. CNI plugins end a veth's name in a hash.
    pub fn is_probably_a_pods(&self) -> bool {
        const SHORTEST_HASH: usize = 7;
        let has_hash = self.name.bytes().rev().take_while(u8::is_ascii_hexdigit).count() >= SHORTEST_HASH;
        self.kind == Kind::Veth && (has_hash || self.controller.is_none())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sides {
    Both,
    /// On a bridge's port, a reply must be translated before the bridge shows it to conntrack.
    Ingress,
}

/// The sets hold interfaces' indexes.
#[derive(Debug, Default)]
pub struct NodeNetwork {
    pub interfaces: BTreeMap<u32, Interface>,
    pub with_subnet: BTreeSet<u32>,
}

impl NodeNetwork {
    /// `in_use` are known to lead to a backend or a VIP. With `only_those`, no others are hooked but their ports.
    pub fn hooks(&self, in_use: &BTreeSet<u32>, hooked: &BTreeSet<u32>, only_those: bool) -> BTreeMap<u32, Sides> {
        let sides = |interface: &Interface| {
            let is_hooked = hooked.contains(&interface.index);
            let controller = interface.controller.and_then(|index| self.interfaces.get(&index));
            let is_uplink = |looks_like_one: bool| interface.kind != Kind::Veth || is_hooked || looks_like_one;
            match (interface.framing, controller) {
                (Framing::Other, _) => None,
                _ if in_use.contains(&interface.index) => Some(Sides::Both),
                (_, Some(bridge @ Interface { kind: Kind::Bridge, .. })) => {
                    let is_used = in_use.contains(&bridge.index);
                    let is_wanted = is_used || !only_those;
                    (is_wanted && is_uplink(is_used && !interface.is_probably_a_pods())).then_some(Sides::Ingress)
                }
                // The packets of a bond's or a switch's member pass the hooks of the device above it.
                (_, Some(Interface { kind, .. })) if *kind != Kind::Vrf => None,
                _ if only_those || matches!(interface.kind, Kind::Internal | Kind::Vrf) => None,
                // Each tunnel module makes a device that is never used, and is not worth loading programs for.
                (Framing::Bare, _) if !interface.up && !is_hooked => None,
                _ => is_uplink(self.with_subnet.contains(&interface.index)).then_some(Sides::Both),
            }
        };
        self.interfaces.values().filter_map(|interface| Some((interface.index, sides(interface)?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{Framing::*, Kind::*, *};

    fn node() -> NodeNetwork {
        let all = [
            ("lo", Internal, Framing::Other, None),
            ("br0", Bridge, Ethernet, None),
            ("bond0", Kind::Other, Ethernet, Some(2)),
            ("eno1", Kind::Other, Ethernet, Some(3)),
            ("eno2", Kind::Other, Ethernet, None),
            ("wg0", Kind::Other, Bare, None),
            ("sit0", Kind::Other, Bare, None),
            ("cni0", Bridge, Ethernet, None),
            ("veth0a1b2c3d", Veth, Ethernet, Some(8)),
            ("veth9f8e7d6c", Veth, Ethernet, Some(2)),
            ("uplink", Veth, Ethernet, Some(2)),
            ("cali0123456789a", Veth, Ethernet, None),
            ("eth1", Veth, Ethernet, None),
            ("red", Vrf, Ethernet, None),
            ("eno3", Kind::Other, Ethernet, Some(14)),
            ("kube-ipvs0", Internal, Ethernet, None),
        ];
        let interface = |(index, (name, kind, framing, controller)): (u32, (&str, _, _, _))| {
            let up = name != "sit0" && name != "eno2";
            (index, Interface { index, name: name.into(), kind, framing, controller, up, ..Interface::default() })
        };
        NodeNetwork { interfaces: (1..).zip(all).map(interface).collect(), with_subnet: [2, 8, 13].into() }
    }

    fn hooked(in_use: &[u32], before: &[u32], only_those: bool) -> String {
        let (node, set) = (node(), |indexes: &[u32]| indexes.iter().copied().collect());
        let name =
            |(index, sides)| node.interfaces[&index].name.clone() + if sides == Sides::Both { "" } else { ":in" };
        node.hooks(&set(in_use), &set(before), only_those).into_iter().map(name).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn every_way_in_and_out_is_hooked_and_no_pods_veth() {
        assert_eq!(hooked(&[2], &[], false), "br0 bond0:in eno2 wg0 cni0 uplink:in eth1 eno3");
    }

    #[test]
    fn a_hook_stays_when_its_routes_go_unless_a_bond_takes_the_interface() {
        assert_eq!(
            hooked(&[], &[4, 7, 11, 12], false),
            "br0 bond0:in eno2 wg0 sit0 cni0 uplink:in cali0123456789a eth1 eno3"
        );
    }

    #[test]
    fn a_named_interface_is_hooked_alone_with_its_ports() {
        assert_eq!(hooked(&[2], &[5, 6], true), "br0 bond0:in uplink:in");
        assert_eq!(hooked(&[6], &[], true), "wg0");
    }
}
