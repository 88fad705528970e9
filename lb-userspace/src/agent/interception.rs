//! Connects the interceptor with the lifecycle, and starts the actions that it asks for.

use std::{net::SocketAddr, sync::Arc};

use lb_core::{
    intercept::{Action, Event, Lookup},
    membership,
    model::Time,
    pool::Identity,
};
use tokio::task::spawn_local;
use tracing::{debug, info, warn};

use super::{Agent, message::Message};
use crate::{
    config::InterceptTarget,
    dataplane::socket::preexisting_connections,
    intercept,
    probe::readyz::{self, Prober},
    sys::thread::blocking,
};

impl Agent {
    pub(super) fn start_lookups(&self, has_credentials: bool) {
        for (endpoint, given) in self.config.intercept.iter().enumerate() {
            let report = self.inbox.reporter(move |lookup| Message::Intercept(Event::LookedUp { endpoint, lookup }));
            match given {
                InterceptTarget::Given(seed) => drop(spawn_local(intercept::follow(seed.clone(), true, report))),
                InterceptTarget::Auto if has_credentials => {
                    spawn_local(intercept::follow_auto(self.api_access(), self.config.kubeconfig.is_some(), report));
                }
                InterceptTarget::Auto => report(Lookup::Failed(intercept::NO_CREDENTIALS.into())),
            }
        }
    }

    pub(super) fn handle_intercept_event(&mut self, event: Event, now: Time) {
        self.interceptor.handle_event(event, now);
        let addresses = self.interceptor.addresses();
        if *self.endpoints.borrow() != addresses {
            self.membership.handle_event(membership::Event::Endpoints(addresses.clone()), now);
            self.host.watch_endpoints(addresses.iter().map(SocketAddr::ip).collect());
            self.endpoints.send_replace(addresses);
        }
    }

    /// Call this before the lifecycle is polled, so that the hook gets the plan and the interceptions together.
    pub(super) fn advance_interceptor(&mut self, now: Time) {
        self.interceptor.set_plan(&self.plan.borrow(), self.membership.own_apiserver().map(|own| own.address));
        self.interceptor.set_hooks(self.lifecycle.hooks());
        for action in self.interceptor.poll(now) {
            debug!(?action, "intercept");
            self.perform_intercept_action(action);
        }
        self.lifecycle.set_interceptions(self.interceptor.interceptions());
    }

    fn perform_intercept_action(&self, action: Action) {
        match action {
            Action::Handshake { endpoint, host, server, backends } => {
                let credentials = self.credentials.borrow().clone();
                self.inbox.spawn(async move {
                    let result = intercept::handshake(&host, server, backends.as_deref(), credentials.as_deref()).await;
                    Message::Intercept(Event::HandshakeEnded { endpoint, host, server, result })
                });
            }
            Action::ProbeEndpoint { address } => {
                let mut prober = Prober::new(address, self.credentials.clone(), Arc::new(drop));
                self.inbox.spawn(async move {
                    let (outcome, identity) = prober.probe(readyz::QUICK).await;
                    let has_passed = outcome.is_pass() && !matches!(identity, Identity::Foreign(_));
                    Message::Intercept(Event::EndpointProbed { address, has_passed })
                });
            }
            Action::GiveBack { address, backend, state, only_waiting } => {
                let reset = self.dataplanes.reset_backend(backend, only_waiting, Some(address));
                self.inbox.spawn(async move { Message::ResetFinished { backend, state, outcome: reset.await } });
            }
            Action::ListConnections { address } => {
                let environment = self.environment.clone();
                self.inbox.spawn(async move {
                    let listed = blocking(move || preexisting_connections::list(address, &environment)).await;
                    let failed = |error: &_| debug!("cannot list the connections to {address}: {error:#}");
                    Message::Intercept(Event::Listed { address, connections: listed.inspect_err(failed).ok() })
                });
            }
            Action::Move { address, connection } => {
                let (client, metrics) = (connection.client, self.metrics.clone());
                self.inbox.spawn(async move {
                    match blocking(move || preexisting_connections::reset(address, client)).await {
                        Ok(true) => {
                            metrics.count_move();
                            info!(
                                "endpoint {address}: reset the connection from {client}, which is older than the hook"
                            );
                        }
                        Ok(false) => debug!("endpoint {address}: the connection from {client} did not take its RST"),
                        Err(error) => warn!("endpoint {address}: cannot move the connection from {client}: {error:#}"),
                    }
                    Message::Intercept(Event::MoveEnded { address })
                });
            }
        }
    }
}
