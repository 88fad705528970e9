//! Loading a committed object, on the maps that an earlier agent pinned if there are any.

use std::{
    collections::BTreeMap,
    os::fd::{AsFd, BorrowedFd},
    path::Path,
    thread,
};

use anyhow::{Context, Result, anyhow, bail};
use aya::{
    EbpfLoader,
    maps::{Array, Map, MapData, MapError, RingBuf},
    programs::{Program, ProgramType},
    sys::{BpfHelper, is_helper_supported},
};
use aya_log::EbpfLogger;
use lb_core::model::Dataplane;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

use super::{
    failure::{During, Failure, Step},
    maps::Maps,
    pins,
};
use crate::sys::thread::without_opening_files;

/// A committed object, and which of its programs to load.
pub struct Object {
    pub dataplane: Dataplane,
    pub bytes: &'static [u8],
    pub programs: Vec<&'static str>,
}

pub type Logger = EbpfLogger<&'static dyn log::Log>;

pub struct Programs(aya::Ebpf);

impl Programs {
    fn get(&self, name: &str) -> Result<&Program> {
        self.0.program(name).with_context(|| format!("the object has no program {name}"))
    }

    pub fn fd(&self, name: &str) -> Result<BorrowedFd<'_>> {
        Ok(self.get(name)?.fd()?.as_fd())
    }

    pub fn id(&self, name: &str) -> Result<u32> {
        Ok(self.get(name)?.info()?.id())
    }

    /// Takes a map that is not pinned. It must be kept for as long as more programs may be loaded.
    pub fn take_map<T: TryFrom<Map, Error = MapError>>(&mut self, name: &str) -> Result<T> {
        Ok(self.0.take_map(name).with_context(|| format!("the object has no map {name}"))?.try_into()?)
    }

    /// Loads those that are not loaded yet. Each gets a thread of its own, because the verifier takes most of the time
    /// that the agent needs to start.
    pub fn load(&mut self, names: &[&str]) -> Result<()> {
        let load = |name: &str, program: &mut Program| {
            match program {
                Program::CgroupSockAddr(program) => program.load(),
                Program::SockOps(program) => program.load(),
                Program::SchedClassifier(program) => program.load(),
                Program::Xdp(program) => program.load(),
                _ => bail!("{name} is of an unexpected type"),
            }
            .with_context(|| format!("cannot load {name}"))
        };
        thread::scope(|scope| {
            let wanted = self.0.programs_mut().filter(|(name, program)| names.contains(name) && program.fd().is_err());
            let threads =
                wanted.map(|(name, program)| thread::Builder::new().spawn_scoped(scope, move || load(name, program)));
            let threads = threads.collect::<Result<Vec<_>, _>>()?;
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }
}

pub struct Loaded {
    pub programs: Programs,
    pub maps: Maps,
    pub events: RingBuf<MapData>,
    pub logger: Logger,
}

/// aya probes the kernel's features once for each process, and takes a probe that is refused for a missing feature.
/// So this first makes more maps than the probes hold at a time, which shows a refusal or a shortage with its errno.
fn probe_features() -> Result<(), Failure> {
    let trial: Result<Vec<_>, _> = (0..8).map(|_| Array::<MapData, u32>::create(1, 0)).collect();
    match trial {
        Err(MapError::CreateError { io_error, .. }) => Err(io_error).during(Step::MapCreation)?,
        trial => drop(trial.during(Step::MapCreation)?),
    }
    if aya::features().bpf_global_data()
        && aya::features().btf().is_some_and(|btf| btf.btf_func() && btf.btf_func_global())
    {
        return Ok(());
    }
    let failure = Failure::new(Step::Load, &anyhow!("the kernel's features could not be confirmed"));
    Err(failure.temporary().with_remedy("it is too old, or was short of memory; if the latter, restart the agent"))
}

/// Before Linux 5.11, maps and programs count as their user's locked memory. Only SYS_RESOURCE may raise the hard limit.
fn raise_memory_lock_limit() {
    let raise = |limit| setrlimit(Resource::RLIMIT_MEMLOCK, limit, limit);
    // If the limit stays too low, making a map fails with an error that names it.
    let _ = raise(RLIM_INFINITY).or_else(|_| raise(getrlimit(Resource::RLIMIT_MEMLOCK)?.1));
}

/// With `dir`, the maps are pinned there, or are those that are pinned there already.
pub fn load(object: &Object, dir: Option<&Path>) -> Result<Loaded, Failure> {
    raise_memory_lock_limit();
    probe_features()?;
    let has_coarse_clock = is_helper_supported(ProgramType::SchedClassifier, BpfHelper::BPF_FUNC_ktime_get_coarse_ns);
    let has_coarse_clock = u8::from(has_coarse_clock.during(Step::Load)?);
    // A new loader parses all of the kernel's BTF if it can open it. That takes 20 MB, and our programs need none.
    let mut loader = without_opening_files(EbpfLoader::new).during(Step::Load)?;
    loader.override_global("HAS_COARSE_CLOCK", &has_coarse_clock, true);
    if !object.programs.contains(&"lb_floating") {
        // Only that program writes to it.
        loader.map_max_entries("lb_hops", 1);
    }
    if let Some(dir) = dir {
        pins::prepare(dir).during(Step::MapCreation)?;
        for &(name, version) in pins::versions(object.dataplane) {
            loader.map_pin_path(name, dir.join(pins::file_name(name, version)));
        }
    }
    let mut programs = Programs(loader.btf(None).load(object.bytes).during(Step::MapCreation)?);
    let logger = EbpfLogger::init(&mut programs.0).during(Step::MapCreation)?;
    programs.load(&object.programs).during(Step::Load)?;

    let mut by_name = BTreeMap::new();
    for &(name, _) in pins::versions(object.dataplane) {
        if let Some(Map::Array(data) | Map::HashMap(data) | Map::LruHashMap(data) | Map::RingBuf(data)) =
            programs.0.take_map(name)
        {
            by_name.insert(name, data);
        }
    }
    let maps = Maps::new(object.dataplane, by_name).during(Step::MapCreation)?;
    let events = maps.open_events().during(Step::MapCreation)?;
    Ok(Loaded { programs, maps, events, logger })
}
