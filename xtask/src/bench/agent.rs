//! What the agent costs, and how long it takes over the things that are not failovers.

use std::{
    io::Read,
    net::{TcpListener, TcpStream},
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use lb_lab::{Agent, BY_HAND, Cluster, DEADLINE, Dataplane, Incumbent, Lab, Restriction, StandIn, User, in_parallel};
use nix::sys::{
    resource::{Resource, getrlimit},
    signal::Signal,
};

use super::{contestant::Contestant, table::Table};

const ROUNDS: usize = 5;
const MB: f64 = 1e6;

pub fn run(lab: &Lab) -> Result<()> {
    let mut table = Table::default();
    let mut cluster = Cluster::start(lab, 3, &[BY_HAND])?;
    cluster.grant_discovery()?;
    cluster.list(&cluster.addresses())?;
    idle(&cluster, &mut table)?;
    for dataplane in Dataplane::ALL.repeat(ROUNDS) {
        starts(&cluster, dataplane, &mut table)?;
        liveness(&cluster, dataplane, &mut table)?;
    }
    joiner(&cluster, &mut table)?;
    cluster.servers.clear();
    crowd(lab, &mut table)?;
    println!("\n{table}");
    Ok(())
}

fn watching<'a>(cluster: &Cluster<'a>, dataplane: Dataplane, user: User) -> Result<Agent<'a>> {
    cluster.lab.agent_on(dataplane, &cluster.addresses()[..1])?.user(user)
}

fn idle(cluster: &Cluster, table: &mut Table) -> Result<()> {
    const WINDOW: Duration = Duration::from_secs(60);
    let (lab, backends) = (cluster.lab, cluster.addresses());
    let mut all = Vec::new();
    // A copy each, or they would share their pages and flatter one another's PSS.
    let with_own_copy = |dataplane| -> Result<Agent> {
        let mut agent = watching(cluster, dataplane, User::Admin)?;
        let dir = lab.dir.join(format!("{}-bin", agent.host.name));
        lab.switch.sh(&format!(
            "mkdir {0}; cp {1}/apiserver-lb {1}/lbctl {0}",
            dir.display(),
            agent.bin_dir.display()
        ))?;
        agent.bin_dir = dir;
        Ok(agent)
    };
    for dataplane in Dataplane::ALL {
        all.push(Contestant::ours(dataplane, with_own_copy(dataplane)?, &backends)?);
    }
    all.push(Contestant::netfilter(with_own_copy(Dataplane::Proxy)?, &backends)?);
    for incumbent in Incumbent::ALL {
        all.push(Contestant::theirs(lab, incumbent, &backends)?);
    }
    sleep(Duration::from_secs(5));
    let before = in_parallel(&all, |c| c.process()?.usage())?;
    sleep(WINDOW);
    for (contestant, before) in all.iter().zip(before) {
        let (name, usage) = (&contestant.name, contestant.process()?.usage()?);
        table.add("Idle PSS, MB", name, usage.pss as f64 / MB);
        table.add("Of that private, MB", name, usage.private as f64 / MB);
        table.add("Idle CPU, % of a core", name, 100.0 * (usage.cpu - before.cpu).div_duration_f64(WINDOW));
        if let Some(agent) = &contestant.agent {
            table.add("Peak resident memory, MB", name, usage.peak as f64 / MB);
            let maps = agent.json("maps")?["maps"].as_array().cloned().unwrap_or_default();
            table.add(
                "Kernel maps, MiB",
                name,
                maps.iter().filter_map(|map| map["bytes"].as_f64()).fold(0.0, |sum, bytes| sum + bytes) / 1048576.0,
            );
        }
    }
    Ok(())
}

/// Milliseconds from `from` until a connect through the VIP succeeds.
fn until_connect(agent: &Agent, from: Instant) -> Result<f64> {
    agent.host.enter(|| {
        while TcpStream::connect_timeout(&agent.vip(), Duration::from_millis(5)).is_err() {
            ensure!(from.elapsed() < DEADLINE, "nothing is forwarded on {}", agent.host.name);
            sleep(Duration::from_millis(1));
        }
        Ok(from.elapsed().as_secs_f64() * 1e3)
    })
}

fn launch(agent: &mut Agent) -> Result<f64> {
    let started = Instant::now();
    agent.launch()?;
    until_connect(agent, started)
}

fn starts(cluster: &Cluster, dataplane: Dataplane, table: &mut Table) -> Result<()> {
    let mut agent = watching(cluster, dataplane, User::Agent)?;
    table.add("From start to the first forwarded connection, ms", dataplane, launch(&mut agent)?);
    agent.wait_ready()?;
    if dataplane == Dataplane::Packet {
        sleep(Duration::from_millis(fastrand::u64(1000..5000)));
        agent.host.sh(&format!("ip route del {}", agent.vip().ip()))?;
        table.add("A deleted route is back, ms", dataplane, until_connect(&agent, Instant::now())?);
    }
    let stopping = Instant::now();
    agent.stop(Signal::SIGTERM)?;
    if dataplane == Dataplane::Proxy {
        agent.launch()?;
        table.add("The gap of a restart, ms", dataplane, until_connect(&agent, stopping)?);
        agent.stop(Signal::SIGTERM)?;
        let squatter = agent.host.enter(|| Ok(TcpListener::bind(agent.vip())?))?;
        agent.start()?;
        sleep(Duration::from_millis(fastrand::u64(..100)));
        drop(squatter);
        table.add("A released port is taken over, ms", dataplane, until_connect(&agent, Instant::now())?);
        return Ok(());
    }
    // The slowest way to fall back: everything attaches, and then the self-test meets silence.
    let wall = "nft 'table inet wall { chain out { type filter hook output priority 0; oifname eth0 ip daddr 198.51.100.1 drop; }; }'";
    let walled = (dataplane == Dataplane::Packet).then(|| ("the self-test times out", Restriction::After(wall.into())));
    for (cause, restriction) in [("BPF is denied", Restriction::DenyBpf(nix::libc::EPERM))].into_iter().chain(walled) {
        agent.lbctl("cleanup")?;
        agent.flags.retain(|flag| !flag.starts_with("--dataplane"));
        agent.restriction = Some(restriction);
        table.add(&format!("From start to the fallback, when {cause}, ms"), dataplane, launch(&mut agent)?);
        agent.stop(Signal::SIGTERM)?;
    }
    agent.lbctl("cleanup").map(drop)
}

