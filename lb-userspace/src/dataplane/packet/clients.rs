//! What the programs count for each client: its share of the flow table, and the handshakes that it cannot finish.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use anyhow::Result;
use aya::maps::{Array, HashMap, MapData};
use lb_common::{HOST_SHARE, SHARES, VipClient};
use lb_core::frontends::vip::ClientFailure;

use crate::{
    dataplane::ebpf::{
        flow_table::FlowTable,
        load::Programs,
        maps::{Flows, Maps},
    },
    sys::{bpf::entries, network},
};

pub struct Clients {
    shares: Array<MapData, u64>,
    stalls: HashMap<MapData, VipClient, u64>,
    /// The repeated SYNs at the last look, by VIP, address and interface.
    repeats: BTreeMap<(SocketAddr, IpAddr, u32), u64>,
}

impl Clients {
    pub fn new(programs: &mut Programs) -> Result<Self> {
        let (shares, stalls) = (programs.take_map("lb_shares")?, programs.take_map("lb_stalls")?);
        Ok(Self { shares, stalls, repeats: BTreeMap::new() })
    }

    /// Flows that open or close meanwhile leave a count a little off, until the next time.
    pub fn recount_shares(&mut self, maps: &Maps) -> Result<()> {
        let Flows::Packet { flows: FlowTable::Current(flows), .. } = &maps.flows else { return Ok(()) };
        let mut counts = [0; SHARES as usize];
        for share in entries(flows)?.into_iter().map(|(_, entry)| u32::from(entry.share) % SHARES) {
            if share != HOST_SHARE {
                counts[share as usize] += 1;
                counts[HOST_SHARE as usize] += 1;
            }
        }
        Ok((0..).zip(counts).try_for_each(|(share, count)| self.shares.set(share, count, 0))?)
    }

    /// The clients that have repeated a SYN since the last look, and have not finished any handshake.
    pub fn stalled(&mut self) -> Result<Vec<(SocketAddr, ClientFailure)>> {
        let sortable = |(client, count): (VipClient, _)| ((client.vip.into(), client.ip.into(), client.ifindex), count);
        let now = entries(&self.stalls)?.into_iter().map(sortable).collect();
        let before = std::mem::replace(&mut self.repeats, now);
        // A count that has not grown past an earlier one may have started afresh, after a handshake that worked.
        let grown = self.repeats.iter().filter(|(client, count)| before.get(client).is_some_and(|then| then < count));
        let failure = |(&(vip, client, ifindex), _)| {
            let interface = network::interface(ifindex).ok().map(|interface| interface.name);
            (vip, ClientFailure::Handshakes { client, interface })
        };
        Ok(grown.map(failure).collect())
    }
}
