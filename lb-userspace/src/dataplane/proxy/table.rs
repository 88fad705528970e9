//! The proxy's plan and connections, which its worker and its own thread share.

use std::{
    collections::HashMap,
    io,
    mem::{Discriminant, discriminant},
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use lb_common::{PASS_OVER_NS, Tier, choice_key, tier_from_lan};
use lb_core::{
    backends::pool::{Event, Sample},
    frontends::vip::Depth,
    model::{Dataplane, PlanEntry},
};
use tokio::{sync::oneshot, task::AbortHandle};

use super::progress::Progress;
use crate::{
    control::schema::{CounterRow, Flow},
    dataplane::worker::{DataplaneReport, FlowKey, Reporter, sample_id},
};

const REPORT_INTERVAL: Duration = Duration::from_millis(50);

pub struct Shared {
    table: Mutex<Table>,
    pub floating: Vec<SocketAddr>,
    pub limit: u64,
    pub reporter: Reporter,
}

impl Shared {
    pub fn new(floating: Vec<SocketAddr>, limit: u64, reporter: Reporter) -> Self {
        Self { table: Mutex::default(), floating, limit, reporter }
    }

    pub fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn report(&self, backend: SocketAddr, evidence: Event) {
        if self.table().record(backend, &evidence) {
            (self.reporter)(DataplaneReport::Evidence(backend, evidence));
        }
    }

    /// Sends a RST to the established connections that are chosen by their VIP, backend and sample's id, and returns
    /// how many.
    pub fn reset(&self, chosen: impl Fn(SocketAddr, SocketAddr, u64) -> bool) -> Vec<SocketAddr> {
        let is_chosen = |&(&id, c): &(&u64, &Connection)| {
            c.source.is_some()
                && c.backend.is_some_and(|backend| chosen(c.vip, backend, sample_id(Dataplane::Proxy, id)))
        };
        // A task takes the lock as it ends.
        let (tasks, clients): (Vec<_>, _) =
            self.table().connections.iter().filter(is_chosen).map(|(_, c)| (c.task.clone(), c.client)).unzip();
        for task in &tasks {
            task.abort();
        }
        clients
    }
}

pub struct Connection {
    pub client: SocketAddr,
    pub vip: SocketAddr,
    backend: Option<SocketAddr>,
    /// Our end of the connection to the backend, once it is established.
    pub source: Option<SocketAddr>,
    pub task: AbortHandle,
    progress: Arc<Progress>,
    opened_at: Instant,
}

impl Connection {
    fn established_backend(&self) -> Option<SocketAddr> {
        self.backend.filter(|_| self.source.is_some())
    }
}

#[derive(Default)]
pub struct Table {
    pub plan: Vec<PlanEntry>,
    pub connections: HashMap<u64, Connection>,
    pub counts: HashMap<SocketAddr, u64>,
    passed_over: HashMap<SocketAddr, Instant>,
    /// When the agent was last told each kind of evidence about each backend.
    reported: HashMap<(SocketAddr, Discriminant<Event>), Instant>,
    /// Why each port that is wanted and not yet ours cannot be bound.
    pub bind_errors: HashMap<SocketAddr, io::ErrorKind>,
    /// These self-tests are about to connect, by their source ports.
    self_tests: HashMap<u16, (Depth, oneshot::Sender<()>)>,
    last_id: u64,
    pub refused_at_limit: u64,
    pub no_backend: u64,
    pub steered: u64,
}

impl Table {
    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn open(&mut self, id: u64, client: SocketAddr, vip: SocketAddr, task: AbortHandle, progress: Arc<Progress>) {
        self.connections.insert(
            id,
            Connection { client, vip, backend: None, source: None, task, progress, opened_at: Instant::now() },
        );
    }

    pub fn close(&mut self, id: u64) {
        self.assign(id, None);
        self.connections.remove(&id);
    }

    pub fn assign(&mut self, id: u64, backend: Option<SocketAddr>) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        if let Some(old) = std::mem::replace(&mut connection.backend, backend) {
            self.counts.entry(old).and_modify(|count| *count -= 1);
            self.counts.retain(|_, count| *count > 0);
        }
        if let Some(new) = backend {
            *self.counts.entry(new).or_default() += 1;
        }
    }

    /// The best backend that has not been tried. While a tried one may still answer, it is only raced by those that
    /// work: a slow start is better than an unready backend.
    pub fn choose(&self, tried: &[SocketAddr], racing: bool, from_lan: bool) -> Option<SocketAddr> {
        let worst = self
            .plan
            .iter()
            .map(|entry| entry.tier)
            .min()
            .filter(|_| racing)
            .map_or(Tier::LastResort, |best| best.max(Tier::Suspect));
        let candidates = self.plan.iter().filter(|e| e.weight > 0 && e.tier <= worst && !tried.contains(&e.address));
        let key = |entry: &&PlanEntry| {
            let is_passed_over = self
                .passed_over
                .get(&entry.address)
                .is_some_and(|at| at.elapsed() < Duration::from_nanos(PASS_OVER_NS));
            let connections = self.counts.get(&entry.address).copied().unwrap_or(0);
            let tier = if from_lan { tier_from_lan(entry.tier as u8) } else { entry.tier as u8 };
            choice_key(tier, is_passed_over, connections, entry.weight, fastrand::u32(..))
        };
        candidates.min_by_key(key).map(|entry| entry.address)
    }

    /// Passes over a backend unless the evidence is a mere hint, and returns whether the agent should be told.
    fn record(&mut self, backend: SocketAddr, evidence: &Event) -> bool {
        if *evidence != Event::ShortConnection {
            self.passed_over.retain(|_, at| at.elapsed() < Duration::from_nanos(PASS_OVER_NS));
            self.passed_over.insert(backend, Instant::now());
        }
        self.reported.retain(|_, at| at.elapsed() < REPORT_INTERVAL);
        let is_news = !self.reported.contains_key(&(backend, discriminant(evidence)));
        if is_news {
            self.reported.insert((backend, discriminant(evidence)), Instant::now());
        }
        is_news
    }

    pub fn clear_pass_over(&mut self, backend: SocketAddr) {
        self.passed_over.remove(&backend);
    }

    /// The receiver is answered when a connection from this port of the host is accepted.
    pub fn expect_self_test(&mut self, port: u16, depth: Depth) -> oneshot::Receiver<()> {
        let (accepted, answered) = oneshot::channel();
        self.self_tests.retain(|_, (_, waiter)| !waiter.is_closed());
        self.self_tests.insert(port, (depth, accepted));
        answered
    }

    /// Returns the depth of the self-test that a new connection belongs to, if it belongs to one.
    pub fn confirm_self_test(&mut self, client: SocketAddr, vip: SocketAddr) -> Option<Depth> {
        if self.self_tests.is_empty() || !(client.ip().is_loopback() || client.ip() == vip.ip()) {
            return None;
        }
        let (depth, accepted) = self.self_tests.remove(&client.port())?;
        accepted.send(()).ok().map(|()| depth)
    }

    pub fn counters(&self) -> [CounterRow; 3] {
        [("table_full", self.refused_at_limit), ("no_backend", self.no_backend), ("steered", self.steered)]
            .map(|(name, count)| CounterRow { dataplane: Dataplane::Proxy, name: name.into(), count })
    }

    /// Samples every connection, or only those that are named.
    pub fn samples(&self, only: Option<&[FlowKey]>) -> Vec<(FlowKey, Sample)> {
        let sample = |(&number, connection): (&u64, &Connection)| {
            let (backend, progress) = (connection.established_backend()?, &connection.progress);
            let ((sent, received), id) = (progress.counts(), sample_id(Dataplane::Proxy, number));
            let (unacknowledged, exchange) = (progress.unacknowledged.load(Relaxed), progress.exchange());
            let sample = Sample { id, backend, sent: sent as u32, received: received as u32, unacknowledged, exchange };
            Some((FlowKey::Proxied(number), sample))
        };
        let find = |key: &FlowKey| {
            if let FlowKey::Proxied(number) = key { self.connections.get_key_value(number) } else { None }
        };
        match only {
            Some(keys) => keys.iter().filter_map(find).filter_map(sample).collect(),
            None => self.connections.iter().filter_map(sample).collect(),
        }
    }

    pub fn send_keepalives(&self, to: SocketAddr) {
        for connection in self.connections.values().filter(|connection| connection.established_backend() == Some(to)) {
            connection.progress.send_keepalive.notify_one();
        }
    }

    pub fn flows(&self) -> Vec<Flow> {
        let flow = |connection: &Connection| {
            Some(Flow {
                dataplane: Dataplane::Proxy,
                client: connection.client,
                vip: Some(connection.vip),
                backend: connection.backend?,
                source: connection.source.unwrap_or(connection.client),
                state: if connection.source.is_some() { "established" } else { "connecting" }.into(),
                age_seconds: Some(connection.opened_at.elapsed().as_secs()),
            })
        };
        self.connections.values().filter_map(flow).collect()
    }
}
