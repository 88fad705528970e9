//! Telling a VIP's working connections from its stuck ones, after the VIP's path has broken for new connections.
//!
//! Each client is sent a keepalive. A connection works if the answer reaches our programs, and acknowledges everything
//! that the backend had sent.

use std::{collections::BTreeSet, net::SocketAddr, thread::sleep, time::Duration};

use anyhow::{Context, Result};
use lb_common::{PacketFlow, Tuple};
use lb_core::{model::Dataplane, vip::Leftovers};

use super::flows;
use crate::{
    dataplane::{ebpf::inject::Injector, inspect::Inspector},
    sys::diag,
};

/// Linux answers at most one keepalive on a connection in half a second.
const WAITS_MS: [u64; 4] = [20, 600, 600, 600];

pub struct Triage {
    /// These clients are sorted.
    pub stuck: Vec<SocketAddr>,
    pub working: Leftovers,
}

fn has_answered(before: &PacketFlow, now: &PacketFlow) -> bool {
    now.seen_at != before.seen_at && (now.client_ack.wrapping_sub(before.backend_end) as i32) >= 0
}

/// This blocks for up to two seconds.
pub fn triage(inspector: &Inspector, vip: SocketAddr) -> Result<Triage> {
    let maps = inspector.maps(Dataplane::Packet).context("the packet dataplane is not loaded")?;
    let is_of_vip = |(key, flow): &(Tuple, PacketFlow)| flow.is_translated() && key.dst == vip.into();
    let (mut silent, unfinished): (Vec<_>, Vec<_>) =
        flows::list(&maps)?.into_iter().filter(is_of_vip).partition(|(_, flow)| flow.is_established());
    let mut injector = Injector::default();
    for wait in WAITS_MS {
        if silent.is_empty() {
            break;
        }
        for (key, flow) in &silent {
            flows::send_keepalive(&mut injector, key, flow)?;
        }
        sleep(Duration::from_millis(wait));
        silent.retain(|(key, before)| flows::reread(&maps, key, before).is_some_and(|now| !has_answered(before, &now)));
    }
    let is_still_unfinished = |(key, before): &(Tuple, PacketFlow)| {
        flows::reread(&maps, key, before).is_some_and(|now| !now.is_established())
    };
    silent.extend(unfinished.into_iter().filter(is_still_unfinished));
    let stuck: BTreeSet<SocketAddr> = silent.iter().map(|(key, _)| key.src.into()).collect();

    // The flows are listed again, because pods may have opened more meanwhile.
    let on_host: BTreeSet<_> = diag::connected_to(vip)?.iter().map(|socket| socket.local).collect();
    let clients = flows::list(&maps)?.into_iter().filter(is_of_vip).map(|(key, _)| SocketAddr::from(key.src));
    let working = match clients.filter(|client| !stuck.contains(client)).map(|client| !on_host.contains(&client)).max()
    {
        None => Leftovers::None,
        Some(false) => Leftovers::HostOnly,
        Some(true) => Leftovers::Forwarded,
    };
    Ok(Triage { stuck: stuck.into_iter().collect(), working })
}
