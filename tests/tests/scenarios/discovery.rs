//! Where backends come from: seeds, the cluster's list and the cache.

use std::{fs, net::SocketAddr, time::Duration};

use anyhow::{Result, ensure};
use lb_lab::{Agent, Cluster, Dataplane, Lab, Restriction, User, eventually, require, within};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::common::*;

crate::scenarios![
    a_right_that_is_granted_later_is_used,
    one_seed_finds_the_rest_by_the_best_means_allowed,
    the_cache_starts_a_node_and_bad_lists_cost_only_a_warning,
    unreachable_addresses_and_another_clusters_get_no_traffic,
    credentials_are_picked_up_when_they_appear_and_rotate,
    the_shipped_rights_let_kubelet_watch_one_slice_and_keep_one_lease,
    a_backend_that_has_left_the_pool_is_watched_while_it_has_connections,
];

fn method(agent: &Agent, expected: &str) -> Result<()> {
    same(&agent.json("status")?["agent"]["discovery"], &json!(expected))
}

fn one_seed_finds_the_rest_by_the_best_means_allowed(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::start(lab, 2, &[])?;
    cluster.grant(&[("endpoints", &["list", "watch"])])?;
    let seed = &cluster.addresses()[..1];
    let cases = [(Dataplane::Socket, User::Admin), (Dataplane::Packet, User::Agent), (Dataplane::Proxy, User::Kubelet)];
    let agents =
        lb_lab::in_parallel(&cases, |&(dataplane, user)| lab.agent_on(dataplane, seed)?.user(user)?.started())?;
    for (agent, expected) in agents.iter().zip(["watch-endpointslices", "watch-endpoints", "poll-endpoints"]) {
        agent.wait_all_ready(&cluster.addresses())?;
        method(agent, expected)?;
        same(used(agent)?, [11, 12])?;
    }
    let joiner = cluster.add(&[])?;
    cluster.restart(joiner)?;
    each(&agents, |agent| eventually("the new apiserver to get traffic", || same(used(agent)?, [11, 12, 13]))).map(drop)
}

fn a_right_that_is_granted_later_is_used(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 1, &[])?;
    cluster.grant(&[("endpoints", &["list", "watch"])])?;
    let agent = lab.agent_on(Dataplane::Proxy, &cluster.addresses())?.user(User::Agent)?.started()?;
    eventually("the lesser method", || method(&agent, "watch-endpoints"))?;
    cluster.grant_discovery()?;
    within(Duration::from_secs(300), "the new right to be used", || method(&agent, "watch-endpointslices"))
}

fn the_cache_starts_a_node_and_bad_lists_cost_only_a_warning(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::start(lab, 2, &[BY_HAND])?;
    let all = cluster.addresses();
    cluster.list(&all)?;
    let mut agent = lab.agent_on(Dataplane::Socket, &all[..1])?.user(User::Admin)?.started()?;
    agent.wait_all_ready(&all)?;
    let warnings = |agent: &Agent| agent.log().matches("the cluster lists no apiserver").count();
    cluster.list(&[])?;
    eventually("a warning", || same(warnings(&agent), 1))?;
    same(used(&agent)?, [11, 12])?;
    cluster.list(&all)?;
    cluster.kubectl("delete endpointslice kubernetes")?;
    eventually("another warning", || same(warnings(&agent), 2))?;
    same(used(&agent)?, [11, 12])?;

    let flood = (0..998_u16).map(|index| SocketAddr::from(([10, 9, (index >> 8) as u8, index as u8], 6443)));
    cluster.list(&flood.chain(all.clone()).collect::<Vec<_>>())?;
    agent.process()?.wait_for_log("the cluster lists 1000 apiservers; the limit is 32")?;
    same((agent.backends()?.len(), used(&agent)?), (32, vec![11, 12]))?;

    // As after a reboot: no pins, no credentials, and the only seed is down.
    let cache = agent.state_dir.join("cache.json");
    agent.stop(Signal::SIGTERM)?;
    let stored = fs::read(&cache)?;
    agent.lbctl("cleanup")?;
    fs::create_dir(&agent.state_dir)?;
    fs::write(&cache, &stored)?;
    cluster.servers[0].stop(Signal::SIGKILL)?;
    agent.flags.retain(|flag| !flag.starts_with("--kubeconfig"));
    agent.start()?;
    same(used(&agent)?, [12])?;

    agent.stop(Signal::SIGTERM)?;
    fs::write(&cache, &stored[..stored.len() / 2])?;
    let agent = agent.flag(&format!("--backend={}", all[1])).started()?;
    has(&agent.log(), "cache.json: EOF while parsing")?;
    same(used(&agent)?, [12])
}

