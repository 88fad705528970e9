//! Passes each state machine's conclusions on to the next, and starts the actions that they ask for.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::anyhow;
use lb_core::{
    membership,
    model::{BackendState, Dataplane, PlanEntry, Time, VipState},
    pool,
    vip::{HostView, VipStatus},
};
use tokio::time::timeout;
use tracing::trace;

use super::{Agent, FIRST_PLAN_TIMEOUT, message::Message, queries::FRESHNESS_TIMEOUT, systemd};
use crate::{
    host::cilium::Cilium,
    kube::calico::keeper::ProvenVips,
    probe::{ProbeReport, readyz},
    sys::{bpf::AttachType, thread::blocking},
};

/// At a stop, the disk gets this long to take the cache, and as long for the history.
const LAST_SAVE_TIMEOUT: Duration = Duration::from_secs(1);

impl Agent {
    /// Does whatever is due. The plan goes out before any reset, so that a client which is reset finds a better backend.
    pub(super) fn advance(&mut self, now: Time) {
        let (mut membership_actions, mut pool_actions) = (Vec::new(), Vec::new());
        // A new plan can end the need for an inherited backend, and so change the members once more.
        loop {
            membership_actions.extend(self.membership.poll(now));
            self.update_members(now);
            pool_actions.extend(self.pool.poll(now));
            if !self.update_plan(now) {
                break;
            }
        }
        self.advance_lifecycle(now);
        self.advance_disconnects(now);
        self.journal.poll(now);
        for (backend, action) in pool_actions {
            trace!(%backend, ?action, "pool");
            self.perform_pool_action(backend, action, now);
        }
        for action in membership_actions {
            trace!(?action, "membership");
            self.perform_membership_action(action);
        }
    }

    fn update_members(&mut self, now: Time) {
        if self.members == self.membership.members() {
            return;
        }
        let before = std::mem::replace(&mut self.members, self.membership.members().into());
        for gone in before.iter().filter(|old| self.members.iter().all(|new| new.address != old.address)) {
            self.metrics.forget_backend(gone.address);
        }
        self.pool.set_members(&self.members, now);
        self.probers.retain(&self.members);
        self.watch_members();
    }

    fn member_ips(&self) -> BTreeSet<IpAddr> {
        self.membership.members().iter().map(|member| member.address.ip()).collect()
    }

    /// The host is first read after the inventory, which tells it which programs on the cgroup are ours.
    pub(super) fn watch_members(&self) {
        if self.inventory.is_some() {
            self.host.watch(self.member_ips());
        }
    }

    /// Returns true if the plan has changed.
    fn update_plan(&mut self, now: Time) -> bool {
        let plan = self.pool.plan(now);
        if *self.plan.borrow() == plan {
            return false;
        }
        let own_states = |plan: &[PlanEntry]| -> Vec<_> {
            let is_own = |entry: &&PlanEntry| self.members.iter().any(|m| m.own && m.address == entry.address);
            plan.iter().filter(is_own).map(|entry| entry.state).collect()
        };
        if own_states(&plan) != own_states(&self.plan.borrow()) {
            // This node's own apiserver may have started or stopped listening.
            self.host.poll_now();
        }
        self.journal.record_plan(&plan, &self.pool, &self.metrics, now);
        self.membership.handle_plan(&plan, now);
        self.lifecycle.set_plan(&plan);
        self.plan.send_replace(plan);
        true
    }

    fn advance_lifecycle(&mut self, now: Time) {
        let (Some(inventory), Some(host)) = (&self.inventory, &self.host_state) else { return };
        self.lifecycle.set_host(HostView {
            listeners: host.listeners.clone(),
            listener_users: host.listener_users.clone(),
            own_apiserver: self.membership.own_apiserver(),
            cilium_needs_cgroup_hooks: host.cilium == Cilium::WithoutSocketBalancer,
            cilium_needs_ipv6_hook: host.cilium.unused_hooks().contains(&AttachType::BPF_CGROUP_INET6_CONNECT),
            address_owners: host.address_owners.clone(),
        });
        if !self.lifecycle.is_started() {
            // Until every backend has been looked up, the proxy could take the port of this node's own apiserver.
            if host.backends != self.member_ips() || !(self.pool.is_settled() || now >= FIRST_PLAN_TIMEOUT) {
                return;
            }
            self.lifecycle.start(|dataplane| inventory.of(dataplane));
        }
        self.advance_interceptor(now);
        for action in self.lifecycle.poll(now) {
            trace!(?action, "lifecycle");
            self.dataplanes.perform(action);
        }
        self.interceptor.set_hooks(self.lifecycle.hooks());
        if self.lifecycle.fatal_fault().is_none() {
            self.journal.record_endpoints(self.interceptor.status());
            let vips = self.lifecycle.status();
            self.publish_vips(&vips);
            self.update_candidacy(&vips, now);
        }
    }

