//! This node's part in the election on one interface.

use std::{net::IpAddr, time::Duration};

use lb_core::election::{Election, Event};
use tokio::time::Instant;

use super::l2::{Incoming, LanSocket, Outgoing};
use crate::sys::{
    address::{Lan, VipAddress},
    network,
};

/// An address on the node outlives a killed agent by no more than this.
const ADDRESS_LIFETIME: Duration = Duration::from_secs(2);
pub const RENEW_INTERVAL: Duration = Duration::from_millis(500);

/// However the session ends, dropping it hands the address over.
pub struct ElectionSession {
    pub socket: LanSocket,
    pub election: Election,
    pub started: Instant,
    address: VipAddress,
    /// When the address was last put on the node, while it is there.
    renewed_at: Option<Instant>,
}

impl ElectionSession {
    pub fn open(ip: IpAddr, lan: Lan) -> Result<Self, String> {
        let election = Election::new(lan.mac, Duration::ZERO, fastrand::u64(..));
        let socket = LanSocket::open(ip, lan)?;
        Ok(Self { socket, election, started: Instant::now(), address: VipAddress { ip }, renewed_at: None })
    }

    pub fn handle_event(&mut self, event: Event) {
        self.election.handle_event(event, self.started.elapsed());
    }

    pub fn handle_message(&mut self, message: Incoming) {
        match message {
            Incoming::Held(mac) => self.handle_event(Event::Held(mac)),
            Incoming::Resigned => self.handle_event(Event::Resigned),
            // If this fails, the client asks again.
            Incoming::Asked(mac, asker) if self.election.holds() => {
                drop(self.socket.send(Outgoing::Answer(mac, asker)))
            }
            Incoming::Asked(..) => {}
        }
    }

    pub fn send(&mut self, message: Outgoing) {
        let carrier = if matches!(message, Outgoing::Probe) { self.socket.check_carrier() } else { Ok(()) };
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
        if self.election.holds() {
            let _ = self.socket.send(Outgoing::Resign);
        }
    }
}
