//! Each dataplane works on a thread of its own. Loading programs can take many seconds on a busy node, and neither the
//! agent's loop nor another dataplane may wait for that.

use std::{
    collections::VecDeque,
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_core::{
    backends::pool,
    frontends::{
        netfilter,
        vip::{ActionId, Applied, Event, Failure, Layout},
    },
    model::{Dataplane, PlanEntry},
};
use tokio::sync::oneshot;
use tracing::{debug, warn};

const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(4);

/// What a dataplane tells the agent.
pub enum DataplaneReport {
    Lifecycle(Event),
    Netfilter(netfilter::Event),
    /// What a client's connection shows about this backend.
    Evidence(SocketAddr, pool::Event),
    /// The socket dataplane has redirected a connect.
    ConnectStarted,
    /// A process has begun to listen on a VIP's port.
    ListenerStarted,
}

pub type Reporter = Arc<dyn Fn(DataplaneReport) + Send + Sync>;

/// Which connections to reset. Direct ones are never ours.
#[derive(Clone, Debug)]
pub enum FlowSelector {
    Backend(SocketAddr),
    /// Those to a backend whose samples had these ids.
    Sampled {
        backend: SocketAddr,
        ids: Vec<u64>,
    },
    /// The same, and the connects that are pending to that backend.
    Waiting {
        backend: SocketAddr,
        ids: Vec<u64>,
    },
    /// Those of the others that were addressed to an intercepted endpoint.
    Intercepted {
        endpoint: SocketAddr,
        among: Box<FlowSelector>,
    },
    /// Those from the LAN to the floating VIP.
    Floating,
    /// Those to any VIP but these.
    OtherVipsThan(Vec<SocketAddr>),
}

impl FlowSelector {
    /// The backend whose connections it chooses among, if it chooses by backend.
    pub fn backend(&self) -> Option<SocketAddr> {
        match self {
            Self::Backend(backend) | Self::Sampled { backend, .. } | Self::Waiting { backend, .. } => Some(*backend),
            Self::Intercepted { among, .. } => among.backend(),
            Self::Floating | Self::OtherVipsThan(_) => None,
        }
    }

    /// Whether it chooses a connection by its backend.
    pub fn has_connection(&self, connection: &Candidate) -> bool {
        self.backend() == Some(connection.backend)
            && match self {
                Self::Sampled { ids, .. } => ids.contains(&connection.id),
                Self::Waiting { ids, .. } => connection.is_connecting || ids.contains(&connection.id),
                Self::Intercepted { endpoint, among } => {
                    *endpoint == connection.vip && among.has_connection(connection)
                }
                _ => true,
            }
    }
}

/// What a [`FlowSelector`] needs to know of a connection.
pub struct Candidate {
    pub vip: SocketAddr,
    pub backend: SocketAddr,
    /// This is the id of its samples.
    pub id: u64,
    pub is_connecting: bool,
}

/// How a dataplane finds one of its connections again.
#[derive(Clone, Copy)]
pub enum FlowKey {
    Cookie(u64),
    Tuple(lb_common::Tuple),
    Proxied(u64),
    Client(SocketAddr),
}

/// Makes a dataplane's own number for a connection differ from every other dataplane's.
pub fn sample_id(dataplane: Dataplane, number: u64) -> u64 {
    number << 3 | dataplane as u64
}

#[derive(Debug, Default)]
pub struct ResetOutcome {
    /// This has the client's address of each connection that was reset.
    pub clients: Vec<SocketAddr>,
    /// This is set if some connections were left as they were.
    pub error: Option<anyhow::Error>,
}

impl ResetOutcome {
    pub fn merge(&mut self, other: Self) {
        self.clients.extend(other.clients);
        self.error = self.error.take().or(other.error);
    }
}

/// Which of our marked routes, rules and addresses a dataplane may remove.
#[derive(Clone, Debug)]
pub enum Scope {
    /// An agent tidies up after every agent before it.
    Everything,
    /// A trial by `lbctl doctor` touches only the addresses that it tries.
    Only(Vec<IpAddr>),
}

impl Scope {
    pub fn contains(&self, ip: IpAddr) -> bool {
        match self {
            Self::Everything => true,
            Self::Only(ips) => ips.contains(&ip),
        }
    }
}

/// The blocking half of a dataplane.
pub trait Driver: Send + 'static {
    /// Compares what is in place with what is wanted, so calling it again is also the repair.
    fn apply(&mut self, layout: &Layout, plan: &[PlanEntry]) -> Result<Applied, Failure>;
    fn remove(&mut self) -> Result<()>;
    fn reset(&mut self, selector: &FlowSelector) -> ResetOutcome;
    fn clear_pass_over(&mut self, backend: SocketAddr) -> Result<()>;
    /// Has each connection to `backend` send it an empty segment.
    fn send_keepalives(&mut self, backend: SocketAddr) -> Result<()>;
    /// Tells the kernel programs that the agent runs, and that their plan is current.
    fn renew_heartbeat(&mut self) -> Result<()> {
        Ok(())
    }
    /// Drops what it remembers of the node's interfaces and rules.
    fn forget_network(&mut self) {}
    /// Does the periodic work. Returns true if something that the kernel does not announce calls for a repair.
    fn maintain(&mut self) -> Result<bool>;
    /// Takes away whatever must not outlive this process.
    fn stop(&mut self) -> Result<()>;
}

