//! BGP on one TCP connection, from the OPEN to its end. `rustbgpd-fsm` has the protocol's state machine.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use bytes::BytesMut;
use lb_core::model::Time;
use rustbgpd_fsm::{self as fsm, PeerConfig, SessionState, TimerType};
use rustbgpd_wire::{
    Capability, MAX_MESSAGE_LEN, Message, NotificationCode, decode_message, encode_message, notification,
    peek_message_length,
};

use super::{Identity, Problem, Settings, updates};
use crate::Announcement;

/// The router's OPEN must come within this time, and so must the rest of any message that has begun.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Connection {
    settings: Settings,
    machine: fsm::Session,
    proposed_hold_time: u16,
    pub next_hops: Vec<IpAddr>,
    /// This is the start of a message, which is never as long as the longest whole one.
    unparsed: BytesMut,
    message_due_at: Option<Time>,
    hold_expires_at: Option<Time>,
    keepalive_at: Option<Time>,
    /// The router has these routes, each with its next hop.
    sent: BTreeMap<IpAddr, (Announcement, IpAddr)>,
    /// The router has asked for the routes again.
    needs_refresh: bool,
    pub output: Vec<u8>,
    pub established_at: Option<Time>,
    /// Once this is set, the connection is to be closed after its output.
    pub ended: Option<Problem>,
}

impl Connection {
    pub fn open(settings: &Settings, identity: Identity, hold_time: u16, now: Time) -> Self {
        let mut config = PeerConfig::new(settings.own_asn, settings.peer_asn, identity.router_id);
        config.hold_time = hold_time;
        config.families = settings.addresses.iter().copied().map(updates::family).collect();
        let mut connection = Self {
            settings: settings.clone(),
            machine: fsm::Session::new(config),
            proposed_hold_time: hold_time,
            next_hops: identity.next_hops,
            unparsed: BytesMut::new(),
            message_due_at: Some(now + MESSAGE_TIMEOUT),
            hold_expires_at: None,
            keepalive_at: None,
            sent: BTreeMap::new(),
            needs_refresh: false,
            output: Vec::new(),
            established_at: None,
            ended: None,
        };
        connection.step(fsm::Event::ManualStart, now);
        connection.step(fsm::Event::TcpConnectionConfirmed, now);
        connection
    }

    fn send(&mut self, message: &Message) {
        // Only a notification that quotes too much of a router's message can be too long, and the connection then ends.
        if let Ok(bytes) = encode_message(message) {
            self.output.extend_from_slice(&bytes);
        }
    }

    fn step(&mut self, event: fsm::Event, now: Time) {
        for action in self.machine.handle_event(event) {
            match action {
                fsm::Action::SendOpen(mut open) => {
                    open.capabilities.retain(|capability| {
                        use Capability::{FourOctetAs, MultiProtocol, RouteRefresh};
                        matches!(capability, MultiProtocol { .. } | FourOctetAs { .. } | RouteRefresh)
                    });
                    self.send(&Message::Open(open));
                }
                fsm::Action::SendKeepalive => self.send(&Message::Keepalive),
                fsm::Action::SendNotification(message) => {
                    let why = format!("{}, {}", message.code, notification::description(message.code, message.subcode));
                    self.ended.get_or_insert(match message.code {
                        NotificationCode::HoldTimerExpired => Problem::Silent,
                        _ => Problem::BadMessage(why),
                    });
                    self.send(&Message::Notification(message));
                }
                fsm::Action::StartTimer(timer, seconds) => {
                    self.set_timer(timer, Some(now + Duration::from_secs(seconds.into())));
                }
                fsm::Action::StopTimer(timer) => self.set_timer(timer, None),
                fsm::Action::SessionEstablished(_) => self.established_at = Some(now),
                _ => {}
            }
        }
    }

    fn set_timer(&mut self, timer: TimerType, at: Option<Time>) {
        match timer {
            TimerType::Hold => self.hold_expires_at = at,
            TimerType::Keepalive => self.keepalive_at = at,
            _ => {}
        }
    }

