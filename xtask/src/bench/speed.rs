//! What each way of reaching a backend costs. Timings drift, so the contestants take short turns in a new order each
//! round, and each sample is divided by the baseline's of the same round.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use lb_lab::{Cluster, Dataplane, FROM_ETCD, Host, Incumbent, Lab, PACKET_VIP, StandIn};
use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};
use serde_json::json;

use super::{
    chart,
    contestant::Contestant,
    pods::Worker,
    programs,
    table::{markdown, number, quantile},
};

const MESSAGE: [u8; 256] = [StandIn::ECHO; 256];

/// One measure's samples: a list of rounds for each contestant, of which the first is the baseline.
pub struct Measure {
    pub title: &'static str,
    pub rounds: Vec<Vec<f64>>,
}

impl Measure {
    /// The median of a contestant's ratios to the baseline, between the ends of its 95% confidence interval.
    pub fn ratios(&self, contestant: usize) -> [f64; 3] {
        let ratios: Vec<_> =
            self.rounds[contestant].iter().zip(&self.rounds[0]).map(|(own, base)| own / base).collect();
        // The number of samples below the true median is binomial.
        let margin = (0.98 / (ratios.len() as f64).sqrt()).min(0.5);
        [0.5 - margin, 0.5, 0.5 + margin].map(|share| quantile(&ratios, share))
    }
}

/// The contestants, each with the cgroup that its client runs in: the socket dataplane's hooks must slow no other.
pub struct Field<'a>(pub Vec<(Contestant<'a>, PathBuf)>);

fn join(cgroup: &std::path::Path) -> Result<()> {
    Ok(fs::write(cgroup.join("cgroup.procs"), "0")?)
}

/// Whether client and server share a core would otherwise decide each sample.
fn pin_thread(core: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(core)?;
    Ok(sched_setaffinity(Pid::from_raw(0), &set)?)
}

pub fn stand_in(lab: &Lab, host: &Host) -> Result<StandIn> {
    host.sysctl("net/ipv4/tcp_max_tw_buckets", "0")?;
    host.enter(|| pin_thread(1).and_then(|()| StandIn::start(lab, host)))
}

impl<'a> Field<'a> {
    fn new(lab: &'a Lab, backend: &Host) -> Result<Self> {
        let backends = [backend.address()];
        let hooked = lab.cgroup.join(&backend.name);
        fs::create_dir(&hooked)?;
        join(&hooked)?;
        let mut agent = lab.agent_on(Dataplane::Socket, &backends)?;
        agent.cgroup = hooked.clone();
        let socket = Contestant::ours("socket", agent, &backends)?;
        join(&lab.cgroup.join("lab"))?;

        let packet =
            |name, flag| Contestant::ours(name, lab.agent_on(Dataplane::Packet, &backends)?.flag(flag), &backends);
        let nftables = Contestant::plain(lab, "nftables DNAT", PACKET_VIP)?;
        nftables.host.sh(&format!(
            "ip route add {vip} dev eth0
            nft 'table ip lb {{ chain out {{ type nat hook output priority -100; ip daddr {vip} dnat to {}; }}; }}'",
            backend.v4,
            vip = PACKET_VIP.ip()
        ))?;
        let outside = |contestant| (contestant, lab.cgroup.join("lab"));
        Ok(Self(vec![
            outside(Contestant::plain(lab, "direct", backends[0])?),
            outside(Contestant::plain(lab, "direct again", backends[0])?),
            (Contestant::plain(lab, "direct, under our hooks", backends[0])?, hooked.clone()),
            (socket, hooked),
            outside(packet("packet, tc", "--ingress-hook=tc")?),
            outside(packet("packet, XDP", "--ingress-hook=xdp")?),
            outside(nftables),
            outside(Contestant::netfilter(lab.agent_on(Dataplane::Proxy, &backends)?, &backends)?),
            outside(Contestant::on(lab, Dataplane::Proxy, &backends, &[])?),
            outside(Contestant::theirs(lab, Incumbent::Nginx, &backends)?),
            outside(Contestant::theirs(lab, Incumbent::Haproxy, &backends)?),
        ]))
    }

