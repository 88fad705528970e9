//! Whoever has no failover is named, with the reason, although the agent is ready.

use std::net::SocketAddr;

use anyhow::Result;
use lb_lab::{Agent, Cluster, Incumbent, Informers, KubectlProxy, LOOPBACK_VIP, Lab, SERVICE, eventually};
use nix::sys::signal::Signal;

use crate::{
    common::*,
    intercept::{ENDPOINT, balancer, intercepting, wait_endpoint},
};

crate::scenarios![
    a_wrong_endpoint_does_not_pass_for_protection,
    a_balancer_that_the_apiservers_advertise_is_bypassed_or_named,
    a_control_planes_own_clients_are_named_and_its_loopback_is_left_alone,
];

fn restart(agent: &mut Agent, flags: &[&str]) -> Result<()> {
    agent.stop(Signal::SIGTERM)?;
    agent.lbctl("cleanup")?;
    agent.flags.retain(|flag| !flag.starts_with("--intercept"));
    agent.flags.extend(flags.iter().map(|&flag| flag.into()));
    agent.start()
}

fn a_wrong_endpoint_does_not_pass_for_protection(lab: &Lab) -> Result<()> {
    let (cluster, node) = (Cluster::start(lab, 2, &[])?, lab.node("node")?);
    cluster.grant_discovery()?;
    let (_balancer, _kube_proxy) = (
        balancer(lab, ENDPOINT, &cluster.addresses())?,
        cluster.kube_proxy(&node.unit(lab, "kube-proxy")?, SERVICE, "nftables", &[])?,
    );
    let pod = lab.pod(&node, &[])?;
    let _kubelet = Informers::start_as_kubelet(lab, &node.unit(lab, "kubelet.service")?, ENDPOINT)?;
    let _backup = KubectlProxy::start(lab, &node.unit(lab, "backup.service")?, cluster.address(0))?;
    let _in_pod = [KubectlProxy::start(lab, &pod, SERVICE)?, KubectlProxy::start(lab, &pod, ENDPOINT)?];

    let mut agent = intercepting(lab, &node, "192.0.2.250:6433", &cluster.addresses())?
        .user(lb_lab::User::Agent)?
        .flag("--pods=off")
        .started()?;
    has(&agent.wait_kubelet("unprotected")?, "connected to 192.0.2.250:6443, and the address is not intercepted")?;
    let status = agent.lbctl("status")?;
    for part in [
        "Kubelet    not protected",
        "192.0.2.250:6433 has never answered",
        "kube-scheduler[",
        "kube-proxy[",
        "kubectl[",
        "goes straight to one apiserver",
    ] {
        has(&status, part)?;
    }
    has(&agent.http("/summary")?.1, r#""unprotected_clients":3"#)?;
    same(
        [agent.metric("kubelet_protected{role=\"worker\"")?, agent.metric("clients{protected=\"false\"")?],
        [0.0, 3.0],
    )?;

    restart(&mut agent, &["--intercept=auto"])?;
    agent.wait_kubelet("protected")?;
    let unprotected = agent.json("status")?["clients"]["unprotected"].to_string();
    has(&unprotected, "a pod's connection to the endpoint is not intercepted")?;
    has(&unprotected, "the Service is not protected here")?;

    // A pod whose agent waits for this one must not pass its probe.
    same(
        agent.http("/readyz/apiserver-lb")?,
        (503, "another agent serves this node, and this pod's waits for it to stop\n".to_owned()),
    )
}

fn a_balancer_that_the_apiservers_advertise_is_bypassed_or_named(lab: &Lab) -> Result<()> {
    let (cluster, node) = (Cluster::start(lab, 2, &[BY_HAND])?, lab.node("node")?);
    cluster.grant_discovery().and_then(|()| cluster.list(&[ENDPOINT]))?;
    let _balancer = balancer(lab, ENDPOINT, &cluster.addresses())?;
    let _kubelet = Informers::start_as_kubelet(lab, &node.unit(lab, "kubelet.service")?, ENDPOINT)?;
    let mut agent = lab.agent(&node, &[], &[ENDPOINT])?.as_in_the_chart().started()?;
    same(agent.http("/readyz/apiserver-lb")?.0, 200)?;
    eventually("the reason", || {
        has(&agent.wait_kubelet("unprotected")?, "if it is a balancer, give them with --backend")
    })?;

    agent.stop(Signal::SIGTERM)?;
    agent.flags.retain(|flag| !flag.starts_with("--backend"));
    agent.flags.push(format!("--backend={},{}", cluster.address(0), cluster.address(1)));
    agent.start()?;
    agent.wait_kubelet("protected")?;
    eventually("the balancer to be bypassed", || {
        let _held = lab.connect_many(&node, ENDPOINT, 10)?;
        same(agent.backends()?[&ENDPOINT]["connections"].as_u64() <= Some(1), true)
    })
}

fn a_control_planes_own_clients_are_named_and_its_loopback_is_left_alone(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 2, &[])?;
    cluster.grant_discovery()?;
    let hosts = cluster.hosts();
    // On a k3s server, another port of loopback is the node's own apiserver too.
    let other_port = SocketAddr::new(LOOPBACK_VIP.ip(), 6444);
    let _k3s =
        Incumbent::Nginx.start_on(other_port, lab, &hosts[1].unit(lab, "k3s.service")?, &[cluster.address(1)])?;
    for (host, unit, dialled) in
        [(&hosts[0], "kubelet.service", cluster.address(0)), (&hosts[1], "k3s.service", other_port)]
    {
        let _kubelet = Informers::start_as_kubelet(lab, &host.unit(lab, unit)?, dialled)?;
        let agent = lab.agent(host, &[], &cluster.addresses())?.as_in_the_chart().started()?;
        has(&agent.wait_kubelet("unprotected")?, "it dials this node's own apiserver")?;
        same(agent.metric("kubelet_protected{role=\"control-plane\"")?, 0.0)?;

        same(rows(&agent.json("status")?["clients"]["unprotected"]).len(), 1)?;
        if dialled == other_port {
            has(&wait_endpoint(&agent, "yielded")?, "loopback may lead to its own apiserver")?;
        }
    }

    // Netfilter cannot stand in for the hook on loopback, and the proxy must not take the balancer's port.
    let node = lab.node("node")?;
    let nginx = Incumbent::Nginx.start(lab, &node.unit(lab, "nginx")?, &cluster.addresses())?;
    let _kubelet = Informers::start_as_kubelet(lab, &node.unit(lab, "kubelet.service")?, LOOPBACK_VIP)?;
    let agent = lab.agent(&node, &[], &cluster.addresses())?.as_in_the_chart().flag("--dataplane=proxy").started()?;
    eventually("the reason", || has(&agent.wait_kubelet("unprotected")?, "netfilter can take neither loopback"))?;
    drop(nginx);
    eventually("the port to stay free", || same(node.sh("ss -Hltn sport 6443")?, ""))?;
    same(agent.json("status")?["vips"].take(), serde_json::json!([]))
}
