//! The four dataplanes. Each applies a layout and a plan, resets connections, and reports the result. What they
//! should serve is decided in `lb_core::frontends`.

pub mod ebpf;
mod environment;
mod inject;
mod inspect;
pub mod inventory;
mod monitor;
mod netfilter;
pub mod packet;
mod proxy;
mod self_test;
pub mod socket;
pub mod survey;
mod worker;

use std::{collections::BTreeMap, io, net::SocketAddr, sync::mpsc};

use futures_util::future::join_all;
use lb_core::{
    backends::pool::Sample,
    frontends::{
        netfilter::Apply,
        vip::{Action, Event},
    },
    model::Dataplane,
};
use tokio::{sync::oneshot, task::JoinSet};
use tracing::warn;

use self::{packet::PacketDriver, proxy::ProxyDriver, socket::SocketDriver, worker::Job};
use crate::sys::{diag, thread::blocking};

pub use self::{
    environment::{Environment, Pinning},
    inspect::{Inspector, kernel_report},
    worker::{DataplaneReport, FlowSelector, ResetOutcome, Scope},
};

/// No method of this blocks.
pub struct Dataplanes {
    workers: Workers,
    /// Dropping this ends the monitor.
    monitor: mpsc::Sender<monitor::Request>,
    pub environment: Environment,
    tasks: JoinSet<()>,
}

#[derive(Clone)]
struct Workers(BTreeMap<Dataplane, mpsc::Sender<Job>>);

impl Workers {
    fn send(&self, dataplane: Dataplane, job: Job) {
        // A worker ends only when the agent stops.
        if let Some(worker) = self.0.get(&dataplane) {
            let _ = worker.send(job);
        }
    }

    fn send_all(&self, job: impl Fn() -> Job) {
        for &dataplane in self.0.keys() {
            self.send(dataplane, job());
        }
    }

    /// Queues a job with every worker at once. The future collects their replies.
    fn ask_all<T, F>(&self, job: F) -> impl Future<Output = Vec<T>> + use<T, F>
    where
        F: Fn(Dataplane, oneshot::Sender<T>) -> Job,
    {
        let mut replies = Vec::new();
        for &dataplane in self.0.keys() {
            let (reply, replied) = oneshot::channel();
            self.send(dataplane, job(dataplane, reply));
            replies.push(replied);
        }
        async { join_all(replies).await.into_iter().flatten().collect() }
    }

    fn reset(&self, selector: FlowSelector) -> impl Future<Output = ResetOutcome> + use<> {
        let outcomes = self.ask_all(move |_, reply| Job::Reset { selector: selector.clone(), reply });
        async {
            let mut total = ResetOutcome::default();
            for outcome in outcomes.await {
                total.merge(outcome);
            }
            total
        }
    }
}

impl Dataplanes {
    pub fn start(environment: Environment) -> io::Result<Self> {
        let (env, report) = (|| environment.clone(), || environment.report.clone());
        let workers = BTreeMap::from([
            (Dataplane::Socket, worker::spawn(Dataplane::Socket, SocketDriver::new(env()), report())?),
            (Dataplane::Packet, worker::spawn(Dataplane::Packet, PacketDriver::new(env()), report())?),
            (Dataplane::Proxy, worker::spawn(Dataplane::Proxy, ProxyDriver::new(env()), report())?),
            (Dataplane::Netfilter, netfilter::spawn(environment.inspector.netfilter(), report())?),
        ]);
        let monitor = monitor::spawn(environment.inspector.clone(), report())?;
        Ok(Self { workers: Workers(workers), monitor, environment, tasks: JoinSet::new() })
    }

    /// Starts on an action. Its result is reported as an event.
    pub fn perform(&mut self, action: Action) {
        let inspector = self.environment.inspector.clone();
        match action {
            Action::Apply { id, dataplane, layout, plan } => {
                self.workers.send(dataplane, Job::Apply { id, layout, plan })
            }
            Action::Remove { id, dataplane } => self.workers.send(dataplane, Job::Remove { id }),
            Action::SelfTest(test) => {
                let own = self.environment.own.clone();
                self.spawn(async move {
                    Some(Event::SelfTested { id: test.id, outcome: self_test::run(&test, &inspector, own).await })
                });
            }
            Action::CountConnections { id, vip } => self.spawn(async move {
                let count = move || Ok(diag::connections_of(vip.ip())?.len());
                Some(Event::Counted { id, result: blocking(count).await.ok() })
            }),
            Action::CountFlows { id, vip } => self.spawn(async move {
                let count = move || Ok(inspector.flows()?.iter().filter(|flow| flow.vip == Some(vip)).count());
                Some(Event::Counted { id, result: blocking(count).await.ok() })
            }),
            Action::ResetFloating => {
                let reset = self.reset(FlowSelector::Floating);
                self.spawn(async move {
                    warn!("some clients of the floating VIP were not reset: {:#}", reset.await.error?);
                    Some(Event::FloatingResetFailed)
                });
            }
        }
    }

