use std::time::Duration;

use lb_common::Exchange;

use super::*;
use crate::model::EndpointState;
use crate::{backends::pool::Sample, model::BackendState};

fn at(host: u8) -> SocketAddr {
    ([192, 0, 2, host], 6443).into()
}

const ENDPOINT: u8 = 100;

fn shown(fingerprint: u64, names_endpoint: bool) -> Handshake {
    Handshake::Shown(Certificate {
        fingerprint,
        names_endpoint,
        names_kubernetes_service: false,
        is_of_supervisor: false,
    })
}

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn idle(id: u64) -> Connection {
    let exchange = Exchange::BackendSentLast;
    let sample = Sample { id, backend: at(ENDPOINT), sent: 600, received: 700, unacknowledged: 0, exchange };
    Connection { sample, client: (at(21).ip(), id as u16).into(), progress: Progress::Acknowledged, is_exempt: false }
}

/// A node with two backends, whose endpoint leads to the first, and whose hook works.
struct Harness {
    interceptor: Interceptor,
    now: Time,
    servers: BTreeMap<SocketAddr, Handshake>,
    hook: HookState,
    connections: Vec<Connection>,
    takes_resets: bool,
    moved: Vec<(Time, u64)>,
    endpoint_is_ready: bool,
    /// Each has its time, its backend, and whether it was only for waiting clients.
    given_back: Vec<(Time, SocketAddr, bool)>,
}

impl Harness {
    fn new(seed: u64) -> Self {
        let mut node = Self::before_lookup(seed);
        node.look_up(&[at(ENDPOINT)]);
        node
    }

    fn before_lookup(seed: u64) -> Self {
        let mut interceptor = Interceptor::new(vec!["api".into()], vec![([127, 0, 0, 1], 6443).into()], ms(1000), seed);
        interceptor.set_plan(&[at(11), at(12)].map(PlanEntry::ready), None);
        let servers = [(at(11), shown(1, true)), (at(12), shown(2, true)), (at(ENDPOINT), shown(1, true))].into();
        let (hook, now) = (HookState::Proven, Time::ZERO);
        Self {
            interceptor,
            now,
            servers,
            hook,
            connections: Vec::new(),
            takes_resets: true,
            moved: Vec::new(),
            endpoint_is_ready: true,
            given_back: Vec::new(),
        }
    }

    fn look_up(&mut self, addresses: &[SocketAddr]) {
        self.look_up_as(true, addresses);
    }

    fn look_up_as(&mut self, is_named: bool, addresses: &[SocketAddr]) {
        let lookup = Lookup::Found { host: "api.example".into(), port: 6443, addresses: addresses.into(), is_named };
        self.interceptor.handle_event(Event::LookedUp { endpoint: 0, lookup }, self.now);
    }

    fn run(&mut self, duration: Duration) -> &mut Self {
        let end = self.now + duration;
        loop {
            let actions = self.interceptor.poll(self.now);
            let hooks = self.interceptor.interceptions().iter().map(|each| (each.address, self.hook.clone())).collect();
            if actions.is_empty() && hooks == self.interceptor.hooks {
                self.now = self.interceptor.deadline(self.now).unwrap_or(end).min(end);
                if self.now == end {
                    return self;
                }
            }
            self.interceptor.set_hooks(hooks);
            for action in actions {
                self.perform(action);
            }
        }
    }

    fn perform(&mut self, action: Action) {
        let event = match action {
            Action::ProbeEndpoint { address } => Event::EndpointProbed { address, has_passed: self.endpoint_is_ready },
            Action::GiveBack { backend, only_waiting, .. } => {
                return self.given_back.push((self.now, backend, only_waiting));
            }
            Action::Handshake { host, server, .. } => {
                let result = self.servers.get(&server).cloned().unwrap_or(Handshake::NoAnswer);
                Event::HandshakeEnded { host, server, result }
            }
            Action::ListConnections { address } => {
                Event::Listed { address, connections: Some(self.connections.clone()) }
            }
            Action::Move { clients, .. } => {
                self.moved.extend(clients.iter().map(|client| (self.now, client.port().into())));
                return self.connections.retain(|other| !clients.contains(&other.client) || !self.takes_resets);
            }
        };
        self.interceptor.handle_event(event, self.now);
    }

