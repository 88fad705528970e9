//! An operator's order to stop using a backend. It is stored in the cache and in the cluster, so only add fields.

use std::{
    fmt,
    time::{Duration, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

/// Seconds since 1970.
pub type UnixTime = u64;

/// Formats a time as RFC 3339, which has no year after 9999.
pub fn timestamp(time: UnixTime) -> String {
    const LATEST: UnixTime = 253_402_300_799;
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(time.min(LATEST))).to_string()
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drain {
    pub since: Option<UnixTime>,
    pub until: Option<UnixTime>,
    pub disconnect: Option<Disconnect>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The drain stands for the cordon of this Node, and ends with it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cordoned: Option<String>,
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
    pub fn for_fleet(id: u32, nodes: usize) -> Self {
        Self { id, spread_seconds: spread_seconds(nodes) }
    }
}

/// Over this time a fleet's new handshakes are spread thinly enough for the apiservers.
pub fn spread_seconds(nodes: usize) -> u16 {
    const NODES_A_SECOND: usize = 50;
    nodes.div_ceil(NODES_A_SECOND).try_into().unwrap_or(u16::MAX)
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

#[test]
fn any_time_can_be_shown() {
    assert_eq!([timestamp(0), timestamp(u64::MAX)], ["1970-01-01T00:00:00Z", "9999-12-31T23:59:59Z"]);
}
