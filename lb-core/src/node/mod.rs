//! The whole agent as one state machine.
//!
//! The driver calls [`Node::handle`] with whatever has happened, and carries out each [`Node::poll_effect`] in order. It
//! sends [`Input::Timeout`] at [`Node::poll_timeout`]. It keeps no state that a decision depends on.

mod clients;
mod config;
mod effect;
mod handle;
mod input;
mod moves;
mod report;
mod steps;

use std::{collections::BTreeMap, fmt, net::SocketAddr, time::Duration};

use self::{clients::Clients, effect::Outbox, steps::Startup};
pub use self::{
    config::NodeConfig,
    effect::{Effect, HostInterest, Shutdown},
    input::{DrainsReport, FloatingEvent, HostState, Input, Inventory, Topic},
};
use crate::{
    backends::{
        discovery::ListSync,
        membership::{self, Cache, Membership, NotABackend},
        pool::Pool,
        seeds::Seeds,
    },
    frontends::{
        endpoint::Interceptor,
        netfilter::Netfilter,
        service::Service,
        vip::{Lifecycle, VipKind},
    },
    journal::Journal,
    model::{Dataplane, Drain, Member, PlanEntry, Seed, Time},
    moves::{Disconnects, Rebalances},
    status::SeenCertificate,
};

/// One moment, on both clocks.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub uptime: Time,
    /// Drains expire by this one, which may be stepped.
    pub since_1970: Duration,
}

pub struct Node {
    config: NodeConfig,
    now: Time,
    startup: Startup,
    outbox: Outbox,

    seeds: Seeds,
    list_sync: ListSync,
    membership: Membership,
    pool: Pool,
    lifecycle: Lifecycle,
    interceptor: Interceptor,
    service: Service,
    netfilter: Netfilter,
    clients: Clients,
    disconnects: Disconnects,
    rebalances: Rebalances,
    journal: Journal,

    /// The pool was last given these members, and the dataplanes this plan.
    members: Vec<Member>,
    plan: Vec<PlanEntry>,
    /// The lifecycle was last given these.
    local_vips: (Vec<SocketAddr>, VipKind),
    seen: Seen,
    heartbeat_at: Time,
    saves_in_flight: usize,
    own_apiserver_resets: u32,
}

/// What the node was last told of the outside.
#[derive(Default)]
struct Seen {
    kubeconfig_server: Option<Seed>,
    inventory: Option<Inventory>,
    host: Option<HostState>,
    certificates: BTreeMap<SocketAddr, SeenCertificate>,
    warnings: BTreeMap<Topic, Vec<String>>,
    watches_drains: bool,
    is_announcer_ready: bool,
    is_floating_held_elsewhere: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DrainRefusal {
    NotABackend(SocketAddr),
    LastReady(SocketAddr),
}

impl fmt::Display for DrainRefusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotABackend(address) => write!(f, "{address} is not a backend; `lbctl backends` lists them"),
            Self::LastReady(address) => write!(
                f,
                "draining {address} would leave this node no ready backend. With --force it is drained all the same, \
                 and still used for as long as there is no better one"
            ),
        }
    }
}

impl std::error::Error for DrainRefusal {}

impl Node {
    /// `seed` decides every random delay and choice.
    pub fn new(config: NodeConfig, cache: Cache, seed: u64, now: Now) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut node = Self {
            now: now.uptime,
            startup: if config.has_credentials { Startup::ReadingCredentials } else { Startup::Surveying },
            outbox: Outbox::default(),
            seeds: Seeds::default(),
            list_sync: ListSync::default(),
            membership: Membership::new(config.vips(), config.backend_source(), cache),
            pool: Pool::new(config.dead_after, rng.u64(..)),
            lifecycle: config.lifecycle(rng.u64(..)),
            interceptor: config.interceptor(rng.u64(..)),
            service: Service::new(config.service_mode()),
            netfilter: Netfilter::default(),
            clients: Clients::default(),
            disconnects: Disconnects::new(rng.u64(..)),
            rebalances: Rebalances::new(rng.u64(..)),
            journal: Journal::default(),
            members: Vec::new(),
            plan: Vec::new(),
            local_vips: (config.local_vips.clone(), config.local_vip_kind),
            seen: Seen { is_announcer_ready: config.floating_vips.is_empty(), ..Seen::default() },
            heartbeat_at: now.uptime,
            saves_in_flight: 0,
            own_apiserver_resets: 0,
            config,
        };
        node.set_clock(now);
        node.pool.set_preference(node.config.preference.clone());
        node.update_seeds();
        if !node.config.has_credentials {
            // The end of a drain for the cluster could never reach this node, so it must keep none.
            node.tell_membership(membership::Event::ClusterDrains(BTreeMap::new()));
            node.tell_membership(membership::Event::FormerDrains(Default::default()));
        }
        node.advance();
        node
    }

    pub fn handle(&mut self, now: Now, input: Input) {
        self.set_clock(now);
        self.route_input(input);
        self.advance();
    }

    /// Drains a backend on this node, or with None ends that. The next [`Effect::SaveCache`] holds the change.
    pub fn set_drain(
        &mut self,
        now: Now,
        backend: SocketAddr,
        drain: Option<Drain>,
        force: bool,
    ) -> Result<(), DrainRefusal> {
        self.set_clock(now);
        if drain.is_some() && !force && membership::is_last_ready(backend, &self.plan) {
            return Err(DrainRefusal::LastReady(backend));
        }
        self.membership
            .set_drain(backend, drain, self.now)
            .map_err(|NotABackend| DrainRefusal::NotABackend(backend))?;
        self.advance();
        Ok(())
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        self.outbox.effects.pop_front()
    }

    /// When [`Input::Timeout`] is next due, unless another input comes first.
    pub fn poll_timeout(&self) -> Option<Time> {
        let deadlines = [
            self.startup.deadline(self.now),
            self.lifecycle.attended_dataplanes().next().map(|_| self.heartbeat_at),
            self.membership.deadline(),
            self.pool.deadline(self.now),
            self.lifecycle.deadline(self.now),
            self.interceptor.deadline(self.now),
            self.netfilter.deadline(self.now),
            (self.startup == Startup::Done).then_some(self.clients.survey_at),
            self.clients.finder.deadline(self.now),
            self.disconnects.deadline(),
            self.rebalances.deadline(),
            self.journal.deadline(),
        ];
        if self.startup == Startup::ReadingCredentials { deadlines[0] } else { deadlines.into_iter().flatten().min() }
    }

    /// What is left to do when the agent stops.
    pub fn shut_down(&self) -> Shutdown {
        let is_unsaved = self.saves_in_flight > 0 || self.membership.has_unsaved_changes();
        // What an earlier agent left is still forwarding, and taking it away would make things worse.
        let is_removed = |&dataplane: &Dataplane| {
            self.lifecycle.fatal_fault().is_some() && self.lifecycle.installed_afresh(dataplane)
        };
        Shutdown {
            unsaved_cache: is_unsaved.then(|| self.membership.cache().clone()),
            remove: [Dataplane::Socket, Dataplane::Packet, Dataplane::Proxy].into_iter().filter(is_removed).collect(),
        }
    }

    /// The drains that an earlier release stored, which have yet to be migrated.
    pub fn former_drains(&self) -> &BTreeMap<SocketAddr, Drain> {
        &self.membership.cache().former_drains
    }

    fn set_clock(&mut self, now: Now) {
        self.now = now.uptime;
        self.membership.set_wall_clock(now.since_1970, now.uptime);
    }

    fn tell_membership(&mut self, event: membership::Event) {
        self.membership.handle_event(event, self.now);
    }
}
