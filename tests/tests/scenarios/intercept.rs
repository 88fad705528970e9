//! `--intercept`: the cluster's existing endpoint, taken by the connect hook.

use std::{fs, net::SocketAddr};

use anyhow::{Result, ensure};
use lb_lab::{
    Agent, Cluster, Connection, ENDPOINT_NAME, FLOATING_VIP, FLOATING_VIP6, Floaters, Host, Incumbent, Informers, Lab,
    Process, Restriction, StandIn, User, eventually,
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{common::*, doctor::finds};

crate::scenarios![
    older_informers_move_once_without_a_relist_and_then_fail_over,
    it_takes_one_port_of_the_host_while_a_backend_is_ready,
    a_restart_moves_nothing,
    what_cannot_be_intercepted_is_left_alone_with_its_reason,
    a_name_for_the_apiservers_themselves_is_intercepted_while_probes_go_direct,
    it_works_beside_the_floating_vip_and_on_its_holder,
];

/// The lab's certificates name the floating VIP's address, so an external balancer takes that.
pub const ENDPOINT: SocketAddr = FLOATING_VIP;

pub fn balancer(lab: &Lab, address: SocketAddr, backends: &[SocketAddr]) -> Result<(Host, Process)> {
    let host = lab.host("balancer", 250)?;
    Incumbent::Nginx.start_on(address, lab, &host, backends).map(|nginx| (host, nginx))
}

pub fn intercepting<'a>(lab: &'a Lab, node: &Host, endpoint: &str, seeds: &[SocketAddr]) -> Result<Agent<'a>> {
    Ok(lab.agent(node, &[], seeds)?.flag("--calico-configmap=never").flag(&format!("--intercept={endpoint}")))
}

/// Waits for each of the endpoint's addresses to be in a state, and gives the reasons.
pub fn wait_endpoint(agent: &Agent, state: &str) -> Result<String> {
    eventually(&format!("the endpoint to be {state} on {}", agent.host.name), || {
        let endpoints = agent.json("status")?["endpoints"].take();
        ensure!(
            !rows(&endpoints).is_empty() && rows(&endpoints).iter().all(|row| row["state"] == state),
            "{endpoints}"
        );
        Ok(rows(&endpoints).iter().map(|row| row["reason"].to_string()).collect())
    })
}

pub fn wait_moved(agent: &Agent) -> Result<()> {
    eventually("the older connections to be moved", || same(agent.metric("endpoint_older_connections")?, 0.0))
}

fn connections_to(host: &Host, address: SocketAddr) -> Result<usize> {
    Ok(host.sh(&format!("ss -Htn state established dst {address}"))?.lines().count())
}

/// Whether a new connection reaches the endpoint itself.
pub fn reaches(host: &Host, endpoint: SocketAddr) -> Result<bool> {
    let stream = host.enter(|| Ok(StandIn::greeted(endpoint)?))?;
    same(stream.peer_addr()?, endpoint)?;
    Ok(!host.sh(&format!("ss -Htn dst {endpoint} sport {}", stream.local_addr()?.port()))?.is_empty())
}

/// On a busy machine one retransmission has the hook pass over a backend, and let a connect go if there is no other.
pub fn connect_through_hook(agent: &Agent, endpoint: SocketAddr) -> Result<Connection> {
    eventually("a connection through the hook", || {
        let connection = agent.lab.connect(&agent.host, endpoint)?;
        same(connection.socket().peer_addr()?, endpoint)?;
        let port = connection.socket().local_addr()?.port();
        has(&agent.json("flows")?.to_string(), &format!(":{port}\"")).map(|()| connection)
    })
}

/// Has `names` resolve to `addresses` for the agent.
pub fn with_hosts(lab: &Lab, names: &str, addresses: &[SocketAddr]) -> Result<Restriction> {
    let file = lab.dir.join("hosts");
    fs::write(&file, addresses.iter().map(|address| format!("{} {names}\n", address.ip())).collect::<String>())?;
    Ok(Restriction::After(format!("mount --bind {} /etc/hosts", file.display())))
}

