//! Asks netfilter's rules what they would do with a client, by sending one SYN and reading conntrack.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use lb_core::frontends::netfilter::Plan;
use netlink_sys::protocols::NETLINK_NETFILTER;
use socket2::{Domain, Socket, Type};

use super::rules;
use crate::{
    dataplane::inject::{self, Injector, Segment},
    probe::syn,
    sys::{
        conntrack::{self, Conntrack, Entry},
        link,
        netlink::Connection,
        network, tolerate,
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
const NO_CONNTRACK: &str =
    "cannot read conntrack, which needs the capability NET_ADMIN and the module nf_conntrack_netlink";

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
    pub nftables: Connection,
}

impl Trial {
    pub fn new() -> Result<Self> {
        Ok(Self {
            conntrack: Conntrack::open().context("cannot open a netfilter socket")?,
            injector: Injector::default(),
            nftables: Connection::open(NETLINK_NETFILTER)?,
        })
    }

    /// Returns None if the SYN was dropped, or found no route.
    fn attempt(&mut self, client: IpAddr, service: SocketAddr) -> Result<Option<Entry>> {
        // No client connects from such a port, so the SYN cannot meet a real connection.
        let client = SocketAddr::new(client, fastrand::u16(1..512));
        // A SYN that nothing translates stays on the node.
        match self.injector.send_toward(rules::loopback(service), client, service, Segment::Syn) {
            Err(error) if inject::was_dropped(&error) || !inject::is_forbidden(&error) => return Ok(None),
            result => result?,
        }
        let entry = self.conntrack.get(client, service).context(NO_CONNTRACK)?;
        self.conntrack.delete(client, service)?;
        Ok(entry)
    }

    pub fn is_translated(&mut self, plan: &Plan) -> Result<bool> {
        // Where conntrack is in use, it has at least the agent's own probes.
        if conntrack::count().unwrap_or(0) == 0 {
            return Ok(false);
        }
        let path = plan.good.iter().chain([&plan.address]).find_map(|to| network::path(to.ip(), None).ok()?);
        let client = path.context("there is no route to the Service or its backends")?.source;
        for _ in 0..ATTEMPTS {
            match self.attempt(client, plan.address)?.map(|entry| entry.server) {
                Some(server) if plan.backends.contains(&server) => return Ok(true),
                Some(server) if server == plan.address => break,
                _ => {}
            }
        }
        Ok(false)
    }

    /// Whether the client is masqueraded on its way to another node, or None if that did not show.
    pub fn is_masqueraded(&mut self, client: IpAddr, plan: &Plan) -> Option<bool> {
        let leaves = |entry: &Entry| plan.backends.contains(&entry.server) && Some(entry.server) != plan.own;
        let entry = (0..ATTEMPTS).find_map(|_| self.attempt(client, plan.address).ok()?.filter(leaves))?;
        Some(entry.source != entry.client)
    }

    /// Begins an ordinary connect, which our own rules must take.
    pub fn check_endpoint(&mut self, plan: &Plan) -> Result<()> {
        let socket = Socket::new(Domain::for_address(plan.address), Type::STREAM.nonblocking(), None)?;
        syn::never_finish_handshake(&socket)?;
        tolerate(socket.connect(&plan.address.into()), &[libc::EINPROGRESS]).context("cannot connect to it")?;
        let client = socket.local_addr()?.as_socket().context("the socket has no address")?;
        let server = self.conntrack.get(client, plan.address).context(NO_CONNTRACK)?.map(|entry| entry.server);
        ensure!(
            server.is_some_and(|server| plan.good.contains(&server)),
            "another's rule takes its connections before ours"
        );
        Ok(())
    }
}
