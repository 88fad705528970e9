//! Operators' drains: taking them from `lbctl` and from the cluster, and moving connections when they say so.

use std::net::SocketAddr;

use anyhow::{Result, anyhow, ensure};
use lb_core::{
    membership::{self, NotABackend},
    model::{Drain, Time},
    pool::DisconnectAction,
};
use tracing::{debug, info};

use super::{Agent, message::Message};
use crate::{
    dataplane::FlowSelector,
    kube::drains::{DrainsReport, ORDERS, Records},
};

impl Agent {
    pub(super) fn set_drain(
        &mut self,
        backend: SocketAddr,
        drain: Option<Drain>,
        force: bool,
        now: Time,
    ) -> Result<()> {
        ensure!(
            drain.is_none() || force || !membership::is_last_ready(backend, &self.plan.borrow()),
            "draining {backend} would leave this node no ready backend. With --force it is drained all the same, and \
             still used for as long as there is no better one"
        );
        let unknown = |NotABackend| anyhow!("{backend} is not a backend; `lbctl backends` lists them");
        self.membership.set_drain(backend, drain, now).map_err(unknown)
    }

    pub(super) fn handle_drains_report(&mut self, report: DrainsReport, now: Time) {
        self.watches_drains = matches!(report, DrainsReport::Watching(_));
        let records = match report {
            DrainsReport::Watching(records) => records,
            DrainsReport::Denied => {
                let warning = format!("`lbctl drain --cluster` cannot reach this node, which may not watch {ORDERS}");
                Records { warnings: vec![warning], ..Records::default() }
            }
            DrainsReport::Interrupted => return,
        };
        self.drain_warnings = records.warnings;
        self.membership.handle_event(membership::Event::ClusterDrains(records.drains), now);
    }

    pub(super) fn handle_former_drains_report(&mut self, report: DrainsReport, now: Time) {
        let still_stored = match report {
            DrainsReport::Watching(records) => records.drains.into_keys().collect(),
            DrainsReport::Denied => Default::default(),
            DrainsReport::Interrupted => return,
        };
        self.membership.handle_event(membership::Event::FormerDrains(still_stored), now);
    }

    /// Call this after the lifecycle, so that a client which is reset finds the new plan.
    pub(super) fn advance_disconnects(&mut self, now: Time) {
        let drains = self.members.iter().flat_map(|member| {
            self.membership.drains(member.address).into_iter().map(|(scope, drain)| (member.address, scope, drain))
        });
        self.journal.record_drains(drains.collect());
        // Until the dataplanes have been loaded, the connections that they will adopt cannot be seen.
        if !self.lifecycle.has_taken_over() {
            return;
        }
        if self.lifecycle.has_stale_plan() {
            // A client that is reset could come back to the same backend, so no other counts as ready.
            self.disconnects.update(&self.membership.disconnects(), &[], now);
        } else {
            self.disconnects.update(&self.membership.disconnects(), &self.plan.borrow(), now);
        }
        for (backend, action) in self.disconnects.poll(now) {
            match action {
                DisconnectAction::List => {
                    let samples = self.dataplanes.sample(backend);
                    self.inbox.spawn(async move {
                        let failed = |error: &_| debug!(%backend, "cannot list its connections: {error:#}");
                        Message::Sampled { backend, samples: samples.await.inspect_err(failed).ok() }
                    });
                }
                DisconnectAction::Reset(ids) => {
                    let (reset, metrics) =
                        (self.dataplanes.reset(FlowSelector::Sampled { backend, ids }), self.metrics.clone());
                    tokio::spawn(async move {
                        let outcome = reset.await;
                        metrics.count_disconnects(outcome.count);
                        if let Some(error) = outcome.error {
                            info!(%backend, "backend {backend}: a connection could not be moved: {error:#}");
                        }
                    });
                }
                DisconnectAction::Finish { id, moved, stuck } => {
                    self.journal.record_disconnect(backend, moved, stuck);
                    self.inbox.send(Message::Membership(membership::Event::Disconnected(id)));
                }
            }
        }
    }
}
