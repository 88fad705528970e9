//! How the cluster's list of apiservers is being followed, and how current it is.

use std::time::Duration;

use tracing::info;

use crate::model::{DiscoveryMethod, Time};

#[derive(Default)]
pub struct ListSync {
    /// This is None while the list is not being followed.
    pub method: Option<DiscoveryMethod>,
    last_method: Option<DiscoveryMethod>,
    /// When the list was last known to be current.
    synced_at: Time,
}

impl ListSync {
    pub fn handle_list(&mut self, method: DiscoveryMethod, now: Time) {
        (self.method, self.synced_at) = (Some(method), now);
        if self.last_method.replace(method) != Some(method) {
            info!("following the cluster's endpoints: {method}");
        }
    }

    pub fn handle_loss(&mut self, now: Time) {
        (self.synced_at, self.method) = (now - self.age(now), None);
    }

    /// An open watch is current by definition.
    pub fn age(&self, now: Time) -> Duration {
        if self.method.is_some_and(DiscoveryMethod::is_watch) { Duration::ZERO } else { now - self.synced_at }
    }
}
