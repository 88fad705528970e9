//! What the netfilter dataplane is given, and what becomes of an address that it fails to serve.
//!
//! It serves the `kubernetes` Service, and intercepted endpoints where the connect hook cannot. For each it follows the
//! [`connections`], and steers new ones by a [`Plan`].

pub mod clients;
pub mod connections;
mod plan;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::SocketAddr,
    time::Duration,
};

pub use self::plan::{Plan, Target};
use crate::model::{Time, back_off};

/// Steering ends this long after the last [`Apply`]. With the timer's slack that is within 5 s.
pub const STEERING_LIFETIME: Duration = Duration::from_secs(4);
const APPLY_INTERVAL: Duration = Duration::from_secs(1);
/// Each new client costs a change of the ruleset, which makes a concurrent `iptables-restore` start over.
const NEW_CLIENT_DELAY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(8);
const CHECK_INTERVAL: Duration = Duration::from_secs(25);
/// After a flush of the ruleset, kube-proxy may take half a minute to restore its rules.
const FAILURE_PATIENCE: Duration = Duration::from_secs(60);
/// A new agent leaves an earlier one's table alone for this long, since it may yet find a use for it.
pub const START_PATIENCE: Duration = Duration::from_secs(10);

/// Bring the kernel in line with these plans, and renew the steering's lifetime. With none, remove the table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Apply {
    pub plans: Vec<Plan>,
    /// Find out afresh whether connections to these addresses are translated.
    pub check: BTreeSet<SocketAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// The result of [`Apply`] for each address.
    Applied(Vec<(SocketAddr, Result<Watching, Failure>)>),
    /// A client has appeared that the rules do not know, and so cannot steer.
    NewClient,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watching {
    /// The rules have been seen to work, and no connection has been missed since the last listing.
    pub is_complete: bool,
    /// This CNI translates Services for pods before netfilter sees them.
    pub bypassed_by: Option<&'static str>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    NotTranslated,
    /// This is the name of a CNI.
    TranslatedBy(&'static str),
    /// The text says what the kernel refused, and what that needs.
    Kernel(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotTranslated => {
                f.write_str("nothing in netfilter translates the Service to an apiserver, as kube-proxy would")
            }
            Self::TranslatedBy(cni) => write!(f, "{cni} translates Services for pods itself, outside netfilter"),
            Self::Kernel(why) => f.write_str(why),
        }
    }
}

#[derive(Clone, Debug)]
enum State {
    New,
    Working(Time, Watching),
    /// It worked until then. Its connections are still followed, in case the failure passes.
    Failing(Time),
    /// It is left out of the table between tries.
    Failed {
        failure: Failure,
        count: u32,
        retry_at: Time,
    },
}

struct Served {
    plan: Plan,
    state: State,
    check_at: Time,
}

#[derive(Default)]
pub struct Netfilter {
    served: BTreeMap<SocketAddr, Served>,
    /// The dataplane was last given these. It is None while a new agent has nothing to give.
    given: Option<Vec<Plan>>,
    /// This is None while a result is awaited.
    apply_at: Option<Time>,
}

impl Netfilter {
    pub fn handle_event(&mut self, event: Event, now: Time) {
        let delay = match event {
            Event::NewClient => NEW_CLIENT_DELAY,
            Event::Applied(results) if results.is_empty() => return,
            Event::Applied(results) => {
                for (address, result) in results {
                    self.served.entry(address).and_modify(|served| served.handle_result(result, now));
                }
                APPLY_INTERVAL
            }
        };
        self.apply_at = Some(self.apply_at.map_or(now + delay, |planned| planned.min(now + delay)));
    }

    pub fn poll(&mut self, wanted: Vec<Plan>, now: Time) -> Option<Apply> {
        self.served.retain(|&address, _| wanted.iter().any(|plan| plan.address == address));
        for plan in wanted {
            let new = || Served { plan: plan.clone(), state: State::New, check_at: now };
            let served = self.served.entry(plan.address).or_insert_with(new);
            if served.plan.good.is_empty() {
                served.check_at = served.check_at.min(now);
            }
            served.plan.clone_from(&plan);
        }
        let is_due = self.apply_at.take_if(|at| *at <= now).is_some();
        let plans: Vec<_> =
            self.served.values().filter(|served| !served.is_resting(now)).map(|served| served.plan.clone()).collect();
        if plans.is_empty() && now < START_PATIENCE {
            self.given = None;
            return None;
        }
        if self.given.as_ref() == Some(&plans) && (!is_due || plans.is_empty()) {
            return None;
        }
        let mut check = BTreeSet::new();
        // With no backend that accepts a connection, a check would fail for the wrong reason.
        for (&address, served) in self
            .served
            .iter_mut()
            .filter(|(_, it)| it.check_at <= now && !it.plan.good.is_empty() && !it.is_resting(now))
        {
            served.check_at = now + CHECK_INTERVAL;
            check.insert(address);
        }
        (self.given, self.apply_at) = (Some(plans.clone()), None);
        Some(Apply { plans, check })
    }

    pub fn deadline(&self, now: Time) -> Option<Time> {
        let retry_at =
            |served: &Served| if let State::Failed { retry_at, .. } = served.state { Some(retry_at) } else { None };
        let later = self.served.values().filter_map(retry_at).chain([START_PATIENCE]);
        later.filter(|&at| at > now).chain(self.apply_at).min()
    }

    /// Whether the address is known to be served now, or else why it cannot be.
    pub fn standing(&self, address: SocketAddr, now: Time) -> Result<bool, Failure> {
        match self.served.get(&address).map(|served| &served.state) {
            Some(State::Failed { failure, .. }) => Err(failure.clone()),
            Some(State::Working(_, Watching { bypassed_by: Some(cni), .. })) => Err(Failure::TranslatedBy(cni)),
            Some(State::Working(at, watching)) => Ok(watching.is_complete && now < *at + STEERING_LIFETIME),
            Some(State::New | State::Failing(_)) | None => Ok(false),
        }
    }

    pub fn follows(&self, address: SocketAddr) -> bool {
        self.served.get(&address).is_some_and(|served| matches!(served.state, State::Working(..) | State::Failing(_)))
    }

    /// The backends that new connections to the address are being sent to, if any.
    pub fn steered_to(&self, address: SocketAddr) -> Vec<SocketAddr> {
        let steering =
            self.served.get(&address).filter(|it| matches!(it.state, State::Working(..)) && it.plan.steers());
        steering.map(|served| served.plan.good.clone()).unwrap_or_default()
    }
}

impl Served {
    fn is_resting(&self, now: Time) -> bool {
        matches!(self.state, State::Failed { retry_at, .. } if now < retry_at)
    }

    fn handle_result(&mut self, result: Result<Watching, Failure>, now: Time) {
        let failure = match result {
            Ok(watching) => return self.state = State::Working(now, watching),
            Err(failure) => failure,
        };
        self.check_at = now;
        self.state = match self.state {
            State::Working(..) => State::Failing(now),
            State::Failing(since) if now < since + FAILURE_PATIENCE => State::Failing(since),
            ref state => {
                let count = if let State::Failed { count, .. } = state { count.saturating_add(1) } else { 1 };
                State::Failed { failure, count, retry_at: now + back_off(count, APPLY_INTERVAL, LONGEST_RETRY) }
            }
        };
    }
}
