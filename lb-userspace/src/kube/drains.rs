//! The drains that are meant for every node. Each is an annotation on a Service in `kube-system`, which even kubelet's
//! credentials may watch, and only an administrator may write.

use std::{collections::BTreeMap, fmt, net::SocketAddr, time::Duration};

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Service;
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, Patch, PatchParams, PostParams},
    runtime::watcher,
};
use lb_core::{balance::Rebalance, model::Drain, node::DrainsReport};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::Instant;
use tracing::{debug, info};

use super::{
    access::{ApiAccess, explain, status_of, with_timeout},
    rebalances,
    watch::{self, Backoff},
};

/// A Service whose annotations hold drains.
#[derive(Clone, Copy)]
pub struct Place {
    pub namespace: &'static str,
    pub name: &'static str,
}

pub const ORDERS: Place = Place { namespace: "kube-system", name: "apiserver-lb" };
/// Earlier releases stored drains here, where anyone who may edit the namespace can write.
pub const FORMER: Place = Place { namespace: "default", name: "kubernetes" };

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the Service {}/{}", self.namespace, self.name)
    }
}

pub const PREFIX: &str = "apiserver-lb/drain-";
const VERSION: u32 = 1;
const MOST_RECORDS: usize = 64;
/// An apiserver that has just started denies what it will soon allow.
const DENIAL_TIMEOUT: Duration = Duration::from_secs(30);
const LONGEST_PAUSE_WHEN_DENIED: Duration = Duration::from_secs(300);

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    backend: SocketAddr,
    drain: Drain,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    by: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Records {
    pub drains: BTreeMap<SocketAddr, Drain>,
    /// The user who gave each drain, where that is known.
    pub authors: BTreeMap<SocketAddr, String>,
    /// These are by the names of their annotations.
    pub rebalances: BTreeMap<String, Rebalance>,
    /// A warning for each annotation that cannot be used.
    pub warnings: Vec<String>,
}

/// A change to annotations, in which None removes one.
pub type Annotations = BTreeMap<String, Option<String>>;

pub fn key(prefix: &str, backend: SocketAddr) -> String {
    format!("{prefix}{}-{}", backend.ip(), backend.port()).replace(':', ".")
}

fn parse_record(name: &str, value: &str) -> Result<Record> {
    let record: Record = serde_json::from_str(value)?;
    ensure!(record.version == VERSION, "it is of version {}, and this release reads version {VERSION}", record.version);
    ensure!(name == key(PREFIX, record.backend), "its name should be {}", key(PREFIX, record.backend));
    Ok(record)
}

fn parse(place: Place, annotations: &BTreeMap<String, String>) -> Records {
    let mut records = Records::default();
    let is_ours = |name: &str| name.starts_with(PREFIX) || name.starts_with(rebalances::PREFIX);
    let mut ours = annotations.iter().filter(|(name, _)| is_ours(name));
    for (name, value) in ours.by_ref().take(MOST_RECORDS) {
        let added = if name.starts_with(PREFIX) {
            parse_record(name, value).map(|Record { backend, drain, by, .. }| {
                records.drains.insert(backend, drain);
                records.authors.extend(by.map(|by| (backend, by)));
            })
        } else {
            rebalances::parse(value).map(|order| drop(records.rebalances.insert(name.clone(), order)))
        };
        if let Err(error) = added {
            let why: String = error.to_string().chars().take(200).collect();
            records.warnings.push(format!("the annotation {name} of {place} is ignored: {why}"));
        }
    }
    if let Some((name, _)) = ours.next() {
        let warning = format!("{place} has over {MOST_RECORDS} orders, so those from {name} on are ignored");
        records.warnings.push(warning);
    }
    records
}

/// Only the metadata matters, and the typed Service would add much to the program's size.
pub fn api(client: kube::Client, place: Place) -> Api<DynamicObject> {
    Api::namespaced_with(client, place.namespace, &ApiResource::erase::<Service>(&()))
}

