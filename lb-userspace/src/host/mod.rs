//! A snapshot of the node, kept current on a thread of its own.
//!
//! Routes, addresses and links are read again when the kernel announces a change. It announces neither new listeners
//! nor new programs on a cgroup, so those two are polled.

pub mod cgroup;
mod changes;
pub mod cilium;
pub mod own;
pub mod resolver;
pub mod sockets;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::IpAddr,
    path::PathBuf,
    time::Duration,
};

use lb_core::{
    backends::membership::Locality,
    frontends::vip::ROOT,
    node::{HostInterest, HostState, Input},
};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep_until},
};
use tracing::{debug, warn};

use self::{
    changes::{HostChange, Interests, Subscription},
    cilium::Cilium,
    own::OwnObjects,
};
use crate::{
    config::Config,
    sys::{address, network, thread::RuntimeThread},
};

const POLL_INTERVAL: Duration = Duration::from_secs(4);
/// One command often causes a burst of announcements, which is handled as one change.
const SETTLE_TIME: Duration = Duration::from_millis(20);
/// However busy the network is, changes are reported no closer together than this.
const MIN_CHANGE_GAP: Duration = Duration::from_millis(200);
/// A failed reading of the routes is repeated quickly this many times, before the agent goes on without it.
const QUICK_RETRIES: u32 = 10;
const QUICK_RETRY_INTERVAL: Duration = Duration::from_millis(100);

