//! The one watch and the one back-off that all users of the API share.

use std::{collections::BTreeMap, fmt::Debug, time::Duration};

use anyhow::{Context, Result, bail};
use futures_util::StreamExt;
use hyper::StatusCode;
use kube::{
    Api, Resource, ResourceExt,
    runtime::{
        utils::Backoff as _,
        watcher::{self, Event, ExponentialBackoff},
    },
};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, sleep_until};

use super::access::{RetryAfter, in_time};

const MIN_WATCH_GAP: Duration = Duration::from_secs(1);

/// Pauses that grow from about a fifth of a second to about six, with jitter, so that a fleet does not retry in step.
pub struct Backoff {
    pauses: ExponentialBackoff,
    failures: u32,
    denied_since: Option<Instant>,
}

impl Backoff {
    const LONGEST_BEFORE_JITTER: Duration = Duration::from_secs(4);

    pub fn new() -> Self {
        let builder = backon::ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(125))
            .with_max_delay(Self::LONGEST_BEFORE_JITTER)
            .with_jitter()
            .without_max_times();
        Self { pauses: builder.into(), failures: 0, denied_since: None }
    }

    /// How many pauses there have been since the last reset.
    pub fn failures(&self) -> u32 {
        self.failures
    }

    pub fn reset(&mut self) {
        self.pauses.reset();
        (self.failures, self.denied_since) = (0, None);
    }

    /// How much longer to pause after a denial. Rights that are a few seconds late, as during `kubeadm init`, are found
    /// within a few more, and those that never come are asked for less and less often.
    pub fn pause_when_denied(&mut self, longest: Duration) -> Duration {
        (self.denied_since.get_or_insert_with(Instant::now).elapsed() / 2).min(longest)
    }

    pub async fn wait(&mut self) {
        self.failures = self.failures.saturating_add(1);
        sleep(self.pauses.next().unwrap_or(Self::LONGEST_BEFORE_JITTER)).await;
    }
}

/// Wraps a client so that each answer must begin in time, watches start at least a second apart, and a `Retry-After`
/// is noted.
///
/// kube's watcher waits for minutes on a watch that never starts, and restarts at once one that ends at once.
pub fn guarded(client: kube::Client, retry_after: RetryAfter) -> kube::Client {
    let namespace = client.default_namespace().to_owned();
    let mut next_watch_at = Instant::now();
    let send = move |request: hyper::Request<kube::client::Body>| {
        let (client, retry_after, mut start_at) = (client.clone(), retry_after.clone(), Instant::now());
        if request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true")) {
            start_at = start_at.max(next_watch_at);
            next_watch_at = start_at + MIN_WATCH_GAP;
        }
        async move {
            sleep_until(start_at).await;
            let answer = in_time(client.send(request)).await??;
            if answer.status() == StatusCode::TOO_MANY_REQUESTS || answer.status().is_server_error() {
                retry_after.record(answer.headers());
            }
            Ok::<_, tower::BoxError>(answer)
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
        let next = if is_listing { in_time(events.next()).await? } else { events.next().await };
        let mut deleted = None;
        match next.context("the watch has ended")? {
            Ok(Event::Init) => (objects, is_listing) = (BTreeMap::new(), true),
            Ok(Event::InitDone) => is_listing = false,
            Ok(Event::InitApply(object) | Event::Apply(object)) => drop(objects.insert(object.name_any(), object)),
            Ok(Event::Delete(object)) => deleted = objects.remove(&object.name_any()).map(|_| object),
            // The watch's position is too old. The watcher would list again at once, but the caller paces that.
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
    use tokio::time::timeout;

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
        let api = Api::<ConfigMap>::all(guarded(
            kube::Client::new(tower::service_fn(answer), "default"),
            RetryAfter::default(),
        ));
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
    async fn rights_are_found_within_half_of_the_time_for_which_they_were_denied() {
        const LONGEST: Duration = Duration::from_secs(600);
        for (denied_for, most_attempts) in [(5, 8), (60, 14), (86_400, 170)] {
            let (started, denied_for, mut backoff) = (Instant::now(), Duration::from_secs(denied_for), Backoff::new());
            while started.elapsed() < denied_for {
                sleep(backoff.pause_when_denied(LONGEST)).await;
                backoff.wait().await;
            }
            let late = started.elapsed() - denied_for;
            assert!(late <= (denied_for / 2).min(LONGEST) + 2 * Backoff::LONGEST_BEFORE_JITTER, "{late:?}");
            assert!(backoff.failures() <= most_attempts, "{} attempts in {denied_for:?}", backoff.failures());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_expired_watch_is_left_to_the_callers_back_off() {
        let expired = r#"{"type": "ERROR", "object": {"status": "Failure", "reason": "Expired", "code": 410}}"#;
        let (end, watches) = follow_for_a_minute(Some(expired)).await;
        assert!(matches!((end, watches), (Some(Ok(())), 1)));
    }
}
