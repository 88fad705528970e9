//! Making a VIP's connections reach the proxy, by an address on the node or by routing rules.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{IpAddr, SocketAddr},
};

use lb_core::vip::{Capture, Layout, SELF_TEST_PORTS};

use super::table::Shared;
use crate::{
    dataplane::worker::Scope,
    sys::{
        self,
        address::VipAddress,
        diag, network,
        rules::{self, Clients, Rule},
    },
};

/// Every route lookup on the node walks the rules, so only this many of the host's connections are kept by one each.
/// More are kept by their source address, which also keeps any new client that binds that address.
const MOST_HOST_EXCEPTIONS: usize = 256;

pub fn add_address(ip: IpAddr) -> io::Result<()> {
    if network::is_local(ip)? { Ok(()) } else { VipAddress { ip }.add(None) }
}

/// The rules of the VIPs that have any.
#[derive(Default)]
pub struct Rules {
    /// A VIP stays here after it has left the proxy, until the last of its connections has ended.
    vips: BTreeMap<SocketAddr, Diversion>,
    /// This is None until the kernel's rules have been compared with these.
    installed: Option<BTreeSet<Rule>>,
}

#[derive(Default)]
struct Diversion {
    /// These are the clients whose new connections go to the proxy.
    clients: Option<Clients>,
    bypass_ports: Option<u16>,
    /// The host had these connections on the packet dataplane when the VIP left it.
    earlier: BTreeSet<SocketAddr>,
}

/// The host's connections to a VIP that do not go to the proxy.
fn on_packet_dataplane(vip: SocketAddr) -> io::Result<BTreeSet<SocketAddr>> {
    let sockets = diag::connected_to(vip)?;
    let established = sockets.iter().filter(|socket| !socket.connecting && !socket.local.ip().is_loopback());
    Ok(established.map(|socket| socket.local).collect())
}

impl Rules {
    pub fn is_empty(&self) -> bool {
        self.vips.is_empty()
    }

    /// Takes the captures of a layout. A VIP that the proxy cannot listen on gets no rules.
    pub fn set_layout(&mut self, layout: &Layout, is_listening: impl Fn(SocketAddr) -> bool) -> io::Result<()> {
        let mut captured = BTreeSet::new();
        for entry in layout.iter().filter(|entry| is_listening(entry.address)) {
            let Capture::Rules { pods, bypass_ports } = entry.capture else { continue };
            let diversion = self.vips.entry(entry.address).or_default();
            if diversion.clients.is_none() {
                diversion.earlier = match on_packet_dataplane(entry.address) {
                    Err(error) if sys::is_shortage(&error) => return Err(error),
                    // Where sockets can never be listed, those connections are cut, and their clients find the proxy.
                    listed => listed.unwrap_or_default(),
                };
            }
            (diversion.clients, diversion.bypass_ports) =
                (Some(if pods { Clients::All } else { Clients::Host }), bypass_ports);
            captured.insert(entry.address);
        }
        for (_, diversion) in self.vips.iter_mut().filter(|(vip, _)| !captured.contains(vip)) {
            *diversion = Diversion::default();
        }
        // Somebody may have deleted one, so they are compared with the kernel's again.
        if !self.vips.is_empty() {
            self.installed = None;
        }
        Ok(())
    }

    /// Drops the exceptions for connections that have ended.
    pub fn forget_closed(&mut self, proxy: Option<&Shared>) {
        for (&vip, diversion) in self.vips.iter_mut().filter(|(_, diversion)| !diversion.earlier.is_empty()) {
            if let Ok(open) = on_packet_dataplane(vip) {
                diversion.earlier.retain(|client| open.contains(client));
            }
        }
        let has_connections = |vip| proxy.is_some_and(|proxy| proxy.table().clients(vip).next().is_some());
        self.vips.retain(|&vip, diversion| diversion.clients.is_some() || has_connections(vip));
    }

    fn wanted(&self, proxy: Option<&Shared>) -> BTreeSet<Rule> {
        let mut wanted = BTreeSet::new();
        for (&vip, diversion) in &self.vips {
            let mut to_proxy = Vec::from_iter(diversion.clients);
            to_proxy.push(Clients::From(rules::loopback(vip.ip())));
            if let Some(proxy) = proxy.filter(|_| diversion.clients != Some(Clients::All)) {
                to_proxy.extend(proxy.table().pod_clients(vip).into_iter().map(Clients::One));
            }
            let are_few = diversion.earlier.len() <= MOST_HOST_EXCEPTIONS;
            let exception =
                |&client: &SocketAddr| if are_few { Clients::One(client) } else { Clients::From(client.ip()) };
            let mut to_packet: Vec<_> = diversion.earlier.iter().map(exception).collect();
            to_packet.extend(
                diversion.bypass_ports.map(|first| Clients::Ports { first, last: first + SELF_TEST_PORTS - 1 }),
            );
            wanted.extend(to_proxy.into_iter().map(|clients| Rule { clients, vip, to_proxy: true }));
            wanted.extend(to_packet.into_iter().map(|clients| Rule { clients, vip, to_proxy: false }));
        }
        wanted
    }

    /// Brings the kernel's rules in line.
    pub fn install(&mut self, proxy: Option<&Shared>, scope: &Scope) -> io::Result<()> {
        // A pod may connect just before a general rule goes, and then gets its exception in the second round.
        for _ in 0..2 {
            let wanted = self.wanted(proxy);
            if self.installed.as_ref() != Some(&wanted) {
                self.installed = None;
                rules::reconcile(&wanted, |ip| scope.contains(ip))?;
                self.installed = Some(wanted);
            }
        }
        Ok(())
    }
}
