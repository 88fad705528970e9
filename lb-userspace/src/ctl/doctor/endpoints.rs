//! Whether each endpoint is intercepted, or would be.

use std::net::SocketAddr;

use futures_util::future::join_all;
use lb_core::{
    frontends::endpoint::{Action, Event, Evidence, Lookup},
    model::{EndpointState, PlanEntry, Seed, Time},
};

use super::{CheckResult, Findings};
use crate::{
    config::{Config, InterceptTarget},
    control::schema::{self, Status},
    host::resolver,
    intercept,
    kube::credentials::Credentials,
    sys::network,
};

/// Whether the kubeconfig's server is one of the endpoints.
pub fn includes(config: &Config, server: &Seed) -> bool {
    config.intercept.iter().any(|endpoint| endpoint.given().is_none_or(|given| given == server))
}

fn name(endpoint: &schema::Endpoint) -> String {
    match endpoint.address.filter(|address| address.to_string() != endpoint.endpoint) {
        Some(address) => format!("endpoint {} at {address}", endpoint.endpoint),
        None => format!("endpoint {}", endpoint.endpoint),
    }
}

/// An endpoint that is left alone still serves the node, so none of this is a failure.
fn add(endpoint: &schema::Endpoint, when_intercepted: &str, findings: &mut Findings) {
    let (result, detail) = match (endpoint.state, &endpoint.reason) {
        (EndpointState::Yielded, Some(reason)) => (CheckResult::Ok, reason.clone()),
        (EndpointState::Unattended, Some(reason)) => (CheckResult::Warn, reason.clone()),
        (_, Some(reason)) => (CheckResult::Warn, format!("it is left alone: {reason}")),
        (EndpointState::Unattended, _) => (CheckResult::Warn, "start the agent, or nothing will fail over".into()),
        (EndpointState::Intercepted, _) => match endpoint.older_connections {
            Some(count @ 1..) => {
                (CheckResult::Warn, format!("{when_intercepted}, but {count} older connections still use it"))
            }
            _ => (CheckResult::Ok, when_intercepted.into()),
        },
        _ => (CheckResult::Warn, "no connect has gone through the hook lately: run this again".into()),
    };
    findings.add(result, name(endpoint), detail);
}

/// A running agent has tested its hook within the last half minute.
pub fn check_agents(status: &Status, findings: &mut Findings) {
    status.endpoints.iter().for_each(|endpoint| add(endpoint, "it is intercepted", findings));
}

/// Makes the checks that an agent would make. Whether the hook can be had is checked with the kernel.
pub async fn check(
    config: &Config,
    credentials: Option<&Credentials>,
    client: Option<&kube::Client>,
    plan: &[PlanEntry],
    own_apiserver: Option<SocketAddr>,
    findings: &mut Findings,
) {
    let mut interceptor = config.for_node().interceptor(fastrand::u64(..));
    interceptor.set_plan(plan, own_apiserver);
    interceptor.set_evidence(Evidence { is_control_plane: own_apiserver.is_some(), ..Evidence::default() });
    for (endpoint, given) in config.intercept.iter().enumerate() {
        let server = credentials.and_then(|credentials| credentials.server.clone());
        let seed = match (given, server, client) {
            (InterceptTarget::Given(seed), ..) => Ok(seed.clone()),
            (InterceptTarget::Auto, Some(server), _) => Ok(server),
            (InterceptTarget::Auto, None, Some(client)) => {
                intercept::cluster_info(client).await.map_err(|error| error.to_string())
            }
            (InterceptTarget::Auto, None, None) => Err("which endpoint it is cannot be found out yet".into()),
        };
        let lookup = match seed {
            Ok(seed) => intercept::lookup(
                &seed,
                given.given().is_some() || config.kubeconfig.is_some(),
                resolver::resolve(&seed).await,
            ),
            Err(why) => Lookup::Failed(why),
        };
        interceptor.handle_event(Event::LookedUp { endpoint, lookup }, Time::ZERO);
    }
    let others = interceptor
        .addresses()
        .into_iter()
        .map(|address| address.ip())
        .filter(|ip| !config.floating.ips().contains(ip));
    interceptor.set_served_here(others.filter(|&ip| network::is_local(ip).unwrap_or(false)).collect());
    let handshake = async |action| {
        let Action::Handshake { host, server, backends } = action else { return None };
        let result = intercept::handshake(&host, server, backends.as_deref(), credentials).await;
        Some(Event::HandshakeEnded { host, server, result })
    };
    for event in join_all(interceptor.poll(Time::ZERO).into_iter().map(handshake)).await.into_iter().flatten() {
        interceptor.handle_event(event, Time::ZERO);
    }
    for status in &interceptor.status() {
        let state = if status.reason.is_none() { EndpointState::Intercepted } else { status.state };
        let endpoint = schema::Endpoint { state, ..status.into() };
        add(&endpoint, "the certificates allow it to be intercepted", findings);
    }
}
