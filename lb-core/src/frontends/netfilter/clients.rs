//! The addresses of the Service's clients, and whether each is masqueraded on its way to a backend.
//!
//! A connection that we steer skips kube-proxy's rules, so we must masquerade exactly those that kube-proxy would.
//! Too little leaves a pod without an answer, and too much takes it through a firewall that bars pods.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use crate::model::Time;

/// A node has a few hundred pods at most. Clients beyond this are left to kube-proxy.
const MOST_CLIENTS: usize = 1024;
const MEMORY: Duration = Duration::from_secs(600);
/// Asking kube-proxy's rules holds up everything else that the dataplane does.
const MOST_TRIALS: usize = 64;
const TRIAL_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Clients(BTreeMap<IpAddr, Client>);

struct Client {
    /// This is None until a connection or a probe has shown it.
    is_masqueraded: Option<bool>,
    seen_at: Time,
    may_try_at: Time,
}

impl Clients {
    /// Returns true if the address is new.
    pub fn record(&mut self, ip: IpAddr, is_masqueraded: Option<bool>, now: Time) -> bool {
        if let Some(client) = self.0.get_mut(&ip) {
            (client.is_masqueraded, client.seen_at) = (is_masqueraded.or(client.is_masqueraded), now);
            return false;
        }
        self.0.retain(|_, client| now < client.seen_at + MEMORY);
        self.0.len() < MOST_CLIENTS
            && self.0.insert(ip, Client { is_masqueraded, seen_at: now, may_try_at: now }).is_none()
    }

    /// The clients for which kube-proxy's rules should be asked now.
    pub fn start_trials(&mut self, now: Time) -> Vec<IpAddr> {
        let due = self.0.iter_mut().filter(|(_, client)| client.is_masqueraded.is_none() && client.may_try_at <= now);
        let start = |(&ip, client): (_, &mut Client)| {
            client.may_try_at = now + TRIAL_INTERVAL;
            ip
        };
        due.take(MOST_TRIALS).map(start).collect()
    }

    /// The clients that can be steered, and whether each is masqueraded.
    pub fn known(&self) -> BTreeMap<IpAddr, bool> {
        self.0.iter().filter_map(|(&ip, client)| Some((ip, client.is_masqueraded?))).collect()
    }
}
