//! Asking backends how they are.

mod connection;
mod keepalive;
pub mod new_connection;
pub mod readyz;
pub mod syn;

use std::sync::Arc;

use lb_core::backends::pool::Event;

use crate::kube::tls::Chain;

pub enum ProbeReport {
    Evidence(Event),
    /// A new connection was shown these certificates.
    Certificates(Chain),
    /// This says why our TLS cannot talk to the backend or cannot judge it, and is None once it can.
    TlsProblem(Option<String>),
}

pub type Reporter = Arc<dyn Fn(ProbeReport) + Send + Sync>;
