//! The interceptor decides whether connections to the cluster's existing endpoint go straight to the backends.
//!
//! The endpoint works without us, so in any doubt it is left alone. The connect hook or netfilter carries the decisions
//! out, and says whether that works.

mod adoption;
mod certificates;
mod event;
mod give_back;
mod status;
#[cfg(test)]
mod tests;
mod verdict;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use lb_common::{MAX_ENDPOINTS, MAX_VIPS, Tier};

use self::{
    adoption::Adoption,
    certificates::{Balancer, Certificates},
    give_back::GiveBack,
    verdict::Verdict,
};
use crate::model::{BackendReason, HookState, Interception, PlanEntry, Time};

pub use self::{
    event::{Action, Certificate, Connection, Event, Evidence, Handshake, Lookup, Progress},
    status::{EndpointStatus, Reason},
};

const AUTO: &str = "auto";

pub struct Interceptor {
    /// The values of `--intercept` come first, and then what `auto` has found by evidence.
    endpoints: Vec<TrackedEndpoint>,
    evidence: Evidence,
    /// These are the node-local VIPs.
    vips: Vec<SocketAddr>,
    plan: Vec<PlanEntry>,
    own_apiserver: Option<SocketAddr>,
    /// Another program has put these of the endpoints' addresses on this node.
    served_here: BTreeSet<IpAddr>,
    dead_after: Duration,
    interceptions: Vec<Interception>,
    /// This is the last decision for each address, at first an earlier agent's. It stands while the next is pending.
    decided: Vec<Interception>,
    hooks: BTreeMap<SocketAddr, HookState>,
    adoptions: BTreeMap<SocketAddr, Adoption>,
    give_backs: BTreeMap<SocketAddr, GiveBack>,
    actions: Vec<Action>,
    rng: fastrand::Rng,
}

struct TrackedEndpoint {
    /// This is None for one that was found by evidence.
    given: Option<String>,
    lookup: Lookup,
    certificates: Certificates,
}

impl TrackedEndpoint {
    fn addresses(&self) -> &[SocketAddr] {
        if let Lookup::Found { addresses, .. } = &self.lookup { addresses } else { &[] }
    }

    fn is_named(&self) -> bool {
        matches!(self.lookup, Lookup::Found { is_named: true, .. })
    }
}

