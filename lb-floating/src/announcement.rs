//! What a node tells the routers about a floating VIP.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Announcement {
    #[default]
    Withdrawn,
    /// The route is made so unattractive that routers use it only when no node announces a better one.
    LastResort,
    Announced,
}

impl Announcement {
    pub const ALL: [Self; 3] = [Self::Withdrawn, Self::LastResort, Self::Announced];
}

impl fmt::Display for Announcement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