fn older_informers_move_once_without_a_relist_and_then_fail_over(lab: &Lab) -> Result<()> {
    let (cluster, node) = (Cluster::start(lab, 2, &[])?, lab.node("node")?);
    let (_host, nginx) = balancer(lab, ENDPOINT, &cluster.addresses())?;
    let informers = Informers::start(lab, &node, ENDPOINT)?;
    // It has no seed, and the endpoint must not become one.
    let kubeconfig = format!("--kubeconfig={}", lab.kubeconfig(User::Kubelet, ENDPOINT)?.display());
    let mut agent = intercepting(lab, &node, "auto", &[])?.flag(&kubeconfig);
    finds(&agent, 0, &[("endpoint 192.0.2.250:6443", "ok", "allow it to be intercepted")])?;
    agent.start()?;
    wait_endpoint(&agent, "intercepted")?;
    informers.until_rewatched()?;
    wait_moved(&agent)?;
    same((agent.metric("endpoint_moves_total")?, connections_to(&node, ENDPOINT)?), (1.0, 0))?;
    eventually("both apiservers alone", || same(Vec::from_iter(agent.backends()?.into_keys()), cluster.addresses()))?;
    finds(&agent, 0, &[("endpoint 192.0.2.250:6443", "ok", "it is intercepted")])?;

    drop(nginx);
    let mut held = agent.steered(cluster.address(0), || connect_through_hook(&agent, ENDPOINT))?;
    let _fault = lab.silence(&cluster.servers[0].host)?;
    was_reset(&mut held)?;
    eventually("kubectl to work", || kubectl_works(lab, &node, ENDPOINT))?;
    same(informers.relists(), 0)
}

fn it_takes_one_port_of_the_host_while_a_backend_is_ready(lab: &Lab) -> Result<()> {
    let (servers, node) = (stand_ins(lab, 2)?, lab.node("node")?);
    let unnamed = StandIn::with_stock_certificate(lab, &lab.host("cp3", 13)?)?;
    let (host, _nginx) = balancer(lab, FLOATING_VIP6, &addresses(&servers))?;
    let other_port = SocketAddr::new(host.v6, 8443);
    let _other = Incumbent::Haproxy.start_on(other_port, lab, &host, &addresses(&servers))?;
    let pod = lab.pod(&node, &[])?;
    let (mut older, mut untouched) =
        (lab.connect(&node, FLOATING_VIP6)?, [lab.connect(&node, other_port)?, lab.connect(&pod, FLOATING_VIP6)?]);
    let seeds = [addresses(&servers), vec![unnamed.host.address()]].concat();
    let mut agent = intercepting(lab, &node, &FLOATING_VIP6.to_string(), &seeds)?.started()?;
    wait_endpoint(&agent, "intercepted")?;
    was_reset(&mut older)?;
    wait_moved(&agent)?;
    check_all(&mut untouched)?;
    connect_through_hook(&agent, FLOATING_VIP6)?.check()?;
    same([reaches(&node, other_port)?, reaches(&pod, FLOATING_VIP6)?], [true, true])?;
    let mut used: Vec<_> = lab.connect_many(&node, FLOATING_VIP6, 12)?.iter().map(|held| held.backend).collect();
    used.sort_unstable();
    used.dedup();
    same(used, [11, 12])?;
    // No client is meant to use the default VIPs, which the third certificate does not name either.
    same(&agent.json("status")?["warnings"], &json!([]))?;

    // The node loses its own way to the apiservers, which the balancer still has.
    node.sh("ip route add blackhole 192.0.2.8/29")?;
    eventually("it to give up", || has(&wait_endpoint(&agent, "untouched")?, "no backend is ready"))?;
    eventually("the endpoint to serve", || same(reaches(&node, FLOATING_VIP6)?, true))?;
    let mut meanwhile = lab.connect(&node, FLOATING_VIP6)?;
    node.sh("ip route del blackhole 192.0.2.8/29")?;
    was_reset(&mut meanwhile)?;

    let mut held = connect_through_hook(&agent, FLOATING_VIP6)?;
    agent.stop(Signal::SIGTERM)?;
    agent.lbctl("cleanup")?;
    held.check()?;
    same(reaches(&node, FLOATING_VIP6)?, true)
}

