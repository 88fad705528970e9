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
};
use crate::model::{BackendReason, Dataplane, EndpointState, HookState, Interception, PlanEntry, Time};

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

enum Verdict {
    /// An answer that would decide it is on its way.
    Pending,
    Intercept(Vec<SocketAddr>),
    Leave(Reason),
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

    fn is_one_of_several_apiservers(&self, address: SocketAddr) -> bool {
        self.plan.len() > 1
            && self.plan.iter().any(|entry| entry.address == address)
            && self.evidence.only_listed != Some(address)
    }

    /// A connection straight to an apiserver may be left from an earlier hook, so kubelet's word needs a second.
    fn is_named(&self, address: SocketAddr) -> bool {
        self.having(address).any(|endpoint| {
            endpoint.is_named() || (endpoint.given.is_some() && self.evidence.kubelet_dials == [address].into())
        })
    }

    /// Why an address is left alone, whatever the certificates say.
    fn obstacle(&self, address: SocketAddr) -> Option<Reason> {
        if self.vips.contains(&address) {
            Some(Reason::Vip)
        } else if address.ip().is_loopback() && self.evidence.is_control_plane {
            Some(Reason::LoopbackOfControlPlane)
        } else if self.own_apiserver == Some(address) {
            // An apiserver that binds only this address calls itself there, and that must never reach a peer.
            Some(Reason::OwnApiserver)
        } else if self.served_here.contains(&address.ip()) && !address.ip().is_loopback() {
            Some(Reason::ServedHere)
        } else if self.is_one_of_several_apiservers(address) && !self.is_named(address) {
            Some(Reason::OneOfSeveral)
        } else if self.addresses().iter().skip(self.capacity()).any(|&late| late == address) {
            Some(Reason::TooMany { limit: self.capacity() })
        } else {
            let candidates = self.backends(may_be_ready);
            if candidates.is_empty() {
                return Some(Reason::NoReadyBackend);
            }
            let can_forward = candidates.into_iter().any(|backend| Dataplane::Socket.can_forward(address, backend));
            (!can_forward).then_some(Reason::NoBackendOfFamily)
        }
    }

    /// The hook cannot tell which name was dialled, so every endpoint that has the address must allow it.
    fn verdict(&self, address: SocketAddr) -> Verdict {
        if let Some(reason) = self.obstacle(address) {
            return Verdict::Leave(reason);
        }
        let mut backends =
            self.backends(|entry| is_ready(entry) && Dataplane::Socket.can_forward(address, entry.address));
        // Where the apiservers advertise their balancer, that is no place to send its own clients.
        if self.evidence.only_listed == Some(address) && backends.iter().any(|&other| other != address) {
            backends.retain(|&other| other != address);
        }
        if self.having(address).next().is_none() {
            return Verdict::Pending;
        }
        for TrackedEndpoint { lookup, certificates, .. } in self.having(address) {
            let awaited = self.backends(|entry| entry.works() || is_unprobed(entry));
            let are_all_checked = awaited.into_iter().all(|backend| certificates.is_checked(backend));
            let has_read_any = backends.iter().any(|&backend| certificates.certificate(backend).is_some());
            backends.retain(|&backend| certificates.certificate(backend).is_some_and(|shown| shown.names_endpoint));
            let is_supervisor = certificates.certificate(address).is_some_and(|shown| shown.is_of_supervisor);
            let reason = match certificates.balancer(address) {
                Balancer::Unchecked => return Verdict::Pending,
                // A port of loopback that nothing has yet may be meant for this node's own apiserver.
                Balancer::Silent
                    if address.ip().is_loopback() && !self.interceptions.iter().any(|each| each.address == address) =>
                {
                    return Verdict::Leave(Reason::NeverAnswered);
                }
                Balancer::RoutesByName(name) => return Verdict::Leave(Reason::RoutesByName(name)),
                _ if is_supervisor && self.is_one_of_several_apiservers(address) => {
                    return Verdict::Leave(Reason::Supervisor);
                }
                Balancer::TerminatesTls if has_read_any => Reason::TerminatesTls,
                _ if !backends.is_empty() => continue,
                _ if !has_read_any => Reason::NoCertificate,
                _ => Reason::NotNamed { host: host_of(lookup).cloned().unwrap_or_default() },
            };
            return if are_all_checked { Verdict::Leave(reason) } else { Verdict::Pending };
        }
        Verdict::Intercept(backends)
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

    /// Whether `auto` has found its endpoint by evidence, while `cluster-info` is missing or names one apiserver.
    fn is_superseded(&self, endpoint: &TrackedEndpoint) -> bool {
        let is_no_endpoint =
            |&address: &SocketAddr| self.is_one_of_several_apiservers(address) && !self.is_named(address);
        endpoint.given.as_deref() == Some(AUTO)
            && !self.evidence.found.is_empty()
            && endpoint.addresses().iter().all(is_no_endpoint)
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

    pub fn status(&self) -> Vec<EndpointStatus> {
        let mut rows = Vec::new();
        for TrackedEndpoint { given, lookup, .. } in self.endpoints.iter().filter(|it| !self.is_superseded(it)) {
            let (state, reason) = match lookup {
                Lookup::Pending => (EndpointState::Unproven, None),
                Lookup::Failed(why) => (EndpointState::Untouched, Some(Reason::NotFound(why.clone()))),
                Lookup::Found { host, port, addresses, .. } => {
                    let endpoint =
                        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
                    rows.extend(addresses.iter().map(|&address| self.status_of(endpoint.clone(), address)));
                    continue;
                }
            };
            rows.push(EndpointStatus {
                endpoint: given.clone().unwrap_or_default(),
                address: None,
                state,
                reason,
                older_connections: None,
            });
        }
        let inherited =
            self.interceptions.iter().map(|each| each.address).filter(|&address| self.having(address).next().is_none());
        rows.extend(inherited.map(|address| self.status_of(address.to_string(), address)));
        rows
    }

    fn status_of(&self, endpoint: String, address: SocketAddr) -> EndpointStatus {
        let (state, reason) = match (self.verdict(address), self.hooks.get(&address)) {
            (
                Verdict::Leave(
                    reason @ (Reason::Vip | Reason::OwnApiserver | Reason::LoopbackOfControlPlane | Reason::ServedHere),
                ),
                _,
            ) => (EndpointState::Yielded, Some(reason)),
            (Verdict::Leave(reason), _) => (EndpointState::Untouched, Some(reason)),
            (_, Some(HookState::Unavailable(why))) => (EndpointState::Untouched, Some(Reason::NoHook(why.clone()))),
            (_, Some(HookState::Unattended(why))) => (EndpointState::Unattended, Some(Reason::NoHook(why.clone()))),
            (_, Some(HookState::Proven)) => (EndpointState::Intercepted, None),
            (_, Some(HookState::Unproven) | None) => (EndpointState::Unproven, None),
        };
        let older_connections = self.adoptions.get(&address).and_then(|adoption| adoption.mover.remaining());
        EndpointStatus { endpoint, address: Some(address), state, reason, older_connections }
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
