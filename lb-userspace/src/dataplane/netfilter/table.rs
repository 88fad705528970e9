//! Keeps our table of one family as it should be, and removes it.

use std::{
    net::SocketAddr,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result};
use lb_core::model::Time;
use netlink_sys::protocols::NETLINK_NETFILTER;
use tracing::{info, warn};

use super::{
    now,
    rules::{self, Section},
    watch::SharedWatch,
};
use crate::{
    dataplane::inject::{self, Injector, Segment},
    sys::{
        conntrack,
        netlink::Connection,
        nftables::{Attachment, Family, Hook, Table},
    },
};

/// A table whose heartbeats have not shown in the log for this long is replaced.
const HEARTBEAT_PATIENCE: Duration = Duration::from_secs(3);

/// What this agent last wrote.
pub struct Written {
    sections: Vec<Section>,
    /// Each version of the rules takes its heartbeats on a new port, so that a saved copy of an older one gets none.
    heartbeat_port: u16,
    at: Time,
}

impl Written {
    /// Returns whether netfilter dropped them all, as our rule does. Renewing the set by netlink would be a transaction each
    /// second, which could keep a concurrent `iptables-restore` from ever finishing.
    fn send_heartbeats(&self, injector: &mut Injector) -> Result<bool> {
        let mut were_dropped = true;
        for &Section { address, .. } in &self.sections {
            match injector.send(
                address,
                (rules::loopback(address), self.heartbeat_port).into(),
                Segment::Reset { seq: 0 },
            ) {
                Err(error) if inject::was_dropped(&error) => {}
                result => were_dropped = result.map(|()| false)?,
            }
        }
        Ok(were_dropped)
    }

    /// Another's rule might drop a heartbeat too, so it must also show in the log.
    fn is_in_force(&self, injector: &mut Injector, watch: &SharedWatch) -> Result<bool> {
        let is_seen = |section: &Section| {
            let seen_at = watch.with(section.address, |watch| watch.heartbeat_at).flatten();
            now() < seen_at.unwrap_or_default().max(self.at) + HEARTBEAT_PATIENCE
        };
        Ok(self.send_heartbeats(injector)? && self.sections.iter().all(is_seen))
    }
}

pub fn update(
    family: Family,
    sections: Vec<Section>,
    before: Option<Written>,
    netfilter: &Connection,
    injector: &mut Injector,
    watch: &SharedWatch,
) -> Result<Written> {
    let mut change = rules::table(family).change();
    let before = match before {
        Some(before) if !before.is_in_force(injector, watch)? => {
            info!("the nftables table apiserver-lb has been removed or changed, and is put back");
            None
        }
        Some(before) if before.sections == sections => return Ok(before),
        before => before,
    };
    if before.is_none() {
        rules::create(&mut change);
    }
    let written = Written { sections, heartbeat_port: fastrand::u16(1..), at: now() };
    rules::write(&mut change, &written.sections, written.heartbeat_port);
    change.commit(netfilter).context(
"cannot write the nftables table apiserver-lb, which needs the modules nf_tables, nft_chain_nat, nft_ct, nft_log, \
 nft_masq, nft_nat and nft_numgen",
)?;
    for &Section { address, .. } in &written.sections {
        if !before.iter().flat_map(|before| &before.sections).any(|old| old.address == address) {
            watch.with(address, |watch| watch.restart());
        }
    }
    written.send_heartbeats(injector).map(|_| written)
}

pub fn exists(table: Table) -> bool {
    // Our rules keep conntrack's module loaded. Without that, asking would only load the module of nftables.
    conntrack::count().is_some() && Connection::open(NETLINK_NETFILTER).is_ok_and(|netfilter| table.exists(&netfilter))
}

pub fn remove(table: Table) -> Result<()> {
    let mut change = table.change();
    change.delete_table();
    change
        .commit(&Connection::open(NETLINK_NETFILTER)?)
        .with_context(|| format!("cannot remove the nftables table {}", table.name))
}

/// While this lives, conntrack ignores what the agent sends in an address's name.
pub struct Untracked {
    table: Table,
    _only_one: MutexGuard<'static, ()>,
}

impl Untracked {
    pub fn table(family: Family) -> Table {
        Table { family, name: "apiserver-lb-reset" }
    }

    pub fn new(address: SocketAddr) -> Result<Self> {
        static ONLY_ONE: Mutex<()> = Mutex::new(());
        let (table, _only_one) =
            (Self::table(Family::of(address)), ONLY_ONE.lock().unwrap_or_else(PoisonError::into_inner));
        let mut change = table.change();
        change.add_table();
        change.add_chain("injected", Some(Attachment::Filter(Hook::LocalOut, rules::BEFORE_RAW)));
        change.set_rules("injected", [rules::injected(address).notrack()]);
        change
            .commit(&Connection::open(NETLINK_NETFILTER)?)
            .context("cannot get past the node's NAT or firewall, which needs nftables")?;
        Ok(Self { table, _only_one })
    }
}

impl Drop for Untracked {
    fn drop(&mut self) {
        if let Err(error) = remove(self.table) {
            warn!("{error:#}");
        }
    }
}
