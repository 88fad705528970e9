//! Sweeping away the flows that TCP never ended. A quiet flow is never timed out: its client is asked first.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use anyhow::Result;
use lb_common::{PacketFlow, Tuple};

use super::flows;
use crate::{
    dataplane::ebpf::{
        inject::Injector,
        instance::SweepTimer,
        maps::{Flows, Maps},
    },
    sys::{bpf::entries, monotonic_ns},
};

/// A handshake that is unfinished for this long is freed. A later SYN simply opens a new flow.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const KEEPALIVE_AFTER: Duration = Duration::from_secs(300);
/// A client that has been quiet for this long, and has ignored the last few keepalives, is gone.
const GIVE_UP_AFTER: Duration = Duration::from_secs(900);
/// An agent that starts beside a flow which has long been quiet still sends it this many keepalives.
const MIN_KEEPALIVES: u32 = 3;

/// A tuple as its source and destination, which unlike [`Tuple`] can be sorted.
type Ends = (SocketAddr, SocketAddr);

fn ends(tuple: &Tuple) -> Ends {
    (tuple.src.into(), tuple.dst.into())
}

#[derive(Debug, PartialEq, Eq)]
enum Treatment {
    Keep,
    SendKeepalive,
    Remove,
}

fn treatment(key: &Tuple, flow: &PacketFlow, quiet: Duration, ignored_keepalives: u32) -> Treatment {
    if !flow.is_established() {
        return if quiet < HANDSHAKE_TIMEOUT { Treatment::Keep } else { Treatment::Remove };
    }
    // A direct flow on its own port is tracked again with its next segment, so nothing is lost with it.
    let is_expendable = flow.wire == *key;
    if quiet < KEEPALIVE_AFTER {
        Treatment::Keep
    } else if is_expendable || (quiet >= GIVE_UP_AFTER && ignored_keepalives >= MIN_KEEPALIVES) {
        Treatment::Remove
    } else {
        Treatment::SendKeepalive
    }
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

#[test]
fn an_established_flow_is_removed_only_after_long_silence_and_ignored_keepalives() {
    const ACK: u8 = 0x10;
    let endpoint = |text: &str| text.parse::<SocketAddr>().unwrap().into();
    let key = Tuple { src: endpoint("192.0.2.21:40000"), dst: endpoint("198.51.100.1:6443") };
    let wire = Tuple { dst: endpoint("192.0.2.11:6443"), ..key };
    let flow = PacketFlow { wire, answered: 1, client_flags: ACK, ..PacketFlow::default() };
    for (quiet, ignored, expected) in [
        (299, 0, Treatment::Keep),
        (300, 0, Treatment::SendKeepalive),
        (899, 1000, Treatment::SendKeepalive),
        (1_000_000, 2, Treatment::SendKeepalive),
        (900, 3, Treatment::Remove),
    ] {
        assert_eq!(treatment(&key, &flow, Duration::from_secs(quiet), ignored), expected, "{quiet} s, {ignored}");
    }
}
