use bytes::Bytes;
use rustbgpd_wire::{
    Afi, AsPathSegment, Capability, MAX_MESSAGE_LEN, Message, NotificationCode, NotificationMessage, OpenMessage,
    ParsedUpdate, PathAttribute, RouteRefreshMessage, Safi, decode_message, encode_message,
};

use super::*;

const OWN_ASN: u32 = 4_200_000_001;
const PEER_ASN: u32 = 64_500;

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn settings(own_asn: u32) -> Settings {
    Settings { own_asn, peer_asn: PEER_ASN, addresses: vec![ip("198.51.100.1"), ip("2001:db8:100::1")] }
}

fn open(hold_time: u16, families: &[Afi]) -> Message {
    let families = families.iter().map(|&afi| Capability::MultiProtocol { afi, safi: Safi::Unicast });
    Message::Open(OpenMessage {
        version: 4,
        my_as: PEER_ASN as u16,
        hold_time,
        bgp_identifier: Ipv4Addr::new(192, 0, 2, 1),
        capabilities: families.chain([Capability::FourOctetAs { asn: PEER_ASN }]).collect(),
    })
}

fn notification(code: NotificationCode, subcode: u8) -> Message {
    Message::Notification(NotificationMessage::new(code, subcode, Bytes::new()))
}

fn decode(bytes: Vec<u8>) -> Vec<Message> {
    let mut bytes = Bytes::from(bytes);
    std::iter::from_fn(|| (!bytes.is_empty()).then(|| decode_message(&mut bytes, MAX_MESSAGE_LEN).unwrap())).collect()
}

/// The test plays the router.
struct Link {
    session: Session,
    now: Time,
    is_open: bool,
}

impl Link {
    fn new(own_asn: u32) -> Self {
        let mut session = Session::new(settings(own_asn), 1);
        for address in settings(own_asn).addresses {
            session.set_announcement(address, Announcement::Announced);
        }
        Self { session, now: Time::ZERO, is_open: false }
    }

    fn poll(&mut self) -> Vec<Message> {
        let mut sent = Vec::new();
        for action in self.session.poll(self.now) {
            match action {
                Action::Connect => {
                    let next_hops = vec![ip("192.0.2.11"), ip("2001:db8::11")];
                    let identity = Identity { router_id: Ipv4Addr::new(192, 0, 2, 11), next_hops };
                    self.session.handle_event(Event::Connected(identity), self.now);
                    self.is_open = true;
                    sent.extend(self.poll());
                }
                Action::Send(bytes) => sent.extend(decode(bytes)),
                Action::Close => self.is_open = false,
            }
        }
        sent
    }

    fn wait(&mut self) -> Vec<Message> {
        self.now = self.now.max(self.session.deadline().unwrap());
        self.poll()
    }

    fn send_bytes(&mut self, bytes: &[u8]) -> Vec<Message> {
        self.session.handle_event(Event::Received(bytes), self.now);
        self.poll()
    }

    fn send(&mut self, message: &Message) -> Vec<Message> {
        self.send_bytes(&encode_message(message).unwrap())
    }

    fn establish(&mut self, hold_time: u16, families: &[Afi]) -> Vec<ParsedUpdate> {
        self.wait();
        assert_eq!(self.send(&open(hold_time, families)), [Message::Keepalive]);
        updates(self.send(&Message::Keepalive))
    }

    fn problem(&self) -> String {
        self.session.status().problem.unwrap().to_string()
    }
}

fn updates(messages: Vec<Message>) -> Vec<ParsedUpdate> {
    let parse =
        |message| if let Message::Update(update) = message { update.parse(true, false, &[]).ok() } else { None };
    messages.into_iter().filter_map(parse).collect()
}

fn path_of(update: &ParsedUpdate) -> Vec<AsPathSegment> {
    let path =
        |attribute: &PathAttribute| if let PathAttribute::AsPath(path) = attribute { Some(path.clone()) } else { None };
    update.attributes.iter().find_map(path).unwrap().segments
}

