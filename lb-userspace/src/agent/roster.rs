//! Drives discovery: resolves seeds, takes in the cluster's list, keeps the cache, and knows this node's own apiserver.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::mpsc,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::task::AbortHandle;
use tracing::{info, warn};

use super::{Inbox, Message};
use crate::{
    config::{Config, Discovery, Seed},
    dataplane::OwnApiserver,
    discovery::{
        cache::{self, Binding, Cache, Save},
        endpoints::{Method, Report},
        members::{Listing, Members},
        seeds,
    },
    pool::{Entry, Member, State},
    sys::{diag::covers, network},
};

/// Counting unlisted time does not call for a write more often than this.
const SAVE_AGES_EVERY: Duration = Duration::from_secs(3600);

pub struct Roster {
    members: Members,
    pub current: Vec<Member>,
    resolved: HashMap<String, Vec<SocketAddr>>,
    /// The kubeconfig's server, and the task that resolves it.
    server: Option<(Seed, Option<AbortHandle>)>,
    inbox: Inbox,
    writer: mpsc::Sender<Save>,
    saved: (Cache, Instant),
    /// How the API is being followed, while it is.
    pub method: Option<Method>,
    last_method: Option<Method>,
    synced: Option<Instant>,
    listing: Listing,
    aged: Instant,
}

impl Roster {
    pub fn new(config: &Config, inbox: Inbox) -> Result<Self> {
        let mut cache = cache::read(&config.dirs.state).unwrap_or_else(|error| {
            warn!("{error:#}; starting from the seeds");
            Cache::default()
        });
        if config.discovery == Discovery::Off {
            cache.backends.clear();
        }
        let saved = (cache.clone(), Instant::now());
        let mut roster = Self {
            members: Members::new(config.vips(), cache),
            current: Vec::new(),
            resolved: HashMap::new(),
            server: None,
            inbox,
            writer: cache::writer(config.dirs.state.clone())?,
            saved,
            method: None,
            last_method: None,
            synced: None,
            listing: Listing::Accepted,
            aged: Instant::now(),
        };
        config.seeds.iter().for_each(|seed| drop(roster.add_seed(seed.to_string(), seed)));
        Ok(roster)
    }

    fn add_seed(&mut self, key: String, seed: &Seed) -> Option<AbortHandle> {
        if let Some(address) = seed.address() {
            self.resolved(key, vec![address]);
            return None;
        }
        let inbox = self.inbox.clone();
        let report = move |addresses| inbox.send(Message::Resolved(key.clone(), addresses));
        Some(tokio::spawn(seeds::follow(seed.clone(), report)).abort_handle())
    }

    pub fn set_server(&mut self, server: Option<Seed>) {
        const KEY: &str = "the kubeconfig's server";
        if self.server.as_ref().map(|(seed, _)| seed) != server.as_ref() {
            self.server.take().and_then(|(_, task)| task).inspect(|task| task.abort());
            self.resolved(KEY.into(), Vec::new());
            self.server = server.map(|seed| (seed.clone(), self.add_seed(KEY.into(), &seed)));
        }
    }

    pub fn resolved(&mut self, key: String, addresses: Vec<SocketAddr>) {
        self.resolved.insert(key, addresses);
        self.members.seeds = self.resolved.values().flatten().copied().collect();
        self.members.seeds.sort();
    }

    pub fn discovered(&mut self, report: Report) {
        let Report::Listed(method, addresses) = report else {
            self.synced = self.sync_age().map(|age| Instant::now() - age);
            self.method = None;
            return;
        };
        (self.method, self.synced) = (Some(method), Some(Instant::now()));
        if self.last_method.replace(method) != Some(method) {
            info!("following the cluster's endpoints: {method}");
        }
        let listing = self.members.list(&addresses);
        match listing {
            _ if listing == self.listing => {}
            Listing::Accepted => {}
            Listing::Empty => warn!("the cluster lists no apiserver; the known backends stay"),
            Listing::TooLong(count) => {
                warn!("the cluster lists {count} apiservers; the limit is {}", lb_common::MAX_BACKENDS)
            }
        }
        self.listing = listing;
    }

