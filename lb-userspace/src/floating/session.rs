//! This node's part in the election on one interface.

use std::{net::SocketAddr, time::Duration};

use lb_core::election::{Election, Event, Mac};
use tokio::time::Instant;

use super::l2::{Incoming, LanSocket, Outgoing, Peer, Peers};
use crate::sys::{
    address::{Lan, VipAddress},
    network,
};

/// An address on the node outlives a killed agent by no more than this.
const ADDRESS_LIFETIME: Duration = Duration::from_secs(2);
/// This many questions wait for a holder that is finding out whether it has been replaced.
const WAITING_ASKERS: usize = 64;
pub const RENEW_INTERVAL: Duration = Duration::from_millis(500);

/// However the session ends, dropping it hands the address over.
pub struct ElectionSession {
    pub socket: LanSocket,
    pub election: Election,
    pub started: Instant,
    pub peers: Peers,
    waiting: Vec<Peer>,
    address: VipAddress,
    /// When the address was last put on the node, while it is there.
    renewed_at: Option<Instant>,
}

impl ElectionSession {
    pub fn open(vip: SocketAddr, lan: Lan) -> Result<Self, String> {
        let election = Election::new(lan.mac, Duration::ZERO, fastrand::u64(..));
        let (socket, address) = (LanSocket::open(vip, lan)?, VipAddress { ip: vip.ip() });
        let (peers, waiting) = (Peers::default(), Vec::new());
        Ok(Self { socket, election, started: Instant::now(), peers, waiting, address, renewed_at: None })
    }

    pub fn handle_event(&mut self, event: Event) {
        self.election.handle_event(event, self.started.elapsed());
    }

    pub fn handle_message(&mut self, message: Incoming) {
        let event = match message {
            Incoming::Answered(mac) => Event::Answered(mac),
            Incoming::Announced(mac) => Event::Announced(mac),
            Incoming::Resigned(mac) => Event::Resigned(mac),
            Incoming::Alive(mac) => Event::Alive(mac),
            Incoming::Witness(mac) => Event::Witness(mac),
            Incoming::Asked { by, is_eligible } => {
                self.peers.record_asker(by);
                if self.waiting.len() < WAITING_ASKERS && !self.waiting.contains(&by) {
                    self.waiting.push(by);
                }
                Event::Asked { by: by.mac, is_eligible }
            }
        };
        self.handle_event(event);
    }

    pub fn answer_askers(&mut self) {
        if self.election.is_checking() {
            return;
        }
        for asker in std::mem::take(&mut self.waiting).into_iter().filter(|_| self.election.answers()) {
            // If this fails, it asks again.
            let _ = self.socket.send(Outgoing::Answer(asker));
        }
    }

    /// Whatever keeps these two from being sent also stops the probe of the same round.
    pub fn ask_witnesses(&mut self) {
        for witness in self.peers.witnesses(self.address.ip, &self.socket.lan) {
            let _ = self.socket.send(Outgoing::AskWitness(witness));
        }
    }

    pub fn knock(&self, to: Mac) {
        let _ = self.socket.knock(to);
    }

    pub fn send(&mut self, message: Outgoing) {
        let carrier = if matches!(message, Outgoing::Probe { .. }) { self.socket.check_carrier() } else { Ok(()) };
        if carrier.and_then(|()| self.socket.send(message)).is_err() {
            self.handle_event(Event::ProbeNotSent);
        }
    }

    /// No probe finds an address that is on this node.
    pub fn check_address_is_free(&self) -> Result<(), String> {
        if self.renewed_at.is_none() && network::is_local(self.address.ip).is_ok_and(|is_local| is_local) {
            return Err("another program has put the address on this node".into());
        }
        Ok(())
    }

    pub fn set_address_on_node(&mut self, wanted: bool) -> Result<(), String> {
        let ip = self.address.ip;
        if wanted && self.renewed_at.is_none_or(|at| at.elapsed() >= RENEW_INTERVAL / 2) {
            let failed = |error| format!("cannot put {ip} on the node, which needs the capability NET_ADMIN: {error}");
            self.address.add(Some(ADDRESS_LIFETIME)).map_err(failed)?;
            self.renewed_at = Some(Instant::now());
        } else if !wanted && self.renewed_at.take().is_some() {
            self.address.remove().map_err(|error| format!("cannot take {ip} off the node: {error}"))?;
        }
        Ok(())
    }
}

impl Drop for ElectionSession {
    fn drop(&mut self) {
        // If these fail, the address expires and the others notice the silence.
        let _ = self.set_address_on_node(false);
        if self.election.holds() && !self.election.is_alone() {
            let _ = self.socket.send(Outgoing::Resign);
        }
    }
}
