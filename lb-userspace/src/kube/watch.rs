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
use tokio::time::{sleep, timeout};

use super::access::REQUEST_TIMEOUT;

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

/// Lists and then watches, until a request fails. A watch that the apiserver ends is resumed without a new list.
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
            // The watch's position is too old, so the watcher lists again by itself.
            Err(watcher::Error::WatchError(status)) if status.code == 410 => continue,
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
