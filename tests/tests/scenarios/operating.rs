//! The health port, the log, `lbctl watch`, and the limits that abuse meets.

use std::{
    fs,
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    os::unix::{fs::PermissionsExt, net::UnixStream, process::CommandExt},
    time::Duration,
};

use anyhow::{Result, ensure};
use lb_lab::{
    Agent, Dataplane, FLOATING_VIP, LOOPBACK_VIP, Lab, Load, LoadStall, PACKET_VIP, Restriction, built, eventually,
    output,
};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::common::*;

crate::scenarios![
    a_minute_of_the_soak,
    while_programs_load_the_loop_answers_and_the_election_goes_on,
    a_stopped_agent_is_told_from_one_that_is_not_running,
    the_debug_log_shows_the_evidence_behind_a_verdict_and_a_fallback,
    metrics_logs_and_watch_follow_an_outage,
    a_busy_or_besieged_health_port_stops_nothing,
    an_endless_reply_to_a_probe_meets_its_limit,
    the_control_socket_is_roots_alone_and_survives_rubbish,
];

fn a_minute_of_the_soak(lab: &Lab) -> Result<()> {
    lb_lab::soak::run(lab, Duration::from_secs(60), 1)
}

fn while_programs_load_the_loop_answers_and_the_election_goes_on(lab: &Lab) -> Result<()> {
    let (servers, client, stall) = (stand_ins(lab, 2)?, lab.node("client")?, LoadStall::new(lab)?);
    let start = |host, forward| {
        let mut agent = lab.agent(host, &[PACKET_VIP], &addresses(&servers))?.restricted(stall.restriction());
        agent = agent.flag(&format!("--floating-vip={FLOATING_VIP}")).flag(forward);
        agent.launch().map(|()| agent)
    };
    // A node whose floating VIP is waiting for the programs must not claim it.
    let waiting = start(&servers[1].host, "--forward=masquerade")?;
    let load = stall.catch()?;
    let mut agent = start(&servers[0].host, "--forward=local")?;
    for agent in [&waiting, &agent] {
        agent.wait_all_ready(&addresses(&servers))?;
        same((agent.http("/healthz")?.0, agent.http("/readyz")?.0), (200, 503))?;
    }
    eventually("it to hold the floating VIP", || same(agent.metric("floating_vip_held")?, 1.0))?;
    lab.connect(&client, FLOATING_VIP)?.check()?;
    ensure!(!waiting.log().contains(": held"), "a node without its programs claimed the address");
    let fault = lab.silence(&servers[1].host)?;
    agent.wait_state(servers[1].host.address(), "dead")?;
    agent.wait_vip("packet", "unproven")?;
    drop((fault, load));
    stall.lifted(|| agent.wait_ready())
}

fn a_stopped_agent_is_told_from_one_that_is_not_running(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 1)?;
    let mut agents = nodes_of(lab, &addresses(&servers), &[Dataplane::Socket, Dataplane::Proxy], Ok)?;
    let status = |agent: &Agent| {
        let output = agent.lbctl_command("status")?.output()?;
        same(output.status.code(), Some(1))?;
        anyhow::Ok(String::from_utf8(output.stdout)?)
    };
    each(&agents, |agent| {
        agent.process()?.signal(Signal::SIGSTOP)?;
        has(&status(agent)?, "Agent      not answering")?;
        same(&agent.json("status")?["unresponsive"], &Value::Bool(true))
    })?;
    agents[0].stop(Signal::SIGKILL)?;
    has(&status(&agents[0])?, "Agent      not running")
}

