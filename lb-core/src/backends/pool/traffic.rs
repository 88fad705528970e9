//! Reads from the byte counts of clients' connections which backends answer them and which keep them waiting.
//!
//! TLS hides the requests, so all of this is a guess. It leads to probes, and brings a reset forward or holds it
//! back, but never causes one by itself.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::SocketAddr,
    time::Duration,
};

use lb_common::Exchange;

use super::event::{Event, Wait};
use crate::model::Time;

/// A request counts as unanswered when a second look, half a second after the first, still finds it so.
const MIN_WAIT: Duration = Duration::from_millis(400);
/// After this long, the request has had its probes. It may be a long one, or no request at all.
const LONGEST_WAIT: Duration = Duration::from_secs(12);
/// An answer is as long as its request, or as this. An apiserver that has lost etcd goes on sending watch bookmarks,
/// which are shorter.
const SHORTEST_ANSWER: u32 = 400;

/// Under TLS 1.3 the shortest HTTP/2 request has this many bytes. A ping of `exec` or `port-forward` has fewer.
const SHORTEST_REQUEST: u32 = 38;
/// HTTP/2's ping is as long as some requests, but client-go sends it only after 30 s without a frame.
const HTTP2_PING: u32 = 39;
const QUIET_BEFORE_PING: Duration = Duration::from_secs(25);

/// This is longer than kubelet waits between two renewals of its Lease.
const RECENT: Duration = Duration::from_secs(30);

/// One connection at one moment. The counts may start anywhere, and wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    pub id: u64,
    pub backend: SocketAddr,
    pub sent: u32,
    pub received: u32,
    /// How many of the bytes that were sent the backend has yet to acknowledge.
    pub unacknowledged: u32,
    pub exchange: Exchange,
}

#[derive(Clone, Copy)]
struct Unanswered {
    first: Time,
    last: Time,
    /// This is the length of the last.
    bytes: u32,
}

struct Tracked {
    sent: u32,
    received: u32,
    unanswered: Option<Unanswered>,
    /// When it was last found to have sent a request.
    sent_at: Option<Time>,
    /// When it was last found to have received data, or was first seen.
    received_at: Time,
    /// It has sent a request, and has had no data at all since.
    has_open_request: bool,
}

impl Tracked {
    /// Whether bytes that the client has sent are more than a ping or window updates.
    fn is_request(&self, bytes: u32, sample: &Sample, now: Time) -> bool {
        let is_ping = bytes < SHORTEST_REQUEST || (bytes == HTTP2_PING && now >= self.received_at + QUIET_BEFORE_PING);
        !is_ping && !is_flow_control(bytes, sample.received.wrapping_sub(self.received))
    }

    /// What `has_open_request` is as of a later sample.
    fn has_open_request_at(&self, sample: &Sample, now: Time) -> bool {
        let (sent, received) = (sample.sent.wrapping_sub(self.sent), sample.received.wrapping_sub(self.received));
        is_flow_control(received, sent) && (self.has_open_request || self.is_request(sent, sample, now))
    }
}

#[derive(Default)]
pub struct TrafficWatch {
    connections: HashMap<u64, Tracked>,
}

/// Whether `bytes` can be nothing but the HTTP/2 window updates that `data` in the other direction leads to. They are
/// neither requests nor answers. A TLS 1.3 record has 35 bytes with one of them, and 48 with two. Go sends one for the
/// connection and one for the stream after each 4 KiB.
fn is_flow_control(bytes: u32, data: u32) -> bool {
    let is_sum_of_records = (0..35).filter_map(|pairs| bytes.checked_sub(pairs * 48)).any(|rest| rest % 35 == 0);
    bytes <= 70 * (data / 4096 + 1) && is_sum_of_records
}

impl TrafficWatch {
    pub const INTERVAL: Duration = Duration::from_millis(500);

    /// Whether the connection's last request seemed unanswered at the last look.
    pub fn is_waiting(&self, id: u64) -> bool {
        self.connections.get(&id).is_some_and(|tracked| tracked.unanswered.is_some())
    }

