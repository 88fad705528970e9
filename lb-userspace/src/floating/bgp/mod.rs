//! `--announce bgp`: a session with each router. Nothing listens, and nothing that a router says is installed.

mod connect;
mod link;
pub mod other_speakers;
pub mod password;

use std::{
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::select_all};
use lb_floating::{
    AddressState, Announcement,
    bgp::{Problem, Settings},
};

use self::link::Link;
use super::routed::Announcer;
use crate::{
    config::{FloatingConfig, bgp::BgpPeer},
    control::schema::BgpSession,
};

/// The node's addresses and its other speakers are looked at this often.
const HOST_POLL_INTERVAL: Duration = Duration::from_secs(10);

/// Everything that the session with one router needs.
#[derive(Clone)]
struct Neighbour {
    peer: BgpPeer,
    settings: Settings,
    router_id: Option<Ipv4Addr>,
}

impl Neighbour {
    fn new(peer: &BgpPeer, config: &FloatingConfig) -> Self {
        let settings =
            Settings { own_asn: config.bgp_asn.unwrap_or_default(), peer_asn: peer.asn, addresses: config.ips() };
        Self { peer: peer.clone(), settings, router_id: config.bgp_router_id }
    }

    fn must_be_adjacent(&self) -> bool {
        !self.peer.multihop && self.settings.own_asn != self.settings.peer_asn
    }
}

pub struct Speaker {
    links: Vec<Link>,
    other_speakers: Vec<String>,
    poll_host_at: Instant,
}

fn describe(link: &Link) -> BgpSession {
    let (peer, status) = (&link.neighbour.peer, link.session.status());
    BgpSession {
        peer: peer.address,
        source: peer.source,
        asn: peer.asn,
        established: status.hold_time.is_some(),
        hold_time_seconds: status.hold_time,
        carries: status.carries,
        problem: status.problem.as_ref().map(ToString::to_string),
    }
}

impl Speaker {
    pub fn start(config: &FloatingConfig) -> Self {
        let links = config.bgp_peers.iter().map(|peer| Link::new(Neighbour::new(peer, config))).collect();
        Self { links, other_speakers: Vec::new(), poll_host_at: Instant::now() }
    }

    fn poll_host_if_due(&mut self) {
        if Instant::now() < self.poll_host_at {
            return;
        }
        self.poll_host_at = Instant::now() + HOST_POLL_INTERVAL;
        self.links.iter_mut().for_each(Link::refresh_next_hops);
        let ours: Vec<_> = self.links.iter().filter_map(Link::own_cookie).collect();
        let warnings = self.links.iter().map(|link| other_speakers::warning(&link.neighbour.peer, &ours));
        // Where sockets cannot be listed, what was last seen stands.
        if let Ok(warnings) = warnings.collect::<Result<Vec<_>, _>>() {
            self.other_speakers = warnings.into_iter().flatten().collect();
        }
    }
}

impl Announcer for Speaker {
    fn announce(&mut self, address: &AddressState, announcement: Announcement) -> Result<(), String> {
        let ip = address.vip.ip();
        self.poll_host_if_due();
        for link in &mut self.links {
            link.session.set_announcement(ip, announcement);
            link.advance();
        }
        let statuses: Vec<_> = self.links.iter().map(|link| link.session.status()).collect();
        match statuses.iter().any(|status| status.hold_time.is_some()) {
            _ if statuses.iter().any(|status| status.carries.contains(&ip)) => Ok(()),
            true => Err(format!("no established BGP session carries {ip}: add a peer of its family")),
            false => Err("no BGP session is established".into()),
        }
    }

    async fn changed(&mut self) {
        select_all(self.links.iter_mut().map(|link| link.wait().boxed())).await;
        // The others may have something too, and no router must keep another's messages from being read.
        for link in &mut self.links {
            link.wait().now_or_never();
        }
    }

    fn sessions(&self) -> Vec<BgpSession> {
        self.links.iter().map(describe).collect()
    }

    fn warnings(&self) -> Vec<String> {
        let has_no_hold_time = |link: &&Link| link.session.status().hold_time == Some(0);
        let warning = |link: &Link| {
            format!(
                "{} has turned the hold time off, so it will not notice if this node dies",
                link.neighbour.peer.address.ip()
            )
        };
        self.links.iter().filter(has_no_hold_time).map(warning).chain(self.other_speakers.clone()).collect()
    }
}

/// Sets a session up as far as it will go, announces nothing, and ends it again.
pub async fn try_session(peer: &BgpPeer, config: &FloatingConfig) -> BgpSession {
    const TIME_LIMIT: Duration = Duration::from_secs(20);
    let mut link = Link::new(Neighbour::new(peer, config));
    let settle = async {
        // A router may close the next connection after it has turned a hold time down.
        let mut is_negotiating = false;
        loop {
            link.advance();
            let status = link.session.status();
            is_negotiating |= matches!(status.problem, Some(Problem::HoldTimeRejected(_)));
            if status.hold_time.is_some() || (status.problem.is_some() && !is_negotiating) {
                return;
            }
            link.wait().await;
        }
    };
    let _ = tokio::time::timeout(TIME_LIMIT, settle).await;
    describe(&link)
}
