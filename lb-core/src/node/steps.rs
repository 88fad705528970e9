//! What a node does after every input, and in which order.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use super::{Effect, HostInterest, Node, Topic};
use crate::{
    backends::{membership, pool},
    frontends::{
        netfilter::Plan,
        vip::{HostView, Inheritance},
    },
    model::{Dataplane, HookState, MemberStatus, PlanEntry, Time},
};

/// The start waits this long for the credentials and the first probes, since forwarding needs neither.
const STARTUP_PATIENCE: Duration = Duration::from_secs(1);
/// Three heartbeats in a row may be late before the kernel programs take the agent for gone.
const HEARTBEAT_INTERVAL: Duration = Duration::from_nanos(lb_common::HEARTBEAT_LIFETIME_NS / 4);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Startup {
    /// Nothing is probed yet, so that every certificate is checked against the CA.
    ReadingCredentials,
    /// Whatever an earlier agent left goes on forwarding, until enough is known to replace its plan.
    Surveying,
    Done,
}

impl Startup {
    pub fn deadline(self, now: Time) -> Option<Time> {
        (self != Self::Done && now < STARTUP_PATIENCE).then_some(STARTUP_PATIENCE)
    }
}

impl Node {
    /// The dataplanes get the new plan before any reset is ordered, so that a client which is reset finds a better backend.
    pub(super) fn advance(&mut self) {
        if self.startup == Startup::ReadingCredentials && self.now < STARTUP_PATIENCE {
            return;
        }
        self.startup = self.startup.max(Startup::Surveying);
        let for_backends = self.advance_backends();
        self.advance_evidence();
        self.advance_frontends();
        self.advance_netfilter();
        self.advance_moves();
        self.outbox.effects.extend(for_backends);
        self.send_heartbeats();
        if self.startup == Startup::Done {
            self.advance_surveys();
        }
        self.report();
    }

    /// Brings the members and the plan up to date, and returns the effects that must wait for the dataplanes to have it.
    fn advance_backends(&mut self) -> Vec<Effect> {
        let mut effects = Vec::new();
        // A new plan can end the need for an inherited backend, and so change the members once more.
        loop {
            for action in self.membership.poll(self.now) {
                self.saves_in_flight += usize::from(matches!(action, membership::Action::Save(_)));
                effects.push(match action {
                    membership::Action::Save(cache) => Effect::SaveCache(cache),
                    membership::Action::CountConnections => Effect::CountConnections,
                });
            }
            self.update_members();
            for (backend, action) in self.pool.poll(self.now) {
                if matches!(action, pool::Action::Reset(_)) && self.is_own(backend) {
                    self.own_apiserver_resets = self.own_apiserver_resets.wrapping_add(1);
                }
                effects.push(Effect::Backend(backend, action, self.now));
            }
            if !self.update_plan() {
                break;
            }
        }
        let endpoints = self.interceptor.addresses();
        // The host is first read after the inventory, which tells which programs on the cgroup are ours.
        if self.seen.inventory.is_some() {
            self.outbox.push_if_changed(Effect::WatchHost(HostInterest {
                backends: self.members.iter().map(|member| member.address.ip()).collect(),
                endpoints: endpoints.iter().map(SocketAddr::ip).collect(),
                vips: self.config.vips().iter().map(SocketAddr::ip).collect(),
            }));
        }
        self.outbox.push_if_changed(Effect::RouteApi { plan: self.plan.clone(), endpoints });
        effects
    }

    fn is_own(&self, backend: SocketAddr) -> bool {
        self.members
            .iter()
            .any(|member| member.own && member.address == backend && member.status != MemberStatus::Removed)
    }

    fn update_members(&mut self) {
        if self.members == self.membership.members() {
            return;
        }
        let before = std::mem::replace(&mut self.members, self.membership.members().into());
        for gone in before.iter().filter(|old| self.members.iter().all(|new| new.address != old.address)) {
            self.seen.certificates.remove(&gone.address);
            self.seen.warnings.remove(&Topic::Tls(gone.address));
            self.outbox.push(Effect::Forget(gone.address));
        }
        self.pool.set_members(&self.members, self.now);
    }

