//! Standbys whose kernels answer for the address, as they do with proxy ARP. Their own agents say that they do not hold it.

use std::{collections::VecDeque, time::Duration};

use lb_core::model::Time;

use super::{Mac, REMEMBERED_MACHINES, ms};

/// A standby asks more often than this. One that is no longer heard may have become the holder unseen, behind a fabric
/// that passes on neither questions nor announcements for an address that it knows.
const QUESTION_LIFE: Duration = ms(1200);

/// Each has the time of its last question.
#[derive(Default)]
pub struct Proxies(VecDeque<(Mac, Time)>);

impl Proxies {
    /// `was_believed` is whether this node had taken that standby for a holder.
    pub fn handle_standbys_question(&mut self, by: Mac, was_believed: bool, now: Time) {
        if was_believed || self.0.iter().any(|&(mac, _)| mac == by) {
            self.remove(by);
            self.0.push_front((by, now));
            self.0.truncate(REMEMBERED_MACHINES);
        }
    }

    pub fn remove(&mut self, holder: Mac) {
        self.0.retain(|&(mac, _)| mac != holder);
    }

    pub fn contains(&self, answerer: Mac, now: Time) -> bool {
        self.0.iter().any(|&(mac, asked_at)| mac == answerer && now < asked_at + QUESTION_LIFE)
    }
}