impl Interceptor {
    pub fn new(given: Vec<String>, vips: Vec<SocketAddr>, dead_after: Duration, seed: u64) -> Self {
        let endpoint = |given| TrackedEndpoint {
            given: Some(given),
            lookup: Lookup::Pending,
            certificates: Certificates::default(),
        };
        Self {
            endpoints: given.into_iter().map(endpoint).collect(),
            evidence: Evidence::default(),
            vips,
            plan: Vec::new(),
            own_apiserver: None,
            served_here: BTreeSet::new(),
            dead_after,
            interceptions: Vec::new(),
            decided: Vec::new(),
            hooks: BTreeMap::new(),
            adoptions: BTreeMap::new(),
            give_backs: BTreeMap::new(),
            actions: Vec::new(),
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    /// What an earlier agent left in the hook stays there until this one knows better.
    pub fn inherit(&mut self, pinned: Vec<Interception>) {
        let moved = pinned.iter().filter(|interception| interception.has_moved);
        self.adoptions.extend(moved.map(|interception| (interception.address, Adoption::finished())));
        self.decided = pinned;
    }

    pub fn set_plan(&mut self, plan: &[PlanEntry], own_apiserver: Option<SocketAddr>) {
        (self.plan, self.own_apiserver) = (plan.into(), own_apiserver);
    }

    pub fn set_vips(&mut self, vips: Vec<SocketAddr>) {
        self.vips = vips;
    }

    pub fn set_evidence(&mut self, mut evidence: Evidence) {
        let given = || self.endpoints.iter().filter(|endpoint| endpoint.given.is_some());
        let is_auto = given().any(|endpoint| endpoint.given.as_deref() == Some(AUTO));
        evidence.found.retain(|address, _| is_auto && !given().any(|endpoint| endpoint.addresses().contains(address)));
        let lookup = |(&address, host): (&SocketAddr, &Option<String>)| {
            Some(Lookup::Found { host: host.clone()?, port: address.port(), addresses: vec![address], is_named: false })
        };
        let mut lookups: Vec<_> = evidence.found.iter().filter_map(lookup).collect();
        self.endpoints.retain(|known| known.given.is_some() || lookups.contains(&known.lookup));
        lookups.retain(|lookup| self.endpoints.iter().all(|known| known.lookup != *lookup));
        self.endpoints.extend(lookups.into_iter().map(|lookup| TrackedEndpoint {
            given: None,
            lookup,
            certificates: Certificates::default(),
        }));
        self.evidence = evidence;
    }

    pub fn set_served_here(&mut self, addresses: BTreeSet<IpAddr>) {
        self.served_here = addresses;
    }

    pub fn set_dead_after(&mut self, dead_after: Duration) {
        self.dead_after = dead_after;
    }

    pub fn set_hooks(&mut self, hooks: BTreeMap<SocketAddr, HookState>) {
        self.hooks = hooks;
    }

    /// Every address that an endpoint is known to have, in the order in which they were given.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        let mut all = Vec::new();
        for &address in self.endpoints.iter().flat_map(TrackedEndpoint::addresses).chain(self.evidence.found.keys()) {
            if !all.contains(&address) {
                all.push(address);
            }
        }
        all
    }

    pub fn interceptions(&self) -> &[Interception] {
        &self.interceptions
    }

    pub fn handle_event(&mut self, event: Event, now: Time) {
        match event {
            Event::LookedUp { endpoint, lookup } => {
                let Some(endpoint) = self.endpoints.get_mut(endpoint) else { return };
                if host_of(&endpoint.lookup) != host_of(&lookup) {
                    endpoint.certificates = Certificates::default();
                }
                endpoint.lookup = lookup;
            }
            Event::HandshakeEnded { host, server, result } => {
                for TrackedEndpoint { certificates, .. } in
                    self.endpoints.iter_mut().filter(|known| host_of(&known.lookup) == Some(&host))
                {
                    certificates.record(server, result.clone(), &mut self.rng, now);
                    certificates
                        .match_with(self.plan.iter().filter(|entry| entry.weight > 0).map(|entry| entry.address));
                }
            }
            Event::CertificateChanged(backend) => {
                self.endpoints.iter_mut().for_each(|endpoint| endpoint.certificates.forget(backend));
            }
            Event::Listed { address, connections } => {
                // A client of an endpoint that terminates TLS might not get a new connection through the hook.
                let passes_tls = self.having(address).all(|e| e.certificates.balancer(address) == Balancer::PassesTls);
                let is_in_force = self.hooks.get(&address) == Some(&HookState::Proven)
                    && matches!(self.verdict(address), Verdict::Intercept(_));
                let Some(adoption) = self.adoptions.get_mut(&address) else { return };
                let clients = adoption.handle_list(connections.as_deref().filter(|_| is_in_force), passes_tls, now);
                self.actions.extend((!clients.is_empty()).then_some(Action::Move { address, clients }));
            }
            Event::EndpointProbed { address, has_passed } => {
                let Some(give_back) = self.give_backs.get_mut(&address) else { return };
                self.actions.extend(give_back.handle_probe(address, has_passed, &self.plan, self.dead_after, now));
            }
        }
    }

    fn having(&self, address: SocketAddr) -> impl Iterator<Item = &TrackedEndpoint> {
        self.endpoints.iter().filter(move |endpoint| endpoint.addresses().contains(&address))
    }

    fn backends(&self, is_wanted: impl Fn(&PlanEntry) -> bool) -> Vec<SocketAddr> {
        self.plan.iter().filter(|entry| entry.weight > 0 && is_wanted(entry)).map(|entry| entry.address).collect()
    }

    /// Each loopback VIP keeps a second place in the hook's plan for its self-test.
    fn capacity(&self) -> usize {
        let taken = 2 * self.vips.iter().filter(|vip| vip.ip().is_loopback()).count();
        MAX_VIPS.saturating_sub(taken).min(MAX_ENDPOINTS)
    }

    /// Returns everything that is due. Call it after each event, and at [`Interceptor::deadline`].
    pub fn poll(&mut self, now: Time) -> Vec<Action> {
        self.start_handshakes(now);
        self.update_interceptions();
        self.poll_give_backs(now);
        for Interception { address, has_moved, .. } in &mut self.interceptions {
            let adoption = self.adoptions.entry(*address).or_default();
            match self.hooks.get(address) {
                Some(HookState::Proven) if adoption.poll(&mut self.rng, now) => {
                    self.actions.push(Action::ListConnections { address: *address });
                }
                Some(HookState::Unavailable(_)) => *adoption = Adoption::default(),
                _ => {}
            }
            *has_moved = adoption.is_finished;
        }
        std::mem::take(&mut self.actions)
    }

    fn poll_give_backs(&mut self, now: Time) {
        // A VIP leads to the same backends, and its clients are the pool's to move.
        let addresses: Vec<_> = self.addresses().into_iter().filter(|address| !self.vips.contains(address)).collect();
        self.give_backs.retain(|address, _| addresses.contains(address));
        for address in addresses {
            self.actions.extend(self.give_backs.entry(address).or_default().poll(address, &self.plan, now));
        }
    }

    fn start_handshakes(&mut self, now: Time) {
        for index in 0..self.endpoints.len() {
            let addresses = self.endpoints[index].addresses().to_vec();
            let mut wanted = addresses.clone();
            wanted.retain(|&address| self.obstacle(address).is_none());
            // The endpoint may lead to a backend that we spare, and its certificate must be known as a backend's.
            let working = self.backends(PlanEntry::works);
            if !wanted.is_empty() {
                wanted.extend(&working);
            }
            let TrackedEndpoint { lookup, certificates, .. } = &mut self.endpoints[index];
            let Some(host) = host_of(lookup) else { continue };
            // A backend that has been down may return with another certificate.
            let is_up = |server| self.plan.iter().any(|entry| entry.address == server && !entry.state.is_down());
            let due = certificates.poll(&wanted, |server| addresses.contains(&server) || is_up(server), now);
            let handshake = |server| {
                let others = || working.iter().copied().filter(|&backend| backend != server).collect();
                let backends = addresses.contains(&server).then(others);
                Action::Handshake { host: host.clone(), server, backends }
            };
            self.actions.extend(due.into_iter().map(handshake));
        }
    }

    fn update_interceptions(&mut self) {
        let (addresses, before) = (self.addresses(), std::mem::take(&mut self.decided));
        for &address in &addresses {
            let decision = match self.verdict(address) {
                Verdict::Intercept(backends) => {
                    Some(Interception { address, backends, has_moved: false, outlives_agent: false })
                }
                Verdict::Pending => before.iter().find(|old| old.address == address).cloned(),
                Verdict::Leave(_) => None,
            };
            self.decided.extend(decision);
        }
        // A name that has not been resolved yet may be the one that an earlier agent intercepted. For `auto`, the evidence
        // says how long such an address is kept.
        let is_unresolved = |it: &TrackedEndpoint| host_of(&it.lookup).is_none() && it.given.as_deref() != Some(AUTO);
        if self.endpoints.iter().any(is_unresolved) {
            self.decided.extend(before.into_iter().filter(|old| !addresses.contains(&old.address)));
        }
        let (mut next, usable) = (self.decided.clone(), self.backends(may_be_ready));
        for interception in &mut next {
            interception.backends.retain(|backend| usable.contains(backend));
        }
        next.retain(|interception| !interception.backends.is_empty());
        next.truncate(self.capacity());
        // Connections that are made while an address is left alone are older than the hook that returns.
        self.adoptions.retain(|address, _| next.iter().any(|interception| interception.address == *address));
        self.interceptions = next;
    }

    pub fn deadline(&self, now: Time) -> Option<Time> {
        let handshakes = self.endpoints.iter().filter_map(|endpoint| endpoint.certificates.deadline(now));
        let moves = self.adoptions.values().filter_map(|adoption| adoption.mover.deadline());
        let give_backs = self.give_backs.values().filter_map(GiveBack::deadline);
        handshakes.chain(moves.chain(give_backs).filter(|&at| at > now)).min()
    }

    /// Pairs each endpoint's address with the backends whose certificates do not name that endpoint.
    pub fn unfit_backends(&self) -> Vec<(SocketAddr, SocketAddr)> {
        let mut pairs = Vec::new();
        for endpoint in &self.endpoints {
            let is_unfit =
                |backend| endpoint.certificates.certificate(backend).is_some_and(|shown| !shown.names_endpoint);
            for entry in self.plan.iter().filter(|entry| is_unfit(entry.address)) {
                pairs.extend(endpoint.addresses().iter().map(|&address| (address, entry.address)));
            }
        }
        pairs
    }

    /// These are intercepted, although nothing shows that they are endpoints.
    pub fn silent_endpoints(&self) -> impl Iterator<Item = SocketAddr> {
        let is_silent = |&address: &SocketAddr| {
            self.having(address).any(|it| it.certificates.balancer(address) == Balancer::Silent)
        };
        self.interceptions.iter().map(|each| each.address).filter(is_silent)
    }
}

/// A backend that is only suspected still counts, or a lossy link would send connections back to the endpoint.
fn is_ready(entry: &PlanEntry) -> bool {
    entry.takes_clients()
        || (entry.works() && matches!(entry.reason, Some(BackendReason::Inherited | BackendReason::FormerSeed)))
}

fn is_unprobed(entry: &PlanEntry) -> bool {
    entry.tier == Tier::LastResort && !entry.state.is_down()
}

fn may_be_ready(entry: &PlanEntry) -> bool {
    is_ready(entry) || is_unprobed(entry)
}

fn host_of(lookup: &Lookup) -> Option<&String> {
    if let Lookup::Found { host, .. } = lookup { Some(host) } else { None }
}