enum Request {
    Watch(HostInterest),
    PollSoon,
    Poll(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct HostMonitor(mpsc::UnboundedSender<Request>);

impl HostMonitor {
    /// The monitor runs for as long as the returned thread is kept.
    pub fn start(
        config: &Config,
        own: OwnObjects,
        report: impl Fn(Input) + Send + 'static,
    ) -> io::Result<(Self, RuntimeThread)> {
        let (sender, requests) = mpsc::unbounded_channel();
        let interface_names = config.interface.iter().cloned().chain([cilium::INTERFACE.into()]).collect();
        let interests = Interests { interface_names, ..Interests::default() };
        let (floating, cgroup) = (config.floating.ips(), config.cgroup.clone());
        let interface = config.interface.clone();
        let reader = Reader {
            interests,
            floating,
            interface,
            cgroup,
            own,
            state: HostState::default(),
            routes_are_stale: true,
            failed_reads: 0,
        };
        let thread = RuntimeThread::start("host")?;
        thread.handle.spawn(reader.run(requests, report));
        Ok((Self(sender), thread))
    }

    pub fn watch(&self, interest: HostInterest) {
        let _ = self.0.send(Request::Watch(interest));
    }

    /// Has the listeners polled in a moment. A burst of calls leads to one poll.
    pub fn poll_soon(&self) {
        let _ = self.0.send(Request::PollSoon);
    }

    /// Has the listeners polled at once. By the time that the receiver is answered, any new state has been reported.
    pub fn poll_now(&self) -> oneshot::Receiver<()> {
        let (done, answered) = oneshot::channel();
        let _ = self.0.send(Request::Poll(done));
        answered
    }
}

struct Reader {
    interests: Interests,
    floating: Vec<IpAddr>,
    interface: Option<String>,
    cgroup: Option<PathBuf>,
    own: OwnObjects,
    state: HostState,
    routes_are_stale: bool,
    failed_reads: u32,
}

impl Reader {
    async fn run(mut self, mut requests: mpsc::UnboundedReceiver<Request>, report: impl Fn(Input)) {
        let mut subscription = Subscription::open()
            .inspect_err(|error| warn!("cannot follow changes of the network: {error}; it is polled instead"))
            .ok();
        let (mut wake_at, mut changed_at) = (Instant::now() + POLL_INTERVAL, None);
        let (mut pending, mut reported) = (None, None);
        loop {
            let announced = async {
                match &mut subscription {
                    Some(subscription) => subscription.next(&self.interests).await,
                    None => std::future::pending().await,
                }
            };
            let (mut waiter, mut change) = (None, None);
            tokio::select! {
                request = requests.recv() => match request {
                    Some(Request::Watch(interest)) => self.watch(interest),
                    Some(Request::PollSoon) => {
                        wake_at = wake_at.min(Instant::now() + SETTLE_TIME);
                        continue;
                    }
                    Some(Request::Poll(done)) => waiter = Some(done),
                    None => return,
                },
                announced = announced => {
                    pending = pending.max(Some(announced));
                    let settled = Instant::now() + SETTLE_TIME;
                    wake_at = wake_at.min(changed_at.map_or(settled, |at| settled.max(at + MIN_CHANGE_GAP)));
                    continue;
                }
                () = sleep_until(wake_at) => {
                    wake_at = Instant::now() + POLL_INTERVAL;
                    change = if subscription.is_some() { pending.take() } else { Some(HostChange::Network) };
                }
            }
            self.routes_are_stale |= change.is_some();
            self.refresh_state();
            if self.is_retrying() {
                wake_at = wake_at.min(Instant::now() + QUICK_RETRY_INTERVAL);
            }
            if reported.as_ref() != Some(&self.state) {
                reported = Some(self.state.clone());
                report(Input::Host(self.state.clone()));
            }
            if let Some(change) = change {
                debug!(?change, "the node's network has changed");
                changed_at = Some(Instant::now());
                report(if change == HostChange::Network { Input::NetworkChanged } else { Input::SomethingDeleted });
            }
            if let Some(waiter) = waiter {
                let _ = waiter.send(());
            }
        }
    }

    /// A VIP that is removed stays of interest, since it may keep connections.
    fn watch(&mut self, HostInterest { backends, endpoints, vips }: HostInterest) {
        (self.interests.backends, self.interests.endpoints) = (backends, endpoints);
        self.interests.vips.extend(vips.into_iter().filter(|ip| !ip.is_loopback()));
        (self.interests.every_interface, self.routes_are_stale) = (!self.interests.vips.is_empty(), true);
    }

    fn is_retrying(&self) -> bool {
        (1..=QUICK_RETRIES).contains(&self.failed_reads)
    }

    fn refresh_state(&mut self) {
        if self.routes_are_stale {
            // What could not be read stays as it was, and is tried again at the next poll.
            let result = self.read_routes().inspect_err(|error| debug!(%error, "cannot read the node's routes"));
            self.routes_are_stale = result.is_err();
            self.failed_reads = if result.is_ok() { 0 } else { self.failed_reads.saturating_add(1) };
            if !self.is_retrying() {
                self.state.backends.clone_from(&self.interests.backends);
            }
        }
        let listeners = self.own.foreign_listeners().ok();
        self.state.listeners = listeners.as_ref().map(|listeners| listeners.keys().copied().collect());
        self.state.listener_users = listeners.unwrap_or_default();
        self.state.listener_users.retain(|_, user| *user != ROOT && *user != nix::unistd::geteuid().as_raw());
        if let Ok(cilium) = Cilium::find(self.cgroup.as_deref(), &self.own) {
            self.state.cilium = cilium.needs();
        }
    }

    fn read_routes(&mut self) -> io::Result<()> {
        let (mut localities, mut interfaces) = (BTreeMap::new(), BTreeSet::new());
        for &ip in self.interests.backends.iter().chain(&self.interests.vips) {
            let locality = match network::path(ip, None)? {
                None => Locality::NoRoute,
                Some(path) if path.local => {
                    interfaces.extend(address::interface_with(ip)?);
                    Locality::Local
                }
                Some(path) => {
                    interfaces.extend(network::multipath(ip)?.into_iter().chain([path.ifindex]));
                    Locality::Routed
                }
            };
            localities.insert(ip, locality);
        }
        let mut owners = BTreeMap::new();
        for &ip in &self.floating {
            interfaces.extend(address::find_lan(ip, self.interface.as_deref())?.map(|lan| lan.ifindex));
            owners.extend(address::other_owner(ip)?.map(|owner| (ip, owner)));
        }
        let mut local_endpoints = BTreeSet::new();
        for &ip in self.interests.endpoints.iter().filter(|ip| !self.floating.contains(ip)) {
            local_endpoints.extend(network::is_local(ip)?.then_some(ip));
        }
        self.state.local_endpoints = local_endpoints;
        self.state.address_owners = owners;
        (self.state.localities, self.interests.interfaces) = (localities, interfaces);
        Ok(())
    }
}
