//! Steps that many scenarios share.

use std::{
    fs,
    io::Read,
    net::{SocketAddr, TcpStream},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use lb_lab::{Agent, Cluster, Connection, Dataplane, Host, Lab, StandIn, User, built, eventually, output};
pub use lb_lab::{BY_HAND, has, same};
use serde_json::Value;

pub const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";

pub fn error_of<T>(result: Result<T>) -> Result<String> {
    result.err().map(|error| format!("{error:#}")).context("it succeeded, and should have failed")
}

/// One stand-in backend and a node, for scenarios in which what the backend says plays no part.
pub fn stand_in(lab: &Lab) -> Result<(StandIn, Host)> {
    Ok((StandIn::start(lab, &lab.host("cp1", 11)?)?, lab.node("node")?))
}

pub fn stand_ins(lab: &Lab, count: u8) -> Result<Vec<StandIn>> {
    (1..=count).map(|number| StandIn::start(lab, &lab.host(&format!("cp{number}"), 10 + number)?)).collect()
}

pub fn addresses(servers: &[StandIn]) -> Vec<SocketAddr> {
    servers.iter().map(|server| server.host.address()).collect()
}

pub fn was_reset(connection: &mut Connection) -> Result<()> {
    same(connection.wait_for_end(), Some(std::io::ErrorKind::ConnectionReset))
}

pub fn stream_was_reset(mut stream: &TcpStream) -> Result<()> {
    same(stream.read(&mut [0]).map_err(|error| error.kind()), Err(std::io::ErrorKind::ConnectionReset))
}

/// A snapshot from after the kernel has finished bringing the host's link up.
pub fn settled_snapshot(host: &Host) -> Result<String> {
    eventually("the link to be up", || {
        let snapshot = host.snapshot()?;
        ensure!(snapshot.contains("local fe80::") && snapshot.contains("state UP"), "{snapshot}");
        Ok(snapshot)
    })
}

pub fn rows(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// One node for each dataplane, so that a single fault tests them all.
pub fn nodes<'a>(cluster: &Cluster<'a>, dataplanes: &[Dataplane], user: Option<User>) -> Result<Vec<Agent<'a>>> {
    if user == Some(User::Agent) {
        cluster.grant_discovery()?;
    }
    nodes_of(cluster.lab, &cluster.addresses(), dataplanes, |agent| {
        if let Some(user) = user { agent.user(user) } else { Ok(agent) }
    })
}

pub fn nodes_of<'a>(
    lab: &'a Lab,
    seeds: &[SocketAddr],
    dataplanes: &[Dataplane],
    adjust: impl Fn(Agent<'a>) -> Result<Agent<'a>> + Sync,
) -> Result<Vec<Agent<'a>>> {
    lb_lab::in_parallel(dataplanes, |&dataplane| {
        let agent = adjust(lab.agent_on(dataplane, seeds)?.flag("--calico-configmap=never"))?.started()?;
        agent.wait_all_ready(seeds).map(|()| agent)
    })
}

/// Runs `check` for each agent, and names the one for which it fails.
pub fn each<T: Send>(agents: &[Agent], check: impl Fn(&Agent) -> Result<T> + Sync) -> Result<Vec<T>> {
    lb_lab::in_parallel(agents, |agent| check(agent).with_context(|| format!("on {}", agent.host.name)))
}

pub fn check_all<'a>(connections: impl IntoIterator<Item = &'a mut Connection>) -> Result<()> {
    connections.into_iter().try_for_each(Connection::check)
}

/// The backends that get any of a dozen connections, by number.
pub fn used(agent: &Agent) -> Result<Vec<u8>> {
    Ok(agent.spread(12)?.into_keys().collect())
}

pub fn kubectl_works(lab: &Lab, host: &Host, vip: SocketAddr) -> Result<()> {
    has(&output(lab.kubectl(host, vip)?.args(["get", "namespaces"]))?, "kube-system")
}

/// The names of the programs on the lab's cgroup.
pub fn cgroup_programs(lab: &Lab) -> Result<Vec<String>> {
    let listed = lab.switch.sh(&format!("bpftool -j cgroup show {}", lab.cgroup.display()))?;
    let listed: Value = serde_json::from_str(&listed).unwrap_or_default();
    let mut names: Vec<_> = rows(&listed).iter().filter_map(|row| Some(row["name"].as_str()?.to_owned())).collect();
    names.sort();
    Ok(names)
}

/// How many programs run on an interface, at ingress and at egress.
pub fn tc_programs(host: &Host, interface: &str) -> Result<[usize; 2]> {
    use aya::programs::{SchedClassifier, TcAttachType};
    let count = |hook, name| {
        let links =
            host.enter(|| Ok(SchedClassifier::query_tcx(interface, hook).map_or(0, |(_, programs)| programs.len())))?;
        anyhow::Ok(links + host.sh(&format!("tc filter show dev {interface} {name}"))?.matches("direct-action").count())
    };
    Ok([count(TcAttachType::Ingress, "ingress")?, count(TcAttachType::Egress, "egress")?])
}

/// Changes the host's routing rules and changes them back, after which the agent tests each path again.
pub fn provoke_self_test(host: &Host) -> Result<()> {
    host.sh("ip rule add pref 999 to 192.0.2.99 prohibit; ip rule del pref 999").map(drop)
}

/// Makes a copy of the product, and returns its directory. `patch` gets each eBPF instruction that loads the time for
/// which a backend is passed over.
pub fn with_patched_programs(lab: &Lab, patch: impl Fn(&mut [u8])) -> Result<PathBuf> {
    const LOAD_64_BITS: u8 = 0x18;
    let (dir, mut program) = (lab.dir.join("patched"), fs::read(built("apiserver-lb")?)?);
    let constant = [&lb_common::PASS_OVER_NS.to_le_bytes()[..4], &[0; 8]].concat();
    for at in 0..program.len() - 16 {
        if program[at] == LOAD_64_BITS && program[at + 4..].starts_with(&constant) {
            patch(&mut program[at..at + 16]);
        }
    }
    fs::create_dir(&dir)?;
    fs::copy(built("lbctl")?, dir.join("lbctl"))?;
    fs::write(dir.join("apiserver-lb"), program)?;
    fs::set_permissions(dir.join("apiserver-lb"), fs::Permissions::from_mode(0o755))?;
    Ok(dir)
}

/// A path in the repository.
pub fn source(path: &str) -> PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// What `cargo xtask image` makes, under the names that it has beside the programs.
pub const IMAGE: &str = "image.tar";
pub const TARBALL: &str = "release.tar.gz";
