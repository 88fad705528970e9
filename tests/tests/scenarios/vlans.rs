//! VLANs, which only the virtual machine's kernel is sure to have.

use anyhow::Result;
use lb_lab::{Lab, PACKET_VIP, StandIn, eventually};

use crate::{common::*, floating::answers};

crate::scenarios![in_vm_clients_and_backends_may_be_on_a_vlan_whose_parent_is_hooked_too];

fn in_vm_clients_and_backends_may_be_on_a_vlan_whose_parent_is_hooked_too(lab: &Lab) -> Result<()> {
    let (servers, node, client) = (stand_ins(lab, 2)?, lab.node("node")?, lab.node("client")?);
    for host in [&servers[0].host, &node, &client] {
        host.sh(&format!(
            "ip link add link eth0 name eth0.7 type vlan id 7; ip link set eth0.7 up
             ip addr add 198.18.0.{}/24 dev eth0.7",
            host.number
        ))?;
    }
    client.sh(&format!("ip route add {} via 198.18.0.{}", PACKET_VIP.ip(), node.number))?;
    let backends = ["198.18.0.11:6443".parse()?, servers[1].host.address()];
    let agent =
        lab.agent(&node, &[], &backends)?.flag(&format!("--floating-vip={PACKET_VIP}")).flag("--forward=masquerade");
    let agent = agent.flag("--announce=route").flag("--dataplane=ebpf").started()?;
    agent.wait_all_ready(&backends)?;
    answers(lab, &client, PACKET_VIP)?;
    let mut held = eventually("a connection to the backend on the VLAN", || {
        let held = lab.connect(&client, PACKET_VIP)?;
        same(held.backend, 11).map(|()| held)
    })?;
    held.check()?;
    for _ in 0..2 {
        StandIn::echo(&client.enter(|| Ok(std::net::TcpStream::connect(PACKET_VIP)?))?, 1 << 16)?;
    }
    servers[0].host.sh("ip link set eth0.7 down")?;
    was_reset(&mut held)
}
