//! Moving a drained backend's connections at an operator's word: each once, at a quiet moment, and only while another
//! backend is ready.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use super::traffic::{Sample, TrafficWatch};
use crate::model::{BackendState, Disconnect, PlanEntry, Time};

/// The time between two looks at the connections, and so between two resets.
const PACE: Duration = Duration::from_millis(250);
/// A node with many connections resets one in this many at each look.
const LOOKS_FOR_ALL: usize = 100;
/// client-go lists everything again if a watch ends within a second of its start.
const MIN_AGE: Duration = Duration::from_secs(2);
const QUIET: Duration = Duration::from_millis(500);
/// After this long, a connection that is never quiet is moved at any look that finds no request waiting on it.
const BUSY_TIMEOUT: Duration = Duration::from_secs(60);
const ATTEMPTS: u32 = 3;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DisconnectAction {
    /// Sample the backend's connections, once the dataplanes have the present plan.
    List,
    /// Reset the connections whose samples have these ids.
    Reset(Vec<u64>),
    /// The order is carried out. `stuck` connections did not take their RST.
    Finish { id: u32, moved: usize, stuck: usize },
}

pub struct Disconnects {
    runs: BTreeMap<SocketAddr, Run>,
    actions: Vec<(SocketAddr, DisconnectAction)>,
    rng: fastrand::Rng,
}

struct Run {
    order: Disconnect,
    step: Step,
    traffic: TrafficWatch,
    /// These were there at the first look. A later connection may be a moved client's, so it is left alone.
    connections: Option<BTreeMap<u64, Connection>>,
    per_look: usize,
    moved: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    /// No other backend is ready.
    Paused,
    LookAt(Time),
    Listing,
    Finished,
}

struct Connection {
    first_seen: Time,
    counts: (u32, u32),
    quiet_since: Time,
    attempts: u32,
    not_before: Time,
}

/// A client may be bound to its address family.
fn has_replacement(backend: SocketAddr, plan: &[PlanEntry]) -> bool {
    let is_alternative = |entry: &&PlanEntry| entry.address != backend && entry.address.is_ipv4() == backend.is_ipv4();
    plan.iter().filter(is_alternative).any(|entry| entry.state == BackendState::Ready && entry.weight > 0)
}

impl Disconnects {
    pub fn new(seed: u64) -> Self {
        Self { runs: BTreeMap::new(), actions: Vec::new(), rng: fastrand::Rng::with_seed(seed) }
    }

    /// Call this whenever the orders or the plan may have changed.
    pub fn update(&mut self, orders: &BTreeMap<SocketAddr, Disconnect>, plan: &[PlanEntry], now: Time) {
        self.runs.retain(|backend, run| orders.get(backend) == Some(&run.order));
        for (&backend, &order) in orders {
            let run = self.runs.entry(backend).or_insert_with(|| Run::new(order));
            run.step = match (run.step, has_replacement(backend, plan)) {
                (Step::Finished, _) => Step::Finished,
                (_, false) => Step::Paused,
                // A whole fleet sees a backend return in the same moment, so the delay is drawn anew each time.
                (Step::Paused, true) => {
                    Step::LookAt(now + Duration::from_secs(order.spread_seconds.into()).mul_f64(self.rng.f64()))
                }
                (step, true) => step,
            };
        }
    }

    /// Takes the result of [`DisconnectAction::List`], which is None if that failed.
    pub fn handle_list(&mut self, backend: SocketAddr, samples: Option<&[Sample]>, now: Time) {
        let Some(run) = self.runs.get_mut(&backend).filter(|run| run.step == Step::Listing) else { return };
        run.step = Step::LookAt(now + if samples.is_some() { PACE } else { RETRY_INTERVAL });
        if let Some(action) = samples.and_then(|samples| run.look(samples, now)) {
            self.actions.push((backend, action));
        }
    }

    pub fn poll(&mut self, now: Time) -> Vec<(SocketAddr, DisconnectAction)> {
        for (&backend, run) in &mut self.runs {
            if matches!(run.step, Step::LookAt(at) if at <= now) {
                run.step = Step::Listing;
                self.actions.push((backend, DisconnectAction::List));
            }
        }
        std::mem::take(&mut self.actions)
    }

    pub fn deadline(&self) -> Option<Time> {
        self.runs.values().filter_map(|run| if let Step::LookAt(at) = run.step { Some(at) } else { None }).min()
    }
}

impl Run {
    fn new(order: Disconnect) -> Self {
        Self { order, step: Step::Paused, traffic: TrafficWatch::default(), connections: None, per_look: 0, moved: 0 }
    }

    fn look(&mut self, samples: &[Sample], now: Time) -> Option<DisconnectAction> {
        self.traffic.observe(samples, now);
        let counts: BTreeMap<_, _> = samples.iter().map(|sample| (sample.id, (sample.sent, sample.received))).collect();
        let new =
            |counts| Connection { first_seen: now, counts, quiet_since: now, attempts: 0, not_before: now + MIN_AGE };
        let connections =
            self.connections.get_or_insert_with(|| counts.iter().map(|(&id, &counts)| (id, new(counts))).collect());
        self.per_look = self.per_look.max(connections.len().div_ceil(LOOKS_FOR_ALL));
        let ended = connections.extract_if(.., |id, _| !counts.contains_key(id));
        self.moved += ended.filter(|(_, connection)| connection.attempts > 0).count();
        if connections.values().all(|connection| connection.attempts >= ATTEMPTS) {
            self.step = Step::Finished;
            return Some(DisconnectAction::Finish { id: self.order.id, moved: self.moved, stuck: connections.len() });
        }
        let mut chosen = Vec::new();
        for (&id, connection) in connections {
            if std::mem::replace(&mut connection.counts, counts[&id]) != connection.counts {
                connection.quiet_since = now;
            }
            let is_quiet = now >= connection.quiet_since + QUIET || now >= connection.first_seen + BUSY_TIMEOUT;
            let is_due = connection.attempts < ATTEMPTS && now >= connection.not_before;
            if is_due && is_quiet && !self.traffic.is_waiting(id) && chosen.len() < self.per_look {
                (connection.attempts, connection.not_before) = (connection.attempts + 1, now + RETRY_INTERVAL);
                chosen.push(id);
            }
        }
        (!chosen.is_empty()).then_some(DisconnectAction::Reset(chosen))
    }
}
