//! Pods that the real CNI plugins have wired, on nodes where the real kube-proxy runs.

use std::{
    fs,
    net::{SocketAddr, TcpStream},
};

use anyhow::{Context, Result};
use lb_lab::{Cluster, Host, Lab, PACKET_VIP, PACKET_VIP6, PORT, SERVICE, StandIn, eventually, in_parallel, output};
use serde_json::{Value, json};

use crate::common::*;

crate::scenarios![
    with_kube_proxy_in_its_iptables_and_nftables_modes,
    in_vm_with_kube_proxy_in_its_ipvs_mode,
    a_macvlan_pod_on_the_uplink_is_served_beside_the_host,
];

const PLUGINS: &str = "/usr/lib/cni";

/// `config` lacks only what all networks have in common.
fn add_pod(lab: &Lab, node: &Host, mut config: Value) -> Result<Host> {
    let name = format!("pod{:x}", fastrand::u32(..));
    let (pod, file) = (Host::new(&name, 0, "0.0.0.0", "::")?, lab.dir.join(&name));
    (config["cniVersion"], config["name"]) = ("1.0.0".into(), name.as_str().into());
    (config["ipam"]["type"], config["ipam"]["dataDir"]) = ("host-local".into(), json!(lab.dir.join("ipam")));
    fs::write(&file, config.to_string())?;
    let mut plugin = node.command(format!("{PLUGINS}/{}", config["type"].as_str().context("no plugin")?));
    plugin.envs([("CNI_COMMAND", "ADD"), ("CNI_IFNAME", "eth0"), ("CNI_PATH", PLUGINS), ("CNI_CONTAINERID", &name)]);
    output(plugin.env("CNI_NETNS", pod.path()).stdin(fs::File::open(file)?)).map(|_| pod)
}

/// Each plugin, with and without its own masquerading.
pub fn add_pods(lab: &Lab, node: &Host, servers: &[Host]) -> Result<Vec<(String, Host)>> {
    let kinds = [("bridge", true), ("bridge", false), ("ptp", true), ("ptp", false)];
    let add = |(index, (plugin, masquerade)): (usize, (&str, bool))| {
        let subnets = [format!("10.{}.{index}.0/24", 100 + node.number), format!("fd00:{}:{index}::/64", node.number)];
        let ranges = subnets.each_ref().map(|subnet| json!([{"subnet": subnet}]));
        let ipam = json!({"ranges": ranges, "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]});
        let config = json!({"type": plugin, "bridge": format!("cni{index}"), "isGateway": true, "ipMasq": masquerade, "ipam": ipam});
        for server in servers.iter().filter(|server| !masquerade && server.number != node.number) {
            server.sh(&format!(
                "ip route add {} via {}; ip route add {} via {}",
                subnets[0], node.v4, subnets[1], node.v6
            ))?;
        }
        Ok((format!("a {plugin} pod with ipMasq {masquerade}"), add_pod(lab, node, config)?))
    };
    kinds.into_iter().enumerate().map(add).collect()
}

fn with_kube_proxy(cluster: &Cluster, mode: &str) -> Result<()> {
    let (lab, server) = (cluster.lab, &cluster.servers[0].host);
    let (node, backends) = (lab.node(mode)?, [server.address(), server.address6()]);
    // The node's uplink is a bridge too, and all bridges pass their packets through iptables, as kubeadm demands.
    node.sh(&format!("N4={} N6={}; {}", node.v4, node.v6, crate::shapes::BRIDGE.node))?;
    let _agent = lab.agent(&node, &[PACKET_VIP, PACKET_VIP6], &backends)?.flag("--dataplane=ebpf").started()?;
    let _kube_proxy = cluster.kube_proxy(&node, SERVICE, mode, &[])?;

    let mut clients = add_pods(lab, &node, &cluster.hosts())?;
    clients.push(("the host".into(), node.clone()));
    let mut held = Vec::new();
    for (name, client) in &clients {
        for to in [backends[0], backends[1], SERVICE, PACKET_VIP, PACKET_VIP6] {
            let mut connection = lab.connect(client, to).with_context(|| format!("{name} to {to}"))?;
            connection.get("/api/v1/namespaces").with_context(|| format!("{name} to {to}"))?;
            held.push(connection);
        }
    }
    check_all(&mut held)?;
    eventually("the pods' bridge to be hooked", || same(tc_programs(&node, "cni0")?, [1, 1]))?;
    let veths = node.sh("ip -br link show type veth | grep -o '^veth[0-9a-f]*'")?;
    same(veths.lines().map(|veth| tc_programs(&node, veth)).collect::<Result<Vec<_>>>()?, [[0, 0]; 4])
}

fn with_kube_proxy_in_its_iptables_and_nftables_modes(lab: &Lab) -> Result<()> {
    let cluster = Cluster::start(lab, 1, &[])?;
    in_parallel(&["iptables", "nftables"], |&mode| with_kube_proxy(&cluster, mode).context(mode)).map(drop)
}

fn in_vm_with_kube_proxy_in_its_ipvs_mode(lab: &Lab) -> Result<()> {
    with_kube_proxy(&Cluster::start(lab, 1, &[])?, "ipvs")
}

fn a_macvlan_pod_on_the_uplink_is_served_beside_the_host(lab: &Lab) -> Result<()> {
    let (server, node) = stand_in(lab)?;
    let agent = lab.agent(&node, &[PACKET_VIP], &[server.host.address()])?.flag("--dataplane=ebpf").started()?;
    let range = json!({"subnet": "192.0.2.0/24", "rangeStart": "192.0.2.200", "gateway": "192.0.2.1"});
    let ipam = json!({"ranges": [[range]], "routes": [{"dst": "0.0.0.0/0"}]});
    let pod = add_pod(lab, &node, json!({"type": "macvlan", "master": "eth0", "ipam": ipam}))?;
    lab.connect(&pod, SocketAddr::new(server.host.v4, PORT))?.check()?;
    // It bypasses the host's stack, but its frames still pass the uplink's hooks.
    StandIn::echo(&pod.enter(|| Ok(TcpStream::connect(PACKET_VIP)?))?, 4 << 20)?;
    agent.connect()?.check()
}
