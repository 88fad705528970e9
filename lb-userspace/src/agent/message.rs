//! Everything that the agent's loop can be told.

use std::net::SocketAddr;

use anyhow::Result;
use futures_util::future::BoxFuture;
use lb_core::{
    intercept, membership,
    model::{BackendState, Drain},
    pool::Sample,
};
use tokio::sync::{mpsc, oneshot};

use crate::{
    config::Config,
    control::schema::Status,
    dataplane::{self, ResetOutcome, inventory::Inventory},
    floating,
    host::HostEvent,
    kube::{drains::DrainsReport, endpoints},
    probe::ProbeReport,
};

pub enum Message {
    Probe(SocketAddr, ProbeReport),
    Membership(membership::Event),
    Endpoints(endpoints::EndpointsReport),
    Drains(DrainsReport),
    FormerDrains(DrainsReport),
    Sampled { backend: SocketAddr, samples: Option<Vec<Sample>> },
    Settings(Result<Box<Config>>),
    Intercept(intercept::Event),
    Host(HostEvent),
    Inventory(Inventory),
    Dataplane(dataplane::DataplaneReport),
    ResetFinished { backend: SocketAddr, state: BackendState, outcome: ResetOutcome },
    Floating(floating::FloatingReport),
    CalicoSummary(String),
    Query(Query),
}

pub enum Query {
    /// An answer shows that the loop runs.
    Ping(oneshot::Sender<()>),
    Status(oneshot::Sender<StatusDraft>),
    HandOver(oneshot::Sender<()>),
    Drain {
        backend: SocketAddr,
        /// None ends a drain.
        drain: Option<Drain>,
        force: bool,
        reply: oneshot::Sender<Result<()>>,
    },
}

/// The status without its counts of connections, which the loop does not wait for.
pub struct StatusDraft {
    pub status: Status,
    /// These backends may be balancers, so a connection to one may end at any apiserver.
    pub balancers: Vec<SocketAddr>,
    /// This ends once the dataplanes have the plan that the status describes.
    pub applied: BoxFuture<'static, ()>,
}

#[derive(Clone)]
pub struct Inbox(pub mpsc::UnboundedSender<Message>);

impl Inbox {
    /// A message to an agent that is stopping is dropped.
    pub fn send(&self, message: Message) {
        let _ = self.0.send(message);
    }

    /// A function that sends whatever it is given, wrapped by `wrap`.
    pub fn reporter<T, W: Fn(T) -> Message>(&self, wrap: W) -> impl Fn(T) + use<T, W> {
        let inbox = self.clone();
        move |report| inbox.send(wrap(report))
    }

    /// Runs a task, and sends its result.
    pub fn spawn(&self, task: impl Future<Output = Message> + Send + 'static) {
        let inbox = self.clone();
        tokio::spawn(async move { inbox.send(task.await) });
    }
}
