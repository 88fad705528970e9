//! Sweeping away the flows that TCP never ended. A quiet flow is never timed out: its client is asked first.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use anyhow::Result;
use lb_common::Tuple;
use lb_core::frontends::flow_expiry::{Treatment, treatment};

use super::flows;
use crate::{
    dataplane::{
        ebpf::{
            instance::SweepTimer,
            maps::{Flows, Maps},
        },
        inject::Injector,
    },
    sys::{bpf::entries, monotonic_ns},
};

/// A tuple as its source and destination, which unlike [`Tuple`] can be sorted.
type Ends = (SocketAddr, SocketAddr);

fn ends(tuple: &Tuple) -> Ends {
    (tuple.src.into(), tuple.dst.into())
}

pub struct Sweeper {
    timer: SweepTimer,
    /// How many keepalives each quiet client has been sent.
    keepalives: BTreeMap<Ends, u32>,
    /// These replies had no flow at the last sweep.
    lone_replies: BTreeSet<Ends>,
}

impl Sweeper {
    pub fn new() -> Self {
        Self { timer: SweepTimer::new(), keepalives: BTreeMap::new(), lone_replies: BTreeSet::new() }
    }

    /// Returns whether it was due.
    pub fn sweep_if_due(&mut self, maps: &mut Maps) -> Result<bool> {
        if !self.timer.start_if_due(maps) {
            return Ok(false);
        }
        self.sweep_replies(maps)?;
        let sent_before = std::mem::take(&mut self.keepalives);
        let (now, mut injector) = (monotonic_ns(), Injector::default());
        for (key, flow) in flows::list(maps)?.into_iter().filter(|(_, flow)| flow.seen_at != 0) {
            let ignored = sent_before.get(&ends(&key)).copied().unwrap_or(0);
            // The difference is taken modulo 2^64, so that it is right for any time in the past.
            let quiet = Duration::from_nanos((now.wrapping_sub(flow.seen_at) as i64).max(0) as u64);
            match treatment(&key, &flow, quiet, ignored) {
                Treatment::Keep => {}
                Treatment::Remove => drop(flows::reap(maps, &key, &flow)?),
                Treatment::SendKeepalive => {
                    // A client that we could not ask has not failed to answer.
                    let was_sent = flows::send_keepalive(&mut injector, &key, &flow).is_ok();
                    self.keepalives.insert(ends(&key), ignored + u32::from(was_sent));
                }
            }
        }
        Ok(true)
    }

    /// An agent that is killed between its two deletes leaves half a flow.
    fn sweep_replies(&mut self, maps: &mut Maps) -> Result<()> {
        let Flows::Packet { flows, replies } = &mut maps.flows else { return Ok(()) };
        let lone_before = std::mem::take(&mut self.lone_replies);
        for (reply, key) in entries(replies)? {
            if flows.get(&key).is_some_and(|flow| flow.wire == reply.reversed()) {
                continue;
            }
            if lone_before.contains(&ends(&reply)) {
                replies.remove(&reply).ok();
            } else {
                self.lone_replies.insert(ends(&reply));
            }
        }
        Ok(())
    }
}
