//! Turns what is known about a backend into its line in the plan.

use lb_common::Tier;

use super::{Backend, Health, new_connections::Admission, readiness::SLOW_PROBE};
use crate::{
    backends::pool::event::ProbeOutcome,
    model::{BackendReason as Reason, BackendState as State, MemberStatus, PlanEntry, Time},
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
                _ if self.recovery.returning || self.fails_new_connections() => tier.max(Tier::Answering),
                // Otherwise it would seem to wait for nothing but the end of its drain.
                _ if self.member.drained && self.recovery.hold(now) == Some(Reason::MayBeStarting) => {
                    tier.max(Tier::Answering)
                }
                _ => tier,
            },
            weight: if self.is_removed() { 0 } else { self.recovery.weight(now) },
            may_be_reachable: self.ever_connected || self.health == Health::Unprobed,
        }
    }

    /// The first rule that applies wins.
    fn rank(&self, now: Time) -> (State, Tier, Option<Reason>) {
        let (state, tier, reason) = match (&self.health, self.why_backup(now), self.recovery.hold(now)) {
            (Health::Dead, ..) => (State::Dead, Tier::LastResort, Reason::Silent),
            (Health::Refusing, ..) => (State::Refusing, Tier::LastResort, Reason::PortClosed),
            (Health::Unready(reason), ..) => (State::Unready, Tier::Answering, reason.clone()),
            (Health::Stopping, ..) => (State::Draining, Tier::Backup, Reason::ShuttingDown),
            (_, Some(reason), _) => (State::Draining, Tier::Backup, reason),
            (Health::Unprobed, ..) => (State::Suspect, Tier::LastResort, Reason::NotProbed),
            (Health::Doubtful, ..) if self.recovery.returning => (State::Suspect, Tier::Answering, Reason::NotYetReady),
            (Health::Doubtful, ..) => (State::Suspect, Tier::Suspect, Reason::ClosedProbeConnection),
            (Health::Ready, _, Some(reason)) => (State::Suspect, Tier::Backup, reason),
            (Health::Ready, ..) => match self.why_suspected(now) {
                Some(reason) => (State::Suspect, Tier::Suspect, reason),
                None => {
                    let tier = if self.member.own { Tier::Own } else { Tier::Ready };
                    return (State::Ready, tier, self.why_readiness_is_unknown());
                }
            },
        };
        (state, tier, Some(reason))
    }

    fn why_suspected(&self, now: Time) -> Option<Reason> {
        let keeps_clients_waiting = self.failing_since(now).is_some_and(|since| now >= since + SLOW_PROBE)
            && self.readiness.waiting_since(now).is_some();
        match &self.new_connections.admission {
            Admission::Failing(why) => Some(Reason::NewConnectionsFail(why.clone())),
            Admission::InDoubt { .. } => Some(Reason::ConnectionFailed),
            Admission::Working if keeps_clients_waiting => Some(Reason::ClientsWait),
            Admission::Working => self.suspect.then_some(Reason::ConnectionTrouble),
        }
    }

    fn why_readiness_is_unknown(&self) -> Option<Reason> {
        match &self.last_pass {
            Some(ProbeOutcome::Denied) => Some(Reason::ReadinessDenied),
            Some(ProbeOutcome::Incompatible(why)) => Some(Reason::TlsIncompatible(why.clone())),
            _ => None,
        }
    }

    /// Why the backend should get no new connections, however healthy it is.
    fn why_backup(&self, now: Time) -> Option<Reason> {
        match self.member.status {
            MemberStatus::Removed => Some(Reason::Removed),
            _ if self.member.drained => Some(Reason::Drained),
            MemberStatus::Unlisted if !self.recovery.may_be_listed_soon(now) => Some(Reason::Unlisted),
            MemberStatus::KubeconfigServer => Some(Reason::KubeconfigServer),
            MemberStatus::FormerSeed => Some(Reason::FormerSeed),
            MemberStatus::Inherited => Some(Reason::Inherited),
            MemberStatus::Unlisted | MemberStatus::Current => None,
        }
    }
}
