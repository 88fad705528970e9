//! Changes to one table of nftables. The kernel makes all of a transaction's, or none.

mod rule;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE};
pub use netlink_packet_netfilter::nftables::InetHookNumber as Hook;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterProtoFamily,
    nftables::{
        self, ChainAttribute, ChainMessage, DataAttribute, ListAttribute, NfTablesMessage as Message, RuleAttribute,
        RuleMessage, SetAttribute, SetElementAttribute, SetElementList, SetElementMessage, SetFlags, SetMessage,
        TableAttribute, TableMessage,
    },
    none::ControlMessage,
};

pub use self::rule::Rule;
use super::netlink::Connection;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    Ipv4,
    Ipv6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::Ipv4, Self::Ipv6];

    pub fn of(address: SocketAddr) -> Self {
        if address.is_ipv4() { Self::Ipv4 } else { Self::Ipv6 }
    }

    fn address_len(self) -> u32 {
        if self == Self::Ipv4 { 4 } else { 16 }
    }
}

impl From<Family> for NetfilterProtoFamily {
    fn from(family: Family) -> Self {
        if family == Family::Ipv4 { Self::IPv4 } else { Self::IPv6 }
    }
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

/// Where a base chain runs.
pub enum Attachment {
    Filter(Hook, i32),
    Nat(Hook, i32),
}

#[derive(Clone, Copy)]
pub struct Table {
    pub family: Family,
    pub name: &'static str,
}

impl Table {
    fn wrap(self, message: Message) -> NetfilterMessage {
        NetfilterMessage::new(NetfilterHeader::new(self.family.into(), 0, 0), message)
    }

    fn message(self) -> TableMessage {
        TableMessage { attributes: vec![TableAttribute::Name(self.name.into())] }
    }

    pub fn exists(self, netfilter: &Connection) -> bool {
        netfilter.request(self.wrap(Message::GetTable(self.message())), 0, drop).is_ok()
    }

    pub fn change(self) -> Transaction {
        Transaction { table: self, messages: Vec::new() }
    }
}

pub struct Transaction {
    table: Table,
    messages: Vec<(NetfilterMessage, u16)>,
}

impl Transaction {
    fn push(&mut self, message: Message, flags: u16) {
        self.messages.push((self.table.wrap(message), flags));
    }

    pub fn add_table(&mut self) {
        self.push(Message::NewTable(self.table.message()), NLM_F_CREATE);
    }

    /// Adding it first keeps this from failing where there is none.
    pub fn delete_table(&mut self) {
        self.add_table();
        self.push(Message::DeleteTable(self.table.message()), 0);
    }

    pub fn add_chain(&mut self, name: &str, attachment: Option<Attachment>) {
        let mut attributes = vec![ChainAttribute::Table(self.table.name.into()), ChainAttribute::Name(name.into())];
        if let Some(attachment) = attachment {
            let (kind, hook, priority) = match attachment {
                Attachment::Filter(hook, priority) => ("filter", hook, priority),
                Attachment::Nat(hook, priority) => ("nat", hook, priority),
            };
            let hook = vec![nftables::Hook::Number(hook.into()), nftables::Hook::Priority(priority as u32)];
            attributes.extend([ChainAttribute::Type(kind.into()), ChainAttribute::Hook(hook)]);
        }
        self.push(Message::NewChain(ChainMessage { attributes }), NLM_F_CREATE);
    }

    /// Replaces all of a chain's rules.
    pub fn set_rules(&mut self, chain: &str, rules: impl IntoIterator<Item = Rule>) {
        let place = vec![RuleAttribute::Table(self.table.name.into()), RuleAttribute::Chain(chain.into())];
        self.push(Message::DeleteRule(RuleMessage { attributes: place.clone() }), 0);
        for rule in rules {
            let mut attributes = place.clone();
            attributes.push(RuleAttribute::Expressions(rule.expressions.into_iter().map(Into::into).collect()));
            self.push(Message::NewRule(RuleMessage { attributes }), NLM_F_CREATE | NLM_F_APPEND);
        }
    }

    /// Adds a set of addresses. With a timeout, its elements come from rules, and expire.
    pub fn add_set(&mut self, name: &str, timeout: Option<Duration>) {
        // These are `nft`'s numbers for the two types of address, by which it prints them.
        let key_type = if self.table.family == Family::Ipv4 { 7 } else { 8 };
        let mut attributes = vec![
            SetAttribute::Table(self.table.name.into()),
            SetAttribute::Name(name.into()),
            SetAttribute::Id(self.messages.len() as u32),
            SetAttribute::KeyType(key_type),
            SetAttribute::KeyLen(self.table.family.address_len()),
        ];
        if let Some(timeout) = timeout {
            attributes.extend([
                SetAttribute::Flags(SetFlags::Timeout | SetFlags::Eval),
                SetAttribute::Timeout(timeout.as_millis() as u64),
            ]);
        }
        self.push(Message::NewSet(SetMessage { attributes }), NLM_F_CREATE);
    }

    /// Replaces all of a set's elements.
    pub fn set_elements(&mut self, set: &str, addresses: impl Iterator<Item = IpAddr>) {
        let mut attributes = vec![SetElementList::Table(self.table.name.into()), SetElementList::Set(set.into())];
        self.push(Message::DeleteSetElement(SetElementMessage { attributes: attributes.clone() }), 0);
        let element = |ip| ListAttribute::Element(vec![SetElementAttribute::Key(DataAttribute::Value(octets(ip)))]);
        let elements: Vec<_> = addresses.map(element).collect();
        if !elements.is_empty() {
            attributes.push(SetElementList::Elements(elements));
            self.push(Message::NewSetElement(SetElementMessage { attributes }), NLM_F_CREATE);
        }
    }

    pub fn commit(self, netfilter: &Connection) -> io::Result<()> {
        let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, libc::NFNL_SUBSYS_NFTABLES as u16);
        let [begin, end] = [ControlMessage::BatchBegin, ControlMessage::BatchEnd]
            .map(|it| (NetfilterMessage::new(header.clone(), it), 0));
        netfilter.send_all([begin].into_iter().chain(self.messages).chain([end]))
    }
}
