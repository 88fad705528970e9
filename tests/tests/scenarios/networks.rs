//! Whatever a direct connection can do, one through the packet dataplane can do too.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    sync::{Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use lb_lab::{Agent, DEADLINE, Host, Lab, PACKET_VIP, PACKET_VIP6, StandIn, eventually, in_parallel};
use nix::sys::{signal::Signal, utsname::uname};
use socket2::SockRef;

use crate::{common::*, doctor::finds, shapes::*};

macro_rules! compare {
    ($($name:ident: $shape:ident,)* ; $($other:ident,)*) => {
        $(fn $name(lab: &Lab) -> Result<()> {
            compare(lab, &$shape)
        })*
        crate::scenarios![$($name,)* $($other,)*];
    };
}

compare! {
    a_plain_uplink: PLAIN,
    a_bridged_uplink: BRIDGE,
    two_uplinks_that_come_and_go: TWO_UPLINKS,
    a_tun_device_alone: TUN,
    a_tun_device_beside_ethernet: TUN_BESIDE_ETHERNET,
    replies_over_vxlan: VXLAN,
    a_source_rule_for_everything: SOURCE_RULE,
    a_source_rule_for_the_backend: SOURCE_RULE_FOR_THE_BACKEND,
    an_uplink_that_joins_a_bridge_and_leaves_it: CHANGING_UPLINK,
    in_vm_a_bond: BOND,
    in_vm_a_vlan: VLAN,
    in_vm_a_vrf: VRF,
    in_vm_wireguard: WIREGUARD,
    ;
    in_vm_ip_in_ip,
    an_uplink_that_returns_is_served_before_the_agent_hears_of_it,
    a_point_to_point_link_carries_the_vip_to_either_end,
}

const FAR: [&str; 2] = ["10.99.0.1", "fd00:99::1"];
/// IPv6 has no `rp_filter`. This is the rule that firewalld has in its place.
const STRICT_FOR_IPV6: &str = "nft 'table inet strict { chain pre { type filter hook prerouting priority 10
    meta nfproto ipv6 meta l4proto tcp fib saddr . iif oif missing drop; }; }'";

#[derive(Clone, Copy, Debug)]
struct Variant {
    masquerade: bool,
    strict: bool,
}

struct Site<'a> {
    agent: Agent<'a>,
    pod: Host,
    server: StandIn,
    backends: Vec<SocketAddr>,
}

impl<'a> Site<'a> {
    fn build(lab: &'a Lab, shape: &Shape, Variant { masquerade, strict }: Variant, dataplane: &str) -> Result<Self> {
        // A kind of device is unknown to everyone else while the first to use it is still loading its module.
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        let (node, host) = (lab.node(&format!("node{:x}", fastrand::u32(..)))?, lab.node("server")?);
        let pod = lab.pod(&node, &if masquerade { vec![] } else { vec![&host] })?;
        let near = [host.address(), host.address6()];
        let far = [SocketAddr::new(FAR[0].parse()?, 6443), SocketAddr::new(FAR[1].parse()?, 6443)];
        let backends = match shape.backends {
            Backends::Near => near.into(),
            Backends::Far => far.into(),
            Backends::Both => [near, far].concat(),
        };
        let agent = lab.agent(&node, &[PACKET_VIP, PACKET_VIP6], &backends)?.flag(&format!("--dataplane={dataplane}"));
        let mut site = Self { agent, pod, server: StandIn::start(lab, &host)?, backends };
        match shape.link {
            Link::Veth => drop(node.sh(&format!("ip link add eth1 type veth peer name eth1 netns {}", host.path()))?),
            Link::Tun => node.tunnel_to(&host, "eth1")?,
            Link::None | Link::Made(_) => {}
        }
        for (side, peer, last) in
            [(&node, &host, 2), (&host, &node, 1)].into_iter().filter(|_| shape.link != Link::None)
        {
            let make = if let Link::Made(script) = shape.link { script } else { "" };
            side.sh(&format!(
                "OWN={} PEER={}; {make}
                 ip link set eth1 mtu 1400 up; ip addr add 10.1.0.{last}/24 dev eth1; ip addr add fd00:1::{last}/64 dev eth1 nodad",
                side.v4, peer.v4
            ))?;
        }
        // The server takes only what comes the way that it would answer, so a wrong way out of the node shows.
        site.run(&host, &format!("{STRICT_FOR_IPV6}; ip addr add $FAR4 dev lo; ip addr add $FAR6 dev lo"))?;
        host.sysctl("net/ipv4/conf/all/arp_announce", "2")?;
        site.run(&host, shape.server)?;
        site.run(&node, shape.node)?;
        node.sysctl("net/ipv4/conf/all/rp_filter", if strict { "1" } else { "2" })?;
        site.run(&node, if strict { STRICT_FOR_IPV6 } else { "" })?;
        drop(turn);
        site.agent.start()?;
        Ok(site)
    }

