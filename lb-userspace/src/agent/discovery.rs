//! Feeds membership with the seeds' addresses and the cluster's list, and knows how current that list is.

use std::{collections::BTreeMap, time::Duration};

use lb_core::membership::{Event, KUBECONFIG_SEED, Listing};
use tokio::{task::AbortHandle, time::Instant};
use tracing::{info, warn};

use super::message::{Inbox, Message};
use crate::{
    config::{Config, Discovery, Seed},
    control::schema::DiscoveryMethod,
    host::resolver,
    kube::endpoints::EndpointsReport,
};

pub struct Sources {
    inbox: Inbox,
    /// These are the operator's seeds, each with the task that resolves it.
    seeds: BTreeMap<String, Option<AbortHandle>>,
    /// This is the kubeconfig's server, and the task that resolves it.
    server: Option<(Seed, Option<AbortHandle>)>,
    /// This is how the API is being followed, while it is.
    pub method: Option<DiscoveryMethod>,
    last_method: Option<DiscoveryMethod>,
    /// When the list was last known to be current.
    synced_at: Option<Instant>,
    last_listing: Listing,
}

impl Sources {
    pub fn new(inbox: Inbox) -> Self {
        Self {
            inbox,
            seeds: BTreeMap::new(),
            server: None,
            method: None,
            last_method: None,
            synced_at: None,
            last_listing: Listing::Accepted,
        }
    }

    pub fn has_seed(&self, name: &str) -> bool {
        self.seeds.contains_key(name) || (name == KUBECONFIG_SEED && self.server.is_some())
    }

    /// Replaces the operator's seeds, and returns what membership must be told.
    pub fn set_seeds(&mut self, seeds: &[Seed]) -> Vec<Event> {
        let (mut before, mut events) = (std::mem::take(&mut self.seeds), Vec::new());
        for seed in seeds {
            let task = before.remove(&seed.to_string()).unwrap_or_else(|| {
                let (event, task) = self.add_seed(seed.to_string(), seed);
                events.push(event);
                task
            });
            self.seeds.insert(seed.to_string(), task);
        }
        for (name, task) in before {
            if let Some(task) = task {
                task.abort();
            }
            events.push(Event::SeedRemoved { name });
        }
        events
    }

    /// Returns what is known of a seed at once. A name's addresses follow as messages, for as long as the task runs.
    fn add_seed(&self, name: String, seed: &Seed) -> (Event, Option<AbortHandle>) {
        let addresses = seed.address().map(|address| vec![address]);
        let task = addresses.is_none().then(|| {
            let (name, shown, inbox) = (name.clone(), seed.to_string(), self.inbox.clone());
            // While the name does not resolve, the last answer stands.
            let report = move |result| match result {
                Ok(found) => {
                    inbox.send(Message::Membership(Event::Seed { name: name.clone(), addresses: Some(found) }))
                }
                Err(error) => warn!("cannot resolve the seed {shown}: {error}"),
            };
            tokio::spawn(resolver::follow(seed.clone(), report)).abort_handle()
        });
        (Event::Seed { name, addresses }, task)
    }

    /// Makes the kubeconfig's server a seed. Returns None if nothing has changed.
    pub fn set_server(&mut self, server: Option<Seed>, config: &Config) -> Option<Event> {
        // Where the operator has named the backends, it adds nothing with discovery off, or if it is some local proxy.
        let is_local = |seed: &Seed| seed.host == "localhost" || seed.address().is_some_and(|a| a.ip().is_loopback());
        let server =
            server.filter(|seed| config.seeds.is_empty() || (config.discovery == Discovery::Auto && !is_local(seed)));
        if self.server.as_ref().map(|(seed, _)| seed) == server.as_ref() {
            return None;
        }
        if let Some((_, Some(task))) = self.server.take() {
            task.abort();
        }
        let Some(seed) = server else {
            return Some(Event::Seed { name: KUBECONFIG_SEED.into(), addresses: Some(Vec::new()) });
        };
        let (event, task) = self.add_seed(KUBECONFIG_SEED.into(), &seed);
        self.server = Some((seed, task));
        Some(event)
    }

    pub fn handle_report(&mut self, report: EndpointsReport) -> Event {
        let EndpointsReport::Listed(method, addresses) = report else {
            self.synced_at = self.sync_age().map(|age| Instant::now() - age);
            self.method = None;
            return Event::ListLost;
        };
        (self.method, self.synced_at) = (Some(method), Some(Instant::now()));
        if self.last_method.replace(method) != Some(method) {
            info!("following the cluster's endpoints: {method}");
        }
        Event::Listed(addresses)
    }

    /// Warns of a list that could not be used as it was, once each time that it turns so.
    pub fn log_listing(&mut self, listing: Listing) {
        match listing {
            _ if listing == self.last_listing => {}
            Listing::Accepted => {}
            Listing::Empty => warn!("the cluster lists no apiserver; the known backends stay"),
            Listing::TooLong(count) => {
                warn!("the cluster lists {count} apiservers; the limit is {}", lb_common::MAX_BACKENDS)
            }
        }
        self.last_listing = listing;
    }

    /// An open watch is current by definition.
    pub fn sync_age(&self) -> Option<Duration> {
        match self.method {
            Some(DiscoveryMethod::WatchEndpointslices | DiscoveryMethod::WatchEndpoints) => Some(Duration::ZERO),
            _ => self.synced_at.map(|at| at.elapsed()),
        }
    }
}
