//! Why a session is not up, with the likely cause.

use std::{fmt, net::IpAddr};

use rustbgpd_wire::{
    NotificationCode, NotificationMessage,
    notification::{self, cease_subcode, open_subcode},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Problem {
    /// The text says what kept this node from even trying.
    CannotConnect(String),
    /// A router drops a SYN whose MD5 signature is wrong, missing or unexpected, and says nothing.
    NoAnswer {
        has_password: bool,
    },
    NotAdjacent,
    Refused,
    ClosedBeforeOpen,
    Closed,
    Silent,
    WrongPeerAsn {
        expected: u32,
        found: u32,
    },
    OwnAsnRejected(u32),
    HoldTimeRejected(u16),
    /// The router sent this notification.
    Notified {
        code: u8,
        subcode: u8,
    },
    /// The text says what was wrong with the router's message.
    BadMessage(String),
    /// The session is up, and cannot carry this address.
    FamilyNotTaken(IpAddr),
    NoNextHop(IpAddr),
}

impl Problem {
    pub(super) fn of_notification(message: &NotificationMessage, own_asn: u32, hold_time: u16) -> Self {
        match (message.code, message.subcode) {
            (NotificationCode::OpenMessage, open_subcode::BAD_PEER_AS) => Self::OwnAsnRejected(own_asn),
            (NotificationCode::OpenMessage, open_subcode::UNACCEPTABLE_HOLD_TIME) => Self::HoldTimeRejected(hold_time),
            (code, subcode) => Self::Notified { code: code.as_u8(), subcode },
        }
    }

    /// After an error, a router turns connections away for a while. That says less than the error did.
    pub(super) fn may_be_aftermath(&self) -> bool {
        matches!(self, Self::Refused | Self::ClosedBeforeOpen)
    }
}

fn family(ip: IpAddr) -> &'static str {
    if ip.is_ipv4() { "IPv4" } else { "IPv6" }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const STRANGER: &str = "it may not know this node's address as a neighbour, or have a session from it already";
        match *self {
            Self::CannotConnect(ref why) => f.write_str(why),
            Self::NoAnswer { has_password: true } => {
                f.write_str("no answer: the password probably differs from the router's, or the router is unreachable")
            }
            Self::NoAnswer { has_password: false } => {
                f.write_str("no answer: the router may expect a password, given with password-file, or be unreachable")
            }
            Self::NotAdjacent => f.write_str("no answer: the router is behind a gateway, so add multihop to the peer"),
            Self::Refused => f.write_str("the connection is refused: no BGP speaker listens there for this node"),
            Self::ClosedBeforeOpen => write!(f, "the router closed the connection at once: {STRANGER}"),
            Self::Closed => f.write_str("the router closed the connection"),
            Self::Silent => f.write_str("no whole message came from the router within the hold time"),
            Self::WrongPeerAsn { expected, found } => {
                write!(f, "the router is in AS {found}, but --bgp-peer says asn={expected}")
            }
            Self::OwnAsnRejected(asn) => write!(f, "the router expects another AS number than --bgp-asn {asn}"),
            Self::HoldTimeRejected(seconds) => write!(f, "the router does not accept a hold time of {seconds} s"),
            Self::Notified { code, subcode } => {
                let code = NotificationCode::from_u8(code);
                write!(f, "the router ended the session: {code}, {}", notification::description(code, subcode))?;
                match (code, subcode) {
                    (NotificationCode::OpenMessage, open_subcode::BAD_BGP_IDENTIFIER) => {
                        f.write_str("; give each node a --bgp-router-id of its own")
                    }
                    (NotificationCode::OpenMessage, open_subcode::UNSUPPORTED_CAPABILITY) => {
                        f.write_str("; it may not have the VIP's family enabled for this neighbour")
                    }
                    (
                        NotificationCode::Cease,
                        cease_subcode::CONNECTION_REJECTED | cease_subcode::CONNECTION_COLLISION_RESOLUTION,
                    ) => write!(f, "; {STRANGER}"),
                    _ => Ok(()),
                }
            }
            Self::BadMessage(ref why) => write!(f, "the router sent a message that cannot be accepted: {why}"),
            Self::FamilyNotTaken(ip) => write!(f, "the router takes no {} routes on this session", family(ip)),
            Self::NoNextHop(ip) => write!(f, "the session's interface has no {} address for a next hop", family(ip)),
        }
    }
}