    fn run(&self, host: &Host, script: &str) -> Result<()> {
        let hosts = [("N", &self.agent.host), ("P", &self.pod), ("S", &self.server.host)];
        let addresses = hosts.map(|(letter, host)| format!("{letter}4={} {letter}6={} ", host.v4, host.v6)).concat();
        host.sh(&format!("{addresses} FAR4={} FAR6={}; {script}", FAR[0], FAR[1])).map(drop)
    }
}

fn connect(client: &Host, to: SocketAddr) -> Result<TcpStream> {
    let stream = client.enter(|| Ok(TcpStream::connect_timeout(&to, Duration::from_secs(20))?))?;
    // That is many segments of the greatest size, in both directions.
    StandIn::echo(&stream, 128 << 10)?;
    // The kernel spares merged segments some checks of their size. This one comes back alone, and exceeds the MTU of `eth1`.
    (&stream).write_all(&[0; 1400])?;
    (&stream).read_exact(&mut [0; 1400])?;
    answers(&stream, DEADLINE).map(|()| stream)
}

fn answers(mut stream: &TcpStream, within: Duration) -> Result<()> {
    stream.set_read_timeout(Some(within))?;
    stream.write_all(&[StandIn::ECHO])?;
    stream.read_exact(&mut [0])?;
    // Whether a masqueraded connection survives a change would otherwise depend on when its delayed ACK goes out.
    Ok(SockRef::from(stream).set_tcp_quickack(true)?)
}

/// A client's two connections to one backend.
struct Pair {
    name: String,
    direct: Option<TcpStream>,
    translated: TcpStream,
}

fn open_pairs(site: &Site, shape: &Shape, variant: Variant) -> Result<Vec<Pair>> {
    let mut pairs = Vec::new();
    for &backend in &site.backends {
        for (client, is_pod) in [(&site.agent.host, false), (&site.pod, true)] {
            let name = format!("{} to {backend}", if is_pod { "the pod" } else { "the host" });
            let is_forbidden = shape.is_asymmetric && is_pod && variant.strict && !variant.masquerade;
            let direct = (!is_forbidden).then(|| connect(client, backend)).transpose();
            let direct = direct.with_context(|| format!("{name}, directly"))?;
            let vip = if backend.is_ipv4() { PACKET_VIP } else { PACKET_VIP6 };
            let translated = site.agent.steered(backend, || connect(client, vip)).context(name.clone())?;
            pairs.push(Pair { name, direct, translated });
        }
    }
    Ok(pairs)
}