fn unreachable_addresses_and_another_clusters_get_no_traffic(lab: &Lab) -> Result<()> {
    let mut cluster = Cluster::prepare(lab, 2, &[BY_HAND])?;
    cluster.estrange(1)?;
    cluster.launch(1)?;
    cluster.restart(0)?;
    // Nobody has the first, and there is no route to the second.
    let lost: [SocketAddr; 2] = ["192.0.2.99:6443".parse()?, "10.9.9.9:6443".parse()?];
    cluster.list(&[cluster.address(0), lost[0], lost[1]])?;
    let seeds = cluster.addresses();
    let agents = lb_lab::in_parallel(&Dataplane::ALL, |&dataplane| {
        lab.agent_on(dataplane, &seeds)?.user(User::Admin)?.started()
    })?;
    each(&agents, |agent| {
        eventually("the list", || same(agent.backends()?.len(), 4))?;
        same(used(agent)?, [11])?;
        eventually("the stranger to be known", || {
            has(&agent.backends()?[&seeds[1]]["reason"].to_string(), "not this cluster's")
        })?;
        lost.iter().try_for_each(|&address| agent.wait_state(address, "dead"))?;
        // Not even when ours is drained.
        agent.lbctl(&format!("drain --force {}", seeds[0]))?;
        same(used(agent)?, [11])
    })
    .map(drop)
}

fn credentials_are_picked_up_when_they_appear_and_rotate(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 1, &[])?;
    let path = lab.dir.join("kubelet.conf");
    let agent = lab
        .agent_on(Dataplane::Socket, &cluster.addresses())?
        .flag(&format!("--kubeconfig={}", path.display()))
        .started()?;
    agent.connect()?.check()?;
    fs::write(&path, "half a file: [")?;
    agent.process()?.wait_for_log("cannot use")?;
    let expired = lab.kubeconfig(User::ExpiredCertificate, agent.vip())?;
    fs::copy(&expired, &path)?;
    agent.process()?.wait_for_log("cannot read the cluster's endpoints")?;
    ensure!(method(&agent, "poll-endpoints").is_err(), "an expired certificate worked");
    // kubelet rotates the file that its kubeconfig names, and leaves the kubeconfig as it is.
    fs::rename(lab.kubeconfig(User::Kubelet, agent.vip())?.with_extension("pem"), expired.with_extension("pem"))?;
    eventually("the new certificate to be used", || method(&agent, "poll-endpoints"))?;
    require!(agent.metric("sync_age_seconds")? < 60.0, "the list is stale")
}

fn the_shipped_rights_let_kubelet_watch_one_slice_and_keep_one_lease(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 1, &["--enable-admission-plugins=NodeRestriction"])?;
    cluster.kubectl(&format!("apply -f {}", source("deploy/node-rights.yaml").display()))?;
    cluster.kubectl("set subject clusterrolebinding apiserver-lb-nodes --user system:node:node")?;
    let agent = lab.agent(&cluster.servers[0].host, &[], &cluster.addresses())?.user(User::Kubelet)?;
    let agent = agent.flag(&format!("--floating-vip={}", lb_lab::FLOATING_VIP)).started()?;
    eventually("a watch", || method(&agent, "watch-endpointslices"))?;
    eventually("the Lease", || has(&cluster.kubectl("-n kube-system get lease apiserver-lb-floating-vip")?, "_02:"))?;
    crate::doctor::finds(&agent, 0, &[("API rights", "ok", "may watch EndpointSlices"), ("Lease", "ok", "may keep")])?;
    for (user, action) in [
        ("system:node:node --as-group=system:nodes", "list endpointslices"),
        ("system:node:worker --as-group=system:nodes", "impersonate users/apiserver-lb:floating-vip"),
        ("apiserver-lb:floating-vip", "update leases/kube-scheduler -n kube-system"),
        ("apiserver-lb:floating-vip", "create leases -n kube-system"),
    ] {
        has(&error_of(cluster.kubectl(&format!("auth can-i {action} --as={user}")))?, "status: 1: no")?;
    }
    Ok(())
}

fn a_backend_that_has_left_the_pool_is_watched_while_it_has_connections(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 2)?;
    let (backends, hosts) = (addresses(&servers), lab.dir.join("hosts"));
    let point_at = |backend: SocketAddr| fs::write(&hosts, format!("{} apiserver.lab.invalid\n", backend.ip()));
    point_at(backends[0])?;
    let own_hosts = Restriction::After(format!("mount --bind {} /etc/hosts", hosts.display()));
    let by_name = |&dataplane: &Dataplane| {
        lab.agent_on(dataplane, &[])?.flag("--backend=apiserver.lab.invalid").restricted(own_hosts.clone()).started()
    };
    // The last two learn of the change by a restart.
    let mut agents = lb_lab::in_parallel(&[&Dataplane::ALL[..], &Dataplane::EBPF].concat(), by_name)?;
    let mut held = each(&agents, |agent| agent.connect())?;
    point_at(backends[1])?;
    for agent in &mut agents[Dataplane::ALL.len()..] {
        agent.stop(Signal::SIGKILL)?;
        agent.start()?;
    }
    each(&agents, |agent| {
        agent.wait_state(backends[1], "ready")?;
        eventually("the first to be removed", || {
            same(&agent.backends()?[&backends[0]]["sources"], &json!(["removed"]))
        })?;
        same(used(agent)?, [12])
    })?;
    check_all(&mut held)?;
    let _fault = lab.silence(&servers[0].host)?;
    held.iter_mut().try_for_each(was_reset)?;
    each(&agents, |agent| {
        eventually("it to be forgotten", || require!(!agent.http("/metrics")?.1.contains("192.0.2.11"), "it is not"))
    })
    .map(drop)
}
