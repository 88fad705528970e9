//! Gives each input to the parts that it concerns.

use std::{collections::BTreeMap, net::SocketAddr};

use super::{
    DrainsReport, Effect, FloatingEvent, HostState, Input, Inventory, Node, NodeConfig, Topic, steps::Startup,
};
use crate::{
    backends::{membership, pool},
    frontends::{
        endpoint,
        vip::{self, SelfTestOutcome},
    },
    model::{Dataplane, Drain},
    status::SeenCertificate,
};

impl DrainsReport {
    /// The drains that hold from now on, or None if the last report stands.
    fn in_force(self) -> Option<BTreeMap<SocketAddr, Drain>> {
        match self {
            Self::Watching(drains) => Some(drains),
            Self::Denied => Some(BTreeMap::new()),
            Self::Interrupted => None,
        }
    }
}

impl Node {
    pub(super) fn route_input(&mut self, input: Input) {
        let now = self.now;
        match input {
            Input::Timeout => {}
            Input::Reloaded(config) => self.handle_reload(*config),
            Input::Credentials(server) => {
                self.startup = self.startup.max(Startup::Surveying);
                self.seen.kubeconfig_server = server;
                self.update_seeds();
                // New credentials may change what each probe says.
                self.pool.probe_all(now);
            }
            // A report may arrive after its backend has left the pool.
            Input::Warnings(Topic::Tls(backend), _) | Input::Certificate(backend, _) if !self.has_member(backend) => {}
            Input::Warnings(topic, warnings) => drop(self.seen.warnings.insert(topic, warnings)),

            Input::Resolved(seed, addresses) => {
                self.seeds.handle_resolved(seed, addresses).into_iter().for_each(|event| self.tell_membership(event));
            }
            Input::Listed(method, addresses) => {
                self.list_sync.handle_list(method, now);
                self.pool.set_discovery(Some(method));
                self.service.handle_list(&addresses, now);
                self.tell_membership(membership::Event::Listed(addresses));
            }
            Input::ListLost => {
                self.list_sync.handle_loss(now);
                self.pool.set_discovery(None);
                self.tell_membership(membership::Event::ListLost);
            }
            Input::Drains(report) => {
                self.seen.watches_drains = matches!(report, DrainsReport::Watching(_));
                if let Some(drains) = report.in_force() {
                    self.tell_membership(membership::Event::ClusterDrains(drains));
                }
            }
            Input::FormerDrains(report) => {
                if let Some(drains) = report.in_force() {
                    self.tell_membership(membership::Event::FormerDrains(drains.into_keys().collect()));
                }
            }

            Input::ClusterRebalances(orders) => self.rebalances.of_cluster = orders,
            Input::Rebalance(order) => self.rebalances.of_node = Some(order),
            Input::Inventory(inventory) => self.handle_inventory(inventory),
            Input::Host(host) => self.handle_host(host),
            Input::NetworkChanged => self.lifecycle.handle_event(vip::Event::NetworkChanged, now),
            Input::SomethingDeleted => self.lifecycle.handle_event(vip::Event::SomethingDeleted, now),
            Input::ListenerStarted => self.outbox.push(Effect::ReadHostSoon),

            Input::Backend(backend, event) => self.pool.handle_event(backend, event, now),
            Input::Certificate(backend, certificate) => self.handle_certificate(backend, certificate),
            Input::Dataplane(event) => {
                if let vip::Event::SelfTested { outcome: SelfTestOutcome::Inconclusive, .. } = event {
                    // A new listener on the VIP may be the cause.
                    self.outbox.push(Effect::ReadHostNow);
                }
                self.lifecycle.handle_event(event, now);
            }
            Input::Endpoint(event) => {
                self.interceptor.handle_event(event, now);
                self.tell_membership(membership::Event::Endpoints(self.interceptor.addresses()));
            }
            Input::Service(address) => self.service.handle_address(address),
            Input::Netfilter(event) => self.netfilter.handle_event(event, now),
            Input::Surveyed(survey) => self.handle_survey(survey),
            Input::Identified(address, shown) => self.handle_shown(address, shown),
            Input::Floating(event) => self.handle_floating(event),

            Input::ResetFinished { backend, state, reset } => {
                // By a stale plan, a client that was reset may have come back to the same backend.
                if reset.error.is_some() || self.lifecycle.has_stale_plan() {
                    self.pool.handle_event(backend, pool::Event::ResetFailed, now);
                }
                self.journal.record_reset(backend, state, reset, self.pool.evidence(backend, now));
            }
            Input::Moved(backend, clients) => self.journal.note_moved(backend, clients),
            Input::Sampled(backend, samples) => self.handle_samples(backend, samples),
            Input::Counted(counts) => self.handle_counts(counts),
            Input::CacheSaved { ok } => {
                self.saves_in_flight = self.saves_in_flight.saturating_sub(1);
                self.tell_membership(membership::Event::Saved { ok });
            }
        }
    }

