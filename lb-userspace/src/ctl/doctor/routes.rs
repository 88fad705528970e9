//! The floating VIP's routes: the sessions with the routers, or the node's own speaker.

use lb_floating::Announcement;

use super::{CheckResult, Findings};
use crate::{
    config::{Announce, FloatingConfig},
    control::schema::{BgpSession, Floating, Status},
    floating::{
        bgp::{self, other_speakers},
        route,
    },
    sys::{address, tun::Tun},
};

pub async fn check(config: &FloatingConfig, installed: Option<&Status>, findings: &mut Findings) {
    let running =
        installed.and_then(|status| status.floating.as_ref()).filter(|agent| agent.announce == config.announce);
    match running {
        Some(floating) => check_agent(floating, findings),
        None if config.announce == Announce::Bgp => try_peers(config, findings).await,
        None => match Tun::create(route::INTERFACE) {
            Ok(_) => findings.add(CheckResult::Ok, "route", "it will end with the agent"),
            Err(why) => findings.add(CheckResult::Warn, "route", route::outlives_the_agent(&why)),
        },
    }
    for vip in &config.vips {
        if let Ok(Some(lan)) = address::find_lan(vip.ip(), None) {
            let detail = format!(
                "it is in the subnet of {}, whose machines ask for it by ARP or NDP and get no answer: take an address outside it, or --announce l2",
                lan.name
            );
            findings.add(CheckResult::Warn, format!("floating {vip}"), detail);
        }
    }
    if config.announce == Announce::Route {
        let (outcome, detail) = match other_speakers::exist() {
            Ok(true) => {
                (CheckResult::Ok, "one runs on this node; only a router can show that it exports the route".into())
            }
            Ok(false) => (CheckResult::Warn, "none is seen on this node, so nothing may announce the route".into()),
            Err(error) => (CheckResult::Skip, format!("cannot list the node's sockets: {error}")),
        };
        findings.add(outcome, "BGP speaker", detail);
    }
    for warning in running.iter().flat_map(|floating| &floating.warnings) {
        findings.add(CheckResult::Warn, "floating VIP", warning);
    }
}

fn check_agent(floating: &Floating, findings: &mut Findings) {
    add_sessions(&floating.sessions, findings);
    for (route, (vip, state, detail)) in floating.routes.iter().zip(floating.lines()) {
        let outcome = match route.state {
            Announcement::Announced => CheckResult::Ok,
            Announcement::LastResort => CheckResult::Warn,
            Announcement::Withdrawn => CheckResult::Fail,
        };
        findings.add(outcome, format!("floating {vip}"), format!("{state}: {detail}"));
    }
}

/// One session is enough for the VIP to work.
fn add_sessions(sessions: &[BgpSession], findings: &mut Findings) {
    let works = |session: &BgpSession| !session.carries.is_empty();
    let if_down = if sessions.iter().any(works) { CheckResult::Warn } else { CheckResult::Fail };
    for session in sessions {
        let outcome = if works(session) { CheckResult::Ok } else { if_down };
        findings.add(
            outcome,
            format!("BGP peer {}", session.name()),
            format!("{}: {}", session.state(), session.detail()),
        );
    }
}

async fn try_peers(config: &FloatingConfig, findings: &mut Findings) {
    let mut trials = Vec::new();
    for peer in &config.bgp_peers {
        match other_speakers::warning(peer, &[]) {
            // A trial could take that speaker's place at the router.
            Ok(Some(warning)) => findings.add(CheckResult::Warn, format!("BGP peer {}", peer.address), warning),
            _ => trials.push(bgp::try_session(peer, config)),
        }
    }
    let is_complete = trials.len() == config.bgp_peers.len();
    let sessions = futures_util::future::join_all(trials).await;
    add_sessions(&sessions, findings);
    for vip in config.vips.iter().filter(|_| is_complete) {
        if !sessions.iter().any(|session| session.carries.contains(&vip.ip())) {
            findings.add(CheckResult::Fail, format!("floating {vip}"), "no BGP session can carry it");
        }
    }
}
