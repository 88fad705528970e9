//! Decides which node holds the floating VIP.
//!
//! The LAN decides. Whoever finds that nobody answers for the address claims it, which needs no API. Two holders find
//! each other by the same probes, and then the Lease says which stays; if it cannot be read, the lower MAC address
//! does.

#[cfg(test)]
mod tests;

use std::{net::SocketAddr, time::Duration};

use tracing::debug;

use crate::model::{BackendState, Dataplane, PlanEntry, Time, VipState};

pub type Mac = [u8; 6];

pub fn format_mac(mac: Mac) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// The time between probes while all is well, after one went unanswered, and after the holder resigned.
const PROBE_INTERVAL: Duration = ms(500);
const RETRY_INTERVAL: Duration = ms(100);
const TAKEOVER_INTERVAL: Duration = ms(25);
/// At least this many probes go unanswered before a claim. With a tenth of round trips lost, all fail once in 10^10
/// tries.
const MISSES: u32 = 10;
const MISSES_AFTER_RESIGNATION: u32 = 3;
/// When announcements follow a claim. The last gap repeats.
const ANNOUNCEMENT_GAPS: [Duration; 4] = [ms(200), ms(800), ms(2000), ms(10_000)];
/// How long the higher of two MAC addresses waits to learn whom the Lease names.
const LEASE_WAIT: Duration = ms(1000);
/// After this even the lower one gives way: its rival is not one of us, or knows that the Lease names it.
const LOWER_MAC_WAIT: Duration = ms(5000);
/// The one that the Lease names outlasts a rival that cannot read it.
const LEASE_HOLDER_WAIT: Duration = ms(7000);
/// A holder that has been without a link for this long has been replaced.
const LINK_DOWN_LIMIT: Duration = ms(1500);
/// A rival that has not answered for this long has given the address up.
const RIVAL_GONE: Duration = ms(1000);
/// This is longer than the other apiservers can take to be found unready as well, when etcd is the cause.
const KEEP_ONLY_LIMIT: Duration = ms(8000);

/// Whether this node may hold the address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Eligibility {
    Eligible,
    /// It does not claim the address, but keeps it for a while.
    KeepOnly,
    #[default]
    Ineligible,
}

