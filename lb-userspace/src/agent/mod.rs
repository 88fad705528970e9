//! The agent: one loop that tells `lb-core` what has happened, and has what it decides carried out.
//!
//! Nothing in the loop blocks. Whatever waits for the kernel, the disk or the network runs in a task or on a thread,
//! and its result comes back as a [`Message`].

pub mod cli;
mod control_server;
mod discovery;
mod drains;
mod effects;
mod flaps;
mod floating;
mod health_server;
mod interception;
mod journal;
mod log;
mod message;
mod metrics;
mod probers;
mod queries;
mod reload;
mod start;
mod status;
mod systemd;

use std::{net::SocketAddr, time::Duration};

use anyhow::{Result, bail};
use lb_core::{
    intercept::{self, Interceptor},
    membership::{self, Membership},
    model::{Dataplane, Member, PlanEntry, Time},
    pool::{self, Disconnects, Pool},
    vip::{self, Lifecycle, SelfTestOutcome},
};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, MissedTickBehavior, interval, sleep_until},
};

use self::{
    discovery::Sources,
    journal::Journal,
    message::{Inbox, Message, Query},
    metrics::Metrics,
    probers::Probers,
};
use crate::{
    config::Config,
    control::schema::{DiscoveryMethod, Floating},
    dataplane::{self, Dataplanes, Environment, inventory::Inventory},
    floating::Candidacy,
    host::{HostChange, HostEvent, HostMonitor, HostState},
    kube::{
        access::{ApiAccess, changed},
        calico::keeper::ProvenVips,
        credentials::CurrentCredentials,
    },
    probe::ProbeReport,
    state::cache,
    text::since_1970,
};

/// How long the first plan may wait for the first probes.
const FIRST_PLAN_TIMEOUT: Duration = Duration::from_secs(1);
/// Three heartbeats in a row may be late before the kernel programs take the agent for gone.
const HEARTBEAT_INTERVAL: Duration = Duration::from_nanos(lb_common::HEARTBEAT_LIFETIME_NS / 4);

struct Agent {
    config: Config,
    started: Instant,
    inbox: Inbox,

    membership: Membership,
    pool: Pool,
    lifecycle: Lifecycle,
    interceptor: Interceptor,
    disconnects: Disconnects,

    credentials: CurrentCredentials,
    /// There are credentials to discover with, now or later.
    follows_api: bool,
    sources: Sources,
    probers: Probers,
    host: HostMonitor,
    dataplanes: Dataplanes,
    environment: Environment,
    cache_writer: cache::Writer,
    journal: Journal,
    metrics: Metrics,

    /// These are the members that the pool was last given.
    members: Vec<Member>,
    /// These two are None until they have first been read.
    inventory: Option<Inventory>,
    host_state: Option<HostState>,
    floating: Option<Floating>,
    calico_summary: Option<String>,
    watches_drains: bool,
    drain_warnings: Vec<String>,
    settings_problem: Option<String>,
    /// These drains are answered when the next write of the cache has finished.
    drain_replies: Vec<oneshot::Sender<Result<()>>>,
    saves_in_flight: usize,
    /// This is what systemd was last told, and None until it has been told that the agent has started.
    unit_status: Option<String>,

    plan: watch::Sender<Vec<PlanEntry>>,
    /// These are the addresses that `--intercept` stands for.
    endpoints: watch::Sender<Vec<SocketAddr>>,
    known_hosts: watch::Sender<Vec<String>>,
    proven_vips: watch::Sender<Option<ProvenVips>>,
    candidacy: watch::Sender<Candidacy>,
}

impl Agent {
    fn now(&self) -> Time {
        self.started.elapsed()
    }

    fn api_access(&self) -> ApiAccess {
        ApiAccess::new(self.credentials.clone(), self.plan.subscribe(), self.endpoints.subscribe())
    }