/// Returns the records, and the version of the Service that they were read from, which is None if there is no Service.
pub async fn read(client: &kube::Client, place: Place) -> Result<(Records, Option<String>)> {
    let service = with_timeout(api(client.clone(), place).get_opt(place.name)).await?;
    Ok(service.map(|service| (parse(place, service.annotations()), service.resource_version())).unwrap_or_default())
}

/// Sets drains, and removes those that are None.
pub fn annotations(changes: impl IntoIterator<Item = (SocketAddr, Option<Drain>)>, by: Option<&str>) -> Annotations {
    let annotation = |(backend, drain): (_, Option<Drain>)| {
        let record = |drain| Record { version: VERSION, backend, drain, by: by.map(String::from) };
        (key(PREFIX, backend), drain.map(|drain| json!(record(drain)).to_string()))
    };
    changes.into_iter().map(annotation).collect()
}

/// It fails with 409 if the Service has changed since `version`.
pub async fn write(
    client: &kube::Client,
    place: Place,
    mut annotations: Annotations,
    version: Option<&str>,
) -> Result<()> {
    let api = api(client.clone(), place);
    if let Some(version) = version {
        let patch = Patch::Merge(json!({"metadata": {"resourceVersion": version, "annotations": annotations}}));
        return with_timeout(api.patch(place.name, &PatchParams::default(), &patch)).await.map(drop);
    }
    annotations.retain(|_, record| record.is_some());
    if annotations.is_empty() {
        return Ok(());
    }
    // Helm refuses to install over an object unless that names its release, so this names the one in the manual.
    let release = [("meta.helm.sh/release-name", place.name), ("meta.helm.sh/release-namespace", place.namespace)];
    annotations.extend(release.map(|(name, value)| (name.into(), Some(value.into()))));
    let service = json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": place.name, "labels": {"app.kubernetes.io/managed-by": "Helm"}, "annotations": annotations},
        "spec": {"clusterIP": "None"},
    });
    with_timeout(api.create(&PostParams::default(), &serde_json::from_value(service)?)).await.map(drop)
}

/// Copies those of an earlier release's drains that have not been ended or given again.
pub async fn migrate(client: &kube::Client, drains: &BTreeMap<SocketAddr, Drain>) -> Result<()> {
    // An undrain changes the former place first, so that is read last.
    let (present, version) = read(client, ORDERS).await?;
    let (former, _) = read(client, FORMER).await?;
    let is_due = |backend: &SocketAddr| former.drains.contains_key(backend) && !present.drains.contains_key(backend);
    let due =
        drains.iter().filter(|(backend, _)| is_due(backend)).map(|(&backend, drain)| (backend, Some(drain.clone())));
    let due = annotations(due, None);
    if !due.is_empty() {
        write(client, ORDERS, due.clone(), version.as_deref()).await?;
        info!("copied {} drains from {FORMER} to {ORDERS}", due.len());
    }
    Ok(())
}

/// An agent migrates the drains that it obeyed before its upgrade. Only those of control-plane nodes have the right.
pub async fn migrate_if_allowed(mut access: ApiAccess, drains: BTreeMap<SocketAddr, Drain>) {
    let mut backoff = Backoff::new();
    loop {
        match access.session(async |client| migrate(&client, &drains).await).await {
            Some(Ok(())) => return,
            // A right that was granted along with the upgrade may be a moment late.
            Some(Err(error)) if matches!(status_of(&error), Some(401 | 403)) && backoff.failures() >= 5 => return,
            _ => backoff.wait().await,
        }
    }
}

/// Calls `report` at each change of the Service, which may not exist.
pub async fn watch(client: kube::Client, place: Place, mut report: impl FnMut(Records, Option<String>)) -> Result<()> {
    let selector = watcher::Config::default().fields(&format!("metadata.name={}", place.name));
    watch::follow(api(client, place), selector, |services, _| match services.first() {
        Some(service) => report(parse(place, service.annotations()), service.resource_version()),
        None => report(Records::default(), None),
    })
    .await
}