/// The first wait counts from the launch, so it includes the time until the port is open.
fn liveness(cluster: &Cluster, dataplane: Dataplane, table: &mut Table) -> Result<()> {
    let mut agent = watching(cluster, dataplane, User::Agent)?;
    let passes = |agent: &Agent, path| agent.http(path).is_ok_and(|(status, _)| status == 200);
    let started = Instant::now();
    let (mut answered, mut longest) = (started, Duration::ZERO);
    agent.launch()?;
    loop {
        ensure!(started.elapsed() < DEADLINE, "{} did not become ready", agent.host.name);
        let is_ready = passes(&agent, "/readyz");
        if passes(&agent, "/healthz") {
            longest = longest.max(answered.elapsed());
            answered = Instant::now();
            if is_ready {
                break;
            }
        }
        sleep(Duration::from_millis(1));
    }
    table.add("The longest wait for `/healthz` during a start, ms", dataplane, longest.as_secs_f64() * 1e3);
    agent.stop(Signal::SIGTERM)?;
    agent.lbctl("cleanup").map(drop)
}

fn joiner(cluster: &Cluster, table: &mut Table) -> Result<()> {
    let backends = cluster.addresses();
    for (user, row) in
        [(User::Agent, "A newly listed backend is used, s"), (User::Kubelet, "The same on kubelet's credentials, s")]
    {
        let list = |count: usize| {
            let addresses: Vec<_> =
                backends[..count].iter().map(|backend| serde_json::json!({"ip": backend.ip()})).collect();
            cluster.apply(
                &serde_json::json!({"apiVersion": "v1", "kind": "Endpoints", "metadata": {"name": "kubernetes"},
                "subsets": [{"addresses": addresses, "ports": [{"name": "https", "port": lb_lab::PORT}]}]}),
            )?;
            let started = Instant::now();
            cluster.list(&backends[..count]).map(|()| started)
        };
        list(2)?;
        let all =
            in_parallel(&Dataplane::ALL, |&on| Contestant::ours(on, watching(cluster, on, user)?, &backends[..2]))?;
        let listed = list(3)?;
        let is_used = |c: &Contestant| {
            let held = cluster.lab.connect_many(&c.host, c.address, 3)?;
            lb_lab::require!(held.iter().any(|held| held.backend == cluster.servers[2].host.number), "it is not")
        };
        let times =
            in_parallel(&all, |c| lb_lab::eventually("it to be used", || is_used(c)).map(|()| listed.elapsed()))?;
        all.iter().zip(times).for_each(|(c, time)| table.add(row, &c.name, time.as_secs_f64()));
    }
    Ok(())
}

fn crowd(lab: &Lab, table: &mut Table) -> Result<()> {
    // This process holds both ends of each connection, and so does a proxy.
    let count = 10_000.min(getrlimit(Resource::RLIMIT_NOFILE)?.1.saturating_sub(400) / 2);
    let servers = [StandIn::start(lab, &lab.host("crowded", 9)?)?, StandIn::start(lab, &lab.host("spare", 10)?)?];
    let backends = [servers[0].host.address(), servers[1].host.address()];
    for contestant in Contestant::all(lab, &backends)?.into_iter().filter(|c| c.name != "haproxy") {
        // The last round's silence, and the end of its connections, reached every agent.
        contestant.agent.iter().try_for_each(|agent| agent.wait_all_ready(&backends))?;
        let before = contestant.process()?.usage()?;
        // One of nginx's workers may take them all, and it stops at 8,192.
        let open = || {
            contestant.host.enter(|| Ok((0..count).map_while(|_| StandIn::greeted(contestant.address).ok()).collect()))
        };
        let held: Vec<TcpStream> =
            contestant.agent.as_ref().map_or_else(open, |agent| agent.steered(backends[0], open))?;
        sleep(Duration::from_secs(2));
        let added = contestant.process()?.usage()?.anonymous as f64 - before.anonymous as f64;
        table.add("Connections held", &contestant.name, held.len() as f64);
        table.add("Memory that they add, MB", &contestant.name, added / MB);
        if let Some(agent) = &contestant.agent {
            let _fault = lab.silence(&servers[0].host)?;
            for mut stream in &held {
                let end = stream.read(&mut [0]).map_err(|error| error.kind());
                ensure!(end == Err(std::io::ErrorKind::ConnectionReset), "a connection ended with {end:?}");
            }
            let (done, log) = (SystemTime::now(), agent.log());
            let verdict = log.lines().rfind(|line| line.contains(": dead")).and_then(|line| line.split(' ').next());
            let took = done.duration_since(humantime::parse_rfc3339(verdict.context("the log has no verdict")?)?)?;
            table.add("All are reset, s after the verdict", &contestant.name, took.as_secs_f64());
        }
        drop(held);
        // The server's ends of the connections that were reset learn of it only when they next send.
        servers[0].host.sh("ss -HK state established '( sport 6443 )' > /dev/null")?;
        sleep(Duration::from_secs(3));
    }
    Ok(())
}