fn a_restart_moves_nothing(lab: &Lab) -> Result<()> {
    let (servers, node) = (stand_ins(lab, 2)?, lab.node("node")?);
    let (_host, _nginx) = balancer(lab, ENDPOINT, &addresses(&servers[1..]))?;
    // Only the CA can tell it that the endpoint leads to an apiserver, since it does not know that one.
    let agent = intercepting(lab, &node, ENDPOINT_NAME, &addresses(&servers[..1]))?.user(User::Agent)?;
    let mut agent = agent.restricted(with_hosts(lab, ENDPOINT_NAME, &[ENDPOINT])?).started()?;
    wait_moved(&agent)?;
    let mut through_hook = connect_through_hook(&agent, ENDPOINT)?;
    agent.stop(Signal::SIGTERM)?;
    // This is how a connection gets past the hook, and so is one that a second round of moves would find.
    let socket = node.enter(|| Ok(socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None)?))?;
    socket.set_priority(lb_common::DIRECT_PRIORITY)?;
    socket.connect(&ENDPOINT.into())?;
    let mut past_hook = lab.handshake(socket.into())?;
    same((through_hook.backend, past_hook.backend), (11, 12))?;

    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        wait_endpoint(&agent, "unattended")?;
        agent.start()?;
        // That it then stays where it is for good is for a simulation to show.
        eventually("the other one to be counted", || same(agent.metric("endpoint_older_connections")?, 1.0))?;
        check_all([&mut through_hook, &mut past_hook])?;
        agent.stop(signal)?;
    }

    agent.flags.retain(|flag| !flag.starts_with("--intercept"));
    agent.start()?;
    same(reaches(&node, ENDPOINT)?, true)
}

fn what_cannot_be_intercepted_is_left_alone_with_its_reason(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    let (seeds, plain) = ([server.host.address()], SocketAddr::new(ENDPOINT.ip(), 8443));
    let (host, _nginx) = balancer(lab, plain, &seeds)?;
    let _terminating = StandIn::as_balancer(lab, &host)?;
    let unnamed = lab.host("unnamed", 99)?;
    let _unnamed = Incumbent::Haproxy.start_on(unnamed.address(), lab, &unnamed, &seeds)?;
    let endpoints = [ENDPOINT, plain, unnamed.address()];
    let credentials = format!("--kubeconfig={}", lab.kubeconfig(User::Agent, seeds[0])?.display());
    for (endpoint, restriction, reason) in [
        (ENDPOINT.to_string(), None, "it terminates TLS"),
        (unnamed.address().to_string(), None, "no ready backend's certificate names 192.0.2.99"),
        ("nowhere.invalid".into(), None, "nowhere.invalid does not resolve"),
        (plain.to_string(), Some(Restriction::Capabilities(&["net_raw"])), "EPERM"),
    ] {
        let mut agent = intercepting(lab, &node, &endpoint, &seeds)?.flag(&credentials).flag("--discovery=off");
        if restriction.is_none() {
            let report: Value = serde_json::from_slice(&agent.doctor("json")?.stdout)?;
            has(&report.to_string(), reason)?;
        }
        agent.restriction = restriction;
        agent.start()?;
        has(&wait_endpoint(&agent, "untouched")?, reason)?;
        agent.process()?.wait_for_log(reason)?;
        has(&agent.http("/metrics")?.1, "state=\"untouched\"} 1")?;
        for endpoint in endpoints {
            same(reaches(&node, endpoint)?, true)?;
        }
        agent.stop(Signal::SIGTERM)?;
    }
    Ok(())
}

