//! A model of a node: three dataplanes that work through their queues, a firewall, and clients' connections.
//!
//! It knows where a connect would really go, so it can tell when the lifecycle lies or cuts a connection.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use crate::{
    model::{Dataplane, PlanEntry, Time},
    vip::*,
};

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Connection {
    pub vip: SocketAddr,
    pub dataplane: Dataplane,
    pub from_pod: bool,
}

/// Something that takes time.
enum Pending {
    Dataplane(Action),
    Result(Event),
}

pub struct Node {
    pub lifecycle: Lifecycle,
    pub now: Time,
    pub rng: fastrand::Rng,
    /// What each dataplane really serves.
    pub installed: BTreeMap<Dataplane, Layout>,
    /// The host's new connections to these VIPs fail on these dataplanes.
    pub blocked: BTreeSet<(SocketAddr, Dataplane)>,
    /// Each `Apply` of these dataplanes fails.
    pub refused: BTreeMap<Dataplane, FailureKind>,
    /// No spare port can be bound.
    pub has_no_spare_port: bool,
    /// No self-test has a clear result.
    pub is_unjudgeable: bool,
    /// The share of all actions that fail for a passing reason.
    pub failures: f64,
    /// Connections that work. A firewall that blocks only new connections leaves them alone.
    pub connections: BTreeSet<Connection>,
    /// Working connections whose path was taken away.
    pub cut: Vec<Connection>,
    /// When a self-test last passed for each address and dataplane.
    pub passed: BTreeMap<(SocketAddr, Dataplane), Time>,
    pub actions: Vec<(Time, Action)>,
    pending: BTreeMap<(Time, usize), Pending>,
    busy_until: BTreeMap<Dataplane, Time>,
    sequence: usize,
    proxy_is_behind: bool,
}

impl Node {
    /// A node on which the lifecycle has not yet started.
    pub fn new(vips: &[(SocketAddr, VipKind)], choice: DataplaneChoice, seed: u64) -> Self {
        let mut lifecycle = Lifecycle::new(vips, choice, seed);
        lifecycle.set_plan(&[PlanEntry::ready(address("192.0.2.11:6443"))]);
        lifecycle.set_host(HostView { listeners: Some(Vec::new()), ..HostView::default() });
        Self {
            lifecycle,
            now: Time::ZERO,
            rng: fastrand::Rng::with_seed(!seed),
            installed: BTreeMap::new(),
            blocked: BTreeSet::new(),
            refused: BTreeMap::new(),
            has_no_spare_port: false,
            is_unjudgeable: false,
            failures: 0.0,
            connections: BTreeSet::new(),
            cut: Vec::new(),
            passed: BTreeMap::new(),
            actions: Vec::new(),
            pending: BTreeMap::new(),
            busy_until: BTreeMap::new(),
            sequence: 0,
            proxy_is_behind: false,
        }
    }

    /// Pretends that an earlier agent has left `vips` on their eBPF dataplanes.
    pub fn inherit(&mut self, vips: &[SocketAddr]) {
        for &address in vips {
            let entry = LayoutEntry::new(address, Role::Serve);
            self.installed.entry(Dataplane::ebpf_for(address)).or_default().push(entry);
        }
    }

    pub fn start(&mut self) {
        let inheritance = |dataplane| match self.installed.contains_key(&dataplane) {
            true => Inheritance::Pinned,
            false => Inheritance::Remnants,
        };
        self.lifecycle.start(inheritance);
    }

    pub fn send(&mut self, event: Event) {
        self.lifecycle.handle_event(event, self.now);
    }

    fn entry(&self, dataplane: Dataplane, address: SocketAddr) -> Option<LayoutEntry> {
        self.installed.get(&dataplane)?.iter().find(|entry| entry.address == address).copied()
    }

