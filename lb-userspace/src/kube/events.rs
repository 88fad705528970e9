//! Records the backends' failures and returns as Kubernetes Events. Only the agents of control-plane nodes have any.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
    jiff::Timestamp,
};
use kube::{Api, api::PostParams};
use lb_core::{journal::Change, model::BackendState};
use tokio::{sync::mpsc, time::timeout};
use tracing::debug;

use super::{
    access::{ApiAccess, explain, status_of, with_timeout},
    drains::ORDERS,
    watch::Backoff,
};

pub type Outage = (SystemTime, Change);

/// Agents that see the same thing within one such period give their Events the same name, so only the first is made.
const PERIOD_SECONDS: i64 = 10;
const PATIENCE: Duration = Duration::from_secs(600);

pub async fn publish(mut access: ApiAccess, mut outages: mpsc::Receiver<Outage>) {
    while let Some(outage) = outages.recv().await {
        let Ok(event) = event_of(outage) else { continue };
        let _ = timeout(PATIENCE, create(&mut access, &event)).await;
    }
}

async fn create(access: &mut ApiAccess, event: &Event) {
    let mut backoff = Backoff::new();
    loop {
        let request = async |client| {
            with_timeout(Api::namespaced(client, ORDERS.namespace).create(&PostParams::default(), event)).await
        };
        match access.session(request).await {
            Some(Ok(_)) => return,
            Some(Err(error)) if matches!(status_of(&error), Some(400..=428)) => {
                return debug!("no Event is recorded: {}", explain(&error));
            }
            _ => backoff.wait().await,
        }
    }
}

fn event_of((time, Change { address, state, reason, .. }): Outage) -> Result<Event> {
    let (time, host) =
        (Timestamp::try_from(time)?, nix::sys::utsname::uname()?.nodename().to_string_lossy().into_owned());
    let backend = address.map(|address| address.to_string()).unwrap_or_default();
    let is_down = BackendState::ALL.iter().any(|known| known.is_down() && known.to_string() == state);
    let (kind, news, message) = match is_down {
        true => (
            "Warning",
            "ApiserverDown",
            format!("{backend} is {state}, as seen from {host}: {}", reason.unwrap_or_default()),
        ),
        false => ("Normal", "ApiserverBack", format!("{backend} is back, as seen from {host}")),
    };
    let label = backend.replace([':', '[', ']'], "-");
    let name = format!("{}-{label}.{}", news.to_lowercase(), time.as_second() / PERIOD_SECONDS);
    Ok(Event {
        metadata: ObjectMeta { name: Some(name), ..ObjectMeta::default() },
        involved_object: ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Service".into()),
            namespace: Some(ORDERS.namespace.into()),
            name: Some(ORDERS.name.into()),
            ..ObjectReference::default()
        },
        type_: Some(kind.into()),
        reason: Some(news.into()),
        message: Some(message),
        source: Some(EventSource { component: Some("apiserver-lb".into()), host: Some(host) }),
        first_timestamp: Some(Time(time)),
        last_timestamp: Some(Time(time)),
        count: Some(1),
        ..Event::default()
    })
}
