//! Another BGP speaker on the node, such as Calico's. A router takes one session from an address, so ours would lock it out.

use std::io;

use crate::{
    config::bgp::{BgpPeer, PORT},
    sys::diag::{self, TcpSocket},
};

/// Whether any speaker runs on the node.
pub fn exist() -> io::Result<bool> {
    Ok(is_listening()? || !diag::connected_to_port(PORT)?.is_empty())
}

fn is_listening() -> io::Result<bool> {
    Ok(diag::listeners()?.iter().any(|socket| socket.local.port() == PORT))
}

/// The warning about one that our session with `peer` may collide with. `ours` are the cookies of our own sockets.
pub fn warning(peer: &BgpPeer, ours: &[u64]) -> io::Result<Option<String>> {
    // A socket that we have closed lingers without an inode.
    let is_anothers = |socket: &TcpSocket| socket.inode != 0 && !ours.contains(&socket.cookie);
    let has_our_source = |socket: &TcpSocket| peer.source.is_none_or(|source| source == socket.local.ip());
    let is_connected =
        diag::connected_to(peer.address)?.iter().any(|socket| is_anothers(socket) && has_our_source(socket));
    let what = match is_connected {
        true => "on this node connects to it",
        false if peer.source.is_none() && is_listening()? => "listens on this node",
        false => return Ok(None),
    };
    Ok(Some(format!(
        "{} takes one session from an address, and another BGP speaker {what}: use --announce route, or give the peer a \
         source of its own",
        peer.address.ip()
    )))
}
