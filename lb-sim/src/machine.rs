//! One machine: its agent, its clock and its queue of what happens next.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use lb_core::{
    backends::{
        membership::{BackendSource, Cache},
        pool::{Event, TrafficWatch},
    },
    frontends::endpoint::{self, Lookup},
    model::{Dataplane, DiscoveryMethod, Drain, Seed, Time},
    node::{DrainRefusal, DrainsReport, Effect, HostInterest, HostState, Input, Node, NodeConfig, Now},
    status::{SeenCertificate, Status},
};

use crate::{
    Client, Condition, ENDPOINT, Kernel, Link, Reset, ResetCause, SERVICE, Violation, Workload, apiserver,
    cluster::ControlPlane, invariants::History, ms, secs,
};

/// The wall clock shows this when the simulation starts.
const EPOCH: Duration = secs(1_800_000_000);
const POLL_INTERVAL: Duration = secs(25);

/// Undoes one of the product's safeguards, to show that an invariant notices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    InterceptionNeverExpires,
    NoClientIsGivenBack,
    BalancerCountsAsAnApiserver,
}

pub(crate) enum Happening {
    Input(Input),
    /// An effect has come to the front of its dataplane's queue.
    Finish(Effect),
    Second,
    SampleTraffic,
    Work(usize),
    Connect(usize),
    Retransmit {
        client: usize,
        id: u64,
        asked_at: Time,
    },
}

pub(crate) struct Agent {
    pub node: Node,
    pub started_at: Time,
    pub is_hung: bool,
    pub traffic: TrafficWatch,
    pub interest: Option<HostInterest>,
    /// When the agent last read the API, and whether that has changed since.
    synced: Option<(Time, bool)>,
}

pub struct Machine {
    pub config: NodeConfig,
    pub kernel: Kernel,
    /// The agent adds the backends' localities to this.
    pub host: HostState,
    /// This apiserver runs on the machine.
    pub own_apiserver: Option<usize>,
    pub discovery: DiscoveryMethod,
    pub kubeconfig_server: Option<SocketAddr>,
    pub has_cluster_info: bool,
    pub sabotage: Option<Sabotage>,
    pub clients: Vec<Client>,
    pub now: Time,

    pub resets: Vec<Reset>,
    pub violations: Vec<Violation>,
    /// This has every effect and its time, until a test clears it.
    pub effects: Vec<(Time, Effect)>,

    pub(crate) agent: Option<Agent>,
    pub(crate) disk: Cache,
    pub(crate) control_plane: ControlPlane,
    /// A firewall admits only the balancer to these apiservers.
    pub(crate) cut_off: BTreeSet<usize>,
    pub(crate) links: BTreeMap<SocketAddr, Link>,
    pub(crate) queue: BTreeMap<(Time, u64), Happening>,
    pub(crate) busy_until: BTreeMap<Dataplane, Time>,
    pub(crate) history: History,
    pub(crate) rng: fastrand::Rng,
    scheduled: u64,
}

pub(crate) fn seed_of(address: SocketAddr) -> Seed {
    Seed { host: address.ip().to_string(), port: address.port() }
}

impl Machine {
    pub(crate) fn new(config: NodeConfig, control_plane: ControlPlane, rng: fastrand::Rng, now: Time) -> Self {
        let mut machine = Self {
            config,
            kernel: Kernel::default(),
            host: HostState { listeners: Some(Vec::new()), ..HostState::default() },
            own_apiserver: None,
            discovery: DiscoveryMethod::WatchEndpointslices,
            kubeconfig_server: None,
            has_cluster_info: true,
            sabotage: None,
            clients: Vec::new(),
            now,
            resets: Vec::new(),
            violations: Vec::new(),
            effects: Vec::new(),
            agent: None,
            disk: Cache::default(),
            control_plane,
            cut_off: BTreeSet::new(),
            links: BTreeMap::new(),
            queue: BTreeMap::new(),
            busy_until: BTreeMap::new(),
            history: History::default(),
            rng,
            scheduled: 0,
        };
        machine.update_links();
        for happening in [Happening::Second, Happening::SampleTraffic] {
            let phase = ms(machine.rng.u64(..1000));
            machine.schedule(phase, happening);
        }
        machine
    }

