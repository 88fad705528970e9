//! kube-proxy, and the netfilter dataplane beside it.

use std::net::SocketAddr;

use lb_core::{
    frontends::service::{Action, Event, Obstacle, Outcome, STEERING_LIFETIME, ServicePlan},
    model::Dataplane,
    node::Input,
};

use crate::{Machine, client::Connection, ms};

impl Machine {
    pub(crate) fn perform_for_service(&mut self, action: Action) {
        let Action::Apply { plan, .. } = action else { return self.kernel.service = None };
        let outcome = if self.kernel.has_kube_proxy {
            self.kernel.service = Some((plan, self.now));
            Outcome::Watching { is_complete: true, bypassed_by: None }
        } else {
            Outcome::Impossible(Obstacle::NotTranslated)
        };
        self.tell_later(ms(1), Input::Service(Event::Applied(outcome)));
    }

    /// The plan, while it takes the choice from kube-proxy.
    pub fn steering(&self) -> Option<&ServicePlan> {
        let (plan, renewed_at) = self.kernel.service.as_ref()?;
        (plan.steers() && self.now < *renewed_at + STEERING_LIFETIME).then_some(plan)
    }

    /// kube-proxy chooses at random among the listed apiservers, and knows nothing of their health.
    pub(crate) fn choose_for_service(&mut self) -> Option<SocketAddr> {
        let listed = Vec::from_iter(self.control_plane.listed.iter().copied().filter(|_| self.kernel.has_kube_proxy));
        let choices = self.steering().map_or(listed, |plan| plan.good.clone());
        self.rng.choice(choices)
    }

    /// Whether the agent can find the connection.
    pub(crate) fn is_followed(&self, connection: &Connection) -> bool {
        connection.dataplane.is_some_and(|dataplane| dataplane != Dataplane::Netfilter || self.kernel.service.is_some())
    }

    /// A client of the Service is reset only if the Service has a better backend for it.
    pub(crate) fn can_reset(&self, connection: &Connection) -> bool {
        let has_better = || self.kernel.service.as_ref().is_some_and(|(plan, _)| plan.has_better_than(connection.peer));
        connection.dataplane.is_some_and(|dataplane| dataplane != Dataplane::Netfilter || has_better())
    }
}
