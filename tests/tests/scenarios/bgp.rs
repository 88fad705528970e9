//! `--announce bgp` with real routers and real apiservers. How soon a route goes is for the benchmark to say.

use std::{collections::BTreeSet, fs, thread::sleep, time::Duration};

use anyhow::{Result, ensure};
use lb_lab::{Cluster, Connection, Daemon, Floaters, Host, Lab, Neighbour, ROUTED_VIPS, Router, eventually};
use nix::sys::signal::Signal;

use crate::{common::*, floating::answers};

crate::scenarios![
    routers_spread_clients_and_routes_follow_the_apiservers,
    a_route_goes_however_its_node_does_and_rehashed_clients_are_reset,
    clients_may_arrive_on_any_interface,
];

pub const FOUR_BYTE_ASN: u32 = 4_200_000_001;
pub const PASSWORD: &str = "open-sesame";
const ALL_NODES: [u8; 3] = [11, 12, 13];

pub fn password_option(lab: &Lab, name: &str, password: &str) -> Result<String> {
    let path = lab.dir.join(name);
    fs::write(&path, format!("{password}\n"))?;
    Ok(format!(",password-file={}", path.display()))
}

/// An external session has a password and a four-byte AS number. An internal one has neither.
fn start<'a>(
    lab: &'a Lab,
    router: &Router,
    hosts: &[Host],
    (daemon, forward, asn): (Daemon, &str, u32),
) -> Result<(lb_lab::Speaker, Floaters<'a>)> {
    let password = (asn != Router::ASN).then_some(PASSWORD);
    let speaker = router.speak(daemon, &Neighbour::of(hosts, asn, password), "")?;
    let options = password.map(|password| password_option(lab, "password", password)).transpose()?;
    let flags = [Router::flags(asn, &options.unwrap_or_default()), vec![format!("--forward={forward}")]].concat();
    let mut nodes = Floaters::launch_pair(lab, hosts, ROUTED_VIPS[0], &flags)?;
    nodes.wait_ready()?;
    router.wait_for(&ALL_NODES)?;
    Ok((speaker, nodes))
}

/// Connections in both families, through every node.
fn connections(lab: &Lab, router: &Router) -> Result<Vec<Connection>> {
    let mut held = Vec::new();
    for vip in ROUTED_VIPS {
        let mut reached = BTreeSet::new();
        eventually("connections to every apiserver", || {
            let connection = answers(lab, &router.client, vip)?;
            reached.insert(connection.backend);
            held.push(connection);
            same(Vec::from_iter(reached.iter().copied()), ALL_NODES)
        })?;
    }
    Ok(held)
}

