//! Network faults, made by nftables on the bridge. Each lasts until it is dropped.

use anyhow::Result;

use crate::{Host, Lab};

#[must_use = "a fault ends when it is dropped"]
pub struct Fault {
    switch: Host,
    table: String,
}

impl Lab {
    /// Drops the frames that match `condition`, both from and to each host.
    pub fn drop_frames(&self, hosts: &[&Host], condition: &str) -> Result<Fault> {
        let table = format!("fault{:08x}", fastrand::u32(..));
        let ports = hosts.iter().map(|host| format!("port{}", host.number)).collect::<Vec<_>>().join(", ");
        self.switch.sh(&format!(
            "nft 'table bridge {table} {{
                chain from {{ type filter hook prerouting priority 0; iifname {{ {ports} }} {condition} drop; }}
                chain toward {{ type filter hook postrouting priority 0; oifname {{ {ports} }} {condition} drop; }}
            }}'"
        ))?;
        Ok(Fault { switch: self.switch.clone(), table })
    }

    /// The machine dies without a word. Not even ARP is answered.
    pub fn silence(&self, host: &Host) -> Result<Fault> {
        self.drop_frames(&[host], "")
    }

    /// Loses this share of the frames on each host's link, in each direction.
    pub fn lose(&self, hosts: &[&Host], percent: u8) -> Result<Fault> {
        self.drop_frames(hosts, &format!("numgen random mod 100 < {percent}"))
    }

    pub fn cut_from_etcd(&self, host: &Host) -> Result<Fault> {
        self.drop_frames(&[host], "tcp dport 2379")
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        if let Err(error) = self.switch.sh(&format!("nft delete table bridge {}", self.table)) {
            eprintln!("cannot end a fault: {error:#}");
        }
    }
}
