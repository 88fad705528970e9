//! What the model makes of each effect. It takes the place of `lb-userspace`.

use std::{net::SocketAddr, time::Duration};

use lb_core::{
    backends::{membership::Locality, pool},
    coverage::finder::Shown,
    frontends::{
        endpoint::{self, Certificate, Handshake, Progress},
        vip::{self, Applied, Failure, FailureKind, Layout, Problem, Role, SelfTest, SelfTestOutcome},
    },
    journal::Reset,
    model::{BackendState, Dataplane, PlanEntry},
    node::{Effect, HostState, Input},
};

use crate::{Condition, ENDPOINT, Machine, ResetCause, Sabotage, apiserver, kernel::Installed, machine::Happening, ms};

const SELF_TEST_TIMEOUT: Duration = ms(1400);

impl Machine {
    pub(crate) fn begin(&mut self, effect: Effect) {
        use vip::Action::{Apply, Remove};
        match effect {
            Effect::Dataplane(Apply { dataplane, .. } | Remove { dataplane, .. }) => {
                let must_load = dataplane != Dataplane::Proxy && !self.kernel.has(dataplane);
                let takes = ms(self.rng.u64(1..if must_load { 400 } else { 5 }));
                let done_at = self.busy_until.get(&dataplane).map_or(self.now, |&at| at.max(self.now)) + takes;
                self.busy_until.insert(dataplane, done_at);
                self.schedule(done_at - self.now, Happening::Finish(effect));
            }
            // A reset waits in the dataplanes' queues, behind any plan that they were given before.
            Effect::Backend(_, pool::Action::Reset(_) | pool::Action::ResetWaiting, _)
            | Effect::Endpoint(endpoint::Action::GiveBack { .. })
            | Effect::Disconnect(..)
            | Effect::Rebalance(..) => {
                let done_at = self.busy_until.values().fold(self.now, |latest, &at| latest.max(at));
                self.schedule(done_at - self.now, Happening::Finish(effect));
            }
            effect => self.finish(effect),
        }
    }

    pub(crate) fn finish(&mut self, effect: Effect) {
        let Some(agent) = self.agent.as_mut().filter(|agent| !agent.is_hung) else { return };
        match effect {
            Effect::Backend(backend, action, _) => self.perform_for_backend(backend, action),
            Effect::Forget(backend) => self.perform_for_backend(backend, pool::Action::CloseProbeConnection),
            Effect::Dataplane(action) => self.perform_for_dataplane(action),
            Effect::Endpoint(action) => self.perform_for_endpoint(action),
            Effect::Netfilter(apply) => self.apply_netfilter(apply),
            Effect::Heartbeat(dataplane) => {
                self.kernel.installed.entry(dataplane).and_modify(|installed| installed.heartbeat_at = self.now);
            }
            Effect::Sample(backend) => {
                let chosen = self.carried().filter(|(.., connection)| connection.peer == backend);
                let samples = chosen.map(|(number, _, connection)| self.sample(number, &connection)).collect();
                self.tell_later(ms(1), Input::Sampled(backend, Some(samples)));
            }
            Effect::Disconnect(_, ids) => {
                _ = self
                    .reset(ResetCause::Drain, |machine, _, to, it| ids.contains(&it.id) && machine.can_reset(to, it))
            }
            Effect::Rebalance(_, ids) => {
                _ = self.reset(ResetCause::Rebalance, |machine, _, to, it| {
                    ids.contains(&it.id) && machine.can_reset(to, it)
                })
            }
            Effect::CountConnections => self.tell_later(ms(1), Input::Counted(Some(self.counts()))),
            Effect::Survey(_) => self.tell_later(ms(1), Input::Surveyed(Ok(self.survey()))),
            Effect::Identify(address) => {
                let answers = self.links.get(&address).is_some_and(|link| link.condition.serves());
                self.tell_later(
                    ms(2),
                    Input::Identified(address, answers.then(|| Shown { fingerprint: 1, host: "api".into() })),
                );
            }
            Effect::SaveCache(cache) => {
                self.disk = cache;
                self.tell_later(ms(5), Input::CacheSaved { ok: true });
            }
            Effect::WatchHost(interest) => {
                agent.interest = Some(interest);
                self.read_host();
            }
            Effect::ReadHostNow | Effect::ReadHostSoon => self.read_host(),
            Effect::Exit(_) => self.kill_agent(),
            Effect::Resolve(_)
            | Effect::RouteApi { .. }
            | Effect::Proven(_)
            | Effect::Running(_)
            | Effect::Record(_)
            | Effect::Publish(_) => {}
        }
    }

