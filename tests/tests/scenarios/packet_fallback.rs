//! What takes over when tc cannot serve a VIP, for the host or for a pod.

use anyhow::Result;
use lb_lab::{Agent, Host, Lab, PACKET_VIP, PACKET_VIP6, eventually, in_parallel};

use crate::{broken_paths::*, common::*};

crate::scenarios![
    the_hook_serves_the_host_and_the_proxy_the_pods_until_tc_works,
    a_pod_that_reaches_the_backend_but_not_the_vip_is_noticed_and_served,
];

fn the_hook_serves_the_host_and_the_proxy_the_pods_until_tc_works(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    let (pod, vips) = (lab.pod(&node, &[])?, [PACKET_VIP, PACKET_VIP6]);
    vips.iter().try_for_each(|&vip| block(&node, vip, ""))?;
    let agent = lab.agent(&node, &vips, &[server.host.address(), server.host.address6()])?.started()?;
    eventually("both VIPs to be on the hook", || {
        rows(&agent.json("status")?["vips"]).iter().try_for_each(|vip| {
            same(&vip["dataplane"], "socket")?;
            has(vip["reason"].as_str().unwrap_or_default(), "takes the VIP's packets; pods reach it through the proxy")
        })
    })?;
    let connect = |host| vips.iter().map(|&vip| lab.connect(host, vip)).collect::<Result<Vec<_>>>();
    let (mut held, mut in_pod) = (connect(&node)?, connect(&pod)?);
    same(held[0].socket().peer_addr()?, PACKET_VIP)?;
    eventually("two on each", || same(carriers(&agent)?, ["proxy", "proxy", "socket", "socket"]))?;

    check_all(&mut in_pod)?;

    // The VIP returns once no pod would lose a connection by it.
    unblock(&node)?;
    drop(in_pod);
    same(agent.wait_vip("packet", "serving")?, "")?;
    eventually("the hook to go", || same(cgroup_programs(lab)?.len(), 0))?;
    check_all(&mut held)?;
    agent.connect()?.check()
}

fn is_served_in_the_end(agent: &Agent, pod: &Host, reason: &str) -> Result<()> {
    let mut held = agent.connect()?;
    eventually("the pod to connect", || agent.lab.connect_within(pod, PACKET_VIP, std::time::Duration::from_secs(4)))?;
    has(&agent.wait_vip("socket", "serving")?, reason)?;
    was_reset(&mut held)?;
    agent.connect()?.check()
}

fn a_pod_that_reaches_the_backend_but_not_the_vip_is_noticed_and_served(lab: &Lab) -> Result<()> {
    // The backend has no route to the pod, and the VIP is taken for an address of the cluster's own.
    const UNMASQUERADED: &str = "nft insert rule inet cni masq ip daddr 198.51.100.1 accept";
    const NO_WAY_TO_THE_VIP: &str =
        "ip rule add pref 100 from $POD to 192.0.2.0/24 lookup main; ip rule add pref 101 from $POD prohibit";
    let server = stand_ins(lab, 1)?.remove(0);
    let cases = [(UNMASQUERADED, "handshakes from $POD behind pod0 fail"), (NO_WAY_TO_THE_VIP, "rules for $POD lead")];
    let check = |&(fault, reason): &(&str, &str)| {
        let node = lab.node(&format!("node{:x}", fastrand::u16(..)))?;
        let pod = lab.pod(&node, &[])?;
        let agent = lab.agent(&node, &[PACKET_VIP], &[server.host.address()])?.started()?;
        let filled_in = |text: &str| text.replace("$POD", &pod.v4.to_string());
        node.sh(&filled_in(fault))?;
        lab.connect(&pod, server.host.address())?.check()?;
        is_served_in_the_end(&agent, &pod, &filled_in(reason))
    };
    in_parallel(&cases, check).map(drop)
}
