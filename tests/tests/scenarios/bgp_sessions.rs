//! BGP sessions that are set up in other ways, set up wrongly, or have a router that misbehaves.

use std::{
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    slice,
    thread::sleep,
    time::Duration,
};

use anyhow::{Result, ensure};
use lb_lab::{Agent, Daemon, Host, Lab, Neighbour, PACKET_VIP, Router, Speaker, StandIn, eventually, in_parallel};
use nix::sys::signal::Signal;

use crate::{
    bgp::{FOUR_BYTE_ASN, PASSWORD, password_option},
    common::*,
    floating::answers,
};

crate::scenarios![
    a_mistake_is_named_by_status_and_doctor,
    it_takes_the_shortest_hold_time_that_the_router_accepts,
    it_peers_over_several_hops_and_beside_another_speaker,
    the_identifiers_that_nodes_choose_are_usable_and_distinct,
    a_misbehaving_router_loses_its_session_and_nothing_else,
];

fn agent<'a>(lab: &'a Lab, node: &Host, server: &StandIn, asn: u32, peers: &[&str]) -> Result<Agent<'a>> {
    let mut agent = lab.agent(node, &[], &[server.host.address()])?.flag("--log-level=trace");
    // These nodes have no route back to the client.
    agent = agent.flag("--forward=masquerade");
    agent.flags.extend([format!("--floating-vip={PACKET_VIP}"), "--announce=bgp".into(), format!("--bgp-asn={asn}")]);
    agent.flags.extend(peers.iter().map(|peer| format!("--bgp-peer={peer}")));
    Ok(agent)
}

/// What `lbctl status` prints, whatever its exit code.
fn status(agent: &Agent) -> Result<String> {
    Ok(String::from_utf8(agent.lbctl_command("status")?.output()?.stdout)?)
}

fn wait_for_status(agent: &Agent, text: &str) -> Result<()> {
    eventually(&format!("the status of {} to say so", agent.host.name), || has(&status(agent)?, text))
}

fn a_mistake_is_named_by_status_and_doctor(lab: &Lab) -> Result<()> {
    let (server, router) = (StandIn::start(lab, &lab.host("cp1", 11)?)?, Router::new(lab, &[])?);
    let (right, wrong) = (password_option(lab, "right", PASSWORD)?, password_option(lab, "wrong", "close-sesame")?);
    let mistakes = [
        (64_999, format!("asn=64500{right}"), "the router expects another AS number than --bgp-asn 64999"),
        (FOUR_BYTE_ASN, format!("asn=64999{right}"), "the router is in AS 64500, but --bgp-peer says asn=64999"),
        (FOUR_BYTE_ASN, "asn=64500".into(), "the router may expect a password"),
        (FOUR_BYTE_ASN, "asn=64500,password-file=/nowhere".into(), "cannot read the password file /nowhere"),
        (FOUR_BYTE_ASN, format!("asn=64500{wrong}"), "the password probably differs from the router's"),
    ];
    let nodes = (0..mistakes.len()).map(|index| lab.node(&format!("node{index}"))).collect::<Result<Vec<_>>>()?;
    for daemon in [Daemon::Bird, Daemon::Frr] {
        password_option(lab, "wrong", "close-sesame")?;
        let _speaker = router.speak(daemon, &Neighbour::of(&nodes, FOUR_BYTE_ASN, Some(PASSWORD)), "")?;
        let mut agents =
            in_parallel(&Vec::from_iter(nodes.iter().zip(&mistakes)), |&(node, (asn, options, cause))| {
                let mut agent =
                    agent(lab, node, &server, *asn, &[&format!("192.0.2.1,{options}")])?.flag("--dataplane=proxy");
                let doctor = agent.doctor("table")?;
                has(&String::from_utf8(doctor.stdout)?, cause)?;
                same(doctor.status.code(), Some(1))?;
                agent.flags.retain(|flag| !flag.starts_with("--dataplane"));
                agent.launch()?;
                wait_for_status(&agent, cause)?;
                has(&agent.http("/readyz")?.1, "no BGP session is established").map(|()| agent)
            })?;
        same(router.next_hops(PACKET_VIP.ip())?, [0; 0])?;

        let corrected = &mut agents[4];
        password_option(lab, "wrong", PASSWORD)?;
        corrected.wait_ready()?;
        answers(lab, &router.client, PACKET_VIP)?.check()?;
        let command_line = fs::read_to_string(format!("/proc/{}/cmdline", corrected.process()?.id()))?;
        let shown =
            [corrected.log(), corrected.json("status")?.to_string(), corrected.http("/metrics")?.1, command_line];
        ensure!(!shown.concat().contains("sesame"), "the password is shown");
        for mut agent in agents {
            agent.stop(Signal::SIGTERM)?;
            agent.lbctl("cleanup")?;
        }
    }
    Ok(())
}