#[test]
fn each_change_is_sent_once_and_again_when_the_router_asks() {
    let mut link = Link::new(OWN_ASN);
    let announced = link.establish(90, &[Afi::Ipv4, Afi::Ipv6]);
    assert_eq!(
        announced.iter().flat_map(path_of).collect::<Vec<_>>(),
        vec![AsPathSegment::AsSequence(vec![OWN_ASN]); 2]
    );
    assert_eq!(link.session.status().hold_time, Some(3));
    assert_eq!(link.wait(), [Message::Keepalive]);

    link.session.set_announcement(ip("198.51.100.1"), Announcement::LastResort);
    assert_eq!(path_of(&updates(link.poll())[0]), [AsPathSegment::AsSequence(vec![OWN_ASN; 8])]);
    link.session.set_announcement(ip("198.51.100.1"), Announcement::Withdrawn);
    let refreshed = updates(link.send(&Message::RouteRefresh(RouteRefreshMessage::new(Afi::Ipv6, Safi::Unicast))));
    assert_eq!((refreshed[0].withdrawn.len(), &refreshed[1]), (1, &announced[1]));

    let last = decode(link.session.stop(link.now));
    assert!(matches!(updates(last.clone())[0].attributes[..], [PathAttribute::MpUnreachNlri(_)]));
    assert_eq!(last[1..], [notification(NotificationCode::Cease, 2)]);
}

#[test]
fn a_route_follows_its_next_hop_as_that_goes_and_comes() {
    let mut link = Link::new(OWN_ASN);
    link.establish(90, &[Afi::Ipv4, Afi::Ipv6]);
    let mut change = |hops: &[&str]| {
        link.session.handle_event(Event::NextHops(hops.iter().copied().map(ip).collect()), link.now);
        updates(link.poll()).into_iter().filter_map(|mut update| update.attributes.pop()).collect::<Vec<_>>()
    };
    assert_eq!(change(&["192.0.2.11", "2001:db8::11"]), []);
    assert!(matches!(change(&["192.0.2.11"])[..], [PathAttribute::MpUnreachNlri(_)]));
    let [PathAttribute::MpReachNlri(route)] = &change(&["192.0.2.11", "2001:db8::99"])[..] else { panic!("no route") };
    assert_eq!(route.next_hop, ip("2001:db8::99"));
}

#[test]
fn an_internal_peer_gets_an_empty_path_and_only_the_families_that_it_takes() {
    let mut link = Link::new(PEER_ASN);
    let [update] = &link.establish(90, &[Afi::Ipv4])[..] else { panic!("expected one update") };
    assert!(path_of(update).is_empty() && update.attributes.contains(&PathAttribute::LocalPref(100)));
    assert_eq!(link.session.status().carries, [ip("198.51.100.1")]);
}

#[test]
fn the_hold_time_grows_until_the_router_accepts_it() {
    let mut link = Link::new(OWN_ASN);
    let mut proposed = Vec::new();
    for _ in 0..5 {
        let [Message::Open(open)] = &link.wait()[..] else { panic!("expected an OPEN") };
        proposed.push(open.hold_time);
        link.send(&notification(NotificationCode::OpenMessage, 6));
    }
    link.establish(180, &[Afi::Ipv4]);
    assert_eq!((proposed, link.session.status().hold_time), (vec![3, 4, 5, 6, 9], Some(10)));
    assert!(link.now < Duration::from_secs(3));
}

#[test]
fn a_wrong_as_number_is_named_for_as_long_as_the_router_sulks_and_the_retries_slow_down() {
    let mut link = Link::new(OWN_ASN);
    link.wait();
    link.send(&notification(NotificationCode::OpenMessage, 2));
    let mut pauses = Vec::new();
    for _ in 0..9 {
        pauses.push(link.session.deadline().unwrap() - link.now);
        link.wait();
        link.session.handle_event(Event::Closed, link.now);
        link.poll();
        assert_eq!(link.problem(), "the router expects another AS number than --bgp-asn 4200000001");
    }
    assert!(pauses[..7].is_sorted() && pauses[0] <= FIRST_RETRY, "{pauses:?}");
    assert!((LONGEST_RETRY * 3 / 4..=LONGEST_RETRY).contains(&pauses[8]), "{pauses:?}");
}

