//! Merges the nodes' histories, and folds what many of them saw into one line.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

/// An idle node finds an apiserver frozen up to this long after a busy one has.
const SAME_OCCASION: Duration = Duration::from_secs(30);

pub trait Entry {
    /// What two entries must share to be the same event.
    type News: Ord;

    fn time(&self) -> Duration;
    fn node(&self) -> &str;

    fn news(&self) -> Self::News;
}

/// Returns the events in the order in which they began. A node is in each at most once, so a repeat has a line of its own.
pub fn fold<E: Entry>(mut entries: Vec<E>) -> Vec<Vec<E>> {
    entries.sort_by_key(Entry::time);
    let mut events: Vec<Vec<E>> = Vec::new();
    let mut latest = BTreeMap::<_, (usize, BTreeSet<String>)>::new();
    for entry in entries {
        let (index, nodes) = latest.entry(entry.news()).or_insert((usize::MAX, BTreeSet::new()));
        let is_open = events.get(*index).is_some_and(|event| entry.time() <= event[0].time() + SAME_OCCASION);
        if !is_open || nodes.contains(entry.node()) {
            (*index, *nodes) = (events.len(), BTreeSet::new());
            events.push(Vec::new());
        }
        nodes.insert(entry.node().into());
        events[*index].push(entry);
    }
    events
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Entry for (u64, &'static str, &'static str) {
        type News = &'static str;

        fn time(&self) -> Duration {
            Duration::from_secs(self.0)
        }
        fn node(&self) -> &str {
            self.1
        }

        fn news(&self) -> &'static str {
            self.2
        }
    }

    #[test]
    fn one_event_is_one_line_and_a_repeat_or_a_later_one_is_another() {
        let entries = vec![(5, "a", "ready"), (9, "a", "dead"), (2, "b", "dead"), (1, "a", "dead"), (40, "c", "dead")];
        let lines: Vec<Vec<_>> = fold(entries).iter().map(|event| event.iter().map(|it| it.0).collect()).collect();
        assert_eq!(lines, [&[1, 2][..], &[5], &[9], &[40]]);
    }
}
