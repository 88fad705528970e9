//! The floating VIP's part of the released status. How it is forwarded is among the VIPs.

use std::net::{IpAddr, SocketAddr};

use lb_floating::Announcement;
use serde::{Deserialize, Serialize};

use crate::config::{Announce, FloatingConfig};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Floating {
    pub address: SocketAddr,
    /// This is the other family's address, if there is a pair.
    pub second_address: Option<SocketAddr>,
    pub announce: Announce,
    /// This node has it, or announces a route to it.
    pub held: bool,
    /// The MAC address that answers for it.
    pub holder: Option<String>,
    /// That machine's own address on the LAN, if it has been heard to use one.
    pub holder_address: Option<IpAddr>,
    /// This node hears no other machine, so it has the address only for itself.
    pub is_alone: bool,
    pub interface: Option<String>,
    /// Why this node cannot take part.
    pub problem: Option<String>,
    /// With `bgp` and `route`, there is one for each address.
    pub routes: Vec<Route>,
    pub sessions: Vec<BgpSession>,
    /// These are among the status's warnings too.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub address: IpAddr,
    pub state: Announcement,
    pub reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BgpSession {
    pub peer: SocketAddr,
    /// This is the source address that the peer was given, if it was given one.
    pub source: Option<IpAddr>,
    pub asn: u32,
    pub established: bool,
    pub hold_time_seconds: Option<u16>,
    /// The session can announce these addresses.
    pub carries: Vec<IpAddr>,
    /// Why it is down or carries nothing, with the likely cause.
    pub problem: Option<String>,
}

impl BgpSession {
    pub fn name(&self) -> String {
        self.source.map_or(self.peer.to_string(), |source| format!("{} from {source}", self.peer))
    }

    pub fn state(&self) -> &'static str {
        if self.established { "established" } else { "down" }
    }

    pub fn detail(&self) -> String {
        match (&self.problem, self.hold_time_seconds) {
            (Some(problem), _) => problem.clone(),
            (None, Some(seconds)) => format!("AS {}, hold time {seconds} s", self.asn),
            (None, None) => "connecting".into(),
        }
    }
}

impl Floating {
    /// The status of a node that does not yet take part. Returns None if there is no floating VIP.
    pub fn new(config: &FloatingConfig) -> Option<Self> {
        Some(Self {
            address: *config.vips.first()?,
            second_address: config.vips.get(1).copied(),
            announce: config.announce,
            held: false,
            holder: None,
            holder_address: None,
            is_alone: false,
            interface: None,
            problem: None,
            routes: Vec::new(),
            sessions: Vec::new(),
            warnings: Vec::new(),
        })
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        [self.address].into_iter().chain(self.second_address).collect()
    }

    /// A rolling upgrade must not take the next node's route away before this one's is back.
    pub fn is_ready(&self) -> bool {
        self.problem.is_none() && self.routes.iter().all(|route| route.state != Announcement::Withdrawn)
    }

    /// A session that is down may be back before any client has sent a segment, so that does not count.
    pub fn is_held_elsewhere(&self, was_held: bool) -> bool {
        let is_withdrawn = self.announce != Announce::L2 && was_held && self.problem.is_none();
        !self.held && (self.holder.is_some() || is_withdrawn)
    }

    /// Each address, with its state and the detail of that.
    pub fn lines(&self) -> Vec<(SocketAddr, String, String)> {
        let line = |address: SocketAddr| match self.routes.iter().find(|route| route.address == address.ip()) {
            Some(Route { state, reason, .. }) => {
                let how = if self.announce == Announce::Bgp {
                    "by BGP"
                } else {
                    "in the routing table; whether a speaker exports that is not known"
                };
                (address, state.to_string(), reason.clone().unwrap_or(how.into()))
            }
            None => (address, if self.held { "held" } else { "standby" }.into(), self.holder_detail()),
        };
        self.addresses().into_iter().map(line).collect()
    }

    pub fn holder_detail(&self) -> String {
        match (&self.problem, &self.interface, &self.holder) {
            (Some(problem), ..) => problem.clone(),
            (_, Some(interface), _) if self.is_alone => {
                format!("on {interface}, unannounced until another machine is heard")
            }
            (_, Some(interface), _) if self.held => format!("on {interface}"),
            (_, _, Some(mac)) => match self.holder_address {
                Some(address) => format!("{address} ({mac}) has it"),
                None => format!("{mac} has it"),
            },
            _ => "nobody answers for it".into(),
        }
    }

    /// The same, and a line for each BGP session, as `lbctl watch` shows them.
    pub fn changes(&self) -> Vec<(&'static str, SocketAddr, String, String)> {
        let addresses = self.lines().into_iter().map(|(address, state, detail)| ("floating", address, state, detail));
        addresses
            .chain(self.sessions.iter().map(|each| ("peer", each.peer, each.state().into(), each.detail())))
            .collect()
    }
}
