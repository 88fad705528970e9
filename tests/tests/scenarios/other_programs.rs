//! Other programs that want a VIP's port, and balancers that were there first.

use std::{net::TcpListener, os::unix::fs::fchown};

use anyhow::Result;
use lb_lab::{Cluster, Dataplane, Incumbent, LOOPBACK_VIP, Lab, Restriction, User, eventually};
use serde_json::json;
use socket2::{Domain, Socket, Type};

use crate::{calico, common::*, intercept::*};

crate::scenarios![
    an_unprivileged_listener_gets_only_its_own_users_connections,
    a_vip_that_nobody_named_is_in_no_programs_way,
    the_kubeconfigs_balancer_is_only_a_last_resort,
];

const NOBODY: u32 = 65_534;

fn an_unprivileged_listener_gets_only_its_own_users_connections(lab: &Lab) -> Result<()> {
    let (server, _) = stand_in(lab)?;
    let agent = nodes_of(lab, &[server.host.address()], &[Dataplane::Socket], Ok)?.remove(0);
    let socket = agent.host.enter(|| Ok(Socket::new(Domain::IPV4, Type::STREAM, None)?))?;
    fchown(&socket, Some(NOBODY), None)?;
    socket.bind(&LOOPBACK_VIP.into())?;
    socket.listen(64)?;
    let listener = TcpListener::from(socket);
    listener.set_nonblocking(true)?;

    // The first of these come before the agent can have looked.
    check_all(&mut lab.connect_many(&agent.host, LOOPBACK_VIP, 20)?)?;
    eventually("it to name the user", || has(&agent.wait_vip("socket", "serving")?, "user 65534 listens on it"))?;
    check_all(&mut lab.connect_many(&agent.host, LOOPBACK_VIP, 20)?)?;
    error_of(listener.accept().map_err(Into::into))?;
    eventually("the user's own connection", || {
        agent.host.sh(&format!("setpriv --reuid={NOBODY} bash -c ': > /dev/tcp/127.0.0.1/6443'"))?;
        Ok(listener.accept()?)
    })
    .map(drop)
}

fn a_vip_that_nobody_named_is_in_no_programs_way(lab: &Lab) -> Result<()> {
    let cluster = calico::with_rights(Cluster::start(lab, 1, &[])?)?;
    calico::install_calico(&cluster)?;
    calico::set_map(&cluster, &json!({"OTHER": "kept"}))?;
    let (_host, _nginx) = balancer(lab, ENDPOINT, &cluster.addresses())?;
    for (dataplane, restriction) in [("proxy", Some(Restriction::DenyBpf(libc::EPERM))), ("socket", None)] {
        let node = lab.node(dataplane)?;
        let mut agent = lab.agent(&node, &[], &cluster.addresses())?.flag(&format!("--intercept={ENDPOINT}"));
        agent.restriction = restriction;
        let agent = agent.user(User::Agent)?.started()?;
        let _nginx = Incumbent::Nginx.start(lab, &node, &cluster.addresses())?;
        agent.wait_vip(dataplane, "yielded")?;
        same(reaches_listener(lab, &node)?, true)?;
        same((agent.http("/readyz")?.0, &agent.json("status")?["warnings"]), (200, &json!([])))?;
        eventually("it to have seen the map", || has(&agent.lbctl("status")?, "it is left alone"))?;
        same(calico::map(&cluster)?, json!({"OTHER": "kept"}))?;
    }
    Ok(())
}

fn reaches_listener(lab: &Lab, node: &lb_lab::Host) -> Result<bool> {
    let mut connection = lab.connect(node, LOOPBACK_VIP)?;
    connection.check()?;
    Ok(node.sh("ss -Htnp state established sport 6443")?.contains("nginx"))
}

fn the_kubeconfigs_balancer_is_only_a_last_resort(lab: &Lab) -> Result<()> {
    let (cluster, node) = (Cluster::start(lab, 2, &[])?, lab.node("node")?);
    let (host, _nginx) = balancer(lab, ENDPOINT, &cluster.addresses())?;
    let kubeconfig = format!("--kubeconfig={}", lab.kubeconfig(User::Kubelet, ENDPOINT)?.display());
    let agent = lab.agent(&node, &[], &cluster.addresses())?.flag(&kubeconfig).started()?;
    agent.wait_all_ready(&cluster.addresses())?;
    eventually("the reason", || has(&agent.lbctl("backends")?, "a last resort"))?;
    let held = lab.connect_many(&node, LOOPBACK_VIP, 20)?;
    same(&agent.backends()?[&ENDPOINT]["connections"], &json!(0))?;
    drop(held);

    node.sh("ip route add blackhole 192.0.2.8/29")?;
    let _held = eventually("the balancer to be used", || agent.connect())?;
    same(&agent.backends()?[&host.address()]["connections"], &json!(1))
}