pub async fn follow(
    mut access: ApiAccess,
    place: Place,
    report: impl Fn(DrainsReport),
    report_rebalances: impl Fn(Vec<Rebalance>),
    warn: impl Fn(Vec<String>),
) {
    let (mut backoff, mut denied_since) = (Backoff::new(), None);
    loop {
        let (started, mut has_listed) = (Instant::now(), false);
        let work = async |client| {
            watch(client, place, |records, _| {
                has_listed = true;
                warn(records.warnings);
                report(DrainsReport::Watching(records.drains));
                report_rebalances(records.rebalances.into_values().collect());
            })
            .await
        };
        let error = access.session(work).await.and_then(Result::err);
        if has_listed && started.elapsed() >= Duration::from_secs(1) {
            backoff.reset();
        }
        let status = error.as_ref().and_then(status_of);
        debug!(error = error.as_ref().map(explain), "the watch of the cluster's drains has ended");
        let was_denied = matches!(status, Some(401 | 403)) && !has_listed;
        denied_since = was_denied.then(|| denied_since.unwrap_or(started));
        let is_denied = denied_since.is_some_and(|since| since.elapsed() >= DENIAL_TIMEOUT);
        report(if is_denied { DrainsReport::Denied } else { DrainsReport::Interrupted });
        if is_denied {
            warn(vec![format!("`lbctl drain --cluster` cannot reach this node, which may not watch {place}")]);
            access.pause(backoff.pause_when_denied(LONGEST_PAUSE_WHEN_DENIED)).await;
        }
        backoff.wait().await;
    }
}

#[cfg(test)]
mod tests {
    use lb_core::model::Disconnect;

    use super::*;

    /// Agents of every release must read this, so never edit it.
    const VERSION_1: (&str, &str) = (
        "apiserver-lb/drain-2001.db8..11-6443",
        r#"{"version":1,"backend":"[2001:db8::11]:6443","drain":{"since":5,"until":9,"disconnect":{"id":7,"spread_seconds":2}}}"#,
    );

    fn parsed(value: &str) -> Records {
        parse(ORDERS, &[(VERSION_1.0.into(), value.into()), ("another/annotation".into(), "{".into())].into())
    }

    #[test]
    fn version_1_is_read() {
        let drain = Drain {
            since: Some(5),
            until: Some(9),
            disconnect: Some(Disconnect { id: 7, spread_seconds: 2 }),
            ..Drain::default()
        };
        let drains = [("[2001:db8::11]:6443".parse().unwrap(), drain)].into();
        assert_eq!(parsed(VERSION_1.1), Records { drains, ..Records::default() });
    }

    #[test]
    fn records_beyond_the_limit_are_warned_of() {
        let annotation = |host| {
            let backend = SocketAddr::from(([192, 0, 2, host], 6443));
            let drain = Drain::default();
            (key(PREFIX, backend), json!(Record { version: VERSION, backend, drain, by: None }).to_string())
        };
        let records = parse(ORDERS, &(0..=MOST_RECORDS as u8).map(annotation).collect());
        assert_eq!((records.drains.len(), records.warnings.len()), (MOST_RECORDS, 1));
    }

    #[test]
    fn a_record_is_either_used_or_warned_of() {
        for bad in ["", "true", &VERSION_1.1.replace(":1,", ":2,"), &VERSION_1.1.replace("::11", "::12")] {
            assert!(parsed(bad).drains.is_empty(), "{bad}");
        }
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let records = parsed(&String::from_utf8_lossy(&crate::mutation::mutated(VERSION_1.1.as_bytes(), &mut rng)));
            assert_eq!(records.drains.len() + records.warnings.len(), 1);
        }
    }
}
