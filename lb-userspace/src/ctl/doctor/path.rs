//! Who holds each VIP's port, and a real connect through each VIP.

use std::{collections::BTreeSet, net::SocketAddr};

use lb_core::model::{PlanEntry, VipState, address::covers};

use super::{
    Outcome, Report, kernel, processes,
    trial::{self, TrialLock},
};
use crate::{
    config::Config,
    control::schema::{Status, Vip},
    kube::tls,
    sys::{
        address::VipAddress,
        diag,
        network::{self, VipRoute},
    },
};

pub async fn check(config: &Config, installed: Option<&Status>, plan: &[PlanEntry], report: &mut Report) {
    let vips = config.vips();
    if vips.iter().any(|vip| !vip.ip().is_loopback()) {
        let paths = plan.iter().filter_map(|entry| network::path(entry.address.ip(), None).ok()?);
        for index in paths.filter(|path| !path.local).map(|path| path.ifindex).collect::<BTreeSet<_>>() {
            kernel::other_programs_on_interface(index, report);
        }
    }
    let listeners = diag::listeners().unwrap_or_default();
    for &vip in &vips {
        let name = format!("port of {vip}");
        match listeners
            .iter()
            .find(|socket| covers(socket.local, vip))
            .map(|socket| processes::owner_of_socket(socket.inode))
        {
            None => report.add(Outcome::Ok, name, "no process listens on it"),
            Some(who) if who.starts_with("apiserver-lb ") || who.starts_with("kube-apiserver ") => {
                report.add(Outcome::Ok, name, format!("held by {who}"))
            }
            Some(who) => {
                report.add(Outcome::Warn, name, format!("held by {who}, which gets every connection until it stops"))
            }
        }
    }
    match installed {
        Some(status) => {
            for &vip in &vips {
                let (outcome, detail) = through_agent(status, vip).await;
                report.add(outcome, format!("connect to {vip}"), detail);
            }
        }
        None if plan.is_empty() => report.add(Outcome::Skip, "connect", "there is no backend to connect to"),
        None => through_trial(config, plan, report).await,
    }
}

async fn through_trial(config: &Config, plan: &[PlanEntry], report: &mut Report) {
    let Some(lock) = TrialLock::take(&config.dirs) else {
        return report.add(Outcome::Skip, "connect", "an agent has just started on this node: run this again");
    };
    if VipRoute::all().is_ok_and(|routes| !routes.is_empty()) || VipAddress::all().is_ok_and(|all| !all.is_empty()) {
        let advice = "another agent has been here: give its --state-dir and --pin-dir, or run `lbctl cleanup`";
        return report.add(Outcome::Warn, "connect", advice);
    }
    match trial::run(config, plan, lock).await {
        Ok(tried) => {
            for (vip, tried) in config.vips().iter().zip(tried) {
                let (outcome, word) = match tried.state {
                    VipState::Serving if tried.reason.is_none() => (Outcome::Ok, "worked"),
                    VipState::Serving => (Outcome::Warn, "worked"),
                    _ => (Outcome::Fail, "failed"),
                };
                let detail = format!("a trial of the {} dataplane {word}{}", tried.dataplane, reason_suffix(&tried));
                report.add(outcome, format!("connect to {vip}"), detail);
            }
        }
        Err(error) => report.add(Outcome::Fail, "connect", format!("{error:#}")),
    }
}

fn reason_suffix(vip: &Vip) -> String {
    vip.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default()
}

async fn through_agent(status: &Status, address: SocketAddr) -> (Outcome, String) {
    if status.unresponsive {
        return (Outcome::Fail, "the agent is running, but does not answer: look at its log, and restart it".into());
    }
    let Some(vip) = status.vips.iter().find(|vip| vip.address == address) else {
        return (Outcome::Fail, "the agent does not serve it: add it with --vip".into());
    };
    let reason = reason_suffix(vip);
    let state = format!("{} on the {} dataplane{reason}", vip.state, vip.dataplane);
    match (tls::fetch(address).await, vip.state) {
        (Err(error), _) => (Outcome::Fail, format!("{error}; {state}")),
        (Ok(_), VipState::Unattended) => {
            (Outcome::Warn, format!("{state}: start the agent, or nothing will fail over"))
        }
        (Ok(_), _) if !status.ready => (Outcome::Fail, format!("the agent is not ready; {state}")),
        (Ok(_), VipState::Yielded) => (Outcome::Ok, state),
        (Ok(_), _) => (if reason.is_empty() { Outcome::Ok } else { Outcome::Warn }, state),
    }
}
