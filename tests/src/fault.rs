//! Network faults, made by nftables. Each lasts until it is dropped.

use anyhow::Result;

use crate::{Host, Lab, PORT};

#[must_use = "a fault ends when it is dropped"]
pub struct Fault {
    host: Host,
    /// This is its family and its name.
    table: String,
}

/// What a host's firewall does to new connections to the apiserver, while it leaves the established ones alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NewConnectionFault {
    IcmpError,
    ResetAfterAccept,
    DropSyn,
    /// This is a path whose MTU is smaller than its ends believe.
    DropLargePackets,
}

impl Host {
    pub fn fail_new_connections(&self, how: NewConnectionFault) -> Result<Fault> {
        let action = match how {
            NewConnectionFault::IcmpError => "tcp flags syn reject with icmpx admin-prohibited",
            NewConnectionFault::ResetAfterAccept => "tcp flags psh reject with tcp reset",
            NewConnectionFault::DropSyn => "tcp flags syn drop",
            NewConnectionFault::DropLargePackets => "meta length > 1300 drop",
        };
        let table = format!("inet fault{:08x}", fastrand::u32(..));
        self.sysctl("net/ipv4/icmp_ratelimit", "0")?;
        self.sh(&format!(
            "nft 'table {table} {{ chain input {{
                type filter hook input priority 0; iifname != eth0 accept; tcp dport != {PORT} accept
                tcp flags syn ct mark set 1; ct mark 1 {action}
            }}; }}'"
        ))?;
        Ok(Fault { host: self.clone(), table })
    }

    /// Has what arrives queued for the first CPU. On a veth, an answer otherwise comes before `connect` has returned.
    pub fn delay_receiving(&self) -> Result<()> {
        self.sh("unshare --mount sh -ec 'mount -t sysfs none /sys; echo 1 > /sys/class/net/eth0/queues/rx-0/rps_cpus'")
            .map(drop)
    }
}

impl Lab {
    /// Drops the frames that match `condition`, both from and to each host.
    pub fn drop_frames(&self, hosts: &[&Host], condition: &str) -> Result<Fault> {
        let table = format!("bridge fault{:08x}", fastrand::u32(..));
        let ports = hosts.iter().map(|host| format!("port{}", host.number)).collect::<Vec<_>>().join(", ");
        self.switch.sh(&format!(
            "nft 'table {table} {{
                chain from {{ type filter hook prerouting priority 0; iifname {{ {ports} }} {condition} drop; }}
                chain toward {{ type filter hook postrouting priority 0; oifname {{ {ports} }} {condition} drop; }}
            }}'"
        ))?;
        Ok(Fault { host: self.switch.clone(), table })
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
        if let Err(error) = self.host.sh(&format!("nft delete table {}", self.table)) {
            eprintln!("cannot end a fault: {error:#}");
        }
    }
}