#[test]
fn a_message_that_never_ends_closes_the_session_even_with_no_hold_time() {
    for hold_time in [0, 90] {
        let mut link = Link::new(OWN_ASN);
        link.establish(hold_time, &[Afi::Ipv4]);
        link.send_bytes(&[[0xff; 16].as_slice(), &[0x10, 0, 2]].concat());
        while link.is_open {
            link.now += Duration::from_secs(1);
            link.send_bytes(&[0]);
        }
        assert_eq!(link.now.as_secs(), if hold_time == 0 { 30 } else { 3 });
        assert_eq!(link.session.status().problem, Some(Problem::Silent));
    }
}

/// `BGP_FUZZ_ROUNDS` makes it run for longer.
#[test]
fn no_stream_of_bytes_does_more_than_end_the_session() {
    let rounds = std::env::var("BGP_FUZZ_ROUNDS").map_or(20_000, |rounds| rounds.parse().unwrap());
    let route = (ip("2001:db8:7::1"), ip("2001:db8::1"));
    let update = super::updates::build(&settings(OWN_ASN), route, Announcement::Announced, true).unwrap();
    let samples = [
        open(90, &[Afi::Ipv4, Afi::Ipv6]),
        Message::Keepalive,
        Message::Update(update),
        Message::RouteRefresh(RouteRefreshMessage::new(Afi::Ipv4, Safi::Unicast)),
        notification(NotificationCode::Cease, 2),
    ]
    .map(|message| encode_message(&message).unwrap().to_vec());
    let (mut rng, mut link, mut problems) = (fastrand::Rng::with_seed(1), Link::new(OWN_ASN), BTreeMap::new());
    for _ in 0..rounds {
        link.wait();
        let mut messages = samples.clone();
        damage(&mut messages[rng.usize(..samples.len())], &mut rng);
        for chunk in messages.concat().chunks(rng.usize(1..200)) {
            link.send_bytes(chunk);
        }
        while link.is_open {
            link.wait();
        }
        assert!(!link.problem().contains(char::is_control));
        *problems.entry(link.problem().chars().take(70).collect::<String>()).or_insert(0) += 1;
    }
    assert!(problems.len() > 20, "the damage does not reach far into the codec: {problems:?}");
    assert_eq!(link.establish(90, &[Afi::Ipv4, Afi::Ipv6]).len(), 2);
}

/// Most of the damage leaves the length right, so that it reaches the parser of the message's body.
fn damage(message: &mut Vec<u8>, rng: &mut fastrand::Rng) {
    const HEADER: usize = 19;
    if message[HEADER - 1] == 1 && rng.bool() {
        let value: Vec<_> = (0..rng.usize(..24)).map(|_| if rng.bool() { rng.u8(..4) } else { rng.u8(..) }).collect();
        let capability = [&[2, value.len() as u8 + 2, rng.u8(..132), value.len() as u8], &value[..]].concat();
        message[HEADER + 9] += capability.len() as u8;
        message.extend(capability);
    }
    for _ in 0..rng.usize(..4) {
        let at = rng.usize(HEADER - 1..message.len());
        match rng.u8(..4) {
            0 => message.extend((0..rng.usize(..40)).map(|_| rng.u8(..))),
            1 => message.truncate(at + 1),
            _ => message[at] = if rng.bool() { rng.u8(..8) } else { rng.u8(..) },
        }
    }
    let length = if rng.u8(..10) == 0 { rng.u16(..) } else { message.len() as u16 };
    message[16..18].copy_from_slice(&length.to_be_bytes());
}
