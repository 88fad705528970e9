//! Carries out the plan: puts each VIP on a dataplane, proves its path, and falls back when the kernel refuses.

pub mod ebpf;
pub mod failure;
mod inspect;
mod proof;
pub mod proxy;
mod selftest;
mod vip;

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::Arc,
};

use anyhow::Result;
use lb_common::PlannedVip;
use nix::errno::Errno;
use tokio::task::JoinSet;
use tracing::{info, warn};

use self::{
    ebpf::{Ebpf, Retired},
    failure::Failure,
    proof::SelfTest,
    proxy::Proxy,
    vip::{Proof, Vip},
};
pub use self::{inspect::kernel_report, vip::OwnApiserver};
use crate::{
    config::{Config, DataplaneChoice},
    pool::Entry,
    report::Dataplane,
    sys::{address::VipAddress, diag, network},
};

/// What a dataplane tells the agent.
pub enum Signal {
    /// A refusal or a retransmission on a client's connection.
    Trouble(SocketAddr),
    /// The proxy won or lost a port.
    Changed,
    /// To be passed to [`Dataplanes::conclude`].
    Tested(SelfTest),
}

pub type Signals = Arc<dyn Fn(Signal) + Send + Sync>;

/// Which connections to reset. Direct ones are never ours.
#[derive(Clone, Copy)]
pub enum Whose {
    Backend(SocketAddr),
    /// Those from the LAN, once another node has the floating VIP.
    Floating,
}

/// What the rest of the node looks like.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Surroundings {
    pub listeners: Vec<SocketAddr>,
    pub own: Option<OwnApiserver>,
}

struct Slot {
    kind: Dataplane,
    ebpf: Option<Ebpf>,
    /// An earlier agent left it in the kernel.
    adopted: bool,
    /// It has carried a connection, so a later failure is something to repair and no reason to abandon it.
    proven: bool,
    /// It is known not to be in the kernel.
    absent: bool,
}

pub struct Dataplanes {
    config: Config,
    /// None when links and maps end with the process.
    pins: Option<PathBuf>,
    signals: Signals,
    vips: Vec<Vip>,
    slots: [Slot; 2],
    /// The records of connections that outlive the socket dataplane. They need no program to be reset by.
    retired: Option<Retired>,
    proxy: Option<Proxy>,
    /// The addresses that the proxy served when others were last taken off the node.
    proxied: Option<Vec<IpAddr>>,
    tests: JoinSet<()>,
}

impl Dataplanes {
    pub fn new(config: &Config, pins: Option<PathBuf>, signals: Signals) -> Self {
        let slots = [Dataplane::Socket, Dataplane::Packet].map(|kind| {
            let adopted = ebpf::maps::pin_dir(&config.dirs.pins, kind).exists();
            Slot { kind, ebpf: None, adopted, proven: false, absent: false }
        });
        let vips = config
            .vips()
            .into_iter()
            .map(|vip| Vip::new(vip, (config.floating_vip == Some(vip)).then_some(config.forward)))
            .collect();
        Self {
            config: config.clone(),
            pins,
            signals,
            vips,
            slots,
            retired: None,
            proxy: None,
            proxied: None,
            tests: JoinSet::new(),
        }
    }

    /// Makes the node match the plan. It fails only under `--dataplane ebpf`.
    pub fn apply(&mut self, plan: &[Entry], around: &Surroundings) -> Result<(), Failure> {
        let neighbour = self.hostile_neighbour();
        // A round that fails moves VIPs to the proxy, and one that finds a VIP shadowed gives it a spare port.
        loop {
            let before: Vec<_> = self.vips.iter().map(|vip| (vip.failure.is_some(), vip.spare())).collect();
            for vip in &mut self.vips {
                vip.assign(self.config.dataplane, plan, around.own, neighbour);
            }
            self.apply_proxy(plan);
            self.check_floating(around);
            for index in 0..self.slots.len() {
                self.apply_ebpf(index, plan, around)?;
            }
            let listened: Vec<_> = self.addresses(Dataplane::Proxy).into_iter().map(|(address, _)| address).collect();
            self.proxy.iter_mut().for_each(|proxy| proxy.close_others(&listened));
            let tests = self.plan_tests(plan);
            tests.into_iter().for_each(|vip| self.start_test(vip, plan));
            if self.vips.iter().map(|vip| (vip.failure.is_some(), vip.spare())).eq(before) {
                break;
            }
        }
        self.remove_unused();
        Ok(())
    }

