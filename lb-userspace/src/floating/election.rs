//! Who holds the floating VIP. There is no socket and no clock here: events and the time go in, and actions come out.
//!
//! The LAN decides. Whoever finds that nobody answers for the address claims it, which needs no API. Two holders find
//! each other by the same probes, and then the Lease says which stays; without its word, the lower MAC address does.

use std::time::Duration;

use crate::pool::Time;

pub type Mac = [u8; 6];

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Between probes while all is well, after one went unanswered, and after a farewell.
const CALM: Duration = ms(500);
const WORRIED: Duration = ms(100);
const EAGER: Duration = ms(25);
/// Unanswered probes before a claim, at least. With a tenth of round trips lost, all fail once in 10^10 tries.
const MISSES: u32 = 10;
const MISSES_AFTER_FAREWELL: u32 = 3;
/// When announcements follow a claim. The last gap repeats.
const ANNOUNCEMENT_GAPS: [Duration; 4] = [ms(200), ms(800), ms(2000), ms(10_000)];
/// How long the higher of two MAC addresses waits for the Lease's word.
const LEASE_WAIT: Duration = ms(1000);
/// After this even the lower one gives way: its rival is not one of us, or knows that the Lease names it.
const STRANGER_WAIT: Duration = ms(5000);
/// The one that the Lease names outlasts a rival that cannot read it.
const NAMED_WAIT: Duration = ms(7000);
/// A holder that has been without a link for this long has been replaced.
const DEAF_LIMIT: Duration = ms(1500);
const RIVAL_GONE: Duration = ms(1000);
/// Longer than the others can take to be found unready as well, when etcd is the cause.
const DOUBT_LIMIT: Duration = ms(8000);

/// Whether this node is a good place for the address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fitness {
    Fit,
    /// It does not claim the address, but keeps it for a while.
    Doubtful,
    #[default]
    Unfit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Another machine answers for the address, or announces it.
    Held(Mac),
    Farewell,
    /// Whom the Lease names.
    Lease(Mac),
    Fitness(Fitness),
    /// A probe could not be sent, so the silence means nothing.
    Deaf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Probe,
    Announce,
    Farewell,
    ReadLease,
    /// The holder has stopped answering, and its apiserver has probably gone with it.
    Alarm,
}

struct Conflict {
    since: Time,
    heard_at: Time,
    named: Option<Mac>,
}

enum Role {
    Standby { holder: Option<Mac>, misses: u32, needed: u32, gap: Duration },
    Holder { announced: usize, announce_at: Time, conflict: Option<Conflict> },
}

pub struct Election {
    me: Mac,
    role: Role,
    probe_at: Time,
    fitness: Fitness,
    fitness_since: Time,
    /// The first and the last of a run of probes that could not be sent.
    deaf: Option<(Time, Time)>,
    rng: fastrand::Rng,
    actions: Vec<Action>,
}

impl Election {
    pub fn new(me: Mac, now: Time, seed: u64) -> Self {
        let (role, rng) =
            (Role::Standby { holder: None, misses: 0, needed: 0, gap: CALM }, fastrand::Rng::with_seed(seed));
        let mut election = Self {
            me,
            role,
            probe_at: now,
            fitness: Fitness::Unfit,
            fitness_since: now,
            deaf: None,
            rng,
            actions: vec![],
        };
        election.stand_by(None, now, MISSES, WORRIED);
        election
    }

    pub fn holds(&self) -> bool {
        matches!(self.role, Role::Holder { .. })
    }

    pub fn holder(&self) -> Option<Mac> {
        if let Role::Standby { holder, .. } = self.role { holder } else { Some(self.me) }
    }

    /// Probes are counted rather than timed, so that a stall of our own is never taken for silence. The number varies,
    /// so that standbys seldom claim together.
    fn stand_by(&mut self, holder: Option<Mac>, first_probe: Time, misses: u32, gap: Duration) {
        if self.holds() {
            self.actions.push(Action::Farewell);
        }
        self.role = Role::Standby { holder, misses: 0, needed: misses + self.rng.u32(..4), gap };
        self.probe_at = first_probe + gap.mul_f64(self.rng.f64());
    }

    fn hold(&mut self, now: Time) {
        self.role = Role::Holder { announced: 0, announce_at: now, conflict: None };
    }

    pub fn observe(&mut self, event: Event, now: Time) {
        match (event, &mut self.role) {
            (Event::Held(rival), Role::Holder { conflict, .. }) => {
                let conflict = conflict.get_or_insert_with(|| {
                    self.actions.push(Action::ReadLease);
                    Conflict { since: now, heard_at: now, named: None }
                });
                conflict.heard_at = now;
                self.probe_at = self.probe_at.min(now + WORRIED);
                let patience = match conflict.named {
                    Some(named) if named == rival => Duration::ZERO,
                    Some(named) if named == self.me => NAMED_WAIT,
                    _ if self.me < rival => STRANGER_WAIT,
                    _ => LEASE_WAIT,
                };
                if now >= conflict.since + patience {
                    self.stand_by(Some(rival), now, MISSES, WORRIED);
                }
            }
            (Event::Held(holder), Role::Standby { .. }) => {
                self.stand_by(Some(holder), now + CALM - WORRIED, MISSES, WORRIED)
            }
            // Clients may have learnt the rival's address.
            (Event::Farewell, Role::Holder { conflict: Some(_), .. }) => self.hold(now),
            (Event::Farewell, Role::Standby { .. }) => self.stand_by(None, now, MISSES_AFTER_FAREWELL, EAGER),
            (Event::Lease(named), Role::Holder { conflict: Some(conflict), .. }) => conflict.named = Some(named),
            (Event::Fitness(fitness), _) if fitness != self.fitness => {
                (self.fitness, self.fitness_since) = (fitness, now);
            }
            (Event::Deaf, _) => {
                let since = self.deaf.filter(|&(_, last)| now < last + CALM * 2).map_or(now, |(first, _)| first);
                self.deaf = Some((since, now));
                if !self.holds() || now >= since + DEAF_LIMIT {
                    self.stand_by(None, now + CALM, MISSES, WORRIED);
                }
            }
            _ => {}
        }
    }

    fn resigns_at(&self) -> Option<Time> {
        match self.fitness {
            Fitness::Doubtful if self.holds() => Some(self.fitness_since + DOUBT_LIMIT),
            Fitness::Unfit if self.holds() => Some(self.fitness_since),
            _ => None,
        }
    }

    /// Everything that is due. Call it after each event, and at [`Election::deadline`].
    pub fn poll(&mut self, now: Time) -> Vec<Action> {
        if self.resigns_at().is_some_and(|at| at <= now) {
            self.stand_by(None, now, MISSES, WORRIED);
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
        self.probe_at = now + CALM;
        match &mut self.role {
            Role::Holder { conflict: Some(conflict), .. } if now >= conflict.heard_at + RIVAL_GONE => self.hold(now),
            Role::Holder { .. } => {}
            Role::Standby { misses, needed, .. } if *misses >= *needed && self.fitness == Fitness::Fit => {
                return self.hold(now);
            }
            Role::Standby { misses, needed, holder, .. } if *misses >= *needed => *holder = None,
            Role::Standby { misses, gap, holder, .. } => {
                *misses += 1;
                self.probe_at = now + *gap;
                self.actions.extend((*misses == 3 && holder.is_some()).then_some(Action::Alarm));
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
