//! Answers for `lbctl` and the health port. They are put together outside the loop, because that takes walks of the
//! kernel's tables.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use lb_core::model::Drain;
use tokio::{sync::oneshot, time::timeout};

use super::{
    message::{Inbox, Message, Query},
    metrics::Metrics,
};
use crate::{
    config::Dirs,
    control::schema::{Change, Flow, KernelReport, Status},
    dataplane::Inspector,
    host::HostMonitor,
    state::history,
    sys::thread::blocking,
};

/// An answer waits this long for a busy thread, and then makes do with what is known.
pub const FRESHNESS_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Queries {
    pub inbox: Inbox,
    pub host: HostMonitor,
    pub inspector: Inspector,
    pub metrics: Metrics,
    pub dirs: Dirs,
}

impl Queries {
    async fn ask<T>(&self, query: impl FnOnce(oneshot::Sender<T>) -> Query) -> Result<T> {
        let (reply, replied) = oneshot::channel();
        self.inbox.send(Message::Query(query(reply)));
        replied.await.context("the agent is stopping")
    }

    pub async fn ping(&self) -> Result<()> {
        self.ask(Query::Ping).await
    }

    /// The status as the loop has it, with no counts of connections.
    pub async fn quick_status(&self) -> Result<Status> {
        Ok(self.ask(Query::Status).await?.finish(None))
    }

    pub async fn status(&self) -> Result<Status> {
        let _ = timeout(FRESHNESS_TIMEOUT, self.ask(Query::Survey)).await;
        self.status_by_last_survey().await
    }

    async fn status_by_last_survey(&self) -> Result<Status> {
        let _ = timeout(FRESHNESS_TIMEOUT, self.host.poll_now()).await;
        let (draft, inspector) = (self.ask(Query::Status).await?, self.inspector.clone());
        // The loop starts its effects before it takes another message, so the dataplanes then have this status's plan.
        let _ = timeout(FRESHNESS_TIMEOUT, self.ask(Query::Flush)).await;
        Ok(draft.finish(blocking(move || inspector.connections()).await.ok()))
    }

    pub async fn drain(&self, backend: SocketAddr, drain: Option<Drain>, force: bool) -> Result<()> {
        // It matters whether this node's own apiserver is running at this moment.
        let _ = timeout(FRESHNESS_TIMEOUT, self.host.poll_now()).await;
        self.ask(|reply| Query::Drain { backend, drain, force, reply }).await?
    }

    pub async fn hand_over(&self) -> Result<()> {
        self.ask(Query::HandOver).await
    }

    pub async fn flows(&self) -> Result<Vec<Flow>> {
        let inspector = self.inspector.clone();
        blocking(move || inspector.flows()).await
    }

    pub async fn kernel(&self) -> Result<KernelReport> {
        let Self { inspector, dirs, .. } = self.clone();
        blocking(move || inspector.kernel(&dirs.pins)).await
    }

    pub async fn events(&self, period: Duration) -> Result<Vec<Change>> {
        let dir = self.dirs.state.clone();
        blocking(move || history::read_recent(&dir, period)).await
    }

    pub async fn metrics(&self) -> Result<String> {
        let (status, Self { inspector, metrics, .. }) = (self.status_by_last_survey().await?, self.clone());
        blocking(move || Ok(metrics.render(&status, &inspector.table_use(), &inspector.counters())?)).await
    }
}
