//! Where `lbctl` gets its facts: from the agent, or from the pinned maps when none answers.

use std::{collections::BTreeMap, net::SocketAddr};

use anyhow::{Result, bail};
use lb_core::model::{BackendState, Dataplane, EndpointState, Interception, PlanEntry, VipState};
use serde::de::DeserializeOwned;

use crate::{
    config::Dirs,
    control::{
        client::{self, TimedOut},
        schema::{Backend, Endpoint, Flow, KernelReport, Request, Status, Vip},
    },
    dataplane::{ebpf::maps::Maps, kernel_report},
    state::lock::Lock,
};

fn pinned_maps(dirs: &Dirs) -> Result<Vec<Maps>> {
    Dataplane::EBPF.into_iter().filter_map(|dataplane| Maps::open_pinned(&dirs.pins, dataplane).transpose()).collect()
}

fn from_agent_or_maps<T: DeserializeOwned>(
    dirs: &Dirs,
    request: &Request,
    from_maps: impl FnOnce(Vec<Maps>) -> Result<T>,
) -> Result<T> {
    client::request(&dirs.state, request).or_else(|silence| match pinned_maps(dirs)? {
        maps if maps.is_empty() => bail!("{silence:#}, and nothing is pinned in {}", dirs.pins.display()),
        maps => from_maps(maps),
    })
}

pub fn status(dirs: &Dirs) -> Result<Status> {
    let silence = match client::request(&dirs.state, &Request::Status) {
        Ok(status) => return Ok(status),
        Err(silence) => silence,
    };
    let all = pinned_maps(dirs)?;
    if all.is_empty() && !silence.is::<TimedOut>() {
        bail!("{silence:#}, and nothing is pinned in {}", dirs.pins.display());
    }
    // An agent that cannot write its state directory has no socket, but still holds the lock.
    let unresponsive = silence.is::<TimedOut>() || Lock::is_held(dirs);
    let warning = match all.is_empty() {
        true => format!("{silence:#}"),
        false => format!("{silence:#}; this is the last plan that an agent left"),
    };
    let mut status = Status { unresponsive, warnings: vec![warning], ..Status::default() };
    let mut connections = BTreeMap::new();
    for maps in &all {
        add_plan(&mut status, maps)?;
        for (backend, count) in maps.connections()? {
            *connections.entry(backend).or_default() += count;
        }
    }
    status.add_connections(connections);
    Ok(status)
}

fn add_plan(status: &mut Status, maps: &Maps) -> Result<()> {
    let plan = maps.plan()?;
    for planned in plan.vips().iter().filter(|vip| vip.spare == 0 || vip.outlives_agent()) {
        let (address, dataplane, state) = (planned.address.into(), maps.dataplane, VipState::Unattended);
        status.vips.push(Vip { address, dataplane, state, reason: None, optional: false, since: None });
    }
    for Interception { address, .. } in maps.interceptions()?.into_iter().filter(|each| !each.outlives_agent) {
        let (endpoint, address, state) = (address.to_string(), Some(address), EndpointState::Unattended);
        status.endpoints.push(Endpoint {
            endpoint,
            address,
            state,
            reason: Some("without an agent, new connections go to the endpoint itself".into()),
            older_connections: None,
            since: None,
        });
    }
    for planned in plan.backends() {
        let address = SocketAddr::from(planned.address);
        if status.backends.iter().all(|backend| backend.address != address) {
            let state = BackendState::ALL.get(usize::from(planned.state)).copied().unwrap_or(BackendState::Suspect);
            status
                .backends
                .push(Backend::new(&PlanEntry { state, weight: planned.weight, ..PlanEntry::ready(address) }, vec![]));
        }
    }
    Ok(())
}

pub fn flows(dirs: &Dirs) -> Result<Vec<Flow>> {
    let from_maps = |all: Vec<Maps>| Ok(all.iter().map(Maps::flows).collect::<Result<Vec<_>>>()?.concat());
    let mut flows = from_agent_or_maps(dirs, &Request::Flows, from_maps)?;
    flows.sort_by_key(|flow| (flow.backend, flow.client));
    Ok(flows)
}

pub fn kernel(dirs: &Dirs) -> Result<KernelReport> {
    from_agent_or_maps(dirs, &Request::Maps, |all| kernel_report(&all, &dirs.pins))
}