    /// Tells the agent of [`Machine::host`] as it is now.
    pub fn read_host(&mut self) {
        let Some(interest) = self.agent.as_ref().and_then(|agent| agent.interest.clone()) else { return };
        let own = self.own_apiserver.map(|index| apiserver(index).ip());
        let locality = |&ip| (ip, if Some(ip) == own { Locality::Local } else { Locality::Routed });
        let localities = interest.backends.iter().map(locality).collect();
        self.tell_later(ms(1), Input::Host(HostState { localities, backends: interest.backends, ..self.host.clone() }));
    }

    fn perform_for_backend(&mut self, backend: SocketAddr, action: pool::Action) {
        let Some(started_at) = self.agent.as_ref().map(|agent| agent.started_at) else { return };
        match action {
            pool::Action::Reset(state) => self.reset_backend(backend, state, false, None),
            pool::Action::ResetWaiting => self.reset_backend(backend, BackendState::Dead, true, None),
            pool::Action::ClearPassOver => _ = self.kernel.troubled_at.remove(&backend),
            mut question => {
                // The agent counts from its own start, and a link from the simulation's.
                if let pool::Action::CheckRecentTraffic { since } = &mut question {
                    *since += started_at;
                }
                let link = self.links.entry(backend).or_default();
                for (delay, mut event) in link.answer(question, self.now, &mut self.rng) {
                    if let pool::Event::Probed { started: asked, .. }
                    | pool::Event::NewConnectionProbed { started: asked, .. }
                    | pool::Event::SynAnswered { sent: asked, .. } = &mut event
                    {
                        *asked -= started_at;
                    }
                    // An apiserver that has lost etcd may answer with a pass that it has cached, and the agent cannot tell.
                    if matches!(event, pool::Event::Probed { outcome: pool::ProbeOutcome::Ready, .. }) {
                        self.history.served_at.insert(backend, self.now);
                    }
                    self.tell_later(delay, Input::Backend(backend, event));
                }
            }
        }
    }

    fn reset_backend(
        &mut self,
        backend: SocketAddr,
        state: BackendState,
        only_waiting: bool,
        endpoint: Option<SocketAddr>,
    ) {
        let cause = if endpoint.is_some() { ResetCause::GiveBack } else { ResetCause::Failover };
        let count = self.reset(cause, |machine, number, target, connection| {
            let awaits_answer = || {
                let sample = machine.sample(number, connection);
                machine.agent.as_ref().is_some_and(|agent| agent.traffic.awaits_answer(&sample, machine.now))
            };
            let is_ours = machine.can_reset(target, connection) && connection.peer == backend;
            is_ours && endpoint.is_none_or(|endpoint| endpoint == target) && (!only_waiting || awaits_answer())
        });
        let is_left =
            self.carried().any(|(_, to, it)| it.peer == backend && endpoint.is_none() && !self.can_reset(to, &it));
        let error = is_left.then(|| "the Service lists no better backend".into());
        self.tell_later(
            ms(1),
            Input::ResetFinished { backend, state, reset: Reset { count, clients: Vec::new(), error } },
        );
    }

    fn fails(&mut self) -> bool {
        self.rng.f64() < self.kernel.failure_rate
    }

    fn perform_for_dataplane(&mut self, action: vip::Action) {
        let (delay, event) = match action {
            vip::Action::Apply { id, dataplane, layout, plan } => {
                (ms(0), vip::Event::Applied { id, dataplane, result: self.apply(dataplane, layout, plan) })
            }
            vip::Action::Remove { id, dataplane } => {
                let ok = !self.fails();
                if ok {
                    self.install(dataplane, None);
                }
                (ms(0), vip::Event::Removed { id, dataplane, ok })
            }
            vip::Action::SelfTest(test) => {
                let outcome = self.self_test(&test);
                let delay = if outcome == SelfTestOutcome::Passed { ms(2) } else { SELF_TEST_TIMEOUT };
                (delay, vip::Event::SelfTested { id: test.id, outcome })
            }
            vip::Action::CountConnections { id, vip } | vip::Action::CountFlows { id, vip } => {
                let needs_address = |dataplane| matches!(dataplane, Some(Dataplane::Packet | Dataplane::Proxy));
                let count =
                    self.carried().filter(|(_, to, it)| to.ip() == vip.ip() && needs_address(it.dataplane)).count();
                (ms(1), vip::Event::Counted { id, result: (!self.fails()).then_some(count) })
            }
            vip::Action::ResetFloating if self.fails() => (ms(1), vip::Event::FloatingResetFailed),
            vip::Action::ResetFloating => return,
        };
        self.tell_later(delay, Input::Dataplane(event));
    }

