//! The agent: one loop that feeds the pool what happens, and has the dataplanes do what it decides.

pub mod control;
mod health;
mod metrics;
mod roster;
pub mod start;
mod status;

use std::{collections::HashMap, net::SocketAddr, time::Duration};

use anyhow::Result;
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::AbortHandle,
    time::{Instant, sleep_until},
};
use tracing::warn;

use self::{health::Page, metrics::Metrics, roster::Roster, status::Journal};
use crate::{
    calico::Offer,
    config::{Config, Discovery, Seed},
    dataplane::{Dataplanes, Signal, Surroundings, Whose},
    discovery::{
        api::changed,
        credentials::Current,
        endpoints::{self, Method},
    },
    floating::{News, Stance},
    pool::{Action, Entry, Event, Outcome, Pool, Time},
    probe::{self, sentinel::Sentinel},
    report::{self, Dataplane, Request},
    sys::{diag, raw},
};

/// How often the node is compared with what it should be.
const TICK: Duration = Duration::from_secs(4);
const TICK_UNTIL_READY: Duration = Duration::from_secs(1);
const SWEEP_EVERY: Duration = Duration::from_secs(30);
/// How long the first plan may wait for the first probes.
const SETTLE: Duration = Duration::from_secs(1);

enum Message {
    Pool(SocketAddr, Event),
    Resolved(String, Vec<SocketAddr>),
    Discovered(endpoints::Report),
    Dataplane(Signal),
    Calico(String),
    Floating(News),
    Request(Request, oneshot::Sender<Result<serde_json::Value>>),
    Page(Page, oneshot::Sender<Result<String, String>>),
}

#[derive(Clone)]
struct Inbox(mpsc::UnboundedSender<Message>);

impl Inbox {
    /// A message to an agent that is stopping is dropped.
    fn send(&self, message: Message) {
        let _ = self.0.send(message);
    }
}

struct Agent {
    config: Config,
    started: Instant,
    inbox: Inbox,
    credentials: Current,
    roster: Roster,
    pool: Pool,
    sentinels: HashMap<SocketAddr, (mpsc::UnboundedSender<Time>, AbortHandle)>,
    dataplanes: Dataplanes,
    around: Surroundings,
    plan: watch::Sender<Vec<Entry>>,
    /// The dataplanes have had their first plan.
    serving: bool,
    /// They must be brought in line even if the plan has not changed.
    stale: bool,
    offer: watch::Sender<Option<Offer>>,
    calico: Option<String>,
    stance: watch::Sender<Stance>,
    floating: Option<report::Floating>,
    /// Another node has the floating VIP, and this one's connections to it have been reset.
    floated_away: bool,
    /// Whether there are credentials to discover with, now or later.
    discovers: bool,
    journal: Journal,
    metrics: Metrics,
}

impl Agent {
    fn now(&self) -> Time {
        self.started.elapsed()
    }

    async fn run(&mut self, mut messages: mpsc::UnboundedReceiver<Message>) -> Result<()> {
        self.take_credentials();
        let (mut tick_at, mut sweep_at) = (self.started + SETTLE, self.started + SWEEP_EVERY);
        loop {
            self.advance()?;
            let deadline = self.pool.deadline(self.now()).and_then(|at| self.started.checked_add(at));
            tokio::select! {
                biased;
                Some(message) = messages.recv() => self.handle(message)?,
                () = changed(&mut self.credentials) => self.take_credentials(),
                () = sleep_until(deadline.map_or(tick_at, |at| at.min(tick_at))) => {}
            }
            let now = Instant::now();
            if now >= tick_at {
                tick_at = now + if self.is_ready() { TICK } else { TICK_UNTIL_READY };
                self.update_members();
                self.dataplanes.retry();
                if self.dataplanes.is_crowded() {
                    sweep_at = now;
                }
                self.look_around();
                self.stale = true;
            }
            if now >= sweep_at {
                sweep_at = now + SWEEP_EVERY;
                let result = self.dataplanes.sweep();
                self.journal.trouble("cannot sweep the flow table", result);
                raw::release_memory();
            }
        }
    }

    fn take_credentials(&mut self) {
        let server = self.credentials.borrow_and_update().as_ref().and_then(|credentials| credentials.server.clone());
        // Where the operator has named the backends, it adds nothing with discovery off, or if it is some local proxy.
        let is_local = |seed: &Seed| seed.host == "localhost" || seed.address().is_some_and(|a| a.ip().is_loopback());
        let adds =
            |seed: &Seed| self.config.seeds.is_empty() || (self.config.discovery == Discovery::Auto && !is_local(seed));
        self.roster.set_server(server.filter(adds));
        self.update_members();
        self.pool.probe_all(self.now());
    }

    fn update_members(&mut self) {
        self.roster.refresh();
        let members = &self.roster.current;
        self.pool.set_members(members, self.now());
        self.pool.set_polling(self.roster.method == Some(Method::PollEndpoints));
        for (address, (_, task)) in
            self.sentinels.extract_if(|address, _| members.iter().all(|m| m.address != *address))
        {
            task.abort();
            self.metrics.forget(address);
        }
    }

    fn look_around(&mut self) {
        // Without sock_diag nothing is known to listen. The hook still lets a real listener win.
        let listeners: Vec<_> = diag::listeners().unwrap_or_default().iter().map(|socket| socket.local).collect();
        let proxied = self.dataplanes.listening();
        let own = self.roster.own_apiserver(&self.plan.borrow(), &listeners, &proxied);
        let around = Surroundings { listeners, own };
        self.stale |= around != self.around;
        self.around = around;
    }