fn it_takes_the_shortest_hold_time_that_the_router_accepts(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    let router = Router::new(lab, &[])?;
    let neighbours = Neighbour::of(slice::from_ref(&node), FOUR_BYTE_ASN, None);
    let _speaker = router.speak(Daemon::Frr, &neighbours, "bgp minimum-holdtime 9")?;
    let agent = agent(lab, &node, &server, FOUR_BYTE_ASN, &["192.0.2.1,asn=64500"])?.started()?;
    has(&status(&agent)?, "established: AS 64500, hold time 9 s")?;
    answers(lab, &router.client, PACKET_VIP)?.check()
}

fn it_peers_over_several_hops_and_beside_another_speaker(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    let router = Router::new(lab, slice::from_ref(&node))?;
    let neighbour =
        |ip: &str| anyhow::Ok(Neighbour { ip: ip.parse()?, asn: FOUR_BYTE_ASN, password: None, multihop: false });
    let _near = router.speak(Daemon::Bird, &[neighbour("192.0.2.21")?, neighbour("192.0.2.121")?], "")?;
    let far = format!(
        "router id 203.0.113.2; protocol device {{ }}
         protocol bgp {{ local as 64510; neighbor 192.0.2.21 as {FOUR_BYTE_ASN}; multihop; passive;
             ipv4 {{ import filter {{ print \"heard \", net, \" via \", bgp_next_hop; accept; }}; export none; }}; }}"
    );
    let _far = Speaker::start(lab, &router.client, Daemon::Bird, &far)?;
    let start = |peers| agent(lab, &node, &server, FOUR_BYTE_ASN, peers)?.started();

    let mut agent = start(&["192.0.2.1,asn=64500", "203.0.113.2,asn=64510"])?;
    wait_for_status(&agent, "the router is behind a gateway, so add multihop")?;
    agent.stop(Signal::SIGTERM)?;

    let mut agent = start(&["192.0.2.1,asn=64500", "203.0.113.2,asn=64510,multihop"])?;
    eventually("the far router to hear the route", || {
        has(&fs::read_to_string(lab.dir.join("bird-far.log"))?, "heard 198.51.100.1/32 via 192.0.2.21")
    })?;
    same(agent.json("status")?["warnings"].as_array().map(Vec::len), Some(0))?;
    let own = format!(
        "router id 192.0.2.21; protocol device {{ }}
         protocol bgp {{ local as {FOUR_BYTE_ASN}; neighbor 192.0.2.1 as 64500; connect delay time 1; error wait time 1, 2;
             ipv4 {{ import none; export none; }}; }}"
    );
    let _own = Speaker::start(lab, &node, Daemon::Bird, &own)?;
    wait_for_status(&agent, "another BGP speaker")?;
    has(&String::from_utf8(agent.doctor("table")?.stdout)?, "use --announce route")?;
    agent.stop(Signal::SIGTERM)?;

    node.sh("ip addr add 192.0.2.121/24 dev eth0")?;
    let agent = start(&["192.0.2.1,asn=64500,source=192.0.2.121"])?;
    eventually("both sessions", || same(router.host.sh("ss -Htn state established sport 179")?.lines().count(), 2))?;
    eventually("the route", || same(router.next_hops(PACKET_VIP.ip())?, [121]))?;
    same(agent.json("status")?["warnings"].as_array().map(Vec::len), Some(0))
}

fn the_identifiers_that_nodes_choose_are_usable_and_distinct(lab: &Lab) -> Result<()> {
    let (server, router) = (StandIn::start(lab, &lab.host("cp1", 11)?)?, Router::new(lab, &[])?);
    let nodes = [lab.node("first")?, lab.node("second")?];
    // The last four bytes of these addresses are a multicast address of IPv4.
    let sources = ["2001:db8::e001:da9", "2001:db8::e001:daa"];
    let neighbour = |ip: &str| Ok(Neighbour { ip: ip.parse()?, asn: FOUR_BYTE_ASN, password: None, multihop: false });
    let _speaker = router.speak(Daemon::Frr, &sources.map(neighbour).into_iter().collect::<Result<Vec<_>>>()?, "")?;
    let listener = server.host.enter(|| Ok(TcpListener::bind("[2001:db8::11]:179")?))?;
    let mut identifiers = Vec::new();
    for (node, source) in nodes.iter().zip(sources) {
        node.sh(&format!(
            "ip -4 addr flush dev eth0; ip addr add {source}/64 dev eth0 nodad
            ip link add docker0 type bridge; ip addr add 172.17.0.1/16 dev docker0; ip link set docker0 up"
        ))?;
        let mut agent = lab.agent(node, &[lb_lab::LOOPBACK_VIP6], &[server.host.address6()])?.flag("--announce=bgp");
        agent.flags.extend([format!("--floating-vip={}", lb_lab::PACKET_VIP6), format!("--bgp-asn={FOUR_BYTE_ASN}")]);
        let peers = ["2001:db8::1", "2001:db8::11"].map(|peer| format!("--bgp-peer={peer},asn=64500,source={source}"));
        agent.flags.extend(peers);
        agent.launch()?;
        wait_for_status(&agent, &format!("[2001:db8::1]:179 from {source} established"))?;
        let mut open = [0; 28];
        eventually("its OPEN", || {
            let (mut stream, from) = listener.accept()?;
            same(from.ip().to_string(), source)?;
            Ok(stream.read_exact(&mut open)?)
        })?;
        identifiers.push(open[24..].to_vec());
    }
    ensure!(identifiers[0] != identifiers[1], "both have {:?}", identifiers[0]);
    Ok(())
}

fn message(kind: u8, length: u16, body: &[u8]) -> Vec<u8> {
    [&[0xff; 16], length.to_be_bytes().as_slice(), &[kind], body].concat()
}

/// Takes the agent's next connection as far as an established session, as AS 64510 with a hold time of 3 s.
fn accept(listener: &TcpListener) -> Result<TcpStream> {
    let (mut stream, _) = listener.accept()?;
    stream.set_read_timeout(Some(lb_lab::DEADLINE))?;
    stream.write_all(&[message(1, 29, &[4, 0xfb, 0xfe, 0, 3, 192, 0, 2, 9, 0]), message(4, 19, &[])].concat())?;
    Ok(stream)
}

/// No real router can be made to do these things.
fn a_misbehaving_router_loses_its_session_and_nothing_else(lab: &Lab) -> Result<()> {
    lab.prioritize()?;
    let (server, node) = stand_in(lab)?;
    let router = Router::new(lab, &[])?;
    let _speaker = router.speak(Daemon::Bird, &Neighbour::of(slice::from_ref(&node), FOUR_BYTE_ASN, None), "")?;
    let listener = server.host.enter(|| Ok(TcpListener::bind("192.0.2.11:179")?))?;
    let agent = agent(lab, &node, &server, FOUR_BYTE_ASN, &["192.0.2.1,asn=64500", "192.0.2.11,asn=64510"])?;
    let agent = agent.flag("--log-level=info").started()?;
    let (mut held, before) = (answers(lab, &router.client, PACKET_VIP)?, agent.process()?.usage()?.anonymous);

    // A full table is no fault, however fast it comes.
    let (mut stream, updates) = (accept(&listener)?, message(2, 23, &[0; 4]).repeat(10_000));
    (0..50).try_for_each(|_| stream.write_all(&updates))?;
    has(&status(&agent)?, "192.0.2.11:179 established")?;
    ensure!(agent.process()?.usage()?.anonymous < before + (2 << 20), "it keeps what it hears");
    drop(stream);

    for (bytes, cause) in [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n".to_vec(), "invalid header marker"),
        (message(2, 65_535, &[]), "invalid message length 65535"),
        (message(2, 23, &[0xff; 4]), "UPDATE length mismatch"),
    ] {
        let mut stream = accept(&listener)?;
        stream.write_all(&bytes)?;
        // The end may be a RST.
        let _ = stream.read_to_end(&mut Vec::new());
        agent.process()?.wait_for_log(cause)?;
    }
    let mut stream = accept(&listener)?;
    stream.write_all(&message(2, 4096, &[]))?;
    eventually("a message without end to be cut off", || {
        sleep(Duration::from_millis(100));
        error_of(stream.write_all(&[0]).map_err(Into::into))
    })?;
    agent.process()?.wait_for_log("no whole message came")?;
    same(agent.log().matches("peer 192.0.2.1:179: established").count(), 1)?;
    held.check()
}
