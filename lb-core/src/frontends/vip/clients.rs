//! Clients that cannot connect through the packet dataplane although the agent can.
//!
//! A backend that is down fails them too. So a client counts only once it has gone on failing between self-tests that
//! passed.

use std::{collections::BTreeMap, fmt, net::IpAddr, time::Duration};

use super::self_test::LastResult;
use crate::model::Time;

/// A report may tell of a failure from before the last pass, so only the third is sure to be of one after a pass.
const REPORTS: u32 = 3;
/// TCP waits up to half a minute between two SYNs.
const MEMORY: Duration = Duration::from_secs(40);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ClientFailure {
    /// It keeps repeating SYNs. The interface is the one that it is behind, unless it is the host.
    Handshakes { client: IpAddr, interface: Option<String> },
    /// Its routing rules lead to a backend, and not to the VIP.
    NoRoute { client: IpAddr },
}

impl fmt::Display for ClientFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Handshakes { client, interface } => {
                let behind = interface.as_ref().map(|name| format!(" behind {name}")).unwrap_or_default();
                write!(
                    f,
                    "handshakes from {client}{behind} fail on the packet dataplane although a backend answers the \
                     node; look at how its packets are masqueraded and filtered, and at the way back to it"
                )
            }
            Self::NoRoute { client } => {
                write!(f, "the routing rules for {client} lead to a backend, but not to the VIP's route")
            }
        }
    }
}

#[derive(Debug)]
struct Record {
    reports: u32,
    /// When the last of those came.
    counted_at: Time,
}

#[derive(Debug, Default)]
pub struct FailingClients(BTreeMap<ClientFailure, Record>);

impl FailingClients {
    pub fn handle_report(&mut self, failure: ClientFailure, test: &LastResult, now: Time) {
        self.expire(now);
        let record = self.0.entry(failure).or_insert(Record { reports: 1, counted_at: now });
        if record.counted_at < now && matches!(*test, LastResult::Passed { at } if at >= record.counted_at) {
            *record = Record { reports: record.reports + 1, counted_at: now };
        }
    }

    pub fn expire(&mut self, now: Time) {
        self.0.retain(|_, record| now < record.counted_at + MEMORY);
    }

    pub fn confirmed(&self) -> Option<&ClientFailure> {
        self.0.iter().find(|(_, record)| record.reports >= REPORTS).map(|(failure, _)| failure)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each report comes at a second, with the second at which the last self-test that passed began.
    fn is_confirmed(reports: &[(u8, u64, u64)]) -> bool {
        let (mut clients, at) = (FailingClients::default(), |seconds| Time::ZERO + Duration::from_secs(seconds));
        for &(client, now, passed) in reports {
            let failure = ClientFailure::NoRoute { client: [10, 0, 0, client].into() };
            clients.handle_report(failure, &LastResult::Passed { at: at(passed) }, at(now));
        }
        clients.confirmed().is_some()
    }

    #[test]
    fn a_client_must_go_on_failing_between_self_tests_that_pass() {
        assert!(is_confirmed(&[(1, 10, 1), (1, 14, 10), (1, 18, 14)]));
        // The backends were away, and came back between two reports.
        assert!(!is_confirmed(&[(1, 10, 1), (1, 14, 1), (1, 18, 1), (1, 22, 21)]));
        assert!(!is_confirmed(&[(1, 10, 1), (2, 14, 10), (3, 18, 14)]));
        assert!(!is_confirmed(&[(1, 10, 1), (1, 14, 10), (1, 60, 50)]));
    }
}
