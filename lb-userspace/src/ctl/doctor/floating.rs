//! The floating VIP's LAN, and who answers for the address there.

use std::net::SocketAddr;

use lb_core::model::AddressOwner;
use lb_floating::election::format_mac;

use super::{CheckResult, Findings};
use crate::{
    config::Config,
    control::schema::{Floating, Status},
    floating::l2,
    sys::address::{self, Lan},
};

pub async fn check(config: &Config, installed: Option<&Status>, findings: &mut Findings) {
    let (vips, agent_view) = (&config.floating.vips, installed.and_then(|status| status.floating.as_ref()));
    let lans = match l2::find_lans(vips, config.interface.as_deref()) {
        Ok(lans) => lans,
        Err(problem) => {
            return vips.iter().for_each(|vip| findings.add(CheckResult::Fail, format!("floating {vip}"), &problem));
        }
    };
    for (&vip, lan) in vips.iter().zip(lans) {
        let is_shared = address::other_owner(vip.ip()).is_ok_and(|owner| owner == Some(AddressOwner::Service));
        let (outcome, detail) = match l2::shared_address_problem(vip.ip(), &lan).filter(|_| is_shared) {
            Some(problem) => (CheckResult::Fail, problem),
            None => who_holds(vip, lan, agent_view).await,
        };
        findings.add(outcome, format!("floating {vip}"), detail);
    }
}

async fn who_holds(vip: SocketAddr, lan: Lan, agent_view: Option<&Floating>) -> (CheckResult, String) {
    let name = lan.name.clone();
    match (l2::who_has(vip, lan).await.map(|holder| (name, holder.map(format_mac))), agent_view) {
        (Err(problem), _) => (CheckResult::Fail, problem),
        (_, Some(agent_view)) if agent_view.problem.is_some() => (CheckResult::Fail, agent_view.holder_detail()),
        (Ok((_, Some(other))), Some(agent_view)) if agent_view.held => (
            CheckResult::Fail,
            format!("this node holds it, but {other} answers too: take the address off that machine"),
        ),
        (Ok((lan, None)), Some(agent_view)) if agent_view.held => {
            (CheckResult::Ok, format!("this node holds it on {lan}"))
        }
        (Ok((lan, Some(holder))), Some(_)) => (CheckResult::Ok, format!("{holder} holds it on {lan}")),
        (Ok((lan, None)), Some(_)) => {
            (CheckResult::Fail, format!("nobody on {lan} holds it: see `lbctl status` on each control-plane node"))
        }
        (Ok((lan, None)), None) => (CheckResult::Ok, format!("it is free on {lan}")),
        (Ok((lan, Some(holder))), None) => (
            CheckResult::Warn,
            format!("{holder} answers for it on {lan}: unless that is a control-plane node, choose another address"),
        ),
    }
}
