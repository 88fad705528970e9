//! Connections through each kind of VIP reach real apiservers.

use std::{
    io::Write,
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket},
};

use anyhow::{Result, ensure};
use lb_lab::{Cluster, Dataplane, LOOPBACK_VIP, LOOPBACK_VIP6, Lab, PACKET_VIP, PACKET_VIP6, User, eventually};
use nix::sys::signal::Signal;

use crate::common::*;

crate::scenarios![
    kubectl_works_through_every_kind_of_vip,
    held_connections_split_evenly,
    a_pods_loopback_is_its_own_and_a_real_listener_wins,
    a_control_plane_node_keeps_its_port_in_either_order,
    a_control_plane_node_with_a_specific_address_prefers_itself,
    a_worker_is_promoted_and_demoted_on_both_loopback_dataplanes,
    a_loopback_backend_gets_no_packets,
    a_node_without_ipv6_starts_without_complaint,
    a_vip_with_no_backend_of_its_family_is_unserved,
];

fn kubectl_works_through_every_kind_of_vip(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 3, &[])?;
    let hosts: Vec<_> = cluster.servers.iter().map(|server| &server.host).collect();
    let seeds: Vec<_> = hosts.iter().flat_map(|host| [host.address(), host.address6()]).collect();
    let vips = [LOOPBACK_VIP, LOOPBACK_VIP6, PACKET_VIP, PACKET_VIP6];
    for (hook, routed_from) in [("tc", &[][..]), ("xdp", &hosts), ("xdp-generic", &[])] {
        let node = lab.node(hook)?;
        let pod = lab.pod(&node, routed_from)?;
        let agent = lab.agent(&node, &vips, &seeds)?.flag(&format!("--ingress-hook={hook}")).started()?;
        let status = agent.json("status")?;
        let dataplanes: Vec<_> = rows(&status["vips"]).iter().map(|vip| &vip["dataplane"]).collect();
        same(dataplanes, [&"socket", &"socket", &"packet", &"packet"])?;
        same(tc_programs(&node, "eth0")?, [usize::from(hook == "tc"), 1])?;
        vips.iter().try_for_each(|&vip| kubectl_works(lab, &node, vip))?;
        vips[2..].iter().try_for_each(|&vip| kubectl_works(lab, &pod, vip))?;

        let mapped = SocketAddr::from((Ipv4Addr::LOCALHOST.to_ipv6_mapped(), 6443));
        for vip in vips.into_iter().chain([mapped]) {
            let mut connection = lab.connect(&node, vip)?;
            connection.check()?;
            same(connection.socket().peer_addr()?, vip)?;
        }
    }
    // An IPv6 client of IPv4 backends is the everyday case of `localhost`.
    let agent = lab.agent(&lab.node("v4-backends")?, &[], &cluster.addresses())?.flag("--dataplane=ebpf").started()?;
    kubectl_works(lab, &agent.host, LOOPBACK_VIP6)?;
    // Go connects UDP sockets while it sorts addresses.
    agent.host.enter(|| {
        let socket = UdpSocket::bind("127.0.0.1:0")?;
        socket.connect(LOOPBACK_VIP)?;
        same(socket.peer_addr()?, LOOPBACK_VIP)
    })?;
    same(agent.host.sh("ss -Hun")?, "")
}

fn held_connections_split_evenly(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 3)?;
    each(&nodes_of(lab, &addresses(&servers), &Dataplane::ALL, Ok)?, |agent| {
        let held = lab.connect_many(&agent.host, agent.vip(), 300)?;
        let backends = agent.backends()?;
        for server in &servers {
            let count = held.iter().filter(|connection| connection.backend == server.host.number).count();
            ensure!((90..=110).contains(&count), "{} has {count} of 300", server.host.name);
            same(&backends[&server.host.address()]["connections"], &serde_json::json!(count))?;
        }
        same(rows(&agent.json("flows")?["flows"]).iter().filter(|flow| !flow["vip"].is_null()).count(), 300)?;
        drop(held);
        eventually("the counts to return to zero", || same(agent.metric("backend_connections")?, 0.0))
    })
    .map(drop)
}