    fn check_floating(&mut self, around: &Surroundings) {
        for vip in self.vips.iter_mut().filter(|vip| vip.floating.is_some()) {
            let is_listened_to = around.listeners.iter().any(|&bound| diag::covers(bound, vip.address));
            if vip.dataplane == Dataplane::Local && !is_listened_to {
                vip.obstacle =
                    Some(format!("no apiserver here listens on port {} of every address", vip.address.port()));
            } else if vip.dataplane == Dataplane::Packet && network::is_local(vip.address.ip()) {
                vip.obstacle = Some("another program has put the address on this node".into());
            }
        }
    }

    /// Some versions of Cilium do not start, when their socket balancer is off, while anyone else is on its hooks.
    fn hostile_neighbour(&self) -> Option<&'static str> {
        nix::net::if_::if_nametoindex("cilium_host").ok()?;
        let cgroup = ebpf::cgroup::Cgroup::open(self.config.cgroup.as_deref()).ok()?;
        let attached = crate::sys::bpf::attached(cgroup.handle(), crate::sys::bpf::Hook::Connect4).ok()?.ids.len();
        let socket = &self.slots[0];
        let ours = usize::from(socket.ebpf.is_some() || (socket.adopted && !socket.absent));
        (attached <= ours)
            .then_some("Cilium is here without its socket balancer, and may not start beside a connect hook")
    }

    /// The addresses that a dataplane must take, and whether each is a spare port.
    fn addresses(&self, dataplane: Dataplane) -> Vec<(SocketAddr, bool)> {
        let of_vip =
            |vip: &Vip| [(!vip.yielded).then_some((vip.address, false)), vip.spare().map(|spare| (spare, true))];
        self.vips.iter().filter(|vip| vip.dataplane == dataplane).flat_map(of_vip).flatten().collect()
    }

    fn is_used(&self, dataplane: Dataplane) -> bool {
        self.vips.iter().any(|vip| vip.dataplane == dataplane)
    }

    fn apply_proxy(&mut self, plan: &[Entry]) {
        let mut trouble = None;
        if self.proxy.is_none() && self.is_used(Dataplane::Proxy) {
            self.proxy = Proxy::start(self.signals.clone(), self.config.floating_vip)
                .map_err(|error| trouble = Some(error))
                .ok();
        }
        let addresses: Vec<_> = self.addresses(Dataplane::Proxy).into_iter().map(|(address, _)| address).collect();
        let mut vips: Vec<_> = self.vips.iter_mut().filter(|vip| vip.dataplane == Dataplane::Proxy).collect();
        for vip in &mut vips {
            let ip = vip.address.ip();
            if let Some(error) = &trouble {
                vip.obstacle = Some(format!("cannot start the proxy: {error}"));
            } else if !ip.is_loopback()
                && vip.floating.is_none()
                && !network::is_local(ip)
                && let Err(error) = (VipAddress { ip }).put(None)
            {
                vip.obstacle =
                    Some(format!("cannot put {ip} on the node, which needs the capability NET_ADMIN: {error}"));
            }
        }
        let Some(proxy) = &mut self.proxy else { return };
        proxy.shared.table().plan = plan.to_vec();
        addresses.into_iter().for_each(|address| proxy.listen(address));
        for vip in vips {
            let error = proxy.shared.table().listening.get(&vip.address).and_then(|state| state.err());
            vip.shadowed = error == Some(std::io::ErrorKind::AddrInUse);
            if let Some(error) = error.filter(|_| !vip.shadowed) {
                vip.obstacle.get_or_insert(format!("cannot listen on it: {error}"));
            }
        }
    }

    fn apply_ebpf(&mut self, index: usize, plan: &[Entry], around: &Surroundings) -> Result<(), Failure> {
        let kind = self.slots[index].kind;
        // With nothing known, a plan that an earlier agent left is better than an empty one.
        if !self.is_used(kind) || (plan.is_empty() && self.slots[index].adopted && self.slots[index].ebpf.is_none()) {
            return Ok(());
        }
        let planned =
            |(address, spare): (SocketAddr, bool)| PlannedVip { address: address.into(), spare: spare.into() };
        let addresses: Vec<_> = self.addresses(kind).into_iter().map(planned).collect();
        let slot = &mut self.slots[index];
        slot.absent = false;
        let result = match &mut slot.ebpf {
            Some(ebpf) => ebpf.apply(&addresses, plan),
            None => Ebpf::load(kind, &self.config, self.pins.as_deref(), self.signals.clone())
                .and_then(|ebpf| slot.ebpf.insert(ebpf).apply(&addresses, plan)),
        };
        // An interface that is going down or away is no verdict on eBPF.
        let passing =
            |failure: &Failure| matches!(failure.errno, Some(Errno::ENETDOWN | Errno::ENODEV | Errno::ENETUNREACH));
        if let Err(failure) = &result
            && !slot.proven
            && !passing(failure)
        {
            let all: Vec<_> = (0..self.vips.len()).filter(|&vip| self.vips[vip].dataplane == kind).collect();
            return self.fail(&all, failure.clone());
        }
        if slot.proven && result.as_ref().is_ok_and(|&changed| changed) {
            info!("the {kind} dataplane's hooks or routes changed, and were put in place again");
        }
        for vip in self.vips.iter_mut().filter(|vip| vip.dataplane == kind) {
            vip.shadowed =
                kind == Dataplane::Socket && around.listeners.iter().any(|&bound| diag::covers(bound, vip.address));
            match &result {
                Err(failure) => vip.obstacle = Some(failure.to_string()),
                Ok(true) if vip.proof == Proof::Passed => vip.proof = Proof::Wanted,
                Ok(_) => {}
            }
            if slot.ebpf.as_ref().is_some_and(|ebpf| !ebpf.leads(vip.address.ip())) {
                vip.obstacle.get_or_insert("there is no route to any backend".into());
            }
        }
        Ok(())
    }

    fn fail(&mut self, vips: &[usize], failure: Failure) -> Result<(), Failure> {
        if self.config.dataplane == DataplaneChoice::Ebpf {
            // What an earlier agent left is still forwarding, and taking it away would make things worse.
            for index in 0..self.slots.len() {
                if !self.slots[index].adopted {
                    self.remove(index);
                }
            }
            return Err(failure);
        }
        vips.iter().for_each(|&vip| self.vips[vip].failure = Some(failure.to_string()));
        Ok(())
    }

    fn remove(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        if !slot.absent {
            if slot.kind == Dataplane::Socket {
                self.retired = Retired::take(&self.config.dirs.pins).or(self.retired.take());
            }
            // The loaded links are dropped afterwards, so that the route goes before the programs do.
            if let Err(error) = ebpf::remove(slot.kind, &self.config.dirs.pins) {
                warn!("{error:#}; run `lbctl cleanup` as root, with the agent stopped");
            }
            *slot = Slot { kind: slot.kind, ebpf: None, adopted: false, proven: false, absent: true };
        }
    }

    /// Comes last, so that a VIP which moves has its new path before it loses the old one.
    fn remove_unused(&mut self) {
        for index in 0..self.slots.len() {
            if !self.is_used(self.slots[index].kind) {
                self.remove(index);
            }
        }
        let proxied: Vec<_> =
            self.vips.iter().filter(|vip| vip.dataplane == Dataplane::Proxy).map(|vip| vip.address.ip()).collect();
        if self.proxied.as_ref() != Some(&proxied) {
            // Whether the floating VIP is on the node is for its election to say.
            let floating = self.config.floating_vip.map(|vip| vip.ip());
            if let Err(error) =
                VipAddress::remove_all(|address| proxied.contains(&address.ip) || Some(address.ip) == floating)
            {
                warn!("cannot take a former VIP off the node: {error}");
            }
            self.proxied = Some(proxied);
        }
    }

    fn ebpf_mut(&mut self) -> impl Iterator<Item = &mut Ebpf> {
        self.slots.iter_mut().filter_map(|slot| slot.ebpf.as_mut())
    }

    pub fn clear(&mut self, backend: SocketAddr) -> Result<()> {
        self.proxy.iter().for_each(|proxy| proxy.shared.table().clear(backend));
        self.ebpf_mut().try_for_each(|ebpf| ebpf.clear(backend))
    }

    /// Says how many were reset.
    pub fn reset(&mut self, whose: Whose) -> u64 {
        let proxied = self.proxy.as_ref().map_or(0, |proxy| proxy.reset(whose));
        let failed = |error| warn!("some connections were not reset: {error:#}");
        let live = self.slots.iter_mut().flat_map(|slot| &mut slot.ebpf).map(|ebpf| &mut ebpf.maps);
        let all = live.chain(self.retired.iter_mut().map(|retired| &mut retired.maps));
        proxied + all.filter_map(|maps| maps.reset(whose).map_err(failed).ok()).sum::<u64>()
    }

    pub fn sweep(&mut self) -> Result<()> {
        self.retired.take_if(|retired| !retired.sweep());
        self.ebpf_mut().try_for_each(Ebpf::sweep)
    }

    /// Whether a flow table has overflowed since its last sweep.
    pub fn is_crowded(&self) -> bool {
        self.slots.iter().flat_map(|slot| &slot.ebpf).any(Ebpf::is_crowded)
    }

    /// What is pinned goes on forwarding. What is not must not leave a route or a filter behind.
    pub fn stop(mut self) {
        for index in 0..self.slots.len() {
            if self.pins.is_none() && self.slots[index].ebpf.is_some() {
                self.remove(index);
            }
        }
    }
}
