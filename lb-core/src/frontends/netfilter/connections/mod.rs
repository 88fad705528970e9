//! The connections to one address, as the headers of their segments and conntrack show them.
//!
//! Listing conntrack's table takes time in proportion to all of the node's traffic. So that is done only at the start,
//! and when segments have been lost. Otherwise a connection is found by its first segment, and looked up by itself.

mod reset;
mod stream;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use lb_common::Exchange;

pub use self::stream::{Kind, Segment};
use self::{
    reset::Reset,
    stream::{SHORTEST_RETRANSMISSION, Sign, Stream},
};
use super::{Plan, Target, clients::Clients};
use crate::{
    backends::pool::{Event, Sample},
    model::{Time, back_off},
};

pub const MOST_CONNECTIONS: usize = 32_768;
/// No pod can take the room that the others need.
const MOST_OF_ONE_CLIENT: usize = 4096;
/// A connection that has ended by then is never looked up, and a connect that is still pending is a sign of trouble.
const FIRST_LOOKUP: Duration = Duration::from_millis(200);
/// A client can vanish without a last segment. A pending connect also does when it gives up.
const LOOKUP_INTERVAL: Duration = Duration::from_secs(60);
const CONNECT_MEMORY: Duration = Duration::from_secs(10);
const MIN_LISTING_GAP: Duration = Duration::from_secs(5);
const MAX_LISTING_GAP: Duration = Duration::from_secs(40);
const MIN_REPORT_GAP: Duration = Duration::from_millis(100);

/// What conntrack knows of a connection that is open or opening.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Translation {
    pub backend: SocketAddr,
    /// The client as the backend sees it.
    pub source: SocketAddr,
    pub is_connecting: bool,
}

/// A segment for a client, as if the address that it dialled had sent it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Injection {
    Reset { seq: u32 },
    Keepalive { seq: u32, ack: u32 },
}

/// The addresses are the clients'.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// The result goes to [`Connections::handle_listing`].
    List,
    /// The result goes to [`Connections::handle_lookup`].
    LookUp(SocketAddr),
    Inject(SocketAddr, Injection),
    /// Delete conntrack's entry, so that the client's next segment is translated afresh.
    Untranslate(SocketAddr),
    /// Tell the pool about this backend.
    Report(SocketAddr, Event),
    ReportNewClient,
}

#[derive(Clone, Debug)]
pub struct Connection {
    pub id: u64,
    /// This is None until a segment or conntrack has shown it.
    backend: Option<SocketAddr>,
    /// This is None until conntrack has confirmed the connection. A filter may drop its SYN after we have seen that.
    pub source: Option<SocketAddr>,
    pub opened_at: Option<Time>,
    stream: Stream,
    seen_at: Time,
    look_up_at: Time,
    reset: Option<Reset>,
}

impl Connection {
    /// The backend, if this is known to be a real connection.
    fn confirmed_backend(&self) -> Option<SocketAddr> {
        self.backend.filter(|_| self.source.is_some() || self.stream.backend.end.is_some())
    }

    pub fn is_connecting(&self) -> bool {
        self.stream.is_connecting()
    }

    pub fn is_closing(&self) -> bool {
        self.stream.is_closing()
    }

    pub fn sample(&self, backend: SocketAddr) -> Sample {
        let Stream { client, backend: answers, exchange, .. } = self.stream;
        let unacknowledged = client.unacknowledged();
        Sample { id: self.id, backend, sent: client.bytes, received: answers.bytes, unacknowledged, exchange }
    }

    fn deadline(&self) -> Time {
        self.reset.map_or(self.look_up_at, |reset| reset.next_at)
    }
}

/// Whether every connection is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Knowledge {
    Complete,
    HasGap,
    Listing,
}

#[derive(Clone, Copy, Default)]
struct BackendTimes {
    heard_at: Option<Time>,
    reported_at: Option<Time>,
}

pub struct Connections {
    pub plan: Plan,
    pub clients: Clients,
    /// All were made to one address, so the client's tells them apart.
    open: BTreeMap<SocketAddr, Connection>,
    backends: BTreeMap<SocketAddr, BackendTimes>,
    knowledge: Knowledge,
    may_list_at: Time,
    /// This many listings have followed each other closely.
    listings: u32,
    /// No connection has anything to do before this.
    next_due: Time,
    opened: u64,
    actions: Vec<Action>,
}

impl Connections {
    /// The connections' ids count up from `first_id`.
    pub fn new(plan: Plan, first_id: u64) -> Self {
        Self {
            plan,
            clients: Clients::default(),
            open: BTreeMap::new(),
            backends: BTreeMap::new(),
            knowledge: Knowledge::HasGap,
            may_list_at: Time::ZERO,
            next_due: Time::MAX,
            opened: first_id,
            listings: 0,
            actions: Vec::new(),
        }
    }

