//! The eBPF dataplanes' flow tables: when they are full, and when a flow has long been quiet.

use std::{
    net::{SocketAddr, TcpStream},
    sync::{RwLock, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, HashMap, Map, MapData};
use lb_common::{Counter, CounterKind, FlowEntry, PACKET_FLOWS, SOCKET_FLOWS, Tuple};
use lb_lab::{Agent, Connection, Dataplane, FLOATING_VIP, Host, Lab, PACKET_VIP, eventually, require};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::Signal;
use socket2::SockRef;

use crate::common::*;

crate::scenarios![
    a_quiet_flow_stays_only_while_its_client_answers,
    tables_that_real_sockets_fill_evict_nothing_and_recover,
    neither_a_pod_nor_the_lan_can_fill_the_table_for_others,
];

fn pinned<T: TryFrom<Map, Error = aya::maps::MapError>>(agent: &Agent, name: &str) -> Result<T> {
    Ok(Map::from_map_data(MapData::from_pin(agent.pin_dir.join("packet").join(name))?)?.try_into()?)
}

fn a_quiet_flow_stays_only_while_its_client_answers(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 1)?;
    let agent = nodes_of(lab, &addresses(&servers), &[Dataplane::Packet], Ok)?.remove(0);
    let mut flows: HashMap<_, Tuple, FlowEntry> = pinned(&agent, "lb_flows_v2")?;
    let mut counters: Array<_, Counter> = pinned(&agent, "lb_counters_v1")?;
    let key_of =
        |held: &Connection| anyhow::Ok(Tuple { src: held.socket().local_addr()?.into(), dst: PACKET_VIP.into() });
    let mut held = lab.connect_many(&agent.host, PACKET_VIP, 4)?;
    let [alive, mute, lately_mute, forgotten] = [0, 1, 2, 3].map(|index| key_of(&held[index]));
    let (alive, mute, lately_mute, forgotten) = (alive?, mute?, lately_mute?, forgotten?);

    let ports = [mute, lately_mute, forgotten].map(|key| SocketAddr::from(key.src).port());
    agent.host.sh(&format!(
        "nft 'table inet mute {{ set ports {{ type inet_service; elements = {{ {}, {}, {} }}; }}
            chain out {{ type filter hook output priority 0; tcp sport @ports drop; }}; }}'",
        ports[0], ports[1], ports[2]
    ))?;
    // The programs never see this client's RST.
    SockRef::from(held[3].socket()).set_linger(Some(Duration::ZERO))?;
    held.pop();
    agent.host.sh(&format!("nft delete element inet mute ports '{{ {} }}'", ports[2]))?;

    // The flows are made to look old, since nobody can wait for a quarter of an hour.
    let seen_at = flows.get(&alive, 0)?.flow.seen_at;
    for (key, quiet_for) in [(alive, 1000), (mute, 1000), (lately_mute, 400), (forgotten, 400)] {
        let mut entry = flows.get(&key, 0)?;
        entry.flow.seen_at = seen_at.wrapping_sub(quiet_for * 1_000_000_000);
        flows.insert(key, entry, 0)?;
    }
    // An overflow brings the next sweep forward.
    let mut after_sweeps = |what, is_done: &dyn Fn() -> bool| {
        eventually(what, || {
            let index = CounterKind::TableFull as u32;
            counters.set(index, Counter { count: counters.get(&index, 0)?.count + 1, logged_at: 0 }, 0)?;
            require!(is_done(), "{}", agent.lbctl("flows")?)
        })
    };
    after_sweeps("the forgotten flow to be ended by its client's RST", &|| flows.get(&forgotten, 0).is_err())?;
    after_sweeps("the mute one to be given up", &|| flows.get(&mute, 0).is_err())?;
    let answered_at = flows.get(&alive, 0).context("a client that answers lost its flow")?.flow.seen_at;
    ensure!(answered_at.wrapping_sub(seen_at) < 1_000_000_000_000, "the live client was never asked");
    flows.get(&lately_mute, 0).context("a flow was given up too soon")?;
    same(agent.metric("backend_connections")?, 2.0)?;

    agent.host.sh("nft delete table inet mute")?;
    held[0].check()?;
    held[2].check()?;
    has(&error_of(held[1].check())?, "reset")
}

/// Runs `work` while `count` connections are open or have been refused, and gives it the number that are open.
fn with_connections(
    client: &Host,
    vip: SocketAddr,
    count: usize,
    work: impl FnOnce(usize) -> Result<()>,
) -> Result<()> {
    const PER_THREAD: usize = 900;
    let (gate, (opened, counts)) = (RwLock::new(()), mpsc::channel());
    thread::scope(|scope| {
        let closed = gate.write();
        let mut total = 0;
        for first in (0..count).step_by(PER_THREAD) {
            let (gate, opened) = (&gate, opened.clone());
            let hold = move || {
                // A table of descriptors of its own lets each thread stay within the process's limit.
                unshare(CloneFlags::CLONE_FILES)?;
                let attempts = (first..count).take(PER_THREAD);
                let streams: Vec<_> = attempts.filter_map(|_| TcpStream::connect(vip).ok()).collect();
                opened.send(streams.len())?;
                drop(gate.read());
                streams.iter().try_for_each(|stream| SockRef::from(stream).set_linger(Some(Duration::ZERO)))?;
                Ok(())
            };
            scope.spawn(move || client.enter(hold));
            total += counts.recv_timeout(lb_lab::DEADLINE)?;
        }
        let result = work(total);
        drop(closed);
        result
    })
}

