//! What a node makes of its clients: when it surveys them, which endpoints that shows, and who is protected.

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use super::{Effect, Node};
use crate::{
    coverage::{
        Addresses, CONTROL_PLANE_PORTS, Client, Coverage, Ports, Role, Survey,
        finder::{Finder, Shown},
    },
    frontends::{
        endpoint::{EndpointStatus, Evidence},
        vip::VipKind,
    },
    model::{MemberStatus, Time, address::covers, back_off},
};

const FIRST_SURVEY_GAP: Duration = Duration::from_secs(1);
const SURVEY_INTERVAL: Duration = Duration::from_secs(30);

pub(super) struct Clients {
    pub finder: Finder,
    pub survey_at: Time,
    surveys: u32,
    survey: Result<Survey, String>,
    /// kubelet was last seen to dial these.
    kubelet_dials: BTreeSet<SocketAddr>,
    /// These endpoints on loopback are another program's, whether or not it is running.
    balancers: BTreeSet<SocketAddr>,
    /// A restart of the control plane's programs must not make the node look like a worker.
    has_run_control_plane: bool,
}

impl Default for Clients {
    fn default() -> Self {
        Self {
            finder: Finder::default(),
            survey_at: Time::ZERO,
            surveys: 0,
            survey: Err("the agent is starting".into()),
            kubelet_dials: BTreeSet::new(),
            balancers: BTreeSet::new(),
            has_run_control_plane: false,
        }
    }
}

impl Node {
    /// A survey should list the connections to these ports.
    pub fn api_ports(&self) -> Ports {
        let known =
            [self.config.vips(), self.interceptor.addresses(), self.clients.finder.found().into_keys().collect()]
                .concat();
        let members = self.members.iter().map(|member| member.address);
        known.into_iter().chain(members).chain(self.service.address()).map(|address| address.port()).collect()
    }

    fn is_control_plane(&self) -> bool {
        self.clients.has_run_control_plane || self.membership.own_apiserver().is_some_and(|own| own.expected)
    }

    /// The one address that the cluster lists, which may then be a balancer's.
    fn only_listed(&self) -> Option<SocketAddr> {
        self.service.listed.first().copied().filter(|_| self.service.listed.len() == 1)
    }

    pub(super) fn handle_survey(&mut self, survey: Result<Survey, String>) {
        let clients = survey.as_ref().map_or(&[][..], |survey| &survey.clients);
        let (vips, only_listed, service) = (self.config.vips(), self.only_listed(), self.service.address());
        let is_apiserver = |address| {
            self.members.iter().any(|it| it.address == address && it.status != MemberStatus::KubeconfigServer)
        };
        let is_candidate = |client: &Client| match client.dialled {
            dialled if is_apiserver(dialled) => only_listed == Some(dialled) && !client.is_server,
            dialled if vips.contains(&dialled) => client.carried_to.is_none(),
            dialled => service != Some(dialled),
        };
        self.clients.finder.handle_clients(clients, is_candidate, self.now);

        let found = self.clients.finder.found();
        let leads_to_api = |client: &&Client| {
            client.carried_to.is_some() || found.contains_key(&client.dialled) || is_apiserver(client.dialled)
        };
        // A balancer that shares kubelet's cgroup dials the apiservers, which says nothing of kubelet.
        let is_balancers = |client: &Client| client.is_server && is_apiserver(client.dialled);
        let of_kubelet =
            clients.iter().filter(|client| client.role == Role::Kubelet && !is_balancers(client)).filter(leads_to_api);
        if let Some(dialled) =
            Some(BTreeSet::from_iter(of_kubelet.map(|client| client.dialled))).filter(|all| !all.is_empty())
        {
            self.clients.kubelet_dials = dialled;
        }
        self.clients.survey = survey;
    }

    pub(super) fn handle_shown(&mut self, address: SocketAddr, shown: Option<Shown>) {
        let mut backends: Vec<_> = self.seen.certificates.values().map(|certificate| certificate.fingerprint).collect();
        // A balancer that is itself a backend shows each of its apiservers' certificates in turn.
        backends
            .extend(shown.iter().filter(|_| self.seen.certificates.contains_key(&address)).map(|it| it.fingerprint));
        self.clients.finder.handle_shown(address, shown, &backends, self.now);
    }

    /// Tells the interceptor what the clients show, and takes a default VIP out of the way of an intercepted balancer.
    pub(super) fn advance_evidence(&mut self) {
        let Some(host) = &self.seen.host else { return };
        let listeners = host.listeners.as_deref().unwrap_or_default();
        let has_root_on =
            |port| listeners.iter().any(|bound| bound.port() == port && !host.listener_users.contains_key(bound));
        self.clients.has_run_control_plane |= CONTROL_PLANE_PORTS.into_iter().all(has_root_on);
        let (found, is_control_plane) = (self.clients.finder.found(), self.is_control_plane());
        let (kubelet_dials, only_listed) = (self.clients.kubelet_dials.clone(), self.only_listed());
        self.interceptor.set_evidence(Evidence { found: found.clone(), kubelet_dials, only_listed, is_control_plane });

        // Only root's listener wins a VIP, so another's needs kubelet's word for it.
        let is_roots = |address| {
            listeners.iter().any(|&bound| covers(bound, address) && !host.listener_users.contains_key(&bound))
        };
        let is_balancer = |&address: &SocketAddr| {
            let is_known =
                self.clients.balancers.contains(&address) || found.contains_key(&address) || is_roots(address);
            address.ip().is_loopback() && is_known && !is_control_plane
        };
        self.clients.balancers = self.interceptor.addresses().into_iter().filter(is_balancer).collect();

        let (mut vips, kind) = (self.config.local_vips.clone(), self.config.local_vip_kind);
        if kind != VipKind::NodeLocal && !self.config.endpoints.is_empty() {
            vips.retain(|vip| self.clients.balancers.iter().all(|balancer| balancer.port() != vip.port()));
        }
        if self.local_vips != (vips.clone(), kind) {
            self.lifecycle.set_local_vips(&vips, kind, self.now);
            self.interceptor.set_vips(vips.clone());
            self.local_vips = (vips, kind);
        }
    }

    pub(super) fn advance_surveys(&mut self) {
        if self.clients.survey_at <= self.now {
            self.clients.surveys = self.clients.surveys.saturating_add(1);
            self.clients.survey_at = self.now + back_off(self.clients.surveys, FIRST_SURVEY_GAP, SURVEY_INTERVAL);
            self.outbox.push(Effect::Survey(self.api_ports()));
        }
        self.outbox.effects.extend(self.clients.finder.poll(self.now).into_iter().map(Effect::Identify));
    }

    pub(super) fn coverage(&self, endpoints: &[EndpointStatus]) -> Coverage {
        let vips = [&self.local_vips.0[..], &self.config.floating_vips].concat();
        let addresses = Addresses {
            members: &self.members,
            vips: &vips,
            endpoints,
            unfit: self.interceptor.unfit_backends(),
            service: self.service.address(),
            found: self.clients.finder.found().into_keys().collect(),
            is_control_plane: self.is_control_plane(),
        };
        addresses.coverage(&self.clients.survey)
    }
}