fn the_debug_log_shows_the_evidence_behind_a_verdict_and_a_fallback(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 2)?;
    let (seeds, denied) = (addresses(&servers), Restriction::DenyBpf(libc::EPERM));
    let start = |level: &str| {
        let agent = lab.agent(&lab.node(level)?, &[LOOPBACK_VIP], &seeds)?.restricted(denied.clone());
        agent.flag("--log-format=json").flag(&format!("--log-level={level}")).started()
    };
    let agents = [start("debug")?, start("warn")?];
    let mut held = each(&agents, |agent| agent.steered(seeds[0], || agent.connect()))?;
    let _fault = lab.silence(&servers[0].host)?;
    held.iter_mut().try_for_each(was_reset)?;
    let [debug, warn] = agents
        .each_ref()
        .map(|agent| agent.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect::<Vec<Value>>());
    let (dead, better, vip) = (seeds[0].to_string(), seeds[1].to_string(), LOOPBACK_VIP.to_string());
    for (message, field, value, detail) in [
        ("evidence", "backend", &dead, "ConnectionTrouble"),
        ("evidence", "backend", &better, "accepted: true"),
        ("no SYN was answered", "backend", &dead, "silent_for"),
        ("evidence", "backend", &dead, "RecentTraffic { found: false }"),
        ("resetting its connections", "backend", &dead, &better),
        ("backend 192.0.2.11:6443: dead", "backend", &dead, "it does not answer"),
        ("leaving eBPF", "vip", &vip, "EPERM"),
        ("self-test", "vip", &vip, "Passed"),
    ] {
        let shows =
            |line: &Value| line["message"] == message && line[field] == **value && line.to_string().contains(detail);
        ensure!(debug.iter().any(shows), "no {message:?} about {value} with {detail:?}");
    }
    ensure!(!warn.is_empty() && warn.iter().all(|line| line["level"] == "WARN"), "{warn:?}");
    Ok(())
}

fn metrics_logs_and_watch_follow_an_outage(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    let backend = server.host.address();
    let agent = lab
        .agent(&node, &[LOOPBACK_VIP, PACKET_VIP], &[backend])?
        .flag(&format!("--floating-vip={FLOATING_VIP}"))
        .flag("--forward=masquerade");
    let agent = agent.flag("--log-format=json").started()?;
    let watch = lab.spawn("watch", &mut agent.lbctl_command("watch")?)?;
    watch.wait_for_log("held")?;
    let _held = agent.connect()?;
    eventually("one connection", || same(agent.metric("backend_connections")?, 1.0))?;

    let metrics = agent.http("/metrics")?.1;
    fs::write(lab.dir.join("metrics"), &metrics)?;
    node.sh(&format!("promtool check metrics < {}/metrics", lab.dir.display()))?;
    let (alerts, docs) = (
        fs::read_to_string(source("deploy/prometheus/alerts.yaml"))?,
        fs::read_to_string(source("docs/reference.md"))?,
    );
    let words = alerts.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    // It has no credentials, and so nothing to sync with. It intercepts nothing, announces no route,
    // and has no drain.
    let elsewhere = ["sync", "endpoint", "floating_vip_route", "bgp_session_up", "backend_drained"];
    words
        .filter(|word| word.starts_with("apiserver_lb_") && !elsewhere.iter().any(|part| word.contains(part)))
        .try_for_each(|name| has(&metrics, name))?;
    let mut families = metrics.lines().filter_map(|line| line.strip_prefix("# TYPE apiserver_lb_")?.split(' ').next());
    families.try_for_each(|name| has(&docs, &format!("`{name}`")))?;

    let _fault = lab.silence(&server.host)?;
    watch.wait_for_log("dead")?;
    same((agent.http("/healthz")?.0, agent.http("/readyz")?.0), (200, 503))?;
    let lines = agent.log().lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    same(lines.iter().filter(|line| line["message"] == format!("backend {backend}: dead")).count(), 1)?;
    ensure!(!watch.log().contains('\x1b'), "there is colour in a file");
    has(
        &node.sh(&format!(
            "TERM=xterm script -qc '{} --state-dir {} backends' /dev/null",
            built("lbctl")?.display(),
            agent.state_dir.display()
        ))?,
        "\x1b[31mdead",
    )?;
    node.sh(&format!("{} completions bash | bash -n", built("lbctl")?.display()))?;
    has(&agent.lbctl("--help")?, "Examples:")
}

