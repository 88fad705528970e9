//! Every decision that apiserver-lb makes, without sockets, files, threads or a clock.
//!
//! **This crate is internal.** It exists for the agent and `lbctl`, and anything in it may change in any release.
//!
//! The state machines share one shape. `handle_*` takes an event and the time. `poll` returns the actions that are due,
//! and `deadline` says when to call it again. The result of an action comes back as an event, so an action that failed
//! is tried again by the rules that first asked for it.
//!
//! | Module | Decides |
//! | --- | --- |
//! | [`membership`] | which addresses are backends |
//! | [`pool`] | which backends get new connections, and whose connections are reset |
//! | [`vip`] | which dataplane serves each VIP, and whether its path works |
//! | [`interfaces`] | which interfaces the packet dataplane hooks |
//! | [`intercept`] | whether the cluster's own endpoint is intercepted, and when its older connections are moved |
//! | [`election`] | which node holds the floating VIP |
//! | [`routing`] | whether this node announces a route to the floating VIP |
//! | [`bgp`] | what to send to a router, and when to connect to it |
//! | [`calico`] | what to write in Calico's ConfigMap |
//! | [`fleet`] | which nodes are the odd ones, and whether a drain for the whole cluster is safe |
//! | [`uninstall`] | how long `helm uninstall` waits for a node |
//!
//! Each of them imports [`model`], and none imports another.
#![forbid(unsafe_code)]

pub mod bgp;
pub mod calico;
pub mod election;
pub mod fleet;
pub mod intercept;
pub mod interfaces;
pub mod membership;
pub mod model;
pub mod pool;
pub mod routing;
pub mod uninstall;
pub mod vip;
