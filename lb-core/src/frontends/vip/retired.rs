//! VIPs that are added and removed while the agent runs. A removed one takes no new connections, and keeps its path
//! until the last of its old ones has ended.

use std::{net::SocketAddr, time::Duration};

use super::{
    Lifecycle,
    event::{Action, ActionId, Outbox},
    input::VipKind,
    layout::{LayoutEntry, Role},
    state::{Cause, Context, Fallback, Mode, Vip},
};
use crate::model::{Dataplane, Time};

const COUNT_INTERVAL: Duration = Duration::from_secs(5);

pub struct RetiredVip {
    address: SocketAddr,
    /// Its connections go through this dataplane: the packet one's route, or the proxy's address on the node.
    dataplane: Dataplane,
    /// Why eBPF was not serving it, if its address is on the node for that reason.
    fallback_cause: Option<Cause>,
    count: Count,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Count {
    Due(Time),
    Running(ActionId),
}

impl RetiredVip {
    /// Returns None if the VIP's connections go on without any help.
    fn of(vip: &Vip, context: &Context, now: Time) -> Option<Self> {
        let dataplane = if vip.proxy_entry(context).is_some_and(|entry| entry.adds_address) {
            Dataplane::Proxy
        } else if context.dataplanes.packet.has_confirmed(vip.address) {
            Dataplane::Packet
        } else {
            return None;
        };
        let fallback_cause = match &vip.mode {
            Mode::Fallback(fallback) if dataplane == Dataplane::Proxy => Some(fallback.cause.clone()),
            _ => None,
        };
        Some(Self { address: vip.address, dataplane, fallback_cause, count: Count::Due(now + COUNT_INTERVAL) })
    }

    /// Puts a VIP that has been added again back in its fallback. Starting on eBPF would take the address away from its
    /// connections.
    fn restore(self, vip: &mut Vip, now: Time) {
        if let Some(cause) = self.fallback_cause {
            let next_try = vip.schedule_next_try(&cause, now);
            vip.mode = Mode::Fallback(Fallback { cause, handed_over: true, next_try });
        }
    }

    pub fn layout_entry(&self, dataplane: Dataplane) -> Option<LayoutEntry> {
        let adds_address = dataplane == Dataplane::Proxy;
        (dataplane == self.dataplane)
            .then_some(LayoutEntry { adds_address, ..LayoutEntry::new(self.address, Role::Retire) })
    }

    pub fn count_if_due(&mut self, now: Time, outbox: &mut Outbox) {
        if self.deadline().is_some_and(|at| at <= now) {
            let vip = self.address;
            self.count = Count::Running(outbox.push(|id| match self.dataplane {
                // The address may also lead to the node's own apiserver, whose connections no dataplane carries.
                Dataplane::Proxy => Action::CountConnections { id, vip },
                _ => Action::CountFlows { id, vip },
            }));
        }
    }

    /// Returns whether the VIP is still needed.
    pub fn handle_count(&mut self, id: ActionId, count: Option<usize>, now: Time) -> bool {
        if self.count != Count::Running(id) {
            return true;
        }
        self.count = Count::Due(now + COUNT_INTERVAL);
        count != Some(0)
    }

    pub fn deadline(&self) -> Option<Time> {
        if let Count::Due(at) = self.count { Some(at) } else { None }
    }
}

impl Lifecycle {
    /// Replaces the node-local VIPs. Those that stay are not disturbed.
    pub fn set_local_vips(&mut self, addresses: &[SocketAddr], kind: VipKind, now: Time) {
        let mut before: Vec<_> = self.vips.extract_if(.., |vip| !vip.is_floating()).collect();
        for (place, &address) in addresses.iter().enumerate() {
            let kept = before.extract_if(.., |vip| vip.address == address).next();
            let new = || Vip { is_reloaded: true, ..Vip::new(address, kind, self.shared.choice) };
            let mut vip = Vip { kind, ..kept.unwrap_or_else(new) };
            for retired in self.retired.extract_if(.., |retired| retired.address == address) {
                retired.restore(&mut vip, now);
            }
            self.vips.insert(place, vip);
        }
        self.retired.extend(before.iter().filter_map(|vip| RetiredVip::of(vip, &self.shared.context(), now)));
    }

    /// The removed VIPs that may still have connections.
    pub fn retired_vips(&self) -> impl Iterator<Item = SocketAddr> {
        self.retired.iter().map(|retired| retired.address)
    }
}
