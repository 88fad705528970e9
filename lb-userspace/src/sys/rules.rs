//! Routing rules that send some of a VIP's connections to the proxy while others stay on the packet dataplane.
//!
//! They lead to a table of our own, in which the VIP counts as a local address.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use netlink_packet_core::{NLM_F_CREATE, NLM_F_DUMP, NLM_F_REPLACE};
use netlink_packet_route::{
    AddressFamily, IpProtocol, RouteNetlinkMessage as Message,
    route::{RouteAttribute, RouteHeader, RouteMessage, RouteScope, RouteType},
    rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange},
};

use super::{
    netlink::{execute, query},
    network::{ALREADY_GONE, LOOPBACK_INDEX, PROTOCOL, family, route_destination},
    tolerate,
};

pub const PROXY_TABLE: u32 = 6443;
/// A rule about particular clients comes before one about all of them. Both come before the rules that CNIs add.
const EXCEPTION_PRIORITY: u32 = 6;
const GENERAL_PRIORITY: u32 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Clients {
    One(SocketAddr),
    Ports { first: u16, last: u16 },
    From(IpAddr),
    Host,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    pub clients: Clients,
    pub vip: SocketAddr,
    /// Otherwise the rule leads to the main table, where the packet dataplane's route is.
    pub to_proxy: bool,
}

/// The source address that the table's route gives the host's connections to the proxy.
pub fn loopback(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}

impl Rule {
    fn message(&self) -> RuleMessage {
        let (mut message, ip, port) = (RuleMessage::default(), self.vip.ip(), self.vip.port());
        (message.header.family, message.header.dst_len) = family(ip);
        message.header.action = RuleAction::ToTable;
        let is_general = matches!(self.clients, Clients::Host | Clients::All);
        message.attributes = vec![
            RuleAttribute::Priority(if is_general { GENERAL_PRIORITY } else { EXCEPTION_PRIORITY }),
            RuleAttribute::Table(if self.to_proxy { PROXY_TABLE } else { RouteHeader::RT_TABLE_MAIN.into() }),
            RuleAttribute::Protocol(PROTOCOL),
            RuleAttribute::Destination(ip),
            RuleAttribute::IpProtocol(IpProtocol::Tcp),
            RuleAttribute::DestinationPortRange(RulePortRange { start: port, end: port }),
        ];
        let (source, ports) = match self.clients {
            Clients::One(client) => (Some(client.ip()), Some((client.port(), client.port()))),
            Clients::Ports { first, last } => (None, Some((first, last))),
            Clients::From(source) => (Some(source), None),
            Clients::Host | Clients::All => (None, None),
        };
        if let Some(source) = source {
            message.header.src_len = message.header.dst_len;
            message.attributes.push(RuleAttribute::Source(source));
        }
        if let Some((start, end)) = ports {
            message.attributes.push(RuleAttribute::SourcePortRange(RulePortRange { start, end }));
        }
        if self.clients == Clients::Host {
            message.attributes.push(RuleAttribute::Iifname("lo".into()));
        }
        message
    }

    pub fn is_ours(message: &RuleMessage) -> bool {
        message.attributes.contains(&RuleAttribute::Protocol(PROTOCOL))
    }

    fn parse(message: &RuleMessage) -> Option<Self> {
        let (mut ip, mut port, mut source, mut ports, mut host_only) = (None, None, None, None, false);
        for attribute in &message.attributes {
            match attribute {
                RuleAttribute::Destination(address) => ip = Some(*address),
                RuleAttribute::DestinationPortRange(range) => port = Some(range.start),
                RuleAttribute::Source(address) => source = Some(*address),
                RuleAttribute::SourcePortRange(range) => ports = Some((range.start, range.end)),
                RuleAttribute::Iifname(_) => host_only = true,
                _ => {}
            }
        }
        let clients = match (source, ports) {
            (Some(ip), Some((port, _))) => Clients::One(SocketAddr::new(ip, port)),
            (None, Some((first, last))) => Clients::Ports { first, last },
            (Some(ip), None) => Clients::From(ip),
            (None, None) if host_only => Clients::Host,
            (None, None) => Clients::All,
        };
        let to_proxy = message.attributes.contains(&RuleAttribute::Table(PROXY_TABLE));
        Self::is_ours(message).then_some(Self { clients, vip: SocketAddr::new(ip?, port?), to_proxy })
    }

