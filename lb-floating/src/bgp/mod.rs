//! An announce-only BGP speaker's dealings with one router: when to connect, with which hold time, and what to send.
//!
//! It offers no graceful restart, so the router forgets its routes as soon as the session ends.

mod connection;
mod problem;
mod router_id;
#[cfg(test)]
mod tests;
mod updates;

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use lb_core::model::{Time, back_off};
use tracing::debug;

use self::connection::Connection;
use crate::Announcement;

pub use self::{problem::Problem, router_id::router_id_for};

/// These are proposed in turn, in seconds, until the router accepts one. The first is the shortest that BGP allows.
const HOLD_TIMES: [u16; 12] = [3, 4, 5, 6, 9, 10, 15, 20, 30, 60, 90, 180];
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// After a session has lasted this long, the failures before it no longer count.
const STABLE_AFTER: Duration = Duration::from_secs(30);
/// A router may turn connections away for this long after an error.
const AFTERMATH: Duration = Duration::from_secs(330);

#[derive(Clone, Debug)]
pub struct Settings {
    pub own_asn: u32,
    pub peer_asn: u32,
    /// These are the addresses that may be announced.
    pub addresses: Vec<IpAddr>,
}

/// What this node is to the router on one connection.
#[derive(Clone, Debug)]
pub struct Identity {
    pub router_id: Ipv4Addr,
    /// The first of each family is used.
    pub next_hops: Vec<IpAddr>,
}

#[derive(Debug)]
pub enum Event<'a> {
    Connected(Identity),
    ConnectFailed(Problem),
    /// The node's addresses are now these.
    NextHops(Vec<IpAddr>),
    Received(&'a [u8]),
    Closed,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Connect,
    Send(Vec<u8>),
    Close,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// This is the agreed hold time in seconds, while the session is established.
    pub hold_time: Option<u16>,
    /// The established session can announce these addresses.
    pub carries: Vec<IpAddr>,
    pub problem: Option<Problem>,
}

enum State {
    Waiting { until: Time },
    Connecting,
    Connected(Box<Connection>),
}

pub struct Session {
    settings: Settings,
    state: State,
    wanted: BTreeMap<IpAddr, Announcement>,
    hold_time: u16,
    failures: u32,
    /// This is why the last attempt failed, and when.
    problem: Option<(Problem, Time)>,
    rng: fastrand::Rng,
}

impl Session {
    pub fn new(settings: Settings, seed: u64) -> Self {
        Self {
            settings,
            state: State::Waiting { until: Time::ZERO },
            wanted: BTreeMap::new(),
            hold_time: HOLD_TIMES[0],
            failures: 0,
            problem: None,
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn set_announcement(&mut self, address: IpAddr, announcement: Announcement) {
        self.wanted.insert(address, announcement);
    }

    pub fn handle_event(&mut self, event: Event, now: Time) {
        match (&mut self.state, event) {
            (State::Connecting, Event::Connected(identity)) => {
                self.state = State::Connected(Connection::open(&self.settings, identity, self.hold_time, now).into());
            }
            (State::Connecting, Event::ConnectFailed(problem)) => self.wait_to_retry(problem, now),
            (State::Connected(connection), Event::Received(bytes)) => connection.handle_bytes(bytes, now),
            (State::Connected(connection), Event::NextHops(next_hops)) => connection.next_hops = next_hops,
            (State::Connected(connection), Event::Closed) => connection.handle_close(),
            _ => {}
        }
    }

    fn wait_to_retry(&mut self, problem: Problem, now: Time) {
        debug!(%problem, failures = self.failures, "a BGP session failed");
        let longer = HOLD_TIMES.into_iter().find(|&seconds| seconds > self.hold_time);
        if let (Problem::HoldTimeRejected(_), Some(longer)) = (&problem, longer) {
            (self.hold_time, self.failures) = (longer, 0);
        }
        self.failures = self.failures.saturating_add(1);
        let pause = back_off(self.failures, FIRST_RETRY, LONGEST_RETRY).mul_f64(0.75 + self.rng.f64() / 4.0);
        self.state = State::Waiting { until: now + pause };
        let is_explained = |(earlier, at): &(Problem, Time)| {
            let is_rejection = matches!(earlier, Problem::WrongPeerAsn { .. } | Problem::OwnAsnRejected(_));
            is_rejection && now < *at + AFTERMATH
        };
        if !(problem.may_be_aftermath() && self.problem.as_ref().is_some_and(is_explained)) {
            self.problem = Some((problem, now));
        }
    }

    /// Returns everything that is due. Call it after each event, and at [`Session::deadline`].
    pub fn poll(&mut self, now: Time) -> Vec<Action> {
        let mut actions = Vec::new();
        match &mut self.state {
            State::Waiting { until } if *until <= now => {
                self.state = State::Connecting;
                actions.push(Action::Connect);
            }
            State::Waiting { .. } | State::Connecting => {}
            State::Connected(connection) => {
                connection.poll(&self.wanted, now);
                if !connection.output.is_empty() {
                    actions.push(Action::Send(std::mem::take(&mut connection.output)));
                }
                if let Some(since) = connection.established_at {
                    self.problem = None;
                    if now >= since + STABLE_AFTER {
                        self.failures = 0;
                    }
                }
                if let Some(problem) = connection.ended.take() {
                    actions.push(Action::Close);
                    self.wait_to_retry(problem, now);
                }
            }
        }
        actions
    }

    /// Withdraws every route and ends the session. Returns the last bytes to send.
    pub fn stop(&mut self, now: Time) -> Vec<u8> {
        let state = std::mem::replace(&mut self.state, State::Connecting);
        let State::Connected(mut connection) = state else { return Vec::new() };
        self.wanted.values_mut().for_each(|announcement| *announcement = Announcement::Withdrawn);
        connection.poll(&self.wanted, now);
        connection.shut_down(now);
        connection.output
    }

    pub fn deadline(&self) -> Option<Time> {
        match &self.state {
            State::Waiting { until } => Some(*until),
            State::Connecting => None,
            State::Connected(connection) => connection.deadline(),
        }
    }

    pub fn status(&self) -> Status {
        match &self.state {
            State::Connected(connection) if connection.hold_time().is_some() => {
                let addresses = self.settings.addresses.iter().copied();
                let carries: Vec<_> = addresses.clone().filter(|&ip| connection.next_hop(ip).is_ok()).collect();
                // A session for each family is usual, so one that carries either address has no problem.
                let mut problems = addresses.filter_map(|ip| connection.next_hop(ip).err());
                Status {
                    hold_time: connection.hold_time(),
                    problem: problems.next().filter(|_| carries.is_empty()),
                    carries,
                }
            }
            _ => Status { problem: self.problem.clone().map(|(problem, _)| problem), ..Status::default() },
        }
    }
}
