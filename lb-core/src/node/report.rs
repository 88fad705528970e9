//! What a node says about itself: its status, and what the log, systemd and Calico's keeper are told.

use super::{Effect, Node, steps::Startup};
use crate::{
    backends::membership::BackendSource,
    calico::ProvenVips,
    frontends::vip::{VipKind, VipStatus},
    model::{PlanEntry, VipState},
    status::{self, BackendStatus, Status},
};

impl Node {
    /// The status as of the last input.
    pub fn status(&self) -> Status {
        let (vips, endpoints) = (self.lifecycle.status(), self.interceptor.status());
        let choices = self.choices();
        let backend = |entry: PlanEntry| {
            Some(BackendStatus {
                member: *self.members.iter().find(|member| member.address == entry.address)?,
                sources: self.membership.sources(entry.address),
                drains: self.membership.drains(entry.address),
                choice: choices.get(&entry.address).copied().unwrap_or_default(),
                entry,
            })
        };
        let follows_api = self.config.backend_source() == BackendSource::Api;
        Status {
            ready: self.seen.is_announcer_ready && status::is_ready(&vips, &endpoints, &self.plan),
            clients: self.coverage(&endpoints),
            warnings: self.warnings(&vips),
            vips,
            endpoints,
            pods: self.service.status(&self.netfilter, self.now),
            backends: self.plan.iter().cloned().chain(self.pool.removed(self.now)).filter_map(backend).collect(),
            sees_every_connection: self.lifecycle.sees_every_connection(),
            can_pin: self.seen.inventory.as_ref().is_some_and(|inventory| inventory.unpinnable_dir.is_none()),
            discovery: self.list_sync.method,
            sync_age: follows_api.then(|| self.list_sync.age(self.now)),
            watches_drains: self.seen.watches_drains,
            own_apiserver_resets: self.own_apiserver_resets,
            rounding_seed: self.rebalances.seed,
        }
    }

    fn warnings(&self, vips: &[VipStatus]) -> Vec<String> {
        // Beside an endpoint, a default VIP is only there to be had.
        let is_meant = |vip: &&VipStatus| {
            self.config.endpoints.is_empty()
                || self.config.local_vip_kind == VipKind::NodeLocal
                || !vip.address.ip().is_loopback()
        };
        let of_certificates = vips
            .iter()
            .filter(is_meant)
            .filter_map(|vip| status::certificate_warning(vip, &self.plan, &self.seen.certificates));
        let mut warnings: Vec<_> = of_certificates.collect();
        warnings.dedup();
        warnings.extend(self.interceptor.silent_endpoints().map(|address| {
            format!("the endpoint {address} has never answered: see that --intercept has the right address and port")
        }));
        warnings.extend(self.seen.warnings.values().flatten().cloned());
        warnings.extend(self.former_drains().keys().map(|backend| {
            format!("the drain of {backend} is where an earlier release stored it: run `lbctl migrate-drains`")
        }));
        let retired = self.lifecycle.retired_vips();
        warnings.extend(retired.map(|vip| format!("{vip} is no longer a VIP, but keeps the connections that it has")));
        let unpinnable = self.seen.inventory.as_ref().and_then(|inventory| inventory.unpinnable_dir.as_ref());
        warnings.extend(unpinnable.filter(|_| self.lifecycle.uses_ebpf()).map(|dir| {
            let dir = dir.display();
            format!("nothing can be pinned in {dir}, so forwarding will end with this process: mount a bpffs there")
        }));
        warnings
    }

    pub(super) fn report(&mut self) {
        if let Some(cause) = self.lifecycle.fatal_fault() {
            self.outbox.push_if_changed(Effect::Exit(cause.to_string()));
        } else if self.startup == Startup::Done {
            let vips = self.lifecycle.status();
            self.journal.record_endpoints(self.interceptor.status());
            self.journal.record_vips(&vips);
            self.journal.record_pods(self.service.status(&self.netfilter, self.now));
            self.journal.record_warnings(self.warnings(&vips));
            self.report_running(&vips);
            if let Some(proven) = ProvenVips::of(&vips) {
                self.outbox.push_if_changed(Effect::Proven(proven));
            }
        }
        let drains = self.members.iter().flat_map(|member| {
            self.membership.drains(member.address).into_iter().map(|(scope, drain)| (member.address, scope, drain))
        });
        self.journal.record_drains(drains.collect());
        // Workers write nothing, and a few Events are enough.
        let publishes = self.config.has_credentials && self.membership.own_apiserver().is_some_and(|own| own.expected);
        self.outbox.effects.extend(self.journal.poll(self.now).into_iter().map(Effect::Record));
        let outages = self.journal.take_outages().into_iter().filter(|_| publishes);
        self.outbox.effects.extend(outages.map(Effect::Publish));
    }

    /// The agent has started once each VIP has a dataplane or a reason for having none. It waits for no backend, because
    /// during `kubeadm init` none starts before kubelet does.
    fn report_running(&mut self, vips: &[VipStatus]) {
        let is_settled =
            |vip: &VipStatus| vip.installed || (vip.state == VipState::Unserved && !self.lifecycle.is_busy());
        if vips.iter().all(is_settled) || self.outbox.has_sent(|effect| matches!(effect, Effect::Running(_))) {
            let states = vips.iter().map(|vip| format!("{} {} ({})", vip.address, vip.state, vip.dataplane));
            self.outbox.push_if_changed(Effect::Running(states.collect::<Vec<_>>().join(", ")));
        }
    }
}
