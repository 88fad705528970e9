//! The proxy dataplane, for any VIP that eBPF cannot serve. Its connections have a thread of their own, so that neither
//! a large transfer nor the agent's housekeeping holds up the other.

mod address;
mod connection;
mod listener;
mod progress;
mod relay;
pub mod table;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, Result};
use lb_core::{
    frontends::vip::{Applied, Failure, FailureKind, Layout, Problem, Role},
    model::PlanEntry,
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tracing::warn;

use self::{listener::Listener, table::Shared};
use super::{
    environment::Environment,
    worker::{Candidate, Driver, FlowSelector, ResetOutcome},
};
use crate::sys::{address::VipAddress, thread::RuntimeThread};

/// This is sixteen times what a busy node holds.
const CONNECTION_LIMIT: u64 = 16_384;
/// These are kept back for probes, pipes and the control socket.
const RESERVED_DESCRIPTORS: u64 = 256;

/// The listeners come first, because they need the thread in order to stop.
struct Proxy {
    listeners: BTreeMap<SocketAddr, Listener>,
    shared: Arc<Shared>,
    thread: RuntimeThread,
}

pub struct ProxyDriver {
    environment: Environment,
    /// It is started for the first VIP that needs it, and then stays for the sake of its connections.
    proxy: Option<Proxy>,
    /// These addresses were wanted on the node when the others were last taken off it.
    addresses: Option<BTreeSet<IpAddr>>,
    /// The last layout was applied only in part, because an address could not be added or removed.
    needs_apply: bool,
}

impl ProxyDriver {
    pub fn new(environment: Environment) -> Self {
        Self { environment, proxy: None, addresses: None, needs_apply: false }
    }

    fn start(&self) -> io::Result<Proxy> {
        let (_, descriptors) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, descriptors, descriptors)?;
        let limit = CONNECTION_LIMIT.min(descriptors.saturating_sub(RESERVED_DESCRIPTORS) / 2);
        let Environment { config, report, inspector, .. } = &self.environment;
        let shared = Arc::new(Shared::new(config.floating.vips.clone(), limit, report.clone()));
        let thread = RuntimeThread::start("proxy")?;
        inspector.views().proxy = Some(shared.clone());
        Ok(Proxy { listeners: BTreeMap::new(), shared, thread })
    }

    fn shared(&self) -> Option<Arc<Shared>> {
        self.proxy.as_ref().map(|proxy| proxy.shared.clone())
    }

    /// Opens the ports that the layout wants, and returns the problems of those that could not be had.
    fn listen(&mut self, layout: &Layout, plan: &[PlanEntry]) -> BTreeMap<SocketAddr, Problem> {
        let Some(Proxy { listeners, shared, thread }) = &mut self.proxy else { return BTreeMap::new() };
        shared.table().plan = plan.to_vec();
        for vip in listened(layout) {
            let own = self.environment.own.clone();
            listeners.entry(vip).or_insert_with(|| Listener::start(vip, shared.clone(), own, &thread.handle));
        }
        let problem = |error: io::ErrorKind| match error {
            io::ErrorKind::AddrInUse => Problem::PortTaken,
            io::ErrorKind::PermissionDenied => {
                Problem::CannotListen(format!("{error}; a port below 1024 needs the capability NET_BIND_SERVICE"))
            }
            _ => Problem::CannotListen(error.to_string()),
        };
        let errors = &shared.table().bind_errors;
        listened(layout).filter_map(|vip| Some((vip, problem(*errors.get(&vip)?)))).collect()
    }

    /// Closes the ports and takes away the addresses that the layout no longer has.
    fn release_others(&mut self, layout: &Layout) -> Result<()> {
        if let Some(proxy) = &mut self.proxy {
            proxy.listeners.retain(|vip, _| listened(layout).any(|kept| kept == *vip));
        }
        let wanted: BTreeSet<_> =
            layout.iter().filter(|entry| entry.adds_address).map(|entry| entry.address.ip()).collect();
        if self.addresses.as_ref() == Some(&wanted) {
            return Ok(());
        }
        // Whether the floating VIP is on the node is for its announcer to say.
        let Environment { config, scope, .. } = &self.environment;
        let is_kept = |ip| wanted.contains(&ip) || config.floating.ips().contains(&ip);
        for address in VipAddress::all()?.into_iter().filter(|a| scope.contains(a.ip) && !is_kept(a.ip)) {
            self.reset_before_removing(address.ip);
            address.remove().with_context(|| format!("cannot take the former VIP {} off the node", address.ip))?;
        }
        self.addresses = Some(wanted);
        Ok(())
    }

    /// A connection's RST can be sent only while its address is still on the node.
    fn reset_before_removing(&self, ip: IpAddr) {
        let Some(shared) = self.shared() else { return };
        for _ in 0..1000 {
            if shared.reset(|vip, _, _| vip.ip() == ip).is_empty() {
                break;
            }
            sleep(Duration::from_millis(1));
        }
    }
}

fn listened(layout: &Layout) -> impl Iterator<Item = SocketAddr> {
    layout.iter().filter(|entry| matches!(entry.role, Role::Serve | Role::Spare)).map(|entry| entry.address)
}

impl Driver for ProxyDriver {
    /// A port is open before anything leads to it, and is closed only after nothing does.
    fn apply(&mut self, layout: &Layout, plan: &[PlanEntry]) -> Result<Applied, Failure> {
        if self.proxy.is_none() {
            let failure =
                |error| Failure { kind: FailureKind::Temporary, message: format!("cannot start the proxy: {error}") };
            self.proxy = Some(self.start().map_err(failure)?);
        }
        let mut problems = self.listen(layout, plan);
        for entry in layout.iter().filter(|entry| entry.adds_address) {
            // The address would take the VIP away from eBPF, and lead nowhere.
            if matches!(problems.get(&entry.address), Some(Problem::CannotListen(_))) {
                continue;
            }
            if let Err(error) = address::add(entry.address.ip()) {
                problems.insert(entry.address, Problem::CannotAddAddress(error.to_string()));
            }
        }
        self.needs_apply = problems.values().any(|problem| matches!(problem, Problem::CannotAddAddress(_)));
        // A former VIP's address that cannot be removed does not stop the others from being served.
        if let Err(error) = self.release_others(layout) {
            warn!("{error:#}");
            self.needs_apply = true;
        }
        Ok(Applied { path_changed: false, problems })
    }

    fn remove(&mut self) -> Result<()> {
        self.release_others(&Layout::new())
    }

    fn reset(&mut self, selector: &FlowSelector) -> ResetOutcome {
        let clients = match (self.shared(), selector) {
            (Some(shared), FlowSelector::Floating) => shared.reset(|vip, _, _| shared.floating.contains(&vip)),
            (Some(shared), _) => shared.reset(|vip, backend, id| {
                selector.has_connection(&Candidate { vip, backend, id, is_connecting: false })
            }),
            (None, _) => Vec::new(),
        };
        ResetOutcome { clients, error: None }
    }

    fn clear_pass_over(&mut self, backend: SocketAddr) -> Result<()> {
        if let Some(shared) = self.shared() {
            shared.table().clear_pass_over(backend);
        }
        Ok(())
    }

    fn send_keepalives(&mut self, backend: SocketAddr) -> Result<()> {
        if let Some(shared) = self.shared() {
            shared.table().send_keepalives(backend);
        }
        Ok(())
    }

    fn maintain(&mut self) -> Result<bool> {
        Ok(self.needs_apply)
    }

    fn stop(&mut self) -> Result<()> {
        self.proxy = None;
        Ok(())
    }
}