    /// Returns true if the plan has changed.
    fn update_plan(&mut self) -> bool {
        let mut plan = self.pool.plan(self.now);
        self.rebalances.steer(&mut plan);
        if self.plan == plan {
            return false;
        }
        let own_states = |plan: &[PlanEntry]| -> Vec<_> {
            plan.iter().filter(|entry| self.is_own(entry.address)).map(|entry| entry.state).collect()
        };
        if own_states(&plan) != own_states(&self.plan) {
            // This node's own apiserver may have started or stopped listening.
            self.outbox.push(Effect::ReadHostNow);
        }
        self.journal.record_plan(&plan, &self.pool, self.now);
        self.membership.handle_plan(&plan, self.now);
        self.lifecycle.set_plan(&plan);
        self.plan = plan;
        true
    }

    /// The interceptor goes first, so that the connect hook gets the plan and the interceptions together.
    fn advance_frontends(&mut self) {
        let (Some(inventory), Some(host)) = (&self.seen.inventory, &self.seen.host) else { return };
        let own_apiserver = self.membership.own_apiserver();
        self.lifecycle.set_host(HostView {
            listeners: host.listeners.clone(),
            listener_users: host.listener_users.clone(),
            own_apiserver,
            cilium: host.cilium,
            address_owners: host.address_owners.clone(),
        });
        if self.startup == Startup::Surveying {
            // Until every backend has been looked up, the proxy could take the port of this node's own apiserver.
            let knows_host = self.members.iter().all(|member| host.backends.contains(&member.address.ip()));
            if !knows_host || !(self.pool.is_settled() || self.now >= STARTUP_PATIENCE) {
                return;
            }
            self.startup = Startup::Done;
            self.lifecycle.start(|dataplane| match dataplane {
                Dataplane::Socket => inventory.socket,
                Dataplane::Packet => inventory.packet,
                Dataplane::Proxy | Dataplane::Local | Dataplane::Netfilter => Inheritance::Remnants,
            });
        }
        self.interceptor.set_plan(&self.plan, own_apiserver.map(|own| own.address));
        self.interceptor.set_hooks(self.hooks());
        let for_endpoints = self.interceptor.poll(self.now);
        self.lifecycle.set_interceptions(self.interceptor.interceptions());
        self.outbox.effects.extend(self.lifecycle.poll(self.now).into_iter().map(Effect::Dataplane));
        self.interceptor.set_hooks(self.hooks());
        self.outbox.effects.extend(for_endpoints.into_iter().map(Effect::Endpoint));
    }

    /// The plan by which netfilter intercepts an endpoint, where the connect hook cannot.
    fn netfilter_plan(&self, address: SocketAddr, hook: Option<&HookState>) -> Option<Plan> {
        let interception = self.interceptor.interceptions().iter().find(|each| each.address == address)?;
        Plan::for_endpoint(interception, &self.plan).filter(|_| matches!(hook, Some(HookState::Unavailable(_))))
    }

    /// How each interception stands, on whichever dataplane has it.
    fn hooks(&self) -> BTreeMap<SocketAddr, HookState> {
        let mut hooks = self.lifecycle.hooks();
        for (&address, hook) in &mut hooks {
            let HookState::Unavailable(why) = &*hook else { continue };
            *hook = match self.netfilter_plan(address, Some(hook)).map(|_| self.netfilter.standing(address, self.now)) {
                Some(Ok(true)) => HookState::Proven,
                Some(Ok(false)) => HookState::Unproven,
                Some(Err(failure)) => HookState::Unavailable(format!("{why}; and in netfilter: {failure}")),
                None => {
                    HookState::Unavailable(format!("{why}; netfilter can take neither loopback nor another family"))
                }
            };
        }
        hooks
    }

    fn advance_netfilter(&mut self) {
        let own = self.members.iter().find(|member| member.own).map(|member| member.address);
        let (mut plans, hooks) =
            (Vec::from_iter(self.service.update_plan(&self.plan, own, self.now)), self.lifecycle.hooks());
        for address in
            self.interceptor.addresses().into_iter().filter(|&address| self.service.address() != Some(address))
        {
            // The connections that netfilter has sent to a backend must still be moved when it takes no new ones.
            let retired = || self.netfilter.follows(address).then(|| Plan::only_following(address));
            plans.extend(self.netfilter_plan(address, hooks.get(&address)).or_else(retired));
        }
        self.outbox.effects.extend(self.netfilter.poll(plans, self.now).map(Effect::Netfilter));
    }

    fn send_heartbeats(&mut self) {
        if self.heartbeat_at <= self.now {
            self.heartbeat_at = self.now + HEARTBEAT_INTERVAL;
            self.outbox.effects.extend(self.lifecycle.attended_dataplanes().map(Effect::Heartbeat));
        }
    }
}