    /// `sample` runs on a contestant's node, and gives one value for each title.
    pub fn measure<const N: usize>(
        &self,
        titles: [&'static str; N],
        rounds: usize,
        sample: impl Fn(&Contestant) -> Result<[f64; N]> + Sync,
    ) -> Result<[Measure; N]> {
        eprintln!("{}", titles.join("; "));
        let mut measures = titles.map(|title| Measure { title, rounds: vec![Vec::new(); self.0.len()] });
        let mut order: Vec<_> = self.0.iter().enumerate().collect();
        for (Contestant { host, .. }, _) in &self.0 {
            host.sysctl("net/ipv4/tcp_max_tw_buckets", "0")?;
            // Every Kubernetes node forwards.
            host.sysctl("net/ipv4/ip_forward", "1")?;
        }
        for _ in 0..rounds {
            fastrand::shuffle(&mut order);
            for &(index, (contestant, cgroup)) in &order {
                join(cgroup)?;
                let values = contestant.host.enter(|| pin_thread(0).and_then(|()| sample(contestant)));
                let values = values.with_context(|| contestant.name.clone())?;
                measures.iter_mut().zip(values).for_each(|(measure, value)| measure.rounds[index].push(value));
            }
        }
        join(&self.0[0].1).map(|()| measures)
    }

    pub fn print(&self, measures: &[Measure]) {
        let header: Vec<_> = [""].into_iter().chain(measures.iter().map(|m| m.title)).map(String::from).collect();
        let cell = |index, measure: &Measure| match (index, measure.ratios(index)) {
            (0, _) => number(quantile(&measure.rounds[0], 0.5)),
            (_, [low, median, high]) => format!("{median:.2} × ({low:.2}–{high:.2})"),
        };
        let row = |(index, (contestant, _)): (usize, &(Contestant, _))| {
            [contestant.name.clone()].into_iter().chain(measures.iter().map(|measure| cell(index, measure))).collect()
        };
        println!("\n{}", markdown(&header, self.0.iter().enumerate().map(row)));
    }
}

/// The median time of `work` in microseconds, after a warm-up.
fn micros(repeats: usize, mut work: impl FnMut() -> Result<()>) -> Result<[f64; 1]> {
    (0..repeats / 4).try_for_each(|_| work())?;
    let timed = |_| {
        let started = Instant::now();
        work().map(|()| started.elapsed().as_secs_f64() * 1e6)
    };
    Ok([quantile(&(0..repeats).map(timed).collect::<Result<Vec<_>>>()?, 0.5)])
}

fn round_trip(mut stream: &TcpStream) -> Result<()> {
    stream.write_all(&MESSAGE)?;
    Ok(stream.read_exact(&mut [0; MESSAGE.len()])?)
}

/// The processor time of everything in the lab, in seconds. It includes the kernel's work on their packets.
fn cpu_time(lab: &Lab) -> Result<f64> {
    let stat = fs::read_to_string(lab.cgroup.join("cpu.stat"))?;
    Ok(stat.split_whitespace().nth(1).context("cpu.stat is short")?.parse::<f64>()? / 1e6)
}

pub const BULK: [&str; 2] = ["Bulk, GB/s", "Machine CPU per GB, s"];

pub fn bulk(lab: &Lab, contestant: &Contestant) -> Result<[f64; 2]> {
    let (mut stream, mut buffer) = (TcpStream::connect(contestant.address)?, vec![0; 256 << 10]);
    stream.write_all(&[StandIn::FLOOD])?;
    (0..100).try_for_each(|_| stream.read_exact(&mut buffer))?;
    let (started, cpu_before, mut bytes) = (Instant::now(), cpu_time(lab)?, 0);
    while started.elapsed() < Duration::from_millis(40) {
        bytes += stream.read(&mut buffer)?;
    }
    let (seconds, gigabytes) = (started.elapsed().as_secs_f64(), bytes as f64 / 1e9);
    Ok([gigabytes / seconds, (cpu_time(lab)? - cpu_before) / gigabytes])
}

fn latencies(field: &Field) -> Result<[Measure; 2]> {
    let [open] = field.measure(["Round trip, µs"], 401, |c| {
        let stream = TcpStream::connect(c.address)?;
        stream.set_nodelay(true)?;
        micros(200, || round_trip(&stream))
    })?;
    let [new] = field
        .measure(["Connect + round trip, µs"], 401, |c| micros(100, || round_trip(&TcpStream::connect(c.address)?)))?;
    Ok([open, new])
}

fn plain_tcp(lab: &Lab) -> Result<()> {
    let server = stand_in(lab, &lab.host("stand-in", 10)?)?;
    let field = Field::new(lab, &server.host)?;
    let [open, new] = latencies(&field)?;
    let [throughput, cpu] = field.measure(BULK, 301, |c| bulk(lab, c))?;
    let measures = [open, new, throughput, cpu];
    field.print(&measures);
    let path = crate::shell::root().join("docs/speed.svg");
    fs::write(&path, chart::draw(&field.0.iter().map(|(c, _)| c.name.as_str()).collect::<Vec<_>>(), &measures))?;
    println!("The chart is in {}", path.display());
    Ok(())
}

fn real_work(lab: &Lab) -> Result<()> {
    const MAPS: &str = "/api/v1/namespaces/default/configmaps";
    let cluster = Cluster::start(lab, 1, &[])?;
    let mut connection = lab.connect(&lab.switch, cluster.address(0))?;
    let map = json!({"metadata": {"generateName": "large-"}, "data": {"text": "x".repeat(100_000)}}).to_string();
    (0..100).try_for_each(|_| connection.request("POST", MAPS, map.as_bytes()).map(drop))?;
    let field = Field::new(lab, &cluster.servers[0].host)?;
    let gets = |path, repeats| {
        move |c: &Contestant| {
            let mut connection = lab.handshake(TcpStream::connect(c.address)?)?;
            micros(repeats, || connection.get(path).map(drop))
        }
    };
    let [small] = field.measure(["Small GET, µs"], 41, gets(FROM_ETCD, 40))?;
    let [large] = field.measure(["LIST of 10 MB, µs"], 21, gets(MAPS, 3))?;
    field.print(&[small, large]);
    Ok(())
}

/// Pods talk to a server that is no apiserver, through nodes that run kube-proxy. The agent's hooks cover its node's pod.
fn other_pod_traffic(lab: &Lab) -> Result<()> {
    let (mut cluster, server) = (Cluster::prepare(lab, 0, &[])?, stand_in(lab, &lab.host("other", 9)?)?);
    cluster.add_on(lab.host("cp", 19)?, &[])?;
    let cluster = cluster.started()?;
    let hooked = lab.cgroup.join("pods");
    fs::create_dir(&hooked)?;
    let names = [
        ("without us", None),
        ("without us again", None),
        ("with `--pods off`", Some("off")),
        ("with us", Some("auto")),
    ];
    let (mut workers, mut field) = (Vec::new(), Field(Vec::new()));
    for (name, pods) in names {
        let mut worker = Worker::new(&cluster, name, "iptables", pods.is_some())?;
        let cgroup = pods.map_or(lab.cgroup.join("lab"), |pods| hooked.join(pods));
        fs::create_dir_all(&cgroup)?;
        join(&cgroup)?;
        if let Some((agent, pods)) = worker.agent.as_mut().zip(pods) {
            agent.cgroup.clone_from(&cgroup);
            agent.flags.push(format!("--pods={pods}"));
            agent.start()?;
            agent.wait_pods(if pods == "off" { "off" } else { "protected" })?;
        }
        join(&lab.cgroup.join("lab"))?;
        field.0.push((Contestant::on_host(name, worker.pod.clone(), server.host.address()), cgroup));
        workers.push(worker);
    }
    field.print(&latencies(&field)?);
    Ok(())
}

pub fn run(lab: &Lab, only_pods: bool) -> Result<()> {
    if !only_pods {
        lab.switch.enter(programs::run)?;
        plain_tcp(lab)?;
        real_work(lab)?;
    }
    other_pod_traffic(lab)
}
