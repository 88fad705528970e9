//! The floating VIP's LAN, and who answers for the address there.

use super::{Report, Verdict};
use crate::{config::Config, floating, report::Status, sys::address};

pub async fn check(config: &Config, installed: Option<&Status>, report: &mut Report) {
    let Some(vip) = config.floating_vip else { return };
    let ask = async {
        let lan = address::lan(vip.ip(), config.interface.as_deref())?;
        Ok::<_, String>((lan.name.clone(), floating::who_has(vip.ip(), lan).await?))
    };
    let standing = installed.and_then(|status| status.floating.as_ref());
    let (verdict, detail) = match (ask.await, standing) {
        (Err(problem), _) => (Verdict::Fail, problem),
        (_, Some(standing)) if standing.problem.is_some() => (Verdict::Fail, standing.detail()),
        (Ok((_, Some(other))), Some(standing)) if standing.held => {
            (Verdict::Fail, format!("this node holds it, but {other} answers too: take the address off that machine"))
        }
        (Ok((lan, None)), Some(standing)) if standing.held => (Verdict::Ok, format!("this node holds it on {lan}")),
        (Ok((lan, Some(holder))), Some(_)) => (Verdict::Ok, format!("{holder} holds it on {lan}")),
        (Ok((lan, None)), Some(_)) => {
            (Verdict::Fail, format!("nobody on {lan} holds it: see `lbctl status` on each control-plane node"))
        }
        (Ok((lan, None)), None) => (Verdict::Ok, format!("it is free on {lan}")),
        (Ok((lan, Some(holder))), None) => (
            Verdict::Warn,
            format!("{holder} answers for it on {lan}: unless that is a control-plane node, choose another address"),
        ),
    };
    report.add(verdict, format!("floating {vip}"), detail);
}
