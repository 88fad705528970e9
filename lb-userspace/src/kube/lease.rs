//! The Lease that says which of two holders stays. It follows the address, and never decides who takes it.

use std::time::{Duration, Instant};

use anyhow::Result;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};
use kube::{Api, api::PostParams};
use lb_floating::election::{Mac, format_mac};
use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};
use tracing::info;

use super::{
    access::{ApiAccess, changed, status_of, with_timeout},
    watch::Backoff,
};

pub const NAMESPACE: &str = "kube-system";
pub const NAME: &str = "apiserver-lb-floating-vip";
/// The NodeRestriction admission plugin lets kubelet's credentials write no Lease but their node's, whatever RBAC
/// allows. They can be allowed to act as this user instead.
pub const USER: &str = "apiserver-lb:floating-vip";
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
const DURATION: Duration = Duration::from_secs(5);
const LONGEST_PAUSE_WHEN_DENIED: Duration = Duration::from_secs(600);

/// A holder's identity is its host name, for people, and then its MAC address.
fn named_in(lease: &Lease) -> Option<Mac> {
    let (_, mac) = lease.spec.as_ref()?.holder_identity.as_ref()?.rsplit_once('_')?;
    mac.split(':').map(|byte| u8::from_str_radix(byte, 16).ok()).collect::<Option<Vec<_>>>()?.try_into().ok()
}

/// `holding` has this node's MAC address while it is the holder. Any change to it has the Lease read at once.
pub async fn keep(mut access: ApiAccess, mut holding: watch::Receiver<Option<Mac>>, named: mpsc::UnboundedSender<Mac>) {
    let (mut backoff, mut has_logged, mut impersonates) = (Backoff::new(), false, false);
    loop {
        let started = Instant::now();
        let outcome = access
            .session(async |client| {
                let client = if impersonates { impersonating(client) } else { client };
                follow(Api::namespaced(client, NAMESPACE), &mut holding, &named).await
            })
            .await;
        if started.elapsed() > Duration::from_secs(10) {
            backoff.reset();
        }
        let is_denied = matches!(outcome, Some(Err(error)) if matches!(status_of(&error), Some(401 | 403)));
        impersonates ^= is_denied;
        if is_denied && !impersonates && backoff.failures() >= 4 {
            if !std::mem::replace(&mut has_logged, true) {
                info!(
                    "forbidden: needs get, create and update on the Lease {NAMESPACE}/{NAME}, for which deploy/node-rights.yaml \
                     has a binding that must name this node; MAC addresses break ties"
                );
            }
            access.pause(backoff.pause_when_denied(LONGEST_PAUSE_WHEN_DENIED)).await;
        }
        tokio::select! {
            () = backoff.wait() => {}
            () = changed(&mut holding) => {}
        }
    }
}

pub fn impersonating(client: kube::Client) -> kube::Client {
    let send = move |mut request: hyper::Request<kube::client::Body>| {
        request.headers_mut().insert("impersonate-user", hyper::header::HeaderValue::from_static(USER));
        let client = client.clone();
        async move { client.send(request).await }
    };
    kube::Client::new(tower::service_fn(send), NAMESPACE)
}

async fn follow(
    leases: Api<Lease>,
    holding: &mut watch::Receiver<Option<Mac>>,
    named: &mpsc::UnboundedSender<Mac>,
) -> Result<()> {
    // Another's Lease runs out by our own clock, counted from when we first saw this version of it.
    let mut seen = (None, Instant::now());
    loop {
        let Some(me) = *holding.borrow_and_update() else {
            changed(holding).await;
            continue;
        };
        let metadata = ObjectMeta { name: Some(NAME.into()), ..ObjectMeta::default() };
        let mut lease = with_timeout(leases.get_opt(NAME)).await?.unwrap_or(Lease { metadata, spec: None });
        if seen.0 != lease.metadata.resource_version {
            seen = (lease.metadata.resource_version.clone(), Instant::now());
        }
        let holder = named_in(&lease);
        if let Some(holder) = holder {
            named.send(holder)?;
        }
        if holder.is_none_or(|holder| holder == me) || seen.1.elapsed() > DURATION {
            let (spec, now) = (lease.spec.get_or_insert_with(LeaseSpec::default), Some(MicroTime(Timestamp::now())));
            if holder != Some(me) {
                let host = nix::sys::utsname::uname()?.nodename().to_string_lossy().into_owned();
                spec.holder_identity = Some(format!("{host}_{}", format_mac(me)));
                spec.acquire_time.clone_from(&now);
            }
            (spec.renew_time, spec.lease_duration_seconds) = (now, Some(DURATION.as_secs() as i32));
            match seen.0 {
                Some(_) => with_timeout(leases.replace(NAME, &PostParams::default(), &lease)).await?,
                None => with_timeout(leases.create(&PostParams::default(), &lease)).await?,
            };
        }
        let _ = timeout(RENEW_INTERVAL, changed(holding)).await;
    }
}