    fn has_member(&self, backend: SocketAddr) -> bool {
        self.members.iter().any(|member| member.address == backend)
    }

    pub(super) fn update_seeds(&mut self) {
        let NodeConfig { seeds, has_discovery, .. } = &self.config;
        for event in self.seeds.set(seeds, self.seen.kubeconfig_server.as_ref(), *has_discovery) {
            self.tell_membership(event);
        }
        self.outbox.push_if_changed(Effect::Resolve(self.seeds.names()));
    }

    fn handle_reload(&mut self, new: NodeConfig) {
        let NodeConfig { local_vips, local_vip_kind, seeds, dead_after, preference, .. } = new;
        self.pool.set_dead_after(dead_after);
        self.interceptor.set_dead_after(dead_after);
        self.pool.set_preference(preference.clone());

        self.config = NodeConfig { local_vips, local_vip_kind, seeds, dead_after, preference, ..self.config.clone() };
        self.tell_membership(membership::Event::Vips(self.config.vips()));
        self.update_seeds();
    }

    fn handle_inventory(&mut self, inventory: Inventory) {
        let Inventory { planned, connected, mut intercepted, .. } = inventory.clone();
        self.tell_membership(membership::Event::Inherited { planned, connected });
        // The connect hook has a VIP that tc cannot serve in the same way as an endpoint.
        let is_default =
            |address: SocketAddr| address.ip().is_loopback() && self.config.local_vip_kind != vip::VipKind::NodeLocal;
        intercepted.retain(|each| {
            !each.outlives_agent && (!self.config.vips().contains(&each.address) || is_default(each.address))
        });
        intercepted.iter().for_each(|each| self.clients.finder.inherit(each.address, self.now));
        self.interceptor.inherit(intercepted);
        self.seen.inventory = Some(inventory);
    }

    fn handle_host(&mut self, host: HostState) {
        let (localities, listeners) = (host.localities.clone(), host.listeners.clone());
        self.tell_membership(membership::Event::Host { localities, listeners });
        self.interceptor.set_served_here(host.local_endpoints.clone());
        if self.seen.host.as_ref().is_some_and(|before| before.cilium != host.cilium) {
            self.lifecycle.handle_event(vip::Event::NeedsApply(Dataplane::Socket), self.now);
        }
        self.seen.host = Some(host);
    }

    fn handle_certificate(&mut self, backend: SocketAddr, certificate: SeenCertificate) {
        let fingerprint = certificate.fingerprint;
        if self.seen.certificates.insert(backend, certificate).is_some_and(|before| before.fingerprint != fingerprint) {
            self.interceptor.handle_event(endpoint::Event::CertificateChanged(backend), self.now);
        }
    }

    fn handle_floating(&mut self, event: FloatingEvent) {
        match event {
            FloatingEvent::Standing { is_ready, is_held_elsewhere } => {
                self.seen.is_announcer_ready = is_ready;
                self.seen.is_floating_held_elsewhere = is_held_elsewhere;
                self.lifecycle.handle_event(vip::Event::FloatingHeldElsewhere(is_held_elsewhere), self.now);
            }
            FloatingEvent::OwnApiserverAnnounced(is_announced) => {
                self.pool.set_own_is_announced(is_announced, self.now)
            }
            FloatingEvent::HolderSilent => {
                for member in self.members.iter().filter(|member| !member.own) {
                    self.pool.handle_event(member.address, pool::Event::ConnectionTrouble, self.now);
                }
            }
        }
    }
}
