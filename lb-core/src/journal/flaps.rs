//! Keeps a backend that only goes back and forth between `suspect` and `ready` from filling the log.

use std::time::Duration;

use crate::model::Time;

const WINDOW: Duration = Duration::from_secs(60);
/// A backend that has been steady for a window has this many changes logged one by one.
const LOGGED_IN_FULL: u32 = 2;
/// A suspicion that lasts this long is no flap, and its cause is known by now. One is logged in each window.
const LASTING: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    /// This many changes have not been logged.
    Summary(u32),
    LastingSuspicion,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Flaps {
    window_end: Option<Time>,
    allowance: u32,
    unlogged: u32,
    /// When the present suspicion began.
    suspect_since: Option<Time>,
    has_logged_lasting: bool,
}

impl Flaps {
    /// Counts a change between the two states. Returns true if it should be logged by itself.
    pub fn record(&mut self, is_suspect: bool, now: Time) -> bool {
        if self.window_end.is_none() {
            *self = Self { window_end: Some(now + WINDOW), allowance: LOGGED_IN_FULL, ..Self::default() };
        }
        let is_logged = self.allowance > 0;
        self.allowance = self.allowance.saturating_sub(1);
        self.unlogged += u32::from(!is_logged);
        self.suspect_since = is_suspect.then_some(now);
        is_logged
    }

    /// The backend has gone to a third state, which is always logged.
    pub fn record_other_change(&mut self) {
        self.suspect_since = None;
    }

    fn lasting_at(&self) -> Option<Time> {
        self.suspect_since.filter(|_| !self.has_logged_lasting).map(|since| since + LASTING)
    }

    pub fn poll(&mut self, now: Time) -> Option<Due> {
        if self.window_end.is_some_and(|end| end <= now) {
            let unlogged = self.unlogged;
            *self = Self { window_end: (unlogged > 0).then_some(now + WINDOW), ..Self::default() };
            return (unlogged > 0).then_some(Due::Summary(unlogged));
        }
        self.lasting_at().filter(|&at| at <= now)?;
        // The return to `ready` is then logged too.
        (self.has_logged_lasting, self.allowance) = (true, 1);
        Some(Due::LastingSuspicion)
    }

    pub fn deadline(&self) -> Option<Time> {
        self.window_end.into_iter().chain(self.lasting_at()).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Changes state in each of these seconds, starting with `suspect`. Returns the seconds in which something is logged.
    fn log_of(changes: &[u64]) -> Vec<(u64, Option<Due>)> {
        let (mut flaps, mut log) = (Flaps::default(), Vec::new());
        for second in 0..400 {
            let now = Duration::from_secs(second);
            if flaps.deadline() == Some(now) {
                log.extend(flaps.poll(now).map(|due| (second, Some(due))));
            }
            if let Some(index) = changes.iter().position(|&at| at == second)
                && flaps.record(index % 2 == 0, now)
            {
                log.push((second, None));
            }
        }
        log
    }

    #[test]
    fn flapping_is_logged_once_a_minute_and_a_later_change_by_itself() {
        let changes: Vec<_> = (0..100).chain([300, 301]).collect();
        let summary = |count| Some(Due::Summary(count));
        assert_eq!(
            log_of(&changes),
            [(0, None), (1, None), (60, summary(58)), (120, summary(40)), (300, None), (301, None)]
        );
    }

    #[test]
    fn a_suspicion_that_lasts_is_logged_with_its_end() {
        let expected =
            [(0, None), (1, None), (7, Some(Due::LastingSuspicion)), (30, None), (60, Some(Due::Summary(1)))];
        assert_eq!(log_of(&[0, 1, 2, 30]), expected);
    }
}