pub enum Job {
    Apply {
        id: ActionId,
        layout: Layout,
        plan: Vec<PlanEntry>,
    },
    Remove {
        id: ActionId,
    },
    Reset {
        selector: FlowSelector,
        reply: oneshot::Sender<ResetOutcome>,
    },
    /// This is only for the netfilter dataplane.
    Netfilter(netfilter::Apply),
    ClearPassOver(SocketAddr),
    SendKeepalives(SocketAddr),
    ForgetNetwork,
    Heartbeat,
    /// This is answered once every job before it is done.
    Flush(oneshot::Sender<()>),
    Stop {
        remove: bool,
        reply: oneshot::Sender<()>,
    },
}

struct Worker<D> {
    dataplane: Dataplane,
    driver: D,
    report: Reporter,
    last_warning: Option<String>,
}

pub fn spawn(dataplane: Dataplane, driver: impl Driver, report: Reporter) -> io::Result<mpsc::Sender<Job>> {
    let (sender, jobs) = mpsc::channel();
    let worker = Worker { dataplane, driver, report, last_warning: None };
    thread::Builder::new().name(format!("{dataplane}-worker")).spawn(move || worker.run(&jobs))?;
    Ok(sender)
}

impl<D: Driver> Worker<D> {
    fn run(mut self, jobs: &mpsc::Receiver<Job>) {
        let (mut queue, mut maintain_at) = (VecDeque::new(), Instant::now() + MAINTENANCE_INTERVAL);
        loop {
            if queue.is_empty() {
                match jobs.recv_timeout(maintain_at.saturating_duration_since(Instant::now())) {
                    Ok(job) => queue.push_back(job),
                    Err(mpsc::RecvTimeoutError::Timeout) => {}
                    Err(mpsc::RecvTimeoutError::Disconnected) => return,
                }
            }
            queue.extend(jobs.try_iter());
            match queue.pop_front() {
                Some(Job::Stop { remove, reply }) => return self.stop(remove, reply),
                // A newer plan is waiting right behind this one.
                Some(Job::Apply { .. }) if matches!(queue.front(), Some(Job::Apply { .. })) => {}
                Some(job) => self.perform(job),
                None => {}
            }
            if maintain_at <= Instant::now() {
                let result = self.driver.maintain();
                if self.warn_on_error("maintain", result) == Some(true) {
                    (self.report)(DataplaneReport::Lifecycle(Event::NeedsApply(self.dataplane)));
                }
                maintain_at = Instant::now() + MAINTENANCE_INTERVAL;
            }
        }
    }

    fn perform(&mut self, job: Job) {
        let dataplane = self.dataplane;
        match job {
            Job::Apply { id, layout, plan } => {
                let result = self.driver.apply(&layout, &plan);
                (self.report)(DataplaneReport::Lifecycle(Event::Applied { id, dataplane, result }));
            }
            Job::Remove { id } => {
                let result = self.driver.remove();
                let ok = self.warn_on_error("remove", result).is_some();
                (self.report)(DataplaneReport::Lifecycle(Event::Removed { id, dataplane, ok }));
            }
            Job::Reset { selector, reply } => drop(reply.send(self.driver.reset(&selector))),
            Job::ClearPassOver(backend) => {
                let result = self.driver.clear_pass_over(backend);
                self.warn_on_error("update", result);
            }
            Job::SendKeepalives(backend) => {
                // Whatever stops this also stops resets, and is reported when one is needed.
                if let Err(error) = self.driver.send_keepalives(backend) {
                    debug!(%backend, "cannot send keepalives on the {dataplane} dataplane: {error:#}");
                }
            }
            Job::Heartbeat => {
                let result = self.driver.renew_heartbeat();
                self.warn_on_error("update", result);
            }
            Job::ForgetNetwork => self.driver.forget_network(),
            Job::Netfilter(_) => {}

            Job::Flush(reply) | Job::Stop { reply, .. } => drop(reply.send(())),
        }
    }

    fn stop(mut self, remove: bool, reply: oneshot::Sender<()>) {
        let result = if remove { self.driver.remove() } else { Ok(()) }.and(self.driver.stop());
        self.warn_on_error("remove", result);
        drop(self);
        let _ = reply.send(());
    }

    /// Logs an error, unless it is the same as the last one.
    fn warn_on_error<T>(&mut self, verb: &str, result: Result<T>) -> Option<T> {
        if let Err(error) = &result {
            let warning = format!("cannot {verb} the {} dataplane: {error:#}", self.dataplane);
            if self.last_warning.as_ref() != Some(&warning) {
                warn!("{warning}");
                self.last_warning = Some(warning);
            }
        }
        result.ok()
    }
}