fn a_name_for_the_apiservers_themselves_is_intercepted_while_probes_go_direct(lab: &Lab) -> Result<()> {
    let (servers, node) = (stand_ins(lab, 2)?, lab.node("node")?);
    let all = addresses(&servers);
    let start = |host| {
        intercepting(lab, host, ENDPOINT_NAME, &all)?.restricted(with_hosts(lab, ENDPOINT_NAME, &all)?).started()
    };
    let mut older = lab.connect(&node, all[0])?;
    let (agent, on_control_plane) = (start(&node)?, start(&servers[1].host)?);
    wait_endpoint(&agent, "intercepted")?;
    let mut newer = agent.steered(all[0], || connect_through_hook(&agent, all[0]))?;
    was_reset(&mut older)?;
    wait_moved(&agent)?;
    newer.check()?;
    same(agent.metric("endpoint_moves_total")?, 1.0)?;
    has(&on_control_plane.json("status")?["endpoints"][1].to_string(), "this node's own apiserver")?;

    let _fault = lab.silence(&servers[0].host)?;
    was_reset(&mut newer)?;
    same(connect_through_hook(&agent, all[0])?.backend, 12)?;
    finds(&agent, 0, &[("backend 192.0.2.11:6443", "warn", "no answer")])?;
    agent.wait_state(all[0], "dead")
}

fn it_works_beside_the_floating_vip_and_on_its_holder(lab: &Lab) -> Result<()> {
    let (servers, node) = (stand_ins(lab, 2)?, lab.node("node")?);
    let (hosts, flag) =
        (Vec::from_iter(servers.iter().map(|server| server.host.clone())), format!("--intercept={FLOATING_VIP}"));
    // With `local` a connection on the holder outlives a restart only if the address returns to the same node.
    for (forward, candidates) in [("--forward=masquerade", &hosts[..]), ("--forward=local", &hosts[..1])] {
        let mut floaters = Floaters::launch(lab, candidates, FLOATING_VIP, |agent| Ok(agent.flag(forward)))?;
        let holder = floaters.settle()?;
        let (mut on_holder, mut on_worker) =
            (lab.connect(&hosts[holder], FLOATING_VIP)?, lab.connect(&node, FLOATING_VIP)?);
        let mut worker = intercepting(lab, &node, &FLOATING_VIP.to_string(), &addresses(&servers))?.started()?;
        was_reset(&mut on_worker)?;
        for agent in &mut floaters.agents {
            agent.stop(Signal::SIGKILL)?;
        }
        for agent in &mut floaters.agents {
            agent.flags.push(flag.clone());
            agent.launch()?;
        }
        let holder = floaters.settle()?;
        for agent in floaters.agents.iter().chain([&worker]) {
            wait_endpoint(agent, "intercepted")?;
            wait_moved(agent)?;
            eventually("the hook to take it", || same(reaches(&agent.host, FLOATING_VIP)?, false))?;
        }
        if forward.ends_with("masquerade") {
            // The packet dataplane carries it, and so it has our failover already.
            on_holder.check()?;
        } else {
            was_reset(&mut on_holder)?;
        }
        lab.connect(&lab.node("client")?, FLOATING_VIP)?.check()?;

        let mut held = worker.steered(hosts[1 - holder].address(), || connect_through_hook(&worker, FLOATING_VIP))?;
        let fault = lab.silence(&hosts[holder])?;
        held.check()?;
        eventually("a new connection", || lab.connect(&node, FLOATING_VIP)?.check())?;
        drop(fault);
        worker.stop(Signal::SIGTERM)?;
        worker.lbctl("cleanup")?;
        floaters.remove()?;
    }
    Ok(())
}