    pub fn start_agent(&mut self) -> &mut Self {
        self.kill_agent();
        let mut config = self.config.clone();
        if self.sabotage == Some(Sabotage::BalancerCountsAsAnApiserver) {
            config.seeds.extend(self.kubeconfig_server.map(seed_of));
        }
        let now = Now { uptime: Time::ZERO, since_1970: EPOCH + self.now };
        let node = Node::new(config, self.disk.clone(), self.rng.u64(..), now);
        let traffic = TrafficWatch::default();
        self.agent = Some(Agent { node, started_at: self.now, is_hung: false, traffic, interest: None, synced: None });
        let connected = self.carried().map(|(.., connection)| connection.peer).collect();
        self.tell_later(ms(5), Input::Inventory(self.kernel.inventory(connected)));
        for backend in (0..self.control_plane.conditions.len()).map(apiserver) {
            self.tell_later(
                ms(50),
                Input::Certificate(backend, SeenCertificate { fingerprint: 1, unnamed: Vec::new() }),
            );
        }
        if self.config.has_credentials {
            self.tell_later(ms(2), Input::Credentials(self.kubeconfig_server.map(seed_of)));
        }
        if !self.config.endpoints.is_empty() {
            let lookup =
                Lookup::Found { host: "api".into(), port: ENDPOINT.port(), addresses: vec![ENDPOINT], is_named: true };
            let lookup = if self.has_cluster_info { lookup } else { Lookup::Failed("there is none".into()) };
            self.tell_later(ms(3), Input::Endpoint(endpoint::Event::LookedUp { endpoint: 0, lookup }));
        }
        self.perform_effects();
        self
    }

    /// The proxy and its connections end with the process.
    pub fn kill_agent(&mut self) {
        self.note_disturbance();
        self.note_agent_ended();
        self.agent = None;
        self.queue.retain(|_, next| !matches!(next, Happening::Input(_) | Happening::Finish(_)));
        self.kernel.installed.remove(&Dataplane::Proxy);
        self.reset(ResetCause::PathRemoved, |_, _, _, connection| connection.dataplane == Some(Dataplane::Proxy));
        self.links.values_mut().for_each(|link| link.has_probe_connection = false);
    }

    /// A hung agent does nothing more until it is killed.
    pub fn hang_agent(&mut self) {
        self.note_agent_ended();
        self.agent.iter_mut().for_each(|agent| agent.is_hung = true);
    }

    pub fn is_running(&self) -> bool {
        self.agent.as_ref().is_some_and(|agent| !agent.is_hung)
    }

    pub fn status(&self) -> Option<Status> {
        self.agent.as_ref().map(|agent| agent.node.status())
    }

    pub fn set_cut_off(&mut self, apiservers: impl IntoIterator<Item = usize>) {
        self.cut_off = apiservers.into_iter().collect();
        self.update_links();
    }

    pub fn set_loss(&mut self, loss: f64) {
        self.links.values_mut().for_each(|link| link.loss = loss);
    }

    pub fn set_drain(&mut self, backend: SocketAddr, drain: Option<Drain>) -> Result<(), DrainRefusal> {
        let Some(agent) = &mut self.agent else { return Ok(()) };
        let now = Now { uptime: self.now - agent.started_at, since_1970: EPOCH + self.now };
        agent.node.set_drain(now, backend, drain, false).map(|()| self.perform_effects())
    }

    /// The wall clock, as a drain's times are given.
    pub fn unix_time(&self) -> u64 {
        (EPOCH + self.now).as_secs()
    }

    pub(crate) fn set_control_plane(&mut self, control_plane: ControlPlane) {
        let before = std::mem::replace(&mut self.control_plane, control_plane);
        let ControlPlane { listed, drains, rebalance, .. } = &self.control_plane;
        if (&before.listed, &before.drains, &before.rebalance) != (listed, drains, rebalance) {
            self.agent.iter_mut().flat_map(|agent| &mut agent.synced).for_each(|(_, has_changed)| *has_changed = true);
        }
        self.update_links();
        self.follow_api();
    }

    fn update_links(&mut self) {
        self.note_disturbance();
        let ControlPlane { conditions, .. } = &self.control_plane;
        let direct = conditions.iter().enumerate().map(|(index, &condition)| {
            (apiserver(index), if self.cut_off.contains(&index) { Condition::Silent } else { condition })
        });
        let balancer = if self.control_plane.serving().next().is_some() { Condition::Up } else { Condition::Broken };
        for (address, condition) in Vec::from_iter(direct.chain([(ENDPOINT, balancer)])) {
            if self.links.entry(address).or_default().set(condition, self.now) {
                self.tell_later(ms(1), Input::Backend(address, Event::ProbeConnectionClosed));
            }
        }
        self.note_conditions();
        for (number, target, connection) in Vec::from_iter(self.connections()) {
            if matches!(self.far_end(target, &connection), Condition::Closed | Condition::Broken | Condition::Foreign) {
                self.reconnect(number);
            }
        }
    }

