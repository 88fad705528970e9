//! Loading a committed object, on the maps that an earlier agent pinned if there are any.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::DirBuilderExt,
    },
    path::Path,
    thread,
};

use anyhow::{Context, Result, bail};
use aya::{
    EbpfLoader,
    maps::{MapData, RingBuf},
    programs::Program,
};
use aya_log::EbpfLogger;
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use super::{
    cgroup,
    maps::{Maps, Opener, pin_name, pinned_maps},
};
use crate::{
    dataplane::failure::{During, Failure, Step},
    report::Dataplane,
    sys::raw,
};

pub type Logger = EbpfLogger<&'static dyn log::Log>;

pub struct Programs(aya::Ebpf);

impl Programs {
    pub fn fd(&self, name: &str) -> Result<BorrowedFd<'_>> {
        Ok(self.0.program(name).with_context(|| format!("the object has no program {name}"))?.fd()?.as_fd())
    }

    /// Each on a thread of its own: the verifier takes most of the time that the agent needs to start.
    fn load(&mut self, names: &[&str]) -> Result<()> {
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
            let wanted = self.0.programs_mut().filter(|(name, _)| names.contains(name));
            let threads =
                wanted.map(|(name, program)| thread::Builder::new().spawn_scoped(scope, move || load(name, program)));
            let threads = threads.collect::<Result<Vec<_>, _>>()?;
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }
}

/// Which of the packet dataplane's programs for arriving packets are wanted.
#[derive(Clone, Copy, Default)]
pub struct Arrivals {
    pub xdp: bool,
    pub floating: bool,
}

impl Arrivals {
    pub fn tc_program(self) -> &'static str {
        if self.floating { "lb_floating" } else { "lb_ingress" }
    }
}

pub struct Loaded {
    pub programs: Programs,
    pub maps: Maps,
    pub events: RingBuf<MapData>,
    pub logger: Logger,
}

pub fn check_bpffs(root: &Path) -> Result<()> {
    let existing = root.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    if statfs(existing)?.filesystem_type() != BPF_FS_MAGIC {
        bail!("{} is not on a bpffs", root.display());
    }
    Ok(())
}

/// Makes the pin directory, or says why nothing can be pinned there.
pub fn prepare_pins(root: &Path) -> Result<()> {
    check_bpffs(root)?;
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(root)
        .with_context(|| format!("cannot create {}", root.display()))
}

pub fn load(kind: Dataplane, pins: Option<&Path>, arrivals: Arrivals) -> Result<Loaded, Failure> {
    // aya reports a refusal of its own feature probes as a missing feature, which would hide the errno.
    let trial = aya::maps::Array::<MapData, u32>::create(1, 0);
    trial
        .map_err(|error| match error {
            aya::maps::MapError::CreateError { io_error, .. } => anyhow::Error::from(io_error),
            other => other.into(),
        })
        .during(Step::MapCreation)?;
    let namespace;
    let mut loader = EbpfLoader::new();
    let (object, mut names): (&[u8], Vec<&str>) = if kind == Dataplane::Socket {
        namespace = raw::namespace_cookie().context("cannot read the network namespace's cookie").during(Step::Load)?;
        loader.override_global("NODE_NAMESPACE", &namespace, true);
        (aya::include_bytes_aligned!("../../../ebpf/socket.o"), cgroup::HOOKS.map(|(name, _)| name).into())
    } else {
        (aya::include_bytes_aligned!("../../../ebpf/packet.o"), vec![arrivals.tc_program(), "lb_egress"])
    };
    names.extend((kind == Dataplane::Packet && arrivals.xdp).then_some("lb_xdp"));
    if let Some(dir) = pins {
        fs::create_dir_all(dir)
            .with_context(|| format!("cannot create {}", dir.display()))
            .during(Step::MapCreation)?;
        for &(name, version) in pinned_maps(kind) {
            loader.map_pin_path(name, dir.join(pin_name(name, version)));
        }
    }
    let mut programs = Programs(loader.btf(None).load(object).during(Step::MapCreation)?);
    let logger = EbpfLogger::init(&mut programs.0).during(Step::MapCreation)?;
    programs.load(&names).during(Step::Load)?;

    let taken = pinned_maps(kind).iter().filter_map(|&(name, _)| Some((name, programs.0.take_map(name)?)));
    let mut opener = Opener(taken.collect::<BTreeMap<_, _>>());
    let maps = Maps::new(kind, &mut opener).during(Step::MapCreation)?;
    let events = opener.take("lb_events").during(Step::MapCreation)?;
    Ok(Loaded { programs, maps, events, logger })
}
