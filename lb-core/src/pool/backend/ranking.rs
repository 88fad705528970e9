//! Turns what is known about a backend into its line in the plan.

use lb_common::Tier;

use super::{Backend, Health};
use crate::{
    model::{BackendReason as Reason, BackendState as State, MemberStatus, PlanEntry, Time},
    pool::event::ProbeOutcome,
};

impl Backend {
    pub fn plan_entry(&self, now: Time) -> PlanEntry {
        let (state, tier, reason) = self.rank(now);
        PlanEntry {
            address: self.member.address,
            state,
            reason,
            // Being drained or unlisted never lifts a backend above what its health allows.
            tier: match self.health {
                Health::Unprobed => Tier::LastResort,
                _ if self.recovery.returning => tier.max(Tier::Answering),
                _ => tier,
            },
            weight: if self.is_removed() { 0 } else { self.recovery.weight(now) },
            may_be_reachable: self.ever_connected || self.health == Health::Unprobed,
        }
    }

    /// The first rule that applies wins.
    fn rank(&self, now: Time) -> (State, Tier, Option<Reason>) {
        let (state, tier, reason) = match (&self.health, self.why_spared(now), self.recovery.hold(now)) {
            (Health::Dead, ..) => (State::Dead, Tier::LastResort, Reason::Silent),
            (Health::Refusing, ..) => (State::Refusing, Tier::LastResort, Reason::PortClosed),
            (Health::Unready(reason), ..) => (State::Unready, Tier::Answering, reason.clone()),
            (Health::Stopping, ..) => (State::Draining, Tier::Spared, Reason::ShuttingDown),
            (_, Some(reason), _) => (State::Draining, Tier::Spared, reason),
            (Health::Unprobed, ..) => (State::Suspect, Tier::LastResort, Reason::NotProbed),
            (Health::Doubtful, ..) if self.recovery.returning => (State::Suspect, Tier::Answering, Reason::NotYetReady),
            (Health::Doubtful, ..) => (State::Suspect, Tier::Suspect, Reason::ClosedProbeConnection),
            (Health::Ready, _, Some(reason)) => (State::Suspect, Tier::Spared, reason),
            (Health::Ready, ..) if self.suspect => (State::Suspect, Tier::Suspect, Reason::ConnectionTrouble),
            (Health::Ready, ..) => {
                let tier = if self.member.own { Tier::Own } else { Tier::Ready };
                let denied = self.last_pass == Some(ProbeOutcome::Denied);
                return (State::Ready, tier, denied.then_some(Reason::ReadinessDenied));
            }
        };
        (state, tier, Some(reason))
    }

    /// Why the backend should get no new connections, however healthy it is.
    fn why_spared(&self, now: Time) -> Option<Reason> {
        match self.member.status {
            MemberStatus::Removed => Some(Reason::Removed),
            _ if self.member.drained => Some(Reason::Drained),
            MemberStatus::Unlisted if !self.recovery.may_be_listed_soon(now) => Some(Reason::Unlisted),
            MemberStatus::Inherited => Some(Reason::Inherited),
            MemberStatus::Unlisted | MemberStatus::Current => None,
        }
    }
}