fn a_busy_or_besieged_health_port_stops_nothing(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 1)?;
    let mut agent = lab.agent_on(Dataplane::Proxy, &addresses(&servers))?;
    let squatter = agent.host.enter(|| Ok(TcpListener::bind("127.0.0.1:6480")?))?;
    agent.launch()?;
    agent.wait_vip("proxy", "serving")?;
    has(&agent.log(), "cannot serve /healthz on 127.0.0.1:6480")?;
    let load = Load::requests(lab, &agent.host, LOOPBACK_VIP, 20)?;
    drop(squatter);
    agent.wait_ready()?;

    let dawdle = |_| {
        let mut stream = TcpStream::connect("127.0.0.1:6480")?;
        stream.set_read_timeout(Some(lb_lab::DEADLINE))?;
        stream.write_all(b"GET /metrics HTTP/1.1\r\nHost:").map(|()| stream)
    };
    let slow = agent.host.enter(|| Ok((0..500).map(dawdle).collect::<Result<Vec<_>, _>>()?))?;
    same(agent.http("/healthz")?.0, 200)?;
    ensure!(agent.process()?.usage()?.descriptors < 150, "it keeps every slow client");
    for mut stream in slow {
        let end = stream.read(&mut [0]).map_err(|error| error.kind());
        ensure!(matches!(end, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "a slow client met {end:?}");
    }
    load.finish().ensure_flawless()
}

fn an_endless_reply_to_a_probe_meets_its_limit(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 2)?;
    let agent = nodes_of(lab, &addresses(&servers), &[Dataplane::Socket], Ok)?.remove(0);
    servers[0].reply_without_end();
    agent.wait_state(servers[0].host.address(), "unready")?;
    has(&agent.lbctl("backends")?, "longer than the limit of 64 KiB")?;
    same(used(&agent)?, [12])
}

fn the_control_socket_is_roots_alone_and_survives_rubbish(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 1)?;
    let mut agent = nodes_of(lab, &addresses(&servers), &[Dataplane::Socket], Ok)?.remove(0);
    let socket = agent.state_dir.join("control.sock");
    let ask = |request: &[u8]| {
        let (mut stream, mut answer) = (UnixStream::connect(&socket)?, Vec::new());
        // The agent may answer and close before it has read everything.
        stream.write_all(request).and_then(|()| stream.shutdown(Shutdown::Write)).ok();
        stream.read_to_end(&mut answer).ok();
        anyhow::Ok(String::from_utf8(answer)?)
    };
    has(&ask(&[b'['; 100_000])?, "longer than the limit of 4096 bytes")?;
    has(&ask(&[b'['; 4000])?, "does not understand")?;
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let mut request = br#"{"drain":{"backend":"192.0.2.11:6443","drain":false}}"#.to_vec();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..request.len());
            request[at] = if rng.bool() { rng.u8(..) } else { request[rng.usize(..request.len())] };
        }
        let answer: Value = serde_json::from_str(&ask(&request)?)?;
        ensure!(answer.get("Ok").or(answer.get("Err")).is_some(), "{answer}");
    }
    agent.wait_ready()?;

    // First the files' modes keep another user out, and without them the agent does.
    fs::copy(built("lbctl")?, lab.dir.join("lbctl"))?;
    for path in [&agent.state_dir, &socket, &socket] {
        let mut lbctl = std::process::Command::new(lab.dir.join("lbctl"));
        lbctl.uid(65534).arg("--state-dir").arg(&agent.state_dir).args(["drain", "192.0.2.11"]);
        has(&error_of(output(&mut lbctl))?, "only root may use the control socket")?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o777))?;
    }
    agent.wait_state(servers[0].host.address(), "ready")
}
