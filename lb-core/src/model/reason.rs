//! Why a backend is in its state.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BackendReason {
    Silent,
    PortClosed,
    /// The text is the probe's own account of what went wrong.
    ProbeFailed(String),
    /// The text says why our CA does not accept the certificate.
    ForeignCertificate(String),
    Hung,
    ShuttingDown,
    Drained,
    Unlisted,
    KubeconfigServer,
    Inherited,
    FormerSeed,
    Removed,
    NotProbed,
    NotYetReady,
    ClosedProbeConnection,
    MayBeStarting,
    Flapping,
    ConnectionTrouble,
    ReadinessDenied,
    /// The text says what our TLS lacks to talk to it.
    TlsIncompatible(String),
    ConnectionFailed,
    /// The text is a probe's account of what a new connection meets.
    NewConnectionsFail(String),
    ClientsWait,
    NotPreferred,
    Rebalancing,
}

impl fmt::Display for BackendReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Silent => "it does not answer",
            Self::PortClosed => "its port is closed",
            Self::ProbeFailed(why) => why,
            Self::ForeignCertificate(why) => return write!(f, "its certificate is not this cluster's: {why}"),
            Self::Hung => "/readyz does not answer",
            Self::ShuttingDown => "it is shutting down",
            Self::Drained => "drained by an operator",
            Self::Unlisted => "the cluster no longer lists it",
            Self::KubeconfigServer => "a last resort: only the kubeconfig names it, so it may be a balancer",
            Self::Inherited => "only the previous agent's plan names it",
            Self::FormerSeed => "no longer a seed, but kept until another backend is ready",
            Self::NotPreferred => "unused while a preferred backend is ready",
            Self::Rebalancing => "unused for a moment, while connections are moved to another",
            Self::Removed => "no longer in the pool",
            Self::NotProbed => "no probe has reached it yet",
            Self::NotYetReady => "it answers, but is not yet ready",
            Self::ClosedProbeConnection => "it closed the probe's connection",
            Self::MayBeStarting => "it may still be starting",
            Self::Flapping => "held out: it failed again soon after returning",
            Self::ConnectionTrouble => "a connection to it met a retransmission or a slow connect",
            Self::ReadinessDenied => "readiness unknown: /readyz is denied to us",
            Self::TlsIncompatible(why) => return write!(f, "readiness unknown: {why}"),
            Self::ConnectionFailed => "a new connection to it failed",
            Self::NewConnectionsFail(why) => return write!(f, "new connections fail: {why}"),
            Self::ClientsWait => "a client and a probe are both waiting for an answer",
        })
    }
}