    /// Each connection, after its client and its backend.
    pub fn iter(&self) -> impl Iterator<Item = (SocketAddr, SocketAddr, &Connection)> {
        self.open.iter().filter_map(|(&client, it)| Some((client, it.confirmed_backend()?, it)))
    }

    pub fn get(&self, client: SocketAddr) -> Option<(SocketAddr, SocketAddr, &Connection)> {
        self.open.get(&client).and_then(|it| Some((client, it.confirmed_backend()?, it)))
    }

    pub fn is_complete(&self) -> bool {
        self.knowledge == Knowledge::Complete
    }

    /// When any connection last had new data or an acknowledgement from a backend.
    pub fn heard_at(&self, backend: SocketAddr) -> Option<Time> {
        self.backends.get(&backend)?.heard_at
    }

    /// Some segments were not seen.
    pub fn handle_gap(&mut self) {
        self.knowledge = Knowledge::HasGap;
    }

    fn add(&mut self, client: SocketAddr, exchange: Exchange, now: Time) {
        let of_client = SocketAddr::new(client.ip(), 0)..=SocketAddr::new(client.ip(), u16::MAX);
        if self.open.len() >= MOST_CONNECTIONS || self.open.range(of_client).nth(MOST_OF_ONE_CLIENT).is_some() {
            return self.handle_gap();
        }
        self.opened += 1;
        let connection = Connection {
            id: self.opened,
            backend: None,
            source: None,
            opened_at: (exchange == Exchange::Connecting).then_some(now),
            stream: Stream::new(exchange, now),
            seen_at: now,
            look_up_at: now + FIRST_LOOKUP,
            reset: None,
        };
        self.next_due = self.next_due.min(connection.deadline());
        self.open.insert(client, connection);
        if self.clients.record(client.ip(), None, now) && self.plan.target == Target::Service && self.plan.steers() {
            self.actions.push(Action::ReportNewClient);
        }
    }

    pub fn handle_segment(&mut self, segment: &Segment, now: Time) {
        let client = segment.client;
        let known = self.open.get(&client);
        if segment.is_from_client && segment.kind == Kind::Syn {
            if !known.is_some_and(|known| known.stream.began_with(segment)) {
                self.add(client, Exchange::Connecting, now);
            }
        } else if known.is_none() && segment.kind == Kind::Plain && segment.payload > 0 {
            self.add(client, Exchange::Unknown, now);
        }
        let Some(connection) = self.open.get_mut(&client) else { return };
        connection.seen_at = now;
        if segment.server != self.plan.address {
            connection.backend = Some(segment.server);
        }
        if let Some(reset) = connection.reset.as_mut().filter(|_| segment.is_from_client) {
            reset.handle_answer();
            self.next_due = self.next_due.min(reset.next_at);
        }
        let (sign, is_confirmed) = (connection.stream.follow(segment, now), connection.source.is_some());
        let backend = connection.backend;
        if matches!(sign, Sign::Refused | Sign::TurnedDown | Sign::Ended) {
            self.open.remove(&client);
        }
        let Some(backend) = backend else { return };
        match sign {
            Sign::BackendAlive => self.backends.entry(backend).or_default().heard_at = Some(now),
            Sign::Retransmission if is_confirmed => self.report_trouble(backend, now),
            Sign::Refused => self.report(backend, Event::ConnectionFailed, now),
            // Any pod can provoke this with nonsense, so it is only a hint.
            Sign::TurnedDown => self.report(backend, Event::ShortConnection, now),
            Sign::Retransmission | Sign::Nothing | Sign::Ended => {}
        }
    }

    /// One client's trouble says nothing about a backend that another has just heard.
    fn report_trouble(&mut self, backend: SocketAddr, now: Time) {
        if self.heard_at(backend).is_none_or(|at| now >= at + SHORTEST_RETRANSMISSION) {
            self.report(backend, Event::ConnectionTrouble, now);
        }
    }

    fn report(&mut self, backend: SocketAddr, event: Event, now: Time) {
        let reported_at = &mut self.backends.entry(backend).or_default().reported_at;
        if reported_at.is_none_or(|at| now >= at + MIN_REPORT_GAP) {
            *reported_at = Some(now);
            self.actions.push(Action::Report(backend, event));
        }
    }

    /// Takes the clients and translations of all connections, or None if they could not be listed.
    pub fn handle_listing(&mut self, listed: Option<Vec<(SocketAddr, Translation)>>, now: Time) {
        let Some(listed) = listed else { return self.handle_gap() };
        if self.knowledge == Knowledge::Listing {
            self.knowledge = Knowledge::Complete;
        }
        for (client, translation) in listed {
            if !self.open.contains_key(&client) {
                // Its first lookup will show whether it has ended since it was listed.
                self.add(client, if translation.is_connecting { Exchange::Connecting } else { Exchange::Unknown }, now);
                self.confirm(client, translation, now);
            }
        }
    }

