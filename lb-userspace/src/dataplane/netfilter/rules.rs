//! Our table. For the Service, most of it only watches. Whatever steers matches only while the dialled address is in the
//! set `attended`, which it leaves by itself when the heartbeats stop.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use lb_common::DIRECT_PRIORITY;
use lb_core::frontends::netfilter::{Plan, STEERING_LIFETIME, Target};

use crate::sys::nftables::{
    Attachment::{self, Filter, Nat},
    Family, Hook, Rule, Table, Transaction,
};

pub const LOG_GROUP: u16 = 6443;
/// Each prefix in the log is one of these words, and then the dialled address.
pub const FROM_CLIENT: &str = "client";
pub const FROM_BACKEND: &str = "backend";
pub const HEARTBEAT: &str = "heartbeat";

const ATTENDED: &str = "attended";
const CLIENTS: &str = "clients";
const MASQUERADED: &str = "masqueraded";

/// This is ahead of conntrack and of other tables' raw chains.
pub const BEFORE_RAW: i32 = -310;
/// kube-proxy translates at -100, and masquerades at 100.
const BEFORE_DNAT: i32 = -110;
const AFTER_DNAT: i32 = -99;
const AFTER_SNAT: i32 = 110;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Chain {
    Injected,
    Watch,
    WatchArriving,
    WatchLocal,
    Steer,
    SteerArriving,
    SteerLocal,
    SteerSource,
}

/// At the two places that watch, a segment has the client's own address and the backend's, in both directions.
const CHAINS: [(Chain, &str, Option<Attachment>); 8] = [
    (Chain::Injected, "injected", Some(Filter(Hook::LocalOut, BEFORE_RAW))),
    (Chain::Watch, WATCH, None),
    (Chain::WatchArriving, "watch-arriving", Some(Filter(Hook::PreRouting, AFTER_DNAT))),
    (Chain::WatchLocal, "watch-local", Some(Filter(Hook::LocalOut, AFTER_DNAT))),
    (Chain::Steer, STEER, None),
    (Chain::SteerArriving, "steer-arriving", Some(Nat(Hook::PreRouting, BEFORE_DNAT))),
    (Chain::SteerLocal, "steer-local", Some(Nat(Hook::LocalOut, BEFORE_DNAT))),
    (Chain::SteerSource, "steer-source", Some(Nat(Hook::PostRouting, AFTER_SNAT))),
];
const WATCH: &str = "watch";
const STEER: &str = "steer";

pub fn table(family: Family) -> Table {
    Table { family, name: "apiserver-lb" }
}

pub fn loopback(of_family: SocketAddr) -> IpAddr {
    if of_family.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}

/// The segments that the agent sends in an address's name belong to no connection that conntrack knows.
pub fn injected(address: SocketAddr) -> Rule {
    Rule::new(Family::of(address)).priority(DIRECT_PRIORITY).source(address)
}

/// Replaces the table with one that has no rules.
pub fn create(change: &mut Transaction) {
    change.delete_table();
    change.add_table();
    change.add_set(ATTENDED, Some(STEERING_LIFETIME));
    change.add_set(CLIENTS, None);
    change.add_set(MASQUERADED, None);
    CHAINS.into_iter().for_each(|(_, name, attachment)| change.add_chain(name, attachment));
}

/// What the table does for one address.
#[derive(Clone, PartialEq, Eq)]
pub struct Section {
    pub address: SocketAddr,
    target: Target,
    good: Vec<SocketAddr>,
    avoided: Vec<SocketAddr>,
    /// Whether each of the Service's is masqueraded.
    clients: BTreeMap<IpAddr, bool>,
}

impl Section {
    pub fn new(plan: &Plan, clients: BTreeMap<IpAddr, bool>) -> Self {
        let good = if plan.steers() { plan.good.clone() } else { Vec::new() };
        Self { address: plan.address, target: plan.target, good, avoided: plan.avoided().collect(), clients }
    }

    /// A heartbeat is a segment from the address to `heartbeat_port` on loopback.
    fn rules(&self, heartbeat_port: u16) -> Vec<(Chain, Rule)> {
        let address = self.address;
        let dialled = || Rule::new(Family::of(address)).dialled(address);
        let of_others = || dialled().other_priority_than(DIRECT_PRIORITY);
        let attended = || of_others().dialled_in(ATTENDED);
        let log = |rule: Rule, word| rule.log(LOG_GROUP, &format!("{word} {address}"));

        let heartbeat =
            injected(address).destination((loopback(address), heartbeat_port).into()).renew_source_in(ATTENDED);
        let mut rules = vec![
            (Chain::Injected, log(heartbeat, HEARTBEAT).discard()),
            (Chain::Injected, injected(address).notrack()),
            (Chain::Watch, log(dialled().reply(), FROM_BACKEND).accept()),
            (Chain::Watch, log(dialled(), FROM_CLIENT)),
        ];
        match self.target {
            Target::Service => rules.extend([
                (Chain::WatchArriving, dialled().not_looped_back().goto(WATCH)),
                (Chain::WatchLocal, of_others().goto(WATCH)),
                (Chain::SteerArriving, attended().source_in(CLIENTS).goto(STEER)),
                (Chain::SteerLocal, attended().source_in(CLIENTS).goto(STEER)),
                (Chain::SteerSource, attended().source_in(MASQUERADED).masquerade()),
            ]),
            // A client with a mark may have chosen its own way. Any other's source was chosen for the way to the endpoint.
            Target::Endpoint => rules.extend([
                (Chain::WatchArriving, dialled().translated().reply().not_looped_back().goto(WATCH)),
                (Chain::WatchLocal, of_others().translated().goto(WATCH)),
                (Chain::SteerLocal, attended().unmarked().goto(STEER)),
                (Chain::SteerSource, attended().translated().sent_here().masquerade()),
            ]),
        }
        let choose = |(index, &backend)| (Chain::Steer, dialled().one_in(self.good.len() - index).dnat(backend));
        rules.extend(self.good.iter().enumerate().map(choose));
        // A client that is not yet known is left to kube-proxy. If that chooses badly, the SYN comes again in a second.
        let hold = |&backend| (Chain::Watch, attended().unconfirmed().destination(backend).discard());
        rules.extend(self.avoided.iter().map(hold));
        rules
    }
}

/// Replaces all rules, and keeps the chains: removing one would drop the packets that wait in any program's queue.
pub fn write(change: &mut Transaction, sections: &[Section], heartbeat_port: u16) {
    let clients = || sections.iter().flat_map(|section| &section.clients);
    change.set_elements(CLIENTS, clients().map(|(&ip, _)| ip));
    change.set_elements(MASQUERADED, clients().filter(|&(_, &is_masqueraded)| is_masqueraded).map(|(&ip, _)| ip));
    let rules: Vec<_> = sections.iter().flat_map(|section| section.rules(heartbeat_port)).collect();
    for (chain, name, _) in CHAINS {
        change.set_rules(name, rules.iter().filter(|(place, _)| *place == chain).map(|(_, rule)| rule.clone()));
    }
}
