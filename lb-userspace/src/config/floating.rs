//! The floating VIP's settings.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use super::{
    bgp::{self, BgpPeer},
    distinct, name_of, values,
};
use crate::sys::{other_ports, tables};

const ROUTE_TABLE: u32 = 198;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Forward {
    /// Always pass the holder's firewall: as `local` where that can serve, and otherwise through the proxy
    #[default]
    Auto,
    /// Spread clients over all ready apiservers, past the holder's firewall
    Masquerade,
    /// Leave them to the holder's own apiserver, which sees their addresses
    Local,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Announce {
    /// One node holds it, and answers ARP or NDP
    #[default]
    L2,
    /// Every node that can serve it announces it to its BGP peers
    Bgp,
    /// Every node that can serve it puts it in a kernel table, for its own BGP speaker
    Route,
}

/// The whole value of `--floating-vip`, so that a repeated flag replaces it.
#[derive(Clone, Debug)]
struct Addresses(Vec<SocketAddr>);

fn addresses(text: &str) -> Result<Addresses, String> {
    let vips = text.split(',').map(values::floating_vip).collect::<Result<Vec<_>, _>>()?;
    match vips[..] {
        [_] => Ok(Addresses(vips)),
        [first, second] if first.is_ipv4() == second.is_ipv4() => Err("expected one address of each family".into()),
        [first, second] if first.port() != second.port() => Err("expected the same port for both addresses".into()),
        [_, _] => Ok(Addresses(vips)),
        _ => Err("expected at most one address of each family".into()),
    }
}

fn route_table(text: &str) -> Result<u32, String> {
    let taken = [0, tables::LOCAL_TABLE, other_ports::TABLE, other_ports::PRIVATE_TABLE];
    let table = text.trim().parse().ok().filter(|table| !taken.contains(table));
    table.ok_or_else(|| format!("expected the number of a routing table, other than {taken:?}"))
}

#[derive(Args, Clone, Debug, Default)]
pub struct FloatingFlags {
    /// An address for clients off the node, which the control-plane nodes share; or one of each family, with a comma
    #[arg(long, env = "APISERVER_LB_FLOATING_VIP", value_name = "ADDR:PORT", value_parser = addresses)]
    floating_vip: Option<Addresses>,
    /// What a node does with connections to the floating VIP [default: auto]
    #[arg(long, env = "APISERVER_LB_FORWARD", ignore_case = true)]
    forward: Option<Forward>,
    /// How the network learns where the floating VIP is [default: l2]
    #[arg(long, env = "APISERVER_LB_ANNOUNCE", ignore_case = true)]
    announce: Option<Announce>,
    /// This node's AS number
    #[arg(long, env = "APISERVER_LB_BGP_ASN", value_name = "N", value_parser = bgp::asn)]
    bgp_asn: Option<u32>,
    /// This node's BGP identifier [default: made from the session's address]
    #[arg(long, env = "APISERVER_LB_BGP_ROUTER_ID", value_name = "ADDR", value_parser = bgp::router_id)]
    bgp_router_id: Option<Ipv4Addr>,
    /// A router, as ADDR[:PORT],asn=N[,password-file=FILE][,source=ADDR][,multihop]; repeatable, or with semicolons
    #[arg(long, env = "APISERVER_LB_BGP_PEER", value_name = "PEER", value_delimiter = ';', value_parser = bgp::PeerParser)]
    pub(super) bgp_peer: Vec<BgpPeer>,
    /// The routing table for `--announce route` [default: 198]
    #[arg(long, env = "APISERVER_LB_ROUTE_TABLE", value_name = "N", value_parser = route_table)]
    route_table: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FloatingConfig {
    /// This is empty when there is no floating VIP. With `l2`, the election is held on the first.
    pub vips: Vec<SocketAddr>,
    pub forward: Forward,
    pub announce: Announce,
    pub bgp_asn: Option<u32>,
    pub bgp_router_id: Option<Ipv4Addr>,
    pub bgp_peers: Vec<BgpPeer>,
    pub route_table: u32,
}

impl FloatingConfig {
    pub(super) fn merge(flags: FloatingFlags, file: FloatingFlags) -> Self {
        Self {
            vips: flags.floating_vip.or(file.floating_vip).map(|Addresses(vips)| vips).unwrap_or_default(),
            forward: flags.forward.or(file.forward).unwrap_or_default(),
            announce: flags.announce.or(file.announce).unwrap_or_default(),
            bgp_asn: flags.bgp_asn.or(file.bgp_asn),
            bgp_router_id: flags.bgp_router_id.or(file.bgp_router_id),
            bgp_peers: distinct(flags.bgp_peer, file.bgp_peer),
            route_table: flags.route_table.or(file.route_table).unwrap_or(ROUTE_TABLE),
        }
    }

    pub fn ips(&self) -> Vec<IpAddr> {
        self.vips.iter().map(SocketAddr::ip).collect()
    }

    pub fn has_election(&self) -> bool {
        !self.vips.is_empty() && self.announce == Announce::L2
    }

    /// The addresses whose connections the packet dataplane is meant to take.
    pub fn masqueraded(&self) -> &[SocketAddr] {
        if self.forward == Forward::Masquerade { &self.vips } else { &[] }
    }

    pub(super) fn check(&self) -> Result<()> {
        let announce = name_of(&self.announce);
        ensure!(self.announce == Announce::L2 || !self.vips.is_empty(), "--announce {announce} needs --floating-vip");
        ensure!(
            self.announce == Announce::Route || self.route_table == ROUTE_TABLE,
            "--route-table needs --announce route"
        );
        if self.announce != Announce::Bgp {
            let has_bgp = self.bgp_asn.is_some() || self.bgp_router_id.is_some() || !self.bgp_peers.is_empty();
            ensure!(!has_bgp, "--bgp-asn, --bgp-router-id and --bgp-peer need --announce bgp");
            return Ok(());
        }
        ensure!(self.bgp_asn.is_some(), "--announce bgp needs --bgp-asn, which is this node's AS number");
        ensure!(!self.bgp_peers.is_empty(), "--announce bgp needs a --bgp-peer, such as 192.0.2.1,asn=64500");
        for (index, peer) in self.bgp_peers.iter().enumerate() {
            let is_same = |other: &BgpPeer| (other.address, other.source) == (peer.address, peer.source);
            if self.bgp_peers[..index].iter().any(is_same) {
                bail!("--bgp-peer names {} twice: a router takes one session from each source", peer.address);
            }
            if self.ips().into_iter().any(|vip| vip == peer.address.ip() || Some(vip) == peer.source) {
                bail!("invalid value '{peer}' for '--bgp-peer': expected addresses other than the floating VIP");
            }
        }
        Ok(())
    }
}
