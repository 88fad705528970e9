//! What the agent says about itself: answers to `lbctl` and to the health port, and one log line per change of state.

use std::{collections::BTreeMap, net::SocketAddr};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tokio::sync::{broadcast, oneshot};
use tracing::{info, warn};

use super::{Agent, health::Page, metrics::Metrics};
use crate::{
    pool::{Entry, State},
    report::{self, Backend, Change, Request, Status, VipState},
};

impl Agent {
    fn status(&self) -> Status {
        let plan = self.plan.borrow();
        let mut connections = self.dataplanes.connections();
        let backend = |entry: &Entry| Backend {
            address: entry.address,
            state: entry.state,
            connections: connections.remove(&entry.address).unwrap_or(0),
            weight: entry.weight,
            reason: entry.reason.clone(),
            sources: self.roster.sources(entry.address),
        };
        let mut backends: Vec<_> = plan.iter().map(backend).collect();
        backends.extend(
            connections
                .into_iter()
                .filter(|&(_, count)| count > 0)
                .map(|(address, count)| Backend::removed(address, count)),
        );
        let agent = report::Agent {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: self.now().as_secs(),
            discovery: self.roster.method,
            sync_age_seconds: self.discovers.then(|| self.roster.sync_age().unwrap_or(self.now()).as_secs()),
            calico: self.calico.clone(),
            kubeconfig: self.config.kubeconfig.clone(),
            cgroup: self.config.cgroup.clone(),
        };
        let (ready, vips, warnings) = (self.is_ready(), self.dataplanes.vips(), self.dataplanes.warnings());
        Status { agent: Some(agent), ready, vips, backends, floating: self.floating.clone(), warnings }
    }

    pub(super) fn is_ready(&self) -> bool {
        self.dataplanes.is_ready(&self.plan.borrow()) && self.floating.iter().all(|floating| floating.problem.is_none())
    }

    pub(super) fn answer(&mut self, request: Request, reply: oneshot::Sender<Result<Value>>) -> Result<()> {
        self.look_around();
        let answer = match request {
            Request::Status | Request::Watch => {
                self.advance()?;
                Ok(json!(self.status()))
            }
            Request::Flows => self.dataplanes.flows().map(|flows| json!(flows)),
            Request::Maps => self.dataplanes.kernel().map(|kernel| json!(kernel)),
            Request::Drain { backend, drain } => match self.roster.drain(backend, drain, &self.around.listeners) {
                Ok(()) => {
                    self.update_members();
                    self.look_around();
                    self.advance()?;
                    let context = "the change is in force, but will not survive a restart";
                    self.roster.save(Some(Box::new(move |saved| {
                        drop(reply.send(saved.map(|()| Value::Null).context(context)))
                    })));
                    return Ok(());
                }
                Err(error) => Err(error),
            },
        };
        drop(reply.send(answer));
        Ok(())
    }

    pub(super) fn page(&self, page: Page) -> Result<String, String> {
        match page {
            Page::Health => Ok("ok\n".into()),
            Page::Readiness if self.is_ready() => Ok("ok\n".into()),
            Page::Readiness => {
                let status = self.status();
                let line = |address, state: String, reason: Option<String>| {
                    format!("{address} {state} {}\n", reason.unwrap_or_default())
                };
                let vips = status.vips.into_iter().map(|vip| line(vip.address, vip.state.to_string(), vip.reason));
                let floating = status.floating.iter().map(|f| line(f.address, f.role().into(), Some(f.detail())));
                Err(vips
                    .chain(floating)
                    .chain(status.backends.into_iter().map(|b| line(b.address, b.state.to_string(), b.reason)))
                    .collect())
            }
            Page::Metrics => {
                let rendered =
                    self.metrics.render(&self.status(), &self.dataplanes.table_use(), &self.dataplanes.counters());
                rendered.map_err(|error| error.to_string())
            }
        }
    }
}

/// Remembers what was last said, so that nothing is said twice.
pub struct Journal {
    pub changes: broadcast::Sender<Change>,
    /// Each backend's state, and whether it has worked since it last failed.
    backends: BTreeMap<SocketAddr, (State, bool)>,
    vips: Vec<report::Vip>,
    warnings: Vec<String>,
    trouble: Option<String>,
}

impl Journal {
    pub fn new() -> Self {
        Self {
            changes: broadcast::Sender::new(256),
            backends: BTreeMap::new(),
            vips: Vec::new(),
            warnings: Vec::new(),
            trouble: None,
        }
    }

    fn record(&self, bad: bool, change: Change) {
        let Change { kind, address, state, reason, .. } = &change;
        if bad {
            warn!(reason, "{kind} {address}: {state}")
        } else {
            info!(reason, "{kind} {address}: {state}")
        }
        // Usually nobody is watching.
        let _ = self.changes.send(change);
    }

    pub fn backends(&mut self, plan: &[Entry], metrics: &Metrics) {
        let mut before = std::mem::take(&mut self.backends);
        for entry in plan {
            // A new backend starts as a suspect, which is no news.
            let (state, worked) = before.remove(&entry.address).unwrap_or((State::Suspect, false));
            let failed = matches!(entry.state, State::Dead | State::Refusing | State::Unready);
            if state != entry.state {
                self.record(failed, Change::now("backend", entry.address, &entry.state, entry.reason.clone()));
            }
            if failed && worked {
                metrics.failover(entry.state);
            }
            self.backends.insert(entry.address, (entry.state, !failed && (worked || entry.state == State::Ready)));
        }
        before.into_keys().for_each(|address| self.record(false, Change::now("backend", address, &"removed", None)));
    }

    pub fn vips(&mut self, vips: Vec<report::Vip>, warnings: Vec<String>) {
        // A self-test that is merely under way is no news, and neither is the state that it then confirms.
        for vip in vips.into_iter().filter(|vip| vip.state != VipState::Unproven || vip.reason.is_some()) {
            if !self.vips.contains(&vip) {
                let reason = vip
                    .reason
                    .iter()
                    .fold(format!("{} dataplane", vip.dataplane), |text, why| format!("{text}: {why}"));
                let bad = vip.reason.is_some() && vip.state != VipState::Yielded;
                self.record(bad, Change::now("vip", vip.address, &vip.state, Some(reason)));
                self.vips.retain(|known| known.address != vip.address);
                self.vips.push(vip);
            }
        }
        warnings.iter().filter(|warning| !self.warnings.contains(warning)).for_each(|warning| warn!("{warning}"));
        self.warnings = warnings;
    }

    pub fn floating(&self, standing: &report::Floating) {
        let change = Change::now("floating", standing.address, &standing.role(), Some(standing.detail()));
        self.record(standing.problem.is_some(), change);
    }

    pub fn reset(&self, backend: SocketAddr, state: State, count: u64) {
        if count > 0 {
            self.record(
                true,
                Change::now("backend", backend, &"reset", Some(format!("{count} connections, as it is {state}"))),
            );
        }
    }

    /// Logs a failure of housekeeping, unless it is the same as the last one.
    pub fn trouble(&mut self, what: &str, result: Result<()>) {
        if let Err(error) = result {
            let message = format!("{what}: {error:#}");
            if self.trouble.replace(message.clone()).as_ref() != Some(&message) {
                warn!("{message}");
            }
        }
    }
}
