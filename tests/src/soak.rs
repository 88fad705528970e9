//! A seeded, bounded mix of faults under constant load, on each dataplane, in a pod, and on a floating VIP by ARP and by BGP.
//!
//! A fault may end a connection. It may never change a byte, and once the faults stop everything must be as before.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr, TcpStream},
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use aya::maps::{HashMap, Map, MapData};
use lb_common::{SOCKET_FLOWS, SocketEntry, SocketFlow};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use crate::{
    Agent, BY_HAND, Cluster, Daemon, Dataplane, FLOATING_VIP, Floaters, Host, Lab, Neighbour, PACKET_VIP, PORT,
    Restriction, Router, SERVICE, Speaker, User, cluster::endpoint_slice, eventually, join, require, same, within,
};

const LIST_CHANGES: u32 = 1000;
const SLICE: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes";
const MAPS: &str = "/api/v1/namespaces/default/configmaps";
const SETTINGS: &str = "settings.yaml";
const ANNOUNCERS_ASN: u32 = 64_501;
const PROXY_LIMIT: usize = 500;
/// A source whose SYNs the backends ignore.
const IGNORED: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 249);
/// The heap settles up to 1.4 MB above its baseline, once the agent has given freed memory back. That takes some seconds.
const MEMORY_SLACK: u64 = 2 << 20;
/// [`footprint`] counts each direction, and the backend's connection.
const ENTRIES_OF_A_FLOW: u64 = 3;

#[derive(Default)]
struct Stream {
    bytes: AtomicU64,
    cut: AtomicU64,
}

/// Fetches a known object again and again. TLS finds a changed, lost or doubled byte; the comparison finds the rest.
fn verify(lab: &Lab, host: &Host, vip: SocketAddr, expected: &[u8], stream: &Stream, stop: &AtomicBool) -> Result<()> {
    while !stop.load(Relaxed) {
        let attempt = lab.connect_within(host, vip, Duration::from_secs(5)).and_then(|mut connection| {
            let mut fetch = || connection.get(&format!("{MAPS}/known")).inspect(|_| sleep(Duration::from_millis(50)));
            (0..10).map(|_| fetch()).collect::<Result<Vec<_>>>()
        });
        match attempt {
            Ok(bodies) => {
                ensure!(bodies.iter().all(|body| body == expected), "wrong bytes came through {vip} on {}", host.name);
                stream.bytes.fetch_add((bodies.len() * expected.len()) as u64, Relaxed);
            }
            Err(error) => {
                let inner = error.downcast_ref::<std::io::Error>().and_then(|error| error.get_ref());
                ensure!(
                    !inner.is_some_and(|inner| inner.is::<rustls::Error>()),
                    "corruption on {}: {error}",
                    host.name
                );
                stream.cut.fetch_add(1, Relaxed);
                sleep(Duration::from_millis(50));
            }
        }
    }
    Ok(())
}

/// Lists a random few of the real backends, and of a hundred addresses whose ports are closed.
fn change_list(lab: &Lab, backends: &[SocketAddr], rng: &mut fastrand::Rng) -> Result<()> {
    let mut listed: Vec<_> = backends.iter().copied().filter(|_| rng.u8(..4) > 0).collect();
    listed.extend((0..rng.usize(..4)).map(|_| SocketAddr::from(([192, 0, 2, rng.u8(100..200)], PORT))));
    let body = endpoint_slice(&listed).to_string();
    let put = |&backend| {
        lab.connect_within(&lab.switch, backend, Duration::from_millis(300))?.request("PUT", SLICE, body.as_bytes())
    };
    eventually("the list to change", || put(&backends[fastrand::usize(..backends.len())]).map(drop))
}

