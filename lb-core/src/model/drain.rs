//! An operator's order to stop using a backend. It is stored in the cache and in the cluster, so only add fields.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Seconds since 1970.
pub type UnixTime = u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drain {
    /// The first release did not record this.
    pub since: Option<UnixTime>,
    pub until: Option<UnixTime>,
    pub disconnect: Option<Disconnect>,
}

impl Drain {
    pub fn has_expired(&self, now: UnixTime) -> bool {
        self.until.is_some_and(|until| until <= now)
    }
}

/// The order to move the connections that a drained backend already has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Disconnect {
    /// Each command chooses a new one, and an agent carries each out once.
    pub id: u32,
    /// Each agent starts at a random moment within this time.
    pub spread_seconds: u16,
}

impl Disconnect {
    const NODES_A_SECOND: usize = 50;

    /// An order that spreads a fleet's new handshakes thinly enough for the other apiservers.
    pub fn for_fleet(id: u32, nodes: usize) -> Self {
        Self { id, spread_seconds: nodes.div_ceil(Self::NODES_A_SECOND).try_into().unwrap_or(u16::MAX) }
    }
}

/// Whom a drain was addressed to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DrainScope {
    Node,
    Cluster,
}

impl fmt::Display for DrainScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
