//! Where `lbctl` gets its facts: from the agent, or from the pinned maps when there is none.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::SocketAddr,
    os::unix::net::UnixStream,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;

use crate::{
    agent::control,
    config::Dirs,
    dataplane::{ebpf::maps::Maps, kernel_report},
    pool::State,
    report::{Backend, Flow, Kernel, Request, Status, Vip, VipState},
};

const PATIENCE: Duration = Duration::from_secs(5);

pub struct Conversation(BufReader<UnixStream>);

impl Conversation {
    pub fn start(dirs: &Dirs, request: &Request) -> Result<Self> {
        let mut stream = control::with_path(&dirs.state, UnixStream::connect).map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => {
                anyhow!("only root may use the control socket in {}", dirs.state.display())
            }
            _ => anyhow!("no agent answers in {}", dirs.state.display()),
        })?;
        stream.set_read_timeout(Some(PATIENCE))?;
        // An agent that will not listen has already said why, and closed.
        let _ = writeln!(stream, "{}", serde_json::to_string(request)?);
        Ok(Self(BufReader::new(stream)))
    }

    pub fn next<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        if self.0.read_line(&mut line).context("the agent does not answer")? == 0 {
            bail!("the agent has stopped");
        }
        serde_json::from_str::<Result<T, String>>(&line)
            .context("cannot understand the agent")?
            .map_err(|why| anyhow!(why))
    }

    pub fn wait_for_ever(&self) -> io::Result<()> {
        self.0.get_ref().set_read_timeout(None)
    }
}

pub fn ask<T: DeserializeOwned>(dirs: &Dirs, request: &Request) -> Result<T> {
    Conversation::start(dirs, request)?.next()
}

fn ask_or<T: DeserializeOwned>(
    dirs: &Dirs,
    request: &Request,
    from_maps: impl FnOnce(Vec<Maps>, String) -> Result<T>,
) -> Result<T> {
    ask(dirs, request).or_else(|silence| match Maps::pinned(&dirs.pins)? {
        maps if maps.is_empty() => bail!("{silence:#}, and nothing is pinned in {}", dirs.pins.display()),
        maps => from_maps(maps, format!("{silence:#}")),
    })
}

pub fn status(dirs: &Dirs) -> Result<Status> {
    ask_or(dirs, &Request::Status, |all, silence| {
        let mut status =
            Status { warnings: vec![format!("{silence}; this is the last plan that one left")], ..Status::default() };
        for maps in &all {
            let plan = maps.plan()?;
            let vips = plan.vips.iter().take(plan.vip_count as usize).filter(|vip| vip.spare == 0);
            let vip = |address| Vip { address, dataplane: maps.kind, state: VipState::Unattended, reason: None };
            status.vips.extend(vips.map(|planned| vip(planned.address.into())));
            for planned in plan.backends.iter().take(plan.backend_count as usize) {
                let address = SocketAddr::from(planned.address);
                if status.backends.iter().all(|backend| backend.address != address) {
                    let state = State::ALL.get(usize::from(planned.state)).copied().unwrap_or(State::Suspect);
                    status.backends.push(Backend {
                        address,
                        state,
                        connections: 0,
                        weight: planned.weight,
                        reason: None,
                        sources: vec![],
                    });
                }
            }
        }
        for maps in &all {
            for (address, count) in maps.connections()?.into_iter().filter(|&(_, count)| count > 0) {
                match status.backends.iter_mut().find(|backend| backend.address == address) {
                    Some(backend) => backend.connections += count,
                    None => status.backends.push(Backend::removed(address, count)),
                }
            }
        }
        Ok(status)
    })
}

pub fn flows(dirs: &Dirs) -> Result<Vec<Flow>> {
    let mut flows =
        ask_or(dirs, &Request::Flows, |all, _| Ok(all.iter().map(Maps::flows).collect::<Result<Vec<_>>>()?.concat()))?;
    flows.sort_by_key(|flow| (flow.backend, flow.client));
    Ok(flows)
}

pub fn kernel(dirs: &Dirs) -> Result<Kernel> {
    ask_or(dirs, &Request::Maps, |all, _| kernel_report(&all, &dirs.pins))
}