/// Fills an agent's flow table until it overflows.
fn overflow(agent: &Agent, dataplane: Dataplane) -> Result<()> {
    let counter = format!("dataplane_events_total{{dataplane=\"{dataplane}\",reason=\"table_full\"");
    let (before, vip) = (agent.metric(&counter)?, agent.vip());
    let mut held = Vec::new();
    eventually("the table to overflow", || {
        agent.host.enter(|| {
            match dataplane {
                // No process may hold enough sockets, so these are records whose sockets are gone.
                Dataplane::Socket => {
                    let map = Map::from_map_data(MapData::from_pin(agent.pin_dir.join("socket/lb_flows_v2"))?)?;
                    let mut flows = HashMap::<_, u64, SocketEntry>::try_from(map)?;
                    let flow = SocketFlow { backend: vip.into(), ..SocketFlow::default() };
                    let orphan = SocketEntry { flow, opened_at: 0 };
                    (0..SOCKET_FLOWS).try_for_each(|n| flows.insert(u64::MAX - u64::from(n), orphan, 0)).ok();
                    TcpStream::connect_timeout(&vip, Duration::from_secs(1)).ok();
                }
                Dataplane::Packet => {
                    for port in 10_000..32_000 {
                        let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
                        socket.bind(&SocketAddr::from((IGNORED, port)).into())?;
                        socket.connect(&vip.into()).ok();
                    }
                }
                Dataplane::Proxy => held.extend((0..PROXY_LIMIT / 4).filter_map(|_| TcpStream::connect(vip).ok())),
            }
            Ok(())
        })?;
        require!(agent.metric(&counter)? > before, "it has not")
    })
}

/// Heap and stack in bytes, descriptors, and entries in the flow tables and the backends' maps.
fn footprint(agent: &Agent) -> Result<[u64; 3]> {
    let (usage, maps) = (agent.process()?.usage()?, agent.json("maps")?);
    let entries: u64 =
        maps["maps"].as_array().context("no maps")?.iter().filter_map(|map| map["entries"].as_u64()).sum();
    let backends = agent.backends()?;
    // Each backend has two entries in each eBPF dataplane, and the pool's size is bounded elsewhere.
    let planes = maps["maps"].as_array().into_iter().flatten().filter(|map| map["name"] == "lb_notes").count();
    let connections: u64 = backends.values().filter_map(|backend: &Value| backend["connections"].as_u64()).sum();
    Ok([
        usage.anonymous,
        usage.descriptors as u64,
        entries.abs_diff((2 * planes * backends.len()) as u64) + connections,
    ])
}

struct Soak<'a> {
    cluster: Cluster<'a>,
    nodes: Vec<Agent<'a>>,
    /// This node's pod dials the `kubernetes` Service.
    worker: Agent<'a>,
    floaters: Floaters<'a>,
    announcers: Vec<Agent<'a>>,
    router: Router<'a>,
    speaker: Option<Speaker>,
    rng: fastrand::Rng,
}

