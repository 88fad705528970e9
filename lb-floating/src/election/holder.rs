//! A node that has the address: when it announces that, and when it gives way to another holder.

use std::time::Duration;

use lb_core::model::Time;

use super::{Action, Context, Mac, PROBE_INTERVAL, RETRY_INTERVAL, ms};

/// When announcements follow a claim. The last gap repeats.
const ANNOUNCEMENT_GAPS: [Duration; 4] = [ms(200), ms(800), ms(2000), ms(10_000)];
/// A rival that the Lease names gets this long to give way first, as it does if it has been away.
const NAMED_RIVAL_WAIT: Duration = ms(300);
/// How long the higher of two MAC addresses waits to learn whom the Lease names.
const LEASE_WAIT: Duration = ms(800);
/// After this even the lower one gives way: its rival is not one of us, or knows that the Lease names it. Two holders
/// may find each other half a second apart, so this and the next wait each add more than that.
const LOWER_MAC_WAIT: Duration = ms(1650);
/// The one that the Lease names outlasts a rival that cannot read it.
const LEASE_HOLDER_WAIT: Duration = ms(2350);
/// A rival that has not answered for this long has given the address up.
const RIVAL_GONE: Duration = ms(600);
/// Standbys ask twice a second. A holder that has heard nothing for longer asks its witnesses.
const QUIET_LIMIT: Duration = ms(600);
/// If they do not answer either, it may have been replaced.
const DEAF_LIMIT: Duration = ms(1400);
/// For this long a fabric may go on naming the holder that resigned, whose programs still answer TCP pings.
const FABRIC_DELAY: Duration = ms(5000);
/// A holder that may have been replaced asks this often, and this far apart, before it answers or announces again.
const CHECKS: u32 = 3;
const CHECK_INTERVAL: Duration = ms(25);

pub struct Holder {
    standing: Standing,
    /// This is the holder that resigned, and when this one took over from it.
    predecessor: Option<(Mac, Time)>,
    heard_at: Time,
    announced: usize,
    announce_at: Time,
    conflict: Option<Conflict>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Sure,
    /// It hears nothing, which is also how it is with no other machine on its LAN.
    Deaf,
    /// It has been deaf or stalled, and has this many more questions to ask.
    Checking(u32),
}

struct Conflict {
    rival: Mac,
    since: Time,
    heard_at: Time,
    has_announced: bool,
    lease_holder: Option<Mac>,
}

impl Conflict {
    fn patience(&self, own_mac: Mac) -> Duration {
        match self.lease_holder {
            Some(named) if named == self.rival => NAMED_RIVAL_WAIT,
            Some(named) if named == own_mac => LEASE_HOLDER_WAIT,
            _ if own_mac < self.rival => LOWER_MAC_WAIT,
            _ => LEASE_WAIT,
        }
    }
}

impl Holder {
    pub fn new(predecessor: Option<Mac>, now: Time) -> Self {
        let predecessor = predecessor.map(|mac| (mac, now));
        Self { standing: Standing::Sure, predecessor, heard_at: now, announced: 0, announce_at: now, conflict: None }
    }

    pub fn has_just_succeeded(&self, mac: Mac, now: Time) -> bool {
        self.predecessor.is_some_and(|(predecessor, at)| predecessor == mac && now < at + FABRIC_DELAY)
    }

    /// Whether that machine is a rival which has announced the address, and not only answered for it.
    pub fn is_challenged_by(&self, mac: Mac) -> bool {
        self.conflict.as_ref().is_some_and(|conflict| conflict.rival == mac && conflict.has_announced)
    }

    pub fn is_checking(&self) -> bool {
        matches!(self.standing, Standing::Checking(_))
    }

    pub fn is_sure(&self) -> bool {
        self.standing == Standing::Sure
    }

    pub fn start_checking(&mut self) {
        self.standing = Standing::Checking(CHECKS);
    }

