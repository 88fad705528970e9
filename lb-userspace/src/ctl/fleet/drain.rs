//! `lbctl drain --cluster` and `undrain --cluster`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::future::join_all;
use lb_core::{
    fleet::{self, Readiness},
    model::{Drain, DrainScope},
    pool::ProbeOutcome,
};
use serde::Serialize;
use tokio::{
    net::TcpStream,
    sync::watch,
    time::{sleep, timeout},
};

use super::{ClusterFlags, NodeAnswers, nodes, survey};
use crate::{
    config::Seed,
    control::schema::BackendDrain,
    ctl::{
        api::{self, Cluster},
        drain::{Terms, WaitState},
        show::{self, or_dash, table},
    },
    kube::{
        access::{explain, status_of},
        drains::{self, Records},
        endpoints,
    },
    probe::readyz::{self, Prober},
    text::since_1970,
};

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const WAIT_INTERVAL: Duration = Duration::from_secs(2);
const WRITE_ATTEMPTS: usize = 5;

/// The cluster's drains that are in force.
#[derive(Serialize)]
pub struct Drains {
    drains: Vec<DrainRow>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct DrainRow {
    backend: SocketAddr,
    #[serde(flatten)]
    drain: BackendDrain,
}

fn has_expired(drain: &Drain) -> bool {
    drain.has_expired(since_1970().as_secs())
}

impl From<Records> for Drains {
    fn from(Records { drains, warnings }: Records) -> Self {
        let row = |(backend, drain)| DrainRow { backend, drain: (DrainScope::Cluster, drain).into() };
        Self { drains: drains.into_iter().filter(|(_, drain)| !has_expired(drain)).map(row).collect(), warnings }
    }
}

impl Drains {
    pub fn unreadable(error: &anyhow::Error) -> Self {
        Self { drains: Vec::new(), warnings: vec![format!("cannot read the cluster's drains: {}", explain(error))] }
    }

    pub fn is_empty(&self) -> bool {
        self.drains.is_empty() && self.warnings.is_empty()
    }
}

impl fmt::Display for Drains {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |DrainRow { backend, drain }: &DrainRow| {
            let until = drain.until.clone().unwrap_or("undrain".into());
            [backend.to_string(), or_dash(drain.since.as_ref()), until, show::yes_or_no(drain.disconnect)]
        };
        match self.drains.is_empty() {
            true => writeln!(f, "No apiserver is drained for the whole cluster.")?,
            false => f.write_str(&table(["DRAINED", "SINCE", "UNTIL", "DISCONNECT"], self.drains.iter().map(row)))?,
        }
        f.write_str(&show::warnings(&self.warnings))
    }
}

async fn read(client: &kube::Client) -> Result<(Records, String)> {
    drains::read(client).await.map_err(|error| anyhow!("cannot read the cluster's drains: {}", explain(&error)))
}

/// Makes the changes if `check` allows the drains that would result, and removes those that have expired. When two
/// operators write at once, the later one is checked again against what the first one wrote.
async fn update(
    client: &kube::Client,
    changes: BTreeMap<SocketAddr, Option<Drain>>,
    check: impl Fn(&BTreeSet<SocketAddr>) -> Result<()>,
) -> Result<()> {
    for _ in 0..WRITE_ATTEMPTS {
        let (Records { drains, .. }, version) = read(client).await?;
        let (expired, in_force): (BTreeMap<_, _>, _) = drains.into_iter().partition(|(_, drain)| has_expired(drain));
        check(&in_force.keys().chain(changes.keys()).copied().collect())?;
        let all = expired.into_keys().map(|backend| (backend, None)).chain(changes.clone()).collect();
        match drains::write(client, &all, &version).await {
            Err(error) if status_of(&error) == Some(409) => {}
            Err(error) => bail!("cannot annotate the Service default/kubernetes: {}", explain(&error)),
            Ok(()) => return Ok(()),
        }
    }
    bail!("the Service default/kubernetes keeps changing: try again")
}