    pub fn apply_netfilter(&self, apply: Apply) {
        self.workers.send(Dataplane::Netfilter, Job::Netfilter(apply));
    }

    fn spawn(&mut self, task: impl Future<Output = Option<Event>> + Send + 'static) {
        while self.tasks.try_join_next().is_some() {}
        let report = self.environment.report.clone();
        self.tasks.spawn(async move {
            if let Some(event) = task.await {
                report(DataplaneReport::Lifecycle(event));
            }
        });
    }

    /// Each dataplane first takes any plan that it was given before, so a client that is reset finds a better backend.
    fn reset(&self, selector: FlowSelector) -> impl Future<Output = ResetOutcome> + use<> {
        self.workers.reset(selector)
    }

    /// Resets the connections to a backend whose samples have these ids, once the future is awaited.
    pub fn reset_sampled(&self, backend: SocketAddr, ids: Vec<u64>) -> impl Future<Output = ResetOutcome> + use<> {
        let workers = self.workers.clone();
        async move { workers.reset(FlowSelector::Sampled { backend, ids }).await }
    }

    /// Resets a failed backend's connections, or those whose clients wait. With `endpoint`, only those addressed to it.
    pub fn reset_backend(
        &self,
        backend: SocketAddr,
        only_waiting: bool,
        endpoint: Option<SocketAddr>,
    ) -> impl Future<Output = ResetOutcome> + use<> {
        let (workers, monitor) = (self.workers.clone(), self.monitor.clone());
        async move {
            let mut selector = FlowSelector::Backend(backend);
            if only_waiting {
                let (reply, replied) = oneshot::channel();
                let _ = monitor.send(monitor::Request::FindWaiting(backend, reply));
                selector = FlowSelector::Waiting { backend, ids: replied.await.unwrap_or_default() };
            }
            if let Some(endpoint) = endpoint {
                selector = FlowSelector::Intercepted { endpoint, among: selector.into() };
            }
            workers.reset(selector).await
        }
    }

    /// Samples a backend's connections, once each dataplane has taken any plan that it was given before.
    pub fn sample(&self, backend: SocketAddr) -> impl Future<Output = anyhow::Result<Vec<Sample>>> + use<> {
        let (applied, inspector) = (self.flush(), self.environment.inspector.clone());
        async move {
            applied.await;
            let mut samples = Vec::new();
            for dataplane in monitor::SAMPLED {
                let inspector = inspector.clone();
                samples.extend(blocking(move || monitor::sample(&inspector, dataplane)).await?);
            }
            samples.retain(|sample| sample.backend == backend);
            Ok(samples)
        }
    }

    /// It passes through the dataplane's own thread, so that it ends if either that or the agent's loop hangs.
    pub fn send_heartbeat(&self, dataplane: Dataplane) {
        self.workers.send(dataplane, Job::Heartbeat);
    }

    pub fn clear_pass_over(&self, backend: SocketAddr) {
        self.workers.send_all(|| Job::ClearPassOver(backend));
    }

    pub fn send_keepalives(&self, backend: SocketAddr) {
        self.workers.send_all(|| Job::SendKeepalives(backend));
    }

    /// The next layout is then applied by a new survey of the interfaces and rules.
    pub fn forget_network(&self) {
        self.workers.send(Dataplane::Packet, Job::ForgetNetwork);
    }

    pub fn watch_connects(&self) {
        let _ = self.monitor.send(monitor::Request::WatchConnects);
    }

    /// The future ends when the dataplanes have done everything that they have been asked so far.
    pub fn flush(&self) -> impl Future<Output = Vec<()>> + use<> {
        self.workers.ask_all(|_, reply| Job::Flush(reply))
    }

    /// What is pinned goes on forwarding, unless `remove` says otherwise.
    pub async fn stop(mut self, remove: impl Fn(Dataplane) -> bool) {
        self.tasks.shutdown().await;
        self.workers.ask_all(|dataplane, reply| Job::Stop { remove: remove(dataplane), reply }).await;
    }
}
