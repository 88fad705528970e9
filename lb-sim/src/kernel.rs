//! A machine's dataplanes: what each has been given, and where it sends a new connection.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use lb_common::{HEARTBEAT_LIFETIME_NS, PASS_OVER_NS, choice_key, key_after_failure};
use lb_core::{
    frontends::{
        netfilter::Plan,
        vip::{FailureKind, Inheritance, Layout, LayoutEntry, Role},
    },
    model::{Dataplane, Interception, PlanEntry, Time},
    node::Inventory,
};

pub struct Installed {
    pub layout: Layout,
    pub plan: Vec<PlanEntry>,
    pub heartbeat_at: Time,
}

#[derive(Default)]
pub struct Kernel {
    /// The eBPF dataplanes are pinned, so only the proxy leaves this with its agent.
    pub(crate) installed: BTreeMap<Dataplane, Installed>,
    /// The netfilter dataplane's plans, and when they were last renewed.
    pub(crate) netfilter: (Vec<Plan>, Time),
    pub has_nftables: bool,
    pub has_kube_proxy: bool,
    /// A second bpffs hides the pins.
    pub hides_pins: bool,
    /// Each change of these dataplanes fails.
    pub refused: BTreeMap<Dataplane, FailureKind>,
    /// A firewall drops new connections to these addresses on these dataplanes.
    pub blocked: BTreeSet<(SocketAddr, Dataplane)>,
    /// The share of the dataplanes' actions that fail for a passing reason.
    pub failure_rate: f64,
    /// No spare port can be bound.
    pub has_no_spare_port: bool,
    /// When a connection last met trouble at each backend, and when a connect last failed there.
    pub(crate) troubled_at: BTreeMap<SocketAddr, Time>,
    pub(crate) failed_at: BTreeMap<SocketAddr, Time>,
}

impl Kernel {
    pub fn has(&self, dataplane: Dataplane) -> bool {
        self.installed.contains_key(&dataplane)
    }

    pub(crate) fn entry(&self, dataplane: Dataplane, address: SocketAddr) -> Option<LayoutEntry> {
        self.installed.get(&dataplane)?.layout.iter().find(|entry| entry.address == address).copied()
    }

    /// Whether the proxy has put the address on the node, which takes all of its ports away from tc.
    pub(crate) fn is_local(&self, address: SocketAddr) -> bool {
        let mut entries = self.installed.get(&Dataplane::Proxy).into_iter().flat_map(|proxy| &proxy.layout);
        entries.any(|entry| entry.adds_address && entry.address.ip() == address.ip())
    }

    fn is_attended(&self, dataplane: Dataplane, now: Time) -> bool {
        let lifetime = Duration::from_nanos(HEARTBEAT_LIFETIME_NS);
        dataplane == Dataplane::Proxy
            || self.installed.get(&dataplane).is_some_and(|it| now < it.heartbeat_at + lifetime)
    }

    /// The dataplane that takes a new connection, and the places in its plan that it may choose from. The agent's own
    /// sockets, like a pod's, pass the connect hook of an endpoint.
    pub fn dataplane_for(&self, to: SocketAddr, passes_hook: bool, now: Time) -> Option<(Dataplane, Option<u32>)> {
        if let Some(Role::Intercept { backends, outlives_agent, .. }) =
            self.entry(Dataplane::Socket, to).map(|it| it.role)
            && !passes_hook
            && !self.blocked.contains(&(to, Dataplane::Socket))
            && (outlives_agent || self.is_attended(Dataplane::Socket, now))
        {
            return Some((Dataplane::Socket, Some(backends)));
        }
        let serves =
            |dataplane| self.entry(dataplane, to).is_some_and(|it| matches!(it.role, Role::Serve | Role::Spare));
        let ebpf = Dataplane::ebpf_for(to);
        // A loopback VIP's hook that does not work, or has no agent, leaves the connection to the proxy's listener.
        let is_bypassed = match ebpf {
            Dataplane::Socket => self.blocked.contains(&(to, ebpf)) || !self.is_attended(ebpf, now),
            _ => self.is_local(to),
        };
        let order = if is_bypassed { [Dataplane::Proxy, ebpf] } else { [ebpf, Dataplane::Proxy] };
        let is_reached = |&dataplane: &Dataplane| match dataplane {
            Dataplane::Packet => !self.is_local(to),
            Dataplane::Proxy => to.ip().is_loopback() || self.is_local(to),
            _ => true,
        };
        order.into_iter().filter(is_reached).find(|&dataplane| serves(dataplane)).map(|dataplane| (dataplane, None))
    }

    /// Chooses as the real dataplanes do. With `places`, a backend that is passed over will not do.
    pub(crate) fn choose(
        &self,
        (dataplane, places): (Dataplane, Option<u32>),
        connections: impl Fn(SocketAddr) -> u64,
        now: Time,
        rng: &mut fastrand::Rng,
    ) -> Option<SocketAddr> {
        let Installed { plan, heartbeat_at, .. } = self.installed.get(&dataplane)?;
        let key = |(place, entry): (usize, &PlanEntry)| {
            let troubled_at = self.troubled_at.get(&entry.address);
            let is_passed_over = troubled_at.is_some_and(|&at| now < at + Duration::from_nanos(PASS_OVER_NS));
            if entry.weight == 0 || places.is_some_and(|places| places >> place & 1 == 0 || is_passed_over) {
                return None;
            }
            let key = match self.failed_at.get(&entry.address) {
                Some(at) if at > heartbeat_at && !self.is_attended(dataplane, now) => {
                    key_after_failure(entry.tier as u8, at.as_nanos() as u64, now.as_nanos() as u64)
                }
                _ => {
                    choice_key(entry.tier as u8, is_passed_over, connections(entry.address), entry.weight, rng.u32(..))
                }
            };
            Some((key, entry.address))
        };
        plan.iter().enumerate().filter_map(key).min().map(|(_, backend)| backend)
    }

    /// What a new agent finds.
    pub(crate) fn inventory(&self, connected: Vec<SocketAddr>) -> Inventory {
        let [socket, packet] = Dataplane::EBPF.map(|dataplane| match (self.has(dataplane), self.hides_pins) {
            (false, _) => Inheritance::Remnants,
            (true, false) => Inheritance::Pinned,
            (true, true) => Inheritance::Hidden,
        });
        let mut inventory = Inventory { socket, packet, ..Inventory::default() };
        if self.hides_pins {
            return inventory;
        }
        inventory.connected = connected;
        for Installed { layout, plan, .. } in self.installed.values() {
            inventory.planned.extend(plan.iter().map(|entry| entry.address));
            for entry in layout {
                let Role::Intercept { backends, has_moved, outlives_agent } = entry.role else { continue };
                let chosen = plan.iter().enumerate().filter(|(place, _)| backends >> place & 1 != 0);
                let backends = chosen.map(|(_, backend)| backend.address).collect();
                inventory.intercepted.push(Interception {
                    address: entry.address,
                    backends,
                    has_moved,
                    outlives_agent,
                });
            }
        }
        inventory
    }
}