    /// Returns only when `--dataplane ebpf` cannot be had.
    async fn run(&mut self, mut messages: mpsc::UnboundedReceiver<Message>) -> Result<()> {
        self.handle_new_credentials();
        let mut heartbeats = interval(HEARTBEAT_INTERVAL);
        heartbeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let now = self.now();
            self.advance(now);
            if let Some(cause) = self.lifecycle.fatal_fault() {
                bail!("{cause}");
            }
            let wake_at = self.deadline(now).and_then(|at| self.started.checked_add(at));
            tokio::select! {
                biased;
                _ = heartbeats.tick() => {
                    self.lifecycle.attended_dataplanes().for_each(|dataplane| self.dataplanes.send_heartbeat(dataplane));
                }
                Some(message) = messages.recv() => self.handle_message(message),
                () = changed(&mut self.credentials) => self.handle_new_credentials(),
                () = sleep_until(wake_at.unwrap_or(self.started)), if wake_at.is_some() => {}
            }
        }
    }

    fn deadline(&self, now: Time) -> Option<Time> {
        let first_plan = (now < FIRST_PLAN_TIMEOUT).then_some(FIRST_PLAN_TIMEOUT);
        let deadlines = [
            self.membership.deadline(),
            self.pool.deadline(now),
            self.lifecycle.deadline(now),
            self.interceptor.deadline(now),
            self.disconnects.deadline(),
            self.journal.deadline(),
            first_plan,
        ];
        deadlines.into_iter().flatten().min()
    }

    fn handle_new_credentials(&mut self) {
        self.credentials.mark_unchanged();
        self.update_server_seed();
        self.pool.probe_all(self.now());
    }

    fn update_server_seed(&mut self) {
        let server = self.credentials.borrow().as_ref().and_then(|credentials| credentials.server.clone());
        if let Some(event) = self.sources.set_server(server, &self.config) {
            self.membership.handle_event(event, self.now());
        }
    }

    fn handle_message(&mut self, message: Message) {
        let now = self.now();
        self.membership.set_wall_clock(since_1970(), now);
        match message {
            Message::Probe(backend, report) => self.handle_probe_report(backend, report, now),
            // The answer for a seed may arrive after the seed was removed.
            Message::Membership(membership::Event::Seed { name, .. }) if !self.sources.has_seed(&name) => {}
            Message::Membership(event) => {
                if let membership::Event::Saved { .. } = event {
                    self.saves_in_flight -= 1;
                }
                self.membership.handle_event(event, now);
            }
            Message::Endpoints(report) => {
                self.membership.handle_event(self.sources.handle_report(report), now);
                self.sources.log_listing(self.membership.listing());
                self.pool.set_discovery(match self.sources.method {
                    Some(DiscoveryMethod::WatchEndpointslices | DiscoveryMethod::WatchEndpoints) => {
                        pool::ListUpdates::Watching
                    }
                    Some(DiscoveryMethod::PollEndpoints) => pool::ListUpdates::Polling,
                    None => pool::ListUpdates::None,
                });
            }
            Message::Drains(report) => self.handle_drains_report(report, now),
            Message::FormerDrains(report) => self.handle_former_drains_report(report, now),
            Message::Sampled { backend, samples } => self.disconnects.handle_list(backend, samples.as_deref(), now),
            Message::Settings(new) => self.handle_new_settings(new, now),
            Message::Intercept(event) => self.handle_intercept_event(event, now),
            Message::Host(event) => self.handle_host_event(event, now),
            Message::Inventory(inventory) => {
                let (planned, connected) = (inventory.planned.clone(), inventory.connected.clone());
                self.membership.handle_event(membership::Event::Inherited { planned, connected }, now);
                self.interceptor.inherit(inventory.intercepted.clone());
                self.inventory = Some(inventory);
                self.watch_members();
            }
            Message::Dataplane(dataplane::DataplaneReport::Evidence(backend, event)) => {
                if event == pool::Event::ShortConnection {
                    // The kernel holds back its report of a connect that follows at once.
                    self.dataplanes.watch_connects();
                }
                self.pool.handle_event(backend, event, now);
            }
            Message::Dataplane(dataplane::DataplaneReport::ConnectStarted) => self.dataplanes.watch_connects(),
            Message::Dataplane(dataplane::DataplaneReport::ListenerStarted) => self.host.poll_soon(),
            Message::Dataplane(dataplane::DataplaneReport::Lifecycle(event)) => {
                if let vip::Event::SelfTested { outcome: SelfTestOutcome::Inconclusive, .. } = event {
                    // A new listener on the VIP may be the cause.
                    self.host.poll_now();
                }
                self.lifecycle.handle_event(event, now);
            }
            Message::ResetFinished { backend, state, outcome } => {
                self.metrics.count_resets(state, outcome.count);
                self.journal.record_reset(backend, state, &outcome, self.pool.evidence(backend, now));
                if outcome.error.is_some() {
                    self.pool.handle_event(backend, pool::Event::ResetFailed, now);
                }
            }
            Message::Floating(report) => self.handle_floating_report(report, now),
            Message::CalicoSummary(summary) => self.calico_summary = Some(summary),
            Message::Query(query) => self.handle_query(query, now),
        }
    }

    fn handle_probe_report(&mut self, backend: SocketAddr, report: ProbeReport, now: Time) {
        // A report may arrive after its backend has left the pool.
        if self.members.iter().all(|member| member.address != backend) {
            return;
        }
        match report {
            ProbeReport::Certificates(chain) => {
                if self.probers.record_certificate(backend, chain) {
                    self.interceptor.handle_event(intercept::Event::CertificateChanged(backend), now);
                }
            }
            ProbeReport::TlsProblem(problem) => self.probers.record_tls_problem(backend, problem),
            ProbeReport::Evidence(event) => {
                if let pool::Event::Probed { started, outcome, .. } = &event
                    && outcome.connected()
                {
                    self.metrics.observe_probe(backend, now.saturating_sub(*started));
                }
                self.pool.handle_event(backend, event, now);
            }
        }
    }

    fn handle_host_event(&mut self, event: HostEvent, now: Time) {
        match event {
            HostEvent::State(state) => {
                let (localities, listeners) = (state.localities.clone(), state.listeners.clone());
                self.membership.handle_event(membership::Event::Host { localities, listeners }, now);
                if self.host_state.as_ref().is_some_and(|before| before.cilium != state.cilium) {
                    self.lifecycle.handle_event(vip::Event::NeedsApply(Dataplane::Socket), now);
                }
                self.interceptor.set_served_here(state.local_endpoints.clone());
                self.host_state = Some(state);
            }
            HostEvent::Changed(change) => {
                self.dataplanes.forget_network();
                let event = match change {
                    HostChange::Network => vip::Event::NetworkChanged,
                    HostChange::Deletion => vip::Event::SomethingDeleted,
                };
                self.lifecycle.handle_event(event, now);
            }
        }
    }

    /// Whoever asked may have gone, so no reply can fail.
    fn handle_query(&mut self, query: Query, now: Time) {
        match query {
            Query::Ping(reply) => drop(reply.send(())),
            Query::Status(reply) => {
                // Evidence may have expired since the loop last woke.
                self.advance(now);
                drop(reply.send(self.status_draft()));
            }
            Query::HandOver(reply) => {
                if self.floating.as_ref().is_some_and(|floating| floating.held) {
                    self.candidacy.send_modify(|candidacy| candidacy.handovers = candidacy.handovers.wrapping_add(1));
                }
                let _ = reply.send(());
            }
            Query::Drain { backend, drain, force, reply } => match self.set_drain(backend, drain, force, now) {
                Ok(()) => self.drain_replies.push(reply),
                Err(error) => drop(reply.send(Err(error))),
            },
        }
    }
}
