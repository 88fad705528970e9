//! The socket dataplane: a cgroup hook that changes the destination of a `connect` to a loopback VIP, or to an
//! intercepted endpoint.

mod flows;
mod namespace;
pub mod preexisting_connections;
mod samples;

use std::{net::SocketAddr, path::Path, sync::Arc};

use anyhow::{Context, Result};
use aya::maps::{HashMap, MapData};
use lb_common::IpPort;
use lb_core::{
    frontends::vip::{self, Applied, Layout, UserId},
    model::{Dataplane, PlanEntry},
};

use self::flows::FlowTable;
use super::{
    ebpf::{
        failure::{During, Failure, Step},
        instance::Instance,
        links::{Links, Target},
        load::{Object, Programs},
        maps::Maps,
        pins,
        plan::{Routing, Update},
    },
    environment::Environment,
    worker::{Driver, FlowSelector, ResetOutcome},
};
use crate::{
    control::schema::CoveredCgroup,
    host::{cgroup::Cgroup, cilium::Cilium},
    sys::bpf::{AttachType, entries},
};

pub use self::samples::{pending_connects, samples};

/// The hooks that redirect come last, so that every redirected connection is watched.
pub const HOOKS: [(&str, AttachType); 5] = [
    ("lb_sockops", AttachType::BPF_CGROUP_SOCK_OPS),
    ("lb_peername4", AttachType::BPF_CGROUP_INET4_GETPEERNAME),
    ("lb_peername6", AttachType::BPF_CGROUP_INET6_GETPEERNAME),
    ("lb_connect4", AttachType::BPF_CGROUP_INET4_CONNECT),
    ("lb_connect6", AttachType::BPF_CGROUP_INET6_CONNECT),
];

pub fn object() -> Object {
    let bytes = aya::include_bytes_aligned!("../../../ebpf/socket.o");
    Object { dataplane: Dataplane::Socket, bytes, programs: HOOKS.map(|(name, _)| name).into() }
}

pub fn open_cgroup(given: Option<&Path>) -> Result<Cgroup, Failure> {
    let remedy = "mount the host's cgroup2 hierarchy, and name its root with --cgroup";
    Cgroup::open(given).during(Step::Attach).map_err(|failure| failure.with_remedy(remedy))
}

/// Returns true if anything had to be attached afresh.
pub fn attach(cgroup: &Cgroup, programs: &Programs, links: &mut Links, except: &[AttachType]) -> Result<bool> {
    let mut attached = false;
    for (name, hook) in HOOKS {
        if except.contains(&hook) {
            links.remove(name).with_context(|| format!("cannot detach {name}"))?;
            continue;
        }
        let target = Target { handle: cgroup.fd(), id: cgroup.id, hook, flags: 0 };
        let result = links.ensure(name, programs.fd(name)?, target);
        attached |= result.with_context(|| format!("cannot attach {name} to {}", cgroup.path.display()))?;
    }
    Ok(attached)
}

/// The ids of the programs that an earlier agent has on the cgroup.
pub fn pinned_programs(root: &Path) -> Vec<u32> {
    let links = Links::new(Some(pins::dir(root, Dataplane::Socket)));
    HOOKS.iter().filter_map(|(name, _)| Some(links.open(name)?.info().ok()?.program_id)).collect()
}

struct Loaded {
    instance: Instance,
    cgroup: Cgroup,
    table: FlowTable,
    listeners: HashMap<MapData, IpPort, UserId>,
}

/// The cookies of the sockets that the hook has left to an endpoint on purpose.
pub type Bypassed = HashMap<MapData, u64, u8>;

fn write_listeners(listeners: &mut HashMap<MapData, IpPort, UserId>, layout: &Layout) -> Result<()> {
    let wanted: Vec<(IpPort, _)> =
        layout.iter().filter_map(|entry| Some((entry.address.into(), entry.listener?))).collect();
    for (vip, _) in entries(listeners)?.iter().filter(|(vip, _)| wanted.iter().all(|(kept, _)| kept != vip)) {
        listeners.remove(vip)?;
    }
    Ok(wanted.iter().try_for_each(|(vip, user)| listeners.insert(vip, user, 0))?)
}

pub struct SocketDriver {
    environment: Environment,
    loaded: Option<Loaded>,
    /// A connection outlives the programs, and needs only its record to be reset by.
    retired: Vec<FlowTable>,
}

impl SocketDriver {
    pub fn new(environment: Environment) -> Self {
        Self { environment, loaded: None, retired: Vec::new() }
    }

    fn load(&self) -> Result<Loaded, Failure> {
        let cgroup = open_cgroup(self.environment.config.cgroup.as_deref())?;
        let mut instance = Instance::load(&object(), &self.environment)?;
        namespace::tell_hook(&mut instance.programs, &cgroup).during(Step::Attach)?;
        for (name, _) in HOOKS {
            self.environment.own.lock().cgroup_programs.insert(instance.programs.id(name).during(Step::Load)?);
        }
        let table = FlowTable::new(instance.maps.try_clone().during(Step::MapCreation)?);
        let listeners = instance.programs.take_map("lb_listeners").during(Step::MapCreation)?;
        let bypassed = instance.programs.take_map("lb_bypassed").during(Step::MapCreation)?;
        self.environment.inspector.views().bypassed = Some(Arc::new(bypassed));
        Ok(Loaded { instance, cgroup, table, listeners })
    }

