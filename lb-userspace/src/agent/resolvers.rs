//! The tasks that resolve the seeds' names.

use std::collections::{BTreeMap, BTreeSet};

use lb_core::{model::Seed, node::Input};
use tokio::task::JoinSet;
use tracing::warn;

use super::message::Inbox;
use crate::host::resolver;

/// Dropping a task ends it.
#[derive(Default)]
pub struct Resolvers(BTreeMap<Seed, JoinSet<()>>);

impl Resolvers {
    pub fn follow_only(&mut self, names: BTreeSet<Seed>, inbox: &Inbox) {
        self.0.retain(|seed, _| names.contains(seed));
        for seed in names {
            let (name, inbox) = (seed.clone(), inbox.clone());
            let report = move |result| match result {
                Ok(addresses) => inbox.send(Input::Resolved(name.clone(), addresses)),
                Err(error) => warn!("cannot resolve the seed {name}: {error}"),
            };
            self.0.entry(seed.clone()).or_insert_with(|| JoinSet::from_iter([resolver::follow(seed, report)]));
        }
    }
}
