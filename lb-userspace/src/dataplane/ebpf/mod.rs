//! The socket and packet dataplanes. They differ in their programs and in where those attach; the rest is shared.

pub mod cgroup;
mod flows;
mod inject;
pub mod links;
pub mod load;
pub mod maps;
mod migrate;
pub mod wiring;

use std::{
    fs, io,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use aya::maps::{MapData, RingBuf};
use lb_common::{
    BACKEND_SLOTS, Control, Endpoint, Home, MAX_BACKENDS, Note, PLAN_SLOTS, Plan, PlannedBackend, PlannedVip, Rare,
    Stats,
};
use tokio::{io::Interest, task::JoinSet};

use self::{
    cgroup::Cgroup,
    flows::Sweeper,
    links::Links,
    load::{Arrivals, Logger, Programs},
    maps::Maps,
    migrate::Migration,
    wiring::{Survey, Wiring},
};
use super::{
    Signal, Signals,
    failure::{During, Failure, Step},
};
use crate::{
    config::{Config, Forward, IngressHook},
    pool::Entry,
    report::Dataplane,
    sys::{address, monotonic_ns, raw, tolerate},
};

/// If the agent dies during a migration, the programs stop waiting for it after this long.
const MIGRATION_LIMIT_NS: u64 = 5_000_000_000;

enum Site {
    Cgroup(Cgroup),
    Interfaces { wiring: Wiring, interface: Option<String>, floating: Option<SocketAddr> },
}

pub struct Ebpf {
    pub maps: Maps,
    programs: Programs,
    links: Links,
    site: Site,
    sweeper: Sweeper,
    /// Under way until the programs are first attached.
    migration: Option<Migration>,
    _readers: JoinSet<io::Result<()>>,
}

impl Ebpf {
    /// Loads the programs. Nothing is in the path until [`Ebpf::apply`].
    pub fn load(kind: Dataplane, config: &Config, pins: Option<&Path>, signals: Signals) -> Result<Self, Failure> {
        let floating = config.floating_vip.filter(|_| config.forward == Forward::Masquerade);
        let arrivals = Arrivals { xdp: config.ingress_hook != IngressHook::Tc, floating: floating.is_some() };
        let site = match kind {
            Dataplane::Socket => Site::Cgroup(Cgroup::open(config.cgroup.as_deref())?),
            _ => {
                let wiring = Wiring::new(config.ingress_hook, arrivals.tc_program());
                // With a floating VIP it names the LAN, which need not be the way to the backends.
                let interface =
                    config.interface.clone().filter(|_| floating.is_some() || config.floating_vip.is_none());
                Site::Interfaces { wiring, interface, floating }
            }
        };
        let dir = pins.map(|root| maps::pin_dir(root, kind));
        let loaded = load::load(kind, dir.as_deref(), arrivals);
        raw::release_memory();
        let loaded = loaded?;
        let migration = dir.as_deref().map_or(Ok(None), |dir| Migration::begin(kind, dir)).during(Step::MapCreation)?;
        let mut readers = JoinSet::new();
        readers.spawn(read_events(loaded.events, signals));
        readers.spawn(read_log(loaded.logger));
        let (maps, programs) = (loaded.maps, loaded.programs);
        Ok(Self {
            maps,
            programs,
            links: Links::new(dir),
            site,
            sweeper: Sweeper::default(),
            migration,
            _readers: readers,
        })
    }

    /// Makes the kernel serve `vips` by `plan`, and says whether anything had to be attached or added for that.
    pub fn apply(&mut self, vips: &[PlannedVip], plan: &[Entry]) -> Result<bool, Failure> {
        let backends = self.backends(plan).during(Step::MapCreation)?;
        let mut ips: Vec<IpAddr> = vips.iter().map(|vip| vip.address.ip.into()).collect();
        ips.sort();
        ips.dedup();
        let survey = match &self.site {
            Site::Cgroup(_) => Survey::default(),
            Site::Interfaces { interface, floating, .. } => {
                let served = floating.filter(|vip| ips.contains(&vip.ip()));
                let lan =
                    served.and_then(|vip| Some((vip, address::lan(vip.ip(), interface.as_deref()).ok()?.ifindex)));
                let only = interface.as_deref().filter(|_| floating.is_none());
                Survey::take(&ips, &backends, only, lan).during(Step::Attach)?
            }
        };
        self.write(vips, plan, &backends, &survey).context("cannot write the plan").during(Step::MapCreation)?;
        let attached = match &mut self.site {
            Site::Cgroup(cgroup) => cgroup.attach(&self.programs, &mut self.links),
            Site::Interfaces { wiring, .. } => wiring.apply(&ips, survey.clone(), &self.programs, &mut self.links),
        }
        .during(Step::Attach)?;
        // With no route to any backend the hooks are left alone, so the former programs may still be on them.
        if ips.iter().any(|&ip| self.leads(ip))
            && let Some(migration) = self.migration.take()
        {
            migration.finish().and_then(|()| self.write(vips, plan, &backends, &survey)).during(Step::MapCreation)?;
        }
        Ok(attached)
    }

    /// The plan's backends, best first, then those that left it but still have connections. The rest are forgotten.
    fn backends(&mut self, plan: &[Entry]) -> Result<Vec<SocketAddr>> {
        let mut ranked: Vec<_> = plan.iter().collect();
        ranked.sort_by_key(|entry| entry.tier);
        let mut backends: Vec<_> = ranked.iter().map(|entry| entry.address).collect();
        // The plan now in force may still choose its backends, so they are forgotten one round later.
        let current = self.maps.plan()?;
        let in_force = |backend: Endpoint| {
            current.backends.iter().take(current.backend_count as usize).any(|b| b.address == backend)
        };
        for (backend, connections) in self.maps.connections()? {
            if backends.contains(&backend) {
                continue;
            }
            if in_force(backend.into())
                || (connections > 0 && backends.len() < BACKEND_SLOTS as usize - 2 * MAX_BACKENDS)
            {
                backends.push(backend);
            } else {
                self.maps.notes.remove(&backend.into()).ok();
                self.maps.stats.remove(&backend.into()).ok();
            }
        }
        Ok(backends)
    }

    fn write(
        &mut self,
        vips: &[PlannedVip],
        entries: &[Entry],
        backends: &[SocketAddr],
        survey: &Survey,
    ) -> Result<()> {
        let before = self.maps.control.get(&0, 0)?;
        let mut control = Control::EMPTY;
        if self.migration.is_some() {
            control.migrating_until = monotonic_ns() + MIGRATION_LIMIT_NS;
        }
        if let Some((vip, lan)) = survey.floating {
            (control.floating, control.lan) = (vip.into(), lan);
        }
        // While the link is down the last homes stay, as the hooks do.
        control.homes = std::array::from_fn(|family| {
            Some(survey.homes()[family]).filter(|home| *home != Home::NONE).unwrap_or(before.homes[family])
        });
        for &address in backends {
            let backend = Endpoint::from(address);
            control.add_port(backend.port);
            if self.maps.stats.get(&backend, 0).is_err() {
                self.maps.stats.insert(backend, Stats::default(), 0)?;
            }
            let old = self.maps.notes.get(&backend, 0).ok();
            let mut note = old.unwrap_or_default();
            if let Some(path) = survey.paths.get(&address) {
                note = Note { ifindex: path.ifindex, local: path.local.into(), source: path.source.into(), ..note };
            }
            if old != Some(note) {
                self.maps.notes.insert(backend, note, 0)?;
            }
        }
        let mut plan = Plan::default();
        for (slot, vip) in plan.vips.iter_mut().zip(vips) {
            *slot = *vip;
            plan.vip_count += 1;
            control.add_port(vip.address.port);
        }
        for (slot, entry) in plan.backends.iter_mut().zip(entries) {
            let (tier, state) = (entry.tier as u8, entry.state as u8);
            let unreachable = self.maps.kind == Dataplane::Packet && entry.address.ip().is_loopback();
            let weight = if unreachable { 0 } else { entry.weight };
            *slot = PlannedBackend { address: entry.address.into(), tier, weight, state, _pad: 0 };
            plan.backend_count += 1;
        }
        control.slot = before.slot;
        if self.maps.plan()? != plan {
            control.slot = (before.slot + 1) % PLAN_SLOTS;
            self.maps.plans.set(control.slot, plan, 0)?;
        }
        if control != before {
            self.maps.control.set(0, control, 0)?;
        }
        Ok(())
    }

    /// Whether the node's traffic for a VIP reaches the programs.
    pub fn leads(&self, vip: IpAddr) -> bool {
        match &self.site {
            Site::Cgroup(_) => true,
            Site::Interfaces { wiring, .. } => wiring.leads(vip),
        }
    }

    pub fn clear(&mut self, backend: SocketAddr) -> Result<()> {
        let backend = Endpoint::from(backend);
        if let Ok(note) = self.maps.notes.get(&backend, 0) {
            self.maps.notes.insert(backend, Note { cleared_at: monotonic_ns(), ..note }, 0)?;
        }
        Ok(())
    }

    /// When the programs last saw a segment from a backend, on the kernel's clock.
    pub fn heard_at(&self, backend: SocketAddr) -> u64 {
        self.maps.stats.get(&backend.into(), 0).map_or(0, |stats| stats.heard_at)
    }

    pub fn is_crowded(&self) -> bool {
        self.maps.count(Rare::TableFull) != self.sweeper.overflows
    }

    pub fn sweep(&mut self) -> Result<()> {
        self.maps.sweep(&mut self.sweeper)
    }
}

/// The socket dataplane's maps, kept after its programs and pins are gone for as long as they describe a connection.
pub struct Retired {
    pub maps: Maps,
    sweeper: Sweeper,
}

impl Retired {
    pub fn take(root: &Path) -> Option<Self> {
        let maps = Maps::pinned(root).ok()?.into_iter().find(|maps| maps.kind == Dataplane::Socket)?;
        Some(Self { maps, sweeper: Sweeper::default() })
    }

    /// Says whether any connection is left.
    pub fn sweep(&mut self) -> bool {
        self.maps.sweep(&mut self.sweeper).and_then(|()| self.maps.table_use()).is_ok_and(|table| table.used > 0)
    }
}

async fn read_events(mut ring: RingBuf<MapData>, signals: Signals) -> io::Result<()> {
    // Whatever piled up while no agent ran is old news.
    while ring.next().is_some() {}
    let mut ring = raw::register(ring, Interest::READABLE)?;
    loop {
        let mut ready = ring.readable_mut().await?;
        while let Some(bytes) = ready.get_inner_mut().next() {
            if let (Some(ip), Some(port)) = (bytes.first_chunk::<16>(), bytes.get(16..).and_then(<[u8]>::first_chunk)) {
                signals(Signal::Trouble(SocketAddr::new(IpAddr::from(*ip).to_canonical(), u16::from_be_bytes(*port))));
            }
        }
        ready.clear_ready();
    }
}

async fn read_log(logger: Logger) -> io::Result<()> {
    let mut logger = raw::register(logger, Interest::READABLE)?;
    loop {
        let mut ready = logger.readable_mut().await?;
        ready.get_inner_mut().flush();
        ready.clear_ready();
    }
}

/// Takes a dataplane out of the kernel, whichever agent put it there, and says how many things went. It needs no
/// `bpf(2)`, so it also works where that has since been denied.
pub fn remove(kind: Dataplane, root: &Path) -> Result<usize> {
    let mut removed = 0;
    if kind == Dataplane::Packet {
        removed += wiring::remove_routes(|_, _| false).context("cannot remove the VIP's route")?;
        removed += wiring::remove_filters(|_| false).context("cannot remove a tc filter")?;
    }
    let dir = maps::pin_dir(root, kind);
    if dir.exists() {
        let ours = |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("lb_"));
        let mut unpin = || -> io::Result<()> {
            let mut links = Links::new(Some(dir.clone()));
            removed += links.names().len();
            links.retain(&[])?;
            for pin in fs::read_dir(&dir)?.flatten().map(|file| file.path()).filter(ours) {
                fs::remove_file(pin)?;
                removed += 1;
            }
            tolerate(fs::remove_dir(&dir), &[libc::ENOTEMPTY])
        };
        unpin().with_context(|| format!("cannot remove the pins in {}", dir.display()))?;
    }
    Ok(removed)
}
