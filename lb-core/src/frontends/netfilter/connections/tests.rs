use super::*;

const SERVICE: &str = "10.96.0.1:443";
const CLIENT: &str = "10.244.0.2:40000";
const BACKEND: &str = "192.0.2.11:6443";
const OTHER: &str = "192.0.2.12:6443";

fn at(address: &str) -> SocketAddr {
    address.parse().expect("an address")
}

fn ms(count: u64) -> Time {
    Duration::from_millis(count)
}

fn translation(source: &str) -> Translation {
    Translation { backend: at(BACKEND), source: at(source), is_connecting: false }
}

fn segment(is_from_client: bool, kind: Kind, seq: u32, ack: Option<u32>, payload: u32) -> Segment {
    Segment { client: at(CLIENT), server: at(BACKEND), is_from_client, kind, seq, ack, payload }
}

fn listed(connections: Vec<(SocketAddr, Translation)>) -> Connections {
    let backends = vec![at(BACKEND), at(OTHER)];
    let mut all = Connections::new(
        Plan { address: at(SERVICE), target: Target::Service, good: backends.clone(), backends, own: None },
        0,
    );
    assert_eq!(all.poll(ms(0)), [Action::List]);
    all.handle_listing(Some(connections), ms(0));
    all
}

/// The client has sent 100 bytes and received 500.
fn established(client_isn: u32, backend_isn: u32) -> Connections {
    let (mut all, c, b) = (listed(vec![]), |n| client_isn.wrapping_add(n), |n| backend_isn.wrapping_add(n));
    for segment in [
        segment(true, Kind::Syn, c(0), None, 0),
        segment(false, Kind::Syn, b(0), Some(c(1)), 0),
        segment(true, Kind::Plain, c(1), Some(b(1)), 100),
        segment(false, Kind::Plain, b(1), Some(c(101)), 500),
        segment(true, Kind::Plain, c(101), Some(b(501)), 0),
    ] {
        all.handle_segment(&segment, ms(1));
    }
    assert_eq!(all.poll(ms(201)), [Action::LookUp(at(CLIENT))]);
    all.handle_lookup(at(CLIENT), Some(translation(CLIENT)), ms(201));
    all
}

fn sample(all: &Connections) -> Sample {
    all.get(at(CLIENT)).map(|(_, backend, it)| it.sample(backend)).expect("the connection")
}

#[test]
fn the_counts_are_exact_whatever_is_lost_or_repeated() {
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let isns = [u32::MAX - rng.u32(..50_000), rng.u32(..)];
        let (mut all, mut ends) = (established(isns[0], isns[1]), [101u32, 501]);
        let before = sample(&all);
        for step in 0..102 {
            let (side, payload) = if step < 100 { (rng.usize(..2), rng.u32(..3000)) } else { (step % 2, 0) };
            let number = |side: usize| isns[side].wrapping_add(ends[side]);
            let sent = segment(side == 0, Kind::Plain, number(side), Some(number(1 - side)), payload);
            (0..if step < 100 { rng.u8(..3) } else { 1 }).for_each(|_| all.handle_segment(&sent, ms(300)));
            ends[side] += payload;
        }
        let after = sample(&all);
        let moved = [after.sent - before.sent, after.received - before.received, after.unacknowledged];
        assert_eq!(moved, [ends[0] - 101, ends[1] - 501, 0], "seed {seed}");
        assert_eq!(all.poll(ms(301)), [], "seed {seed}");
    }
}

#[test]
fn a_request_that_is_sent_again_is_a_sign_of_trouble() {
    let (mut all, request) = (established(0, 0), segment(true, Kind::Plain, 101, Some(501), 600));
    all.handle_segment(&request, ms(1000));
    all.handle_segment(&Segment { server: at(SERVICE), ..request }, ms(1000));
    assert_eq!((all.poll(ms(1000)), sample(&all).unacknowledged), (vec![], 600));
    all.handle_segment(&request, ms(1200));
    assert_eq!(all.poll(ms(1200)), [Action::Report(at(BACKEND), Event::ConnectionTrouble)]);
}

