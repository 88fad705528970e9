//! The floating VIP, with a client elsewhere on the LAN. How fast it moves is for the benchmark to say.

use std::{
    collections::BTreeSet,
    net::{SocketAddr, TcpStream},
    thread::sleep,
    time::Duration,
};

use anyhow::{Result, ensure};
use lb_lab::{
    Cluster, Connection, FLOATING_VIP, FLOATING_VIP6, Floaters, Host, Lab, Load, Restriction, StandIn, User,
    eventually, require,
};
use nix::sys::signal::Signal;

use crate::common::*;

crate::scenarios![
    frozen_etcd_neither_moves_the_address_nor_stops_a_takeover,
    it_works_before_any_api_and_masquerade_spreads_clients,
    local_keeps_clients_addresses_and_follows_a_ready_apiserver,
    it_moves_however_its_holder_ends_and_one_is_left_after_a_partition,
    without_bpf_the_proxy_forwards_or_degrades_to_local,
    by_default_the_holders_firewall_bars_whom_it_barred_before,
    an_address_that_another_machine_has_is_not_claimed,
    without_a_carrier_nothing_is_claimed_and_the_lan_may_be_a_second_interface,
];

const VIPS: [SocketAddr; 2] = [FLOATING_VIP, FLOATING_VIP6];

pub fn hosts(servers: &[StandIn]) -> Vec<Host> {
    servers.iter().map(|server| server.host.clone()).collect()
}

fn reached(connections: &[Connection]) -> Vec<u8> {
    connections.iter().map(|connection| connection.backend).collect::<BTreeSet<_>>().into_iter().collect()
}

pub fn answers(lab: &Lab, client: &Host, vip: SocketAddr) -> Result<Connection> {
    eventually("the VIP to answer", || lab.connect_within(client, vip, Duration::from_secs(2)))
}

fn forwarding(floaters: &Floaters, index: usize) -> Result<String> {
    let vip = floaters.agents[index].json("status")?["vips"][1].take();
    Ok(format!("{} {}", vip["dataplane"].as_str().unwrap_or_default(), vip["reason"]))
}

fn it_works_before_any_api_and_masquerade_spreads_clients(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::prepare(lab, 3, &[])?;
    let (hosts, client) = (cluster.hosts(), lab.node("client")?);
    // As during `kubeadm init`: one machine, no apiserver yet, and credentials that do not exist.
    let first = Floaters::launch(lab, &hosts[..1], FLOATING_VIP, |agent| Ok(agent.flag("--kubeconfig=not-yet.conf")))?;
    first.holder()?;
    cluster.restart(0)?;
    [&client, &hosts[0]].into_iter().try_for_each(|host| kubectl_works(lab, host, FLOATING_VIP))?;
    first.remove()?;

    (1..3).try_for_each(|index| cluster.restart(index))?;
    for vip in VIPS {
        let before = settled_snapshot(&hosts[0])?;
        let mut floaters = Floaters::launch(lab, &hosts, vip, |agent| agent.user(User::Admin))?;
        // The holder must not have the lowest MAC address, or that would settle a conflict as the Lease does.
        floaters.agents[0].process.take();
        floaters.holder()?;
        floaters.agents[0].launch()?;
        let holder = floaters.settle()?;
        has(&forwarding(&floaters, holder)?, "packet null")?;
        hosts.iter().chain([&client]).try_for_each(|host| kubectl_works(lab, host, vip))?;
        same(reached(&lab.connect_many(&client, vip, 9)?), [11, 12, 13])?;
        let agent = &floaters.agents[holder];
        has(&agent.lbctl("status")?, &format!("Floating   {vip} held: on eth0"))?;
        has(&String::from_utf8(agent.doctor("table")?.stdout)?, "this node holds it")?;
        let mac = format!("02:00:00:00:00:{:02x}", agent.host.number);
        eventually("the Lease to name the holder", || has(&cluster.kubectl("-n kube-system get leases")?, &mac))?;

        // A standby that hears all but the holder claims the address. Whichever MAC address is the lower, the Lease
        // names the other.
        for cut_off in (0..3).filter(|&index| index != holder) {
            let apart = |host, other: &Host| {
                lab.drop_frames(&[host], &format!("ether saddr 02:00:00:00:00:{:02x}", other.number))
            };
            let partition = (apart(&hosts[cut_off], &hosts[holder])?, apart(&hosts[holder], &hosts[cut_off])?);
            eventually("two holders", || same(floaters.holders()?.len(), 2))?;
            drop(partition);
            same(floaters.settle()?, holder)?;
        }
        let mut held = lab.connect_many(&client, vip, 9)?;

        let load = Load::connects(&client, vip, 200)?;
        load.wait_for(100)?;
        cluster.servers[holder].stop(Signal::SIGKILL)?;
        load.wait_for(600)?;
        let tally = load.finish();
        ensure!(tally.refused <= 2 && tally.failed.iter().all(|error| error.contains("reset")), "{tally:?}");
        same(floaters.holders()?, [holder])?;

        // An apiserver closes a connection that has sent no request for 32 s, and a restart may take that long.
        held.retain(|connection| connection.backend != hosts[holder].number);
        held.iter_mut().try_for_each(Connection::check)?;
        cluster.restart(holder)?;
        let victim = &hosts[(holder + 1) % 3];
        let fault = lab.silence(victim)?;
        held.iter_mut()
            .try_for_each(|held| if held.backend == victim.number { was_reset(held) } else { held.check() })?;
        drop(fault);
        floaters.remove()?;
        same(hosts[0].snapshot()?, before)?;
        cluster.kubectl("-n kube-system delete leases -l !apiserver.kubernetes.io/identity")?;
    }
    Ok(())
}

