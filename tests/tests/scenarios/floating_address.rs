//! The floating VIP as a whole address on a LAN: its other ports, its other family, and others that share it.

use std::{
    io::{Read, Write},
    net::{IpAddr, TcpListener, TcpStream, UdpSocket},
    thread::sleep,
    time::Duration,
};

use anyhow::{Result, ensure};
use lb_lab::{FLOATING_VIP, FLOATING_VIP6, Floaters, Host, Lab, PACKET_VIP, PACKET_VIP6, StandIn, eventually};
use nix::sys::signal::Signal;

use crate::{
    common::*,
    floating::{answers, hosts},
};

crate::scenarios![
    one_node_holds_both_families_with_ping_and_every_port,
    a_service_may_share_the_address,
    a_routed_client_is_answered_on_a_second_interface,
    a_pod_on_the_holder_learns_of_a_smaller_mtu,
];

const PAIR: [std::net::SocketAddr; 2] = [FLOATING_VIP, FLOATING_VIP6];
/// RKE2's servers register on this one.
const OTHER_PORT: u16 = 9345;
const ARP_IGNORE: &str = "net/ipv4/conf/all/arp_ignore";

/// Tells each client the host's number.
fn serve_other_port(host: &Host) -> Result<()> {
    let (listener, number) = (host.enter(|| Ok(TcpListener::bind(("::", OTHER_PORT))?))?, host.number);
    std::thread::spawn(move || listener.incoming().flatten().for_each(|mut stream| drop(stream.write_all(&[number]))));
    Ok(())
}

fn who_serves_other_port(client: &Host, ip: IpAddr) -> Result<u8> {
    client.enter(|| {
        let (mut stream, mut number) =
            (TcpStream::connect_timeout(&(ip, OTHER_PORT).into(), Duration::from_secs(1))?, [0]);
        stream.read_exact(&mut number)?;
        Ok(number[0])
    })
}

fn ping(client: &Host, ip: IpAddr) -> Result<String> {
    client.sh(&format!("ping -c 1 -W 1 {ip}"))
}

fn one_node_holds_both_families_with_ping_and_every_port(lab: &Lab) -> Result<()> {
    let (servers, client) = (stand_ins(lab, 2)?, lab.node("client")?);
    let hosts = hosts(&servers);
    hosts.iter().try_for_each(serve_other_port)?;
    let before = settled_snapshot(&hosts[0])?;
    for (forward, [first, second]) in
        [("masquerade", PAIR), ("local", PAIR), ("masquerade", [FLOATING_VIP6, FLOATING_VIP])]
    {
        let flags = [format!("--floating-vip={first},{second}"), format!("--forward={forward}")];
        let mut floaters = Floaters::launch_pair(lab, &hosts, first, &flags)?;
        let is_all_on = |holder: &Host| {
            for (from, vip) in hosts.iter().chain([&client]).flat_map(|from| PAIR.map(|vip| (from, vip))) {
                eventually(&format!("{} to reach {} on {}", from.name, vip.ip(), holder.name), || {
                    ping(from, vip.ip())?;
                    same(who_serves_other_port(from, vip.ip())?, holder.number)
                })?;
                answers(lab, from, vip)?.check()?;
            }
            anyhow::Ok(())
        };
        let holder = floaters.settle()?;
        is_all_on(&hosts[holder])?;
        has(&floaters.agents[holder].lbctl("status")?, &format!("Floating   {second} held"))?;
        let datagrams = hosts[holder].enter(|| Ok(UdpSocket::bind(("::", OTHER_PORT))?))?;
        datagrams.set_read_timeout(Some(lb_lab::DEADLINE))?;
        for vip in PAIR {
            client.enter(|| Ok(UdpSocket::bind(("::", 0))?.send_to(b"x", (vip.ip(), OTHER_PORT))?))?;
            same(datagrams.recv(&mut [0])?, 1)?;
        }

        hosts[holder].sh(&format!(
            "nft 'table inet wall {{ chain input {{
                type filter hook input priority 0; tcp dport {OTHER_PORT} drop; icmp type echo-request drop; icmpv6 type echo-request drop
            }}; }}'"
        ))?;
        for ip in PAIR.map(|vip| vip.ip()) {
            ensure!(
                ping(&client, ip).is_err() && who_serves_other_port(&client, ip).is_err(),
                "{ip} passes the firewall"
            );
        }
        hosts[holder].sh("nft delete table inet wall")?;

        // A node's own connections through the packet dataplane do not notice the address come or go.
        let mut own = Vec::new();
        for (host, vip) in hosts.iter().flat_map(|host| PAIR.map(|vip| (host, vip))).filter(|_| forward == "masquerade")
        {
            own.push(lab.connect(host, vip)?);
        }
        floaters.agents[holder].lbctl("handover")?;
        is_all_on(&hosts[1 - holder])?;
        check_all(&mut own)?;
        if forward == "masquerade" {
            for vip in PAIR {
                let spread = lab.connect_many(&client, vip, 8)?;
                ensure!(spread.iter().any(|held| held.backend != spread[0].backend), "{vip} uses one backend");
            }
        }
        floaters.remove()?;
        same(hosts[0].snapshot()?, before.clone())?;
    }
    Ok(())
}