fn a_pods_loopback_is_its_own_and_a_real_listener_wins(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 1, &[])?;
    let agent = nodes(&cluster, &[Dataplane::Socket], None)?.remove(0);
    let pod = lab.pod(&agent.host, &[])?;
    let gets_every_connect = |listener: &TcpListener| {
        (0..50).try_for_each(|_| {
            let mut client = TcpStream::connect(LOOPBACK_VIP)?;
            client.write_all(b"x")?;
            same(client.local_addr()?.ip(), LOOPBACK_VIP.ip())?;
            same(listener.accept()?.1.port(), client.local_addr()?.port())
        })
    };
    ensure!(lab.connect(&pod, LOOPBACK_VIP).is_err(), "a pod with no server of its own reached the apiserver");
    pod.enter(|| gets_every_connect(&TcpListener::bind(LOOPBACK_VIP)?))?;
    for address in ["127.0.0.1:6443", "0.0.0.0:6443", "[::]:6443"] {
        let listener = agent.host.enter(|| Ok(TcpListener::bind(address)?))?;
        agent.wait_vip("socket", "shadowed")?;
        agent.host.enter(|| gets_every_connect(&listener))?;
        drop(listener);
        agent.connect()?.check()?;
        agent.wait_vip("socket", "serving")?;
    }
    Ok(())
}

fn a_control_plane_node_keeps_its_port_in_either_order(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::prepare(lab, 3, &[])?;
    cluster.restart(2)?;
    let seeds = cluster.addresses();
    let hosts = [cluster.servers[0].host.clone(), cluster.servers[1].host.clone()];
    let mut agents = [
        lab.agent(&hosts[0], &[LOOPBACK_VIP, PACKET_VIP], &seeds)?.flag("--dataplane=ebpf").started()?,
        lab.agent(&hosts[1], &[LOOPBACK_VIP], &seeds)?.flag("--dataplane=proxy").started()?,
    ];
    let pod = lab.pod(&hosts[0], &[])?;
    for agent_first in [true, false] {
        (0..2).try_for_each(|index| cluster.launch(index))?;
        (0..2).try_for_each(|index| cluster.wait_ready(index))?;
        for (agent, dataplane) in agents.iter_mut().zip(["socket", "proxy"]) {
            if !agent_first {
                agent.start()?;
            }
            agent.wait_vip(dataplane, "yielded")?;
            agent.wait_state(agent.host.address(), "ready")?;
            same(used(agent)?, [agent.host.number])?;
        }
        for client in [&hosts[0], &pod] {
            let mut connection = lab.connect(client, PACKET_VIP)?;
            connection.check()?;
            same(connection.backend, 11)?;
        }
        // While it is down its port stays its own, and the packet VIP goes elsewhere.
        (0..2).try_for_each(|index| cluster.servers[index].stop(Signal::SIGKILL))?;
        for agent in &agents {
            agent.wait_state(agent.host.address(), "refusing")?;
            ensure!(agent.connect().is_err(), "{} sent its own apiserver's port elsewhere", agent.host.name);
        }
        agents[0].wait_state(seeds[1], "refusing")?;
        same(lab.connect(&hosts[0], PACKET_VIP)?.backend, 13)?;
        for agent in &mut agents {
            agent.stop(Signal::SIGTERM)?;
            agent.lbctl("cleanup")?;
        }
    }
    Ok(())
}

fn a_control_plane_node_with_a_specific_address_prefers_itself(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::prepare(lab, 2, &[])?;
    cluster.servers[0].flags.push("--bind-address=192.0.2.11".into());
    cluster.launch(1)?;
    let (host, seeds) = (cluster.servers[0].host.clone(), cluster.addresses());
    for dataplane in ["ebpf", "proxy"] {
        cluster.restart(0)?;
        let mut agent =
            lab.agent(&host, &[LOOPBACK_VIP], &seeds)?.flag(&format!("--dataplane={dataplane}")).started()?;
        agent.wait_all_ready(&seeds)?;
        same(used(&agent)?, [11])?;
        cluster.servers[0].stop(Signal::SIGKILL)?;
        agent.wait_state(seeds[0], "refusing")?;
        same(used(&agent)?, [12])?;
        // What it has learnt of its apiserver outlasts the agent.
        agent.stop(Signal::SIGTERM)?;
        agent.start()?;
        same(used(&agent)?, [12])?;
    }
    Ok(())
}

