//! kube-proxy, and the netfilter dataplane beside it.

use std::net::SocketAddr;

use lb_core::{
    frontends::netfilter::{Apply, Event, Failure, Plan, STEERING_LIFETIME, Target, Watching},
    model::Dataplane,
    node::Input,
};

use crate::{Machine, SERVICE, client::Connection, ms};

impl Machine {
    pub(crate) fn apply_netfilter(&mut self, Apply { plans, .. }: Apply) {
        let result = |plan: &Plan| match plan.target {
            Target::Service if !self.kernel.has_kube_proxy => Err(Failure::NotTranslated),
            Target::Endpoint if !self.kernel.has_nftables => Err(Failure::Kernel("no nftables".into())),
            _ => Ok(Watching { is_complete: true, bypassed_by: None }),
        };
        let results: Vec<_> = plans.iter().map(|plan| (plan.address, result(plan))).collect();
        // As on a real node, an address whose check fails stays in the table.
        let is_served = |plan: &Plan| result(plan).is_ok() || self.netfilter_plan(plan.address).is_some();
        self.kernel.netfilter = (plans.into_iter().filter(is_served).collect(), self.now);
        self.tell_later(ms(1), Input::Netfilter(Event::Applied(results)));
    }

    fn netfilter_plan(&self, address: SocketAddr) -> Option<&Plan> {
        self.kernel.netfilter.0.iter().find(|plan| plan.address == address)
    }

    /// The plan for an address, while it decides where new connections go.
    pub fn steering(&self, address: SocketAddr) -> Option<&Plan> {
        self.netfilter_plan(address)
            .filter(|plan| plan.steers() && self.now < self.kernel.netfilter.1 + STEERING_LIFETIME)
    }

    /// kube-proxy chooses at random among the listed apiservers, and knows nothing of their health.
    pub(crate) fn choose_in_netfilter(&mut self, address: SocketAddr) -> Option<SocketAddr> {
        let listed =
            self.control_plane.listed.iter().copied().filter(|_| address == SERVICE && self.kernel.has_kube_proxy);
        let choices = self.steering(address).map_or(listed.collect(), |plan| plan.good.clone());
        self.rng.choice(choices)
    }

    /// Whether the agent can find a connection that was made to `target`.
    pub(crate) fn is_followed(&self, target: SocketAddr, connection: &Connection) -> bool {
        connection
            .dataplane
            .is_some_and(|dataplane| dataplane != Dataplane::Netfilter || self.netfilter_plan(target).is_some())
    }

    /// A client of the Service is reset only if the Service has a better backend for it.
    pub(crate) fn can_reset(&self, target: SocketAddr, connection: &Connection) -> bool {
        let has_better = || self.netfilter_plan(SERVICE).is_some_and(|plan| plan.has_better_than(connection.peer));
        self.is_followed(target, connection) && (target != SERVICE || has_better())
    }
}