    /// Whether the client of a silent backend surely waits for an answer. In doubt it counts as idle, since an idle
    /// client loses more by a reset than a waiting one does by a few more seconds.
    pub fn awaits_answer(&self, sample: &Sample, now: Time) -> bool {
        sample.exchange == Exchange::Greeting
            || match self.connections.get(&sample.id) {
                Some(tracked) => {
                    tracked.is_request(sample.unacknowledged, sample, now) || tracked.has_open_request_at(sample, now)
                }
                None => sample.unacknowledged >= SHORTEST_REQUEST,
            }
    }

    pub fn connections(&self) -> usize {
        self.connections.len()
    }

    /// The connections that have sent a request most recently, and so are the likeliest to send the next.
    pub fn recent_senders(&self, most: usize, now: Time) -> BTreeSet<u64> {
        let senders = self.connections.iter().filter_map(|(&id, tracked)| Some((tracked.sent_at?, id)));
        let recent: BTreeSet<_> = senders.filter(|&(at, _)| now < at + RECENT).collect();
        recent.into_iter().rev().take(most).map(|(_, id)| id).collect()
    }

    /// Takes a sample of every connection, and returns what they show about their backends.
    pub fn observe(&mut self, samples: &[Sample], now: Time) -> Vec<(SocketAddr, Event)> {
        let events = self.observe_some(samples, now);
        if self.connections.len() > samples.len() {
            let open: HashSet<_> = samples.iter().map(|sample| sample.id).collect();
            self.connections.retain(|id, _| open.contains(id));
            self.connections.shrink_to(2 * samples.len());
        }
        events
    }

    /// The same for only some of the connections. What is known of the others is kept.
    pub fn observe_some(&mut self, samples: &[Sample], now: Time) -> Vec<(SocketAddr, Event)> {
        let (mut answering, mut waits) = (BTreeSet::new(), BTreeMap::<SocketAddr, Wait>::new());
        for sample in samples {
            let Sample { id, backend, sent, received, exchange, .. } = *sample;
            let client_sent_last = matches!(exchange, Exchange::Greeting | Exchange::ClientSentLast);
            let (mut unanswered, mut asked) = (None, client_sent_last.then_some(1));
            let mut sent_at = client_sent_last.then_some(now);
            let (mut received_at, mut has_open_request) = (now, false);
            if let Some(before) = self.connections.get(&id) {
                let (sent, received) = (sent.wrapping_sub(before.sent), received.wrapping_sub(before.received));
                let has_data = !is_flow_control(received, sent);
                let answers = |request: u32| has_data && received >= request.min(SHORTEST_ANSWER);
                unanswered = before.unanswered.filter(|request| !answers(request.bytes));
                asked = (!is_flow_control(sent, received) && (client_sent_last || !answers(sent))).then_some(sent);
                sent_at = if is_flow_control(sent, received) { before.sent_at } else { Some(now) };
                has_open_request = before.has_open_request_at(sample, now);
                if has_data {
                    answering.insert(backend);
                } else {
                    received_at = before.received_at;
                }
            }
            if let Some(bytes) = asked {
                let first = unanswered.map_or(now, |earlier| earlier.first);
                unanswered = Some(Unanswered { first, last: now, bytes });
            }
            unanswered = unanswered.filter(|request| now < request.last + LONGEST_WAIT);
            self.connections.insert(id, Tracked { sent, received, unanswered, sent_at, received_at, has_open_request });
            if let Some(Unanswered { first, last, .. }) = unanswered.filter(|request| now >= request.first + MIN_WAIT) {
                let none = Wait {
                    longest: Duration::ZERO,
                    shortest: Duration::MAX,
                    on_new_connection: false,
                    on_used_connection: false,
                };
                let wait = waits.entry(backend).or_insert(none);
                wait.longest = wait.longest.max(now - first);
                wait.shortest = wait.shortest.min(now - last);
                wait.on_new_connection |= exchange == Exchange::Greeting;
                wait.on_used_connection |= exchange != Exchange::Greeting;
            }
        }
        let answers = answering.into_iter().map(|backend| (backend, Event::ClientAnswered));
        answers.chain(waits.into_iter().map(|(backend, wait)| (backend, Event::ClientsWaiting(wait)))).collect()
    }
}

