//! What the lifecycle asks to be done, and the results that come back.

use std::net::SocketAddr;

use super::{
    clients::ClientFailure,
    layout::{Applied, Failure, Layout},
};
use crate::model::{Dataplane, PlanEntry};

/// Ties a result to the action that asked for it. A later action has a greater number.
pub type ActionId = u64;

/// One dataplane must carry out its `Apply` and `Remove` actions in order. It may skip one that has a successor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Make the dataplane serve `layout` by `plan`, and load it first if need be.
    Apply {
        id: ActionId,
        dataplane: Dataplane,
        layout: Layout,
        plan: Vec<PlanEntry>,
    },
    /// Take the dataplane off the node, and reset each connection that cannot live without it.
    Remove {
        id: ActionId,
        dataplane: Dataplane,
    },
    SelfTest(SelfTest),
    /// Count this node's sockets that have either end at a VIP's address.
    CountConnections {
        id: ActionId,
        vip: SocketAddr,
    },
    /// Count the connections to a VIP that the dataplanes carry, which includes the pods'.
    CountFlows {
        id: ActionId,
        vip: SocketAddr,
    },
    /// Reset the connections from the LAN, because another node now has the floating VIP.
    ResetFloating,
}

/// A real connect through a dataplane. Only that, and not an attached program, makes a VIP ready.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SelfTest {
    pub id: ActionId,
    pub dataplane: Dataplane,
    /// This is the VIP, or a spare port where another process has the VIP.
    pub target: SocketAddr,
    /// The target is an intercepted endpoint, which the agent's other sockets reach directly.
    pub is_of_endpoint: bool,
    pub depth: Depth,
    /// The dataplane will choose among these. If they do not all accept a SYN directly, a failure may be theirs.
    pub backends: Vec<SocketAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Finish a TLS handshake.
    Tls,
    /// Stop at the SYN-ACK, so that the apiserver's process never sees the connection.
    Syn,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SelfTestOutcome {
    Passed,
    /// The backends answer directly, and not through the dataplane. The text says what happened instead.
    Broken(String),
    /// The dataplane refused the connects because its flow table is full.
    TableFull,
    /// The backends, the network or a new listener may be the cause.
    Inconclusive,
}

/// A result is None when the action failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Applied {
        id: ActionId,
        dataplane: Dataplane,
        result: Result<Applied, Failure>,
    },
    Removed {
        id: ActionId,
        dataplane: Dataplane,
        ok: bool,
    },
    SelfTested {
        id: ActionId,
        outcome: SelfTestOutcome,
    },
    Counted {
        id: ActionId,
        result: Option<usize>,
    },
    FloatingResetFailed,
    /// The packet dataplane repeats this every few seconds for as long as it holds.
    ClientFails {
        vip: SocketAddr,
        failure: ClientFailure,
    },
    /// A dataplane has found one of its hooks gone, or a port that it waited for free.
    NeedsApply(Dataplane),
    /// A route, a rule, an address or a filter that some dataplane put in place may be gone.
    SomethingDeleted,
    /// The node's links, addresses, routes or rules have changed in a way that may concern a VIP.
    NetworkChanged,
    /// Whether another node is known to hold the floating VIP.
    FloatingHeldElsewhere(bool),
}

/// Collects actions, and hands out their ids.
pub(super) struct Outbox {
    pub actions: Vec<Action>,
    pub rng: fastrand::Rng,
    last_id: ActionId,
}

impl Outbox {
    pub fn new(seed: u64) -> Self {
        Self { actions: Vec::new(), rng: fastrand::Rng::with_seed(seed), last_id: 0 }
    }

    pub fn push(&mut self, action: impl FnOnce(ActionId) -> Action) -> ActionId {
        self.last_id += 1;
        self.actions.push(action(self.last_id));
        self.last_id
    }

    /// A port above the range from which the kernel gives out source ports by default.
    pub fn spare_port(&mut self) -> u16 {
        self.rng.u16(61_000..65_000)
    }
}
