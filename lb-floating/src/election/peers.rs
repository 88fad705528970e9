//! The LAN's other machines: which of them to ask as witnesses, and the address behind a MAC address.

use std::{collections::VecDeque, net::IpAddr, time::Duration};

use lb_core::model::Time;

use super::Mac;

/// This many of those that have asked for the address are witnesses, and as many of the kernel's neighbours.
const WITNESSES: usize = 4;
const REMEMBERED_ASKERS: usize = 64;
const NEIGHBOURS_LIFE: Duration = Duration::from_secs(2);

/// A machine on the LAN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub mac: Mac,
    /// This is unspecified if it has no address there, or does not say.
    pub ip: IpAddr,
}

#[derive(Default)]
pub struct Peers {
    /// The latest comes first. The other agents are always among them.
    askers: VecDeque<Peer>,
    neighbours: Option<(Time, Vec<Peer>)>,
}

impl Peers {
    pub fn record_asker(&mut self, asker: Peer) {
        if !asker.ip.is_unspecified() {
            self.askers.retain(|known| known.mac != asker.mac);
            self.askers.push_front(asker);
            self.askers.truncate(REMEMBERED_ASKERS);
        }
    }

    pub fn address_of(&self, mac: Mac) -> Option<IpAddr> {
        self.askers.iter().find(|known| known.mac == mac).map(|known| known.ip)
    }

    /// The kernel's table is read only while witnesses are needed.
    pub fn witnesses(&mut self, vip: IpAddr, read_neighbours: impl FnOnce() -> Vec<Peer>, now: Time) -> Vec<Peer> {
        self.neighbours.take_if(|(read_at, _)| *read_at + NEIGHBOURS_LIFE <= now);
        let is_usable = |peer: &Peer| peer.ip.is_ipv4() == vip.is_ipv4() && peer.ip != vip;
        let (_, neighbours) =
            self.neighbours.get_or_insert_with(|| (now, read_neighbours().into_iter().filter(is_usable).collect()));
        let mut witnesses = Vec::from_iter(self.askers.iter().copied().take(WITNESSES));
        for &neighbour in neighbours.iter() {
            if witnesses.len() < 2 * WITNESSES && witnesses.iter().all(|known| known.mac != neighbour.mac) {
                witnesses.push(neighbour);
            }
        }
        witnesses
    }
}
