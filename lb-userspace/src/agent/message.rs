//! Everything that the agent's loop can be told.

use std::net::SocketAddr;

use anyhow::Result;
use lb_core::{model::Drain, node::Input};
use tokio::sync::{mpsc, oneshot};

use super::status::StatusDraft;
use crate::{config::Config, dataplane::DataplaneReport, floating::FloatingReport, probe::ProbeReport};

pub enum Message {
    Input(Input),
    Dataplane(DataplaneReport),
    Probe(SocketAddr, ProbeReport),
    Floating(FloatingReport),
    Settings(Result<Box<Config>>),
    CalicoSummary(String),
    Query(Query),
}

impl From<Input> for Message {
    fn from(input: Input) -> Self {
        Self::Input(input)
    }
}

pub enum Query {
    /// An answer shows that the loop runs.
    Ping(oneshot::Sender<()>),
    Status(oneshot::Sender<StatusDraft>),
    /// This is answered once the dataplanes have done what they have been asked so far.
    Flush(oneshot::Sender<()>),
    /// This is answered once the node has been sent a new survey of its clients.
    Survey(oneshot::Sender<()>),
    HandOver(oneshot::Sender<()>),
    Drain {
        backend: SocketAddr,
        /// None ends a drain.
        drain: Option<Drain>,
        force: bool,
        reply: oneshot::Sender<Result<()>>,
    },
}

#[derive(Clone)]
pub struct Inbox(pub mpsc::UnboundedSender<Message>);

impl Inbox {
    /// A message to an agent that is stopping is dropped.
    pub fn send(&self, message: impl Into<Message>) {
        let _ = self.0.send(message.into());
    }

    /// A function that sends whatever it is given, wrapped by `wrap`.
    pub fn reporter<T, M: Into<Message>, W: Fn(T) -> M>(&self, wrap: W) -> impl Fn(T) + use<T, M, W> {
        let inbox = self.clone();
        move |report| inbox.send(wrap(report))
    }

    /// Runs a task, and sends its result.
    pub fn spawn(&self, task: impl Future<Output = Input> + Send + 'static) {
        let inbox = self.clone();
        tokio::spawn(async move { inbox.send(task.await) });
    }
}