    pub fn handle_bytes(&mut self, bytes: &[u8], now: Time) {
        self.unparsed.extend_from_slice(bytes);
        while self.ended.is_none() {
            let decoded = match peek_message_length(&self.unparsed, MAX_MESSAGE_LEN) {
                Ok(Some(length)) if usize::from(length) <= self.unparsed.len() => {
                    decode_message(&mut self.unparsed.split_to(length.into()).freeze(), MAX_MESSAGE_LEN)
                }
                Ok(_) => break,
                Err(error) => Err(error),
            };
            self.message_due_at = None;
            match decoded {
                Ok(message) => self.handle_message(message, now),
                Err(error) => {
                    self.ended = Some(Problem::BadMessage(error.to_string()));
                    self.step(fsm::Event::DecodeError(error), now);
                }
            }
        }
        if !self.unparsed.is_empty() || self.established_at.is_none() {
            self.message_due_at.get_or_insert(now + MESSAGE_TIMEOUT);
        }
    }

    fn handle_message(&mut self, message: Message, now: Time) {
        let event = match message {
            Message::Open(open) => {
                let (expected, found) = (self.settings.peer_asn, open.four_byte_as());
                if found != expected {
                    self.ended = Some(Problem::WrongPeerAsn { expected, found });
                }
                fsm::Event::OpenReceived(open)
            }
            Message::Notification(message) => {
                self.ended = Some(Problem::of_notification(&message, self.settings.own_asn, self.proposed_hold_time));
                fsm::Event::NotificationReceived(message)
            }
            Message::Keepalive => fsm::Event::KeepaliveReceived,
            // The routes in it are never read, so none can be installed.
            Message::Update(_) => fsm::Event::UpdateReceived,
            Message::RouteRefresh(_) => {
                self.needs_refresh = true;
                fsm::Event::UpdateReceived
            }
            _ => return,
        };
        self.step(event, now);
    }

    pub fn handle_close(&mut self) {
        let has_opened = self.machine.state() != SessionState::OpenSent;
        self.ended.get_or_insert(if has_opened { Problem::Closed } else { Problem::ClosedBeforeOpen });
    }

    /// Tells the router that the session ends on purpose.
    pub fn shut_down(&mut self, now: Time) {
        self.step(fsm::Event::ManualStop { reason: None }, now);
    }

    /// The agreed hold time in seconds, once the session is established.
    pub fn hold_time(&self) -> Option<u16> {
        self.established_at.and(self.machine.negotiated()).map(|agreed| agreed.hold_time)
    }

    /// The next hop that the established session gives for `address`, or why it cannot carry that.
    pub fn next_hop(&self, address: IpAddr) -> Result<IpAddr, Problem> {
        let agreed = self.machine.negotiated();
        if !agreed.is_some_and(|agreed| agreed.negotiated_families.contains(&updates::family(address))) {
            return Err(Problem::FamilyNotTaken(address));
        }
        self.next_hops.iter().copied().find(|hop| hop.is_ipv4() == address.is_ipv4()).ok_or(Problem::NoNextHop(address))
    }

    pub fn poll(&mut self, wanted: &BTreeMap<IpAddr, Announcement>, now: Time) {
        let is_due = |at: Option<Time>| at.is_some_and(|at| at <= now);
        if self.ended.is_none() && (is_due(self.hold_expires_at) || is_due(self.message_due_at)) {
            self.step(fsm::Event::HoldTimerExpires, now);
        }
        if self.ended.is_none() && is_due(self.keepalive_at) {
            self.step(fsm::Event::KeepaliveTimerExpires, now);
        }
        if self.ended.is_none() && self.established_at.is_some() {
            for (&address, &announcement) in wanted {
                self.send_if_changed(address, announcement);
            }
            self.needs_refresh = false;
        }
    }

    fn send_if_changed(&mut self, address: IpAddr, announcement: Announcement) {
        let route = self
            .next_hop(address)
            .ok()
            .filter(|_| announcement != Announcement::Withdrawn)
            .map(|hop| (announcement, hop));
        let before = match route {
            Some(route) => self.sent.insert(address, route),
            None => self.sent.remove(&address),
        };
        if route == before && !(self.needs_refresh && route.is_some()) {
            return;
        }
        // A withdrawal has no next hop.
        let (announcement, next_hop) = route.unwrap_or((Announcement::Withdrawn, address));
        let has_four_byte_asns = self.machine.negotiated().is_some_and(|agreed| agreed.four_octet_as);
        match updates::build(&self.settings, (address, next_hop), announcement, has_four_byte_asns) {
            Ok(update) => self.send(&Message::Update(update)),
            Err(error) => self.ended = Some(Problem::CannotConnect(format!("cannot announce {address}: {error}"))),
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        [self.hold_expires_at, self.keepalive_at, self.message_due_at].into_iter().flatten().min()
    }
}
