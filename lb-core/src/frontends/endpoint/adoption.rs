//! Moving the connections that an endpoint already has when interception begins.
//!
//! kubelet connects before any pod runs, and would otherwise stay on the endpoint for as long as that works. So would a
//! client whose connect the hook let go, at a moment when it was passing over every backend.

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use super::event::{Connection, Progress};
use crate::{
    model::Time,
    moves::{Mover, Timing},
};

/// A fleet's agents must not all move at once.
const DELAY_MS: std::ops::Range<u64> = 0..7000;

#[derive(Default)]
pub struct Adoption {
    pub mover: Mover,
    /// This agent or an earlier one has dealt with all that were there when the hook came.
    pub is_finished: bool,
    /// An earlier agent left these on the endpoint, so they are counted but not moved. It is None until the first list.
    left_alone: Option<BTreeSet<u64>>,
}

impl Adoption {
    pub fn finished() -> Self {
        Self { is_finished: true, ..Self::default() }
    }

    /// Returns true if the connections should be listed now.
    pub fn poll(&mut self, rng: &mut fastrand::Rng, now: Time) -> bool {
        self.mover.resume(|| Duration::from_millis(if self.is_finished { 0 } else { rng.u64(DELAY_MS) }), now);
        self.mover.poll(now)
    }

    /// Returns the clients to reset now. Unless `may_cut_working`, only those that are stuck are chosen.
    pub fn handle_list(&mut self, list: Option<&[Connection]>, may_cut_working: bool, now: Time) -> Vec<SocketAddr> {
        let Some(list) = list else {
            self.mover.handle_list(None, now);
            return Vec::new();
        };
        let inherited = || list.iter().filter(|_| self.is_finished).map(|each| each.sample.id).collect();
        let left_alone = self.left_alone.get_or_insert_with(inherited);
        let timing = |connection: &Connection| match connection.progress {
            _ if connection.is_exempt || left_alone.contains(&connection.sample.id) => Timing::Never,
            Progress::Stuck => Timing::AtOnce,
            Progress::Acknowledged if may_cut_working => Timing::WhenQuiet,
            _ => Timing::NotYet,
        };
        let chosen = self.mover.handle_list(Some(list.iter().map(|each| (each.sample, timing(each))).collect()), now);
        self.is_finished |= self.mover.has_settled();
        list.iter().filter(|each| chosen.contains(&each.sample.id)).map(|each| each.client).collect()
    }
}