    fn backends(&self) -> Vec<SocketAddr> {
        self.interceptor.interceptions().iter().flat_map(|each| each.backends.clone()).collect()
    }

    fn reason(&self) -> Option<Reason> {
        self.interceptor.status()[0].reason.clone()
    }
}

#[test]
fn only_ready_backends_whose_certificates_name_the_endpoint_get_its_connections() {
    let mut node = Harness::new(1);
    assert_eq!(node.run(ms(1)).backends(), [at(11), at(12)]);
    node.servers.insert(at(12), shown(3, false));
    node.interceptor.handle_event(Event::CertificateChanged(at(12)), node.now);
    assert_eq!(node.run(ms(1)).backends(), [at(11)]);

    let dead = |host| PlanEntry { state: BackendState::Dead, tier: Tier::LastResort, ..PlanEntry::ready(at(host)) };
    node.interceptor.set_plan(&[dead(11), PlanEntry::ready(at(12))], None);
    assert_eq!(node.run(ms(1)).backends(), []);
    assert_eq!(node.reason(), Some(Reason::NotNamed { host: "api.example".into() }));
    node.interceptor.set_plan(&[dead(11), dead(12)], None);
    assert_eq!(node.run(ms(1)).reason(), Some(Reason::NoReadyBackend));
}

#[test]
fn an_endpoint_with_a_certificate_of_its_own_stays_untouched_while_it_is_down_too() {
    for answer in [shown(9, true), Handshake::Incompatible] {
        let mut node = Harness::new(1);
        node.connections = vec![idle(1)];
        node.servers.insert(at(ENDPOINT), answer);
        assert_eq!(node.run(ms(1)).reason(), Some(Reason::TerminatesTls));
        node.servers.remove(&at(ENDPOINT));
        assert_eq!((node.run(ms(900_000)).backends(), node.moved.len()), (vec![], 0));
    }
}

#[test]
fn an_endpoint_that_never_answered_is_intercepted_and_loses_only_its_stuck_connections() {
    let mut node = Harness::new(1);
    node.connections = vec![idle(1), Connection { progress: Progress::Stuck, ..idle(2) }];
    node.servers.remove(&at(ENDPOINT));
    assert_eq!(node.run(ms(600_000)).backends().len(), 2);
    assert!(matches!(node.moved[..], [(_, 2)]));
    node.servers.insert(at(ENDPOINT), shown(2, true));
    assert!(matches!(node.run(ms(40_000)).moved[..], [(_, 2), (_, 1)]));
}

#[test]
fn some_addresses_are_never_intercepted() {
    let mut node = Harness::new(1);
    node.interceptor.set_plan(&[at(11), at(12)].map(PlanEntry::ready), Some(at(11)));
    for (address, reason) in [
        (([127, 0, 0, 1], 6443).into(), Reason::Vip),
        (([127, 0, 0, 1], 8443).into(), Reason::NeverAnswered),
        (at(11), Reason::OwnApiserver),
    ] {
        node.look_up(&[address]);
        assert_eq!((node.run(ms(1)).backends(), node.reason()), (vec![], Some(reason)));
    }
    node.interceptor.set_evidence(Evidence { is_control_plane: true, ..Evidence::default() });
    node.look_up(&[([127, 0, 0, 1], 6444).into()]);
    assert_eq!(node.run(ms(1)).reason(), Some(Reason::LoopbackOfControlPlane));
    node.look_up(&Vec::from_iter((100..110).map(at)));
    assert_eq!(node.run(ms(1)).interceptor.interceptions().len(), MAX_ENDPOINTS);
    assert_eq!(node.interceptor.status()[9].reason, Some(Reason::TooMany { limit: MAX_ENDPOINTS }));
}