    /// Tells the log, systemd and Calico's keeper how the VIPs stand.
    fn publish_vips(&mut self, vips: &[VipStatus]) {
        for vip in vips {
            self.journal.record_vip(vip.into());
        }
        self.journal.record_warnings(self.warnings(vips));
        self.update_unit(vips);
        if vips.iter().all(|vip| vip.ready) {
            // Where the connect hook stands in for tc, pods still use the proxy.
            let is_stand_in = |vip: &VipStatus| vip.dataplane == Dataplane::Socket && !vip.address.ip().is_loopback();
            let for_clients = || vips.iter().filter(|vip| !vip.is_optional);
            let proxied = for_clients().any(|vip| vip.dataplane == Dataplane::Proxy || is_stand_in(vip));
            let proven = Some(ProvenVips { vips: for_clients().map(|vip| vip.address).collect(), proxied });
            self.proven_vips.send_if_modified(|current| std::mem::replace(current, proven.clone()) != proven);
        }
    }

    /// The agent has started once each VIP has a dataplane or a reason for having none. It waits for no backend, because
    /// during `kubeadm init` none starts before kubelet does.
    fn update_unit(&mut self, vips: &[VipStatus]) {
        let has_started = self.unit_status.is_some();
        let is_settled =
            |vip: &VipStatus| vip.installed || (vip.state == VipState::Unserved && !self.lifecycle.is_busy());
        if !has_started && !vips.iter().all(is_settled) {
            return;
        }
        let states = vips.iter().map(|vip| format!("{} {} ({})", vip.address, vip.state, vip.dataplane));
        let status = states.collect::<Vec<_>>().join(", ");
        if self.unit_status.as_ref() != Some(&status) {
            systemd::set_status(self.unit_status.insert(status));
        }
        if !has_started {
            systemd::report_started();
        }
    }

    fn perform_pool_action(&mut self, backend: SocketAddr, action: pool::Action, now: Time) {
        match action {
            pool::Action::Probe => self.probers.probe(backend, readyz::FULL, now),
            pool::Action::QuickProbe => self.probers.probe(backend, readyz::QUICK, now),
            pool::Action::ProbeNewConnection { with_request } => {
                self.probers.probe_new_connection(backend, with_request, now)
            }
            pool::Action::AskForAck => self.probers.ask_for_ack(backend),
            pool::Action::SendKeepalives => self.dataplanes.send_keepalives(backend),
            pool::Action::CloseProbeConnection => self.probers.close(backend),
            pool::Action::SynProbe => self.probers.send_syn(backend, now),
            pool::Action::ClearPassOver => self.dataplanes.clear_pass_over(backend),
            pool::Action::CheckRecentTraffic { since } => {
                let (inspector, since) = (self.environment.inspector.clone(), self.started + since);
                self.inbox.spawn(async move {
                    let found = blocking(move || Ok(inspector.has_recent_traffic(backend, since.elapsed()))).await;
                    Message::Probe(
                        backend,
                        ProbeReport::Evidence(pool::Event::RecentTraffic { found: found.unwrap_or(false) }),
                    )
                });
            }
            pool::Action::ResetWaiting => {
                let (reset, state) = (self.dataplanes.reset_backend(backend, true, None), BackendState::Dead);
                self.inbox.spawn(async move { Message::ResetFinished { backend, state, outcome: reset.await } });
            }
            pool::Action::Reset(state) => {
                self.withdraw_if_own(backend);
                let reset = self.dataplanes.reset_backend(backend, false, None);
                self.inbox.spawn(async move { Message::ResetFinished { backend, state, outcome: reset.await } });
            }
        }
    }

    fn perform_membership_action(&mut self, action: membership::Action) {
        match action {
            membership::Action::CountConnections => {
                let (inspector, applied) = (self.environment.inspector.clone(), self.dataplanes.flush());
                // Before the dataplanes have started, the connections that they will adopt cannot be seen.
                let can_count = self.lifecycle.is_started();
                self.inbox.spawn(async move {
                    applied.await;
                    let connected = blocking(move || inspector.connected_backends()).await.ok().filter(|_| can_count);
                    Message::Membership(membership::Event::Counted(connected))
                });
            }
            membership::Action::Save(cache) => {
                let (saved, applied) = (self.cache_writer.save(cache), self.dataplanes.flush());
                let drain_replies = std::mem::take(&mut self.drain_replies);
                self.saves_in_flight += 1;
                self.inbox.spawn(async move {
                    let result = saved.await;
                    let _ = timeout(FRESHNESS_TIMEOUT, applied).await;
                    for reply in drain_replies {
                        let unsaved =
                            |error| anyhow!("the change is in force, but will not survive a restart: {error}");
                        let _ = reply.send(result.clone().map_err(unsaved));
                    }
                    Message::Membership(membership::Event::Saved { ok: result.is_ok() })
                });
            }
        }
    }

    /// Saves the cache and stops the dataplanes. After a fatal fault, it also removes those that this agent installed.
    pub(super) async fn stop(self, has_failed: bool) {
        if self.saves_in_flight > 0 || self.membership.has_unsaved_changes() {
            let _ = timeout(LAST_SAVE_TIMEOUT, self.cache_writer.save(self.membership.cache().clone())).await;
        }
        let _ = timeout(LAST_SAVE_TIMEOUT, self.journal.history.flush()).await;
        // What an earlier agent left is still forwarding, and taking it away would make things worse.
        self.dataplanes.stop(|dataplane| has_failed && self.lifecycle.installed_afresh(dataplane)).await;
    }
}
