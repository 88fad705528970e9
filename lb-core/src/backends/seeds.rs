//! The addresses from which the agent finds the cluster: the operator's seeds, and the kubeconfig's server.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use super::membership::{Event, KUBECONFIG_SEED};
use crate::model::Seed;

#[derive(Default)]
pub struct Seeds {
    /// The keys are the names by which membership knows them.
    in_use: BTreeMap<String, Seed>,
    /// While a name does not resolve, its last answer stands.
    resolved: BTreeMap<Seed, Vec<SocketAddr>>,
}

fn is_on_loopback(seed: &Seed) -> bool {
    seed.host == "localhost" || seed.address().is_some_and(|address| address.ip().is_loopback())
}

impl Seeds {
    /// Replaces the seeds, and returns what membership must be told.
    pub fn set(&mut self, given: &[Seed], server: Option<&Seed>, has_discovery: bool) -> Vec<Event> {
        // Beside the operator's seeds, the server adds nothing with discovery off, or if it is some local proxy.
        let server = server.filter(|server| given.is_empty() || (has_discovery && !is_on_loopback(server)));
        let mut wanted: BTreeMap<_, _> = given.iter().map(|seed| (seed.to_string(), seed.clone())).collect();
        wanted.extend(server.map(|server| (KUBECONFIG_SEED.into(), server.clone())));
        let before = std::mem::replace(&mut self.in_use, wanted);
        self.resolved.retain(|seed, _| self.in_use.values().any(|in_use| in_use == seed));
        let added = self.in_use.iter().filter(|&(name, seed)| before.get(name) != Some(seed));
        let mut events: Vec<_> = added.map(|(name, seed)| self.describe(name, seed)).collect();
        for name in before.into_keys().filter(|name| !self.in_use.contains_key(name)) {
            events.push(match name.as_str() {
                KUBECONFIG_SEED => Event::Seed { name, addresses: Some(Vec::new()) },
                _ => Event::SeedRemoved { name },
            });
        }
        events
    }

    /// The answer may come after its seed was removed, and then there is nothing to tell.
    pub fn handle_resolved(&mut self, seed: Seed, addresses: Vec<SocketAddr>) -> Vec<Event> {
        self.resolved.insert(seed.clone(), addresses);
        self.in_use.iter().filter(|(_, in_use)| **in_use == seed).map(|(name, _)| self.describe(name, &seed)).collect()
    }

    /// The seeds that are names, and so must be resolved.
    pub fn names(&self) -> BTreeSet<Seed> {
        self.in_use.values().filter(|seed| seed.address().is_none()).cloned().collect()
    }

    fn describe(&self, name: &str, seed: &Seed) -> Event {
        let addresses = seed.address().map(|address| vec![address]).or_else(|| self.resolved.get(seed).cloned());
        Event::Seed { name: name.into(), addresses }
    }
}
