//! The second address of a pair. It has no election of its own, and follows the first.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use lb_floating::election::{Mac, Peers, format_mac};

use super::{
    frames::{Incoming, Outgoing},
    session::Askers,
    socket::LanSocket,
};
use crate::sys::address::Lan;

/// A rival for both addresses gives way sooner than this.
const RIVAL_PATIENCE: Duration = Duration::from_secs(6);
const RIVAL_GONE: Duration = Duration::from_secs(2);

pub struct SecondAddress {
    pub socket: LanSocket,
    pub peers: Peers,
    pub askers: Askers,
    /// Another machine has answered for it while this node held it, from the first of these times to the second.
    rival: Option<(Mac, Instant, Instant)>,
}

impl SecondAddress {
    pub fn open(vip: SocketAddr, lan: Lan) -> Result<Self, String> {
        Ok(Self { socket: LanSocket::open(vip, lan)?, peers: Peers::default(), askers: Askers::default(), rival: None })
    }

    pub fn handle_message(&mut self, message: Incoming, holds: bool) {
        match message {
            Incoming::Asked { by, .. } => {
                self.peers.record_asker(by);
                self.askers.push(by);
            }
            Incoming::Answered(mac) | Incoming::Announced(mac) if holds => {
                let since = self.rival().map_or_else(Instant::now, |(_, since)| since);
                self.rival = Some((mac, since, Instant::now()));
            }
            _ => {}
        }
    }

    /// Sends what the election has sent for the first address. If that fails, so has the first.
    pub fn repeat(&self, message: Outgoing) {
        let _ = self.socket.send(message);
    }

    fn rival(&self) -> Option<(Mac, Instant)> {
        self.rival.filter(|(.., last)| last.elapsed() < RIVAL_GONE).map(|(mac, since, _)| (mac, since))
    }

    pub fn warning(&self) -> Option<String> {
        let (mac, _) = self.rival().filter(|(_, since)| since.elapsed() >= RIVAL_PATIENCE)?;
        let ip = self.socket.vip.ip();
        Some(format!("this node holds {ip}, but {} answers too: take the address off that machine", format_mac(mac)))
    }
}