fn local_keeps_clients_addresses_and_follows_a_ready_apiserver(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::start(lab, 3, &[])?;
    let (hosts, client) = (cluster.hosts(), lab.node("client")?);
    for vip in VIPS {
        let mut floaters = Floaters::launch(lab, &hosts, vip, |agent| Ok(agent.flag("--forward=local")))?;
        let first = floaters.settle()?;
        let held = lab.connect_many(&client, vip, 6)?;
        same(reached(&held), [hosts[first].number])?;
        has(&hosts[first].sh("ss -Htn sport 6443")?, &(if vip.is_ipv4() { client.v4 } else { client.v6 }).to_string())?;
        kubectl_works(lab, &hosts[first], vip)?;

        // One way that closes its port, and one that leaves it open.
        let cut = if vip.is_ipv4() {
            cluster.servers[first].stop(Signal::SIGKILL).map(|()| None)?
        } else {
            Some(lab.cut_from_etcd(&hosts[first])?)
        };
        eventually("it to move", || require!(floaters.holder()? != first, "it has not"))?;
        let second = floaters.holder()?;
        eventually("the client to follow", || same(answers(lab, &client, vip)?.backend, hosts[second].number))?;

        floaters.agents[second].stop(Signal::SIGKILL)?;
        eventually("the address to expire", || {
            require!(!hosts[second].sh("ip addr")?.contains(&vip.ip().to_string()), "it is there")
        })?;
        same(floaters.holder()?, 3 - first - second)?;
        if cut.is_none() {
            cluster.restart(first)?;
        }
        floaters.remove()?;
    }
    Ok(())
}