    fn try_apply(&mut self, layout: &Layout, plan: &[PlanEntry]) -> Result<Applied, Failure> {
        let loaded = match self.loaded.take() {
            Some(loaded) => loaded,
            None => self.load()?,
        };
        let Loaded { instance, cgroup, listeners, .. } = self.loaded.insert(loaded);
        write_listeners(listeners, layout).context("cannot write who listens on the VIPs").during(Step::MapCreation)?;
        let backends = instance.maps.backends_to_keep(plan).during(Step::MapCreation)?;
        let update = Update { layout, plan, backends: &backends, routing: Routing::default() };
        instance.write(&update)?;
        let cilium = Cilium::find(self.environment.config.cgroup.as_deref(), &self.environment.own).unwrap_or_default();
        let path_changed =
            attach(cgroup, &instance.programs, &mut instance.links, cilium.unused_hooks()).during(Step::Attach)?;
        instance.finish_migration(&update)?;
        let covered = CoveredCgroup { path: cgroup.path.clone(), id: cgroup.id, is_host_root: cgroup.is_host_root() };
        self.environment.inspector.views().cgroup = Some(covered);
        Ok(Applied { path_changed, ..Applied::default() })
    }

    /// The table that an earlier agent left, while this one has not loaded its own programs on it.
    fn inherited_table(&self) -> Result<Option<FlowTable>> {
        let Some(root) = self.environment.pinning.readable().filter(|_| self.loaded.is_none()) else { return Ok(None) };
        Ok(Maps::open_pinned_if_readable(root, Dataplane::Socket)?.map(FlowTable::new))
    }

    fn publish_retired(&self) -> Result<()> {
        let views = self.retired.iter().map(|table| table.maps.try_clone().map(Arc::new)).collect::<Result<_>>()?;
        self.environment.inspector.views().former_maps = views;
        Ok(())
    }
}

impl Driver for SocketDriver {
    fn apply(&mut self, layout: &Layout, plan: &[PlanEntry]) -> Result<Applied, vip::Failure> {
        Ok(self.try_apply(layout, plan)?)
    }

    fn remove(&mut self) -> Result<()> {
        let inherited = self.inherited_table()?;
        if let Some(Loaded { instance, .. }) = &mut self.loaded {
            instance.links.retain(&[])?;
        }
        if let Some(root) = self.environment.pinning.readable() {
            pins::remove(root, Dataplane::Socket)?;
        }
        let table = self.loaded.take().map(|loaded| loaded.table).or(inherited);
        self.retired.extend(table.filter(|table| !table.is_empty()));
        let mut views = self.environment.inspector.views();
        views.maps.remove(&Dataplane::Socket);
        (views.cgroup, views.bypassed) = (None, None);
        drop(views);
        self.publish_retired()
    }

    fn reset(&mut self, selector: &FlowSelector) -> ResetOutcome {
        let mut outcome = ResetOutcome::default();
        // Nothing else takes a connection's path away, because no packet of it passes through the programs.
        let Some(backend) = selector.backend() else { return outcome };
        let inherited = self.inherited_table().unwrap_or_else(|error| {
            outcome.error = Some(error);
            None
        });
        for table in self.loaded.iter().map(|loaded| &loaded.table).chain(&inherited).chain(&self.retired) {
            outcome.merge(table.reset(backend, selector));
        }
        outcome
    }

    fn clear_pass_over(&mut self, backend: SocketAddr) -> Result<()> {
        self.loaded.as_mut().map_or(Ok(()), |loaded| loaded.instance.maps.clear_pass_over(backend))
    }

    fn send_keepalives(&mut self, backend: SocketAddr) -> Result<()> {
        let mut tables = self.loaded.iter().map(|loaded| &loaded.table).chain(&self.retired);
        tables.try_for_each(|table| table.send_keepalives(backend))
    }

    fn renew_heartbeat(&mut self) -> Result<()> {
        self.loaded.as_mut().map_or(Ok(()), |loaded| loaded.instance.renew_heartbeat())
    }

    fn maintain(&mut self) -> Result<bool> {
        for table in self.loaded.iter_mut().map(|loaded| &mut loaded.table).chain(&mut self.retired) {
            table.sweep_if_due()?;
        }
        if self.retired.extract_if(.., |table| table.is_empty()).count() > 0 {
            self.publish_retired()?;
        }
        self.loaded.as_mut().map_or(Ok(false), |loaded| loaded.instance.maintain())
    }

    fn stop(&mut self) -> Result<()> {
        // A link that is not pinned ends with its descriptor.
        Ok(())
    }
}
