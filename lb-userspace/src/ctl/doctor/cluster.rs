//! The backends, their certificates, our rights and Calico's ConfigMap.

use std::{collections::BTreeSet, net::SocketAddr, sync::Arc};

use anyhow::Result;
use futures_util::future::join_all;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use kube::{Api, Client, api::PostParams};
use lb_core::{
    calico::{self as decision, Decision, NAME, Policy},
    model::PlanEntry,
    pool::{Identity, ProbeOutcome},
};
use tokio::sync::watch;

use super::{CheckResult, Findings};
use crate::{
    config::{CalicoMode, Config, Discovery},
    control::schema::Status,
    ctl::api::{self, Cluster},
    host::resolver,
    kube::{
        access::{explain, with_timeout},
        calico::config_map,
        credentials::{CredentialSource, Credentials},
        lease, tls,
    },
    probe::readyz::{self, Prober},
    state::cache,
};

/// Returns the backends that work.
pub async fn check(config: &Config, installed: Option<&Status>, findings: &mut Findings) -> Vec<PlanEntry> {
    let mut backends: BTreeSet<_> =
        installed.iter().flat_map(|status| &status.backends).map(|backend| backend.address).collect();
    let mut credentials = None;
    if CredentialSource::find(config.kubeconfig.as_deref()).is_none() {
        findings.add(
            CheckResult::Skip,
            "API",
            "no credentials, so only the seeds are used; --kubeconfig adds discovery",
        );
    } else {
        let unusable = |error| {
            findings.add(CheckResult::Warn, "credentials", format!("{error:#}; until then only the seeds are used"))
        };
        credentials = api::credentials(config.kubeconfig.as_deref(), config.known_hosts()).await.map_err(unusable).ok();
    }
    for seed in config.seeds.iter().chain(credentials.iter().filter_map(|credentials| credentials.server.as_ref())) {
        match resolver::resolve(seed).await {
            Ok(addresses) => backends.extend(addresses),
            Err(error) => findings.add(
                CheckResult::Warn,
                format!("seed {seed}"),
                format!("{error}: correct the name, or give an address"),
            ),
        }
    }
    let discovers = config.discovery == Discovery::Auto;
    backends.extend(
        cache::read(&config.dirs.state).into_iter().filter(|_| discovers).flat_map(|cache| cache.backends.into_keys()),
    );
    if let Some(credentials) = &credentials {
        match Cluster::connect(credentials.clone(), &Vec::from_iter(backends.iter().copied())).await {
            Ok(cluster) => {
                backends.extend(cluster.listed().await.into_iter().filter(|_| discovers));
                if let Err(error) = api_checks(config, &cluster.client, findings).await {
                    findings.add(CheckResult::Warn, "API", explain(&error));
                }
            }
            Err(error) => {
                findings.add(CheckResult::Skip, "API", format!("{error:#}, so rights and the ConfigMap are unchecked"))
            }
        }
    }
    let vips = config.vips();
    backends.retain(|backend| !vips.contains(backend));
    let checks = join_all(backends.iter().map(|&backend| backend_check(backend, &vips, credentials.clone()))).await;
    let mut working = Vec::new();
    for (&backend, BackendCheck { works, result, detail }) in backends.iter().zip(checks) {
        findings.add(result, format!("backend {backend}"), detail);
        if works {
            working.push(PlanEntry::ready(backend));
        }
    }
    if backends.is_empty() {
        findings.add(CheckResult::Fail, "backends", "none is known: give --backend or --kubeconfig");
    } else if working.is_empty() {
        findings.add(CheckResult::Fail, "backends", "none of them is ready");
    }
    working
}

struct BackendCheck {
    works: bool,
    result: CheckResult,
    detail: String,
}