#[test]
fn older_connections_are_moved_once_apart_from_each_other_and_when_quiet() {
    for seed in 0..50 {
        let mut node = Harness::new(seed);
        let mut waiting = idle(3);
        waiting.sample.exchange = Exchange::ClientSentLast;
        node.connections = vec![waiting, Connection { progress: Progress::Sending, ..idle(4) }, idle(1), idle(2)];
        node.hook = HookState::Unproven;
        assert_eq!(node.run(ms(60_000)).moved, []);
        node.hook = HookState::Proven;
        assert_eq!(node.run(ms(1900)).moved, []);
        assert!(matches!(node.run(ms(9000)).moved[..], [(_, 1), (_, 2)]));
        assert_eq!(node.interceptor.status()[0].older_connections, Some(2));
        assert!(matches!(node.run(ms(600_000)).moved[2..], [(_, 3)]));
        node.connections = vec![idle(4)];
        assert!(matches!(node.run(ms(10_000)).moved[3..], [(_, 4)]));
        assert!(node.moved.windows(2).all(|pair| pair[1].0 >= pair[0].0 + ms(250)));
        assert!(node.interceptor.interceptions()[0].has_moved);
    }
}

#[test]
fn a_connection_that_takes_no_reset_is_given_up_and_counted() {
    let mut node = Harness::new(1);
    (node.connections, node.takes_resets) = (vec![idle(1)], false);
    assert_eq!(node.run(ms(600_000)).moved.len(), 3);
    assert_eq!(node.interceptor.status()[0].older_connections, Some(1));
}

#[test]
fn a_restart_keeps_the_hook_and_moves_only_what_the_earlier_agent_had_not() {
    for has_moved in [true, false] {
        let pinned =
            [Interception { address: at(ENDPOINT), backends: vec![at(11), at(12)], has_moved, outlives_agent: false }];
        let mut node = Harness::before_lookup(1);
        node.connections = vec![idle(1)];
        node.interceptor.inherit(pinned.to_vec());
        assert_eq!(node.run(ms(60_000)).interceptor.interceptions(), pinned);
        assert_eq!(node.moved, []);
        node.look_up(&[at(ENDPOINT)]);
        let handshakes = node.interceptor.poll(node.now);
        assert_eq!(node.interceptor.interceptions(), pinned);
        for action in handshakes {
            node.perform(action);
        }
        assert_eq!(node.run(ms(60_000)).moved.len(), usize::from(!has_moved));
    }
}

#[test]
fn a_connection_that_the_hook_let_go_is_found_and_moved() {
    let mut node = Harness::new(1);
    assert!(node.run(ms(20_000)).interceptor.interceptions()[0].has_moved);
    node.connections.push(idle(1));
    assert!(matches!(node.run(ms(35_000)).moved[..], [(_, 1)]));
}

#[test]
fn neither_slow_probes_nor_a_failed_lookup_takes_an_earlier_agents_hook_away() {
    let pinned = [Interception { address: at(99), backends: vec![at(11)], has_moved: true, outlives_agent: false }];
    let unprobed = PlanEntry { state: BackendState::Suspect, tier: Tier::LastResort, ..PlanEntry::ready(at(11)) };
    let mut node = Harness::before_lookup(1);
    node.interceptor.inherit(pinned.to_vec());
    node.interceptor.set_plan(&[unprobed], None);
    let lookup = Lookup::Failed("no such name".into());
    node.interceptor.handle_event(Event::LookedUp { endpoint: 0, lookup }, node.now);
    assert_eq!(node.run(ms(1)).interceptor.interceptions(), pinned);
    let states: Vec<_> = node.interceptor.status().iter().map(|row| (row.address, row.state)).collect();
    assert_eq!(states, [(None, EndpointState::Untouched), (Some(at(99)), EndpointState::Intercepted)]);
    node.look_up(&[at(99)]);
    assert_eq!(node.run(ms(1)).interceptor.interceptions(), pinned);
    node.look_up(&[at(ENDPOINT)]);
    assert_eq!(node.run(ms(1)).backends(), []);
}

