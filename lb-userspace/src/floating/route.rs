//! `--announce route`: the floating VIP in a kernel table, for the node's own BGP speaker to announce.
//!
//! An IPv4 route cannot be given a lifetime. So the routes lead through a tun interface, which no packet ever takes, and
//! which the kernel removes when the agent dies.

use std::{collections::BTreeMap, io, net::IpAddr, time::Instant};

use lb_floating::{AddressState, Announcement};

use super::{presence::REPAIR_INTERVAL, routed::Announcer};
use crate::{
    config::FloatingConfig,
    control::schema::BgpSession,
    sys::{
        network::{self, LOOPBACK_INDEX},
        tables::{TableRoute, Target},
        tun::Tun,
    },
};

pub const INTERFACE: &str = "apiserver-lb";
/// FRR announces a route's metric as its MED, by which routers prefer the lower.
const METRIC: u32 = 100;
const LAST_RESORT_METRIC: u32 = 200;

pub struct KernelRoutes {
    table: u32,
    tun: Result<Tun, String>,
    /// Each address has what was last written for it, and when.
    written: BTreeMap<IpAddr, (Announcement, Instant)>,
}

impl KernelRoutes {
    pub fn new(config: &FloatingConfig) -> Self {
        Self { table: config.route_table, tun: Tun::create(INTERFACE), written: BTreeMap::new() }
    }

    /// The interface for the routes. Somebody may have taken it down, or deleted it.
    fn interface(&mut self) -> io::Result<u32> {
        if self.tun.as_ref().is_ok_and(Tun::is_deleted) {
            self.tun = Tun::create(INTERFACE);
        }
        let Ok(tun) = &self.tun else { return Ok(LOOPBACK_INDEX) };
        network::set_up(tun.ifindex).map(|()| tun.ifindex)
    }

    fn write(&mut self, ip: IpAddr, announcement: Announcement) -> io::Result<()> {
        if self.written.get(&ip).is_some_and(|(written, at)| *written == announcement && at.elapsed() < REPAIR_INTERVAL)
        {
            return Ok(());
        }
        let route = match announcement {
            Announcement::Withdrawn => None,
            Announcement::LastResort => Some((Target::Device(self.interface()?), LAST_RESORT_METRIC)),
            Announcement::Announced => Some((Target::Device(self.interface()?), METRIC)),
        };
        TableRoute::set(self.table, ip, route)?;
        self.written.insert(ip, (announcement, Instant::now()));
        Ok(())
    }
}

impl Announcer for KernelRoutes {
    fn announce(&mut self, address: &AddressState, announcement: Announcement) -> Result<(), String> {
        let refusal = self.tun.as_ref().err().filter(|_| address.ends_with_agent);
        let refusal = refusal.map(|why| format!("the route would outlive what serves it: {why}"));
        let announcement = if refusal.is_some() { Announcement::Withdrawn } else { announcement };
        self.write(address.vip.ip(), announcement).map_err(|error| {
            format!("cannot change routing table {}, which needs the capability NET_ADMIN: {error}", self.table)
        })?;
        refusal.map_or(Ok(()), Err)
    }

    async fn changed(&mut self) {
        std::future::pending().await
    }

    fn sessions(&self) -> Vec<BgpSession> {
        Vec::new()
    }

    fn warnings(&self) -> Vec<String> {
        Vec::from_iter(self.tun.as_ref().err().map(|why| outlives_the_agent(why)))
    }
}

pub fn outlives_the_agent(why: &str) -> String {
    format!("{why}; so the route is on lo, where FRR does not announce it, and a killed agent's route will stay")
}

impl Drop for KernelRoutes {
    fn drop(&mut self) {
        for &ip in self.written.keys() {
            // If this fails, the route goes with its interface.
            let _ = TableRoute::set(self.table, ip, None);
        }
    }
}