impl Eligibility {
    /// `dataplane` and `state` are the floating VIP's, and `own` is this node's own apiserver.
    pub fn of(dataplane: Dataplane, state: VipState, plan: &[PlanEntry], own: Option<SocketAddr>) -> Self {
        let is_served = !matches!(state, VipState::Unserved | VipState::Shadowed);
        if dataplane != Dataplane::Local {
            return if is_served { Self::Eligible } else { Self::Ineligible };
        }
        let another_is_ready =
            plan.iter().any(|entry| Some(entry.address) != own && entry.state == BackendState::Ready);
        match plan.iter().find(|entry| Some(entry.address) == own) {
            // No other node would do better, as during `kubeadm init` or an outage of etcd.
            _ if !another_is_ready => Self::Eligible,
            Some(own) if is_served && own.works() && own.state != BackendState::Draining => Self::Eligible,
            Some(own) if is_served && matches!(own.state, BackendState::Unready | BackendState::Suspect) => {
                Self::KeepOnly
            }
            _ => Self::Ineligible,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Another machine answers for the address, or announces it.
    Held(Mac),
    /// The holder has given the address up.
    Resigned,
    /// The Lease names this machine.
    Lease(Mac),
    Eligibility(Eligibility),
    /// A probe could not be sent, so the silence means nothing.
    ProbeNotSent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Probe,
    Announce,
    /// Tell the others that this node has given the address up.
    Resign,
    ReadLease,
    /// The holder has stopped answering, and its apiserver has probably gone with it.
    SuspectBackends,
}

struct Conflict {
    since: Time,
    heard_at: Time,
    lease_holder: Option<Mac>,
}

enum Role {
    Standby { holder: Option<Mac>, misses: u32, needed: u32, gap: Duration },
    Holder { announced: usize, announce_at: Time, conflict: Option<Conflict> },
}

pub struct Election {
    own_mac: Mac,
    role: Role,
    probe_at: Time,
    eligibility: Eligibility,
    eligibility_since: Time,
    /// The first and the last of a run of probes that could not be sent.
    unsent_probes: Option<(Time, Time)>,
    rng: fastrand::Rng,
    actions: Vec<Action>,
}

impl Election {
    pub fn new(own_mac: Mac, now: Time, seed: u64) -> Self {
        let (role, rng) =
            (Role::Standby { holder: None, misses: 0, needed: 0, gap: PROBE_INTERVAL }, fastrand::Rng::with_seed(seed));
        let mut election = Self {
            own_mac,
            role,
            probe_at: now,
            eligibility: Eligibility::Ineligible,
            eligibility_since: now,
            unsent_probes: None,
            rng,
            actions: vec![],
        };
        election.stand_by(None, now, MISSES, RETRY_INTERVAL);
        election
    }

    pub fn holds(&self) -> bool {
        matches!(self.role, Role::Holder { .. })
    }

    pub fn holder(&self) -> Option<Mac> {
        if let Role::Standby { holder, .. } = self.role { holder } else { Some(self.own_mac) }
    }

    /// Probes are counted rather than timed, so that a stall of our own is never taken for silence. The number varies,
    /// so that standbys seldom claim together.
    fn stand_by(&mut self, holder: Option<Mac>, first_probe: Time, misses: u32, gap: Duration) {
        if self.holds() {
            self.actions.push(Action::Resign);
        }
        self.role = Role::Standby { holder, misses: 0, needed: misses + self.rng.u32(..4), gap };
        self.probe_at = first_probe + gap.mul_f64(self.rng.f64());
    }

    fn hold(&mut self, now: Time) {
        self.role = Role::Holder { announced: 0, announce_at: now, conflict: None };
    }

    pub fn handle_event(&mut self, event: Event, now: Time) {
        match (event, &mut self.role) {
            (Event::Held(rival), Role::Holder { conflict, .. }) => {
                let conflict = conflict.get_or_insert_with(|| {
                    self.actions.push(Action::ReadLease);
                    Conflict { since: now, heard_at: now, lease_holder: None }
                });
                conflict.heard_at = now;
                self.probe_at = self.probe_at.min(now + RETRY_INTERVAL);
                let wait = match conflict.lease_holder {
                    Some(named) if named == rival => Duration::ZERO,
                    Some(named) if named == self.own_mac => LEASE_HOLDER_WAIT,
                    _ if self.own_mac < rival => LOWER_MAC_WAIT,
                    _ => LEASE_WAIT,
                };
                if now >= conflict.since + wait {
                    debug!(?rival, lease_holder = ?conflict.lease_holder, ?wait, "giving way to another holder");
                    self.stand_by(Some(rival), now, MISSES, RETRY_INTERVAL);
                }
            }
            (Event::Held(holder), Role::Standby { .. }) => {
                self.stand_by(Some(holder), now + PROBE_INTERVAL - RETRY_INTERVAL, MISSES, RETRY_INTERVAL)
            }
            // Clients may have learnt the rival's address.
            (Event::Resigned, Role::Holder { conflict: Some(_), .. }) => self.hold(now),
            (Event::Resigned, Role::Standby { .. }) => {
                self.stand_by(None, now, MISSES_AFTER_RESIGNATION, TAKEOVER_INTERVAL)
            }
            (Event::Lease(named), Role::Holder { conflict: Some(conflict), .. }) => conflict.lease_holder = Some(named),
            (Event::Eligibility(eligibility), _) if eligibility != self.eligibility => {
                debug!(?eligibility, "eligibility for the floating VIP changed");
                (self.eligibility, self.eligibility_since) = (eligibility, now);
            }
            (Event::ProbeNotSent, _) => {
                let since = self
                    .unsent_probes
                    .filter(|&(_, last)| now < last + PROBE_INTERVAL * 2)
                    .map_or(now, |(first, _)| first);
                self.unsent_probes = Some((since, now));
                if !self.holds() || now >= since + LINK_DOWN_LIMIT {
                    self.stand_by(None, now + PROBE_INTERVAL, MISSES, RETRY_INTERVAL);
                }
            }
            _ => {}
        }
    }

    fn resigns_at(&self) -> Option<Time> {
        match self.eligibility {
            Eligibility::KeepOnly if self.holds() => Some(self.eligibility_since + KEEP_ONLY_LIMIT),
            Eligibility::Ineligible if self.holds() => Some(self.eligibility_since),
            _ => None,
        }
    }

    /// Returns everything that is due. Call it after each event, and at [`Election::deadline`].
    pub fn poll(&mut self, now: Time) -> Vec<Action> {
        if self.resigns_at().is_some_and(|at| at <= now) {
            self.stand_by(None, now, MISSES, RETRY_INTERVAL);
        }
        if self.probe_at <= now {
            self.probe(now);
        }
        // During a conflict, an announcement would only draw clients from a rival that may be the one to stay.
        if let Role::Holder { announced, announce_at, conflict: None } = &mut self.role
            && *announce_at <= now
        {
            *announce_at = now + ANNOUNCEMENT_GAPS[*announced];
            *announced = (*announced + 1).min(ANNOUNCEMENT_GAPS.len() - 1);
            self.actions.push(Action::Announce);
        }
        std::mem::take(&mut self.actions)
    }

    fn probe(&mut self, now: Time) {
        self.probe_at = now + PROBE_INTERVAL;
        match &mut self.role {
            Role::Holder { conflict: Some(conflict), .. } if now >= conflict.heard_at + RIVAL_GONE => self.hold(now),
            Role::Holder { .. } => {}
            Role::Standby { misses, needed, .. } if *misses >= *needed && self.eligibility == Eligibility::Eligible => {
                debug!(unanswered_probes = *misses, "claiming the floating VIP");
                return self.hold(now);
            }
            Role::Standby { misses, needed, holder, .. } if *misses >= *needed => *holder = None,
            Role::Standby { misses, gap, holder, .. } => {
                *misses += 1;
                self.probe_at = now + *gap;
                if *misses == 3 && holder.is_some() {
                    self.actions.push(Action::SuspectBackends);
                }
            }
        }
        self.actions.push(Action::Probe);
    }

    pub fn deadline(&self) -> Time {
        let announcement =
            if let Role::Holder { announce_at, conflict: None, .. } = self.role { Some(announce_at) } else { None };
        announcement.into_iter().chain(self.resigns_at()).fold(self.probe_at, Time::min)
    }
}
