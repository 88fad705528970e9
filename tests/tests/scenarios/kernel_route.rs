//! `--announce route`, with the manual's configurations for the node's own BIRD and FRR.

use anyhow::{Result, ensure};
use lb_lab::{Daemon, Floaters, Host, Lab, Neighbour, ROUTED_VIPS, Restriction, Router, Speaker, eventually, manual};
use nix::sys::signal::Signal;

use crate::{
    common::*,
    floating::{answers, hosts},
};

crate::scenarios![
    the_nodes_own_speaker_announces_it_and_a_killed_agents_route_goes,
    without_a_tun_device_only_what_outlives_the_agent_is_announced,
];

fn flags(forward: &str) -> Vec<String> {
    let [v4, v6] = ROUTED_VIPS;
    vec![format!("--floating-vip={v4},{v6}"), "--announce=route".into(), format!("--forward={forward}")]
}

fn own_speaker(lab: &Lab, host: &Host, daemon: Daemon) -> Result<Speaker> {
    let [_, bird, frr] = manual::blocks("docs/bgp.md", "With the node's own speaker")?;
    let number = host.number;
    let configuration = match daemon {
        Daemon::Bird => format!(
            "router id 192.0.2.{number}; protocol device {{ }}
            {bird}
            template bgp up {{ local as 64501; connect delay time 1; error wait time 1, 2; }}
            protocol bgp from up {{ neighbor 192.0.2.1 as 64500; ipv4 {{ import none; export filter floating_vip; }}; }}
            protocol bgp from up {{ neighbor 2001:db8::1 as 64500; ipv6 {{ import none; export filter floating_vip; }}; }}"
        ),
        Daemon::Frr => format!(
            "{frr} no bgp ebgp-requires-policy\n no bgp default ipv4-unicast
             neighbor 192.0.2.1 remote-as 64500\n neighbor 192.0.2.1 timers connect 1
             neighbor 2001:db8::1 remote-as 64500\n neighbor 2001:db8::1 timers connect 1
             address-family ipv4 unicast\n neighbor 192.0.2.1 activate\n exit-address-family
             address-family ipv6 unicast\n neighbor 2001:db8::1 activate\n exit-address-family\n"
        ),
    };
    Speaker::start(lab, host, daemon, &configuration)
}

fn the_nodes_own_speaker_announces_it_and_a_killed_agents_route_goes(lab: &Lab) -> Result<()> {
    let servers = stand_ins(lab, 2)?;
    let hosts = hosts(&servers);
    let router = Router::new(lab, &hosts)?;
    let _router = router.speak(Daemon::Bird, &Neighbour::of(&hosts, 64_501, None), "")?;
    let _speakers = (own_speaker(lab, &hosts[0], Daemon::Bird)?, own_speaker(lab, &hosts[1], Daemon::Frr)?);
    let before = settled_snapshot(&hosts[0])?;
    for forward in ["masquerade", "local"] {
        let mut nodes = Floaters::launch_pair(lab, &hosts, ROUTED_VIPS[0], &flags(forward))?;
        nodes.agents[1].process.take();
        nodes.agents[1].flags.push("--route-table=254".into());
        nodes.agents[1].launch()?;
        nodes.wait_ready()?;
        router.wait_for(&[11, 12])?;
        for vip in ROUTED_VIPS {
            answers(lab, &router.client, vip)?;
            check_all(&mut lab.connect_many(&router.client, vip, 12)?)?;
            hosts.iter().try_for_each(|host| lab.connect(host, vip)?.check())?;
        }
        let doctor = String::from_utf8(nodes.agents[0].doctor("table")?.stdout)?;
        ["announced: in the routing table", "one runs on this node"].iter().try_for_each(|part| has(&doctor, part))?;

        if forward == "local" {
            nodes.agents[0].lbctl(&format!("drain {}", hosts[0].address()))?;
            router.wait_for(&[12])?;
            nodes.agents[0].lbctl(&format!("undrain {}", hosts[0].address()))?;
            router.wait_for(&[11, 12])?;
        }
        hosts[0].sh("ip route flush table 198; ip link delete apiserver-lb")?;
        eventually("a repair", || has(&hosts[0].sh("ip route show table 198")?, "198.51.100.1 dev apiserver-lb"))?;
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            router.wait_for(&[11, 12])?;
            nodes.agents.iter_mut().try_for_each(|agent| agent.stop(signal))?;
            router.wait_for(&[])?;
            nodes.agents.iter_mut().try_for_each(lb_lab::Agent::start)?;
        }
        nodes.remove()?;
        same(hosts[0].snapshot()?, before.clone())?;
    }
    Ok(())
}

fn without_a_tun_device_only_what_outlives_the_agent_is_announced(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    let agent = lab.agent(&node, &[], &[server.host.address()])?.flag("--floating-vip=198.51.100.1:8443");
    let agent = agent.flag("--announce=route").flag("--route-table=300").flag("--forward=masquerade");
    let mut agent = agent.restricted(Restriction::After("mount -t tmpfs none /dev/net".into())).started()?;
    let routes = || node.sh("ip route show table all");
    has(&agent.lbctl("status")?, "a killed agent's route will stay")?;
    agent.stop(Signal::SIGKILL)?;
    has(&routes()?, "198.51.100.1 dev lo table 300")?;

    agent = agent.flag("--dataplane=proxy");
    agent.launch()?;
    eventually("it to refuse", || has(&agent.http("/readyz")?.1, "the route would outlive what serves it"))?;
    ensure!(!routes()?.contains("table 300"), "the route is there");
    Ok(())
}
