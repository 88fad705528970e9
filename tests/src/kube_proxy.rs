//! The `kubernetes` Service, as a real kube-proxy serves it.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result};
use serde_json::json;

use crate::{Agent, Cluster, Connection, Host, Lab, Process, User, eventually, require, same};

/// Without a kube-proxy nothing in the lab routes it, as on a node that is still joining.
pub const SERVICE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(198, 51, 100, 129)), 443);
/// This is the Service's address in a cluster from [`Cluster::start_in_ipv6`].
pub const SERVICE6: SocketAddr = SocketAddr::new(IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0x300, 0, 0, 0, 0, 1)), 443);

impl<'a> Cluster<'a> {
    pub fn start_in_ipv6(lab: &'a Lab, count: u8) -> Result<Self> {
        let mut cluster = Self::prepare(lab, count, &["--service-cluster-ip-range=2001:db8:300::/112"])?;
        cluster
            .servers
            .iter_mut()
            .for_each(|server| server.flags.push(format!("--advertise-address={}", server.host.v6)));
        cluster.started()
    }

    /// Starts kube-proxy on a node, and waits until `service` leads to every apiserver. It uses only the last of them itself.
    pub fn kube_proxy(&self, node: &Host, service: SocketAddr, mode: &str, flags: &[&str]) -> Result<Process> {
        let (lab, server) = (self.lab, &self.servers.last().context("no apiserver")?.host);
        node.sh("ip route replace default via 192.0.2.1; ip -6 route replace default via 2001:db8::1")?;
        let (address, pods) = if service.is_ipv4() { (node.v4, "10.0.0.0/8") } else { (node.v6, "fd00::/16") };
        self.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node.name}}))?;
        let status = json!({"status": {"addresses": [{"type": "InternalIP", "address": address}]}});
        self.kubectl(&format!("patch node {} --subresource=status --type=merge --patch={status}", node.name))?;

        let mut command = node.command("kube-proxy");
        command.args([format!("--proxy-mode={mode}"), format!("--hostname-override={}", node.name)]);
        command.args([format!("--bind-address={address}"), format!("--cluster-cidr={pods}")]).args(flags);
        // With zero, it leaves conntrack's settings alone. Some of them are the whole machine's.
        command.args(
            ["max-per-core", "tcp-timeout-established", "tcp-timeout-close-wait"].map(|f| format!("--conntrack-{f}=0")),
        );
        command.arg("--kubeconfig").arg(lab.kubeconfig(User::Admin, server.address())?);
        let process = lab.spawn(&format!("kube-proxy-{}", node.name), &mut command)?;
        self.connect_to_each(node, service).map(|_| process)
    }

    /// One connection through the Service to each apiserver, in their order.
    pub fn connect_to_each(&self, client: &Host, service: SocketAddr) -> Result<Vec<Connection>> {
        self.servers.iter().map(|server| self.lab.connect_until(client, service, &server.host)).collect()
    }
}

impl Lab {
    /// Connects until it reaches `server`.
    pub fn connect_until(&self, client: &Host, address: SocketAddr, server: &Host) -> Result<Connection> {
        eventually(&format!("{} to reach {} through {address}", client.name, server.name), || {
            let mut connection = self.connect_within(client, address, Duration::from_secs(5))?;
            same(connection.backend, server.number)?;
            connection.socket().set_read_timeout(Some(crate::DEADLINE))?;
            // An apiserver closes a connection that has never sent a request after half a minute.
            connection.check().map(|()| connection)
        })
    }
}

impl Agent<'_> {
    /// Waits for the Service's clients to be in a state, and gives the reason.
    pub fn wait_pods(&self, state: &str) -> Result<String> {
        eventually(&format!("the pods of {} to be {state}", self.host.name), || {
            let pods = self.json("status")?["pods"].take();
            require!(pods["state"] == state, "{pods}").map(|()| pods["reason"].as_str().unwrap_or_default().into())
        })
    }
}