#[test]
fn a_connect_that_a_filter_drops_is_neither_counted_nor_a_sign() {
    let mut all = listed(vec![]);
    for second in [0, 1000, 3000] {
        all.handle_segment(&segment(true, Kind::Syn, 7, None, 0), ms(second));
        assert_eq!((all.poll(ms(second + 200)), all.iter().count()), (vec![Action::LookUp(at(CLIENT))], 0));
        all.handle_lookup(at(CLIENT), None, ms(second + 200));
    }
    assert_eq!((all.poll(ms(20_000)), all.deadline()), (vec![], Time::MAX));
}

#[test]
fn a_client_from_before_the_agent_is_asked_for_its_number_and_then_reset() {
    let mut all = listed(vec![(at(CLIENT), translation(CLIENT))]);
    let inject = |injection| Action::Inject(at(CLIENT), injection);
    assert_eq!(all.reset(at(CLIENT), ms(50)), [inject(Injection::Keepalive { seq: 0, ack: 0 })]);
    all.handle_segment(&segment(true, Kind::Plain, 7000, Some(9000), 0), ms(60));
    let expected = [Injection::Reset { seq: 9000 }, Injection::Keepalive { seq: 9000, ack: 7000 }];
    assert_eq!(all.poll(all.deadline()), expected.map(inject));
    all.handle_segment(&segment(true, Kind::Rst, 7000, None, 0), ms(80));
    assert_eq!(all.iter().count(), 0);
}

#[test]
fn a_client_that_takes_no_reset_loses_its_translation() {
    let mut all = established(0, 0);
    let mut actions = all.reset(at(CLIENT), ms(1000));
    while all.deadline() < ms(10_000) {
        actions.extend(all.poll(all.deadline()));
    }
    assert!(actions.len() < 12 && actions.contains(&Action::Untranslate(at(CLIENT))), "{actions:?}");
    assert_eq!(all.iter().count(), 0);
}

#[test]
fn only_a_connection_to_another_node_shows_that_a_client_is_not_masqueraded() {
    for (source, own, expected) in [
        (CLIENT, None, Some(false)),
        (CLIENT, Some(at(BACKEND)), None),
        ("10.244.0.2:1234", None, None),
        ("192.0.2.21:1234", None, Some(true)),
    ] {
        let mut all = listed(vec![]);
        all.plan.own = own;
        all.handle_listing(Some(vec![(at(CLIENT), translation(source))]), ms(0));
        assert_eq!(all.clients.known().get(&at(CLIENT).ip()).copied(), expected, "{source} {own:?}");
    }
}

#[test]
fn lost_segments_lead_to_one_listing_after_a_pause() {
    let mut all = listed(vec![]);
    all.handle_gap();
    assert_eq!((all.is_complete(), all.poll(ms(100)), all.deadline()), (false, vec![], MIN_LISTING_GAP));
    assert_eq!(all.poll(MIN_LISTING_GAP), [Action::List]);
    all.handle_listing(Some(vec![(at(CLIENT), translation(CLIENT))]), MIN_LISTING_GAP);
    assert_eq!((all.is_complete(), all.iter().count()), (true, 1));
}

#[test]
fn one_client_cannot_crowd_out_another() {
    let greedy = (1..10_000).map(|port| SocketAddr::from(([10, 244, 0, 1], port)));
    let all = listed(greedy.chain([at(CLIENT)]).map(|client| (client, translation(CLIENT))).collect());
    assert!(all.get(at(CLIENT)).is_some() && all.iter().count() < MOST_OF_ONE_CLIENT + 10 && !all.is_complete());
}

#[test]
fn nothing_is_learnt_from_a_steered_connection_or_an_unknown_backend() {
    for (good, backends) in [(vec![at(BACKEND)], vec![at(BACKEND), at(OTHER)]), (vec![at(OTHER)], vec![at(OTHER)])] {
        let mut all = listed(vec![]);
        (all.plan.good, all.plan.backends) = (good, backends);
        all.handle_listing(Some(vec![(at(CLIENT), translation(CLIENT))]), ms(0));
        assert_eq!([0, 1000, 10_000].map(|now| all.clients.start_trials(ms(now)).len()), [1, 0, 1]);
    }
}