/// Finds a connect on the socket dataplane that gets no answer, well before TCP's own timer of a second would.
#[derive(Default)]
pub struct PendingConnects {
    look_at: Option<Time>,
    seen: BTreeSet<u64>,
    reported: BTreeSet<u64>,
}

impl PendingConnects {
    /// The kernel reports at most one connect to a backend in this time, so the first look covers the others too.
    const FIRST_LOOK: Duration = Duration::from_millis(50);
    const SECOND_LOOK: Duration = Duration::from_millis(130);

    pub fn handle_connect(&mut self, now: Time) {
        self.look_at.get_or_insert(now + Self::FIRST_LOOK);
    }

    pub fn deadline(&self) -> Option<Time> {
        self.look_at
    }

    /// Takes the connects that are pending now, and returns the backends of those that were at the last look too.
    pub fn observe(&mut self, pending: &[(u64, SocketAddr)], now: Time) -> BTreeSet<SocketAddr> {
        let ids: BTreeSet<_> = pending.iter().map(|&(id, _)| id).collect();
        let is_newly_slow = |id: &u64| self.seen.contains(id) && !self.reported.contains(id);
        let backends = pending.iter().filter(|(id, _)| is_newly_slow(id)).map(|&(_, backend)| backend).collect();
        self.reported = ids.intersection(&self.seen).copied().collect();
        self.look_at = (ids.len() > self.reported.len()).then_some(now + Self::SECOND_LOOK);
        self.seen = ids;
        backends
    }
}

#[cfg(test)]
mod tests {
    use Exchange::*;

    use super::*;

