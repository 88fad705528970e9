//! Starts each effect that the node asks for. None of them is waited for.

use std::{
    net::SocketAddr,
    time::{Duration, SystemTime},
};

use anyhow::{Result, anyhow, bail};
use lb_core::{
    backends::{membership::Cache, pool},
    journal::Reset,
    model::{BackendState, Time},
    node::{Effect, Input},
};
use tokio::time::timeout;
use tracing::{debug, info, trace};

use super::{Agent, queries::FRESHNESS_TIMEOUT, systemd};
use crate::{dataplane::ResetOutcome, host::sockets::Sockets, probe::readyz, sys::thread::blocking};

/// A reset waits no longer than this for the list by which its clients are named.
const NAMING_PATIENCE: Duration = Duration::from_millis(200);

impl Agent {
    pub(super) fn perform(&mut self, effect: Effect) -> Result<()> {
        trace!(?effect, "effect");
        match effect {
            Effect::Backend(backend, action, asked_at) => self.perform_for_backend(backend, action, asked_at),
            Effect::Forget(backend) => self.probers.forget(backend),
            Effect::Dataplane(action) => self.dataplanes.perform(action),
            Effect::Endpoint(action) => self.perform_for_endpoint(action),
            Effect::Netfilter(apply) => self.dataplanes.apply_netfilter(apply),
            Effect::Heartbeat(dataplane) => self.dataplanes.send_heartbeat(dataplane),
            Effect::Sample(backend) => {
                let samples = self.dataplanes.sample(backend);
                let failed = move |error: &_| debug!(%backend, "cannot list its connections: {error:#}");
                self.inbox.spawn(async move { Input::Sampled(backend, samples.await.inspect_err(failed).ok()) });
            }
            Effect::Disconnect(backend, ids) => self.move_connections(backend, ids, "draining"),
            Effect::Rebalance(backend, ids) => self.move_connections(backend, ids, "rebalance"),
            Effect::CountConnections => {
                let (inspector, applied) = (self.dataplanes.environment.inspector.clone(), self.dataplanes.flush());
                self.inbox.spawn(async move {
                    applied.await;
                    Input::Counted(blocking(move || inspector.connections()).await.ok())
                });
            }
            Effect::Survey(ports) => drop(tokio::spawn(self.survey(ports))),
            Effect::Identify(address) => self.identify(address),
            Effect::SaveCache(cache) => self.save(cache),
            Effect::Resolve(names) => self.resolvers.follow_only(names, &self.inbox),
            Effect::WatchHost(interest) => self.host.watch(interest),
            Effect::ReadHostNow => drop(self.host.poll_now()),
            Effect::ReadHostSoon => self.host.poll_soon(),
            Effect::RouteApi { plan, endpoints } => {
                self.api.plan.send_if_modified(|current| std::mem::replace(current, plan.clone()) != plan);
                self.api
                    .endpoints
                    .send_if_modified(|current| std::mem::replace(current, endpoints.clone()) != endpoints);
            }
            Effect::Proven(vips) => drop(self.api.proven_vips.send_replace(Some(vips))),
            Effect::Running(summary) => systemd::report_running(&summary),
            Effect::Record(record) => self.recorder.record(record),
            // While the API is away, only the first few are kept.
            Effect::Publish(change) => drop(self.api.outages.try_send((SystemTime::now(), change))),
            Effect::Exit(cause) => bail!(cause),
        }
        Ok(())
    }

    fn perform_for_backend(&mut self, backend: SocketAddr, action: pool::Action, asked_at: Time) {
        match action {
            pool::Action::Probe => self.probers.probe(backend, readyz::FULL, asked_at),
            pool::Action::QuickProbe => self.probers.probe(backend, readyz::QUICK, asked_at),
            pool::Action::ProbeNewConnection { with_request } => {
                self.probers.probe_new_connection(backend, with_request, asked_at)
            }
            pool::Action::AskForAck => self.probers.ask_for_ack(backend),
            pool::Action::CloseProbeConnection => self.probers.close(backend),
            pool::Action::SynProbe => self.probers.send_syn(backend, asked_at),
            pool::Action::SendKeepalives => self.dataplanes.send_keepalives(backend),
            pool::Action::ClearPassOver => self.dataplanes.clear_pass_over(backend),
            pool::Action::CheckRecentTraffic { since } => {
                let (inspector, since) = (self.dataplanes.environment.inspector.clone(), self.started + since);
                self.inbox.spawn(async move {
                    let found = blocking(move || Ok(inspector.has_recent_traffic(backend, since.elapsed()))).await;
                    Input::Backend(backend, pool::Event::RecentTraffic { found: found.unwrap_or(false) })
                });
            }
            pool::Action::ResetWaiting => self.reset(backend, BackendState::Dead, true, None),
            pool::Action::Reset(state) => self.reset(backend, state, false, None),
        }
    }

    /// Resets a failed backend's connections, or those whose clients wait. With `endpoint`, only those addressed to it.
    pub(super) fn reset(
        &self,
        backend: SocketAddr,
        state: BackendState,
        only_waiting: bool,
        endpoint: Option<SocketAddr>,
    ) {
        let reset =
            self.name_and_count(self.dataplanes.reset_backend(backend, only_waiting, endpoint), state.to_string());
        self.inbox.spawn(async move { Input::ResetFinished { backend, state, reset: reset.await } });
    }

    fn move_connections(&self, backend: SocketAddr, ids: Vec<u64>, reason: &str) {
        let reset = self.name_and_count(self.dataplanes.reset_sampled(backend, ids), reason.into());
        self.inbox.spawn(async move {
            let Reset { clients, error, .. } = reset.await;
            if let Some(error) = error {
                info!(%backend, "backend {backend}: a connection could not be moved: {error}");
            }
            Input::Moved(backend, clients)
        });
    }

    /// A socket that has been reset is gone, so the sockets are listed before `reset` is started.
    fn name_and_count<F>(&self, reset: F, reason: String) -> impl Future<Output = Reset> + use<F>
    where
        F: Future<Output = ResetOutcome>,
    {
        let metrics = self.recorder.metrics.clone();
        async move {
            let sockets = timeout(NAMING_PATIENCE, blocking(Sockets::read)).await.ok().and_then(Result::ok);
            let ResetOutcome { clients, error } = reset.await;
            let count = clients.len() as u64;
            metrics.count_resets(&reason, count);
            let names = blocking(move || Ok(sockets.unwrap_or_default().name_clients(&clients))).await;
            Reset { count, clients: names.unwrap_or_default(), error: error.map(|error| format!("{error:#}")) }
        }
    }

    fn save(&mut self, cache: Cache) {
        let (saved, applied) = (self.cache_writer.save(cache), self.dataplanes.flush());
        let drain_replies = std::mem::take(&mut self.drain_replies);
        self.inbox.spawn(async move {
            let result = saved.await;
            let _ = timeout(FRESHNESS_TIMEOUT, applied).await;
            for reply in drain_replies {
                let unsaved = |error| anyhow!("the change is in force, but will not survive a restart: {error}");
                let _ = reply.send(result.clone().map_err(unsaved));
            }
            Input::CacheSaved { ok: result.is_ok() }
        });
    }
}
