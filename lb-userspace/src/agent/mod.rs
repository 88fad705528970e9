//! The agent: one loop that tells [`Node`] what has happened, and carries out the effects that it asks for.
//!
//! Nothing in the loop blocks, and nothing here decides. Whatever waits for the kernel, the disk or the network runs in a
//! task or on a thread, and its result comes back as a [`Message`].

mod api;
pub mod cli;
mod control_server;
mod effects;
mod endpoint_effects;
mod health_server;
mod log;
mod message;
mod metrics;
mod probers;
mod queries;
mod recorder;
mod reload;
mod resolvers;
mod start;
mod status;
mod systemd;

use anyhow::Result;
use lb_core::node::{Input, Node, Now};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep_until},
};

use self::{
    api::ApiLinks,
    message::{Inbox, Message, Query},
    probers::Probers,
    recorder::Recorder,
    resolvers::Resolvers,
};
use crate::{
    config::Config,
    dataplane::{DataplaneReport, Dataplanes},
    floating::FloatingVip,
    host::HostMonitor,
    state::cache,
    text::since_1970,
};

struct Agent {
    node: Node,
    config: Config,
    started: Instant,
    inbox: Inbox,

    dataplanes: Dataplanes,
    probers: Probers,
    resolvers: Resolvers,
    host: HostMonitor,
    api: ApiLinks,
    floating: Option<FloatingVip>,
    recorder: Recorder,
    cache_writer: cache::Writer,
    /// These drains are answered when the next write of the cache has finished.
    drain_replies: Vec<oneshot::Sender<Result<()>>>,
}

impl Agent {
    /// Returns only when the node says that the agent must exit.
    async fn run(&mut self, mut messages: mpsc::UnboundedReceiver<Message>) -> Result<()> {
        loop {
            while let Some(effect) = self.node.poll_effect() {
                self.perform(effect)?;
            }
            if let Some(input) = self.floating.as_ref().and_then(|floating| floating.follow(&self.node.status())) {
                self.inbox.send(input);
            }
            let wake_at = self.node.poll_timeout().and_then(|at| self.started.checked_add(at));
            tokio::select! {
                Some(message) = messages.recv() => self.handle_message(message),
                () = sleep_until(wake_at.unwrap_or(self.started)), if wake_at.is_some() => self.tell(Input::Timeout),
            }
        }
    }

    fn now(&self) -> Now {
        Now { uptime: self.started.elapsed(), since_1970: since_1970() }
    }

    fn tell(&mut self, input: Input) {
        self.node.handle(self.now(), input);
    }

    fn handle_message(&mut self, message: Message) {
        match message {
            Message::Input(input) => {
                if matches!(input, Input::NetworkChanged | Input::SomethingDeleted) {
                    self.dataplanes.forget_network();
                }
                self.tell(input);
            }
            Message::Dataplane(DataplaneReport::ConnectStarted) => self.dataplanes.watch_connects(),
            Message::Dataplane(DataplaneReport::ListenerStarted) => self.tell(Input::ListenerStarted),
            Message::Dataplane(DataplaneReport::Evidence(backend, event)) => self.tell(Input::Backend(backend, event)),
            Message::Dataplane(DataplaneReport::Lifecycle(event)) => self.tell(Input::Dataplane(event)),
            Message::Dataplane(DataplaneReport::Netfilter(event)) => self.tell(Input::Netfilter(event)),
            Message::Probe(backend, report) => {
                let input = self.probers.handle_report(backend, report, self.started.elapsed());
                self.tell(input);
            }
            Message::Floating(report) => {
                let Some(floating) = &mut self.floating else { return };
                let inputs = floating.handle_report(report, |change| self.recorder.record_change(change));
                inputs.into_iter().for_each(|input| self.tell(input));
            }
            Message::Settings(new) => self.handle_new_settings(new),
            Message::CalicoSummary(summary) => self.recorder.calico_summary = Some(summary),
            Message::Query(query) => self.handle_query(query),
        }
    }

    /// Whoever asked may have gone, so no reply can fail.
    fn handle_query(&mut self, query: Query) {
        match query {
            Query::Ping(reply) => drop(reply.send(())),
            Query::Status(reply) => {
                self.tell(Input::Timeout);
                drop(reply.send(self.status_draft()));
            }
            Query::Flush(reply) => {
                let flushed = self.dataplanes.flush();
                tokio::spawn(async move {
                    flushed.await;
                    reply.send(())
                });
            }
            Query::Survey(reply) => {
                let surveyed = self.survey(self.node.api_ports());
                tokio::spawn(async move {
                    surveyed.await;
                    reply.send(())
                });
            }
            Query::HandOver(reply) => {
                self.floating.iter().for_each(FloatingVip::hand_over);
                let _ = reply.send(());
            }
            Query::Drain { backend, drain, force, reply } => {
                match self.node.set_drain(self.now(), backend, drain, force) {
                    Ok(()) => self.drain_replies.push(reply),
                    Err(refusal) => drop(reply.send(Err(refusal.into()))),
                }
            }
        }
    }
}
