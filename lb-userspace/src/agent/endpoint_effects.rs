//! Starts the effects that concern an intercepted endpoint.

use std::{net::SocketAddr, sync::Arc};

use lb_core::{
    backends::pool::Identity,
    coverage::Ports,
    frontends::endpoint::{Action, Event},
    node::Input,
};
use tracing::{debug, info, warn};

use super::{Agent, metrics::Metrics};
use crate::{
    dataplane::{socket::preexisting_connections, survey},
    intercept,
    probe::readyz::{self, Prober},
    sys::thread::blocking,
};

impl Agent {
    /// The future ends when the loop has been sent the result.
    pub(super) fn survey(&self, ports: Ports) -> impl Future<Output = ()> + use<> {
        let (environment, inbox) = (self.dataplanes.environment.clone(), self.inbox.clone());
        async move {
            inbox.send(Input::Surveyed(
                blocking(move || survey::take(&ports, &environment)).await.map_err(|error| format!("{error:#}")),
            ))
        }
    }

    pub(super) fn identify(&self, address: SocketAddr) {
        let credentials = self.api.credentials.borrow().clone();
        self.inbox.spawn(async move {
            Input::Identified(address, intercept::identify(address, credentials.as_deref()).await)
        });
    }

    pub(super) fn perform_for_endpoint(&self, action: Action) {
        debug!(?action, "intercept");
        match action {
            Action::Handshake { host, server, backends } => {
                let credentials = self.api.credentials.borrow().clone();
                self.inbox.spawn(async move {
                    let result = intercept::handshake(&host, server, backends.as_deref(), credentials.as_deref()).await;
                    Input::Endpoint(Event::HandshakeEnded { host, server, result })
                });
            }
            Action::ProbeEndpoint { address } => {
                let mut prober = Prober::new(address, self.api.credentials.clone(), Arc::new(drop));
                self.inbox.spawn(async move {
                    let (outcome, identity) = prober.probe(readyz::QUICK).await;
                    let has_passed = outcome.is_pass() && !matches!(identity, Identity::Foreign(_));
                    Input::Endpoint(Event::EndpointProbed { address, has_passed })
                });
            }
            Action::GiveBack { address, backend, state, only_waiting } => {
                self.reset(backend, state, only_waiting, Some(address))
            }
            Action::ListConnections { address } => {
                let environment = self.dataplanes.environment.clone();
                self.inbox.spawn(async move {
                    let listed = blocking(move || preexisting_connections::list(address, &environment)).await;
                    let failed = |error: &_| debug!("cannot list the connections to {address}: {error:#}");
                    Input::Endpoint(Event::Listed { address, connections: listed.inspect_err(failed).ok() })
                });
            }
            Action::Move { address, clients } => {
                let metrics = self.recorder.metrics.clone();
                tokio::task::spawn_blocking(move || {
                    clients.into_iter().for_each(|client| move_client(address, client, &metrics))
                });
            }
        }
    }
}

fn move_client(address: SocketAddr, client: SocketAddr, metrics: &Metrics) {
    match preexisting_connections::reset(address, client) {
        Ok(true) => {
            metrics.count_move();
            info!("endpoint {address}: reset the connection from {client}, which is older than the hook");
        }
        Ok(false) => info!("endpoint {address}: the connection from {client} did not take its RST"),
        Err(error) => warn!("endpoint {address}: cannot move the connection from {client}: {error:#}"),
    }
}
