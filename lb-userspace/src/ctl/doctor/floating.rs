//! The floating VIP's LAN, and who answers for the address there.

use lb_core::election::format_mac;

use super::{CheckResult, Findings};
use crate::{config::Config, control::schema::Status, floating::l2, sys::address};

pub async fn check(config: &Config, installed: Option<&Status>, findings: &mut Findings) {
    let Some(vip) = config.floating_vip else { return };
    let ask = async {
        let lan = address::lan(vip.ip(), config.interface.as_deref())?;
        Ok::<_, String>((lan.name.clone(), l2::who_has(vip, lan).await?.map(format_mac)))
    };
    let agent_view = installed.and_then(|status| status.floating.as_ref());
    let (outcome, detail) = match (ask.await, agent_view) {
        (Err(problem), _) => (CheckResult::Fail, problem),
        (_, Some(agent_view)) if agent_view.problem.is_some() => (CheckResult::Fail, agent_view.detail()),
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
    };
    findings.add(outcome, format!("floating {vip}"), detail);
}
