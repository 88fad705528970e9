//! `lbctl flows`: each connection once, with its owner.

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use anyhow::Result;
use clap::Args;
use lb_core::model::Seed;
use serde::Serialize;

use super::{
    api, node,
    owners::{self, Owner},
    show::{or_dash, table},
};
use crate::{
    config::{Dirs, values},
    control::schema::Flow,
    process::block_on,
    text::rough_duration,
};

#[derive(Args)]
pub struct Filter {
    /// Only the connections to this apiserver
    #[arg(long, value_name = "HOST[:PORT]", value_parser = values::seed)]
    backend: Option<Seed>,
    /// Only the connections through this VIP, intercepted endpoint or Service address
    #[arg(long, value_name = "ADDR:PORT", value_parser = values::vip)]
    vip: Option<SocketAddr>,
    /// Only those of a process whose name contains this
    #[arg(long, value_name = "TEXT")]
    process: Option<String>,
    /// Only those of a pod whose NAMESPACE/NAME contains this
    #[arg(long, value_name = "TEXT")]
    pod: Option<String>,
    /// Leave out those that are known to be younger than this
    #[arg(long, value_name = "DURATION", value_parser = values::long_duration)]
    older_than: Option<Duration>,
}

#[derive(Serialize)]
pub struct OwnedFlow {
    #[serde(flatten)]
    flow: Flow,
    #[serde(flatten)]
    owner: Owner,
}

/// What the connect hook or the proxy sends to a backend then passes the packet dataplane, which takes it for direct.
fn remove_duplicates(flows: &mut Vec<Flow>) {
    let through_vip: BTreeSet<_> = flows.iter().filter(|f| f.vip.is_some()).map(|f| (f.source, f.backend)).collect();
    flows.retain(|flow| flow.vip.is_some() || !through_vip.contains(&(flow.client, flow.backend)));
}

fn contains(name: Option<&String>, wanted: Option<&String>) -> bool {
    wanted.is_none_or(|wanted| name.is_some_and(|name| name.contains(wanted)))
}

pub fn list(dirs: &Dirs, filter: &Filter) -> Result<Vec<OwnedFlow>> {
    let backends = filter.backend.as_ref().map(|seed| block_on(api::resolve(seed))).transpose()?;
    let mut flows = node::flows(dirs)?;
    remove_duplicates(&mut flows);
    flows.retain(|flow| {
        backends.as_ref().is_none_or(|backends| backends.contains(&flow.backend))
            && filter.vip.is_none_or(|vip| flow.vip == Some(vip))
            && flow.age_seconds.zip(filter.older_than).is_none_or(|(age, least)| age >= least.as_secs())
    });
    let owned = owners::of_flows(&flows).into_iter().zip(flows).map(|(owner, flow)| OwnedFlow { flow, owner });
    let is_wanted = |OwnedFlow { owner, .. }: &OwnedFlow| {
        contains(owner.process.as_ref().or(owner.cgroup.as_ref()), filter.process.as_ref())
            && contains(owner.pod.as_ref(), filter.pod.as_ref())
    };
    Ok(owned.filter(is_wanted).collect())
}

pub fn show(flows: &[OwnedFlow]) -> String {
    let row = |OwnedFlow { flow, owner }: &OwnedFlow| {
        [
            flow.client.to_string(),
            flow.vip.map_or("(direct)".into(), |vip| vip.to_string()),
            flow.backend.to_string(),
            flow.source.to_string(),
            flow.dataplane.to_string(),
            flow.state.clone(),
            or_dash(flow.age_seconds.map(rough_duration)),
            owner.to_string(),
        ]
    };
    table(["CLIENT", "VIP", "BACKEND", "SEEN AS", "DATAPLANE", "STATE", "AGE", "OWNER"], flows.iter().map(row))
}
