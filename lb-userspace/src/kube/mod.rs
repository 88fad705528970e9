//! Everything that talks to the Kubernetes API. Forwarding needs none of it.

pub mod access;
pub mod calico;
pub mod cordon;
pub mod credentials;
pub mod drains;
pub mod endpoints;
pub mod events;
pub mod lease;
pub mod nodes;
pub mod rebalances;
pub mod service;
pub mod tls;
pub mod watch;
