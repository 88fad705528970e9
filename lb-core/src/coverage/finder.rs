//! Finds the addresses through which kubelet and kube-proxy reach the API, by evidence: one of them stays connected there,
//! and it shows the very certificate that a backend shows.
//!
//! The cluster's CA alone would not do. RKE2's supervisor has a certificate from that too, and is no apiserver.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use super::{Client, Role};
use crate::model::{Time, back_off};

const MOST_CANDIDATES: usize = 64;
/// An address that nobody has dialled for this long may belong to another machine by now.
const MEMORY: Duration = Duration::from_secs(600);
const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(600);

/// What a candidate shows in a TLS handshake.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shown {
    pub fingerprint: u64,
    /// The name in the certificate that stands for the address, and so the one that its clients check.
    pub host: String,
}

enum State {
    /// A connection from this client has been seen once. kubelet's probes of pods never last until the next survey.
    Seen(SocketAddr),
    Due(Time),
    Asked,
    Confirmed(String),
}

struct Candidate {
    state: State,
    dialled_at: Time,
    failures: u32,
    /// An earlier agent intercepted it.
    is_inherited: bool,
}

#[derive(Default)]
pub struct Finder(BTreeMap<SocketAddr, Candidate>);

impl Finder {
    pub fn inherit(&mut self, address: SocketAddr, now: Time) {
        self.0.insert(address, Candidate { state: State::Due(now), dialled_at: now, failures: 0, is_inherited: true });
    }

    /// `is_candidate` rules out what is known to be something else.
    pub fn handle_clients(&mut self, clients: &[Client], is_candidate: impl Fn(&Client) -> bool, now: Time) {
        let is_open = |address| clients.iter().any(|client| client.address == address);
        self.0.retain(|_, known| !matches!(known.state, State::Seen(client) if !is_open(client)));
        for known in self.0.values_mut().filter(|known| matches!(known.state, State::Seen(_))) {
            known.state = State::Due(now);
        }
        for client in clients {
            let has_room = self.0.len() < MOST_CANDIDATES;
            match self.0.get_mut(&client.dialled) {
                Some(known) => known.dialled_at = now,
                None if has_room && client.role != Role::Other && is_candidate(client) => {
                    self.0.insert(
                        client.dialled,
                        Candidate {
                            state: State::Seen(client.address),
                            dialled_at: now,
                            failures: 0,
                            is_inherited: false,
                        },
                    );
                }
                None => {}
            }
        }
        self.0.retain(|_, known| now < known.dialled_at + MEMORY);
    }

    /// Takes the result of a handshake, and the fingerprints of the backends' certificates.
    pub fn handle_shown(&mut self, address: SocketAddr, shown: Option<Shown>, backends: &[u64], now: Time) {
        let Some(known) = self.0.get_mut(&address) else { return };
        known.failures = known.failures.saturating_add(1);
        known.state = match shown.filter(|shown| backends.contains(&shown.fingerprint)) {
            Some(shown) => State::Confirmed(shown.host),
            None => State::Due(now + back_off(known.failures, FIRST_RETRY, LONGEST_RETRY)),
        };
    }

    /// Returns the addresses that a handshake is due with.
    pub fn poll(&mut self, now: Time) -> Vec<SocketAddr> {
        let due = self.0.iter_mut().filter(|(_, known)| matches!(known.state, State::Due(at) if at <= now));
        due.map(|(&address, known)| {
            known.state = State::Asked;
            address
        })
        .collect()
    }

    pub fn deadline(&self, now: Time) -> Option<Time> {
        let due_at = |known: &Candidate| if let State::Due(at) = known.state { Some(at) } else { None };
        self.0.values().filter_map(due_at).filter(|&at| at > now).min()
    }

    /// Each address that leads to the API, with the name that its clients dial. That is None for one that an earlier agent
    /// intercepted, while it does not answer.
    pub fn found(&self) -> BTreeMap<SocketAddr, Option<String>> {
        let found = |(&address, known): (_, &Candidate)| match &known.state {
            State::Confirmed(host) => Some((address, Some(host.clone()))),
            _ => known.is_inherited.then_some((address, None)),
        };
        self.0.iter().filter_map(found).collect()
    }
}
