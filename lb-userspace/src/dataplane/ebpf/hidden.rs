//! Finding an earlier agent's programs when their pins cannot be reached.
//!
//! A second bpffs that is mounted over the first hides the pins, but leaves the programs attached. Going through the
//! kernel's own lists of programs and links needs the capability SYS_ADMIN.

use std::{collections::BTreeMap, io, path::Path};

use anyhow::Result;
use aya::{
    maps::{MapData, MapInfo},
    programs::{ProgramInfo, loaded_links, loaded_programs},
};
use lb_core::model::Dataplane;

use super::{
    links::{self, Links},
    maps::{self, Maps},
    pins,
};
use crate::{
    config::IngressHook,
    sys::{
        bpf::{self, AttachType, Link, RawMap},
        filter::Filter,
        network, raw,
    },
};

/// The attached programs of one dataplane in this network namespace.
pub struct Hidden {
    dataplane: Dataplane,
    control_id: u32,
    map_ids: BTreeMap<String, u32>,
    /// Each link comes with its program's name and its target.
    links: Vec<(String, u64, Link)>,
}

struct Program {
    id: u32,
    name: String,
    map_ids: BTreeMap<String, u32>,
}

impl Program {
    fn read(info: &ProgramInfo) -> Option<Self> {
        let name = info.name_as_str().filter(|name| name.starts_with("lb_"))?.to_owned();
        let named = |id| Some((MapInfo::from_id(id).ok()?.name_as_str()?.to_owned(), id));
        Some(Self { id: info.id(), name, map_ids: info.map_ids().ok()??.into_iter().filter_map(named).collect() })
    }

    fn control_id(&self) -> Option<u32> {
        self.map_ids.get("lb_control").copied()
    }

    /// A connect hook has its network namespace's cookie at the start of its constants.
    fn serves_namespace(&self, cookie: u64) -> bool {
        let read = |id| RawMap::new(MapData::from_id(id).ok()?).ok()??.entries().ok();
        let constants = self.map_ids.get(".rodata").and_then(|&id| read(id)).unwrap_or_default();
        constants.values().any(|bytes| bytes.starts_with(&cookie.to_ne_bytes()))
    }
}

/// The ids of the programs on the egress of this namespace's interfaces, and whether each is our classic filter.
fn egress_programs() -> io::Result<BTreeMap<u32, bool>> {
    let mut programs = BTreeMap::new();
    for interface in network::interfaces()? {
        let on_tcx = bpf::attached(interface.index, AttachType::BPF_TCX_EGRESS).map(|on| on.ids).unwrap_or_default();
        programs.extend(on_tcx.into_iter().map(|id| (id, false)));
        let filters = Filter { ifindex: interface.index, ingress: false }.list().unwrap_or_default();
        programs.extend(filters.iter().filter(|filter| filter.is_ours()).filter_map(|f| Some((f.program_id?, true))));
    }
    Ok(programs)
}

/// Returns an error if the programs cannot be listed. Whatever is pinned and attached is found too.
pub fn find(dataplane: Dataplane) -> Result<Option<Hidden>> {
    let mut programs = Vec::new();
    for info in loaded_programs() {
        match info {
            Ok(info) => programs.extend(Program::read(&info)),
            // It was unloaded just after it was listed.
            Err(aya::programs::ProgramError::SyscallError(error))
                if error.io_error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error.into()),
        }
    }
    let egress = if dataplane == Dataplane::Packet { egress_programs()? } else { BTreeMap::new() };
    let cookie = raw::namespace_cookie().ok();
    let is_ours = |program: &&Program| match dataplane {
        Dataplane::Packet => program.name.starts_with("lb_egress") && egress.contains_key(&program.id),
        _ => program.name == "lb_connect4" && cookie.is_some_and(|cookie| program.serves_namespace(cookie)),
    };
    for anchor in programs.iter().filter(is_ours) {
        let Some(control_id) = anchor.control_id() else { continue };
        let siblings: Vec<_> = programs.iter().filter(|program| program.control_id() == Some(control_id)).collect();
        let mut links = Vec::new();
        for info in loaded_links().flatten() {
            if let Some(program) = siblings.iter().find(|program| program.id == info.program_id())
                && let Ok(link) = Link::from_id(info.id())
                && let target @ 1.. = link.info()?.target
            {
                links.push((program.name.clone(), target, link));
            }
        }
        if !links.is_empty() || egress.get(&anchor.id) == Some(&true) {
            let map_ids = siblings.iter().flat_map(|program| program.map_ids.clone()).collect();
            return Ok(Some(Hidden { dataplane, control_id, map_ids, links }));
        }
    }
    Ok(None)
}

impl Hidden {
    /// This tells one set of programs from another.
    pub fn id(&self) -> u32 {
        self.control_id
    }

    fn open_maps(&self) -> Result<BTreeMap<&'static str, MapData>> {
        let ids = pins::versions(self.dataplane).iter().filter_map(|&(name, _)| Some((name, *self.map_ids.get(name)?)));
        ids.map(|(name, id)| Ok((name, MapData::from_id(id)?))).collect()
    }

    pub fn maps(&self) -> Result<Maps> {
        Maps::new(self.dataplane, self.open_maps()?)
    }

    /// Pins the maps and the links under `root`, where the agent then adopts them as it would any others.
    pub fn pin(self, root: &Path, ingress_hook: IngressHook) -> Result<()> {
        let dir = pins::dir(root, self.dataplane);
        pins::prepare(&dir)?;
        let opened = self.open_maps()?;
        for &(name, version) in pins::versions(self.dataplane) {
            let Some(map) = opened.get(name) else { continue };
            // Only a pin's name holds the version. A map of any but the current one is then migrated.
            map.pin(dir.join(pins::file_name(name, maps::version_of(self.dataplane, (name, version), map)?)))?;
        }
        let pins = Links::new(Some(dir));
        for (program, target, link) in &self.links {
            let name = match program.as_str() {
                "lb_egress" | "lb_egress_l3" => links::tc_name(Filter { ifindex: *target as u32, ingress: false }),
                "lb_ingress" | "lb_ingress_l3" | "lb_floating" => {
                    links::tc_name(Filter { ifindex: *target as u32, ingress: true })
                }
                "lb_xdp" => links::xdp_name(*target as u32, ingress_hook == IngressHook::XdpGeneric),
                _ => program.clone(),
            };
            pins.pin(&name, link)?;
        }
        Ok(())
    }

    pub fn detach(self) -> io::Result<()> {
        self.links.iter().try_for_each(|(.., link)| link.detach())
    }
}
