//! One node's pool on a virtual clock, with backends that answer as real apiservers do.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use crate::{
    model::{BackendState, Member, MemberStatus, PlanEntry, Time},
    pool::{Action, Event, Identity, Pool, ProbeOutcome},
};

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Up,
    /// It is up, and answers our probes with 401.
    Denying,
    /// It is up, and belongs to another cluster.
    Foreign,
    /// It drops SYNs, and serves the connections that it has.
    Overloaded,
    /// It accepts connections, and closes them without an answer.
    Broken,
    Stopping,
    Unready,
    Hung,
    Closed,
    Silent,
}

#[derive(Clone)]
struct Remote {
    condition: Condition,
    has_probe_connection: bool,
    last_heard: Time,
}

pub struct World {
    pub pool: Pool,
    pub now: Time,
    /// The share of round trips that are lost.
    pub loss: f64,
    /// The share of resets that fail.
    pub reset_failures: f64,
    pub has_sock_diag: bool,
    pub rng: fastrand::Rng,
    /// Every action so far, with its time and its backend.
    pub actions: Vec<(Time, usize, Action)>,
    pub members: Vec<Member>,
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
        let member =
            |index| Member { address: address(index), own: false, status: MemberStatus::Current, drained: false };
        let members: Vec<_> = (0..backends).map(member).collect();
        pool.set_members(&members, Time::ZERO);
        let mut rng = fastrand::Rng::with_seed(!seed);
        let remote = Remote { condition: Condition::Up, has_probe_connection: false, last_heard: Time::ZERO };
        let keepalive_at = ms(rng.u64(..1000));
        Self {
            pool,
            now: Time::ZERO,
            loss: 0.0,
            reset_failures: 0.0,
            has_sock_diag: true,
            rng,
            actions: Vec::new(),
            members,
            remotes: vec![remote; backends],
            pending: BTreeMap::new(),
            keepalive_at,
        }
    }

    /// A pool that has been running for a while with every backend up.
    pub fn settled(backends: usize, seed: u64) -> Self {
        let mut world = Self::new(backends, ms(1000), seed);
        world.run(ms(20_000));
        world.actions.clear();
        world
    }

    pub fn change_member(&mut self, index: usize, change: impl FnOnce(&mut Member)) {
        change(&mut self.members[index]);
        self.pool.set_members(&self.members, self.now);
    }

    pub fn condition(&self, index: usize) -> Condition {
        self.remotes[index].condition
    }

    pub fn set(&mut self, index: usize, condition: Condition) {
        let remote = &mut self.remotes[index];
        let before = std::mem::replace(&mut remote.condition, condition);
        // Clients of an overloaded backend hear from it all the time.
        if before == Condition::Overloaded {
            remote.last_heard = self.now;
        }
        let is_new_process = (before == Condition::Foreign) != (condition == Condition::Foreign);
        let closes = matches!(condition, Condition::Closed | Condition::Broken)
            || (is_new_process && condition != Condition::Silent);
        if closes && std::mem::take(&mut remote.has_probe_connection) {
            self.report(index, ms(1), Event::ProbeConnectionClosed);
        }
    }

    pub fn report(&mut self, index: usize, delay: Duration, event: Event) {
        self.pending.insert((self.now + delay, self.rng.u64(..)), (index, event));
    }

    pub fn plan(&self) -> Vec<PlanEntry> {
        self.pool.plan(self.now)
    }

    /// Each reset so far, with its time, its backend and the state that caused it.
    pub fn resets(&self) -> Vec<(Time, usize, BackendState)> {
        let reset = |&(at, index, action)| match action {
            Action::Reset(state) => Some((at, index, state)),
            _ => None,
        };
        self.actions.iter().filter_map(reset).collect()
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
                self.pool.handle_event(address(index), event, self.now);
            } else if next == self.keepalive_at {
                self.keepalive_at += ms(1000);
                for index in 0..self.remotes.len() {
                    self.send_keepalive(index);
                }
            }
        }
        panic!("the pool's deadline does not move on from {:?}", self.now);
    }

    fn round_trip(&mut self, index: usize) -> bool {
        self.remotes[index].condition != Condition::Silent && self.rng.f64() >= self.loss
    }

    fn send_keepalive(&mut self, index: usize) {
        if self.remotes[index].has_probe_connection && self.remotes[index].last_heard + ms(1500) <= self.now {
            if self.round_trip(index) {
                self.remotes[index].last_heard = self.now;
            } else {
                self.report(index, ms(300), Event::ConnectionTrouble);
            }
        }
    }

    fn probe(&mut self, index: usize) {
        let Remote { condition, has_probe_connection, .. } = self.remotes[index];
        // Loss plays no part, because TCP sends a lost request again.
        let (delay, outcome) = match condition {
            Condition::Silent | Condition::Overloaded if !has_probe_connection => (1500, ProbeOutcome::Unreachable),
            Condition::Silent | Condition::Hung => (5000, ProbeOutcome::Unready("it hangs".into())),
            Condition::Up | Condition::Foreign | Condition::Overloaded => (2, ProbeOutcome::Ready),
            Condition::Denying => (2, ProbeOutcome::Denied),
            Condition::Broken => (2, ProbeOutcome::Broken("it closed the connection".into())),
            Condition::Stopping => (2, ProbeOutcome::ShuttingDown),
            Condition::Unready => (2000, ProbeOutcome::Unready("etcd".into())),
            Condition::Closed => (1, ProbeOutcome::Refused),
        };
        let identity = match condition {
            Condition::Foreign => Identity::Foreign("unknown issuer".into()),
            Condition::Broken | Condition::Hung | Condition::Silent => Identity::Unknown,
            _ if outcome.connected() => Identity::Ours,
            _ => Identity::Unknown,
        };
        if condition != Condition::Silent && outcome.connected() {
            let has_probe_connection = condition != Condition::Broken;
            self.remotes[index] = Remote { condition, has_probe_connection, last_heard: self.now };
        }
        self.report(index, ms(delay), Event::Probed { started: self.now, outcome, identity });
    }

    fn perform(&mut self, index: usize, action: Action) {
        let Remote { condition, last_heard, .. } = self.remotes[index];
        match action {
            Action::Probe => self.probe(index),
            Action::SynProbe if condition != Condition::Overloaded && self.round_trip(index) => {
                let accepted = condition != Condition::Closed;
                self.report(index, ms(1), Event::SynAnswered { sent: self.now, accepted });
            }
            Action::CheckRecentTraffic { since } => {
                let found = self.has_sock_diag && (last_heard >= since || condition == Condition::Overloaded);
                self.report(index, ms(0), Event::RecentTraffic { found });
            }
            Action::CloseProbeConnection => self.remotes[index].has_probe_connection = false,
            Action::Reset(_) if self.rng.f64() < self.reset_failures => self.report(index, ms(1), Event::ResetFailed),
            Action::SynProbe | Action::ClearPassOver | Action::Reset(_) => {}
        }
    }
}
