//! Every decision that apiserver-lb makes, without sockets, files, threads or a clock.
//!
//! **This crate is internal.** It exists for the agent and `lbctl`, and anything in it may change in any release.
//!
//! Start at [`node::Node`], which is the whole agent as one state machine. Its parts share one shape: `handle_*` takes an
//! event and the time, `poll` returns the actions that are due, and `deadline` says when to call that again. The result
//! of an action comes back as an event, so an action that failed is tried again by the rules that first asked for it.
//!
//! | Module | Decides |
//! | --- | --- |
//! | [`node`] | the order in which the other parts run, and what each is told |
//! | [`backends`] | which addresses are backends, which get new connections, and whose connections are reset |
//! | [`frontends`] | which dataplane serves each VIP, whether an endpoint is intercepted, and when the `kubernetes` Service is steered |
//! | [`moves`] | when a healthy connection is reset, for a drain or for interception |
//! | [`coverage`] | which of the node's clients are protected, and which endpoints they dial |
//! | [`status`] | whether the node is ready, and what it warns of |
//! | [`journal`] | which changes reach the log and the history |
//! | [`calico`] | what to write in Calico's ConfigMap |
//! | [`fleet`] | for `lbctl`: which nodes are the odd ones, and whether a drain for the whole cluster is safe |
//! | [`hooks`] | for `lbctl`: how long `helm uninstall` waits for a node |
#![forbid(unsafe_code)]

pub mod backends;
pub mod balance;
pub mod calico;
pub mod cordon;
pub mod coverage;
pub mod fleet;
pub mod frontends;
pub mod hooks;
pub mod journal;
pub mod model;
pub mod moves;
pub mod node;
pub mod status;
pub mod timeline;
