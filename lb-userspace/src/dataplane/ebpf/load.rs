//! Loading a committed object, on the maps that an earlier agent pinned if there are any.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::DirBuilderExt,
    },
    path::Path,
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

    fn load(&mut self, name: &str) -> Result<()> {
        match self.0.program_mut(name) {
            Some(Program::CgroupSockAddr(program)) => program.load(),
            Some(Program::SockOps(program)) => program.load(),
            Some(Program::SchedClassifier(program)) => program.load(),
            Some(Program::Xdp(program)) => program.load(),
            _ => bail!("the object has no program {name}"),
        }
        .with_context(|| format!("cannot load {name}"))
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

pub fn load(kind: Dataplane, pins: Option<&Path>, xdp: bool) -> Result<Loaded, Failure> {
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
        (aya::include_bytes_aligned!("../../../ebpf/packet.o"), vec!["lb_ingress", "lb_egress"])
    };
    names.extend(xdp.then_some("lb_xdp"));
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
    names.into_iter().try_for_each(|name| programs.load(name)).during(Step::Load)?;

    let taken = pinned_maps(kind).iter().filter_map(|&(name, _)| Some((name, programs.0.take_map(name)?)));
    let mut opener = Opener(taken.collect::<BTreeMap<_, _>>());
    let maps = Maps::new(kind, &mut opener).during(Step::MapCreation)?;
    let events = opener.take("lb_events").during(Step::MapCreation)?;
    Ok(Loaded { programs, maps, events, logger })
}
