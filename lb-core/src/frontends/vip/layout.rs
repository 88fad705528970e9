//! What a dataplane is asked to serve, and what it answers.

use std::{collections::BTreeMap, fmt, net::SocketAddr};

/// The addresses that one dataplane is responsible for.
pub type Layout = Vec<LayoutEntry>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayoutEntry {
    pub address: SocketAddr,
    pub role: Role,
    /// The proxy must put the address on the node. That takes every connection, so tc cannot serve it meanwhile.
    pub adds_address: bool,
    /// The user who listens on the address, and whose connections the socket dataplane leaves to that listener. Root
    /// stands for every user.
    pub listener: Option<UserId>,
}

impl LayoutEntry {
    pub fn new(address: SocketAddr, role: Role) -> Self {
        Self { address, role, adds_address: false, listener: None }
    }
}

pub type UserId = u32;
pub const ROOT: UserId = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Serve,
    /// Serve it, although it is only a spare port on which a self-test runs.
    Spare,
    /// Leave its connections to this node's own apiserver.
    Yield,
    /// Carry the connections that it has, and take no new ones.
    Retire,
    /// It is the cluster's own endpoint. `backends` has a bit for each place in the plan that may get its connections.
    Intercept {
        backends: u32,
        has_moved: bool,
        /// It is not an endpoint, but a VIP that tc cannot serve.
        outlives_agent: bool,
    },
}

/// A dataplane has taken a layout.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Applied {
    /// A hook or a route had to be added, so earlier self-tests say nothing about the present path.
    pub path_changed: bool,
    pub problems: BTreeMap<SocketAddr, Problem>,
}

/// Why a working dataplane does not serve one of its addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Problem {
    NoRoute,
    /// Another process listens on it.
    PortTaken,
    /// The text of each of these is the operating system's error.
    CannotListen(String),
    CannotAddAddress(String),
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoRoute => write!(f, "there is no route to any backend"),
            Self::PortTaken => write!(f, "another process listens on it"),
            Self::CannotListen(error) => write!(f, "cannot listen on it: {error}"),
            Self::CannotAddAddress(error) => {
                write!(f, "cannot put its address on the node, which needs the capability NET_ADMIN: {error}")
            }
        }
    }
}

/// A dataplane could not take a layout at all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub kind: FailureKind,
    /// This names the step that failed, the errno and the likely remedy.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    /// An interface is going down or away, which says nothing about the dataplane.
    LinkDown,
    /// The node is short of memory, descriptors or threads.
    Temporary,
    /// The kernel refuses, or lacks a feature.
    Lasting,
}
