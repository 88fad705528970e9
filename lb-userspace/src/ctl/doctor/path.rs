//! Who holds each VIP's port, and a real connect through each VIP.

use std::{collections::BTreeSet, net::SocketAddr};

use lb_core::{
    frontends::vip::ROOT,
    model::{PlanEntry, VipState, address::covers},
};

use super::{
    CheckResult, Findings, kernel, processes,
    trial::{self, TrialLock},
};
use crate::{
    config::Config,
    control::{
        self,
        schema::{Status, Vip},
    },
    kube::tls,
    sys::{
        address::VipAddress,
        diag,
        network::{self, VipRoute},
    },
};

pub async fn check(config: &Config, installed: Option<&Status>, plan: &[PlanEntry], findings: &mut Findings) {
    let mut vips = config.vips();
    if let Some(status) = installed.filter(|status| config.given_vips.is_empty() && !status.endpoints.is_empty()) {
        // A default VIP makes way for an intercepted balancer that has its port.
        vips.retain(|&vip| !vip.ip().is_loopback() || status.vips.iter().any(|served| served.address == vip));
    }
    if vips.iter().any(|vip| !vip.ip().is_loopback()) {
        let paths = plan.iter().filter_map(|entry| network::path(entry.address.ip(), None).ok()?);
        for index in paths.filter(|path| !path.local).map(|path| path.ifindex).collect::<BTreeSet<_>>() {
            kernel::other_programs_on_interface(index, findings);
        }
    }
    let listeners = diag::listeners().unwrap_or_default();
    for &vip in &vips {
        let name = format!("port of {vip}");
        let listener = listeners.iter().find(|socket| covers(socket.local, vip));
        let is_unprivileged = listener.is_some_and(|socket| socket.uid != ROOT);
        match listener.map(|socket| processes::owner_of_socket(socket.inode)) {
            None => findings.add(CheckResult::Ok, name, "no process listens on it"),
            Some(who)
                if who.starts_with("apiserver-lb ")
                    || who.starts_with("kube-apiserver ")
                    || !config.expects_clients_on(vip) =>
            {
                findings.add(CheckResult::Ok, name, format!("held by {who}"))
            }
            Some(who) if is_unprivileged => findings.add(
                CheckResult::Warn,
                name,
                format!("held by {who}, which gets its own user's connections, and without eBPF all of them"),
            ),
            Some(who) => findings.add(
                CheckResult::Warn,
                name,
                format!("held by {who}, which gets every connection until it stops"),
            ),
        }
    }
    match installed {
        Some(status) => {
            for &vip in &vips {
                let (outcome, detail) = through_agent(config, status, vip).await;
                findings.add(outcome, format!("connect to {vip}"), detail);
            }
        }
        None if plan.is_empty() => findings.add(CheckResult::Skip, "connect", "there is no backend to connect to"),
        None => through_trial(config, plan, findings).await,
    }
}

async fn through_trial(config: &Config, plan: &[PlanEntry], findings: &mut Findings) {
    let Some(lock) = TrialLock::take(&config.dirs) else {
        return findings.add(CheckResult::Skip, "connect", "an agent has just started on this node: run this again");
    };
    if VipRoute::all().is_ok_and(|routes| !routes.is_empty()) || VipAddress::all().is_ok_and(|all| !all.is_empty()) {
        let advice = "another agent has been here: give its --state-dir and --pin-dir, or run `lbctl cleanup`";
        return findings.add(CheckResult::Warn, "connect", advice);
    }
    match trial::run(config, plan, lock).await {
        Ok(tried) => {
            for (vip, tried) in config.vips().iter().zip(tried) {
                let (outcome, word) = match tried.state {
                    VipState::Serving if tried.reason.is_none() => (CheckResult::Ok, "worked"),
                    VipState::Serving => (CheckResult::Warn, "worked"),
                    _ => (CheckResult::Fail, "failed"),
                };
                let detail = format!("a trial of the {} dataplane {word}{}", tried.dataplane, reason_suffix(&tried));
                findings.add(outcome, format!("connect to {vip}"), detail);
            }
        }
        Err(error) => findings.add(CheckResult::Fail, "connect", format!("{error:#}")),
    }
}

fn reason_suffix(vip: &Vip) -> String {
    vip.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default()
}

async fn through_agent(config: &Config, status: &Status, address: SocketAddr) -> (CheckResult, String) {
    if status.unresponsive && !config.dirs.state.join(control::SOCKET).exists() {
        let remedy = format!("the agent has no control socket: make {} writable", config.dirs.state.display());
        return match tls::fetch(address).await {
            Ok(_) => (CheckResult::Warn, remedy),
            Err(error) => (CheckResult::Fail, format!("{error}; {remedy}")),
        };
    }
    if status.unresponsive {
        return (
            CheckResult::Fail,
            "the agent is running, but does not answer: look at its log, and restart it".into(),
        );
    }
    let Some(vip) = status.vips.iter().find(|vip| vip.address == address) else {
        return (CheckResult::Fail, "the agent does not serve it: add it with --vip".into());
    };
    let reason = reason_suffix(vip);
    if vip.optional && vip.state == VipState::Yielded {
        return (CheckResult::Ok, format!("no client is meant to use it{reason}"));
    }
    let state = format!("{} on the {} dataplane{reason}", vip.state, vip.dataplane);
    match (tls::fetch(address).await, vip.state) {
        (Err(error), _) => (CheckResult::Fail, format!("{error}; {state}")),
        (Ok(_), VipState::Unattended) => {
            (CheckResult::Warn, format!("{state}: start the agent, or nothing will fail over"))
        }
        (Ok(_), _) if !status.ready => (CheckResult::Fail, format!("the agent is not ready; {state}")),
        (Ok(_), VipState::Yielded) => (CheckResult::Ok, state),
        (Ok(_), _) => (if reason.is_empty() { CheckResult::Ok } else { CheckResult::Warn }, state),
    }
}
