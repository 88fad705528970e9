//! What the backends, and the endpoint itself, show to a client that dials the endpoint.
//!
//! The probes cannot tell, because an apiserver may choose its certificate by the name that is dialled.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use super::event::{Certificate, Handshake};
use crate::model::{Time, back_off};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
const RECHECK_SECONDS: std::ops::Range<u64> = 240..300;

/// What an endpoint does with TLS.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Balancer {
    Unchecked,
    /// It has never answered.
    Silent,
    PassesTls,
    TerminatesTls,
    /// It treats a client that asks for this name differently.
    RoutesByName(String),
}

#[derive(Debug, Default)]
struct Server {
    /// No answer never replaces an answer.
    shown: Option<Handshake>,
    /// A backend has shown the same certificate, although it may have another by now.
    matches_a_backend: bool,
    /// This is None while a handshake is under way.
    due_at: Option<Time>,
    failures: u32,
}

#[derive(Debug, Default)]
pub struct Certificates(BTreeMap<SocketAddr, Server>);

impl Certificates {
    /// Returns those of `wanted` that a handshake is due with, and forgets all but `known`.
    pub fn poll(&mut self, wanted: &[SocketAddr], known: impl Fn(SocketAddr) -> bool, now: Time) -> Vec<SocketAddr> {
        self.0.retain(|&address, _| known(address));
        let mut due = Vec::new();
        for &address in wanted {
            let server = self.0.entry(address).or_insert(Server { due_at: Some(now), ..Server::default() });
            due.extend(server.due_at.take_if(|at| *at <= now).map(|_| address));
        }
        due
    }

    pub fn deadline(&self, now: Time) -> Option<Time> {
        self.0.values().filter_map(|server| server.due_at).filter(|&at| at > now).min()
    }

    pub fn forget(&mut self, backend: SocketAddr) {
        self.0.remove(&backend);
    }

    pub fn record(&mut self, address: SocketAddr, result: Handshake, rng: &mut fastrand::Rng, now: Time) {
        let Some(server) = self.0.get_mut(&address) else { return };
        if result == Handshake::NoAnswer {
            server.shown.get_or_insert(result);
            server.failures += 1;
            server.due_at = Some(now + back_off(server.failures, FIRST_RETRY, LONGEST_RETRY));
        } else {
            let due_at = Some(now + Duration::from_secs(rng.u64(RECHECK_SECONDS)));
            let matches_a_backend = server.matches_a_backend && server.shown.as_ref() == Some(&result);
            *server = Server { shown: Some(result), matches_a_backend, due_at, failures: 0 };
        }
    }

    /// Notes which servers show a certificate that one of these backends shows.
    pub fn match_with(&mut self, backends: impl Iterator<Item = SocketAddr>) {
        let theirs: Vec<_> = backends.filter_map(|backend| Some(self.certificate(backend)?.fingerprint)).collect();
        for server in self.0.values_mut() {
            server.matches_a_backend |=
                matches!(server.shown, Some(Handshake::Shown(shown)) if theirs.contains(&shown.fingerprint));
        }
    }

    pub fn is_checked(&self, address: SocketAddr) -> bool {
        self.0.get(&address).is_some_and(|server| server.shown.is_some())
    }

    pub fn certificate(&self, address: SocketAddr) -> Option<Certificate> {
        if let Handshake::Shown(certificate) = *self.0.get(&address)?.shown.as_ref()? {
            Some(certificate)
        } else {
            None
        }
    }

    pub fn balancer(&self, address: SocketAddr) -> Balancer {
        let Some(server) = self.0.get(&address) else { return Balancer::Unchecked };
        match &server.shown {
            None => Balancer::Unchecked,
            Some(Handshake::NoAnswer) => Balancer::Silent,
            Some(Handshake::RoutesByName(name)) => Balancer::RoutesByName(name.clone()),
            Some(Handshake::Shown(shown)) if shown.names_kubernetes_service || server.matches_a_backend => {
                Balancer::PassesTls
            }
            Some(Handshake::Shown(_) | Handshake::Incompatible) => Balancer::TerminatesTls,
        }
    }
}
