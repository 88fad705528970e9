//! The addresses of the Service's clients, and whether each is masqueraded on its way to a backend.
//!
//! A connection that we steer skips kube-proxy's rules, so we must masquerade exactly those that kube-proxy would.
//! Too little leaves a pod without an answer, and too much takes it through a firewall that bars pods.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use crate::model::Time;

/// A node has a few hundred pods at most. Clients beyond this are left to kube-proxy.
const MOST_CLIENTS: usize = 1024;
const MEMORY: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Clients(BTreeMap<IpAddr, Client>);

struct Client {
    /// This is None until a connection or a probe has shown it.
    is_masqueraded: Option<bool>,
    seen_at: Time,
}

impl Clients {
    /// Returns true if the address is new.
    pub fn record(&mut self, ip: IpAddr, is_masqueraded: Option<bool>, now: Time) -> bool {
        if let Some(client) = self.0.get_mut(&ip) {
            *client = Client { is_masqueraded: is_masqueraded.or(client.is_masqueraded), seen_at: now };
            return false;
        }
        self.0.retain(|_, client| now < client.seen_at + MEMORY);
        self.0.len() < MOST_CLIENTS && self.0.insert(ip, Client { is_masqueraded, seen_at: now }).is_none()
    }

    /// The clients for which kube-proxy's rules must be asked.
    pub fn unknown(&self) -> Vec<IpAddr> {
        self.0.iter().filter(|(_, client)| client.is_masqueraded.is_none()).map(|(&ip, _)| ip).collect()
    }

    /// The clients that can be steered, and whether each is masqueraded.
    pub fn known(&self) -> BTreeMap<IpAddr, bool> {
        self.0.iter().filter_map(|(&ip, client)| Some((ip, client.is_masqueraded?))).collect()
    }
}