    /// The dataplane that a new connection would reach.
    pub fn route(&self, to: SocketAddr, from_pod: bool, source_port: Option<u16>) -> Option<Dataplane> {
        let serves = |entry: &LayoutEntry| matches!(entry.role, Role::Serve | Role::Spare);
        let is_captured = |entry: LayoutEntry| match entry.capture {
            Capture::Rules { pods, bypass_ports } => {
                (pods || !from_pod) && (source_port.is_none() || source_port != bypass_ports)
            }
            Capture::None | Capture::Address => true,
        };
        if self.entry(Dataplane::Proxy, to).filter(serves).is_some_and(is_captured) {
            return Some(Dataplane::Proxy);
        }
        let ebpf = Dataplane::ebpf_for(to);
        self.entry(ebpf, to).filter(serves).map(|_| ebpf)
    }

    /// The same for any socket but the agent's own, which pass a connect hook that only stands in for tc.
    pub fn clients_route(&self, to: SocketAddr, from_pod: bool) -> Option<Dataplane> {
        let is_hooked =
            self.entry(Dataplane::Socket, to).is_some_and(|entry| matches!(entry.role, Role::Intercept { .. }))
                && !self.blocked.contains(&(to, Dataplane::Socket));
        if is_hooked && !from_pod { Some(Dataplane::Socket) } else { self.route(to, from_pod, None) }
    }

    pub fn connect(&mut self, vip: SocketAddr, from_pod: bool) {
        if let Some(dataplane) = self.clients_route(vip, from_pod)
            && (from_pod || !self.blocked.contains(&(vip, dataplane)))
        {
            self.connections.insert(Connection { vip, dataplane, from_pod });
        }
    }

    /// Installs a layout, or removes the dataplane for None, and notes which connections that cuts.
    fn install(&mut self, dataplane: Dataplane, layout: Option<Layout>) {
        let had_address =
            |node: &Self, vip| node.entry(Dataplane::Proxy, vip).is_some_and(|e| e.capture == Capture::Address);
        let on_address: Vec<_> = self.connections.iter().map(|c| c.vip).filter(|&vip| had_address(self, vip)).collect();
        match layout {
            Some(layout) => self.installed.insert(dataplane, layout),
            None => self.installed.remove(&dataplane),
        };
        for connection in self.connections.clone() {
            let Connection { vip, dataplane, from_pod } = connection;
            let is_cut = match (dataplane, self.entry(Dataplane::Proxy, vip).map(|entry| entry.capture)) {
                (Dataplane::Packet, Some(Capture::Address)) => true,
                (Dataplane::Packet, Some(Capture::Rules { pods: true, .. })) if from_pod => true,
                (Dataplane::Packet, _) => self.entry(Dataplane::Packet, vip).is_none(),
                (Dataplane::Proxy, _) => on_address.contains(&vip) && !had_address(self, vip),
                _ => false,
            };
            if is_cut {
                self.connections.remove(&connection);
                self.cut.push(connection);
            }
        }
    }

    fn fails(&mut self) -> bool {
        self.rng.f64() < self.failures
    }

    fn schedule(&mut self, at: Time, pending: Pending) {
        self.sequence += 1;
        self.pending.insert((at, self.sequence), pending);
    }

    fn self_test(&mut self, test: &SelfTest) -> (Duration, SelfTestOutcome) {
        let reached = match test.is_of_endpoint {
            true => self.clients_route(test.target, false),
            false => self.route(test.target, false, test.source_ports),
        };
        if self.fails() || self.is_unjudgeable {
            (ms(1400), SelfTestOutcome::Inconclusive)
        } else if reached != Some(test.dataplane) || self.blocked.contains(&(test.target, test.dataplane)) {
            (ms(1400), SelfTestOutcome::Broken("self-test failed".into()))
        } else {
            self.passed.insert((test.target, test.dataplane), self.now);
            (ms(2), SelfTestOutcome::Passed)
        }
    }