async fn backend_check(
    backend: SocketAddr,
    vips: &[SocketAddr],
    credentials: Option<Arc<Credentials>>,
) -> BackendCheck {
    let mut prober = Prober::new(backend, watch::channel(credentials).1, Arc::new(drop));
    let (probed, identity) = prober.probe(readyz::FULL).await;
    let problem = |detail: String| BackendCheck { works: false, result: CheckResult::Warn, detail };
    let health = match (probed, identity) {
        (_, Identity::Foreign(why)) => {
            return problem(format!(
                "its certificate is not this cluster's ({why}): mend that, or remove it from the seeds"
            ));
        }
        (ProbeOutcome::Ready, _) => "ready",
        (ProbeOutcome::Denied, _) => "it answers, but denies /readyz to us",
        (ProbeOutcome::Incompatible(why), _) => {
            let detail = format!("it answers, but {why}, so its readiness and its certificate are unchecked");
            return BackendCheck { works: true, result: CheckResult::Warn, detail };
        }
        (ProbeOutcome::HandshakeHung, _) => return problem("its port is open, but the TLS handshake hangs".into()),
        (ProbeOutcome::Hung, _) => return problem("/readyz does not answer".into()),
        (ProbeOutcome::Refused, _) => return problem("its port is closed: is the apiserver running?".into()),
        (ProbeOutcome::Unreachable, _) => return problem("no answer: check the route and any firewall".into()),
        (ProbeOutcome::ShuttingDown, _) => return problem("it is shutting down".into()),
        (ProbeOutcome::Unready(why) | ProbeOutcome::Broken(why), _) => return problem(why),
    };
    let chain = match tls::fetch(backend).await {
        Ok(chain) => chain,
        Err(error) => return problem(format!("cannot read its certificate: {error}")),
    };
    let unnamed: Vec<_> = vips.iter().map(SocketAddr::ip).filter(|&ip| chain.hosts_for(ip).is_empty()).collect();
    if unnamed.is_empty() {
        if let Some(why) = prober.unverifiable {
            let detail = format!("{health}, but {why}; it is used, and never sent our credentials");
            return BackendCheck { works: true, result: CheckResult::Warn, detail };
        }
        let detail = format!("{health}; its certificate names each VIP");
        return BackendCheck { works: true, result: CheckResult::Ok, detail };
    }
    // Loopback comes as a pair, of which clients need one.
    let other_loopback_named = vips.iter().any(|vip| vip.ip().is_loopback() && !unnamed.contains(&vip.ip()));
    let result = if other_loopback_named && unnamed.iter().all(|ip| ip.is_loopback()) {
        CheckResult::Warn
    } else {
        CheckResult::Fail
    };
    let list = unnamed.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    let detail = format!("{health}, but its certificate does not name {list}: add that to apiServer.certSANs");
    BackendCheck { works: true, result, detail }
}

async fn may(client: &Client, verb: &str, resource: &str, namespace: &str, name: Option<&str>) -> Result<bool> {
    let (resource, group) = resource.split_once('.').unwrap_or((resource, ""));
    let text = |value: &str| Some(value.to_owned());
    let attributes = ResourceAttributes {
        verb: text(verb),
        group: text(group),
        resource: text(resource),
        namespace: text(namespace),
        name: name.and_then(text),
        ..ResourceAttributes::default()
    };
    let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
    let review = SelfSubjectAccessReview { spec, ..Default::default() };
    Ok(with_timeout(Api::all(client.clone()).create(&PostParams::default(), &review))
        .await?
        .status
        .is_some_and(|s| s.allowed))
}

async fn api_checks(config: &Config, client: &Client, findings: &mut Findings) -> Result<()> {
    if may(client, "watch", "endpointslices.discovery.k8s.io", "default", None).await? {
        findings.add(CheckResult::Ok, "API rights", "may watch EndpointSlices");
    } else if may(client, "watch", "endpoints", "default", Some("kubernetes")).await? {
        findings.add(CheckResult::Ok, "API rights", "may watch Endpoints");
    } else if may(client, "get", "endpoints", "default", Some("kubernetes")).await? {
        findings.add(CheckResult::Ok, "API rights", "may get Endpoints, so changes are seen within 30 s");
    } else {
        findings.add(
            CheckResult::Warn,
            "API rights",
            "no discovery: grant list and watch on EndpointSlices in the namespace default",
        );
    }
    if config.floating_vip.is_some() {
        let name = lease::NAME;
        let (outcome, detail) =
            match may(client, "update", "leases.coordination.k8s.io", lease::NAMESPACE, Some(name)).await? {
                true => (CheckResult::Ok, format!("may keep the Lease {name}")),
                false => (
                    CheckResult::Warn,
                    format!("MAC addresses break ties: grant get, create and update on the Lease {name}"),
                ),
            };
        findings.add(outcome, "Lease", detail);
    }
    let calico = config_map::detect(client).await?;
    let map = match config_map::read(client, calico).await {
        Ok(map) => map.as_ref().map(config_map::contents),
        Err(error) => {
            findings.add(CheckResult::Skip, "Calico ConfigMap", explain(&error));
            return Ok(());
        }
    };
    let always = config.calico == CalicoMode::Always;
    let policy = Policy { vips: config.vips(), always, create: false, respect_restore: true };
    let writes = config.calico != CalicoMode::Never
        && may(client, "update", "configmaps", calico.namespace(), Some(NAME)).await?;
    let (outcome, detail) = match decision::decide(&policy, calico, map.as_ref()) {
        Decision::Fine(detail) => (CheckResult::Ok, detail),
        Decision::Report(detail) => (CheckResult::Warn, detail),
        Decision::Write(_) if writes => {
            (CheckResult::Warn, format!("{NAME} names no VIP yet; an agent with these credentials writes it"))
        }
        Decision::Write(_) => (
            CheckResult::Fail,
            format!("{NAME} names no VIP, and this agent will not write it: run `lbctl calico publish`"),
        ),
    };
    findings.add(outcome, "Calico ConfigMap", detail);
    Ok(())
}