    /// Returns true if it must now ask at once.
    pub fn handle_any_frame(&mut self, now: Time) -> bool {
        let was_deaf = self.standing == Standing::Deaf;
        if was_deaf {
            self.start_checking();
        }
        self.heard_at = now;
        was_deaf
    }

    /// Returns true if this node must give way.
    pub fn handle_rival(&mut self, rival: Mac, has_announced: bool, context: &mut Context, now: Time) -> bool {
        self.predecessor.take_if(|(mac, _)| *mac == rival);
        // Its clients have gone to the successor, and would only be cut off again.
        if !self.is_sure() {
            return true;
        }
        let conflict = self.conflict.get_or_insert_with(|| {
            context.actions.push(Action::ReadLease);
            Conflict { rival, since: now, heard_at: now, has_announced, lease_holder: None }
        });
        (conflict.rival, conflict.heard_at) = (rival, now);
        conflict.has_announced |= has_announced;
        let patience = conflict.patience(context.own_mac);
        // Of two that both think that they will stay, only the one that the Lease names does.
        let will_stay = patience == LEASE_HOLDER_WAIT || (patience == LOWER_MAC_WAIT && now == conflict.since);
        if has_announced && will_stay {
            context.actions.push(Action::Announce);
        }
        now >= conflict.since + patience
    }

    pub fn handle_lease(&mut self, named: Mac) {
        if let Some(conflict) = &mut self.conflict {
            conflict.lease_holder = Some(named);
        }
    }

    pub fn handle_resignation(&mut self, of: Mac, now: Time) {
        if self.conflict.as_ref().is_none_or(|conflict| conflict.rival == of) {
            self.handle_rival_gone(now);
        }
    }

    /// Ends a conflict with a machine that says that it is a standby. Returns false if there was none.
    pub fn dismiss_rival(&mut self, mac: Mac, now: Time) -> bool {
        let is_rival = self.conflict.as_ref().is_some_and(|conflict| conflict.rival == mac);
        if is_rival {
            self.handle_rival_gone(now);
        }
        is_rival
    }

    /// Clients may have learnt the address of whoever has left.
    fn handle_rival_gone(&mut self, now: Time) {
        (self.conflict, self.announced, self.announce_at) = (None, 0, now);
    }

    /// Returns the time until the next round.
    pub fn next_round(&mut self, context: &mut Context, now: Time) -> Duration {
        if self.conflict.as_ref().is_some_and(|conflict| now >= conflict.heard_at + RIVAL_GONE) {
            self.handle_rival_gone(now);
        }
        self.standing = match self.standing {
            Standing::Checking(0) => Standing::Sure,
            Standing::Checking(left) => Standing::Checking(left - 1),
            _ if now >= self.heard_at + DEAF_LIMIT => Standing::Deaf,
            standing => standing,
        };
        context.probe(false);
        let is_quiet = now >= self.heard_at + QUIET_LIMIT;
        context.actions.extend(is_quiet.then_some(Action::AskWitnesses));
        match self.standing {
            Standing::Checking(_) => CHECK_INTERVAL,
            Standing::Sure if is_quiet => RETRY_INTERVAL,
            _ if self.conflict.is_some() => RETRY_INTERVAL,
            _ => PROBE_INTERVAL,
        }
    }

    /// During a conflict, an announcement would only draw clients from a rival that may be the one to stay.
    pub fn next_announcement(&self) -> Option<Time> {
        (self.is_sure() && self.conflict.is_none()).then_some(self.announce_at)
    }

    pub fn announce_if_due(&mut self, context: &mut Context, now: Time) {
        if self.next_announcement().is_some_and(|at| at <= now) {
            self.announce_at = now + ANNOUNCEMENT_GAPS[self.announced];
            self.announced = (self.announced + 1).min(ANNOUNCEMENT_GAPS.len() - 1);
            context.actions.push(Action::Announce);
        }
    }
}