    /// A watch tells of a change at once, and a poll in its own time. Either needs an apiserver that serves.
    fn follow_api(&mut self) {
        let is_reachable = self.links.iter().any(|(&address, link)| address != ENDPOINT && link.condition.serves());
        let Some(agent) = self.agent.as_mut().filter(|_| self.config.has_credentials && is_reachable) else { return };
        let is_watch = self.discovery.is_watch();
        let is_list_due =
            agent.synced.is_none_or(|(at, changed)| if is_watch { changed } else { at + POLL_INTERVAL <= self.now });
        if !is_list_due && agent.synced.is_some_and(|(_, changed)| !changed) {
            return;
        }
        agent.synced = Some((agent.synced.filter(|_| !is_list_due).map_or(self.now, |(at, _)| at), false));
        self.tell_later(ms(1), Input::Drains(DrainsReport::Watching(self.control_plane.drains.clone())));
        if let Some(order) = self.control_plane.rebalance.clone() {
            self.tell_later(ms(1), Input::ClusterRebalances(vec![order]));
        }
        if is_list_due && self.config.backend_source() == BackendSource::Api {
            self.tell_later(ms(1), Input::Listed(self.discovery, self.control_plane.listed.clone()));
            self.tell_later(ms(1), Input::Service(Ok(SERVICE)));
        }
    }

    pub(crate) fn schedule(&mut self, delay: Duration, happening: Happening) {
        self.scheduled += 1;
        self.queue.insert((self.now + delay, self.scheduled), happening);
    }

    pub(crate) fn tell_later(&mut self, delay: Duration, input: Input) {
        if self.is_running() {
            self.schedule(delay, Happening::Input(input));
        }
    }

    /// Gives the agent an input now, if it runs.
    pub fn tell(&mut self, input: Input) {
        if let Some(agent) = self.agent.as_mut().filter(|agent| !agent.is_hung) {
            agent.node.handle(Now { uptime: self.now - agent.started_at, since_1970: EPOCH + self.now }, input);
            self.perform_effects();
        }
    }

    fn perform_effects(&mut self) {
        while let Some(effect) = self.agent.as_mut().and_then(|agent| agent.node.poll_effect()) {
            self.effects.push((self.now, effect.clone()));
            self.begin(effect);
        }
    }

    pub(crate) fn run_until(&mut self, end: Time) {
        for _ in 0..10_000_000 {
            let running = self.agent.as_ref().filter(|agent| !agent.is_hung);
            let timeout = running.and_then(|agent| Some(agent.started_at + agent.node.poll_timeout()?));
            let queued = self.queue.first_key_value().map(|((at, _), _)| *at);
            let Some(next) = timeout.into_iter().chain(queued).min().filter(|&at| at <= end) else {
                return self.now = end;
            };
            self.now = self.now.max(next);
            match self.queue.first_entry().filter(|first| first.key().0 == next).map(|first| first.remove()) {
                None => self.tell(Input::Timeout),
                Some(Happening::Input(input)) => self.tell(input),
                Some(Happening::Finish(effect)) => self.finish(effect),
                Some(Happening::Second) => self.pass_a_second(),
                Some(Happening::SampleTraffic) => self.sample_traffic(),
                Some(Happening::Work(client)) => self.work(client),
                Some(Happening::Connect(client)) => self.connect(client),
                Some(Happening::Retransmit { client, id, asked_at }) => self.retransmit(client, id, asked_at),
            }
        }
        panic!("the node does not come to rest at {:?}", self.now);
    }

    fn pass_a_second(&mut self) {
        self.schedule(secs(1), Happening::Second);
        let (now, rng) = (self.now, &mut self.rng);
        let missed =
            self.links.iter_mut().filter_map(|(&address, link)| Some((address, link.send_keepalive(now, rng)?)));
        for (address, (delay, event)) in Vec::from_iter(missed) {
            self.tell_later(delay, Input::Backend(address, event));
        }
        self.follow_api();
        self.check_waiting_clients();
        self.check_readiness();
    }

    fn sample_traffic(&mut self) {
        self.schedule(TrafficWatch::INTERVAL, Happening::SampleTraffic);
        // Looking at connections that have always been idle would only slow the simulation down.
        if self.clients.iter().all(|client| client.workload == Workload::Idle && client.waiting_since.is_none()) {
            return;
        }
        (0..self.clients.len()).for_each(|number| _ = self.serve(number));
        let open = self.carried().filter(|(.., connection)| connection.is_open);
        let samples: Vec<_> = open.map(|(number, _, connection)| self.sample(number, &connection)).collect();
        let Some(agent) = &mut self.agent else { return };
        for (backend, event) in agent.traffic.observe(&samples, self.now) {
            self.tell(Input::Backend(backend, event));
        }
    }
}