impl<'a> Soak<'a> {
    fn agents(&self) -> impl Iterator<Item = &Agent<'a>> {
        self.nodes.iter().chain([&self.worker]).chain(&self.floaters.agents).chain(&self.announcers)
    }

    fn restart_router(&mut self, pause: Duration) -> Result<()> {
        self.speaker = None;
        sleep(pause);
        let hosts: Vec<_> = self.announcers.iter().map(|agent| agent.host.clone()).collect();
        self.speaker = Some(self.router.speak(Daemon::Bird, &Neighbour::of(&hosts, ANNOUNCERS_ASN, None), "")?);
        self.wait_for_routes()
    }

    fn wait_for_routes(&self) -> Result<()> {
        let numbers: Vec<_> = self.announcers.iter().map(|agent| agent.host.number).collect();
        eventually("every route", || same(self.router.next_hops(PACKET_VIP.ip())?, numbers.as_slice()))
    }

    fn fault(&mut self, kind: usize, restarts: bool) -> Result<&'static str> {
        let (lab, index, length) =
            (self.cluster.lab, self.rng.usize(..3), Duration::from_millis(self.rng.u64(1000..7000)));
        let server = &mut self.cluster.servers[index];
        match kind {
            0 => {
                server.stop(Signal::SIGKILL).and_then(|()| self.cluster.restart(index)).map(|()| "an apiserver killed")
            }
            1 => {
                server.signal(Signal::SIGSTOP)?;
                sleep(length * 3);
                server.signal(Signal::SIGCONT).map(|()| "an apiserver frozen")
            }
            2 => lab.silence(&server.host).map(|_fault| sleep(length)).map(|()| "a machine cut off"),
            3 if restarts => {
                let others = [&mut self.worker, &mut self.floaters.agents[index], &mut self.announcers[index % 2]];
                for agent in self.nodes.iter_mut().chain(others) {
                    agent.stop(Signal::SIGKILL)?;
                    sleep(length / 10);
                    agent.start()?;
                }
                Ok("the agents killed")
            }
            3 => lab.lose(&[&server.host], 10).map(|_fault| sleep(length)).map(|()| "packets lost"),
            5 => {
                lab.silence(&self.announcers[index % 2].host).map(|_fault| sleep(length)).map(|()| "a BGP node cut off")
            }
            6 => self.restart_router(length).map(|()| "the router's daemon killed"),
            7 => {
                // The list changes all the time, and may lack this apiserver.
                let backend = self.cluster.address(index);
                self.cluster.lbctl(&format!("drain {backend} --disconnect --force --for {}s", length.as_secs() + 2))?;
                sleep(length);
                Ok("an apiserver drained for the cluster")
            }
            8 => {
                let settings = ["dead-after: 500ms\nprefer: near", "prefer: 192.0.2.12/31", "dead-after: soon", "{}"];
                fs::write(lab.dir.join(SETTINGS), settings[self.rng.usize(..settings.len())])?;
                self.nodes.iter().try_for_each(|node| node.process()?.signal(Signal::SIGHUP))?;
                Ok("the settings reloaded")
            }
            9 => {
                let host = &self.nodes[1].host;
                host.sh(&format!(
                    "ip link add spare0 up type veth peer name spare1; ip addr add 203.0.113.1/24 dev spare0
                     ip link set spare1 up; ip route add {} via 203.0.113.2",
                    server.host.v4
                ))?;
                sleep(length / 2);
                host.sh("ip link del spare0").map(|_| "a backend routed into a dead link")
            }
            _ => self
                .nodes
                .iter()
                .zip(Dataplane::ALL)
                .try_for_each(|(node, on)| overflow(node, on))
                .map(|()| "the tables full"),
        }
    }

    fn faults(&mut self, duration: Duration) -> Result<()> {
        let (started, mut kinds) = (Instant::now(), vec![9, 8, 7, 6, 5, 2, 0, 1, 4, 3]);
        // Every kind comes at least once, however short the run.
        while started.elapsed() < duration || !kinds.is_empty() {
            // A restart would hide a leak, so the agents live through the second half.
            let (kind, restarts) =
                (kinds.pop().unwrap_or_else(|| self.rng.usize(..10)), started.elapsed() < duration / 2);
            let what = self.fault(kind, restarts)?;
            eprintln!("{:5} s  {what}", started.elapsed().as_secs());
            sleep(Duration::from_millis(self.rng.u64(..duration.as_millis().min(600_000) as u64 / 40)));
        }
        Ok(())
    }
}

