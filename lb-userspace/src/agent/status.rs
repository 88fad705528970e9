//! Turns the node's status into what `lbctl` and the health port are given.

use std::{collections::BTreeMap, net::SocketAddr};

use lb_core::{
    frontends::{endpoint::EndpointStatus, vip::VipStatus},
    status::{self, BackendStatus},
};

use super::Agent;
use crate::control::schema::{self, Backend, Endpoint, Status, Vip};

/// The status without its counts of connections, which the loop does not wait for.
pub struct StatusDraft {
    status: Status,
    of_node: status::Status,
}

impl StatusDraft {
    /// `counts` is None if they could not be read.
    pub fn finish(self, counts: Option<BTreeMap<SocketAddr, u64>>) -> Status {
        let counts_incomplete = !counts.as_ref().is_some_and(|counts| self.of_node.trusts_counts(counts));
        let mut status = Status { counts_incomplete, ..self.status };
        status.add_connections(counts.unwrap_or_default());
        status
    }
}

impl Agent {
    pub(super) fn status_draft(&self) -> StatusDraft {
        let (of_node, recorder) = (self.node.status(), &self.recorder);
        let agent = schema::Agent {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: self.started.elapsed().as_secs(),
            discovery: of_node.discovery,
            sync_age_seconds: of_node.sync_age.map(|age| age.as_secs()),
            calico: recorder.calico_summary.clone(),
            watches_drains: of_node.watches_drains,
            settings_problem: recorder.settings_problem.clone(),
            kubeconfig: self.config.kubeconfig.clone(),
            cgroup: self.config.cgroup.clone(),
            covered_cgroup: self.dataplanes.environment.inspector.covered_cgroup(),
            rounding_seed: of_node.rounding_seed,
        };
        let vip = |vip: &VipStatus| Vip { since: recorder.since("vip", vip.address, &vip.state), ..vip.into() };
        let endpoint = |status: &EndpointStatus| {
            let since = status.address.and_then(|address| recorder.since("endpoint", address, &status.state));
            Endpoint { since, ..status.into() }
        };
        let backend = |status: &BackendStatus| Backend {
            since: recorder.since("backend", status.entry.address, &status.entry.state),
            ..status.into()
        };
        let status = Status {
            agent: Some(agent),
            ready: of_node.ready,
            vips: of_node.vips.iter().map(vip).collect(),
            endpoints: of_node.endpoints.iter().map(endpoint).collect(),
            pods: Some(of_node.pods.clone().into()),
            clients: Some(of_node.clients.clone().into()),
            backends: of_node.backends.iter().map(backend).collect(),
            floating: self.floating.as_ref().and_then(|floating| floating.status.clone()),
            warnings: of_node.warnings.clone(),
            ..Status::default()
        };
        StatusDraft { status, of_node }
    }
}