fn tables_that_real_sockets_fill_evict_nothing_and_recover(lab: &Lab) -> Result<()> {
    for (dataplane, limit, first_host) in [(Dataplane::Socket, SOCKET_FLOWS, 11), (Dataplane::Packet, PACKET_FLOWS, 14)]
    {
        let start = |number| lb_lab::StandIn::start(lab, &lab.host(&format!("cp{number}"), number)?);
        let servers = (first_host..first_host + 3).map(start).collect::<Result<Vec<_>>>()?;
        let node = lab.node(&dataplane.to_string())?;
        node.sysctl("net/ipv4/ip_local_port_range", "10000 60000")?;
        let agent = lab.agent(&node, &[dataplane.vip()], &addresses(&servers))?.flag("--log-level=debug").started()?;
        agent.wait_all_ready(&addresses(&servers))?;
        let mut held = lab.connect_many(&node, agent.vip(), 3)?;
        servers.iter().try_for_each(|server| server.queue_connections())?;

        let (name, count) = (dataplane.to_string(), limit as usize + 50);
        with_connections(&node, agent.vip(), count, |open| {
            same(agent.metric("flows{")?, f64::from(limit))?;
            agent.process()?.wait_for_log("the flow table is full")?;
            if dataplane == Dataplane::Socket {
                // The connections past the limit work, and so the VIP stays ready.
                same(open, count)?;
                let passes = || agent.log().matches("outcome=Passed").count();
                let before = passes();
                provoke_self_test(&node)?;
                eventually("another self-test to pass", || require!(passes() > before, "none has"))?;
            } else {
                ensure!(open < limit as usize, "{open} connections were let in");
                provoke_self_test(&node)?;
                has(&agent.wait_vip(&name, "unproven")?, "the flow table is full")?;
            }
            check_all(&mut held)
        })?;
        agent.wait_vip(&name, "serving")?;
        eventually("the table to empty", || same(agent.metric("backend_connections")?, 3.0))?;
        check_all(&mut held)?;
    }
    Ok(())
}

fn neither_a_pod_nor_the_lan_can_fill_the_table_for_others(lab: &Lab) -> Result<()> {
    const SHARE: usize = PACKET_FLOWS as usize / 4 * 3;
    let (servers, node, lan) = (stand_ins(lab, 2)?, lab.node("node")?, lab.node("client")?);
    let (pod, backends) = (lab.pod(&node, &[])?, addresses(&servers));
    let agent = lab
        .agent(&node, &[PACKET_VIP], &backends)?
        .flag(&format!("--floating-vip={FLOATING_VIP}"))
        .flag("--forward=masquerade");
    let mut agent = agent.flag("--dataplane=ebpf").started()?;
    eventually("the floating VIP", || same(agent.metric("floating_vip_held")?, 1.0))?;
    servers[0].queue_connections()?;
    let clients = [(&pod, PACKET_VIP), (&lan, FLOATING_VIP)];
    for ((greedy, vip), (modest, other_vip)) in [(clients[0], clients[1]), (clients[1], clients[0])] {
        agent.lbctl(&format!("drain --force {}", backends[1]))?;
        with_connections(greedy, vip, SHARE + 600, |open| {
            // Flows that open while the agent counts the table may be missed until its next count.
            ensure!((SHARE - 20..SHARE + 500).contains(&open), "{} opened {open}", greedy.name);
            ensure!(agent.metric("dataplane_events_total{dataplane=\"packet\",reason=\"over_share\"")? > 0.0);
            agent.lbctl(&format!("undrain {}", backends[1]))?;
            // The counts are not pinned, so the next agent must find them again.
            agent.stop(Signal::SIGTERM)?;
            agent.start()?;
            agent.wait_state(backends[1], "ready")?;
            eventually("the other client to connect", || lab.connect(modest, other_vip)?.check())?;
            let more: Vec<_> = (0..50).filter_map(|_| greedy.enter(|| Ok(TcpStream::connect(vip)?)).ok()).collect();
            ensure!(more.len() < 50, "{} may open more after a restart", greedy.name);
            check_all(&mut lab.connect_many(&node, PACKET_VIP, 20)?)
        })?;
        eventually("the table to empty", || require!(agent.metric("flows{")? < 100.0, "it has not"))?;
    }
    Ok(())
}
