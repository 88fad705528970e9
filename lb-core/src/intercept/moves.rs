//! Moving the connections that are older than the hook: once, one at a time, and each at a quiet moment.
//!
//! kubelet connects before any pod runs, and would otherwise stay on the endpoint for as long as that works.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use super::event::{Action, Connection, Progress};
use crate::model::Time;

/// client-go lists everything again if a watch ends within a second, and a fleet's agents must not all move at once.
const DELAY_MS: std::ops::Range<u64> = 3000..10_000;
/// This is the time between two looks, and so between two moves.
const PACE: Duration = Duration::from_millis(250);
const QUIET: Duration = Duration::from_millis(500);
/// A client that has sent last may be waiting for an answer, or may have sent only HTTP/2's window update.
const LONGEST_REQUEST: Duration = Duration::from_secs(5);
/// A connection that is never quiet is moved after this long, in any moment at which it is sending nothing.
const PATIENCE: Duration = Duration::from_secs(60);
/// The pace once nothing is expected to happen soon.
const SLOW_PACE: Duration = Duration::from_secs(5);
const ATTEMPTS: u32 = 3;
/// The kernel answers an unexpected segment at most twice a second.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub enum Moves {
    /// The hook has not yet been seen to work.
    Waiting,
    Running(Running),
    /// This many did not take their RST.
    Done {
        left: usize,
    },
}

#[derive(Debug)]
pub struct Running {
    since: Time,
    /// This is None while an action is under way.
    look_at: Option<Time>,
    /// The first list decides which connections are moved.
    older: Option<BTreeMap<u64, Attempts>>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Attempts {
    count: u32,
    next_at: Time,
}

fn is_quiet(connection: &Connection) -> bool {
    let Connection { sent_ago, received_ago, .. } = *connection;
    sent_ago.min(received_ago) >= QUIET && (received_ago <= sent_ago || sent_ago >= LONGEST_REQUEST)
}

impl Moves {
    /// Call this while the hook is proven.
    pub fn poll(&mut self, address: SocketAddr, rng: &mut fastrand::Rng, now: Time) -> Option<Action> {
        match self {
            Self::Waiting => {
                let since = now + Duration::from_millis(rng.u64(DELAY_MS));
                *self = Self::Running(Running { since, look_at: Some(since), older: None });
                None
            }
            Self::Running(running) => {
                running.look_at.take_if(|at| *at <= now).map(|_| Action::ListConnections { address })
            }
            Self::Done { .. } => None,
        }
    }

    /// Returns the connection to move now. Unless `may_cut_working`, only one that is stuck is chosen.
    pub fn handle_list(&mut self, list: Option<&[Connection]>, may_cut_working: bool, now: Time) -> Option<Connection> {
        let Self::Running(running) = self else { return None };
        if running.look_at.is_some() {
            return None;
        }
        let is_slow = now >= running.since + 2 * PATIENCE || list.is_none();
        running.look_at = Some(now + if is_slow { SLOW_PACE } else { PACE });
        let list = list?;
        let older = running.older.get_or_insert_with(|| list.iter().map(|c| (c.id, Attempts::default())).collect());
        older.retain(|id, _| list.iter().any(|connection| connection.id == *id));
        if older.values().all(|attempts| attempts.count >= ATTEMPTS) {
            *self = Self::Done { left: older.len() };
            return None;
        }
        let is_patient = now < running.since + PATIENCE;
        let chosen = *list.iter().find(|connection| {
            let is_due = older.get(&connection.id).is_some_and(|tried| tried.count < ATTEMPTS && tried.next_at <= now);
            is_due
                && match connection.progress {
                    Progress::Stuck => true,
                    Progress::Acknowledged => may_cut_working && (is_quiet(connection) || !is_patient),
                    Progress::Connecting | Progress::Sending => false,
                }
        })?;
        let attempts = older.get_mut(&chosen.id)?;
        *attempts = Attempts { count: attempts.count + 1, next_at: now + RETRY_INTERVAL };
        running.look_at = None;
        Some(chosen)
    }

    pub fn handle_move_ended(&mut self, now: Time) {
        if let Self::Running(running) = self {
            running.look_at.get_or_insert(now + PACE);
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        if let Self::Running(running) = self { running.look_at } else { None }
    }

    /// How many connections are still on the endpoint, or None until they have been listed.
    pub fn remaining(&self) -> Option<usize> {
        match self {
            Self::Waiting => None,
            Self::Running(running) => running.older.as_ref().map(BTreeMap::len),
            Self::Done { left } => Some(*left),
        }
    }
}
