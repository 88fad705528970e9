//! `lbctl events --cluster`, after an apiserver has frozen.

use anyhow::{Context, Result, ensure};
use lb_lab::{Cluster, Dataplane, Informers, KubectlProxy, Lab, Registry, User, eventually, http_get};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::common::*;

crate::scenarios![an_outage_is_one_line_for_all_nodes_and_its_reset_names_the_clients];

fn an_outage_is_one_line_for_all_nodes_and_its_reset_names_the_clients(lab: &Lab) -> Result<()> {
    lab.prioritize()?;
    let cluster = Cluster::start(lab, 2, &[])?;
    let (victim, mut registry) = (cluster.address(0), Registry::new(&cluster)?);
    let agents = nodes_of(lab, &cluster.addresses(), &Dataplane::ALL, |agent| {
        agent.flag("--health-addr=0.0.0.0:6480").user(User::Kubelet)
    })?;
    agents.iter().try_for_each(|agent| registry.add_agent(agent, "apiserver-lb"))?;
    registry.add_node("absent", &lab.switch)?;
    let [socket, packet, proxy] = [0, 1, 2].map(|index| &agents[index]);
    let pod = lab.pod(&packet.host, &[])?;
    let _informers =
        socket.steered(victim, || Informers::start(lab, &socket.host.unit(lab, "scheduler.service")?, socket.vip()))?;
    let _in_pod = packet.steered(victim, || KubectlProxy::start(lab, &pod, packet.vip()))?;
    let _backup =
        proxy.steered(victim, || KubectlProxy::start(lab, &proxy.host.unit(lab, "backup.service")?, proxy.vip()))?;

    cluster.servers[0].signal(Signal::SIGSTOP)?;
    let timeline = eventually("the reset on all three", || {
        let timeline: Value = serde_json::from_str(&cluster.lbctl("events --since 10m -o json")?)?;
        let reset =
            rows(&timeline["events"]).iter().find(|event| event["state"] == "reset").context("there is none")?;
        same(rows(&reset["nodes"]).len(), 3)?;
        ["scheduler.service", "backup.service", &pod.v4.to_string()]
            .iter()
            .try_for_each(|name| has(&reset["clients"].to_string(), name))?;
        same(&reset["address"], &json!(victim)).map(|()| timeline)
    })?;
    has(&timeline["warnings"].to_string(), "absent cannot be asked")?;
    ensure!(!timeline.to_string().contains("descriptors"), "a cause is guessed: {timeline}");
    same(cluster.lbctl("events")?.matches(" started ").count(), 1)?;
    same(socket.lbctl("events --since 2s")?.contains(" started "), false)?;

    let (from_afar, _) = lab.switch.enter(|| http_get((socket.host.v4, 6480).into(), "/events/3600"))?;
    same(from_afar, 404)
}
