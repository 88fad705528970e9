//! The backends and their certificates.

use std::{collections::BTreeSet, net::SocketAddr, sync::Arc};

use futures_util::future::join_all;
use lb_core::{
    backends::pool::{Identity, ProbeOutcome},
    model::PlanEntry,
};
use tokio::sync::watch;

use super::{CheckResult, Findings, endpoints, rbac};
use crate::{
    config::{Config, Discovery},
    control::schema::Status,
    ctl::api::{self, Cluster},
    host::resolver,
    kube::{
        access::explain,
        credentials::{CredentialSource, Credentials},
        tls,
    },
    probe::readyz::{self, Prober},
    state::cache,
    sys::network,
};

pub enum Backends {
    /// These work. There may be none.
    Checked(Vec<PlanEntry>),
    /// This node is to be the cluster's first, as before `kubeadm init`.
    NotYetCreated,
}

pub async fn check(config: &Config, installed: Option<&Status>, findings: &mut Findings) -> Backends {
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
        credentials = api::credentials(config.kubeconfig.as_deref(), config.known_hosts()).map_err(unusable).ok();
    }
    // An intercepted endpoint is a way to the API, and no backend.
    let server = credentials.iter().filter_map(|credentials| credentials.server.as_ref());
    for seed in config.seeds.iter().chain(server.filter(|server| !endpoints::includes(config, server))) {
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
    let mut client = None;
    if let Some(credentials) = &credentials {
        match Cluster::connect(credentials.clone(), &Vec::from_iter(backends.iter().copied())).await {
            Ok(cluster) => {
                backends.extend(cluster.listed().await.into_iter().filter(|_| discovers));
                if let Err(error) = rbac::check(config, &cluster.client, findings).await {
                    findings.add(CheckResult::Warn, "API", explain(&error));
                }
                client = Some(cluster.client);
            }
            Err(error) => {
                findings.add(CheckResult::Skip, "API", format!("{error:#}, so rights and the ConfigMap are unchecked"))
            }
        }
    }
    let mut vips = config.vips();
    backends.retain(|backend| !vips.contains(backend));
    vips.retain(|&vip| config.expects_clients_on(vip));
    let checks = join_all(backends.iter().map(|&backend| backend_check(backend, &vips, credentials.clone()))).await;
    let mut working = Vec::new();
    for (&backend, BackendCheck { works, result, detail }) in backends.iter().zip(checks) {
        findings.add(result, format!("backend {backend}"), detail);
        if works {
            working.push(PlanEntry::ready(backend));
        }
    }
    let own = backends.iter().copied().find(|backend| network::is_local(backend.ip()).unwrap_or(false));
    let awaits_credentials = config.kubeconfig.as_ref().is_some_and(|path| !path.exists());
    if backends.is_empty() {
        let cure = if config.kubeconfig.is_some() { "--backend" } else { "--backend or --kubeconfig" };
        findings.add(CheckResult::Fail, "backends", format!("none is known: give {cure}"));
    } else if working.is_empty() && own.is_some() && awaits_credentials {
        let detail = "none is up, as before `kubeadm init`; run this again afterwards to check certificates and paths";
        findings.add(CheckResult::Warn, "backends", detail);
        return Backends::NotYetCreated;
    } else if working.is_empty() {
        findings.add(CheckResult::Fail, "backends", "none of them is ready");
    }
    match installed.filter(|status| !status.endpoints.is_empty()) {
        Some(status) => endpoints::check_agents(status, findings),
        None => endpoints::check(config, credentials.as_deref(), client.as_ref(), &working, own, findings).await,
    }
    Backends::Checked(working)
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
        let detail = if vips.is_empty() { health.into() } else { format!("{health}; its certificate names each VIP") };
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
