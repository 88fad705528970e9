//! What the agent says about itself.

use std::net::SocketAddr;

use lb_core::{
    intercept::EndpointStatus,
    model::{EndpointState, MemberStatus, VipState},
    vip::VipStatus,
};

use super::{Agent, message::StatusDraft};
use crate::{
    config::DataplaneChoice,
    control::schema::{self, Backend, Endpoint, Floating, Status, Vip},
};

impl Agent {
    pub(super) fn status_draft(&self) -> StatusDraft {
        let plan = self.plan.borrow();
        let mut backends: Vec<_> =
            plan.iter().map(|entry| Backend::new(entry, self.membership.sources(entry.address))).collect();
        backends.extend(self.pool.removed(self.now()).iter().map(Backend::removed));
        for backend in &mut backends {
            backend.since = self.journal.since("backend", backend.address, &backend.state);
            backend.drains = self.membership.drains(backend.address).into_iter().map(Into::into).collect();
        }
        let agent = schema::Agent {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: self.now().as_secs(),
            discovery: self.sources.method,
            sync_age_seconds: self.follows_api.then(|| self.sources.sync_age().unwrap_or(self.now()).as_secs()),
            calico: self.calico_summary.clone(),
            watches_drains: self.watches_drains,
            settings_problem: self.settings_problem.clone(),
            kubeconfig: self.config.kubeconfig.clone(),
            cgroup: self.config.cgroup.clone(),
            covered_cgroup: self.environment.inspector.covered_cgroup(),
        };
        let vips = self.lifecycle.status();
        let can_float = self.floating.as_ref().map_or(self.config.floating.vips.is_empty(), Floating::is_ready);
        let endpoints = self.interceptor.status();
        // An endpoint that is left alone works, but one that is undecided may yet turn out to be.
        let is_decided = endpoints.iter().all(|endpoint| endpoint.state != EndpointState::Unproven);
        let vip = |vip: &VipStatus| Vip { since: self.journal.since("vip", vip.address, &vip.state), ..vip.into() };
        let endpoint = |status: &EndpointStatus| {
            let since = status.address.and_then(|address| self.journal.since("endpoint", address, &status.state));
            Endpoint { since, ..status.into() }
        };
        let status = Status {
            agent: Some(agent),
            unresponsive: false,
            ready: can_float && is_decided && vips.iter().all(|vip| vip.ready),
            vips: vips.iter().map(vip).collect(),
            endpoints: endpoints.iter().map(endpoint).collect(),
            backends,
            counts_incomplete: !self.lifecycle.sees_every_connection(),
            floating: self.floating.clone(),
            warnings: self.warnings(&vips),
        };
        let flushed = self.dataplanes.flush();
        let balancers = self.members.iter().filter(|member| member.status == MemberStatus::KubeconfigServer);
        let balancers = balancers.map(|member| member.address).collect();
        StatusDraft { status, balancers, applied: Box::pin(async move { drop(flushed.await) }) }
    }

    pub(super) fn warnings(&self, vips: &[VipStatus]) -> Vec<String> {
        let mut warnings: Vec<_> = vips.iter().filter_map(|vip| self.certificate_warning(vip)).collect();
        warnings.dedup();
        warnings.extend(self.probers.tls_warnings());
        warnings.extend(self.floating.iter().flat_map(|floating| floating.warnings.clone()));
        warnings.extend(self.settings_problem.iter().chain(&self.drain_warnings).cloned());
        warnings.extend(self.membership.cache().former_drains.keys().map(|backend| {
            format!("the drain of {backend} is where an earlier release stored it: run `lbctl migrate-drains`")
        }));
        let retired = self.lifecycle.retired_vips();
        warnings.extend(retired.map(|vip| format!("{vip} is no longer a VIP, but keeps the connections that it has")));
        let wanted_pins = self.config.dataplane != DataplaneChoice::Proxy && self.environment.inspector.uses_ebpf();
        if wanted_pins && self.environment.pinning.writable().is_none() {
            let dir = self.config.dirs.pins.display();
            warnings.push(format!(
                "nothing can be pinned in {dir}, so forwarding will end with this process: mount a bpffs there"
            ));
        }
        warnings
    }

    fn certificate_warning(&self, vip: &VipStatus) -> Option<String> {
        let (ip, plan) = (vip.address.ip(), self.plan.borrow());
        let usable =
            plan.iter().filter(|entry| entry.weight > 0 && vip.dataplane.can_forward(vip.address, entry.address));
        let seen: Vec<(SocketAddr, bool)> = usable
            .filter_map(|entry| Some((entry.address, self.probers.certificate_names(entry.address, ip)?)))
            .collect();
        let lacking: Vec<_> =
            seen.iter().filter(|(_, names_it)| !names_it).map(|(backend, _)| backend.to_string()).collect();
        if lacking.is_empty() || !vip.installed || vip.state == VipState::Yielded || vip.is_optional {
            return None;
        }
        let whose = match lacking.len() == seen.len() {
            true => "the apiservers' certificates do not".to_owned(),
            false => format!("the certificate of {} does not", lacking.join(" and of ")),
        };
        Some(format!("{whose} name {ip}, so clients will reject it: add {ip} to apiServer.certSANs"))
    }
}