    const BACKEND: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1)), 6443);

    /// What is reported one look after an established connection has sent and received this much.
    fn events_after(steps: &[(u32, u32, Exchange)]) -> Vec<Event> {
        let mut sample = Sample {
            id: 1,
            backend: BACKEND,
            sent: u32::MAX - 9,
            received: 0,
            unacknowledged: 0,
            exchange: BackendSentLast,
        };
        let (mut watch, mut now) = (TrafficWatch::default(), Time::ZERO);
        watch.observe(&[sample], now);
        for &(sent, received, exchange) in steps {
            sample = Sample {
                sent: sample.sent.wrapping_add(sent),
                received: sample.received + received,
                exchange,
                ..sample
            };
            now += TrafficWatch::INTERVAL;
            watch.observe(&[sample], now);
        }
        watch.observe(&[sample], now + TrafficWatch::INTERVAL).into_iter().map(|(_, event)| event).collect()
    }

    #[test]
    fn a_request_is_told_from_flow_control_and_from_one_that_was_answered() {
        for (what, steps, is_waiting) in [
            ("a small GET", &[(41, 0, ClientSentLast)][..], true),
            ("a write that gets only a window update", &[(600, 35, BackendSentLast)], true),
            ("the same, one look later", &[(600, 0, ClientSentLast), (0, 35, BackendSentLast)], true),
            ("the last of many GETs", &[(82, 500, ClientSentLast)], true),
            ("a write beside bookmarks", &[(600, 150, BackendSentLast), (0, 300, BackendSentLast)], true),
            ("a ping", &[(39, 0, ClientSentLast)], true),
            ("an answered ping", &[(39, 39, BackendSentLast)], false),
            ("an answered request", &[(600, 700, BackendSentLast)], false),
            ("a late answer", &[(600, 0, ClientSentLast), (0, 700, BackendSentLast)], false),
            ("a watch's window update", &[(35, 900, ClientSentLast)], false),
            ("a large watch event's", &[(3 * 35 + 2 * 48, 20_000, ClientSentLast)], false),
            ("nothing", &[], false),
        ] {
            assert_eq!(matches!(events_after(steps)[..], [Event::ClientsWaiting(_)]), is_waiting, "{what}");
        }
    }

    #[test]
    fn only_a_request_makes_the_client_of_a_silent_backend_a_waiting_one() {
        // Each case has the seconds of quiet, and then what is sent, received and left unacknowledged.
        for (what, quiet, (sent, received, unacknowledged), is_waiting) in [
            ("nothing", 5, (0, 0, 0), false),
            ("a request that is not acknowledged", 1, (41, 0, 41), true),
            ("one that is", 1, (600, 0, 0), true),
            ("one that got only a window update", 1, (600, 35, 0), true),
            ("the last of many", 0, (410, 5000, 41), true),
            ("a repeated GET that is as long as a ping", 1, (39, 0, 39), true),
            ("HTTP/2's ping", 30, (39, 0, 39), false),
            ("a request behind that ping", 30, (80, 0, 80), true),
            ("the ping of exec over WebSocket", 5, (28, 0, 28), false),
            ("the same over SPDY", 5, (34, 0, 34), false),
            ("the window updates of logs -f", 0, (83, 9000, 48), false),
            ("a watch that has just begun", 0, (300, 100, 0), false),
        ] {
            let first =
                Sample { id: 1, backend: BACKEND, sent: 0, received: 0, unacknowledged: 0, exchange: BackendSentLast };
            let (mut watch, now) = (TrafficWatch::default(), Duration::from_secs(quiet));
            watch.observe(&[first], Time::ZERO);
            let sample = Sample { sent, received, unacknowledged, exchange: ClientSentLast, ..first };
            assert_eq!(watch.awaits_answer(&sample, now), is_waiting, "{what}");
            watch.observe(&[sample], now);
            assert_eq!(watch.awaits_answer(&sample, now), is_waiting, "{what}, after a look");
        }
    }

    #[test]
    fn a_wait_has_the_age_of_its_first_request_and_of_its_last_and_is_forgotten_in_the_end() {
        let (longest, shortest) = (Duration::from_millis(1500), Duration::from_millis(500));
        let wait =
            Event::ClientsWaiting(Wait { longest, shortest, on_new_connection: true, on_used_connection: false });
        assert_eq!(events_after(&[(300, 0, Greeting), (0, 0, Greeting), (300, 0, Greeting)]), [wait]);
        assert_eq!(events_after(&[&[(300, 0, Greeting)][..], &[(0, 0, Greeting); 30]].concat()), []);
    }

    #[test]
    fn a_look_at_the_recent_senders_finds_their_wait_and_forgets_no_other() {
        let sample = |id, sent, received| Sample {
            id,
            backend: BACKEND,
            sent,
            received,
            unacknowledged: 0,
            exchange: BackendSentLast,
        };
        let (mut watch, at) = (TrafficWatch::default(), Duration::from_secs);
        watch.observe(&[sample(1, 0, 0), sample(2, 0, 0), sample(3, 0, 0)], at(0));
        watch.observe(&[sample(1, 0, 900), sample(2, 600, 700)], at(5));
        assert_eq!((watch.recent_senders(32, at(5)), watch.connections()), ([2].into(), 2));
        watch.observe_some(&[sample(2, 1200, 700)], at(6));
        assert!(matches!(watch.observe_some(&[sample(2, 1200, 700)], at(7))[..], [(_, Event::ClientsWaiting(_))]));
        assert_eq!((watch.recent_senders(32, at(40)), watch.connections()), ([].into(), 2));
    }

    #[test]
    fn a_connect_is_reported_once_if_two_looks_find_it_pending() {
        let mut connects = PendingConnects::default();
        connects.handle_connect(Time::ZERO);
        let mut look = |ids: &[u64]| {
            let now = connects.deadline().unwrap();
            let pending: Vec<_> = ids.iter().map(|&id| (id, BACKEND)).collect();
            (connects.observe(&pending, now).len(), connects.deadline().is_some())
        };
        assert_eq!([look(&[1, 2]), look(&[2, 3]), look(&[2])], [(0, true), (1, true), (0, false)]);
    }
}
