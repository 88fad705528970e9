//! The node's clients that have no failover.

use std::collections::BTreeSet;

use lb_core::{coverage::KubeletState, frontends::service::PodsState};

use super::{CheckResult, Findings};
use crate::control::schema::Status;

const MOST_NAMED: usize = 8;

pub fn check(status: &Status, findings: &mut Findings) {
    let result = |is_well| if is_well { CheckResult::Ok } else { CheckResult::Warn };
    if let Some(clients) = &status.clients {
        findings.add(result(clients.kubelet == KubeletState::Protected), "kubelet", clients.of_kubelet());
        let lines: BTreeSet<_> = clients
            .unprotected
            .iter()
            .map(|it| format!("{} to {} has no failover, since {}", it.client, it.dials, it.reason))
            .collect();
        lines.iter().take(MOST_NAMED).for_each(|line| findings.add(CheckResult::Warn, "clients", line));
        match lines.len() {
            0 => findings.add(CheckResult::Ok, "clients", "none is without failover"),
            1..=MOST_NAMED => {}
            _ => findings.add(CheckResult::Warn, "clients", "there are more, which `lbctl status` lists"),
        }
    }
    if let Some(pods) = status.pods.as_ref().filter(|pods| pods.state != PodsState::Off) {
        findings.add(result(pods.state == PodsState::Protected), "pods", pods);
    }
}