fn frozen_etcd_neither_moves_the_address_nor_stops_a_takeover(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 3, &[])?;
    let (hosts, client) = (cluster.hosts(), lab.node("client")?);
    let mut masquerade = Floaters::launch(lab, &hosts, FLOATING_VIP, |agent| agent.user(User::Admin))?;
    let holder = masquerade.settle()?;
    let load = Load::requests(lab, &client, FLOATING_VIP, 10)?;
    cluster.etcd.signal(Signal::SIGSTOP)?;
    // This outlasts the Lease, and the time after which every apiserver is found unready.
    sleep(Duration::from_secs(20));
    load.finish().ensure_flawless()?;
    same(masquerade.holders()?, [holder])?;
    let fault = lab.silence(&hosts[holder])?;
    answers(lab, &client, FLOATING_VIP)?.check()?;
    drop(fault);
    cluster.etcd.signal(Signal::SIGCONT)?;
    masquerade.settle()?;
    masquerade.remove()?;

    let mut local =
        Floaters::launch(lab, &hosts, FLOATING_VIP6, |agent| agent.flag("--forward=local").user(User::Admin))?;
    let holder = local.settle()?;
    let mut held = lab.connect(&client, FLOATING_VIP6)?;
    cluster.etcd.signal(Signal::SIGSTOP)?;
    sleep(Duration::from_secs(25));
    cluster.etcd.signal(Signal::SIGCONT)?;
    same(local.settle()?, holder)?;
    held.check()
}

fn it_moves_however_its_holder_ends_and_one_is_left_after_a_partition(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 3)?;
    let (hosts, client) = (hosts(&servers), lab.node("client")?);
    for vip in VIPS {
        let mut floaters = Floaters::launch(lab, &hosts, vip, Ok)?;
        floaters.settle()?;
        // One stream to each backend, the holder's own among them.
        let streams = client.enter(|| (0..3).map(|_| Ok(TcpStream::connect(vip)?)).collect::<Result<Vec<_>>>())?;
        streams.iter().try_for_each(|stream| StandIn::echo(stream, 2 << 20))?;
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            let (holder, mut old, mut idle) =
                (floaters.settle()?, lab.connect(&client, vip)?, lab.connect(&client, vip)?);
            floaters.agents[holder].stop(signal)?;
            let client_port = |held: &Connection| anyhow::Ok(held.socket().local_addr()?.to_string());
            eventually("the client to follow", || {
                // Two standbys may claim it together, and the first to be seen need not be the one that stays.
                let successor = &floaters.agents[floaters.holder()?];
                let held = lab.connect(&client, vip)?;
                has(&successor.lbctl("flows")?, &client_port(&held)?)
            })?;
            has(&error_of(old.check())?, "reset")?;
            floaters.agents[holder].launch()?;
            was_reset(&mut idle)?;
        }
        let holder = floaters.settle()?;
        let partition = lab.silence(&hosts[holder])?;
        eventually("a holder on each side", || same(floaters.holders()?.len(), 2))?;
        answers(lab, &client, vip)?.check()?;
        drop(partition);
        floaters.holder()?;
        sleep(Duration::from_secs(6));
        same(floaters.holders()?.len(), 1)?;
        answers(lab, &client, vip)?.check()?;
        floaters.remove()?;
    }
    Ok(())
}

fn without_bpf_the_proxy_forwards_or_degrades_to_local(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 3)?;
    let (hosts, client) = (hosts(&servers), lab.node("client")?);
    for (vip, port) in VIPS.into_iter().flat_map(|vip| [(vip, 8443), (vip, 6443)]) {
        let vip = SocketAddr::new(vip.ip(), port);
        let mut floaters =
            Floaters::launch(lab, &hosts, vip, |agent| Ok(agent.restricted(Restriction::DenyBpf(libc::EPERM))))?;
        let holder = floaters.settle()?;
        answers(lab, &hosts[holder], vip)?.check()?;
        answers(lab, &client, vip)?;
        let mut held = lab.connect_many(&client, vip, 9)?;
        if port == 6443 {
            has(&forwarding(&floaters, holder)?, "local \"the proxy cannot share the apiserver's port")?;
            same(reached(&held), [hosts[holder].number])?;
        } else {
            has(&forwarding(&floaters, holder)?, "proxy \"eBPF map creation failed")?;
            same(reached(&held), [11, 12, 13])?;
            let victim = &hosts[(holder + 1) % 3];
            let _fault = lab.silence(victim)?;
            held.iter_mut().filter(|held| held.backend == victim.number).try_for_each(was_reset)?;
        }
        floaters.agents[holder].stop(Signal::SIGTERM)?;
        ensure!(!hosts[holder].sh("ip addr")?.contains(&vip.ip().to_string()), "a stopped agent left the address");
        floaters.remove()?;
    }
    Ok(())
}