pub fn run(lab: &Lab, duration: Duration, seed: u64) -> Result<()> {
    let cluster = Cluster::start(lab, 3, &[BY_HAND])?;
    let (backends, client) = (cluster.addresses(), lab.node("client")?);
    cluster.grant_discovery()?;
    cluster.list(&backends)?;
    let closed = lab.host("closed", 100)?;
    closed.sh("for n in $(seq 101 199); do ip addr add 192.0.2.$n/24 dev eth0; done")?;
    fs::write(lab.dir.join(SETTINGS), "{}")?;
    let start = |dataplane| {
        let agent = lab.agent_on(dataplane, &backends)?.flag("--calico-configmap=never").user(User::Agent)?;
        let agent = agent.flag(&format!("--config={SETTINGS}"));
        agent.host.sh(&format!("ip addr add {IGNORED}/32 dev lo"))?;
        agent.restricted(Restriction::After(format!("ulimit -n {}", 2 * PROXY_LIMIT + 256))).started()
    };
    let nodes = Dataplane::ALL.into_iter().map(start).collect::<Result<Vec<_>>>()?;
    let _ignored = lab.drop_frames(&[&nodes[1].host], &format!("ip saddr {IGNORED}"))?;
    let worker = lab.agent(&lab.node("worker")?, &[], &backends)?.flag("--calico-configmap=never").user(User::Agent)?;
    let (pod, _kube_proxy) = (lab.pod(&worker.host, &[])?, cluster.kube_proxy(&worker.host, SERVICE, "iptables", &[])?);
    let worker = worker.started()?;
    worker.wait_pods("protected")?;
    let mut floaters = Floaters::launch(lab, &cluster.hosts(), FLOATING_VIP, Ok)?;
    floaters.settle()?;
    let announcer = |name| {
        let mut agent = lab
            .agent(&lab.node(name)?, &[], &backends)?
            .flag(&format!("--floating-vip={PACKET_VIP}"))
            .flag("--forward=masquerade");
        agent = agent.flag("--announce=bgp").flag(&format!("--bgp-asn={ANNOUNCERS_ASN}"));
        agent = agent.flag(&format!("--bgp-peer=192.0.2.1,asn={}", Router::ASN));
        agent.launch().map(|()| agent)
    };
    let (announcers, router) = (vec![announcer("bgp1")?, announcer("bgp2")?], Router::new(lab, &[])?);

    let mut rng = fastrand::Rng::with_seed(seed);
    let known = json!({"metadata": {"name": "known"}, "data": {"text": (0..200_000).map(|_| rng.alphanumeric()).collect::<String>()}});
    let mut connection = lab.connect(&client, backends[0])?;
    connection.request("POST", MAPS, known.to_string().as_bytes())?;
    let expected = connection.get(&format!("{MAPS}/known"))?;
    let mut paths: Vec<_> = nodes.iter().map(|node| (node.host.clone(), node.vip(), Stream::default())).collect();
    paths.push((pod, SERVICE, Stream::default()));
    paths.push((client, FLOATING_VIP, Stream::default()));
    paths.push((router.client.clone(), PACKET_VIP, Stream::default()));

    let (mut soak, mut list_rng) =
        (Soak { cluster, nodes, worker, floaters, announcers, router, speaker: None, rng: rng.fork() }, rng.fork());
    soak.restart_router(Duration::ZERO)?;
    // An agent's watch may be older than its programs. It then has no flow until it carries a change.
    soak.cluster.list(&backends[..2]).and_then(|()| soak.cluster.list(&backends))?;
    soak.cluster.kubectl("--namespace kube-system create service clusterip apiserver-lb --clusterip=None")?;
    sleep(Duration::from_secs(2));
    let baseline = soak.agents().map(footprint).collect::<Result<Vec<_>>>()?;
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        let streams: Vec<_> = paths
            .iter()
            .map(|(host, vip, stream)| scope.spawn(|| verify(lab, host, *vip, &expected, stream, &stop)))
            .collect();
        let lists = scope.spawn(|| {
            let started = Instant::now();
            (1..=LIST_CHANGES).try_for_each(|done| {
                sleep((duration * done / LIST_CHANGES).saturating_sub(started.elapsed()));
                change_list(lab, &backends, &mut list_rng)
            })
        });
        let result = soak.faults(duration);
        let result = join(lists).and(result);
        stop.store(true, Relaxed);
        streams.into_iter().try_for_each(join).and(result)
    })?;

    soak.cluster.list(&backends)?;
    println!("\n| Path | Verified, MB | Connections cut by faults |\n| --- | --- | --- |");
    for ((host, vip, stream), name) in paths.iter().zip(["socket", "packet", "proxy", "pod", "floating", "BGP"]) {
        eventually("the VIP to work again", || lab.connect(host, *vip)?.check())?;
        ensure!(stream.bytes.load(Relaxed) > 0, "nothing came through {name}");
        println!("| {name} | {} | {} |", stream.bytes.load(Relaxed) / 1_000_000, stream.cut.load(Relaxed));
    }
    let routed_cuts = paths.last().map_or(0, |(.., stream)| stream.cut.load(Relaxed));
    println!("\n| Agent | Heap and stack, kB | Descriptors | Flow entries |\n| --- | --- | --- | --- |");
    for (agent, before) in soak.agents().zip(baseline) {
        // When the router rehashes its client's connection, the RST goes to the other node, and the flow stays behind.
        let flows = agent.lbctl("flows")?;
        let stranded =
            (flows.matches(&soak.router.client.v4.to_string()).count() as u64).min(routed_cuts) * ENTRIES_OF_A_FLOW;
        // A flow whose client has vanished is looked into after five quiet minutes.
        let after = within(Duration::from_secs(420), &format!("{} to be as before", agent.host.name), || {
            let after = footprint(agent)?;
            let is_back =
                after[0] <= before[0] + MEMORY_SLACK && after[1] <= before[1] && after[2] <= before[2] + stranded;
            ensure!(is_back, "{before:?} became {after:?}\n{}", agent.lbctl("flows")?);
            Ok(after)
        })?;
        let name = &agent.host.name;
        println!(
            "| {name} | {} → {} | {} → {} | {} → {} |",
            before[0] / 1000,
            after[0] / 1000,
            before[1],
            after[1],
            before[2],
            after[2]
        );
    }
    soak.worker.wait_pods("protected")?;
    soak.wait_for_routes()?;
    soak.floaters.holder().map(drop)
}
