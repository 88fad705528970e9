//! The shapes of network in which a translated connection is compared with a direct one.
//!
//! Each has a node with a pod, and a server. The scripts know the addresses of their `eth0` as `$N4`, `$N6`, `$P4`,
//! `$P6`, `$S4` and `$S6`. The server also has `$FAR4` and `$FAR6`, to which the node has no route at first.

/// A second link, called `eth1`, on which the node is 10.1.0.2 and fd00:1::2, and the server 10.1.0.1 and fd00:1::1.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Link {
    None,
    Veth,
    Tun,
    /// This script makes it on either side, where `$OWN` and `$PEER` are the addresses of `eth0`.
    Made(&'static str),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backends {
    Near,
    Far,
    Both,
}

pub struct Shape {
    pub link: Link,
    pub backends: Backends,
    pub node: &'static str,
    pub server: &'static str,
    /// These run on the node, one by one, while connections are open.
    pub changes: &'static [&'static str],
    /// Replies to the pod take another way than its requests, which a strict `rp_filter` forbids a direct connection.
    pub is_asymmetric: bool,
}

pub const PLAIN: Shape =
    Shape { link: Link::None, backends: Backends::Near, node: "", server: "", changes: &[], is_asymmetric: false };

const INTO_BRIDGE: &str = "
    ip link add br0 type bridge mcast_snooping 0 nf_call_iptables 1 nf_call_ip6tables 1
    ip link set br0 address $(ip -br link show eth0 | awk '{ print $3 }') up
    ip addr add $N4/24 dev br0; ip addr add $N6/64 dev br0 nodad
    ip link set eth0 master br0; ip addr del $N4/24 dev eth0; ip addr del $N6/64 dev eth0";
const OUT_OF_BRIDGE: &str = "ip addr add $N4/24 dev eth0; ip addr add $N6/64 dev eth0 nodad; ip link del br0";
const FAR_BY_LINK: &str = "ip route replace $FAR4 via 10.1.0.1; ip route replace $FAR6 via fd00:1::1";
const FAR_BY_ETH0: &str = "ip route replace $FAR4 via $S4; ip route replace $FAR6 via $S6";
const FAR_BY_BOTH: &str = "
    ip route replace $FAR4 nexthop via $S4 nexthop via 10.1.0.1
    ip route replace $FAR6 nexthop via $S6 nexthop via fd00:1::1";
const POD_BY_LINK: &str = "ip route replace $P4 via 10.1.0.2; ip route replace $P6 via fd00:1::2";

pub const BRIDGE: Shape = Shape { node: INTO_BRIDGE, ..PLAIN };

pub const TWO_UPLINKS: Shape = Shape {
    link: Link::Veth,
    backends: Backends::Far,
    node: FAR_BY_BOTH,
    server: "nft delete table inet strict; echo 0 > /proc/sys/net/ipv4/conf/all/rp_filter
             ip route replace $P4 nexthop via $N4 nexthop via 10.1.0.2
             ip route replace $P6 nexthop via $N6 nexthop via fd00:1::2",
    changes: &[FAR_BY_LINK, FAR_BY_BOTH, FAR_BY_ETH0, FAR_BY_BOTH],
    ..PLAIN
};

/// The VIP's route leads to the tunnel.
pub const TUN: Shape =
    Shape { link: Link::Tun, backends: Backends::Far, node: FAR_BY_LINK, server: POD_BY_LINK, ..PLAIN };

pub const TUN_BESIDE_ETHERNET: Shape = Shape {
    backends: Backends::Both,
    server: "ip route add $P4 via 10.1.0.2 table 9; ip rule add from $FAR4 lookup 9
             ip route add $P6 via fd00:1::2 table 9; ip -6 rule add from $FAR6 lookup 9",
    ..TUN
};

pub const VXLAN: Shape = Shape {
    link: Link::Made("ip link add eth1 type vxlan id 7 remote $PEER dstport 4789 dev eth0"),
    server: "nft delete table inet strict; echo 0 > /proc/sys/net/ipv4/conf/all/rp_filter
             ip route replace $P4 via 10.1.0.2; ip route replace $P6 via fd00:1::2",
    is_asymmetric: true,
    ..PLAIN
};