async fn readiness(cluster: &Cluster, backend: SocketAddr) -> (SocketAddr, Readiness) {
    // A firewall between here and there may refuse or drop.
    if !matches!(timeout(PROBE_TIMEOUT, TcpStream::connect(backend)).await, Ok(Ok(_))) {
        return (backend, Readiness::Unreachable);
    }
    let mut prober = Prober::new(backend, watch::channel(Some(cluster.credentials.clone())).1, Arc::new(drop));
    let readiness = match timeout(PROBE_TIMEOUT, prober.probe(readyz::FULL)).await.map(|(outcome, _)| outcome) {
        Ok(ProbeOutcome::Ready | ProbeOutcome::Denied | ProbeOutcome::Incompatible(_)) => Readiness::Ready,
        _ => Readiness::NotReady,
    };
    (backend, readiness)
}

async fn probe_listed(cluster: &Cluster) -> Result<BTreeMap<SocketAddr, Readiness>> {
    let cannot_list = |error| anyhow!("cannot list the apiservers: {}", explain(&error));
    let listed = endpoints::list(&cluster.client).await.map_err(cannot_list)?;
    let probes = listed.into_iter().take(lb_common::MAX_BACKENDS).map(|backend| readiness(cluster, backend));
    Ok(join_all(probes).await.into_iter().collect())
}

pub async fn drain(scope: &ClusterFlags, seed: &Seed, terms: &Terms) -> Result<Drains> {
    let (cluster, backends) = (scope.connect().await?, api::resolve(seed).await?);
    let listed = if terms.force { BTreeMap::new() } else { probe_listed(&cluster).await? };
    let is_drained = read(&cluster.client).await?.0.drains.keys().any(|backend| backends.contains(backend));
    ensure!(
        terms.force || is_drained || backends.iter().any(|backend| listed.contains_key(backend)),
        "{seed} is not among the apiservers that the cluster lists: {}. If it is down, --force drains it all the same",
        listed.keys().map(ToString::to_string).collect::<Vec<_>>().join(", ")
    );
    let fleet_size = if terms.disconnect { nodes::names(&cluster.client).await?.len() } else { 0 };
    let changes = backends.iter().map(|&backend| (backend, Some(terms.drain(fleet_size)))).collect();
    let check = |drained: &BTreeSet<_>| {
        ensure!(
            terms.force || fleet::leaves_one_ready(&listed, drained),
            "draining {seed} would leave the cluster no ready apiserver. With --force it is drained all the same, and \
             still used for as long as there is no better one"
        );
        Ok(())
    };
    update(&cluster.client, changes, check).await?;
    if terms.wait {
        wait(scope, &cluster.client, &backends).await.with_context(|| format!("the drain of {seed} was recorded"))?;
    }
    Ok(read(&cluster.client).await?.0.into())
}

pub async fn undrain(scope: &ClusterFlags, seed: &Seed) -> Result<Drains> {
    let (client, backends) = (scope.connect().await?.client, api::resolve(seed).await?);
    update(&client, backends.into_iter().map(|backend| (backend, None)).collect(), |_| Ok(())).await?;
    Ok(read(&client).await?.0.into())
}

/// A request may fail meanwhile: `--disconnect` moves this program's own connection too, if that uses a VIP.
async fn wait(scope: &ClusterFlags, client: &kube::Client, backends: &[SocketAddr]) -> Result<()> {
    let mut progress = WaitState::new();
    loop {
        match nodes::find(client, scope.health_port).await {
            Ok(nodes) if has_none_left(&survey(client, &nodes).await, backends, &mut progress)? => return Ok(()),
            Ok(_) => {}
            Err(error) => progress.tolerate(error)?,
        }
        sleep(WAIT_INTERVAL).await;
        match read(client).await {
            Ok((records, _)) => {
                let is_in_force = Drains::from(records).drains.iter().any(|row| backends.contains(&row.backend));
                ensure!(is_in_force, "it has ended, with connections left");
            }
            Err(error) => progress.tolerate(error)?,
        }
    }
}

fn has_none_left(answers: &NodeAnswers, backends: &[SocketAddr], progress: &mut WaitState) -> Result<bool> {
    let views: Vec<_> = answers.iter().map(|(_, view)| view.as_ref().ok()).collect();
    let left = fleet::DrainProgress::of(backends, &views);
    progress.show(left.to_string());
    progress.is_done(left.connections, left.doubt().map(|why| format!("{why}; see `lbctl status --cluster`")))
}
