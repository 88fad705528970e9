//! The one watch and the one back-off that all users of the API share.

use std::{collections::BTreeMap, fmt::Debug, time::Duration};

use anyhow::{Context, Result, bail};
use futures_util::StreamExt;
use kube::{
    Api, Resource, ResourceExt,
    runtime::{
        utils::Backoff as _,
        watcher::{self, Event, ExponentialBackoff},
    },
};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::access::REQUEST_TIMEOUT;

const MIN_WATCH_GAP: Duration = Duration::from_secs(1);

/// Pauses that grow from about a fifth of a second to about six, with jitter, so that a fleet does not retry in step.
pub struct Backoff {
    pauses: ExponentialBackoff,
    failures: u32,
}

impl Backoff {
    const LONGEST_BEFORE_JITTER: Duration = Duration::from_secs(4);

    pub fn new() -> Self {
        let builder = backon::ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(125))
            .with_max_delay(Self::LONGEST_BEFORE_JITTER)
            .with_jitter()
            .without_max_times();
        Self { pauses: builder.into(), failures: 0 }
    }

    /// How many pauses there have been since the last reset.
    pub fn failures(&self) -> u32 {
        self.failures
    }

    pub fn reset(&mut self) {
        self.pauses.reset();
        self.failures = 0;
    }

    pub async fn wait(&mut self) {
        self.failures = self.failures.saturating_add(1);
        sleep(self.pauses.next().unwrap_or(Self::LONGEST_BEFORE_JITTER)).await;
    }
}

/// Wraps a client so that each answer must begin in time, and watches start at least a second apart.
///
/// kube's watcher waits for minutes on a watch that never starts, and restarts at once one that ends at once.
pub fn guarded(client: kube::Client) -> kube::Client {
    let namespace = client.default_namespace().to_owned();
    let mut next_watch_at = Instant::now();
    let send = move |request: hyper::Request<kube::client::Body>| {
        let (client, mut start_at) = (client.clone(), Instant::now());
        if request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true")) {
            start_at = start_at.max(next_watch_at);
            next_watch_at = start_at + MIN_WATCH_GAP;
        }
        async move {
            sleep_until(start_at).await;
            let answer = timeout(REQUEST_TIMEOUT, client.send(request)).await;
            Ok::<_, tower::BoxError>(answer.map_err(|_| "the apiserver did not answer in time")??)
        }
    };
    kube::Client::new(tower::service_fn(send), namespace)
}

/// Lists and then watches, until a request fails or a new list is needed. A watch that the apiserver ends is resumed.
///
/// `report` gets the whole set each time, and any object that was just deleted.
pub async fn follow<K>(
    api: Api<K>,
    selector: watcher::Config,
    mut report: impl FnMut(Vec<&K>, Option<&K>),
) -> Result<()>
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    // A fleet's watches must not all end in the same second.
    let mut events = std::pin::pin!(watcher::watcher(api, selector.timeout(fastrand::u32(200..290))));
    let (mut objects, mut is_listing) = (BTreeMap::new(), true);
    loop {
        let next = if is_listing {
            timeout(REQUEST_TIMEOUT, events.next()).await.context("the apiserver did not answer in time")?
        } else {
            events.next().await
        };
        let mut deleted = None;
        match next.context("the watch has ended")? {
            Ok(Event::Init) => (objects, is_listing) = (BTreeMap::new(), true),
            Ok(Event::InitDone) => is_listing = false,
            Ok(Event::InitApply(object) | Event::Apply(object)) => drop(objects.insert(object.name_any(), object)),
            Ok(Event::Delete(object)) => deleted = objects.remove(&object.name_any()).map(|_| object),
            // The watch's position is too old. The watcher would list again at once, but the caller backs off first.
            Err(watcher::Error::WatchError(status)) if status.code == 410 => return Ok(()),
            Err(watcher::Error::WatchError(status)) => bail!(kube::Error::Api(status)),
            Err(
                watcher::Error::InitialListFailed(error)
                | watcher::Error::WatchStartFailed(error)
                | watcher::Error::WatchFailed(error),
            ) => bail!(error),
            Err(error) => bail!(error),
        }
        if !is_listing {
            report(objects.values().collect(), deleted.as_ref());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    };

    use k8s_openapi::api::core::v1::ConfigMap;
    use kube::client::Body;

    use super::*;

    /// Follows for a minute an apiserver that lists nothing and answers each watch with `body`, or never.
    /// Returns how that ended, and the number of watches.
    async fn follow_for_a_minute(body: Option<&'static str>) -> (Option<Result<()>>, usize) {
        let watches = Arc::new(AtomicUsize::new(0));
        let counter = watches.clone();
        let answer = move |request: hyper::Request<Body>| {
            let is_watch = request.uri().to_string().contains("watch=true");
            counter.fetch_add(is_watch.into(), Ordering::Relaxed);
            let body = if is_watch { body } else { Some(r#"{"metadata": {"resourceVersion": "1"}, "items": []}"#) };
            async move {
                let Some(body) = body else { return std::future::pending().await };
                Ok::<_, tower::BoxError>(hyper::Response::new(Body::from(body.as_bytes().to_vec())))
            }
        };
        let api = Api::<ConfigMap>::all(guarded(kube::Client::new(tower::service_fn(answer), "default")));
        let end = timeout(Duration::from_secs(60), follow(api, watcher::Config::default(), |_, _| {})).await;
        (end.ok(), watches.load(Ordering::Relaxed))
    }

    #[tokio::test(start_paused = true)]
    async fn a_watch_that_never_starts_is_an_error() {
        let (end, watches) = follow_for_a_minute(None).await;
        let error = format!("{:#}", end.unwrap().unwrap_err());
        assert!(error.contains("did not answer in time") && watches == 1, "{error}, after {watches} watches");
    }

    #[tokio::test(start_paused = true)]
    async fn watches_that_end_at_once_start_a_second_apart() {
        let (end, watches) = follow_for_a_minute(Some("")).await;
        assert!(end.is_none() && (55..=61).contains(&watches), "{watches} watches");
    }

    #[tokio::test(start_paused = true)]
    async fn an_expired_watch_is_left_to_the_callers_back_off() {
        let expired = r#"{"type": "ERROR", "object": {"status": "Failure", "reason": "Expired", "code": 410}}"#;
        let (end, watches) = follow_for_a_minute(Some(expired)).await;
        assert!(matches!((end, watches), (Some(Ok(())), 1)));
    }
}
