//! Decides whether this node announces a route to a floating VIP.
//!
//! There is no election, and no node hears from another. Each withdraws its route when it cannot serve and another can.
//! Any change makes the routers rehash connections, so a fault that all nodes share, such as an outage of etcd, changes
//! nothing. A node that cannot tell the two cases apart announces a last resort, and leaves the choice to the routers.

#[cfg(test)]
mod tests;

use std::{fmt, net::SocketAddr, time::Duration};

use lb_common::Tier;
use lb_core::model::{BackendReason, BackendState, Dataplane, PlanEntry, Time};
use tracing::debug;

use crate::Announcement;

/// Routers go on sending clients for this long after a withdrawal.
pub const CONVERGENCE: Duration = Duration::from_millis(300);

/// The address is on the node before its route is announced, and until the routers have heard that it has gone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AddressNeed {
    #[default]
    None,
    Announced,
    Until(Time),
}

impl AddressNeed {
    pub fn update(&mut self, announcement: Announcement, now: Time) {
        *self = match *self {
            _ if announcement != Announcement::Withdrawn => Self::Announced,
            Self::Announced => Self::Until(now + CONVERGENCE),
            Self::Until(end) if now < end => Self::Until(end),
            Self::Until(_) | Self::None => Self::None,
        };
    }
}

/// How a floating VIP's path stands on this node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// Its dataplane is being loaded or changed.
    Changing,
    Untested,
    Working,
    FailsSelfTest,
    Unserved,
}

#[derive(Clone, Copy, Debug)]
pub struct Situation<'a> {
    pub vip: SocketAddr,
    pub dataplane: Dataplane,
    pub path: Path,
    pub plan: &'a [PlanEntry],
    /// These are the addresses of the node's own apiserver.
    pub own: &'a [SocketAddr],
    /// Its apiserver is drained for a cordon, so the machine may soon be switched off.
    pub is_cordoned: bool,
}

/// Why a route is not simply announced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Starting,
    Unserved,
    FailsSelfTest,
    NoBackendAnswers,
    NoBackendIsReady,
    MayBeCutOff,
    OwnApiserverIsDown,
    OwnApiserverIsUnready,
    OwnApiserverIsDraining,
    OwnApiserverIsBackup,
    Cordoned,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Starting => "this node has not yet been seen to serve it",
            Self::Unserved => "this node cannot serve it",
            Self::FailsSelfTest => "its self-test fails, or its flow table is full",
            Self::NoBackendAnswers => "no backend answers",
            Self::NoBackendIsReady => "no backend is ready, so no other node would do better",
            Self::MayBeCutOff => "no backend is ready, and this node may be cut off from those that are",
            Self::OwnApiserverIsDown => "this node's apiserver does not answer",
            Self::OwnApiserverIsUnready => "this node's apiserver is not ready, and another is",
            Self::OwnApiserverIsDraining => "this node's apiserver is draining, and another is ready",
            Self::Cordoned => "this node is cordoned",
            Self::OwnApiserverIsBackup => "this node's apiserver is held out or unlisted, and another is ready",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub announcement: Announcement,
    pub reason: Option<Reason>,
}

impl Default for Route {
    fn default() -> Self {
        Self::withdrawn(Reason::Starting)
    }
}

impl Route {
    const ANNOUNCED: Self = Self { announcement: Announcement::Announced, reason: None };

    fn withdrawn(reason: Reason) -> Self {
        Self { announcement: Announcement::Withdrawn, reason: Some(reason) }
    }

    fn last_resort(reason: Reason) -> Self {
        Self { announcement: Announcement::LastResort, reason: Some(reason) }
    }

    /// The pool has shown that the clients of this node's own apiserver would be better off at another.
    pub fn handle_own_apiserver_reset(&mut self, dataplane: Dataplane) {
        if dataplane == Dataplane::Local {
            *self = Self::withdrawn(Reason::OwnApiserverIsUnready);
        }
    }

    pub fn update(&mut self, situation: &Situation) {
        let next = match (situation.path, situation.dataplane) {
            (Path::Changing, _) => *self,
            (_, Dataplane::Local) => self.with_own_apiserver(situation),
            (Path::Unserved, _) => Self::withdrawn(Reason::Unserved),
            _ => self.with_any_backend(situation),
        };
        if next != *self {
            debug!(vip = %situation.vip, from = ?self, to = ?next, "the route changes");
            *self = next;
        }
    }

    fn with_any_backend(self, situation: &Situation) -> Self {
        let Situation { vip, dataplane, path, plan, own, is_cordoned } = *situation;
        let is_usable = |entry: &&PlanEntry| entry.weight > 0 && dataplane.can_forward(vip, entry.address);
        let usable: Vec<_> = plan.iter().filter(is_usable).collect();
        if !usable.iter().any(|entry| entry.answers()) {
            Self::withdrawn(Reason::NoBackendAnswers)
        } else if path == Path::FailsSelfTest {
            Self::last_resort(Reason::FailsSelfTest)
        } else if is_cordoned {
            Self::last_resort(Reason::Cordoned)
        } else if !usable.iter().any(|entry| entry.works()) {
            Self::while_none_is_ready(usable.into_iter().filter(|entry| !own.contains(&entry.address)))
        } else if path == Path::Working {
            Self::ANNOUNCED
        } else {
            self
        }
    }

    fn with_own_apiserver(self, situation: &Situation) -> Self {
        let Situation { path, plan, own, .. } = *situation;
        let (own, others): (Vec<_>, Vec<_>) = plan.iter().partition(|entry| own.contains(&entry.address));
        let Some(own) = own.into_iter().filter(|entry| entry.answers()).max_by_key(|entry| entry.tier) else {
            return Self::withdrawn(Reason::OwnApiserverIsDown);
        };
        let another_is_ready = others.iter().any(|entry| entry.takes_clients());
        match (own.tier, &own.reason) {
            _ if path == Path::Unserved => Self::withdrawn(Reason::Unserved),
            (Tier::Own | Tier::Ready | Tier::Suspect, _) => Self::ANNOUNCED,
            (Tier::Backup, _) if !another_is_ready => Self::ANNOUNCED,
            (Tier::Backup, Some(BackendReason::ShuttingDown | BackendReason::Drained)) => {
                Self::withdrawn(Reason::OwnApiserverIsDraining)
            }
            (Tier::Backup, _) => Self::last_resort(Reason::OwnApiserverIsBackup),
            _ if !another_is_ready => Self::while_none_is_ready(others.into_iter()),
            (_, Some(BackendReason::NewConnectionsFail(_))) => Self::withdrawn(Reason::OwnApiserverIsUnready),
            _ if self.announcement == Announcement::Withdrawn => Self::withdrawn(Reason::OwnApiserverIsUnready),
            // The other's last pass may be from before an outage of etcd. The pool is finding that out.
            _ => self,
        }
    }

    /// A backend on another machine that says it cannot serve shows that the fault is not this node's.
    fn while_none_is_ready<'a>(others: impl Iterator<Item = &'a PlanEntry>) -> Self {
        let says_so = |entry: &&PlanEntry| {
            matches!(entry.state, BackendState::Unready | BackendState::Refusing)
                || entry.works()
                || entry.reason == Some(BackendReason::NotYetReady)
        };
        let others: Vec<_> = others.collect();
        if others.is_empty() || others.iter().any(says_so) {
            Self { reason: Some(Reason::NoBackendIsReady), ..Self::ANNOUNCED }
        } else {
            Self::last_resort(Reason::MayBeCutOff)
        }
    }
}
