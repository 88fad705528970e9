//! Asks kube-proxy's rules what they would do with a client, by sending one SYN in its name and reading conntrack.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use lb_core::frontends::service::ServicePlan;

use super::rules;
use crate::{
    dataplane::inject::{self, Injector, Segment},
    sys::{
        conntrack::{self, Conntrack, Entry},
        link, network,
    },
};

/// Each of these interfaces belongs to a CNI that translates Services for pods by itself.
const TRANSLATING_CNIS: [(&str, &str); 5] = [
    ("cilium_host", "Cilium"),
    ("bpfin.cali", "Calico's eBPF mode"),
    ("ovn-k8s-mp0", "OVN-Kubernetes"),
    ("ovn0", "Kube-OVN"),
    ("antrea-gw0", "Antrea"),
];
/// kube-proxy chooses at random, and a firewall or a missing route may stop the SYN on its way to some backends.
const ATTEMPTS: usize = 16;

pub fn translating_cni() -> Result<Option<&'static str>> {
    for (interface, name) in TRANSLATING_CNIS {
        if link::exists(interface).context("cannot look for the CNI's interfaces")? {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

pub struct Trial {
    conntrack: Conntrack,
    pub injector: Injector,
}

impl Trial {
    pub fn new() -> Result<Self> {
        Ok(Self {
            conntrack: Conntrack::open().context("cannot open a netfilter socket")?,
            injector: Injector::default(),
        })
    }

    /// Returns None if the SYN was dropped.
    fn attempt(&mut self, client: IpAddr, service: SocketAddr) -> Result<Option<Entry>> {
        // No client connects from such a port, so the SYN cannot meet a real connection.
        let client = SocketAddr::new(client, fastrand::u16(1..512));
        // A SYN that nothing translates stays on the node.
        match self.injector.send_toward(rules::heartbeat_address(service).ip(), client, service, Segment::Syn) {
            Err(error) if inject::was_dropped(&error) => return Ok(None),
            result => result?,
        }
        let entry = self.conntrack.get(client, service).context(
            "cannot read conntrack, which needs the capability NET_ADMIN and the module nf_conntrack_netlink",
        )?;
        self.conntrack.delete(client, service)?;
        Ok(entry)
    }

    pub fn is_translated(&mut self, plan: &ServicePlan) -> Result<bool> {
        // Where conntrack is in use, it has at least the agent's own probes.
        if conntrack::count().unwrap_or(0) == 0 {
            return Ok(false);
        }
        let path = plan.good.iter().chain([&plan.address]).find_map(|to| network::path(to.ip(), None).ok()?);
        let client = path.context("there is no route to the Service or its backends")?.source;
        for _ in 0..ATTEMPTS {
            if let Some(entry) = self.attempt(client, plan.address)? {
                return Ok(entry.server != plan.address);
            }
        }
        Ok(false)
    }

    /// Whether the client is masqueraded on its way to another node, or None if that did not show.
    pub fn is_masqueraded(&mut self, client: IpAddr, plan: &ServicePlan) -> Result<Option<bool>> {
        for _ in 0..ATTEMPTS {
            let leaves = |entry: &Entry| entry.server != plan.address && Some(entry.server) != plan.own;
            if let Some(entry) = self.attempt(client, plan.address)?.filter(leaves) {
                return Ok(Some(entry.source != entry.client));
            }
        }
        Ok(None)
    }
}