/// Everything from the pod leaves by the second link, and so do its packets to the VIP.
pub const SOURCE_RULE: Shape = Shape {
    link: Link::Veth,
    backends: Backends::Far,
    node: "ip route add $FAR4 via $S4; ip route add default via 10.1.0.1 table 9; ip rule add from $P4 lookup 9
           ip route add $FAR6 via $S6; ip route add default via fd00:1::1 table 9; ip -6 rule add from $P6 lookup 9",
    server: POD_BY_LINK,
    ..PLAIN
};

/// The pod's packets to the VIP follow the VIP's route, and only those to the backend the second link.
pub const SOURCE_RULE_FOR_THE_BACKEND: Shape = Shape {
    node: "ip route add $FAR4 via $S4; ip route add $FAR4 via 10.1.0.1 table 9; ip rule add from $P4 lookup 9
           ip route add $FAR6 via $S6; ip route add $FAR6 via fd00:1::1 table 9; ip -6 rule add from $P6 lookup 9",
    ..SOURCE_RULE
};

pub const CHANGING_UPLINK: Shape = Shape { changes: &[INTO_BRIDGE, OUT_OF_BRIDGE], ..PLAIN };

pub const BOND: Shape = Shape {
    link: Link::Veth,
    node: "ip link add bond0 type bond mode active-backup; ip link set bond0 address $(ip -br link show eth0 | awk '{ print $3 }')
           ip addr flush dev eth0; ip addr flush dev eth1; ip link set eth0 down; ip link set eth1 down
           ip link set eth0 master bond0; ip link set eth1 master bond0; ip link set bond0 up
           ip addr add $N4/24 dev bond0; ip addr add $N6/64 dev bond0 nodad",
    server: "ip link add br0 type bridge mcast_snooping 0; ip link set br0 up; ip addr flush dev eth0; ip addr flush dev eth1
             ip link set eth0 master br0; ip link set eth1 master br0
             ip addr add $S4/24 dev br0; ip addr add $S6/64 dev br0 nodad
             ip route replace $P4 via $N4; ip route replace $P6 via $N6",
    changes: &["ip link set bond0 type bond active_slave eth1", "ip link set bond0 type bond active_slave eth0"],
    ..PLAIN
};

/// The variants share one switch, so each takes its VLAN's number from the lower of its two hosts.
pub const VLAN: Shape = Shape {
    link: Link::Made("a=${OWN##*.} b=${PEER##*.}; ip link add link eth0 name eth1 type vlan id $((a < b ? a : b))"),
    ..TUN_BESIDE_ETHERNET
};

/// The pod and the second link are in a VRF, and the agent is not.
pub const VRF: Shape = Shape {
    node: "ip route add $FAR4 via $S4; ip route add $FAR6 via $S6
           ip link add red type vrf table 9; ip link set red up; ip link set eth1 master red; ip link set pod0 master red
           ip addr replace fd00:1::2/64 dev eth1 nodad; ip addr replace fe80::1/64 dev pod0 nodad
           ip route add $P4 dev pod0 vrf red; ip route add default via 10.1.0.1 vrf red
           ip route add $P6 dev pod0 vrf red; ip route add default via fd00:1::1 vrf red",
    ..SOURCE_RULE
};

pub const WIREGUARD: Shape = Shape {
    link: Link::Made(
        "key() { printf %32s $1 | base64; }; ip link add eth1 type wireguard
         key $OWN | wg set eth1 listen-port 51820 private-key /proc/self/fd/0 \
             peer $(key $PEER | wg pubkey) endpoint $PEER:51820 allowed-ips 0.0.0.0/0,::/0",
    ),
    ..TUN_BESIDE_ETHERNET
};

/// In its mode `any`, this device carries both families.
pub const IP_IN_IP: Shape =
    Shape { link: Link::Made("ip link add eth1 type sit mode any local $OWN remote $PEER"), ..TUN_BESIDE_ETHERNET };
