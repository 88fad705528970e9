//! This node's part in the election on one interface.

use std::{future::pending, time::Duration};

use lb_core::model::AddressOwner;
use lb_floating::{
    AddressState,
    election::{Election, Event, Mac, Peer, Peers},
};
use tokio::time::Instant;

use super::{
    frames::{Incoming, Outgoing},
    second::SecondAddress,
    shared_address_problem,
    socket::LanSocket,
};
use crate::{
    config::FloatingConfig,
    floating::presence::{Place, Presence},
    sys::{address::Lan, network},
};

/// The questions that wait for a holder which is finding out whether it has been replaced.
#[derive(Default)]
pub struct Askers(Vec<Peer>);

impl Askers {
    const LIMIT: usize = 64;

    pub fn push(&mut self, asker: Peer) {
        if self.0.len() < Self::LIMIT && !self.0.contains(&asker) {
            self.0.push(asker);
        }
    }

    fn answer(&mut self, election: &Election, socket: &LanSocket) {
        if election.is_checking() {
            return;
        }
        for asker in std::mem::take(&mut self.0).into_iter().filter(|_| election.answers()) {
            // If this fails, it asks again.
            let _ = socket.send(Outgoing::Answer(asker));
        }
    }
}

/// However the session ends, dropping it hands the address over.
pub struct ElectionSession {
    pub socket: LanSocket,
    pub election: Election,
    pub started: Instant,
    pub peers: Peers,
    pub second: Option<SecondAddress>,
    askers: Askers,
    presences: Vec<Presence>,
}

impl ElectionSession {
    /// `lans` has the interface of each of the addresses.
    pub fn open(config: &FloatingConfig, lans: Vec<Lan>) -> Result<Self, String> {
        let mut addresses = config.vips.iter().copied().zip(lans);
        let (vip, lan) = addresses.next().ok_or("there is no address to hold")?;
        Ok(Self {
            election: Election::new(lan.mac, Duration::ZERO, fastrand::u64(..)),
            socket: LanSocket::open(vip, lan)?,
            started: Instant::now(),
            peers: Peers::default(),
            second: addresses.next().map(|(vip, lan)| SecondAddress::open(vip, lan)).transpose()?,
            askers: Askers::default(),
            presences: config.ips().into_iter().map(|ip| Presence::new(ip, config)).collect(),
        })
    }

    /// Takes the interfaces as they are now. Returns false if they differ so much that the session must start anew.
    pub fn update_lans(&mut self, lans: Vec<Lan>) -> bool {
        // Without an address the node can no longer ping, and must forget who answered TCP pings.
        let essence = |lan: &Lan| (lan.ifindex, lan.mac, lan.source.is_unspecified());
        let sockets = [&mut self.socket].into_iter().chain(self.second.as_mut().map(|second| &mut second.socket));
        for (socket, lan) in sockets.zip(lans) {
            if essence(&lan) != essence(&socket.lan) {
                return false;
            }
            socket.lan = lan;
        }
        true
    }

    /// Waits for a frame about either address, and handles it.
    pub async fn receive(&mut self) {
        let on_second = async {
            match &self.second {
                Some(second) => second.socket.recv().await,
                None => pending().await,
            }
        };
        tokio::select! {
            message = self.socket.recv() => self.handle_message(message),
            message = on_second => {
                if let Some(second) = &mut self.second {
                    second.handle_message(message, self.election.holds());
                }
            }
        }
    }

    pub fn handle_event(&mut self, event: Event) {
        self.election.handle_event(event, self.started.elapsed());
    }

    fn handle_message(&mut self, message: Incoming) {
        let event = match message {
            Incoming::Answered(mac) => Event::Answered(mac),
            Incoming::Announced(mac) => Event::Announced(mac),
            Incoming::Resigned(mac) => Event::Resigned(mac),
            Incoming::Alive(mac) => Event::Alive(mac),
            Incoming::Witness(mac) => Event::Witness(mac),
            Incoming::Asked { by, asker } => {
                self.peers.record_asker(by);
                self.askers.push(by);
                Event::Asked { by: by.mac, asker }
            }
        };
        self.handle_event(event);
    }

    pub fn answer_askers(&mut self) {
        self.askers.answer(&self.election, &self.socket);
        if let Some(second) = &mut self.second {
            second.askers.answer(&self.election, &second.socket);
        }
    }

    /// Whatever keeps these two from being sent also stops the probe of the same round.
    pub fn ask_witnesses(&mut self) {
        let ifindex = self.socket.lan.ifindex;
        let neighbours =
            || network::neighbours(ifindex).unwrap_or_default().into_iter().map(|(ip, mac)| Peer { mac, ip }).collect();
        for witness in self.peers.witnesses(self.socket.vip.ip(), neighbours, self.started.elapsed()) {
            let _ = self.socket.send(Outgoing::AskWitness(witness));
        }
    }

    pub fn send_tcp_ping(&self, to: Mac) {
        let _ = self.socket.send_tcp_ping(to);
    }

    pub fn send(&mut self, message: Outgoing) {
        let carrier = if matches!(message, Outgoing::Probe(_)) { self.socket.check_carrier() } else { Ok(()) };
        if carrier.and_then(|()| self.socket.send(message)).is_err() {
            self.handle_event(Event::ProbeNotSent);
        }
        if let Some(second) = &self.second {
            second.repeat(message);
        }
    }

    pub fn place_addresses(&mut self, states: &[AddressState]) -> Result<(), String> {
        let peers = [&self.peers].into_iter().chain(self.second.as_ref().map(|second| &second.peers));
        for ((presence, state), peers) in self.presences.iter_mut().zip(states).zip(peers) {
            let place = match self.election.holder().and_then(|mac| peers.address_of(mac)) {
                _ if self.election.holds() => Place::Here,
                Some(ip) => Place::Neighbour { ip, ifindex: self.socket.lan.ifindex },
                None => Place::Unknown,
            };
            presence.set(place, state)?;
        }
        Ok(())
    }

    /// Warns of each address that every node's kernel answers for, and tells the election whether its own is one.
    /// kube-proxy sets up the other nodes as it has this one.
    pub fn check_shared_addresses(&mut self, states: &[AddressState]) -> Vec<String> {
        let (mut warnings, mut kernels_answer) = (Vec::new(), false);
        for state in states.iter().filter(|state| state.other_owner == Some(AddressOwner::Service)) {
            if let Some(problem) = shared_address_problem(state.vip.ip(), &self.socket.lan) {
                kernels_answer |= state.vip == self.socket.vip;
                warnings.push(problem);
            }
        }
        self.handle_event(Event::KernelsAnswer(kernels_answer));
        warnings
    }
}

impl Drop for ElectionSession {
    fn drop(&mut self) {
        // The kernel must not answer for an address that the others are told is free.
        self.presences.clear();
        // If this fails, the others notice the silence.
        if self.election.holds() && !self.election.is_alone() {
            self.send(Outgoing::Resign);
        }
    }
}
