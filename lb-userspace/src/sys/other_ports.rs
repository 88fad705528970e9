//! Routing that separates a masqueraded floating VIP's own port from ping and from its other ports.
//!
//! The VIP's port must go on to the packet dataplane's route, and so the address cannot simply be local.
//! Rules send everything else to [`TABLE`], in which the address is local on its holder and behind the holder on
//! the other nodes. IPv4 replies only from an address that is on an interface, so there a `throw` route hides the entry
//! that the kernel then makes in its local table. That also hides a Service's address on `kube-ipvs0`.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, SocketAddr},
};

use netlink_packet_core::NLM_F_CREATE;
use netlink_packet_route::{
    IpProtocol, RouteNetlinkMessage as Message,
    rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange},
};

use super::{
    netlink::execute,
    network::{ALREADY_GONE, MAIN_TABLE, PROTOCOL, family},
    rules,
    tables::{LOCAL_TABLE, TableRoute, Target},
    tolerate,
};

pub const TABLE: u32 = 6444;
/// This takes the main table's place for the packet dataplane's route, where the node's BGP speaker would announce that.
pub const PRIVATE_TABLE: u32 = 6445;
const EXCEPTION_PRIORITY: u32 = 8;
const GENERAL_PRIORITY: u32 = 9;
const LAST_PRIORITY: u32 = 10;
/// A lookup without a port matches no rule. So ARP and the agent's own lookups never find the address local.
const EVERY_PORT: (u16, u16) = (1, 65_534);

/// Exceptions sort first, so they are added before the general rules and removed after them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rule {
    priority: u32,
    vip: IpAddr,
    table: u32,
    /// Zero stands for every protocol.
    protocol: u8,
    from_ports: Option<(u16, u16)>,
    to_ports: Option<(u16, u16)>,
}

impl Rule {
    fn all_for(vip: SocketAddr, table: u32, backends: &[SocketAddr]) -> Vec<Self> {
        let (tcp, udp) = (IpProtocol::Tcp.into(), IpProtocol::Udp.into());
        // A route lookup has an ICMP message's type and code in the place of the destination port.
        let (icmp, too_big) =
            if vip.is_ipv4() { (libc::IPPROTO_ICMP as u8, 0x0304) } else { (libc::IPPROTO_ICMPV6 as u8, 0x0200) };
        let general = |protocol, to_ports| Self {
            priority: GENERAL_PRIORITY,
            vip: vip.ip(),
            table: TABLE,
            protocol,
            from_ports: None,
            to_ports,
        };
        let exception =
            |protocol, port| Self { priority: EXCEPTION_PRIORITY, table, ..general(protocol, Some((port, port))) };
        let mut rules = vec![general(tcp, Some(EVERY_PORT)), general(udp, Some(EVERY_PORT)), general(icmp, None)];
        rules.extend([exception(tcp, vip.port()), exception(icmp, too_big)]);
        // This node's own apiserver sends its replies to the VIP.
        let replies = |port| Self { from_ports: Some((port, port)), to_ports: None, ..exception(tcp, port) };
        rules.extend(backends.iter().map(|backend| replies(backend.port())));
        rules.extend((table != MAIN_TABLE).then_some(Self { priority: LAST_PRIORITY, table, ..general(0, None) }));
        // No rule can name the last port, and none needs an exception for it.
        rules.retain(|rule| [rule.from_ports, rule.to_ports].into_iter().flatten().all(|(_, last)| last < u16::MAX));
        rules
    }

    fn message(&self) -> RuleMessage {
        let mut message = RuleMessage::default();
        (message.header.family, message.header.dst_len) = family(self.vip);
        message.header.action = RuleAction::ToTable;
        message.attributes = vec![
            RuleAttribute::Priority(self.priority),
            RuleAttribute::Table(self.table),
            RuleAttribute::Protocol(PROTOCOL),
            RuleAttribute::Destination(self.vip),
            RuleAttribute::IpProtocol(self.protocol.into()),
        ];
        let range = |(start, end)| RulePortRange { start, end };
        message.attributes.extend(self.from_ports.map(range).map(RuleAttribute::SourcePortRange));
        message.attributes.extend(self.to_ports.map(range).map(RuleAttribute::DestinationPortRange));
        message
    }

    fn parse(message: &RuleMessage) -> Option<Self> {
        let (mut priority, mut vip, mut protocol, mut from_ports, mut to_ports) = (0, None, 0, None, None);
        let mut table = 0;
        for attribute in &message.attributes {
            match attribute {
                RuleAttribute::Table(value) => table = *value,
                RuleAttribute::Priority(value) => priority = *value,
                RuleAttribute::Destination(ip) => vip = Some(*ip),
                RuleAttribute::IpProtocol(value) => protocol = (*value).into(),
                RuleAttribute::SourcePortRange(range) => from_ports = Some((range.start, range.end)),
                RuleAttribute::DestinationPortRange(range) => to_ports = Some((range.start, range.end)),
                _ => {}
            }
        }
        Some(Self { priority, vip: vip?, table, protocol, from_ports, to_ports })
    }
}

/// Sets this up for `vips`, each with the table that has its packet route, and takes it away from the other addresses that
/// `in_scope` accepts. Returns how many things it changed.
pub fn reconcile(
    vips: &[(SocketAddr, u32)],
    backends: &[SocketAddr],
    in_scope: impl Fn(IpAddr) -> bool,
) -> io::Result<usize> {
    let wanted: BTreeSet<_> = vips.iter().flat_map(|&(vip, table)| Rule::all_for(vip, table, backends)).collect();
    let ours = rules::ours()?;
    let mut present: Vec<_> = ours.into_iter().filter_map(|message| Some((Rule::parse(&message)?, message))).collect();
    present.sort_by_key(|&(rule, _)| rule);
    let throw = |vip: &SocketAddr| TableRoute { table: LOCAL_TABLE, vip: vip.ip(), target: Target::Throw, metric: 0 };
    let wanted_throws: Vec<_> = vips.iter().map(|(vip, _)| vip).filter(|vip| vip.is_ipv4()).map(throw).collect();
    let present_throws = throws()?;
    let mut changes = 0;
    for rule in wanted.iter().filter(|rule| present.iter().all(|(known, _)| known != *rule)) {
        execute(Message::NewRule(rule.message()), NLM_F_CREATE)?;
        changes += 1;
    }
    for route in wanted_throws.iter().filter(|route| !present_throws.contains(route)) {
        route.add()?;
        changes += 1;
    }
    for route in present_throws.iter().filter(|route| !wanted_throws.contains(route) && in_scope(route.vip)) {
        route.remove()?;
        changes += 1;
    }
    for (_, message) in present.into_iter().rev().filter(|(rule, _)| !wanted.contains(rule) && in_scope(rule.vip)) {
        tolerate(execute(Message::DelRule(message), 0), ALREADY_GONE)?;
        changes += 1;
    }
    Ok(changes)
}

fn throws() -> io::Result<Vec<TableRoute>> {
    Ok(TableRoute::list(Some(LOCAL_TABLE))?.into_iter().filter(|route| route.target == Target::Throw).collect())
}

/// Whether an IPv4 address can be put on the node without becoming local.
pub fn is_hidden(ip: IpAddr) -> io::Result<bool> {
    Ok(throws()?.iter().any(|route| route.vip == ip))
}
