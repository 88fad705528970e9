//! Keeps what has happened: in the history, in the metrics, and for `lbctl watch` and `lbctl status`.

use std::{collections::BTreeMap, fmt::Display, net::SocketAddr};

use lb_core::journal::{self, Record};
use tokio::sync::broadcast;

use super::metrics::Metrics;
use crate::{control::schema::Change, state::history};

pub struct Recorder {
    pub watchers: broadcast::Sender<Change>,
    pub history: history::Writer,
    pub metrics: Metrics,
    pub calico_summary: Option<String>,
    /// Why the settings file is not wholly in force.
    pub settings_problem: Option<String>,
    /// The present state of each backend, VIP and endpoint, and when that began.
    states: BTreeMap<(String, SocketAddr), (String, String)>,
}

impl Recorder {
    pub fn new(history: history::Writer, metrics: Metrics) -> Self {
        let (watchers, states) = (broadcast::Sender::new(256), BTreeMap::new());
        Self { watchers, history, metrics, calico_summary: None, settings_problem: None, states }
    }

    pub fn record(&mut self, record: Record) {
        match record {
            Record::Change(change) => self.record_change(change),
            Record::Flap(change) => self.publish(change.into()),
            Record::Summary(change) => self.history.append(change.into()),
            Record::Failover(state) => self.metrics.count_failover(state),
        }
    }

    pub fn record_change(&mut self, change: journal::Change) {
        let change = Change::from(change);
        self.history.append(change.clone());
        self.publish(change);
    }

    pub fn record_agent(&mut self, what: &str, detail: Option<String>) {
        self.record_change(journal::Change::new("agent", None, what, detail));
    }

    /// When something entered the state, if that is the one last recorded.
    pub fn since(&self, kind: &str, address: SocketAddr, state: &dyn Display) -> Option<String> {
        let (recorded, time) = self.states.get(&(kind.into(), address))?;
        (*recorded == state.to_string()).then(|| time.clone())
    }

    /// Tells `lbctl watch`, and notes when the state began.
    fn publish(&mut self, change: Change) {
        let Change { kind, address: Some(address), state, time, .. } = change.clone() else { return };
        if state == "removed" {
            self.states.remove(&(kind, address));
        } else if state != "reset" && self.since(&kind, address, &state).is_none() {
            self.states.insert((kind, address), (state, time));
        }
        // Usually nobody is watching.
        let _ = self.watchers.send(change);
    }
}
