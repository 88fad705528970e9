//! One apiserver as one node's probes find it.

use std::time::Duration;

use lb_core::{
    backends::pool::{Action, Event, Identity, NewConnectionOutcome, ProbeOutcome},
    model::Time,
};

use crate::ms;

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

impl Condition {
    /// How much longer than usual a request on an open connection takes, or None if it is never answered.
    pub fn delay(self) -> Option<Duration> {
        match self {
            Self::Silent | Self::Hung | Self::Unready => None,
            Self::Slow(delay) => Some(ms(delay)),
            _ => Some(Duration::ZERO),
        }
    }

    /// Whether a new client is served.
    pub fn serves(self) -> bool {
        matches!(self, Self::Up | Self::Denying | Self::Incompatible | Self::Stopping | Self::Slow(_))
    }
}

#[derive(Clone)]
pub struct Link {
    pub condition: Condition,
    pub has_probe_connection: bool,
    pub last_heard: Time,
    /// In a small cluster, the first check of etcd after an outage may be one that another node has only just asked for.
    pub is_rarely_probed: bool,
    changed_at: Time,
    /// When the first check of etcd began that will fail.
    first_failing_check: Option<Time>,
    cached_failure_until: Time,
    /// The share of round trips that are lost.
    pub loss: f64,
    pub has_sock_diag: bool,
}

impl Default for Link {
    fn default() -> Self {
        Self {
            condition: Condition::Up,
            has_probe_connection: false,
            last_heard: Time::ZERO,
            is_rarely_probed: false,
            changed_at: Time::ZERO,
            first_failing_check: None,
            cached_failure_until: Time::ZERO,
            loss: 0.0,
            has_sock_diag: true,
        }
    }
}

impl Link {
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
    fn probe(&mut self, now: Time, rng: &mut fastrand::Rng) -> (Duration, ProbeOutcome, Identity) {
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

    fn probe_new_connection(&self) -> (Duration, NewConnectionOutcome) {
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

    fn round_trip(&self, rng: &mut fastrand::Rng) -> bool {
        self.condition != Condition::Silent && rng.f64() >= self.loss
    }

    /// Call this once a second. It returns what a keepalive of the probe connection leads to, and how much later.
    pub fn send_keepalive(&mut self, now: Time, rng: &mut fastrand::Rng) -> Option<(Duration, Event)> {
        if self.has_probe_connection && self.last_heard + ms(1500) <= now {
            if !self.round_trip(rng) {
                return Some((ms(300), Event::ConnectionTrouble));
            }
            self.last_heard = now;
        }
        None
    }

    /// Returns the events that one of the pool's questions leads to, each with its delay.
    pub fn answer(&mut self, action: Action, now: Time, rng: &mut fastrand::Rng) -> Vec<(Duration, Event)> {
        match action {
            Action::Probe | Action::QuickProbe => {
                let (mut delay, outcome, identity) = self.probe(now, rng);
                if action == Action::QuickProbe && self.condition == Condition::Unready {
                    delay = delay.min(ms(2000));
                }
                vec![(delay, Event::Probed { started: now, outcome, identity })]
            }
            Action::ProbeNewConnection { .. } => {
                let (delay, outcome) = self.probe_new_connection();
                vec![(delay, Event::NewConnectionProbed { started: now, outcome })]
            }
            Action::AskForAck if self.has_probe_connection => {
                let quiet = now - self.last_heard;
                let mut events = vec![(ms(0), Event::Acknowledged { ago: quiet })];
                if quiet >= ms(1000) && self.round_trip(rng) {
                    self.last_heard = now;
                    events.push((ms(5), Event::Acknowledged { ago: ms(4) }));
                }
                events
            }
            Action::SynProbe if self.condition != Condition::Overloaded && self.round_trip(rng) => {
                vec![(ms(1), Event::SynAnswered { sent: now, accepted: self.condition != Condition::Closed })]
            }
            Action::CheckRecentTraffic { since } => {
                let found = self.has_sock_diag && (self.last_heard >= since || self.condition == Condition::Overloaded);
                vec![(ms(0), Event::RecentTraffic { found })]
            }
            Action::CloseProbeConnection => {
                self.has_probe_connection = false;
                Vec::new()
            }
            _ => Vec::new(),
        }
    }
}