    /// An open watch is current by definition.
    pub fn sync_age(&self) -> Option<Duration> {
        match self.method {
            Some(Method::WatchEndpointslices | Method::WatchEndpoints) => Some(Duration::ZERO),
            _ => self.synced.map(|at| at.elapsed()),
        }
    }

    /// Recomputes [`Roster::current`], and stores what has changed.
    pub fn refresh(&mut self) {
        let elapsed = Duration::from_secs(self.aged.elapsed().as_secs());
        self.aged += elapsed;
        if self.method.is_some() && self.listing != Listing::Empty {
            self.members.age(elapsed);
        }
        self.current = self.members.members(|address| network::is_local(address.ip()));
        let (cache, (saved, at)) = (&self.members.cache, &self.saved);
        let same = cache.backends.keys().eq(saved.backends.keys()) && cache.own_apiserver == saved.own_apiserver;
        if !same || (cache != saved && at.elapsed() > SAVE_AGES_EVERY) {
            self.save(None);
        }
    }

    /// `done` runs once the cache is on the disk.
    pub fn save(&mut self, done: Option<Box<dyn FnOnce(Result<()>) + Send>>) {
        self.saved = (self.members.cache.clone(), Instant::now());
        // The writer ends only after its sender has.
        let _ = self.writer.send((self.members.cache.clone(), done));
    }

    /// Waits until everything so far is on the disk, or the disk has had a second.
    pub fn flush(&mut self) {
        if self.saved.1.elapsed() < Duration::from_secs(5) || self.saved.0 != self.members.cache {
            let (done, flushed) = mpsc::channel();
            self.save(Some(Box::new(move |result| drop(done.send(result)))));
            let _ = flushed.recv_timeout(Duration::from_secs(1));
        }
    }

    pub fn drain(&mut self, backend: SocketAddr, drain: bool, listeners: &[SocketAddr]) -> Result<()> {
        let drained = &mut self.members.cache.drained;
        let known = drained.remove(&backend) || self.current.iter().any(|member| member.address == backend);
        anyhow::ensure!(known, "{backend} is not a backend; `lbctl backends` lists them");
        drained.extend(drain.then_some(backend));
        if self.current.iter().any(|member| member.own && member.address == backend) {
            let binding = &mut self.members.cache.own_apiserver;
            if drain && !listeners.iter().any(|&bound| covers(bound, backend)) {
                *binding = Binding::Removed;
            } else if !drain && *binding == Binding::Removed {
                *binding = Binding::Unknown;
            }
        }
        Ok(())
    }

    pub fn sources(&self, address: SocketAddr) -> Vec<String> {
        let listed = self.members.is_listed(address);
        let cached = !listed && self.members.cache.backends.contains_key(&address);
        let sources = [("seed", self.members.seeds.contains(&address)), ("listed", listed), ("cache", cached)];
        sources.iter().filter(|(_, applies)| *applies).map(|(name, _)| (*name).into()).collect()
    }

    /// Learns how this node's apiserver listens while it does, and remembers that for while it restarts.
    pub fn own_apiserver(
        &mut self,
        plan: &[Entry],
        listeners: &[SocketAddr],
        ours: &[SocketAddr],
    ) -> Option<OwnApiserver> {
        let Some(own) = self.current.iter().filter(|member| member.own).max_by_key(|m| self.members.is_expected(m))
        else {
            self.members.cache.own_apiserver = Binding::Unknown;
            return None;
        };
        let (address, expected) = (own.address, self.members.is_expected(own));
        let others = || listeners.iter().filter(|bound| bound.port() == address.port() && !ours.contains(bound));
        let refusing = plan.iter().any(|entry| entry.address == address && entry.state == State::Refusing);
        let listed = self.members.is_listed(address);
        let binding = &mut self.members.cache.own_apiserver;
        match others().find(|&&bound| covers(bound, address)) {
            Some(bound) if bound.ip().is_unspecified() => *binding = Binding::Loopback,
            Some(_) => *binding = Binding::Specific,
            // It is alive, since it lists itself, yet not at that address.
            None if *binding == Binding::Unknown
                && listed
                && refusing
                && others().any(|bound| bound.ip().is_loopback()) =>
            {
                *binding = Binding::Loopback;
            }
            None => {}
        }
        (*binding != Binding::Removed).then_some(OwnApiserver { port: address.port(), binding: *binding, expected })
    }
}