    fn apply(&mut self, dataplane: Dataplane, mut layout: Layout, plan: Vec<PlanEntry>) -> Result<Applied, Failure> {
        let passing =
            self.fails().then(|| if self.rng.bool() { FailureKind::Temporary } else { FailureKind::LinkDown });
        if let Some(kind) = self.kernel.refused.get(&dataplane).copied().or(passing) {
            return Err(Failure { kind, message: format!("{kind:?}") });
        }
        for entry in layout.iter_mut().filter(|_| self.sabotage == Some(Sabotage::InterceptionNeverExpires)) {
            if let Role::Intercept { outlives_agent, .. } = &mut entry.role {
                *outlives_agent = true;
            }
        }
        let is_taken = |entry: &&vip::LayoutEntry| match entry.role {
            Role::Spare => self.kernel.has_no_spare_port,
            Role::Serve => self.host.listeners.iter().flatten().any(|&bound| bound == entry.address),
            _ => false,
        };
        let taken = layout.iter().filter(|_| dataplane == Dataplane::Proxy).filter(is_taken);
        let problems = taken.map(|entry| (entry.address, Problem::PortTaken)).collect();
        self.install(dataplane, Some(Installed { layout, plan, heartbeat_at: self.now }));
        Ok(Applied { problems, path_changed: false })
    }

    /// A dataplane resets the connections whose path it gives up.
    fn install(&mut self, dataplane: Dataplane, installed: Option<Installed>) {
        match installed {
            Some(installed) => self.kernel.installed.insert(dataplane, installed),
            None => self.kernel.installed.remove(&dataplane),
        };
        self.reset(ResetCause::PathRemoved, |machine, _, vip, connection| match connection.dataplane {
            Some(Dataplane::Packet) => machine.kernel.entry(Dataplane::Packet, vip).is_none(),
            Some(Dataplane::Proxy) => !vip.ip().is_loopback() && !machine.kernel.is_local(vip),
            _ => false,
        });
    }

    fn self_test(&mut self, test: &SelfTest) -> SelfTestOutcome {
        let reached =
            self.kernel.dataplane_for(test.target, !test.is_of_endpoint, self.now).map(|(dataplane, _)| dataplane);
        let accepts = |backend| self.links.get(backend).is_some_and(|link| link.condition.serves());
        if !test.backends.iter().any(accepts) || self.fails() {
            SelfTestOutcome::Inconclusive
        } else if reached != Some(test.dataplane) || self.kernel.blocked.contains(&(test.target, test.dataplane)) {
            SelfTestOutcome::Broken("self-test failed".into())
        } else {
            self.history.passed.insert((test.target.ip(), test.dataplane), self.now);
            SelfTestOutcome::Passed
        }
    }

    fn perform_for_endpoint(&mut self, action: endpoint::Action) {
        let event = match action {
            endpoint::Action::Handshake { host, server, .. } => {
                let shown = Certificate {
                    fingerprint: 1,
                    names_endpoint: true,
                    names_kubernetes_service: true,
                    is_of_supervisor: false,
                };
                let answers = |condition: Condition| condition.serves() || condition == Condition::Unready;
                let result =
                    if answers(self.links[&server].condition) { Handshake::Shown(shown) } else { Handshake::NoAnswer };
                endpoint::Event::HandshakeEnded { host, server, result }
            }
            endpoint::Action::ProbeEndpoint { address } => {
                endpoint::Event::EndpointProbed { address, has_passed: self.links[&ENDPOINT].condition.serves() }
            }
            endpoint::Action::GiveBack { .. } if self.sabotage == Some(Sabotage::NoClientIsGivenBack) => return,
            endpoint::Action::GiveBack { address, backend, state, only_waiting } => {
                return self.reset_backend(backend, state, only_waiting, Some(address));
            }
            endpoint::Action::ListConnections { address } => {
                let on_endpoint = self
                    .connections()
                    .filter(|(number, _, it)| it.dataplane.is_none() && !self.clients[*number].is_pod);
                let connections = on_endpoint.map(|(number, _, connection)| endpoint::Connection {
                    sample: self.sample(number, &connection),
                    client: SocketAddr::new(address.ip(), number as u16),
                    progress: Progress::Acknowledged,
                    is_exempt: false,
                });
                endpoint::Event::Listed { address, connections: Some(connections.collect()) }
            }
            endpoint::Action::Move { clients, .. } => {
                let is_named = |number| clients.iter().any(|client| usize::from(client.port()) == number);
                self.reset(ResetCause::Adoption, |_, number, _, it| it.dataplane.is_none() && is_named(number));
                return;
            }
        };
        self.tell_later(ms(2), Input::Endpoint(event));
    }
}
