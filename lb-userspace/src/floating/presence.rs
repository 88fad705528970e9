//! Making one address of the floating VIP this node's own, for as long as its clients come here.

use std::{
    io,
    net::IpAddr,
    time::{Duration, Instant},
};

use lb_core::model::{AddressOwner, Dataplane};
use lb_floating::AddressState;
use tracing::debug;

use crate::{
    config::{Announce, FloatingConfig, Forward},
    sys::{
        address::VipAddress,
        network::{self, LOOPBACK_INDEX},
        other_ports,
        tables::{LOCAL_TABLE, TableRoute, Target},
        tun::Tun,
    },
};

/// An address on the node outlives a killed agent by no more than this, beside any hold time.
const ADDRESS_LIFETIME: Duration = Duration::from_secs(2);
/// [`Presence::set`] must be called this often.
pub const RENEW_INTERVAL: Duration = Duration::from_millis(500);
/// Somebody may delete a route of ours, so each is looked for this often.
pub const REPAIR_INTERVAL: Duration = Duration::from_secs(2);

/// Where the address is, as this node sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Here,
    Neighbour { ip: IpAddr, ifindex: u32 },
    Unknown,
}

/// Dropping it takes the address off the node.
pub struct Presence {
    address: VipAddress,
    /// Routers go on sending clients for this long after the agent has stalled.
    pub hold_time: Duration,
    /// The node's own speaker announces the route, and goes on doing so while the agent is stalled.
    outlasts_a_stall: bool,
    /// The address is then on this interface, and ends with the agent all the same.
    tun: Option<Tun>,
    is_masqueraded: bool,
    /// When the address was last put on the node, while it is there.
    renewed_at: Option<Instant>,
    /// This is what the routes were last set for, and when.
    routed: Option<(Place, AddressState, Instant)>,
    /// The address can be put on the node without taking the VIP's own port from the packet dataplane.
    is_hidden: bool,
}

/// What a killed agent left would draw traffic that nothing serves. If this fails, the next change puts it right.
pub fn remove_leftovers(config: &FloatingConfig) {
    let _ = VipAddress::remove_all(|address| !config.ips().contains(&address.ip));
    for route in TableRoute::list(None).unwrap_or_default() {
        // The packet dataplane looks after its `throw` routes, and a Service may depend on a local one.
        let is_in_use = matches!(route.target, Target::Local(_)) && config.ips().contains(&route.vip);
        if route.target != Target::Throw && !is_in_use {
            let _ = route.remove();
        }
    }
}

impl Presence {
    pub fn new(ip: IpAddr, config: &FloatingConfig) -> Self {
        Self {
            address: VipAddress { ip },
            outlasts_a_stall: config.announce == Announce::Route,
            tun: None,
            hold_time: Duration::ZERO,
            is_masqueraded: config.forward == Forward::Masquerade,
            renewed_at: None,
            routed: None,
            is_hidden: false,
        }
    }

    pub fn set(&mut self, place: Place, state: &AddressState) -> Result<(), String> {
        let ip = self.address.ip;
        let is_current = self.routed.is_some_and(|(former_place, former_state, at)| {
            (former_place, former_state) == (place, *state) && at.elapsed() < REPAIR_INTERVAL
        });
        if self.is_masqueraded && !is_current {
            self.routed = Some((place, *state, Instant::now()));
            if let Err(error) = self.route_other_ports(place, state.other_owner) {
                debug!(vip = %state.vip, ?place, %error, "cannot route the floating VIP's other ports");
            }
        }
        self.set_address(place == Place::Here && (state.dataplane != Dataplane::Packet || self.is_hidden)).map_err(
            |error| {
                format!("cannot put {ip} on the node, or take it off, which needs the capability NET_ADMIN: {error}")
            },
        )
    }

    fn route_other_ports(&mut self, place: Place, other_owner: Option<AddressOwner>) -> io::Result<()> {
        let target = match place {
            _ if other_owner == Some(AddressOwner::Service) => Some(Target::Local(LOOPBACK_INDEX)),
            Place::Here => Some(Target::Local(LOOPBACK_INDEX)),
            Place::Neighbour { ip, ifindex } => Some(Target::Gateway { ip, ifindex }),
            Place::Unknown => None,
        };
        self.is_hidden = place == Place::Here && other_ports::is_hidden(self.address.ip)?;
        TableRoute::set(other_ports::TABLE, self.address.ip, target.map(|target| (target, 1)))
    }

    fn set_address(&mut self, wanted: bool) -> io::Result<()> {
        if wanted && self.renewed_at.is_none_or(|at| at.elapsed() >= RENEW_INTERVAL / 2) {
            if self.outlasts_a_stall {
                self.add_for_good()
            } else {
                self.address.add(Some(self.hold_time + ADDRESS_LIFETIME))
            }?;
            self.renewed_at = Some(Instant::now());
        } else if !wanted && self.renewed_at.is_some() {
            self.address.remove()?;
            (self.renewed_at, self.tun) = (None, None);
        }
        Ok(())
    }

    /// FRR takes any address on an interface that is up for a connected route, and would announce that one in place of
    /// ours. So IPv4 gets an interface that stays down, and IPv6, which needs no address, only a local route.
    fn add_for_good(&mut self) -> io::Result<()> {
        let ip = self.address.ip;
        if self.tun.as_ref().is_none_or(Tun::is_deleted) {
            self.tun = Tun::create(if ip.is_ipv4() { "apiserver-lb4" } else { "apiserver-lb6" }).ok();
        }
        match self.tun {
            Some(Tun { ifindex, .. }) if ip.is_ipv4() => self.address.add_on(ifindex, None),
            Some(Tun { ifindex, .. }) => {
                network::set_up(ifindex)?;
                TableRoute { table: LOCAL_TABLE, vip: ip, target: Target::Local(ifindex), metric: 1 }.add()
            }
            None => self.address.add(None),
        }
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        // If these fail, the next agent or `lbctl cleanup` removes what is left.
        let _ = self.set_address(false);
        if let Some((_, state, _)) = self.routed {
            let _ = self.route_other_ports(Place::Unknown, state.other_owner);
        }
    }
}
