//! A real etcd, whose members all listen on the bridge's address.

use anyhow::{Context, Result};
use nix::sys::signal::Signal;

use crate::{Host, Lab, Process, client::http_get, eventually};

const FIRST_PORT: u16 = 2379;

pub struct Etcd {
    host: Host,
    /// Each running member, and the port for its clients.
    members: Vec<(Process, u16)>,
}

impl Etcd {
    pub fn start(lab: &Lab, count: u16) -> Result<Self> {
        let peer = |index| format!("http://127.0.0.1:{}", 2480 + index);
        let peers = (0..count).map(|index| format!("m{index}={}", peer(index))).collect::<Vec<_>>().join(",");
        let start = |index| {
            let (url, peer) = (format!("http://{}:{}", lab.switch.v4, FIRST_PORT + index), peer(index));
            // A lone member has only itself to elect, and need not wait the usual second for that.
            let timing = if count == 1 { "--election-timeout=100 --heartbeat-interval=20" } else { "" };
            let flags = format!(
                "--name=m{index} --unsafe-no-fsync --listen-client-urls={url} --advertise-client-urls={url} {timing}
                 --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster={peers}"
            );
            let mut etcd = lab.switch.command("etcd");
            etcd.args(flags.split_whitespace()).arg("--data-dir").arg(lab.dir.join(format!("etcd{index}")));
            Ok((lab.spawn("etcd", &mut etcd)?, FIRST_PORT + index))
        };
        Ok(Self { host: lab.switch.clone(), members: (0..count).map(start).collect::<Result<_>>()? })
    }

    pub fn urls(&self) -> String {
        self.members.iter().map(|(_, port)| format!("http://{}:{port}", self.host.v4)).collect::<Vec<_>>().join(",")
    }

    pub fn processes(&self) -> Vec<&Process> {
        self.members.iter().map(|(process, _)| process).collect()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        self.processes().iter().try_for_each(|process| process.signal(signal))
    }

    fn leader(&self) -> Result<usize> {
        let leads = |&(_, port): &(Process, u16)| {
            let metrics = self.host.enter(|| http_get((self.host.v4, port).into(), "/metrics"));
            metrics.is_ok_and(|(_, text)| text.contains("etcd_server_is_leader 1"))
        };
        eventually("etcd to have a leader", || self.members.iter().position(leads).context("no member leads"))
    }

    /// Returns when the others have elected a new one.
    pub fn kill_leader(&mut self) -> Result<()> {
        drop(self.members.remove(self.leader()?));
        self.leader().map(drop)
    }
}
