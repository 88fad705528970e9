//! `lbctl drain --cluster`, `undrain --cluster` and `migrate-drains`.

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
    backends::pool::{Identity, ProbeOutcome},
    balance::Rebalance,
    fleet::{self, Readiness},
    model::{Drain, DrainScope, Seed},
};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{ClusterFlags, NodeAnswers, nodes, survey};
use crate::{
    control::schema::BackendDrain,
    ctl::{
        api::{Cluster, KubeconfigFlags},
        drain::{Terms, WaitState, find_backends},
        show::{self, or_dash, table},
    },
    kube::{
        access::{explain, status_of, with_timeout},
        drains::{self, FORMER, ORDERS, Records},
        endpoints, rebalances,
    },
    probe::readyz::{self, Prober},
    sys::direct,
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
    /// The user who gave it. An earlier release did not record that.
    by: Option<String>,
}

fn has_expired(drain: &Drain) -> bool {
    drain.has_expired(since_1970().as_secs())
}

fn in_force(records: &Records) -> BTreeMap<SocketAddr, Drain> {
    records
        .drains
        .iter()
        .filter(|(_, drain)| !has_expired(drain))
        .map(|(&backend, drain)| (backend, drain.clone()))
        .collect()
}

/// An earlier release's drains. Whoever may not read them cannot have given them.
async fn read_former(client: &kube::Client) -> Result<(Records, Option<String>)> {
    match drains::read(client, FORMER).await {
        Err(error) if status_of(&error) == Some(403) => Ok(Default::default()),
        result => result.map_err(|error| anyhow!("cannot read {FORMER}: {}", explain(&error))),
    }
}

impl Drains {
    pub async fn read(client: &kube::Client) -> Result<Self> {
        let ((mut records, _), (former, _)) = tokio::try_join!(read(client), read_former(client))?;
        let drains = in_force(&records);
        records.warnings.extend(in_force(&former).keys().filter(|backend| !drains.contains_key(backend)).map(
            |backend| {
                format!(
                    "{FORMER} has a drain of {backend}, which holds only on nodes that had it before their upgrade: \
                 `lbctl migrate-drains` makes it hold on all, and `lbctl undrain` ends it"
                )
            },
        ));
        let row = |(backend, drain)| DrainRow {
            backend,
            drain: (DrainScope::Cluster, drain).into(),
            by: records.authors.remove(&backend),
        };
        Ok(Self { drains: drains.into_iter().map(row).collect(), warnings: records.warnings })
    }

    pub fn unreadable(error: &anyhow::Error) -> Self {
        Self { drains: Vec::new(), warnings: vec![format!("{error:#}")] }
    }

    pub fn is_empty(&self) -> bool {
        self.drains.is_empty() && self.warnings.is_empty()
    }
}

impl fmt::Display for Drains {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |DrainRow { backend, drain, by }: &DrainRow| {
            let until = drain.until.clone().unwrap_or("undrain".into());
            [
                backend.to_string(),
                or_dash(drain.since.as_ref()),
                until,
                show::yes_or_no(drain.disconnect),
                or_dash(by.as_ref()),
                or_dash(drain.reason.as_ref()),
            ]
        };
        match self.drains.is_empty() {
            true => writeln!(f, "No apiserver is drained for the whole cluster.")?,
            false => f.write_str(&table(
                ["DRAINED", "SINCE", "UNTIL", "DISCONNECT", "BY", "REASON"],
                self.drains.iter().map(row),
            ))?,
        }
        f.write_str(&show::warnings(&self.warnings))
    }
}

async fn read(client: &kube::Client) -> Result<(Records, Option<String>)> {
    drains::read(client, ORDERS).await.map_err(|error| anyhow!("cannot read the cluster's drains: {}", explain(&error)))
}

/// The user that the apiserver takes us for. Before Kubernetes 1.28 it does not say.
async fn own_user(client: &kube::Client) -> Option<String> {
    let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
    let request = hyper::Request::post("/apis/authentication.k8s.io/v1/selfsubjectreviews");
    let request = request.header("content-type", "application/json").body(review.to_string().into_bytes()).ok()?;
    let answer: Value = with_timeout(client.request(request)).await.ok()?;
    Some(answer["status"]["userInfo"]["username"].as_str()?.into())
}

/// Takes the chosen drains off the Service where an earlier release stored them.
async fn remove_former(client: &kube::Client, is_chosen: impl Fn(&SocketAddr) -> bool) -> Result<()> {
    let (former, version) = read_former(client).await?;
    let changes = drains::annotations(former.drains.into_keys().filter(is_chosen).map(|backend| (backend, None)), None);
    if changes.is_empty() {
        return Ok(());
    }
    let removed = drains::write(client, FORMER, changes, version.as_deref()).await;
    removed.map_err(|error| anyhow!("cannot remove an earlier release's drain from {FORMER}: {}", explain(&error)))
}