fn compare(lab: &Lab, shape: &Shape) -> Result<()> {
    let variants = [false, true].map(|masquerade| [false, true].map(|strict| Variant { masquerade, strict })).concat();
    let check = |&variant: &Variant| {
        let site = Site::build(lab, shape, variant, "ebpf")?;
        let mut pairs = open_pairs(&site, shape, variant)?;
        for (step, change) in shape.changes.iter().enumerate() {
            site.run(&site.agent.host, change)?;
            let has_survived =
                |pair: &Pair| Ok(pair.direct.as_ref().is_some_and(|d| answers(d, Duration::from_secs(3)).is_ok()));
            let mut survivors = in_parallel(&pairs, has_survived)?.into_iter();
            pairs.retain(|_| survivors.next() == Some(true));
            for Pair { name, translated, .. } in &pairs {
                answers(translated, DEADLINE).with_context(|| format!("{name}, after change {step}"))?;
            }
        }
        if !shape.changes.is_empty() {
            eventually("new connections after the changes", || open_pairs(&site, shape, variant))?;
        }
        same(tc_programs(&site.agent.host, "pod0")?, [0, 0])?;
        anyhow::Ok(pairs.len())
    };
    let kept = in_parallel(&variants, |variant| check(variant).with_context(|| format!("{variant:?}")))?;
    ensure!(kept[0] > 0, "no direct connection survived, so nothing was compared");
    Ok(())
}

fn in_vm_ip_in_ip(lab: &Lab) -> Result<()> {
    if !uname()?.release().to_string_lossy().starts_with("5.10.") {
        return compare(lab, &IP_IN_IP);
    }
    // There tc cannot read what comes out of the tunnel, so the connect hook and the proxy must serve.
    let variant = Variant { masquerade: false, strict: true };
    let site = Site::build(lab, &IP_IN_IP, variant, "auto")?;
    has(&site.agent.wait_vip("socket", "serving")?, "leads through eth1")?;
    open_pairs(&site, &IP_IN_IP, variant).map(drop)
}

fn an_uplink_that_returns_is_served_before_the_agent_hears_of_it(lab: &Lab) -> Result<()> {
    let site = Site::build(lab, &TWO_UPLINKS, Variant { masquerade: false, strict: false }, "ebpf")?;
    let (node, server) = (&site.agent.host, &site.server.host);
    let held = [connect(node, PACKET_VIP)?, connect(&site.pod, PACKET_VIP)?];
    for (unused, via, back) in [("eth1", ["$S4", "10.1.0.1"], "10.1.0.2"), ("eth0", ["10.1.0.1", "$S4"], "$N4")] {
        site.run(node, &format!("ip route replace $FAR4 via {}", via[0]))?;
        // A drain is answered only after the dataplane has looked at the routes again.
        site.agent.steered(site.backends[0], || Ok(()))?;
        same(tc_programs(node, unused)?, [1, 1])?;
        site.agent.process()?.signal(Signal::SIGSTOP)?;
        site.run(node, &format!("ip route replace $FAR4 via {}", via[1]))?;
        site.run(server, &format!("ip route replace $P4 via {back}; ip route replace $N4 dev {unused}"))?;
        held.iter().try_for_each(|stream| StandIn::echo(stream, 128 << 10))?;
        site.agent.process()?.signal(Signal::SIGCONT)?;
    }
    Ok(())
}

fn a_point_to_point_link_carries_the_vip_to_either_end(lab: &Lab) -> Result<()> {
    let (node, far) = (lab.node("node")?, lab.node("far")?);
    node.tunnel_to(&far, "tun0")?;
    for (side, own, peer) in [(&node, 2, 1), (&far, 1, 2)] {
        side.sh(&format!(
            "ip link set tun0 mtu 1400 up; ip addr add fd00:1::{own} peer fd00:1::{peer} dev tun0 nodad"
        ))?;
    }
    let _servers = [StandIn::start(lab, &node)?, StandIn::start(lab, &far)?];
    for (backend, is_own) in [("[fd00:1::2]:6443", true), ("[fd00:1::1]:6443", false)] {
        let mut agent = lab.agent(&node, &[PACKET_VIP6], &[backend.parse()?])?.flag("--dataplane=ebpf").started()?;
        connect(&node, PACKET_VIP6).context(backend)?;
        if !is_own {
            finds(&agent, 0, &[("tc on tun0", "ok", "no other program")])?;
        }
        agent.stop(Signal::SIGTERM)?;
        agent.lbctl("cleanup")?;
    }
    Ok(())
}