    fn handle(&mut self, message: Message) -> Result<()> {
        let now = self.now();
        match message {
            Message::Pool(backend, event) => {
                if let Event::Probed { started, outcome, .. } = &event
                    && !matches!(outcome, Outcome::Refused | Outcome::Unreachable)
                    && self.sentinels.contains_key(&backend)
                {
                    self.metrics.probed(backend, now.saturating_sub(*started));
                }
                self.pool.observe(backend, event, now);
            }
            Message::Dataplane(Signal::Trouble(backend)) => self.pool.observe(backend, Event::Trouble, now),
            Message::Dataplane(Signal::Changed) => self.stale = true,
            Message::Dataplane(Signal::Tested(test)) => {
                self.look_around();
                self.dataplanes.conclude(test, &self.around)?;
                self.stale = true;
            }
            Message::Resolved(seed, addresses) => {
                self.roster.resolved(seed, addresses);
                self.update_members();
            }
            Message::Discovered(report) => {
                self.roster.discovered(report);
                self.update_members();
            }
            Message::Calico(summary) => self.calico = Some(summary),
            Message::Floating(News::Standing(standing)) => {
                self.journal.floating(&standing);
                self.floating = Some(standing);
                self.stale = true;
            }
            Message::Floating(News::Alarm) => {
                let others = self.roster.current.iter().filter(|member| !member.own);
                others.for_each(|member| self.pool.observe(member.address, Event::Trouble, now));
            }
            Message::Request(request, reply) => self.answer(request, reply)?,
            Message::Page(page, reply) => drop(reply.send(self.page(page))),
        }
        Ok(())
    }

    /// Does whatever is due. The plan goes first, so that a client which is reset finds a better backend.
    fn advance(&mut self) -> Result<()> {
        let now = self.now();
        let actions = self.pool.poll(now);
        let plan = self.pool.plan(now);
        if *self.plan.borrow() != plan {
            self.journal.backends(&plan, &self.metrics);
            let own_changed = |member: &crate::pool::Member| {
                let state =
                    |plan: &[Entry]| plan.iter().find(|entry| entry.address == member.address).map(|entry| entry.state);
                member.own && state(&plan) != state(&self.plan.borrow())
            };
            let look = self.roster.current.iter().any(own_changed) || self.around.own.is_some();
            self.plan.send_replace(plan.clone());
            self.stale = true;
            if look {
                self.look_around();
            }
        }
        if !self.serving && (self.pool.is_settled() || now >= SETTLE) {
            self.serving = true;
            self.look_around();
            self.stale = true;
        }
        if self.serving && std::mem::take(&mut self.stale) {
            self.dataplanes.apply(&plan, &self.around)?;
            let vips = self.dataplanes.vips();
            if self.dataplanes.is_ready(&plan) {
                let proxied = vips.iter().any(|vip| vip.dataplane == Dataplane::Proxy);
                let offer = Some(Offer { vips: vips.iter().map(|vip| vip.address).collect(), proxied });
                self.offer.send_if_modified(|current| std::mem::replace(current, offer.clone()) != offer);
            }
            if let Some(vip) = vips.iter().find(|vip| Some(vip.address) == self.config.floating_vip) {
                let own = self.roster.current.iter().find(|member| member.own).map(|member| member.address);
                self.stance.send_replace(Stance::of(vip, &plan, own));
            }
            // Their next segments would go to the new holder and be reset there, but an idle client sends none.
            let is_elsewhere =
                self.floating.as_ref().is_some_and(|floating| !floating.held && floating.holder.is_some());
            if !std::mem::replace(&mut self.floated_away, is_elsewhere) && is_elsewhere {
                self.dataplanes.reset(Whose::Floating);
            }
            self.journal.vips(vips, self.dataplanes.warnings());
        }
        actions.into_iter().for_each(|(backend, action)| self.perform(backend, action, now));
        Ok(())
    }

    fn perform(&mut self, backend: SocketAddr, action: Action, now: Time) {
        let inbox = self.inbox.clone();
        let report = move |event| inbox.send(Message::Pool(backend, event));
        match action {
            Action::Probe => {
                let (requests, _) = self.sentinels.entry(backend).or_insert_with(|| {
                    let (requests, received) = mpsc::unbounded_channel();
                    let sentinel = Sentinel::new(backend, self.credentials.clone(), report);
                    (requests, tokio::spawn(sentinel.run(received)).abort_handle())
                });
                if requests.send(now).is_err() {
                    warn!("the sentinel of {backend} has stopped");
                }
            }
            Action::HangUp => self.sentinels.remove(&backend).into_iter().for_each(|(_, task)| task.abort()),
            Action::Knock => drop(tokio::spawn(async move {
                probe::knock(backend)
                    .await
                    .into_iter()
                    .for_each(|accepted| report(Event::Knocked { sent: now, accepted }));
            })),
            Action::Audit { since } => {
                report(Event::Audited { heard: self.dataplanes.heard(backend, self.now() - since) })
            }
            Action::Clear => {
                let result = self.dataplanes.clear(backend);
                self.journal.trouble("cannot clear a backend", result);
            }
            Action::Reset(state) => {
                let count = self.dataplanes.reset(Whose::Backend(backend));
                self.metrics.reset(state, count);
                self.journal.reset(backend, state, count);
            }
        }
    }
}
