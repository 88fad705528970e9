//! One node's pool on a virtual clock, with backends that answer as real apiservers do.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use super::{Action, Entry, Event, Identity, Member, Outcome, Pool, Time};

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Up,
    /// It drops SYNs, and serves the connections that it has.
    Overloaded,
    Stopping,
    Unready,
    Hung,
    Closed,
    Silent,
}

#[derive(Clone)]
struct Remote {
    condition: Condition,
    sentinel: bool,
    heard: Time,
}

pub struct World {
    pool: Pool,
    pub now: Time,
    /// The share of round trips that are lost.
    pub loss: f64,
    /// Audits work.
    pub has_sock_diag: bool,
    pub rng: fastrand::Rng,
    /// Every action so far, with its time and its backend.
    pub actions: Vec<(Time, usize, Action)>,
    remotes: Vec<Remote>,
    pending: BTreeMap<(Time, u64), (usize, Event)>,
    keepalive_at: Time,
}

fn address(index: usize) -> SocketAddr {
    ([192, 0, 2, index as u8], 6443).into()
}

impl World {
    pub fn new(backends: usize, dead_after: Duration, seed: u64) -> Self {
        let mut pool = Pool::new(dead_after, seed);
        let member = |index| Member { address: address(index), own: false, unlisted: false, drained: false };
        pool.set_members(&(0..backends).map(member).collect::<Vec<_>>(), Time::ZERO);
        let mut rng = fastrand::Rng::with_seed(!seed);
        let remotes = vec![Remote { condition: Condition::Up, sentinel: false, heard: Time::ZERO }; backends];
        let keepalive_at = ms(rng.u64(..1000));
        Self {
            pool,
            now: Time::ZERO,
            loss: 0.0,
            has_sock_diag: true,
            rng,
            actions: Vec::new(),
            remotes,
            pending: BTreeMap::new(),
            keepalive_at,
        }
    }

    pub fn make_own(&mut self, own: usize) {
        let member = |index| Member { address: address(index), own: index == own, unlisted: false, drained: false };
        self.pool.set_members(&(0..self.remotes.len()).map(member).collect::<Vec<_>>(), self.now);
    }

    pub fn condition(&self, index: usize) -> Condition {
        self.remotes[index].condition
    }

    pub fn set(&mut self, index: usize, condition: Condition) {
        // Clients of an overloaded backend hear from it all the time.
        if std::mem::replace(&mut self.remotes[index].condition, condition) == Condition::Overloaded {
            self.remotes[index].heard = self.now;
        }
        if condition == Condition::Closed && std::mem::take(&mut self.remotes[index].sentinel) {
            self.report(index, ms(1), Event::Closed);
        }
    }

    pub fn report(&mut self, index: usize, delay: Duration, event: Event) {
        self.pending.insert((self.now + delay, self.rng.u64(..)), (index, event));
    }

    pub fn plan(&self) -> Vec<Entry> {
        self.pool.plan(self.now)
    }

    pub fn run(&mut self, duration: Duration) {
        let end = self.now + duration;
        for _ in 0..1_000_000 {
            for (backend, action) in self.pool.poll(self.now) {
                let index = (0..self.remotes.len()).find(|&index| address(index) == backend).unwrap();
                self.actions.push((self.now, index, action));
                self.perform(index, action);
            }
            let event_at = self.pending.first_key_value().map(|((at, _), _)| *at);
            let next = self.pool.deadline(self.now).into_iter().chain(event_at).fold(self.keepalive_at, Time::min);
            self.now = self.now.max(next.min(end));
            if next > end {
                return;
            }
            if event_at == Some(next) {
                let (index, event) = self.pending.pop_first().unwrap().1;
                self.pool.observe(address(index), event, self.now);
            } else if next == self.keepalive_at {
                self.keepalive_at += ms(1000);
                (0..self.remotes.len()).for_each(|index| self.keep_alive(index));
            }
        }
        panic!("the pool's deadline does not move on from {:?}", self.now);
    }

    fn round_trip(&mut self, index: usize) -> bool {
        self.remotes[index].condition != Condition::Silent && self.rng.f64() >= self.loss
    }

    fn keep_alive(&mut self, index: usize) {
        if self.remotes[index].sentinel && self.remotes[index].heard + ms(1500) <= self.now {
            if self.round_trip(index) {
                self.remotes[index].heard = self.now;
            } else {
                self.report(index, ms(300), Event::Trouble);
            }
        }
    }

    fn perform(&mut self, index: usize, action: Action) {
        let (now, Remote { condition, sentinel, heard }) = (self.now, self.remotes[index].clone());
        match action {
            Action::Probe => {
                // TCP sends a lost request again.
                let (delay, outcome) = match condition {
                    Condition::Silent | Condition::Overloaded if !sentinel => (1500, Outcome::Unreachable),
                    Condition::Silent | Condition::Hung => (5000, Outcome::Unready("it hangs".into())),
                    Condition::Up | Condition::Overloaded => (2, Outcome::Ready),
                    Condition::Stopping => (2, Outcome::ShuttingDown),
                    Condition::Unready => (2000, Outcome::Unready("etcd".into())),
                    Condition::Closed => (1, Outcome::Refused),
                };
                if condition != Condition::Silent && !matches!(outcome, Outcome::Unreachable | Outcome::Refused) {
                    self.remotes[index] = Remote { condition, sentinel: true, heard: now };
                }
                self.report(index, ms(delay), Event::Probed { started: now, outcome, identity: Identity::Unknown });
            }
            Action::Knock if condition != Condition::Overloaded && self.round_trip(index) => {
                self.report(index, ms(1), Event::Knocked { sent: now, accepted: condition != Condition::Closed });
            }
            Action::Audit { since } => self.report(
                index,
                ms(0),
                Event::Audited { heard: self.has_sock_diag && (heard >= since || condition == Condition::Overloaded) },
            ),
            Action::HangUp => self.remotes[index].sentinel = false,
            Action::Knock | Action::Clear | Action::Reset(_) => {}
        }
    }
}