    /// Takes None if conntrack has no such connection, or has seen it end.
    pub fn handle_lookup(&mut self, client: SocketAddr, translation: Option<Translation>, now: Time) {
        let Some(translation) = translation else {
            self.open.remove(&client);
            return;
        };
        self.confirm(client, translation, now);
        if translation.is_connecting {
            self.report_trouble(translation.backend, now);
        }
    }

    fn confirm(&mut self, client: SocketAddr, translation: Translation, now: Time) {
        let Translation { backend, source, is_connecting } = translation;
        let Some(connection) = self.open.get_mut(&client) else { return };
        connection.backend = Some(backend);
        if connection.is_connecting() && !is_connecting {
            connection.stream.exchange = Exchange::Unknown;
        }
        let is_new = connection.source.replace(source).is_none();
        // A connection to this node is never masqueraded, and a port may have been changed only to avoid a clash.
        let is_plain = source == client && Some(backend) != self.plan.own && self.plan.backends.contains(&backend);
        let is_masqueraded = if source.ip() == client.ip() { is_plain.then_some(false) } else { Some(true) };
        // What we steer shows only our own guess.
        self.clients.record(client.ip(), is_masqueraded.filter(|_| is_new && !self.plan.steers()), now);
        if is_new && self.plan.has_better_than(backend) {
            // If the backend's connections have been reset, this one was missed.
            self.actions.push(Action::Report(backend, Event::ResetFailed));
        }
    }

    /// Begins to reset a connection, and returns what to do first. A pending connect is left to try another backend.
    pub fn reset(&mut self, client: SocketAddr, now: Time) -> Vec<Action> {
        let Some(connection) = self.open.get_mut(&client).filter(|it| it.reset.is_none()) else { return Vec::new() };
        if connection.is_connecting() {
            self.open.remove(&client);
            return vec![Action::Untranslate(client)];
        }
        let reset = connection.reset.insert(Reset::new(now));
        let injections = reset.attempt(&connection.stream, now);
        self.next_due = self.next_due.min(reset.next_at);
        injections.into_iter().map(|injection| Action::Inject(client, injection)).collect()
    }

    /// Each client answers its keepalive to the backend, which answers with a RST if it has rebooted.
    pub fn keepalives(&self, backend: SocketAddr) -> Vec<Action> {
        let chosen = self.iter().filter(|&(_, to, it)| to == backend && !it.is_connecting());
        chosen.map(|(client, _, it)| Action::Inject(client, reset::keepalive(&it.stream))).collect()
    }

    /// Returns everything that is due. Call it after each event, and at [`Connections::deadline`].
    pub fn poll(&mut self, now: Time) -> Vec<Action> {
        if self.knowledge == Knowledge::HasGap && self.may_list_at <= now {
            self.listings = if now < self.may_list_at + MAX_LISTING_GAP { self.listings.saturating_add(1) } else { 1 };
            self.may_list_at = now + back_off(self.listings, MIN_LISTING_GAP, MAX_LISTING_GAP);
            self.knowledge = Knowledge::Listing;
            self.actions.push(Action::List);
        }
        if self.next_due <= now {
            self.open.retain(|&client, it| it.deadline() > now || it.poll(client, &mut self.actions, now));
            self.next_due = self.open.values().map(Connection::deadline).min().unwrap_or(Time::MAX);
            // Each turn walks every connection.
            self.next_due = self.next_due.max(now + Duration::from_micros(self.open.len() as u64 * 20));
        }
        std::mem::take(&mut self.actions)
    }

    pub fn deadline(&self) -> Time {
        self.next_due.min(if self.knowledge == Knowledge::HasGap { self.may_list_at } else { Time::MAX })
    }
}

impl Connection {
    /// Does what is due, and returns false if the connection should be forgotten.
    fn poll(&mut self, client: SocketAddr, actions: &mut Vec<Action>, now: Time) -> bool {
        let inject = |injection| Action::Inject(client, injection);
        match &mut self.reset {
            // If the client is still there, its answer goes to a good backend, which does not know it and resets it.
            Some(reset) if reset.has_failed(now) => {
                actions.extend([Action::Untranslate(client), inject(reset::keepalive(&self.stream))]);
                return false;
            }
            Some(reset) => actions.extend(reset.attempt(&self.stream, now).into_iter().map(inject)),
            None if self.stream.is_connecting() && now >= self.seen_at + CONNECT_MEMORY => return false,
            None => {
                self.look_up_at = now + if self.is_connecting() { CONNECT_MEMORY } else { LOOKUP_INTERVAL };
                actions.push(Action::LookUp(client));
            }
        }
        true
    }
}