fn by_default_the_holders_firewall_bars_whom_it_barred_before(lab: &Lab) -> Result<()> {
    let (servers, admitted, barred) = (stand_ins(lab, 2)?, lab.node("admitted")?, lab.node("barred")?);
    let hosts = hosts(&servers);
    for host in &hosts {
        host.sh(&format!(
            "nft 'table inet firewall {{ chain input {{ type filter hook input priority 0;
                ip saddr {} tcp dport {{ 6443, 8443 }} reject with tcp reset; }}; }}'",
            barred.v4
        ))?;
    }
    for (port, dataplane) in [(6443, "local"), (8443, "proxy")] {
        let vip = SocketAddr::new(FLOATING_VIP.ip(), port);
        let mut floaters = Floaters::launch(lab, &hosts, vip, |mut agent| {
            agent.flags.retain(|flag| !flag.starts_with("--forward"));
            Ok(agent)
        })?;
        let holder = floaters.settle()?;
        has(&forwarding(&floaters, holder)?, dataplane)?;
        answers(lab, &admitted, vip)?.check()?;
        for _ in 0..6 {
            eventually("the firewall's answer", || {
                let connected = lab.connect_within(&barred, vip, Duration::from_secs(2));
                let Err(error) = connected else { return Ok(Err(anyhow::anyhow!("a barred client was served"))) };
                has(&error.to_string(), "refused").map(Ok)
            })??;
        }
        floaters.remove()?;
    }
    Ok(())
}

fn an_address_that_another_machine_has_is_not_claimed(lab: &Lab) -> Result<()> {
    let (server, stranger) = stand_in(lab)?;
    for (vip, length) in VIPS.into_iter().zip([24, 64]) {
        stranger.sh(&format!("ip addr add {}/{length} dev eth0", vip.ip()))?;
        let mut floaters = Floaters::launch(lab, std::slice::from_ref(&server.host), vip, Ok)?;
        floaters.agents[0].wait_ready()?;
        sleep(Duration::from_secs(4));
        has(&floaters.agents[0].lbctl("status")?, "standby: 02:00:00:00:00:15 has it")?;
        ensure!(!floaters.agents[0].log().contains(": held"), "it claimed the address");
        stranger.sh(&format!("ip addr del {}/{length} dev eth0", vip.ip()))?;
        floaters.holder()?;
        floaters.remove()?;
    }
    let elsewhere = Floaters::launch(lab, std::slice::from_ref(&server.host), lb_lab::PACKET_VIP, Ok)?;
    eventually("it to say what is wrong", || has(&elsewhere.agents[0].http("/readyz")?.1, "name one with --interface"))
}

fn without_a_carrier_nothing_is_claimed_and_the_lan_may_be_a_second_interface(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 2)?;
    let (holder, client, vip) = (&servers[0].host, lab.node("client")?, lb_lab::PACKET_VIP);
    holder.sh(&format!(
        "ip link add lan type veth peer name lan netns {}; ip addr add 198.51.100.2/24 dev lan; ip link set lan up",
        client.path()
    ))?;
    let agent = lab
        .agent(holder, &[], &addresses(&servers))?
        .flag(&format!("--floating-vip={vip}"))
        .flag("--forward=masquerade")
        .flag("--interface=lan")
        .started()?;
    sleep(Duration::from_secs(4));
    ensure!(!agent.log().contains(": held"), "it claimed the address without a link");
    client.sh("ip addr add 198.51.100.3/24 dev lan; ip link set lan up")?;
    answers(lab, &client, vip)?;
    same(reached(&lab.connect_many(&client, vip, 6)?), [11, 12])?;
    client.sh("ip link set lan down")?;
    eventually("it to stand by", || same(agent.metric("floating_vip_held")?, 0.0))
}