fn a_node_without_ipv6_starts_without_complaint(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 1, &[])?;
    let node = lab.node("node")?;
    node.sysctl("net/ipv6/conf/all/disable_ipv6", "1")?;
    let agent = lab.agent(&node, &[], &cluster.addresses())?.started()?;
    same(rows(&agent.json("status")?["vips"]).len(), 1)?;
    agent.wait_vip("socket", "serving")?;
    kubectl_works(lab, &node, LOOPBACK_VIP)?;
    ensure!(agent.log().lines().all(|line| line.contains(" INFO ")), "{}", agent.log());
    Ok(())
}

fn a_vip_with_no_backend_of_its_family_is_unserved(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 1, &[])?;
    let mut agent =
        lab.agent(&lab.node("node")?, &[LOOPBACK_VIP, LOOPBACK_VIP6], &[cluster.servers[0].host.address6()])?;
    agent = agent.flag("--dataplane=ebpf");
    agent.launch()?;
    has(&agent.wait_vip("socket", "unserved")?, "no backend is reachable over IPv4")?;
    same(agent.lbctl_command("status")?.output()?.status.code(), Some(1))?;
    lab.connect(&agent.host, LOOPBACK_VIP6)?.check()?;
    // Refused and not denied, and the kernel program says why through aya-log.
    let error = agent.host.enter(|| Ok(TcpStream::connect(LOOPBACK_VIP).err().map(|error| error.kind())))?;
    same(error, Some(std::io::ErrorKind::ConnectionRefused))?;
    agent.process()?.wait_for_log("a VIP has no backend of its family")
}

/// Debian resolves a machine's own name to 127.0.1.1.
fn a_loopback_backend_gets_no_packets(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 2)?;
    let seeds = ["127.0.1.1:6443".parse()?, servers[1].host.address()];
    let agent = lab.agent(&servers[0].host, &[PACKET_VIP], &seeds)?.flag("--dataplane=ebpf").started()?;
    agent.wait_all_ready(&seeds)?;
    same(used(&agent)?, [12])?;
    same(agent.metric("dataplane_events_total{dataplane=\"packet\",reason=\"steered\"")?, 0.0)
}

fn a_worker_is_promoted_and_demoted_on_both_loopback_dataplanes(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::start(lab, 1, &[])?;
    let agents = nodes(&cluster, &[Dataplane::Socket, Dataplane::Proxy], Some(User::Agent))?;
    for (mut agent, dataplane) in agents.into_iter().zip(["socket", "proxy"]) {
        let own = agent.host.address();
        // A hook holds no port. The proxy lets go of its own once the node is one of its seeds.
        if dataplane == "proxy" {
            agent.stop(Signal::SIGTERM)?;
            agent = agent.flag(&format!("--backend={own}")).started()?;
        }
        let index = cluster.add_on(agent.host.clone(), &[])?;
        cluster.restart(index)?;
        agent.wait_vip(dataplane, "yielded")?;
        same(used(&agent)?, [agent.host.number])?;

        // Draining it for a restart must not cost it the port.
        agent.lbctl(&format!("drain {own}"))?;
        cluster.servers[index].stop(Signal::SIGTERM)?;
        agent.wait_state(own, "refusing")?;
        agent.wait_vip(dataplane, "yielded")?;
        agent.lbctl(&format!("drain {own}"))?;
        agent.wait_vip(dataplane, "serving")?;
        eventually("the others to be used", || same(used(&agent)?, [11]))?;
    }
    Ok(())
}
