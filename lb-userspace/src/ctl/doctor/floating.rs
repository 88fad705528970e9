//! The floating VIP's LAN, and who answers for the address there.

use lb_core::election::format_mac;

use super::{Outcome, Report};
use crate::{config::Config, control::schema::Status, floating::l2, sys::address};

pub async fn check(config: &Config, installed: Option<&Status>, report: &mut Report) {
    let Some(vip) = config.floating_vip else { return };
    let ask = async {
        let lan = address::lan(vip.ip(), config.interface.as_deref())?;
        Ok::<_, String>((lan.name.clone(), l2::who_has(vip.ip(), lan).await?.map(format_mac)))
    };
    let agent_view = installed.and_then(|status| status.floating.as_ref());
    let (outcome, detail) = match (ask.await, agent_view) {
        (Err(problem), _) => (Outcome::Fail, problem),
        (_, Some(agent_view)) if agent_view.problem.is_some() => (Outcome::Fail, agent_view.detail()),
        (Ok((_, Some(other))), Some(agent_view)) if agent_view.held => {
            (Outcome::Fail, format!("this node holds it, but {other} answers too: take the address off that machine"))
        }
        (Ok((lan, None)), Some(agent_view)) if agent_view.held => (Outcome::Ok, format!("this node holds it on {lan}")),
        (Ok((lan, Some(holder))), Some(_)) => (Outcome::Ok, format!("{holder} holds it on {lan}")),
        (Ok((lan, None)), Some(_)) => {
            (Outcome::Fail, format!("nobody on {lan} holds it: see `lbctl status` on each control-plane node"))
        }
        (Ok((lan, None)), None) => (Outcome::Ok, format!("it is free on {lan}")),
        (Ok((lan, Some(holder))), None) => (
            Outcome::Warn,
            format!("{holder} answers for it on {lan}: unless that is a control-plane node, choose another address"),
        ),
    };
    report.add(outcome, format!("floating {vip}"), detail);
}