fn routers_spread_clients_and_routes_follow_the_apiservers(lab: &Lab) -> Result<()> {
    lab.prioritize()?;
    let mut cluster = Cluster::start(lab, 3, &[])?;
    let hosts = cluster.hosts();
    let router = Router::new(lab, &hosts)?;
    let cases = [
        (Daemon::Bird, "masquerade", Router::ASN),
        (Daemon::Frr, "masquerade", FOUR_BYTE_ASN),
        (Daemon::Frr, "local", Router::ASN),
        (Daemon::Bird, "local", FOUR_BYTE_ASN),
    ];
    for (index, case) in cases.into_iter().enumerate() {
        let (_speaker, nodes) = start(lab, &router, &hosts, case)?;
        let mut held = connections(lab, &router)?;
        for vip in ROUTED_VIPS {
            [&router.client, &hosts[0]].into_iter().try_for_each(|host| kubectl_works(lab, host, vip))?;
        }
        if index % 2 == 1 {
            let changes = || nodes.agents.iter().map(|agent| agent.log().matches("withdrawn").count()).sum::<usize>();
            let before = changes();
            check_all(&mut held)?;
            cluster.etcd.signal(Signal::SIGSTOP)?;
            each(&nodes.agents, |agent| hosts.iter().try_for_each(|host| agent.wait_state(host.address(), "unready")))?;
            sleep(Duration::from_secs(8));
            router.wait_for(&ALL_NODES)?;
            cluster.etcd.signal(Signal::SIGCONT)?;
            each(&nodes.agents, |agent| agent.wait_all_ready(&cluster.addresses()))?;
            same(changes(), before)?;
            check_all(&mut held)?;
        }
        if index == 3 {
            let fault = lab.cut_from_etcd(&hosts[1])?;
            router.wait_for(&[11, 13])?;
            has(
                &nodes.agents[1].lbctl("status").unwrap_or_else(|error| error.to_string()),
                "not ready, and another is",
            )?;
            // The node's own clients now go through the router too.
            eventually("another apiserver", || {
                lb_lab::require!(answers(lab, &hosts[1], nodes.vip)?.backend != 12, "its own")
            })?;
            drop(fault);
            router.wait_for(&ALL_NODES)?;
            cluster.servers[0].stop(Signal::SIGKILL)?;
            router.wait_for(&[12, 13])?;
            same(nodes.agents[0].metric(r#"floating_vip_route{state="withdrawn""#)?, 2.0)?;
        }
        nodes.remove()?;
    }
    Ok(())
}

fn a_route_goes_however_its_node_does_and_rehashed_clients_are_reset(lab: &Lab) -> Result<()> {
    lab.prioritize()?;
    let servers = stand_ins(lab, 3)?;
    let hosts = crate::floating::hosts(&servers);
    let router = Router::new(lab, &hosts)?;
    let before = settled_snapshot(&hosts[0])?;
    for case in [(Daemon::Frr, "masquerade", FOUR_BYTE_ASN), (Daemon::Bird, "local", FOUR_BYTE_ASN)] {
        let (_speaker, mut nodes) = start(lab, &router, &hosts, case)?;
        let first = &nodes.agents[0];
        has(&first.lbctl("status")?, "BGP peer   192.0.2.1:179 established: AS 64500, hold time 3 s")?;
        has(&String::from_utf8(first.doctor("table")?.stdout)?, "announced: by BGP")?;
        has(&error_of(first.lbctl("handover"))?, "nothing to hand over")?;
        same(first.metric("bgp_session_up")?, 2.0)?;
        let seen = first.host.sh("ss -Htln; ip route show table all")?;
        ensure!(!seen.contains(":179") && !seen.contains(Router::OFFERED), "it listens, or has learnt a route: {seen}");

        for (signal, left) in [(Signal::SIGTERM, [12, 13].as_slice()), (Signal::SIGKILL, &[13])] {
            let mut held = connections(lab, &router)?;
            held.extend(lab.connect_many(&router.client, nodes.vip, 30)?);
            let stopped = 2 - left.len();
            nodes.agents[..=stopped].iter_mut().try_for_each(|agent| agent.stop(signal))?;
            router.wait_for(left)?;
            let errors: Vec<_> = held.iter_mut().filter_map(|held| error_of(held.check()).ok()).collect();
            // A RST that comes before the request makes that a write to a broken pipe.
            let is_reset = |error: &String| error.contains("reset") || error.contains("Broken pipe");
            ensure!(!errors.is_empty() && errors.iter().all(is_reset), "{errors:?}");
            nodes.agents[..=stopped].iter_mut().try_for_each(lb_lab::Agent::start)?;
            router.wait_for(&ALL_NODES)?;
        }

        let fault = lab.silence(&hosts[2])?;
        router.wait_for(&[11, 12])?;
        drop(fault);
        router.wait_for(&ALL_NODES)?;
        nodes.remove()?;
        same(hosts[0].snapshot()?, before.clone())?;
    }

    // A node that reaches the router and no backend must not draw clients.
    let node = lab.node("node")?;
    let _speaker = router.speak(Daemon::Bird, &Neighbour::of(std::slice::from_ref(&node), FOUR_BYTE_ASN, None), "")?;
    let mut agent = lab.agent(&node, &[], &[hosts[0].address(), hosts[0].address6()])?;
    agent.flags.extend(Router::flags(FOUR_BYTE_ASN, ""));
    agent.start()?;
    router.wait_for(&[node.number])?;
    let fault = lab.silence(&hosts[0])?;
    router.wait_for(&[])?;
    drop(fault);
    router.wait_for(&[node.number])
}

fn clients_may_arrive_on_any_interface(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    let router = Router::new(lab, &[])?;
    let _speaker = router.speak(Daemon::Bird, &Neighbour::of(std::slice::from_ref(&node), FOUR_BYTE_ASN, None), "")?;
    let mut agent =
        lab.agent(&node, &[], &[server.host.address(), server.host.address6()])?.flag("--forward=masquerade");
    agent.flags.extend(Router::flags(FOUR_BYTE_ASN, ""));
    agent.start()?;
    let works = || ROUTED_VIPS.into_iter().try_for_each(|vip| answers(lab, &router.client, vip)?.check());
    let lead_through = |v4: &str, v6: &str| {
        let [vip, vip6] = ROUTED_VIPS.map(|vip| vip.ip());
        router.host.sh(&format!("ip route replace {vip} {v4} metric 1; ip route replace {vip6} {v6} metric 1"))
    };
    // The node has no route to the client, by this interface or by the next, which it gets while the agent runs.
    works()?;
    node.sh(&format!("ip link add second type veth peer name second netns {}", router.host.path()))?;
    for (host, number) in [(&router.host, 1), (&node, 2)] {
        host.sh(&format!(
            "ip addr add 198.18.0.{number}/24 dev second; ip addr add 2001:db8:2::{number}/64 dev second nodad
             ip link set second up"
        ))?;
    }
    let mut held = answers(lab, &router.client, ROUTED_VIPS[0])?;
    lead_through("via 198.18.0.2", "via 2001:db8:2::2")?;
    works()?;
    held.check()?;

    // An interface without a subnet gets no hook, and the kernel forwards its clients to one that has.
    node.sysctl("net/ipv4/ip_forward", "1")?;
    node.sysctl("net/ipv6/conf/all/forwarding", "1")?;
    node.sh(&format!("ip link add third type veth peer name third netns {}", router.host.path()))?;
    for (host, number) in [(&router.host, 1), (&node, 2)] {
        host.sh(&format!("ip addr add fe80::{number}/64 dev third nodad; ip link set third up"))?;
    }
    node.sh(
        "ip route add 203.0.113.0/24 via inet6 fe80::1 dev third; ip route add 2001:db8:200::/64 via fe80::1 dev third",
    )?;
    lead_through("via inet6 fe80::2 dev third", "via fe80::2 dev third")?;
    works()
}
