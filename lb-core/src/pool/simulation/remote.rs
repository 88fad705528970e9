//! One simulated apiserver, as one node sees it.

use std::time::Duration;

use lb_common::Exchange;

use super::world::ms;
use crate::{
    model::Time,
    pool::{Identity, NewConnectionOutcome, ProbeOutcome},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Up,
    /// It is up, and answers our probes with 401.
    Denying,
    /// It is up, and our TLS cannot talk to it.
    Incompatible,
    /// It is up, and belongs to another cluster.
    Foreign,
    /// It drops SYNs, and serves the connections that it has.
    Overloaded,
    /// It serves the connections that it has, and accepts no more.
    OutOfDescriptors,
    /// Every answer takes this many milliseconds.
    Slow(u64),
    /// It accepts connections, and closes them without an answer.
    Broken,
    Stopping,
    /// It cannot reach etcd.
    Unready,
    Hung,
    Closed,
    Silent,
}

#[derive(Clone)]
pub struct Remote {
    pub condition: Condition,
    pub has_probe_connection: bool,
    pub last_heard: Time,
    /// In a small cluster, the first check of etcd after an outage may be one that another node has only just asked for.
    pub is_rarely_probed: bool,
    changed_at: Time,
    /// When the first check of etcd began that will fail.
    first_failing_check: Option<Time>,
    cached_failure_until: Time,
    /// These describe a client's connection. It has one request at a time.
    pub sent: u32,
    pub received: u32,
    pub request: Option<(Time, Duration)>,
}

impl Remote {
    pub fn new() -> Self {
        Self {
            condition: Condition::Up,
            has_probe_connection: false,
            last_heard: Time::ZERO,
            is_rarely_probed: false,
            changed_at: Time::ZERO,
            first_failing_check: None,
            cached_failure_until: Time::ZERO,
            sent: 0,
            received: 0,
            request: None,
        }
    }

    /// Returns true if that closes the probe connection.
    pub fn set(&mut self, condition: Condition, now: Time) -> bool {
        let before = std::mem::replace(&mut self.condition, condition);
        if before != condition {
            if self.first_failing_check.take().is_some_and(|started| now > started + ms(1000)) {
                self.cached_failure_until = now + ms(1000);
            }
            self.changed_at = now;
        }
        // Clients of an overloaded backend hear from it all the time.
        if before == Condition::Overloaded {
            self.last_heard = now;
        }
        let is_new_process = (before == Condition::Foreign) != (condition == Condition::Foreign);
        let closes = matches!(condition, Condition::Closed | Condition::Broken | Condition::Incompatible)
            || (is_new_process && condition != Condition::Silent);
        closes && std::mem::take(&mut self.has_probe_connection)
    }

    /// Other nodes probe too, and whoever comes within a second of another gets the last result at once.
    fn check_etcd(&mut self, now: Time, rng: &mut fastrand::Rng) -> (u64, ProbeOutcome) {
        let just_before = now.saturating_sub(ms(rng.u64(..1000))).max(self.changed_at);
        let first_check = if self.is_rarely_probed { just_before } else { just_before.min(self.changed_at + ms(1000)) };
        let has_failed = now >= *self.first_failing_check.get_or_insert(first_check) + ms(2000);
        match rng.u8(..4) {
            0 => (2000, ProbeOutcome::Unready("etcd".into())),
            1 => (4000, ProbeOutcome::Unready("etcd".into())),
            _ if has_failed => (2, ProbeOutcome::Unready("etcd".into())),
            _ => (2, ProbeOutcome::Ready),
        }
    }

    /// How long a probe takes, and what it finds. Loss plays no part, because TCP sends a lost request again.
    pub fn probe(&mut self, now: Time, rng: &mut fastrand::Rng) -> (Duration, ProbeOutcome, Identity) {
        use Condition::*;
        let (delay, outcome) = match self.condition {
            Silent | Overloaded if !self.has_probe_connection => (1500, ProbeOutcome::Unreachable),
            OutOfDescriptors if !self.has_probe_connection => (5000, ProbeOutcome::HandshakeHung),
            Silent | Hung | Slow(5000..) => (5000, ProbeOutcome::Hung),
            Up if now < self.cached_failure_until => (2, ProbeOutcome::Unready("etcd".into())),
            Up | Foreign | Overloaded | OutOfDescriptors => (2, ProbeOutcome::Ready),
            Slow(delay) => (delay, ProbeOutcome::Ready),
            Denying => (2, ProbeOutcome::Denied),
            Incompatible => (2, ProbeOutcome::Incompatible("no cipher".into())),
            Broken => (2, ProbeOutcome::Broken("it closed the connection".into())),
            Stopping => (2, ProbeOutcome::ShuttingDown),
            Unready => self.check_etcd(now, rng),
            Closed => (1, ProbeOutcome::Refused),
        };
        let identity = match self.condition {
            Foreign => Identity::Foreign("unknown issuer".into()),
            Broken | Incompatible => Identity::Unknown,
            _ if outcome.connected() && !matches!(outcome, ProbeOutcome::Hung | ProbeOutcome::HandshakeHung) => {
                Identity::Ours
            }
            _ => Identity::Unknown,
        };
        if self.condition != Silent && outcome.connected() {
            let stays_closed = self.condition == OutOfDescriptors && !self.has_probe_connection;
            self.has_probe_connection = !matches!(self.condition, Broken | Incompatible) && !stays_closed;
            self.last_heard = now;
        }
        (ms(delay), outcome, identity)
    }

    pub fn probe_new_connection(&self) -> (Duration, NewConnectionOutcome) {
        use Condition::*;
        let failed = |why: &str| NewConnectionOutcome::Failed(why.into());
        match self.condition {
            Silent | Overloaded => (ms(1500), failed("no SYN is answered")),
            OutOfDescriptors | Hung | Slow(2500..) => (ms(2500), failed("the handshake hangs")),
            Broken => (ms(2), failed("it ends at once")),
            Closed => (ms(1), NewConnectionOutcome::Refused),
            Foreign => (ms(2), NewConnectionOutcome::Worked(Identity::Foreign("unknown issuer".into()))),
            Incompatible => (ms(2), NewConnectionOutcome::Worked(Identity::Unknown)),
            _ => (ms(2), NewConnectionOutcome::Worked(Identity::Ours)),
        }
    }

    /// Answers the client's request if it is time, and says how its connection then stands.
    pub fn serve_client(&mut self, now: Time) -> Exchange {
        let Some((sent_at, work)) = self.request else { return Exchange::BackendSentLast };
        let delay = match self.condition {
            Condition::Silent | Condition::Hung | Condition::Unready => return Exchange::ClientSentLast,
            Condition::Slow(delay) => work + ms(delay),
            _ => work,
        };
        if now < sent_at + delay {
            return Exchange::ClientSentLast;
        }
        (self.request, self.received) = (None, self.received + 700);
        Exchange::BackendSentLast
    }
}
