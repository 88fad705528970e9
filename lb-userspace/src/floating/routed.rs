//! What `bgp` and `route` share: the address is on the node before its route is announced, and until after it has gone.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use lb_core::model::Time;
use lb_floating::{
    AddressState, Announcement, Candidacy,
    routing::{AddressNeed, CONVERGENCE},
};
use tokio::{sync::watch, time::sleep};

use super::{
    Reporter,
    presence::{self, Place, Presence, RENEW_INTERVAL},
};
use crate::{
    config::FloatingConfig,
    control::schema::{BgpSession, Floating, Route},
    kube::access::changed,
};

/// Dropping one withdraws its routes.
pub trait Announcer: Send {
    /// Returns why no router can learn of the route, if none can.
    fn announce(&mut self, address: &AddressState, announcement: Announcement) -> Result<(), String>;
    /// Waits until [`Announcer::announce`] may have something else to say.
    fn changed(&mut self) -> impl Future<Output = ()> + Send;
    fn sessions(&self) -> Vec<BgpSession>;
    fn warnings(&self) -> Vec<String>;
}

struct Address {
    ip: IpAddr,
    presence: Presence,
    need: AddressNeed,
}

struct Announcing<A: Announcer> {
    announcer: Option<A>,
    addresses: Vec<Address>,
}

impl<A: Announcer> Drop for Announcing<A> {
    fn drop(&mut self) {
        self.announcer = None;
        if self.addresses.iter().any(|address| address.need != AddressNeed::None) {
            std::thread::sleep(CONVERGENCE);
        }
    }
}

impl Address {
    /// Returns how the route stands, and what keeps it from being as it should be.
    fn update(&mut self, state: &AddressState, announcer: &mut impl Announcer, now: Time) -> (Route, Option<String>) {
        self.need.update(state.route.announcement, now);
        let hold_times = announcer.sessions().into_iter().filter_map(|session| session.hold_time_seconds);
        self.presence.hold_time = Duration::from_secs(hold_times.max().unwrap_or_default().into());
        let placed =
            self.presence.set(if self.need == AddressNeed::None { Place::Unknown } else { Place::Here }, state);
        let announcement = if placed.is_ok() { state.route.announcement } else { Announcement::Withdrawn };
        let problem = placed.and(announcer.announce(state, announcement)).err();
        let route = match &problem {
            Some(problem) => Route { address: self.ip, state: Announcement::Withdrawn, reason: Some(problem.clone()) },
            None => {
                Route { address: self.ip, state: announcement, reason: state.route.reason.map(|why| why.to_string()) }
            }
        };
        (route, problem)
    }
}

pub async fn run<A: Announcer>(
    start: fn(&FloatingConfig) -> A,
    config: FloatingConfig,
    blank: Floating,
    mut candidacy: watch::Receiver<Candidacy>,
    mut reporter: Reporter,
) {
    presence::remove_leftovers(&config);
    let address = |ip| Address { ip, presence: Presence::new(ip, &config), need: AddressNeed::None };
    let mut node =
        Announcing { announcer: Some(start(&config)), addresses: config.ips().into_iter().map(address).collect() };
    let Announcing { announcer: Some(announcer), addresses } = &mut node else { return };
    let started = Instant::now();
    loop {
        let states = candidacy.borrow_and_update().addresses.clone();
        let updates = addresses
            .iter_mut()
            .zip(&states)
            .map(|(address, state)| address.update(state, announcer, started.elapsed()));
        let (routes, problems): (Vec<_>, Vec<_>) = updates.unzip();
        let status = Floating {
            held: routes.iter().any(|route| route.state != Announcement::Withdrawn),
            problem: problems.into_iter().flatten().next(),
            routes,
            sessions: announcer.sessions(),
            warnings: announcer.warnings(),
            ..blank.clone()
        };
        reporter.report_status(status);
        tokio::select! {
            () = changed(&mut candidacy) => {}
            () = announcer.changed() => {}
            () = sleep(RENEW_INTERVAL) => {}
        }
    }
}