    fn all() -> io::Result<BTreeSet<Self>> {
        let is_for_proxy = |message: &&RuleMessage| {
            let has = |priority| message.attributes.contains(&RuleAttribute::Priority(priority));
            has(EXCEPTION_PRIORITY) || has(GENERAL_PRIORITY)
        };
        Ok(ours()?.iter().filter(is_for_proxy).filter_map(Self::parse).collect())
    }
}

/// Every rule that has our mark, whatever it is for.
pub(super) fn ours() -> io::Result<Vec<RuleMessage>> {
    Ok(every_rule()?.into_iter().filter(Rule::is_ours).collect())
}

/// The prefixes that other programs' rules route by their source, each as an address and a length.
pub fn source_prefixes() -> io::Result<BTreeSet<(IpAddr, u8)>> {
    let prefix = |rule: &RuleMessage| {
        let source = |attribute: &_| if let &RuleAttribute::Source(ip) = attribute { Some(ip) } else { None };
        Some((rule.attributes.iter().find_map(source)?, rule.header.src_len))
    };
    Ok(every_rule()?.iter().filter(|rule| !Rule::is_ours(rule)).filter_map(prefix).collect())
}

fn every_rule() -> io::Result<Vec<RuleMessage>> {
    let mut rules = Vec::new();
    for family in [AddressFamily::Inet, AddressFamily::Inet6] {
        let mut message = RuleMessage::default();
        message.header.family = family;
        let replies = match query(Message::GetRule(message), NLM_F_DUMP) {
            // A kernel without policy routing for this family has no rules of ours either.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAFNOSUPPORT | libc::EOPNOTSUPP)) => continue,
            replies => replies?,
        };
        let rule = |reply| if let Message::NewRule(rule) = reply { Some(rule) } else { None };
        rules.extend(replies.into_iter().filter_map(rule));
    }
    Ok(rules)
}

fn local_route(vip: IpAddr) -> RouteMessage {
    let mut message = RouteMessage::default();
    (message.header.address_family, message.header.destination_prefix_length) = family(vip);
    message.header.protocol = PROTOCOL;
    message.header.kind = RouteType::Local;
    message.header.scope = RouteScope::Host;
    message.attributes = vec![
        RouteAttribute::Table(PROXY_TABLE),
        RouteAttribute::Destination(vip.into()),
        RouteAttribute::Oif(LOOPBACK_INDEX),
        RouteAttribute::PrefSource(loopback(vip).into()),
    ];
    message
}

fn local_routes() -> io::Result<BTreeSet<IpAddr>> {
    let mut message = RouteMessage::default();
    message.header.protocol = PROTOCOL;
    let parse = |reply| {
        let Message::NewRoute(route) = reply else { return None };
        let is_ours =
            route.header.protocol == PROTOCOL && route.attributes.contains(&RouteAttribute::Table(PROXY_TABLE));
        route_destination(&route).filter(|_| is_ours)
    };
    Ok(query(Message::GetRoute(message), NLM_F_DUMP)?.into_iter().filter_map(parse).collect())
}

/// Makes our rules about the addresses that `in_scope` accepts be exactly `wanted`. Returns how many things it changed.
pub fn reconcile(wanted: &BTreeSet<Rule>, in_scope: impl Fn(IpAddr) -> bool) -> io::Result<usize> {
    let (present, present_routes) = (Rule::all()?, local_routes()?);
    let routes: BTreeSet<_> = wanted.iter().map(|rule| rule.vip.ip()).collect();
    let mut changes = 0;
    for &vip in routes.difference(&present_routes) {
        execute(Message::NewRoute(local_route(vip)), NLM_F_CREATE | NLM_F_REPLACE)?;
        changes += 1;
    }
    // Exceptions sort first, so they are added before a general rule and removed after it. The kernel takes an absent
    // selector for a wildcard when it looks for a duplicate, so it must not be asked to refuse one.
    for rule in wanted.difference(&present) {
        execute(Message::NewRule(rule.message()), NLM_F_CREATE)?;
        changes += 1;
    }
    for rule in present.iter().rev().filter(|rule| !wanted.contains(rule) && in_scope(rule.vip.ip())) {
        tolerate(execute(Message::DelRule(rule.message()), 0), ALREADY_GONE)?;
        changes += 1;
    }
    for &vip in present_routes.difference(&routes).filter(|&&vip| in_scope(vip)) {
        tolerate(execute(Message::DelRoute(local_route(vip)), 0), ALREADY_GONE)?;
        changes += 1;
    }
    Ok(changes)
}
