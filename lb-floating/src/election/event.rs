//! What goes into the election, and what it asks to be done.

use super::{Eligibility, Mac};

/// What an agent says of itself in a question. A client says neither.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Asker {
    pub is_eligible: bool,
    pub is_standby: bool,
}

/// A question is an ARP request or a neighbour solicitation. A TCP ping is a stray TCP segment, which is sent to one MAC
/// address and answered by a RST.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Our question got this answer. The fabric may have given it, for a machine that is gone.
    Answered(Mac),
    /// This machine has answered a TCP ping.
    Alive(Mac),
    /// This machine says, unasked, that it has the address.
    Announced(Mac),
    Resigned(Mac),
    /// A client or another agent asks who has the address. An agent also says something of itself.
    Asked {
        by: Mac,
        asker: Asker,
    },
    /// This machine has answered [`Action::AskWitnesses`].
    Witness(Mac),
    /// The Lease names this machine.
    Lease(Mac),
    Eligibility(Eligibility),
    /// Whether every node's kernel answers questions, as it does without strict ARP for an address that a Service shares.
    KernelsAnswer(bool),
    /// Whether this node has an address on the LAN. Without one its kernel knows no neighbour that could be a witness.
    HasAddress(bool),
    /// A question could not be sent, so the silence means nothing.
    ProbeNotSent,
    /// An operator wants another node to have the address.
    HandOver,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Ask who has the address.
    Probe {
        asker: Asker,
    },
    TcpPing(Mac),
    /// Ask a few of the LAN's other machines for their own addresses, to find out whether this node is heard and can hear.
    AskWitnesses,
    Announce,
    /// Tell the others that this node has given the address up.
    Resign,
    ReadLease,
    /// The holder has stopped answering, and its apiserver has probably gone with it.
    SuspectBackends,
}
