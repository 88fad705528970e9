//! One eBPF dataplane's programs, maps and links, as this agent has loaded them.

use std::{
    io,
    mem::offset_of,
    net::{Ipv6Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use aya::maps::{Array, MapData, RingBuf};
use lb_common::{CounterKind, Event, IpPort, TroubleKind};
use lb_core::backends::pool;
use tokio::{io::Interest, task::JoinSet};
use tracing::warn;

use super::{
    failure::{During, Failure, Step},
    links::Links,
    load::{self, Logger, Object, Programs},
    maps::Maps,
    migrate::Migration,
    pins,
    plan::Update,
};
use crate::{
    dataplane::{
        environment::Environment,
        worker::{DataplaneReport, Reporter},
    },
    sys::{monotonic_ns, raw},
};

const SWEEP_INTERVAL: Duration = Duration::from_secs(30);

pub struct Instance {
    pub maps: Maps,
    pub programs: Programs,
    pub links: Links,
    heartbeat: Array<MapData, u64>,
    /// This is None when nothing is pinned.
    dir: Option<PathBuf>,
    /// A migration is under way until the programs are first attached.
    migration: Option<Migration>,
    _readers: JoinSet<io::Result<()>>,
}

impl Instance {
    /// Loads the programs. Nothing is in the path until they are attached.
    pub fn load(object: &Object, environment: &Environment) -> Result<Self, Failure> {
        let dir = environment.pinning.writable().map(|root| pins::dir(root, object.dataplane));
        let loaded = load::load(object, dir.as_deref());
        raw::release_memory();
        let load::Loaded { mut programs, maps, events, logger } = loaded?;
        let heartbeat = programs.take_map("lb_heartbeat").during(Step::MapCreation)?;
        let migration = match &dir {
            Some(dir) => Migration::begin(object.dataplane, dir).during(Step::MapCreation)?,
            None => None,
        };
        let view = Arc::new(maps.try_clone().during(Step::MapCreation)?);
        environment.inspector.views().maps.insert(object.dataplane, view);
        let mut readers = JoinSet::new();
        readers.spawn_on(read_events(events, environment.report.clone()), &environment.runtime);
        readers.spawn_on(read_log(logger), &environment.runtime);
        Ok(Self { maps, programs, links: Links::new(dir.clone()), heartbeat, dir, migration, _readers: readers })
    }

    pub fn write(&mut self, update: &Update) -> Result<(), Failure> {
        self.pin_again_if_hidden();
        self.maps.write(update, self.migration.is_some()).context("cannot write the plan").during(Step::MapCreation)?;
        self.renew_heartbeat().during(Step::MapCreation)
    }

    /// Tells the programs that their plan is current.
    pub fn renew_heartbeat(&mut self) -> Result<()> {
        self.heartbeat.set(0, monotonic_ns(), 0).context("cannot write the heartbeat")
    }

    /// Call this once the former programs are out of the path.
    pub fn finish_migration(&mut self, update: &Update) -> Result<(), Failure> {
        let Some(migration) = self.migration.take() else { return Ok(()) };
        migration.finish().during(Step::MapCreation)?;
        self.write(update)
    }

    /// When the pins have been deleted or mounted over, new ones let the next agent find the programs. If they cannot
    /// be made, the dataplane goes on without.
    fn pin_again_if_hidden(&mut self) {
        let Some(dir) = self.dir.as_ref().filter(|dir| !self.maps.is_pinned_in(dir)) else { return };
        let result = pins::prepare(dir).and_then(|()| self.maps.pin(dir)).and_then(|()| Ok(self.links.pin_all()?));
        let (dataplane, shown) = (self.maps.dataplane, dir.display());
        match result {
            Ok(()) => {
                warn!("the {dataplane} dataplane's pins in {shown} were deleted or mounted over, and are made afresh")
            }
            Err(error) => {
                warn!("the {dataplane} dataplane's pins in {shown} are gone, and cannot be made afresh: {error:#}");
                self.links.stop_pinning();
                self.dir = None;
            }
        }
    }

    /// Does the periodic work that both dataplanes have. Returns true if a link has been detached.
    pub fn maintain(&mut self) -> Result<bool> {
        self.pin_again_if_hidden();
        self.maps.forget_unused_backends(Vec::new())?;
        Ok(!self.links.are_all_attached())
    }
}

/// A flow table is swept at regular times, and sooner when it has overflowed.
pub struct SweepTimer {
    last: Instant,
    overflows: u64,
}

impl SweepTimer {
    pub fn new() -> Self {
        Self { last: Instant::now(), overflows: 0 }
    }

    /// Returns true if a sweep is due, and then counts it as done.
    pub fn start_if_due(&mut self, maps: &Maps) -> bool {
        let overflows = maps.count(CounterKind::TableFull) + maps.count(CounterKind::OverShare);
        let is_due = overflows != self.overflows || self.last.elapsed() >= SWEEP_INTERVAL;
        if is_due {
            *self = Self { last: Instant::now(), overflows };
        }
        is_due
    }
}

fn report_of(event: &[u8]) -> Option<DataplaneReport> {
    let endpoint = event.get(offset_of!(Event, backend)..)?;
    let ip = Ipv6Addr::from(*endpoint.get(offset_of!(IpPort, ip)..)?.first_chunk::<16>()?);
    let port = u16::from_be_bytes(*endpoint.get(offset_of!(IpPort, port)..)?.first_chunk()?);
    let sign = u32::from_ne_bytes(*event.get(offset_of!(Event, sign)..)?.first_chunk()?);
    let evidence = match TroubleKind::ALL.into_iter().find(|&kind| kind as u32 == sign)? {
        TroubleKind::Connect => return Some(DataplaneReport::ConnectStarted),
        TroubleKind::Refusal | TroubleKind::Failure => pool::Event::ConnectionFailed,
        TroubleKind::Listen => return Some(DataplaneReport::ListenerStarted),
        TroubleKind::Retransmission | TroubleKind::UnansweredSyn => pool::Event::ConnectionTrouble,
        TroubleKind::ShortConnection => pool::Event::ShortConnection,
    };
    Some(DataplaneReport::Evidence(SocketAddr::new(ip.to_canonical(), port), evidence))
}

async fn read_events(mut ring: RingBuf<MapData>, report: Reporter) -> io::Result<()> {
    // Whatever piled up while no agent ran is out of date.
    while ring.next().is_some() {}
    let mut ring = raw::register(ring, Interest::READABLE)?;
    loop {
        let mut ready = ring.readable_mut().await?;
        while let Some(event) = ready.get_inner_mut().next() {
            if let Some(known) = report_of(&event) {
                if matches!(known, DataplaneReport::Evidence(_, pool::Event::ShortConnection)) {
                    // The kernel holds back its report of a connect that follows at once.
                    report(DataplaneReport::ConnectStarted);
                }
                report(known);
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