/// Makes the changes if `check` allows the drains that would result, and removes those that have expired. When two
/// operators write at once, the later one is checked again against what the first one wrote.
pub(super) async fn update(
    client: &kube::Client,
    changes: BTreeMap<SocketAddr, Option<Drain>>,
    rebalance: Option<&Rebalance>,
    check: impl Fn(&BTreeSet<SocketAddr>) -> Result<()>,
) -> Result<()> {
    let by = own_user(client).await;
    for _ in 0..WRITE_ATTEMPTS {
        let (Records { drains, rebalances, .. }, version) = read(client).await?;
        let (expired, in_force): (BTreeMap<_, _>, _) = drains.into_iter().partition(|(_, drain)| has_expired(drain));
        check(&in_force.keys().chain(changes.keys()).copied().collect())?;
        let mut all = drains::annotations(
            expired.into_keys().map(|backend| (backend, None)).chain(changes.clone()),
            by.as_deref(),
        );
        all.extend(rebalances::without_expired(&rebalances));
        all.extend(rebalance.map(|order| rebalances::annotation(None, order.clone(), by.as_deref())));
        match drains::write(client, ORDERS, all, version.as_deref()).await {
            Err(error) if status_of(&error) == Some(409) => {}
            Err(error) => bail!("cannot annotate {ORDERS}: {}", explain(&error)),
            Ok(()) => return Ok(()),
        }
    }
    bail!("{ORDERS} keeps changing: try again")
}

async fn readiness(cluster: &Cluster, backend: SocketAddr) -> (SocketAddr, Readiness) {
    // A firewall between here and there may refuse or drop.
    if cluster.is_proxied || !matches!(timeout(PROBE_TIMEOUT, direct::connect(backend)).await, Ok(Ok(_))) {
        return (backend, Readiness::Unreachable);
    }
    let mut prober = Prober::new(backend, watch::channel(Some(cluster.credentials.clone())).1, Arc::new(drop));
    let readiness = match timeout(PROBE_TIMEOUT, prober.probe(readyz::FULL)).await {
        // On this machine's network, the address is another cluster's.
        Ok((_, Identity::Foreign(_))) => Readiness::Unreachable,
        Ok((ProbeOutcome::Ready | ProbeOutcome::Denied | ProbeOutcome::Incompatible(_), _)) => Readiness::Ready,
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

async fn backends_named(client: &kube::Client, seed: &Seed) -> Result<Vec<SocketAddr>> {
    let drains = read(client).await?.0.drains;
    let mut for_cordon = drains.iter().filter(|(_, drain)| drain.cordoned.as_ref() == Some(&seed.host)).peekable();
    if for_cordon.peek().is_some() {
        return Ok(for_cordon.map(|(&backend, _)| backend).collect());
    }
    let mut known = endpoints::list(client).await.unwrap_or_default();
    known.extend(drains.keys());
    find_backends(seed, &Vec::from_iter(known), async || Ok(client.clone())).await
}

pub async fn drain(scope: &ClusterFlags, seed: &Seed, terms: &Terms) -> Result<Drains> {
    let cluster = scope.connect().await?;
    let backends = backends_named(&cluster.client, seed).await?;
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
    update(&cluster.client, changes, None, check).await?;
    if terms.wait {
        wait(scope, &cluster.client, &backends).await.with_context(|| format!("the drain of {seed} was recorded"))?;
    }
    Drains::read(&cluster.client).await
}

pub async fn undrain(scope: &ClusterFlags, seed: &Seed) -> Result<Drains> {
    let client = scope.connect().await?.client;
    let backends = backends_named(&client, seed).await?;
    remove_former(&client, |backend| backends.contains(backend)).await?;
    update(&client, backends.into_iter().map(|backend| (backend, None)).collect(), None, |_| Ok(())).await?;
    Drains::read(&client).await
}

pub async fn migrate(flags: &KubeconfigFlags) -> Result<Drains> {
    let client = Cluster::of_operator(flags, &[]).await?.client;
    let (former, _) = read_former(&client).await?;
    let copied = drains::migrate(&client, &in_force(&former)).await;
    copied.map_err(|error| anyhow!("cannot copy the drains to {ORDERS}: {}", explain(&error)))?;
    remove_former(&client, |backend| former.drains.contains_key(backend)).await?;
    Drains::read(&client).await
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
                let is_in_force = in_force(&records).keys().any(|backend| backends.contains(backend));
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
