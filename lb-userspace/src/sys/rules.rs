//! The node's routing rules.

use std::{collections::BTreeSet, io, net::IpAddr};

use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    rule::{RuleAttribute, RuleMessage},
};

use super::{netlink::query, network::PROTOCOL};

pub fn is_ours(rule: &RuleMessage) -> bool {
    rule.attributes.contains(&RuleAttribute::Protocol(PROTOCOL))
}

/// Every rule that has our mark.
pub(super) fn ours() -> io::Result<Vec<RuleMessage>> {
    Ok(every_rule()?.into_iter().filter(is_ours).collect())
}

/// The prefixes that other programs' rules route by their source, each as an address and a length.
pub fn source_prefixes() -> io::Result<BTreeSet<(IpAddr, u8)>> {
    let prefix = |rule: &RuleMessage| {
        let source = |attribute: &_| if let &RuleAttribute::Source(ip) = attribute { Some(ip) } else { None };
        Some((rule.attributes.iter().find_map(source)?, rule.header.src_len))
    };
    Ok(every_rule()?.iter().filter(|rule| !is_ours(rule)).filter_map(prefix).collect())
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
