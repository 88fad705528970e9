//! Carrying entries over from the maps of a release with another layout, while its programs still write to them.
//!
//! The entries are copied, the programs are swapped, and what changed meanwhile is copied again. The former pins go
//! last, so an agent that dies on the way leaves the next one the same job.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use aya::maps::MapData;
use lb_core::model::Dataplane;
use tracing::{info, warn};

use super::pins;
use crate::sys::{bpf::RawMap, tolerate};

/// The agent writes these afresh before any program reads them.
const REWRITTEN: [&str; 2] = ["lb_control", "lb_plans"];

struct Transfer {
    from: RawMap,
    to: RawMap,
    copied: BTreeMap<Vec<u8>, Vec<u8>>,
}

pub struct Migration {
    former_pins: Vec<PathBuf>,
    transfers: Vec<Transfer>,
}

impl Migration {
    /// Returns None when `dir` holds only this release's layouts.
    pub fn begin(dataplane: Dataplane, dir: &Path) -> Result<Option<Self>> {
        let mut migration = Self { former_pins: Vec::new(), transfers: Vec::new() };
        for pin in fs::read_dir(dir)?.flatten() {
            let file = pin.file_name().to_string_lossy().into_owned();
            let Some((name, _)) = file.rsplit_once("_v").filter(|_| file.starts_with("lb_")) else { continue };
            let current =
                pins::versions(dataplane).iter().find(|map| map.0 == name).map(|map| pins::file_name(map.0, map.1));
            if current.as_ref() == Some(&file) {
                continue;
            }
            migration.former_pins.push(pin.path());
            if let Some(current) = current.filter(|_| !REWRITTEN.contains(&name)) {
                info!("carrying the {dataplane} dataplane's {file} over to {current}");
                let transfer = Transfer::begin(&pin.path(), &dir.join(current));
                migration.transfers.extend(transfer.with_context(|| format!("cannot carry {file} over"))?);
            }
        }
        Ok((!migration.former_pins.is_empty()).then_some(migration))
    }

    /// Call it once the former programs are out of the path.
    pub fn finish(self) -> Result<()> {
        for Transfer { from, to, copied } in &self.transfers {
            let now = from.entries()?;
            for key in copied.keys().filter(|key| !now.contains_key(*key)) {
                tolerate(to.remove(key), &[libc::ENOENT])?;
            }
            for (key, value) in now.iter().filter(|(key, value)| copied.get(*key) != Some(value)) {
                tolerate(to.insert(key, value, true), &[libc::E2BIG])?;
            }
        }
        Ok(self.former_pins.iter().try_for_each(fs::remove_file)?)
    }
}

impl Transfer {
    fn begin(former: &Path, current: &Path) -> Result<Option<Self>> {
        let open = |path| RawMap::new(MapData::from_pin(path)?);
        let (Some(from), Some(to)) = (open(former)?, open(current)?) else { return Ok(None) };
        if from.key_size != to.key_size {
            warn!("{} has keys that this release cannot read, so its entries are lost", former.display());
            return Ok(None);
        }
        let (copied, present) = (from.entries()?, to.entries()?);
        for (key, value) in &copied {
            // An entry that is there already is newer, unless it is one of an array's that was never written.
            let is_blank = present.get(key).is_some_and(|value| value.iter().all(|&byte| byte == 0));
            // A smaller map takes as many as fit.
            tolerate(to.insert(key, value, is_blank), &[libc::EEXIST, libc::E2BIG])?;
        }
        Ok(Some(Self { from, to, copied }))
    }
}
