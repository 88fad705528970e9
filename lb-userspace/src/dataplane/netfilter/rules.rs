//! Our table. Most of it only watches. The rest is empty unless the plan steers, and matches only while the Service's
//! address is in the set `attended`, which it leaves by itself when the heartbeats stop.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use lb_common::DIRECT_PRIORITY;
use lb_core::frontends::service::{STEERING_LIFETIME, ServicePlan};

use crate::sys::nftables::{
    Attachment::{Filter, Nat},
    Family, Hook, Rule, Table, Transaction,
};

pub const LOG_GROUP: u16 = 6443;
/// The log's prefixes.
pub const FROM_CLIENT: &str = "client";
pub const FROM_BACKEND: &str = "backend";
pub const HEARTBEAT: &str = "heartbeat";

const ATTENDED: &str = "attended";
const CLIENTS: &str = "clients";
const MASQUERADED: &str = "masqueraded";
const WATCH: &str = "watch";
const HOLD: &str = "hold";
const STEER: &str = "steer";

/// This is ahead of conntrack and of other tables' raw chains.
const BEFORE_RAW: i32 = -310;
/// kube-proxy translates at -100, and masquerades at 100.
const BEFORE_DNAT: i32 = -110;
const AFTER_DNAT: i32 = -99;
const AFTER_SNAT: i32 = 110;

pub fn table(family: Family) -> Table {
    Table { family, name: "apiserver-lb" }
}

/// A heartbeat is a segment from the Service to this address. A transaction each second would keep a concurrent
/// `iptables-restore` from ever finishing on a large node.
pub fn heartbeat_address(service: SocketAddr) -> SocketAddr {
    if service.is_ipv4() { (Ipv4Addr::LOCALHOST, 0).into() } else { (Ipv6Addr::LOCALHOST, 0).into() }
}

/// Replaces the table with one that steers nothing.
pub fn install(change: &mut Transaction, service: SocketAddr) {
    let rule = || Rule::new(Family::of(service));
    change.delete_table();
    change.add_table();
    change.add_set(ATTENDED, Some(STEERING_LIFETIME));
    change.add_set(CLIENTS, None);
    change.add_set(MASQUERADED, None);
    let mut chain = |name, attachment, rules: Vec<Rule>| {
        change.add_chain(name, attachment);
        change.set_rules(name, rules);
    };

    // The segments that the agent sends in the Service's name belong to no connection that conntrack knows.
    let injected = || rule().priority(DIRECT_PRIORITY).source(service);
    let heartbeat =
        injected().destination(heartbeat_address(service)).renew_source_in(ATTENDED).log(LOG_GROUP, HEARTBEAT);
    chain("injected", Some(Filter(Hook::LocalOut, BEFORE_RAW)), vec![heartbeat.discard(), injected().notrack()]);

    // At these two places a segment has the client's own address and the backend's, in both directions.
    let of_service = || rule().dialled(service);
    chain(HOLD, None, vec![]);
    chain(
        WATCH,
        None,
        vec![rule().reply().log(LOG_GROUP, FROM_BACKEND).accept(), rule().log(LOG_GROUP, FROM_CLIENT).goto(HOLD)],
    );
    chain(
        "watch-arriving",
        Some(Filter(Hook::PreRouting, AFTER_DNAT)),
        vec![of_service().not_looped_back().goto(WATCH)],
    );
    let of_others = || of_service().other_priority_than(DIRECT_PRIORITY);
    chain("watch-local", Some(Filter(Hook::LocalOut, AFTER_DNAT)), vec![of_others().goto(WATCH)]);

    let attended = || of_others().dialled_in(ATTENDED);
    let steered = || attended().destination(service).source_in(CLIENTS).goto(STEER);
    chain(STEER, None, vec![]);
    chain("steer-arriving", Some(Nat(Hook::PreRouting, BEFORE_DNAT)), vec![steered()]);
    chain("steer-local", Some(Nat(Hook::LocalOut, BEFORE_DNAT)), vec![steered()]);
    chain(
        "steer-source",
        Some(Nat(Hook::PostRouting, AFTER_SNAT)),
        vec![attended().source_in(MASQUERADED).masquerade()],
    );
}

/// The part of the table that changes. The default leaves everything to kube-proxy.
#[derive(Default, PartialEq, Eq)]
pub struct Steering {
    good: Vec<SocketAddr>,
    avoided: Vec<SocketAddr>,
    /// Whether each is masqueraded.
    clients: BTreeMap<IpAddr, bool>,
}

impl Steering {
    pub fn new(plan: &ServicePlan, clients: BTreeMap<IpAddr, bool>) -> Self {
        Self { good: plan.good.clone(), avoided: plan.avoided.clone(), clients }
    }

    pub fn write(&self, change: &mut Transaction, family: Family) {
        let rule = || Rule::new(family);
        change.set_elements(CLIENTS, self.clients.keys().copied());
        change.set_elements(MASQUERADED, self.clients.keys().copied().filter(|ip| self.clients[ip]));
        let choose = |(index, &backend)| rule().one_in(self.good.len() - index).dnat(backend);
        change.set_rules(STEER, self.good.iter().enumerate().map(choose));
        // A client that is not yet known is left to kube-proxy. If that chooses badly, the SYN comes again in a second.
        let hold = |&backend| rule().unconfirmed().destination(backend).dialled_in(ATTENDED).discard();
        change.set_rules(HOLD, self.avoided.iter().map(hold));
    }
}