#[test]
fn an_endpoint_that_leads_to_a_drained_backend_is_not_taken_for_one_that_terminates_tls() {
    let mut node = Harness::new(1);
    let drained = PlanEntry { state: BackendState::Draining, tier: Tier::Backup, ..PlanEntry::ready(at(11)) };
    node.interceptor.set_plan(&[drained, PlanEntry::ready(at(12))], None);
    assert_eq!(node.run(ms(1)).backends(), [at(12)]);
}

#[test]
fn an_endpoint_that_serves_others_too_is_left_alone() {
    let mut node = Harness::new(1);
    node.interceptor.set_served_here([at(ENDPOINT).ip()].into());
    assert_eq!((node.run(ms(1)).backends(), node.reason()), (vec![], Some(Reason::ServedHere)));
    node.interceptor.set_served_here([].into());
    assert_eq!(node.run(ms(1)).backends().len(), 2);
    node.servers.insert(at(ENDPOINT), Handshake::RoutesByName("registry".into()));
    assert_eq!(
        (node.run(ms(300_000)).backends(), node.reason()),
        (vec![], Some(Reason::RoutesByName("registry".into())))
    );
}

#[test]
fn an_apiservers_own_address_is_intercepted_only_if_it_is_named_and_has_no_supervisor() {
    let mut node = Harness::before_lookup(1);
    node.look_up_as(false, &[at(11)]);
    assert_eq!((node.run(ms(1)).backends(), node.reason()), (vec![], Some(Reason::OneOfSeveral)));
    node.look_up_as(true, &[at(11)]);
    assert_eq!(node.run(ms(1)).backends().len(), 2);
    let of_k3s =
        Certificate { fingerprint: 1, names_endpoint: true, names_kubernetes_service: true, is_of_supervisor: true };
    node.servers.extend([11, ENDPOINT].map(|host| (at(host), Handshake::Shown(of_k3s))));
    assert_eq!((node.run(ms(300_000)).backends(), node.reason()), (vec![], Some(Reason::Supervisor)));
    node.look_up(&[at(ENDPOINT)]);
    assert_eq!(node.run(ms(1)).backends().len(), 2);
}

#[test]
fn an_exempt_connection_is_counted_and_never_moved() {
    let mut node = Harness::new(1);
    node.connections = vec![Connection { is_exempt: true, ..idle(1) }, idle(2)];
    assert!(matches!(node.run(ms(600_000)).moved[..], [(_, 2)]));
    assert_eq!(node.interceptor.status()[0].older_connections, Some(1));
}

fn down(host: u8, state: BackendState) -> PlanEntry {
    PlanEntry { state, tier: Tier::LastResort, ..PlanEntry::ready(at(host)) }
}

#[test]
fn clients_go_back_to_an_endpoint_that_works_when_no_backend_does() {
    let mut node = Harness::new(1);
    node.run(ms(10_000)).interceptor.set_plan(&[down(11, BackendState::Dead), down(12, BackendState::Refusing)], None);
    let of_waiting = [11_000, 12_000, 13_000].map(|time| (ms(time), at(11), true));
    let of_all = [11, 12].map(|host| (ms(14_000), at(host), false));
    assert_eq!(node.run(ms(600_000)).given_back, [&of_waiting[..], &of_all].concat());
}

#[test]
fn no_client_goes_back_while_a_backend_works_or_when_the_endpoint_failed_with_them() {
    let mut node = Harness::new(1);
    node.interceptor.set_plan(&[down(11, BackendState::Dead), PlanEntry::ready(at(12))], None);
    node.run(ms(60_000)).endpoint_is_ready = false;
    for outage in (1000..30_000).step_by(700) {
        node.endpoint_is_ready = false;
        node.interceptor.set_plan(&[11, 12].map(|host| down(host, BackendState::Unready)), None);
        node.run(ms(outage)).endpoint_is_ready = true;
        node.run(ms(3500)).interceptor.set_plan(&[at(11), at(12)].map(PlanEntry::ready), None);
        node.run(ms(10_000));
    }
    assert_eq!(node.given_back, []);
}
