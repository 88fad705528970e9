//! Moving the connections that are older than the hook: once, one at a time, and each at a quiet moment.
//!
//! kubelet connects before any pod runs, and would otherwise stay on the endpoint for as long as that works. So would a
//! client whose connect the hook let go, at a moment when it was passing over every backend.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use super::event::{Action, Connection, Progress};
use crate::model::Time;

/// A fleet's agents must not all move at once.
const DELAY_MS: std::ops::Range<u64> = 0..7000;
/// client-go lists everything again if a watch ends within a second of its start.
const MIN_AGE: Duration = Duration::from_secs(3);
/// This is the time between two looks, and so between two moves.
const PACE: Duration = Duration::from_millis(250);
const QUIET: Duration = Duration::from_millis(500);
/// A client that has sent last may be waiting for an answer, or may have sent only HTTP/2's window update.
const LONGEST_REQUEST: Duration = Duration::from_secs(5);
/// A connection that is never quiet is moved after this long, in any moment at which it is sending nothing.
const PATIENCE: Duration = Duration::from_secs(60);
/// The pace once nothing is expected to happen soon.
const SLOW_PACE: Duration = Duration::from_secs(5);
/// The pace while there is nothing to move.
const IDLE_PACE: Duration = Duration::from_secs(30);
const ATTEMPTS: u32 = 3;
/// The kernel answers an unexpected segment at most twice a second.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct Moves {
    look: Look,
    /// This is None until the first list.
    older: Option<BTreeMap<u64, Older>>,
    /// This agent or an earlier one has dealt with all that were there when the hook came.
    pub is_finished: bool,
}

#[derive(Debug, Default)]
enum Look {
    /// The hook has not yet been seen to work.
    #[default]
    NotStarted,
    Due(Time),
    /// A list or a move is under way.
    Busy,
}

#[derive(Debug)]
struct Older {
    first_seen: Time,
    attempts_left: u32,
    next_attempt: Time,
}

fn is_quiet(connection: &Connection) -> bool {
    let Connection { sent_ago, received_ago, .. } = *connection;
    sent_ago.min(received_ago) >= QUIET && (received_ago <= sent_ago || sent_ago >= LONGEST_REQUEST)
}

impl Moves {
    /// What an earlier agent has left on the endpoint is counted, but not moved.
    pub fn finished() -> Self {
        Self { is_finished: true, ..Self::default() }
    }

    /// Call this while the hook is proven.
    pub fn poll(&mut self, address: SocketAddr, rng: &mut fastrand::Rng, now: Time) -> Option<Action> {
        if let Look::NotStarted = self.look {
            self.look = Look::Due(now + Duration::from_millis(if self.is_finished { 0 } else { rng.u64(DELAY_MS) }));
        }
        self.deadline().filter(|&at| at <= now)?;
        self.look = Look::Busy;
        Some(Action::ListConnections { address })
    }

    /// Returns the connection to move now. Unless `may_cut_working`, only one that is stuck is chosen.
    pub fn handle_list(&mut self, list: Option<&[Connection]>, may_cut_working: bool, now: Time) -> Option<Connection> {
        let Look::Busy = self.look else { return None };
        self.look = Look::Due(now + SLOW_PACE);
        let list = list?;
        let attempts_left = if self.is_finished && self.older.is_none() { 0 } else { ATTEMPTS };
        let mut before = self.older.take().unwrap_or_default();
        let known_or_new = |connection: &Connection| {
            let attempts_left = if connection.is_exempt { 0 } else { attempts_left };
            let new = Older { first_seen: now, attempts_left, next_attempt: now + MIN_AGE };
            (connection.id, before.remove(&connection.id).unwrap_or(new))
        };
        let older = self.older.insert(list.iter().map(known_or_new).collect());
        match older.values().filter(|each| each.attempts_left > 0).map(|each| each.first_seen).max() {
            None => (self.look, self.is_finished) = (Look::Due(now + IDLE_PACE), true),
            Some(newest) if now < newest + 2 * PATIENCE => self.look = Look::Due(now + PACE),
            Some(_) => {}
        }
        let can_move = |connection: &&Connection| {
            let Some(due) = older.get(&connection.id).filter(|it| it.attempts_left > 0 && it.next_attempt <= now)
            else {
                return false;
            };
            match connection.progress {
                Progress::Stuck => true,
                Progress::Acknowledged => may_cut_working && (is_quiet(connection) || now >= due.first_seen + PATIENCE),
                Progress::Connecting | Progress::Sending => false,
            }
        };
        let chosen = *list.iter().find(can_move)?;
        let attempt = older.get_mut(&chosen.id)?;
        (attempt.attempts_left, attempt.next_attempt) = (attempt.attempts_left - 1, now + RETRY_INTERVAL);
        self.look = Look::Busy;
        Some(chosen)
    }

    pub fn handle_move_ended(&mut self, now: Time) {
        if let Look::Busy = self.look {
            self.look = Look::Due(now + PACE);
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        if let Look::Due(at) = self.look { Some(at) } else { None }
    }

    /// How many connections are still on the endpoint, or None until they have been listed.
    pub fn remaining(&self) -> Option<usize> {
        self.older.as_ref().map(BTreeMap::len)
    }
}
