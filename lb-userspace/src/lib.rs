//! apiserver-lb, a node-local load balancer for the Kubernetes apiserver.
//!
//! The interface is the two programs. This library exists only so that they can share their code. It holds every
//! effect, and `lb-core` holds the decisions.

mod agent;
mod config;
mod control;
mod ctl;
mod dataplane;
mod floating;
mod host;
mod intercept;
mod kube;
mod manifest;
#[cfg(test)]
mod mutation;
mod preflight;
mod probe;
mod process;
mod state;
mod sys;
mod text;

#[doc(hidden)]
pub use {agent::cli::main as agent_main, ctl::main as lbctl_main};