/// kube-proxy's IPVS mode does this to every node. The lab's kernel may have no dummy device, so a bridge stands in.
fn a_service_may_share_the_address(lab: &Lab) -> Result<()> {
    let (servers, client) = (stand_ins(lab, 2)?, lab.node("client")?);
    let hosts = hosts(&servers);
    for host in &hosts {
        serve_other_port(host)?;
        host.sh("ip link add kube-ipvs0 type bridge; ip link set kube-ipvs0 arp off up")?;
    }
    let share = |verb: &str| {
        let change = |host: &Host| {
            PAIR.iter().try_for_each(|vip| host.sh(&format!("ip addr {verb} {} dev kube-ipvs0", vip.ip())).map(drop))
        };
        hosts.iter().try_for_each(change)
    };
    let strict_arp = || hosts.iter().try_for_each(|host| host.sysctl(ARP_IGNORE, "1"));
    for forward in ["masquerade", "local"] {
        strict_arp()?;
        let flags = [format!("--floating-vip={FLOATING_VIP},{FLOATING_VIP6}"), format!("--forward={forward}")];
        let mut floaters = Floaters::launch_pair(lab, &hosts, FLOATING_VIP, &flags)?;
        let holder = floaters.settle()?;
        let mut held = answers(lab, &client, FLOATING_VIP)?;
        share("add")?;
        for agent in &floaters.agents {
            eventually("the agent to notice", || same(&agent.json("status")?["vips"][2]["dataplane"], "local"))?;
        }
        // The holder must know of the Service before the standby's kernel answers, or that is a rival like any other.
        for index in [holder, 1 - holder] {
            hosts[index].sysctl(ARP_IGNORE, "0")?;
            eventually("a warning", || has(&floaters.agents[index].lbctl("status")?, "set ipvs.strictARP"))?;
        }
        has(&String::from_utf8(floaters.agents[0].doctor("table")?.stdout)?, "set ipvs.strictARP")?;
        // A holder would give way to a real rival sooner than this.
        sleep(Duration::from_secs(3));
        same(floaters.holders()?, [holder])?;
        strict_arp()?;
        same(floaters.settle()?, holder)?;
        held.check()?;
        // The Service stays on each node for that node's own clients.
        for (host, vip) in hosts.iter().flat_map(|host| PAIR.map(|vip| (host, vip))) {
            same(who_serves_other_port(host, vip.ip())?, host.number)?;
            answers(lab, host, vip)?.check()?;
        }

        floaters.agents[holder].stop(Signal::SIGKILL)?;
        let fault = lab.silence(&hosts[holder])?;
        same(floaters.holder()?, 1 - holder)?;
        for vip in PAIR {
            answers(lab, &client, vip)?.check()?;
            same(who_serves_other_port(&client, vip.ip())?, hosts[1 - holder].number)?;
        }
        drop(fault);
        floaters.agents[holder].start()?;
        let expected = if forward == "masquerade" { "packet" } else { "local" };
        same(&floaters.agents[holder].json("status")?["vips"][1]["dataplane"], expected)?;
        floaters.remove()?;
        share("del")?;
    }
    Ok(())
}

fn a_routed_client_is_answered_on_a_second_interface(lab: &Lab) -> Result<()> {
    let (servers, gateway) = (stand_ins(lab, 2)?, lab.node("gateway")?);
    let (holder, client) = (&servers[0].host, lab.pod(&gateway, &[&lab.switch])?);
    holder.sh(&format!("ip link add lan type veth peer name lan netns {}", gateway.path()))?;
    for (host, number) in [(holder, 2), (&gateway, 3)] {
        host.sh(&format!(
            "ip addr add 198.51.100.{number}/24 dev lan; ip addr add 2001:db8:100::{number}/64 dev lan nodad; ip link set lan up"
        ))?;
    }
    // The holder's only routes to the client lead out of the other interface, and nowhere.
    holder.sh("ip route add default via 192.0.2.1; ip route add default via 2001:db8::1")?;
    let seeds: Vec<_> = servers.iter().flat_map(|server| [server.host.address(), server.host.address6()]).collect();
    let agent = lab
        .agent(holder, &[], &seeds)?
        .flag(&format!("--floating-vip={PACKET_VIP},{PACKET_VIP6}"))
        .flag("--forward=masquerade")
        .started()?;
    agent.wait_all_ready(&seeds)?;
    let mut idle = Vec::new();
    for vip in [PACKET_VIP, PACKET_VIP6] {
        answers(lab, &client, vip)?;
        for _ in 0..2 {
            StandIn::echo(&client.enter(|| Ok(TcpStream::connect(vip)?))?, 1 << 20)?;
        }
        idle.extend(lab.connect_many(&client, vip, 6)?);
    }
    check_all(&mut idle)?;
    idle.retain(|held| held.backend == 12);
    ensure!(idle.len() >= 2, "only {} connections went to the other backend", idle.len());
    let _fault = lab.silence(&servers[1].host)?;
    idle.iter_mut().try_for_each(was_reset)
}

/// The holder's own error is addressed to the VIP, which is local there for all else but the VIP's port.
fn a_pod_on_the_holder_learns_of_a_smaller_mtu(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    let pod = lab.pod(&node, &[&server.host])?;
    node.sh(&format!(
        "ip route replace {} dev pod0 mtu lock 1280; ip route replace {} dev pod0 mtu lock 1280",
        pod.v4, pod.v6
    ))?;
    let agent = lab.agent(&node, &[], &[server.host.address(), server.host.address6()])?;
    let agent =
        agent.flag(&format!("--floating-vip={FLOATING_VIP},{FLOATING_VIP6}")).flag("--forward=masquerade").started()?;
    eventually("it to be held", || same(agent.metric("floating_vip_held")?, 2.0))?;
    for vip in PAIR {
        eventually("an answer to ping", || ping(&pod, vip.ip()))?;
        StandIn::echo(&pod.enter(|| Ok(TcpStream::connect(vip)?))?, 1 << 20)?;
    }
    Ok(())
}