    fn begin(&mut self, action: Action) {
        let (delay, result) = match action {
            Action::Apply { dataplane, .. } | Action::Remove { dataplane, .. } => {
                let must_load = dataplane != Dataplane::Proxy && !self.installed.contains_key(&dataplane);
                let takes = ms(self.rng.u64(1..if must_load { 400 } else { 20 }));
                let done_at = self.busy_until.get(&dataplane).map_or(self.now, |&at| at.max(self.now)) + takes;
                self.busy_until.insert(dataplane, done_at);
                return self.schedule(done_at, Pending::Dataplane(action));
            }
            Action::SelfTest(test) => {
                let (delay, outcome) = self.self_test(&test);
                (delay, Event::SelfTested { id: test.id, outcome })
            }
            Action::CheckLeftovers { id, vip } => {
                let left = self.connections.iter().filter(|c| c.vip == vip && c.dataplane == Dataplane::Packet);
                let leftovers = match left.map(|connection| connection.from_pod).max() {
                    None => Leftovers::None,
                    Some(false) => Leftovers::HostOnly,
                    Some(true) => Leftovers::Forwarded,
                };
                (ms(1), Event::LeftoversChecked { id, result: (!self.fails()).then_some(leftovers) })
            }
            Action::CountConnections { id, vip, from_pods_only } => {
                let to_vip = self.connections.iter().filter(|c| c.vip == vip && c.dataplane != Dataplane::Socket);
                let count = to_vip.filter(|connection| connection.from_pod || !from_pods_only).count();
                (ms(1), Event::Counted { id, result: (!self.fails()).then_some(count) })
            }
            Action::CountFlows { id, vip } => {
                let count = self.connections.iter().filter(|connection| connection.vip == vip).count();
                (ms(1), Event::Counted { id, result: (!self.fails()).then_some(count) })
            }
            Action::ResetFloating if self.fails() => (ms(1), Event::FloatingResetFailed),
            Action::ResetFloating => return,
        };
        self.schedule(self.now + delay, Pending::Result(result));
    }

    fn finish(&mut self, pending: Pending) -> Event {
        match pending {
            Pending::Result(event) => event,
            Pending::Dataplane(Action::Apply { id, dataplane, layout, .. }) => {
                let passing = self.fails().then(|| self.rng.choice([FailureKind::Temporary, FailureKind::LinkDown]));
                let result = match self.refused.get(&dataplane).copied().or(passing.flatten()) {
                    Some(kind) => Err(Failure { kind, message: format!("{kind:?}") }),
                    None => {
                        let unbound = layout.iter().filter(|entry| entry.role == Role::Spare && self.has_no_spare_port);
                        let problems = unbound.map(|entry| (entry.address, Problem::PortTaken)).collect();
                        self.install(dataplane, Some(layout));
                        Ok(Applied { problems, ..Applied::default() })
                    }
                };
                if dataplane == Dataplane::Proxy {
                    self.proxy_is_behind = result.is_err();
                }
                Event::Applied { id, dataplane, result }
            }
            Pending::Dataplane(Action::Remove { id, dataplane }) => {
                let ok = !self.fails();
                if ok {
                    self.install(dataplane, None);
                }
                Event::Removed { id, dataplane, ok }
            }
            Pending::Dataplane(other) => panic!("{other:?} is not for a dataplane"),
        }
    }

    /// Whether the node is in the middle of a step during which a new connection may be lost.
    pub fn is_busy(&self) -> bool {
        self.proxy_is_behind
            || self.pending.values().any(|pending| !matches!(pending, Pending::Result(Event::SelfTested { .. })))
    }

    /// Calls `check` after each step.
    pub fn run_checking(&mut self, duration: Duration, mut check: impl FnMut(&Self)) {
        let end = self.now + duration;
        for _ in 0..100_000 {
            for action in self.lifecycle.poll(self.now) {
                self.actions.push((self.now, action.clone()));
                self.begin(action);
            }
            check(self);
            let done_at = self.pending.first_key_value().map(|((at, _), _)| *at);
            let Some(next) = self.lifecycle.deadline(self.now).into_iter().chain(done_at).min().filter(|&at| at <= end)
            else {
                return self.now = end;
            };
            self.now = next;
            if done_at == Some(next) {
                let pending = self.pending.pop_first().unwrap().1;
                let event = self.finish(pending);
                self.send(event);
            }
        }
        panic!("the lifecycle does not come to rest at {:?}", self.now);
    }

    pub fn run(&mut self, duration: Duration) {
        self.run_checking(duration, |_| ());
    }

    /// The dataplane of each VIP that is ready.
    pub fn ready_on(&self) -> Vec<Option<Dataplane>> {
        self.lifecycle.status().iter().map(|vip| vip.ready.then_some(vip.dataplane)).collect()
    }
}
