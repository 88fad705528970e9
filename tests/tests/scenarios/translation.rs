//! The packet dataplane on real links.

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
};

use anyhow::{Context, Result, ensure};
use lb_lab::{Cluster, DEADLINE, Dataplane, Host, Lab, PACKET_VIP, PACKET_VIP6, StandIn, eventually, require};
use serde_json::{Value, json};

use crate::common::*;

crate::scenarios![
    churn_evicts_nothing_and_direct_connections_go_on,
    large_transfers_are_intact_with_offloads_off_and_on,
    backends_behind_a_gateway_a_smaller_mtu_and_another_interface,
];

fn churn_evicts_nothing_and_direct_connections_go_on(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 1, &[])?;
    let (node, backend) = (lab.node("node")?, cluster.address(0));
    let mut held = vec![lab.connect_from(&node, 20_000, backend)?];
    let agent = lab.agent(&node, &[PACKET_VIP], &[backend])?.flag("--dataplane=ebpf").started()?;
    // Pairs that share a source port: with a direct connection older than the agent, and in either order after it.
    for (port, to) in
        [(20_000, PACKET_VIP), (20_001, PACKET_VIP), (20_001, backend), (20_002, backend), (20_002, PACKET_VIP)]
    {
        held.push(lab.connect_from(&node, port, to)?);
    }
    check_all(&mut held)?;
    // An apiserver closes an idle connection after 90 s, unless it holds a watch.
    let watch = "/api/v1/namespaces?watch=1&resourceVersion=0";
    held.iter_mut().try_for_each(|held| held.begin("GET", watch, 0).and_then(|()| held.read_until("kube-system")))?;
    node.enter(|| {
        for round in 0..55_000 {
            // One in eleven goes direct, from the same range of ports.
            let mut stream = TcpStream::connect_timeout(&if round % 11 == 0 { backend } else { PACKET_VIP }, DEADLINE)?;
            stream.set_read_timeout(Some(DEADLINE))?;
            // Either side closes first. Plain HTTP has the apiserver answer and close without the cost of TLS.
            stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
            let mut start = [0; 12];
            stream.read_exact(&mut start).with_context(|| format!("connection {round}"))?;
            same(&start, b"HTTP/1.0 400")?;
            if round % 2 == 0 {
                std::io::copy(&mut stream, &mut std::io::sink())?;
            }
        }
        Ok(())
    })?;
    cluster.kubectl("create namespace after-the-churn")?;
    held.iter_mut().try_for_each(|connection| connection.read_until("after-the-churn"))?;
    lab.connect(&node, backend)?.check()?;
    lab.connect_from(&node, 20_003, PACKET_VIP)
        .and_then(|mut first| check_all([&mut lab.connect_from(&node, 20_003, backend)?, &mut first]))?;
    eventually("finished flows to be freed", || {
        let flows = agent.metric("flows{")?;
        require!(flows <= 8.0 && agent.metric("backend_connections")? == 3.0, "{}", agent.lbctl("flows")?)
    })?;
    same(agent.metric("dataplane_events_total{dataplane=\"packet\",reason=\"table_full\"")?, 0.0)
}

/// Stores a large object and reads it back.
fn round_trip(lab: &Lab, client: &Host, vip: SocketAddr) -> Result<()> {
    let (name, data) =
        (format!("big{}", fastrand::u32(..)), (0..900_000).map(|_| fastrand::alphanumeric()).collect::<String>());
    let mut connection = lab.connect(client, vip)?;
    let object = json!({"metadata": {"name": name}, "data": {"data": data}});
    let stored = connection.request("POST", CONFIG_MAPS, object.to_string().as_bytes());
    let stored: Value = serde_json::from_slice(&stored.with_context(|| format!("{} through {vip}", client.name))?)?;
    require!(stored["data"]["data"] == data, "the object came back changed")
}

fn offloads(host: &Host, interface: &str, state: &str) -> Result<()> {
    host.sh(&format!("ethtool -K {interface} rx {state} tx {state} tso {state} gso {state} gro {state}")).map(drop)
}

