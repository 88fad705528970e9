//! A node that watches the holder, and finds out when it is gone.

use std::{collections::BTreeMap, time::Duration};

use super::{Action, Context, Mac, PROBE_INTERVAL, RETRY_INTERVAL, ms};

const TAKEOVER_INTERVAL: Duration = ms(25);
/// At least this many rounds go unanswered before a claim. With a tenth of round trips lost, all fail once in 10^10
/// tries.
const MISSES: u32 = 10;
/// On a link that has lately lost rounds, a run of them means less, and up to this many more are needed.
const MOST_EXTRA_MISSES: u32 = 15;
const MISSES_AFTER_RESIGNATION: u32 = 3;
/// After this many silent rounds, nothing is expected to happen soon.
const MANY_ROUNDS: u32 = 50;
const SLOW_INTERVAL: Duration = ms(200);
/// A holder that is heard to ask while this many TCP pings go unanswered has got a firewall.
const IGNORED_TCP_PINGS: u32 = 3;

/// Rounds are counted rather than timed, so that a stall of our own is never taken for silence.
pub struct Standby {
    pub holder: Option<Mac>,
    /// The holder has said that it leaves, which also shows that this node can hear.
    pub resigned: Option<Mac>,
    /// These count the rounds since a question, and since a TCP ping, was last answered.
    unanswered: u32,
    unanswered_tcp_pings: u32,
    /// This counts the rounds since both were.
    rounds: u32,
    /// The number varies, so that standbys seldom claim together.
    needed: u32,
    /// A witness gains a point for each silent round that it answers, and loses one for each that it does not. So loss
    /// on this node's link, which silences the holder and the witness alike, leads nowhere.
    witnesses: BTreeMap<Mac, Score>,
    /// The rounds since anything at all was heard.
    deaf_rounds: u32,
    /// Nothing has ever been heard of a holder, and nothing at all is now, so the node serves the address to itself and tells nobody.
    pub is_alone: bool,
}

#[derive(Default)]
struct Score {
    points: u32,
    has_answered: bool,
}

pub enum Round {
    Next(Duration),
    Claim,
}

impl Standby {
    pub fn new(holder: Option<Mac>, context: &mut Context) -> Self {
        Self {
            holder,
            resigned: None,
            unanswered: 0,
            unanswered_tcp_pings: 0,
            rounds: 0,
            needed: MISSES + context.recent_misses + context.rng.u32(..2),
            witnesses: BTreeMap::new(),
            deaf_rounds: 0,
            is_alone: false,
        }
    }

    /// Returns the time until the first round.
    pub fn handle_resignation(&mut self, of: Mac, context: &mut Context) -> Option<Duration> {
        // The loser of a conflict resigns too, and that says nothing about the winner.
        if self.holder.is_some_and(|holder| holder != of) {
            return None;
        }
        let needed = MISSES_AFTER_RESIGNATION + context.rng.u32(..4);
        *self = Self { resigned: Some(of), needed, ..Self::new(None, context) };
        Some(TAKEOVER_INTERVAL.mul_f64(context.rng.f64()))
    }

    pub fn handle_any_frame(&mut self) {
        self.deaf_rounds = 0;
    }

    pub fn handle_question(&self, by: Mac, context: &mut Context) {
        if self.holder == Some(by) && self.unanswered_tcp_pings >= IGNORED_TCP_PINGS {
            context.pingable.retain(|&mac| mac != by);
        }
    }

    pub fn handle_witness(&mut self, witness: Mac) {
        self.witnesses.entry(witness).or_default().has_answered = true;
    }

    /// Returns true once the holder is known to be there.
    pub fn handle_answer(&mut self, mac: Mac, context: &mut Context) -> bool {
        // The fabric may go on naming it, and its pinned programs go on answering TCP pings.
        if self.resigned == Some(mac) {
            return false;
        }
        self.unanswered = 0;
        if self.holder != Some(mac) {
            context.actions.push(Action::TcpPing(mac));
        }
        // A machine that has never answered a TCP ping may have a firewall, and is taken at its word.
        if !context.answers_tcp_pings(mac)
            && self.holder.is_none_or(|holder| holder == mac || self.unanswered_tcp_pings > 1)
        {
            (self.holder, self.unanswered_tcp_pings) = (Some(mac), 0);
        }
        self.settle(context)
    }

    /// Returns true once the holder is known to be there.
    pub fn handle_alive(&mut self, mac: Mac, context: &mut Context) -> bool {
        if self.resigned == Some(mac) {
            return false;
        }
        (self.holder, self.unanswered_tcp_pings) = (Some(mac), 0);
        self.settle(context)
    }

    fn settle(&mut self, context: &mut Context) -> bool {
        let is_there = self.silent_rounds() == 0;
        if is_there {
            context.recent_misses = match self.rounds {
                0 => context.recent_misses,
                1 => context.recent_misses.saturating_sub(1),
                rounds => context.recent_misses.saturating_add(rounds - 1).min(MOST_EXTRA_MISSES),
            };
            *self = Self::new(self.holder, context);
        }
        is_there
    }

    /// Clients need both: an answer to their question, and a machine behind it.
    fn silent_rounds(&self) -> u32 {
        self.unanswered.max(self.unanswered_tcp_pings)
    }

    /// Whether the holder is taken to be gone, whatever this node can do about it.
    pub fn has_lost_holder(&self) -> bool {
        self.silent_rounds() > self.needed
    }

    pub fn next_round(&mut self, may_claim: bool, context: &mut Context) -> Round {
        for score in self.witnesses.values_mut() {
            score.points =
                if std::mem::take(&mut score.has_answered) { score.points + 1 } else { score.points.saturating_sub(1) };
        }
        self.witnesses.retain(|_, score| score.points > 0);
        let silent = self.silent_rounds();
        // The witnesses are first asked in the second round.
        let is_heard = self.witnesses.values().any(|score| score.points + 1 >= self.needed);
        let is_resignation_fresh = self.resigned.is_some() && silent <= self.needed;
        if may_claim && silent >= self.needed && (is_heard || is_resignation_fresh) {
            return Round::Claim;
        }
        // The kernel would answer for an address on the node, and draw the clients of a holder that is still there.
        let is_first = !context.has_known_a_holder && (self.is_alone || self.deaf_rounds >= self.needed);
        self.is_alone = may_claim && is_first;
        // No witness may ever turn up for it, while a client goes on sending to a former holder without asking again.
        if self.is_alone && !context.has_address {
            return Round::Claim;
        }
        if silent == 2 && self.holder.is_some() {
            context.actions.push(Action::SuspectBackends);
        }
        context.probe(!self.is_alone);
        context.actions.extend(self.holder.map(Action::TcpPing));
        let is_waiting = silent >= self.needed && !may_claim;
        if silent > 0 && !is_resignation_fresh && !is_waiting {
            context.actions.push(Action::AskWitnesses);
        }
        for rounds in [&mut self.rounds, &mut self.unanswered, &mut self.unanswered_tcp_pings, &mut self.deaf_rounds] {
            *rounds = rounds.saturating_add(1);
        }
        if !is_resignation_fresh {
            self.resigned.take_if(|_| silent > MANY_ROUNDS);
        }
        Round::Next(if is_waiting {
            PROBE_INTERVAL
        } else if is_resignation_fresh {
            TAKEOVER_INTERVAL
        } else if self.deaf_rounds > MANY_ROUNDS {
            SLOW_INTERVAL
        } else {
            RETRY_INTERVAL
        })
    }
}
