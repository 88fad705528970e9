//! Backends that have left the pool, and are watched until their last connection has ended.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use crate::model::Time;

/// A dataplane may go on choosing a backend for a moment after it was removed, so an earlier count proves nothing.
const FIRST_COUNT_AFTER: Duration = Duration::from_secs(1);
const COUNT_INTERVAL: Duration = Duration::from_secs(10);
/// The kernel's maps have no room for the records of more than this.
const LIMIT: usize = lb_common::BACKEND_SLOTS as usize - 2 * lb_common::MAX_BACKENDS;

#[derive(Default)]
pub struct RemovedBackends {
    /// When each one's connections are next counted.
    count_at: BTreeMap<SocketAddr, Time>,
    /// When the count that has not yet answered was issued.
    counting_since: Option<Time>,
}

impl RemovedBackends {
    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.count_at.keys().copied()
    }

    pub fn add(&mut self, address: SocketAddr, now: Time) {
        if self.count_at.len() < LIMIT {
            self.count_at.insert(address, now + FIRST_COUNT_AFTER);
        }
    }

    pub fn forget(&mut self, address: SocketAddr) {
        self.count_at.remove(&address);
    }

    /// Returns true if a count is due, and then takes it as issued.
    pub fn start_count_if_due(&mut self, now: Time) -> bool {
        let is_due = self.deadline().is_some_and(|at| at <= now);
        if is_due {
            self.counting_since = Some(now);
        }
        is_due
    }

    pub fn handle_count(&mut self, connected: Option<&BTreeSet<SocketAddr>>, now: Time) {
        let Some(issued) = self.counting_since.take() else { return };
        self.count_at.retain(|address, count_at| {
            if *count_at > issued {
                return true;
            }
            *count_at = now + COUNT_INTERVAL;
            connected.is_none_or(|connected| connected.contains(address))
        });
    }

    pub fn deadline(&self) -> Option<Time> {
        self.count_at.values().copied().min().filter(|_| self.counting_since.is_none())
    }
}