fn large_transfers_are_intact_with_offloads_off_and_on(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 1, &[])?;
    let server = &cluster.servers[0].host;
    for hook in ["tc", "xdp", "xdp-generic"] {
        let node = lab.node(hook)?;
        let pod = lab.pod(&node, &[])?;
        let agent = lab.agent(&node, &[PACKET_VIP, PACKET_VIP6], &[server.address(), server.address6()])?;
        let _agent = agent.flag("--dataplane=ebpf").flag(&format!("--ingress-hook={hook}")).started()?;
        for state in ["on", "off"] {
            let ports = [server, &node].map(|host| format!("port{}", host.number));
            let links = [
                (server, "eth0"),
                (&node, "eth0"),
                (&node, "pod0"),
                (&pod, "eth0"),
                (&lab.switch, &ports[0]),
                (&lab.switch, &ports[1]),
            ];
            links.iter().try_for_each(|(host, interface)| offloads(host, interface, state))?;
            for (client, vip) in [(&node, PACKET_VIP), (&node, PACKET_VIP6), (&pod, PACKET_VIP), (&pod, PACKET_VIP6)] {
                round_trip(lab, client, vip).with_context(|| format!("{hook}, offloads {state}"))?;
            }
        }
        // TCP would hide a wrong checksum now and then by sending again.
        for host in [server, &node, &pod] {
            let errors = host.sh("nstat -asz TcpInCsumErrors IpExtInCsumErrors")?;
            ensure!(
                errors.lines().skip(1).all(|line| line.split_whitespace().nth(1) == Some("0")),
                "{}: {errors}",
                host.name
            );
        }
    }
    Ok(())
}

/// The node's second interface leads to a gateway, whose link to the far backend has a small MTU.
fn backends_behind_a_gateway_a_smaller_mtu_and_another_interface(lab: &Lab) -> Result<()> {
    let (near, far, gateway, node) =
        (lab.host("near", 11)?, lab.host("far", 12)?, lab.node("gateway")?, lab.node("node")?);
    let pod = lab.pod(&node, &[])?;
    gateway.sysctl("net/ipv4/ip_forward", "1")?;
    gateway.sysctl("net/ipv6/conf/all/forwarding", "1")?;
    gateway.sh(&format!(
        "ip link del eth0; ip link add in type veth peer name eth1 netns {}; ip link add out type veth peer name eth1 netns {}
         ip addr add 10.1.0.1/24 dev in; ip addr add 2001:db8:1::1/64 dev in nodad; ip link set in up
         ip addr add 10.2.0.1/24 dev out; ip addr add 2001:db8:2::1/64 dev out nodad; ip link set out up
         ip route replace 10.2.0.0/24 dev out mtu lock 1300; ip route add 2001:db8:2::2 dev out mtu lock 1300",
        node.path(),
        far.path()
    ))?;
    let second_link = |host: &Host, own: u8, other: u8| {
        host.sh(&format!(
            "ip addr add 10.{own}.0.2/24 dev eth1; ip addr add 2001:db8:{own}::2/64 dev eth1 nodad; ip link set eth1 up
             ip route add 10.{other}.0.0/24 via 10.{own}.0.1; ip route add 2001:db8:{other}::/64 via 2001:db8:{own}::1"
        ))
    };
    second_link(&node, 1, 2)?;
    second_link(&far, 2, 1)?;
    // The way back to the pod is narrow too, and the pod does not know.
    node.sh(&format!(
        "ip route replace {} dev pod0 mtu lock 1280; ip route replace {} dev pod0 mtu lock 1280",
        pod.v4, pod.v6
    ))?;
    let _servers = [StandIn::start(lab, &near)?, StandIn::start(lab, &far)?];
    let seeds = [near.address(), near.address6(), "10.2.0.2:6443".parse()?, "[2001:db8:2::2]:6443".parse()?];
    let agent = lab.agent(&node, &[PACKET_VIP, PACKET_VIP6], &seeds)?.flag("--dataplane=ebpf").started()?;
    for backend in seeds {
        let vip = if backend.is_ipv4() { Dataplane::Packet.vip() } else { PACKET_VIP6 };
        for client in [&node, &pod] {
            let stream = agent.steered(backend, || client.enter(|| Ok(TcpStream::connect_timeout(&vip, DEADLINE)?)));
            let stream = stream.with_context(|| format!("{} to {backend}", client.name))?;
            StandIn::echo(&stream, 8 << 20).with_context(|| format!("{} to {backend}", client.name))?;
            stream.shutdown(Shutdown::Both)?;
        }
    }
    has(&node.sh(&format!("ip route get {}", PACKET_VIP.ip()))?, "mtu 1300")
}
