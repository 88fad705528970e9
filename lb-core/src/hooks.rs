//! Decides how long `helm uninstall` and `helm test` wait for the nodes. One that is down must not block them, and one
//! that is merely slow must not be passed over.

use std::{collections::BTreeMap, time::Duration};

use crate::model::Time;

/// A kubelet that has not taken its pod up for as long as this is down. Kubernetes gives a node about as long.
const SILENT_LIMIT: Duration = Duration::from_secs(45);
/// This is for a pod that cannot start or keeps failing.
const STUCK_LIMIT: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NodeResult {
    /// Its kubelet has not taken the pod up.
    Silent,
    /// The text of these two says why the node has not passed.
    Starting(String),
    Failed(String),
    Passed,
}

pub struct Survey {
    /// A node that has failed tries again.
    is_retried: bool,
    results: BTreeMap<String, NodeResult>,
    has_every_node: bool,
    /// When a node last appeared, was first heard from, or passed.
    progress_at: Time,
}

impl Survey {
    pub fn new(is_retried: bool) -> Self {
        Self { is_retried, results: BTreeMap::new(), has_every_node: false, progress_at: Time::ZERO }
    }

    fn progress(&self) -> usize {
        let steps = |result: &NodeResult| match result {
            NodeResult::Silent => 1,
            NodeResult::Starting(_) | NodeResult::Failed(_) => 2,
            NodeResult::Passed => 3,
        };
        self.results.values().map(steps).sum()
    }

    /// `expected` is the number of nodes, once that is known. Returns true when there is nothing more to wait for.
    pub fn update(&mut self, expected: Option<u64>, results: BTreeMap<String, NodeResult>, now: Time) -> bool {
        let before = self.progress();
        self.has_every_node = expected.is_some_and(|expected| results.len() as u64 >= expected);
        self.results = results;
        if self.progress() > before {
            self.progress_at = now;
        }
        let patience = |result: &NodeResult| match result {
            NodeResult::Passed => Duration::ZERO,
            NodeResult::Failed(_) if !self.is_retried => Duration::ZERO,
            NodeResult::Silent => SILENT_LIMIT,
            NodeResult::Starting(_) | NodeResult::Failed(_) => STUCK_LIMIT,
        };
        let for_missing_nodes = if self.has_every_node { Duration::ZERO } else { STUCK_LIMIT };
        now >= self.progress_at + self.results.values().map(patience).fold(for_missing_nodes, Duration::max)
    }

    /// The nodes that are up and have not passed, each with the reason.
    pub fn failures(&self) -> Vec<(&str, &str)> {
        let failed = self.results.iter().filter_map(|(node, result)| match result {
            NodeResult::Starting(why) | NodeResult::Failed(why) => Some((node.as_str(), why.as_str())),
            NodeResult::Silent | NodeResult::Passed => None,
        });
        failed.chain((!self.has_every_node).then_some(("some nodes", "no pod was created"))).collect()
    }

    pub fn silent_nodes(&self) -> Vec<&str> {
        self.results
            .iter()
            .filter(|(_, result)| **result == NodeResult::Silent)
            .map(|(node, _)| node.as_str())
            .collect()
    }
}

#[test]
fn only_a_node_that_is_down_is_passed_over() {
    use NodeResult::*;
    let failed = || Failed("no".into());
    // Each case ends with the seconds that are waited, and the number of failures.
    for (is_retried, expected, other, outcome) in [
        (false, Some(2), Passed, (0, 0)),
        (false, Some(2), Silent, (45, 0)),
        (false, Some(2), failed(), (0, 1)),
        (true, Some(2), failed(), (120, 1)),
        (false, Some(2), Starting("pulling".into()), (120, 1)),
        (false, Some(3), Passed, (120, 1)),
        (false, None, Passed, (120, 1)),
    ] {
        let (mut survey, results) =
            (Survey::new(is_retried), BTreeMap::from([("a".into(), Passed), ("b".into(), other)]));
        let waited = (0..).find(|&second| survey.update(expected, results.clone(), Duration::from_secs(second)));
        assert_eq!((waited.unwrap(), survey.failures().len()), outcome, "{results:?}");
    }
}
