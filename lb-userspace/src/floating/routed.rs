//! What `bgp` and `route` share: the address is on the node before its route is announced, and until after it has gone.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use lb_core::model::Announcement;
use tokio::{sync::watch, time::sleep};

use super::{
    AddressState, Candidacy, Reporter,
    presence::{self, Place, Presence, RENEW_INTERVAL},
};
use crate::{
    config::FloatingConfig,
    control::schema::{BgpSession, Floating, Route},
    kube::access::changed,
};

/// Routers go on sending clients for a moment after a withdrawal.
const CONVERGENCE: Duration = Duration::from_millis(300);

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
    announced_at: Option<Instant>,
}

struct Node<A: Announcer> {
    announcer: Option<A>,
    addresses: Vec<Address>,
}

impl<A: Announcer> Drop for Node<A> {
    fn drop(&mut self) {
        self.announcer = None;
        if self.addresses.iter().any(|address| address.announced_at.is_some()) {
            std::thread::sleep(CONVERGENCE);
        }
    }
}

impl Address {
    /// Returns how the route stands, and what keeps it from being as it should be.
    fn update(&mut self, state: &AddressState, announcer: &mut impl Announcer) -> (Route, Option<String>) {
        let is_wanted = state.route.announcement != Announcement::Withdrawn;
        self.announced_at = self.announced_at.filter(|at| at.elapsed() < RENEW_INTERVAL + CONVERGENCE);
        if is_wanted {
            self.announced_at = Some(Instant::now());
        }
        let hold_times = announcer.sessions().into_iter().filter_map(|session| session.hold_time_seconds);
        self.presence.hold_time = Duration::from_secs(hold_times.max().unwrap_or_default().into());
        let placed = self.presence.set(if self.announced_at.is_some() { Place::Here } else { Place::Unknown }, state);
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
    let address = |ip| Address { ip, presence: Presence::new(ip, &config), announced_at: None };
    let mut node = Node { announcer: Some(start(&config)), addresses: config.ips().into_iter().map(address).collect() };
    let Node { announcer: Some(announcer), addresses } = &mut node else { return };
    loop {
        let states = candidacy.borrow_and_update().addresses.clone();
        let updates = addresses.iter_mut().zip(&states).map(|(address, state)| address.update(state, announcer));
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
